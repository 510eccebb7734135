// The --explain report: the kernels, the source lines of each, the reasons for fusion failures, and the workspace size.
#include "passes/passes.h"
#include "passes/pipeline.h"

#include <stdlib.h>
#include <string.h>

static const char *format_count(Compiler *c, int count, const char *noun) {
    return format(c, "%d %s%s", count, noun, count == 1 ? "" : "s");
}

static int compare_ints(const void *a, const void *b) {
    return *(const int *)a - *(const int *)b;
}

// Lists the lines in the function's own source file that have operations in `stage`.
static const char *format_source_lines(const Program *program, const Stage *stage) {
    Compiler *c = program->compiler;
    LIST(int) lines = {0};
    FOR_EACH (span, stage->spans)
        if (span.source && span.source == program->graph->span.source)
            APPEND(c, lines, span_line(span));
    if (lines.count == 0)
        return stage->span.source ? format(c, "%s:%d", stage->span.source->path, span_line(stage->span)) : "no line";
    qsort(lines.items, lines.count, sizeof(int), compare_ints);
    Text text = {.compiler = c};
    text_add(&text, "line%s %d", lines.items[0] == LAST(lines) ? "" : "s", lines.items[0]);
    for (int i = 1; i < lines.count; i++)
        if (lines.items[i] != lines.items[i - 1])
            text_add(&text, ", %d", lines.items[i]);
    return text_string(&text);
}

static const char *describe_stage(const Program *program, const Stage *stage) {
    const Tensor *output = stage->output;
    return format(program->compiler, "%s to %s in %s", stage_get_kind_name(stage),
                  type_string(program->compiler, output->dtype, &output->shape),
                  tensor_get_storage_name(program, output));
}

static void explain_kernels(Text *out, const Program *program);

static void explain_loop(Text *out, const LoopCall *call) {
    const Region *region = call->loop->region;
    text_add(out, "  %s %s", region->is_branch ? "branch" : "loop", call->program->name);
    if (region->span.source)
        text_add(out, ", line %d", span_line(region->span));
    text_add(out, ": %s%s\n", format_count(out->compiler, call->program->kernels.count, "kernel"),
             call->runs_in_one_launch ? ", and one launch for all iterations" : "");
    Text body = {.compiler = out->compiler};
    explain_kernels(&body, call->program);
    for (const char *line = text_string(&body); *line; line += strcspn(line, "\n") + 1)
        text_add(out, "  %.*s\n", (int)strcspn(line, "\n"), line);
}

static void explain_kernel(Text *out, const Program *program, const Kernel *kernel) {
    if (kernel_get_call(kernel)) {
        explain_loop(out, kernel_get_call(kernel));
        return;
    }
    text_add(out, "  kernel %s: ", kernel_get_name(program, kernel));
    const Kernel *scheduled = kernel->representative;
    for (int k = 0; k < scheduled->axis_count; k++)
        text_add(out, "%s%s", k ? " x " : "in parallel over ", size_string(scheduled->axes[k].extent));
    text_add(out, "%s\n", scheduled->axis_count ? "" : program->backend->task_description);
    if (kernel->merged_launch_count)
        text_add(out, "    it shares a launch with the next\n");
    FOR_EACH (fused, kernel->stages) {
        const Stage *stage = fused.stage;
        text_add(out, "    %s: %s\n", format_source_lines(program, stage), describe_stage(program, stage));
        if (stage->output->writer != stage && stage->kind == STAGE_REDUCE)
            text_add(out, "    it combines the partial results of %s\n",
                     kernel_get_name(program, stage->output->writer->kernel));
    }
    FOR_EACH (failure, kernel->fusion_failures)
        if (failure.producer->kernel != kernel && failure.producer->kind != STAGE_LOOP)
            text_add(out, "    apart from %s: %s\n", kernel_get_name(program, failure.producer->kernel),
                     failure.reason);
}

// The list for the class of `kernel`, whose members have the same code. A loop is in a class of its own.
static KernelList *get_repeats(Map *repeats, const Program *program, const Kernel *kernel) {
    intptr_t key[] = {(intptr_t)(kernel_get_call(kernel) ? kernel : kernel->representative),
                      kernel->id < program->hoisted_kernel_count, kernel->is_swap};
    KernelList *kernels = MAP_GET(repeats, key);
    if (!kernels)
        MAP_PUT(program->compiler, repeats, key, kernels = NEW(program->compiler, KernelList));
    return kernels;
}

static void explain_repeats(Text *out, KernelList kernels) {
    enum { MAX_LISTED_REPEATS = 4 };
    if (kernels.count < 2)
        return;
    text_add(out, "    it is repeated by %s:", format_count(out->compiler, kernels.count - 1, "kernel"));
    for (int i = 1; i < kernels.count; i++)
        if (i <= MAX_LISTED_REPEATS || i == kernels.count - 1)
            text_add(out, "%s %d", i == 1 ? "" : i <= MAX_LISTED_REPEATS + 1 ? "," : ", ...,", kernels.items[i]->id);
    text_add(out, "\n");
}

static void explain_kernels(Text *out, const Program *program) {
    Map repeats = {0};
    bool folds = program->options->summarizes;
    FOR_EACH (kernel, program->kernels) {
        KernelList *kernels = get_repeats(&repeats, program, kernel);
        APPEND(program->compiler, *kernels, kernel);
    }
    FOR_EACH (kernel, program->kernels) {
        const KernelList *kernels = get_repeats(&repeats, program, kernel);
        if (folds && kernel != kernels->items[0])
            continue;
        explain_kernel(out, program, kernel);
        if (kernel->id < program->hoisted_kernel_count)
            text_add(out, "    it runs once, before the loop\n");
        if (kernel->is_swap)
            text_add(out, "    it runs at most once, after the loop: the two buffers alternate\n");
        if (folds)
            explain_repeats(out, *kernels);
    }
}

void explain_program(Text *out, const Program *program) {
    Compiler *c = program->compiler;
    text_add(out, "%s for %s: %s\n", program->graph->name, program->target->name,
             format_count(c, program->kernels.count, "kernel"));
    explain_kernels(out, program);
    Size workspace = program_constant(program, 0);
    FOR_EACH (slot, program->plan->slots)
        workspace = size_add(workspace, slot);
    text_add(out, "  workspace: %s bytes in %s, and scratch for each thread\n", size_string(workspace),
             format_count(c, program->plan->slots.count, "slot"));
}

// ---- For Graphviz

static void print_dot_node(Text *out, const Tensor *tensor, const char *label, const char *shape) {
    text_add(out, "    t%d [shape=%s, label=\"", tensor->id, shape);
    for (; *label; label++)
        text_add(out, *label == '"' || *label == '\\' ? "\\%c" : "%c", *label);
    text_add(out, "\"];\n");
}

// A loop is one node, between its buffers and its outputs. Its body has a graph of its own.
static void print_dot_loop_stage(Text *out, const Stage *stage) {
    const Tensor *output = stage->output;
    if (stage->call)
        print_dot_node(out, output, stage->call->program->name, "box3d");
    else
        print_dot_node(out, output, type_string(out->compiler, output->dtype, &output->shape), "ellipse");
    if (stage->base && !stage->loads.count)
        text_add(out, "  t%d -> t%d;\n", stage->base->id, output->id);
}

void print_dot_graph(Text *out, const Program *program) {
    Compiler *c = program->compiler;
    text_add(out, "digraph \"%s\" {\n", program->name);
    FOR_EACH (tensor, program->tensors)
        if (!tensor->writer && tensor->readers.count > 0)
            print_dot_node(out, tensor,
                           format(c, "%s\n%s", tensor_get_storage_name(program, tensor),
                                  type_string(c, tensor->dtype, &tensor->shape)),
                           "ellipse");
    FOR_EACH (stage, program->stages)
        if (stage->kind == STAGE_LOOP)
            print_dot_loop_stage(out, stage);
    FOR_EACH (kernel, program->kernels) {
        if (kernel_get_call(kernel))
            continue;
        text_add(out, "  subgraph cluster_%d {\n    label=\"%s\";\n", kernel->id, kernel_get_name(program, kernel));
        FOR_EACH (fused, kernel->stages) {
            const Stage *stage = fused.stage;
            if (stage->output->writer == stage && !stage->output->layout.panel_width)
                print_dot_node(out, stage->output,
                               format(c, "%s\n%s", format_source_lines(program, stage), describe_stage(program, stage)),
                               "box");
        }
        text_add(out, "  }\n");
    }
    FOR_EACH (tensor, program->tensors)
        FOR_EACH (reader, tensor->readers)
            text_add(out, "  t%d -> t%d;\n", tensor->id, reader->output->id);
    text_add(out, "}\n");
    FOR_EACH (kernel, program->kernels)
        if (kernel_get_call(kernel))
            print_dot_graph(out, kernel_get_call(kernel)->program);
}
