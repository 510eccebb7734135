// Stores the f32 sums of a product in 16 bits if every reader rounds them to that first. The rounding becomes the
// product's epilogue, and halves the traffic of the kernels that read the result. Copies of it for attention are
// removed.
#include "passes/gpu/schedule.h"
#include "passes/passes.h"

static bool is_load_of(const Expr *expr, const Tensor *tensor) {
    return expr->kind == EXPR_LOAD && expr->tensor == tensor;
}

// Whether `reader` uses `sums` only in casts to `dtype`, at indices that depend on no data.
static bool only_rounds(const Program *program, const Stage *reader, const Tensor *sums, DType dtype) {
    if (kind_is_sequential(reader->kind) || reader->base || reader->predicate || is_load_of(reader->body, sums))
        return false;
    ExprList exprs = expr_flatten(program->exprs, &reader->body, 1);
    FOR_EACH (expr, exprs) {
        bool is_rounding = expr->kind == EXPR_OP && expr->op == OP_CAST && expr->dtype == dtype;
        if (expr_has_data_dependent_index(expr) || (expr->guard && expr->guard->has_loads))
            return false;
        for (int i = 0; i < expr->operand_count; i++)
            if (is_load_of(expr->operands[i], sums) && !is_rounding)
                return false;
    }
    return true;
}

static const Stage *find_epilogue_reader(const Tensor *sums) {
    FOR_EACH (reader, sums->readers)
        if (reader->kind == STAGE_MAP && find_epilogue_load(reader->loads, &reader->domain, sums))
            return reader;
    return NULL;
}

// A product with batch axes is left as it is, since it may be in a chain.
static bool should_round(const Program *program, const Stage *stage, MmaTile *mma) {
    const Tensor *sums = stage->output;
    if (!match_unsplit_mma(stage, mma) || mma->contraction.batch_axes || sums->escapes || sums->is_superlinear ||
        is_output_overwritten(stage) || !sums->readers.count)
        return false;
    FOR_EACH (load, stage->loads)
        if (load->tensor->is_superlinear)
            return false;
    FOR_EACH (reader, sums->readers)
        if (!only_rounds(program, reader, sums, mma->dtype))
            return false;
    return sums->readers.count > 1 || !find_epilogue_reader(sums);
}

// Returns `load` of the sums as a load of `rounded`, whose elements are `element` of the sums.
static const Expr *load_rounded(const Program *program, const Expr *load, Tensor *rounded, const Expr *element) {
    Size index[MAX_RANK];
    for (int p = 0; p < rounded->shape.rank; p++)
        index[p] = program_constant(program, 0);
    FOR_EACH_BIT (d, shape_axes(&load->tensor->shape))
        index[index_get_axis(element->index[d])] = load->index[d];
    return expr_load(program->exprs, rounded, index, load->guard);
}

// The rounding takes the domain of a reader that can be in the epilogue too, so that the two share a nest.
static void round_sums(Program *program, const Stage *stage, DType dtype) {
    Tensor *sums = stage->output;
    const Stage *sibling = find_epilogue_reader(sums);
    const Expr *element = sibling ? find_epilogue_load(sibling->loads, &sibling->domain, sums)
                                  : expr_load(program->exprs, sums, map_identity(&sums->shape).index, NULL);
    Stage *rounding =
        stage_new(program, STAGE_MAP, sibling ? &sibling->domain : &sums->shape, 0, expr_op(OP_CAST, dtype, &element));
    add_stage_like(program, rounding, stage);
    FOR_EACH (reader, sums->readers) {
        Map replacements = {0};
        FOR_EACH (load, reader->loads) {
            const Expr *cast = load->tensor == sums ? expr_op(OP_CAST, dtype, &load) : NULL;
            if (cast)
                MAP_PUT(program->compiler, &replacements, cast, load_rounded(program, load, rounding->output, element));
        }
        reader->body = expr_replace(reader->body, &replacements);
        stage_analyze(program, reader);
    }
}

// Whether `stage` now only copies rounded sums for batched products, as one that splits attention's heads does. Those
// can load the sums in either layout.
static bool is_forwardable_copy(const Stage *stage) {
    const Tensor *copy = stage->output;
    if (stage->kind != STAGE_MAP || stage->body->kind != EXPR_LOAD || stage->body->operand_count || copy->escapes ||
        copy->storage || !copy->readers.count)
        return false;
    FOR_EACH (reader, copy->readers) {
        if (!is_batched_matmul(&reader->contraction))
            return false;
        FOR_EACH (load, reader->loads)
            if (load->operand_count)
                return false;
    }
    const Expr *source = stage->body;
    Size inner_index = source->index[get_last_axis(shape_axes(&source->tensor->shape) | 1)];
    int last = get_last_axis(shape_axes(&stage->domain) | 1),
        second_last = get_last_axis((shape_axes(&stage->domain) & ~AXIS(last)) | 1);
    return indexes_whole_vectors(stage, inner_index, last) || indexes_whole_vectors(stage, inner_index, second_last);
}

static void forward_copy(Program *program, const Stage *stage) {
    FOR_EACH (reader, stage->output->readers) {
        Map replacements = {0};
        FOR_EACH (load, reader->loads)
            if (load->tensor == stage->output)
                MAP_PUT(program->compiler, &replacements, load, expr_substitute_indices(stage->body, load->index));
        reader->body = expr_replace(reader->body, &replacements);
        stage_analyze(program, reader);
    }
}

// The stages from `first_rounding` on are the roundings.
static void remove_copies(Program *program, int first_rounding) {
    StageList stages = program->stages;
    program->stages = (StageList){0};
    FOR_EACH (stage, stages) {
        const Stage *source = stage->body && stage->body->kind == EXPR_LOAD ? stage->body->tensor->writer : NULL;
        if (source && source->id >= first_rounding && is_forwardable_copy(stage))
            forward_copy(program, stage);
        else
            APPEND(program->compiler, program->stages, stage);
    }
    for (int id = 0; id < program->stages.count; id++)
        program->stages.items[id]->id = id;
}

void round_products(Program *program) {
    int count = program->stages.count;
    for (int id = 0; id < count; id++) {
        MmaTile mma;
        if (should_round(program, program->stages.items[id], &mma))
            round_sums(program, program->stages.items[id], mma.dtype);
    }
    if (program->stages.count == count)
        return;
    remove_copies(program, count);
    order_stages(program);
}
