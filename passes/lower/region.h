// The loop IR's loop over the iterations of a region, for the host and for kernels.
#pragma once

#include "passes/lower/lower.h"

// Also binds the region's index. `condition` is a bool variable, or NULL.
Inst *begin_region_loop(Builder *b, const Region *region, Inst *trip_count, Inst *condition);

// Starts the launch that runs all of `call`, whose kernels are `kernels`.
KernelLowering begin_loop_launch(const LoopCall *call, const LoweringHooks *hooks, KernelList kernels);
// Adds the arguments for the conditions of the loops. Like other memories, they must precede all size arguments.
void add_condition_arguments(KernelLowering *k, const LoopCall *call);
// Emits the loop, and calls the hook `lower_task` for each kernel in it.
void lower_loop_call(KernelLowering *k, const LoopCall *call);
