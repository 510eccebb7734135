// Chooses the vector axis of every nest in a kernel. The choices are made jointly: a scratch tensor is contiguous along
// its writer's vector axis, and a reader with another vector axis needs a transposed copy.
#include "passes/cpu/schedule.h"
#include "passes/loops/loops.h"

#include <math.h>

// Cycles per element, then per copy nest and per cache line. Empirical, as are the coefficients in the functions below.
static const double SHUFFLE_CYCLES = 0.15, TRANSPOSE_CYCLES = 0.4, GATHER_CYCLES = 1.2;
static const double COPY_CYCLES = 30, LINE_CYCLES = 1;
static const double SECOND_COPY_FACTOR = 1.05, FALLBACK_SECOND_COPY_FACTOR = 8; // the speed-up that justifies one
static const double UNPACKED_WIDENING_FACTOR = 2;
enum { REFINEMENT_ROUNDS = 2, SEEDED_NESTS = 3 }; // they bound compile time

// A nest's extra cycles if a scratch tensor's innermost axis is not `inner_axis`.
typedef struct LayoutPreference {
    Tensor *tensor;
    int writer;        // the index of the nest that writes it
    const Size *store; // the writer's index into it
    int inner;
    double penalty;
} LayoutPreference;

typedef struct AxisOption {
    int axis;
    double cycles;
    LIST(LayoutPreference) preferences;
} AxisOption;
typedef LIST(AxisOption) AxisOptionList;

typedef struct Vectorizer {
    Program *program;
    Kernel *kernel;
    int count;
    AxisOptionList *options; // by nest
} Vectorizer;

// One option for each nest, or NULL where there is none yet.
typedef const AxisOption **AxisChoice;

// Whether `load` indexes several of the tensor's axes as one, which is only contiguous in row-major order.
static bool has_collapsed_axes(const Expr *load) {
    Axes seen = 0, repeated = 0;
    for (int d = 0; d < load->tensor->shape.rank; d++) {
        repeated |= seen & load->index[d]->axes;
        seen |= load->index[d]->axes;
    }
    return repeated && load->index[load->tensor->shape.rank - 1]->axes & repeated;
}

static bool has_free_layout(const Tensor *tensor) {
    if (tensor->memory_space != SPACE_SCRATCH || tensor->writer->kind == STAGE_SORT ||
        tensor->writer->kind == STAGE_SCATTER)
        return false;
    FOR_EACH (reader, tensor->readers)
        FOR_EACH (load, reader->loads)
            if (load->tensor == tensor && (reader->kind == STAGE_SORT || has_collapsed_axes(load)))
                return false;
    return true;
}

// ---- What each option costs

static double estimate_load_penalty(const Program *program, const Kernel *kernel, const Nest *nest, const Expr *load,
                                    const Schedule *schedule, bool is_transposed) {
    int axis = schedule->vector_axis;
    Size stride = access_get_stride(program, kernel, load->tensor, load->index, &nest->domain, axis);
    double points = nest_estimate_points(kernel, nest, load->axes);
    double shuffle_count = nest->reduction_axes ? nest_estimate_points(kernel, nest, ~(Axes)0) / 2 : points;
    if (!is_transposed && is_dense_stride(stride))
        return stride->constant > 1 ? SHUFFLE_CYCLES * shuffle_count : 0;
    bool can_transpose = is_transposed || find_contiguous_axis(program, kernel, nest, load, axis) != NO_AXIS;
    can_transpose &= !nest->stacked_axis && !is_interleaved_block(nest, schedule); // its unroll axis is taken
    double cycles = points * (stride && can_transpose ? TRANSPOSE_CYCLES : GATHER_CYCLES);
    if (kernel_writes(kernel, load->tensor))
        return cycles + COPY_CYCLES;
    if (can_pack_constant(program, load->tensor) && load->operand_count == 0 && stride)
        return 0;
    double reuse = MAX(estimate_tile_reuse(kernel, nest, load->axes) / 2, 1);
    if (can_hoist_expr(program, &nest->domain, load) &&
        tensor_estimate_bytes(load->tensor) <= (double)program->target->l2_bytes)
        reuse *= estimate_iterations(program);
    return (cycles + COPY_CYCLES) / reuse;
}

static void add_preference(const Program *program, const Kernel *kernel, AxisOption *option, Tensor *tensor, int inner,
                           double penalty) {
    for (int n = 0; n < kernel->nests.count; n++) {
        FOR_EACH (statement, kernel->nests.items[n]->statements) {
            if (statement.target != tensor)
                continue;
            APPEND(program->compiler, option->preferences,
                   (LayoutPreference){tensor, n, statement.store, inner, penalty});
            return;
        }
    }
}

static void add_load_cost(const Program *program, const Kernel *kernel, const Nest *nest, const Schedule *schedule,
                          const Expr *load, AxisOption *option) {
    Tensor *tensor = load->tensor;
    int inner = has_free_layout(tensor) ? find_varying_axis(load->index, tensor->shape.rank, option->axis) : NO_AXIS;
    if (inner == NO_AXIS) {
        option->cycles += estimate_load_penalty(program, kernel, nest, load, schedule, false);
        return;
    }
    Layout original = tensor->layout;
    tensor->layout.inner_axis = inner;
    double preferred_cost = estimate_load_penalty(program, kernel, nest, load, schedule, false);
    double transposed_cost = estimate_load_penalty(program, kernel, nest, load, schedule, true);
    tensor->layout = original;
    option->cycles += preferred_cost;
    add_preference(program, kernel, option, tensor, inner, MAX(transposed_cost - preferred_cost, 0));
}

// A contraction's other operand is broadcast one element at a time. Unless it is contiguous along the reduction, each
// step of a long reduction loads a cache line to use a few elements.
static void add_broadcast_cost(const Program *program, const Kernel *kernel, const Nest *nest, const Schedule *schedule,
                               const Expr *load, AxisOption *option) {
    int innermost = schedule->loops[schedule->loop_count - 1],
        inner = find_varying_axis(load->index, load->tensor->shape.rank, innermost);
    double reduction_steps = nest_estimate_points(kernel, nest, nest->reduction_axes & load->axes);
    if (inner == NO_AXIS || schedule->collapsed ||
        reduction_steps * CACHE_LINE <= (double)program->target->l1_bytes / 2 ||
        tensor_estimate_bytes(load->tensor) <= (double)program->target->l1_bytes)
        return;
    double steps = nest_estimate_points(kernel, nest, ~(Axes)0) /
                   (schedule->lanes * schedule->vector_count * schedule->unroll_factor);
    if (has_free_layout(load->tensor))
        add_preference(program, kernel, option, load->tensor, inner, steps * LINE_CYCLES);
    else if (inner != load->tensor->layout.inner_axis)
        option->cycles += steps * LINE_CYCLES;
}

static double estimate_store_penalty(const Program *program, const Kernel *kernel, const Nest *nest,
                                     const Schedule *schedule, const Statement *statement) {
    const Tensor *target = statement->target;
    int axis = schedule->vector_axis;
    if (has_free_layout(target) || target->memory_space == SPACE_REGISTER)
        return 0;
    Size stride = access_get_stride(program, kernel, target, statement->store, &nest->domain, axis);
    if (stride_is(stride, 1) && !(statement->predicate && statement->predicate->axes & AXIS(axis)))
        return 0;
    if (statement->kind == STAGE_SCATTER || target->layout.panel_width)
        return INFINITY;
    if (stride_is(stride, 0))
        return 0;
    if (is_interleaved_store(program, kernel, nest, schedule, statement))
        return SHUFFLE_CYCLES * nest_estimate_points(kernel, nest, ~(Axes)0);
    Axes stored = statement->kind == STAGE_REDUCE ? ~nest->reduction_axes : ~(Axes)0;
    bool is_short = shape_estimate_elements(&target->shape, AXIS(target->layout.inner_axis)) < 4;
    double cycles =
        nest_estimate_points(kernel, nest, stored) * (is_short ? 2 * GATHER_CYCLES : 1.5 * TRANSPOSE_CYCLES);
    // Partial results take the nest's layout, and are transposed only when they are combined.
    return (cycles + COPY_CYCLES) / (statement->accumulates ? estimate_tile_reuse(kernel, nest, stored) : 1);
}

// Whether vectorizing along `axis` reads a constant in its original layout, while other targets read only a packed
// copy.
static bool needs_second_copy(const Program *program, const Nest *nest, int axis) {
    FOR_EACH (expr, nest->exprs)
        if (expr->kind == EXPR_LOAD && expr->axes & nest->reduction_axes && has_packed_copy(program, expr->tensor) &&
            !(expr->axes & ~nest->reduction_axes & axis_to_set(axis)))
            return true;
    return false;
}

// Whether vectorizing along `axis` reads a widened constant in its original layout. A contraction would widen all of it
// at each call, and the object would hold a packed copy too if any other function reads one.
static bool leaves_widened_constant_unpacked(const Program *program, const Nest *nest, int axis) {
    FOR_EACH (expr, nest->exprs)
        if (is_widened_constant(program, expr) && expr->axes & nest->reduction_axes &&
            can_pack_constant(program, expr->operands[0]->tensor) &&
            !(expr->axes & ~nest->reduction_axes & axis_to_set(axis)))
            return true;
    return false;
}

static void add_option(const Program *program, const Kernel *kernel, const Nest *nest, int axis,
                       AxisOptionList *options) {
    RegisterBlock block = choose_register_block(program, kernel, nest, axis);
    AxisOption option = {axis, block.cycles, {0}};
    if (axis != NO_AXIS) {
        FOR_EACH (expr, nest->exprs) {
            if (expr->kind == EXPR_LOAD && expr->axes & AXIS(axis) && expr->tensor->memory_space != SPACE_REGISTER)
                add_load_cost(program, kernel, nest, &block.schedule, expr, &option);
            else if (expr->kind == EXPR_LOAD && nest->contraction.reuses_loads && block.schedule.loop_count > 0)
                add_broadcast_cost(program, kernel, nest, &block.schedule, expr, &option);
        }
        FOR_EACH (statement, nest->statements)
            option.cycles += estimate_store_penalty(program, kernel, nest, &block.schedule, &statement);
    }
    if (needs_second_copy(program, nest, axis))
        option.cycles *= program->target->is_fallback ? FALLBACK_SECOND_COPY_FACTOR : SECOND_COPY_FACTOR;
    if (leaves_widened_constant_unpacked(program, nest, axis))
        option.cycles *= UNPACKED_WIDENING_FACTOR;
    if (option.cycles < INFINITY)
        APPEND(program->compiler, *options, option);
}

// The run-time axes of a convolution's pixels that may be short, whatever their hints. Those are all of them if its
// channels are innermost, and all but the innermost in a variant for short rows.
static Axes find_unreliable_axes(const Program *program, const Kernel *kernel, const Nest *nest) {
    const Contraction *contraction = &nest->contraction;
    Axes pixel_axes = 0, axes = 0;
    if (program->variant.has_short_rows && contraction->n_axes)
        pixel_axes = contraction->n_axes & ~AXIS(get_last_axis(contraction->n_axes));
    else if (has_inner_channels(program, kernel) && __builtin_popcount(contraction->m_axes) > 1 && contraction->n_axes)
        pixel_axes = contraction->m_axes;
    FOR_EACH_BIT (p, pixel_axes)
        axes |= size_is_constant(nest->domain.sizes[p]) ? 0 : AXIS(p);
    return axes;
}

// The axis along which a contraction's packed matrix is contiguous, or NO_AXIS.
static int find_packed_column_axis(const Nest *nest) {
    FOR_EACH (expr, nest->exprs)
        if (nest->contraction.has_dot_products && expr->tensor && expr->tensor->layout.has_dense_panels)
            return index_get_axis(expr->index[1]);
    return NO_AXIS;
}

// Inner axes come first, so that they win ties.
static void list_options(const Program *program, const Kernel *kernel, const Nest *nest, AxisOptionList *options) {
    const Statement *first = &nest->statements.items[0];
    Axes axes =
        shape_axes(&nest->domain) & ~(kind_is_sequential(first->kind) ? nest->reduction_axes : nest->stacked_axis);
    axes &= ~find_unreliable_axes(program, kernel, nest);
    if (axes & axis_to_set(find_packed_column_axis(nest)) && is_enabled(program->compiler, "vectorize")) {
        add_option(program, kernel, nest, find_packed_column_axis(nest), options);
        return;
    }
    for (int p = nest->domain.rank - 1; p >= 0 && first->kind != STAGE_SORT; p--)
        if (axes & AXIS(p) && is_enabled(program->compiler, "vectorize"))
            add_option(program, kernel, nest, p, options);
    if (!first->target->layout.panel_width || options->count == 0)
        add_option(program, kernel, nest, NO_AXIS, options);
}

// ---- The search

// The terms of the cost of `choice` that depend on nest `only`, or all of them if that is -1.
static double estimate_choice_cycles(const Vectorizer *vectorizer, AxisChoice choice, int only) {
    double cycles = 0;
    for (int n = MAX(only, 0); n < vectorizer->count; n++) {
        if (!choice[n])
            continue;
        bool is_counted = only < 0 || n == only;
        cycles += is_counted ? choice[n]->cycles : 0;
        FOR_EACH (preference, choice[n]->preferences) {
            if (!choice[preference.writer] || !(is_counted || preference.writer == only))
                continue;
            // NO_AXIS if the writer stores one element at a time, so that any layout will do.
            int inner =
                find_varying_axis(preference.store, preference.tensor->shape.rank, choice[preference.writer]->axis);
            cycles += inner != NO_AXIS && inner != preference.inner ? preference.penalty : 0;
        }
    }
    return cycles;
}

static void choose_best_option(const Vectorizer *vectorizer, AxisChoice choice, int n) {
    const AxisOption *best = NULL;
    double min_cycles = 0;
    for (int i = 0; i < vectorizer->options[n].count; i++) {
        choice[n] = &vectorizer->options[n].items[i];
        double cycles = estimate_choice_cycles(vectorizer, choice, n);
        if (!best || cycles < min_cycles * 0.99) {
            best = choice[n];
            min_cycles = cycles;
        }
    }
    choice[n] = best;
}

// Completes `choice` outward from nest `first`, and refines it nest by nest. Returns the better of it and `best`.
static AxisChoice refine_choice(const Vectorizer *vectorizer, AxisChoice choice, int first, AxisChoice best) {
    for (int i = 0; i < vectorizer->count; i++) {
        int n = first + i < vectorizer->count ? first + i : vectorizer->count - 1 - i;
        if (!choice[n])
            choose_best_option(vectorizer, choice, n);
    }
    for (int i = 0; i < REFINEMENT_ROUNDS * vectorizer->count; i++)
        choose_best_option(vectorizer, choice, i % vectorizer->count);
    double best_cycles = best ? estimate_choice_cycles(vectorizer, best, -1) : INFINITY;
    return best_cycles * 0.99 <= estimate_choice_cycles(vectorizer, choice, -1) ? best : choice;
}

static AxisChoice choice_new(const Vectorizer *vectorizer) {
    return NEW_ARRAY(vectorizer->program->compiler, const AxisOption *, vectorizer->count);
}

static AxisChoice choose_along_kernel_axis(const Vectorizer *vectorizer, int k) {
    AxisChoice choice = choice_new(vectorizer);
    for (int n = 0; n < vectorizer->count; n++)
        for (int i = 0; i < vectorizer->options[n].count; i++)
            if (vectorizer->options[n].items[i].axis == vectorizer->kernel->nests.items[n]->tiling.axis[k])
                choice[n] = &vectorizer->options[n].items[i];
    return choice;
}

static AxisChoice search_choices(const Vectorizer *vectorizer) {
    AxisChoice best = refine_choice(vectorizer, choice_new(vectorizer), 0, NULL), first = best;
    for (int k = 0; k < vectorizer->kernel->axis_count && vectorizer->count > 1; k++)
        best = refine_choice(vectorizer, choose_along_kernel_axis(vectorizer, k), 0, best);
    for (int n = 0; n < vectorizer->count && vectorizer->count > 1; n++) {
        int costlier_count = 0;
        for (int other = 0; other < vectorizer->count; other++)
            costlier_count +=
                first[other]->cycles > first[n]->cycles || (first[other]->cycles == first[n]->cycles && other < n);
        for (int i = 0; i < vectorizer->options[n].count && costlier_count < SEEDED_NESTS; i++) {
            AxisChoice seeded = choice_new(vectorizer);
            seeded[n] = &vectorizer->options[n].items[i];
            best = refine_choice(vectorizer, seeded, n, best);
        }
    }
    return best;
}

// ---- Applying the choice

static void choose_layout(const Vectorizer *vectorizer, AxisChoice choice, int n, const Statement *statement) {
    Tensor *tensor = statement->target;
    int inner = find_varying_axis(statement->store, tensor->shape.rank, choice[n]->axis);
    double max_penalty = 0;
    for (int reader = n + 1; reader < vectorizer->count; reader++) {
        FOR_EACH (preference, choice[reader]->preferences) {
            if (preference.tensor == tensor && preference.penalty > max_penalty) {
                tensor->layout.inner_axis = preference.inner;
                max_penalty = preference.penalty;
            }
        }
    }
    if (inner != NO_AXIS)
        tensor->layout.inner_axis = inner;
}

void vectorize_nests(Program *program, Kernel *kernel) {
    Vectorizer vectorizer = {program, kernel, kernel->nests.count,
                             NEW_ARRAY(program->compiler, AxisOptionList, kernel->nests.count)};
    for (int n = 0; n < vectorizer.count; n++)
        list_options(program, kernel, kernel->nests.items[n], &vectorizer.options[n]);
    AxisChoice choice = search_choices(&vectorizer);
    for (int n = 0; n < vectorizer.count; n++) {
        Nest *nest = kernel->nests.items[n];
        FOR_EACH (statement, nest->statements)
            if (has_free_layout(statement.target))
                choose_layout(&vectorizer, choice, n, &statement);
        nest->schedule = choose_register_block(program, kernel, nest, choice[n]->axis).schedule;
        // Rows of whole vectors need no masks.
        FOR_EACH (statement, nest->statements)
            if (has_free_layout(statement.target) && !nest->schedule.flattened &&
                find_varying_axis(statement.store, statement.target->shape.rank, choice[n]->axis) != NO_AXIS)
                statement.target->layout.padding = nest->schedule.lanes;
    }
}
