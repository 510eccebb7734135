// The check of a call's buffers: none is null, and none overlaps one that is written.
#include "runtime/context.h"

#include <string.h>

// Up to about this many, comparing every pair is quicker than sorting.
enum { FEW_BUFFERS = 24 };

typedef struct Clash {
    int64_t written, other;
} Clash;

static uintptr_t end_of(tdsl_buffer buffer) {
    return buffer.address + (uintptr_t)buffer.bytes;
}

static bool overlap(tdsl_buffer a, tdsl_buffer b) {
    // Which of the two comes first is anyone's guess, so this must not branch on it.
    return (int)(a.address < end_of(b)) & (int)(b.address < end_of(a)) && a.bytes && b.bytes;
}

static bool find_clash_in_pairs(const tdsl_buffer *buffers, int64_t count, int64_t written_count, Clash *clash) {
    for (int64_t i = 0; i < written_count; i++) {
        for (int64_t j = i + 1; j < count; j++) {
            if (overlap(buffers[i], buffers[j])) {
                *clash = (Clash){i, j};
                return true;
            }
        }
    }
    return false;
}

// Walks up through memory, remembering the buffer that reaches furthest, and the written one that does.
static bool find_clash_in_order(const tdsl_buffer *buffers, int64_t count, int64_t written_count, Clash *clash) {
    int64_t addresses[count], order[count], scratch[4 * count + 8];
    for (int64_t i = 0; i < count; i++)
        addresses[i] = (int64_t)buffers[i].address;
    tdsl_argsort_i64(addresses, count, count, order, scratch);

    int64_t furthest = -1, last_written = -1;
    for (int64_t place = 0; place < count; place++) {
        int64_t i = order[place];
        if (!buffers[i].bytes)
            continue;
        bool is_written = i < written_count;
        int64_t rival = is_written ? furthest : last_written;
        if (rival >= 0 && buffers[i].address < end_of(buffers[rival])) {
            *clash = i < rival ? (Clash){i, rival} : (Clash){rival, i};
            return true;
        }
        if (furthest < 0 || end_of(buffers[i]) > end_of(buffers[furthest]))
            furthest = i;
        if (is_written)
            last_written = i;
    }
    return false;
}

static const char *name_of(const char *names, int64_t index) {
    for (int64_t i = 0; i < index; i++)
        names += strlen(names) + 1;
    return names;
}

tdsl_status tdsl_check_buffers(tdsl_context *call, const char *where, const char *names, const tdsl_buffer *buffers,
                               int64_t count, int64_t written_count) {
    tdsl_buffer workspace = {(uintptr_t)call->workspace, (int64_t)call->workspace_bytes};
    for (int64_t i = 0; i < count; i++) {
        if (!buffers[i].address && buffers[i].bytes)
            return tdsl_fail(call, TDSL_ERROR_BUFFER, "%s: '%s' is a null pointer", where, name_of(names, i));
        if (buffers[i].bytes != (ptrdiff_t)buffers[i].bytes)
            return tdsl_fail(call, TDSL_ERROR_SIZE, "%s: '%s' is too large for the address space", where,
                             name_of(names, i));
        if (call->workspace_is_callers && overlap(buffers[i], workspace))
            return tdsl_fail(call, TDSL_ERROR_BUFFER, "%s: '%s' overlaps the workspace", where, name_of(names, i));
    }
    Clash clash;
    bool is_few = count <= FEW_BUFFERS || written_count <= FEW_BUFFERS / 4;
    bool has_clash = is_few ? find_clash_in_pairs(buffers, count, written_count, &clash)
                            : find_clash_in_order(buffers, count, written_count, &clash);
    if (!has_clash)
        return TDSL_OK;
    return tdsl_fail(call, TDSL_ERROR_BUFFER, "%s: '%s' is written, but overlaps '%s'", where,
                     name_of(names, clash.written), name_of(names, clash.other));
}
