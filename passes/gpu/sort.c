// Spreads a long sort over thread blocks, as a merge sort. Blocks sort chunks of a row in shared memory, which gives
// sorted runs of (key, position) pairs. Each later stage merges groups of runs: a thread finds its pair's rank by a
// binary search in each other run of the group. A top-k keeps only the first k pairs of each run.
#include "passes/gpu/schedule.h"

#include <math.h>

// Estimates. A merge does a search for each run of a group, so a greater fan-in trades launches for work.
enum { FAN_IN = 8, MAX_FINAL_FAN_IN = 16, LENGTH_HEADROOM = 4 };

typedef struct SortSplitter {
    Program *program;
    Stage *sort;
    Shape rows;         // the axes before the sorted one
    Size length, count; // of a row, and of its result
} SortSplitter;

static Shape extend_rows(const SortSplitter *splitter, Size run_count, Size run_length) {
    Shape shape = splitter->rows;
    shape_append(&shape, run_count);
    shape_append(&shape, run_length);
    return shape;
}

static Shape append_pair_axis(const Program *program, Shape shape) {
    shape_append(&shape, program_constant(program, 2));
    return shape;
}

static Tensor *add_split_stage(const SortSplitter *splitter, Stage *stage) {
    stage->output->is_superlinear = splitter->sort->body->tensor->is_superlinear;
    return add_stage_like(splitter->program, stage, splitter->sort)->output;
}

static const Expr *expr_select(const Expr *condition, const Expr *a, const Expr *b) {
    return expr_op(OP_SELECT, a->dtype, (const Expr *[]){condition, a, b});
}

// Returns the positions in each chunk of its least keys. The last chunk is padded with the greatest key, which a stable
// sort leaves at the end.
static Tensor *sort_chunks(const SortSplitter *splitter) {
    Program *program = splitter->program;
    const Expr *keys = splitter->sort->body;
    Size span = program_constant(program, SORT_TILE_ELEMENTS);
    Shape domain = extend_rows(splitter, size_ceil_div(splitter->length, span), size_min(splitter->length, span));
    IndexMap map = map_identity(&domain);
    Size *position = &map.index[splitter->rows.rank];
    *position = size_add(size_mul(position[0], span), position[1]);
    const Expr *is_in_row = expr_condition(program->exprs, size_plus(size_sub(splitter->length, *position), -1));
    const Expr *padding = expr_constant(program->exprs, keys->dtype, scalar_identity(OP_MIN, keys->dtype));
    const Expr *body = expr_select(is_in_row, expr_load(program->exprs, keys->tensor, map.index, is_in_row), padding);
    Stage *stage = stage_new(program, STAGE_SORT, &domain, AXIS(domain.rank - 1), body);
    stage->output->dtype = DTYPE_I64;
    stage->output->shape.sizes[domain.rank - 1] = size_min(splitter->count, span);
    return add_split_stage(splitter, stage);
}

// The pairs of the padding have arbitrary keys. No merge reads them.
static Tensor *gather_pairs(const SortSplitter *splitter, Tensor *order) {
    Program *program = splitter->program;
    int chunk_axis = splitter->rows.rank;
    Shape domain = append_pair_axis(program, order->shape);
    IndexMap map = map_identity(&domain);
    const Expr *offset = expr_load(program->exprs, order, map.index, NULL);
    const Expr *start = expr_index(program->exprs, size_times(map.index[chunk_axis], SORT_TILE_ELEMENTS));
    const Expr *position = expr_op(OP_ADD, DTYPE_I64, (const Expr *[]){start, offset});
    map.index[chunk_axis] = expr_as_index(position, splitter->length);
    const Expr *key = expr_load(program->exprs, splitter->sort->body->tensor, map.index, NULL);
    key = key->dtype == DTYPE_I64 ? key : expr_op(OP_CAST, DTYPE_I64, &key);
    const Expr *is_position = expr_condition(program->exprs, size_plus(map.index[domain.rank - 1], -1));
    return add_split_stage(splitter,
                           stage_new(program, STAGE_MAP, &domain, 0, expr_select(is_position, position, key)));
}

// Each of `runs` comes from `span` keys. If `is_final`, the result has one run; otherwise one for each FAN_IN.
static Tensor *merge_runs(const SortSplitter *splitter, Tensor *runs, int64_t span, bool is_final) {
    Program *program = splitter->program;
    int run_axis = splitter->rows.rank;
    Shape domain = extend_rows(splitter, runs->shape.sizes[run_axis], runs->shape.sizes[run_axis + 1]);
    IndexMap row_start = map_identity(&domain);
    for (int d = run_axis; d < runs->shape.rank; d++)
        row_start.index[d] = program_constant(program, 0);
    const Expr *body = expr_load(program->exprs, runs, row_start.index, NULL);
    Stage *stage = stage_new(program, STAGE_SORT, &domain, AXIS(run_axis) | AXIS(run_axis + 1), body);
    stage->spans_tiles = true;
    Size fan_in = is_final ? domain.sizes[run_axis] : program_constant(program, FAN_IN);
    stage->merge = (RunMerge){splitter->length, program_constant(program, span), fan_in};

    Size merged_span = program_constant(program, span * FAN_IN);
    Shape shape = is_final ? extend_rows(splitter, program_constant(program, 1), splitter->count)
                           : extend_rows(splitter, size_ceil_div(splitter->length, merged_span),
                                         size_min(splitter->count, merged_span));
    shape = append_pair_axis(program, shape);
    tensor_set_shape(stage->output, &shape);
    for (int d = 0; d < shape.rank; d++)
        stage->store[d] = row_start.index[d];
    return add_split_stage(splitter, stage);
}

// Turns the original sort into a map that reads the positions of the only run.
static void extract_positions(const SortSplitter *splitter, Tensor *run) {
    Program *program = splitter->program;
    Stage *stage = splitter->sort;
    int last = splitter->rows.rank;
    stage->kind = STAGE_MAP;
    stage->domain = stage->output->shape;
    stage->reduction_axes = 0;
    IndexMap map = map_identity(&stage->domain);
    stage->store[last] = map.index[last + 1] = map.index[last];
    map.index[last] = program_constant(program, 0);
    map.index[last + 2] = program_constant(program, 1);
    stage->body = expr_load(program->exprs, run, map.index, NULL);
    stage_analyze(program, stage);
}

static void split_sort(Program *program, Stage *sort) {
    int last = sort->domain.rank - 1;
    SortSplitter splitter = {program, sort, shape_drop_axes(&sort->domain, AXIS(last)), sort->domain.sizes[last],
                             sort->output->shape.sizes[last]};
    Tensor *runs = gather_pairs(&splitter, sort_chunks(&splitter));
    double max_length =
        fmin(LENGTH_HEADROOM * size_estimate(splitter.length), (double)size_interval(splitter.length).max);
    int64_t span = SORT_TILE_ELEMENTS;
    for (; max_length / (double)span > MAX_FINAL_FAN_IN; span *= FAN_IN)
        runs = merge_runs(&splitter, runs, span, false);
    extract_positions(&splitter, merge_runs(&splitter, runs, span, true));
}

void split_sorts(Program *program) {
    for (int id = 0, count = program->stages.count; id < count; id++) {
        Stage *stage = program->stages.items[id];
        if (stage->kind == STAGE_SORT && stage->domain.rank + 2 <= MAX_RANK &&
            shape_estimate_elements(&stage->domain, stage->reduction_axes) > 2 * SORT_TILE_ELEMENTS)
            split_sort(program, stage);
    }
}
