// The command line.
#pragma once

#include "codegen/cuda/nvrtc.h"
#include "codegen/llvm/machine.h"
#include "frontend/frontend.h"
#include "passes/quantize/quantize.h"

typedef enum { COMMAND_COMPILE, COMMAND_CHECK, COMMAND_RUN, COMMAND_BENCH, COMMAND_NONE } Command;

typedef enum {
    FORMAT_NONE,
    FORMAT_OBJECT,
    FORMAT_ARCHIVE,
    FORMAT_SHARED,
    FORMAT_ASSEMBLY,
    FORMAT_LLVM_IR,
    FORMAT_CUDA,
    FORMAT_PTX,
    FORMAT_CUBIN,
    FORMAT_NPY,
    FORMAT_SAFETENSORS,
} OutputFormat;

typedef struct Options {
    Command command;
    const char *source, *prefix;
    FrontendOptions frontend; // without the checkpoints
    StringList bound_files;
    QuantizeFormat quantize_format;
    const Machine *machine;
    GpuArchitectureList gpu_architectures;
    const char *runtime; // NULL for the one beside the compiler

    const char *output, *header, *manifest, *depfile, *dot_graph;
    OutputFormat format; // of the output
    bool explains, lists_all_kernels;
    const char *dump;
    StringList values; // for `run` and `bench`
} Options;

// Reports usage errors. Handles --help and --version itself, and then returns COMMAND_NONE.
Options options_parse(Compiler *c, int count, char **arguments);
OutputFormat get_file_format(const char *path); // by its extension

static inline bool is_device_code(OutputFormat format) {
    return format >= FORMAT_CUDA && format <= FORMAT_CUBIN;
}
