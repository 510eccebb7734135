file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(random_programs ${sources})
target_link_libraries(random_programs PRIVATE program_trials)
add_test(NAME random.quick COMMAND random_programs --count 160 --no-shrink)
# random.quick has the same schedules on every processor, but only one with AVX-512 runs those instructions.
add_cpu_test(random.avx512 avx512 $<TARGET_FILE:random_programs> --cpu avx512 --first 200 --count 40 --no-shrink)
add_test(NAME random.control_flow COMMAND random_programs --first 1000200 --count 16 --no-shrink)
