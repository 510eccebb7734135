// Multiversioning. A function's main plan is tuned for large run-time sizes, and its tiles shrink at smaller ones. If
// the backend finds that insufficient, the function gets more plans, which the entry point selects by size.
#include "passes/pipeline.h"

// Exchanges each hint's value with its symbol's, so a second call undoes the first.
static void swap_hints(SizeHintList hints) {
    for (SizeHint *hint = hints.items; hint && hint < hints.items + hints.count; hint++) {
        int64_t previous = size_as_atom(hint->symbol)->symbol.hint;
        size_set_hint(hint->symbol, hint->value);
        hint->value = previous;
    }
}

double estimate_with_hints(Size size, SizeHintList hints) {
    swap_hints(hints);
    double estimate = size_estimate(size);
    swap_hints(hints);
    return estimate;
}

// The variants that the program needs, or else those of the first loop in it that needs any.
static VariantList choose_small_variants(const Program *program) {
    VariantList variants = program->backend->choose_small_variants(program);
    FOR_EACH (kernel, program->kernels)
        if (!variants.count && kernel_get_call(kernel))
            variants = choose_small_variants(kernel_get_call(kernel)->program);
    return variants;
}

// Also sets `*small_variants`, unless that is NULL.
static LaunchPlan *build_plan(Graph *graph, const Backend *backend, const Target *target, Variant variant,
                              const PipelineOptions *options, VariantList *small_variants) {
    if (variant.condition && options->explanation)
        text_add(options->explanation, "and where %s >= 0, ", size_string(variant.condition));
    swap_hints(variant.hints);
    Program *program = pipeline_lower(graph, backend, target, variant, options);
    swap_hints(variant.hints);
    if (small_variants && !target->is_fallback && is_enabled(graph->compiler, "multiversion"))
        *small_variants = choose_small_variants(program);
    LaunchPlan *plan = program->plan;
    compiler_free(program->compiler);
    return plan;
}

LaunchPlanList build_launch_plans(Graph *graph, const Backend *backend, const Target *target,
                                  const PipelineOptions *options) {
    Variant main_variant = backend->choose_main_variant ? backend->choose_main_variant(graph) : (Variant){0};
    VariantList small_variants = {0};
    LaunchPlan *main_plan = build_plan(graph, backend, target, main_variant, options, &small_variants);
    LaunchPlanList plans = {0};
    FOR_EACH (small, small_variants)
        if (!small.is_shared || !target->has_lower_level)
            APPEND(graph->compiler, plans, build_plan(graph, backend, target, small, options, NULL));
    APPEND(graph->compiler, plans, main_plan);
    return plans;
}

LaunchPlanList build_guarded_plans(Graph *graph, const FastPaths *fast_paths, const Backend *backend,
                                   const Target *target, const PipelineOptions *options) {
    if (!fast_paths->variant.condition) {
        LaunchPlanList plans = build_launch_plans(fast_paths->graph, backend, target, options);
        FOR_EACH (plan, plans)
            plan->is_guarded = true;
        return plans;
    }
    LaunchPlanList unguarded_plans = build_launch_plans(graph, backend, target, options), plans = {0};
    APPEND(graph->compiler, plans, build_plan(fast_paths->graph, backend, target, fast_paths->variant, options, NULL));
    plans.items[0]->is_guarded = true;
    FOR_EACH (plan, unguarded_plans)
        APPEND(graph->compiler, plans, plan);
    return plans;
}

LaunchPlan *build_plain_plan(Graph *graph, const Backend *backend, const Target *lowest_target) {
    Target *target = duplicate(graph->compiler, lowest_target, 1, sizeof(Target));
    target->name = target->is_fallback ? target->name : format(graph->compiler, "%s.plain", target->name);
    target->is_fallback = true;
    LaunchPlan *plan = build_launch_plans(graph, backend, target, &(PipelineOptions){0}).items[0];
    plan->is_plain = true;
    return plan;
}
