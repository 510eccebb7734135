// Warp-specialized contractions for sm_90a, whose operands arrive by the Tensor Memory Accelerator (TMA). Such a kernel
// has two bodies: this one, and for other architectures the one that lower/contraction.c emits.
#pragma once

#include "passes/gpu/schedule.h"

enum {
    TMA_BLOCK_M = 128,
    TMA_PANEL_LENGTH = 64, // the elements in a 128-byte row of a swizzled tile, and the terms of a step along K
};

// A K-major tile is one box of its tensor. An MN-major one has a box for each panel of TMA_PANEL_LENGTH rows or
// columns.
typedef struct TmaOperand {
    const Expr *load;
    Axes mn_axes;
    int block_mn;
    bool is_k_major;
    int box[MAX_RANK]; // by axis of the tensor
} TmaOperand;

typedef struct TmaContraction {
    const Kernel *kernel; // a copy, whose tiles may be twice as wide
    const Nest *nest;
    MmaTile mma;
    TmaOperand operands[2];
} TmaContraction;

// Returns NULL unless the scheduled `kernel` is one contraction that TMA can feed, and its epilogue.
const TmaContraction *match_tma_contraction(Program *program, const Kernel *kernel);
