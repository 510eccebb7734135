// Runs and fine-tunes GPT-2 on tokens, which come as lines of numbers on standard input.
#include "inference.h"
#include "training.h"

#include <err.h>
#include <inttypes.h>
#include <libgen.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static const char USAGE[] = "usage: gpt2 generate WEIGHTS COUNT [LOGITS.npy]        each line is a prompt\n"
                            "       gpt2 train WEIGHTS CHECKPOINT STEPS BATCH RATE  each line is a batch\n";

enum { MAX_TOKENS = 1 << 20, STEPS_BETWEEN_SAVES = 100 };

static int64_t tokens[MAX_TOKENS];
static bool has_failed;
static volatile sig_atomic_t is_interrupted;

static void check_status(tdsl_status status) {
    if (status != TDSL_OK)
        errx(1, "%s", tdsl_message(NULL));
}

static double get_milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec * 1e-6;
}

// Reads a line into `tokens`, and returns how many it has. -1 at the end of the input, or after a warning.
static int read_tokens(void) {
    static char *line;
    static size_t capacity;
    if (getline(&line, &capacity, stdin) < 0 || is_interrupted)
        return -1;
    int count = 0;
    for (char *word = strtok(line, " \t\r\n"), *end; word; word = strtok(NULL, " \t\r\n")) {
        int64_t token = strtoll(word, &end, 10);
        if (*end || count == MAX_TOKENS) {
            warnx("'%s' is %s", word, *end ? "not a token's number" : "one token too many for a line");
            has_failed = true;
            return -1;
        }
        tokens[count++] = token;
    }
    return count;
}

// ---- Generating

// Prints the greedy continuation of the prompt in `tokens`, and leaves each step's logits in a row of `logits`.
static void continue_prompt(inference_state *state, int length, tdsl_tensor *logits) {
    int64_t count = logits->shape[0], token;
    float *row = logits->data;
    double start = get_milliseconds();
    check_status(inference_process_prompt(NULL, state, length, tokens, row));
    double prompted = get_milliseconds();
    for (int64_t i = 0; i < count; i++, row += logits->shape[1]) {
        if (i > 0)
            check_status(inference_append_token(NULL, state, &token, length + i - 1, row));
        check_status(inference_choose_token(NULL, row, &token));
        printf("%" PRId64 "%c", token, i + 1 < count ? ' ' : '\n');
        fflush(stdout);
    }
    fprintf(stderr, "%.1f ms for the prompt, %.2f ms for each further token\n", prompted - start,
            count > 1 ? (get_milliseconds() - prompted) / (double)(count - 1) : 0);
}

static void generate(const char *weights_path, int count, const char *logits_path) {
    inference_state *state;
    check_status(inference_state_create(NULL, &state));
    check_status(inference_state_load(NULL, state, weights_path));
    int64_t shape[2] = {count};
    tdsl_tensor *logits;
    check_status(inference_process_prompt_shapes(1, &shape[1]));
    check_status(tdsl_tensor_empty(NULL, TDSL_F32, 2, shape, TDSL_CPU, &logits));
    for (int length; (length = read_tokens()) >= 0;) {
        continue_prompt(state, length, logits);
        if (logits_path)
            check_status(tdsl_tensor_save(NULL, logits, logits_path));
    }
    tdsl_tensor_free(logits);
    inference_state_destroy(state);
}

// ---- Training

typedef struct Batch {
    int rows, length;
    int64_t inputs[MAX_TOKENS], targets[MAX_TOKENS];
} Batch;

// A line holds the rows one after another. Each token's target is the next in its row.
static bool read_batch(Batch *batch, int rows) {
    int count = read_tokens();
    if (count < 0)
        return false;
    if (count % rows != 0 || count < 2 * rows) {
        warnx("a line of %d tokens doesn't make %d equal rows of two or more", count, rows);
        return false;
    }
    batch->rows = rows;
    batch->length = count / rows - 1;
    for (int i = 0; i < rows * batch->length; i++) {
        batch->inputs[i] = tokens[i + i / batch->length];
        batch->targets[i] = tokens[i + i / batch->length + 1];
    }
    return true;
}

static void handle_interrupt(int signal_number) {
    is_interrupted = signal_number;
}

// Exits before any training if a save to `path` would fail.
static void require_writable(const char *path) {
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode))
        errx(1, "cannot save %s: it is not a regular file", path);
    char *copy = strdup(path);
    if (!copy || access(dirname(copy), W_OK | X_OK) != 0)
        err(1, "cannot save %s", path);
    free(copy);
}

static void save_checkpoint(const training_state *state, const char *path, int step) {
    check_status(training_state_save(NULL, state, path));
    printf("saved %s after step %d\n", path, step);
}

static void train(const char *weights_path, const char *checkpoint_path, int steps, int rows, double rate) {
    require_writable(checkpoint_path);
    training_state *state;
    check_status(training_state_create(NULL, &state));
    check_status(training_state_load(NULL, state, weights_path));
    sigaction(SIGINT, &(struct sigaction){.sa_handler = handle_interrupt}, NULL);
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = handle_interrupt}, NULL);
    signal(SIGXFSZ, SIG_IGN); // so that a save beyond the limit on file sizes fails, and cleans up
    setvbuf(stdout, NULL, _IOLBF, 0);

    static Batch batch;
    int step = 0;
    while (step < steps && !is_interrupted && read_batch(&batch, rows)) {
        double start = get_milliseconds();
        float loss;
        if (training_step(NULL, state, batch.rows, batch.length, batch.inputs, batch.targets, rate, &loss) != TDSL_OK) {
            warnx("%s", tdsl_message(NULL));
            break; // a call that fails changes nothing, so the weights are still worth saving
        }
        step++;
        double time = get_milliseconds() - start;
        printf("step %d/%d: loss %.5f, %.1f ms, %.0f s to go\n", step, steps, loss, time, (steps - step) * time / 1e3);
        if (!isfinite(loss))
            errx(1, "training has diverged, so %s stays as it was", checkpoint_path);
        if (step % STEPS_BETWEEN_SAVES == 0)
            save_checkpoint(state, checkpoint_path, step);
    }
    if (step % STEPS_BETWEEN_SAVES != 0)
        save_checkpoint(state, checkpoint_path, step);
    training_state_destroy(state);
    if (step < steps)
        errx(1, "%s after %d of %d steps", is_interrupted ? "interrupted" : "stopped", step, steps);
}

static double parse_positive(const char *name, const char *text) {
    char *end;
    double value = strtod(text, &end);
    if (*end || !(value > 0 && value <= 1e9))
        errx(2, "%s must be a positive number, not '%s'", name, text);
    return value;
}

static int parse_count(const char *name, const char *text) {
    double value = parse_positive(name, text);
    if (value != floor(value))
        errx(2, "%s must be a whole number, not '%s'", name, text);
    return (int)value;
}

int main(int argc, char **argv) {
    if ((argc == 4 || argc == 5) && strcmp(argv[1], "generate") == 0) {
        generate(argv[2], parse_count("COUNT", argv[3]), argv[4]);
    } else if (argc == 7 && strcmp(argv[1], "train") == 0) {
        train(argv[2], argv[3], parse_count("STEPS", argv[4]), parse_count("BATCH", argv[5]),
              parse_positive("RATE", argv[6]));
    } else {
        fputs(USAGE, stderr);
        return 2;
    }
    return has_failed;
}
