# tdsl as its users meet it: installed, from Make, CMake, Cargo and Python, and in the docs' examples.
set(Python_ROOT_DIR /usr CACHE PATH "The Python that tests the package. It needs its headers and NumPy")
find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  add_test(NAME usage.needs_python_and_its_headers COMMAND ${CMAKE_COMMAND} -E false)
  return()
endif()

# The package as pip would lay it out, but built with the project's warnings.
set(package ${CMAKE_CURRENT_BINARY_DIR}/tdsl)
file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/*.c)
Python_add_library(python_extension MODULE ${sources})
set_target_properties(python_extension PROPERTIES OUTPUT_NAME _call LIBRARY_OUTPUT_DIRECTORY ${package})
set(source_package ${PROJECT_SOURCE_DIR}/python/tdsl)
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${source_package} ${source_package}/*.py)
foreach(module ${modules})
  configure_file(${source_package}/${module} ${package}/${module} COPYONLY)
endforeach()

function(add_python_test name directory)
  add_test(NAME usage.${name} COMMAND Python::Interpreter -B -m unittest test_${name} WORKING_DIRECTORY ${directory})
  set_property(TEST usage.${name} PROPERTY ENVIRONMENT
    PYTHONPATH=${CMAKE_CURRENT_BINARY_DIR} TDSL_BUILD=${PROJECT_BINARY_DIR} TDSLC=${PROJECT_BINARY_DIR}/tdslc)
endfunction()

add_python_test(numpy ${PROJECT_SOURCE_DIR}/python/tests)
add_python_test(state ${PROJECT_SOURCE_DIR}/python/tests)
foreach(name builds data_parallel docs gpt2 llama samples)
  add_python_test(${name} ${CMAKE_CURRENT_SOURCE_DIR})
endforeach()

# The samples' C, with the project's warnings, and so that the linter finds their headers.
foreach(source audio/wah.tdsl digits/digits.tdsl physics/atoms.tdsl resnet/resnet.tdsl trajectory/pendulum.tdsl)
  get_filename_component(sample ${source} DIRECTORY)
  tdsl_add_library(sample_${sample} ${PROJECT_SOURCE_DIR}/samples/${source} OPTIONS --cpu native)
  target_sources(sample_${sample} PRIVATE ${PROJECT_SOURCE_DIR}/samples/${sample}/main.c)
endforeach()

# Only their headers are of use here: `make test-embedded` builds the programs.
tdsl_add_library(sample_microcontroller ${PROJECT_SOURCE_DIR}/samples/microcontroller/digits.tdsl
                 OPTIONS --target thumbv7em-none-eabihf)
target_sources(sample_microcontroller PRIVATE ${PROJECT_SOURCE_DIR}/samples/microcontroller/main.c)
tdsl_add_library(embedded_interface embedded/model.tdsl OPTIONS --target thumbv7em-none-eabihf)
target_sources(embedded_interface PRIVATE embedded/interface_test.c)

tdsl_add_library(sample_gpt2 ${PROJECT_SOURCE_DIR}/samples/gpt2/inference.tdsl
                 ${PROJECT_SOURCE_DIR}/samples/gpt2/training.tdsl OPTIONS --cpu native -D LAYERS=1)
file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/samples/gpt2/*.c)
target_sources(sample_gpt2 PRIVATE ${sources})
target_compile_options(sample_gpt2 PRIVATE -fopenmp)

tdsl_add_library(sample_llama ${PROJECT_SOURCE_DIR}/samples/llama/llama.tdsl OPTIONS --cpu native -D LAYERS=1)
target_sources(sample_llama PRIVATE ${PROJECT_SOURCE_DIR}/samples/llama/main.c)

find_package(MPI COMPONENTS C)
if(MPI_FOUND)
  tdsl_add_library(sample_data_parallel ${PROJECT_SOURCE_DIR}/samples/data_parallel/network.tdsl)
  target_sources(sample_data_parallel PRIVATE ${PROJECT_SOURCE_DIR}/samples/data_parallel/main.c)
  target_link_libraries(sample_data_parallel PRIVATE MPI::MPI_C)
endif()

# Only MinGW builds this host. The target tells the linter where its header is.
tdsl_add_library(windows_model windows/model.tdsl OPTIONS --cpu native)
add_library(windows_host OBJECT EXCLUDE_FROM_ALL windows/host.c)
target_link_libraries(windows_host PRIVATE windows_model)
