// Hash maps, with open addressing.
#include "support/map.h"

#include <string.h>

typedef struct MapEntry {
    const void *key; // NULL in a free entry
    const void *value;
    uint32_t hash, key_size;
} MapEntry;

uint64_t hash_bytes(const void *bytes, size_t length) {
    const unsigned char *next = bytes;
    uint64_t hash = length, word;
    for (; length >= sizeof word; next += sizeof word, length -= sizeof word) {
        memcpy(&word, next, sizeof word);
        hash = hash_combine(hash, word);
    }
    for (word = 0; length; length--)
        word = word << 8 | *next++;
    return hash_combine(hash_combine(hash, word), 0);
}

// The entry that holds the key, or the free one where it belongs.
static MapEntry *find_entry(const Map *map, const void *key, size_t key_size, uint32_t hash) {
    for (size_t index = hash;; index++) {
        MapEntry *entry = &map->entries[index & (map->capacity - 1)];
        if (!entry->key)
            return entry;
        if (entry->hash == hash && entry->key_size == key_size && (!key_size || !memcmp(entry->key, key, key_size)))
            return entry;
    }
}

void map_reserve(Compiler *c, Map *map, size_t count) {
    if (4 * count <= 3 * map->capacity)
        return;
    Map larger = {.count = map->count, .capacity = 8};
    while (4 * count > 3 * larger.capacity)
        larger.capacity *= 2;
    larger.entries = NEW_ARRAY(c, MapEntry, larger.capacity);
    for (size_t i = 0; i < map->capacity; i++) {
        const MapEntry *entry = &map->entries[i];
        if (entry->key)
            *find_entry(&larger, entry->key, entry->key_size, entry->hash) = *entry;
    }
    *map = larger;
}

void *map_get(const Map *map, const void *key, size_t key_size) {
    return map->count ? (void *)find_entry(map, key, key_size, hash_bytes(key, key_size))->value : NULL;
}

void map_put(Compiler *c, Map *map, const void *key, size_t key_size, const void *value) {
    map_reserve(c, map, map->count + 1);
    uint32_t hash = hash_bytes(key, key_size);
    MapEntry *entry = find_entry(map, key, key_size, hash);
    if (!entry->key) {
        *entry = (MapEntry){.key = duplicate(c, key, key_size, 1), .hash = hash, .key_size = key_size};
        map->count++;
    }
    entry->value = value;
}
