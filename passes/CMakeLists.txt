tdsl_component(tdsl_passes tdsl_ir tdsl)

include(host/standard_macros.cmake)
tdsl_generate_standard_macros(${CMAKE_CURRENT_BINARY_DIR}/standard_macros.inc)
set_source_files_properties(host/names.c PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
