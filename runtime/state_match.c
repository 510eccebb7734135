// Matching a checkpoint's tensors to a state's, and the errors for one that doesn't fit.
#include "runtime/state_match.h"

#include "runtime/name_match.h"

#include <string.h>

enum { MAX_LISTED_NAMES = 8, MAX_LIST_BYTES = 360 };

typedef struct Variable {
    VariableNames names;
    int64_t *name_indices; // in the state
    bool is_module;
    struct Variable *next;
} Variable;

typedef struct StateMatcher {
    CheckpointReader *reader;
    const tdsl_state *state;
    CheckpointNames checkpoint;
    Variable *variables;          // those to load, in order of first appearance
    const StoredTensor **matches; // by name
    bool *is_matched;             // by tensor, under any of its names
} StateMatcher;

static bool list_stored_names(StateMatcher *matcher) {
    CheckpointNames *checkpoint = &matcher->checkpoint;
    size_t count = matcher->reader->tensors.by_name.count;
    checkpoint->names = tdsl_reader_allocate(matcher->reader, count, sizeof(StoredName));
    checkpoint->sorted_names = (StoredName **)tdsl_reader_allocate(matcher->reader, count, sizeof(StoredName *));
    if (!checkpoint->names || !checkpoint->sorted_names)
        return false;
    for (const StoredTensor *tensor = matcher->reader->tensors.first; tensor; tensor = tensor->next)
        checkpoint->names[checkpoint->count++] = (StoredName){tensor->name, tensor, .is_alias = tensor->is_alias};
    tdsl_sort_stored_names(checkpoint);
    return true;
}

static bool find_variables(StateMatcher *matcher, const char *only_variable) {
    const tdsl_state *state = matcher->state;
    int64_t name_count = state->layout->name_count;
    int64_t *indices = tdsl_reader_allocate(matcher->reader, name_count, sizeof *indices);
    bool *is_grouped = tdsl_reader_allocate(matcher->reader, name_count, sizeof *is_grouped);
    Variable **link = &matcher->variables;
    for (int64_t first = 0; indices && is_grouped && first < name_count; first++) {
        const char *name = state->names[first].text;
        if (is_grouped[first] ||
            (only_variable && (strchr(only_variable, '.') || !tdsl_have_same_variable(only_variable, name))))
            continue;
        Variable *variable = *link = tdsl_reader_allocate(matcher->reader, 1, sizeof *variable);
        if (!variable)
            return false;
        *variable = (Variable){.name_indices = indices, .is_module = tdsl_state_is_in_module(state, name)};
        for (int64_t i = first; i < name_count; i++) {
            if (tdsl_have_same_variable(name, state->names[i].text)) {
                indices[variable->names.count++] = i;
                is_grouped[i] = true;
            }
        }
        indices += variable->names.count;
        link = &variable->next;
    }
    if (!matcher->reader->call->status && !matcher->variables && only_variable)
        tdsl_fail(matcher->reader->call, TDSL_ERROR_ARGUMENT, "the state has no variable '%s'", only_variable);
    return !matcher->reader->call->status;
}

static bool match_variable(StateMatcher *matcher, Variable *variable) {
    int64_t count = variable->names.count;
    const char **names = (const char **)tdsl_reader_allocate(matcher->reader, count, sizeof *names);
    const void **matches = (const void **)tdsl_reader_allocate(matcher->reader, count, sizeof *matches);
    if (!names || !matches)
        return false;
    for (int64_t i = 0; i < count; i++)
        names[i] = matcher->state->names[variable->name_indices[i]].text;
    variable->names = (VariableNames){names, matches, .count = count};
    tdsl_match_variable(&matcher->checkpoint, &variable->names);
    for (int64_t i = 0; i < count; i++) {
        matcher->matches[variable->name_indices[i]] = matches[i];
        matcher->is_matched[matcher->state->names[variable->name_indices[i]].tensor_index] |= matches[i] != NULL;
    }
    return true;
}

// ---- Lists of names, for messages

typedef struct NameList {
    const char *names[MAX_LISTED_NAMES]; // the first ones
    int64_t count;
} NameList;

typedef struct NameListText {
    char text[MAX_LIST_BYTES + sizeof " and 9223372036854775807 more"];
} NameListText;

static void append_name(NameList *list, const char *name) {
    if (list->count < MAX_LISTED_NAMES)
        list->names[list->count] = name;
    list->count++;
}

static NameListText format_names(const NameList *list) {
    NameListText out = {"none"};
    size_t length = 0;
    int64_t i = 0;
    for (; i < list->count && i < MAX_LISTED_NAMES && (!i || length + strlen(list->names[i]) + 2 < MAX_LIST_BYTES); i++)
        length += sprintf(out.text + length, "%s%.*s", i ? ", " : "", MAX_LIST_BYTES, list->names[i]);
    if (i < list->count)
        sprintf(out.text + length, " and %lld more", (long long)(list->count - i));
    return out;
}

static NameList find_nearest_unused(const StateMatcher *matcher, const NameList *missing) {
    NameList nearest = {0};
    int count = missing->count < MAX_LISTED_NAMES ? (int)missing->count : MAX_LISTED_NAMES;
    nearest.count = tdsl_find_nearest_unused(&matcher->checkpoint, missing->names, count, nearest.names);
    return nearest;
}

// ---- Checks

// A state_dict() has no gradients, and before PyTorch 0.4.1 it had no num_batches_tracked.
static bool is_required(const StateMatcher *matcher, const Variable *variable, const StateName *name) {
    const char *dot = strrchr(name->text, '.'), *attribute = dot ? dot + 1 : "";
    if (variable->is_module)
        return matcher->state->layout->fields[name->tensor_index].is_module_member &&
               strcmp(attribute, "num_batches_tracked") != 0;
    return strcmp(attribute, "grad") != 0 && strcmp(attribute, "has_grad") != 0;
}

// Appends the variable's required names that have no match.
static void find_missing_names(const StateMatcher *matcher, const Variable *variable, NameList *missing) {
    for (int64_t i = 0; i < variable->names.count; i++) {
        const StateName *name = &matcher->state->names[variable->name_indices[i]];
        if (!matcher->is_matched[name->tensor_index] && is_required(matcher, variable, name))
            append_name(missing, name->text);
    }
}

static bool check_any_match(const StateMatcher *matcher) {
    if (matcher->checkpoint.matched_variables)
        return true;
    NameList missing = {0};
    for (const Variable *variable = matcher->variables; variable; variable = variable->next)
        find_missing_names(matcher, variable, &missing);
    NameList nearest = find_nearest_unused(matcher, &missing);
    return !tdsl_fail(matcher->reader->call, TDSL_ERROR_FILE,
                      "%s has no tensor for the state\n  missing: %s\n  nearest unused: %s", matcher->reader->path,
                      format_names(&missing).text, format_names(&nearest).text);
}

static bool check_complete(const StateMatcher *matcher, const Variable *variable) {
    NameList missing = {0};
    find_missing_names(matcher, variable, &missing);
    if (!missing.count || !(variable->names.has_full_match || variable->names.has_short_match))
        return true;
    NameList nearest = find_nearest_unused(matcher, &missing);
    return !tdsl_fail(matcher->reader->call, TDSL_ERROR_FILE,
                      "%s lacks %lld of the tensors of '%.*s'\n  missing: %s\n  nearest unused: %s",
                      matcher->reader->path, (long long)missing.count, (int)strcspn(missing.names[0], "."),
                      missing.names[0], format_names(&missing).text, format_names(&nearest).text);
}

static bool check_layer_count(const StateMatcher *matcher) {
    ExtraLayer extra = tdsl_find_extra_layer(&matcher->checkpoint, matcher->reader->is_saved_state);
    return !extra.name ||
           !tdsl_fail(matcher->reader->call, TDSL_ERROR_FILE,
                      "%s has more layers than the model: it has '%s', and the model ends at '%.*s%lld'",
                      matcher->reader->path, extra.name, extra.prefix_length, extra.name, extra.last_layer);
}

const StoredTensor **tdsl_state_match(CheckpointReader *reader, const tdsl_state *state,
                                      const tdsl_load_options *options) {
    StateMatcher matcher = {reader, .state = state};
    matcher.matches = tdsl_reader_allocate(reader, state->layout->name_count, sizeof *matcher.matches);
    matcher.is_matched = tdsl_reader_allocate(reader, state->layout->tensor_count, sizeof *matcher.is_matched);
    bool is_valid = matcher.matches && matcher.is_matched && list_stored_names(&matcher) &&
                    find_variables(&matcher, options->variable);
    for (Variable *variable = matcher.variables; is_valid && variable; variable = variable->next)
        is_valid = match_variable(&matcher, variable);
    is_valid = is_valid && check_any_match(&matcher);
    if (options->allows_partial)
        return is_valid ? matcher.matches : NULL;
    for (const Variable *variable = matcher.variables; is_valid && variable; variable = variable->next)
        is_valid = check_complete(&matcher, variable);
    return is_valid && check_layer_count(&matcher) ? matcher.matches : NULL;
}
