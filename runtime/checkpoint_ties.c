// The weights that the transformers library ties to others, and omits from a checkpoint. The file itself doesn't record
// them, so they are known by that library's names.
#include "runtime/checkpoint.h"

#include <string.h>

// `stored` is the last components of a tensor's name. The first rule that applies to an alias is used.
static const struct {
    const char *alias, *stored;
    bool keeps_parent; // the alias follows the components before `stored`
} TIES[] = {
    {"encoder.embed_tokens.weight", "shared.weight", true},
    {"decoder.embed_tokens.weight", "shared.weight", true},
    {"lm_head.weight", "shared.weight", false},
    {"lm_head.weight", "embed_tokens.weight", false},
    {"lm_head.weight", "wte.weight", false},
    {"lm_head.weight", "word_embeddings.weight", false},
    {"proj_out.weight", "embed_tokens.weight", false},
    {"vocab_projector.weight", "word_embeddings.weight", false},
    {"lm_head.decoder.weight", "word_embeddings.weight", false},
    {"lm_head.decoder.bias", "lm_head.bias", false},
    {"cls.predictions.decoder.weight", "word_embeddings.weight", false},
    {"cls.predictions.decoder.bias", "cls.predictions.bias", false},
};

// The one stored tensor whose name ends in these components, or NULL if there is none or several.
static const StoredTensor *find_only_tensor(const StoredTensorSet *tensors, const char *components) {
    const StoredTensor *found = NULL;
    for (const StoredTensor *tensor = tensors->first; tensor; tensor = tensor->next) {
        ptrdiff_t start = (ptrdiff_t)strlen(tensor->name) - (ptrdiff_t)strlen(components);
        if (tensor->is_alias || start < 0 || strcmp(tensor->name + start, components) != 0 ||
            (start && tensor->name[start - 1] != '.'))
            continue;
        if (found)
            return NULL;
        found = tensor;
    }
    return found;
}

// Before version 5, that library omits `tie_word_embeddings` from a configuration where it is true. This may fail the
// call.
static bool read_tie_setting(CheckpointReader *reader) {
    const char *path = tdsl_reader_get_sibling_path(reader, "config.json");
    const MappedFile *file = path && tdsl_file_exists(path) ? tdsl_reader_map_file(reader, path) : NULL;
    if (!file)
        return false;
    JsonValue config = tdsl_json_parse(file->bytes, file->length);
    JsonValue setting = tdsl_json_get_member(config, "tie_word_embeddings");
    if (!setting.start)
        setting = tdsl_json_get_member(tdsl_json_get_member(config, "text_config"), "tie_word_embeddings");
    return setting.start ? tdsl_json_has_type(setting, 't') : tdsl_json_get_member(config, "model_type").start != NULL;
}

bool tdsl_add_tied_embeddings(CheckpointReader *reader) {
    bool is_tied = false;
    for (size_t i = 0; i < sizeof TIES / sizeof *TIES; i++) {
        const StoredTensor *stored = find_only_tensor(&reader->tensors, TIES[i].stored);
        if (!stored)
            continue;
        size_t parent_length = TIES[i].keeps_parent ? strlen(stored->name) - strlen(TIES[i].stored) : 0;
        const char *alias = tdsl_reader_concatenate(reader, stored->name, parent_length, TIES[i].alias);
        if (alias && tdsl_find_stored_tensor(&reader->tensors, alias))
            continue;
        is_tied = alias && (is_tied || read_tie_setting(reader));
        if (!is_tied || !tdsl_add_stored_alias(reader, &reader->tensors, stored, alias))
            break;
    }
    return reader->call->status == TDSL_OK;
}
