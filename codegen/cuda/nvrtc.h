// Compiling CUDA C with NVRTC, the toolkit's compiler library.
#pragma once

#include "support/file.h"

typedef struct GpuArchitecture {
    int capability;   // 80 for 8.0
    bool is_virtual;  // compute_XX: PTX only
    bool is_specific; // sm_90a: with instructions that no other GPU has
} GpuArchitecture;
typedef LIST(GpuArchitecture) GpuArchitectureList;

// Parses a `list` such as "sm_80,compute_90", and sorts it oldest first. NULL gives the default. An invalid name is a
// compile error.
GpuArchitectureList gpu_architectures_parse(Compiler *c, const char *list);

typedef struct GpuCode {
    Bytes ptx;   // followed by a zero byte
    Bytes cubin; // empty for a virtual architecture
} GpuCode;

// Returns one GpuCode per architecture. Reports an error that names NVRTC if it cannot be loaded.
GpuCode *nvrtc_compile(Compiler *c, const char *source, GpuArchitectureList architectures);
