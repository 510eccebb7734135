// Linking objects with the system toolchain, and loading the result.
#pragma once

#include "codegen/llvm/compile.h"

// A shared library has the whole runtime, but a stateless one omits the code for states and checkpoints.
typedef enum { LINK_OBJECT, LINK_ARCHIVE, LINK_SHARED, LINK_SHARED_STATELESS } LinkKind;

// `runtime` is the path of a libtdsl.a for the result to include. Only an archive must have one. Only a DLL needs
// `library_name`, its file name.
Bytes link_objects(Compiler *c, const Machine *machine, ObjectList objects, LinkKind kind, const char *runtime,
                   const char *library_name);

// Compiles `functions` and their transitive callees, and loads them into this process until compiler_free(). Returns
// the dlopen() handle, for looking up the exported ones. `runtime` may be NULL if none calls the runtime.
void *load_functions(Compiler *c, const Machine *machine, FunctionList functions, const char *runtime);
