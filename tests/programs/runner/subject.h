// A source file, compiled into this process to be tested.
#pragma once

#include "driver/call.h"

typedef struct SubjectFunction {
    const Signature *signature;
    Graph *reference;       // as the frontend made it, before any pass
    const char *diagnostic; // why it did not compile, or NULL
    int kernel_count;
    bool is_on_gpu;
    PackedEntry *entry;
    void *library; // with a runtime of its own
} SubjectFunction;
typedef LIST(SubjectFunction) SubjectFunctions;

// The kinds of code worth testing: each target, as --cpu names it, and three more. "fallback" is the last target as it
// is beside the others. "cramped" is this processor with tiny caches, so that small tensors are cut up as large ones
// are. "scalar" is this processor with a microcontroller's schedules, which have one lane.
StringList subject_cpus(Compiler *c);

// Tells which of a function's plans the test's calls may select.
typedef struct PlanFilter {
    bool (*may_select)(LaunchPlanList plans, int plan_index, int function_index, void *context);
    void *context;
} PlanFilter;

// `cpu` is one of those, or as for --cpu. If this processor lacks its instructions, the code has the same schedule and
// vectors, which LLVM splits into those that it has. Or it is "simulated-gpu", which needs the simulated driver in
// LD_LIBRARY_PATH.
// Fails if the frontend does, but a later failure is left in its function's diagnostic.
// If `filter` isn't NULL, the GPU kernels of the plans that it excludes are compiled, but return at once.
SubjectFunctions subject_load(Compiler *c, const char *path, const char *cpu, FrontendOptions options,
                              const PlanFilter *filter);
