add_library(math_kernels STATIC errors.c kernels.c)
target_link_libraries(math_kernels PUBLIC ${components})

add_executable(math_accuracy accuracy.c)
target_link_libraries(math_accuracy PRIVATE math_kernels cmocka)
add_test(NAME math.accuracy COMMAND math_accuracy)

# Tries every f32, which takes minutes, so it is no test.
add_executable(math_survey survey.c)
target_link_libraries(math_survey PRIVATE math_kernels)
