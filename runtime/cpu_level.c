// Which of an object's versions of its code this processor runs.
#include "runtime/cpu_abi.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

int tdsl_get_feature_level(uint64_t features) {
    const uint64_t v3 = TDSL_FEATURE(SSE3) | TDSL_FEATURE(SSSE3) | TDSL_FEATURE(SSE4_1) | TDSL_FEATURE(SSE4_2) |
                        TDSL_FEATURE(POPCNT) | TDSL_FEATURE(LZCNT) | TDSL_FEATURE(MOVBE) | TDSL_FEATURE(BMI) |
                        TDSL_FEATURE(BMI2) | TDSL_FEATURE(AVX) | TDSL_FEATURE(AVX2) | TDSL_FEATURE(FMA) |
                        TDSL_FEATURE(F16C);
    const uint64_t v4 = TDSL_FEATURE(AVX512F) | TDSL_FEATURE(AVX512BW) | TDSL_FEATURE(AVX512CD) |
                        TDSL_FEATURE(AVX512DQ) | TDSL_FEATURE(AVX512VL);
    if ((v3 | v4) & ~features)
        return v3 & ~features ? TDSL_LEVEL_BASELINE : TDSL_LEVEL_AVX2;
    return features & TDSL_FEATURE(AVX512VNNI) ? TDSL_LEVEL_AVX512_VNNI : TDSL_LEVEL_AVX512;
}

static int allowed_level(void) {
    const char *name = getenv("TDSL_CPU");
    if (name && strcmp(name, "baseline") == 0)
        return TDSL_LEVEL_BASELINE;
    return name && strcmp(name, "avx2") == 0 ? TDSL_LEVEL_AVX2 : TDSL_LEVEL_AVX512_VNNI;
}

int64_t tdsl_cpu_level(void) {
    static atomic_int known = -1;
    int level = atomic_load_explicit(&known, memory_order_relaxed);
    if (level < 0) {
        int best = tdsl_get_feature_level(tdsl_detect_cpu_features()), allowed = allowed_level();
        level = best < allowed ? best : allowed;
        atomic_store_explicit(&known, level, memory_order_relaxed);
    }
    return level;
}
