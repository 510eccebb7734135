// Tiles scratch rows that are too long for shared memory, such as the attention scores of a query for every key. The
// block loops over reduction tiles of the rows, and reductions accumulate across them. A nest that needs a finished
// reduction runs in a later loop, which recomputes the tiles.
#include "passes/gpu/schedule.h"

enum {
    MAX_UNTILED_BYTES = 48 << 10, // about half of TDSL_CUDA_SHARED_BYTES
    MAX_REDUCTION_TILE = 128,     // the largest MMA block
    MAX_RECOMPUTED_TERMS = 128,   // for each element of a row; estimate
};

// Each odd phase is a loop over reduction tiles. Nests that run once, outside those loops, have even phases.
typedef struct NestPhase {
    int row_axis; // the nest's axis along the rows, or NO_AXIS
    int phase;
} NestPhase;

typedef struct ReductionTiler {
    Program *program;
    Kernel *kernel;
    NestList nests; // the kernel's, before this pass
    Size row_length;
    NestPhase *phases; // by nest
    int last_phase;
    Map used_tensors; // the row tensors that an earlier loop has taken
} ReductionTiler;

// ---- Finding the rows

// The longest axis of `tensor` that the kernel does not tile, or NO_AXIS.
static int find_longest_untiled_axis(const Tensor *tensor) {
    int longest = NO_AXIS;
    FOR_EACH_BIT (d, shape_axes(&tensor->shape) & ~tiling_get_axes(&tensor->tiling))
        if (longest == NO_AXIS || size_estimate(tensor->shape.sizes[d]) >= size_estimate(tensor->shape.sizes[longest]))
            longest = (int)d;
    return longest;
}

static double estimate_tile_bytes(const Kernel *kernel, const Tensor *tensor) {
    Nest nest = {.domain = tensor->shape, .tiling = tensor->tiling};
    return nest_estimate_points(kernel, &nest, ~(Axes)0) * dtype_bytes(tensor->dtype);
}

static bool is_larger(const Kernel *kernel, const Tensor *a, const Tensor *b) {
    return a->is_superlinear != b->is_superlinear ? a->is_superlinear
                                                  : estimate_tile_bytes(kernel, a) > estimate_tile_bytes(kernel, b);
}

// The largest of the scratch tensors that MMA nests read or write, or NULL.
static const Tensor *find_largest_mma_scratch(const Program *program, const Kernel *kernel) {
    const Tensor *largest = NULL;
    FOR_EACH (nest, kernel->nests) {
        TensorList tensors = nest_is_mma(kernel, nest) ? nest_list_tensors(program, nest) : (TensorList){0};
        FOR_EACH (tensor, tensors)
            if (tensor->memory_space == SPACE_SCRATCH && find_longest_untiled_axis(tensor) != NO_AXIS &&
                (!largest || is_larger(kernel, tensor, largest)))
                largest = tensor;
    }
    return largest;
}

// The axis of `tensor` that will be split into reduction tiles, or NO_AXIS if it has no rows of `row_length`.
static int find_tensor_row_axis(const ReductionTiler *tiler, const Tensor *tensor) {
    int found = NO_AXIS;
    FOR_EACH_BIT (d, tensor->memory_space == SPACE_SCRATCH ? shape_axes(&tensor->shape) : 0) {
        int k = tiling_find_axis(&tensor->tiling, (int)d);
        if (tensor->shape.sizes[d] == tiler->row_length && (k == NO_AXIS || k == tiler->kernel->axis_count))
            found = (int)d;
    }
    return found;
}

// Returns false unless `nest` indexes all its rows by the same untiled axis of its domain.
static bool find_nest_row_axis(const ReductionTiler *tiler, const Nest *nest, int *row_axis) {
    AccessList accesses = collect_loads(tiler->program, nest->exprs);
    FOR_EACH (statement, nest->statements)
        APPEND(tiler->program->compiler, accesses, (Access){statement.target, statement.store, true});
    *row_axis = NO_AXIS;
    FOR_EACH (access, accesses) {
        int d = find_tensor_row_axis(tiler, access.tensor);
        if (d == NO_AXIS)
            continue;
        int axis = index_get_axis(access.index[d]);
        if (axis == NO_AXIS || (*row_axis != NO_AXIS && *row_axis != axis) ||
            nest->domain.sizes[axis] != tiler->row_length || tiling_find_axis(&nest->tiling, axis) != NO_AXIS ||
            kind_is_sequential(nest->statements.items[0].kind))
            return false;
        *row_axis = axis;
    }
    return true;
}

// ---- Phases

// Raises the phase of nest `n` to what its dependences on nest `previous` require. Returns false if `n` overwrites a
// parameter that a later reduction tile loop may read again.
static bool order_after(const ReductionTiler *tiler, int n, int previous) {
    NestPhase *current = &tiler->phases[n], earlier = tiler->phases[previous];
    const Nest *nest = tiler->nests.items[n], *other = tiler->nests.items[previous];
    TensorList tensors = nest_list_tensors(tiler->program, nest),
               other_tensors = nest_list_tensors(tiler->program, other);
    FOR_EACH (statement, other->statements) {
        bool must_finish = earlier.row_axis != NO_AXIS && find_tensor_row_axis(tiler, statement.target) == NO_AXIS;
        FOR_EACH (tensor, tensors)
            if (tensors_share_memory(tensor, statement.target))
                current->phase = MAX(current->phase, earlier.phase + must_finish);
    }
    FOR_EACH (statement, nest->statements) {
        FOR_EACH (tensor, other_tensors) {
            if (tensor == statement.target || !tensors_share_memory(tensor, statement.target))
                continue;
            if (earlier.row_axis != NO_AXIS)
                return false;
            current->phase = MAX(current->phase, earlier.phase);
        }
    }
    return true;
}

static bool assign_phases(ReductionTiler *tiler) {
    for (int n = 0; n < tiler->nests.count; n++) {
        NestPhase *current = &tiler->phases[n];
        if (!find_nest_row_axis(tiler, tiler->nests.items[n], &current->row_axis))
            return false;
        for (int previous = 0; previous < n; previous++)
            if (!order_after(tiler, n, previous))
                return false;
        current->phase += current->phase % 2 != (current->row_axis != NO_AXIS);
        tiler->last_phase = MAX(tiler->last_phase, current->phase);
    }
    return true;
}

// Recomputing a tile is faster than storing it in global memory only if each of its elements has few terms.
static bool is_recomputation_cheap(const ReductionTiler *tiler) {
    for (int n = 0; n < tiler->nests.count; n++) {
        const Nest *nest = tiler->nests.items[n];
        Axes row_axis = axis_to_set(tiler->phases[n].row_axis),
             term_axes = ~(row_axis | tiling_get_axes(&nest->tiling));
        if (row_axis && shape_estimate_elements(&nest->domain, term_axes) > MAX_RECOMPUTED_TERMS)
            return false;
    }
    return true;
}

// ---- Building the loops

// Clones nest `n` with only the statements that `phase` needs. `tile_tensors` maps the rows that later nests read.
static Nest *clone_nest_for_phase(ReductionTiler *tiler, int n, int phase, const Map *tile_tensors) {
    Compiler *c = tiler->program->compiler;
    Nest *original = tiler->nests.items[n], *clone = CLONE(c, *original);
    clone->tiling.axis[tiler->kernel->axis_count] = (int8_t)tiler->phases[n].row_axis;
    clone->statements = (__typeof__(clone->statements)){0};
    clone->reduction_axes = 0;
    FOR_EACH (statement, original->statements) {
        bool is_row = find_tensor_row_axis(tiler, statement.target) != NO_AXIS;
        statement.target = is_row ? MAP_GET(tile_tensors, statement.target) : statement.target;
        if (is_row ? !statement.target : tiler->phases[n].phase != phase)
            continue;
        APPEND(c, clone->statements, statement);
        clone->reduction_axes |= statement.kind == STAGE_REDUCE ? original->reduction_axes : 0;
    }
    return clone;
}

// Redirects the row loads of `nest` to their reduction tiles, and adds those to `tile_tensors`. Each loop has its own
// copy of a tensor, which occupies scratch only while that loop runs.
static void redirect_loads(ReductionTiler *tiler, Nest *nest, Map *tile_tensors) {
    FOR_EACH (load, nest->exprs) {
        Tensor *tensor = load->tensor;
        if (load->kind != EXPR_LOAD || find_tensor_row_axis(tiler, tensor) == NO_AXIS || MAP_GET(tile_tensors, tensor))
            continue;
        Tensor *tile = MAP_GET(&tiler->used_tensors, tensor) ? tensor_clone(tiler->program, tensor) : tensor;
        tile->tiling.axis[tiler->kernel->axis_count] = (int8_t)find_tensor_row_axis(tiler, tensor);
        MAP_PUT(tiler->program->compiler, &tiler->used_tensors, tensor, tensor);
        MAP_PUT(tiler->program->compiler, tile_tensors, tensor, tile);
    }
    nest_replace(tiler->program, nest, tile_tensors);
}

// A reduction that also crosses the kernel's tiles gets its initializer from split_reductions().
static void add_reduction_tile_loop(ReductionTiler *tiler, int phase, LoopNode *parent) {
    Program *program = tiler->program;
    Kernel *kernel = tiler->kernel;
    LoopNode *loop = loop_new(program, (LoopNode){LOOP_REDUCTION_TILES, .axis = kernel->axis_count});
    Map tile_tensors = {0};
    for (int n = tiler->nests.count - 1; n >= 0; n--) {
        Nest *clone =
            tiler->phases[n].row_axis != NO_AXIS ? clone_nest_for_phase(tiler, n, phase, &tile_tensors) : NULL;
        if (!clone || clone->statements.count == 0)
            continue;
        if (loop->parent) {
            loop_insert_before(program, kernel, loop->children.items[0], loop_new_nest(program, clone));
        } else {
            loop_append(program, kernel, parent, loop);
            loop_append(program, kernel, loop, loop_new_nest(program, clone));
        }
        redirect_loads(tiler, clone, &tile_tensors);
        FOR_EACH (statement, clone->statements)
            if (statement.kind == STAGE_REDUCE && !statement.accumulates && get_accumulated_axes(clone))
                insert_initializer(program, kernel, clone, &statement);
    }
}

static void rebuild_by_phase(ReductionTiler *tiler) {
    LoopNode *parent = tiler->nests.items[0]->node->parent;
    parent->children.count = 0;
    for (int phase = 0; phase <= tiler->last_phase; phase += 2) {
        for (int n = 0; n < tiler->nests.count; n++)
            if (tiler->phases[n].phase == phase)
                loop_append(tiler->program, tiler->kernel, parent,
                            loop_new_nest(tiler->program, tiler->nests.items[n]));
        add_reduction_tile_loop(tiler, phase + 1, parent);
    }
}

void tile_reductions(Program *program, Kernel *kernel) {
    const Tensor *tensor = kernel->axis_count < MAX_RANK ? find_largest_mma_scratch(program, kernel) : NULL;
    if (!tensor || find_kernel_chain(kernel) ||
        (!tensor->is_superlinear && estimate_tile_bytes(kernel, tensor) <= MAX_UNTILED_BYTES))
        return;
    ReductionTiler tiler = {program, kernel, kernel->nests, tensor->shape.sizes[find_longest_untiled_axis(tensor)],
                            .phases = NEW_ARRAY(program->compiler, NestPhase, kernel->nests.count)};
    if (size_interval(tiler.row_length).max <= MAX_REDUCTION_TILE || !assign_phases(&tiler) ||
        !(tensor->is_superlinear || is_recomputation_cheap(&tiler)))
        return;
    kernel->axes[kernel->axis_count] = (TileAxis){.extent = tiler.row_length,
                                                  .estimated_tile_size = MAX_REDUCTION_TILE,
                                                  .chunk_count = program_constant(program, 1),
                                                  .chunk = program_constant(program, 0)};
    rebuild_by_phase(&tiler);
}
