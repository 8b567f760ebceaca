#include "journal/entry.h"

static uint64_t hashes_length(uint8_t flags, uint32_t workers) {
    return flags & RK_ENTRY_HASHED ? workers * sizeof(uint64_t) : 0;
}

uint64_t rk_entry_trailer_length(uint8_t flags, uint32_t workers) {
    return hashes_length(flags, workers) + (flags & RK_ENTRY_PARTIAL ? sizeof(rk_slot_set) : 0);
}

rk_span rk_entry_result(const rk_entry *entry, uint32_t workers) {
    return (rk_span){entry->span.offset,
                     entry->span.length - rk_entry_trailer_length(entry->flags, workers)};
}

static uint64_t trailer_offset(const rk_entry *entry, uint32_t workers) {
    return entry->span.offset + rk_entry_result(entry, workers).length;
}

void rk_entry_write_trailer(const rk_entry *entry, uint8_t *base, uint32_t workers,
                            const uint64_t *hashes, const rk_slot_set *contributors) {
    uint8_t *trailer = base + trailer_offset(entry, workers);
    if (entry->flags & RK_ENTRY_HASHED) {
        memcpy(trailer, hashes, hashes_length(entry->flags, workers));
    }
    if (entry->flags & RK_ENTRY_PARTIAL) {
        memcpy(trailer + hashes_length(entry->flags, workers), contributors, sizeof *contributors);
    }
}

rk_slot_set rk_entry_contributors(const rk_entry *entry, const uint8_t *base, uint32_t workers) {
    rk_slot_set set = rk_slot_set_first(workers);
    if (entry->flags & RK_ENTRY_PARTIAL) {
        memcpy(&set, base + entry->span.offset + entry->span.length - sizeof set, sizeof set);
    }
    return set;
}

uint64_t rk_entry_input_hash(const rk_entry *entry, const uint8_t *base, uint32_t workers,
                             uint32_t slot) {
    uint64_t hash;
    memcpy(&hash, base + trailer_offset(entry, workers) + slot * sizeof hash, sizeof hash);
    return hash;
}
