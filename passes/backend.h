// The interface of a backend: its pass lists and its hooks for the shared passes. See cpu/backend.c and gpu/backend.c.
#pragma once

#include "ir/tile.h"

// A pass list ends with an entry whose `name` is NULL. TDSL_DISABLE can disable a pass if `is_optional`.
typedef struct Pass {
    const char *name;
    void (*run)(Program *program);
    bool is_optional;
} Pass;

typedef struct KernelPass {
    const char *name;
    void (*run)(Program *program, Kernel *kernel);
    bool is_optional;
} KernelPass;

typedef struct Backend {
    const Pass *passes;
    const KernelPass *kernel_passes, *message_kernel_passes; // which the `schedule` pass runs on each class of kernel
    const char *task_description;                            // for --explain: where a kernel of one task runs

    // Multiversioning. The first hook may be NULL. The second returns the other variants, in dispatch order.
    Variant (*choose_main_variant)(const Graph *graph);
    VariantList (*choose_small_variants)(const Program *main_program);
    bool has_fast_paths; // see pipeline_add_fast_paths()

    // Fusion. The hook sets the kernel's `cycles` and `work`, and improves each axis's `estimated_tile_size`.
    void (*estimate_kernel)(const Program *program, Kernel *kernel);
    int max_fused_stages; // bounds compile time, which is superlinear in the size of a kernel
    bool always_recomputes_superlinear;
    double read_cycles; // for the host to wait for the device and read a value

    // Scheduling
    bool has_serial_scans;     // a scan runs on one thread, so it can pass its values to a scatter in registers
    bool has_strided_stores;   // a vector's lanes can be stored to elements that are not adjacent
    bool fuses_combines;       // the kernel that reads a reduction may combine its partial results
    int partial_row_alignment; // in bytes, between the tasks' partial results if each is one row
    bool (*needs_initializer)(const Nest *nest); // whether a separate nest must initialize its accumulators
    void (*schedule_nests)(Program *program, Kernel *kernel); // at least those that have no schedule

    // Lowering
    Launch *(*lower_launch)(Program *program, KernelList kernels);
    Launch *(*lower_loop_launch)(const LoopCall *call); // for should_run_in_one_launch()
    bool checks_in_kernels; // a launch tests its own checks and computes their messages; otherwise the host does
    const struct HostHooks *host;
} Backend;
