// The processors that tdslc compiles for.
#pragma once

#include "ir/target.h"
#include "support/list.h"

typedef enum { ARCHITECTURE_X86_64, ARCHITECTURE_AARCH64, ARCHITECTURE_WASM32, ARCHITECTURE_THUMB } Architecture;

typedef struct Machine {
    Architecture architecture;
    const char *triple;           // as it was given
    const char *canonical_triple; // as docs/targets.md spells it
    bool is_windows;
    bool is_host; // code for it links and runs on the host
    bool emits_line_tables;
    LIST(const Target *) targets; // best first
    // If not NULL, it replaces the first target in a function that has dot products of bytes.
    const Target *dot_product_target;
} Machine;

static inline bool machine_is_32_bit(const Machine *machine) {
    return machine->targets.items[0]->has_32_bit_pointers;
}
static inline bool machine_is_single_threaded(const Machine *machine) {
    return machine->targets.items[0]->is_single_threaded;
}
// Whether it has no operating system, and so no heap and no files.
static inline bool machine_is_bare_metal(const Machine *machine) {
    return machine->architecture == ARCHITECTURE_THUMB;
}

// A NULL `triple` means the host's. A NULL `cpu` means a set of variants that together cover every processor. An
// unknown triple or processor is a compile error.
Machine *machine_new(Compiler *c, const char *triple, const char *cpu);
