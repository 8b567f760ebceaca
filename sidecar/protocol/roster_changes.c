#include "protocol/roster_changes.h"

#include <endian.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/memory.h"

/* An incarnation never changes its names or addresses, so it stands for them. */
static uint64_t hash_seat(const rk_roster *roster, uint32_t seat) {
    const rk_slot *slot = &roster->slots[seat];
    uint64_t words[] = {htole64(slot->member.incarnation), htole64(slot->since_epoch),
                        htole64((uint64_t)slot->last_loss << 32 | slot->losses),
                        htole64(4 * (uint64_t)seat + 2 * (uint64_t)slot->dropped + slot->retiring)};
    return XXH3_64bits(words, sizeof words);
}

uint64_t rk_roster_hash_seats(const rk_roster *roster) {
    uint64_t sum = 0;
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        sum += hash_seat(roster, seat);
    }
    return sum;
}

void rk_roster_changes_note(rk_roster_changes *changes, const rk_roster *before,
                            const rk_roster *after) {
    uint32_t seats = rk_roster_seats(after);
    bool comparable = before->slot_count == after->slot_count;
    if (!comparable || changes->since == 0) {
        changes->since = comparable ? before->revision : after->revision;
        changes->count = 0;
    }
    for (uint32_t seat = 0; comparable && seat < seats; seat++) {
        if (hash_seat(before, seat) != hash_seat(after, seat)) {
            changes->all =
                rk_grow(changes->all, &changes->capacity, changes->count + 1, sizeof *changes->all);
            changes->all[changes->count++] = (rk_seat_change){after->revision, seat};
        }
    }
    /* A delta must not outgrow the whole roster. */
    size_t dropped = 0;
    while (changes->count - dropped > seats) {
        changes->since = changes->all[dropped++].revision;
    }
    if (dropped > 0) {
        changes->count -= dropped;
        memmove(changes->all, changes->all + dropped, changes->count * sizeof *changes->all);
    }
    changes->hash = rk_roster_hash_seats(after);
}

void rk_roster_changes_free(rk_roster_changes *changes) {
    free(changes->all);
    *changes = (rk_roster_changes){0};
}

rk_roster_delta rk_roster_changes_since(const rk_roster_changes *changes, uint64_t revision) {
    if (changes->since == 0 || revision < changes->since) {
        return (rk_roster_delta){0};
    }
    rk_roster_delta delta = {.known = true, .hash = changes->hash};
    for (size_t i = changes->count; i > 0 && changes->all[i - 1].revision > revision; i--) {
        delta.seats = &changes->all[i - 1];
        delta.count++;
    }
    return delta;
}
