# Compiled functions called from C, rightly and wrongly.
tdsl_add_library(embedded_model model.tdsl)
add_executable(embedding_test embedding_test.c)
target_include_directories(embedding_test PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(embedding_test PRIVATE _GNU_SOURCE)
target_link_libraries(embedding_test PRIVATE embedded_model cmocka)
add_test(NAME embedding COMMAND embedding_test)
