// The entries that the runtime's tests call.
#include "tests/runtime/entries.h"

#include <dirent.h>
#include <stdlib.h>

enum { TILE = 64, MAX_COUNT = 4096 };

typedef struct InterpreterArguments {
    int64_t count;
    const int64_t *from;
    int64_t *to;
} InterpreterArguments;

static int64_t tile_length(const InterpreterArguments *arguments, int64_t task) {
    return arguments->count - task * TILE < TILE ? arguments->count - task * TILE : TILE;
}

static void double_tile(const int64_t *packed, int64_t task, void *scratch) {
    const InterpreterArguments *arguments = (const InterpreterArguments *)packed;
    int64_t *tile = scratch;
    for (int64_t i = 0; i < tile_length(arguments, task); i++)
        tile[i] = 2 * arguments->from[task * TILE + i];
    for (int64_t i = 0; i < tile_length(arguments, task); i++)
        arguments->to[arguments->count - 1 - (task * TILE + i)] = tile[i];
}

// The workspace is in reverse order, so each task reads what other workers wrote.
static void add_tile(const int64_t *packed, int64_t task, void *scratch) {
    (void)scratch;
    const InterpreterArguments *arguments = (const InterpreterArguments *)packed;
    for (int64_t i = 0; i < tile_length(arguments, task); i++)
        arguments->to[task * TILE + i] += arguments->from[arguments->count - 1 - (task * TILE + i)] + 1;
}

tdsl_status accumulate(tdsl_context *context, int64_t count, const int64_t *x, int64_t *y) {
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    tdsl_buffer buffers[] = {{(uintptr_t)y, 8 * count}, {(uintptr_t)x, 8 * count}};
    if (tdsl_check_buffers(call, "f.tdsl:1:1", "y\0x", buffers, 2, 1))
        return tdsl_end(call);
    int64_t *workspace = tdsl_reserve(call, 8 * count, 8 * TILE), tasks = (count + TILE - 1) / TILE;
    if (!workspace)
        return tdsl_end(call);
    tdsl_launch(call, double_tile, (const int64_t *)&(InterpreterArguments){count, x, workspace}, tasks);
    tdsl_launch(call, add_tile, (const int64_t *)&(InterpreterArguments){count, workspace, y}, tasks);
    return tdsl_end(call);
}

int64_t accumulate_workspace(tdsl_context *context, int64_t count) {
    return tdsl_workspace_bytes(context, 8 * count, 8 * TILE);
}

int try_accumulate(tdsl_context *context, int64_t count) {
    static _Thread_local int64_t salt;
    int64_t x[MAX_COUNT], y[MAX_COUNT];
    salt++;
    x[0] = 0;
    for (int64_t i = 0; i < count; i++) {
        x[i] = i + salt;
        y[i] = -i;
    }
    tdsl_status status = accumulate(context, count, x, y);
    for (int64_t i = 0; i < count; i++) {
        if (y[i] != (status ? -i : i + 2 * salt + 1))
            return -1;
    }
    return (int)status;
}

tdsl_status launch(tdsl_context *context, tdsl_kernel *kernel, void *state, int64_t task_count) {
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    if (tdsl_reserve(call, 0, 100))
        tdsl_launch(call, kernel, state, task_count);
    return tdsl_end(call);
}

int count_process_threads(void) {
    DIR *directory = opendir("/proc/self/task");
    int count = 0;
    for (struct dirent *entry; directory && (entry = readdir(directory));)
        count += entry->d_name[0] != '.';
    if (directory)
        closedir(directory);
    return count;
}
