// Lowers a launch to a function that finds the block's kernel, tiles and scratch, and runs the nests on each tile with
// barriers between them.
#include "passes/gpu/lower/lower.h"
#include "passes/loops/loops.h"
#include "passes/lower/region.h"

enum { MAX_GLOBAL_SCRATCH_BLOCKS = 2 * SM_COUNT }; // an estimate that fills the GPU and bounds the workspace

void emit_barrier(Builder *b) {
    emit_call_c(b, "__syncthreads", TYPE_VOID, 0, NULL);
}

static void emit_return_if_nonzero(Builder *b, Inst *value) {
    Inst *branch = begin_if(b, emit_cast(b, value, DTYPE_BOOL));
    emit_return(b, NULL);
    end_if(b, branch);
}

// ---- Scratch

// Returns the workspace slot for scratch. All of a plan's kernels share it, since nothing in it outlives a kernel.
static Memory reserve_global_scratch(Program *program, Size bytes) {
    program = program_get_root(program);
    SizeList *slots = &program->plan->slots;
    if (!program->has_global_scratch_slot)
        APPEND(program->graph->compiler, *slots, bytes);
    program->has_global_scratch_slot = true;
    LAST(*slots) = size_max(LAST(*slots), bytes);
    return (Memory){.kind = MEMORY_WORKSPACE, .index = slots->count - 1};
}

// One kernel's part of a launch.
typedef struct LaunchSegment {
    const Kernel *kernel;
    Size task_count, block_count;
    Size uses_global_scratch; // 1 or 0
    Inst *global_scratch;     // NULL if scratch always fits shared memory
} LaunchSegment;
typedef LIST(LaunchSegment) LaunchSegmentList;

// Scratch follows the buffer in shared memory. At sizes where it does not fit, each block has a part of a workspace
// slot instead, and at most MAX_GLOBAL_SCRATCH_BLOCKS blocks loop over the tasks.
static LaunchSegment create_segment(KernelLowering *k, const Kernel *kernel) {
    Program *program = k->program;
    enter_kernel(k, kernel);
    Size tasks = count_tasks(program, k->kernel), zero = program_constant(program, 0);
    int buffer_bytes = get_buffer_bytes(k->kernel);
    Size bytes = k->kernel->scratch_bytes;
    if (k->kernel->max_scratch_bytes)
        bytes = size_min(bytes, program_constant(program, k->kernel->max_scratch_bytes));
    Size excess = size_plus(bytes, buffer_bytes - TDSL_CUDA_SHARED_BYTES);
    Size is_global =
        program_define(program, "global_scratch", size_min(size_max(excess, zero), program_constant(program, 1)));
    Size blocks = size_min(tasks, program_constant(program, MAX_GLOBAL_SCRATCH_BLOCKS));
    LaunchSegment segment = {kernel, tasks, size_add(tasks, size_mul(is_global, size_sub(blocks, tasks))), is_global,
                             NULL};
    Size shared_bytes = size_plus(size_sub(bytes, size_mul(is_global, bytes)), buffer_bytes);
    k->launch->shared_bytes = k->launch->shared_bytes ? size_max(k->launch->shared_bytes, shared_bytes) : shared_bytes;
    if (!size_is(is_global, 0))
        segment.global_scratch =
            get_memory_argument(k, reserve_global_scratch(program, size_mul(is_global, size_mul(blocks, bytes))));
    return segment;
}

// ---- Tiles

// The greatest power of two, up to MAX_THREAD_LANES, that provably divides `a` and `b`.
static Size get_common_alignment(const Program *program, Size a, Size b) {
    int64_t alignment = MAX_THREAD_LANES;
    while (!size_is_multiple(a, alignment) || !size_is_multiple(b, alignment))
        alignment /= 2;
    return program_constant(program, alignment);
}

void enter_tile(KernelLowering *k, int a, Inst *tile) {
    const TileAxis *axis = &k->kernel->axes[a];
    Size alignment = get_common_alignment(k->program, axis->max_tile_size, axis->max_tile_size);
    Size zero = program_constant(k->program, 0);
    Inst *first = emit_binary(&k->builder, OP_MUL, tile, emit_kernel_size(k, size_div(axis->max_tile_size, alignment)));
    int64_t max_first = MIN(size_interval(axis->extent).max, SIZE_LIMIT) / alignment->constant;
    k->starts[a] = size_mul(bind_new_symbol(k, first, (Interval){0, max_first}), alignment);
    if (size_is_divisible(axis->extent, axis->max_tile_size) && !axis->extent->is_computed &&
        (axis->has_no_empty_tile || size_less(zero, axis->extent))) {
        k->lengths[a] = axis->max_tile_size;
        return;
    }
    alignment = get_common_alignment(k->program, axis->max_tile_size, axis->extent);
    Size remaining = size_max(size_div(size_sub(axis->extent, k->starts[a]), alignment), zero);
    Size max_length = size_div(axis->max_tile_size, alignment);
    Inst *length = emit_kernel_size(k, size_min(remaining, max_length));
    k->lengths[a] = size_mul(bind_new_symbol(k, length, (Interval){0, size_interval(max_length).max}), alignment);
}

// The loop covers only the reduction tiles that are within the loop bounds of some nest in it.
static Inst *begin_reduction_tile_loop(KernelLowering *k, const LoopNode *node) {
    const TileAxis *axis = &k->kernel->axes[node->axis];
    k->starts[node->axis] = program_constant(k->program, 0);
    k->lengths[node->axis] = axis->extent;
    LoopRange bounds = {0};
    FOR_EACH (nest, k->kernel->nests) {
        if (nest_find_ancestor(nest, LOOP_REDUCTION_TILES) != node || nest->tiling.axis[node->axis] == NO_AXIS)
            continue;
        LoopRange range = get_tile_origin((BlockLowering *)k, nest).n.ranges[nest->tiling.axis[node->axis]];
        bounds = bounds.end ? (LoopRange){size_min(bounds.start, range.start), size_max(bounds.end, range.end)} : range;
    }
    Inst *start = emit_kernel_size(k, size_div(bounds.start, axis->max_tile_size));
    return begin_loop(&k->builder, start, emit_kernel_size(k, size_ceil_div(bounds.end, axis->max_tile_size)),
                      emit_i64(&k->builder, 1));
}

// A chunk is every `chunk_count`th tile.
static Inst *begin_tile_loop(KernelLowering *k, const LoopNode *node) {
    const TileAxis *axis = &k->kernel->axes[node->axis];
    Inst *loop = NULL;
    if (node->kind == LOOP_REDUCTION_TILES) {
        loop = begin_reduction_tile_loop(k, node);
    } else if (axis->chunk_count != axis->tile_count) {
        Inst *first = emit_kernel_size(k, axis->chunk), *end = emit_kernel_size(k, axis->tile_count);
        loop = begin_loop(&k->builder, first, end, emit_kernel_size(k, axis->chunk_count));
    }
    enter_tile(k, node->axis, loop ? loop : emit_kernel_size(k, axis->chunk));
    return loop;
}

Inst *emit_is_last_tile(BlockLowering *block, const Nest *nest) {
    int a = get_last_axis(get_accumulated_axes(nest));
    const TileAxis *axis = &block->k.kernel->axes[a];
    Size limit = size_mul(size_sub(axis->tile_count, axis->chunk_count), axis->max_tile_size);
    return emit_binary(block->b, OP_LE, emit_kernel_size(&block->k, limit),
                       emit_kernel_size(&block->k, block->k.starts[a]));
}

// A tile of a chained scan waits for earlier tiles, which must have started, so blocks take tasks in order of arrival.
static Inst *emit_task_index(BlockLowering *block, Inst *task) {
    FOR_EACH (nest, block->k.kernel->nests)
        if (nest->scan_states)
            return CALL_DEVICE(block->b, "take_ticket", TYPE_I64, emit_tensor_address(&block->k, nest->scan_states),
                               block->buffer);
    return task;
}

static void lower_task(KernelLowering *k, Inst *task) {
    Builder *b = &k->builder;
    task = emit_task_index((BlockLowering *)k, task);
    for (int a = k->kernel->axis_count - 1; a >= 0; a--) {
        const TileAxis *axis = &k->kernel->axes[a];
        if (size_is_constant(axis->chunk))
            continue;
        Inst *chunk = a ? delinearize_index(b, &task, emit_kernel_size(k, axis->chunk_count)) : task;
        bind_symbol(b, axis->chunk, emit_cast(b, chunk, DTYPE_I64));
    }
    lower_loop_tree(k, k->kernel->root);
}

// `index` is relative to the segment's first block.
static void lower_segment(BlockLowering *block, const LaunchSegment *segment, Inst *index) {
    KernelLowering *k = &block->k;
    Builder *b = block->b;
    enter_kernel(k, segment->kernel);
    k->scratch = emit_address(b, block->buffer, emit_i64(b, get_buffer_bytes(k->kernel)), 1);
    if (segment->global_scratch) {
        Inst *offset = emit_binary(b, OP_MUL, index, emit_kernel_size(k, k->kernel->scratch_bytes));
        Inst *address = emit_address(b, segment->global_scratch, offset, 1);
        Inst *is_global = emit_cast(b, emit_kernel_size(k, segment->uses_global_scratch), DTYPE_BOOL);
        k->scratch = emit_select(b, is_global, address, k->scratch);
    }
    if (!segment->global_scratch || kernel_has_one_task(segment->kernel)) {
        lower_task(k, emit_cast(b, index, DTYPE_I32));
        return;
    }
    Inst *block_count = emit_call_c(b, "get_block_count", TYPE_I64, 0, NULL);
    Inst *task = begin_loop(b, index, emit_kernel_size(k, segment->task_count), block_count);
    lower_task(k, task);
    emit_barrier(b);
    end_loop(b, task);
}

// ---- Checks

// Creates the segments of the kernels that compute the checks' messages, which adds their arguments to the launch.
static void add_message_segments(BlockLowering *block, PendingHostOpList ops_after) {
    FOR_EACH (pending, ops_after) {
        for (int i = 0; pending.message_program && i < pending.message_program->kernels.count; i++) {
            const Kernel *kernel = pending.message_program->kernels.items[i];
            kernel->representative->thread_count = block->b->function->thread_count;
            LaunchSegment segment = create_segment(&block->k, kernel);
            MAP_PUT(block->b->compiler, &block->segments, kernel, CLONE(block->b->compiler, segment));
        }
    }
}

// Only single-block kernels have checks, since a check's condition is a single bool.
static void emit_checks(BlockLowering *block, PendingHostOpList ops_after) {
    Builder *b = block->b;
    FOR_EACH (pending, ops_after) {
        if (pending.op.kind != HOST_CHECK)
            continue;
        emit_barrier(b);
        Inst *condition = emit_load(b, TYPE_MASK, get_memory_argument(&block->k, pending.tensor->memory), NULL);
        Inst *branch = begin_if(b, emit_unary(b, OP_NOT, condition));
        FOR_EACH (kernel, pending.message_program->kernels) {
            lower_segment(block, MAP_GET(&block->segments, kernel), emit_i64(b, 0));
            emit_barrier(b);
        }
        emit_return_if_nonzero(b, emit_call_c(b, "get_thread_index", TYPE_I64, 0, NULL));
        emit_fault(&block->k, block->fault, &pending);
        end_if(b, branch);
    }
}

// ---- Launches

// Runs the single-block kernels sequentially in block 0. Returns false if there is none.
static bool lower_first_block(BlockLowering *block, LaunchSegmentList segments) {
    Builder *b = block->b;
    Inst *branch = NULL, *zero = emit_i64(b, 0);
    FOR_EACH (segment, segments) {
        if (!kernel_has_one_task(segment.kernel))
            continue;
        if (branch)
            emit_barrier(b);
        else
            branch = begin_if(b, emit_binary(b, OP_EQ, emit_call_c(b, "get_block_index", TYPE_I64, 0, NULL), zero));
        lower_segment(block, &segment, zero);
        emit_checks(block, segment.kernel->ops_after);
    }
    if (branch)
        end_if(b, branch);
    return branch;
}

// Gives the other kernels consecutive blocks from index `first`, and returns the launch's block count.
static Size lower_other_blocks(BlockLowering *block, LaunchSegmentList segments, Size first) {
    Builder *b = block->b;
    Inst *index = emit_call_c(b, "get_block_index", TYPE_I64, 0, NULL);
    FOR_EACH (segment, segments) {
        if (kernel_has_one_task(segment.kernel))
            continue;
        Inst *local_index = emit_binary(b, OP_SUB, index, emit_kernel_size(&block->k, first)), *branch = NULL;
        if (segments.count > 1) {
            Inst *is_past_start = emit_binary(b, OP_LE, emit_i64(b, 0), local_index);
            Inst *is_before_end = emit_binary(b, OP_LT, local_index, emit_kernel_size(&block->k, segment.block_count));
            branch = begin_if(b, emit_mask_and(b, is_past_start, is_before_end));
        }
        lower_segment(block, &segment, local_index);
        if (branch)
            end_if(b, branch);
        first = size_add(first, segment.block_count);
    }
    return first;
}

static void lower_task_in_loop(KernelLowering *k, const Kernel *kernel) {
    BlockLowering *block = (BlockLowering *)k;
    Inst *index = kernel_has_one_task(kernel) ? emit_i64(block->b, 0)
                                              : emit_call_c(block->b, "get_block_index", TYPE_I64, 0, NULL);
    lower_segment(block, MAP_GET(&block->segments, kernel), index);
    emit_checks(block, kernel->ops_after);
}

static const LoweringHooks hooks = {begin_tile_loop, lower_gpu_nest, NULL, emit_barrier, lower_task_in_loop};

// The next launch's blocks take whichever SMs have room when they start. If a long launch let them start early, they
// could share a few SMs and leave others idle, which would cost more than the latency that it hides.
static void emit_launch_dependency(Builder *b, KernelList kernels) {
    double cycles = 0;
    FOR_EACH (kernel, kernels)
        cycles += kernel->cycles - LAUNCH_CYCLES;
    emit_call_c(b, "wait_for_previous_kernel", TYPE_VOID, 0, NULL);
    if (cycles <= MAX_OVERLAPPED_CYCLES && is_enabled(b->compiler, "overlap-launches"))
        emit_call_c(b, "launch_next_kernel", TYPE_VOID, 0, NULL);
}

// Declares the arguments for `kernels`, and returns their segments.
static LaunchSegmentList begin_function(BlockLowering *block, KernelList kernels) {
    Builder *b = block->b;
    b->function->thread_count = kernels.items[0]->representative->thread_count;
    block->fault = get_memory_argument(&block->k, (Memory){.kind = MEMORY_FAULT});
    LaunchSegmentList segments = {0};
    FOR_EACH (kernel, kernels) {
        APPEND(b->compiler, segments, create_segment(&block->k, kernel));
        MAP_PUT(b->compiler, &block->segments, kernel, CLONE(b->compiler, LAST(segments)));
        add_message_segments(block, kernel->ops_after);
    }
    emit_launch_dependency(b, kernels);
    emit_return_if_nonzero(b, emit_load(b, TYPE_I64, block->fault, NULL));
    block->buffer = emit_call_c(b, "get_shared_memory", TYPE_POINTER, 0, NULL);
    return segments;
}

// If TMA can feed `kernel`, emits its body for sm_90a, and returns the branch, open for that of other architectures.
static Inst *lower_tma_branch(BlockLowering *block, const Kernel *kernel) {
    Builder *b = block->b;
    const TmaContraction *tma = match_tma_contraction(block->k.program, kernel->representative);
    if (!tma)
        return NULL;
    b->function->has_tma_branch = true;
    Inst *branch = begin_if(b, emit_call_c(b, SM_90A_CONDITION, TYPE_MASK, 0, NULL));
    lower_tma_contraction(block, tma);
    begin_else(b, branch);
    return branch;
}

Launch *lower_gpu_launch(Program *program, KernelList kernels) {
    BlockLowering block = {begin_launch(program, &hooks, kernels), .b = &block.k.builder};
    LaunchSegmentList segments = begin_function(&block, kernels);
    Inst *tma_branch = kernels.count == 1 ? lower_tma_branch(&block, kernels.items[0]) : NULL;
    Size first = program_constant(program, lower_first_block(&block, segments));
    block.k.launch->task_count = lower_other_blocks(&block, segments, first);
    if (tma_branch)
        end_if(block.b, tma_branch);
    simplify_by_ranges(block.b->compiler, block.k.launch);
    return block.k.launch;
}

Launch *lower_gpu_loop_launch(const LoopCall *call) {
    KernelList kernels = list_loop_kernels(call->program);
    BlockLowering block = {begin_loop_launch(call, &hooks, kernels), .b = &block.k.builder};
    block.k.launch->task_count = begin_function(&block, kernels).items[0].block_count;
    add_condition_arguments(&block.k, call);
    lower_loop_call(&block.k, call);
    simplify_by_ranges(block.b->compiler, block.k.launch);
    return block.k.launch;
}
