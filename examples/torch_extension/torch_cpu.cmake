# The target torch_cpu: the PyTorch of the Python on PATH, or of -DPython_EXECUTABLE. It does the work
# of find_package(Torch), which demands the CUDA toolkit whenever PyTorch is a CUDA build.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import torch; print(torch.__path__[0], \
int(torch.compiled_with_cxx11_abi()), 20 if torch.__version__ >= '2.11' else 17, sep=';', end='')"
  OUTPUT_VARIABLE torch_facts
  COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT torch_facts torch_root torch_abi torch_standard)

# conda-forge keeps the libraries and the headers in its prefix, and links only to the libraries.
get_filename_component(torch_c10 "${torch_root}/lib/libc10.so" REALPATH)
get_filename_component(torch_root "${torch_c10}/../.." ABSOLUTE)

add_library(torch_cpu INTERFACE)
target_include_directories(torch_cpu SYSTEM INTERFACE
  "${torch_root}/include" "${torch_root}/include/torch/csrc/api/include")
target_compile_definitions(torch_cpu INTERFACE _GLIBCXX_USE_CXX11_ABI=${torch_abi})
target_compile_features(torch_cpu INTERFACE cxx_std_${torch_standard})
target_link_libraries(torch_cpu INTERFACE
  "${torch_root}/lib/libtorch_cpu.so" "${torch_root}/lib/libc10.so" -pthread)
# conda-forge's PyTorch needs the libstdc++ that lies beside it.
target_link_directories(torch_cpu INTERFACE "${torch_root}/lib")
