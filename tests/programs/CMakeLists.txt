# Compiles a file, calls its functions, and compares them with the interpreter.
add_library(program_trials STATIC runner/compare.c runner/subject.c runner/trial.c)
target_link_libraries(program_trials PUBLIC ${components})
target_compile_definitions(program_trials PRIVATE RUNTIME_PATH="$<TARGET_FILE:tdsl>")

add_executable(run_programs runner/directives.c runner/expectations.c runner/gradient.c runner/main.c runner/refusals.c)
target_link_libraries(run_programs PRIVATE program_trials)

file(GLOB_RECURSE programs CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.tdsl)
list(FILTER programs EXCLUDE REGEX "^runner/")
list(TRANSFORM programs REPLACE "/.*" "" OUTPUT_VARIABLE groups)
list(REMOVE_DUPLICATES groups)
foreach(group ${groups})
  add_test(NAME programs.${group} COMMAND run_programs ${CMAKE_CURRENT_SOURCE_DIR}/${group})
endforeach()
add_test(NAME programs.tiles.cramped COMMAND run_programs --cpu cramped ${CMAKE_CURRENT_SOURCE_DIR}/tiles)
add_test(NAME programs.tiles.scalar COMMAND run_programs --cpu scalar ${CMAKE_CURRENT_SOURCE_DIR}/tiles)

add_test(NAME programs.runner COMMAND run_programs _wrong_errors.tdsl _wrong_expectations.tdsl
         WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/runner)
set_tests_properties(programs.runner PROPERTIES PASS_REGULAR_EXPRESSION "\n0 passed, 12 failed")
