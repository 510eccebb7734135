// Matching a checkpoint's tensors to parameters by name, and the errors for one that doesn't fit the model.
#include "frontend/checkpoint.h"

#include "frontend/eval/evaluator.h"
#include "runtime/name_match.h"

#include <string.h>

enum { MAX_LISTED_NAMES = 20, MAX_EXAMPLE_NAMES = 4 };

typedef struct MatchedCheckpoint {
    const char *path;
    CheckpointNames stored;
    StringList parameter_names; // of all the functions
} MatchedCheckpoint;

// The fields of one record or list: a range of a function's parameter names.
typedef struct Fields {
    StringList names;
    int start, end;
    size_t prefix_length; // of the variable's name and its dot; 0 for a parameter that has no fields
} Fields;

static Fields get_fields(StringList names, int start) {
    const char *first = names.items[start], *dot = strchr(first, '.');
    Fields fields = {names, start, start + 1, dot ? dot + 1 - first : 0};
    while (dot && fields.end < names.count && strncmp(names.items[fields.end], first, fields.prefix_length) == 0)
        fields.end++;
    return fields;
}

int matcher_add_checkpoint(Matcher *matcher, Checkpoint checkpoint) {
    Compiler *c = matcher->compiler;
    MatchedCheckpoint *added = NEW(c, MatchedCheckpoint);
    CheckpointNames *stored = &added->stored;
    added->path = checkpoint.path;
    stored->names = NEW_ARRAY(c, StoredName, checkpoint.tensors.count);
    stored->sorted_names = (StoredName **)NEW_ARRAY(c, StoredName *, checkpoint.tensors.count);
    for (; stored->count < checkpoint.tensors.count; stored->count++) {
        const Binding *tensor = &checkpoint.tensors.items[stored->count];
        stored->names[stored->count] = (StoredName){tensor->name, tensor, .is_alias = tensor->is_alias};
    }
    tdsl_sort_stored_names(stored);
    if (matcher->checkpoints.count)
        LAST(matcher->checkpoints)->stored.next = stored;
    APPEND(c, matcher->checkpoints, added);
    return matcher->checkpoints.count - 1;
}

// Sets `matches[i]` for each of the fields.
static void match_fields(Compiler *c, CheckpointNames *stored, Fields fields, const void **matches) {
    const char *const *names = fields.names.items + fields.start;
    if (fields.prefix_length) {
        VariableNames variable = {names, matches + fields.start, .count = fields.end - fields.start};
        tdsl_match_variable(stored, CLONE(c, variable));
        return;
    }
    StoredName *found = tdsl_find_stored_name(stored, *names); // a number in a plain parameter's name counts no layer
    if (found) {
        found->is_used = true;
        matches[fields.start] = found->tensor;
    }
}

int matcher_match_parameters(Matcher *matcher, int checkpoint_index, StringList names, const Binding **matches) {
    Compiler *c = matcher->compiler;
    MatchedCheckpoint *source = matcher->checkpoints.items[checkpoint_index];
    const void **found = (const void **)NEW_ARRAY(c, const void *, names.count);
    for (int i = 0; i < source->stored.count; i++)
        source->stored.names[i].is_claimed = false;
    for (int start = 0; start < names.count; start = get_fields(names, start).end)
        match_fields(c, &source->stored, get_fields(names, start), found);
    int count = 0;
    for (int i = 0; i < names.count; i++) {
        APPEND(c, source->parameter_names, names.items[i]);
        matches[i] = found[i] ? found[i] : matches[i];
        count += found[i] != NULL;
    }
    return count;
}

// ---- Errors

static const char *join_names(Compiler *c, StringList names, int limit) {
    Text text = {.compiler = c};
    for (int i = 0; i < MIN(names.count, limit); i++)
        text_add(&text, "%s%s", i ? ", " : "", names.items[i]);
    if (names.count > limit)
        text_add(&text, " and %d more", names.count - limit);
    return names.count ? text_string(&text) : "none";
}

static StringList find_nearest_unused(const Matcher *matcher, StringList missing) {
    int count = MIN(missing.count, MAX_LISTED_NAMES);
    const char **names = (const char **)NEW_ARRAY(matcher->compiler, const char *, count);
    return (StringList){
        names, tdsl_find_nearest_unused(&matcher->checkpoints.items[0]->stored, missing.items, count, names), count};
}

static _Noreturn void report_missing_fields(const Matcher *matcher, Fields fields, StringList missing) {
    Compiler *c = matcher->compiler;
    StringList paths = {0};
    FOR_EACH (source, matcher->checkpoints)
        APPEND(c, paths, source->path);
    fail(c,
         "%d of the %d fields of '%.*s' %s missing from %s; --bind-partial allows that\n"
         "  missing: %s\n"
         "  nearest unused: %s",
         missing.count, fields.end - fields.start, (int)fields.prefix_length - 1, missing.items[0],
         missing.count == 1 ? "is" : "are", join_names(c, paths, MAX_EXAMPLE_NAMES),
         join_names(c, missing, MAX_LISTED_NAMES),
         join_names(c, find_nearest_unused(matcher, missing), MAX_LISTED_NAMES));
}

void matcher_check_records(const Matcher *matcher, StringList names, const Binding *const *matches,
                           const bool *is_given) {
    for (int start = 0; start < names.count && !matcher->allows_partial;) {
        Fields fields = get_fields(names, start);
        StringList missing = {0};
        bool has_match = false;
        for (int i = fields.start; i < fields.end; i++) {
            has_match |= matches[i] != NULL;
            if (!matches[i] && !(is_given && is_given[i]))
                APPEND(matcher->compiler, missing, names.items[i]);
        }
        if (has_match && missing.count)
            report_missing_fields(matcher, fields, missing);
        start = fields.end;
    }
}

static void check_any_match(Compiler *c, const MatchedCheckpoint *source) {
    StringList names = {0};
    for (int i = 0; i < source->stored.count; i++) {
        if (source->stored.names[i].is_used)
            return;
        if (!source->stored.names[i].is_alias)
            APPEND(c, names, source->stored.names[i].text);
    }
    fail(c, "%s has no tensor for any parameter\n  its tensors: %s\n  the parameters: %s", source->path,
         join_names(c, names, MAX_EXAMPLE_NAMES), join_names(c, source->parameter_names, MAX_EXAMPLE_NAMES));
}

void matcher_check_unused(const Matcher *matcher) {
    FOR_EACH (source, matcher->checkpoints) {
        check_any_match(matcher->compiler, source);
        ExtraLayer extra = matcher->allows_partial ? (ExtraLayer){0} : tdsl_find_extra_layer(&source->stored, false);
        if (extra.name)
            fail(matcher->compiler,
                 "%s has more layers than the model: it has '%s', and the model ends at '%.*s%lld'; --bind-partial "
                 "allows that",
                 source->path, extra.name, extra.prefix_length, extra.name, extra.last_layer);
    }
}
