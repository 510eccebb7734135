# CUDA without a GPU: a simulated driver runs the PTX that NVRTC makes. It all needs the toolkit.
get_filename_component(toolkit_libraries "${NVRTC_LIBRARY}" DIRECTORY)
find_path(CUDA_INCLUDE_DIR cuda.h HINTS ${toolkit_libraries}/../include)
if(NOT NVRTC_LIBRARY OR NOT CUDA_INCLUDE_DIR)
  foreach(name runtime async counters grid_order driver programs hopper traffic contractions faults random sample)
    add_test(NAME cuda.${name} COMMAND sh -c "echo there is no CUDA Toolkit; exit 77")
    set_tests_properties(cuda.${name} PROPERTIES SKIP_RETURN_CODE 77)
  endforeach()
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS simulator/*.c)
add_library(simulator SHARED ${sources})
set_target_properties(simulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1 INTERPROCEDURAL_OPTIMIZATION ON
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulator)
target_include_directories(simulator PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(simulator SYSTEM PUBLIC ${CUDA_INCLUDE_DIR})
target_compile_definitions(simulator PUBLIC _GNU_SOURCE)
target_compile_options(simulator PRIVATE -O2 -frounding-math -fno-semantic-interposition)
target_link_libraries(simulator PRIVATE m pthread)

tdsl_add_library(cuda_calls calls.tdsl ../embedding/seeded.tdsl OPTIONS --device cuda)
add_executable(cuda_runtime_test runtime_test.c)
target_link_libraries(cuda_runtime_test PRIVATE cuda_calls simulator cmocka)
add_test(NAME cuda.runtime COMMAND cuda_runtime_test)

add_executable(cuda_counters_test counters_test.c)
target_link_libraries(cuda_counters_test PRIVATE simulator cmocka)
add_test(NAME cuda.counters COMMAND cuda_counters_test)

add_executable(cuda_grid_order_test grid_order_test.c)
target_link_libraries(cuda_grid_order_test PRIVATE simulator cmocka)
add_test(NAME cuda.grid_order COMMAND cuda_grid_order_test)

add_executable(cuda_async_test async_test.c)
target_compile_definitions(cuda_async_test PRIVATE KERNELS_PATH="${CMAKE_CURRENT_SOURCE_DIR}/async_kernels.cu")
target_link_libraries(cuda_async_test PRIVATE simulator cmocka ${NVRTC_LIBRARY})
add_test(NAME cuda.async COMMAND cuda_async_test)

set(simulated ${CMAKE_COMMAND} -E env LD_LIBRARY_PATH=$<TARGET_FILE_DIR:simulator>)

# With no run path, so that it finds NVIDIA's libcuda.so.1 unless LD_LIBRARY_PATH names the simulator's.
add_custom_command(OUTPUT calls.so DEPENDS calls.tdsl tdslc tdsl
  COMMAND tdslc ${CMAKE_CURRENT_SOURCE_DIR}/calls.tdsl --device cuda --gpu-arch compute_80 --entry add_mean -o calls.so)
add_executable(cuda_driver_test driver_test.c driver_fixture.c calls.so)
set_target_properties(cuda_driver_test PROPERTIES SKIP_BUILD_RPATH ON)
target_link_libraries(cuda_driver_test PRIVATE cuda_calls simulator ${CMAKE_DL_LIBS})
add_test(NAME cuda.driver COMMAND ${simulated} $<TARGET_FILE:cuda_driver_test>)

add_test(NAME cuda.programs COMMAND ${simulated} $<TARGET_FILE:run_programs> --cpu simulated-gpu
  ${CMAKE_CURRENT_SOURCE_DIR}/programs ${PROJECT_SOURCE_DIR}/tests/programs/core/elementary.tdsl)
# With only the plans for large sizes, whose blocks are the ones that use wgmma.
add_test(NAME cuda.hopper COMMAND ${simulated} TDSL_SIMULATED_GPU=90 TDSL_SIMULATED_SM_COUNT=2 TDSL_DISABLE=multiversion
  $<TARGET_FILE:run_programs> --cpu simulated-gpu
  ${CMAKE_CURRENT_SOURCE_DIR}/programs/tensor_cores.tdsl ${CMAKE_CURRENT_SOURCE_DIR}/tma.tdsl
  ${CMAKE_CURRENT_SOURCE_DIR}/split_f32.tdsl ${CMAKE_CURRENT_SOURCE_DIR}/convolutions.tdsl
  ${CMAKE_CURRENT_SOURCE_DIR}/programs/attention.tdsl)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
add_test(NAME cuda.traffic COMMAND ${simulated} TDSLC=$<TARGET_FILE:tdslc>
  $<TARGET_FILE:Python3::Interpreter> ${CMAKE_CURRENT_SOURCE_DIR}/check_traffic.py ${CMAKE_CURRENT_SOURCE_DIR}/traffic.tdsl)
add_test(NAME cuda.contractions COMMAND ${simulated} TDSLC=$<TARGET_FILE:tdslc> $<TARGET_FILE:Python3::Interpreter> -B
  ${CMAKE_CURRENT_SOURCE_DIR}/check_contractions.py ${CMAKE_CURRENT_SOURCE_DIR}/contractions.tdsl)
add_test(NAME cuda.faults COMMAND ${simulated} $<TARGET_FILE:run_programs> --cpu simulated-gpu
  ${PROJECT_SOURCE_DIR}/tests/programs/core/fault_messages.tdsl ${PROJECT_SOURCE_DIR}/tests/programs/core/undo_log.tdsl)
add_test(NAME cuda.random
  COMMAND ${simulated} $<TARGET_FILE:random_programs> --cpu simulated-gpu --first 1000 --count 12 --no-shrink)

# The test builds the sample with its own Makefile. This build gives the linter its header.
tdsl_add_library(cuda_nn ${PROJECT_SOURCE_DIR}/samples/cuda/nn.tdsl OPTIONS --device cuda --gpu-arch compute_80)
add_executable(cuda_sample ${PROJECT_SOURCE_DIR}/samples/cuda/main.c)
target_link_libraries(cuda_sample PRIVATE cuda_nn)
add_test(NAME cuda.sample COMMAND ${simulated} PKG_CONFIG_PATH=${PROJECT_BINARY_DIR}
  ${CMAKE_CURRENT_SOURCE_DIR}/run-sample ${PROJECT_SOURCE_DIR}/samples/cuda $<TARGET_FILE:tdslc>)
