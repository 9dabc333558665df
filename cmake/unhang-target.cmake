# The one definition of each target, for the build tree and for an installed prefix.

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

# unhang::mpi compiles the MPI wrappers into the target that links it, which brings its own MPI.
function(unhang_import_mpi_target source)
  add_library(unhang::mpi INTERFACE IMPORTED ${ARGN})
  set_target_properties(unhang::mpi PROPERTIES
    INTERFACE_SOURCES "${source}"
    INTERFACE_LINK_LIBRARIES "unhang::unhang;-pthread")
  # A project that is C++ alone would leave a C file out, and say nothing.
  if(CMAKE_CXX_COMPILER_LOADED AND NOT CMAKE_C_COMPILER_LOADED)
    set_source_files_properties("${source}" DIRECTORY . "${CMAKE_SOURCE_DIR}" PROPERTIES LANGUAGE CXX)
  endif()
endfunction()
