// Shared by the files that build entry points. All of them emit scalar code that runs on any CPU of the triple.
#pragma once

#include "passes/backend.h"
#include "passes/host/entry.h"
#include "runtime/abi.h"

#define TYPE_F64 ((Type){DTYPE_F64, 1})
#define TYPE_BOOL ((Type){DTYPE_BOOL, 1})
#define TYPE_I32 ((Type){DTYPE_I32, 1})
#define TYPE_STATUS TYPE_I32
#define TYPE_SIZE_T TYPE_POINTER // which has its width on every target
#define CALL_RUNTIME(host, function, result, ...)                                                                      \
    emit_call_c(&(host)->b, #function, result, COUNT_OF(((Inst *[]){__VA_ARGS__})), (Inst *[]){__VA_ARGS__})

typedef LIST(int32_t) IndexTable;

// A host function under construction. If its result is a status, it owns the call and ends it on return. If its
// result is a bool, false means that the call has failed.
typedef struct Host {
    Builder b;
    const Signature *signature;
    Inst *call, *frame;
    Inst *guarded_magnitude; // an f64 bound on the sizes guarded since the last check, or NULL
    Map guarded_sizes;
} Host;

// The base addresses that a plan's launches use. Those that it doesn't need are NULL.
typedef struct PlanAddresses {
    Inst *workspace, *constants, *fault, *random_state;
} PlanAddresses;

// How the host runs a plan on a device.
typedef struct HostHooks {
    tdsl_device device;
    const char *launch_function;       // in the runtime: `void (call, kernel, arguments, task_count)`
    const char *check_tensor_function; // likewise `status (call, name, DLTensor *)`, or NULL
    DType kernel_dtype;                // of what emit_kernel() returns
    Inst *(*emit_kernel)(Host *host, const LaunchPlan *plan, const Launch *launch);
    // Reserves the plan's memory, and advances the random state if `plan->draws_random_numbers`.
    PlanAddresses (*emit_prologue)(Host *host, const LaunchPlan *plan, Inst *workspace_bytes, Inst *scratch_bytes);
    Inst *(*emit_constant_address)(Host *host, const LaunchPlan *plan, const PlanAddresses *addresses, Memory memory);
    // Waits for the launches, and returns a copy in the host's memory. NULL if kernels run in the host's address space.
    Inst *(*emit_fetch)(Host *host, Inst *address, Size bytes);
} HostHooks;

Host host_new(const Signature *signature, const char *name, Type result);
Host host_new_helper(const Signature *signature, const char *name, Type result); // with parameters (call, frame)
Inst *host_call_helper(Host *host, Function *helper);
void host_begin_call(Host *host, Inst *context);
void host_return(Host *host);
void host_return_if(Host *host, Inst *condition); // a bool, or a status, which is true unless it is TDSL_OK
// Fails the call with `status` and returns. `node_addresses` has the address of each node's value in `message`.
void host_emit_error(Host *host, tdsl_status status, const Message *message, Inst *const *node_addresses);
void host_fail_if(Host *host, Inst *condition, tdsl_status status, Message message);
void host_bind_sizes(Host *host); // binds each size symbol to its slot in the frame

Inst *host_emit_string(Host *host, const char *text);
Inst *host_emit_source_location(Host *host, Span span);
Inst *host_emit_top_level_random_state(Host *host); // a pointer to a tdsl_random_state, or null
Inst *host_emit_table(Host *host, IndexTable table);
Inst *host_emit_array(Host *host, Inst *const *values, int count);    // on the stack
Inst *host_emit_size_array(Host *host, const Size *sizes, int count); // likewise
Inst *host_is_null(Host *host, Inst *pointer);
Inst *emit_slot_address(Host *host, Inst *slots, Inst *index);
Inst *load_slot(Host *host, Type type, Inst *slots, int index);
void store_slot(Host *host, Inst *slots, int index, Inst *value);
Inst *load_table_entry(Host *host, Inst *table, Inst *row, int column); // table[row + column], as an i64

// ---- sizes.c

// `bool (call, frame)`: whether the sizes meet the requirements, and leave every tensor's bytes within the limit.
Function *build_size_check(const Signature *signature, const char *name);
// Makes the next host_check_guarded_sizes() fail the call unless `count * size` can be computed without overflow.
void host_guard_size(Host *host, Size size, int count);
void host_check_guarded_sizes(Host *host);
// "PROBLEM: B = {}, n = {}", with each run-time size and int parameter.
Message host_describe_sizes(const Host *host, const char *problem);
// Fails the call if some int expression of the graph would wrap.
void host_check_int_overflow(Host *host);
Size slot_bytes(const Signature *signature, const AbiSlot *slot);

// ---- host_ops.c

enum { SLOT_ALIGNMENT = 64 }; // of workspace slots, in bytes: a cache line, and the widest vector

SizeList get_scratch_sizes(const LaunchPlan *plan); // the distinct nonzero `scratch_bytes` of its launches
// `void (call, frame)`: reserves the plan's memory and runs its host ops. A guarded plan needs `plain_function`.
Function *build_plan_function(const Signature *signature, const LaunchPlan *plan, const char *name, bool is_timed,
                              Function *plain_function);

// ---- workspace.c

typedef struct MemoryBound {
    Inst *workspace_bytes, *scratch_bytes; // each is at most SIZE_LIMIT, which means too large
} MemoryBound;

// Bounds the memory of every call on a CPU of this `level` whose sizes are each between 0 and those in the frame.
MemoryBound host_bound_memory(Host *host, LaunchPlanList plans, Inst *level);

// ---- launch.c

// With only `host` and `plan` set, it emits each launch inline and times none.
typedef struct Launcher {
    Host *host;
    const LaunchPlan *plan;
    bool is_in_loop;
    Function *table_runner; // NULL if launches are emitted inline
    Inst *values;
    Map value_indices; // by value: its index in `values`
    Map kernels;
    IndexTable rows;
    int row_count;
    Inst *timestamps; // NULL unless launches are timed
} Launcher;

Launcher launcher_new(Host *host, const LaunchPlan *plan, HostOpList ops, bool is_timed);
// The launch may be deferred until launcher_flush().
void launcher_add(Launcher *launcher, const Launch *launch, InstList arguments);
void launcher_flush(Launcher *launcher);
// If launches are timed, the code between these two counts as one.
void launcher_begin_timing(Launcher *launcher);
void launcher_end_timing(Launcher *launcher);

// ---- checked.c

// Validates each DLTensor in the frame and replaces it with its data pointer. Fills the dim slots from their shapes.
void host_unwrap_tensors(Host *host, Function *size_check, const HostHooks *hooks);
