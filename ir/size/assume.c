// Derivation of implied facts, and the assumptions that a function's requirements add to every proof.
#include "ir/size/internal.h"

#include <string.h>

// Adds `sign * (size - limit) >= 0`.
static void add_bound(SizeList *facts, int sign, Size size, int64_t limit) {
    Sum fact;
    sum_init(&fact, size->pool, constant_terms(0));
    sum_add(&fact, sign, size_terms(size));
    sum_add(&fact, -sign, constant_terms(limit));
    add_implied_facts(facts, &fact);
}

static bool violates_bound(int sign, Size size, int64_t limit) {
    return sign > 0 ? size_interval(size).max < limit : size_interval(size).min > limit;
}

// Adds the facts that `sign * (atom - limit) >= 0` implies for the operands of `atom`.
static void bound_operands(SizeList *facts, int sign, const Atom *atom, int64_t limit) {
    if (atom_is_variable(atom))
        return;
    if (atom->kind == ATOM_DIV) {
        Sum fact;
        sum_init(&fact, atom->size->pool, constant_terms(sign > 0 ? 0 : -1));
        sum_add(&fact, sign, size_terms(atom->a));
        sum_add_product(&fact, -sign, constant_terms(limit), size_terms(atom->b));
        sum_add(&fact, sign < 0, size_terms(atom->b));
        add_implied_facts(facts, &fact);
        return;
    }
    bool bounds_both = (atom->kind == ATOM_MIN) == (sign > 0);
    if (bounds_both || violates_bound(sign, atom->b, limit))
        add_bound(facts, sign, atom->a, limit);
    if (bounds_both || violates_bound(sign, atom->a, limit))
        add_bound(facts, sign, atom->b, limit);
}

// Rewrites `term + slack >= 0` as `sign * (monomial - limit) >= 0`. Returns false if that would overflow.
static bool find_limit(const Term *term, int64_t slack, int *sign, int64_t *limit) {
    if (slack == INT64_MAX || slack == INT64_MIN || term->coefficient == INT64_MIN)
        return false;
    *sign = term->coefficient > 0 ? 1 : -1;
    *limit = -*sign * floor_divide(slack, *sign * term->coefficient);
    return true;
}

// `term` has a positive monomial. If all its factors are nonnegative, adds that each is at least 1.
static void bound_factors(SizeList *facts, const Term *term) {
    for (int i = 0; i < term->degree; i++)
        if (get_atom_interval(term->factors[i]).min < 0)
            return;
    for (int i = 0; i < term->degree; i++)
        add_bound(facts, 1, term->factors[i]->size, 1);
}

void add_implied_facts(SizeList *facts, const Sum *fact) {
    enum { MAX_FACTS = 32 }; // bounds compile time
    if (!fact->count || fact->overflowed || facts->count == MAX_FACTS || get_terms_interval(sum_terms(fact)).min >= 0)
        return;
    Size size = sum_intern(fact);
    FOR_EACH (known, *facts)
        if (known == size)
            return;
    APPEND(fact->pool->compiler, *facts, size);
    FOR_EACH_TERM (term, size) {
        Sum other_terms;
        sum_init(&other_terms, size->pool, size_terms(size));
        sum_add(&other_terms, -1, single_term(term));
        int sign;
        int64_t limit;
        if (!find_limit(term, get_terms_interval(sum_terms(&other_terms)).max, &sign, &limit))
            continue;
        if (term->degree == 1 && size->term_count == 1)
            bound_operands(facts, sign, term->factors[0], limit);
        else if (term->degree == 1)
            add_bound(facts, sign, term->factors[0]->size, limit);
        else if (sign > 0 && limit > 0)
            bound_factors(facts, term);
    }
}

static void append_undo_record(SizePool *pool, void *address, const void *bytes, size_t byte_count) {
    APPEND(pool->compiler, pool->undo_log,
           (UndoRecord){address, duplicate(pool->compiler, bytes, 1, byte_count), byte_count});
}

void log_cached_result(SizePool *pool, void *address, const void *bytes, size_t byte_count) {
    if (pool->undo_log.count)
        append_undo_record(pool, address, bytes, byte_count);
}

int size_begin_scope(SizePool *pool) {
    pool->scope_depth++;
    return pool->undo_log.count;
}

void size_end_scope(SizePool *pool, int scope) {
    pool->scope_depth--;
    pool->epoch += pool->undo_log.count > scope;
    while (pool->undo_log.count > scope) {
        UndoRecord record = pool->undo_log.items[--pool->undo_log.count];
        if (record.address)
            memcpy(record.address, record.bytes, record.byte_count);
        else
            map_put(pool->compiler, &pool->operations, record.bytes, record.byte_count, NULL);
    }
}

static void record_assumption(Size fact) {
    AtomRecord *record = get_atom_record(get_newest_atom(size_terms(fact)));
    int sign;
    int64_t limit;
    LOG_CACHED_RESULT(fact->pool, record->assumptions);
    LOG_CACHED_RESULT(fact->pool, record->assumed);
    if (fact->term_count > 1 || fact->terms->degree > 1 || !find_limit(fact->terms, fact->constant, &sign, &limit))
        APPEND(fact->pool->compiler, record->assumptions, fact);
    else if (sign > 0)
        record->assumed.min = MAX(record->assumed.min, limit);
    else
        record->assumed.max = MIN(record->assumed.max, limit);
}

void size_assume(Size size) {
    if (size_is_nonnegative(size))
        return;
    if (size->pool->scope_depth) // starts the log
        append_undo_record(size->pool, &size->facts->is_proved, &size->facts->is_proved, sizeof(bool));
    Sum sum;
    sum_init(&sum, size->pool, size_terms(size));
    SizeList facts = {0};
    add_implied_facts(&facts, &sum);
    FOR_EACH (fact, facts)
        record_assumption(fact);
    size->facts->is_proved = true;
    size->pool->epoch++;
}
