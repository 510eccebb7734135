// Runs a Llama model on tokens, which come as one line of numbers on standard input.
#include "llama.h"

#include <err.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static const char USAGE[] =
    "usage: llama generate COUNT TEMPERATURE [END_TOKEN]  prints the tokens that follow the input\n"
    "       llama score PROMPT_LENGTH LOGITS.npy          saves the logits after each token, from the prompt's last\n"
    "       llama bench COUNT                             prints the rates of the input and of COUNT further tokens\n";

enum { MAX_TOKENS = 1 << 20, BENCH_RUNS = 5 };

typedef struct Session {
    llama_state *state;
    int64_t tokens[MAX_TOKENS];
    int64_t token_count, vocabulary_size;
} Session;

static void check_status(tdsl_status status) {
    if (status != TDSL_OK)
        errx(1, "%s", tdsl_message(NULL));
}

static double get_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static double parse_number(const char *name, const char *text, double min) {
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= min && value <= 1e9))
        errx(2, "%s must be a number from %g to 1e9, not '%s'", name, min, text);
    return value;
}

static int64_t parse_integer(const char *name, const char *text, double min) {
    double value = parse_number(name, text, min);
    if (value != floor(value))
        errx(2, "%s must be an integer, not '%s'", name, text);
    return (int64_t)value;
}

static Session *create_session(void) {
    static Session session;
    for (char word[32]; scanf("%31s", word) == 1;) {
        if (session.token_count == MAX_TOKENS)
            errx(1, "the input has more than %d tokens", MAX_TOKENS);
        session.tokens[session.token_count++] = parse_integer("a token", word, 0);
    }
    check_status(llama_state_create(NULL, &session.state));
    check_status(llama_process_prompt_shapes(1, NULL, &session.vocabulary_size));
    return &session;
}

static tdsl_tensor *allocate_logits(const Session *session, int64_t row_count) {
    tdsl_tensor *logits;
    check_status(
        tdsl_tensor_empty(NULL, TDSL_F32, 2, (int64_t[]){row_count, session->vocabulary_size}, TDSL_CPU, &logits));
    return logits;
}

static int64_t process_prompt(Session *session, int64_t length, double temperature, float *logits) {
    int64_t next;
    check_status(llama_process_prompt(NULL, session->state, length, session->tokens, temperature, &next, logits));
    return next;
}

static int64_t append_token(Session *session, int64_t token, int64_t position, double temperature, float *logits) {
    int64_t next;
    check_status(llama_append_token(NULL, session->state, &token, position, temperature, &next, logits));
    return next;
}

static void generate_tokens(int64_t count, double temperature, int64_t end_token) {
    Session *session = create_session();
    tdsl_tensor *logits = allocate_logits(session, 1);
    int64_t token = process_prompt(session, session->token_count, temperature, logits->data);
    for (int64_t i = 0; token != end_token; i++) {
        printf("%" PRId64 "\n", token);
        fflush(stdout);
        if (i + 1 == count)
            break;
        token = append_token(session, token, session->token_count + i, temperature, logits->data);
    }
    tdsl_tensor_free(logits);
    llama_state_destroy(session->state);
}

static void score_tokens(int64_t prompt_length, const char *logits_path) {
    Session *session = create_session();
    if (prompt_length > session->token_count)
        errx(1, "PROMPT_LENGTH is %" PRId64 ", but the input has %" PRId64 " tokens", prompt_length,
             session->token_count);
    tdsl_tensor *logits = allocate_logits(session, session->token_count - prompt_length + 1);
    float *row = logits->data;
    process_prompt(session, prompt_length, 0, row);
    for (int64_t position = prompt_length; position < session->token_count; position++)
        append_token(session, session->tokens[position], position, 0, row += session->vocabulary_size);
    check_status(tdsl_tensor_save(NULL, logits, logits_path));
    tdsl_tensor_free(logits);
    llama_state_destroy(session->state);
}

static void measure_rates(int64_t count) {
    Session *session = create_session();
    tdsl_tensor *logits = allocate_logits(session, 1);
    double prompt_seconds = INFINITY, generation_seconds = INFINITY;
    for (int run = 0; run < BENCH_RUNS; run++) {
        double start = get_seconds();
        int64_t token = process_prompt(session, session->token_count, 0, logits->data);
        double prompt_end = get_seconds();
        for (int64_t i = 0; i < count; i++)
            token = append_token(session, token, session->token_count + i, 0, logits->data);
        prompt_seconds = fmin(prompt_seconds, prompt_end - start);
        generation_seconds = fmin(generation_seconds, get_seconds() - prompt_end);
    }
    printf("prompt %.0f tokens/s, generation %.1f tokens/s\n", (double)session->token_count / prompt_seconds,
           (double)count / generation_seconds);
    tdsl_tensor_free(logits);
    llama_state_destroy(session->state);
}

int main(int argc, char **argv) {
    if ((argc == 4 || argc == 5) && strcmp(argv[1], "generate") == 0) {
        generate_tokens(parse_integer("COUNT", argv[2], 1), parse_number("TEMPERATURE", argv[3], 0),
                        argv[4] ? parse_integer("END_TOKEN", argv[4], 0) : -1);
    } else if (argc == 4 && strcmp(argv[1], "score") == 0) {
        score_tokens(parse_integer("PROMPT_LENGTH", argv[2], 1), argv[3]);
    } else if (argc == 3 && strcmp(argv[1], "bench") == 0) {
        measure_rates(parse_integer("COUNT", argv[2], 1));
    } else {
        fputs(USAGE, stderr);
        return 2;
    }
    return 0;
}
