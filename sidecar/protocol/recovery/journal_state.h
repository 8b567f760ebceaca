/* What one member's journal holds. A position counts the job's calls from 0:
 *
 *   0           setup_count        checkpoint      oldest_result          done
 *   | set-up ... | ... superseded ... | ... evicted ... | ... results ... |
 *
 * A rollback may drop the set-up and keep the checkpoint. The new set-up counts from 0 again, and
 * if it grows past `checkpoint`, the results follow it.
 */
#pragma once

#include "base/slot_set.h"

typedef struct {
    bool has_history;   /* false for a newcomer until its transfers are complete */
    bool has_setup;     /* an understudy has the set-up entries, and they are final */
    bool setup_ended;   /* the last set-up entry is the load */
    bool staged;        /* the call at `done` is a checkpoint, and its parts are kept */
    bool holding;       /* at its checkpoint or load, until a plan says who is active from there */
    bool diverged;      /* its trainer cannot repeat this history */
    bool setup_differs; /* and that is because it makes other calls in its set-up */
    bool boundary;      /* the checkpoint is a boundary; see live_state.h */
    bool has_state;     /* in a report: rk_recovery_has_state */
    uint64_t image; /* the position after the boundary whose image is here; 0 if there is none */
    uint64_t image_step;
    bool knows_progress; /* in a report: it knows how far ranks have come in their messages */
    uint64_t setup_count;
    uint64_t checkpoint; /* the position after the newest checkpoint call; 0 if there is none */
    uint64_t oldest_result;
    uint64_t done;
    uint64_t voted_until; /* one vote may complete several calls: how far its last one could lead */
    rk_slot_set active;   /* at the checkpoint, or at the load if there is none */
    rk_slot_set local_owners; /* the slots that gave the checkpoint a local part */
    rk_slot_set local_held;   /* those of the parts that are here */
    rk_slot_set staged_held;  /* the same for the staged checkpoint */
} rk_journal_state;

/* The messages from one rank to another on one channel. */
typedef struct {
    uint64_t channel;
    uint32_t from;
    uint32_t to;
} rk_stream_id;

/* Sums over messages. Those of all senders and all receivers are equal at a checkpoint. */
typedef struct {
    uint64_t count;
    uint64_t hash;
} rk_message_count;

/* Where a restarted trainer goes on after its load. */
static inline uint64_t rk_resume_position(const rk_journal_state *held) {
    return RK_MAX(held->checkpoint, held->setup_count);
}
