// Lowering of sizes to instructions.
#include "ir/loops.h"

enum { BUFFER_LENGTH = 16 }; // of the operand lists on the stack; longer lists are allocated

void bind_symbol(Builder *b, Size symbol, Inst *value) {
    const Atom *atom = size_as_atom(symbol);
    VERIFY(b->compiler, atom && atom->kind == ATOM_SYMBOL);
    b->epoch += get_bound_value(b, symbol) != NULL;
    MAP_PUT(b->compiler, &b->sizes, symbol, value);
}

Inst *get_bound_value(const Builder *b, Size symbol) {
    return MAP_GET(&b->sizes, symbol);
}

// Reduces `operands` by `op`, stably sorted by block depth so that loop-invariant partial results are hoisted.
static Inst *emit_associative_op(Builder *b, Op op, Inst **operands, int count) {
    for (int i = 1; i < count; i++) {
        Inst *operand = operands[i];
        int position = i;
        for (; position > 0 && operands[position - 1]->block->depth > operand->block->depth; position--)
            operands[position] = operands[position - 1];
        operands[position] = operand;
    }
    Inst *scalars = emit_i64(b, op == OP_MUL), *vectors = scalars;
    for (int i = 0; i < count; i++) {
        Inst **total = operands[i]->type.lanes == 1 ? &scalars : &vectors;
        *total = emit_binary(b, op, *total, operands[i]);
    }
    return emit_binary(b, op, scalars, vectors);
}

// Neither operand is negative or exceeds `max_operand`. Vector division is much faster in 32 bits.
static Inst *emit_unsigned_division(Builder *b, Inst *x, Inst *y, int64_t max_operand) {
    if (MAX(x->type.lanes, y->type.lanes) == 1 || max_operand > INT32_MAX)
        return emit_quotient(b, x, y);
    // In a lane whose result is unused, `y` may be outside its interval, but must not truncate to 0.
    Inst *divisor = emit_binary(b, OP_MAX, emit_cast(b, y, DTYPE_I32), emit_int(b, (Type){DTYPE_I32, 1}, 1));
    return emit_cast(b, emit_quotient(b, emit_cast(b, x, DTYPE_I32), divisor), DTYPE_I64);
}

static Inst *emit_floor_division(Builder *b, Size dividend, Size divisor) {
    Inst *x = emit_size(b, dividend);
    // Intervals hold only where the result is used, but the division executes unconditionally.
    Inst *y = emit_binary(b, OP_MAX, emit_size(b, divisor), emit_i64(b, 1));
    Interval range = b->sizes_unverified ? (Interval){INT64_MIN, INT64_MAX} : size_interval(dividend);
    if (y->kind == INST_CONSTANT && __builtin_popcountll(y->constant.i) == 1) {
        bool is_signed = x->type.lanes == 1 || range.min < 0;
        return emit_binary(b, is_signed ? OP_SHR : OP_LSHR, x, emit_i64(b, __builtin_ctzll(y->constant.i)));
    }
    if (range.min >= 0)
        return emit_unsigned_division(b, x, y, MAX(range.max, size_interval(divisor).max));
    // For a negative x, x // y is ~(~x // y).
    Inst *sign = emit_binary(b, OP_SHR, x, emit_i64(b, 63));
    return emit_binary(b, OP_XOR, emit_quotient(b, emit_binary(b, OP_XOR, x, sign), y), sign);
}

static Inst *emit_atom(Builder *b, const Atom *atom) {
    if (atom->kind == ATOM_SYMBOL || atom->kind == ATOM_INDEX) {
        Inst *value = get_bound_value(b, atom->size);
        if (!value)
            fail_bug(b->compiler, "%s is unbound in function %s", size_string(atom->size), b->function->name);
        return value;
    }
    int64_t key[] = {atom->id, b->epoch};
    Inst *value = MAP_GET(&b->sizes, key);
    if (value)
        return value;
    if (atom->kind == ATOM_DIV) {
        value = emit_floor_division(b, atom->a, atom->b);
    } else {
        Inst *first = emit_size(b, atom->a);
        value = emit_binary(b, atom->kind == ATOM_MIN ? OP_MIN : OP_MAX, first, emit_size(b, atom->b));
    }
    MAP_PUT(b->compiler, &b->sizes, key, value);
    return value;
}

// The product of the term's coefficient and its factors, except factor `skipped`, which may be -1.
static Inst *emit_term(Builder *b, const Term *term, int skipped) {
    Inst *buffer[BUFFER_LENGTH];
    Inst **factors = term->degree < BUFFER_LENGTH ? buffer : NEW_ARRAY(b->compiler, Inst *, term->degree + 1);
    factors[0] = emit_i64(b, term->coefficient);
    for (int i = 0; i < term->degree; i++)
        factors[1 + i] = i == skipped ? emit_i64(b, 1) : emit_atom(b, term->factors[i]);
    return emit_associative_op(b, OP_MUL, factors, term->degree + 1);
}

// The index of the term's factor that is defined in the deepest block.
static int find_deepest_factor(Builder *b, const Term *term) {
    int deepest = 0;
    for (int i = 1; i < term->degree; i++)
        if (emit_atom(b, term->factors[i])->block->depth > emit_atom(b, term->factors[deepest])->block->depth)
            deepest = i;
    return deepest;
}

// Terms that have the same loop counter as a factor share one multiplication, so `i * W + 2 * i` is `i * (W + 2)`,
// whose stride is hoisted. Entry `i` of the `count` so far stands for `terms[i] * counters[i]`. Returns the new count.
static int add_factored_term(Builder *b, const Term *term, Inst **terms, Inst **counters, int count) {
    int deepest = find_deepest_factor(b, term), index = 0;
    Inst *counter = emit_atom(b, term->factors[deepest]);
    if (counter->block->depth == 0 || counter->type.lanes > 1 || !is_enabled(b->compiler, "factor-strides"))
        counter = NULL;
    Inst *value = emit_term(b, term, counter ? deepest : -1);
    while (index < count && (!counter || counters[index] != counter))
        index++;
    terms[index] = index < count ? emit_binary(b, OP_ADD, terms[index], value) : value;
    counters[index] = counter;
    return MAX(count, index + 1);
}

Inst *emit_size(Builder *b, Size size) {
    Inst *buffer[2 * BUFFER_LENGTH];
    Inst **terms = size->term_count <= BUFFER_LENGTH ? buffer : NEW_ARRAY(b->compiler, Inst *, 2 * size->term_count);
    Inst **counters = terms + size->term_count;
    int count = 0;
    for (int i = 0; i < size->term_count; i++)
        count = add_factored_term(b, &size->terms[i], terms, counters, count);
    for (int i = 0; i < count; i++)
        terms[i] = counters[i] ? emit_binary(b, OP_MUL, terms[i], counters[i]) : terms[i];
    return emit_binary(b, OP_ADD, emit_associative_op(b, OP_ADD, terms, count), emit_i64(b, size->constant));
}
