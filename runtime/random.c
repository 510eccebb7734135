// The state from which compiled functions generate random numbers, and its default seed.
#include "runtime/context.h"

#include <errno.h>
#include <string.h>

// A provisional seed is one from the operating system, which the first function with a top-level seed replaces. Its
// high bits mark it, so that a tdsl_random_state saved before that call still determines the numbers of every later
// one.
enum { PROVISIONAL_TAG = 0xD5E7A9, PROVISIONAL_TAG_SHIFT = 40 };

// The default contexts share it, or threads would all generate the same numbers.
static tdsl_rng shared_rng;

// Held to change a seed. A warm call only reads that, and increments the offset.
static PlatformMutex seed_lock;

static void lock_seeds(void) {
    tdsl_lock_mutex(&seed_lock);
}

static void unlock_seeds(void) {
    tdsl_unlock_mutex(&seed_lock);
}

__attribute__((constructor)) static void on_load(void) {
    tdsl_register_fork_handlers(lock_seeds, unlock_seeds, unlock_seeds);
}

static tdsl_rng *get_rng(tdsl_context *call) {
    return call->is_hosts ? &call->rng : &shared_rng;
}

static bool is_provisional(uint64_t seed) {
    return seed >> PROVISIONAL_TAG_SHIFT == PROVISIONAL_TAG;
}

static bool is_inherited_by_fork(const tdsl_rng *rng) {
    return rng->source != SEED_FROM_HOST && rng->fork_count != tdsl_fork_count;
}

// A top-level seed may itself have the tag, and must not be applied again at each call.
static bool is_replaced_by(const tdsl_rng *rng, const tdsl_random_state *top_level) {
    return top_level && is_provisional(rng->seed) && rng->seed != top_level->seed;
}

static bool needs_seeding(const tdsl_rng *rng, const tdsl_random_state *top_level) {
    return rng->source == SEED_UNSET || is_inherited_by_fork(rng) || is_replaced_by(rng, top_level);
}

// The fields that needs_seeding() reads are stored last, for a thread that doesn't take the lock.
static void store_state(tdsl_rng *rng, tdsl_random_state state, tdsl_seed_source source) {
    rng->offset = state.offset;
    rng->seed = state.seed;
    rng->source = source;
    rng->fork_count = tdsl_fork_count;
}

// In the child of a fork the seed is final, since a top-level seed would give every child the same numbers.
static void seed_from_system(tdsl_context *call, tdsl_rng *rng) {
    uint64_t seed;
    if (!tdsl_get_entropy(&seed)) {
        tdsl_fail(call, TDSL_ERROR_DEVICE,
                  "the context has no seed, and the system has no entropy (%s): call tdsl_set_random_state()",
                  strerror(errno));
        return;
    }
    if (!is_inherited_by_fork(rng))
        seed = (uint64_t)PROVISIONAL_TAG << PROVISIONAL_TAG_SHIFT | seed >> (64 - PROVISIONAL_TAG_SHIFT);
    else if (is_provisional(seed))
        seed = ~seed;
    store_state(rng, (tdsl_random_state){seed, 0}, SEED_BY_DEFAULT);
}

// Returns NULL if this failed the call.
static tdsl_rng *get_seeded_rng(tdsl_context *call, const tdsl_random_state *top_level) {
    tdsl_rng *rng = get_rng(call);
    if (!needs_seeding(rng, top_level))
        return rng;
    lock_seeds();
    bool is_unset = rng->source == SEED_UNSET;
    if (is_inherited_by_fork(rng) || (is_unset && !top_level)) {
        seed_from_system(call, rng);
    } else if (is_unset) {
        store_state(rng, *top_level, SEED_BY_DEFAULT);
    } else if (is_replaced_by(rng, top_level)) {
        rng->offset += top_level->offset;
        rng->seed = top_level->seed;
    }
    unlock_seeds();
    return call->status ? NULL : rng;
}

const int64_t *tdsl_advance_rng(tdsl_context *call, const tdsl_random_state *top_level) {
    if (call->has_drawn)
        return call->drawn;
    tdsl_rng *rng = get_seeded_rng(call, top_level);
    if (!rng)
        return NULL;
    call->has_drawn = true;
    call->drawn[0] = (int64_t)rng->seed;
    call->drawn[1] = (int64_t)rng->offset++;
    return call->drawn;
}

tdsl_random_state tdsl_peek_rng(tdsl_context *call, const tdsl_random_state *top_level) {
    const tdsl_rng *rng = get_seeded_rng(call, top_level);
    return rng ? (tdsl_random_state){rng->seed, rng->offset} : (tdsl_random_state){0};
}

tdsl_status tdsl_set_random_state(tdsl_context *context, tdsl_random_state state) {
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    lock_seeds();
    store_state(get_rng(call), state, SEED_FROM_HOST);
    unlock_seeds();
    if (call->device_hooks)
        call->device_hooks->reset_replays(call);
    return tdsl_end(call);
}

tdsl_status tdsl_get_random_state(tdsl_context *context, tdsl_random_state *state) {
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    *state = tdsl_peek_rng(call, NULL);
    if (call->device_hooks)
        state->offset += call->device_hooks->count_replays(call);
    return tdsl_end(call);
}

tdsl_status tdsl_get_last_random_state(tdsl_context *context, tdsl_random_state *state) {
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    *state = (tdsl_random_state){(uint64_t)call->drawn[0], (uint64_t)call->drawn[1]};
    return tdsl_end(call);
}
