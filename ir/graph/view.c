// Shapes, index maps, and the map and transpose of each kind of view.
#include "ir/view.h"

#include "support/text.h"

#include <stdlib.h>

void shape_append(Shape *shape, Size size) {
    if (shape->rank == MAX_RANK)
        fail(size_pool_compiler(size->pool), "a tensor has more than the limit of %d dimensions", MAX_RANK);
    shape->sizes[shape->rank++] = size;
}

bool shape_equals(const Shape *a, const Shape *b) {
    if (a->rank != b->rank)
        return false;
    for (int p = 0; p < a->rank; p++)
        if (a->sizes[p] != b->sizes[p])
            return false;
    return true;
}

bool shape_has_computed_size(const Shape *shape) {
    for (int p = 0; p < shape->rank; p++)
        if (shape->sizes[p]->is_computed)
            return true;
    return false;
}

Shape shape_drop_axes(const Shape *shape, Axes axes) {
    Shape kept = {0};
    for (int p = 0; p < shape->rank; p++)
        if (!(axes & AXIS(p)))
            shape_append(&kept, shape->sizes[p]);
    return kept;
}

static Size multiply_sizes(SizePool *pool, const Size *sizes, int count) {
    for (int p = 0; p < count; p++)
        if (size_is(sizes[p], 0))
            return sizes[p];
    Size total = size_constant(pool, 1);
    for (int p = 0; p < count; p++)
        total = size_mul(total, sizes[p]);
    return total;
}

Shape shape_add_component_axis(SizePool *pool, DType dtype, const Shape *shape) {
    Shape extended = *shape;
    if (dtype_is_complex(dtype))
        shape_append(&extended, size_constant(pool, 2));
    return extended;
}

Shape shape_drop_component_axis(DType dtype, const Shape *shape) {
    return dtype_is_complex(dtype) ? shape_drop_axes(shape, AXIS(shape->rank - 1)) : *shape;
}

Size shape_count_elements(SizePool *pool, const Shape *shape) {
    return multiply_sizes(pool, shape->sizes, shape->rank);
}

const char *type_string(Compiler *c, DType dtype, const Shape *shape) {
    Text text = {.compiler = c};
    text_add(&text, "%s[%s", dtype_name(dtype), shape->rank ? "" : "()");
    for (int p = 0; p < shape->rank; p++)
        text_add(&text, "%s%s", p ? ", " : "", size_string(shape->sizes[p]));
    text_add(&text, "]");
    return text_string(&text);
}

// ---- Maps

static Size get_index(const Shape *shape, int axis) {
    return size_index(axis, shape->sizes[axis]);
}

IndexMap map_identity(const Shape *shape) {
    IndexMap map = {.domain = *shape, .rank = shape->rank};
    for (int p = 0; p < shape->rank; p++)
        map.index[p] = get_index(shape, p);
    return map;
}

Axes map_get_axes(const IndexMap *map) {
    Axes axes = 0;
    for (int d = 0; d < map->rank; d++)
        axes |= map->index[d]->axes;
    FOR_EACH (condition, map->conditions)
        axes |= condition->axes;
    return axes;
}

bool map_is_identity(const IndexMap *map, const Shape *source) {
    if (map->conditions.count || !shape_equals(&map->domain, source))
        return false;
    for (int p = 0; p < source->rank; p++)
        if (map->index[p] != get_index(source, p))
            return false;
    return true;
}

// One condition replaces another only if they differ by a constant. A proof that it is stronger could rely on a divisor
// being positive, which may be exactly what the weaker one guards.
void map_add_condition(IndexMap *map, Size nonnegative) {
    if (size_is_nonnegative(nonnegative))
        return;
    for (int i = 0; i < map->conditions.count; i++) {
        Size *other = &map->conditions.items[i];
        if ((*other)->axes == nonnegative->axes && size_is_constant(size_sub(nonnegative, *other))) {
            *other = nonnegative->constant < (*other)->constant ? nonnegative : *other;
            return;
        }
    }
    APPEND(size_pool_compiler(nonnegative->pool), map->conditions, nonnegative);
}

IndexMap map_compose(Compiler *c, const IndexMap *outer, const IndexMap *inner) {
    VERIFY(c, outer->rank == inner->domain.rank);
    IndexMap map = {.domain = outer->domain, .rank = inner->rank};
    for (int p = 0; p < inner->rank; p++)
        map.index[p] = size_substitute_indices(inner->index[p], outer->index);
    FOR_EACH (condition, outer->conditions)
        map_add_condition(&map, condition);
    FOR_EACH (condition, inner->conditions)
        map_add_condition(&map, size_substitute_indices(condition, outer->index));
    return map;
}

static void require_within(IndexMap *map, Size index, Size extent) {
    map_add_condition(map, index);
    map_add_condition(map, size_plus(size_sub(extent, index), -1));
}

static void require_zero(IndexMap *map, Size size) {
    map_add_condition(map, size);
    map_add_condition(map, size_times(size, -1));
}

// Returns i such that i * step == distance, and adds to `map` the conditions that such an i exists in [0, count).
static Size invert_stride(IndexMap *map, Size distance, Size step, Size count) {
    require_within(map, distance, size_mul(count, step));
    map_add_condition(map, size_times(size_mod(distance, step), -1));
    return size_div(distance, step);
}

// ---- Reshape

// Consecutive axes of a shape.
typedef struct AxisRange {
    const Shape *shape;
    int start, count;
} AxisRange;

static Size linearize_index(SizePool *pool, AxisRange range) {
    Size flat = size_constant(pool, 0);
    for (int p = range.start; p < range.start + range.count; p++)
        flat = size_add(size_mul(flat, range.shape->sizes[p]), get_index(range.shape, p));
    return flat;
}

// Each index is a difference of two quotients, so linearizing them again cancels term by term.
static void delinearize_index(Size flat, const Size *sizes, int count, Size *index) {
    Size zero = size_constant(flat->pool, 0), outer = zero;
    for (int p = 0; p < count; p++) {
        Size quotient =
            size_is(sizes[p], 1) ? outer : size_div(flat, multiply_sizes(flat->pool, sizes + p + 1, count - p - 1));
        index[p] = size_sub(quotient, size_mul(outer, sizes[p]));
        outer = quotient;
    }
}

static Size count_elements(SizePool *pool, AxisRange range) {
    return multiply_sizes(pool, range.shape->sizes + range.start, range.count);
}

// Shrinks `a` and `b` to their shortest prefixes with equal element counts, if there are any.
static void match_axis_ranges(SizePool *pool, AxisRange *a, AxisRange *b) {
    for (int total = 1; total < a->count + b->count; total++)
        for (int count = MAX(0, total - b->count); count <= MIN(total, a->count); count++) {
            AxisRange prefix_a = {a->shape, a->start, count}, prefix_b = {b->shape, b->start, total - count};
            if (size_equal(count_elements(pool, prefix_a), count_elements(pool, prefix_b))) {
                *a = prefix_a;
                *b = prefix_b;
                return;
            }
        }
}

View view_reshape(SizePool *pool, const Shape *source, const Shape *target) {
    View view = {.forward = {.domain = *target, .rank = source->rank},
                 .backward = {.domain = *source, .rank = target->rank}};
    for (int from = 0, to = 0; from < source->rank || to < target->rank;) {
        AxisRange a = {source, from, source->rank - from}, b = {target, to, target->rank - to};
        match_axis_ranges(pool, &a, &b);
        delinearize_index(linearize_index(pool, b), source->sizes + from, a.count, view.forward.index + from);
        delinearize_index(linearize_index(pool, a), target->sizes + to, b.count, view.backward.index + to);
        from += a.count;
        to += b.count;
    }
    return view;
}

// ---- The other views

View view_permute(const Shape *source, const int *order) {
    View view = {.forward.rank = source->rank, .backward = {.domain = *source, .rank = source->rank}};
    for (int p = 0; p < source->rank; p++) {
        shape_append(&view.forward.domain, source->sizes[order[p]]);
        view.forward.index[order[p]] = get_index(&view.forward.domain, p);
        view.backward.index[p] = get_index(source, order[p]);
    }
    return view;
}

// Adds to the transpose's domain an axis of `count` repeats, and returns its index.
static Size add_repeat(View *view, Size count) {
    Shape *domain = &view->backward.domain;
    shape_append(domain, count);
    view->repeat_axis_count += 1;
    return get_index(domain, domain->rank - 1);
}

static bool is_broadcast_axis(Size source, Size target) {
    return size_is(source, 1) ||
           (source != target && size_is_at_most(source, size_constant(source->pool, 1)) && !size_equal(source, target));
}

View view_broadcast(SizePool *pool, const Shape *source, const Shape *target) {
    View view = {.forward = {.domain = *target, .rank = source->rank},
                 .backward = {.domain = *source, .rank = target->rank}};
    Size zero = size_constant(pool, 0);
    Shape repeated = {0};
    int repeated_axes[MAX_RANK];
    for (int p = 0, from = source->rank - target->rank; p < target->rank; p++, from++) {
        bool is_kept = from >= 0 && !is_broadcast_axis(source->sizes[from], target->sizes[p]);
        if (from >= 0)
            view.forward.index[from] = is_kept ? get_index(target, p) : zero;
        if (from >= 0 && !is_kept) // so that a load that is hoisted out of an empty loop reads nothing
            map_add_condition(&view.forward, size_plus(source->sizes[from], -1));
        view.backward.index[p] = is_kept ? get_index(source, from) : zero;
        if (!is_kept && !size_is(target->sizes[p], 1)) {
            repeated_axes[repeated.rank] = p;
            shape_append(&repeated, target->sizes[p]);
        }
    }
    // If one axis per repeat would exceed MAX_RANK, the repeats are flattened into one axis.
    bool is_flattened = source->rank + repeated.rank > MAX_RANK;
    Size repeat[MAX_RANK];
    if (is_flattened)
        delinearize_index(add_repeat(&view, shape_count_elements(pool, &repeated)), repeated.sizes, repeated.rank,
                          repeat);
    for (int i = 0; i < repeated.rank; i++)
        view.backward.index[repeated_axes[i]] = is_flattened ? repeat[i] : add_repeat(&view, repeated.sizes[i]);
    return view;
}

// A view whose `axis` has extent `length`. The caller adjusts the indices of that axis.
static View resize_axis(const Shape *source, int axis, Size length) {
    Shape target = *source;
    target.sizes[axis] = length;
    return (View){.forward = map_identity(&target), .backward = map_identity(source)};
}

View view_slice(const Shape *source, int axis, Size start, int64_t step, Size length) {
    View view = resize_axis(source, axis, length);
    view.forward.index[axis] = size_add(start, size_times(view.forward.index[axis], step));
    Size offset = size_times(size_sub(get_index(source, axis), start), step < 0 ? -1 : 1);
    view.backward.index[axis] = invert_stride(&view.backward, offset, size_constant(start->pool, llabs(step)), length);
    return view;
}

// A view without the `dropped` axes. The caller sets the source's indices along them.
static View drop_axes(const Shape *source, Axes dropped) {
    View view = {.forward.rank = source->rank, .backward.domain = *source};
    for (int p = 0; p < source->rank; p++) {
        if (dropped & AXIS(p))
            continue;
        shape_append(&view.forward.domain, source->sizes[p]);
        view.forward.index[p] = get_index(&view.forward.domain, view.backward.rank);
        view.backward.index[view.backward.rank++] = get_index(source, p);
    }
    return view;
}

// Appends an axis of extent `length` to the view, and returns its index. `backward` is its index in the transpose.
static Size add_axis(View *view, Size length, Size backward) {
    shape_append(&view->forward.domain, length);
    view->backward.index[view->backward.rank] = backward;
    return get_index(&view->forward.domain, view->backward.rank++);
}

View view_select(const Shape *source, int axis, Size position) {
    View view = drop_axes(source, AXIS(axis));
    view.forward.index[axis] = position;
    require_zero(&view.backward, size_sub(get_index(source, axis), position));
    return view;
}

View view_pad(const Shape *source, int axis, Size before, Size length) {
    View view = resize_axis(source, axis, length);
    view.forward.index[axis] = size_sub(view.forward.index[axis], before);
    require_within(&view.forward, view.forward.index[axis], source->sizes[axis]);
    view.backward.index[axis] = size_add(view.backward.index[axis], before);
    require_within(&view.backward, view.backward.index[axis], length);
    return view;
}

View view_windows(const Shape *source, int axis, Size count, Size width, Size stride, int64_t dilation) {
    View view = resize_axis(source, axis, count);
    Size position = get_index(source, axis), window, offset;
    if (dilation == 1) {
        // An element is in at most ceil(width / stride) windows, the last that start at or before it.
        Size overlaps = size_ceil_div(width, stride);
        window = size_div(position, stride);
        if (!size_is(overlaps, 1))
            window = size_sub(window, add_repeat(&view, overlaps));
        offset = size_sub(position, size_mul(window, stride));
        require_within(&view.backward, window, count);
        require_within(&view.backward, offset, width);
    } else {
        offset = add_repeat(&view, width);
        window = invert_stride(&view.backward, size_sub(position, size_times(offset, dilation)), stride, count);
    }
    view.backward.index[axis] = window;
    Size inner_index = add_axis(&view, width, offset);
    view.forward.index[axis] = size_add(size_mul(view.forward.index[axis], stride), size_times(inner_index, dilation));
    return view;
}

View view_diagonal(const Shape *source, int first, int second, int64_t offset, Size length) {
    View view = drop_axes(source, AXIS(first) | AXIS(second));
    Size row = get_index(source, first), column = get_index(source, second);
    Size position = offset < 0 ? column : row;
    require_zero(&view.backward, size_sub(column, size_plus(row, offset)));
    require_within(&view.backward, position, length);
    Size inner_index = add_axis(&view, length, position);
    view.forward.index[first] = size_plus(inner_index, offset < 0 ? -offset : 0);
    view.forward.index[second] = size_plus(inner_index, MAX(offset, 0));
    return view;
}
