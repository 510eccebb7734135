// The CPU's passes, in order, and its hooks.
#include "passes/cpu/backend.h"

#include "passes/cpu/schedule.h"

static const Pass passes[] = {
    {"inline", build_stages, false},
    {"layouts", assign_cpu_layouts, .is_optional = true},
    {"coalesce-reductions", coalesce_reductions, .is_optional = true},
    {"partition-scatters", partition_scatters, .is_optional = true},
    {"stages", order_stages, false},
    {"fuse", fuse_kernels, false},
    {"recompute", recompute_tensors, .is_optional = true},
    {"fuse-loop", fuse_loop_body, .is_optional = true},
    {"pad-strides", pad_global_strides, .is_optional = true},
    {"schedule", schedule_kernels, false},
    {"hoist", hoist_kernels, false},
    {"double-buffer", double_buffer_variables, .is_optional = true},
    {"memory", allocate_workspace, false},
    {"loops", lower_to_loops, false},
    {0},
};

static const KernelPass kernel_passes[] = {
    {"untile-serial-kernels", untile_serial_kernel, .is_optional = true},
    {"nests", form_nests, false},
    {"bound-loops", bound_masked_loops, .is_optional = true},
    {"vectorize", vectorize_nests, false},
    {"pack", pack_operands, false},
    {"interleave-rows", interleave_rows, .is_optional = true},
    {"tile", size_cpu_tiles, false},
    {"split-reductions", split_reductions, false},
    {"prefetch", inject_prefetches, .is_optional = true},
    {"pad-strides", pad_scratch_strides, .is_optional = true},
    {"fuse-epilogues", fuse_cpu_epilogues, .is_optional = true},
    {"prefetch-tiles", prefetch_tiles, .is_optional = true},
    {"scratch", allocate_scratch, false},
    {0},
};

static bool needs_initializer(const Nest *nest) {
    (void)nest;
    return true;
}

const Backend cpu_backend = {
    .passes = passes,
    .kernel_passes = kernel_passes,
    .message_kernel_passes = kernel_passes,
    .task_description = "on one thread",
    .choose_small_variants = choose_cpu_small_variants,
    .has_fast_paths = true,
    .estimate_kernel = estimate_cpu_kernel,
    .max_fused_stages = 96,
    .has_serial_scans = true,
    .partial_row_alignment = 4096, // one page: hardware prefetch runs to the page's end, which causes false sharing
    .needs_initializer = needs_initializer,
    .schedule_nests = schedule_copy_nests,
    .lower_launch = lower_cpu_launch,
    .lower_loop_launch = lower_cpu_loop_launch,
    .host = &cpu_host_hooks,
};
