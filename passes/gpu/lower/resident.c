// Lowers an MMA nest whose operands are resident in shared memory: see resident_operands.c.
#include "passes/gpu/lower/mma.h"

static int get_tile_extent(const Kernel *kernel, const Nest *nest, int axis) {
    return (int)(nest->tiling.axis[0] == axis ? kernel->axes[0].max_tile_size : nest->domain.sizes[axis])->constant;
}

// The prelude's PaddedTile type.
static const char *format_resident_type(const MmaEmitter *m, const Expr *load, int block_mn) {
    const Kernel *kernel = m->block->k.kernel;
    const Nest *nest = m->origin.n.nest;
    int inner = index_get_axis(load->index[load->tensor->layout.inner_axis]);
    return format(m->b->compiler, "PaddedTile<%d, %s, %d, %d, %d>", block_mn,
                  m->mma->contraction.k_axes == AXIS(inner) ? "true" : "false",
                  get_tile_extent(kernel, nest, get_last_axis(load->axes & ~AXIS(inner))),
                  get_tile_extent(kernel, nest, inner), load->tensor->layout.padding);
}

// Whether the rows of a partial tile that are out of bounds may be computed too, since only scratch is accessed there.
static bool can_store_whole_tile(const Nest *nest) {
    const Nest *writer = get_epilogue(nest) ? get_epilogue(nest) : nest;
    Axes tiled_axis = tiling_get_axes(&writer->tiling);
    FOR_EACH (statement, writer->statements)
        if (statement.target->memory_space != SPACE_SCRATCH || statement.target->storage)
            return false;
    FOR_EACH (expr, writer->exprs) {
        bool is_tiled_load = writer != nest && expr->kind == EXPR_LOAD && expr->axes & tiled_axis;
        if (is_tiled_load && (expr->tensor->memory_space == SPACE_GLOBAL ||
                              find_epilogue_load(writer->exprs, &writer->domain, expr->tensor) != expr))
            return false;
    }
    return true;
}

// Masks would put each vector of the epilogue into a branch of its own.
static void store_resident_results(MmaEmitter *m, const Nest *nest) {
    KernelLowering *k = &m->block->k;
    Size length = k->lengths[0];
    if (can_store_whole_tile(nest))
        k->lengths[0] = k->kernel->axes[0].max_tile_size;
    m->origin = get_tile_origin(m->block, nest);
    store_accumulators(m);
    k->lengths[0] = length;
}

void lower_resident_contraction(BlockLowering *block, const Nest *nest, MmaTile mma) {
    Builder *b = block->b;
    const Contraction *c = &mma.contraction;
    ResidentBlock shape = choose_resident_block(block->k.kernel, nest);
    mma.block_m = shape.m;
    mma.block_n = shape.n;
    MmaEmitter m = {block, b, &mma, .origin = get_tile_origin(block, nest)};
    m.m_loop = (StridedLoop){NULL, emit_i64(b, 0), shape.m};
    m.n_loop = (StridedLoop){NULL, emit_i64(b, 0), shape.n};
    m.is_carried = carries_resident_accumulators(block->k.kernel, nest);
    m.atom_type = format(b->compiler, "MmaResident<%s, %s, %s, %d>", dtype_name(mma.dtype),
                         format_resident_type(&m, c->left, shape.m), format_resident_type(&m, c->right, shape.n),
                         shape.warp_rows);
    Block *current = b->block;
    b->block = m.is_carried ? &b->function->body : current;
    m.accumulators = create_accumulators(&m);
    b->block = current;

    CALL_ATOM(b, m.atom_type, "multiply", TYPE_VOID, block->thread, m.accumulators,
              emit_tensor_address(&block->k, c->left->tensor), emit_tensor_address(&block->k, c->right->tensor),
              emit_kernel_size(&block->k, get_range_length(&m.origin.n, get_last_axis(c->k_axes))));
    Inst *branch = begin_optional_if(b, m.is_carried ? emit_is_last_tile(block, nest) : NULL);
    store_resident_results(&m, nest);
    if (m.is_carried) // for the next iteration, if the launch runs a loop
        CALL_ATOM(b, m.atom_type, "clear", TYPE_VOID, m.accumulators);
    end_optional_if(b, branch);
}
