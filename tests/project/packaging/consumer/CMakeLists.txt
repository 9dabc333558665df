# A user's project. The tests copy it out of the checkout, and say how it gets unhang.
cmake_minimum_required(VERSION 3.18...3.31)
project(consumer LANGUAGES CXX)

# Older than unhang needs: its target must raise this.
set(CMAKE_CXX_STANDARD 11)

if(WAY STREQUAL "add_subdirectory")
  add_subdirectory("${CHECKOUT}" unhang EXCLUDE_FROM_ALL)
elseif(WAY STREQUAL "FetchContent")
  include(FetchContent)
  FetchContent_Declare(unhang SOURCE_DIR "${CHECKOUT}")
  FetchContent_MakeAvailable(unhang)
else()
  find_package(unhang 0 CONFIG REQUIRED)
  find_package(unhang CONFIG REQUIRED)
endif()

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE unhang::unhang)
