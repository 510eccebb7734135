// Setting up what a program starts with: the built-in functions, the prelude and the library.
#include "frontend/embedded.h"

#include "frontend/control/write_log.h"
#include "frontend/eval/evaluator.h"

#include <string.h>

typedef LIST(StmtList) Programs;

struct Library {
    Programs prelude, operations;
};

static StmtList parse_embedded_file(Compiler *c, const EmbeddedFile *file) {
    Source *source = source_new(c, file->name, file->text, (uint32_t)strlen(file->text));
    source->is_library = true;
    return parse_file(c, source);
}

static Programs parse_embedded(Compiler *c, const EmbeddedFile *files) {
    Programs programs = {0};
    for (const EmbeddedFile *file = files; file->name; file++)
        APPEND(c, programs, parse_embedded_file(c, file));
    return programs;
}

const Library *frontend_parse_library(Compiler *c) {
    Library library = {parse_embedded(c, prelude_files), parse_embedded(c, library_files)};
    return CLONE(c, library);
}

static void define_builtins(Evaluator *e) {
    const Builtin *const tables[] = {python_builtins,  object_builtins, introspection_builtins, iterator_builtins,
                                     string_builtins,  tensor_builtins, view_builtins,          gradient_builtins,
                                     control_builtins, purity_builtins, vmap_builtins,          complex_builtins};
    for (int i = 0; i < COUNT_OF(tables); i++)
        for (const Builtin *builtin = tables[i]; builtin->name; builtin++)
            if (!from_prelude(e, builtin->name).kind)
                scope_set(e, e->builtins, builtin->name, (Value){VALUE_BUILTIN, .builtin = builtin});
    for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++)
        scope_set(e, e->builtins, dtype == DTYPE_BOOL ? "_bool" : dtype_name(dtype), dtype_value(dtype));
    scope_set(e, e->builtins, "_device", string_value(e->compiler, e->options->device == DEVICE_CUDA ? "cuda" : "cpu"));
}

static void find_builtin_classes(Evaluator *e) {
    static const char *const names[] = {
#define X(NAME, name) name,
        BUILTIN_CLASSES(X)
#undef X
    };
    for (int i = 0; i < CLASS_COUNT; i++)
        e->classes[i] = from_prelude(e, names[i]).object;
}

void load_library(Evaluator *e) {
    const Library *library = e->options->library ? e->options->library : frontend_parse_library(e->compiler);
    e->builtins = scope_for_file(e, NULL);
    define_builtins(e);
    FOR_EACH (program, library->prelude) {
        execute_file(e, program, e->builtins, true);
        find_builtin_classes(e);
    }
    Scope *scope = e->library_scope = scope_for_file(e, e->builtins);
    scope_set(e, scope, "op", from_prelude(e, "_op"));
    scope_set(e, scope, "Tensor", from_prelude(e, "_Tensor"));
    FOR_EACH (program, library->operations)
        execute_file(e, program, scope, true);
}

// ---- Built-in modules, which are parsed only if a program uses them

// Returns what follows the module's name in the path of a file of it or of its submodules, and otherwise NULL.
static const char *match_module_file(const EmbeddedFile *file, const char *name) {
    const char *path = file->name + strlen("modules/");
    size_t length = strlen(name);
    return strncmp(path, name, length) == 0 && (path[length] == '.' || path[length] == '/') ? path + length : NULL;
}

static void export_public_names(Evaluator *e, const Scope *scope, Object *module) {
    for (const Entry *entry = scope->names.entries; entry; entry = entry->next)
        if (*entry->name != '_' || strncmp(entry->name, "__", 2) == 0)
            table_set(e->compiler, &module->attributes, entry->name, entry->value);
}

Value load_builtin_module(Evaluator *e, const char *name, Value existing) {
    Value module = table_get(&e->builtin_modules, name);
    if (module.kind || !e->library_scope)
        return module;
    SuspendedRegions suspended = suspend_regions(e);
    Scope *scope = scope_for_file(e, e->library_scope);
    for (const EmbeddedFile *file = modules_files; file->name; file++) {
        const char *suffix = match_module_file(file, name);
        if (suffix && !module.kind) {
            module = existing.kind ? existing : object_value(e, VALUE_NAMESPACE, (Object){name, .is_builtin = true});
            table_set(e->compiler, &e->builtin_modules, name, module);
        }
        if (suffix && (*suffix == '/' || strcmp(suffix, ".tdsl") == 0)) {
            execute_file(e, parse_embedded_file(e->compiler, file), scope, true);
            export_public_names(e, scope, module.object);
        }
    }
    resume_regions(e, suspended);
    return module;
}
