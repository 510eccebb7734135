#include "passes/analysis/footprint.h"

Footprint compute_footprint(const double *extents, const FusedStage *fused, const Tensor *tensor, const Size *index) {
    const Stage *stage = fused->stage;
    Axes varying = access_get_axes(tensor, index);
    Footprint footprint = {.tensor = tensor, .span_axis = NO_AXIS, .span_bytes = dtype_bytes(tensor->dtype)};
    footprint.axes = get_kernel_axes(&fused->tiling, varying);
    double accessed_bytes = shape_estimate_elements(&stage->domain, varying) * dtype_bytes(tensor->dtype);
    footprint.total_bytes = MIN(accessed_bytes, tensor_estimate_bytes(tensor));
    footprint.point_bytes = footprint.total_bytes / multiply_along(extents, footprint.axes);
    for (int d = tensor->shape.rank - 1; d >= 0 && footprint.span_axis == NO_AXIS; d--) {
        Axes tiled = get_kernel_axes(&fused->tiling, index[d]->axes);
        if (tiled)
            footprint.span_axis = get_last_axis(tiled);
        else
            footprint.span_bytes *= shape_estimate_elements(&tensor->shape, AXIS(d));
    }
    footprint.is_partial = tensor == stage->output && stage->kind == STAGE_REDUCE &&
                           get_kernel_axes(&fused->tiling, stage->reduction_axes);
    return footprint;
}
