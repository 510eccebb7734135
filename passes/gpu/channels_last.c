// Layouts for tensor cores, whose operands reach shared memory as 16-byte vectors. A convolution is an implicit product
//
//     output[n, y, x, o] = sum over (dy, dx, c) of image[n, y + dy, x + dx, c] * weights[o, dy, dx, c]
//
// whose vectors run along the channels, so that none straddles the padding or the end of a row.
#include "passes/gpu/schedule.h"
#include "passes/stages/layouts.h"

enum { MIN_PACKED_REUSE = 64 }; // estimate: the multiply-adds for each element that pay for a copy of an operand

static bool is_affine_load(const Expr *operand) {
    return operand->kind == EXPR_LOAD && !expr_has_data_dependent_index(operand) && !operand->tensor->storage;
}

bool indexes_whole_vectors(const Stage *stage, Size index, int axis) {
    Size extent = stage->domain.sizes[axis], offset = size_sub(index, size_index(axis, extent));
    return !(offset->axes & AXIS(axis)) && size_is_multiple(offset, MAX_THREAD_LANES) &&
           size_is_multiple(extent, MAX_THREAD_LANES);
}

typedef struct ChannelAxis {
    int domain_axis, tensor_axis;
} ChannelAxis;

// Finds the last of `axes` along which `load` would read whole vectors in some layout. Both are NO_AXIS if none does.
static ChannelAxis find_channel_axis(const Stage *stage, const Expr *load, Axes axes) {
    ChannelAxis channels = {NO_AXIS, NO_AXIS};
    FOR_EACH_BIT (p, axes)
        for (int d = 0; d < load->tensor->shape.rank; d++)
            if (indexes_whole_vectors(stage, load->index[d], (int)p) &&
                size_is_multiple(load->tensor->shape.sizes[d], MAX_THREAD_LANES))
                channels = (ChannelAxis){(int)p, d};
    return channels;
}

// ---- Seeds

static Axes choose_inner_axes(const Program *program, const Stage *stage, LayoutContext context) {
    (void)program;
    MmaTile mma;
    if (!match_unsplit_mma(stage, &mma) || !is_affine_load(mma.contraction.right))
        return 0;
    const Expr *image = mma.contraction.right;
    if (find_channel_axis(stage, image, context.channel_axes & stage->reduction_axes).domain_axis != NO_AXIS)
        return context.channel_axes;
    // In the gradient of the weights, the image's channels are an N axis.
    bool is_gradient = !context.channel_axes && stage_get_window_axes(stage, image);
    return is_gradient ? axis_to_set(find_channel_axis(stage, image, mma.contraction.n_axes).domain_axis) : 0;
}

void assign_gpu_layouts(Program *program) {
    assign_layouts(program, choose_inner_axes);
}

// ---- Copies of the operands whose layouts are fixed, such as arguments

// Returns the axis of the loaded tensor that should be innermost and is not, or NO_AXIS.
static int find_packed_axis(const Stage *stage, const Expr *load, Axes mn_axes) {
    const Shape *shape = &load->tensor->shape;
    if (!is_affine_load(load) || __builtin_popcount(shape_axes(shape)) < 3 ||
        shape_estimate_elements(&stage->domain, ~(Axes)0) < MIN_PACKED_REUSE * shape_estimate_elements(shape, ~(Axes)0))
        return NO_AXIS;
    int k_axis = get_last_axis(stage->contraction.k_axes), inner = get_last_axis(shape_axes(shape));
    Axes vector_axes = AXIS(k_axis) | AXIS(get_last_axis(mn_axes));
    bool may_be_aligned =
        !size_is_constant(shape->sizes[inner]) || size_is_multiple(shape->sizes[inner], MAX_THREAD_LANES);
    bool is_contiguous = vector_axes & axis_to_set(index_get_axis(load->index[inner])) && may_be_aligned;
    FOR_EACH_BIT (p, vector_axes)
        is_contiguous |= indexes_whole_vectors(stage, load->index[inner], (int)p);
    return is_contiguous ? NO_AXIS : find_channel_axis(stage, load, vector_axes).tensor_axis;
}

static void move_to_end(Size *sizes, int count, int position) {
    Size moved = sizes[position];
    for (int d = position; d + 1 < count; d++)
        sizes[d] = sizes[d + 1];
    sizes[count - 1] = moved;
}

// Returns a copy of `tensor` with axis `inner` last. `copies` has the earlier ones.
static Tensor *get_packed_copy(Program *program, Map *copies, Tensor *tensor, int inner, const Stage *reader) {
    intptr_t key[] = {(intptr_t)tensor, inner};
    Tensor *copy = MAP_GET(copies, key);
    if (copy)
        return copy;
    Shape shape = tensor->shape;
    move_to_end(shape.sizes, shape.rank, inner);
    Size index[MAX_RANK];
    for (int d = 0; d < shape.rank; d++)
        index[d] = size_index(d == inner ? shape.rank - 1 : d - (d > inner), tensor->shape.sizes[d]);
    Stage *stage = stage_new(program, STAGE_MAP, &shape, 0, expr_load(program->exprs, tensor, index, NULL));
    MAP_PUT(program->compiler, copies, key, add_stage_like(program, stage, reader)->output);
    return stage->output;
}

static void pack_operand(Program *program, Map *copies, Stage *stage, const Expr *load, Axes mn_axes) {
    int inner = find_packed_axis(stage, load, mn_axes);
    if (inner == NO_AXIS)
        return;
    int rank = load->tensor->shape.rank;
    Size *index = duplicate(program->compiler, (const void *)load->index, rank, sizeof(Size));
    move_to_end(index, rank, inner);
    Tensor *copy = get_packed_copy(program, copies, load->tensor, inner, stage);
    Map replacements = {0};
    MAP_PUT(program->compiler, &replacements, load, expr_load(program->exprs, copy, index, load->guard));
    stage->body = expr_replace(stage->body, &replacements);
    stage_analyze(program, stage);
}

// A batched matmul's operand may be attention's weights, which a copy would take out of their chain.
void pack_mma_operands(Program *program) {
    Map copies = {0};
    for (int id = 0, count = program->stages.count; id < count; id++) {
        Stage *stage = program->stages.items[id];
        MmaTile mma;
        if (!match_unsplit_mma(stage, &mma) || is_batched_matmul(&mma.contraction))
            continue;
        pack_operand(program, &copies, stage, mma.contraction.left, mma.contraction.m_axes);
        pack_operand(program, &copies, stage, mma.contraction.right, mma.contraction.n_axes);
    }
}
