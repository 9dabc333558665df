# The native `unhang` program, and the library that `unhang run` loads into a program. Each finds
# libunhang by its own place, so the prefix can move.
add_library(unhang_preload MODULE preload.c)
target_link_libraries(unhang_preload PRIVATE unhang::unhang)
set_target_properties(unhang_preload PROPERTIES
  OUTPUT_NAME unhang-run
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
  C_VISIBILITY_PRESET default
  INSTALL_RPATH "$ORIGIN")
install(TARGETS unhang_preload LIBRARY DESTINATION lib)

# A wheel has Python's command instead.
if(NOT SKBUILD)
  add_executable(unhang_command main.c)
  target_link_libraries(unhang_command PRIVATE unhang::unhang)
  set_target_properties(unhang_command PROPERTIES OUTPUT_NAME unhang INSTALL_RPATH "$ORIGIN/../lib")
  install(TARGETS unhang_command RUNTIME DESTINATION bin)
endif()
