// The CPU's passes and hooks, and what they share. backend.c lists the passes in order.
#pragma once

#include "passes/schedule/schedule.h"

// Permutes the axes of the stages between convolutions, and of their tensors, so that channels are innermost.
void assign_cpu_layouts(Program *program);
void coalesce_reductions(Program *program);
void partition_scatters(Program *program);
// Gives each nest its schedule, and each scratch tensor its layout.
void vectorize_nests(Program *program, Kernel *kernel);
// Copies the operands and results whose layout doesn't match their nest's schedule.
void pack_operands(Program *program, Kernel *kernel);
// Whether `tensor` is a constant that may be packed at compile time. A fallback target only shares the others' copies.
bool can_pack_constant(const Program *program, const Tensor *tensor);
// Makes a reduction over a large matrix read it as a few long sequential streams.
void pad_global_strides(Program *program);
void pad_scratch_strides(Program *program, Kernel *kernel);
void interleave_rows(Program *program, Kernel *kernel);
// Returns the condition outside which every term of the nest's sums is 0, if all terms share it. Otherwise NULL.
const Expr *find_invariant_condition(const Nest *nest);
// Sizes the tiles, in terms of the run-time sizes.
void size_cpu_tiles(Program *program, Kernel *kernel);
// Makes one tile of a reduction axis whose tiles would all be in one task anyway.
void untile_serial_kernel(Program *program, Kernel *kernel);
// Adds software prefetches for the accesses that hardware prefetchers miss.
void inject_prefetches(Program *program, Kernel *kernel);
// In a kernel that makes several passes over rows, so that the passes that hit L1 can prefetch the next tile from L3.
void shrink_tiles_for_prefetch(const Program *program, Kernel *kernel);
// Applies a cheap map to the accumulators of the reduction before it.
void fuse_cpu_epilogues(Program *program, Kernel *kernel);
// Makes contractions prefetch what the nests around them will access.
void prefetch_tiles(Program *program, Kernel *kernel);

VariantList choose_cpu_small_variants(const Program *main_program);
Launch *lower_cpu_launch(Program *program, KernelList kernels);
Launch *lower_cpu_loop_launch(const LoopCall *call);
extern const struct HostHooks cpu_host_hooks;

static inline bool stride_is(Size stride, int64_t value) { // false if `stride` is NULL
    return stride && size_is(stride, value);
}

// The panels of a packed bf16 constant are distributed over so many streams: see Layout.stream_count.
enum { CONSTANT_STREAMS = 4, CONSTANT_STREAM_COLUMNS = 16 };

// Whether `expr` widens a constant of bf16. A contraction does that in registers, so that it reads half the bytes.
static inline bool is_widened_constant(const Program *program, const Expr *expr) {
    const Expr *load = expr->kind == EXPR_OP && expr->op == OP_CAST ? expr->operands[0] : NULL;
    return load && load->kind == EXPR_LOAD && load->dtype == DTYPE_BF16 && expr->dtype == DTYPE_F32 &&
           load->tensor->memory.kind == MEMORY_CONSTANT && is_enabled(program->compiler, "widen-in-registers");
}

// The points that one iteration of the loop along `axis` covers.
static inline int get_loop_step(const Schedule *schedule, int axis) {
    int vector_step = schedule->lanes * schedule->vector_count;
    return axis == schedule->unroll_axis ? schedule->unroll_factor : axis == schedule->vector_axis ? vector_step : 1;
}

// ---- cost.c

void estimate_cpu_kernel(const Program *program, Kernel *kernel);
// Sets `tile` to the kernel's estimated one, halved where that costs least until there are `min_tile_count` tiles.
void subdivide_tile(const Program *program, const Kernel *kernel, double min_tile_count, double *tile);
// The cost factor for idle workers, if tiles are multiples of `block_size` along the kernel's axis `k`.
double estimate_imbalance(const Kernel *kernel, int k, int block_size);
// Weights that every call updates stay in their workers' caches if all contractions partition them by rows. For a
// `load` of such weights, returns the kernel's axes that tile those rows, or AXIS(MAX_RANK) if none does. Otherwise
// returns 0.
Axes get_affinity_axes(const Program *program, const FusedStage *fused, const Expr *load);
// The number of tiles that read the same values of an expression that varies along `varying_axes`.
double estimate_tile_reuse(const Kernel *kernel, const Nest *nest, Axes varying_axes);
// The iterations of the parallel loops inside the one along `axis`, in one tile.
double estimate_panel_passes(const Kernel *kernel, const Nest *nest, int axis);
double estimate_nest_cycles(const Kernel *kernel, const Nest *nest); // for one tile
int find_next_tile_axis(const Kernel *kernel);                       // along which one tile follows another, or NO_AXIS
bool can_prefetch_in_contraction(const Nest *nest);
bool has_direct_address(const Program *program, const Tensor *tensor, const Size *index);
bool is_accessed_by_other_nest(const Program *program, const Kernel *kernel, const Nest *nest, const Tensor *tensor);

// ---- blocking.c and loop_order.c

typedef struct RegisterBlock {
    Schedule schedule;
    double cycles; // for one tile of the estimated size, if every access were contiguous
} RegisterBlock;

// The best register block for `vector_axis`, which may be NO_AXIS.
RegisterBlock choose_register_block(const Program *program, const Kernel *kernel, const Nest *nest, int vector_axis);
// Vectorizes each nest that has no schedule along the axis in which its target is contiguous.
void schedule_copy_nests(Program *program, Kernel *kernel);
void order_loops(const Program *program, const Kernel *kernel, const Nest *nest, Schedule *schedule);
// Whether a vector at `stride` can be read with contiguous loads, and at most a few shuffles.
bool is_dense_stride(Size stride);
// Whether the kernel's convolutions have their channels innermost: by the `layouts` pass, or as Winograd's tiles do.
bool has_inner_channels(const Program *program, const Kernel *kernel);
// Whether the block unrolls all of a short axis, such as the 3 of an [N, 3] tensor.
bool is_interleaved_block(const Nest *nest, const Schedule *schedule);
// Whether the statement's target interleaves the iterations of such a block along the vector axis.
bool is_interleaved_store(const Program *program, const Kernel *kernel, const Nest *nest, const Schedule *schedule,
                          const Statement *statement);
// The axis, other than `vector_axis`, along which `load` is contiguous, for a transpose in registers. Or NO_AXIS.
int find_contiguous_axis(const Program *program, const Kernel *kernel, const Nest *nest, const Expr *load,
                         int vector_axis);
