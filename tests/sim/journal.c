#include "sim/journal.h"

#include <inttypes.h>

#include "sim/world.h"

void sim_journal_append(sim_journal *journal, uint64_t position, sim_entry entry) {
    SIM_CHECK(position == sim_journal_next(journal),
              "entry %" PRIu64 " is added to a journal of %" PRIu64, position, journal->done);
    journal->entries[position] = entry;
    journal->done = RK_MAX(journal->done, position + 1);
    if (!journal->setup_ended) {
        journal->setup_count++;
        journal->setup_ended = entry.kind == RK_CALL_LOAD;
    }
}

void sim_journal_commit(sim_journal *journal) {
    SIM_CHECK(journal->staged.end > journal->done || journal->done == journal->setup_count,
              "no checkpoint is staged");
    journal->committed = journal->staged;
    journal->staged = (sim_checkpoint){0};
    journal->done = RK_MAX(journal->committed.end, journal->setup_count);
    if (journal->done > journal->setup_count) {
        journal->entries[journal->done - 1].epoch = journal->committed.epoch;
    }
    for (uint64_t position = journal->setup_count; position < journal->done; position++) {
        journal->entries[position].present = false;
    }
}

void sim_checkpoint_keep(sim_checkpoint *checkpoint, uint32_t owner, sim_part local) {
    checkpoint->held |= sim_bit(owner);
    checkpoint->local[owner] = local;
}

uint64_t sim_journal_match(const sim_journal *journal, uint32_t key, uint32_t plain_before) {
    for (uint64_t position = 0; position < journal->setup_count; position++) {
        if (journal->entries[position].key == key && (key != 0 || plain_before-- == 0)) {
            return position;
        }
    }
    return RK_NO_POSITION;
}

bool sim_journal_can_replay(const sim_journal *journal) {
    for (uint64_t position = journal->committed.end; position < journal->done; position++) {
        if (!journal->entries[position].present) {
            return false;
        }
    }
    return true;
}

void sim_journal_trim(sim_journal *journal, const rk_journal_state *held) {
    if (!held->staged) {
        journal->staged = (sim_checkpoint){0};
    }
    if (!held->has_history) {
        journal->inherited = (sim_checkpoint){0};
    }
    if (held->image == 0) {
        journal->image = (sim_checkpoint){0};
    }
    if (held->checkpoint != journal->committed.end) {
        journal->committed = journal->image;
    }
    if (held->setup_count == 0) {
        memset(journal->entries, 0, journal->setup_count * sizeof *journal->entries);
        journal->setup_count = 0;
        journal->setup_ended = false;
    }
    while (journal->done > held->done) {
        journal->entries[--journal->done] = (sim_entry){0};
    }
}

sim_journal sim_journal_of_earlier_job(void) {
    sim_journal journal = {0};
    sim_program ranks[SIM_MAX_RANKS] = {0};
    uint32_t checkpoints = 1 + sim_below(sim_job.loop_calls / sim_job.checkpoint_every);
    while (checkpoints > 0) {
        sim_call call = sim_program_next(ranks);
        journal.entries[journal.done++] = (sim_entry){
            .present = true, .kind = call.kind, .key = call.key, .value = sim_step_serially(ranks)};
        checkpoints -= call.kind == RK_CALL_CHECKPOINT;
    }
    journal.committed = (sim_checkpoint){.end = journal.done,
                                         .epoch = 1,
                                         .step = ranks->step,
                                         .shared = ranks->shared,
                                         .owners = sim_job.local_owners};
    journal.committed.held = sim_job.local_owners;
    for (uint32_t rank = 0; rank < sim_ranks(); rank++) {
        journal.committed.local[rank / sim_job.processes].of[rank % sim_job.processes] =
            ranks[rank].local;
    }
    return journal;
}

rk_slot_set sim_slot_set(uint32_t bits) {
    return (rk_slot_set){{(uint8_t)bits, (uint8_t)(bits >> 8)}};
}

uint32_t sim_bits(const rk_slot_set *set) {
    return set->bits[0] | (uint32_t)set->bits[1] << 8;
}

void sim_journal_check(const sim_journal *journal, const rk_journal_state *held) {
    SIM_CHECK(held->done == journal->done && held->setup_count == journal->setup_count &&
                  held->checkpoint == journal->committed.end &&
                  held->staged == (journal->staged.end != 0) && held->image == journal->image.end &&
                  sim_bits(&held->local_owners) == journal->committed.owners &&
                  sim_bits(&held->local_held) == journal->committed.held &&
                  sim_bits(&held->staged_held) == journal->staged.held,
              "recovery does not describe its journal");
}
