#include "sim/journal.h"

#include <inttypes.h>

#include "sim/world.h"

static uint64_t setup_length(void) {
    return sim_job.plain_setup_calls + sim_job.keyed_setup_calls + sim_job.loads;
}

void sim_journal_append(sim_journal *journal, uint64_t position, sim_entry entry) {
    SIM_CHECK(position == journal->done, "entry %" PRIu64 " is added to a journal of %" PRIu64,
              position, journal->done);
    SIM_CHECK(entry.value == sim_job.serial_results[position],
              "result %" PRIu64 " differs from the serial one", position);
    journal->entries[journal->done++] = entry;
}

void sim_journal_commit(sim_journal *journal) {
    SIM_CHECK(journal->staged.end > journal->done, "no checkpoint is staged");
    journal->committed = journal->staged;
    journal->staged = (sim_checkpoint){0};
    journal->done = journal->committed.end;
    journal->entries[journal->done - 1].epoch = journal->committed.epoch;
    for (uint64_t position = setup_length(); position < journal->done; position++) {
        journal->entries[position].present = false;
    }
}

void sim_checkpoint_keep(sim_checkpoint *checkpoint, uint32_t owner, uint64_t local) {
    checkpoint->held |= sim_bit(owner);
    checkpoint->local[owner] = local;
}

uint64_t sim_journal_match(const sim_journal *journal, uint32_t key, uint32_t plain_before) {
    for (uint64_t position = 0; position < RK_MIN(journal->done, setup_length()); position++) {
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

rk_slot_set sim_slot_set(uint32_t bits) {
    return (rk_slot_set){{(uint8_t)bits, (uint8_t)(bits >> 8)}};
}

static uint32_t bits_of(const rk_slot_set *set) {
    return set->bits[0] | (uint32_t)set->bits[1] << 8;
}

void sim_journal_check(const sim_journal *journal, const rk_holdings *held) {
    SIM_CHECK(held->done == journal->done && held->checkpoint == journal->committed.end &&
                  held->staged == (journal->staged.end != 0) &&
                  bits_of(&held->local_owners) == journal->committed.owners &&
                  bits_of(&held->local_held) == journal->committed.held &&
                  bits_of(&held->staged_held) == journal->staged.held,
              "a ledger does not describe its journal");
}
