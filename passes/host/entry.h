// The exported entry points: they validate a call, select a plan for the CPU and the sizes, and run it.
#pragma once

#include "ir/plan.h"
#include "passes/host/signature.h"

// Gives the plan's functions unique names, SYMBOL.TARGET.KERNEL, which identify them in a profile.
void entry_name_kernels(const Signature *signature, const LaunchPlan *plan);
void entry_name_prefix_kernels(const Signature *signature, const LaunchPlan *plan); // those of all its prefixes

// Returns the typed, checked and packed entries, the `_shapes` and `_workspace` queries, and all of their callees.
FunctionList entry_build(const Signature *signature, LaunchPlanList plans);

// The packed entry alone: `tdsl_status NAME(tdsl_context *, const int64_t *frame)`, with the state's slots too.
// If `is_timed`, an extra slot points to two `struct timespec` per launch, which receive its start and end times.
// A call whose guard fails sets that slot to 0.
Function *entry_build_packed(const Signature *signature, LaunchPlanList plans, const char *name, bool is_timed);

// What tdsl_set_workspace() needs to run any of `plans` on one thread, or -1 if that depends on run-time sizes.
enum { UNKNOWN_WORKSPACE_BYTES = -1 };
int64_t get_fixed_workspace_bytes(LaunchPlanList plans);
