// The processors that the process may use.
#pragma once

#include <sched.h>
#include <stdbool.h>

// The union of the main thread's affinity, the calling thread's, and the places of an OpenMP runtime that has bound the
// main thread to one of them. False if the machine has more processors than a cpu_set_t holds.
__attribute__((cold)) bool tdsl_get_process_affinity(cpu_set_t *affinity);

// The tightest CPU quota of the process's cgroups and their ancestors, v1 or v2, rounded up to whole processors.
// LONG_MAX if there is none. `root` is prepended to each path, and is "" except in tests.
__attribute__((cold)) long tdsl_read_cgroup_cpu_limit(const char *root);
