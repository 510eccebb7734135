// Sizes and indices: integer polynomials over symbols, axis indices, floor division, min and max.
//
// Sizes are interned in a normal form, so equal pointers mean equal values. There is no atom for a remainder: a % b is
// a - b * (a // b), so delinearizing an index and linearizing it again cancels algebraically.
#pragma once

#include "support/list.h"
#include "support/map.h"

typedef struct SizePool SizePool;
typedef const struct Polynomial *Size;
typedef LIST(Size) SizeList;
typedef uint32_t Axes; // a set of axis positions

#define SIZE_LIMIT (INT64_C(1) << 60) // exclusive bound on sizes and on a tensor's bytes; fits i64 with headroom
#define AXIS(position) ((Axes)1 << (position))

static inline int get_last_axis(Axes axes) { // `axes` must not be empty
    return 31 - __builtin_clz(axes);
}

typedef enum { ATOM_SYMBOL, ATOM_INDEX, ATOM_DIV, ATOM_MIN, ATOM_MAX } AtomKind;

typedef struct Symbol {
    const char *name;
    int64_t min, max;   // INT64_MIN and INT64_MAX when unbounded
    Size lower, upper;  // inclusive bounds in older symbols, or NULL
    int64_t hint;       // size hint: it may affect cost, never legality
    Axes axes;          // the axes that it varies along, when it stands for an index read from a tensor
    bool is_computed;   // only known once a tensor has been computed
    const void *region; // opaque to the algebra: the region of a graph whose iterations define it, or NULL
    const void *source; // opaque to the algebra: identifies what defines the symbol's value
} Symbol;

typedef struct Atom {
    AtomKind kind;
    int id;        // greater than that of any atom inside it, or in its bounds
    Size size;     // the atom alone, as a polynomial
    Symbol symbol; // ATOM_SYMBOL
    int position;  // ATOM_INDEX: the axis; the index ranges over [0, a)
    Size a, b;
} Atom;

typedef struct Term {
    int64_t coefficient;
    int degree;
    const Atom *const *factors; // sorted by id
} Term;

struct Polynomial {
    SizePool *pool;
    int id;
    int64_t constant;
    int term_count;
    const Term *terms;
    Axes axes;        // the axes that it depends on
    bool is_computed; // it mentions a computed symbol
    int weight;       // the number of atoms in its expression tree; saturates
    struct SizeFacts *facts;
};

SizePool *size_pool_new(Compiler *c);
Compiler *size_pool_compiler(const SizePool *pool);

Size size_constant(SizePool *pool, int64_t value);
Size size_symbol(SizePool *pool, Symbol symbol); // a distinct symbol on each call
Size size_index(int position, Size extent);      // 0 when the extent is 1

// A coefficient that overflows int64_t is a compile error.
Size size_add(Size a, Size b);
Size size_sub(Size a, Size b);
Size size_mul(Size a, Size b);
Size size_plus(Size a, int64_t b);
Size size_times(Size a, int64_t b);
// Floor division. `b` must be positive wherever the result is used; elsewhere it is treated as 1.
Size size_div(Size a, Size b);
Size size_ceil_div(Size a, Size b);
Size size_mod(Size a, Size b);
Size size_min(Size a, Size b);
Size size_max(Size a, Size b);
// An equal size with fewer atoms, or `size` itself. It is too slow to apply to every index.
Size size_simplify(Size size);

static inline bool size_is_constant(Size size) {
    return size->term_count == 0;
}
static inline bool size_is(Size size, int64_t value) {
    return size_is_constant(size) && size->constant == value;
}
const Atom *size_as_atom(Size size); // NULL unless it is exactly one atom
// Writes `size` as `*slope * variable + *rest`, where neither mentions that symbol or index. False if it can't be.
bool size_split_linear(Size size, Size variable, Size *slope, Size *rest);
// Appends each symbol in `size` that is not yet in `symbols`. The extents of indices are not searched.
void size_collect_symbols(Size size, SizeList *symbols);

// Simultaneously replaces each symbol and index with the result of `replace`, unless that is NULL.
Size size_substitute(Size size, Size (*replace)(const Atom *, void *), void *context);
Size size_substitute_indices(Size size, const Size *index); // replaces the index of each axis p by index[p]
int64_t size_evaluate(Size size, int64_t (*get_value)(const Atom *, void *), void *context);
void size_set_hint(Size symbol, int64_t hint);
double size_estimate(Size size);    // with each symbol at its hint
const char *size_string(Size size); // in Python's syntax; indices read i0, i1, ...

// ---- Proofs. False means "not proved". A claim covers only the points where each index that it mentions is within its
// extent, each symbol is within its bounds, and each divisor is positive.

typedef struct Interval {
    int64_t min, max;
} Interval;

Interval size_interval(Size size);
bool size_is_nonnegative(Size size);
bool size_is_at_most(Size a, Size b);
bool size_less(Size a, Size b);
bool size_equal(Size a, Size b);
bool size_is_divisible(Size size, Size divisor);
bool size_is_multiple(Size size, int64_t factor);
// Lets later proofs rely on `size >= 0`.
void size_assume(Size size);
// Assumptions hold until the end of the innermost scope. A size that is built inside one may rely on them.
int size_begin_scope(SizePool *pool);
void size_end_scope(SizePool *pool, int scope);
// max(size, 0), which unlike size_max() relies on no assumption.
Size size_clamp_unconditionally(Size size);
// Whether a dividend in `index` grows faster than `element_count`, so that it may overflow at sizes that fit in memory.
bool size_may_overflow(Size index, Size element_count);
// An upper bound on `size` that mentions no computed symbol.
Size size_upper_bound(Size size);

typedef struct SizeBounds {
    Size low, high;
} SizeBounds;

// Inclusive bounds on `size` that mention no index, and no computed symbol for which `is_eliminated` is true.
SizeBounds size_eliminate(Size size, bool (*is_eliminated)(Size symbol, const void *context), const void *context);
