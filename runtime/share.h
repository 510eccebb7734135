// A share: the run of a launch's tasks that one worker starts on.
//
// Its owner takes tasks from the front, so from one launch to the next it finds its data in its own cache. A worker
// that has finished its own takes from the back. Nobody has to turn up: a launch ends when its tasks are done.
#pragma once

#include "runtime/abi.h"

#include <stdatomic.h>

enum { SHARE_MAX_TASKS = INT32_MAX };

typedef struct Job {
    tdsl_kernel *kernel;
    const int64_t *arguments;
    int64_t first_task;
    char *scratch; // worker 0's
    size_t scratch_stride;
} Job;

// One cache line carries the whole job to the owner, and the news of its end back.
typedef struct Share {
    _Alignas(64) _Atomic uint64_t unclaimed; // the front in the low half, and the back in the high half
    _Atomic uint32_t unfinished;             // a count, and whether the caller is asleep until it is 0
    Job job;                                 // read only by a worker that has claimed a task
    char neighbour[64];                      // processors fetch lines in pairs
} Share;

static inline bool share_has_tasks(Share *share) {
    uint64_t range = atomic_load_explicit(&share->unclaimed, memory_order_relaxed);
    return (uint32_t)range != range >> 32;
}

// Divides the tasks among `count` shares whose earlier tasks have all finished. There is at least one for each.
void tdsl_shares_deal(Share *shares, int count, Job job, int64_t task_count);
// Runs tasks of the worker's own share until none is unclaimed.
void tdsl_shares_work(Share *shares, int worker);
// Runs tasks of the other shares, until none is unclaimed or the worker's own has been dealt more.
void tdsl_shares_steal(Share *shares, int count, int worker);
// Returns when every claimed task has finished.
void tdsl_shares_await(Share *shares, int count);
