// Trains a classifier of handwritten digits on a Cortex-M, with no heap, and tests it on a fifth that it has not seen.
// The images arrive one at a time through semihosting, as they would from a sensor.
#include "digits.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

enum { PIXELS = 64 }; // as in digits.tdsl
enum { EPOCHS = 10, HELD_OUT_PERIOD = 5 };

static char state_memory[digits_STATE_BYTES], workspace[digits_WORKSPACE_BYTES];

typedef struct Reader {
    int descriptor;
    size_t position, length;
    char buffer[128];
} Reader;

typedef struct EpochResult {
    float total_loss;
    int trained_count, tested_count, correct_count;
} EpochResult;

static void check_status(tdsl_status status) {
    if (status != TDSL_OK) {
        puts(tdsl_message(NULL));
        exit(1);
    }
}

static int read_character(Reader *reader) {
    if (reader->position == reader->length) {
        ssize_t length = read(reader->descriptor, reader->buffer, sizeof reader->buffer);
        if (length <= 0)
            return EOF;
        reader->position = 0;
        reader->length = length;
    }
    return reader->buffer[reader->position++];
}

// Reads a decimal number and the separator after it. Returns EOF at the end of the file.
static int read_number(Reader *reader) {
    int number = 0, character;
    while ((character = read_character(reader)) >= '0' && character <= '9')
        number = 10 * number + character - '0';
    return character == EOF ? EOF : number;
}

static bool read_image(Reader *reader, uint8_t *image, int64_t *label) {
    for (int pixel = 0; pixel < PIXELS; pixel++)
        image[pixel] = (uint8_t)read_number(reader);
    *label = read_number(reader);
    return *label != EOF;
}

static EpochResult run_epoch(digits_state *state, const char *path) {
    Reader reader = {.descriptor = open(path, O_RDONLY)};
    if (reader.descriptor < 0) {
        printf("cannot open %s\n", path);
        exit(1);
    }
    EpochResult result = {0};
    uint8_t image[PIXELS];
    int64_t label, prediction;
    for (int index = 0; read_image(&reader, image, &label); index++) {
        if (index % HELD_OUT_PERIOD == 0) {
            check_status(digits_predict(NULL, state, image, &prediction));
            result.correct_count += prediction == label;
            result.tested_count++;
        } else {
            float loss;
            check_status(digits_train_step(NULL, state, image, &label, &loss));
            result.total_loss += loss;
            result.trained_count++;
        }
    }
    close(reader.descriptor);
    return result;
}

int main(void) {
    digits_state *state;
    check_status(tdsl_set_workspace(NULL, workspace, sizeof workspace));
    check_status(digits_state_create_in(NULL, state_memory, sizeof state_memory, &state));
    EpochResult result;
    for (int epoch = 1; epoch <= EPOCHS; epoch++) {
        result = run_epoch(state, "digits.csv");
        printf("epoch %2d: loss %.4f, %d of %d held-out digits correct\n", epoch,
               (double)result.total_loss / result.trained_count, result.correct_count, result.tested_count);
    }
    return result.correct_count >= 0.95 * result.tested_count ? 0 : 1;
}
