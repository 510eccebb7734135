// Dealing tasks into shares, claiming them, and waiting for them.
#include "runtime/share.h"

#include "runtime/platform.h"

static const uint32_t CALLER_IS_ASLEEP = (uint32_t)SHARE_MAX_TASKS + 1;

enum {
    CLAIM_FRACTION = 32,        // a claim takes this part of what is left, so that tiny tasks don't each pay for one
    AWAIT_NANOSECONDS = 100000, // a task that is later than this is long, or its worker needs the caller's core
    SPINS_PER_CLOCK = 32,
};

typedef struct Claim {
    uint32_t first, count;
} Claim;

void tdsl_shares_deal(Share *shares, int count, Job job, int64_t task_count) {
    uint32_t least = (uint32_t)task_count / count, longer_count = (uint32_t)task_count % count;
    for (int i = 0; i < count; i++) {
        uint32_t length = least + ((uint32_t)i < longer_count);
        shares[i].job = job;
        atomic_store_explicit(&shares[i].unfinished, length, memory_order_relaxed);
        atomic_store_explicit(&shares[i].unclaimed, (uint64_t)length << 32, memory_order_release);
        job.first_task += length;
    }
}

// The range may have been dealt anew between the load and the exchange. That is harmless: the job is read afterwards.
static bool claim_tasks(Share *share, bool from_back, Claim *claim) {
    uint64_t range = atomic_load_explicit(&share->unclaimed, memory_order_relaxed), rest;
    do {
        uint32_t front = (uint32_t)range, back = range >> 32;
        if (front == back)
            return false;
        claim->count = 1 + (back - front) / CLAIM_FRACTION;
        claim->first = from_back ? back - claim->count : front;
        rest = from_back ? range - ((uint64_t)claim->count << 32) : range + claim->count;
    } while (!atomic_compare_exchange_weak_explicit(&share->unclaimed, &range, rest, memory_order_acquire,
                                                    memory_order_relaxed));
    return true;
}

static void drain(Share *share, bool from_back, int worker) {
    uint32_t finished = 0;
    for (Claim claim; claim_tasks(share, from_back, &claim); finished += claim.count) {
        Job job = share->job;
        char *scratch = job.scratch_stride ? job.scratch + worker * job.scratch_stride : job.scratch;
        for (uint32_t i = 0; i < claim.count; i++)
            job.kernel(job.arguments, job.first_task + claim.first + i, scratch);
    }
    if (!finished)
        return;
    if (atomic_fetch_sub_explicit(&share->unfinished, finished, memory_order_release) == (finished | CALLER_IS_ASLEEP))
        tdsl_wake_futex(&share->unfinished, UINT32_MAX);
}

void tdsl_shares_work(Share *shares, int worker) {
    drain(&shares[worker], false, worker);
}

void tdsl_shares_steal(Share *shares, int count, int worker) {
    for (int i = 1; i < count && !share_has_tasks(&shares[worker]); i++)
        drain(&shares[worker + i < count ? worker + i : worker + i - count], true, worker);
}

static bool is_finished(Share *share) {
    return !(atomic_load_explicit(&share->unfinished, memory_order_acquire) & ~CALLER_IS_ASLEEP);
}

static bool spin_until_finished(Share *share) {
    for (int64_t deadline = 0;;) {
        for (int i = 0; i < SPINS_PER_CLOCK; i++) {
            if (is_finished(share))
                return true;
            spin_once();
        }
        int64_t now = tdsl_get_nanoseconds();
        if (!deadline)
            deadline = now + AWAIT_NANOSECONDS;
        if (now > deadline)
            return false;
    }
}

static void sleep_until_finished(Share *share) {
    while (!is_finished(share)) {
        uint32_t unfinished = atomic_fetch_or(&share->unfinished, CALLER_IS_ASLEEP) | CALLER_IS_ASLEEP;
        if (unfinished != CALLER_IS_ASLEEP)
            tdsl_wait_on_futex(&share->unfinished, unfinished, UINT32_MAX);
    }
}

void tdsl_shares_await(Share *shares, int count) {
    for (int i = 0; i < count; i++) {
        if (!spin_until_finished(&shares[i]))
            sleep_until_finished(&shares[i]);
    }
}
