// Bounds on sizes: numeric intervals, and symbolic bounds in terms of the symbols that are known on entry.
#include "ir/size/internal.h"

// ---- Intervals. A min of INT64_MIN or a max of INT64_MAX means unbounded.

typedef __int128 Int128;

static const Interval unbounded = {INT64_MIN, INT64_MAX};

static int64_t saturate_to_i64(Int128 value) {
    return value < INT64_MIN ? INT64_MIN : value > INT64_MAX ? INT64_MAX : (int64_t)value;
}

static Interval make_point(int64_t value) {
    return (Interval){value, value};
}

// Disjoint intervals mean that the value is unreachable, so any result is valid.
static Interval intersect_intervals(Interval a, Interval b) {
    int64_t min = MAX(a.min, b.min), max = MIN(a.max, b.max);
    return (Interval){min, MAX(min, max)};
}

static Interval add_intervals(Interval a, Interval b) {
    return (Interval){
        a.min == INT64_MIN || b.min == INT64_MIN ? INT64_MIN : saturate_to_i64((Int128)a.min + b.min),
        a.max == INT64_MAX || b.max == INT64_MAX ? INT64_MAX : saturate_to_i64((Int128)a.max + b.max),
    };
}

static Interval multiply_intervals(Interval a, Interval b) {
    // 2^63 represents infinity, since it still saturates when negated.
    Int128 a_max = (Int128)a.max + (a.max == INT64_MAX), b_max = (Int128)b.max + (b.max == INT64_MAX);
    Int128 corners[] = {(Int128)a.min * b.min, a.min * b_max, a_max * b.min, a_max * b_max};
    Int128 min = corners[0], max = corners[0];
    for (int i = 1; i < COUNT_OF(corners); i++) {
        min = MIN(min, corners[i]);
        max = MAX(max, corners[i]);
    }
    return (Interval){saturate_to_i64(min), saturate_to_i64(max)};
}

static Interval divide_intervals(Interval a, Interval b) {
    int64_t min_divisor = MAX(b.min, 1), max_divisor = MAX(b.max, 1);
    return (Interval){
        a.min == INT64_MIN ? INT64_MIN : floor_divide(a.min, a.min < 0 ? min_divisor : max_divisor),
        a.max == INT64_MAX ? INT64_MAX : floor_divide(a.max, a.max < 0 ? max_divisor : min_divisor),
    };
}

static Interval get_symbol_interval(const Symbol *symbol) {
    Interval bounds = unbounded;
    if (symbol->lower)
        bounds.min = size_interval(symbol->lower).min;
    if (symbol->upper)
        bounds.max = size_interval(symbol->upper).max;
    return intersect_intervals((Interval){symbol->min, symbol->max}, bounds);
}

static Interval infer_atom_interval(const Atom *atom) {
    if (atom->kind == ATOM_SYMBOL)
        return get_symbol_interval(&atom->symbol);
    Interval a = size_interval(atom->a);
    if (atom->kind == ATOM_INDEX)
        return (Interval){0, MAX(add_intervals(a, make_point(-1)).max, 0)};
    Interval b = size_interval(atom->b);
    if (atom->kind == ATOM_DIV)
        return divide_intervals(a, b);
    if (atom->kind == ATOM_MIN)
        return (Interval){MIN(a.min, b.min), MIN(a.max, b.max)};
    return (Interval){MAX(a.min, b.min), MAX(a.max, b.max)};
}

Interval get_atom_interval(const Atom *atom) {
    AtomRecord *record = get_atom_record(atom);
    if (record->interval_epoch != atom->size->pool->epoch) {
        record->interval = intersect_intervals(infer_atom_interval(atom), record->assumed);
        record->interval_epoch = atom->size->pool->epoch;
    }
    return record->interval;
}

Interval get_terms_interval(Terms terms) {
    if (terms.overflowed)
        return unbounded;
    Interval total = make_point(terms.constant);
    for (const Term *term = terms.items; terms.count && term < terms.items + terms.count; term++) {
        Interval product = make_point(term->coefficient);
        for (int i = 0; i < term->degree; i++)
            product = multiply_intervals(product, get_atom_interval(term->factors[i]));
        total = add_intervals(total, product);
    }
    return total;
}

// Term by term, a - b * (a // b) gets an interval as wide as that of `a`, so each remainder is also bounded as a unit.
static Interval infer_size_interval(Size size) {
    Interval tightest = get_terms_interval(size_terms(size)), mod_sum = make_point(0);
    Sum rest;
    sum_init(&rest, size->pool, size_terms(size));
    for (int i = rest.count - 1; i >= 0 && !rest.overflowed; i--) {
        Term term = rest.items[i];
        const Atom *atom = term.factors[0];
        if (term.degree > 1 || atom->kind != ATOM_DIV || !size_is_constant(atom->b) ||
            term.coefficient % atom->b->constant)
            continue;
        int64_t multiple = term.coefficient / atom->b->constant;
        sum_add(&rest, -1, single_term(&term));
        sum_add(&rest, multiple, size_terms(atom->a));
        mod_sum =
            add_intervals(mod_sum, multiply_intervals(make_point(-multiple), (Interval){0, atom->b->constant - 1}));
        tightest = intersect_intervals(tightest, add_intervals(get_terms_interval(sum_terms(&rest)), mod_sum));
        i = rest.count;
    }
    return tightest;
}

Interval size_interval(Size size) {
    SizeFacts *facts = size->facts;
    if (facts->interval_epoch != size->pool->epoch) {
        facts->interval = infer_size_interval(size);
        facts->interval_epoch = size->pool->epoch;
    }
    return facts->interval;
}

// ---- Symbolic bounds

// The variables that bounds must not mention.
typedef struct Elimination {
    bool (*is_eliminated)(Size symbol, const void *context); // NULL for every computed symbol, and no index
    const void *context;
} Elimination;

static bool may_be_eliminated(const Elimination *elimination, Size size) {
    return size->is_computed || (elimination->is_eliminated && size->axes);
}

static SizeBounds get_size_bounds(const Elimination *elimination, Size size);

static SizeBounds multiply_bounds(SizeBounds a, SizeBounds b) {
    if (size_is_nonnegative(a.low) && size_is_nonnegative(b.low))
        return (SizeBounds){size_mul(a.low, b.low), size_mul(a.high, b.high)};
    Size corners[] = {size_mul(a.low, b.low), size_mul(a.low, b.high), size_mul(a.high, b.low),
                      size_mul(a.high, b.high)};
    SizeBounds range = {corners[0], corners[0]};
    for (int i = 1; i < COUNT_OF(corners); i++)
        range = (SizeBounds){size_min(range.low, corners[i]), size_max(range.high, corners[i])};
    return range;
}

static SizeBounds get_atom_bounds(const Elimination *elimination, const Atom *atom) {
    SizePool *pool = atom->size->pool;
    if (!may_be_eliminated(elimination, atom->size) || (atom->kind == ATOM_SYMBOL && elimination->is_eliminated &&
                                                        !elimination->is_eliminated(atom->size, elimination->context)))
        return (SizeBounds){atom->size, atom->size};
    if (atom->kind == ATOM_INDEX && elimination->is_eliminated)
        return (SizeBounds){size_constant(pool, 0), size_plus(get_size_bounds(elimination, atom->a).high, -1)};
    if (atom->kind == ATOM_SYMBOL) {
        const Symbol *symbol = &atom->symbol;
        return (SizeBounds){
            symbol->lower ? get_size_bounds(elimination, symbol->lower).low : size_constant(pool, symbol->min),
            symbol->upper ? get_size_bounds(elimination, symbol->upper).high : size_constant(pool, symbol->max)};
    }
    SizeBounds a = get_size_bounds(elimination, atom->a);
    if (atom->kind == ATOM_DIV && may_be_eliminated(elimination, atom->b))
        return (SizeBounds){size_min(a.low, size_constant(pool, 0)), size_max(a.high, size_constant(pool, 0))};
    SizeBounds b = get_size_bounds(elimination, atom->b);
    Size low = atom_apply(atom, a.low, b.low);
    if (!size_is_nonnegative(low) && size_is_nonnegative(atom->size)) // or its square would be bounded by low * low
        low = size_constant(pool, 0);
    return (SizeBounds){low, atom_apply(atom, a.high, b.high)};
}

static SizeBounds get_size_bounds(const Elimination *elimination, Size size) {
    if (!may_be_eliminated(elimination, size))
        return (SizeBounds){size, size};
    Size constant = size_constant(size->pool, size->constant);
    SizeBounds total = {constant, constant};
    FOR_EACH_TERM (term, size) {
        SizeBounds product = get_atom_bounds(elimination, term->factors[0]);
        for (int i = 1; i < term->degree; i++)
            product = multiply_bounds(product, get_atom_bounds(elimination, term->factors[i]));
        if (term->coefficient < 0)
            product = (SizeBounds){product.high, product.low};
        total.low = size_add(total.low, size_times(product.low, term->coefficient));
        total.high = size_add(total.high, size_times(product.high, term->coefficient));
    }
    return total;
}

Size size_upper_bound(Size size) {
    return get_size_bounds(&(Elimination){0}, size).high;
}

SizeBounds size_eliminate(Size size, bool (*is_eliminated)(Size symbol, const void *context), const void *context) {
    return get_size_bounds(&(Elimination){is_eliminated, context}, size);
}
