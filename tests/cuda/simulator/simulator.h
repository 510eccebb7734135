// A test double of the CUDA driver, which runs PTX on the CPU. It is found as libcuda.so.1, through LD_LIBRARY_PATH.
//
// It has two devices. Work runs only when something waits for it, so a missing wait shows. In the environment,
// TDSL_SIMULATED_GPU gives the devices' compute capability, as 120, which is the default; 0 means that there is none.
#pragma once

#include <stdio.h>

// What the driver has been asked so far, for tests to read.
typedef struct SimulatorCounts {
    long launches, dependent_launches, waits, allocations, loads;
    long live_allocations, live_modules, live_events, live_streams;
    long cubin_capability, cubin_kernels; // of the last machine code that a real GPU would have taken
} SimulatorCounts;

extern SimulatorCounts simulator_counts;
extern const char *simulator_last_fault; // the rule that the last failed kernel broke

// The performance counters, which `tdslc bench` finds by these names. The launches that run between the two calls are
// counted. The second prints a table of them and turns counting off.
void simulator_start_counting(void);
void simulator_print_counts(FILE *file);
