// Multiversioning on a CPU: some of the main variant's choices are slow at small sizes, whatever the tile sizes.
#include "passes/cpu/schedule.h"
#include "passes/loops/loops.h"
#include "passes/pipeline.h"

#include <limits.h>

enum { MAX_FEW_ROWS = 6, FEW_ROWS_HINT = 2 }; // empirical

typedef struct SmallSizeCase {
    Size metric; // what the entry dispatches on, or NULL if the case does not apply
    int64_t max_metric, metric_hint;
    Size large_size; // or NULL; its symbols that are not in `metric` get new hints too
    int64_t large_size_hint;
    Variant variant; // a condition, if it has one, must hold too
} SmallSizeCase;

// ---- A contraction packs its weights and works in blocks of rows. With few rows, reading the weights dominates.

// The run-time number of rows that `stage` multiplies static-shape weights by, or NULL if it has no such operands.
static Size get_dynamic_row_count(const Program *program, const Stage *stage) {
    enum { MIN_WEIGHT_BYTES = 32 << 10 }; // empirical
    SizePool *sizes = program->graph->sizes;
    FOR_EACH (load, stage->loads) {
        Size weights = shape_elements_along(sizes, &stage->domain, load->axes);
        Size rows = shape_elements_along(sizes, &stage->domain, ~load->axes);
        if (size_is_constant(weights) && weights->constant * dtype_bytes(load->dtype) >= MIN_WEIGHT_BYTES &&
            !size_is_constant(rows))
            return rows;
    }
    return NULL;
}

// Dispatches on the rows of the largest such contraction, unless another reduces over them: training rarely has few.
static SmallSizeCase find_few_rows_case(const Program *program) {
    SmallSizeCase small = {.max_metric = MAX_FEW_ROWS, .metric_hint = FEW_ROWS_HINT};
    double max_terms = 0;
    FOR_EACH (stage, program->stages) {
        double terms = shape_estimate_elements(&stage->domain, ~(Axes)0);
        if (stage->contraction.reuses_loads && terms > max_terms && get_dynamic_row_count(program, stage)) {
            small.metric = get_dynamic_row_count(program, stage);
            max_terms = terms;
        }
    }
    FOR_EACH (stage, program->stages)
        if (stage->contraction.reuses_loads && shape_count_dynamic_dims(&stage->output->shape, ~(Axes)0) == 0 &&
            shape_elements_along(program->graph->sizes, &stage->domain, stage->reduction_axes) == small.metric)
            small.metric = NULL;
    small.variant = (Variant){.name = "small"};
    return small;
}

// ---- A superlinear tensor is recomputed instead of stored. While it fits in cache, storing it is faster.

static SmallSizeCase find_small_superlinear_case(const Program *program) {
    static const double MIN_RECOMPUTED_FRACTION = 0.1; // empirical, as are the fractions of L3
    SmallSizeCase small = {.max_metric = program->target->l3_bytes / 8,
                           .variant = {.name = "small", .stores_superlinear = true}};
    small.metric_hint = small.max_metric / 8;
    double cycles = 0, recomputed_cycles = 0;
    FOR_EACH (stage, program->stages) {
        cycles += estimate_stage_cycles(program, stage);
        recomputed_cycles += stage->is_recomputed ? estimate_stage_cycles(program, stage) : 0;
        const Tensor *output = stage->output;
        if (output->is_superlinear && (!small.metric || tensor_estimate_bytes(output) > size_estimate(small.metric)))
            small.metric =
                size_times(shape_count_elements(program->graph->sizes, &output->shape), dtype_bytes(output->dtype));
    }
    small.metric = recomputed_cycles >= MIN_RECOMPUTED_FRACTION * cycles ? small.metric : NULL;
    return small;
}

// ---- The main variant assumes that every run-time axis of a contraction is long.

// The costliest contraction, if the contractions are most of the work and at most `max_count`. Otherwise NULL.
static const Stage *find_dominant_contraction(const Program *program, int max_count) {
    const Stage *costliest = NULL;
    double contraction_cycles = 0, total_cycles = 0;
    FOR_EACH (stage, program->stages) {
        double cycles = estimate_stage_cycles(program, stage);
        total_cycles += cycles;
        if (!stage->contraction.m_axes || !stage->contraction.n_axes)
            continue;
        contraction_cycles += cycles;
        max_count--;
        if (!costliest || cycles > estimate_stage_cycles(program, costliest))
            costliest = stage;
    }
    return max_count >= 0 && 2 * contraction_cycles > total_cycles ? costliest : NULL;
}

static Size count_points(const Program *program, const Stage *stage, Axes axes) {
    return shape_elements_along(program->graph->sizes, &stage->domain, axes);
}

// The rows of a convolution's image fill few vectors. The variant vectorizes along the output channels instead.
static SmallSizeCase find_short_rows_case(const Program *program, int max_contractions) {
    enum { MIN_CHANNELS = 16, MAX_WIDTH = 47, WIDTH_HINT = 8, PIXELS_HINT = 512 }; // empirical
    const Stage *stage = find_dominant_contraction(program, max_contractions);
    Axes pixel_axes = stage ? stage->contraction.n_axes : 0;
    if (__builtin_popcount(pixel_axes) < 2)
        return (SmallSizeCase){0};
    Size width = stage->domain.sizes[get_last_axis(pixel_axes)];
    Size channels = count_points(program, stage, stage->contraction.m_axes);
    if (size_is_constant(width) || size_estimate(channels) < MIN_CHANNELS)
        return (SmallSizeCase){0};
    if (__builtin_popcount(pixel_axes) > 2) // a batch keeps its hint, so that one image still divides into tasks
        pixel_axes &= pixel_axes - 1;
    return (SmallSizeCase){.metric = width,
                           .max_metric = MAX_WIDTH,
                           .metric_hint = WIDTH_HINT,
                           .large_size = count_points(program, stage, pixel_axes),
                           .large_size_hint = PIXELS_HINT,
                           .variant = {.name = "short_rows", .has_short_rows = true}};
}

// A small result of a long sum has too few tiles to run in parallel, and its operands outgrow the caches. The variant
// tiles the sum. If the result `is_tiny`, the operands are not worth packing.
static SmallSizeCase find_long_sum_case(const Program *program, const Stage *stage, bool is_tiny) {
    enum { MIN_TERMS = 2048, TERMS_HINT = 1 << 17, MAX_EXTENT = 128, MAX_TINY_EXTENT = 8 }; // empirical
    const Contraction *contraction = &stage->contraction;
    Size term_count = count_points(program, stage, contraction->k_axes);
    return (SmallSizeCase){
        .metric = size_max(count_points(program, stage, contraction->m_axes),
                           count_points(program, stage, contraction->n_axes)),
        .max_metric = is_tiny ? MAX_TINY_EXTENT : MAX_EXTENT,
        .metric_hint = is_tiny ? MAX_TINY_EXTENT / 2 : MAX_EXTENT,
        .large_size = term_count,
        .large_size_hint = TERMS_HINT,
        .variant = {.condition = size_plus(term_count, -MIN_TERMS), .name = is_tiny ? "tiny_result" : "long_sum"}};
}

// The contraction is nearly a matrix-vector product, since `axes` of `stage` have few points. Not if any contraction
// sums over as many terms, as attention does over its keys.
static SmallSizeCase find_matrix_vector_case(const Program *program, const Stage *stage, Axes axes, const char *name) {
    enum { MIN_TERMS = 16, MATRIX_ELEMENTS_HINT = 1 << 20 }; // empirical
    Size point_count = count_points(program, stage, axes), matrix_elements = count_points(program, stage, ~axes);
    if (size_is_constant(matrix_elements)) // find_few_rows_case() has decided
        return (SmallSizeCase){0};
    FOR_EACH (other, program->stages)
        if (other->contraction.reuses_loads && count_points(program, other, other->reduction_axes) == point_count)
            return (SmallSizeCase){0};
    return (SmallSizeCase){
        .metric = point_count,
        .max_metric = MAX_FEW_ROWS,
        .metric_hint = FEW_ROWS_HINT,
        .large_size = matrix_elements,
        .large_size_hint = MATRIX_ELEMENTS_HINT,
        .variant = {.condition = size_plus(count_points(program, stage, stage->reduction_axes), -MIN_TERMS),
                    .name = name}};
}

// ---- The main variant reduces one row at a time. With short rows, each would wait for the latency of its reductions.

static bool reduces_last_axis(const Stage *stage) {
    return stage->kind == STAGE_REDUCE && stage->domain.rank > 1 &&
           stage->reduction_axes == AXIS(stage->domain.rank - 1);
}

// Dispatches on the length of the rows, if the function is a few passes over them, as a softmax or a normalization is.
static SmallSizeCase find_short_reductions_case(const Program *program) {
    enum { MIN_REDUCTIONS = 2, MAX_STAGES = 24 };                                      // they bound compile time
    enum { MAX_LENGTH = 31, LENGTH_HINT = 8, MIN_ROWS = 16, ELEMENTS_HINT = 1 << 18 }; // empirical
    const Stage *first = NULL;
    int reduction_count = 0;
    FOR_EACH (stage, program->stages) {
        if (stage->contraction.reuses_loads)
            return (SmallSizeCase){0};
        first = !first && reduces_last_axis(stage) ? stage : first;
        reduction_count += reduces_last_axis(stage) && shape_equals(&stage->domain, &first->domain);
    }
    if (reduction_count < MIN_REDUCTIONS || program->stages.count > MAX_STAGES || program_is_loop(program) ||
        !is_enabled(program->compiler, "multiversion-short-reductions"))
        return (SmallSizeCase){0};
    return (SmallSizeCase){
        .metric = count_points(program, first, first->reduction_axes),
        .max_metric = MAX_LENGTH,
        .metric_hint = LENGTH_HINT,
        .large_size = count_points(program, first, ~(Axes)0),
        .large_size_hint = ELEMENTS_HINT,
        .variant = {.condition = size_plus(count_points(program, first, ~first->reduction_axes), -MIN_ROWS),
                    .name = "short_reductions",
                    .is_shared = true}};
}

// ---- A depthwise convolution is vectorized along its rows, which in a small image are mostly a masked remainder.

static Axes find_position_axes(const Stage *stage) {
    Axes axes = 0;
    FOR_EACH (load, stage->loads)
        axes |= stage_get_window_axes(stage, load);
    return axes;
}

// The costliest stage that slides a window over each channel of an image, if those are most of the work, or NULL.
static const Stage *find_dominant_window(const Program *program) {
    const Stage *costliest = NULL;
    double window_cycles = 0, total_cycles = 0;
    FOR_EACH (stage, program->stages) {
        double cycles = estimate_stage_cycles(program, stage);
        total_cycles += cycles;
        if (__builtin_popcount(find_position_axes(stage)) < 2 ||
            (stage->contraction.m_axes && stage->contraction.n_axes))
            continue;
        window_cycles += cycles;
        if (!costliest || cycles > estimate_stage_cycles(program, costliest))
            costliest = stage;
    }
    return 2 * window_cycles > total_cycles ? costliest : NULL;
}

// The variant's hints make the channels the better vector axis, even though the image must be transposed.
static SmallSizeCase find_small_image_case(const Program *program) {
    enum { MIN_CHANNELS = 16, MAX_WIDTH = 15, PIXELS_HINT = 16, BATCH_HINT = 4 }; // empirical
    const Stage *stage = find_dominant_window(program);
    Axes pixel_axes = stage ? find_position_axes(stage) : 0;
    Axes outer_axes = stage ? shape_axes(&stage->domain) & ~(pixel_axes | stage->reduction_axes) : 0;
    if (!outer_axes || !is_enabled(program->compiler, "multiversion-images"))
        return (SmallSizeCase){0};
    int channel_axis = get_last_axis(outer_axes);
    Size width = stage->domain.sizes[get_last_axis(pixel_axes)];
    Size condition = size_min(size_plus(stage->domain.sizes[channel_axis], -MIN_CHANNELS),
                              size_plus(size_times(width, -1), MAX_WIDTH));
    return (SmallSizeCase){.metric = count_points(program, stage, pixel_axes),
                           .max_metric = (int64_t)MAX_WIDTH * MAX_WIDTH,
                           .metric_hint = PIXELS_HINT,
                           .large_size = count_points(program, stage, outer_axes & ~AXIS(channel_axis)),
                           .large_size_hint = BATCH_HINT,
                           .variant = {.condition = condition, .name = "small_image"}};
}

// ---- From cases to variants

// Halves the hints of the metric's symbols, the largest first, until its estimate is at most `metric_hint`.
static SizeHintList choose_small_hints(Compiler *c, const SmallSizeCase *small) {
    SizeList symbols = {0};
    SizeHintList hints = {0};
    size_collect_symbols(small->metric, &symbols);
    FOR_EACH (symbol, symbols)
        APPEND(c, hints, (SizeHint){symbol, (int64_t)size_estimate(symbol)});
    while (estimate_with_hints(small->metric, hints) > (double)small->metric_hint) {
        SizeHint *largest = hints.items;
        for (int i = 1; i < hints.count; i++)
            largest = hints.items[i].value > largest->value ? &hints.items[i] : largest;
        int64_t halved = MAX(largest->value / 2, MAX(size_interval(largest->symbol).min, 1));
        if (halved >= largest->value)
            break;
        largest->value = halved;
    }
    return hints;
}

// Adds hints for the other symbols of `large_size`: the least common power of two at which it reaches its hint.
static void add_large_hints(Compiler *c, const SmallSizeCase *small, SizeHintList *hints) {
    SizeList symbols = {0};
    size_collect_symbols(small->metric, &symbols);
    size_collect_symbols(small->large_size, &symbols);
    int first = hints->count;
    for (int i = first; i < symbols.count; i++)
        APPEND(c, *hints, (SizeHint){symbols.items[i], 1});
    for (int64_t value = 2; value <= small->large_size_hint; value *= 2) {
        for (int i = first; i < hints->count; i++)
            hints->items[i].value = value;
        if (estimate_with_hints(small->large_size, *hints) >= (double)small->large_size_hint)
            break;
    }
}

// Returns whether the case applies at some sizes and not at others. If so, appends its variant.
static bool add_variant(Compiler *c, VariantList *variants, SmallSizeCase small) {
    if (!small.metric || small.metric->is_computed || size_is_constant(small.metric) ||
        (small.large_size && small.large_size->is_computed))
        return false;
    Variant variant = small.variant;
    variant.condition = size_plus(size_times(small.metric, -1), small.max_metric);
    variant.hints = choose_small_hints(c, &small);
    if (small.large_size)
        add_large_hints(c, &small, &variant.hints);
    if (small.variant.condition)
        variant.condition = size_min(variant.condition, small.variant.condition);
    if (estimate_with_hints(variant.condition, variant.hints) < 0 || size_is_nonnegative(variant.condition))
        return false;
    FOR_EACH (earlier, *variants)
        if (earlier.condition == variant.condition)
            return false;
    APPEND(c, *variants, variant);
    return true;
}

// Each variant costs as much compile time and code as the main one, so only a small function gets more than one.
VariantList choose_cpu_small_variants(const Program *main_program) {
    enum { MAX_CONTRACTIONS = 2 }; // in a small function
    Compiler *c = main_program->graph->compiler;
    VariantList variants = {0};
    SmallSizeCase few_rows = find_few_rows_case(main_program);
    if (add_variant(c, &variants, find_short_rows_case(main_program, few_rows.metric ? INT_MAX : MAX_CONTRACTIONS)) ||
        add_variant(c, &variants, few_rows) || add_variant(c, &variants, find_small_superlinear_case(main_program)) ||
        add_variant(c, &variants, find_short_reductions_case(main_program)) ||
        add_variant(c, &variants, find_small_image_case(main_program)))
        return variants;
    const Stage *stage = find_dominant_contraction(main_program, MAX_CONTRACTIONS);
    if (!stage || !is_enabled(c, "multiversion-contractions"))
        return variants;
    bool is_single = find_dominant_contraction(main_program, 1);
    if (is_single)
        add_variant(c, &variants, find_long_sum_case(main_program, stage, true));
    add_variant(c, &variants, find_matrix_vector_case(main_program, stage, stage->contraction.m_axes, "few_rows"));
    add_variant(c, &variants, find_matrix_vector_case(main_program, stage, stage->contraction.n_axes, "few_columns"));
    if (is_single)
        add_variant(c, &variants, find_long_sum_case(main_program, stage, false));
    return variants;
}
