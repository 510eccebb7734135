// The header, for C and C++.
#include "driver/declarations.h"
#include "driver/state.h"

#include <inttypes.h>
#include <string.h>

enum { LINE_WIDTH = 120 };

// One line of a comment. A space breaks up whatever would end it, open another, or be a trigraph.
static void add_comment_line(Text *out, const char *text, size_t length) {
    while (length && (unsigned char)text[length - 1] <= ' ')
        length--;
    text_add(out, length ? " * " : " *");
    for (size_t i = 0; i < length; i++) {
        const char pair[] = {text[i], text[i + 1], '\0'};
        bool is_special = strcmp(pair, "*/") == 0 || strcmp(pair, "/*") == 0 || strcmp(pair, "??") == 0;
        text_add(out, "%c%s", (unsigned char)text[i] < ' ' ? ' ' : text[i], is_special ? " " : "");
    }
    text_add(out, "\n");
}

// Lines of a comment, with an empty one before them unless they are the first.
static void add_paragraph(Text *comment, const char *text) {
    if (!text || !*text)
        return;
    if (comment->length)
        text_add(comment, " *\n");
    for (size_t length; *text; text += length + (text[length] == '\n')) {
        length = strcspn(text, "\n");
        add_comment_line(comment, text, length);
    }
}

static void add_comment(Text *out, const Text *comment) {
    const char *text = text_string(comment) + strlen(" *");
    bool is_one_line = !strchr(text, '\n')[1];
    text_add(out, "/*%.*s */\n", (int)strlen(text) - is_one_line, text);
}

static void add_prototype(Text *out, const char *symbol, StringList arguments) {
    size_t line_start = out->length;
    text_add(out, "tdsl_status %s(%s", symbol, arguments.count ? arguments.items[0] : "void");
    int indent = (int)(strlen("tdsl_status (") + strlen(symbol));
    for (int i = 1; i < arguments.count; i++) {
        bool fits = out->length - line_start + strlen(", );") + strlen(arguments.items[i]) <= LINE_WIDTH;
        text_add(out, fits ? "," : ",\n");
        line_start = fits ? line_start : out->length;
        text_add(out, "%*s%s", fits ? 1 : indent, "", arguments.items[i]);
    }
    text_add(out, ");\n");
}

// Returns notes on what the C types don't express: written arguments, result buffer sizes and size requirements.
static const char *describe_call(Compiler *c, const Signature *signature) {
    Text notes = {.compiler = c};
    if (state_is_written(signature))
        text_add(&notes, "Writes to %s.\n", signature->state_argument);
    FOR_EACH (argument, signature->arguments) {
        const AbiSlot *slot = &signature->slots.items[argument.first];
        bool is_written = false;
        for (int i = 0; i < argument.count; i++)
            is_written |= slot[i].is_written && slot[i].role == ROLE_TENSOR;
        if (is_written)
            text_add(&notes, "Writes to %s.\n", argument.name);
        if (slot->role != ROLE_RESULT)
            continue;
        const char *buffer_type = type_string(c, slot->dtype, &slot->shape);
        if (strcmp(buffer_type, slot_format_type(c, slot)) != 0)
            text_add(&notes, "%s needs room for %s, and is filled from its start.\n", argument.name, buffer_type);
    }
    FOR_EACH (requirement, signature->graph->requirements)
        text_add(&notes, "Requires %s >= 0.\n", size_string(requirement.nonnegative));
    return text_string(&notes);
}

static void add_entry(Text *out, const RecordTable *records, const Signature *signature, bool is_checked) {
    StringList arguments = {0};
    APPEND(out->compiler, arguments, "tdsl_context *context");
    if (signature->state_argument)
        APPEND(out->compiler, arguments,
               format(out->compiler, "%s%s *%s", state_is_written(signature) ? "" : "const ",
                      records->compilation->state->type_name,
                      macro_guard_add(records->macro_guard, signature->state_argument)));
    FOR_EACH (argument, signature->arguments)
        if (!is_checked || argument.first >= signature->first_parameter)
            APPEND(out->compiler, arguments, format_argument_declaration(records, signature, argument, is_checked));
    add_prototype(out, is_checked ? signature->checked_symbol : signature->symbol, arguments);
}

static const char *declare_parameter(MacroGuard *guard, Namer *names, const char *type, const char *name) {
    Compiler *c = guard->compiler;
    return format(c, "%s%s", type, macro_guard_add(guard, namer_take(c, names, name)));
}

static void add_query_functions(Text *out, MacroGuard *guard, const Signature *signature) {
    Compiler *c = out->compiler;
    StringList shapes_parameters = {0}, workspace_parameters = {0};
    Namer names = {0};
    APPEND(c, workspace_parameters, declare_parameter(guard, &names, "tdsl_context *", "context"));
    FOR_EACH (slot, signature->slots) {
        if (slot_is_size(&slot)) {
            APPEND(c, shapes_parameters, declare_parameter(guard, &names, "int64_t ", identifier_from(c, slot.name)));
            APPEND(c, workspace_parameters, LAST(shapes_parameters));
        } else if (slot.role == ROLE_RESULT) {
            APPEND(c, shapes_parameters,
                   declare_parameter(guard, &names, "int64_t *", format(c, "%s_shape", slot.name)));
        }
    }
    APPEND(c, workspace_parameters, declare_parameter(guard, &names, "size_t *", "bytes"));
    add_prototype(out, signature->shapes_symbol, shapes_parameters);
    add_prototype(out, signature->workspace_symbol, workspace_parameters);
}

static void add_function(Text *out, const RecordTable *records, const Signature *signature) {
    Compiler *c = out->compiler;
    Text comment = {.compiler = c};
    const char *file = basename(signature->graph->span.source->path);
    add_paragraph(&comment, format(c, "%s, in %s", format_python_signature(c, signature), file));
    add_paragraph(&comment, signature->graph->docstring);
    add_paragraph(&comment, describe_call(c, signature));
    add_comment(out, &comment);
    add_entry(out, records, signature, false);
    add_query_functions(out, records->macro_guard, signature);
    text_add(out, "\n");
}

static void add_state_functions(Text *out, MacroGuard *guard, const StateInterface *state, bool has_files) {
    static const char *const PARAMETERS[] = {"context", "state", "memory", "bytes", "path"};
    for (int i = 0; i < COUNT_OF(PARAMETERS); i++)
        macro_guard_add(guard, PARAMETERS[i]);
    const char *type = state->type_name, *const *symbols = state->symbols;
    text_add(out, "/* The file's top-level tensors. <tdsl.h> has functions that list them. */\n");
    text_add(out, "typedef tdsl_state %s;\n\n", type);
    text_add(out, "/* Allocates a state, and runs the top-level initialization. */\n");
    text_add(out, "tdsl_status %s(tdsl_context *context, %s **state);\n", symbols[STATE_CREATE], type);
    text_add(out, "/* The same in the caller's `memory`, of any alignment, on the functions' device. */\n");
    text_add(out, "tdsl_status %s(tdsl_context *context, void *memory, size_t bytes, %s **state);\n",
             symbols[STATE_CREATE_IN], type);
    text_add(out, "size_t %s(void);\n", symbols[STATE_BYTES]);
    if (has_files) {
        text_add(out, "/* As tdsl_state_load(), tdsl_state_save() and tdsl_state_destroy(). */\n");
        text_add(out, "tdsl_status %s(tdsl_context *context, %s *state, const char *path);\n", symbols[STATE_LOAD],
                 type);
        text_add(out, "tdsl_status %s(tdsl_context *context, const %s *state, const char *path);\n",
                 symbols[STATE_SAVE], type);
    }
    text_add(out, "void %s(%s *state);\n\n", symbols[STATE_DESTROY], type);
}

static void define_byte_count(Text *out, Compilation *compilation, const char *owner, const char *suffix,
                              int64_t bytes) {
    const char *name = namer_take(out->compiler, &compilation->symbols, format(out->compiler, "%s_%s", owner, suffix));
    text_add(out, "#define %s %" PRId64 "\n", name, bytes);
}

// On a target with one thread, the sizes of the memory that a host can supply don't depend on the context.
static void add_memory_sizes(Text *out, Compilation *compilation) {
    const char *prefix = compilation->options->prefix;
    text_add(out,
             "/* What ..._state_bytes() and ..._workspace() give, unless it depends on run-time sizes. The file's\n"
             " * WORKSPACE_BYTES is enough for each function and for the state's initialization, and is never 0. */\n");
    if (compilation->state)
        define_byte_count(out, compilation, prefix, "STATE_BYTES", compilation->state->memory_bytes);
    int64_t max_bytes = 1;
    bool is_fixed = true;
    for (int i = 0; i < compilation->function_count + (compilation->state != NULL); i++) {
        int64_t bytes = get_fixed_workspace_bytes(compilation->plans[i]);
        if (bytes != UNKNOWN_WORKSPACE_BYTES && i < compilation->function_count)
            define_byte_count(out, compilation, compilation->signatures[i].symbol, "WORKSPACE_BYTES", bytes);
        is_fixed &= bytes != UNKNOWN_WORKSPACE_BYTES;
        max_bytes = MAX(max_bytes, bytes);
    }
    if (is_fixed)
        define_byte_count(out, compilation, prefix, "WORKSPACE_BYTES", max_bytes);
    text_add(out, "\n");
}

static const char PREAMBLE[] =
    "Each function returns TDSL_OK, or a status that tdsl_message() explains. The context may be NULL. Tensors are\n"
    "contiguous and row-major, and the caller provides the results' memory. Beside each function, ..._shapes gives "
    "the\n"
    "shape of that memory for each result, and ..._workspace the bytes that tdsl_set_workspace() would need.";

static const char CHECKED_PREAMBLE[] =
    "/* The same functions on DLTensors, whose dtypes and shapes they check, and from which they read the sizes.\n"
    " * Include <dlpack/dlpack.h> before this header to have them. */\n";

static Text format_declarations(Compilation *compilation, MacroGuard *macro_guard) {
    Text out = {.compiler = compilation->compiler};
    text_add(&out, "#ifdef __cplusplus\nextern \"C\" {\n#endif\n\n");

    if (compilation->state)
        add_state_functions(&out, macro_guard, compilation->state, state_has_function(compilation, STATE_LOAD));
    RecordTable records = collect_records(compilation, macro_guard);
    records_define(&records, &out, false);
    for (int i = 0; i < compilation->function_count; i++)
        add_function(&out, &records, &compilation->signatures[i]);

    text_add(&out, "%s#ifdef DLPACK_DLPACK_H_\n", CHECKED_PREAMBLE);
    records_define(&records, &out, true);
    for (int i = 0; i < compilation->function_count; i++)
        add_entry(&out, &records, &compilation->signatures[i], true);
    text_add(&out, "#endif\n\n#ifdef __cplusplus\n}\n#endif\n");
    return out;
}

Bytes generate_header(Compilation *compilation) {
    Compiler *c = compilation->compiler;
    Text out = {.compiler = c}, comment = {.compiler = c};
    add_paragraph(&comment, format(c, "Generated by tdslc from %s.", basename(compilation->options->source)));
    add_paragraph(&comment, compilation->module->docstring);
    add_paragraph(&comment, PREAMBLE);
    add_comment(&out, &comment);
    const char *guard = compilation->function_count ? compilation->signatures->symbol : compilation->options->prefix;
    text_add(&out, "#ifndef TDSL_HEADER_%s\n#define TDSL_HEADER_%s\n\n#include <tdsl.h>\n\n", guard, guard);
    if (machine_is_single_threaded(compilation->options->machine))
        add_memory_sizes(&out, compilation);
    MacroGuard macro_guard = {.compiler = c};
    Text declarations = format_declarations(compilation, &macro_guard);
    macro_guard_wrap(&macro_guard, &out, &declarations);
    text_add(&out, "#endif\n");
    return text_to_bytes(&out);
}
