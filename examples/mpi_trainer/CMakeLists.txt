cmake_minimum_required(VERSION 3.18...3.31)
project(mpi_trainer LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

# An installed unhang if there is one, and otherwise the checkout that this example is in.
find_package(unhang CONFIG QUIET)
if(NOT TARGET unhang::unhang)
  add_subdirectory(../.. unhang)
endif()
set(MPI_CXX_SKIP_MPICXX ON CACHE BOOL "Leave out MPI's old C++ bindings")
find_package(MPI REQUIRED COMPONENTS CXX)

add_executable(mpi_trainer main.cpp)
target_link_libraries(mpi_trainer PRIVATE unhang::unhang MPI::MPI_CXX)
