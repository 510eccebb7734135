// A pool: the workers that run a launch's tasks, on threads of its own or through the host's parallel-for.
#pragma once

#include "runtime/context.h"
#include "runtime/share.h"

// `count` includes the caller. With no `parallel_for`, threads start when first needed. NULL if there is no memory.
tdsl_pool *tdsl_pool_create(const tdsl_allocator *allocator, int count, tdsl_parallel_for *parallel_for, void *user);
void tdsl_pool_destroy(tdsl_pool *pool, const tdsl_allocator *allocator); // does nothing with NULL
int tdsl_pool_count(const tdsl_pool *pool);
// For one caller at a time, and up to SHARE_MAX_TASKS.
void tdsl_pool_run(tdsl_pool *pool, Job job, int64_t task_count);

// The pool that contexts share by default. Borrowing gives NULL if another call has it, or it can't be made.
int tdsl_shared_pool_count(void);
tdsl_pool *tdsl_shared_pool_borrow(void);
void tdsl_shared_pool_return(void);
