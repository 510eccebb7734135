// The compilation of one source file, which all subcommands share.
#pragma once

#include "driver/options.h"
#include "driver/outputs.h"
#include "passes/host/entry.h"

typedef struct Compilation {
    Compiler *compiler;
    const Options *options;
    const Module *module;
    int function_count;
    Signature *signatures;              // for each function, and then for the state's initializer
    LaunchPlanList *plans;              // for each signature that has been lowered
    const struct StateInterface *state; // NULL if the module has none
    DeviceModule *device_module;        // for a GPU
    StringList quantized_names;         // of the weights that --quantize changed
    Namer symbols;
    Outputs outputs;
    Text dot_graph;
    struct Codegen *codegen; // if not NULL, compilation_lower() passes it the kernels of each CPU plan
} Compilation;

Compilation *compilation_load(Compiler *c, const Options *options);
// Runs the passes on `count` functions starting at `first`, and on the state's initializer if they are all the
// functions or one of them takes the state. Prints any --dump or --explain output.
void compilation_lower(Compilation *compilation, const Signature *first, int count);
LaunchPlanList compilation_get_plans(const Compilation *compilation, const Signature *signature);
// Compiles the GPU kernels, if there are any. Call it before building the entry points.
void compilation_compile_kernels(Compilation *compilation);
const char *compilation_find_runtime(Compilation *compilation); // the path of libtdsl.a
// Writes the outputs.
void compilation_finish(Compilation *compilation);

// ---- Output formats

const char *format_python_signature(Compiler *c, const Signature *signature); // def f(x: f32[N]) -> f32[N]
Bytes generate_header(Compilation *compilation);
Bytes generate_manifest(const Compilation *compilation);
// `const char *tdsl_manifest(void)`, through which a shared library returns its own manifest.
Function *build_manifest_function(const Compilation *compilation);
