# An extension of your own. docs/torch-extensions.md has the commands.
cmake_minimum_required(VERSION 3.19)
project(squares CXX)

find_package(unhang CONFIG REQUIRED)
include(torch_cpu.cmake)

add_library(squares MODULE squares.cpp)
target_link_libraries(squares PRIVATE unhang::unhang torch_cpu)
