// Prints a tile program after any pass from build_stages() to allocate_workspace().
#include "ir/tile.h"

static const char *const stage_kind_names[] = {"map", "reduce", "scan", "sort", "scatter", "loop"};

static const Stage *find_most_expensive_stage(const Kernel *kernel) {
    const Stage *most_expensive = NULL;
    double max_work = -1;
    FOR_EACH (fused, kernel->stages) {
        double work = shape_estimate_elements(&fused.stage->domain, ~(Axes)0) * fused.stage->cost;
        if (work > max_work) {
            most_expensive = fused.stage;
            max_work = work;
        }
    }
    return most_expensive;
}

const char *stage_get_kind_name(const Stage *stage) {
    if (stage->kind == STAGE_MAP && stage->base)
        return "update";
    return stage->contraction.reuses_loads ? "product" : stage_kind_names[stage->kind];
}

const char *kernel_get_name(const Program *program, const Kernel *kernel) {
    const Stage *stage = find_most_expensive_stage(kernel);
    const char *kind_name = stage->output->layout.panel_width ? "pack" : stage_get_kind_name(stage);
    Compiler *c = program->graph->compiler;
    const char *name = format(c, "%s.%d.%s", program->name, kernel->id, kind_name);
    return stage->span.source ? format(c, "%s.line%d", name, span_line(stage->span)) : name;
}

const char *tensor_get_storage_name(const Program *program, const Tensor *tensor) {
    Compiler *c = program->compiler;
    if (tensor->memory_space != SPACE_GLOBAL)
        return tensor->memory_space == SPACE_SCRATCH ? "scratch" : "registers";
    switch (tensor->memory.kind) {
    case MEMORY_PARAMETER:
        return format(c, "parameter %s", program->graph->parameters.items[tensor->memory.index].name);
    case MEMORY_RESULT: return format(c, "result %d", tensor->memory.index);
    case MEMORY_CONSTANT: return "constant";
    case MEMORY_RANDOM_STATE: return "random state";
    default: return "workspace";
    }
}

static void print_tensor(Text *out, const Program *program, const Tensor *tensor) {
    text_add(out, "t%d: %s in %s", tensor->id, type_string(out->compiler, tensor->dtype, &tensor->shape),
             tensor_get_storage_name(program, tensor));
    if (tensor->offset)
        text_add(out, " at %s", size_string(tensor->offset));
    if (tensor->layout.inner_axis != tensor->shape.rank - 1)
        text_add(out, ", axis %d innermost", tensor->layout.inner_axis);
    if (tensor->layout.padding > 1)
        text_add(out, ", padded to %d", tensor->layout.padding);
    if (tensor->layout.panel_width)
        text_add(out, ", in panels of %d", tensor->layout.panel_width);
    FOR_EACH_BIT (d, tensor->layout.padded_strides)
        text_add(out, ", stride %d padded", (int)d);
    text_add(out, "\n");
}

static void print_domain(Text *out, const Shape *domain, Axes reduction_axes, const Tiling *tiling) {
    for (int p = 0; p < domain->rank; p++) {
        if (size_is(domain->sizes[p], 1))
            continue;
        text_add(out, " %si%d<%s", reduction_axes & AXIS(p) ? "~" : "", p, size_string(domain->sizes[p]));
        int k = tiling ? tiling_find_axis(tiling, p) : NO_AXIS;
        if (k != NO_AXIS)
            text_add(out, "@%d", k);
        if (k != NO_AXIS && tiling->scale_log2[k])
            text_add(out, "*%d", tiling_get_scale(tiling, k));
        if (k != NO_AXIS && !halo_is_empty(tiling->halo[k]))
            text_add(out, "(-%d,%+d)", tiling->halo[k].before, tiling->halo[k].after);
    }
}

static void print_statement(Text *out, int indent, const Statement *statement) {
    const Tensor *target = statement->target;
    bool combines = statement->kind != STAGE_MAP && statement->kind != STAGE_SORT && statement->op != OP_COUNT;
    text_add(out, "%*st%d%s = %s %s%s%s", indent, "", target->id,
             format_indices(out->compiler, statement->store, target->shape.rank), stage_kind_names[statement->kind],
             combines ? op_info[statement->op].name : "", combines ? " " : "", expr_get_name(statement->value));
    if (statement->predicate)
        text_add(out, " if %s", expr_get_name(statement->predicate));
    text_add(out, "%s\n", statement->accumulates ? ", accumulating" : "");
}

static void print_stage(Text *out, const Stage *stage, const Tiling *tiling) {
    text_add(out, "  stage %d:", stage->id);
    print_domain(out, &stage->domain, stage->reduction_axes, tiling);
    text_add(out, "\n");
    expr_print(out, 4, expr_flatten(stage->body->pool, (const Expr *[]){stage->body, stage->predicate}, 2));
    print_statement(
        out, 4,
        &(Statement){stage->kind, stage->op, stage->output, stage->store, stage->body, stage->predicate, false});
}

static void print_schedule(Text *out, const Schedule *schedule) {
    text_add(out, "; loops");
    for (int i = 0; i < schedule->loop_count; i++) {
        text_add(out, " i%d", schedule->loops[i]);
        if (schedule->loops[i] == schedule->vector_axis)
            text_add(out, "(%d x %d lanes%s)", schedule->vector_count, schedule->lanes,
                     schedule->flattened ? ", flattened" : "");
        else if (schedule->window_axes & AXIS(schedule->loops[i]))
            text_add(out, "(unrolled)");
        else if (schedule->collapsed & AXIS(schedule->loops[i]))
            text_add(out, "(collapsed)");
        else if (schedule->loops[i] == schedule->unroll_axis)
            text_add(out, "(%s %d)", schedule->transposes ? "transpose" : "unroll", schedule->unroll_factor);
    }
    if (schedule->unroll_axis == NO_AXIS && schedule->unroll_factor > 1)
        text_add(out, ", unroll %d", schedule->unroll_factor);
    text_add(out, "%s", schedule->interleaves_rows ? ", interleaved" : schedule->rows_per_pass ? ", in passes" : "");
}

static void print_nest(Text *out, int indent, const Nest *nest) {
    text_add(out, "%*s%s:", indent, "", nest_is_epilogue(nest) ? "epilogue" : "nest");
    print_domain(out, &nest->domain, nest->reduction_axes, &nest->tiling);
    if (nest->schedule.lanes)
        print_schedule(out, &nest->schedule);
    FOR_EACH (bound, nest->loop_bounds) {
        text_add(out, "; i%d %s %d * @%d + %s", bound.axis, bound.is_upper ? "<=" : ">=", bound.slope, bound.tiled_axis,
                 size_string(bound.offset));
        if (bound.guard)
            text_add(out, " if t%d", bound.guard->id);
    }
    FOR_EACH (prefetch, nest->prefetches)
        text_add(out, "; prefetches t%d", prefetch.tensor->id);
    FOR_EACH (prefetch, nest->tile_prefetches)
        text_add(out, "; prefetches %s tile of t%d", prefetch.next_axis == NO_AXIS ? "this" : "next",
                 prefetch.tensor->id);
    text_add(out, "\n");
    expr_print(out, indent + 2, nest->exprs);
    FOR_EACH (statement, nest->statements)
        print_statement(out, indent + 2, &statement);
}

static void print_axis(Text *out, int indent, const Kernel *kernel, int k) {
    const TileAxis *axis = &kernel->axes[k];
    text_add(out, "%*sfor tile @%d of %s, about %.0f of %.0f", indent, "", k, size_string(axis->extent),
             axis->estimated_tile_size, size_estimate(axis->extent));
    if (axis->tile_count)
        text_add(out, "; %s tiles, multiples of %d, in %s chunks", size_string(axis->tile_count), axis->tile_multiple,
                 size_string(axis->chunk_count));
    text_add(out, "\n");
}

static void print_loop(Text *out, int indent, const Kernel *kernel, const LoopNode *node) {
    if (node->kind == LOOP_NEST)
        print_nest(out, indent, node->nest);
    else if (node->kind == LOOP_IF_FIRST_TILE)
        text_add(out, "%*sif first tile\n", indent, "");
    else if (node->kind != LOOP_TASK)
        print_axis(out, indent, kernel, node->axis);
    FOR_EACH (child, node->children)
        print_loop(out, indent + 2, kernel, child);
}

static void print_kernel(Text *out, const Program *program, const Kernel *kernel) {
    text_add(out, "kernel %s, about %.0f cycles\n", kernel_get_name(program, kernel), kernel->cycles);
    for (int i = 0; i < kernel->operands.count; i++)
        if (kernel->operands.items[i].tensor != kernel->representative->formals.items[i])
            text_add(out, "  t%d is t%d\n", kernel->representative->formals.items[i]->id,
                     kernel->operands.items[i].tensor->id);
    if (kernel_get_call(kernel)) {
        text_add(out, "  call %s\n", kernel_get_call(kernel)->loop->body->name);
    } else if (kernel->root) {
        print_loop(out, 0, kernel, kernel->root);
    } else if (kernel->representative) {
        text_add(out, "  as kernel %s\n", kernel_get_name(program, kernel->representative));
    } else {
        for (int k = 0; k < kernel->axis_count; k++)
            print_axis(out, 2, kernel, k);
        FOR_EACH (fused, kernel->stages)
            print_stage(out, fused.stage, &fused.tiling);
    }
}

void kernel_print(Text *out, const Program *program, const Kernel *kernel) {
    Map printed = {0};
    FOR_EACH (nest, kernel->nests) {
        TensorList tensors = nest_list_tensors(program, nest);
        FOR_EACH (tensor, tensors) {
            if (!MAP_GET(&printed, tensor))
                print_tensor(out, program, tensor);
            MAP_PUT(program->compiler, &printed, tensor, tensor);
        }
    }
    print_kernel(out, program, kernel);
}

void program_print(Text *out, const Program *program) {
    text_add(out, "program %s for %s\n", program->name, program->target->name);
    FOR_EACH (definition, program->plan->definitions)
        text_add(out, "%s = %s\n", size_string(definition.symbol), size_string(definition.size));
    FOR_EACH (tensor, program->tensors)
        print_tensor(out, program, tensor);
    FOR_EACH (kernel, program->kernels)
        print_kernel(out, program, kernel);
    for (int s = 0; s < program->stages.count && program->kernels.count == 0; s++)
        print_stage(out, program->stages.items[s], NULL);
}
