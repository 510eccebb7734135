// The frontend's entry: it applies the options, runs the file, and builds each function that the file exports.
#include "frontend/signature.h"
#include "frontend/state/state.h"

#include <string.h>

// ---- Options

static void read_options(Evaluator *e) {
    FOR_EACH (definition, e->options->definitions) {
        int length = (int)strcspn(definition, "=");
        Override override = {format(e->compiler, "%.*s", length, definition),
                             definition[length] ? definition + length + 1 : "1", false};
        Override *earlier = find_override(e, override.name);
        if (earlier)
            *earlier = override;
        else
            APPEND(e->compiler, e->overrides, override);
    }
    e->matcher = (Matcher){.compiler = e->compiler, .allows_partial = e->options->allows_partial_binding};
    FOR_EACH (checkpoint, e->options->checkpoints)
        matcher_add_checkpoint(&e->matcher, checkpoint);
}

Override *find_override(const Evaluator *e, const char *name) {
    for (int i = 0; i < e->overrides.count; i++)
        if (strcmp(e->overrides.items[i].name, name) == 0)
            return &e->overrides.items[i];
    return NULL;
}

Value apply_override(Evaluator *e, const char *name, Value original) {
    Override *override = find_override(e, name);
    if (!override)
        return original;
    override->is_used = true;
    if (original.kind == VALUE_STRING && *override->text != '"' && *override->text != '\'')
        return string_value(e->compiler, override->text);
    uint32_t length = (uint32_t)strlen(override->text);
    const Source *source = source_new(e->compiler, format(e->compiler, "-D %s", name), override->text, length);
    return evaluate_in(e, scope_for_file(e, e->builtins),
                       parse_expression(e->compiler, (Span){source, 0, length, NULL}));
}

// ---- Exports

// A later definition of a name replaces an earlier one, and top-level statements take the name `main`.
static void drop_replaced_exports(Evaluator *e, bool has_script) {
    int kept = 0;
    FOR_EACH (export, e->exports) {
        const char *name = export.function->definition->name;
        if (is_same(scope_get(e->main_scope, name), export.decorated) && !(has_script && strcmp(name, "main") == 0))
            e->exports.items[kept++] = export;
    }
    e->exports.count = kept;
}

static bool is_selected(const Evaluator *e, const char *name) {
    FOR_EACH (entry, e->options->entries)
        if (strcmp(entry, name) == 0)
            return true;
    return !e->options->entries.count;
}

static void check_entry(Evaluator *e, const char *entry, bool has_script) {
    Suggestion suggestion = {.word = entry};
    if (has_script && strcmp(entry, "main") == 0)
        return;
    FOR_EACH (export, e->exports) {
        if (strcmp(export.function->definition->name, entry) == 0)
            return;
        suggestion_consider(&suggestion, export.function->definition->name);
    }
    Value helper = table_get(&e->main_scope->names, entry);
    if (helper.kind == VALUE_FUNCTION)
        fail_at(e->compiler, helper.function->definition->span,
                "%s() is not exported: that takes a definition in the "
                "file itself, a parameter with a type such as f32[N] or none at all, and no leading _",
                entry);
    fail(e->compiler, "%s exports no function '%s'%s", e->module->files.items[0], entry,
         suggestion_text(e, &suggestion));
}

static void check_options(Evaluator *e, bool has_script) {
    Frame frame = {.scope = e->main_scope};
    enter_frame(e, &frame);
    FOR_EACH (export, e->exports)
        if (e->overrides.count)
            claim_options(e, export.function);
    leave_frame(e);
    FOR_EACH (override, e->overrides) {
        if (override.is_used)
            continue;
        Suggestion suggestion = {.word = override.name};
        suggestion_consider_table(&suggestion, &e->main_scope->names);
        fail(e->compiler, "-D %s: %s has no constant or run-time size of that name%s", override.name,
             e->module->files.items[0], suggestion_text(e, &suggestion));
    }
    FOR_EACH (entry, e->options->entries)
        check_entry(e, entry, has_script);
}

static void trace_export(Evaluator *e, void *argument) {
    const Export *export = argument;
    int64_t step_count = e->step_count;
    APPEND(e->compiler, e->module->functions, build_export(e, *export));
    build_prefixes(e, *export, LAST(e->module->functions), step_count);
}

static bool needs_restart(const Evaluator *e) {
    return e->late_import || e->has_new_hints;
}

static void record_error(Evaluator *e, Failure failure) {
    if (!e->options->reports_each_error || failure.outcome != OUTCOME_BAD_INPUT)
        resume_failure(e, failure);
    FOR_EACH (error, e->errors)
        if (strcmp(error, failure.diagnostic) == 0)
            return;
    APPEND(e->compiler, e->errors, failure.diagnostic);
}

static void report_errors(Evaluator *e) {
    if (!e->errors.count)
        return;
    Text text = {.compiler = e->compiler};
    FOR_EACH (error, e->errors)
        text_add(&text, "%s", error);
    resume_failure(e, (Failure){OUTCOME_BAD_INPUT, .diagnostic = text_string(&text)});
}

// A function with no parameters that the top-level statements call, and that would need state, is their helper, unless
// it was asked for.
static void add_export(Evaluator *e, Export export) {
    const Closure *function = export.function;
    e->heap->is_frozen =
        function->is_called_by_top_level && !function->definition->formals.count && !e->options->entries.count;
    e->needs_script = false;
    int64_t step_count = e->step_count;
    Failure failure = catch_failure(e, trace_export, &export);
    if (failure.outcome == OUTCOME_BAD_INPUT && e->has_rolled_loops && !needs_restart(e)) { // it may need constants
        export.unrolls_fixed_loops = true;
        e->step_count = step_count;
        failure = catch_failure(e, trace_export, &export);
    }
    if (failure.outcome != OUTCOME_OK && !needs_restart(e) &&
        !(e->heap->is_frozen && (e->needs_script || e->read_poison))) {
        record_error(e, failure);
        e->step_count = step_count;
    }
}

// The backward pass is the module's last function.
static void add_backward_pass(Evaluator *e) {
    const char *name = e->options->backward.function;
    const Graph *primal = NULL;
    FOR_EACH (graph, e->module->functions)
        primal = strcmp(graph->name, name) == 0 ? graph : primal;
    if (!primal)
        fail(e->compiler, "--backward: %s exports no function '%s'", e->module->files.items[0], name);
    FOR_EACH (export, e->exports) {
        export.primal = primal;
        if (strcmp(export.function->definition->name, name) == 0)
            add_export(e, export);
    }
    report_errors(e);
}

// Each round but the last finds more that is state: see state/state.h.
static void add_exports(Evaluator *e) {
    enum { MAX_ROUNDS = 16 };
    int64_t step_count = e->step_count;
    e->is_exported = e->heap->is_stale = true;
    for (int round = 0; e->heap->is_stale && !needs_restart(e); round++) {
        if (round == MAX_ROUNDS)
            fail(e->compiler, "top-level values pass changes to each other through more than %d calls", MAX_ROUNDS);
        e->heap->is_stale = false;
        e->module->functions.count = e->errors.count = 0;
        e->step_count = step_count;
        FOR_EACH (export, e->exports)
            if (!needs_restart(e) && is_selected(e, export.function->definition->name))
                add_export(e, export);
    }
}

// Runs the top-level statements, whose graph is then the evaluator's.
static Evaluator *run_top_level(Compiler *c, const char *path, const FrontendOptions *options, Table *hints,
                                bool checks_finite) {
    Evaluator *e = CLONE(c, ((Evaluator){.compiler = c, .options = options, .module = NEW(c, Module), .hints = hints}));
    read_options(e);
    start_graph(e, "main", (Span){source_new(c, path, "", 0), 0, 0, NULL});
    load_library(e);
    e->checks_finite = checks_finite;
    e->main_scope = scope_for_file(e, e->builtins);
    e->module->docstring = clean_docstring(c, run_file(e, path, "__main__", e->main_scope));
    return e;
}

typedef LIST(ModuleFile) ModuleFileList;

static void find_state(Evaluator *e, ModuleFileList late_imports) {
    Frame frame = {.scope = e->main_scope};
    enter_frame(e, &frame);
    ValueList late_modules = {0};
    FOR_EACH (file, late_imports)
        APPEND(e->compiler, late_modules, load_module(e, file));
    refresh_views(e);
    e->top_level_offset = e->draw_count > 0;
    scan_heap(e, late_modules);
    bind_state(e);
    leave_frame(e);
}

// Returns NULL after adding a file to `late_imports`, or a hint to `hints`.
static Module *try_load(Compiler *c, const char *path, const FrontendOptions *options, ModuleFileList *late_imports,
                        Table *hints) {
    Evaluator *e = run_top_level(c, path, options, hints, false);
    Graph *script = e->graph;
    bool has_effects = script->prints.count || script->checks.count, has_main = has_effects || e->is_script;
    drop_replaced_exports(e, has_main);
    check_options(e, has_main);
    find_state(e, *late_imports);
    add_exports(e);
    if (!needs_restart(e))
        report_errors(e);
    if (options->backward.function && !needs_restart(e))
        add_backward_pass(e);
    if (e->late_import)
        APPEND(c, *late_imports, *e->late_import);
    if (needs_restart(e))
        return NULL;
    lay_out_state(e, script);
    if (options->backward.function) {
        for (int i = 0; i < e->module->functions.count - 1; i++)
            APPEND(c, e->module->primal_functions, e->module->functions.items[i]);
        e->module->functions.items[0] = LAST(e->module->functions);
        e->module->functions.count = 1;
    } else if (has_main && is_selected(e, "main")) {
        if (e->module->initializer || options->checks_finite) // it has become the initializer, or it lacks the checks
            script = has_effects ? run_top_level(c, path, options, hints, options->checks_finite)->graph
                                 : graph_new(c, "main", script->span);
        graph_rewrite(script, NULL, NULL);
        APPEND(c, e->module->functions, script);
    }
    matcher_check_unused(&e->matcher);
    return e->module;
}

Module *frontend_load(Compiler *c, const char *path, const FrontendOptions *options) {
    compiler_begin_pass(c, "frontend");
    ModuleFileList late_imports = {0};
    Table hints = {0};
    Module *module = NULL;
    while (!module)
        module = try_load(c, path, options, &late_imports, &hints);
    return module;
}
