# The extension unhang._native: one abi3 module that links the wheel's one libunhang. A
# free-threaded Python has no stable ABI, so scikit-build-core names no component for it.
find_package(Python 3.10 REQUIRED COMPONENTS
  Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(SKBUILD_SABI_COMPONENT)
  set(stable_abi USE_SABI 3.10)
endif()

file(GLOB sources CONFIGURE_DEPENDS ext/*.c)
python_add_library(_native MODULE ${stable_abi} WITH_SOABI ${sources})
target_link_libraries(_native PRIVATE unhang::unhang ${CMAKE_DL_LIBS} -pthread)
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-unused-parameter -fno-plt)
# Python never unloads it, and the library keeps its callbacks.
target_link_options(_native PRIVATE LINKER:-z,nodelete)
set_target_properties(_native PROPERTIES
  C_STANDARD 11
  C_VISIBILITY_PRESET hidden
  INSTALL_RPATH "$ORIGIN/lib")

install(TARGETS _native LIBRARY DESTINATION .)
# Beside the package, where Python reads it at start-up.
install(FILES unhang.pth DESTINATION "${SKBUILD_PLATLIB_DIR}")
# unhang.torch.load_ops() compiles these against the user's own PyTorch.
install(DIRECTORY "${PROJECT_SOURCE_DIR}/bindings/torch/" DESTINATION share/torch)
