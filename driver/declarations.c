// The C types of a function's arguments. A record's struct is rebuilt from the dotted names of its fields.
#include "driver/declarations.h"

#include <ctype.h>
#include <string.h>

typedef struct Record {
    const char *name, *checked_name;
    const AbiSlot *fields;
    int count;
    bool is_written; // by any function
    bool has_run_time_sizes;
} Record;

// The result ends in '*' or a space, so that a name can follow.
static const char *format_c_type(Compiler *c, const AbiSlot *slot, bool is_written, bool is_checked) {
    static const char *const ELEMENTS[DTYPE_COUNT] = {
        [DTYPE_BOOL] = "bool",    [DTYPE_U8] = "uint8_t",         [DTYPE_I8] = "int8_t",
        [DTYPE_I16] = "int16_t",  [DTYPE_I32] = "int32_t",        [DTYPE_I64] = "int64_t",
        [DTYPE_F16] = "uint16_t", [DTYPE_BF16] = "uint16_t",      [DTYPE_F32] = "float",
        [DTYPE_F64] = "double",   [DTYPE_C64] = "tdsl_complex64", [DTYPE_C128] = "tdsl_complex128",
    };
    if (is_checked && slot_is_tensor(slot))
        return "const DLTensor *";
    if (!slot_is_pointer(slot))
        return format(c, "%s ", ELEMENTS[slot->dtype]);
    return format(c, "%s%s *", is_written ? "" : "const ", ELEMENTS[slot->dtype]);
}

static const char *format_layout_key(Compiler *c, const AbiSlot *fields, int count) {
    Text layout = {.compiler = c};
    text_add(&layout, "%s", fields->record ? fields->record : "");
    for (const AbiSlot *field = fields; field < fields + count; field++)
        text_add(&layout, " %s %d %d", strchr(field->name, '.'), field->role, field->dtype);
    return text_string(&layout);
}

static Record *find_record(const RecordTable *records, const AbiSlot *fields, int count) {
    const char *layout = format_layout_key(records->compilation->compiler, fields, count);
    return map_get(&records->by_layout, layout, strlen(layout));
}

static void add_record(RecordTable *records, const AbiSlot *fields, EntryArgument argument) {
    Compilation *compilation = records->compilation;
    Compiler *c = compilation->compiler;
    Record *record = find_record(records, fields, argument.count);
    if (!record) {
        record = CLONE(c, ((Record){.fields = fields, .count = argument.count}));
        const char *preferred_name =
            format(c, "%s_%s", compilation->options->prefix, fields->record ? fields->record : argument.name);
        record->name = namer_take(c, &compilation->symbols, preferred_name);
        record->checked_name = namer_take(c, &compilation->symbols, format(c, "%s_checked", record->name));
        const char *layout = format_layout_key(c, fields, argument.count);
        map_put(c, &records->by_layout, layout, strlen(layout), record);
        APPEND(c, records->all, record);
    }
    for (int i = 0; i < argument.count; i++) {
        record->is_written |= fields[i].is_written;
        for (int axis = 0; axis < fields[i].shape.rank; axis++)
            record->has_run_time_sizes |= !size_is_constant(fields[i].shape.sizes[axis]);
    }
}

RecordTable collect_records(Compilation *compilation, MacroGuard *macro_guard) {
    RecordTable records = {.compilation = compilation, .macro_guard = macro_guard};
    for (int i = 0; i < compilation->function_count; i++)
        FOR_EACH (argument, compilation->signatures[i].arguments)
            if (argument.is_record)
                add_record(&records, &compilation->signatures[i].slots.items[argument.first], argument);
    return records;
}

const char *format_argument_declaration(const RecordTable *records, const Signature *signature, EntryArgument argument,
                                        bool is_checked) {
    Compiler *c = records->compilation->compiler;
    const AbiSlot *slot = &signature->slots.items[argument.first];
    macro_guard_add(records->macro_guard, argument.name);
    if (!argument.is_record)
        return format(c, "%s%s", format_c_type(c, slot, slot->is_written, is_checked), argument.name);
    const Record *record = find_record(records, slot, argument.count);
    return format(c, "const %s *%s", is_checked ? record->checked_name : record->name, argument.name);
}

// ---- Definitions

// A member is declared as `before`, its name, and `after`.
typedef struct StructMember {
    const char *name, *before, *after;
    StringList paths; // for each field in it, what follows its name in C to reach that field
} StructMember;
typedef LIST(StructMember) MemberList;

typedef struct StructPrinter {
    Compiler *compiler;
    MacroGuard *macro_guard;
    const Record *record;
    bool is_checked;
} StructPrinter;

static bool is_array(Compiler *c, MemberList members) {
    for (int i = 0; i < members.count; i++) {
        StructMember member = members.items[i], first = members.items[0];
        if (strcmp(member.name, format(c, "%d", i)) != 0 || strcmp(member.before, first.before) != 0 ||
            strcmp(member.after, first.after) != 0)
            return false;
    }
    return true;
}

// Returns the members in braces, indented by one level. Adds each field's access path to `paths`.
static const char *format_struct_body(const StructPrinter *printer, MemberList members, StringList *paths) {
    Compiler *c = printer->compiler;
    Text body = {.compiler = c};
    Namer names = {0};
    text_add(&body, "{\n");
    FOR_EACH (member, members) {
        const char *name =
            namer_take(c, &names, format(c, *member.name <= '9' && *member.name >= '0' ? "_%s" : "%s", member.name));
        macro_guard_add(printer->macro_guard, name);
        FOR_EACH (path, member.paths)
            APPEND(c, *paths, format(c, ".%s%s", name, path));
        const char *line = format(c, "%s%s%s\n", member.before, name, member.after);
        for (int length; *line; line += length) {
            length = (int)strcspn(line, "\n") + 1;
            text_add(&body, "    %.*s", length, line);
        }
    }
    text_add(&body, "}");
    return text_string(&body);
}

static StructMember build_member(const StructPrinter *printer, const AbiSlot *fields, int count, size_t offset);

// The fields' names agree up to `offset`, which is just past a dot.
static MemberList build_members(const StructPrinter *printer, const AbiSlot *fields, int count, size_t offset) {
    MemberList members = {0};
    for (int first = 0, end = 1; first < count; first = end++) {
        size_t length = strcspn(fields[first].name + offset, ".");
        while (end < count && strncmp(fields[first].name, fields[end].name, offset + length + 1) == 0)
            end++;
        StructMember member = build_member(printer, fields + first, end - first, offset + length);
        member.name = format(printer->compiler, "%.*s", (int)length, fields[first].name + offset);
        APPEND(printer->compiler, members, member);
    }
    return members;
}

static StructMember build_array_member(Compiler *c, MemberList members) {
    StructMember array = {
        "items", members.items[0].before, format(c, "[%d]%s", members.count, members.items[0].after), {0}};
    FOR_EACH (member, members)
        FOR_EACH (path, member.paths)
            APPEND(c, array.paths, format(c, "[%s]%s", member.name, path));
    return array;
}

static StructMember build_member(const StructPrinter *printer, const AbiSlot *fields, int count, size_t offset) {
    Compiler *c = printer->compiler;
    StructMember member = {.after = ";"};
    if (!fields->name[offset]) {
        member.before = format_c_type(c, fields, printer->record->is_written, printer->is_checked);
        if (slot_is_tensor(fields))
            member.after = format(c, "; /* %s */", slot_format_type(c, fields));
        APPEND(c, member.paths, "");
        return member;
    }
    MemberList members = build_members(printer, fields, count, offset + 1);
    if (is_array(c, members))
        return build_array_member(c, members);
    member.before = format(c, "struct %s ", format_struct_body(printer, members, &member.paths));
    return member;
}

// The arguments that tdsl_tensor_empty() would take for the field: its dtype, its rank and its sizes.
static const char *format_tensor_arguments(Compiler *c, const AbiSlot *field) {
    Text text = {.compiler = c};
    text_add(&text, "TDSL_");
    for (const char *letter = dtype_name(field->dtype); *letter; letter++)
        text_add(&text, "%c", toupper(*letter));
    text_add(&text, ", %d%s", field->shape.rank, field->shape.rank ? "" : ", 1");
    for (int axis = 0; axis < field->shape.rank; axis++)
        text_add(&text, ", %s", size_string(field->shape.sizes[axis]));
    return text_string(&text);
}

// Lets a host allocate, load or save a record without spelling out its fields again.
static void define_tensor_list(Text *out, const Record *record, StringList paths) {
    Compiler *c = out->compiler;
    if (record->has_run_time_sizes)
        return;
    text_add(out, "/* TDSL_X(member, name, dtype, rank, sizes...) for each tensor of the struct */\n");
    text_add(out, "#define %s_TENSORS(TDSL_X)", record->name); // a plain X would replace a member named X
    for (int i = 0; i < record->count; i++) {
        const AbiSlot *field = &record->fields[i];
        if (slot_is_tensor(field))
            text_add(out, " \\\n    TDSL_X(%s, \"%s\", %s)", paths.items[i] + 1, strchr(field->name, '.') + 1,
                     format_tensor_arguments(c, field));
    }
    text_add(out, "\n\n");
}

void records_define(const RecordTable *records, Text *out, bool is_checked) {
    Compiler *c = records->compilation->compiler;
    FOR_EACH (record, records->all) {
        StructPrinter printer = {c, records->macro_guard, record, is_checked};
        MemberList members =
            build_members(&printer, record->fields, record->count, strcspn(record->fields->name, ".") + 1);
        if (is_array(c, members)) {
            members.items[0] = build_array_member(c, members);
            members.count = 1;
        }
        const char *name = is_checked ? record->checked_name : record->name;
        StringList paths = {0};
        text_add(out, "typedef struct %s %s %s;\n\n", name, format_struct_body(&printer, members, &paths), name);
        if (!is_checked)
            define_tensor_list(out, record, paths);
    }
}
