// Filters raw samples from stdin to stdout, one block at a time, as an audio callback would: wah [BLOCK_SIZE]
#include "wah.h"

#include <stdlib.h>

enum { DEFAULT_BLOCK_SIZE = 256, MAX_BLOCK_SIZE = 4096 };

static void check_status(tdsl_status status) {
    if (status != TDSL_OK) {
        fprintf(stderr, "%s\n", tdsl_message(NULL));
        exit(1);
    }
}

int main(int argc, char **argv) {
    static float input[MAX_BLOCK_SIZE], output[MAX_BLOCK_SIZE];
    long block_size = argc > 1 ? strtol(argv[1], NULL, 10) : DEFAULT_BLOCK_SIZE;
    if (block_size < 1 || block_size > MAX_BLOCK_SIZE) {
        fprintf(stderr, "the block size must be from 1 to %d\n", MAX_BLOCK_SIZE);
        return 2;
    }
    wah_state *state;
    check_status(wah_state_create(NULL, &state));
    while (!feof(stdin) && !ferror(stdin) && !ferror(stdout)) {
        size_t count = fread(input, sizeof *input, block_size, stdin);
        check_status(wah_process(NULL, state, (int64_t)count, input, 4.0, output));
        fwrite(output, sizeof *output, count, stdout);
    }
    wah_state_destroy(state);
    return ferror(stdin) || fflush(stdout) || ferror(stdout);
}
