# Builds libunhang with cargo, and gives the one target unhang::unhang to C and C++.
cmake_minimum_required(VERSION 3.18...3.31)

file(STRINGS Cargo.toml unhang_version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" unhang_version "${unhang_version}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Cargo.toml)
project(unhang VERSION ${unhang_version} LANGUAGES NONE)

set(UNHANG_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo"
    CACHE PATH "Where cargo builds; several CMake builds may share one")
set(UNHANG_PREBUILT_LIBRARY "" CACHE FILEPATH "A libunhang.so to use in place of running cargo")
option(UNHANG_INSTALL "Install the library, its headers and its package files" ON)

set(UNHANG_SONAME libunhang.so.0)
set(UNHANG_LIBRARY "${PROJECT_BINARY_DIR}/lib/${UNHANG_SONAME}")
set(UNHANG_INCLUDE_DIRS "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/bindings/cpp")

include(cmake/build-library.cmake)
include(cmake/unhang-target.cmake)
unhang_import_target("${UNHANG_LIBRARY}" "${UNHANG_INCLUDE_DIRS}" GLOBAL)
unhang_import_mpi_target("${PROJECT_SOURCE_DIR}/bindings/mpi/unhang_mpi.c" GLOBAL)
add_dependencies(unhang::unhang unhang_library)

if(UNHANG_INSTALL)
  include(cmake/install.cmake)
endif()

if(UNHANG_INSTALL)
  enable_language(C)
  add_subdirectory(bindings/command)
endif()

if(SKBUILD AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  enable_language(C)
  add_subdirectory(bindings/python)
endif()
