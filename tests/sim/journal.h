/* What a sidecar really holds, as against what its recovery state says. Values stand for the bytes.
 */
#pragma once

#include "protocol/recovery/recovery.h"
#include "sim/job.h"

typedef struct {
    bool present;
    rk_call_kind kind;
    uint32_t key;
    uint64_t value; /* stands for its contributors too */
    uint8_t flags;
    /* In which the call ran. Trainers are deterministic, so only this tells two histories apart. It
     * stays when the entry is dropped. */
    uint64_t epoch;
} sim_entry;

/* A slot's local part. */
typedef struct {
    uint64_t of[SIM_MAX_LOCAL];
} sim_part;

typedef struct {
    uint64_t end; /* the position after its call; 0 if there is no such checkpoint */
    uint64_t epoch;
    uint32_t step;
    uint64_t shared;
    uint32_t steps_made; /* since, by the trainer whose state was saved to disk with it */
    uint32_t owners;     /* a bit for each slot */
    uint32_t held;
    sim_part local[SIM_MAX_WORKERS];
} sim_checkpoint;

typedef struct {
    sim_entry entries[SIM_MAX_CALLS];
    uint64_t done;
    uint64_t setup_count;
    bool setup_ended;
    sim_checkpoint committed;
    sim_checkpoint staged;
    sim_checkpoint image;     /* with live state, a trainer may read only this one's `shared` */
    sim_checkpoint inherited; /* an earlier job's, which a load returns if none is committed */
} sim_journal;

/* Where the next call belongs. A second set-up lies before the checkpoint. */
static inline uint64_t sim_journal_next(const sim_journal *journal) {
    return journal->setup_ended ? journal->done : journal->setup_count;
}

void sim_journal_append(sim_journal *journal, uint64_t position, sim_entry entry);
void sim_journal_commit(sim_journal *journal);
void sim_checkpoint_keep(sim_checkpoint *checkpoint, uint32_t owner, sim_part local);

/* The set-up entry with this key, or else the one after `plain_before` others that have none. */
uint64_t sim_journal_match(const sim_journal *journal, uint32_t key, uint32_t plain_before);

/* Whether it has every result since its checkpoint. */
bool sim_journal_can_replay(const sim_journal *journal);

void sim_journal_check(const sim_journal *journal, const rk_journal_state *held);

/* Drops what recovery no longer holds. */
void sim_journal_trim(sim_journal *journal, const rk_journal_state *held);

/* What an undisturbed run holds at one of its checkpoints, with every local part. */
sim_journal sim_journal_of_earlier_job(void);

rk_slot_set sim_slot_set(uint32_t bits);
uint32_t sim_bits(const rk_slot_set *set);
