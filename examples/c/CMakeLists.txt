cmake_minimum_required(VERSION 3.18...3.31)
project(count_lines LANGUAGES C)

find_package(unhang CONFIG REQUIRED)

add_executable(count_lines count_lines.c)
target_link_libraries(count_lines PRIVATE unhang::unhang)
