// Double buffering. A variable that can't be updated in place, such as a stencil's, gets its next value in the
// workspace, and a kernel copies that back. Instead the host swaps the two addresses, and copies only after an odd last
// iteration.
#include "passes/loops/loops.h"

Tensor *get_copied_tensor(const Kernel *kernel) {
    return kernel->stages.items[0].stage->body->tensor;
}

static bool is_copy_to_variable(const Program *body, const Kernel *kernel) {
    const Stage *stage = kernel->stages.items[0].stage;
    const Tensor *source = get_copied_tensor(kernel), *variable = stage->output;
    if (kernel->stages.count > 1 || stage->kind != STAGE_MAP || stage->body->kind != EXPR_LOAD)
        return false;
    bool is_temporary = source->memory.kind == MEMORY_WORKSPACE && !source->escapes;
    bool is_variable = variable->memory.kind == MEMORY_PARAMETER && !variable->storage && !variable->readers.count &&
                       variable->memory.index != body->call->loop->condition_parameter;
    return is_temporary && is_variable && shape_equals(&source->shape, &variable->shape) &&
           stage->body == expr_load(body->exprs, stage->body->tensor, stage->store, NULL);
}

// Two variables may have the same next value, and only one can take its memory.
static bool is_swapped(const Program *body, const Tensor *tensor) {
    FOR_EACH (kernel, body->kernels)
        if (kernel->is_swap && tensors_share_memory(get_copied_tensor(kernel), tensor))
            return true;
    return false;
}

void double_buffer_variables(Program *body) {
    // A failure would have to restore the function's parameters at their own addresses.
    if (!program_is_loop(body) || body->graph->checks.count || body->graph->requirements.count ||
        should_run_in_one_launch(body))
        return;
    FOR_EACH (kernel, body->kernels)
        kernel->is_swap = is_copy_to_variable(body, kernel) && !is_swapped(body, get_copied_tensor(kernel));
}
