// Shapes, and the index maps from each element of a view to an element of its source.
#pragma once

#include "ir/scalar.h"
#include "ir/size.h"

enum { MAX_RANK = 16 };

// Entries past the rank are NULL.
typedef struct Shape {
    int rank;
    Size sizes[MAX_RANK];
} Shape;

void shape_append(Shape *shape, Size size); // reports a compile error if the rank would exceed MAX_RANK
// Compares sizes by identity, not by proof. view_broadcast() converts between shapes that are only provably equal.
bool shape_equals(const Shape *a, const Shape *b);
bool shape_has_computed_size(const Shape *shape);
Shape shape_drop_axes(const Shape *shape, Axes axes);
// Convert between a tensor's shape and its node's, which for a complex `dtype` has an extra last axis of size 2.
Shape shape_add_component_axis(SizePool *pool, DType dtype, const Shape *shape);
Shape shape_drop_component_axis(DType dtype, const Shape *shape);
Size shape_count_elements(SizePool *pool, const Shape *shape);
const char *type_string(Compiler *c, DType dtype, const Shape *shape); // f32[B, 784], f32[()]

// For each point of `domain`, one index for each axis of a source, in terms of size_index(p, domain.sizes[p]).
// Where a condition is negative there is no source element, and `index` is undefined.
typedef struct IndexMap {
    Shape domain;
    int rank;
    Size index[MAX_RANK];
    SizeList conditions;
} IndexMap;

IndexMap map_identity(const Shape *shape);
bool map_is_identity(const IndexMap *map, const Shape *source);
Axes map_get_axes(const IndexMap *map);                  // of its domain, on which an index or a condition depends
void map_add_condition(IndexMap *map, Size nonnegative); // skips one that is provably true
// The map that reads through `outer` and then through `inner`, without the conditions that always hold.
IndexMap map_compose(Compiler *c, const IndexMap *outer, const IndexMap *inner);

// A map with its transpose (adjoint), which propagates gradients and writes back to the source. The transpose's domain
// is the source's shape plus `repeat_axis_count` axes, which enumerate the occurrences of a source element in the view.
typedef struct View {
    IndexMap forward, backward;
    int repeat_axis_count;
} View;

// Whether each element of the view is a different element of its source.
static inline bool view_is_injective(const View *view) {
    return !view->repeat_axis_count && !view->forward.conditions.count;
}

// These do no validation: the caller has checked axes, bounds and element counts.
View view_reshape(SizePool *pool, const Shape *source, const Shape *target);
View view_permute(const Shape *source, const int *order); // the view's axis p is the source's order[p]
// Adds leading axes and broadcasts those of size at most 1. The caller requires any other axis to equal its target.
View view_broadcast(SizePool *pool, const Shape *source, const Shape *target);
View view_slice(const Shape *source, int axis, Size start, int64_t step, Size length); // the step may be negative
View view_select(const Shape *source, int axis, Size position);
View view_pad(const Shape *source, int axis, Size before, Size length); // `before` may be negative
// Sliding windows, as in unfold(): `axis` selects the window, and a new last axis is the offset in it.
View view_windows(const Shape *source, int axis, Size count, Size width, Size stride, int64_t dilation);
View view_diagonal(const Shape *source, int first, int second, int64_t offset, Size length); // as the last axis
