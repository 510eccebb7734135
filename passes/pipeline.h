// The pass manager, from a function's graph to its launch plans.
#pragma once

#include "passes/backend.h"

typedef struct PipelineOptions {
    const char *dump_pass; // the pass after which to print the IR, or NULL
    Text *dump_output;
    Text *explanation; // where to describe the kernels, or NULL
    bool summarizes;   // the explanation starts with a summary, and omits repeated kernels
    Text *dot_graph;   // where to print them as a Graphviz graph, or NULL
} PipelineOptions;

typedef struct FastPaths {
    Graph *graph;    // a copy of the optimized graph with guarded fast paths (graph/guard.h), or NULL if none applies
    Variant variant; // if it has a condition, they save time only at those sizes
} FastPaths;

// The names of the passes, in order.
StringList pipeline_list_passes(Compiler *c, const Backend *backend);
// Runs the target-independent passes.
void pipeline_optimize(Graph *graph, const PipelineOptions *options);
FastPaths pipeline_add_fast_paths(Graph *graph, const Target *target, const PipelineOptions *options);
// Runs the backend's passes. compiler_free(program->compiler) releases all of the result but its plan.
Program *pipeline_lower(Graph *graph, const Backend *backend, const Target *target, Variant variant,
                        const PipelineOptions *options);
// Runs all but the last of them on a loop's body, which its parent lowers to the loop IR.
Program *pipeline_schedule_body(Program *parent, const LoopCall *call);
void pipeline_run_kernel_passes(Program *program, Kernel *kernel);

// ---- multiversion.c

// Returns the function's plans for one target. If there is one for small sizes, it comes first.
LaunchPlanList build_launch_plans(Graph *graph, const Backend *backend, const Target *target,
                                  const PipelineOptions *options);
// As build_launch_plans(), for a function with `fast_paths`.
LaunchPlanList build_guarded_plans(Graph *graph, const FastPaths *fast_paths, const Backend *backend,
                                   const Target *target, const PipelineOptions *options);
// Returns the plan that runs when a guard fails: `graph`, which has no fast paths, compiled for small code.
LaunchPlan *build_plain_plan(Graph *graph, const Backend *backend, const Target *lowest_target);
// As size_estimate(), with `hints` in place of those symbols' own.
double estimate_with_hints(Size size, SizeHintList hints);
