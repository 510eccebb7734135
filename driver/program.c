// The compilation of one source file.
#include "driver/program.h"

#include "codegen/cuda/module.h"
#include "codegen/llvm/compile.h"
#include "driver/checkpoint.h"
#include "driver/progress.h"
#include "driver/runtime_path.h"
#include "driver/state.h"
#include "passes/cpu/backend.h"
#include "passes/gpu/backend.h"
#include "passes/pipeline.h"
#include "runtime/abi.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// A bound tensor may be widened, transposed, and packed for each target.
enum { MAX_BOUND_DATA_COPIES = 12 };

static void pack_integer_weights(Compilation *compilation, Graph *const *graphs, int count) {
    Compiler *c = compilation->compiler;
    const Options *options = compilation->options;
    DotProducts dot_products = options->frontend.device != DEVICE_CPU                  ? DOT_PRODUCTS_NONE
                               : options->machine->architecture == ARCHITECTURE_X86_64 ? DOT_PRODUCTS_UNSIGNED
                                                                                       : DOT_PRODUCTS_SIGNED;
    compiler_begin_pass(c, "quantize");
    if (dot_products && is_enabled(c, "pack-integer-products"))
        pack_integer_products(graphs, count);
    if (options->quantize_format == QUANTIZE_NONE)
        return;
    // The first use of a weight chooses its blocks, and a backward pass must get those of the forward pass.
    LIST(Graph *) users = {0};
    FOR_EACH (graph, compilation->module->primal_functions)
        APPEND(c, users, graph);
    for (int i = 0; i < count; i++)
        APPEND(c, users, graphs[i]);
    compilation->quantized_names =
        quantize_weights(c, users.items, users.count, options->quantize_format, dot_products);
    if (!compilation->quantized_names.count)
        fail(c,
             "--quantize changes nothing: --bind gives %s no linear layer or embedding whose rows are a multiple of 32 "
             "long",
             options->source);
}

Compilation *compilation_load(Compiler *c, const Options *options) {
    Compilation *compilation = NEW(c, Compilation);
    *compilation = (Compilation){.compiler = c, .options = options, .outputs.compiler = c, .dot_graph.compiler = c};
    progress_show(format(c, "tracing %s", options->source));
    FrontendOptions frontend = options->frontend;
    StringList bound_inputs = {0};
    FOR_EACH (path, options->bound_files) {
        APPEND(c, frontend.checkpoints, checkpoint_load(c, path, MAX_BOUND_DATA_COPIES, &bound_inputs));
        if (!LAST(frontend.checkpoints).tensors.count)
            fail(c, "%s holds no tensor to bind", path);
    }
    if (!frontend.allows_partial_binding)
        check_shards_complete(c, options->bound_files);
    const Module *module = compilation->module = frontend_load(c, options->source, &frontend);
    FOR_EACH (path, module->files)
        APPEND(c, compilation->outputs.inputs, path);
    FOR_EACH (path, bound_inputs)
        APPEND(c, compilation->outputs.inputs, path);
    compilation->function_count = module->functions.count;
    LIST(Graph *) graphs = {0};
    FOR_EACH (graph, module->functions)
        APPEND(c, graphs, graph);
    if (module->initializer)
        APPEND(c, graphs, module->initializer);
    pack_integer_weights(compilation, graphs.items, graphs.count);
    compilation->signatures = signatures_new(c, &compilation->symbols, options->prefix, graphs.items, graphs.count);
    if (module->initializer)
        compilation->state = state_create_interface(compilation);
    progress_clear();
    return compilation;
}

// Returns the target for --dump and --explain: the one that would run on this CPU, or else the highest level.
static const Target *get_reported_target(const Machine *machine, bool skips_fallback) {
    FOR_EACH (target, machine->targets)
        if ((!machine->is_host || target->level <= tdsl_cpu_level()) && !(skips_fallback && target->is_fallback))
            return target;
    return machine->targets.items[0];
}

// Also runs as a deferred cleanup, so that the output so far is printed even if a later pass fails.
static void print_report(void *text) {
    if (((Text *)text)->length)
        progress_clear();
    fputs(text_string(text), stdout);
    *(Text *)text = (Text){.compiler = ((Text *)text)->compiler};
}

static bool has_dot_products(const Graph *graph) {
    FOR_EACH (node, graph->nodes)
        if (node->kind == NODE_POINTWISE && op_is_dot(node->op))
            return true;
    return false;
}

// Names the plan's kernels, and starts to generate their machine code while the next plans are built.
static void emit_cpu_kernels(const Compilation *compilation, const Signature *signature, const LaunchPlan *plan) {
    entry_name_kernels(signature, plan);
    if (compilation->codegen)
        codegen_add_kernels(compilation->codegen, collect_reachable_functions(compilation->compiler, plan->functions));
}

static LaunchPlanList build_cpu_plans(const Compilation *compilation, const Signature *signature,
                                      const PipelineOptions *options) {
    Graph *graph = signature->graph;
    const Machine *machine = compilation->options->machine;
    FastPaths fast_paths = pipeline_add_fast_paths(graph, machine->targets.items[0], options);
    LaunchPlanList all_plans = {0}, unshared_plans = {0};
    FOR_EACH (target, machine->targets) {
        if (fast_paths.graph && target->is_fallback)
            continue;
        const PipelineOptions *reporting =
            target == get_reported_target(machine, fast_paths.graph != NULL) ? options : &(PipelineOptions){0};
        if (target == machine->targets.items[0] && machine->dot_product_target && has_dot_products(graph))
            target = machine->dot_product_target;
        LaunchPlanList plans = fast_paths.graph
                                   ? build_guarded_plans(graph, &fast_paths, &cpu_backend, target, reporting)
                                   : build_launch_plans(graph, &cpu_backend, target, reporting);
        FOR_EACH (plan, plans) {
            LaunchPlanList *list = plan->is_shared ? &all_plans : &unshared_plans;
            APPEND(graph->compiler, *list, plan);
            emit_cpu_kernels(compilation, signature, plan);
        }
    }
    FOR_EACH (plan, unshared_plans)
        APPEND(graph->compiler, all_plans, plan);
    if (fast_paths.graph) {
        APPEND(graph->compiler, all_plans, build_plain_plan(graph, &cpu_backend, LAST(machine->targets)));
        emit_cpu_kernels(compilation, signature, LAST(all_plans));
    }
    return all_plans;
}

static LaunchPlanList build_gpu_plans(const Signature *signature, const PipelineOptions *options) {
    LaunchPlanList plans = build_launch_plans(signature->graph, &gpu_backend, &gpu_target, options);
    FOR_EACH (plan, plans)
        entry_name_kernels(signature, plan);
    return plans;
}

// A prefix runs only in a call that fails, so it needs one plan, which any of the machine's processors runs.
static void lower_prefixes(LaunchPlan *plan) {
    const PipelineOptions quiet = {0};
    for (; plan->graph->prefix; plan = plan->prefix) {
        pipeline_optimize(plan->graph->prefix, &quiet);
        Program *program = pipeline_lower(plan->graph->prefix, plan->backend, plan->target, (Variant){0}, &quiet);
        plan->prefix = program->plan;
        compiler_free(program->compiler);
    }
}

static LaunchPlanList lower_function(Compilation *compilation, const Signature *signature) {
    Compiler *c = compilation->compiler;
    const Options *options = compilation->options;
    Text *report = CLONE(c, ((Text){.compiler = c}));
    compiler_defer(c, print_report, report);
    PipelineOptions reporting = {.dump_pass = options->dump, .dump_output = report};
    reporting.explanation = options->explains ? report : NULL;
    reporting.summarizes = !options->lists_all_kernels;
    reporting.dot_graph = options->dot_graph ? &compilation->dot_graph : NULL;

    pipeline_optimize(signature->graph, &reporting);
    LaunchPlanList plans = options->frontend.device == DEVICE_CUDA
                               ? build_gpu_plans(signature, &reporting)
                               : build_cpu_plans(compilation, signature, &reporting);
    lower_prefixes(LAST(plans));
    entry_name_prefix_kernels(signature, LAST(plans));
    print_report(report);
    return plans;
}

// Lowers the function, and appends its plans and their prefixes to `all_plans`.
static void add_plans(Compilation *compilation, const Signature *signature, LaunchPlanList *all_plans) {
    Compiler *c = compilation->compiler;
    progress_show(format(c, "optimizing %s (%d of %d)", signature->graph->name,
                         (int)(signature - compilation->signatures) + 1,
                         compilation->function_count + (compilation->state != NULL)));
    LaunchPlanList plans = lower_function(compilation, signature);
    compilation->plans[signature - compilation->signatures] = plans;
    FOR_EACH (plan, plans)
        APPEND(c, *all_plans, plan);
    for (LaunchPlan *prefix = LAST(plans)->prefix; prefix; prefix = prefix->prefix)
        APPEND(c, *all_plans, prefix);
}

void compilation_lower(Compilation *compilation, const Signature *first, int count) {
    Compiler *c = compilation->compiler;
    compilation->plans = NEW_ARRAY(c, LaunchPlanList, compilation->function_count + 1);
    LaunchPlanList all_plans = {0};
    bool needs_state = count == compilation->function_count;
    for (const Signature *signature = first; signature < first + count; signature++) {
        add_plans(compilation, signature, &all_plans);
        needs_state |= signature->state_argument != NULL;
    }
    if (compilation->state && needs_state)
        add_plans(compilation, compilation->state->initializer, &all_plans);
    if (compilation->options->frontend.device == DEVICE_CUDA)
        compilation->device_module = device_module_new(c, compilation->options->prefix, all_plans);
}

LaunchPlanList compilation_get_plans(const Compilation *compilation, const Signature *signature) {
    return compilation->plans[signature - compilation->signatures];
}

void compilation_compile_kernels(Compilation *compilation) {
    progress_show("generating machine code");
    if (compilation->device_module)
        device_module_compile(compilation->compiler, compilation->device_module,
                              compilation->options->gpu_architectures);
}

const char *compilation_find_runtime(Compilation *compilation) {
    const char *path = find_runtime_library(compilation->compiler, compilation->options);
    APPEND(compilation->compiler, compilation->outputs.inputs, path);
    return path;
}

void compilation_finish(Compilation *compilation) {
    progress_clear();
    if (compilation->options->dot_graph)
        outputs_add(&compilation->outputs, compilation->options->dot_graph, text_to_bytes(&compilation->dot_graph));
    outputs_write(&compilation->outputs);
}

const char *format_python_signature(Compiler *c, const Signature *signature) {
    Text text = {.compiler = c};
    text_add(&text, "def %s(", signature->graph->name);
    int parameter_count = 0, result_count = signature->graph->results.count;
    FOR_EACH (argument, signature->arguments) {
        const AbiSlot *slot = &signature->slots.items[argument.first];
        if (argument.first < signature->first_parameter || argument.first >= signature->first_result)
            continue;
        const char *type = !argument.is_record ? slot_format_type(c, slot) : slot->record ? slot->record : "list";
        text_add(&text, "%s%.*s: %s", parameter_count++ ? ", " : "", (int)strcspn(slot->name, "."), slot->name, type);
    }
    text_add(&text, ") -> %s", result_count == 0 ? "None" : result_count == 1 ? "" : "(");
    for (int i = 0; i < result_count; i++)
        text_add(&text, "%s%s", i ? ", " : "",
                 slot_format_type(c, &signature->slots.items[signature->first_result + i]));
    text_add(&text, "%s", result_count > 1 ? ")" : "");
    return text_string(&text);
}
