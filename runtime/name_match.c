// Matching a checkpoint's names to a model's, and finding those to mention where they don't fit.
#include "runtime/name_match.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_COMPARED_BYTES = 128 };

// Returns NULL for a variable that is itself a tensor.
static const char *get_short_name(const char *name) {
    const char *dot = strchr(name, '.');
    return dot ? dot + 1 : NULL;
}

static bool is_unused(const StoredName *name) {
    return !name->is_alias && !name->is_used;
}

static int compare_names(const void *a, const void *b) {
    return strcmp((*(StoredName *const *)a)->text, (*(StoredName *const *)b)->text);
}

void tdsl_sort_stored_names(CheckpointNames *checkpoint) {
    for (int64_t i = 0; i < checkpoint->count; i++)
        checkpoint->sorted_names[i] = &checkpoint->names[i];
    if (checkpoint->count)
        qsort((void *)checkpoint->sorted_names, checkpoint->count, sizeof(StoredName *), compare_names);
}

StoredName *tdsl_find_stored_name(const CheckpointNames *checkpoint, const char *text) {
    if (!text || !checkpoint->count)
        return NULL;
    const StoredName *key = &(StoredName){.text = text};
    StoredName *const *found = (StoredName *const *)bsearch((const void *)&key, (const void *)checkpoint->sorted_names,
                                                            checkpoint->count, sizeof(StoredName *), compare_names);
    return found ? *found : NULL;
}

// ---- Matching

static StoredName *find_match(const CheckpointNames *checkpoint, const char *name, bool is_short, bool may_be_claimed) {
    StoredName *stored = tdsl_find_stored_name(checkpoint, is_short ? get_short_name(name) : name);
    return stored && (may_be_claimed || !stored->is_claimed) ? stored : NULL;
}

static int64_t count_matches(const CheckpointNames *checkpoint, const VariableNames *variable, bool is_short) {
    int64_t count = 0;
    for (int64_t i = 0; i < variable->count; i++)
        count += find_match(checkpoint, variable->names[i], is_short, !is_short) != NULL;
    return count;
}

static void match_names(const CheckpointNames *checkpoint, VariableNames *variable, bool is_short,
                        bool may_be_claimed) {
    for (int64_t i = 0; i < variable->count; i++) {
        StoredName *stored = find_match(checkpoint, variable->names[i], is_short, may_be_claimed);
        if (!stored || variable->matches[i])
            continue;
        variable->matches[i] = stored->tensor;
        stored->is_claimed = stored->is_used = true;
        *(is_short ? &variable->has_short_match : &variable->has_full_match) = true;
    }
}

// Short names go to the first variable that has them, and not to a copy after it. A stored name may fit one name in
// full and another in short, so the form that fits more names goes first.
void tdsl_match_variable(CheckpointNames *checkpoint, VariableNames *variable) {
    bool prefers_short = count_matches(checkpoint, variable, true) > count_matches(checkpoint, variable, false);
    match_names(checkpoint, variable, prefers_short, !prefers_short);
    match_names(checkpoint, variable, !prefers_short, false);
    if (variable->has_full_match || variable->has_short_match) {
        variable->next_matched = checkpoint->matched_variables;
        checkpoint->matched_variables = variable;
    }
}

// ---- Similar names

// The Levenshtein distance.
static size_t compute_edit_distance(const char *a, const char *b) {
    while (*a && *a == *b)
        a++, b++;
    size_t row[MAX_COMPARED_BYTES + 1], b_length = strnlen(b, MAX_COMPARED_BYTES);
    for (size_t j = 0; j <= b_length; j++)
        row[j] = j;
    for (size_t i = 0; a[i] && i < MAX_COMPARED_BYTES; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 0; j < b_length; j++) {
            size_t substituted = diagonal + (a[i] != b[j]), shifted = (row[j] < row[j + 1] ? row[j] : row[j + 1]) + 1;
            diagonal = row[j + 1];
            row[j + 1] = substituted < shifted ? substituted : shifted;
        }
    }
    return row[b_length];
}

static bool contains_name(const char *const *names, int count, const char *name) {
    for (int i = 0; i < count; i++)
        if (names[i] == name)
            return true;
    return false;
}

static const char *find_nearest_name(const CheckpointNames *checkpoint, const char *name, const char *const *excluded,
                                     int excluded_count) {
    const char *forms[] = {name, get_short_name(name)}, *nearest = NULL;
    size_t min_distance = SIZE_MAX;
    for (; checkpoint; checkpoint = checkpoint->next) {
        for (int64_t i = 0; i < checkpoint->count; i++) {
            const StoredName *stored = &checkpoint->names[i];
            if (!is_unused(stored) || contains_name(excluded, excluded_count, stored->text))
                continue;
            for (int form = 0; form < 2 && forms[form]; form++) {
                size_t distance = compute_edit_distance(forms[form], stored->text);
                if (distance < min_distance)
                    nearest = stored->text, min_distance = distance;
            }
        }
    }
    return nearest;
}

int tdsl_find_nearest_unused(const CheckpointNames *checkpoint, const char *const *missing, int count,
                             const char **nearest) {
    int found_count = 0;
    while (found_count < count &&
           (nearest[found_count] = find_nearest_name(checkpoint, missing[found_count], nearest, found_count)))
        found_count++;
    return found_count;
}

// ---- Numbered layers

// Whether `text` starts with a number that ends a component, as in "h.11.weight" or "conv2.bias".
static bool starts_with_layer_number(const char *text) {
    size_t length = strspn(text, "0123456789");
    return length && (!text[length] || text[length] == '.');
}

// The greatest layer number that follows `prefix` in the names of the matched variables, or -1.
static long long find_last_layer(const CheckpointNames *checkpoint, const char *prefix, size_t prefix_length) {
    long long last_layer = -1;
    for (const VariableNames *variable = checkpoint->matched_variables; variable; variable = variable->next_matched) {
        for (int64_t i = 0; i < variable->count; i++) {
            const char *forms[] = {variable->has_full_match ? variable->names[i] : NULL,
                                   variable->has_short_match ? get_short_name(variable->names[i]) : NULL};
            for (int form = 0; form < 2; form++) {
                if (!forms[form] || strncmp(forms[form], prefix, prefix_length) != 0 ||
                    !starts_with_layer_number(forms[form] + prefix_length))
                    continue;
                long long layer = strtoll(forms[form] + prefix_length, NULL, 10);
                last_layer = layer > last_layer ? layer : last_layer;
            }
        }
    }
    return last_layer;
}

ExtraLayer tdsl_find_extra_layer(const CheckpointNames *checkpoint, bool starts_with_variable) {
    ExtraLayer extra = {0};
    long long max_excess = 0;
    for (int64_t i = 0; i < checkpoint->count; i++) {
        const char *name = checkpoint->names[i].text;
        if (!is_unused(&checkpoint->names[i]))
            continue;
        for (const char *cursor = name + (starts_with_variable ? strcspn(name, ".") : 0); *cursor; cursor++) {
            if (!starts_with_layer_number(cursor))
                continue;
            long long last_layer = find_last_layer(checkpoint, name, cursor - name), layer = strtoll(cursor, NULL, 10);
            if (last_layer >= 0 && layer - last_layer > max_excess) {
                extra = (ExtraLayer){name, (int)(cursor - name), last_layer};
                max_excess = layer - last_layer;
            }
            cursor += strcspn(cursor, ".") - 1;
        }
    }
    return extra;
}
