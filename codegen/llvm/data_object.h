// Large constants go in an ELF object of their own, since LLVM would copy them several times on the way to its output.
#pragma once

#include "codegen/llvm/machine.h"
#include "ir/loops.h"
#include "support/file.h"

typedef struct DataObject {
    Map symbols;      // their names, by the constants' Bytes
    BytesList chunks; // of the file, in order. There are none if no constant is large
} DataObject;

// Collects the large constants of `functions`, if the machine uses 64-bit ELF.
DataObject build_data_object(Compiler *c, const Machine *machine, FunctionList functions);

// The section for constants that may be far from the code, in 64-bit ELF.
const char *get_large_data_section(const Machine *machine);
