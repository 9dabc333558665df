# The target unhang_library, which keeps the file UNHANG_LIBRARY up to date.
# It is optimised under every build type but Debug, and when there is no build type.

if(UNHANG_PREBUILT_LIBRARY)
  if(NOT EXISTS "${UNHANG_PREBUILT_LIBRARY}")
    message(FATAL_ERROR "UNHANG_PREBUILT_LIBRARY is '${UNHANG_PREBUILT_LIBRARY}', which does not "
                        "exist. Name a libunhang.so, or leave it empty to build one with cargo.")
  endif()
  set(unhang_built "${UNHANG_PREBUILT_LIBRARY}")
  set(unhang_build_step "")
else()
  find_program(UNHANG_CARGO cargo PATHS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")
  if(NOT UNHANG_CARGO)
    message(FATAL_ERROR "unhang is built with cargo, which is not on PATH. Install Rust "
                        "(https://rustup.rs), or set UNHANG_PREBUILT_LIBRARY to a libunhang.so.")
  endif()
  set(unhang_profile "$<IF:$<CONFIG:Debug>,dev,release>")
  set(unhang_folder "$ENV{CARGO_BUILD_TARGET}/$<IF:$<CONFIG:Debug>,debug,release>")
  set(unhang_built "${UNHANG_CARGO_TARGET_DIR}/${unhang_folder}/libunhang.so")
  # make does not pass its job server down to this command, and cargo warns if it is named.
  set(unhang_build_step
      COMMAND "${CMAKE_COMMAND}" -E env --unset=MAKEFLAGS --unset=MFLAGS
              "${UNHANG_CARGO}" build --locked --lib --profile "${unhang_profile}"
              --target-dir "${UNHANG_CARGO_TARGET_DIR}")
endif()

# This always runs: only cargo knows what is out of date. An unchanged copy relinks nothing.
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
add_custom_target(unhang_library ALL
  ${unhang_build_step}
  COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${unhang_built}" "${UNHANG_LIBRARY}"
  BYPRODUCTS "${UNHANG_LIBRARY}"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  COMMENT "Building ${UNHANG_SONAME}"
  USES_TERMINAL VERBATIM)
