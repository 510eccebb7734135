# tdslc as a command. Each test_NAME.py is the test cli.NAME.
set(Python_ROOT_DIR /usr CACHE PATH "The Python that runs the tests. It needs NumPy")
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

file(GLOB scripts CONFIGURE_DEPENDS test_*.py)
foreach(script ${scripts})
  get_filename_component(module ${script} NAME_WE)
  string(REGEX REPLACE "^test_" "cli." name ${module})
  add_test(NAME ${name} COMMAND Python::Interpreter -B -m unittest ${module} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT TDSL_BUILD=${PROJECT_BINARY_DIR})
endforeach()
