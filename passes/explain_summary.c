// The start of the --explain report: estimated time by source line and by call site, the largest buffers, and copies.
#include "passes/passes.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_LINE_ROWS = 6, MAX_OTHER_ROWS = 4, MAX_EXCERPT_BYTES = 72 }; // so that the summary fits one screen

// The entries of a table that have the same label.
typedef struct Row {
    const char *label;
    double amount; // the sum of their cycles, or the bytes of each
    int count, order;
} Row;

typedef struct RowTable {
    LIST(Row *) rows;
    Map by_label;
} RowTable;

typedef struct Summary {
    Compiler *compiler;
    RowTable lines, call_sites, buffers, copies;
    double cycles;
} Summary;

static Row *add_entry(Compiler *c, RowTable *table, const char *label) {
    Row *row = map_get(&table->by_label, label, strlen(label));
    if (!row) {
        row = CLONE(c, ((Row){label, .order = table->rows.count}));
        map_put(c, &table->by_label, label, strlen(label), row);
        APPEND(c, table->rows, row);
    }
    row->count++;
    return row;
}

static const char *format_location(Compiler *c, Span span) {
    return span.source ? format(c, "%s:%d", basename(span.source->path), span_line(span)) : "no line";
}

static const char *format_line(Compiler *c, Span span) {
    if (!span.source || !span.source->length)
        return format_location(c, span);
    Span line = span_first_line(span);
    const char *text = span.source->text + line.start;
    int indent = (int)strspn(text, " \t"), full_length = (int)(line.end - line.start) - indent;
    int length = MIN(full_length, MAX_EXCERPT_BYTES);
    while (length > 0 && is_continuation_byte(text[indent + length]))
        length--;
    return format(c, "%s  %.*s%s", format_location(c, span), length, text + indent, length < full_length ? "..." : "");
}

// A call site that is on the stack twice, as in a recursion, counts once.
static void add_cycles(Summary *summary, Span span, double cycles) {
    Compiler *c = summary->compiler;
    Map visited = {0};
    summary->cycles += cycles;
    add_entry(c, &summary->lines, format_line(c, span))->amount += cycles;
    for (const Span *site = span.call_site; site; site = site->call_site) {
        Row *row = add_entry(c, &summary->call_sites, format_line(c, *site));
        row->amount += MAP_GET(&visited, row) ? 0 : cycles;
        MAP_PUT(c, &visited, row, row);
    }
}

// Whether the stage stores all of a tensor's elements again, in the same or another order.
static bool is_whole_copy(const Stage *stage) {
    const Expr *body = stage->body;
    SizePool *sizes = stage->domain.rank ? stage->domain.sizes[0]->pool : NULL;
    return sizes && stage->kind == STAGE_MAP && body->kind == EXPR_LOAD && !body->operand_count && !stage->base &&
           body->tensor->memory_space == SPACE_GLOBAL &&
           shape_count_elements(sizes, &stage->domain) == shape_count_elements(sizes, &body->tensor->shape);
}

static void add_memory(Summary *summary, const Program *program, const Stage *stage) {
    Compiler *c = summary->compiler;
    const Tensor *output = stage->output;
    if (output->memory_space != SPACE_GLOBAL || stage->base)
        return;
    const char *type = type_string(c, output->dtype, &output->shape), *location = format_location(c, stage->span);
    double bytes = tensor_estimate_bytes(output);
    if (output->memory.kind == MEMORY_WORKSPACE)
        add_entry(c, &summary->buffers, format(c, "%s  %s", location, type))->amount = bytes;
    if (!is_whole_copy(stage))
        return;
    const char *label =
        format(c, "%s  %s from %s to %s%s", location, type, tensor_get_storage_name(program, stage->body->tensor),
               tensor_get_storage_name(program, output), output->layout.panel_width ? ", packed" : "");
    add_entry(c, &summary->copies, label)->amount = bytes;
}

// A kernel's cycles are divided among its stages in proportion to their arithmetic.
static void add_kernel(Summary *summary, const Program *program, const Kernel *kernel, double run_count) {
    double total_work = 0;
    FOR_EACH (fused, kernel->stages)
        total_work += 1 + estimate_stage_cycles(program, fused.stage);
    FOR_EACH (fused, kernel->stages) {
        double fraction = (1 + estimate_stage_cycles(program, fused.stage)) / total_work;
        add_cycles(summary, fused.stage->span, isfinite(kernel->cycles) ? run_count * kernel->cycles * fraction : 0);
        add_memory(summary, program, fused.stage);
    }
}

// The program runs `entry_count` times, and each time for `trip_count` iterations.
static void add_program(Summary *summary, const Program *program, double entry_count, double trip_count) {
    FOR_EACH (kernel, program->kernels) {
        const LoopCall *call = kernel_get_call(kernel);
        bool runs_once = kernel->id < program->hoisted_kernel_count || kernel->is_swap;
        double run_count = runs_once ? entry_count : entry_count * trip_count;
        Size limit = call ? call->loop->region->trip_count : NULL;
        if (call)
            add_program(summary, call->program, run_count, limit ? size_estimate(limit) : 1);
        else
            add_kernel(summary, program, kernel, run_count);
    }
}

static int compare_rows(const void *first, const void *second) {
    const Row *a = *(Row *const *)first, *b = *(Row *const *)second;
    return a->amount != b->amount ? (a->amount < b->amount ? 1 : -1) : a->order - b->order;
}

static const char *format_bytes(Compiler *c, double bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    int unit = 0;
    for (; bytes >= 1000 && unit + 1 < COUNT_OF(units); unit++)
        bytes /= 1024;
    return format(c, "%.3g %s", bytes, units[unit]);
}

// Prints percentages of `total_cycles`, or sizes if that is 0.
static void print_table(Text *out, const char *title, RowTable *table, int max_row_count, double total_cycles) {
    if (!table->rows.count)
        return;
    qsort((void *)table->rows.items, table->rows.count, sizeof(Row *), compare_rows);
    text_add(out, table->rows.count > max_row_count ? "  %s (%d of %d):\n" : "  %s:\n", title, max_row_count,
             table->rows.count);
    for (int i = 0; i < MIN(table->rows.count, max_row_count); i++) {
        const Row *row = table->rows.items[i];
        if (total_cycles > 0)
            text_add(out, "    %7.0f%%  %s\n", 100 * row->amount / total_cycles, row->label);
        else
            text_add(out, row->count > 1 ? "    %8s  %s, %d times\n" : "    %8s  %s\n",
                     format_bytes(out->compiler, row->amount), row->label, row->count);
    }
}

void summarize_program(Text *out, const Program *program) {
    Summary summary = {.compiler = program->compiler};
    add_program(&summary, program, 1, 1);
    Text hints = {.compiler = program->compiler};
    FOR_EACH (dim, program->graph->dims)
        text_add(&hints, "%s %s=%.0f", hints.length ? "," : " at", size_string(dim), size_estimate(dim));
    text_add(out, "summary of %s%s\n", program->graph->name, text_string(&hints));
    print_table(out, "estimated time by line", &summary.lines, MAX_LINE_ROWS, MAX(summary.cycles, 1));
    print_table(out, "estimated time by call site", &summary.call_sites, MAX_OTHER_ROWS, MAX(summary.cycles, 1));
    print_table(out, "largest temporary buffers", &summary.buffers, MAX_OTHER_ROWS, 0);
    print_table(out, "whole-buffer copies", &summary.copies, MAX_OTHER_ROWS, 0);
    text_add(out, summary.copies.rows.count ? "\n" : "  no whole-buffer copy\n\n");
}
