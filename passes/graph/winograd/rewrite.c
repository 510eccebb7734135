// Winograd convolution: transforms tiles of both operands, multiplies matrices at each point of a tile, and transforms
// the products back. For 3 x 3 taps and tiles of 4 x 4 positions, that is 36 multiplications instead of 144.
//
//                                    point  n  y       x       k // 16  c  k % 16
//     image[n, c, y, x], padded      [1,    n, 4Y + 2, 4X + 2, 1,       c, 1]
//         transformed                [36,   n, Y,      X,      1,       c, 1]
//     filter[k, c, 3, 3]             [9,    1, 1,      1,      k / 16,  c, 16]
//         transformed                [36,   1, 1,      1,      k / 16,  c, 16]
//     their contraction              [36,   n, Y,      X,      k / 16,  1, 16]
//         transformed: the features  [16,   n, Y,      X,      k / 16,  1, 16]
//
// Each transform is one stage with a stacked axis. A constant filter is transformed at each call too, which costs less
// than reading four times as many bytes.
#include "passes/graph/fold_constants.h"
#include "passes/graph/guard.h"
#include "passes/graph/winograd/convolution.h"
#include "passes/graph/winograd/toom_cook.h"
#include "passes/passes.h"

#include "ir/tile.h"

enum { POINT_AXIS = 0 };
enum { PANEL_WIDTH = 16, MIN_PANEL_ROWS = 12 }; // the widest vector. Fewer rows need two, to fill the pipeline

// An axis of the transformed tensors. It stands for `(index // step) % extent` along an axis of the terms.
typedef struct TiledAxis {
    int term_axis, step;
    Size extent;
    int window; // the index of the window whose tiles it enumerates, or NO_AXIS
} TiledAxis;

typedef struct TileSpace {
    Convolution convolution;
    Graph *graph;
    int rank;
    TiledAxis axes[MAX_RANK];
} TileSpace;

// A node for each element of a tile, in row-major order.
typedef struct Tile {
    int extents[MAX_WINDOWS];
    Node *elements[MAX_TILE_POINTS];
} Tile;

// ---- The axes

static void append_axes(TileSpace *space, Axes *remaining, Axes axes) {
    const Convolution *convolution = &space->convolution;
    FOR_EACH_BIT (p, axes & *remaining) {
        TiledAxis axis = {(int)p, 1, convolution_get_terms(convolution)->sizes[p], NO_AXIS};
        for (int i = 0; i < convolution->window_count; i++) {
            int step = convolution->windows[i].tile_size;
            if (convolution->windows[i].position_axis == (int)p)
                axis =
                    (TiledAxis){(int)p, step, size_ceil_div(axis.extent, size_constant(space->graph->sizes, step)), i};
        }
        space->axes[space->rank++] = axis;
    }
    *remaining &= ~axes;
}

// Splits the last axis into panels, which are enumerated at `position`. The contraction then needs no packed copy.
static void split_panels(TileSpace *space, int position) {
    TiledAxis *last = &space->axes[space->rank - 1];
    double row_count = 1;
    for (int d = POINT_AXIS + 1; d < position; d++)
        row_count *= size_estimate(space->axes[d].extent);
    for (int step = PANEL_WIDTH * (row_count < MIN_PANEL_ROWS ? 2 : 1); step >= PANEL_WIDTH; step /= 2) {
        Size width = size_constant(space->graph->sizes, step);
        if (!size_is_divisible(last->extent, width) || space->rank == MAX_RANK)
            continue;
        TiledAxis panels = {last->term_axis, step, size_div(last->extent, width), NO_AXIS};
        last->extent = width;
        for (int axis = space->rank++; axis > position; axis--)
            space->axes[axis] = space->axes[axis - 1];
        space->axes[position] = panels;
        return;
    }
}

// Channels are innermost in each tensor.
static TileSpace create_tile_space(Convolution convolution, bool has_panels) {
    TileSpace space = {convolution, convolution.sum->graph, .rank = POINT_AXIS + 1};
    const Axes *axes = convolution.axes;
    Axes remaining = shape_axes(convolution_get_terms(&convolution));
    for (int i = 0; i < convolution.window_count; i++)
        remaining &= ~AXIS(convolution.windows[i].tap_axis);
    append_axes(&space, &remaining, axes[ROLE_IMAGE] & axes[ROLE_FILTER] & axes[ROLE_FEATURES]);
    append_axes(&space, &remaining, ~axes[ROLE_FILTER]);
    int first_channel_axis = space.rank;
    append_axes(&space, &remaining, convolution.group_axes);
    append_axes(&space, &remaining, axes[ROLE_IMAGE]);
    bool has_output_channels = remaining != 0;
    append_axes(&space, &remaining, remaining);
    Size *channel_count = &space.axes[space.rank - 1].extent;
    if (has_output_channels && !size_is_constant(*channel_count))
        *channel_count =
            size_times(size_ceil_div(*channel_count, size_constant(space.graph->sizes, PANEL_WIDTH)), PANEL_WIDTH);
    if (has_panels && has_output_channels)
        split_panels(&space, first_channel_axis);
    return space;
}

static Tile create_tile(const TileSpace *space, ConvolutionRole role) {
    Tile tile = {{1, 1, 1}, {0}};
    for (int i = 0; i < space->convolution.window_count; i++) {
        Window window = space->convolution.windows[i];
        tile.extents[i] = role == ROLE_IMAGE    ? window_count_points(window)
                          : role == ROLE_FILTER ? window.tap_count
                                                : window.tile_size;
    }
    return tile;
}

// The product of the tile's extents from `first_window` on.
static int count_tile_elements(const Tile *tile, int first_window) {
    int count = 1;
    for (int i = first_window; i < MAX_WINDOWS; i++)
        count *= tile->extents[i];
    return count;
}

// The index along `window` of the tile's element `element`.
static Size get_tile_index(const Tile *tile, int window, Size element) {
    Size stride = size_constant(element->pool, count_tile_elements(tile, window + 1));
    return size_mod(size_div(element, stride), size_constant(element->pool, tile->extents[window]));
}

// The shape with a point for each element of a tile of `role`, and an extent of 1 along any axis outside `term_axes`.
static Shape get_tiled_shape(const TileSpace *space, ConvolutionRole role, Axes term_axes) {
    Tile tile = create_tile(space, role);
    Shape shape = {1, {size_constant(space->graph->sizes, count_tile_elements(&tile, 0))}};
    for (const TiledAxis *axis = space->axes + 1; axis < space->axes + space->rank; axis++)
        shape_append(&shape, term_axes & AXIS(axis->term_axis) ? axis->extent : size_constant(space->graph->sizes, 1));
    return shape;
}

// ---- Stages

// Returns `node`, stored with its point axis at `position`.
static Node *store_points_at(Node *node, int position) {
    int order[MAX_RANK];
    for (int axis = 0; axis < node->shape.rank; axis++)
        order[axis] = axis < position ? axis + 1 : axis == position ? POINT_AXIS : axis;
    View permuted = view_permute(&node->shape, order);
    Node *stored = graph_view(node, &permuted.forward);
    bool is_constant =
        stored->kind == NODE_VIEW && stored->operands[0]->kind == NODE_LITERAL && !collect_node_symbols(stored).count;
    if (stored->kind != NODE_LITERAL)
        stored = is_constant ? fold_constant(stored) : graph_unary(OP_MATERIALIZE, stored);
    return graph_view(stored, &permuted.backward);
}

static int find_tiled_axis(const TileSpace *space, int term_axis) {
    int d = POINT_AXIS + 1;
    while (space->axes[d].term_axis != term_axis)
        d++;
    return d;
}

// Stores the image that `map` reads with its phases interleaved, as in `source`, so that the copy is not strided.
static Node *store_image(const TileSpace *space, Node *source, const IndexMap *map) {
    const Convolution *convolution = &space->convolution;
    Shape shape = map->domain;
    IndexMap split = map_identity(&shape), merged = split;
    for (const Window *window = convolution->windows; window < convolution->windows + convolution->window_count;
         window++) {
        if (window->stride == 1)
            continue;
        int position = find_tiled_axis(space, window->position_axis),
            phase = find_tiled_axis(space, window->group_axis);
        Size stride = shape.sizes[phase];
        split.domain.sizes[position] = size_mul(shape.sizes[position], stride);
        split.domain.sizes[phase] = size_constant(stride->pool, 1);
        Size index = size_index(position, split.domain.sizes[position]);
        split.index[position] = size_div(index, stride);
        split.index[phase] = size_mod(index, stride);
        merged.index[position] = size_add(size_mul(merged.index[position], stride), merged.index[phase]);
        merged.index[phase] = size_constant(stride->pool, 0);
    }
    IndexMap composed = map_compose(space->graph->compiler, &split, map);
    return graph_view(store_points_at(graph_view(source, &composed), POINT_AXIS), &merged);
}

// Copies `operand`, with zeros up to whole tiles and panels. Only a filter has a point axis; the others have positions.
static Node *pack_operand(const TileSpace *space, ConvolutionOperand operand, ConvolutionRole role) {
    const Convolution *convolution = &space->convolution;
    const Shape *terms = convolution_get_terms(convolution);
    Tile tile = create_tile(space, role);
    IndexMap map = {.domain = get_tiled_shape(space, role, convolution->axes[role]), .rank = terms->rank};
    for (int p = 0; p < map.rank; p++)
        map.index[p] = size_constant(space->graph->sizes, 0);
    for (int d = POINT_AXIS + 1; d < space->rank; d++) {
        TiledAxis axis = space->axes[d];
        Size *extent = &map.domain.sizes[d], *index = &map.index[axis.term_axis];
        if (axis.window == NO_AXIS) {
            *index = size_add(*index, size_times(size_index(d, *extent), axis.step));
        } else if (role == ROLE_FILTER) {
            Size element = size_index(POINT_AXIS, map.domain.sizes[POINT_AXIS]);
            map.index[convolution->windows[axis.window].tap_axis] = get_tile_index(&tile, axis.window, element);
        } else {
            int halo = tile.extents[axis.window] - axis.step;
            map.domain.sizes[POINT_AXIS] = size_constant(space->graph->sizes, 1);
            *extent = size_plus(size_times(*extent, axis.step), halo);
            *index = size_index(d, *extent);
            if (convolution->windows[axis.window].stride == 1) // otherwise group_taps() has added a stronger condition
                map_add_condition(&map, size_sub(size_plus(terms->sizes[axis.term_axis], halo - 1), *index));
        }
    }
    int channel_axis = space->axes[space->rank - 1].term_axis;
    if (convolution->axes[role] & AXIS(channel_axis) && space->axes[space->rank - 1].window == NO_AXIS)
        map_add_condition(&map, size_sub(size_plus(terms->sizes[channel_axis], -1), map.index[channel_axis]));
    IndexMap composed = map_compose(space->graph->compiler, &map, operand.map);
    Node *source = operand.view->operands[0];
    if (role == ROLE_IMAGE)
        return store_image(space, source, &composed);
    return store_points_at(graph_view(source, &composed), role == ROLE_FILTER ? space->rank - 2 : POINT_AXIS);
}

// Returns the elements of each tile of `source` as views of `shape`, which don't vary along its point axis.
static Tile extract_tiles(const TileSpace *space, Node *source, ConvolutionRole role, const Shape *shape) {
    Tile tile = create_tile(space, role);
    bool has_points = !size_is(source->shape.sizes[POINT_AXIS], 1);
    for (int i = 0; i < count_tile_elements(&tile, 0); i++) {
        IndexMap map = map_identity(shape);
        Size element = size_constant(space->graph->sizes, i);
        map.index[POINT_AXIS] = size_times(element, has_points);
        for (int d = POINT_AXIS + 1; d < space->rank && !has_points; d++)
            if (space->axes[d].window != NO_AXIS)
                map.index[d] = size_add(size_times(map.index[d], space->axes[d].step),
                                        get_tile_index(&tile, space->axes[d].window, element));
        tile.elements[i] = graph_view(source, &map);
    }
    return tile;
}

// Applies `transform` along each window, to give a tile of `role`.
static Tile transform_tile(const TileSpace *space, Tile tile, Transform *transform, ConvolutionRole role) {
    for (int window = 0; window < space->convolution.window_count; window++) {
        Tile result = tile;
        int input_count = tile.extents[window], stride = count_tile_elements(&tile, window + 1);
        int output_count = result.extents[window] = create_tile(space, role).extents[window];
        for (int line = 0; line < count_tile_elements(&tile, 0) / input_count; line++) {
            Node *inputs[MAX_POINTS], *outputs[MAX_POINTS];
            for (int i = 0; i < input_count; i++)
                inputs[i] = tile.elements[(line / stride * input_count + i) * stride + line % stride];
            transform(inputs, input_count, outputs, output_count);
            for (int i = 0; i < output_count; i++)
                result.elements[(line / stride * output_count + i) * stride + line % stride] = outputs[i];
        }
        tile = result;
    }
    return tile;
}

static Node *stack_tile(const Tile *tile) {
    int count = count_tile_elements(tile, 0);
    Node *result = tile->elements[count - 1];
    for (int i = count - 2; i >= 0; i--) {
        IndexMap leading = map_identity(&result->shape);
        map_add_condition(&leading, size_plus(size_times(leading.index[POINT_AXIS], -1), i));
        result = graph_select(graph_condition_mask(result->graph, &leading), tile->elements[i], result);
    }
    return result;
}

// Returns the transformed operand, broadcast to `terms`.
static Node *transform_operand(const TileSpace *space, ConvolutionOperand operand, ConvolutionRole role,
                               const Shape *terms) {
    Shape shape = get_tiled_shape(space, ROLE_IMAGE, space->convolution.axes[role]);
    Tile tile = extract_tiles(space, pack_operand(space, operand, role), role, &shape);
    tile = transform_tile(space, tile, role == ROLE_IMAGE ? interpolate_transposed : evaluate_polynomial, ROLE_IMAGE);
    View broadcast = view_broadcast(space->graph->sizes, &shape, terms);
    return graph_view(store_points_at(stack_tile(&tile), POINT_AXIS), &broadcast.forward);
}

// Returns the contraction at each point.
static Node *multiply_tiles(const TileSpace *space) {
    const Convolution *convolution = &space->convolution;
    Shape terms = get_tiled_shape(space, ROLE_IMAGE, ~(Axes)0);
    Node *image = transform_operand(space, convolution->image, ROLE_IMAGE, &terms);
    Node *other = transform_operand(space, convolution->other, convolution->other_role, &terms);
    Axes reduced = 0;
    for (int d = POINT_AXIS + 1; d < space->rank; d++)
        reduced |= convolution->reduced_axes & AXIS(space->axes[d].term_axis) ? AXIS(d) : 0;
    return graph_reduce(OP_ADD, graph_binary(OP_MUL, image, other), reduced);
}

static Node *transform_products(const TileSpace *space, Node *products) {
    const Convolution *convolution = &space->convolution;
    Shape shape = get_tiled_shape(space, convolution->result_role, ~convolution->reduced_axes);
    Shape kept = get_tiled_shape(space, ROLE_IMAGE, ~convolution->reduced_axes);
    View reshaped = view_reshape(space->graph->sizes, &products->shape, &kept);
    Tile tile = extract_tiles(space, graph_view(products, &reshaped.forward), ROLE_IMAGE, &shape);
    tile = transform_tile(space, tile, evaluate_transposed, convolution->result_role);
    return store_points_at(stack_tile(&tile), POINT_AXIS);
}

// The inverse of the tiling: returns a view of `tiles` over the `kept` axes of the terms.
static Node *merge_tiles(const TileSpace *space, Node *tiles, ConvolutionRole role, Axes kept) {
    const Convolution *convolution = &space->convolution;
    const Shape *terms = convolution_get_terms(convolution);
    SizePool *sizes = space->graph->sizes;
    IndexMap map = {shape_drop_axes(terms, ~kept), space->rank, .index = {size_constant(sizes, 0)}};
    Size index[MAX_RANK];
    for (int p = 0; p < terms->rank; p++)
        index[p] = kept & convolution->axes[role] & AXIS(p)
                       ? size_index(__builtin_popcount(kept & (AXIS(p) - 1)), terms->sizes[p])
                       : size_constant(sizes, 0);
    Tile tile = create_tile(space, role);
    for (int i = 0; i < convolution->window_count; i++) {
        Window window = convolution->windows[i];
        Size offset = index[role == ROLE_FILTER ? window.tap_axis : window.position_axis];
        map.index[POINT_AXIS] = size_add(size_times(map.index[POINT_AXIS], tile.extents[i]),
                                         size_mod(offset, size_constant(sizes, tile.extents[i])));
    }
    for (int d = POINT_AXIS + 1; d < map.rank; d++) {
        TiledAxis axis = space->axes[d];
        map.index[d] = axis.step > 1 ? size_div(index[axis.term_axis], size_constant(sizes, axis.step))
                                     : size_mod(index[axis.term_axis], axis.extent);
    }
    return graph_view(tiles, &map);
}

// The map from the shape of the operands' views to the terms, whose taps may be in groups.
static IndexMap map_to_terms(const Convolution *convolution) {
    IndexMap map = map_identity(&convolution->image.view->shape);
    for (int i = 0; i < convolution->window_count; i++) {
        int tap_axis = convolution->windows[i].tap_axis;
        Size stride = size_constant(convolution->sum->graph->sizes, convolution->windows[i].stride);
        Size tap = map.index[tap_axis], tap_count = convolution_get_terms(convolution)->sizes[tap_axis];
        if (tap_count == map.domain.sizes[tap_axis])
            continue;
        map.index[tap_axis] = size_is(stride, 1) ? size_mod(tap, tap_count) : size_div(tap, stride);
        map.index[map.rank++] = size_is(stride, 1) ? size_div(tap, tap_count) : size_mod(tap, stride);
    }
    return map;
}

// ---- The passes

typedef LIST(TileSpace) TileSpaceList;

static TileSpaceList find_convolutions(Graph *graph) {
    const bool *is_for_message = graph_find_message_nodes(graph);
    TileSpaceList spaces = {0};
    Convolution convolution;
    FOR_EACH (node, graph->nodes)
        if (!is_for_message[node->id] && match_convolution(node, &convolution))
            APPEND(graph->compiler, spaces, create_tile_space(convolution, true));
    return spaces;
}

// Whether transforming saves time depends mostly on the filter's shape, so a run-time shape needs a test at each call.
static Variant choose_variant(Graph *graph, TileSpaceList spaces) {
    enum { MAX_HINT = 32 }; // empirical: a schedule for few channels and pixels also suits many, but not the reverse
    Variant variant = {size_constant(graph->sizes, 0), .name = "winograd"};
    SizeList symbols = {0};
    FOR_EACH (space, spaces) {
        Size saving = estimate_convolution_saving(&space.convolution);
        if (saving->is_computed)
            continue;
        variant.condition = size_add(variant.condition, saving);
        if (has_dynamic_filter(&space.convolution))
            size_collect_symbols(saving, &symbols);
    }
    FOR_EACH (symbol, symbols)
        APPEND(graph->compiler, variant.hints, (SizeHint){symbol, (int64_t)MIN(size_estimate(symbol), MAX_HINT)});
    return symbols.count ? variant : (Variant){0};
}

// Stores them as the rewritten convolutions read them, so that the plain plan needs no other copy.
static void pack_constant_filters(Graph *graph, TileSpaceList spaces) {
    Substitution substitution = {.graph = graph};
    FOR_EACH (space, spaces) {
        const Convolution *convolution = &space.convolution;
        const Node *filter = convolution->other.view;
        if (convolution->other_role != ROLE_FILTER || filter->operands[0]->kind != NODE_LITERAL)
            continue;
        Node *packed = pack_operand(&space, convolution->other, ROLE_FILTER);
        IndexMap ungrouped = map_to_terms(convolution);
        substitution_add(&substitution, filter,
                         graph_view(merge_tiles(&space, packed, ROLE_FILTER, ~(Axes)0), &ungrouped));
    }
    substitution_apply(&substitution);
}

bool prepare_winograd_convolutions(Graph *graph, Variant *variant) {
    TileSpaceList spaces = find_convolutions(graph);
    if (!spaces.count || !is_enabled(graph->compiler, "winograd"))
        return false;
    *variant = choose_variant(graph, spaces);
    pack_constant_filters(graph, spaces);
    return true;
}

void rewrite_winograd_convolutions(Graph *graph) {
    Substitution substitution = {.graph = graph};
    TileSpaceList spaces = find_convolutions(graph);
    NodeList guards = {0};
    FOR_EACH (space, spaces) {
        const Convolution *convolution = &space.convolution;
        graph->current_span = convolution->sum->span;
        // The features have no panels, which would split the loops of all their readers.
        TileSpace result_space = create_tile_space(*convolution, convolution->result_role == ROLE_FILTER);
        Node *tiles = transform_products(&result_space, multiply_tiles(&space));
        APPEND(graph->compiler, guards, test_dynamic_range(tiles->kind == NODE_VIEW ? tiles->operands[0] : tiles));
        substitution_add(&substitution, convolution->sum,
                         merge_tiles(&result_space, tiles, convolution->result_role, ~convolution->reduced_axes));
    }
    graph_add_guards(graph, guards);
    substitution_apply(&substitution);
}
