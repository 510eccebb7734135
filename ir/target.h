// The description of the target machine that the passes use.
#pragma once

#include "ir/scalar.h"

#include <stdbool.h>
#include <stdint.h>

enum { CACHE_LINE = 64 };

typedef struct Target {
    const char *name;                   // a short identifier, as "avx2"
    const char *cpu, *features;         // as LLVM names them
    const char *tune_cpu;               // the processor that --cpu named, or NULL
    int level;                          // the minimum tdsl_cpu_level() that runs its code
    uint64_t required_features;         // the TDSL_FEATURE() bits that its code needs as well
    int vector_bytes, vector_registers; // without SIMD, a vector is one f32
    bool has_fma;
    bool emulates_f64;                    // f64 arithmetic is library calls, and has no FMA
    bool has_32_bit_pointers;             // a pointer in memory still takes an 8-byte slot, of which it is the low half
    bool is_single_threaded;              // its runtime runs a launch's tasks in turn
    bool lacks_cache_hints;               // it has neither prefetches nor nontemporal stores
    bool has_math_library;                // its code generator supplies exp, log and the other elementary functions
    bool has_masks;                       // masked loads and stores cost no more than unmasked ones
    bool has_zero_filling_copies;         // a contraction reads padded vectors of 16-bit elements at no extra cost
    bool distributes_stacks;              // the items of a stack go to different threads, and share no subexpressions
    int spare_issue_slots;                // extra issue slots per element that memory stalls hide, relative to a CPU
    bool has_lower_level;                 // the object also has code for a lower level that is not the fallback
    bool is_fallback;                     // rarely run: small code matters more than speed
    int64_t l1_bytes, l2_bytes, l3_bytes; // L1, L2 and L3 on a CPU
} Target;

static inline bool target_has_fma(const Target *target, DType dtype) {
    return target->has_fma && !(dtype == DTYPE_F64 && target->emulates_f64);
}
