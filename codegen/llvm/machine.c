// The processors that tdslc compiles for.
#include "codegen/llvm/machine.h"

#include "runtime/cpu_abi.h"
#include "support/text.h"

#include <llvm-c/Core.h>
#include <llvm-c/TargetMachine.h>
#include <string.h>

#define KB INT64_C(1024)
// Typical cache sizes, not the host's, so that the same input gives the same code on every machine.
#define CACHES(l2_size) .l1_bytes = 32 * KB, .l2_bytes = (l2_size), .l3_bytes = 32 * KB * KB

// A named processor is compiled for as its family, tuned for that processor, with `features` enabled. LLVM's own
// definition of it would enable features that the C API can't list, and that the runtime then couldn't check.
typedef struct CpuModel {
    const char *name;
    uint64_t features; // beyond the family's
} CpuModel;

#define F TDSL_FEATURE
#define CORE2 (F(SSE3) | F(SSSE3))
#define NEHALEM (CORE2 | F(SSE4_1) | F(SSE4_2) | F(POPCNT))
#define ALDERLAKE (F(GFNI) | F(AVXVNNI))
#define ARROWLAKE (ALDERLAKE | F(AVXIFMA) | F(AVXNECONVERT) | F(AVXVNNIINT8))
#define ICELAKE                                                                                                        \
    (F(GFNI) | F(AVX512VNNI) | F(AVX512IFMA) | F(AVX512VBMI) | F(AVX512VBMI2) | F(AVX512BITALG) | F(AVX512VPOPCNTDQ))
#define SAPPHIRERAPIDS (ICELAKE | F(AVX512BF16) | F(AVX512FP16) | F(AVXVNNI))
#define ZNVER4 (ICELAKE | F(AVX512BF16) | F(SSE4A))
#define CORTEX_A55 (F(FULLFP16) | F(DOTPROD))
#define APPLE_M1 (CORTEX_A55 | F(FP16FML) | F(COMPLXNUM) | F(SHA3))
#define APPLE_M2 (APPLE_M1 | F(BF16) | F(I8MM))
#define NEOVERSE_N2 (CORTEX_A55 | F(FP16FML) | F(COMPLXNUM) | F(BF16) | F(I8MM) | F(SVE) | F(SVE2))

static const CpuModel AVX512_PROCESSORS[] = {
    {"x86-64-v4", 0},
    {"skylake-avx512", 0},
    {"cascadelake", F(AVX512VNNI)},
    {"cooperlake", F(AVX512VNNI) | F(AVX512BF16)},
    {"icelake-client", ICELAKE},
    {"icelake-server", ICELAKE},
    {"tigerlake", ICELAKE},
    {"rocketlake", ICELAKE},
    {"sapphirerapids", SAPPHIRERAPIDS},
    {"emeraldrapids", SAPPHIRERAPIDS},
    {"graniterapids", SAPPHIRERAPIDS},
    {"znver4", ZNVER4},
    {"znver5", ZNVER4 | F(AVXVNNI)},
    {NULL, 0},
};
static const CpuModel AVX2_PROCESSORS[] = {
    {"x86-64-v3", 0},
    {"haswell", 0},
    {"broadwell", 0},
    {"skylake", 0},
    {"alderlake", ALDERLAKE},
    {"raptorlake", ALDERLAKE},
    {"meteorlake", ALDERLAKE},
    {"arrowlake", ARROWLAKE},
    {"lunarlake", ARROWLAKE | F(AVXVNNIINT16)},
    {"sierraforest", ARROWLAKE},
    {"znver1", F(SSE4A)},
    {"znver2", F(SSE4A)},
    {"znver3", F(SSE4A)},
    {NULL, 0},
};
static const CpuModel BASELINE_PROCESSORS[] = {
    {"x86-64", 0},
    {"x86-64-v2", NEHALEM},
    {"core2", CORE2},
    {"nehalem", NEHALEM},
    {"westmere", NEHALEM},
    {"sandybridge", NEHALEM | F(AVX)},
    {"ivybridge", NEHALEM | F(AVX) | F(F16C)},
    {"silvermont", NEHALEM | F(MOVBE)},
    {"goldmont", NEHALEM | F(MOVBE)},
    {"tremont", NEHALEM | F(MOVBE) | F(GFNI)},
    {NULL, 0},
};
static const CpuModel NEON_PROCESSORS[] = {
    {"generic", 0},
    {"cortex-a53", 0},
    {"cortex-a55", CORTEX_A55},
    {"cortex-a72", 0},
    {"cortex-a76", CORTEX_A55},
    {"cortex-a78", CORTEX_A55},
    {"neoverse-n1", CORTEX_A55},
    {"neoverse-n2", NEOVERSE_N2},
    {"neoverse-v1", APPLE_M2 | F(SVE)},
    {"neoverse-v2", NEOVERSE_N2},
    {"ampere1", APPLE_M2},
    {"apple-m1", APPLE_M1},
    {"apple-m2", APPLE_M2},
    {NULL, 0},
};

static const CpuModel NO_PROCESSORS[] = {{NULL, 0}};

typedef struct CpuFamily {
    Architecture architecture;
    Target target;
    const CpuModel *processors; // terminated by a NULL name
} CpuFamily;

#define EMBEDDED .has_32_bit_pointers = true, .is_single_threaded = true, .lacks_cache_hints = true
#define WASM_FEATURES "+bulk-memory,+mutable-globals,+nontrapping-fptoint,+sign-ext"
// Of the 16 vector registers of x86-64, a WebAssembly engine keeps two for itself.
#define WASM_REGISTERS 14
// A microcontroller has no L2 or L3. Their sizes bound the tiles and the stored tensors, which must fit in its SRAM.
#define SRAM_AS_CACHES .l1_bytes = 4 * KB, .l2_bytes = 8 * KB, .l3_bytes = 64 * KB

// Best first. An architecture that can't dispatch at run time gets the first unless --cpu names another.
static const CpuFamily FAMILIES[] = {
    {ARCHITECTURE_X86_64,
     {.name = "avx512",
      .cpu = "x86-64-v4",
      .features = "",
      .level = TDSL_LEVEL_AVX512,
      .vector_bytes = 64,
      .vector_registers = 32,
      .has_fma = true,
      .has_masks = true,
      CACHES(1024 * KB)},
     AVX512_PROCESSORS},
    {ARCHITECTURE_X86_64,
     {.name = "avx2",
      .cpu = "x86-64-v3",
      .features = "+fast-gather",
      .level = TDSL_LEVEL_AVX2,
      .vector_bytes = 32,
      .vector_registers = 16,
      .has_fma = true,
      CACHES(512 * KB)},
     AVX2_PROCESSORS},
    {ARCHITECTURE_X86_64,
     {.name = "baseline",
      .cpu = "x86-64",
      .features = "",
      .level = TDSL_LEVEL_BASELINE,
      .vector_bytes = 16,
      .vector_registers = 16,
      CACHES(256 * KB)},
     BASELINE_PROCESSORS},
    {ARCHITECTURE_AARCH64,
     {.name = "neon",
      .cpu = "generic",
      .features = "+neon",
      .vector_bytes = 16,
      .vector_registers = 32,
      .has_fma = true,
      CACHES(512 * KB)},
     NEON_PROCESSORS},
    {ARCHITECTURE_WASM32,
     {.name = "simd128",
      .cpu = "mvp",
      .features = WASM_FEATURES ",+simd128",
      .vector_bytes = 16,
      .vector_registers = WASM_REGISTERS,
      EMBEDDED,
      CACHES(512 * KB)},
     NO_PROCESSORS},
    {ARCHITECTURE_WASM32,
     {.name = "scalar",
      .cpu = "mvp",
      .features = WASM_FEATURES,
      .vector_bytes = 4,
      .vector_registers = WASM_REGISTERS,
      EMBEDDED,
      CACHES(512 * KB)},
     NO_PROCESSORS},
    {ARCHITECTURE_THUMB,
     {.name = "cortex-m4",
      .cpu = "cortex-m4",
      .features = "",
      .vector_bytes = 4,
      .vector_registers = 32,
      .has_fma = true,
      .emulates_f64 = true,
      EMBEDDED,
      SRAM_AS_CACHES},
     NO_PROCESSORS},
    {ARCHITECTURE_THUMB,
     {.name = "cortex-m7",
      .cpu = "cortex-m7",
      .features = "",
      .vector_bytes = 4,
      .vector_registers = 32,
      .has_fma = true,
      EMBEDDED,
      SRAM_AS_CACHES},
     NO_PROCESSORS},
};

static const char *take_llvm_string(Compiler *c, char *message) {
    const char *copy = format(c, "%s", message);
    LLVMDisposeMessage(message);
    return copy;
}

#define WINDOWS_TRIPLE "x86_64-w64-mingw32"
#define WASM_TRIPLE "wasm32-wasi"
#define THUMB_TRIPLE "thumbv7em-none-eabihf"

static bool is_windows_triple(const char *triple) {
    return strcmp(triple, WINDOWS_TRIPLE) == 0;
}

static Architecture parse_architecture(Compiler *c, const char *triple) {
    if (strstr(triple, "-linux") && strncmp(triple, "x86_64-", strlen("x86_64-")) == 0 && !strstr(triple, "x32"))
        return ARCHITECTURE_X86_64;
    if (strstr(triple, "-linux") && strncmp(triple, "aarch64-", strlen("aarch64-")) == 0 && !strstr(triple, "ilp32"))
        return ARCHITECTURE_AARCH64;
    if (is_windows_triple(triple))
        return ARCHITECTURE_X86_64;
    if (strcmp(triple, WASM_TRIPLE) == 0)
        return ARCHITECTURE_WASM32;
    if (strcmp(triple, THUMB_TRIPLE) == 0)
        return ARCHITECTURE_THUMB;
    fail(c,
         "unknown target '%s'; the targets are x86_64-linux-gnu, aarch64-linux-gnu, " WINDOWS_TRIPLE ", " WASM_TRIPLE
         " and " THUMB_TRIPLE,
         triple);
}

// A Linux triple loses its vendor, which the names of its tools omit.
static const char *canonicalize_triple(Compiler *c, const char *triple) {
    const char *system = strstr(triple, "-linux");
    return system ? format(c, "%.*s%s", (int)strcspn(triple, "-"), triple, system) : triple;
}

// The few processors with AVX-512 and no VNNI run the AVX2 variant instead, which saves compiling a fourth one.
static const Target *create_vnni_variant(Compiler *c, const Target *avx512) {
    Target *target = duplicate(c, avx512, 1, sizeof(Target));
    target->features = "+avx512vnni";
    target->level = TDSL_LEVEL_AVX512_VNNI;
    target->required_features = F(AVX512VNNI);
    return target;
}

static void add_all_variants(Compiler *c, Machine *machine) {
    Target *last = NULL;
    for (const CpuFamily *family = FAMILIES; family < FAMILIES + COUNT_OF(FAMILIES); family++) {
        if (family->architecture != machine->architecture || (last && last->level <= TDSL_LEVEL_BASELINE))
            continue;
        if (last)
            last->has_lower_level = family->target.level > TDSL_LEVEL_BASELINE;
        APPEND(c, machine->targets, last = duplicate(c, &family->target, 1, sizeof(Target)));
    }
    last->is_fallback = machine->targets.count > 1;
    if (machine->architecture == ARCHITECTURE_X86_64)
        machine->dot_product_target = create_vnni_variant(c, machine->targets.items[0]);
}

static const Target *create_variant(Compiler *c, const CpuFamily *family, CpuModel processor) {
    char features[TDSL_FEATURE_LIST_BYTES];
    tdsl_format_cpu_features(features, sizeof features, processor.features, "+", ",");
    Target *target = duplicate(c, &family->target, 1, sizeof(Target));
    target->tune_cpu = processor.name;
    target->required_features = processor.features;
    target->features = format(c, "%s%s%s", features, *features && *target->features ? "," : "", target->features);
    return target;
}

static const Target *create_native_variant(Compiler *c, const Machine *machine) {
    if (!machine->is_host)
        fail(c, "--cpu native means this machine's processor, which doesn't run %s", machine->triple);
    uint64_t features = tdsl_detect_cpu_features(), usable = 0;
    const CpuFamily *family = FAMILIES;
    while (family->architecture != machine->architecture || family->target.level > tdsl_get_feature_level(features))
        family++;
    // This leaves out the extensions of a higher level, such as AVX-512 where only a part of it is present.
    for (const CpuModel *processor = family->processors; processor->name; processor++)
        usable |= processor->features;
    return create_variant(c, family, (CpuModel){take_llvm_string(c, LLVMGetHostCPUName()), features & usable});
}

static const Target *find_variant(Compiler *c, const Machine *machine, const char *cpu) {
    Text known_names = {.compiler = c};
    for (const CpuFamily *family = FAMILIES; family < FAMILIES + COUNT_OF(FAMILIES); family++) {
        if (family->architecture != machine->architecture)
            continue;
        if (strcmp(cpu, family->target.name) == 0)
            return &family->target;
        text_add(&known_names, " %s", family->target.name);
        for (const CpuModel *processor = family->processors; processor->name; processor++) {
            if (strcmp(cpu, processor->name) == 0)
                return create_variant(c, family, *processor);
            text_add(&known_names, " %s", processor->name);
        }
    }
    fail(c, "unknown processor '%s'; for %s the names are: native%s", cpu, machine->triple, text_string(&known_names));
}

Machine *machine_new(Compiler *c, const char *triple, const char *cpu) {
    const char *host = take_llvm_string(c, LLVMGetDefaultTargetTriple());
    Machine *machine = NEW(c, Machine);
    machine->triple = triple ? triple : host;
    machine->architecture = parse_architecture(c, machine->triple);
    machine->canonical_triple = canonicalize_triple(c, machine->triple);
    machine->is_windows = is_windows_triple(machine->triple);
    machine->is_host = !machine->is_windows && machine->architecture == parse_architecture(c, host);
    if (!cpu)
        add_all_variants(c, machine);
    else if (strcmp(cpu, "native") == 0)
        APPEND(c, machine->targets, create_native_variant(c, machine));
    else
        APPEND(c, machine->targets, find_variant(c, machine, cpu));
    return machine;
}
