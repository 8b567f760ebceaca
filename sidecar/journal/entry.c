#include "journal/entry.h"

static uint64_t hashes_length(uint8_t flags, const rk_recovery *recovery) {
    return flags & RK_ENTRY_HASHED ? sizeof(uint64_t) * recovery->workers * recovery->processes : 0;
}

uint64_t rk_entry_trailer_length(uint8_t flags, const rk_recovery *recovery) {
    return hashes_length(flags, recovery) + (flags & RK_ENTRY_PARTIAL ? sizeof(rk_slot_set) : 0);
}

rk_span rk_entry_result(const rk_entry *entry, const rk_recovery *recovery) {
    return (rk_span){entry->span.offset,
                     entry->span.length - rk_entry_trailer_length(entry->flags, recovery)};
}

static uint64_t trailer_offset(const rk_entry *entry, const rk_recovery *recovery) {
    return entry->span.offset + rk_entry_result(entry, recovery).length;
}

void rk_entry_write_trailer(const rk_entry *entry, uint8_t *base, const rk_recovery *recovery,
                            const uint64_t *hashes, const rk_slot_set *contributors) {
    uint8_t *trailer = base + trailer_offset(entry, recovery);
    if (entry->flags & RK_ENTRY_HASHED) {
        memcpy(trailer, hashes, hashes_length(entry->flags, recovery));
    }
    if (entry->flags & RK_ENTRY_PARTIAL) {
        memcpy(trailer + hashes_length(entry->flags, recovery), contributors, sizeof *contributors);
    }
}

rk_slot_set rk_entry_contributors(const rk_entry *entry, const uint8_t *base,
                                  const rk_recovery *recovery) {
    rk_slot_set set = rk_slot_set_first(recovery->workers);
    if (entry->flags & RK_ENTRY_PARTIAL) {
        memcpy(&set, base + entry->span.offset + entry->span.length - sizeof set, sizeof set);
    }
    return set;
}

uint64_t rk_entry_input_hash(const rk_entry *entry, const uint8_t *base,
                             const rk_recovery *recovery, uint32_t rank) {
    uint64_t hash;
    memcpy(&hash, base + trailer_offset(entry, recovery) + rank * sizeof hash, sizeof hash);
    return hash;
}
