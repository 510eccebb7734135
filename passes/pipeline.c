// The pass manager. It verifies the IR after each pass, and prints it for --dump.
#include "passes/pipeline.h"

#include "passes/graph/fold_constants.h"
#include "passes/graph/guard.h"
#include "passes/passes.h"

#include <string.h>

enum { MIN_FAST_PATH_VECTOR_BYTES = 16 }; // a target without vectors has too little memory for two plans

static void eliminate_dead_nodes(Graph *graph) {
    graph_rewrite(graph, NULL, NULL);
}

typedef struct GraphPass {
    const char *name;
    void (*run)(Graph *graph);
    bool is_optional;
} GraphPass;

static const GraphPass graph_passes[] = {
    {"graph", eliminate_dead_nodes, false},
    {"dead-variables", remove_dead_variables, .is_optional = true},
    {"if-convert", convert_branches, .is_optional = true},
    {"simplify-variables", simplify_variables, .is_optional = true},
    {"batch-hoist", hoist_from_loops, .is_optional = true},
    {"batch-sink", sink_from_loops, .is_optional = true},
    {"residuals", rematerialize_residuals, .is_optional = true},
    {"split-pairs", split_pairs, .is_optional = true},
    {"updates", lower_updates, false},
    {"split-variables", split_variables, .is_optional = true},
    {"fold", fold_constants, .is_optional = true},
    {"narrow", push_down_slices, .is_optional = true},
    {"simplify", simplify_graph, .is_optional = true},
    {"fold-scales", fold_scales, .is_optional = true},
    {"multiply-add", contract_multiply_adds, .is_optional = true},
    {"guess-sizes", assign_size_hints, .is_optional = true},
    {"outline", outline_regions, false},
};

static const GraphPass winograd_pass = {"winograd", rewrite_winograd_convolutions, false};

// A pass may run at two points of the pipeline.
static void append_unique_name(Compiler *c, StringList *names, const char *name) {
    FOR_EACH (listed, *names)
        if (strcmp(listed, name) == 0)
            return;
    APPEND(c, *names, name);
}

StringList pipeline_list_passes(Compiler *c, const Backend *backend) {
    StringList names = {0};
    for (int i = 0; i < COUNT_OF(graph_passes); i++)
        APPEND(c, names, graph_passes[i].name);
    if (backend->has_fast_paths)
        APPEND(c, names, winograd_pass.name);
    for (const Pass *pass = backend->passes; pass->name; pass++) {
        for (const KernelPass *inner = backend->kernel_passes; pass->run == schedule_kernels && inner->name; inner++)
            append_unique_name(c, &names, inner->name);
        APPEND(c, names, pass->name);
    }
    return names;
}

// Returns whether to run the pass.
static bool begin_pass(Graph *graph, const char *name, bool is_optional) {
    compiler_begin_pass(graph->compiler, name);
    return !is_optional || is_enabled(graph->compiler, name);
}

static bool is_dumped(const PipelineOptions *options, const char *name) {
    return options->dump_pass && strcmp(options->dump_pass, name) == 0;
}

static void run_graph_pass(Graph *graph, const GraphPass *pass, const PipelineOptions *options) {
    if (begin_pass(graph, pass->name, pass->is_optional))
        pass->run(graph);
    graph_verify(graph);
    if (is_dumped(options, pass->name))
        graph_print(options->dump_output, graph->outlined ? graph->outlined : graph);
}

void pipeline_optimize(Graph *graph, const PipelineOptions *options) {
    for (int i = 0; i < COUNT_OF(graph_passes); i++)
        run_graph_pass(graph, &graph_passes[i], options);
}

FastPaths pipeline_add_fast_paths(Graph *graph, const Target *target, const PipelineOptions *options) {
    Graph *plain = graph->outlined ? graph->outlined : graph;
    compiler_begin_pass(graph->compiler, winograd_pass.name);
    Variant variant;
    if (target->vector_bytes < MIN_FAST_PATH_VECTOR_BYTES || !graph_can_restart(graph) ||
        !prepare_winograd_convolutions(plain, &variant)) {
        if (is_dumped(options, winograd_pass.name))
            graph_print(options->dump_output, plain);
        return (FastPaths){0};
    }
    FastPaths fast_paths = {graph_clone(plain), variant};
    run_graph_pass(fast_paths.graph, &winograd_pass, options);
    return fast_paths;
}

void pipeline_run_kernel_passes(Program *program, Kernel *kernel) {
    const char *outer_pass = program->graph->compiler->pass;
    const Backend *backend = program->backend;
    const KernelPass *pass = kernel->is_for_message ? backend->message_kernel_passes : backend->kernel_passes;
    for (; pass->name; pass++) {
        if (begin_pass(program->graph, pass->name, pass->is_optional))
            pass->run(program, kernel);
        kernel_verify(program, kernel);
        if (is_dumped(program->options, pass->name))
            kernel_print(program->options->dump_output, program, kernel);
    }
    compiler_begin_pass(program->graph->compiler, outer_pass);
}

static void run_program_pass(Program *program, const Pass *pass) {
    const PipelineOptions *options = program->options;
    if (begin_pass(program->graph, pass->name, pass->is_optional))
        pass->run(program);
    program_verify(program);
    FOR_EACH (function, program->plan->functions) {
        function_verify(program->compiler, function);
        if (is_dumped(options, pass->name))
            function_print(options->dump_output, function);
    }
    if (is_dumped(options, pass->name) && program->plan->functions.count == 0)
        program_print(options->dump_output, program);
}

static void configure_program(Program *program, const Backend *backend, Variant variant,
                              const PipelineOptions *options) {
    program->backend = program->plan->backend = backend;
    program->options = options;
    program->variant = variant;
    program->plan->condition = variant.condition;
    program->plan->variant_name = variant.name;
    program->plan->is_shared = variant.is_shared;
}

Program *pipeline_schedule_body(Program *parent, const LoopCall *call) {
    const char *outer_pass = parent->graph->compiler->pass;
    Program *program = program_new(call->loop->body, parent->target, parent);
    program->call = call;
    configure_program(program, parent->backend, parent->variant, parent->options);
    for (const Pass *pass = parent->backend->passes; pass->run != lower_to_loops; pass++)
        run_program_pass(program, pass);
    compiler_begin_pass(parent->graph->compiler, outer_pass);
    return program;
}

Program *pipeline_lower(Graph *graph, const Backend *backend, const Target *target, Variant variant,
                        const PipelineOptions *options) {
    Program *program = program_new(graph->outlined ? graph->outlined : graph, target, NULL);
    configure_program(program, backend, variant, options);
    for (const Pass *pass = backend->passes; pass->name; pass++)
        run_program_pass(program, pass);
    if (options->explanation && options->summarizes && !variant.condition)
        summarize_program(options->explanation, program);
    if (options->explanation)
        explain_program(options->explanation, program);
    if (options->dot_graph)
        print_dot_graph(options->dot_graph, program);
    return program;
}
