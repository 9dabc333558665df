# The one definition of unhang::unhang, for the build tree and for an installed prefix.

function(unhang_import_target library include_dirs)
  get_filename_component(soname "${library}" NAME)
  add_library(unhang::unhang SHARED IMPORTED ${ARGN})
  set_target_properties(unhang::unhang PROPERTIES
    IMPORTED_LOCATION "${library}"
    IMPORTED_SONAME "${soname}"
    INTERFACE_INCLUDE_DIRECTORIES "${include_dirs}")
  # Older CMakes refuse a C++ feature in a project that is C alone.
  if(CMAKE_CXX_COMPILER_LOADED)
    set_target_properties(unhang::unhang PROPERTIES INTERFACE_COMPILE_FEATURES cxx_std_17)
  endif()
endfunction()
