// host SCENARIO: uses the runtime on Windows. It exits with 1 at the first failed check.
#include "model.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <windows.h>
// This needs <windows.h> before it.
#include <tlhelp32.h>

enum { BATCH_SIZE = 256, STEP_COUNT = 5, HOST_THREAD_COUNT = 4 };

#define CHECK(condition) check_condition(condition, #condition, __LINE__)

static float samples[BATCH_SIZE * 64];

static void check_condition(bool holds, const char *text, int line) {
    if (holds)
        return;
    printf("line %d: %s is false; the last message is '%s'\n", line, text, tdsl_message(NULL));
    exit(1);
}

static float train_state(tdsl_context *context, model_state *state) {
    float loss = 0;
    for (int step = 0; step < STEP_COUNT; step++)
        CHECK(model_train_step(context, state, BATCH_SIZE, samples, &loss) == TDSL_OK);
    return loss;
}

static float train_new_state(tdsl_context *context) {
    model_state *state = NULL;
    CHECK(model_state_create(context, &state) == TDSL_OK);
    float loss = train_state(context, state);
    model_state_destroy(state);
    return loss;
}

// ---- Threads

static int count_threads(void) {
    HANDLE snapshot = CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0);
    THREADENTRY32 entry = {.dwSize = sizeof entry};
    int count = 0;
    for (BOOL has_entry = Thread32First(snapshot, &entry); has_entry; has_entry = Thread32Next(snapshot, &entry))
        count += entry.th32OwnerProcessID == GetCurrentProcessId();
    CloseHandle(snapshot);
    return count;
}

// A worker exits shortly after its pool is destroyed.
static void wait_for_thread_count(int expected_count) {
    for (int attempt = 0; attempt < 1000 && count_threads() != expected_count; attempt++)
        Sleep(10);
    CHECK(count_threads() == expected_count);
}

static DWORD WINAPI train_on_default_context(void *loss) {
    CHECK(tdsl_set_threads(NULL, 2) == TDSL_OK);
    *(float *)loss = train_new_state(NULL);
    return 0;
}

// A thread's exit must stop its default context's workers.
static void check_thread_exit(void) {
    HANDLE threads[HOST_THREAD_COUNT];
    float losses[HOST_THREAD_COUNT] = {0};
    int initial_count = count_threads();
    for (int i = 0; i < HOST_THREAD_COUNT; i++)
        threads[i] = CreateThread(NULL, 0, train_on_default_context, &losses[i], 0, NULL);
    CHECK(WaitForMultipleObjects(HOST_THREAD_COUNT, threads, TRUE, INFINITE) == WAIT_OBJECT_0);
    for (int i = 0; i < HOST_THREAD_COUNT; i++)
        CHECK(losses[i] > 0);
    wait_for_thread_count(initial_count);
}

static void check_threads(void) {
    int initial_count = count_threads();
    for (int count = 1; count <= 3; count++) {
        tdsl_context *context = tdsl_context_create(NULL);
        CHECK(context && tdsl_set_threads(context, count) == TDSL_OK);
        train_new_state(context);
        CHECK(count_threads() == initial_count + count - 1);
        Sleep(10); // until the workers sleep
        CHECK(tdsl_set_random_state(context, (tdsl_random_state){1, 0}) == TDSL_OK);
        printf("%.9g\n", train_new_state(context));
        tdsl_context_destroy(context);
        wait_for_thread_count(initial_count);
    }
    check_thread_exit();
}

// ---- Unwind tables

static void *expected_return_address;
static bool has_unwound_to_caller;

static void capture_backtrace(void *user, int count, void (*body)(void *closure, int worker), void *closure) {
    (void)user;
    void *frames[32];
    for (int i = CaptureStackBackTrace(0, 32, frames, NULL); i-- > 0;)
        has_unwound_to_caller |= frames[i] == expected_return_address;
    for (int worker = 0; worker < count; worker++)
        body(closure, worker);
}

static void check_unwinding(void) {
    model_state *state = NULL;
    CHECK(model_state_create(NULL, &state) == TDSL_OK);
    CHECK(tdsl_set_parallel_for(NULL, capture_backtrace, NULL, 2) == TDSL_OK);
    expected_return_address = __builtin_return_address(0);
    train_state(NULL, state);
    CHECK(has_unwound_to_caller);
}

// ---- Files

// In UTF-8 and in UTF-16.
#define CHECKPOINT_PATH "mod\xC3\xA8le-\xE6\xA8\xA1\xE5\x9E\x8B.safetensors"
#define WIDE_CHECKPOINT_PATH L"mod\u00E8le-\u6A21\u578B.safetensors"

static void check_checkpoints(void) {
    model_state *state = NULL;
    CHECK(model_state_create(NULL, &state) == TDSL_OK);
    for (int i = 0; i < 2; i++) {
        train_state(NULL, state);
        CHECK(model_state_save(NULL, state, CHECKPOINT_PATH) == TDSL_OK);
    }
    float expected_loss = train_state(NULL, state);

    // A file that is open without FILE_SHARE_DELETE can't be replaced.
    HANDLE reader = CreateFileW(WIDE_CHECKPOINT_PATH, GENERIC_READ, FILE_SHARE_READ, NULL, OPEN_EXISTING, 0, NULL);
    CHECK(reader != INVALID_HANDLE_VALUE && model_state_save(NULL, state, CHECKPOINT_PATH) == TDSL_ERROR_FILE);
    CloseHandle(reader);
    CHECK(model_state_load(NULL, state, CHECKPOINT_PATH) == TDSL_OK && train_state(NULL, state) == expected_loss);

    CHECK(model_state_load(NULL, state, "shards\\model.index.json") == TDSL_OK);
    CHECK(model_state_save(NULL, state, "NUL") == TDSL_OK);
    CHECK(model_state_save(NULL, state, "absent\\state.safetensors") == TDSL_ERROR_FILE);
    CHECK(strstr(tdsl_message(NULL), "No such file"));
    CHECK(model_state_load(NULL, state, "shards") == TDSL_ERROR_FILE && strstr(tdsl_message(NULL), "directory"));
    CHECK(model_state_save(NULL, state, "\xFF.safetensors") == TDSL_ERROR_FILE);
}

// The path is longer than MAX_PATH, and the elements are the bytes that a text stream would translate.
static void check_npy_files(void) {
    char path[MAX_PATH + 1] = "shards/", elements[] = "\r\n\n\x1A";
    memset(path + strlen(path), 'n', MAX_PATH - 10);
    tdsl_tensor *saved = NULL, *loaded = NULL;
    CHECK(tdsl_tensor_borrow(NULL, TDSL_U8, 1, (int64_t[]){sizeof elements}, TDSL_CPU, elements, &saved) == TDSL_OK);
    CHECK(tdsl_tensor_save(NULL, saved, path) == TDSL_OK && tdsl_tensor_load(NULL, path, &loaded) == TDSL_OK);
    CHECK(loaded->count == sizeof elements && memcmp(loaded->data, elements, sizeof elements) == 0);
}

static void check_files(void) {
    check_checkpoints();
    check_npy_files();
}

// ---- Printing

static void check_printing(void) {
    CHECK(setlocale(LC_ALL, "German") && *localeconv()->decimal_point == ',');
    CHECK(model_report(NULL, 2, (float[]){1, 2}, 1.5, INT64_C(1) << 40, 0.25) == TDSL_OK);
}

int main(int argument_count, char **arguments) {
    static const struct {
        const char *name;
        void (*run)(void);
    } SCENARIOS[] = {
        {"threads", check_threads},
        {"unwinding", check_unwinding},
        {"files", check_files},
        {"printing", check_printing},
    };
    for (size_t i = 0; i < sizeof samples / sizeof *samples; i++)
        samples[i] = (float)(i % 13) / 8;
    for (size_t i = 0; argument_count == 2 && i < sizeof SCENARIOS / sizeof *SCENARIOS; i++) {
        if (strcmp(arguments[1], SCENARIOS[i].name) == 0) {
            SCENARIOS[i].run();
            return 0;
        }
    }
    return 2;
}
