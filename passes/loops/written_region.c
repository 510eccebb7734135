// A bounding box of the elements that a loop may write in one of its buffers, over all of its iterations.
#include "passes/loops/loops.h"

typedef struct BoundingBox {
    const Region *region;
    bool is_empty;
    SizeBounds axes[MAX_RANK];
} BoundingBox;

static bool is_defined_in_region(Size symbol, const void *region) {
    return size_depends_on(symbol, region);
}

static void add_update(BoundingBox *box, const IndexMap *map) {
    for (int d = 0; d < map->rank; d++) {
        SizeBounds bounds = size_eliminate(map->index[d], is_defined_in_region, box->region), *axis = &box->axes[d];
        *axis =
            box->is_empty ? bounds : (SizeBounds){size_min(axis->low, bounds.low), size_max(axis->high, bounds.high)};
    }
    box->is_empty = false;
}

static int call_find_argument(const Node *call, const Node *argument) {
    int index = 0;
    while (call->operands[index] != argument)
        index++;
    return index;
}

// Adds the updates that lead from a parameter of `loop` to its next value. Returns false if it has any other write.
static bool add_writes(BoundingBox *box, const OutlinedLoop *loop, int parameter) {
    const Node *node = loop->body->parameters.items[parameter].update;
    if (!node || !region_is_bounded(loop->region))
        return !node;
    for (; node_is_partial_write(node) && node->kind != NODE_SCATTER; node = node->operands[0]) {
        if (node->kind == NODE_UPDATE)
            add_update(box, node->map);
        if (node->kind == NODE_OUTPUT &&
            !add_writes(box, node->operands[1]->callee, call_find_argument(node->operands[1], node->operands[0])))
            return false;
    }
    return node->kind == NODE_PARAMETER && node->parameter == parameter;
}

IndexMap find_written_region(const OutlinedLoop *loop, int parameter) {
    const Shape *shape = &loop->body->parameters.items[parameter].shape;
    IndexMap region = map_identity(shape);
    BoundingBox box = {loop->region, .is_empty = true};
    if (!is_enabled(loop->body->compiler, "bound-loop-writes") || !add_writes(&box, loop, parameter) || box.is_empty)
        return region;
    for (int d = 0; d < shape->rank; d++) {
        Size start = size_min(size_max(box.axes[d].low, size_constant(loop->body->sizes, 0)), shape->sizes[d]);
        Size end = size_min(size_plus(box.axes[d].high, 1), shape->sizes[d]);
        region.domain.sizes[d] = size_sub(size_max(end, start), start);
        region.index[d] = size_add(start, size_index(d, region.domain.sizes[d]));
    }
    return region;
}
