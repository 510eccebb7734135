// Nests, and the loop tree that holds them.
#include "ir/tile.h"

#include <string.h>

Axes schedule_unroll_axes(const Schedule *schedule) {
    return axis_to_set(schedule->unroll_axis) | schedule->collapsed;
}

Axes schedule_vector_axes(const Schedule *schedule) {
    return schedule->vector_axis == NO_AXIS ? 0 : AXIS(schedule->vector_axis) | schedule->flattened;
}

void nest_analyze(const Program *program, Nest *nest) {
    ExprList roots = {0};
    bool is_sum = true;
    FOR_EACH (statement, nest->statements) {
        APPEND(program->compiler, roots, statement.value);
        APPEND(program->compiler, roots, statement.predicate);
        is_sum &= statement.kind == STAGE_REDUCE && statement.op == OP_ADD;
    }
    nest->exprs = expr_flatten(program->exprs, roots.items, roots.count);
    const Expr *term = nest->statements.count == 1 ? nest->statements.items[0].value : NULL;
    nest->contraction =
        is_sum ? match_contraction(&nest->domain, nest->reduction_axes, term, nest->exprs) : (Contraction){0};
}

void nest_replace(const Program *program, Nest *nest, Map *replacements) {
    for (int i = 0; i < nest->statements.count; i++)
        nest->statements.items[i].value = expr_replace(nest->statements.items[i].value, replacements);
    nest_analyze(program, nest);
}

static void add_unique_tensor(Compiler *c, TensorList *tensors, Tensor *added) {
    FOR_EACH (tensor, *tensors)
        if (tensor == added)
            return;
    APPEND(c, *tensors, added);
}

TensorList nest_list_tensors(const Program *program, const Nest *nest) {
    TensorList tensors = {0};
    FOR_EACH (expr, nest->exprs)
        if (expr->kind == EXPR_LOAD)
            add_unique_tensor(program->compiler, &tensors, expr->tensor);
    FOR_EACH (statement, nest->statements)
        add_unique_tensor(program->compiler, &tensors, statement.target);
    FOR_EACH (bound, nest->loop_bounds)
        if (bound.guard)
            add_unique_tensor(program->compiler, &tensors, bound.guard);
    if (nest->scan_states)
        add_unique_tensor(program->compiler, &tensors, nest->scan_states);
    return tensors;
}

double nest_estimate_extent(const Kernel *kernel, const Nest *nest, int axis) {
    if (axis == NO_AXIS)
        return 1;
    double extent = shape_estimate_elements(&nest->domain, AXIS(axis));
    int k = tiling_find_axis(&nest->tiling, axis);
    return k == NO_AXIS ? extent
                        : MIN(extent, kernel->axes[k].estimated_tile_size * tiling_get_scale(&nest->tiling, k));
}

Axes get_accumulated_axes(const Nest *nest) {
    return nest->spans_tiles ? 0 : get_kernel_axes(&nest->tiling, nest->reduction_axes & ~nest->partition.row_axis);
}

double nest_estimate_points(const Kernel *kernel, const Nest *nest, Axes axes) {
    double points = 1;
    FOR_EACH_BIT (p, axes & shape_axes(&nest->domain))
        points *= nest_estimate_extent(kernel, nest, (int)p);
    return points;
}

bool loop_bound_equals(LoopBound a, LoopBound b) {
    return a.tiled_axis == b.tiled_axis && a.slope == b.slope && a.is_upper == b.is_upper && a.offset == b.offset;
}

// ---- Loop trees

LoopNode *loop_new(const Program *program, LoopNode model) {
    return CLONE(program->compiler, model);
}

LoopNode *loop_new_nest(const Program *program, Nest *nest) {
    nest_analyze(program, nest);
    return nest->node = loop_new(program, (LoopNode){LOOP_NEST, .nest = nest});
}

static int find_child_index(const LoopNode *node) {
    int index = 0;
    while (node->parent->children.items[index] != node)
        index++;
    return index;
}

static void collect_nests(Compiler *c, const LoopNode *node, NestList *nests) {
    if (node->nest)
        APPEND(c, *nests, node->nest);
    FOR_EACH (child, node->children)
        collect_nests(c, child, nests);
}

// `kernel->nests` becomes a new list, so a caller may go on iterating over a copy of the old one.
static void insert_child(const Program *program, Kernel *kernel, LoopNode *parent, int index, LoopNode *node) {
    if (node->parent) {
        LoopNode **old = node->parent->children.items + find_child_index(node);
        memmove((void *)old, (void *)(old + 1), (&LAST(node->parent->children) - old) * sizeof *old);
        node->parent->children.count--;
    }
    APPEND(program->compiler, parent->children, node);
    LoopNode **slot = parent->children.items + index;
    memmove((void *)(slot + 1), (void *)slot, (&LAST(parent->children) - slot) * sizeof *slot);
    *slot = node;
    node->parent = parent;
    kernel->nests = (NestList){0};
    collect_nests(program->compiler, kernel->root, &kernel->nests);
}

void loop_append(const Program *program, Kernel *kernel, LoopNode *parent, LoopNode *node) {
    insert_child(program, kernel, parent, parent->children.count - (node->parent == parent), node);
}

void loop_insert_before(const Program *program, Kernel *kernel, const LoopNode *sibling, LoopNode *node) {
    insert_child(program, kernel, sibling->parent, find_child_index(sibling), node);
}

void loop_insert_after(const Program *program, Kernel *kernel, const LoopNode *sibling, LoopNode *node) {
    insert_child(program, kernel, sibling->parent, find_child_index(sibling) + 1, node);
}

LoopNode *loop_guard_first_tile(const Program *program, LoopNode *node, Axes axes) {
    if (!axes)
        return node;
    node->parent = loop_new(program, (LoopNode){LOOP_IF_FIRST_TILE, .axes = axes});
    APPEND(program->compiler, node->parent->children, node);
    return node->parent;
}

LoopNode *nest_find_ancestor(const Nest *nest, LoopKind kind) {
    LoopNode *node = nest->node->parent;
    while (node && node->kind != kind)
        node = node->parent;
    return node;
}
