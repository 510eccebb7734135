// Functions written by hand as the compiler would write them, and what the runtime's tests share.
#pragma once

#include "runtime/abi.h"

// y += 2 * x + 1, by two launches that pass through the workspace and the scratch memory.
tdsl_status accumulate(tdsl_context *context, int64_t count, const int64_t *x, int64_t *y);
int64_t accumulate_workspace(tdsl_context *context, int64_t count);

// Calls accumulate() on up to 4096 elements. A failed call must leave them as they were, and a good one be right:
// otherwise this gives -1 in place of the status.
int try_accumulate(tdsl_context *context, int64_t count);

// A call that launches one kernel, whose `arguments` are `state`.
tdsl_status launch(tdsl_context *context, tdsl_kernel *kernel, void *state, int64_t task_count);

int count_process_threads(void);
