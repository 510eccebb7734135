// Simplification of the sizes that slicing and concatenation produce, which would otherwise grow with every layer.
//
//     min(N, 1) + max(N - 1, 0)                ->  N          piecewise linear in one variable
//     min(M + N, 1) + max(M + N - 1, 0)        ->  M + N      provably equal to one of its own operands
//     L - L // 2, where L is large             ->  (L + 1) // 2
#include "ir/size/internal.h"

enum {
    MAX_SIMPLIFIED_WEIGHT = 256, // bounds compile time: the analyses below traverse a size as a tree
    MAX_BREAKPOINTS = 64,        // bounds compile time
    MIN_MERGED_WEIGHT = 4,       // below it, `N - N // 2` stays as it is, so that adding `N // 2` cancels it
};

// ---- Piecewise-linear functions of one variable

// Every size that has been passed to add_breakpoints() is linear between consecutive breakpoints, and after the last.
typedef struct Piecewise {
    const Atom *variable; // a symbol or a division
    int64_t breakpoints[MAX_BREAKPOINTS];
    int count;
    bool has_failed; // too many breakpoints, a nonlinear segment, or an overflow
} Piecewise;

static bool is_min_max(const Atom *atom) {
    return atom->kind == ATOM_MIN || atom->kind == ATOM_MAX;
}

// Whether `size` has at most one atom besides min and max. Sets `*variable` to it.
static bool find_only_variable(Size size, const Atom **variable) {
    FOR_EACH_TERM (term, size) {
        for (int i = 0; i < term->degree; i++) {
            const Atom *atom = term->factors[i];
            if (is_min_max(atom) ? !find_only_variable(atom->a, variable) || !find_only_variable(atom->b, variable)
                                 : *variable && *variable != atom)
                return false;
            *variable = is_min_max(atom) ? *variable : atom;
        }
    }
    return true;
}

static int64_t evaluate_at(Piecewise *function, Size size, int64_t x) {
    int64_t total = size->constant;
    FOR_EACH_TERM (term, size) {
        int64_t product = term->coefficient;
        for (int i = 0; i < term->degree; i++) {
            const Atom *atom = term->factors[i];
            int64_t value = x;
            if (is_min_max(atom)) {
                int64_t a = evaluate_at(function, atom->a, x), b = evaluate_at(function, atom->b, x);
                value = atom->kind == ATOM_MIN ? MIN(a, b) : MAX(a, b);
            }
            function->has_failed |= __builtin_mul_overflow(product, value, &product);
        }
        function->has_failed |= __builtin_add_overflow(total, product, &total);
    }
    function->has_failed |= total < -INT32_MAX || total > INT32_MAX; // so that products of two values fit
    return function->has_failed ? 0 : total;
}

static int64_t compute_slope(Piecewise *function, Size size, int64_t x) {
    return evaluate_at(function, size, x + 1) - evaluate_at(function, size, x);
}

// Adds breakpoint `x` if it is inside the segment that starts at breakpoint `index`.
static void split_segment(Piecewise *function, int index, int64_t x) {
    if (x <= function->breakpoints[index] || (index + 1 < function->count && x >= function->breakpoints[index + 1]))
        return;
    function->has_failed |= function->count == MAX_BREAKPOINTS || x > INT32_MAX;
    if (function->has_failed)
        return;
    for (int i = function->count++; i > index + 1; i--)
        function->breakpoints[i] = function->breakpoints[i - 1];
    function->breakpoints[index + 1] = x;
}

// Where the operands of a min or max cross between two integers, both become breakpoints.
static void add_crossings(Piecewise *function, const Atom *atom) {
    for (int i = 0; i < function->count && !function->has_failed; i++) {
        int64_t x = function->breakpoints[i];
        int64_t gap = evaluate_at(function, atom->b, x) - evaluate_at(function, atom->a, x);
        int64_t slope = compute_slope(function, atom->a, x) - compute_slope(function, atom->b, x);
        if (slope != 0 && gap != 0 && (gap > 0) == (slope > 0))
            split_segment(function, i, x + MAX(gap / slope, 1));
    }
}

// A segment on which two factors vary is split into segments of length 1.
static void linearize_product(Piecewise *function, const Term *term) {
    for (int i = 0; i < function->count && !function->has_failed; i++) {
        int varying_count = 0;
        for (int f = 0; f < term->degree; f++)
            varying_count += compute_slope(function, term->factors[f]->size, function->breakpoints[i]) != 0;
        if (varying_count > 1)
            split_segment(function, i, function->breakpoints[i] + 1);
    }
}

static void add_breakpoints(Piecewise *function, Size size) {
    FOR_EACH_TERM (term, size) {
        for (int i = 0; i < term->degree; i++) {
            if (!is_min_max(term->factors[i]))
                continue;
            add_breakpoints(function, term->factors[i]->a);
            add_breakpoints(function, term->factors[i]->b);
            add_crossings(function, term->factors[i]);
        }
        if (term->degree > 1)
            linearize_product(function, term);
    }
}

// Returns `size` with one min or max per change of slope, or NULL. One segment gives the linear part: the last constant
// one, so that no term is unbounded in the wrong direction. Earlier breakpoints give a min, later ones a max.
static Size flatten_piecewise(Size size) {
    Piecewise function = {.count = 1};
    if (!find_only_variable(size, &function.variable) || get_atom_interval(function.variable).min < -INT32_MAX)
        return NULL;
    function.breakpoints[0] = MIN(get_atom_interval(function.variable).min, INT32_MAX);
    add_breakpoints(&function, size);

    int64_t slopes[MAX_BREAKPOINTS];
    int pivot = function.count - 1;
    for (int i = 0; i < function.count; i++) {
        slopes[i] = compute_slope(&function, size, function.breakpoints[i]);
        pivot = slopes[i] == 0 ? i : pivot;
    }
    if (function.has_failed)
        return NULL;
    Size variable = function.variable->size, zero = size_constant(size->pool, 0);
    Size flat = size_times(variable, slopes[pivot]);
    for (int i = 1; i < function.count; i++) {
        int64_t x = function.breakpoints[i], change = slopes[i] - slopes[i - 1];
        if (change != 0 && i <= pivot)
            flat = size_sub(flat, size_times(intern_atom(ATOM_MIN, 0, variable, size_plus(zero, x)), change));
        else if (change != 0)
            flat = size_add(flat, size_times(intern_atom(ATOM_MAX, 0, size_plus(variable, -x), zero), change));
    }
    int64_t start = function.breakpoints[0];
    flat = size_plus(flat, evaluate_at(&function, size, start) - evaluate_at(&function, flat, start));
    return function.has_failed ? NULL : flat;
}

// ---- Other rules

// Returns x + c for an operand x, at any depth in `subexpression`, and a constant c such that size == x + c. Or NULL.
static Size find_equal_operand(Size size, Size subexpression, int *attempts_left) {
    FOR_EACH_TERM (term, subexpression) {
        const Atom *atom = term->factors[term->degree - 1];
        for (int i = 0; i < 2 && !atom_is_variable(atom) && *attempts_left > 0; i++) {
            Size operand = i ? atom->b : atom->a;
            if (size_is_constant(operand))
                continue;
            Size found = find_equal_operand(size, operand, attempts_left);
            if (found)
                return found;
            double offset = size_estimate(size) - size_estimate(operand);
            if (offset < -MAX_BREAKPOINTS || offset > MAX_BREAKPOINTS)
                continue;
            --*attempts_left;
            if (size_equal(size, size_plus(operand, (int64_t)offset)))
                return size_plus(operand, (int64_t)offset);
        }
    }
    return NULL;
}

// x - x // 2 is (x + 1) // 2, which mentions `x` once. NULL if `size` has another form.
static Size merge_subtracted_half(Size size) {
    const Term *last = &size->terms[size->term_count - 1];
    if (last->degree != 1 || last->coefficient != -1 || last->factors[0]->kind != ATOM_DIV)
        return NULL;
    Size x = size_add(size, last->factors[0]->size), two = size_constant(size->pool, 2);
    return size_sub(x, size_div(x, two)) == size ? size_ceil_div(x, two) : NULL;
}

static Size choose_simpler(Size size, Size alternative) {
    return alternative && alternative->weight < size->weight ? alternative : size;
}

Size size_simplify(Size size) {
    enum { MAX_PROOF_ATTEMPTS = 4 }; // bounds compile time
    if (!size->facts->nesting || size->axes || size->weight > MAX_SIMPLIFIED_WEIGHT)
        return size;
    if (!size->facts->simplified) {
        Size simplest = choose_simpler(size, flatten_piecewise(size));
        if (simplest->term_count > 1)
            simplest = choose_simpler(simplest, find_equal_operand(simplest, simplest, &(int){MAX_PROOF_ATTEMPTS}));
        if (simplest->weight >= MIN_MERGED_WEIGHT)
            simplest = choose_simpler(simplest, merge_subtracted_half(simplest));
        LOG_CACHED_RESULT(size->pool, size->facts->simplified);
        size->facts->simplified = simplest;
    }
    return size->facts->simplified;
}
