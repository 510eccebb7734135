#include "passes/graph/winograd/convolution.h"

#include "ir/tile.h"
#include "passes/graph/winograd/toom_cook.h"

#include <math.h>

// Empirical, in multiply-adds: the cost of transforming, for each point of each tensor, and of the extra launches.
static const int TRANSFORM_COSTS[CONVOLUTION_ROLE_COUNT] = {12, 4, 12}, FIXED_COST = 200000;
// With a filter of run-time shape, all strides are run-time values, and the filter is transformed into memory.
static const int DYNAMIC_TRANSFORM_COSTS[CONVOLUTION_ROLE_COUNT] = {24, 32, 24};
// The phases of a strided window make short loops, and its filter is gathered.
static const int STRIDED_TRANSFORM_COSTS[CONVOLUTION_ROLE_COUNT] = {20, 16, 12};
enum { MIN_SAVING_DIVISOR = 5 }; // it must save a fifth of the plain sum's cost: the function is compiled in both forms
enum { MAX_STRIDE = 4 };
static const double MAX_TERMS = 0x1p50; // no cost overflows

// Whether `map` depends on the window's axes only through `stride * position + tap`.
static bool is_sliding_window(const IndexMap *map, Window window) {
    IndexMap merged = map_identity(&map->domain);
    Size *position = &merged.index[window.position_axis], *tap = &merged.index[window.tap_axis];
    *tap = size_add(size_times(*position, window.stride), *tap);
    *position = size_constant((*tap)->pool, 0);
    for (int d = 0; d < map->rank; d++)
        if (size_substitute_indices(map->index[d], merged.index) != map->index[d])
            return false;
    FOR_EACH (condition, map->conditions)
        if (size_substitute_indices(condition, merged.index) != condition)
            return false;
    return true;
}

// Returns `operand` for terms whose taps are divided into the window's groups. It is 0 where `bound`, a function of
// the old terms' indices, is negative.
static ConvolutionOperand group_operand_taps(ConvolutionOperand operand, Window window, Size bound) {
    Compiler *c = operand.view->graph->compiler;
    Shape terms = operand.map->domain;
    Size tap_count = terms.sizes[window.tap_axis];
    terms.sizes[window.tap_axis] = size_constant(bound->pool, window.tap_count);
    shape_append(&terms, window.stride > 1 ? size_constant(bound->pool, window.stride)
                                           : size_ceil_div(tap_count, terms.sizes[window.tap_axis]));
    IndexMap grouped = map_identity(&terms);
    grouped.rank--;
    Size *tap = &grouped.index[window.tap_axis], group = grouped.index[grouped.rank];
    *tap = size_add(size_times(*tap, window.stride), size_times(group, window.stride > 1 ? 1 : window.tap_count));
    grouped.index[grouped.rank] = NULL;
    map_add_condition(&grouped, size_substitute_indices(bound, grouped.index));
    IndexMap composed = map_compose(c, &grouped, operand.map);
    return (ConvolutionOperand){operand.view, CLONE(c, composed)};
}

// The filter is padded with zeros to whole groups. The image is padded where only those zeros multiply it.
static void group_taps(Convolution *convolution, Window window) {
    const Shape *terms = convolution_get_terms(convolution);
    IndexMap identity = map_identity(terms);
    int position_axis = window.position_axis, tap_axis = window.tap_axis;
    Size later_taps = size_sub(size_plus(terms->sizes[tap_axis], -1), identity.index[tap_axis]),
         later_positions = size_sub(size_plus(terms->sizes[position_axis], -1), identity.index[position_axis]);
    Axes group_axis = AXIS(window.group_axis);
    convolution->other = group_operand_taps(convolution->other, window, later_taps);
    convolution->image = group_operand_taps(convolution->image, window,
                                            size_add(later_taps, size_times(later_positions, window.stride)));
    convolution->group_axes |= group_axis;
    convolution->reduced_axes |= group_axis;
    convolution->axes[ROLE_IMAGE] |= group_axis;
    convolution->axes[ROLE_FILTER] |= group_axis;
}

// Sets the `tap_count` of one group of `window`, and adds it. Returns false if it can't be transformed.
static bool try_add_window(Convolution *convolution, Window window) {
    const Shape *terms = convolution_get_terms(convolution);
    Size tap_count = size_ceil_div(terms->sizes[window.tap_axis], size_constant(terms->sizes[0]->pool, window.stride));
    bool is_long = !size_is_constant(tap_count) || tap_count->constant >= MAX_POINTS;
    bool needs_groups = is_long || window.stride > 1;
    bool can_group = convolution->result_role == ROLE_FEATURES && terms->rank < MAX_RANK;
    window.tap_count = is_long ? GROUP_TAPS : (int)tap_count->constant;
    if (window.tap_count < 2 || (is_long && window.stride > 1) || (needs_groups && !can_group) ||
        !is_sliding_window(convolution->image.map, window))
        return false;
    if (needs_groups && !is_enabled(convolution->sum->graph->compiler, is_long ? "group-taps" : "polyphase"))
        return false;
    window.group_axis = needs_groups ? terms->rank : NO_AXIS;
    if (needs_groups)
        group_taps(convolution, window);
    convolution->windows[convolution->window_count++] = window;
    return true;
}

// Adds the window of `tap_axis`, if its position axis is in `position_axes`. Returns that axis, or NO_AXIS.
static int add_window(Convolution *convolution, Axes position_axes, int tap_axis) {
    // At run-time sizes, phases are often slower than the direct sum: the batch may be small, and their loops are
    // short.
    int max_stride = shape_count_dynamic_dims(convolution_get_terms(convolution), ~(Axes)0) ? 1 : MAX_STRIDE;
    FOR_EACH_BIT (p, position_axes)
        for (int stride = 1; stride <= max_stride; stride++)
            if (try_add_window(convolution, (Window){(int)p, tap_axis, .stride = stride}))
                return (int)p;
    return NO_AXIS;
}

// The elements of a transformed tensor that has `axes`, or for all axes, the multiplications.
static Size count_transformed_elements(const Convolution *convolution, Axes axes) {
    const Shape *terms = convolution_get_terms(convolution);
    SizePool *sizes = convolution->sum->graph->sizes;
    Size count = size_constant(sizes, 1);
    for (int i = 0; i < convolution->window_count; i++) {
        Window window = convolution->windows[i];
        Size tile_count = size_ceil_div(terms->sizes[window.position_axis], size_constant(sizes, window.tile_size));
        count = size_times(axes & AXIS(window.position_axis) ? size_mul(count, tile_count) : count,
                           window_count_points(window));
        axes &= ~(AXIS(window.position_axis) | AXIS(window.tap_axis));
    }
    return size_mul(count, shape_elements_along(sizes, terms, axes));
}

bool has_dynamic_filter(const Convolution *convolution) {
    return shape_count_dynamic_dims(convolution_get_terms(convolution), convolution->axes[ROLE_FILTER]) > 0;
}

static const int *get_transform_costs(const Convolution *convolution) {
    for (int i = 0; i < convolution->window_count; i++)
        if (convolution->windows[i].stride > 1)
            return STRIDED_TRANSFORM_COSTS;
    return has_dynamic_filter(convolution) ? DYNAMIC_TRANSFORM_COSTS : TRANSFORM_COSTS;
}

Size estimate_convolution_saving(const Convolution *convolution) {
    Size cost = size_plus(count_transformed_elements(convolution, ~(Axes)0), FIXED_COST);
    const int *point_costs = get_transform_costs(convolution);
    for (int role = 0; role < CONVOLUTION_ROLE_COUNT; role++)
        cost = size_add(
            cost, size_times(count_transformed_elements(convolution, convolution->axes[role]), point_costs[role]));
    Size plain_cost = shape_count_elements(cost->pool, &convolution->image.view->shape);
    return size_sub(size_times(plain_cost, MIN_SAVING_DIVISOR - 1), size_times(cost, MIN_SAVING_DIVISOR));
}

// Tries MIN_POINTS and MAX_POINTS for each window. Replaces `*best` by any choice that saves more than `*max_saving`.
static void choose_tile_sizes(Convolution candidate, Convolution *best, double *max_saving) {
    for (int choice = 0; candidate.window_count > 0 && choice < 1 << candidate.window_count; choice++) {
        int tile_points = 1;
        bool has_tiles = true;
        for (int i = 0; i < candidate.window_count; i++) {
            int point_count = choice >> i & 1 ? MAX_POINTS : MIN_POINTS;
            candidate.windows[i].tile_size = point_count + 1 - candidate.windows[i].tap_count;
            has_tiles &= candidate.windows[i].tile_size > 1;
            tile_points *= point_count;
        }
        double saving =
            has_tiles && tile_points <= MAX_TILE_POINTS ? size_estimate(estimate_convolution_saving(&candidate)) : 0;
        if (saving > *max_saving) {
            *best = candidate;
            *max_saving = saving;
        }
    }
}

static Convolution describe_convolution(const Node *sum, const Node *image, const Node *other,
                                        ConvolutionRole result_role) {
    Convolution convolution = {sum,
                               {image, image->map},
                               {other, other->map},
                               .other_role = result_role == ROLE_FEATURES ? ROLE_FILTER : ROLE_FEATURES,
                               .result_role = result_role,
                               .reduced_axes = sum->axes};
    Axes *axes = convolution.axes;
    axes[ROLE_IMAGE] = map_get_axes(image->map);
    axes[convolution.other_role] = map_get_axes(other->map);
    axes[result_role] = shape_axes(&image->shape) & ~sum->axes;
    Axes position_axes = axes[ROLE_IMAGE] & axes[ROLE_FEATURES] & ~axes[ROLE_FILTER],
         tap_axes = axes[ROLE_IMAGE] & axes[ROLE_FILTER] & ~axes[ROLE_FEATURES];
    FOR_EACH_BIT (t, tap_axes)
        if (convolution.window_count < MAX_WINDOWS)
            position_axes &= ~axis_to_set(add_window(&convolution, position_axes, (int)t));
    return convolution;
}

// Whether `view` reads a constant of whole numbers, such as a filter that counts neighbors. Its sums may be exact.
static bool is_integer_constant(const Node *view) {
    const Node *source = view->operands[0];
    if (source->kind != NODE_LITERAL)
        return false;
    int64_t count = shape_count_elements(source->graph->sizes, &source->shape)->constant;
    for (int64_t i = 0; i < count; i++) {
        double value = scalar_load(source->dtype, source->bytes, i).f;
        if (value != trunc(value))
            return false;
    }
    return true;
}

bool match_convolution(const Node *node, Convolution *convolution) {
    const Node *terms = node->kind == NODE_REDUCE && node->op == OP_ADD ? node->operands[0] : NULL;
    if (!terms || terms->dtype != DTYPE_F32 || terms->kind != NODE_POINTWISE || terms->op != OP_MUL ||
        terms->operands[0]->kind != NODE_VIEW || terms->operands[1]->kind != NODE_VIEW)
        return false;
    double term_count = shape_estimate_elements(&terms->shape, ~(Axes)0), saving = 0;
    for (int i = 0; i < 2 && term_count > FIXED_COST && term_count < MAX_TERMS; i++)
        for (ConvolutionRole result = ROLE_FILTER; result <= ROLE_FEATURES; result++)
            choose_tile_sizes(describe_convolution(node, terms->operands[i], terms->operands[1 - i], result),
                              convolution, &saving);
    return saving > 0 && !is_integer_constant(convolution->other.view);
}
