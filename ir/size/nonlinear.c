// Floor division, min and max. An atom is created only if no rewrite rule applies.
#include "ir/size/internal.h"

// The memo table outlives new assumptions, so that the same operands always give the same size.
static Size memoize(AtomKind kind, Size a, Size b, Size (*simplify)(AtomKind, Size, Size)) {
    SizePool *pool = a->pool;
    VERIFY(pool->compiler, b->pool == pool);
    int key[] = {kind, a->id, b->id};
    Size result = MAP_GET(&pool->operations, key);
    if (!result) {
        result = simplify(kind, a, b);
        log_cached_result(pool, NULL, key, sizeof key);
        MAP_PUT(pool->compiler, &pool->operations, key, result);
    }
    return result;
}

// ---- Division

// Whether quotient * divisor <= dividend < (quotient + 1) * divisor.
static bool is_quotient(int64_t quotient, Terms dividend, Size divisor, SizeList given) {
    Sum remainder, slack;
    sum_init(&remainder, divisor->pool, dividend);
    sum_add(&remainder, -quotient, size_terms(divisor));
    sum_init(&slack, divisor->pool, size_terms(divisor));
    sum_add(&slack, -1, sum_terms(&remainder));
    sum_add(&slack, -1, constant_terms(1));
    return sum_is_nonnegative(&slack, given) && sum_is_nonnegative(&remainder, given);
}

// Whether the quotient is one constant wherever `divisor` is positive. Sets `*quotient` to it.
static bool find_constant_quotient(Terms dividend, Size divisor, int64_t *quotient) {
    SizeList given = {0};
    if (size_is_constant(divisor)) {
        Interval range = get_terms_interval(dividend);
        *quotient = floor_divide(range.min, divisor->constant);
        if (range.min > INT64_MIN && range.max < INT64_MAX && *quotient == floor_divide(range.max, divisor->constant))
            return true;
    } else {
        Sum is_positive;
        sum_init(&is_positive, divisor->pool, size_terms(divisor));
        sum_add(&is_positive, -1, constant_terms(1));
        add_implied_facts(&given, &is_positive);
    }
    // With the multiples of `divisor` removed, the quotient can be 0, or -1 for a reversed index.
    for (*quotient = 0; *quotient >= -1; --*quotient)
        if (is_quotient(*quotient, dividend, divisor, given))
            return true;
    return false;
}

// (g * x + r) // (g * c) is (x + r // g) // c, which is simpler if r // g is a constant.
static Size cancel_factor(Size a, Size b, Size g) {
    if (size_is(g, 1) || g == b || !size_is_nonnegative(g))
        return NULL;
    Sum c, x, r;
    sum_init(&r, b->pool, size_terms(b));
    sum_divide(&r, size_terms(g), &c);
    if (!sum_is_zero(&r))
        return NULL;
    sum_init(&r, a->pool, size_terms(a));
    sum_divide(&r, size_terms(g), &x);
    int64_t carry;
    if (r.overflowed || sum_is_zero(&x) || !find_constant_quotient(sum_terms(&r), g, &carry))
        return NULL;
    return size_div(size_plus(sum_intern(&x), carry), sum_intern(&c));
}

static Size cancel_term(Size a, Size b, Term g) {
    Sum sum;
    sum_init(&sum, a->pool, single_term(&g));
    return cancel_factor(a, b, sum_intern(&sum));
}

// Tries to cancel the gcd of `b` with each term of `a`, and then the gcd of all of those that are not 1.
static Size cancel_common_term(Size a, Size b) {
    Term content = {.coefficient = b->constant};
    for (int i = 0; i < b->term_count; i++)
        content = term_gcd(a->pool, content.coefficient ? content : b->terms[i], b->terms[i]);
    Term common = content;
    for (int i = 0; i < a->term_count; i++) {
        Term term_factor = term_gcd(a->pool, a->terms[i], content);
        if (term_factor.coefficient == 1 && !term_factor.degree)
            continue;
        Size result = cancel_term(a, b, term_factor);
        if (result)
            return result;
        common = term_gcd(a->pool, common, term_factor);
    }
    return cancel_term(a, b, common);
}

// A factor that is a sum, such as W - 2 in (H - 2) * (W - 2), is found as the extent of an index in `a`.
static Size cancel_common_extent(Size a, Size b) {
    for (int i = 0; i < a->term_count; i++) {
        const Atom *atom = a->terms[i].factors[a->terms[i].degree - 1];
        Size result = atom->kind == ATOM_INDEX && !size_is_constant(atom->a) ? cancel_factor(a, b, atom->a) : NULL;
        if (result)
            return result;
    }
    return NULL;
}

// (x + y // z) // b is (x * z + y) // (z * b).
static Size merge_divisions(Size a, Size b) {
    for (int i = a->term_count - 1; i >= 0; i--) {
        const Atom *inner = a->terms[i].factors[0];
        if (a->terms[i].coefficient != 1 || a->terms[i].degree != 1 || inner->kind != ATOM_DIV)
            continue;
        Sum dividend, divisor;
        sum_init(&dividend, a->pool, size_terms(inner->a));
        sum_add_product(&dividend, 1, size_terms(size_sub(a, inner->size)), size_terms(inner->b));
        sum_init(&divisor, a->pool, constant_terms(0));
        sum_add_product(&divisor, 1, size_terms(inner->b), size_terms(b));
        bool is_small = !dividend.overflowed && !divisor.overflowed && divisor.constant <= INT32_MAX;
        return is_small ? size_div(sum_intern(&dividend), sum_intern(&divisor)) : NULL;
    }
    return NULL;
}

// No term of `a` is a multiple of `b`.
static Size divide_remainder(Size a, Size b) {
    int64_t quotient;
    if (find_constant_quotient(size_terms(a), b, &quotient))
        return size_constant(a->pool, quotient);
    Size result = cancel_common_term(a, b);
    if (!result && b->term_count + (b->constant != 0) > 1)
        result = cancel_common_extent(a, b);
    if (!result)
        result = merge_divisions(a, b);
    return result ? result : intern_atom(ATOM_DIV, 0, a, b);
}

static Size simplify_division(AtomKind kind, Size a, Size b) {
    if (size_interval(b).max <= 1)
        return a;
    Sum remainder, quotient;
    sum_init(&remainder, a->pool, size_terms(a));
    sum_divide(&remainder, size_terms(b), &quotient);
    if (remainder.overflowed)
        return intern_atom(kind, 0, a, b);
    if (size_is_constant(b)) {
        int64_t rest = remainder.constant % b->constant;
        sum_add(&quotient, 1, constant_terms(floor_divide(remainder.constant, b->constant)));
        remainder.constant = rest < 0 ? rest + b->constant : rest;
    }
    sum_add(&quotient, 1, size_terms(divide_remainder(sum_intern(&remainder), b)));
    return sum_intern(&quotient);
}

Size size_div(Size a, Size b) {
    if (size_is_constant(a) && size_is_constant(b) && b->constant > 1)
        return size_constant(a->pool, floor_divide(a->constant, b->constant));
    return size_is(b, 1) ? a : memoize(ATOM_DIV, a, b, simplify_division);
}

Size size_ceil_div(Size a, Size b) {
    return size_is(b, 1) ? a : size_plus(size_div(size_plus(a, -1), b), 1);
}

Size size_mod(Size a, Size b) {
    return size_sub(a, size_mul(b, size_div(a, b)));
}

bool size_is_divisible(Size size, Size divisor) {
    return size_is(size_mod(size, divisor), 0);
}

bool size_is_multiple(Size size, int64_t factor) {
    return size_is_divisible(size, size_constant(size->pool, factor));
}

// ---- Min and max. Nested ones form a chain, oldest operand first and the constant last.

static bool is_dominated(AtomKind kind, Size operand, Size other) {
    return kind == ATOM_MAX ? size_is_at_most(operand, other) : size_is_at_most(other, operand);
}

static bool is_ordered_before(Size a, Size b) {
    return size_is_constant(a) != size_is_constant(b) ? size_is_constant(b) : a->id < b->id;
}

static void add_operand(AtomKind kind, Size operand, SizeList *operands) {
    const Term *term = operand->terms;
    if (operand->term_count == 1 && term->coefficient == 1 && term->degree == 1 && term->factors[0]->kind == kind) {
        add_operand(kind, size_plus(term->factors[0]->a, operand->constant), operands);
        add_operand(kind, size_plus(term->factors[0]->b, operand->constant), operands);
        return;
    }
    FOR_EACH (other, *operands)
        if (is_dominated(kind, operand, other))
            return;
    int kept_count = 0;
    for (int i = 0; i < operands->count; i++)
        if (!is_dominated(kind, operands->items[i], operand))
            operands->items[kept_count++] = operands->items[i];
    operands->count = kept_count;
    APPEND(operand->pool->compiler, *operands, operand);
    for (; kept_count > 0 && is_ordered_before(operand, operands->items[kept_count - 1]); kept_count--)
        operands->items[kept_count] = operands->items[kept_count - 1];
    operands->items[kept_count] = operand;
}

static Size simplify_min_max(AtomKind kind, Size a, Size b) {
    if (is_dominated(kind, b, a))
        return a;
    if (is_dominated(kind, a, b))
        return b;
    SizeList operands = {0};
    add_operand(kind, a, &operands);
    add_operand(kind, b, &operands);
    Size chain = operands.items[0];
    for (int i = 1; i < operands.count; i++)
        chain = intern_atom(kind, 0, chain, operands.items[i]);
    return chain;
}

static Size apply_min_max(AtomKind kind, Size a, Size b) {
    return is_ordered_before(a, b) ? memoize(kind, a, b, simplify_min_max) : memoize(kind, b, a, simplify_min_max);
}

Size size_min(Size a, Size b) {
    return apply_min_max(ATOM_MIN, a, b);
}

Size size_max(Size a, Size b) {
    return apply_min_max(ATOM_MAX, a, b);
}

Size size_clamp_unconditionally(Size size) {
    return intern_atom(ATOM_MAX, 0, size, size_constant(size->pool, 0));
}

Size atom_apply(const Atom *atom, Size a, Size b) {
    return atom->kind == ATOM_DIV ? size_div(a, b) : apply_min_max(atom->kind, a, b);
}
