// What generated code calls. It is not for people. An object must work or fail to link, so a function whose contract
// changes gets a new name, and any other incompatible change increments the version in tdsl_begin's name.
//
// An entry goes like this. A failure is remembered in the call, and tdsl_end() returns it.
//
//     tdsl_context *call = tdsl_begin_v1(context);
//     if (!call)
//         return TDSL_ERROR_BUSY;
//     if (N < 0)
//         return tdsl_fault(call, TDSL_ERROR_SIZE, "nn.tdsl:3:1", "N is {}", &N), tdsl_end(call);
//     if (tdsl_check_buffers(call, "nn.tdsl:3:1", "result\0x", buffers, 2, 1))
//         return tdsl_end(call);
//     char *workspace = tdsl_reserve(call, workspace_bytes, scratch_bytes);
//     if (!workspace)
//         return tdsl_end(call);
//     tdsl_launch(call, kernel, arguments, task_count);
//     return tdsl_end(call);
//
// Every argument and result is an i64 or a pointer, but for tdsl_status, which is an i32. A `where` is a position in
// the source, as "FILE:LINE:COLUMN". A `dtype` is a tdsl_dtype, which are in the order of the compiler's own.
#pragma once

#include "runtime/tdsl.h"

#pragma GCC visibility push(default)

// ---- Calls

// Takes the context, or this thread's default one, and sets the default floating-point mode. NULL if it is busy.
tdsl_context *tdsl_begin_v1(tdsl_context *context);
// Undoes that, and returns the call's status.
tdsl_status tdsl_end(tdsl_context *call);

// Fails the call with the message "WHERE: TEXT". Each {} in the text stands for the next of the values.
void tdsl_fault(tdsl_context *call, int64_t status, const char *where, const char *text, const int64_t *values);
// The same with values that are formatted as print() does. `pieces` is strings, each ended by a zero byte: text, and
// then any number of pairs of a field and text, and last an empty string. A field is '0' + dtype, and then either
// TDSL_NUMBER_FIELD and a format, or '0' + rank and a tensor's suffix. A number takes one of the values. A tensor
// takes its shape, and then the memory of its first TDSL_MESSAGE_ELEMENTS elements, padded if it has fewer.
enum {
    TDSL_NUMBER_FIELD = 'n',
    TDSL_MESSAGE_ELEMENTS = 64,
    TDSL_MESSAGE_WORDS = 256,        // the most that `values` has
    TDSL_MESSAGE_PIECE_BYTES = 1536, // the most that `pieces` has
};
void tdsl_fault_formatted(tdsl_context *call, int64_t status, const char *where, const char *pieces,
                          const int64_t *values);

// Two 8-byte slots in memory.
typedef struct tdsl_buffer {
    uintptr_t address;
    int64_t bytes; // not negative
} tdsl_buffer;

// Fails the call if a buffer that isn't empty is null, or overlaps a written one or the caller's workspace. The first
// `written_count` are the written ones. `names` holds a name for each, each ended by a zero byte.
tdsl_status tdsl_check_buffers(tdsl_context *call, const char *where, const char *names, const tdsl_buffer *buffers,
                               int64_t count, int64_t written_count);

// The workspace, aligned to 64, or NULL if this failed the call. `scratch_bytes` is the most that any of the call's
// kernels needs for one worker. A function that needs neither may leave this out.
void *tdsl_reserve(tdsl_context *call, int64_t workspace_bytes, int64_t scratch_bytes);
// The workspace and each worker's scratch memory are rounded up to the first. The caller's memory is aligned to the
// second.
enum { TDSL_SCRATCH_ALIGNMENT = 128, TDSL_ALIGNMENT = 64 };
// What the caller must supply for that, or -1 if it overflows. It is for use outside a call: `context` may be NULL.
int64_t tdsl_workspace_bytes(tdsl_context *context, int64_t workspace_bytes, int64_t scratch_bytes);
// The same for `thread_count` threads. tdslc calls it for the constants in a header.
int64_t tdsl_workspace_bytes_for_threads(int64_t thread_count, int64_t workspace_bytes, int64_t scratch_bytes);

// One operation of a size expression. `a` and `b` are the indices of earlier ones, but for the first two kinds.
enum {
    TDSL_SIZE_SYMBOL,   // stands for each value between 0 and frame[a]. All the symbols come first
    TDSL_SIZE_CONSTANT, // `a` is its low 32 bits, and `b` its high ones
    TDSL_SIZE_ADD,
    TDSL_SIZE_MUL,
    TDSL_SIZE_DIV, // rounds down; a divisor below 1 counts as 1
    TDSL_SIZE_MIN,
    TDSL_SIZE_MAX,
    TDSL_SIZE_IF_NONNEGATIVE, // `a` where `b >= 0`, and elsewhere 0
};
typedef struct tdsl_size_op {
    uint32_t kind, a, b;
} tdsl_size_op;
typedef struct tdsl_interval {
    int64_t min, max;
} tdsl_interval;

// An upper bound on the last operation, over all the values of the symbols. It is not negative, and never decreases as
// a word of `frame` gets further from 0. `values` is temporary memory for `op_count` intervals.
int64_t tdsl_maximize_size(const tdsl_size_op *ops, int64_t op_count, const int64_t *frame, tdsl_interval *values);

// Runs every task from 0 to `task_count - 1`, and returns when all have finished. One task runs on the caller and
// wakes nobody. `scratch` is the worker's own, and aligned to 64. A kernel that streams must fence before it returns.
typedef void tdsl_kernel(const int64_t *arguments, int64_t task, void *scratch);
void tdsl_launch(tdsl_context *call, tdsl_kernel *kernel, const int64_t *arguments, int64_t task_count);

// The seed and offset for this call, which last until it ends, or NULL if this failed the call. Use it once a call: it
// increments the context's offset. `top_level` is the state that the file's top-level statements leave, or NULL if they
// set no seed.
const int64_t *tdsl_advance_rng(tdsl_context *call, const tdsl_random_state *top_level);

// The best x86-64 code that this processor runs. TDSL_CPU=baseline or avx2 in the environment can lower it.
enum {
    TDSL_LEVEL_BASELINE, // x86-64
    TDSL_LEVEL_AVX2,     // x86-64-v3: with FMA, F16C, BMI and BMI2
    TDSL_LEVEL_AVX512,   // x86-64-v4: F, BW, CD, DQ and VL
    TDSL_LEVEL_AVX512_VNNI,
};
int64_t tdsl_cpu_level(void);

// ---- The checked entries, which take DLTensors
//
// Between tdsl_begin_v1() and tdsl_end(): accept each tensor, read the run-time sizes from the shapes, and check each
// shape. If the call ends well, pass the addresses to the typed function. `name` and `type` are for messages, as "x"
// and "f32[B, N]".

// The tensor's shape, or NULL if this failed the call: it is null, isn't contiguous, or has another dtype, rank or
// device. `device` is a tdsl_device.
const int64_t *tdsl_dlpack_accept(tdsl_context *call, const char *name, const char *type, const void *dl_tensor,
                                  int64_t dtype, int64_t rank, int64_t device);
// Fails the call unless an accepted tensor has this shape.
tdsl_status tdsl_dlpack_check_shape(tdsl_context *call, const char *name, const char *type, const void *dl_tensor,
                                    const int64_t *shape);
void *tdsl_dlpack_address(const void *dl_tensor);

// ---- Printing, to standard output, which is flushed by text that ends in a newline

void tdsl_print_text(const char *text);
// One element as Python prints a bool, an int or a float. `format` is a format specification such as ">8.3f", or "".
void tdsl_print_number(int64_t dtype, const void *element, const char *format);
// As PyTorch prints a tensor, with no newline. `suffix` is such as "requires_grad=True", or "".
void tdsl_print_tensor(int64_t dtype, int64_t rank, const int64_t *shape, const void *elements, const char *suffix);

// ---- Sorting, for kernels

// The positions of the least `count` keys, in stable ascending order, for `count <= length`. `scratch` is aligned to
// 8, and has 32 * length + 64 bytes.
void tdsl_argsort_i32(const int32_t *keys, int64_t length, int64_t count, int64_t *positions, void *scratch);
void tdsl_argsort_i64(const int64_t *keys, int64_t length, int64_t count, int64_t *positions, void *scratch);

#pragma GCC visibility pop
