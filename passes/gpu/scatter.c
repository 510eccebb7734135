// A scatter runs sequentially along the axes where two values may have the same destination. These rewrites parallelize
// those axes, and preserve the sequential result.
#include "passes/gpu/schedule.h"

#include <math.h>

// Estimates. Every partition scans all the values, so the total work grows with their number.
enum { MAX_SERIAL_VALUES = 32, MAX_PARTITIONS = 2048, MAX_PARTITION_WARPS = 16 * SM_COUNT, MIN_PARTITION_VALUES = 8 };

Stage *add_stage_like(Program *program, Stage *stage, const Stage *model) {
    stage->id = program->stages.count;
    stage->span = model->span;
    stage->spans = model->spans;
    stage_analyze(program, stage);
    APPEND(program->compiler, program->stages, stage);
    return stage;
}

static const Expr *expr_equal(const Expr *a, const Expr *b) {
    return expr_op(OP_EQ, DTYPE_BOOL, (const Expr *[]){a, b});
}

// The domain axes that determine whether writes conflict: the sequential ones, and those of `predicate` and of any
// store index that is not simply an axis.
static Axes get_conflict_axes(const Stage *stage) {
    Axes axes = stage->reduction_axes | (stage->predicate ? stage->predicate->axes : 0);
    for (int d = 0; d < stage->output->shape.rank; d++)
        if (index_get_axis(stage->store[d]) == NO_AXIS)
            axes |= stage->store[d]->axes;
    return axes;
}

// Returns the output's extents, and sets `index` to the store indices, for the dimensions that depend on those axes.
static Shape get_conflict_shape(const Stage *stage, Size *index) {
    Shape shape = {0};
    for (int d = 0; d < stage->output->shape.rank; d++) {
        if (stage->store[d]->axes & get_conflict_axes(stage)) {
            index[shape.rank] = stage->store[d];
            shape_append(&shape, stage->output->shape.sizes[d]);
        }
    }
    return shape;
}

// An atomic max scatter records the last position that writes each element, and `stage` assigns only at that position.
static void select_last_writer(Program *program, Stage *stage) {
    Stage *max_position = NEW(program->compiler, Stage);
    *max_position =
        (Stage){.kind = STAGE_SCATTER, .domain = stage->domain, .op = OP_MAX, .predicate = stage->predicate};
    Size position = program_constant(program, 0);
    for (int p = 0; p < stage->domain.rank; p++) {
        Size extent = stage->domain.sizes[p];
        if (stage->reduction_axes & AXIS(p))
            position = size_add(size_mul(position, extent), size_index(p, extent));
        if (!(get_conflict_axes(stage) & AXIS(p)))
            max_position->domain.sizes[p] = program_constant(program, 1);
    }
    Shape shape = get_conflict_shape(stage, max_position->store);
    const Expr *no_position = expr_constant(program->exprs, DTYPE_I64, (Scalar){.i = -1});
    Stage *initializer = add_stage_like(program, stage_new(program, STAGE_MAP, &shape, 0, no_position), stage);
    max_position->body = expr_index(program->exprs, position);
    max_position->output = initializer->output;
    max_position->output->writer = max_position;
    const Expr *initial = expr_load(program->exprs, max_position->output, max_position->store, NULL);
    APPEND(program->compiler, max_position->dependences, (Dependence){DEPENDS_ON_VALUE, initializer, initial});
    add_stage_like(program, max_position, stage);

    const Expr *last_position = expr_load(program->exprs, max_position->output, max_position->store, stage->predicate);
    stage->predicate = expr_and(stage->predicate, expr_equal(last_position, max_position->body));
    stage->reduction_axes = 0;
}

int find_partition_axis(const Stage *stage) {
    if (stage->kind != STAGE_SCATTER || !stage->reduction_axes || !stage->predicate)
        return NO_AXIS;
    Axes axes = stage->predicate->axes & ~(stage->reduction_axes | access_get_axes(stage->output, stage->store));
    return axes ? __builtin_ctz(axes) : NO_AXIS;
}

bool nest_is_partitioned_scatter(const Nest *nest) {
    const Statement *statement = nest->statements.items;
    return statement->kind == STAGE_SCATTER && nest->reduction_axes && statement->predicate &&
           statement->predicate->axes & ~(nest->reduction_axes | access_get_axes(statement->target, statement->store));
}

Axes get_scatter_row_axes(const Stage *stage) {
    return shape_axes(&stage->domain) & ~(stage->reduction_axes | (stage->predicate ? stage->predicate->axes : 0));
}

// Float sums depend on their order. So a new parallel axis partitions the output elements. A warp for each partition
// tests the destinations of 32 values at a time, and adds those that it owns in order, with its threads along their
// rows.
static void partition_by_destination(Program *program, Stage *stage) {
    Size index[MAX_RANK];
    Shape shape = get_conflict_shape(stage, index);
    double value_count = shape_estimate_elements(&stage->domain, stage->reduction_axes);
    Axes row_axes = get_scatter_row_axes(stage);
    double warp_count = shape_estimate_elements(&stage->domain, ~(stage->reduction_axes | row_axes)) *
                        ceil(shape_estimate_elements(&stage->domain, row_axes) / SCATTER_ROW_ELEMENTS);
    double limit = MIN(MIN(value_count / MIN_PARTITION_VALUES, MAX_PARTITIONS), MAX_PARTITION_WARPS / warp_count);
    double partitions = ceil_power_of_two(MIN(shape_estimate_elements(&shape, ~(Axes)0), limit));
    if (partitions < 2 || stage->domain.rank == MAX_RANK)
        return;
    Size count = program_constant(program, (int64_t)partitions);
    Size extent = size_min(count, shape_count_elements(program->graph->sizes, &shape));
    Size partition = size_index(stage->domain.rank, extent);
    Size offset = row_major_offset(program->graph->sizes, &shape, index);
    shape_append(&stage->domain, extent);
    stage->predicate = expr_and(stage->predicate, expr_equal(expr_index(program->exprs, size_mod(offset, count)),
                                                             expr_index(program->exprs, partition)));
}

// Whether select_last_writer() would cost far more than the scatter, since it initializes a position for each element.
static bool is_sparse_in_place(const Stage *stage) {
    enum { MIN_ELEMENTS_PER_VALUE = 1024 }; // an estimate
    Size index[MAX_RANK];
    Shape shape = get_conflict_shape(stage, index);
    double value_count = shape_estimate_elements(&stage->domain, stage->reduction_axes);
    return stage->base && shape_estimate_elements(&shape, ~(Axes)0) > MIN_ELEMENTS_PER_VALUE * value_count;
}

void parallelize_scatters(Program *program) {
    for (int id = 0, count = program->stages.count; id < count; id++) {
        Stage *stage = program->stages.items[id];
        if (stage->kind != STAGE_SCATTER ||
            shape_estimate_elements(&stage->domain, stage->reduction_axes) <= MAX_SERIAL_VALUES)
            continue;
        if (scatter_is_atomic(stage->op, stage->output->dtype))
            stage->reduction_axes = 0;
        else if (stage->op == OP_COUNT && !is_sparse_in_place(stage))
            select_last_writer(program, stage);
        else
            partition_by_destination(program, stage);
        stage_analyze(program, stage);
    }
}
