# find_package(tdsl) gives the runtime tdsl::tdsl, the compiler tdsl::tdslc, and tdsl_add_library().
include(${CMAKE_CURRENT_LIST_DIR}/tdsl-targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/tdsl-add-library.cmake)

# Makes tdsl::tdsl the runtime that `make runtime-TRIPLE` has installed for the project's target, if there is one.
function(tdsl_select_cross_runtime)
  tdsl_detect_triple(triple)
  get_filename_component(directory ${CMAKE_CURRENT_LIST_DIR}/../../tdsl-runtimes/${triple} ABSOLUTE)
  if(NOT EXISTS ${directory}/libtdsl.a)
    return()
  endif()
  get_target_property(configurations tdsl::tdsl IMPORTED_CONFIGURATIONS)
  foreach(configuration IN LISTS configurations)
    set_property(TARGET tdsl::tdsl PROPERTY IMPORTED_LOCATION_${configuration} ${directory}/libtdsl.a)
  endforeach()
  if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
    set_property(TARGET tdsl::tdsl PROPERTY INTERFACE_LINK_LIBRARIES m $<$<PLATFORM_ID:Windows>:synchronization>)
  endif()
  # The install's include directory may be /usr/include, whose other headers a cross compiler must not see.
  set_property(TARGET tdsl::tdsl PROPERTY INTERFACE_INCLUDE_DIRECTORIES ${directory})
endfunction()

if(CMAKE_CROSSCOMPILING)
  tdsl_select_cross_runtime()
endif()
