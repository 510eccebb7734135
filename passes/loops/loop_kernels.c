// Runs a whole loop in one launch. There are two forms:
//
// - Each kernel of the body has one task. That task runs them in order, with the conditions and the nested loops.
// - The body is one kernel, whose tiles never touch each other's elements of a variable. Then the loop is interchanged
//   with the loop over the tiles, and each task runs all the iterations on its own tile.
//
// The `fuse-loop` pass gives the body one of these forms if the cost model estimates a gain.
#include "passes/analysis/kernel_class.h"
#include "passes/fusion/merge.h"
#include "passes/loops/loops.h"

#include <math.h>

enum { MAX_LOOP_KERNELS = 32, MAX_INTERCHANGED_STAGES = 96 }; // they bound code size and a launch's arguments

// ---- Legality

bool loop_has_requirements(const Graph *body) {
    bool has_requirements = body->requirements.count > 0;
    FOR_EACH (node, body->nodes)
        has_requirements |= node->kind == NODE_CALL && loop_has_requirements(node->callee->body);
    return has_requirements;
}

static bool needs_host(const Program *body) {
    FOR_EACH (check, body->graph->checks)
        if (check.condition->kind != NODE_CALL && !body->backend->checks_in_kernels)
            return true;
    return body->graph->prints.count || loop_has_requirements(body->graph) ||
           !is_enabled(body->compiler, "loop-kernels");
}

// Whether each access in the kernel to the memory that `writer` writes is within its own tile along axis `k`.
static bool is_private_to_tile(const Kernel *kernel, const FusedStage *writer, int k) {
    const Tensor *output = writer->stage->output;
    int d = stage_get_output_axis(writer->stage, writer->tiling.axis[k]);
    if (d == NO_AXIS || writer->stage->partition.row_axis)
        return false;
    FOR_EACH (fused, kernel->stages) {
        const Stage *stage = fused.stage;
        bool is_private = halo_is_empty(fused.tiling.halo[k]);
        if (tensors_share_memory(stage->output, output) &&
            !(is_private && shape_equals(&stage->output->shape, &output->shape) &&
              stage_get_output_axis(stage, fused.tiling.axis[k]) == d))
            return false;
        FOR_EACH (load, stage->loads)
            if (tensors_share_memory(load->tensor, output) &&
                !(is_private && shape_equals(&load->tensor->shape, &output->shape) &&
                  index_get_axis(load->index[d]) == fused.tiling.axis[k]))
                return false;
    }
    return true;
}

// Returns the kernel axes along which a tile is independent of the other tiles at all iterations.
static Axes find_independent_axes(const Program *body, const Kernel *kernel) {
    Axes axes = 0;
    for (int k = 0; k < kernel->axis_count; k++) {
        bool is_independent = !size_depends_on(kernel->axes[k].extent, body->call->loop->region);
        FOR_EACH (fused, kernel->stages)
            is_independent &=
                !(fused.stage->reduction_axes & AXIS(fused.tiling.axis[k])) &&
                (kernel_owns_tensor(kernel, fused.stage->output) || is_private_to_tile(kernel, &fused, k));
        axes |= is_independent ? AXIS(k) : 0;
    }
    return axes;
}

static bool may_be_interchanged(const Program *body) {
    FOR_EACH (stage, body->stages)
        if (stage->kind == STAGE_LOOP)
            return false;
    return program_is_loop(body) && !body->host_ops.count && body->call->loop->condition_parameter == NO_CONDITION &&
           is_enabled(body->compiler, "interchange-loops");
}

static bool is_interchanged(const Program *body) {
    KernelList kernels = get_iterated_kernels(body);
    return may_be_interchanged(body) && kernels.count == 1 &&
           find_independent_axes(body, kernels.items[0]) == AXIS(kernels.items[0]->axis_count) - 1;
}

static void append_kernels(Compiler *c, KernelList *list, KernelList kernels) {
    FOR_EACH (kernel, kernels) {
        if (kernel_get_call(kernel))
            append_kernels(c, list, kernel_get_call(kernel)->program->kernels);
        else
            APPEND(c, *list, kernel);
    }
}

KernelList list_loop_kernels(const Program *body) {
    KernelList kernels = {0};
    append_kernels(body->compiler, &kernels, get_iterated_kernels(body));
    return kernels;
}

static bool can_run_in_one_launch(const Program *body) {
    KernelList kernels = list_loop_kernels(body);
    if (needs_host(body) || kernels.count > MAX_LOOP_KERNELS)
        return false;
    FOR_EACH (kernel, body->kernels)
        if (kernel_get_call(kernel) && !can_run_in_one_launch(kernel_get_call(kernel)->program))
            return false;
    FOR_EACH (kernel, kernels)
        if (!kernel_has_one_task(kernel) ||
            kernel->representative->thread_count != kernels.items[0]->representative->thread_count)
            return is_interchanged(body);
    return true;
}

// ---- Merging the body into one kernel

static int count_pairs(const AxisPairing *pairing) {
    int count = 0;
    for (int k = 0; k < MAX_RANK; k++)
        count += pairing->partner[k] != NO_AXIS;
    return count;
}

// Replaces `best` with a pairing that has more axes, from a dependence of a stage of `reader` on one of `writer`.
static void pair_by_dependences(const Kernel *a, const Kernel *b, const Kernel *writer, AxisPairing *best) {
    const Kernel *reader = writer == a ? b : a;
    FOR_EACH (fused, reader->stages) {
        FOR_EACH (dependence, fused.stage->dependences) {
            Stage *source = dependence.source;
            if (source->kernel != writer || !dependence.load)
                continue;
            bool is_value = dependence.kind == DEPENDS_ON_VALUE;
            const Tensor *tensor = is_value ? source->output : fused.stage->output;
            if (!shape_equals(&tensor->shape, &dependence.load->tensor->shape))
                continue;
            FusionEdge edge = {source, fused.stage, tensor, is_value ? source->store : dependence.load->index,
                               is_value ? dependence.load->index : fused.stage->store};
            AxisPairing pairing = pair_axes(a, b, &edge, false);
            *best = count_pairs(&pairing) > count_pairs(best) ? pairing : *best;
        }
    }
}

// For two kernels that have no dependence: pairs the axes of equal extent, in order.
static AxisPairing pair_by_extents(const Kernel *a, const Kernel *b) {
    AxisPairing pairing = create_empty_pairing();
    for (int k = 0, first = 0; k < a->axis_count; k++)
        for (int other = first; other < b->axis_count && pairing.partner[k] == NO_AXIS; other++)
            if (a->axes[k].extent == b->axes[other].extent) {
                pairing.partner[k] = (int8_t)other;
                first = other + 1;
            }
    return pairing;
}

static void claim_stages(Kernel *kernel) {
    FOR_EACH (fused, kernel->stages)
        fused.stage->kernel = kernel;
}

// Merges `merged` with another kernel, preferably one that has a dependence on it or from it.
static Kernel *merge_next_kernel(Program *body, const Kernel *merged) {
    const Kernel *next = NULL;
    AxisPairing pairing = create_empty_pairing();
    FOR_EACH (kernel, body->kernels) {
        if (kernel->stages.items[0].stage->kernel == merged || count_pairs(&pairing))
            continue;
        next = kernel;
        pair_by_dependences(merged, next, merged, &pairing);
        pair_by_dependences(merged, next, next, &pairing);
    }
    if (!count_pairs(&pairing))
        pairing = pair_by_extents(merged, next);
    Kernel *result = NEW(body->compiler, Kernel);
    merge_kernels(body->compiler, merged, next, &pairing, result);
    claim_stages(result);
    return result;
}

static Kernel *copy_kernel(const Program *body, const Kernel *kernel) {
    Kernel *copy = duplicate(body->compiler, kernel, 1, sizeof *kernel);
    copy->stages.items = duplicate(body->compiler, kernel->stages.items, kernel->stages.count, sizeof(FusedStage));
    copy->stages.capacity = copy->stages.count;
    return copy;
}

// Returns the body as one kernel that can be interchanged with the loop, or no kernels.
static KernelList create_interchanged_body(Program *body) {
    KernelList kernels = {0};
    if (!may_be_interchanged(body) || body->stages.count > MAX_INTERCHANGED_STAGES)
        return kernels;
    Kernel *merged = copy_kernel(body, body->kernels.items[0]);
    claim_stages(merged);
    while (merged->stages.count < body->stages.count && merged->axis_count > 0)
        merged = merge_next_kernel(body, merged);
    kernel_keep_axes(merged, find_independent_axes(body, merged));
    if (merged->axis_count > 0)
        APPEND(body->compiler, kernels, merged);
    return kernels;
}

// Whether the extent is never much more than its estimate, so that one task is enough at all run-time sizes.
static bool is_bounded_extent(Size extent) {
    return (double)size_interval(extent).max <= 2 * MAX(size_estimate(extent), 1);
}

// Returns the body's kernels with one task each, or no kernels.
static KernelList create_serial_body(const Program *body) {
    KernelList kernels = {0};
    FOR_EACH (kernel, body->kernels) {
        for (int k = 0; k < kernel->axis_count; k++)
            if (!is_bounded_extent(kernel->axes[k].extent))
                return (KernelList){0};
        APPEND(body->compiler, kernels, copy_kernel(body, kernel));
        kernel_keep_axes(LAST(kernels), 0);
    }
    return kernels;
}

static double estimate_loop_kernel(Program *body, KernelList kernels) {
    double cycles = kernels.count ? 0 : INFINITY;
    FOR_EACH (kernel, kernels) {
        kernel->is_in_loop_launch = true;
        if (kernel->stages.items[0].stage->kind != STAGE_LOOP)
            estimate_kernel(body, kernel);
        cycles += kernel->cycles;
    }
    return cycles;
}

static double estimate_host_loop(const Program *body) {
    int read_count = body->graph->computed_sizes.count + (body->call->loop->condition_parameter != NO_CONDITION);
    double cycles = read_count * body->backend->read_cycles;
    FOR_EACH (kernel, body->kernels)
        cycles += kernel->cycles;
    return cycles;
}

// A branch needs a launch of its own only to save the host a wait, or to be a part of a loop's.
static bool is_launch_candidate(const Program *body) {
    if (!body->call || needs_host(body))
        return false;
    bool waits = body->call->loop->condition_parameter != NO_CONDITION && body->backend->read_cycles > 0;
    return program_is_loop(body) || waits || is_launch_candidate(body->parent);
}

void fuse_loop_body(Program *body) {
    if (!body->kernels.count || !is_launch_candidate(body))
        return;
    KernelList candidates[] = {create_serial_body(body), create_interchanged_body(body)};
    double min_cycles = estimate_host_loop(body);
    for (int i = 0; i < COUNT_OF(candidates); i++) {
        double cycles = estimate_loop_kernel(body, candidates[i]);
        if (cycles < min_cycles) {
            body->kernels = candidates[i];
            min_cycles = cycles;
        }
    }
    for (int id = 0; id < body->kernels.count; id++) {
        body->kernels.items[id]->id = id;
        claim_stages(body->kernels.items[id]);
    }
}

bool should_run_in_one_launch(const Program *body) {
    return is_launch_candidate(body) && can_run_in_one_launch(body) && list_loop_kernels(body).count > 0;
}
