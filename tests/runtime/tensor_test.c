// Tensors, DLPack, and the checks of the entries that take DLTensors.
#include "runtime/abi.h"
#include "runtime/dlpack_versioned.h"
#include "tests/runtime/testing.h"

static const int64_t two_by_three[] = {2, 3};

TEST(tensors_are_made_and_copied) {
    float numbers[] = {1, 2, 3, 4, 5, 6};
    tdsl_tensor *zeros, *borrowed, *other;
    assert_int_equal(tdsl_tensor_zeros(NULL, TDSL_F32, 2, two_by_three, TDSL_CPU, &zeros), TDSL_OK);
    assert_int_equal(zeros->count, 6);
    assert_int_equal((uintptr_t)zeros->data % 64, 0);
    assert_memory_equal(zeros->data, (float[6]){0}, sizeof numbers);

    assert_int_equal(tdsl_tensor_borrow(NULL, TDSL_F32, 2, two_by_three, TDSL_CPU, numbers, &borrowed), TDSL_OK);
    assert_int_equal(tdsl_tensor_copy(NULL, zeros, borrowed), TDSL_OK);
    assert_memory_equal(zeros->data, numbers, sizeof numbers);

    assert_int_equal(tdsl_tensor_empty(NULL, TDSL_I64, 0, NULL, TDSL_CPU, &other), TDSL_OK);
    assert_failure(NULL, tdsl_tensor_copy(NULL, other, zeros), TDSL_ERROR_ARGUMENT, "cannot copy f32[2, 3] to i64[()]");
    tdsl_tensor_free(zeros);
    tdsl_tensor_free(borrowed);
    tdsl_tensor_free(other);
}

TEST(impossible_tensors_are_refused) {
    tdsl_tensor *tensor;
    assert_failure(NULL, tdsl_tensor_empty(NULL, TDSL_U8, 2, (int64_t[]){0, -1}, TDSL_CPU, &tensor), TDSL_ERROR_SIZE,
                   "u8[0, -1] has a negative size, or is too large");
    assert_null(tensor);
    assert_int_equal(tdsl_tensor_zeros(NULL, TDSL_U8, 2, (int64_t[]){1L << 32, 1L << 32}, TDSL_CPU, &tensor),
                     TDSL_ERROR_SIZE);
    assert_int_equal(tdsl_tensor_zeros(NULL, TDSL_U8, 1, (int64_t[]){1L << 59}, TDSL_CPU, &tensor), TDSL_ERROR_MEMORY);
    assert_int_equal(tdsl_tensor_empty(NULL, 99, 0, NULL, TDSL_CPU, &tensor), TDSL_ERROR_ARGUMENT);
    assert_int_equal(tdsl_tensor_empty(NULL, TDSL_U8, 33, two_by_three, TDSL_CPU, &tensor), TDSL_ERROR_ARGUMENT);
    assert_int_equal(tdsl_tensor_empty(NULL, TDSL_U8, 0, NULL, 9, &tensor), TDSL_ERROR_ARGUMENT);
    assert_failure(NULL, tdsl_tensor_borrow(NULL, TDSL_F32, 2, two_by_three, TDSL_CPU, NULL, &tensor),
                   TDSL_ERROR_BUFFER, "the data of f32[2, 3] is a null pointer");
}

TEST(every_dtype_passes_through_dlpack_without_a_copy) {
    static const DLDataType types[] = {{6, 8, 1},         {kDLUInt, 8, 1},   {kDLInt, 8, 1},      {kDLInt, 16, 1},
                                       {kDLInt, 32, 1},   {kDLInt, 64, 1},   {kDLFloat, 16, 1},   {kDLBfloat, 16, 1},
                                       {kDLFloat, 32, 1}, {kDLFloat, 64, 1}, {kDLComplex, 64, 1}, {kDLComplex, 128, 1}};
    for (tdsl_dtype dtype = TDSL_BOOL; dtype <= TDSL_C128; dtype++) {
        tdsl_tensor *tensor, *shared;
        tdsl_tensor_empty(NULL, dtype, 2, two_by_three, TDSL_CPU, &tensor);
        DLManagedTensor *managed = tdsl_tensor_to_dlpack(tensor);
        assert_memory_equal(&managed->dl_tensor.dtype, &types[dtype], sizeof *types);
        assert_int_equal(tdsl_tensor_from_dlpack(NULL, managed, &shared), TDSL_OK);
        assert_true(shared->data == tensor->data && shared->dtype == dtype && shared->rank == 2);
        assert_memory_equal(shared->shape, two_by_three, sizeof two_by_three);
        tdsl_tensor_free(shared);
    }
}

static float elements[8];
static int64_t sizes[] = {2, 3};

static DLTensor matrix(void) {
    return (DLTensor){.data = elements, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = sizes};
}

static void count_deletion(DLManagedTensor *managed) {
    ++*(int *)managed->manager_ctx;
}

TEST(a_foreign_tensor_is_deleted_once) {
    int deletions = 0;
    DLManagedTensor managed = {matrix(), &deletions, count_deletion};
    tdsl_tensor *tensor;
    managed.dl_tensor.strides = (int64_t[]){1, 2};
    assert_failure(NULL, tdsl_tensor_from_dlpack(NULL, &managed, &tensor), TDSL_ERROR_ARGUMENT,
                   "the DLPack tensor has strides that are not contiguous and row-major");
    managed.dl_tensor.strides = (int64_t[]){3, 1};
    managed.dl_tensor.byte_offset = 8;
    assert_int_equal(tdsl_tensor_from_dlpack(NULL, &managed, &tensor), TDSL_OK);
    assert_ptr_equal(tensor->data, elements + 2);
    assert_int_equal(deletions, 0);
    tdsl_tensor_free(tensor);
    assert_int_equal(deletions, 1);
}

TEST(test_exports_have_strides) {
    static const int64_t shapes[][3] = {{2, 3, 4}, {2, 0, 4}}, expected[][3] = {{12, 4, 1}, {4, 4, 1}};
    for (size_t i = 0; i < COUNT(shapes); i++) {
        tdsl_tensor *tensor;
        assert_int_equal(tdsl_tensor_empty(NULL, TDSL_F32, 3, shapes[i], TDSL_CPU, &tensor), TDSL_OK);
        const VersionedTensor *versioned = (VersionedTensor *)tdsl_tensor_to_dlpack_versioned(tensor, false);
        assert_memory_equal(versioned->dl_tensor.strides, expected[i], sizeof *expected);
        assert_memory_equal(tdsl_tensor_to_dlpack(tensor)->dl_tensor.strides, expected[i], sizeof *expected);
        tdsl_tensor_free(tensor);
    }
}

static void count_versioned_deletion(struct DLManagedTensorVersioned *managed) {
    ++*(int *)((VersionedTensor *)managed)->manager_ctx;
}

static tdsl_status import_versioned(VersionedTensor *managed, tdsl_tensor **tensor) {
    return tdsl_tensor_from_dlpack_versioned(NULL, (struct DLManagedTensorVersioned *)managed, tensor);
}

TEST(test_versioned_tensor_is_checked_and_deleted_once) {
    // The offsets that dlpack.h gives on a 64-bit machine.
    assert_true(offsetof(VersionedTensor, deleter) == 16 && offsetof(VersionedTensor, flags) == 24 &&
                offsetof(VersionedTensor, dl_tensor) == 32);
    int deletion_count = 0;
    VersionedTensor source = {2, 0, &deletion_count, count_versioned_deletion, .dl_tensor = matrix()};
    tdsl_tensor *tensor;
    assert_failure(NULL, import_versioned(NULL, &tensor), TDSL_ERROR_ARGUMENT, "the DLPack tensor is a null pointer");
    assert_failure(NULL, import_versioned(&source, &tensor), TDSL_ERROR_ARGUMENT,
                   "the DLPack tensor has version 2.0, and only 1.x is supported");
    source.major = 1;
    source.minor = 99;
    assert_int_equal(import_versioned(&source, &tensor), TDSL_OK);
    assert_false(tensor->is_read_only);

    struct DLManagedTensorVersioned *managed = tdsl_tensor_to_dlpack_versioned(tensor, false);
    const VersionedTensor *exported = (VersionedTensor *)managed;
    assert_true(exported->major == 1 && exported->flags == 0 && exported->dl_tensor.data == elements);
    assert_int_equal(deletion_count, 0);
    exported->deleter(managed);
    assert_int_equal(deletion_count, 1);
}

TEST(test_read_only_flag_is_enforced_and_kept) {
    tdsl_tensor *writable, *original, *read_only;
    assert_int_equal(tdsl_tensor_zeros(NULL, TDSL_F32, 2, two_by_three, TDSL_CPU, &writable), TDSL_OK);
    assert_int_equal(tdsl_tensor_zeros(NULL, TDSL_F32, 2, two_by_three, TDSL_CPU, &original), TDSL_OK);
    assert_int_equal(
        tdsl_tensor_from_dlpack_versioned(NULL, tdsl_tensor_to_dlpack_versioned(original, true), &read_only), TDSL_OK);
    assert_true(read_only->is_read_only);
    assert_int_equal(tdsl_tensor_copy(NULL, writable, read_only), TDSL_OK);
    assert_failure(NULL, tdsl_tensor_copy(NULL, read_only, writable), TDSL_ERROR_ARGUMENT,
                   "cannot copy to a read-only tensor");
    assert_null(tdsl_tensor_to_dlpack(read_only));
    assert_int_equal(((VersionedTensor *)tdsl_tensor_to_dlpack_versioned(read_only, false))->flags, 1);
    tdsl_tensor_free(read_only);
    tdsl_tensor_free(writable);
}

// As the checked entry of `def f(x: f32[B, 3])` does.
static tdsl_status check(const DLTensor *x) {
    tdsl_context *call = tdsl_begin_v1(NULL);
    const int64_t *shape = tdsl_dlpack_accept(call, "x", "f32[B, 3]", x, TDSL_F32, 2, TDSL_CPU);
    if (shape)
        tdsl_dlpack_check_shape(call, "x", "f32[B, 3]", x, (int64_t[]){shape[0], 3});
    return tdsl_end(call);
}

#define assert_refused(change, message)                                                                                \
    do {                                                                                                               \
        DLTensor x = matrix();                                                                                         \
        change;                                                                                                        \
        assert_failure(NULL, check(&x), TDSL_ERROR_ARGUMENT, "'x' must be " message);                                  \
    } while (0)

TEST(a_checked_entry_names_what_is_wrong) {
    int64_t wide[] = {2, 4}, negative[] = {-1, 3}, one_row[] = {1, 3}, padded[] = {4, 1};
    assert_failure(NULL, check(NULL), TDSL_ERROR_ARGUMENT, "'x' must be f32[B, 3], but is a null pointer");
    assert_refused(x.dtype.code = kDLInt, "f32[B, 3], but is i32[2, 3]");
    assert_refused(x.dtype.lanes = 4, "f32[B, 3], but has an unsupported dtype");
    assert_refused(x.ndim = 1, "f32[B, 3], but is f32[2]");
    assert_refused(x.shape = wide, "f32[B, 3], which here is f32[2, 3], but is f32[2, 4]");
    assert_refused(x.shape = negative, "f32[B, 3], but has an impossible shape");
    assert_refused(x.strides = padded, "f32[B, 3], but has strides that are not contiguous and row-major");
    assert_refused(x.byte_offset = 1, "f32[B, 3], but is not aligned to its elements");
    assert_refused(x.device.device_type = kDLCUDA, "on the CPU, but is on a CUDA device");

    DLTensor row = matrix();
    row.shape = one_row;
    row.strides = padded;
    assert_int_equal(check(&row), TDSL_OK);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tensors_are_made_and_copied),
        cmocka_unit_test(impossible_tensors_are_refused),
        cmocka_unit_test(every_dtype_passes_through_dlpack_without_a_copy),
        cmocka_unit_test(a_foreign_tensor_is_deleted_once),
        cmocka_unit_test(test_exports_have_strides),
        cmocka_unit_test(test_versioned_tensor_is_checked_and_deleted_once),
        cmocka_unit_test(test_read_only_flag_is_enforced_and_kept),
        cmocka_unit_test(a_checked_entry_names_what_is_wrong),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
