// Interning of polynomials and atoms, and the ring operations.
#include "ir/size/internal.h"

SizePool *size_pool_new(Compiler *c) {
    SizePool pool = {.compiler = c, .epoch = 1};
    return CLONE(c, pool);
}

Compiler *size_pool_compiler(const SizePool *pool) {
    return pool->compiler;
}

static _Noreturn void report_too_complex(SizePool *pool) {
    fail(pool->compiler, "a size is too complex: the limits are %d terms, %d levels of //, min and max, and %d parts",
         MAX_TERMS, MAX_NESTING, MAX_WEIGHT);
}

// Updates the axes, is_computed, weight and nesting of `polynomial` for one occurrence of `atom`.
static void inherit_atom_properties(struct Polynomial *polynomial, const Atom *atom) {
    int weight = 1;
    if (atom->kind == ATOM_SYMBOL) {
        polynomial->axes |= atom->symbol.axes;
        polynomial->is_computed |= atom->symbol.is_computed;
    } else if (atom->kind == ATOM_INDEX) {
        polynomial->axes |= AXIS(atom->position);
    } else {
        polynomial->axes |= atom->a->axes | atom->b->axes;
        polynomial->is_computed |= atom->a->is_computed || atom->b->is_computed;
        weight += atom->a->weight + atom->b->weight;
        int nesting = 1 + MAX(atom->a->facts->nesting, atom->b->facts->nesting);
        polynomial->facts->nesting = MAX(polynomial->facts->nesting, nesting);
    }
    polynomial->weight = MIN(polynomial->weight + weight, MAX_WEIGHT);
}

static Size new_polynomial(const Sum *sum) {
    Compiler *c = sum->pool->compiler;
    struct Polynomial polynomial = {
        .pool = sum->pool,
        .id = sum->pool->polynomial_count++,
        .constant = sum->constant,
        .term_count = sum->count,
        .terms = duplicate(c, sum->items, sum->count, sizeof(Term)),
        .facts = NEW(c, SizeFacts),
    };
    for (int i = 0; i < sum->count; i++)
        for (int j = 0; j < sum->items[i].degree; j++)
            inherit_atom_properties(&polynomial, sum->items[i].factors[j]);
    return CLONE(c, polynomial);
}

Size sum_intern(const Sum *sum) {
    if (sum->overflowed && sum->count == MAX_TERMS)
        report_too_complex(sum->pool);
    if (sum->overflowed)
        fail(sum->pool->compiler, "a size is too large: it does not fit in 64 bits");
    int64_t key[1 + 2 * MAX_TERMS];
    size_t length = 0;
    key[length++] = sum->constant;
    for (int i = 0; i < sum->count; i++) {
        key[length++] = sum->items[i].coefficient;
        key[length++] = (intptr_t)sum->items[i].factors;
    }
    Size size = map_get(&sum->pool->polynomials, key, length * sizeof *key);
    if (!size) {
        size = new_polynomial(sum);
        map_put(sum->pool->compiler, &sum->pool->polynomials, key, length * sizeof *key, size);
    }
    return size;
}

static Size new_atom(SizePool *pool, Atom atom) {
    AtomRecord *record = NEW(pool->compiler, AtomRecord);
    record->atom = atom;
    record->atom.id = pool->atom_count++;
    record->monomial[0] = &record->atom;
    record->assumed = (Interval){INT64_MIN, INT64_MAX};
    Sum sum;
    sum_init(&sum, pool, single_term(&(Term){1, 1, record->monomial}));
    Size size = record->atom.size = sum_intern(&sum);
    if (size->facts->nesting > MAX_NESTING || size->weight == MAX_WEIGHT)
        report_too_complex(pool);
    return size;
}

Size intern_atom(AtomKind kind, int position, Size a, Size b) {
    SizePool *pool = a->pool;
    int key[] = {kind, position, a->id, b ? b->id : 0};
    Size size = MAP_GET(&pool->atoms, key);
    if (!size) {
        size = new_atom(pool, (Atom){.kind = kind, .position = position, .a = a, .b = b});
        MAP_PUT(pool->compiler, &pool->atoms, key, size);
    }
    return size;
}

Size size_constant(SizePool *pool, int64_t value) {
    Size *cached = &pool->constants[hash_combine(0, value) >> (64 - CONSTANT_CACHE_BITS)];
    if (*cached && (*cached)->constant == value)
        return *cached;
    Sum sum;
    sum_init(&sum, pool, constant_terms(value));
    return *cached = sum_intern(&sum);
}

Size size_symbol(SizePool *pool, Symbol symbol) {
    return new_atom(pool, (Atom){.kind = ATOM_SYMBOL, .symbol = symbol});
}

Size size_index(int position, Size extent) {
    VERIFY(extent->pool->compiler, position >= 0 && position < 8 * (int)sizeof(Axes));
    return size_is(extent, 1) ? size_constant(extent->pool, 0) : intern_atom(ATOM_INDEX, position, extent, NULL);
}

const Atom *size_as_atom(Size size) {
    bool is_atom =
        size->term_count == 1 && !size->constant && size->terms->coefficient == 1 && size->terms->degree == 1;
    return is_atom ? size->terms->factors[0] : NULL;
}

static Size add_scaled(Size a, int64_t scale, Terms b) {
    if (!b.count && !b.constant)
        return a;
    int64_t value;
    if (size_is_constant(a) && !b.count && !__builtin_mul_overflow(scale, b.constant, &value) &&
        !__builtin_add_overflow(a->constant, value, &value))
        return size_constant(a->pool, value);
    Sum sum;
    sum_init(&sum, a->pool, size_terms(a));
    sum_add(&sum, scale, b);
    return sum_intern(&sum);
}

static Size multiply_by_terms(Size a, Terms b) {
    if (size_is(a, 0) || (!b.count && b.constant == 1))
        return a;
    int64_t value;
    if (!b.count && (size_is_constant(a) || !b.constant) && !__builtin_mul_overflow(a->constant, b.constant, &value))
        return size_constant(a->pool, value);
    Sum sum;
    sum_init(&sum, a->pool, constant_terms(0));
    sum_add_product(&sum, 1, size_terms(a), b);
    return sum_intern(&sum);
}

Size size_add(Size a, Size b) {
    VERIFY(a->pool->compiler, a->pool == b->pool);
    return size_is(a, 0) ? b : add_scaled(a, 1, size_terms(b));
}

Size size_sub(Size a, Size b) {
    VERIFY(a->pool->compiler, a->pool == b->pool);
    return add_scaled(a, -1, size_terms(b));
}

Size size_mul(Size a, Size b) {
    VERIFY(a->pool->compiler, a->pool == b->pool);
    return size_is(a, 1) ? b : multiply_by_terms(a, size_terms(b));
}

Size size_plus(Size a, int64_t b) {
    return add_scaled(a, 1, constant_terms(b));
}

Size size_times(Size a, int64_t b) {
    return multiply_by_terms(a, constant_terms(b));
}
