// The software-pipelined main loop of an MMA nest. It has one barrier in each iteration.
#include "passes/gpu/lower/mma.h"

static Inst *emit_stage_address(Builder *b, Inst *stages, int stage_bytes, int stage_count, Inst *step) {
    Inst *index = emit_cast(b, step, DTYPE_I32);
    index = delinearize_index(b, &index, emit_i64(b, stage_count));
    return emit_address(b, stages, emit_cast(b, index, DTYPE_I64), stage_bytes);
}

Pipeline begin_pipeline(BlockLowering *block, const MmaTile *mma, const LinearizedRange *range, int step, Inst *stages,
                        int stage_bytes) {
    Builder *b = block->b;
    int distance = mma->stage_count - 1;
    Inst *step_count =
        emit_kernel_size(&block->k, size_ceil_div(range->count, size_constant(range->count->pool, step)));
    Inst *loop = begin_loop(b, emit_i64(b, 0), emit_add(b, step_count, emit_i64(b, distance)), emit_i64(b, 1));
    int64_t max_count = MIN(size_interval(range->max_count).max, SIZE_LIMIT);
    return (Pipeline){
        block,
        mma,
        loop,
        .fetched = {.first = emit_scale(b, loop, step), .limit = max_count + (int64_t)mma->stage_count * step},
        .multiplied = {.first = emit_scale(b, emit_add(b, loop, emit_i64(b, -distance)), step),
                       .limit = (max_count + step - 1) / step * step},
        .fetched_stage = emit_stage_address(b, stages, stage_bytes, mma->stage_count, loop),
        .multiplied_stage =
            emit_stage_address(b, stages, stage_bytes, mma->stage_count, emit_add(b, loop, emit_i64(b, 1))),
        .is_fetching = emit_binary(b, OP_LT, loop, step_count),
        .is_multiplying = emit_binary(b, OP_LE, emit_i64(b, distance), loop),
    };
}

// Each iteration commits a group, even an empty one, so the wait completes the step that the next one multiplies.
void end_pipeline(const Pipeline *pipeline, bool has_async_copies) {
    Builder *b = pipeline->block->b;
    if (has_async_copies) {
        emit_call_c(b, "commit_copies", TYPE_VOID, 0, NULL);
        emit_call_c(b, format(b->compiler, "wait_for_copies<%d>", pipeline->mma->stage_count - 2), TYPE_VOID, 0, NULL);
    }
    if (uses_tensor_cores(pipeline->mma))
        emit_call_c(b, "fence_async_proxy", TYPE_VOID, 0, NULL);
    emit_barrier(b);
    end_loop(b, pipeline->loop);
}
