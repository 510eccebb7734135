// Lets a scatter of whole rows be tiled along its output: see ScatterPartition.
#include "passes/cpu/schedule.h"

// Every tile visits every row, so the rows must be long, and must be the innermost axes.
static ScatterPartition choose_partition(const Stage *stage) {
    enum { MIN_ROW_ELEMENTS = 32 }; // empirical
    for (int d = 0; d < stage->output->shape.rank; d++) {
        Axes index_axes = stage->store[d]->axes;
        if (!index_axes || index_axes & ~stage->reduction_axes || size_is(stage->output->shape.sizes[d], 1))
            continue;
        ScatterPartition partition = {AXIS(get_last_axis(index_axes)), d};
        Axes row_axes = partition_get_row_axes(partition, &stage->domain, stage->reduction_axes);
        if (row_axes > stage->reduction_axes && shape_estimate_elements(&stage->domain, row_axes) >= MIN_ROW_ELEMENTS)
            return partition;
    }
    return (ScatterPartition){0};
}

void partition_scatters(Program *program) {
    FOR_EACH (stage, program->stages)
        if (stage->kind == STAGE_SCATTER)
            stage->partition = choose_partition(stage);
}
