/* Which seats have changed since a revision of the roster, so that a member that has that revision
 * need be sent only those. The answer may be wrong, as a leader need not have seen every revision.
 * So the member checks the outcome against a hash, and asks for the whole roster if they differ. */
#pragma once

#include "protocol/roster.h"

typedef struct {
    uint64_t revision;
    uint32_t seat;
} rk_seat_change;

/* {0} knows of no revision. */
typedef struct {
    uint64_t since;      /* the oldest revision that it can answer for */
    uint64_t hash;       /* of the newest one's seats */
    rk_seat_change *all; /* oldest first */
    size_t count;
    size_t capacity;
} rk_roster_changes;

/* `before` is the `after` of the last call, if there was one. */
void rk_roster_changes_note(rk_roster_changes *changes, const rk_roster *before,
                            const rk_roster *after);

/* Leaves {0}. */
void rk_roster_changes_free(rk_roster_changes *changes);

/* What turns the seats of an older revision into those of the newest. */
typedef struct {
    bool known; /* if not, all seats must be sent */
    uint64_t hash;
    const rk_seat_change *seats;
    size_t count;
} rk_roster_delta;

/* It is valid until `changes` is next changed. */
rk_roster_delta rk_roster_changes_since(const rk_roster_changes *changes, uint64_t revision);

uint64_t rk_roster_hash_seats(const rk_roster *roster);
