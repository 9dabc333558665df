cmake_minimum_required(VERSION 3.18)
project(cuda_feed LANGUAGES CXX)

find_package(unhang REQUIRED)

add_executable(cuda_feed main.cpp)
target_compile_features(cuda_feed PRIVATE cxx_std_17)
target_link_libraries(cuda_feed PRIVATE unhang::unhang ${CMAKE_DL_LIBS})
