// Helpers for the kernel passes of both backends.
#pragma once

#include "passes/passes.h"

// ---- copies.c

// Some axes of a nest's domain, outermost first.
typedef struct AxisOrder {
    int count;
    int axes[MAX_RANK];
} AxisOrder;

// Creates a tensor with one axis for each of `order`, and returns its load at the nest's point. In SPACE_SCRATCH it has
// the nest's tiles.
const Expr *create_temporary(Program *program, const Nest *nest, DType dtype, AxisOrder order, MemorySpace space);
// Returns a nest that stores `value` to the element that `destination` loads, over `axes` of the domain of `model` and
// in the same tiles. It has no schedule, and is in no tree.
Nest *create_copy_nest(Program *program, const Nest *model, Axes axes, const Expr *destination, const Expr *value);
// Evaluates at compile time a stage that copies a constant to another layout.
void fold_constant_copy(Program *program, const Stage *stage);
bool has_packed_copy(const Program *program, const Tensor *tensor); // from fold_constant_copy(), for any target

// ---- fusion/combines.c

// Moves the one stage of `combiner` into a kernel that has no schedule yet, if that is faster. `producer_id` is the
// index, before scheduling, of the kernel that wrote the partial results.
bool fuse_combine(Program *program, Kernel *combiner, int producer_id);

// ---- split_reductions.c

// Inserts a nest that sets the target of one of `nest`'s statements to the identity of its reduction.
void insert_initializer(Program *program, Kernel *kernel, const Nest *nest, const Statement *statement);
