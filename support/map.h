// Hash maps from bytes to pointers, in the compiler's memory. A zeroed map is empty.
// A map cannot be iterated over, so addresses in keys never affect the output.
#pragma once

#include "support/compiler.h"

typedef struct Map {
    struct MapEntry *entries;
    size_t count, capacity;
} Map;

// The key's value, or NULL. Keys are compared byte by byte: a struct used as one must have no padding.
void *map_get(const Map *map, const void *key, size_t key_size);
// Adds or replaces. The key is copied.
void map_put(Compiler *c, Map *map, const void *key, size_t key_size, const void *value);
void map_reserve(Compiler *c, Map *map, size_t count); // so that it holds `count` keys without growing

#define MAP_GET(map, key) map_get(map, &(key), sizeof(key))
#define MAP_PUT(c, map, key, value) map_put(c, map, &(key), sizeof(key), value)

uint64_t hash_bytes(const void *bytes, size_t length);
static inline uint64_t hash_combine(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * UINT64_C(0x9E3779B97F4A7C15);
    return hash ^ hash >> 32;
}
