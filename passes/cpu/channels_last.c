// The CPU's seeds for layout assignment: convolutions, and gathers of patches, vectorize along their channels.
#include "passes/cpu/schedule.h"
#include "passes/stages/layouts.h"

// The last axis of a stage that gathers overlapping patches of an image with their channels innermost. Otherwise 0.
static Axes find_patch_channel_axis(const Stage *stage) {
    Axes stored = shape_axes(&stage->domain) & ~stage->reduction_axes;
    int last = stored ? get_last_axis(stored) : NO_AXIS;
    double reads_per_element = 0;
    FOR_EACH (load, stage->loads) {
        const Tensor *tensor = load->tensor;
        if (access_find_axis(tensor, load->index, last) == NO_AXIS)
            continue;
        Size inner_index = load->index[tensor->layout.inner_axis];
        if (inner_index->axes && !(inner_index->axes & AXIS(last)) && index_get_axis(inner_index) == NO_AXIS)
            reads_per_element +=
                shape_estimate_elements(&stage->domain, load->axes) / shape_estimate_elements(&tensor->shape, ~(Axes)0);
    }
    return reads_per_element > 1.1 && !stage->contraction.reuses_loads ? AXIS(last) : 0;
}

// A convolution between an argument and a result gains less than the two transposes cost.
static Axes choose_inner_axes(const Program *program, const Stage *stage, LayoutContext context) {
    (void)program;
    if (!context.channel_axes)
        return context.has_later_contraction ? find_patch_channel_axis(stage) : 0;
    return context.has_earlier_contraction || context.has_later_contraction ? context.channel_axes : 0;
}

void assign_cpu_layouts(Program *program) {
    program->has_channels_last = assign_layouts(program, choose_inner_axes);
}
