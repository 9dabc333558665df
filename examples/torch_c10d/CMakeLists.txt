# docs/torch-extensions.md has the commands. PyTorch's wheels lack Gloo's headers: install libgloo-dev.
cmake_minimum_required(VERSION 3.19)
project(c10d_trainer CXX)

find_package(unhang CONFIG REQUIRED)
include(../torch_extension/torch_cpu.cmake)

add_executable(trainer trainer.cpp)
target_compile_definitions(trainer PRIVATE USE_DISTRIBUTED USE_C10D_GLOO)
target_link_libraries(trainer PRIVATE unhang::unhang torch_cpu)
