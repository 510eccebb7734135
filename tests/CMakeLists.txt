find_package(cmocka CONFIG REQUIRED)

set(components)
foreach(component tdsl_driver tdsl_llvm llvm_shared tdsl_frontend tdsl_passes tdsl_ir tdsl_support tdsl)
  if(TARGET ${component})
    list(APPEND components ${component})
  endif()
endforeach()

# A test that is reported as skipped on a processor without this instruction set.
function(add_cpu_test name instruction_set)
  add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/tests/require-cpu ${instruction_set} ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

# Each unit/NAME_test.c is a program, and the test unit.NAME.
file(GLOB unit_tests CONFIGURE_DEPENDS unit/*_test.c)
foreach(source ${unit_tests})
  get_filename_component(program ${source} NAME_WE)
  string(REGEX REPLACE "_test$" "" name ${program})
  add_executable(${program} ${source})
  target_link_libraries(${program} PRIVATE ${components} cmocka)
  add_test(NAME unit.${name} COMMAND ${program})
endforeach()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  get_filename_component(directory ${suite} DIRECTORY)
  add_subdirectory(${directory})
endforeach()
