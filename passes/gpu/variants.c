// Chooses the size hints of a function's GPU variants. Tiles that are tuned for large sizes leave most SMs idle at
// small ones, and kernels that are worth a launch each at large sizes are not at small ones.
#include "passes/gpu/schedule.h"
#include "passes/pipeline.h"

#include <math.h>

// Work is counted in multiply-adds of contractions. All of these are estimates.
enum {
    SMALL_WORK_LOG2 = 27,     // about one launch's time on an H100
    THRESHOLD_WORK_LOG2 = 30, // between the two variants
    LARGE_WORK_LOG2 = 34,     // enough to fill every SM many times
    TERMS_PER_ELEMENT = 512,  // multiply-adds that take as long as storing one element
    MIN_HINT = 32,
    MAX_DOUBLINGS = 16,
};
// Estimates. Fewer rows than the first, if at least as long as the second, get a plan that is tuned for the other two.
enum { MIN_FULL_GRID = 128, MIN_LONG_ROW = 1 << 15, FEW_ROWS_HINT = 4, LONG_ROW_HINT = 1 << 20 };

static void update_max_work(Size *metric, const Node *node, int weight, SizeHintList hints) {
    Size work = size_upper_bound(shape_count_elements(node->graph->sizes, &node->shape));
    if (!size_is_constant(work) &&
        (!*metric || estimate_with_hints(work, hints) * weight > estimate_with_hints(*metric, hints)))
        *metric = size_times(work, weight);
}

// Returns the work of the largest node that depends on run-time sizes, or NULL.
static Size find_dispatch_metric(const Graph *graph, SizeHintList hints) {
    Size metric = NULL;
    FOR_EACH (node, graph->nodes) {
        if (node->kind == NODE_REDUCE)
            update_max_work(&metric, node->operands[0], 1, hints);
        if (node->kind == NODE_PARAMETER || node_is_materialized(node))
            update_max_work(&metric, node, TERMS_PER_ELEMENT, hints);
    }
    FOR_EACH (result, graph->results)
        update_max_work(&metric, result, TERMS_PER_ELEMENT, hints);
    return metric;
}

static SizeHintList scale_hints(const Graph *graph, int doublings) {
    SizeHintList hints = {0};
    FOR_EACH (dim, graph->dims) {
        Interval range = size_interval(dim);
        int64_t hint = (int64_t)MAX(ldexp(size_estimate(dim), doublings), MIN(size_estimate(dim), MIN_HINT));
        APPEND(graph->compiler, hints, (SizeHint){dim, MAX(MIN(hint, range.max), range.min)});
    }
    FOR_EACH (computed, graph->computed_sizes)
        APPEND(graph->compiler, hints,
               (SizeHint){computed.symbol, (int64_t)estimate_with_hints(size_upper_bound(computed.symbol), hints)});
    return hints;
}

// Returns the graph's hints, scaled by the largest power of two that keeps the work within 1.5 * 2^work_log2.
static SizeHintList choose_hints(const Graph *graph, int work_log2) {
    for (int doublings = MAX_DOUBLINGS;; doublings--) {
        SizeHintList hints = scale_hints(graph, doublings);
        Size metric = find_dispatch_metric(graph, hints);
        if (!metric)
            return (SizeHintList){0};
        if (estimate_with_hints(metric, hints) <= ldexp(1.5, work_log2) || doublings == -MAX_DOUBLINGS)
            return hints;
    }
}

Variant choose_gpu_main_variant(const Graph *graph) {
    return (Variant){.hints = choose_hints(graph, LARGE_WORK_LOG2)};
}

// A single memory-bound kernel has small tiles already.
static bool is_size_sensitive(const LaunchPlan *plan, SizeHintList hints) {
    enum { FLOPS_PER_BYTE = 16 };
    int weight = 0;
    HostOpList ops = host_ops_flatten(plan->graph->compiler, plan->ops);
    FOR_EACH (op, ops)
        if (op.kind == HOST_LAUNCH)
            weight += 1 + (estimate_with_hints(op.launch->flops, hints) >
                           FLOPS_PER_BYTE * estimate_with_hints(op.launch->bytes, hints));
    return weight > 1;
}

// NVRTC's time is proportional to the code, and a plan for small sizes adds over half. A main plan of this many
// loop IR instructions already takes it about ten seconds.
static bool exceeds_code_budget(const LaunchPlan *plan) {
    enum { MAX_INSTRUCTIONS = 20000 };
    int instruction_count = 0;
    FOR_EACH (function, plan->functions)
        instruction_count += function->inst_count;
    return instruction_count > MAX_INSTRUCTIONS && is_enabled(plan->graph->compiler, "limit-variants");
}

static void add_small_variant(const Program *main_program, VariantList *variants) {
    Size metric = find_dispatch_metric(main_program->graph, main_program->variant.hints);
    Size condition = metric ? size_plus(size_times(metric, -1), (INT64_C(1) << THRESHOLD_WORK_LOG2) - 1) : NULL;
    if (!metric || !is_size_sensitive(main_program->plan, main_program->variant.hints) ||
        size_interval(condition).max < 0 || exceeds_code_budget(main_program->plan))
        return;
    SizeHintList hints = choose_hints(main_program->graph, SMALL_WORK_LOG2);
    APPEND(main_program->graph->compiler, *variants, (Variant){condition, "small", .hints = hints});
}

// ---- A few long rows, which must be split among blocks to fill the GPU

// Appends hints at which `size` is about `target`. Returns false if it has a symbol that is not a dimension of the
// function, or that has a hint already.
static bool append_hints(const Graph *graph, SizeHintList *hints, Size size, double target) {
    SizeList symbols = {0};
    size_collect_symbols(size, &symbols);
    int first = hints->count;
    FOR_EACH (symbol, symbols) {
        bool is_usable = false;
        FOR_EACH (dim, graph->dims)
            is_usable |= dim == symbol;
        FOR_EACH (hint, *hints)
            is_usable &= hint.symbol != symbol;
        if (!is_usable)
            return false;
        APPEND(graph->compiler, *hints, (SizeHint){symbol, MAX(size_interval(symbol).min, 1)});
    }
    for (int step = 0; symbols.count && step < MAX_DOUBLINGS * 2 && estimate_with_hints(size, *hints) < target;
         step++) {
        SizeHint *hint = &hints->items[first + step % symbols.count];
        hint->value = MIN(2 * MIN(hint->value, SIZE_LIMIT), size_interval(hint->symbol).max);
    }
    return true;
}

// Returns a variant with no condition if `fused` can't have a few long rows, each of which one block would take.
static Variant make_few_rows_variant(const Graph *graph, const FusedStage *fused) {
    const Stage *stage = fused->stage;
    Axes tiled_axes = tiling_get_axes(&fused->tiling);
    Size row_count = shape_elements_along(graph->sizes, &stage->domain, tiled_axes);
    Size row_length = shape_elements_along(graph->sizes, &stage->domain, stage->reduction_axes & ~tiled_axes);
    Size condition =
        size_min(size_plus(size_times(row_count, -1), MIN_FULL_GRID - 1), size_plus(row_length, -MIN_LONG_ROW));
    Variant variant = {.name = "few_rows"};
    if (stage->kind != STAGE_SCATTER && !size_is_constant(row_count) && size_interval(condition).max >= 0 &&
        append_hints(graph, &variant.hints, row_count, FEW_ROWS_HINT) &&
        append_hints(graph, &variant.hints, row_length, LONG_ROW_HINT))
        variant.condition = condition;
    return variant;
}

// Each variant costs compile time, so in a large function only a kernel that takes much of the time gets one.
static void add_few_rows_variant(const Program *main_program, VariantList *variants) {
    enum { MAX_SMALL_FUNCTION_KERNELS = 8 };
    bool is_large = main_program->kernels.count > MAX_SMALL_FUNCTION_KERNELS;
    double total_cycles = 0;
    FOR_EACH (kernel, main_program->kernels)
        total_cycles += kernel->cycles;
    FOR_EACH (kernel, main_program->kernels) {
        if (kernel_get_call(kernel) || kernel_has_mma(kernel->representative) ||
            (is_large && kernel->cycles < total_cycles / 3))
            continue;
        FOR_EACH (fused, kernel->representative->stages) {
            Variant variant = make_few_rows_variant(main_program->graph, &fused);
            if (variant.condition && is_enabled(main_program->compiler, "few-rows")) {
                APPEND(main_program->graph->compiler, *variants, variant);
                return;
            }
        }
    }
}

VariantList choose_gpu_small_variants(const Program *main_program) {
    VariantList variants = {0};
    if (!main_program->parent)
        add_few_rows_variant(main_program, &variants);
    add_small_variant(main_program, &variants);
    return variants;
}
