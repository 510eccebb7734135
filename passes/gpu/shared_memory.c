// Passes that copy data to shared memory (sort keys, transposed loads and reread rows), and that pad its rows.
#include "passes/gpu/register_tiles.h"

#include <string.h>

enum {
    MIN_TRANSPOSED_EXTENT = 8,      // the f32 elements in a 32-byte sector
    MAX_UNTILED_ELEMENTS = 4096,    // of a transposed load, which bounds its scratch
    MAX_MMA_CACHE_BYTES = 56 << 10, // with all other scratch, in a kernel whose contractions need the rest
};

// Creates a scratch tensor over `axes` of the nest's tile, and returns its load at the nest's index.
static const Expr *create_scratch(Program *program, const Nest *nest, Axes axes, DType dtype) {
    AxisOrder order = {0};
    FOR_EACH_BIT (p, axes & (AXIS(nest->domain.rank) - 1))
        order.axes[order.count++] = (int)p;
    return create_temporary(program, nest, dtype, order, SPACE_SCRATCH);
}

static void append_store(const Program *program, Nest *nest, const Expr *destination, const Expr *value) {
    APPEND(program->compiler, nest->statements,
           (Statement){STAGE_MAP, .target = destination->tensor, .store = destination->index, .value = value});
    nest_analyze(program, nest);
}

void replace_in_nest(const Program *program, Nest *nest, const Expr *expr, const Expr *replacement) {
    Map replacements = {0};
    MAP_PUT(program->compiler, &replacements, expr, replacement);
    nest_replace(program, nest, &replacements);
}

// Excludes MMA nests and their epilogues.
static bool is_map_or_reduction(const Kernel *kernel, const Nest *nest) {
    return !kind_is_sequential(nest->statements.items[0].kind) && !nest_is_epilogue(nest) && !nest_is_mma(kernel, nest);
}

static bool is_direct_global_load(const Expr *expr) {
    return expr->kind == EXPR_LOAD && expr->operand_count == 0 && expr->tensor->memory_space == SPACE_GLOBAL;
}

// ---- Sorts: the block sorts the keys of all its rows in scratch, along with their positions

static void move_sort_to_scratch(Program *program, Kernel *kernel, Nest *nest) {
    Statement *sort = nest->statements.items;
    int last = nest->domain.rank - 1;
    const Expr *keys = create_scratch(program, nest, ~(Axes)0, sort->value->dtype);
    const Expr *positions = create_scratch(program, nest, ~(Axes)0, DTYPE_I64);
    Nest *copy_in = create_copy_nest(program, nest, ~(Axes)0, keys, sort->value);
    append_store(program, copy_in, positions, expr_index(program->exprs, size_index(last, nest->domain.sizes[last])));
    loop_insert_before(program, kernel, nest->node, copy_in->node);

    Nest model = {.domain = sort->target->shape, .tiling = nest->tiling};
    IndexMap identity = map_identity(&model.domain);
    const Expr *sorted = expr_load(program->exprs, positions->tensor, identity.index, NULL);
    const Expr *output = expr_load(program->exprs, sort->target, identity.index, NULL);
    loop_insert_after(program, kernel, nest->node, create_copy_nest(program, &model, ~(Axes)0, output, sorted)->node);
    sort->value = keys;
    sort->target = positions->tensor;
    nest_analyze(program, nest);
}

void sort_in_shared_memory(Program *program, Kernel *kernel) {
    NestList nests = kernel->nests;
    FOR_EACH (nest, nests)
        if (nest->statements.items[0].kind == STAGE_SORT && !nest->merge.length)
            move_sort_to_scratch(program, kernel, nest);
}

// ---- Transposes

static bool is_uncoalesced(const Program *program, const Kernel *kernel, const Nest *nest, const Expr *load) {
    int thread_axis = get_innermost_axis(nest);
    Access access = {load->tensor, load->index, false};
    if (!is_direct_global_load(load) || !(load->axes & axis_to_set(thread_axis)) ||
        nest_estimate_extent(kernel, nest, thread_axis) < MIN_TRANSPOSED_EXTENT)
        return false;
    int contiguous_axis = find_fastest_axis(program, kernel, nest, (AccessList){&access, 1, 1}, load->axes);
    Size untiled =
        shape_elements_along(program->graph->sizes, &nest->domain, load->axes & ~tiling_get_axes(&nest->tiling));
    Size stride = access_get_stride(program, kernel, load->tensor, load->index, &nest->domain, contiguous_axis);
    return contiguous_axis != thread_axis && stride && size_is(stride, 1) &&
           nest_estimate_extent(kernel, nest, contiguous_axis) >= MIN_TRANSPOSED_EXTENT &&
           size_interval(untiled).max <= MAX_UNTILED_ELEMENTS;
}

void transpose_in_shared_memory(Program *program, Kernel *kernel) {
    enum { MAX_TRANSPOSES = 2 }; // bounds the scratch
    NestList nests = kernel->nests;
    FOR_EACH (nest, nests) {
        ExprList exprs = is_map_or_reduction(kernel, nest) ? nest->exprs : (ExprList){0};
        FOR_EACH (load, exprs) {
            if (kernel->nests.count == nests.count + MAX_TRANSPOSES || !is_uncoalesced(program, kernel, nest, load))
                continue;
            const Expr *copy = create_scratch(program, nest, load->axes, load->dtype);
            copy->tensor->layout.inner_axis = __builtin_popcount(load->axes & (AXIS(get_innermost_axis(nest)) - 1));
            loop_insert_before(program, kernel, nest->node,
                               create_copy_nest(program, nest, load->axes, copy, load)->node);
            replace_in_nest(program, nest, load, copy);
            kernel->has_fixed_tile_shape = true;
        }
    }
    map_to_threads(program, kernel);
}

// ---- Rows that are read more than once

static bool would_reread(const Kernel *kernel, const Nest *first, const Nest *nest, const Expr *load) {
    if (!is_map_or_reduction(kernel, nest) || !shape_equals(&nest->domain, &first->domain) ||
        memcmp(&nest->tiling, &first->tiling, sizeof nest->tiling) != 0)
        return false;
    FOR_EACH (expr, nest->exprs)
        if (expr == load)
            return true;
    return false;
}

typedef struct RowCache {
    Program *program;
    Kernel *kernel;
    int64_t capacity; // for all the kernel's scratch
    Size used_bytes;  // an upper bound
} RowCache;

static Size bound_scratch_bytes(const RowCache *cache, const Tensor *tensor) {
    return size_plus(size_upper_bound(tensor_get_bytes(cache->program, cache->kernel, tensor)), CACHE_LINE);
}

// Returns 1 or 0, for whether the tensor fits at a call's sizes, and accounts for it where it does.
static Size reserve_cache(RowCache *cache, const Tensor *tensor) {
    Program *program = cache->program;
    Size bytes = bound_scratch_bytes(cache, tensor);
    Size spare_bytes = size_sub(program_constant(program, cache->capacity), size_add(cache->used_bytes, bytes));
    Size fits =
        size_min(size_max(size_plus(spare_bytes, 1), program_constant(program, 0)), program_constant(program, 1));
    if (!size_is_constant(fits) && kernel_has_mma(cache->kernel))
        return program_constant(program, 0);
    fits = program_define(program, "cached", fits);
    cache->used_bytes = size_add(cache->used_bytes, size_mul(fits, bytes));
    return fits;
}

// Returns the value of `load`, from `cached` where `fits` is 1.
static const Expr *select_cached_load(const Expr *load, const Expr *cached, Size fits) {
    ExprPool *exprs = load->pool;
    const Expr *is_cached = expr_condition(exprs, size_plus(fits, -1));
    const Expr *operands[] = {is_cached, expr_load(exprs, cached->tensor, cached->index, is_cached),
                              expr_load(exprs, load->tensor, load->index, expr_condition(exprs, size_times(fits, -1)))};
    return expr_op(OP_SELECT, load->dtype, operands);
}

static void cache_row(RowCache *cache, int first_index, const Expr *load) {
    Program *program = cache->program;
    Nest *first = cache->kernel->nests.items[first_index];
    NestList readers = {0};
    for (int later = first_index + 1; later < cache->kernel->nests.count; later++)
        if (would_reread(cache->kernel, first, cache->kernel->nests.items[later], load))
            APPEND(program->compiler, readers, cache->kernel->nests.items[later]);
    const Expr *cached = readers.count ? create_scratch(program, first, load->axes, load->dtype) : NULL;
    Size fits = cached ? reserve_cache(cache, cached->tensor) : NULL;
    if (!fits || size_is(fits, 0))
        return;
    append_store(program, first, cached, load);
    if (!size_is(fits, 1)) {
        cached->tensor->is_present = fits;
        LAST(first->statements).predicate = expr_condition(program->exprs, size_plus(fits, -1));
        nest_analyze(program, first);
        cached = select_cached_load(load, cached, fits);
    }
    FOR_EACH (reader, readers)
        replace_in_nest(program, reader, load, cached);
}

// A row of run-time length is kept at the sizes where it fits, and otherwise read again.
void cache_rows(Program *program, Kernel *kernel) {
    int64_t capacity = kernel_has_mma(kernel) ? MAX_MMA_CACHE_BYTES : TDSL_CUDA_SHARED_BYTES - get_buffer_bytes(kernel);
    RowCache cache = {program, kernel, capacity, program_constant(program, 0)};
    FOR_EACH (nest, kernel->nests)
        FOR_EACH (statement, nest->statements)
            if (statement.target->memory_space == SPACE_SCRATCH)
                cache.used_bytes = size_add(cache.used_bytes, bound_scratch_bytes(&cache, statement.target));
    if (!kernel_has_mma(kernel) && size_interval(cache.used_bytes).max <= capacity)
        kernel->max_scratch_bytes = capacity;
    for (int n = 0; n < kernel->nests.count; n++) {
        const Nest *nest = kernel->nests.items[n];
        bool is_cacheable = is_map_or_reduction(kernel, nest) && !nest->loop_bounds.count &&
                            !nest_find_ancestor(nest, LOOP_REDUCTION_TILES);
        ExprList exprs = is_cacheable ? nest->exprs : (ExprList){0};
        FOR_EACH (load, exprs)
            if (is_direct_global_load(load) && load->axes && load->axes == shape_axes(&nest->domain))
                cache_row(&cache, n, load);
    }
}

// ---- Bank conflicts

// A warp fetches a few elements from each of several rows of such an operand.
static bool is_fma_operand(const Kernel *kernel, const Tensor *tensor) {
    FOR_EACH (nest, kernel->nests) {
        MmaTile mma;
        if (nest->register_tile || !match_nest_mma(kernel, nest, &mma) || uses_tensor_cores(&mma))
            continue;
        FOR_EACH (expr, nest->exprs)
            if (expr->kind == EXPR_LOAD && expr->tensor == tensor &&
                expr->index[tensor->layout.inner_axis]->axes & nest->reduction_axes)
                return true;
    }
    return false;
}

void pad_shared_memory(Program *program, Kernel *kernel) {
    enum { ALL_BANKS_BYTES = 128 }; // 32 banks of 4 bytes
    FOR_EACH (nest, kernel->nests) {
        FOR_EACH (statement, nest->statements) {
            Tensor *tensor = statement.target;
            if (tensor->memory_space != SPACE_SCRATCH || tensor->shape.rank < 2 || kind_is_sequential(statement.kind))
                continue;
            MmaTile mma;
            int inner = tensor->layout.inner_axis, k = tiling_find_axis(&tensor->tiling, inner),
                bytes = dtype_bytes(tensor->dtype);
            bool has_fragments = (tensor->writer && match_nest_mma(kernel, nest, &mma) && uses_tensor_cores(&mma)) ||
                                 is_fma_operand(kernel, tensor);
            bool has_bank_conflicts =
                has_fragments || is_read_across_rows(kernel, tensor) ||
                (!tensor->writer && index_get_axis(statement.store[inner]) != get_innermost_axis(nest));
            Size row_length = k == NO_AXIS ? tensor->shape.sizes[inner] : kernel->axes[k].max_tile_size;
            tensor->layout.padding = 1;
            if (is_resident_operand(kernel, tensor))
                tensor->layout.padding = get_resident_pitch((int)row_length->constant);
            else if (has_bank_conflicts && is_enabled(program->compiler, "pad-shared") &&
                     size_is_constant(row_length) && row_length->constant * bytes % ALL_BANKS_BYTES == 0 &&
                     (k == NO_AXIS || halo_is_empty(tensor->tiling.halo[k])))
                tensor->layout.padding = (int)row_length->constant + (has_fragments ? 2 : 1) * ACCESS_BYTES / bytes;
        }
    }
}
