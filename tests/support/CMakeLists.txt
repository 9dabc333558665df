# The C and C++ test programs, under AddressSanitizer, LeakSanitizer and UBSan.
cmake_minimum_required(VERSION 3.18...3.31)
project(unhang_native_tests LANGUAGES C CXX)

find_package(unhang CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Not as system headers, whose warnings are hidden.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
add_compile_options(-g1 -Wall -Wextra -Wshadow -Werror -fno-omit-frame-pointer
                    -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=address,undefined)

add_library(harness OBJECT harness.c)
target_include_directories(harness PUBLIC .)
target_link_libraries(harness PUBLIC unhang::unhang Threads::Threads ${CMAKE_DL_LIBS})

foreach(language c cpp)
  file(GLOB sources CONFIGURE_DEPENDS ../${language}/cases/*.${language})
  add_executable(${language}_tests ${sources})
  target_link_libraries(${language}_tests PRIVATE harness)
endforeach()

# Fewer files compile faster, and two still show that the headers can be linked twice.
set_target_properties(cpp_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 2)
