// vmap: a function is traced once, on `x[t]` for a symbol t, and ir/batch.h then batches the nodes that it built.
//
// On the tape, the whole batch is one call. Its gradient rule traces the backward pass of one example and batches that
// in the same way, so no operation or gradient rule has a batched form of its own.
#pragma once

#include "frontend/trace/tensor.h"

// Reports an error if `tensor` was made in a vmap that has returned, and differs between its examples.
void check_not_escaped(Evaluator *e, const TensorImpl *tensor);
// Reports an error if the new value of `base` differs between the examples of a vmap that only captures `base`.
void check_batched_write(Evaluator *e, const TensorImpl *base);
