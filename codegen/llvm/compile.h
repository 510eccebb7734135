// Compiles functions to machine code with LLVM.
#pragma once

#include "codegen/llvm/machine.h"
#include "ir/loops.h"
#include "support/file.h"

typedef enum { CODE_OBJECT, CODE_ASSEMBLY, CODE_LLVM_IR } CodeKind;
typedef LIST(BytesList) ObjectList; // each file as a list of chunks

// Compiles `functions` as one position-independent module. They must have distinct names and include all callees.
Bytes compile_single_module(Compiler *c, const Machine *machine, FunctionList functions, CodeKind kind);

// Compiles functions as several objects, in parallel, which must be linked together.
typedef struct Codegen Codegen;
Codegen *codegen_new(Compiler *c, const Machine *machine);
// Starts to compile the `functions` that have a target, in the background. They and their callees must not change.
void codegen_add_kernels(Codegen *codegen, FunctionList functions);
// Compiles the rest of `functions`, which are as for compile_single_module(), and returns all the objects.
ObjectList codegen_finish(Codegen *codegen, FunctionList functions);
