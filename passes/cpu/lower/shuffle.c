// Lane permutations, decomposed into shuffles that CPUs have single instructions for.
#include "passes/cpu/lower/lower.h"

#include <string.h>

enum { MAX_ROWS = 16 }; // f32 lanes in 512 bits

Inst *reverse_lanes(Builder *b, Inst *vector) {
    int shuffle_mask[MAX_LANES], lanes = vector->type.lanes;
    for (int i = 0; i < lanes; i++)
        shuffle_mask[i] = lanes - 1 - i;
    return emit_shuffle(b, vector, vector, lanes, shuffle_mask);
}

Inst *insert_lane(Builder *b, Inst *vector, int lane, Inst *scalar) {
    int shuffle_mask[MAX_LANES], lanes = vector->type.lanes;
    for (int i = 0; i < lanes; i++)
        shuffle_mask[i] = i == lane ? lanes : i;
    return emit_shuffle(b, vector, scalar, lanes, shuffle_mask);
}

// ---- Transposes

// Swaps the off-diagonal quadrants of each square of `2 * half` rows.
static void swap_quadrants(Builder *b, Inst **rows, int half) {
    int low[MAX_LANES], high[MAX_LANES], lanes = rows[0]->type.lanes;
    for (int i = 0; i < lanes; i++) {
        low[i] = i & half ? lanes + i - half : i;
        high[i] = low[i] + half;
    }
    for (int r = 0; r < lanes; r++) {
        if (r & half)
            continue;
        Inst *upper = emit_shuffle(b, rows[r], rows[r + half], lanes, low);
        rows[r + half] = emit_shuffle(b, rows[r], rows[r + half], lanes, high);
        rows[r] = upper;
    }
}

// In each set of `group_rows` rows and of `width` lanes, interleaves the first half of the rows with the second.
static void zip_rows(Builder *b, Inst **rows, int count, int group_rows, int width) {
    Inst *before[MAX_ROWS];
    memcpy((void *)before, (const void *)rows, count * sizeof *rows);
    for (int r = 0, lanes = rows[0]->type.lanes; r < count; r++) {
        int shuffle_mask[MAX_LANES], first = r / group_rows * group_rows + r % group_rows / 2;
        for (int i = 0; i < lanes; i++)
            shuffle_mask[i] = i % 2 * lanes + i / width * width + r % 2 * (width / 2) + i % width / 2;
        rows[r] = emit_shuffle(b, before[first], before[first + group_rows / 2], lanes, shuffle_mask);
    }
}

// CPUs have shuffles that move whole 16-byte groups, and that interleave within them (x86 unpack).
void transpose_rows(Builder *b, Inst **rows) {
    int lanes = rows[0]->type.lanes, group_rows = MIN(16 / dtype_bytes(rows[0]->type.dtype), lanes);
    for (int half = lanes / 2; half >= group_rows; half /= 2)
        swap_quadrants(b, rows, half);
    for (int step = 1; step < group_rows; step *= 2)
        zip_rows(b, rows, lanes, group_rows, group_rows);
}

// ---- Interleaving. With factor 3, the elements at one index of their groups are in distinct lanes, so blends suffice.

// Takes lane i from `vectors[sources[i]]`, of three vectors.
static Inst *blend_vectors(Builder *b, Inst *const *vectors, const int *sources) {
    Inst *result = vectors[0];
    for (int v = 1, lanes = result->type.lanes; v < 3; v++) {
        int shuffle_mask[MAX_LANES];
        for (int i = 0; i < lanes; i++)
            shuffle_mask[i] = sources[i] == v ? lanes + i : i;
        result = emit_shuffle(b, result, vectors[v], lanes, shuffle_mask);
    }
    return result;
}

Inst *deinterleave_vectors(Builder *b, Inst *const *vectors, int factor, int index) {
    int shuffle_mask[MAX_LANES], sources[MAX_LANES], lanes = vectors[0]->type.lanes;
    if (lanes == 1)
        return vectors[index];
    if (factor == 4) {
        Inst *pairs[] = {deinterleave_vectors(b, vectors, 2, index % 2),
                         deinterleave_vectors(b, vectors + 2, 2, index % 2)};
        return deinterleave_vectors(b, pairs, 2, index / 2);
    }
    for (int i = 0; i < lanes; i++)
        shuffle_mask[i] = i * factor + index;
    if (factor == 2)
        return emit_shuffle(b, vectors[0], vectors[1], lanes, shuffle_mask);
    for (int i = 0; i < lanes; i++) {
        sources[shuffle_mask[i] % lanes] = shuffle_mask[i] / lanes;
        shuffle_mask[i] %= lanes;
    }
    Inst *blended = blend_vectors(b, vectors, sources);
    return emit_shuffle(b, blended, blended, lanes, shuffle_mask);
}

void interleave_vectors(Builder *b, Inst **vectors, int factor) {
    int shuffle_mask[MAX_LANES], sources[MAX_LANES], lanes = vectors[0]->type.lanes;
    if (lanes == 1)
        return;
    if (factor != 3) {
        for (int step = 1; step < factor; step *= 2)
            zip_rows(b, vectors, factor, factor, lanes);
        return;
    }
    Inst *permuted[3];
    for (int index = 0; index < factor; index++) {
        for (int i = 0; i < lanes; i++)
            shuffle_mask[(i * factor + index) % lanes] = i;
        permuted[index] = emit_shuffle(b, vectors[index], vectors[index], lanes, shuffle_mask);
    }
    for (int v = 0; v < factor; v++) {
        for (int i = 0; i < lanes; i++)
            sources[i] = (v * lanes + i) % factor;
        vectors[v] = blend_vectors(b, permuted, sources);
    }
}
