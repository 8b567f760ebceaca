/* What a member keeps so that a trainer can be replayed: set-up entries, results and checkpoints,
 * whose positions protocol/recovery tracks, and the messages that its ranks have sent. */
#pragma once

#include "journal/arena.h"
#include "journal/entry.h"
#include "journal/message_log.h"

/* Ends a sentence that names what a replay needs, and the journal has evicted. */
#define RK_WAS_EVICTED                                                                             \
    " since the last checkpoint did not fit in memory. Checkpoint more often, or raise the "       \
    "memory setting"

typedef struct {
    rk_entry *items;
    size_t first; /* those before it were evicted */
    size_t end;
    size_t capacity;
    uint64_t lent_bytes; /* of the results that may be dropped, as the trainers keep them */
    uint64_t lent_from;  /* no such result lies before this position */
} rk_entries;

typedef struct {
    uint64_t step;
    rk_inherited inherited;
    /* An rk_slot_set of the slots that have a local part, and then the shared part. Empty if there
     * is no checkpoint. */
    rk_span common;
    rk_span locals[RK_MAX_WORKERS];
} rk_checkpoint;

typedef struct {
    rk_arena arena;
    uint64_t memory_setting;
    const rk_journal_state *held; /* the recovery state's count of what is here */
    /* Opaque, so that nobody reaches the recovery state through the journal. */
    struct rk_journal_owner *owner;
    rk_entries setup;
    rk_entries results;
    uint64_t result_bytes;
    rk_message_log setup_message_log;
    rk_message_log message_log; /* since the checkpoint */
    rk_checkpoint committed;
    rk_checkpoint staged;
    /* The boundary at held->image, and its lent state unless that is on disk. */
    rk_checkpoint at_image;
    rk_span image;
    /* A trainer may still read results from this position on, so they are not evicted. */
    uint64_t needed_from;
    uint64_t
        needed_until; /* no trainer has been given one from this position on, and not read it */
    /* A replay has yet to come to those from this one on. Evicting them costs a rollback, so they
     * go last. */
    uint64_t wanted_from;
    /* If set, the last resort for room: waits for another holder of memory to give some back, and
     * returns false if there is none. */
    bool (*reclaim)(void *context);
    void *reclaim_context;
} rk_journal;

/* `memory` is all that the sidecar may use; a part of it is left for the rest of the program.
 * `recovery` is asked before a result is evicted. */
REKNIT_MUST_USE reknit_status rk_journal_open(rk_journal *journal, rk_recovery *recovery,
                                              uint64_t memory, rk_error *error);
void rk_journal_close(rk_journal *journal);

/* Drops whatever the recovery state no longer holds. */
void rk_journal_trim(rk_journal *journal);

static inline uint8_t *rk_journal_bytes(const rk_journal *journal, rk_span span) {
    return journal->arena.base + span.offset;
}

/* Names the job's present segment by the position at which it began: 0 for set-up. */
uint64_t rk_journal_segment(const rk_journal *journal);

/* NULL unless it is set-up or the present one. */
rk_message_log *rk_journal_message_log(rk_journal *journal, uint64_t segment);

/* For when every trainer starts again. */
void rk_journal_drop_message_log(rk_journal *journal);

/* If they must, these two drop lent results, then the image, and then evict results and messages.
 * NO_MEMORY names the size needed. A charge can
 * be asked for again, so it leaves the results that are wanted. */
REKNIT_MUST_USE reknit_status rk_journal_alloc(rk_journal *journal, uint64_t length, rk_span *span,
                                               rk_error *error);
REKNIT_MUST_USE reknit_status rk_journal_charge(rk_journal *journal, uint64_t bytes,
                                                rk_error *error);

/* Whether so many more bytes would fit, if all were evicted that may be. */
bool rk_journal_could_fit(const rk_journal *journal, uint64_t bytes);

/* Takes over the entry's span, as that of the call at the journal's end. The caller then counts it
 * in the recovery state. */
void rk_journal_append(rk_journal *journal, const rk_entry *entry);

/* NULL if it is not held. */
const rk_entry *rk_journal_entry(const rk_journal *journal, uint64_t position);

/* The position of the set-up entry with the signature's key or, if it has none, of the first entry
 * from `from` on that has none either. RK_NO_POSITION if there is no such entry. */
uint64_t rk_journal_find_setup(const rk_journal *journal, const rk_signature *signature,
                               uint64_t from);

/* Copies a trainer's two parts. */
REKNIT_MUST_USE reknit_status rk_journal_stage(rk_journal *journal, uint64_t step,
                                               const uint8_t *input, rk_span shared, rk_span local,
                                               rk_error *error);

/* The staged checkpoint replaces the committed one and every result and message since. */
void rk_journal_commit(rk_journal *journal);

/* Takes the span over, as the committed boundary's image, in place of an older one. The caller
 * then counts it in the recovery state. */
void rk_journal_keep_image(rk_journal *journal, rk_span *image);

/* Whether these bytes are the result that the entry has dropped. */
bool rk_journal_is_dropped_result(const rk_journal *journal, const rk_entry *entry, rk_span bytes);

/* What set-up and checkpoints take, which nothing can free. */
uint64_t rk_journal_fixed_bytes(const rk_journal *journal);

/* A memory setting that leaves at least this budget. */
uint64_t rk_journal_setting_for(uint64_t budget);

rk_slot_set *rk_journal_owners(const rk_journal *journal, const rk_checkpoint *checkpoint);
rk_span rk_checkpoint_shared(const rk_checkpoint *checkpoint);

/* Results and messages fill half of the memory that they could have. */
bool rk_journal_half_full(const rk_journal *journal);
