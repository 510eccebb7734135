// Any text must give graphs that verify, or a diagnostic: never a crash, a leak or an internal error.
#include "frontend/frontend.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);

static void load(Compiler *c, void *path) {
    // Parsing the library would take most of each run.
    static Compiler keeper;
    static FrontendOptions options;
    if (!options.library)
        options.library = frontend_parse_library(&keeper);
    const Module *module = frontend_load(c, path, &options);
    FOR_EACH (graph, module->functions)
        graph_verify(graph);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    int file = memfd_create("source", 0);
    if (write(file, data, size) != (ssize_t)size)
        abort();
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    Compiler c = {0};
    if (compiler_protect(&c, load, path) == OUTCOME_BUG) {
        fputs(c.diagnostic, stderr);
        abort();
    }
    compiler_free(&c);
    close(file);
    return 0;
}

typedef struct Word {
    const char *text;
    size_t length;
} Word;

static bool is_in_word(char letter) {
    return isalnum((unsigned char)letter) || letter == '_';
}

static Word random_word(const char *text, size_t size, unsigned *seed) {
    size_t start = rand_r(seed) % size;
    while (start < size && !is_in_word(text[start]))
        start++;
    size_t end = start;
    while (start && is_in_word(text[start - 1]))
        start--;
    while (end < size && is_in_word(text[end]))
        end++;
    return (Word){text + start, end - start};
}

// Changing bytes mostly breaks the syntax. Changing one word for another, or for an odd value, reaches the evaluator.
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed) {
    static const char *const values[] = {
        "0",
        "1",
        "-1",
        "2",
        "-3",
        "17",
        "2**31",
        "2**62",
        "0.5",
        "math.inf",
        "True",
        "None",
        "...",
        "()",
        "[]",
        "[0]",
        "{}",
        "'a'",
        "(1, 0)",
        "[[1]]",
        "f16",
        "bf16",
        "f64",
        "i64",
        "u8",
        "bool",
        "int",
        "x",
        "x.T",
        "x[0]",
        "x[None]",
        "x[:0]",
        "x.sum()",
        "N",
        "N - 1",
        "N > 1",
        "x > 0",
        "x[x > 0]",
        "x.shape",
        "x.long()",
        "x.sum().item()",
        "torch.Tensor",
    };
    if (!size || rand_r(&seed) % 4 == 0)
        return LLVMFuzzerMutate(data, size, capacity);
    char *text = (char *)data;
    Word old = random_word(text, size, &seed), new = random_word(text, size, &seed);
    if (rand_r(&seed) % 2) {
        new.text = values[rand_r(&seed) % COUNT_OF(values)];
        new.length = strlen(new.text);
    }
    size_t start = old.text - text, changed_size = size - old.length + new.length;
    char copy[64];
    if (changed_size > capacity || new.length > sizeof copy)
        return size;
    memcpy(copy, new.text, new.length);
    memmove(text + start + new.length, old.text + old.length, size - start - old.length);
    memcpy(text + start, copy, new.length);
    return changed_size;
}
