// Merges consecutive kernels into one launch, which costs more than a small kernel's work. Single-block kernels run
// sequentially in block 0. Each other kernel has its own blocks, so it must be independent of the rest of the launch.
#include "passes/gpu/schedule.h"

// The first bounds a launch's parameters and code size. The others are estimates.
enum { MAX_LAUNCH_ACCESSES = 128, SHORT_KERNEL_CYCLES = 3 * LAUNCH_CYCLES, SMALL_SCRATCH_BYTES = 1024 };

// A kernel as a candidate for a merged launch.
typedef struct LaunchCandidate {
    Kernel *kernel;
    int access_count;
    int check_sequence; // the greatest `sequence` of the checks on its outputs
    bool has_check;
    bool has_parallel_undo_log; // a failed check undoes one of its writes, which several blocks do
    bool uses_tensor_cores;     // so it may be fed by TMA, which needs a launch of its own
    bool has_low_resource_use;  // few registers, and almost no shared memory
} LaunchCandidate;

static bool writes_tensor(const Kernel *kernel, const Tensor *tensor) {
    FOR_EACH (operand, kernel->operands)
        if (operand.is_written && tensors_share_memory(operand.tensor, tensor))
            return true;
    return false;
}

static LaunchCandidate describe_candidate(const Program *program, Kernel *kernel) {
    LaunchCandidate candidate = {kernel, .has_low_resource_use = !kernel_has_mma(kernel->representative)};
    Size scratch_bytes = kernel->representative->scratch_bytes; // NULL for a loop
    candidate.has_low_resource_use &= !scratch_bytes || size_estimate(scratch_bytes) <= SMALL_SCRATCH_BYTES;
    FOR_EACH (nest, kernel->representative->nests) {
        MmaTile mma;
        candidate.uses_tensor_cores |= match_nest_mma(kernel->representative, nest, &mma) && uses_tensor_cores(&mma);
        candidate.access_count += collect_loads(program, nest->exprs).count + nest->statements.count;
        candidate.has_low_resource_use &= !nest->register_tile;
    }
    FOR_EACH (pending, program->host_ops) {
        if (pending.op.kind == HOST_CHECK && writes_tensor(kernel, pending.tensor)) {
            candidate.check_sequence = MAX(candidate.check_sequence, pending.sequence);
            candidate.has_check = true;
        }
    }
    FOR_EACH (fused, kernel->stages)
        candidate.has_parallel_undo_log |= fused.stage->undo && !kernel_has_one_task(kernel);
    return candidate;
}

static bool depends_on(const Kernel *later, const Kernel *earlier) {
    FOR_EACH (operand, later->operands)
        if (writes_tensor(earlier, operand.tensor))
            return true;
    FOR_EACH (operand, earlier->operands)
        if (writes_tensor(later, operand.tensor))
            return true;
    FOR_EACH (fused, later->stages)
        FOR_EACH (dependence, fused.stage->dependences)
            if (dependence.kind == DEPENDS_ON_HOST && writes_tensor(earlier, dependence.source->output))
                return true;
    return false;
}

// Every block of a launch reserves the maximum of its kernels' registers and shared memory.
static bool would_limit_occupancy(const LaunchCandidate *candidate, const LaunchCandidate *other) {
    bool is_other_short = other->kernel->cycles <= SHORT_KERNEL_CYCLES;
    if (candidate->has_low_resource_use)
        return false;
    if (kernel_has_one_task(candidate->kernel))
        return !kernel_has_one_task(other->kernel) && !is_other_short;
    return !is_other_short || candidate->uses_tensor_cores || candidate->kernel->cycles > MAX_OVERLAPPED_CYCLES;
}

// The host reads a computed size, and does a print that precedes a check, between two launches. A check can't
// undo a write that other blocks are still doing.
static bool can_merge(const Program *program, const LaunchCandidate *earlier, const LaunchCandidate *later) {
    FOR_EACH (pending, program->host_ops)
        if ((pending.op.kind == HOST_READ_SIZE || pending.sequence < later->check_sequence) && pending.tensor &&
            writes_tensor(earlier->kernel, pending.tensor))
            return false;
    if ((earlier->has_parallel_undo_log && later->has_check) || (later->has_parallel_undo_log && earlier->has_check))
        return false;
    if (kernel_get_call(earlier->kernel) || kernel_get_call(later->kernel) ||
        later->kernel->id == program->hoisted_kernel_count)
        return false;
    return earlier->kernel->representative->thread_count == later->kernel->representative->thread_count &&
           !would_limit_occupancy(earlier, later) && !would_limit_occupancy(later, earlier) &&
           ((kernel_has_one_task(earlier->kernel) && kernel_has_one_task(later->kernel)) ||
            !depends_on(later->kernel, earlier->kernel));
}

void merge_launches(Program *program) {
    LIST(LaunchCandidate) launch = {0};
    int access_count = 0;
    FOR_EACH (kernel, program->kernels) {
        LaunchCandidate next = describe_candidate(program, kernel);
        bool is_mergeable = access_count + next.access_count <= MAX_LAUNCH_ACCESSES;
        for (int i = 0; i < launch.count && is_mergeable; i++)
            is_mergeable = can_merge(program, &launch.items[i], &next);
        if (!is_mergeable)
            launch.count = access_count = 0;
        FOR_EACH (candidate, launch)
            candidate.kernel->merged_launch_count++;
        APPEND(program->compiler, launch, next);
        access_count += next.access_count;
    }
}
