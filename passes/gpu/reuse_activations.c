// Makes the readers of a contraction load the activation that another stage stores, where they would compute it again.
// The contraction then has one reader, which can be its epilogue, and its own result is never stored.
#include "passes/gpu/schedule.h"
#include "passes/passes.h"

// Whether casting `value` to `dtype` loses nothing, as for the ReLU of a widened value.
static bool is_exact_in(const Expr *value, DType dtype) {
    if (value->kind == EXPR_CONSTANT)
        return value->constant.f == 0;
    if (value->kind == EXPR_OP && (value->op == OP_MAX || value->op == OP_MIN))
        return strip_widening(value->operands[0])->dtype == dtype && is_exact_in(value->operands[1], dtype);
    return false;
}

// The expression whose value the output of `map` determines.
static const Expr *get_stored_value(const Stage *map) {
    const Expr *body = map->body;
    bool is_exact_cast = body->kind == EXPR_OP && body->op == OP_CAST && body->operands[0]->dtype == DTYPE_F32 &&
                         is_exact_in(body->operands[0], body->dtype);
    return is_exact_cast ? body->operands[0] : body;
}

// Returns the body of `reader`, with a load of the output of `map` for each copy of its value. `own_load` is the load
// of the contraction in `map`.
static const Expr *replace_copies(const Program *program, const Stage *reader, const Stage *map, const Expr *own_load) {
    Map replacements = {0};
    FOR_EACH (load, reader->loads) {
        if (load->tensor != own_load->tensor || load->operand_count)
            continue;
        Size index[MAX_RANK];
        for (int p = 0; p < MAX_RANK; p++)
            index[p] = program_constant(program, 0);
        FOR_EACH_BIT (d, shape_axes(&load->tensor->shape))
            index[index_get_axis(own_load->index[d])] = load->index[d];
        const Expr *copy = expr_substitute_indices(get_stored_value(map), index);
        const Expr *stored = expr_load(program->exprs, map->output, index, NULL);
        MAP_PUT(program->compiler, &replacements, copy,
                stored->dtype == copy->dtype ? stored : expr_op(OP_CAST, copy->dtype, &stored));
    }
    return expr_replace(reader->body, &replacements);
}

static bool has_load_of(const Program *program, const Expr *root, const Tensor *tensor) {
    ExprList exprs = expr_flatten(program->exprs, &root, 1);
    FOR_EACH (expr, exprs)
        if (expr->kind == EXPR_LOAD && expr->tensor == tensor)
            return true;
    return false;
}

// Returns whether it has made `map` the only reader of `result`.
static bool redirect_readers(Program *program, const Tensor *result, const Stage *map) {
    const Expr *own_load = find_epilogue_load(map->loads, &map->domain, result);
    if (!own_load || map->kind != STAGE_MAP || is_output_overwritten(map) || map->body == own_load ||
        dtype_bytes(map->output->dtype) > dtype_bytes(result->dtype))
        return false;
    const Expr **bodies = NEW_ARRAY(program->compiler, const Expr *, result->readers.count);
    for (int i = 0; i < result->readers.count; i++) {
        const Stage *reader = result->readers.items[i];
        if (reader != map && (kind_is_sequential(reader->kind) || reader->base))
            return false;
        bodies[i] = reader == map ? map->body : replace_copies(program, reader, map, own_load);
        if (reader != map && has_load_of(program, bodies[i], result))
            return false;
    }
    for (int i = 0; i < result->readers.count; i++) {
        result->readers.items[i]->body = bodies[i];
        stage_analyze(program, result->readers.items[i]);
    }
    return true;
}

void reuse_activations(Program *program) {
    bool has_changed = false;
    FOR_EACH (stage, program->stages) {
        const Tensor *result = stage->output;
        bool is_candidate = stage->contraction.left && stage->contraction.reuses_loads && result->readers.count > 1 &&
                            !result->escapes && !is_output_overwritten(stage) && !result->is_superlinear;
        for (int i = 0; is_candidate && i < result->readers.count; i++) {
            is_candidate = !redirect_readers(program, result, result->readers.items[i]);
            has_changed |= !is_candidate;
        }
    }
    if (has_changed)
        order_stages(program);
}
