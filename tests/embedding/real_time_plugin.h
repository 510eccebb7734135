// A plugin, as an audio host would load with dlopen(). There even a thread-local variable's first use allocates.
#pragma once

#include <stdbool.h>

// The steps of the set-up that docs/real-time.md describes.
enum { SETUP_CONTEXT = 1, SETUP_THREADS = 2, SETUP_WORKSPACE = 4, SETUP_SEED = 8, SETUP_ALL = 15 };

typedef struct Plugin {
    bool (*prepare)(int steps, bool uses_parallel_for);
    bool (*process)(void); // makes the first calls and later ones, and returns whether each had the expected result
} Plugin;

extern const Plugin real_time_plugin;
