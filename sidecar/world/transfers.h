/* Moves journal entries and checkpoint parts between members: those of a recovery's plan, or the
 * replicas of a staged checkpoint. Each goes straight from one journal into the other. */
#pragma once

#include "journal/journal.h"
#include "net/data/mesh.h"

typedef struct {
    size_t transfer;
    uint64_t item; /* counted from the transfer's first */
} rk_transfer_cursor;

typedef struct {
    rk_journal *journal;
    rk_recovery *recovery;
    rk_mesh *mesh;
    const rk_plan *plan;
    rk_checkpoint *checkpoint;
    rk_transfer_cursor sending;
    rk_transfer_cursor receiving;
    /* The item on its way out. It is referenced, as a live journal may drop it meanwhile. */
    bool has_outgoing;
    rk_frame outgoing_frame;
    rk_span outgoing;
    bool has_place;
    rk_span place; /* for the item on its way in */
} rk_transfers;

/* The plan may move in memory between calls, but not change. Parts are `checkpoint`'s. */
void rk_transfers_start(rk_transfers *transfers, const rk_plan *plan, rk_checkpoint *checkpoint);
void rk_transfers_abandon(rk_transfers *transfers);

/* Does what can be done without waiting. Sets *moved if an item was completed. */
REKNIT_MUST_USE reknit_status rk_transfers_drive(rk_transfers *transfers, bool *moved,
                                                 rk_error *error);
bool rk_transfers_done(const rk_transfers *transfers);
