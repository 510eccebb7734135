// The legality of fusing two kernels, and the axes along which the result can be tiled. Size hints don't affect it.
#pragma once

#include "ir/tile.h"

// Two stages that access the same tensor, each at its own index.
typedef struct FusionEdge {
    Stage *first, *second; // in order of stage id
    const Tensor *tensor;
    const Size *first_index, *second_index;
} FusionEdge;

// For each axis of one kernel, the other kernel's axis that indexes the same data, or NO_AXIS.
typedef struct AxisPairing {
    int8_t partner[MAX_RANK];
    int8_t scale_log2[MAX_RANK]; // of the points along the axis for each point of its partner; may be negative
} AxisPairing;

AxisPairing create_empty_pairing(void);
// Returns the pairing implied by `edge`, which connects a stage of `a` and a stage of `b`. If `pairs_strides`, an
// axis that is read with a stride of 2 is paired too.
AxisPairing pair_axes(const Kernel *a, const Kernel *b, const FusionEdge *edge, bool pairs_strides);
// Fills `merged` with the stages of both kernels, reusing its list. It keeps the paired axes along which each stage
// reads only its own tile of the others' outputs, plus a halo. Returns false if a host operation separates the two.
bool merge_kernels(Compiler *c, const Kernel *a, const Kernel *b, const AxisPairing *pairing, Kernel *merged);
