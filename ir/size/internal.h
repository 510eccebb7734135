// Internal declarations of the size algebra.
#pragma once

#include "ir/size.h"

// A size that exceeds one of these is a compile error. They bound compile time and stack use.
enum { MAX_TERMS = 128, MAX_DEGREE = 64, MAX_NESTING = 200, MAX_WEIGHT = 1 << 17 };

// What to restore at the end of a scope: some bytes, or else the absence of a key from SizePool.operations.
typedef struct UndoRecord {
    void *address;
    const void *bytes;
    size_t byte_count;
} UndoRecord;

enum { CONSTANT_CACHE_BITS = 10 };

struct SizePool {
    Compiler *compiler;
    Map polynomials, monomials, atoms;
    Size constants[1 << CONSTANT_CACHE_BITS]; // a direct-mapped cache of `polynomials`
    Map operations;                           // memoizes each division, min and max
    int polynomial_count, atom_count;
    int epoch;            // incremented by each assumption, which may tighten an interval or enable a proof
    int64_t substitution; // the id of the latest size_substitute() call
    int scope_depth;
    LIST(UndoRecord) undo_log; // empty unless a scope has an assumption
};

// Call it before caching a result that may depend on assumptions. A NULL `address` means that `bytes` is a key.
void log_cached_result(SizePool *pool, void *address, const void *bytes, size_t byte_count);
#define LOG_CACHED_RESULT(pool, field) log_cached_result(pool, (void *)&(field), (const void *)&(field), sizeof(field))

typedef struct SizeFacts {
    int nesting;
    bool is_proved; // to be nonnegative
    int unproved_epoch, interval_epoch;
    Interval interval;
    double magnitude, max_dividend; // see growth.c; 0 until they are needed
    Size simplified;                // once size_simplify() has been called
} SizeFacts;

// Every Atom is the first field of an AtomRecord. A "fact" is a size that is known to be nonnegative.
typedef struct AtomRecord {
    Atom atom;
    const Atom *monomial[1]; // the factor list of a term that is only this atom
    Interval assumed, interval;
    int interval_epoch;
    SizeList assumptions; // the assumed facts whose newest atom this is
    const struct AtomRules *rules;
    int64_t substitution;
    Size substituted;
} AtomRecord;

#define FOR_EACH_TERM(term, size)                                                                                      \
    for (const Term *term = (size)->terms; term != (size)->terms + (size)->term_count; term++)

static inline AtomRecord *get_atom_record(const Atom *atom) {
    return (AtomRecord *)atom;
}

static inline bool atom_is_variable(const Atom *atom) {
    return atom->kind == ATOM_SYMBOL || atom->kind == ATOM_INDEX;
}

// Interns the atom without simplifying it.
Size intern_atom(AtomKind kind, int position, Size a, Size b);
// Applies the operation of `atom` (division, min or max) to `a` and `b`.
Size atom_apply(const Atom *atom, Size a, Size b);

// ---- Sums: polynomials under construction, on the stack, so that intermediate results are not interned.
//
// Terms ascend in lexicographic order with the newest atom first, so the last factor of the last term is the newest.
// Monomials are interned. Overflow sets `overflowed` and is not reported, so that a proof can simply fail.

// A read-only view of a Size or a Sum.
typedef struct Terms {
    int64_t constant;
    int count;
    bool overflowed;
    const Term *items;
} Terms;

typedef struct Sum {
    SizePool *pool;
    int64_t constant;
    int count;
    bool overflowed;
    Term items[MAX_TERMS];
} Sum;

static inline Terms size_terms(Size size) {
    return (Terms){size->constant, size->term_count, false, size->terms};
}
static inline Terms sum_terms(const Sum *sum) {
    return (Terms){sum->constant, sum->count, sum->overflowed, sum->items};
}
static inline Terms constant_terms(int64_t value) {
    return (Terms){.constant = value};
}
static inline Terms single_term(const Term *term) {
    return term->degree ? (Terms){.count = 1, .items = term} : constant_terms(term->coefficient);
}
static inline bool sum_is_zero(const Sum *sum) {
    return !sum->count && !sum->constant && !sum->overflowed;
}
static inline const Atom *get_newest_atom(Terms terms) {
    const Term *last = &terms.items[terms.count - 1];
    return last->factors[last->degree - 1];
}

void sum_init(Sum *sum, SizePool *pool, Terms initial);
void sum_add_term(Sum *sum, Term term); // of degree 0 for a constant
void sum_add(Sum *sum, int64_t scale, Terms terms);
void sum_add_product(Sum *sum, int64_t scale, Terms a, Terms b);
// Moves multiples of `divisor` out of `remainder` until no term of it is a multiple of the divisor's leading term.
void sum_divide(Sum *remainder, Terms divisor, Sum *quotient);
Size sum_intern(const Sum *sum); // reports a compile error if `sum` overflowed

Term term_drop_factor(SizePool *pool, Term term, int factor);
Term term_gcd(SizePool *pool, Term a, Term b);
uint64_t integer_gcd(int64_t a, int64_t b);

// Requires b > 0.
static inline int64_t floor_divide(int64_t a, int64_t b) {
    return a / b - (a % b < 0);
}

// ---- Bounds and proofs

Interval get_atom_interval(const Atom *atom);
Interval get_terms_interval(Terms terms);
// Whether `goal` is nonnegative wherever each of the `given` facts is.
bool sum_is_nonnegative(const Sum *goal, SizeList given);
// Appends `fact` and the simpler facts that it implies to `facts`, except those that interval analysis proves.
void add_implied_facts(SizeList *facts, const Sum *fact);
