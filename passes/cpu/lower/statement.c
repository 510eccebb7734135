// What a nest's statements do for one block of points: store, accumulate, scatter or sort.
#include "passes/cpu/lower/lower.h"

// They bound a float sum's rounding error: see get_accumulation_limit().
enum { SUM_BLOCK_STEPS = 64, CONTRACTION_BLOCK_STEPS = 1024, MAX_UNBLOCKED_CONTRACTION_STEPS = 4096 };

static bool is_horizontal(const NestLowering *n) {
    return n->vector_axes & n->nest->reduction_axes;
}

int64_t get_accumulation_limit(const NestLowering *n, int64_t *block_steps) {
    // The differences in a stack amplify the rounding errors of its inputs.
    bool has_long_blocks = n->nest->contraction.reuses_loads && !kernel_feeds_stack(n->k->kernel);
    *block_steps = has_long_blocks ? CONTRACTION_BLOCK_STEPS : SUM_BLOCK_STEPS;
    FOR_EACH (statement, n->nest->statements)
        if (is_float_sum(&statement))
            return has_long_blocks ? MAX_UNBLOCKED_CONTRACTION_STEPS : 2 * SUM_BLOCK_STEPS;
    return 0;
}

// ---- Reductions

// Whether the block's vectors share one accumulator. A long-latency operation hides the longer dependence chain, and
// needs the registers.
static bool shares_accumulators(const NestLowering *n) {
    FOR_EACH (expr, n->nest->exprs)
        if (is_horizontal(n) && expr->kind == EXPR_OP && op_has_long_latency(expr->op) && expr->axes & n->vector_axes)
            return is_enabled(n->b->compiler, "share-accumulators");
    return false;
}

// In a horizontal reduction every block uses the same accumulators, however few vectors it has.
static int count_accumulator_vectors(const NestLowering *n) {
    return n->shares_accumulators ? 1 : is_horizontal(n) ? n->schedule->vector_count : n->vectors;
}

static Accumulator *get_accumulator(const NestLowering *n, int statement_index, UnrollPosition position) {
    int iteration = statement_index * n->schedule->unroll_factor + position.iteration;
    return &n->accumulators[iteration * n->schedule->vector_count + position.vector];
}

void begin_reductions(NestLowering *n, bool has_wide_accumulators) {
    int count = n->nest->statements.count * n->schedule->unroll_factor * n->schedule->vector_count;
    n->accumulators = NEW_ARRAY(n->b->compiler, Accumulator, count);
    n->shares_accumulators = shares_accumulators(n);
    // A contraction has too many accumulators to widen to f64, and far fewer blocks to add than a sum to one value.
    bool keeps_dtype = n->nest->contraction.reuses_loads && !is_horizontal(n);
    for (int s = 0; s < n->nest->statements.count; s++) {
        const Statement *statement = &n->nest->statements.items[s];
        bool has_accumulator = statement->kind == STAGE_REDUCE || statement->kind == STAGE_SCAN;
        for (int i = 0; has_accumulator && i < n->unroll_factor * count_accumulator_vectors(n); i++) {
            UnrollPosition position = {i / n->unroll_factor, i % n->unroll_factor};
            bool has_wide =
                has_wide_accumulators && is_float_sum(statement) && (position.vector == 0 || !is_horizontal(n));
            Type wide_type = {keeps_dtype ? statement->target->dtype : DTYPE_F64, has_wide ? n->schedule->lanes : 0};
            *get_accumulator(n, s, position) = accumulator_new(n->b, statement, n->schedule->lanes, wide_type);
        }
    }
}

// The partial accumulator at `position`. In a horizontal reduction, vector 0 combines all vectors of its iteration.
static Inst *emit_partial_value(NestLowering *n, int s, UnrollPosition position) {
    Inst *values[MAX_BLOCK_VECTORS] = {0};
    int count = is_horizontal(n) ? count_accumulator_vectors(n) : 1;
    for (int v = 0; v < count; v++)
        values[v] = emit_get(n->b, get_accumulator(n, s, position)[v].partial);
    for (; count > 1; count = (count + 1) / 2)
        for (int v = 0; v < count / 2; v++)
            values[v] = emit_binary(n->b, n->nest->statements.items[s].op, values[v], values[v + (count + 1) / 2]);
    return values[0];
}

void flush_reductions(NestLowering *n) {
    for (int s = 0; s < n->nest->statements.count; s++) {
        const Statement *statement = &n->nest->statements.items[s];
        for (int i = 0; is_float_sum(statement) && i < n->unroll_factor * count_accumulator_vectors(n); i++) {
            UnrollPosition position = {i / n->unroll_factor, i % n->unroll_factor};
            Accumulator accumulator = *get_accumulator(n, s, position);
            accumulator_flush(n->b, statement, accumulator,
                              accumulator.wide ? emit_partial_value(n, s, position) : NULL);
        }
    }
}

static Inst *reduce_lanes(Builder *b, Op op, Inst *vector) {
    for (int half = vector->type.lanes / 2; half >= 1; half /= 2) {
        Inst *low = extract_lanes(b, vector, 0, half);
        vector = emit_binary(b, op, low, extract_lanes(b, vector, half, half));
    }
    return vector;
}

static Inst *emit_reduced_value(NestLowering *n, int s, UnrollPosition position) {
    const Statement *statement = &n->nest->statements.items[s];
    Inst *wide = get_accumulator(n, s, position)->wide,
         *value = wide ? emit_get(n->b, wide) : emit_partial_value(n, s, position);
    value = emit_cast(n->b, value, statement->target->dtype);
    if (is_horizontal(n))
        value = reduce_lanes(n->b, statement->op, value);
    return statement->accumulates ? emit_binary(n->b, statement->op, load_target(n, statement, position), value)
                                  : value;
}

// Runs the nest's epilogue on `values`, which has the results of the block's unrolled iterations, one after another.
static void emit_epilogue(NestLowering *n, Inst *const *values) {
    const Statement *reduction = n->nest->statements.items;
    const Expr *result = expr_load(n->k->program->exprs, reduction->target, reduction->store, NULL);
    NestLowering epilogue = *n;
    epilogue.nest = n->nest->node->children.items[0]->nest;
    for (UnrollPosition position = {0, 0}; position.iteration < n->unroll_factor; position.iteration++) {
        for (position.vector = 0; position.vector < n->vectors; position.vector++)
            cache_value(&epilogue, result, position, *values++);
        FOR_EACH (statement, epilogue.nest->statements)
            for (position.vector = 0; position.vector < n->vectors; position.vector++)
                store_target(&epilogue, &statement, position, emit_value(&epilogue, statement.value, position));
    }
}

void end_reductions(NestLowering *n) {
    int vectors = is_horizontal(n) ? 1 : n->vectors, count = n->unroll_factor * vectors;
    Inst **values = NEW_ARRAY(n->b->compiler, Inst *, count);
    n->hoisted = n->values = (Map){0};
    for (int s = 0; s < n->nest->statements.count; s++) {
        if (n->nest->statements.items[s].kind != STAGE_REDUCE)
            continue;
        // Every load comes before any store, since two unrolled iterations may be the same point.
        for (int i = 0; i < count; i++)
            values[i] = emit_reduced_value(n, s, (UnrollPosition){i % vectors, i / vectors});
        if (n->nest->node->children.count > 0)
            emit_epilogue(n, values);
        for (int i = 0; i < count && n->nest->node->children.count == 0; i++)
            store_target(n, &n->nest->statements.items[s], (UnrollPosition){i % vectors, i / vectors}, values[i]);
    }
}

static Inst *emit_accumulation(NestLowering *n, int s, UnrollPosition position) {
    Inst *mask = is_horizontal(n) ? emit_lane_mask(n, position.vector) : NULL;
    return accumulator_add(n, &n->nest->statements.items[s], *get_accumulator(n, s, position), position, mask);
}

// Combines the block's vectors with each other first, so that the accumulator still has one rounding for each step.
static void emit_shared_accumulation(NestLowering *n, int s, int iteration) {
    const Statement *statement = &n->nest->statements.items[s];
    UnrollPosition position = {0, iteration};
    if (n->vectors == 1) {
        emit_accumulation(n, s, position);
        return;
    }
    Inst *total = get_accumulator(n, s, position)->partial;
    Accumulator block = {
        emit_variable(n->b, emit_broadcast(n->b, emit_value(n, statement->value, position), n->schedule->lanes)), NULL};
    for (position.vector = 1; position.vector < n->vectors; position.vector++)
        accumulator_add(n, statement, block, position, emit_lane_mask(n, position.vector));
    emit_set(n->b, total, emit_binary(n->b, statement->op, emit_get(n->b, total), emit_get(n->b, block.partial)));
}

// NULL if the value is only for the statement that follows.
static Inst *emit_scan(NestLowering *n, int s, UnrollPosition position) {
    const Statement *statement = &n->nest->statements.items[s];
    Inst *value = emit_accumulation(n, s, position);
    if (statement->target->memory_space != SPACE_REGISTER)
        return value;
    cache_value(n, expr_load(n->k->program->exprs, statement->target, statement->store, NULL), position, value);
    return NULL;
}

// ---- Scatters, sorts and the body

// Scatters all of the block's vectors, under one `predicate` condition.
static void emit_scatter(NestLowering *n, const Statement *statement) {
    // Emitted first, so that no value defined inside the branch is cached.
    for (UnrollPosition position = {0, 0}; position.vector < n->vectors; position.vector++) {
        emit_value(n, statement->value, position);
        emit_target_address(n, statement, position);
    }
    Inst *branch =
        statement->predicate ? begin_if(n->b, emit_value(n, statement->predicate, (UnrollPosition){0, 0})) : NULL;
    for (UnrollPosition position = {0, 0}; position.vector < n->vectors; position.vector++) {
        Inst *value = emit_value(n, statement->value, position);
        if (statement->op != OP_COUNT)
            value = emit_binary(n->b, statement->op, load_target(n, statement, position), value);
        store_target(n, statement, position, value);
    }
    if (branch)
        end_if(n->b, branch);
}

static void emit_row_sort(NestLowering *n, const Statement *statement) {
    KernelLowering *k = n->k;
    const Expr *keys = statement->value;
    int last = n->nest->domain.rank - 1;
    Inst *arguments[5];
    arguments[0] = emit_element_address(n, keys->tensor, keys->index, (UnrollPosition){0});
    arguments[1] = emit_kernel_size(k, n->nest->domain.sizes[last]);
    arguments[2] = emit_kernel_size(k, statement->target->shape.sizes[last]);
    arguments[3] = emit_target_address(n, statement, (UnrollPosition){0});
    arguments[4] = emit_address(n->b, k->scratch, emit_kernel_size(k, k->kernel->sort_offset), 1);
    emit_call_c(n->b, keys->dtype == DTYPE_I32 ? "tdsl_argsort_i32" : "tdsl_argsort_i64", TYPE_VOID, 5, arguments);
}

// NULL unless there is something for emit_body() to store.
static Inst *emit_statement(NestLowering *n, int s, UnrollPosition position) {
    const Statement *statement = &n->nest->statements.items[s];
    switch (statement->kind) {
    case STAGE_MAP: return has_effect(n, statement) ? emit_value(n, statement->value, position) : NULL;
    case STAGE_SCAN: return emit_scan(n, s, position);
    case STAGE_REDUCE:
        if (!n->shares_accumulators)
            emit_accumulation(n, s, position);
        else if (position.vector == 0)
            emit_shared_accumulation(n, s, position.iteration);
        break;
    case STAGE_SCATTER:
        if (position.vector == 0)
            emit_scatter(n, statement);
        break;
    case STAGE_SORT: emit_row_sort(n, statement); break;
    case STAGE_LOOP: break;
    }
    return NULL;
}

// Stores come last, since one may overwrite what another statement, or a repeated iteration, has yet to read.
void emit_body(NestLowering *n) {
    LIST(PendingStore) stores = {0};
    prefetch_block(n);
    if (try_emit_stack(n))
        return;
    if (n->nest->contraction.has_dot_products)
        emit_dot_steps(n);
    for (UnrollPosition position = {0, 0}; position.iteration < n->unroll_factor; position.iteration++) {
        for (int s = 0; s < n->nest->statements.count; s++) {
            for (position.vector = 0; position.vector < n->vectors; position.vector++) {
                Inst *value = emit_statement(n, s, position);
                if (value)
                    APPEND(n->b->compiler, stores, (PendingStore){&n->nest->statements.items[s], position, value});
            }
        }
    }
    store_block(n, stores.items, stores.count);
}
