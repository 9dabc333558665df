# Installs a prefix that holds no absolute path: lib/, include/, and the CMake and pkg-config files.

install(PROGRAMS "${UNHANG_LIBRARY}" DESTINATION lib)
if(SKBUILD)
  # A wheel turns a link into a second copy, and a process must load only one.
  set(unhang_link_flag "-l:${UNHANG_SONAME}")
else()
  set(unhang_link_flag -lunhang)
  file(CREATE_LINK "${UNHANG_SONAME}" "${PROJECT_BINARY_DIR}/lib/libunhang.so" SYMBOLIC)
  install(FILES "${PROJECT_BINARY_DIR}/lib/libunhang.so" DESTINATION lib)
endif()

foreach(folder IN LISTS UNHANG_INCLUDE_DIRS)
  install(DIRECTORY "${folder}/" DESTINATION include FILES_MATCHING PATTERN "*.h" PATTERN "*.hpp")
endforeach()
install(FILES bindings/mpi/unhang_mpi.c DESTINATION share/unhang)

# Not in the top of the build tree, where find_package would take them for a prefix's.
set(unhang_staged "${PROJECT_BINARY_DIR}/to-install")
include(CMakePackageConfigHelpers)
write_basic_package_version_file("${unhang_staged}/unhang-config-version.cmake"
  COMPATIBILITY SameMajorVersion ARCH_INDEPENDENT)
configure_file(cmake/unhang-config.cmake.in "${unhang_staged}/unhang-config.cmake" @ONLY)
configure_file(cmake/unhang.pc.in "${unhang_staged}/unhang.pc" @ONLY)
install(FILES "${unhang_staged}/unhang-config.cmake" "${unhang_staged}/unhang-config-version.cmake"
              cmake/unhang-target.cmake
        DESTINATION lib/cmake/unhang)
install(FILES "${unhang_staged}/unhang.pc" DESTINATION lib/pkgconfig)
