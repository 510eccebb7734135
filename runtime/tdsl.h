// libtdsl: the runtime of the functions that tdslc compiles. It needs only libc and libm.
//
// Most programs need nothing from this header. Include the one that tdslc wrote, and pass NULL for the context:
//
//     if (nn_softmax(NULL, rows, columns, x, result) != TDSL_OK)
//         fprintf(stderr, "%s\n", tdsl_message(NULL));
//
// The rest is for hosts that want to choose the threads, the memory or the random numbers, and for those that
// keep tensors in .npy files or share them through DLPack. Nothing here aborts, exits or prints unasked.
#ifndef TDSL_H
#define TDSL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct tdsl_context tdsl_context;

// ---- Statuses
//
// A compiled function that fails has left every parameter as it was. These values never change.

typedef enum tdsl_status {
    TDSL_OK = 0,
    TDSL_ERROR_SIZE = 1,      // a size is negative, too large, or breaks one of the function's conditions
    TDSL_ERROR_BUFFER = 2,    // a pointer is null, or a buffer that is written overlaps another
    TDSL_ERROR_VALUE = 3,     // the data is at fault: an index out of range, an integer division by zero
    TDSL_ERROR_MEMORY = 4,    // an allocation failed
    TDSL_ERROR_WORKSPACE = 5, // the workspace that the caller supplied is too small
    TDSL_ERROR_ARGUMENT = 6,  // a wrong dtype, shape, device, stride or setting
    TDSL_ERROR_BUSY = 7,      // the context is serving another call, whose message is left alone
    TDSL_ERROR_DEVICE = 8,    // the device is missing, or it failed
    TDSL_ERROR_FILE = 9,      // a file can't be read or written, or is malformed
} tdsl_status;

// What went wrong in the context's last failure, such as "nn.tdsl:12:9: index 10 is out of range", or "" if it has
// had none. The text belongs to the context, and lasts until its next failure.
const char *tdsl_message(tdsl_context *context);

// ---- Contexts
//
// A context holds the threads, the workspace, the random state and the last message. It serves one call at a time.
//
// NULL, wherever a context is asked for, is the calling thread's default context, so any number of threads may pass
// it at once. Default contexts share one random state. What one holds is released when its thread ends.

// The host's own memory. `allocate` gives `bytes` aligned to 64, or NULL. `release` is told the same `bytes`.
typedef struct tdsl_allocator {
    void *(*allocate)(void *user, size_t bytes);
    void (*release)(void *user, void *memory, size_t bytes);
    void *user;
} tdsl_allocator;

// A new context, or NULL if there is no memory. It takes all its memory, and that of the tensors made with it, from
// `allocator`, which is copied. NULL means the C library's.
tdsl_context *tdsl_context_create(const tdsl_allocator *allocator);
void tdsl_context_destroy(tdsl_context *context); // does nothing with NULL

// Releases what the calling thread's default context holds now, instead of at the thread's exit. A thread that may exit
// while another calls dlclose() must call this first, because the release at exit runs the library's code.
tdsl_status tdsl_release_default_context(void);

// ---- CUDA
//
// A function compiled with `--device cuda` queues its work in the thread's current CUDA context, or if there is none in
// the first device's primary one, and returns. Once it has been called with the same sizes, it neither allocates nor
// waits, and can be captured in a graph. The exceptions are functions that print or have a computed size.
//
// A context's calls never overlap on a device: each starts after the previous one, on whichever stream. A graph's
// replays count as calls, in the order of their launches. A graph keeps the device memory that it uses until it is
// destroyed, even if the context is destroyed first.

struct CUstream_st; // what a CUstream or a cudaStream_t points to

// Where the context queues its work. NULL, as at first, is the legacy default stream. The stream must exist during each
// call that queues work on it, and may be destroyed as soon as the last has returned.
tdsl_status tdsl_set_stream(tdsl_context *context, struct CUstream_st *stream);

// Waits for the calls that the context has queued on a device and for their replays, and returns any fault that they
// found. A call on the CPU has finished when it returns, and leaves nothing to wait for.
tdsl_status tdsl_synchronize(tdsl_context *context);

// ---- Threads
//
// Results are the same for any number of threads, and in any floating-point mode of the caller's.
//
// Contexts share one pool, of TDSL_NUM_THREADS threads or else one for each processor that the process may use. The
// caller is one of them, and a call that finds the pool busy runs alone. Threads start when first needed and sleep
// when idle. If one can't be started, the others do its work. The pool carries on after fork() and ends at dlclose().

enum { TDSL_MAX_THREADS = 1024 };

// Gives the context a pool of its own, of `count` threads with the caller. 0 goes back to the shared pool.
tdsl_status tdsl_set_threads(tdsl_context *context, int count);
int tdsl_threads(tdsl_context *context);

// The host's own threads: it must call `body(closure, worker)` once for each `worker` from 0 to `count - 1`, and
// return when they all have. They may run at once or in turn, in any order: they balance the work among themselves.
typedef void tdsl_parallel_for(void *user, int count, void (*body)(void *closure, int worker), void *closure);

// Runs the context's kernels through `parallel_for`, with a `count` of at most `workers`, in place of any pool.
tdsl_status tdsl_set_parallel_for(tdsl_context *context, tdsl_parallel_for *parallel_for, void *user, int workers);

// ---- Workspace
//
// A function keeps its intermediate values in a workspace. The context allocates one, and reuses it from call to call.

// Has the context use this memory instead, of any alignment, and frees its own. Each compiled function has a companion
// that gives the bytes it needs for any sizes up to given ones, which depend on the context's threads. NULL goes back
// to the context's own. For functions that run on a GPU it is device memory.
tdsl_status tdsl_set_workspace(tdsl_context *context, void *memory, size_t bytes);

// ---- Random numbers
//
// The numbers that a call draws depend only on this state, and each call of a function that draws any adds 1 to the
// offset. Until the host sets the state, the seed is:
//
// - the top-level torch.manual_seed() of the file, from the first call that draws and whose file has one;
// - before that, one from the operating system. If that has none, the call returns TDSL_ERROR_DEVICE;
// - in the child of a fork(), a new one from the operating system, which no top-level seed replaces.
//
// A state that the host has set is kept across fork(). Setting a state that tdsl_get_random_state() returned repeats
// the numbers that followed it. For that, seeds whose high 24 bits are 0xD5E7A9 are reserved: a top-level seed replaces
// them.

typedef struct tdsl_random_state {
    uint64_t seed, offset;
} tdsl_random_state;

tdsl_status tdsl_set_random_state(tdsl_context *context, tdsl_random_state state);
tdsl_status tdsl_get_random_state(tdsl_context *context, tdsl_random_state *state);
// The state that the context's last call drew its numbers from, even if other threads share that state. Set it to
// repeat that call's numbers. It is undefined unless that call drew any, and was not captured in a graph.
tdsl_status tdsl_get_last_random_state(tdsl_context *context, tdsl_random_state *state);

// ---- Tensors
//
// Compiled functions take plain pointers, so these are a convenience: storage that knows its type and its place.

typedef enum tdsl_dtype {
    TDSL_BOOL, // one byte, true if not 0
    TDSL_U8,
    TDSL_I8,
    TDSL_I16,
    TDSL_I32,
    TDSL_I64,
    TDSL_F16,
    TDSL_BF16,
    TDSL_F32,
    TDSL_F64,
    TDSL_C64,  // tdsl_complex64
    TDSL_C128, // tdsl_complex128
} tdsl_dtype;

// These have the layout of C's `float _Complex` and `double _Complex`, and of C++'s `std::complex`.
typedef struct tdsl_complex64 {
    float real, imag;
} tdsl_complex64;
typedef struct tdsl_complex128 {
    double real, imag;
} tdsl_complex128;

const char *tdsl_dtype_name(tdsl_dtype dtype); // as the language writes it; NULL if there is no such dtype
size_t tdsl_dtype_bytes(tdsl_dtype dtype);     // 0 if there is no such dtype

typedef enum tdsl_device {
    TDSL_CPU,
    TDSL_CUDA,
    TDSL_PINNED, // host memory that a CUDA device copies from and to directly
} tdsl_device;

enum { TDSL_MAX_RANK = 32 };

// Contiguous and row-major. Only the functions below make one. Read its fields, but leave them as they are.
typedef struct tdsl_tensor {
    void *data;
    tdsl_dtype dtype;
    tdsl_device device;
    int rank;
    int64_t shape[TDSL_MAX_RANK];
    int64_t count;     // of elements
    bool is_read_only; // it was imported with DLPack's read-only flag: pass `data` only where it is const
} tdsl_tensor;

// Each function that makes a tensor sets `*tensor` to it, or to NULL if it fails. A tensor may outlive its context.
// New storage is aligned to 64 bytes. That of an empty tensor holds anything until it is written.
tdsl_status tdsl_tensor_empty(tdsl_context *context, tdsl_dtype dtype, int rank, const int64_t *shape,
                              tdsl_device device, tdsl_tensor **tensor);
tdsl_status tdsl_tensor_zeros(tdsl_context *context, tdsl_dtype dtype, int rank, const int64_t *shape,
                              tdsl_device device, tdsl_tensor **tensor);
// A tensor over `data`, which stays the caller's and must outlive it.
tdsl_status tdsl_tensor_borrow(tdsl_context *context, tdsl_dtype dtype, int rank, const int64_t *shape,
                               tdsl_device device, void *data, tdsl_tensor **tensor);
void tdsl_tensor_free(tdsl_tensor *tensor); // does nothing with NULL

// Copies between tensors of one dtype and shape, on any devices. A copy to or from TDSL_CUDA is queued on the context's
// stream, and if the other is TDSL_CPU it then waits, and returns any fault that the device has found.
tdsl_status tdsl_tensor_copy(tdsl_context *context, tdsl_tensor *to, const tdsl_tensor *from);

// Prints a tensor in host memory as PyTorch does, and then a newline.
tdsl_status tdsl_tensor_print(tdsl_context *context, const tdsl_tensor *tensor, FILE *file);

// Reads a NumPy .npy file into a CPU tensor: any version, either byte order, C or Fortran order.
tdsl_status tdsl_tensor_load(tdsl_context *context, const char *path, tdsl_tensor **tensor);
// Writes a tensor in host memory as a .npy file, which appears whole or not at all. NumPy has no bf16, so that is
// written as f32, which holds every value.
tdsl_status tdsl_tensor_save(tdsl_context *context, const tdsl_tensor *tensor, const char *path);

// ---- State
//
// The tensors that a file's top-level modules, optimizers and variables keep between calls. The file's header declares
// PREFIX_state, which is this type, and PREFIX_state_create(). Calls that only read a state may share it between
// threads. A call that writes it, and a load, must be its only user.

typedef struct tdsl_state tdsl_state;

void tdsl_state_destroy(tdsl_state *state); // does nothing with NULL

// The names, such as "net.blocks.0.weight", for `index` from 0, and then NULL. A tied weight has several.
const char *tdsl_state_get_name(const tdsl_state *state, int64_t index);
// The tensor of that name, or NULL. It lasts as long as the state, and tdsl_tensor_free() does nothing with it.
tdsl_tensor *tdsl_state_get_tensor(const tdsl_state *state, const char *name);

// Writes the state and the context's random state as a safetensors file. After a crash or a full disk, `path` is the
// complete old file or the complete new one, and after TDSL_OK the new one is on storage.
tdsl_status tdsl_state_save(tdsl_context *context, const tdsl_state *state, const char *path);

// Reads a safetensors file, or the shards that an index.json lists. Each top-level variable must be there in full or
// not at all. A file from tdsl_state_save() also sets the context's random state. A failed load changes nothing.
tdsl_status tdsl_state_load(tdsl_context *context, tdsl_state *state, const char *path);

// All zeros gives tdsl_state_load().
typedef struct tdsl_load_options {
    const char *variable; // loads only this top-level variable, and not the random state
    bool allows_partial;  // accepts a file that has only part of a variable, or has more layers
} tdsl_load_options;

tdsl_status tdsl_state_load_with_options(tdsl_context *context, tdsl_state *state, const char *path,
                                         tdsl_load_options options);

// ---- DLPack
//
// Neither direction copies. Include <dlpack/dlpack.h> to look inside the structures.

struct DLManagedTensor;
struct DLManagedTensorVersioned;

// The same tensor as DLPack describes it. Pass its `dl_tensor` to a compiled function's checked entry, or hand the
// whole to another library: calling its deleter takes the place of tdsl_tensor_free(). NULL for a read-only
// tensor, since this structure has no such flag.
struct DLManagedTensor *tdsl_tensor_to_dlpack(tdsl_tensor *tensor);
// Takes over a contiguous tensor, whose deleter tdsl_tensor_free() will call. If this fails, it is still the caller's.
tdsl_status tdsl_tensor_from_dlpack(tdsl_context *context, struct DLManagedTensor *managed, tdsl_tensor **tensor);

// The same two for DLPack 1.x. The export has the read-only flag if `is_read_only` or the tensor's own field is true.
struct DLManagedTensorVersioned *tdsl_tensor_to_dlpack_versioned(tdsl_tensor *tensor, bool is_read_only);
tdsl_status tdsl_tensor_from_dlpack_versioned(tdsl_context *context, struct DLManagedTensorVersioned *managed,
                                              tdsl_tensor **tensor);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
