// Proves that a size is nonnegative by Fourier-Motzkin elimination of its atoms, from the newest to the oldest.
// An atom's operands and bounds are older than it is, so replacing it by a bound always makes progress. A goal need
// only hold where its atoms are defined: where an index's extent is not 0, and a divisor is positive. Those conditions
// enter the scope as each atom is eliminated, so they never apply to a goal without that atom.
#include "ir/size/internal.h"

enum { MAX_PROOF_STEPS = 300, MAX_PROOF_DEPTH = 48 }; // bound compile time and recursion depth

// The facts that follow from an atom's definition.
typedef struct AtomRules {
    SizeList bounds;        // facts about the atom, besides its interval
    SizeList preconditions; // facts about older atoms that hold wherever this one is defined
    SizeList cases[2];      // of a min or max: facts where it is `a`, and where it is `b`
} AtomRules;

typedef struct ProofScope {
    SizeList facts;
    const struct ProofScope *outer;
    int depth;
    int *steps_left;
} ProofScope;

// A goal as `slope * atom + rest`. The slope's sign is 0 if it is not known.
typedef struct Elimination {
    const Sum *goal;
    const Atom *atom;
    Sum slope;
    int sign;
    ProofScope scope;
} Elimination;

static const Sum *subtract(Sum *sum, Size a, Terms b, int64_t offset) {
    sum_init(sum, a->pool, size_terms(a));
    sum_add(sum, -1, b);
    sum_add(sum, 1, constant_terms(offset));
    return sum;
}

static void add_rule(AtomRules *rules, const Sum *fact) {
    bool is_in_interval = fact->count == 1 && fact->items->degree == 1;
    if (!is_in_interval && !fact->overflowed)
        APPEND(fact->pool->compiler, rules->bounds, sum_intern(fact));
}

static void define_symbol(AtomRules *rules, const Atom *atom) {
    const Symbol *symbol = &atom->symbol;
    Sum sum;
    if (symbol->lower)
        add_rule(rules, subtract(&sum, atom->size, size_terms(symbol->lower), 0));
    if (symbol->upper) {
        add_rule(rules, subtract(&sum, symbol->upper, size_terms(atom->size), 0));
        Terms lower = symbol->lower ? size_terms(symbol->lower) : constant_terms(symbol->min);
        add_implied_facts(&rules->preconditions, subtract(&sum, symbol->upper, lower, 0));
    }
}

static void define_index(AtomRules *rules, const Atom *atom) {
    Sum sum;
    add_rule(rules, subtract(&sum, atom->a, size_terms(atom->size), -1));
    add_implied_facts(&rules->preconditions, subtract(&sum, atom->a, constant_terms(1), 0));
}

static void define_division(AtomRules *rules, const Atom *atom) {
    Sum remainder, sum;
    sum_init(&remainder, atom->size->pool, size_terms(atom->a));
    sum_add_product(&remainder, -1, size_terms(atom->b), size_terms(atom->size));
    add_rule(rules, &remainder);
    add_rule(rules, subtract(&sum, atom->b, sum_terms(&remainder), -1));
    add_implied_facts(&rules->preconditions, subtract(&sum, atom->b, constant_terms(1), 0));
}

static void define_min_max(AtomRules *rules, const Atom *atom) {
    Sum sum;
    for (int i = 0; i < 2; i++) {
        Size chosen = i ? atom->b : atom->a, other = i ? atom->a : atom->b;
        if (atom->kind == ATOM_MAX) {
            add_rule(rules, subtract(&sum, atom->size, size_terms(chosen), 0));
            add_implied_facts(&rules->cases[i], subtract(&sum, chosen, size_terms(other), -i));
        } else {
            add_rule(rules, subtract(&sum, chosen, size_terms(atom->size), 0));
            add_implied_facts(&rules->cases[i], subtract(&sum, other, size_terms(chosen), -i));
        }
    }
}

static const AtomRules *get_rules(const Atom *atom) {
    AtomRecord *record = get_atom_record(atom);
    if (!record->rules) {
        AtomRules *rules = NEW(atom->size->pool->compiler, AtomRules);
        switch (atom->kind) {
        case ATOM_SYMBOL: define_symbol(rules, atom); break;
        case ATOM_INDEX: define_index(rules, atom); break;
        case ATOM_DIV: define_division(rules, atom); break;
        case ATOM_MIN:
        case ATOM_MAX: define_min_max(rules, atom); break;
        }
        LOG_CACHED_RESULT(atom->size->pool, record->rules);
        record->rules = rules;
    }
    return record->rules;
}

static bool prove(Sum *goal, const ProofScope *scope);

static ProofScope make_inner_scope(const ProofScope *outer, SizeList facts) {
    return (ProofScope){facts, outer, outer->depth + 1, outer->steps_left};
}

static bool prove_at_least(SizePool *pool, int sign, Terms terms, int64_t min_value, const ProofScope *scope) {
    Sum goal;
    sum_init(&goal, pool, constant_terms(-min_value));
    sum_add(&goal, sign, terms);
    return prove(&goal, scope);
}

// Sets `slope` to the coefficient polynomial of the newest atom in `terms`.
static void find_slope(Sum *slope, SizePool *pool, Terms terms) {
    const Atom *atom = get_newest_atom(terms);
    sum_init(slope, pool, constant_terms(0));
    for (const Term *term = terms.items; terms.count && term < terms.items + terms.count; term++)
        if (term->factors[term->degree - 1] == atom)
            sum_add_term(slope, term_drop_factor(pool, *term, term->degree - 1));
}

static bool prove_with_value(const Elimination *step, Terms value, const ProofScope *scope) {
    Sum next;
    sum_init(&next, step->goal->pool, sum_terms(step->goal));
    sum_add_product(&next, -1, sum_terms(&step->slope), size_terms(step->atom->size));
    sum_add_product(&next, 1, sum_terms(&step->slope), value);
    return prove(&next, scope);
}

// Subtracts the multiple of a fact that cancels the atom.
static bool prove_with_fact(const Elimination *step, Size fact) {
    SizePool *pool = fact->pool;
    Sum scale, multiple, next;
    find_slope(&scale, pool, size_terms(fact));
    if (!scale.count && (scale.constant > 0) != (step->sign > 0))
        return false;
    sum_init(&next, pool, sum_terms(&step->slope));
    sum_divide(&next, sum_terms(&scale), &multiple);
    if (sum_is_zero(&next)) {
        if (scale.count && !prove_at_least(pool, 1, sum_terms(&multiple), 0, &step->scope))
            return false;
        sum_add(&next, 1, sum_terms(step->goal));
        sum_add_product(&next, -1, sum_terms(&multiple), size_terms(fact));
        return prove(&next, &step->scope);
    }
    // For integers and s >= 1, `goal >= 0` follows from `s * goal + s - 1 >= 0`.
    if (!prove_at_least(pool, step->sign, sum_terms(&scale), 1, &step->scope))
        return false;
    sum_init(&next, pool, constant_terms(-1));
    sum_add(&next, step->sign, sum_terms(&scale));
    sum_add_product(&next, step->sign, sum_terms(&scale), sum_terms(step->goal));
    sum_add_product(&next, -step->sign, sum_terms(&step->slope), size_terms(fact));
    return prove(&next, &step->scope);
}

static bool try_facts(const Elimination *step, SizeList facts) {
    FOR_EACH (fact, facts)
        if (*step->scope.steps_left > 0 && get_newest_atom(size_terms(fact)) == step->atom &&
            prove_with_fact(step, fact))
            return true;
    return false;
}

static bool prove_with_facts(const Elimination *step) {
    if (try_facts(step, get_rules(step->atom)->bounds) || try_facts(step, get_atom_record(step->atom)->assumptions))
        return true;
    for (const ProofScope *scope = step->scope.outer; scope; scope = scope->outer)
        if (try_facts(step, scope->facts))
            return true;
    return false;
}

static bool prove_with_interval(const Elimination *step) {
    Interval range = get_atom_interval(step->atom);
    int64_t bound = step->sign > 0 ? range.min : range.max;
    return bound != INT64_MIN && bound != INT64_MAX && prove_with_value(step, constant_terms(bound), &step->scope);
}

static bool prove_by_cases(const Elimination *step) {
    const Atom *atom = step->atom;
    if (atom->kind != ATOM_MIN && atom->kind != ATOM_MAX)
        return false;
    for (int i = 0; i < 2; i++) {
        ProofScope scope = make_inner_scope(&step->scope, get_rules(atom)->cases[i]);
        if (!prove_with_value(step, size_terms(i ? atom->b : atom->a), &scope))
            return false;
    }
    return true;
}

// Divides `goal` by the gcd of its coefficients. Rounding the constant down tightens it for integers.
static void remove_common_factor(Sum *goal) {
    uint64_t factor = 0;
    for (int i = 0; i < goal->count && factor != 1; i++)
        factor = integer_gcd((int64_t)factor, goal->items[i].coefficient);
    if (factor <= 1 || factor > INT64_MAX)
        return;
    for (int i = 0; i < goal->count; i++)
        goal->items[i].coefficient /= (int64_t)factor;
    goal->constant = floor_divide(goal->constant, (int64_t)factor);
}

static bool prove(Sum *goal, const ProofScope *scope) {
    if (goal->overflowed)
        return false;
    remove_common_factor(goal);
    Interval range = get_terms_interval(sum_terms(goal));
    if (range.min >= 0)
        return true;
    if (range.max < 0 || scope->depth > MAX_PROOF_DEPTH || --*scope->steps_left < 0)
        return false;

    Elimination step;
    step.goal = goal;
    step.atom = get_newest_atom(sum_terms(goal));
    step.scope = make_inner_scope(scope, get_rules(step.atom)->preconditions);
    find_slope(&step.slope, goal->pool, sum_terms(goal));
    step.sign = 0;
    for (int sign = 1; sign >= -1 && !step.sign; sign -= 2)
        if (prove_at_least(goal->pool, sign, sum_terms(&step.slope), 0, &step.scope))
            step.sign = sign;
    return (step.sign && prove_with_facts(&step)) || prove_by_cases(&step) || (step.sign && prove_with_interval(&step));
}

bool sum_is_nonnegative(const Sum *goal, SizeList given) {
    int steps_left = MAX_PROOF_STEPS;
    return prove_at_least(goal->pool, 1, sum_terms(goal), 0, &(ProofScope){.facts = given, .steps_left = &steps_left});
}

bool size_is_nonnegative(Size size) {
    SizeFacts *facts = size->facts;
    if (!facts->is_proved && facts->unproved_epoch != size->pool->epoch) {
        Sum goal;
        sum_init(&goal, size->pool, size_terms(size));
        LOG_CACHED_RESULT(size->pool, facts->is_proved);
        facts->is_proved = size_interval(size).min >= 0 || sum_is_nonnegative(&goal, (SizeList){0});
        facts->unproved_epoch = size->pool->epoch;
    }
    return facts->is_proved;
}

// Whether a >= b + margin. The difference is interned, to cache its proof, only if intervals are inconclusive.
static bool exceeds_by(Size a, Size b, int64_t margin) {
    Sum goal;
    Interval range = get_terms_interval(sum_terms(subtract(&goal, a, size_terms(b), -margin)));
    if (goal.overflowed)
        return size_interval(a).min > size_interval(b).max;
    return range.min >= 0 || (range.max >= 0 && size_is_nonnegative(sum_intern(&goal)));
}

bool size_is_at_most(Size a, Size b) {
    return a == b || exceeds_by(b, a, 0);
}

bool size_less(Size a, Size b) {
    return exceeds_by(b, a, 1);
}

bool size_equal(Size a, Size b) {
    return size_is_at_most(a, b) && size_is_at_most(b, a);
}
