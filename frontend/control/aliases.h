// Aliasing through run-time control flow.
//
// A variable that a loop or a branch assigns gets a tensor with storage of its own, but in PyTorch it is one of the
// tensors that were assigned: its *sources*. That is harmless until one of two tensors that may be the same is written,
// and the other is then read, which is an error.
#pragma once

#include "frontend/trace/tensor.h"

bool contains_tensor(TensorImplList list, const TensorImpl *tensor);
bool lists_intersect(TensorImplList a, TensorImplList b);
bool add_unique_tensor(Compiler *c, TensorImplList *list, TensorImpl *tensor); // returns whether it was new
// The base of `tensor`, and all its sources.
TensorImplList list_possible_bases(Evaluator *e, const TensorImpl *tensor);
// Tensors with the same `group`, which may be NULL, are distinct at any one time although their sources overlap, as two
// buffers that a loop swaps are. That doesn't apply to a source whose own group it is.
void set_merge_sources(Evaluator *e, TensorImpl *merged, TensorImplList sources, const void *group);
void record_merge_hazards(Evaluator *e, TensorImpl *base);     // at a write
void check_merge_hazard(Evaluator *e, const TensorImpl *base); // at a read
bool has_merge_hazard(const TensorImpl *base);
extern const char merge_hazard_error[];
// Report an error if the answer to `a is b`, or `tensor.grad`, depends on which of its sources a tensor is.
void check_merged_identities(Evaluator *e, const TensorImpl *a, const TensorImpl *b);
void check_merged_gradient(Evaluator *e, const TensorImpl *tensor);
