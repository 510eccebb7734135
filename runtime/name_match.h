// Matching a checkpoint's names to a model's, for a state's load, --bind and `tdslc run` alike.
// A *short* name is one without its top-level variable.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct StoredName {
    const char *text;
    const void *tensor;
    bool is_alias;   // a second name for a tied weight that is stored once
    bool is_claimed; // by a variable, so that no other takes it as a short name
    bool is_used;    // it has been matched, perhaps before the claims were last cleared
} StoredName;

// The names that start with one top-level variable.
typedef struct VariableNames {
    const char *const *names;
    const void **matches; // by name: a StoredName's tensor, or NULL
    int64_t count;
    bool has_full_match, has_short_match;
    struct VariableNames *next_matched;
} VariableNames;

typedef struct CheckpointNames {
    StoredName *names, **sorted_names;
    int64_t count;
    VariableNames *matched_variables;
    struct CheckpointNames *next; // another checkpoint for the same model
} CheckpointNames;

// A stored name such as "h.12.weight", where the model's names that start with "h." end at layer 11.
typedef struct ExtraLayer {
    const char *name; // NULL if there is none
    int prefix_length;
    long long last_layer;
} ExtraLayer;

// Fills `sorted_names`, which the caller has allocated. Call it before the functions below.
void tdsl_sort_stored_names(CheckpointNames *checkpoint);
StoredName *tdsl_find_stored_name(const CheckpointNames *checkpoint, const char *text);
// Sets `variable->matches`, which must start as NULLs. The checkpoint keeps `variable` if it has any.
void tdsl_match_variable(CheckpointNames *checkpoint, VariableNames *variable);
// For each of `count` missing names, writes the unused name that is spelled most like it, in this checkpoint or a next
// one. None is written twice. Returns how many it wrote.
int tdsl_find_nearest_unused(const CheckpointNames *checkpoint, const char *const *missing, int count,
                             const char **nearest);
// Returns the unused name that is furthest beyond the matched variables' layers. If `starts_with_variable`, a number in
// a name's first component, as in "net2.weight", counts no layer.
ExtraLayer tdsl_find_extra_layer(const CheckpointNames *checkpoint, bool starts_with_variable);
