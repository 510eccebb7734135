// Array padding against cache conflicts. An unrolled stack accesses up to MAX_STACKED_ITEMS rows at once, and if their
// stride is a large power of two, they compete for the few ways of one L1 set. Such a stride grows by one cache line.
//
// The pass runs twice: a global tensor's layout must be final before any kernel is scheduled, and a scratch tensor's
// strides are known only after tiling.
#include "passes/cpu/schedule.h"

enum { CONFLICT_STRIDE_BYTES = 1024 }; // empirical: 32 such rows fill their sets of an 8-way cache of 32 KB
enum { MAX_UNPADDED_ROWS = 8 };        // the ways of a set

// Run-time sizes are often powers of two.
static bool is_conflicting_stride(const Program *program, const Tensor *tensor, Size stride) {
    if (!size_is_constant(stride) && size_estimate(stride) * dtype_bytes(tensor->dtype) >= CONFLICT_STRIDE_BYTES)
        return is_enabled(program->compiler, "pad-dynamic-strides");
    return size_is_multiple(stride, CONFLICT_STRIDE_BYTES / dtype_bytes(tensor->dtype));
}

// ---- Scratch tensors

// Whether the access relies on `axis` being contiguous with the axes inside it.
static bool crosses_axis(const Nest *nest, const Tensor *tensor, const Size *index, int axis) {
    Axes outer = 0, inner = 0, vector = schedule_vector_axes(&nest->schedule);
    for (int d = 0; d < tensor->shape.rank; d++)
        *(d <= axis && d != tensor->layout.inner_axis ? &outer : &inner) |= index[d]->axes;
    return outer & (inner | vector);
}

static bool can_pad_stride(const Kernel *kernel, const Tensor *tensor, int axis) {
    FOR_EACH (nest, kernel->nests) {
        FOR_EACH (expr, nest->exprs)
            if (expr->tensor == tensor && crosses_axis(nest, tensor, expr->index, axis))
                return false;
        FOR_EACH (statement, nest->statements)
            if (statement.target == tensor &&
                (statement.kind != STAGE_MAP || crosses_axis(nest, tensor, statement.store, axis)))
                return false;
    }
    return true;
}

static void pad_tensor(const Program *program, const Kernel *kernel, Tensor *tensor) {
    for (int d = tensor->shape.rank - 1; d >= 0; d--)
        if (d != tensor->layout.inner_axis && !size_is(tensor->shape.sizes[d], 1) &&
            is_conflicting_stride(program, tensor, tensor_get_axis_stride(program, kernel, tensor, d)) &&
            can_pad_stride(kernel, tensor, d))
            tensor->layout.padded_strides |= AXIS(d);
}

void pad_scratch_strides(Program *program, Kernel *kernel) {
    FOR_EACH (nest, kernel->nests) {
        TensorList tensors = nest->stacked_axis ? nest_list_tensors(program, nest) : (TensorList){0};
        FOR_EACH (tensor, tensors)
            if (tensor->memory_space == SPACE_SCRATCH && !tensor->layout.panel_width)
                pad_tensor(program, kernel, tensor);
    }
}

// ---- Global tensors

static bool can_pad_outer_stride(const Tensor *tensor) {
    const Stage *writer = tensor->writer;
    if (!writer || kind_is_sequential(writer->kind) || tensor->escapes || tensor->storage || tensor->shape.rank < 2 ||
        tensor->layout.inner_axis == 0)
        return false;
    FOR_EACH (reader, tensor->readers)
        FOR_EACH (load, reader->loads)
            if (load->tensor == tensor && (kind_is_sequential(reader->kind) || reader->kind == STAGE_LOOP))
                return false;
    return true;
}

static void pad_outer_stride(const Program *program, Tensor *tensor) {
    if (can_pad_outer_stride(tensor) && size_estimate(tensor->shape.sizes[0]) > MAX_UNPADDED_ROWS &&
        size_is_constant(tensor->shape.sizes[0]) && tensor->shape.sizes[0]->constant <= MAX_STACKED_ITEMS &&
        is_conflicting_stride(program, tensor, shape_elements_along(program->graph->sizes, &tensor->shape, ~AXIS(0))))
        tensor->layout.padded_strides |= AXIS(0);
}

void pad_global_strides(Program *program) {
    FOR_EACH (stage, program->stages) {
        if (!stage->stacked_axis)
            continue;
        pad_outer_stride(program, stage->output);
        FOR_EACH (load, stage->loads)
            pad_outer_stride(program, load->tensor);
    }
}
