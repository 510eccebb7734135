// call_packed IMAGE
//
// Calls the packed entry that the macro ENTRY names. It needs only ISO C, so it builds for any target. The image is a
// file that is rewritten after the call: an ImageHeader, then `word_count` ImageWords, then the buffers.
#include "runtime/tdsl.h"

#include <stdlib.h>

#ifndef ENTRY
#define ENTRY model_forward_packed
#endif

enum { IMAGE_ALIGNMENT = 64 };

typedef struct ImageHeader {
    int64_t status; // the call's, afterwards
    uint64_t byte_count, word_count;
} ImageHeader;

typedef struct ImageWord {
    uint64_t value, is_offset; // an offset into the image is passed as an address
} ImageWord;

tdsl_status ENTRY(tdsl_context *context, const uint64_t *words);

static void require_success(bool has_succeeded, const char *operation) {
    if (has_succeeded)
        return;
    perror(operation);
    exit(1);
}

// The runtime for a microcontroller has no allocator of its own. The program exits after one call, and frees nothing.
static void *allocate_block(void *user, size_t bytes) {
    (void)user;
    char *memory = malloc(bytes + IMAGE_ALIGNMENT);
    return memory ? memory + -(uintptr_t)memory % IMAGE_ALIGNMENT : NULL; // NOLINT(clang-analyzer-unix.Malloc)
}

static void release_block(void *user, void *memory, size_t bytes) {
    (void)user, (void)memory, (void)bytes;
}

int main(int argument_count, char **arguments) {
    ImageHeader header;
    FILE *file = argument_count == 2 ? fopen(arguments[1], "r+b") : NULL;
    require_success(file && fread(&header, sizeof header, 1, file) == 1, "reading the image's header");
    char *memory = malloc(header.byte_count + IMAGE_ALIGNMENT);
    uint64_t *words = calloc(header.word_count + 1, sizeof *words);
    require_success(memory && words, "allocating the image");
    char *image = memory + -(uintptr_t)memory % IMAGE_ALIGNMENT;
    require_success(!fseek(file, 0, SEEK_SET) && fread(image, header.byte_count, 1, file) == 1, "reading the image");

    const ImageWord *stored_words = (const ImageWord *)(image + sizeof header);
    for (size_t i = 0; i < header.word_count; i++)
        words[i] = stored_words[i].value + (stored_words[i].is_offset ? (uintptr_t)image : 0);
    tdsl_context *context = tdsl_context_create(&(tdsl_allocator){allocate_block, release_block, NULL});
    require_success(context, "creating a context");
    tdsl_set_random_state(context, (tdsl_random_state){0, 0});
    ((ImageHeader *)image)->status = ENTRY(context, words);

    require_success(!fseek(file, 0, SEEK_SET) && fwrite(image, header.byte_count, 1, file) == 1 && !fclose(file),
                    "writing the image");
    free(words);
    free(memory);
    return 0;
}
