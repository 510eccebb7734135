// Detecting this processor's instruction set extensions.
#include "runtime/cpu_abi.h"

#if defined(__x86_64__)
#include <cpuid.h>

enum { LEAF_1_ECX, LEAF_7_EBX, LEAF_7_ECX, LEAF_7_EDX, LEAF_7_1_EAX, LEAF_7_1_EDX, EXTENDED_1_ECX, REGISTER_COUNT };
// The bits of XCR0 that say that the operating system saves a feature's registers.
enum { STATE_AVX = 0x06, STATE_AVX512 = 0xE6 };

static const struct {
    uint8_t feature, cpuid_register, bit, required_state;
} CPUID_BITS[] = {
    {TDSL_FEATURE_INDEX_SSE3, LEAF_1_ECX, 0, 0},
    {TDSL_FEATURE_INDEX_SSSE3, LEAF_1_ECX, 9, 0},
    {TDSL_FEATURE_INDEX_SSE4_1, LEAF_1_ECX, 19, 0},
    {TDSL_FEATURE_INDEX_SSE4_2, LEAF_1_ECX, 20, 0},
    {TDSL_FEATURE_INDEX_SSE4A, EXTENDED_1_ECX, 6, 0},
    {TDSL_FEATURE_INDEX_POPCNT, LEAF_1_ECX, 23, 0},
    {TDSL_FEATURE_INDEX_LZCNT, EXTENDED_1_ECX, 5, 0},
    {TDSL_FEATURE_INDEX_MOVBE, LEAF_1_ECX, 22, 0},
    {TDSL_FEATURE_INDEX_BMI, LEAF_7_EBX, 3, 0},
    {TDSL_FEATURE_INDEX_BMI2, LEAF_7_EBX, 8, 0},
    {TDSL_FEATURE_INDEX_GFNI, LEAF_7_ECX, 8, 0},
    {TDSL_FEATURE_INDEX_AVX, LEAF_1_ECX, 28, STATE_AVX},
    {TDSL_FEATURE_INDEX_AVX2, LEAF_7_EBX, 5, STATE_AVX},
    {TDSL_FEATURE_INDEX_FMA, LEAF_1_ECX, 12, STATE_AVX},
    {TDSL_FEATURE_INDEX_F16C, LEAF_1_ECX, 29, STATE_AVX},
    {TDSL_FEATURE_INDEX_AVXVNNI, LEAF_7_1_EAX, 4, STATE_AVX},
    {TDSL_FEATURE_INDEX_AVXVNNIINT8, LEAF_7_1_EDX, 4, STATE_AVX},
    {TDSL_FEATURE_INDEX_AVXVNNIINT16, LEAF_7_1_EDX, 10, STATE_AVX},
    {TDSL_FEATURE_INDEX_AVXIFMA, LEAF_7_1_EAX, 23, STATE_AVX},
    {TDSL_FEATURE_INDEX_AVXNECONVERT, LEAF_7_1_EDX, 5, STATE_AVX},
    {TDSL_FEATURE_INDEX_AVX512F, LEAF_7_EBX, 16, STATE_AVX512},
    {TDSL_FEATURE_INDEX_AVX512BW, LEAF_7_EBX, 30, STATE_AVX512},
    {TDSL_FEATURE_INDEX_AVX512CD, LEAF_7_EBX, 28, STATE_AVX512},
    {TDSL_FEATURE_INDEX_AVX512DQ, LEAF_7_EBX, 17, STATE_AVX512},
    {TDSL_FEATURE_INDEX_AVX512VL, LEAF_7_EBX, 31, STATE_AVX512},
    {TDSL_FEATURE_INDEX_AVX512VNNI, LEAF_7_ECX, 11, STATE_AVX512},
    {TDSL_FEATURE_INDEX_AVX512IFMA, LEAF_7_EBX, 21, STATE_AVX512},
    {TDSL_FEATURE_INDEX_AVX512VBMI, LEAF_7_ECX, 1, STATE_AVX512},
    {TDSL_FEATURE_INDEX_AVX512VBMI2, LEAF_7_ECX, 6, STATE_AVX512},
    {TDSL_FEATURE_INDEX_AVX512BITALG, LEAF_7_ECX, 12, STATE_AVX512},
    {TDSL_FEATURE_INDEX_AVX512VPOPCNTDQ, LEAF_7_ECX, 14, STATE_AVX512},
    {TDSL_FEATURE_INDEX_AVX512BF16, LEAF_7_1_EAX, 5, STATE_AVX512},
    {TDSL_FEATURE_INDEX_AVX512FP16, LEAF_7_EDX, 23, STATE_AVX512},
};

typedef struct Leaf {
    unsigned eax, ebx, ecx, edx;
} Leaf;

static Leaf read_leaf(unsigned number, unsigned subleaf) {
    Leaf leaf = {0};
    __get_cpuid_count(number, subleaf, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
    return leaf;
}

static unsigned read_xcr0(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

uint64_t tdsl_detect_cpu_features(void) {
    Leaf leaf_1 = read_leaf(1, 0), leaf_7 = read_leaf(7, 0), leaf_7_1 = leaf_7.eax ? read_leaf(7, 1) : (Leaf){0};
    const unsigned registers[REGISTER_COUNT] = {
        leaf_1.ecx, leaf_7.ebx, leaf_7.ecx, leaf_7.edx, leaf_7_1.eax, leaf_7_1.edx, read_leaf(0x80000001, 0).ecx};
    unsigned state = leaf_1.ecx & bit_OSXSAVE ? read_xcr0() : 0;
    uint64_t features = 0;
    for (size_t i = 0; i < sizeof CPUID_BITS / sizeof *CPUID_BITS; i++)
        if (registers[CPUID_BITS[i].cpuid_register] >> CPUID_BITS[i].bit & 1 &&
            !(CPUID_BITS[i].required_state & ~state))
            features |= UINT64_C(1) << CPUID_BITS[i].feature;
    return features;
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

// The bits are Linux's. The headers of an older C library lack some of their names.
static const struct {
    uint8_t feature, auxv_type, bit;
} HWCAP_BITS[] = {
    {TDSL_FEATURE_INDEX_FULLFP16, AT_HWCAP, 10}, {TDSL_FEATURE_INDEX_DOTPROD, AT_HWCAP, 20},
    {TDSL_FEATURE_INDEX_FP16FML, AT_HWCAP, 23},  {TDSL_FEATURE_INDEX_COMPLXNUM, AT_HWCAP, 14},
    {TDSL_FEATURE_INDEX_SHA3, AT_HWCAP, 17},     {TDSL_FEATURE_INDEX_BF16, AT_HWCAP2, 14},
    {TDSL_FEATURE_INDEX_I8MM, AT_HWCAP2, 13},    {TDSL_FEATURE_INDEX_SVE, AT_HWCAP, 22},
    {TDSL_FEATURE_INDEX_SVE2, AT_HWCAP2, 1},
};

uint64_t tdsl_detect_cpu_features(void) {
    uint64_t features = 0;
    for (size_t i = 0; i < sizeof HWCAP_BITS / sizeof *HWCAP_BITS; i++)
        features |= (getauxval(HWCAP_BITS[i].auxv_type) >> HWCAP_BITS[i].bit & 1) << HWCAP_BITS[i].feature;
    return features;
}
#else
uint64_t tdsl_detect_cpu_features(void) {
    return 0;
}
#endif
