# The native `unhang` program. It finds the library beside itself, so the prefix can move.
add_executable(unhang_command main.c)
target_link_libraries(unhang_command PRIVATE unhang::unhang)
set_target_properties(unhang_command PROPERTIES OUTPUT_NAME unhang INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS unhang_command RUNTIME DESTINATION bin)
