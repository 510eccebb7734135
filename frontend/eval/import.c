// Running the user's files, and importing one into another.
#include "frontend/eval/evaluator.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// The same for every path to one file.
static const char *file_identity(Evaluator *e, const char *path) {
    char *real = realpath(path, NULL);
    compiler_defer(e->compiler, free, real);
    return real ? real : path;
}

static void run_source(Evaluator *e, StmtList program, const char *path, const char *name, Scope *scope) {
    APPEND(e->compiler, e->module->files, path);
    scope_set(e, scope, "__name__", string_value(e->compiler, name));
    scope_set(e, scope, "__file__", string_value(e->compiler, path));
    execute_file(e, program, scope, false);
}

const char *run_file(Evaluator *e, const char *path, const char *name, Scope *scope) {
    table_set(e->compiler, &e->imported, file_identity(e, path), NONE);
    StmtList program = parse_file(e->compiler, read_source(e->compiler, path));
    run_source(e, program, path, name, scope);
    return block_docstring(program);
}

// ---- Finding files

// With its final slash, or "".
static const char *get_directory(Evaluator *e, const char *path) {
    const char *slash = strrchr(path, '/');
    return format(e->compiler, "%.*s", slash ? (int)(slash + 1 - path) : 0, path);
}

// Returns NULL if neither `stem`.tdsl nor `stem`.py exists. A signature file may have the name of its model's file.
static const char *find_source(Evaluator *e, const char *stem) {
    static const char *const extensions[] = {"tdsl", "py"};
    const char *importer = file_identity(e, e->frame->origin.span.source->path), *found = NULL;
    for (int i = 0; i < COUNT_OF(extensions) && (!found || strcmp(file_identity(e, found), importer) == 0); i++) {
        const char *path = format(e->compiler, "%s.%s", stem, extensions[i]);
        found = access(path, F_OK) == 0 ? path : found;
    }
    return found;
}

Value load_module(Evaluator *e, ModuleFile file) {
    const char *name = file.name, *path = file.path, *directory = file.directory;
    const char *identity = file_identity(e, path ? path : format(e->compiler, "%s.", directory));
    Value module = table_get(&e->imported, identity);
    if (module.kind == VALUE_NONE)
        refuse(e, "cannot import %s while it is itself being read; move what both files need to a third", name);
    if (module.kind)
        return module;
    if (e->is_exported) { // its globals may be state, so frontend_load() starts again and runs it with the top level
        e->late_import = CLONE(e->compiler, file);
        refuse(e, "cannot import %s here; import it at the top level", name);
    }
    module = object_value(e, VALUE_NAMESPACE,
                          (Object){name, .scope = scope_for_file(e, e->builtins), .directory = directory});
    table_set(e->compiler, &e->imported, identity, module);
    if (path)
        run_source(e, parse_file(e->compiler, read_source(e->compiler, path)), path, name, module.object->scope);
    return module;
}

static Value load_package(Evaluator *e, const char *name, const char *directory) {
    return load_module(e, (ModuleFile){name, find_source(e, format(e->compiler, "%s__init__", directory)), directory});
}

// The module or package `name` in `directory`, or ABSENT.
static Value import_from_directory(Evaluator *e, const char *directory, const char *name) {
    const char *stem = format(e->compiler, "%s%s", directory, name), *path = find_source(e, stem);
    if (path)
        return load_module(e, (ModuleFile){name, path, NULL});
    const char *package = format(e->compiler, "%s/", stem);
    return access(package, F_OK) == 0 ? load_package(e, name, package) : ABSENT;
}

static Value import_top_level(Evaluator *e, const char *name) {
    Value module = dict_get(e, from_prelude(e, "_MODULES").dict, string_value(e->compiler, name));
    if (module.kind || e->frame->is_library)
        return module.kind ? module : load_builtin_module(e, name, ABSENT);
    const char *paths[] = {e->frame->origin.span.source->path, e->module->files.items[0]};
    for (int i = 0; i < COUNT_OF(paths) && !module.kind; i++)
        if (i > 0 || !e->frame->origin.caller ||
            !find_source(e, format(e->compiler, "%s__init__", get_directory(e, paths[i]))))
            module = import_from_directory(e, get_directory(e, paths[i]), name);
    FOR_EACH (directory, e->options->include_directories)
        module = module.kind ? module : import_from_directory(e, format(e->compiler, "%s/", directory), name);
    return module.kind ? module : load_builtin_module(e, name, ABSENT);
}

// ---- Import statements

// A missing module or name is an error only when it is used, unless a `try` is waiting to hear of it.
static Value report_missing(Evaluator *e, const char *class_name, const char *message) {
    if (!e->try_depth)
        return create_poison(e, message);
    set_exception(e, class_name);
    refuse(e, "%s", message);
}

// An attribute or a submodule of `module`.
static Value import_member(Evaluator *e, Value module, const char *name) {
    if (module.kind != VALUE_NAMESPACE)
        return module.kind == VALUE_POISON ? module : get_attribute(e, module, name);
    Value member =
        module.object->scope ? table_get(&module.object->scope->names, name) : find_attribute(e, module, name);
    if (!member.kind && module.object->directory &&
        (member = import_from_directory(e, module.object->directory, name)).kind)
        scope_set(e, module.object->scope, name, member);
    if (member.kind)
        return member;
    Suggestion suggestion = {.word = name};
    suggestion_consider_table(&suggestion, object_get_table(module.object));
    const char *dotted_name = format(e->compiler, "%s.%s", module.object->name, name);
    if (!module.object->is_builtin && !module.object->directory)
        refuse(e, "%s has no attribute '%s'%s", module.object->name, name, suggestion_text(e, &suggestion));
    return report_missing(e, "ImportError",
                          module.object->is_builtin ? describe_unsupported(e, dotted_name, &suggestion)
                                                    : format(e->compiler, "cannot import %s%s", dotted_name,
                                                             suggestion_text(e, &suggestion)));
}

// The first part of `name`, which may be the dots of a relative import.
static Value import_root(Evaluator *e, const char *name) {
    if (*name == '.') {
        const char *directory = get_directory(e, e->frame->origin.span.source->path);
        for (const char *dot = name + 1; *dot == '.'; dot++)
            directory = format(e->compiler, "%s../", directory);
        return load_package(e, "the package", directory);
    }
    name = first_part(e->compiler, name);
    Value module = import_top_level(e, name);
    if (module.kind)
        return module;
    return report_missing(e, "ModuleNotFoundError",
                          format(e->compiler,
                                 "cannot import %s: there is no %s.tdsl or %s.py beside this file or on an -I path, "
                                 "and the language has no such module",
                                 name, name, name));
}

static Value import_module(Evaluator *e, Alias name) {
    set_current_span(e, name.span);
    Value module = import_root(e, name.name);
    for (const char *part = name.name + strcspn(name.name, "."); *(part += strspn(part, "."));
         part += strcspn(part, ".")) {
        const char *part_name = first_part(e->compiler, part);
        Value submodule = module.kind == VALUE_NAMESPACE && module.object->directory
                              ? import_from_directory(e, module.object->directory, part_name)
                              : ABSENT;
        if (submodule.kind && !table_get(&module.object->scope->names, part_name).kind)
            scope_set(e, module.object->scope, part_name, submodule);
        module = submodule.kind ? submodule : import_member(e, module, part_name);
    }
    bool is_settings = module.kind == VALUE_INSTANCE && module.object->parent->is_builtin; // torch.backends.cudnn
    if (module.kind != VALUE_NAMESPACE && module.kind != VALUE_POISON && !is_settings)
        refuse(e, "%s is not a module", name.name);
    return module;
}

static void import_all(Evaluator *e, Value module) {
    Value listed = find_attribute(e, check_not_poison(e, module), "__all__");
    ValueList names = iterate(e, listed.kind ? listed : CALL(e, from_prelude(e, "_list_own_attributes"), module));
    FOR_EACH (name, names) {
        const char *text = expect_text(e, name, "an item of __all__");
        if (listed.kind || *text != '_')
            scope_set(e, e->frame->scope, text, import_member(e, module, text));
    }
}

void execute_import(Evaluator *e, const Stmt *stmt) {
    Value module = stmt->import.from.name ? import_module(e, stmt->import.from) : ABSENT;
    FOR_EACH (name, stmt->import.names) {
        set_current_span(e, name.span);
        if (strcmp(name.name, "*") == 0) {
            import_all(e, module);
            continue;
        }
        Value value = module.kind ? import_member(e, module, name.name) : import_module(e, name);
        if (!module.kind && !name.alias)
            value = import_root(e, name.name);
        scope_set(e, e->frame->scope, name.alias ? name.alias : first_part(e->compiler, name.name), value);
    }
}
