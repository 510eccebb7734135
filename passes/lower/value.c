// Emits expressions and sizes for one unroll position of the current block. Positions share their common values.
#include "passes/lower/lower.h"
#include "passes/lower/math/math.h"

// ---- Conditions that are constant over the loop ranges

int get_condition_slope(const NestLowering *n, const Expr *condition) {
    if (__builtin_popcount(condition->axes) != 1 || condition->operand_count > 0)
        return 0;
    int axis = __builtin_ctz(condition->axes);
    Size slope, rest;
    if (!size_split_linear(condition->size, size_index(axis, n->nest->domain.sizes[axis]), &slope, &rest))
        return 0;
    return size_is(slope, 1) - size_is(slope, -1);
}

static Tristate evaluate_inequality(const NestLowering *n, const Expr *condition) {
    int slope = get_condition_slope(n, condition);
    if (slope == 0)
        return UNKNOWN;
    int axis = __builtin_ctz(condition->axes);
    Size point[MAX_RANK] = {0}, first = n->ranges[axis].start, last = size_plus(n->ranges[axis].end, -1);
    point[axis] = slope > 0 ? first : last;
    if (size_is_nonnegative(size_substitute_indices(condition->size, point)))
        return KNOWN_TRUE;
    point[axis] = slope > 0 ? last : first;
    return size_less(size_substitute_indices(condition->size, point), program_constant(n->k->program, 0)) ? KNOWN_FALSE
                                                                                                          : UNKNOWN;
}

static Tristate evaluate_logic(const NestLowering *n, const Expr *condition, int depth) {
    if (condition->kind == EXPR_CONDITION)
        return evaluate_inequality(n, condition);
    if (condition->kind == EXPR_OP && condition->op == OP_DROPPABLE)
        return evaluate_logic(n, condition->operands[0], depth);
    if (condition->kind != EXPR_OP || (condition->op != OP_AND && condition->op != OP_OR) || depth == 0)
        return UNKNOWN;
    Tristate absorbing = condition->op == OP_OR ? KNOWN_TRUE : KNOWN_FALSE,
             left = evaluate_logic(n, condition->operands[0], depth - 1);
    Tristate right = left == absorbing ? left : evaluate_logic(n, condition->operands[1], depth - 1);
    return right == absorbing || right == left ? right : UNKNOWN;
}

Tristate evaluate_condition(const NestLowering *n, const Expr *condition) {
    enum { MAX_LOGIC_DEPTH = 8 }; // bounds compile time: the recursion is not memoized
    return evaluate_logic(n, condition, MAX_LOGIC_DEPTH);
}

const Expr *resolve_selects(const NestLowering *n, const Expr *expr) {
    for (;;) {
        bool is_select = expr->kind == EXPR_OP && expr->op == OP_SELECT;
        Tristate known = is_select     ? evaluate_condition(n, expr->operands[0])
                         : expr->guard ? evaluate_condition(n, expr->guard)
                                       : UNKNOWN;
        if (known == UNKNOWN)
            return expr;
        if (is_select)
            expr = expr->operands[known == KNOWN_TRUE ? 1 : 2];
        else
            expr = expr_load(expr->pool, expr->tensor, expr->index,
                             expr_constant(expr->pool, DTYPE_BOOL, (Scalar){.i = known == KNOWN_TRUE}));
    }
}

// ---- Sizes

typedef struct IndexSubstitution {
    NestLowering *n;
    UnrollPosition position;
    bool has_lanes; // the vector axis becomes a vector
    bool is_in_range;
} IndexSubstitution;

static Size get_first_index(const NestLowering *n, int axis, UnrollPosition position) {
    if (axis == n->schedule->unroll_axis)
        return n->unrolled_index[position.iteration];
    if (n->schedule->collapsed & AXIS(axis))
        return n->collapsed_index[axis][position.iteration];
    return size_plus(n->index[axis],
                     axis == n->schedule->vector_axis ? (int64_t)position.vector * n->schedule->lanes : 0);
}

static Size substitute_atom(const Atom *atom, void *context) {
    const IndexSubstitution *substitution = context;
    NestLowering *n = substitution->n;
    Builder *b = n->b;
    if (atom->kind == ATOM_INDEX) {
        Size first = get_first_index(n, atom->position, substitution->position);
        if (!substitution->has_lanes || atom->position != n->schedule->vector_axis)
            return first;
        Inst *lanes =
            emit_binary(b, OP_ADD, emit_kernel_size(n->k, first), emit_iota(b, (Type){DTYPE_I64, n->schedule->lanes}));
        return bind_new_symbol(n->k, lanes,
                               (Interval){0, n->schedule->flattened ? SIZE_LIMIT : size_interval(atom->size).max});
    }
    const Expr *source = expr_get_symbol_source(n->k->program->exprs, atom);
    if (!source)
        return NULL;
    Inst *index = emit_value(n, source, substitution->position);
    if (!substitution->is_in_range)
        index = emit_binary(b, OP_MIN, emit_binary(b, OP_MAX, index, emit_i64(b, 0)),
                            emit_kernel_size(n->k, atom->symbol.upper));
    return bind_new_symbol(n->k, index, (Interval){0, size_interval(atom->size).max});
}

Size substitute_indices(NestLowering *n, Size size, UnrollPosition position) {
    return size_substitute(size, substitute_atom, &(IndexSubstitution){.n = n, .position = position});
}

Size substitute_unclamped_indices(NestLowering *n, Size size, UnrollPosition position) {
    return size_substitute(size, substitute_atom, &(IndexSubstitution){n, position, .is_in_range = true});
}

bool fits_i32(Size size) {
    Interval range = size_interval(size);
    return range.min >= INT32_MIN && range.max <= INT32_MAX;
}

// Returns each lane's offset from the block's first point, so that a block broadcasts that point only once.
static Inst *emit_lane_offsets(NestLowering *n, UnrollPosition position, DType dtype) {
    Type type = {dtype, n->schedule->lanes};
    return emit_binary(n->b, OP_ADD, emit_iota(n->b, type),
                       emit_int(n->b, type, (int64_t)position.vector * type.lanes));
}

static Inst *emit_atom_lanes(NestLowering *n, const Atom *atom, UnrollPosition position, DType dtype) {
    Builder *b = n->b;
    if (atom->kind == ATOM_INDEX && atom->position == n->schedule->vector_axis) {
        Size index = get_first_index(n, atom->position, (UnrollPosition){0, position.iteration});
        Inst *first = emit_cast(b, emit_kernel_size(n->k, index), dtype);
        return emit_binary(b, OP_ADD, first, emit_lane_offsets(n, position, dtype));
    }
    if ((atom->kind == ATOM_MIN || atom->kind == ATOM_MAX) && fits_i32(atom->a) && fits_i32(atom->b)) {
        Inst *first = emit_size_lanes(n, atom->a, position, dtype);
        return emit_binary(b, atom->kind == ATOM_MIN ? OP_MIN : OP_MAX, first,
                           emit_size_lanes(n, atom->b, position, dtype));
    }
    Size lanes = size_substitute(atom->size, substitute_atom, &(IndexSubstitution){n, position, .has_lanes = true});
    return emit_cast(b, emit_kernel_size(n->k, lanes), dtype);
}

// Intermediate sums and products may wrap, provided that the result fits `dtype`.
Inst *emit_size_lanes(NestLowering *n, Size size, UnrollPosition position, DType dtype) {
    Builder *b = n->b;
    Inst *varying = emit_int(b, (Type){dtype, 1}, 0);
    Size uniform = size;
    for (int t = 0; t < size->term_count; t++) {
        const Term *term = &size->terms[t];
        Size term_size = program_constant(n->k->program, term->coefficient);
        for (int f = 0; f < term->degree; f++)
            term_size = size_mul(term_size, term->factors[f]->size);
        if (!(term_size->axes & n->vector_axes))
            continue;
        Inst *product = emit_cast(b, emit_i64(b, term->coefficient), dtype);
        for (int f = 0; f < term->degree; f++)
            product = emit_binary(b, OP_MUL, product, emit_atom_lanes(n, term->factors[f], position, dtype));
        varying = emit_binary(b, OP_ADD, varying, product);
        uniform = size_sub(uniform, term_size);
    }
    return emit_binary(b, OP_ADD, emit_cast(b, emit_kernel_size(n->k, substitute_indices(n, uniform, position)), dtype),
                       varying);
}

static Inst *emit_condition(NestLowering *n, const Expr *condition, UnrollPosition position) {
    enum { CLAMP_LIMIT = 1 << 30, MAX_SLOPE = 1 << 20 }; // MAX_SLOPE times a lane offset is below CLAMP_LIMIT
    Builder *b = n->b;
    Size size = condition->size, slope, rest;
    int axis = n->schedule->vector_axis;
    if (size->axes & n->vector_axes &&
        size_split_linear(size, size_index(axis, n->nest->domain.sizes[axis]), &slope, &rest) &&
        !(rest->axes & n->vector_axes) && size_is_constant(slope) &&
        MAX(slope->constant, -slope->constant) < MAX_SLOPE) {
        // Only the sign matters, so the first lane's value can be clamped to 32 bits.
        Inst *first = emit_kernel_size(n->k, substitute_indices(n, size, (UnrollPosition){0, position.iteration}));
        if (!fits_i32(size_times(size, 2)))
            first = emit_binary(b, OP_MAX, emit_binary(b, OP_MIN, first, emit_i64(b, CLAMP_LIMIT)),
                                emit_i64(b, -CLAMP_LIMIT));
        Type type = {DTYPE_I32, n->schedule->lanes};
        Inst *thresholds =
            emit_binary(b, OP_MUL, emit_lane_offsets(n, position, DTYPE_I32), emit_int(b, type, -slope->constant));
        return emit_binary(b, OP_LE, thresholds, emit_cast(b, first, DTYPE_I32));
    }
    Inst *value =
        emit_size_lanes(n, size, position, size->axes & n->vector_axes && fits_i32(size) ? DTYPE_I32 : DTYPE_I64);
    return emit_binary(b, OP_LE, emit_int(b, value->type, 0), value);
}

// ---- Expressions

// Emits an i64 expression as i32 if it provably fits. Otherwise returns NULL.
static Inst *try_emit_as_i32(NestLowering *n, const Expr *expr, UnrollPosition position) {
    if (expr->kind == EXPR_INDEX && fits_i32(expr->size))
        return emit_size_lanes(n, expr->size, position, DTYPE_I32);
    if (expr->kind == EXPR_CONSTANT && expr->dtype == DTYPE_I64 && expr->constant.i == (int32_t)expr->constant.i)
        return emit_int(n->b, (Type){DTYPE_I32, 1}, expr->constant.i);
    bool widens = expr->kind == EXPR_OP && expr->op == OP_CAST && expr->dtype == DTYPE_I64;
    if (widens && dtype_is_integral(expr->operands[0]->dtype) && dtype_bytes(expr->operands[0]->dtype) <= 4)
        return emit_cast(n->b, emit_value(n, expr->operands[0], position), DTYPE_I32);
    return NULL;
}

static Inst *emit_operation(NestLowering *n, const Expr *expr, UnrollPosition position) {
    const Expr *first = expr->operands[0];
    Inst *operands[3] = {0};
    if (expr->op == OP_CAST && first->kind == EXPR_INDEX && expr->dtype == DTYPE_I32)
        return emit_size_lanes(n, first->size, position, DTYPE_I32);
    if ((expr->op == OP_CAST || op_is_comparison(expr->op)) && first->dtype == DTYPE_I64 &&
        is_enabled(n->b->compiler, "narrow-indices")) {
        operands[0] = try_emit_as_i32(n, first, position);
        operands[1] =
            operands[0] && expr->op != OP_CAST ? try_emit_as_i32(n, expr->operands[1], position) : operands[0];
        if (operands[1])
            return emit_op(n->b, expr->op, expr->dtype, operands);
    }
    for (int i = 0; i < expr->operand_count; i++)
        operands[i] = emit_value(n, expr->operands[i], position);
    return emit_math(n->b, expr->op, expr->dtype, operands);
}

static Inst *emit_uncached_value(NestLowering *n, const Expr *expr, UnrollPosition position) {
    Tristate known = expr->dtype == DTYPE_BOOL ? evaluate_condition(n, expr) : UNKNOWN;
    if (known != UNKNOWN)
        return emit_int(n->b, TYPE_MASK, known == KNOWN_TRUE);
    switch (expr->kind) {
    case EXPR_CONSTANT: return emit_constant(n->b, (Type){expr->dtype, 1}, expr->constant);
    case EXPR_INDEX: return emit_size_lanes(n, expr->size, position, DTYPE_I64);
    case EXPR_CONDITION: return emit_condition(n, expr, position);
    case EXPR_LOAD: return n->k->hooks->lower_load(n, expr, position);
    default: return emit_operation(n, expr, position);
    }
}

typedef struct ValueKey {
    int expr, vector, iteration;
} ValueKey;

static ValueKey get_value_key(const NestLowering *n, const Expr *expr, UnrollPosition position) {
    bool is_unrolled = expr->axes & schedule_unroll_axes(n->schedule);
    return (ValueKey){expr->id, expr->axes & n->vector_axes ? position.vector : 0,
                      is_unrolled ? position.iteration : 0};
}

void cache_value(NestLowering *n, const Expr *expr, UnrollPosition position, Inst *value) {
    ValueKey key = get_value_key(n, expr, position);
    MAP_PUT(n->b->compiler, &n->values, key, value);
}

Inst *find_cached_value(const NestLowering *n, const Expr *expr, UnrollPosition position) {
    ValueKey key = get_value_key(n, expr, position);
    Inst *value = MAP_GET(&n->values, key);
    return value ? value : MAP_GET(&n->hoisted, key);
}

// Concatenates `count` vectors of `operand`, starting at `first`.
static Inst *emit_concatenated(NestLowering *n, const Expr *operand, UnrollPosition first, int count) {
    if (count == 1)
        return emit_broadcast(n->b, emit_value(n, operand, first), n->schedule->lanes);
    Inst *low = emit_concatenated(n, operand, first, count / 2);
    Inst *high = emit_concatenated(n, operand, (UnrollPosition){first.vector + count / 2, first.iteration}, count / 2);
    int shuffle_mask[MAX_LANES];
    for (int i = 0; i < 2 * low->type.lanes; i++)
        shuffle_mask[i] = i;
    return emit_shuffle(n->b, low, high, 2 * low->type.lanes, shuffle_mask);
}

// Also concatenates cheap operands, up to `depth` levels, since emit_math() inspects them to choose an expansion.
static Inst *emit_concatenated_op(NestLowering *n, const Expr *expr, int iteration, int depth) {
    Inst *operands[3] = {0};
    for (int i = 0; i < expr->operand_count; i++) {
        const Expr *operand = resolve_selects(n, expr->operands[i]);
        bool is_cheap = operand->kind == EXPR_OP && !op_has_long_latency(operand->op) &&
                        operand->operands[0]->dtype == operand->dtype;
        if (!(operand->axes & n->vector_axes))
            operands[i] = emit_value(n, operand, (UnrollPosition){0, iteration});
        else if (is_cheap && depth > 0 && !find_cached_value(n, operand, (UnrollPosition){0, iteration}))
            operands[i] = emit_concatenated_op(n, operand, iteration, depth - 1);
        else
            operands[i] = emit_concatenated(n, operand, (UnrollPosition){0, iteration}, n->vectors);
    }
    Inst *result = emit_math(n->b, expr->op, expr->dtype, operands);
    for (int v = 0, lanes = n->schedule->lanes; v < n->vectors; v++)
        cache_value(n, expr, (UnrollPosition){v, iteration},
                    extract_lanes(n->b, emit_broadcast(n->b, result, n->vectors * lanes), v * lanes, lanes));
    return result;
}

// Each operation is emitted for all of the block's vectors consecutively, to expose instruction-level parallelism.
// An elementary function is therefore expanded once, on the concatenation of those vectors.
Inst *emit_value(NestLowering *n, const Expr *expr, UnrollPosition position) {
    enum { MAX_OPERAND_DEPTH = 2 }; // the levels of cheap operations to concatenate; empirical
    expr = resolve_selects(n, expr);
    if (find_cached_value(n, expr, position))
        return find_cached_value(n, expr, position);
    Span outer_span = n->b->span;
    n->b->span = expr->span ? *expr->span : outer_span;
    int vectors = expr->axes & n->vector_axes ? n->vectors : 1;
    bool can_concatenate = vectors > 1 && (vectors & (vectors - 1)) == 0 && vectors * n->schedule->lanes <= MAX_LANES;
    if (can_concatenate && is_enabled(n->b->compiler, "concatenate-vectors") && expr->kind == EXPR_OP &&
        op_has_long_latency(expr->op) && dtype_is_float(expr->dtype))
        emit_concatenated_op(n, expr, position.iteration, MAX_OPERAND_DEPTH);
    for (UnrollPosition current = {0, position.iteration}; current.vector < vectors; current.vector++)
        if (!find_cached_value(n, expr, current))
            cache_value(n, expr, current, emit_uncached_value(n, expr, current));
    n->b->span = outer_span;
    return find_cached_value(n, expr, position);
}
