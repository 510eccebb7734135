// The passes on a loop's body, which is a Program with a `call`, and what they share with the backends.
#pragma once

#include "passes/passes.h"

// ---- calls.c

// Schedules the kernel of a STAGE_LOOP. Only that of a call is added to the program.
void schedule_loop_stage(Program *program, Kernel *kernel);
bool program_is_loop(const Program *program); // the body of a loop, but not of a branch
// The number of times that the cost models assume a loop's body runs. 1 for any other program.
double estimate_iterations(const Program *program);

// ---- hoist.c

// Whether `expr` has the same values over `domain` at each iteration, and a copy of them may be made before the loop.
bool can_hoist_expr(const Program *program, const Shape *domain, const Expr *expr);
KernelList get_hoisted_kernels(const Program *body);
KernelList get_iterated_kernels(const Program *body); // the others

// ---- loop_kernels.c

// Whether the loop has requirements, or a loop in it does.
bool loop_has_requirements(const Graph *body);
// Whether one launch runs the whole loop. Requires the body's schedule.
bool should_run_in_one_launch(const Program *body);
// The kernels of such a launch, in order, with those of the nested loops.
KernelList list_loop_kernels(const Program *body);

// ---- written_region.c

// Returns a view of the body's `parameter` that has every element that the loop may write.
IndexMap find_written_region(const OutlinedLoop *loop, int parameter);

// ---- undo_stacks.c

enum { UNWRITTEN_OFFSET = -1 };

// Whether a LoopUndoLog suits `write`, which is the only change to a variable in each iteration of `region`.
bool should_log_write(const Region *region, const Node *write);
Node *build_written_offsets(const Node *write); // row-major, in its base
Node *build_overwritten_values(const Node *write);

// ---- double_buffer.c

Tensor *get_copied_tensor(const Kernel *kernel); // of a kernel that `is_swap`
