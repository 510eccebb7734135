// The GPU's passes, in order, and its hooks.
#include "passes/gpu/backend.h"

#include "passes/gpu/chain.h"

// The H100 parameters that the shared passes read. `spare_issue_slots` is an estimate: recomputing an exponential is
// cheaper than loading it.
const Target gpu_target = {
    .name = "cuda",
    .vector_bytes = 64,
    .has_fma = true,
    .has_math_library = true,
    .has_masks = true,
    .has_zero_filling_copies = true,
    .distributes_stacks = true,
    .l3_bytes = 48 << 20,
    .spare_issue_slots = 20,
};

static const Pass passes[] = {
    {"inline", build_stages, false},
    {"layouts", assign_gpu_layouts, .is_optional = true},
    {"pack-operands", pack_mma_operands, .is_optional = true},
    {"parallelize-scatters", parallelize_scatters, .is_optional = true},
    {"split-sorts", split_sorts, .is_optional = true},
    {"mark-superlinear", mark_superlinear_tensors, .is_optional = true},
    {"chain-scans", chain_scans, .is_optional = true},
    {"stages", order_stages, false},
    {"narrow-operands", narrow_operands, .is_optional = true},
    {"reuse-activations", reuse_activations, .is_optional = true},
    {"round-products", round_products, .is_optional = true},
    {"separate-chains", separate_chains, .is_optional = true},
    {"fuse", fuse_kernels, false},
    {"recompute", recompute_tensors, .is_optional = true},
    {"fuse-loop", fuse_loop_body, .is_optional = true},
    {"schedule", schedule_kernels, false},
    {"hoist", hoist_kernels, false},
    {"merge-launches", merge_launches, .is_optional = true},
    {"memory", allocate_workspace, false},
    {"loops", lower_to_loops, false},
    {0},
};

static const KernelPass kernel_passes[] = {
    {"untile-columns", untile_chain_columns, .is_optional = true},
    {"nests", form_nests, false},
    {"bound-loops", bound_masked_loops, .is_optional = true},
    {"sort-in-shared", sort_in_shared_memory, false},
    {"chain-contractions", fuse_contraction_chain, .is_optional = true},
    {"tile-reductions", tile_reductions, .is_optional = true},
    {"fuse-epilogues", fuse_epilogues, .is_optional = true},
    {"map-to-threads", map_to_threads, false},
    {"transpose-in-shared", transpose_in_shared_memory, .is_optional = true},
    {"resident-operands", make_operands_resident, .is_optional = true},
    {"tile", size_gpu_tiles, false},
    {"register-tiles", tile_registers, .is_optional = true},
    {"scan-states", allocate_scan_states, false},
    {"pad-shared", pad_shared_memory, false},
    {"cache-rows", cache_rows, .is_optional = true},
    {"split-reductions", split_reductions, false},
    {"scratch", allocate_scratch, false},
    {0},
};

// A message's kernel runs in its check's block, so it must need few registers and no buffer.
static const KernelPass message_kernel_passes[] = {
    {"nests", form_nests, false},
    {"sort-in-shared", sort_in_shared_memory, false},
    {"map-to-threads", map_to_threads, false},
    {"scratch", allocate_scratch, false},
    {0},
};

// A block's first tile initializes the target, unless a loop bound or a reduction tile skips part of it.
bool needs_gpu_initializer(const Nest *nest) {
    return get_accumulated_axes(nest) && (nest->loop_bounds.count || nest_find_ancestor(nest, LOOP_REDUCTION_TILES));
}

const Backend gpu_backend = {
    .passes = passes,
    .kernel_passes = kernel_passes,
    .message_kernel_passes = message_kernel_passes,
    .task_description = "in one block",
    .choose_main_variant = choose_gpu_main_variant,
    .choose_small_variants = choose_gpu_small_variants,
    .estimate_kernel = estimate_gpu_kernel,
    .max_fused_stages = 48,
    .always_recomputes_superlinear = true,
    .read_cycles = 5 * LAUNCH_CYCLES, // an estimate
    .has_strided_stores = true,
    .fuses_combines = true,
    .needs_initializer = needs_gpu_initializer,
    .schedule_nests = map_to_threads,
    .lower_launch = lower_gpu_launch,
    .lower_loop_launch = lower_gpu_loop_launch,
    .checks_in_kernels = true,
    .host = &gpu_host_hooks,
};
