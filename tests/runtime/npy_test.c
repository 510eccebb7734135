// .npy files: each kind that NumPy writes, damaged ones, and writes that fail.
#include "runtime/abi.h"
#include "tests/runtime/testing.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define PATH "tensor.npy"
#define HEADER(descr, order, shape) "{'descr': " descr ", 'fortran_order': " order ", 'shape': " shape ", }\n"

static void write_file(int version, const char *header, const void *data, size_t bytes) {
    FILE *file = fopen(PATH, "wb");
    uint32_t length = strlen(header);
    fprintf(file, "\x93NUMPY%c%c", version, 0);
    fwrite(&length, version == 1 ? 2 : 4, 1, file);
    fputs(header, file);
    fwrite(data, 1, bytes, file);
    fclose(file);
}

static void assert_loads(tdsl_dtype dtype, int rank, const void *expected, size_t bytes) {
    tdsl_tensor *tensor;
    assert_int_equal(tdsl_tensor_load(NULL, PATH, &tensor), TDSL_OK);
    assert_true(tensor->dtype == dtype && tensor->rank == rank);
    assert_int_equal(tensor->count * tdsl_dtype_bytes(dtype), bytes);
    assert_memory_equal(tensor->data, expected, bytes);
    tdsl_tensor_free(tensor);
}

TEST(every_version_and_order_reads) {
    const float floats[] = {1.5F, -2};
    for (int version = 1; version <= 3; version++) {
        write_file(version, HEADER("'<f4'", "False", "(2,)"), floats, sizeof floats);
        assert_loads(TDSL_F32, 1, floats, sizeof floats);
    }
    write_file(1, "{\"shape\":(1L,2L),\"descr\":\">f4\",\"fortran_order\":False}", "\x3F\xC0\0\0\xC0\0\0\0", 8);
    assert_loads(TDSL_F32, 2, floats, sizeof floats);
    write_file(1, HEADER("'|i1'", "True", "(2, 3, 2)"), "agciekbhdjfl", 12);
    assert_loads(TDSL_I8, 3, "abcdefghijkl", 12);
    write_file(1, HEADER("'>i2'", "True", "(2, 2)"), "aAcCbBdD", 8);
    assert_loads(TDSL_I16, 2, "AaBbCcDd", 8);
    write_file(1, HEADER("'|b1'", "True", "()"), "\1", 1);
    assert_loads(TDSL_BOOL, 0, "\1", 1);
    write_file(1, HEADER("'<f8'", "True", "(0, 4611686018427387904, 4)"), "", 0);
    assert_loads(TDSL_F64, 3, "", 0);
}

static void assert_refused(const char *message) {
    tdsl_tensor *tensor;
    assert_int_equal(tdsl_tensor_load(NULL, PATH, &tensor), TDSL_ERROR_FILE);
    assert_null(tensor);
    if (!strstr(tdsl_message(NULL), message))
        assert_string_equal(tdsl_message(NULL), message);
}

TEST(bad_files_are_refused) {
    static const char *const cases[][2] = {
        {HEADER("'<c4'", "False", "(1,)"), PATH ": the dtype '<c4' is not supported"},
        {HEADER("'<f16'", "False", "(1,)"), "the dtype '<f16' is not supported"},
        {HEADER("[('a', '<f4')]", "False", "(1,)"), "structured arrays are not supported"},
        {HEADER("'<f4'", "Maybe", "(1,)"), "the header is malformed"},
        {HEADER("'<f4'", "False", "(1 1)"), "the header is malformed"},
        {HEADER("'<f4'", "False", "(99999999999999999999,)"), "the header is malformed"},
        {"{'descr': '<f4', 'shape': (1,)}", "the header is malformed"},
        {HEADER("'<f4'", "False", "(-1,)"), "the shape is impossible"},
        {HEADER("'<f4'", "False", "(4294967296, 4294967296)"), "the shape is impossible"},
        {HEADER("'<f4'", "False", "(1000000000000,)"), "f32[1000000000000] takes 4000000000000 bytes, but has 8"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        write_file(1, cases[i][0], "12345678", 8);
        assert_refused(cases[i][1]);
    }
    write_file(4, HEADER("'<f4'", "False", "(1,)"), "1234", 4);
    assert_refused("only versions 1 to 3");
    unlink(PATH);
    assert_refused(PATH ": No such file or directory");
}

TEST(a_file_cut_anywhere_is_refused) {
    write_file(2, HEADER("'<i4'", "False", "(2,)"), "12345678", 8);
    struct stat status;
    stat(PATH, &status);
    for (off_t length = status.st_size - 1; length >= 0; length--) {
        assert_int_equal(truncate(PATH, length), 0);
        assert_refused("the file is truncated");
    }
}

static tdsl_status save(tdsl_dtype dtype, int64_t count, const void *data, const char *path) {
    tdsl_tensor *tensor;
    tdsl_tensor_borrow(NULL, dtype, 1, &count, TDSL_CPU, (void *)data, &tensor);
    tdsl_status status = tdsl_tensor_save(NULL, tensor, path);
    tdsl_tensor_free(tensor);
    return status;
}

TEST(what_is_saved_loads) {
    const int64_t data[] = {0x0100000100010001, 0x0001010000000100, 3, 4};
    for (tdsl_dtype dtype = TDSL_BOOL; dtype <= TDSL_C128; dtype++) {
        if (dtype == TDSL_BF16)
            continue;
        assert_int_equal(save(dtype, 2, data, PATH), TDSL_OK);
        assert_loads(dtype, 1, data, 2 * tdsl_dtype_bytes(dtype));
    }
    struct stat status;
    stat(PATH, &status);
    assert_int_equal(status.st_size, 128 + sizeof data);
    assert_int_equal(save(TDSL_BF16, 2, (uint16_t[]){0x3FC0, 0xC000}, PATH), TDSL_OK);
    assert_loads(TDSL_F32, 1, (float[]){1.5F, -2}, 8);
}

TEST(saving_keeps_links_and_permissions) {
    save(TDSL_U8, 3, "old", PATH);
    chmod(PATH, 0600);
    assert_int_equal(symlink(PATH, "link.npy"), 0);
    assert_int_equal(save(TDSL_U8, 3, "new", "link.npy"), TDSL_OK);
    unlink("link.npy");
    assert_loads(TDSL_U8, 1, "new", 3);
    struct stat status;
    stat(PATH, &status);
    assert_int_equal(status.st_mode & ACCESSPERMS, 0600);
}

TEST(a_failed_write_leaves_the_old_file_whole) {
    static const char large[100000];
    save(TDSL_U8, 3, "old", PATH);
    struct rlimit limit;
    getrlimit(RLIMIT_FSIZE, &limit);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){sizeof large / 2, limit.rlim_max});
    tdsl_status status = save(TDSL_U8, sizeof large, large, PATH);
    setrlimit(RLIMIT_FSIZE, &limit);
    assert_failure(NULL, status, TDSL_ERROR_FILE, PATH ": File too large");
    assert_loads(TDSL_U8, 1, "old", 3);
    assert_failure(NULL, save(TDSL_U8, 3, "new", "no/such.npy"), TDSL_ERROR_FILE,
                   "no/such.npy: No such file or directory");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_version_and_order_reads),
        cmocka_unit_test(bad_files_are_refused),
        cmocka_unit_test(a_file_cut_anywhere_is_refused),
        cmocka_unit_test(what_is_saved_loads),
        cmocka_unit_test(saving_keeps_links_and_permissions),
        cmocka_unit_test(a_failed_write_leaves_the_old_file_whole),
    };
    char directory[] = "npy-XXXXXX";
    if (!mkdtemp(directory) || chdir(directory) != 0)
        return 1;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    // The directory can be removed only if no temporary file was left in it.
    return failures || unlink(PATH) || chdir("..") || rmdir(directory);
}
