// DWARF line tables, for -g. They map each instruction to the line of the user's source that it computes.
#include "codegen/llvm/translator.h"

#include <llvm-c/DebugInfo.h>
#include <string.h>
#include <unistd.h>

typedef struct LineTables {
    LLVMDIBuilderRef builder;
    const char *directory; // that relative paths start from
    LLVMMetadataRef unit, subprogram;
    Span function_span;
} LineTables;

static void dispose_builder(void *builder) {
    LLVMDisposeDIBuilder(builder);
}

static void add_module_flag(Translator *t, const char *name, unsigned value) {
    LLVMAddModuleFlag(t->module, LLVMModuleFlagBehaviorWarning, name, strlen(name),
                      LLVMValueAsMetadata(LLVMConstInt(LLVMInt32TypeInContext(t->context), value, false)));
}

static LLVMMetadataRef get_file(const LineTables *tables, const Source *source) {
    return LLVMDIBuilderCreateFile(tables->builder, source->path, strlen(source->path), tables->directory,
                                   strlen(tables->directory));
}

// DWARF has no code for the language. With that of C, a debugger lists the lines and needs no other support.
static LineTables *create_line_tables(Translator *t, const Source *source) {
    enum { DWARF_VERSION = 4, MAX_PATH_BYTES = 4096 };
    static const char producer[] = "tdslc";
    LineTables *tables = NEW(t->compiler, LineTables);
    tables->builder = LLVMCreateDIBuilder(t->module);
    compiler_defer(t->compiler, dispose_builder, tables->builder);
    const char *directory = getcwd(allocate(t->compiler, MAX_PATH_BYTES, 1), MAX_PATH_BYTES);
    tables->directory = directory ? directory : ".";
    tables->unit = LLVMDIBuilderCreateCompileUnit(tables->builder, LLVMDWARFSourceLanguageC, get_file(tables, source),
                                                  producer, strlen(producer), true, "", 0, 0, "", 0,
                                                  LLVMDWARFEmissionFull, 0, false, false, "", 0, "", 0);
    add_module_flag(t, "Dwarf Version", DWARF_VERSION);
    add_module_flag(t, "Debug Info Version", LLVMDebugMetadataVersion());
    return tables;
}

void begin_function_lines(Translator *t, const Function *function) {
    LLVMSetCurrentDebugLocation2(t->builder, NULL);
    if (t->line_tables)
        t->line_tables->subprogram = NULL;
    if (!t->machine->emits_line_tables || !function->span.source)
        return;
    if (!t->line_tables)
        t->line_tables = create_line_tables(t, function->span.source);
    LineTables *tables = t->line_tables;
    LLVMMetadataRef file = get_file(tables, function->span.source);
    LLVMMetadataRef type = LLVMDIBuilderCreateSubroutineType(tables->builder, file, NULL, 0, LLVMDIFlagZero);
    unsigned line = span_line(function->span);
    tables->subprogram =
        LLVMDIBuilderCreateFunction(tables->builder, file, function->name, strlen(function->name), "", 0, file, line,
                                    type, !function->is_exported, true, line, LLVMDIFlagZero, true);
    tables->function_span = function->span;
    LLVMSetSubprogram(t->llvm_function, tables->subprogram);
    set_current_line(t, function->span);
}

void set_current_line(Translator *t, Span span) {
    const LineTables *tables = t->line_tables;
    if (!tables || !tables->subprogram)
        return;
    if (!span_is_users(span))
        span = tables->function_span;
    LLVMMetadataRef scope = tables->subprogram;
    if (span.source != tables->function_span.source)
        scope = LLVMDIBuilderCreateLexicalBlockFile(tables->builder, scope, get_file(tables, span.source), 0);
    LLVMSetCurrentDebugLocation2(t->builder,
                                 LLVMDIBuilderCreateDebugLocation(t->context, span_line(span), 0, scope, NULL));
}

void finish_line_tables(Translator *t) {
    if (t->line_tables)
        LLVMDIBuilderFinalize(t->line_tables->builder);
}
