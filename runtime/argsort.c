// Stable sorting and selection of a row of keys.
//
// Short runs are sorted by counting, for each key, those that are less: quadratic, but in vectors and without a
// branch. Longer ones are first split by their leading bits, and parts that lie past the requested count are left
// alone. When few keys are requested, a cheap bound drops most of the others first.
#include "runtime/abi.h"

#include <string.h>

#define SPECIALIZED static inline __attribute__((always_inline))

enum {
    BLOCK = 16,        // keys that are ranked together
    TINY_LENGTH = 8,   // up to here, wide keys are ranked as they stand
    SHORT_LENGTH = 96, // up to here, ranking beats splitting
    GROUP_LENGTH = 32, // small parts are ranked together, up to this many keys
    MAX_DIGIT_BITS = 11,
};

typedef int32_t Lanes __attribute__((vector_size(16)));

typedef struct Item {
    int64_t key, position;
} Item;

typedef struct Range {
    int64_t least;
    int bits; // that the keys need, once the least is taken from them
} Range;

// `keys` has room for whole blocks. `order` gets the indices of the keys, least first.
static void order_short(const int32_t *keys, int length, uint8_t *order) {
    enum { VECTORS = BLOCK * sizeof *keys / sizeof(Lanes) };
    int32_t ranks[SHORT_LENGTH];
    for (int first = 0; first < length; first += BLOCK) {
        Lanes block[VECTORS], less[VECTORS] = {0};
        memcpy(block, keys + first, sizeof block);
        for (int i = 0; i < length; i++) {
            for (int v = 0; v < VECTORS; v++)
                less[v] -= keys[i] < block[v];
        }
        memcpy(ranks + first, less, sizeof less);
    }
    uint8_t ties[SHORT_LENGTH] = {0};
    for (int i = 0; i < length; i++)
        order[ranks[i] + ties[ranks[i]]++] = (uint8_t)i;
}

static int bit_length(uint64_t value) {
    return value ? 64 - __builtin_clzll(value) : 0;
}

static Range find_range(const Item *items, int64_t length) {
    int64_t least = items[0].key, most = least;
    for (int64_t i = 1; i < length; i++) {
        least = items[i].key < least ? items[i].key : least;
        most = items[i].key > most ? items[i].key : most;
    }
    return (Range){least, bit_length((uint64_t)most - (uint64_t)least)};
}

static uint64_t leading_bits(Item item, Range range, int shift) {
    return ((uint64_t)item.key - (uint64_t)range.least) >> shift;
}

static void insertion_sort(Item *items, int length) {
    for (int i = 1; i < length; i++) {
        Item item = items[i];
        int place = i;
        for (; place > 0 && items[place - 1].key > item.key; place--)
            items[place] = items[place - 1];
        items[place] = item;
    }
}

// Ranks by the leading 31 bits. The rest seldom matter, and are left to an insertion sort.
static void sort_short(const Item *items, Item *spare, int length, Range range) {
    int shift = range.bits > 31 ? range.bits - 31 : 0;
    int32_t keys[SHORT_LENGTH + BLOCK];
    uint8_t order[SHORT_LENGTH] = {0};
    for (int i = 0; i < length; i++)
        keys[i] = (int32_t)leading_bits(items[i], range, shift);
    memset(keys + length, 0, BLOCK * sizeof *keys);
    order_short(keys, length, order);
    for (int i = 0; i < length; i++)
        spare[i] = items[order[i]];
    if (shift)
        insertion_sort(spare, length);
}

static void sort_items(Item *items, Item *spare, int64_t length, int64_t count, int64_t *positions);

static void split_and_sort(Item *items, Item *spare, int64_t length, int64_t count, int64_t *positions, Range range) {
    int digit_bits = bit_length(length) < MAX_DIGIT_BITS ? bit_length(length) : MAX_DIGIT_BITS;
    int shift = range.bits > digit_bits ? range.bits - digit_bits : 0, part_count = 1 << (range.bits - shift);
    int64_t ends[part_count];
    memset(ends, 0, sizeof ends);
    for (int64_t i = 0; i < length; i++)
        ends[leading_bits(items[i], range, shift)]++;
    for (int64_t part = 0, start = 0; part < part_count; part++) {
        int64_t part_length = ends[part];
        ends[part] = start;
        start += part_length;
    }
    for (int64_t i = 0; i < length; i++)
        spare[ends[leading_bits(items[i], range, shift)]++] = items[i];

    for (int64_t part = 0, start = 0; start < count; part++) {
        while (part + 1 < part_count && ends[part + 1] - start <= GROUP_LENGTH)
            part++;
        int64_t end = ends[part];
        if (end > start)
            sort_items(spare + start, items + start, end - start, (end < count ? end : count) - start,
                       positions + start);
        start = end;
    }
}

// Writes the positions of the least `count` items. Both arrays are used up.
static void sort_items(Item *items, Item *spare, int64_t length, int64_t count, int64_t *positions) {
    Range range = find_range(items, length);
    if (range.bits && length > SHORT_LENGTH) {
        split_and_sort(items, spare, length, count, positions, range);
        return;
    }
    if (range.bits)
        sort_short(items, spare, (int)length, range);
    const Item *sorted = range.bits ? spare : items;
    for (int64_t i = 0; i < count; i++)
        positions[i] = sorted[i].position;
}

// ---- What depends on the keys' type

SPECIALIZED int64_t key_at(const void *keys, bool is_wide, int64_t i) {
    return is_wide ? ((const int64_t *)keys)[i] : ((const int32_t *)keys)[i];
}

SPECIALIZED void lower_minima(void *restrict minima, const void *restrict keys, bool is_wide, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int64_t old = key_at(minima, is_wide, i), key = key_at(keys, is_wide, i);
        if (is_wide)
            ((int64_t *)minima)[i] = key < old ? key : old;
        else
            ((int32_t *)minima)[i] = (int32_t)key < (int32_t)old ? (int32_t)key : (int32_t)old;
    }
}

// A key that at least `count` keys don't exceed, and seldom many more. Dealt into more than `count` columns, the keys
// have that many minima, and the bound is the `count`th of those.
SPECIALIZED int64_t find_bound(const void *keys, bool is_wide, int64_t length, int64_t count, int64_t *positions,
                               Item *items) {
    int64_t columns = (2 * count + BLOCK - 1) / BLOCK * BLOCK, key_bytes = is_wide ? 8 : 4;
    if (length < 3 * columns)
        return INT64_MAX;
    void *minima = items + 2 * columns;
    memcpy(minima, keys, columns * key_bytes);
    for (int64_t first = columns; first + columns <= length; first += columns)
        lower_minima(minima, (const char *)keys + first * key_bytes, is_wide, columns);
    for (int64_t i = 0; i < columns; i++)
        items[i] = (Item){key_at(minima, is_wide, i), i};
    sort_items(items, items + columns, columns, count, positions);
    return key_at(minima, is_wide, positions[count - 1]);
}

SPECIALIZED bool block_has_key_within(const void *keys, bool is_wide, int64_t first, int64_t bound) {
    int found = 0;
#pragma GCC unroll 1
    for (int64_t i = first; i < first + BLOCK; i++)
        found |= is_wide ? key_at(keys, true, i) <= bound : -((int32_t)key_at(keys, false, i) <= (int32_t)bound);
    return found;
}

SPECIALIZED void argsort(const void *keys, bool is_wide, int64_t length, int64_t count, int64_t *positions,
                         Item *items) {
    if (count == 0)
        return;
    int64_t bound = find_bound(keys, is_wide, length, count, positions, items), kept = 0;
    bool is_sparse = bound != INT64_MAX && length / count > 2 * (int64_t)BLOCK;
    for (int64_t first = 0; first < length; first += BLOCK) {
        int64_t end = first + BLOCK < length ? first + BLOCK : length;
        if (is_sparse && end < length && !block_has_key_within(keys, is_wide, first, bound))
            continue;
        for (int64_t i = first; i < end; i++) {
            items[kept] = (Item){key_at(keys, is_wide, i), i};
            kept += key_at(keys, is_wide, i) <= bound;
        }
    }
    sort_items(items, items + kept, kept, count, positions);
}

void tdsl_argsort_i32(const int32_t *keys, int64_t length, int64_t count, int64_t *positions, void *scratch) {
    if (length > SHORT_LENGTH || count == 0) {
        argsort(keys, false, length, count, positions, scratch);
        return;
    }
    int32_t padded[SHORT_LENGTH + BLOCK];
    uint8_t order[SHORT_LENGTH] = {0};
    memcpy(padded, keys, length * sizeof *keys);
    memset(padded + length, 0, BLOCK * sizeof *keys);
    order_short(padded, (int)length, order);
    for (int64_t i = 0; i < count; i++)
        positions[i] = order[i];
}

void tdsl_argsort_i64(const int64_t *keys, int64_t length, int64_t count, int64_t *positions, void *scratch) {
    if (length > TINY_LENGTH) {
        argsort(keys, true, length, count, positions, scratch);
        return;
    }
    int64_t order[TINY_LENGTH] = {0};
    int ties[TINY_LENGTH] = {0};
    for (int64_t i = 0; i < length; i++) {
        int rank = 0;
        for (int64_t j = 0; j < length; j++)
            rank += keys[j] < keys[i];
        order[rank + ties[rank]++] = i;
    }
    for (int64_t i = 0; i < count; i++)
        positions[i] = order[i];
}
