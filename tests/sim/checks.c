#include "sim/checks.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"
#include "protocol/member_state.h"
#include "sim/epoch.h"
#include "sim/pod.h"
#include "sim/store.h"
#include "sim/tally.h"

enum {
    SETTLING_TIMEOUTS = 8,
    WRITES_TO_FORM_AND_FINISH = 3,
    WRITES_PER_FAULT = 8,
    MAX_EPOCHS = 256
};

sim_ground_truth sim_truth;

static struct {
    uint32_t finalizers; /* a bit for each slot */
    uint32_t writes;     /* but for those that only show the step */
    struct {
        const sim_process *author;
        uint64_t digest;
    } plans[MAX_EPOCHS];
} seen;

void sim_checks_begin(void) {
    sim_truth = (sim_ground_truth){0};
    memset(&seen, 0, sizeof seen);
}

void sim_truth_disturb(int64_t duration) {
    int64_t calm_at = sim_now + duration + SETTLING_TIMEOUTS * sim_job.timeout;
    if (calm_at > sim_truth.calm_at) {
        sim_truth.disturbed_ms += calm_at - RK_MAX(sim_truth.calm_at, sim_now);
        sim_truth.calm_at = calm_at;
    }
}

static uint64_t digest_of(const rk_plan *plan) {
    uint64_t digest = sim_mix(plan->checkpoint, plan->cut);
    for (size_t i = 0; i < plan->transfer_count; i++) {
        const rk_transfer *transfer = &plan->transfers[i];
        digest = sim_mix(sim_mix(digest, transfer->kind), sim_mix(transfer->from, transfer->to));
        digest = sim_mix(digest, sim_mix(transfer->first, transfer->end));
    }
    return digest;
}

static void check_plan(const sim_process *leader, const rk_plan *plan) {
    SIM_CHECK(plan->epoch < MAX_EPOCHS, "the epochs never end");
    const sim_process *author = seen.plans[plan->epoch].author;
    if (author != leader) {
        uint64_t digest = digest_of(plan);
        if (author) {
            sim_tally("plans of rival leaders");
            SIM_CHECK(digest == seen.plans[plan->epoch].digest,
                      "%s and %s differ on the plan of epoch %" PRIu64, author->name, leader->name,
                      plan->epoch);
        }
        seen.plans[plan->epoch].author = leader;
        seen.plans[plan->epoch].digest = digest;
    }
}

void sim_check_event(const sim_process *process) {
    int64_t training = 2 * (int64_t)(sim_job.call_count + 1) * (sim_job.compute_ms + 300);
    SIM_CHECK(sim_now < sim_truth.calm_at + training + sim_job.rejoin_timeout,
              "%s hangs, long after the last fault", process->name);
    sim_journal_check(&process->data.journal, &process->data.ledger.held);
    const rk_member *member = process->control.member;
    if (member->leading && member->leadership.plan.epoch != 0) {
        check_plan(process, &member->leadership.plan);
    }
}

/* Whether the reason names a slot that truly has no trainer. */
static bool names_the_missing(const rk_roster *roster, const char *reason) {
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const sim_process *member = sim_process_of(roster->slots[slot].member.incarnation);
        char name[24];
        snprintf(name, sizeof name, "slot %" PRIu32 " ", slot);
        if ((!member || member->dead || !member->data.ledger.standing.has_trainer) &&
            strstr(reason, name)) {
            return true;
        }
    }
    return strstr(reason, "the leader, ") != NULL; /* all that a follower can know */
}

/* Members that vanished in silence could as well be cut off, so the job waits for them. */
static bool history_is_alive(void) {
    const rk_roster *roster = sim_store_roster();
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const sim_process *member = sim_process_of(roster->slots[slot].member.incarnation);
        if (member && !member->dead && member->data.ledger.held.has_history) {
            return true;
        }
    }
    return roster->epoch == 0;
}

static void check_failure(const rk_roster *roster, const char *reason) {
    bool long_disturbed = sim_truth.disturbed_ms > sim_job.rejoin_timeout;
    sim_truth.withheld |= !history_is_alive();
    const struct {
        const char *words;
        const char *tally;
        bool is_true;
    } causes[] = {
        {"every worker that had", "failed: state lost", !history_is_alive()},
        {"local checkpoint", "failed: local part lost", sim_truth.local_part_lost},
        {"environments differ", "failed: environments differ",
         sim_truth.wrong_environment && roster->epoch == 0},
        {"rejoin-timeout", "failed: timeout",
         long_disturbed || (sim_truth.withheld && names_the_missing(roster, reason))},
    };
    SIM_CHECK(sim_job.weather == SIM_ROUGH, "a job fails in mild weather: %s", reason);
    for (size_t i = 0; i < RK_COUNT(causes); i++) {
        if (strstr(reason, causes[i].words) && causes[i].is_true) {
            sim_tally(causes[i].tally);
            return;
        }
    }
    sim_violation("a job fails for a reason that is not true: %s", reason);
}

static void trace_roster(const rk_roster *roster, const sim_process *writer) {
    char slots[256] = "";
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_slot *seat = &roster->slots[slot];
        rk_text_append(slots, sizeof slots, seat->member.incarnation ? " %s" : " (%s)",
                       seat->member.incarnation ? seat->member.pod : rk_loss_name(seat->last_loss));
    }
    sim_print(writer->name, "WRITES revision %" PRIu64 ", epoch %" PRIu64 ", %s%s:%s %s",
              roster->revision, roster->epoch, rk_phase_name(roster->phase),
              roster->minority ? ", minority" : "", slots, roster->reason);
}

static void check_eviction(const rk_roster *old, const rk_roster *next, uint32_t slot) {
    const sim_process *member = sim_process_of(old->slots[slot].member.incarnation);
    char tally[32];
    snprintf(tally, sizeof tally, "lost: %s", rk_loss_name(next->slots[slot].last_loss));
    sim_tally(tally);
    if (old->minority != 0 && next->slots[slot].last_loss == RK_LOSS_SILENT) {
        sim_tally("eviction by a minority");
    }
    SIM_CHECK(member, "slot %" PRIu32 " changed its incarnation before it was evicted", slot);
    SIM_CHECK(sim_job.weather == SIM_ROUGH || member->impaired,
              "%s is evicted, though alive and well connected", member->name);
}

static void check_admission(const rk_roster *next, uint32_t slot) {
    const sim_process *member = sim_process_of(next->slots[slot].member.incarnation);
    SIM_CHECK(next->slots[slot].since_epoch == next->epoch, "a newcomer passes for a survivor");
    SIM_CHECK(member, "slot %" PRIu32 " goes to an incarnation that has ended", slot);
    SIM_CHECK(member->pod->wrong_environment == (strstr(next->environment, "=b") != NULL),
              "%s is seated with the wrong environment", member->name);
    if (next->epoch > 1 && member->pod->created_at == 0 && !member->impaired) {
        sim_tally("extra pod seated");
    }
}

static void check_slots(const rk_roster *old, const rk_roster *next) {
    bool changed = false;
    for (uint32_t slot = 0; slot < next->slot_count; slot++) {
        uint64_t before = old->slot_count ? old->slots[slot].member.incarnation : 0;
        uint64_t after = next->slots[slot].member.incarnation;
        SIM_CHECK(after == 0 || rk_roster_find(next, after) == (int)slot, "a member has two slots");
        if (before != after && before != 0) {
            check_eviction(old, next, slot);
        }
        if (before != after && after != 0) {
            check_admission(next, slot);
        }
        changed |= before != after;
    }
    SIM_CHECK(!changed || next->epoch > old->epoch, "the slots change within an epoch");
    SIM_CHECK(next->phase != RK_PHASE_RUNNING || rk_roster_seated(next) == sim_job.workers,
              "a job runs with an empty slot");
    if (!changed && next->epoch > old->epoch) {
        sim_tally("epoch for a link alone");
    }
}

static void check_leader(const rk_roster *old, const rk_roster *next) {
    bool new_leader = old->leader.incarnation != next->leader.incarnation;
    if (new_leader && old->epoch > 0) {
        sim_tally("take-over");
        if (rk_roster_find(next, next->leader.incarnation) == RK_NO_SLOT) {
            sim_tally("leader without a slot");
        }
    }
    if (next->minority != 0 && old->minority == 0) {
        sim_tally("minority leader");
    }
    bool figures = next->step != old->step || next->spares != old->spares;
    seen.writes += new_leader || !figures || next->epoch != old->epoch;
    SIM_CHECK(sim_job.weather == SIM_ROUGH ||
                  seen.writes <= WRITES_TO_FORM_AND_FINISH + WRITES_PER_FAULT * sim_truth.faults,
              "%" PRIu32 " writes for %" PRIu32 " faults", seen.writes, sim_truth.faults);
}

void sim_check_write(const rk_roster *old, const rk_roster *next, const sim_process *writer) {
    if (sim_tracing) {
        trace_roster(next, writer);
    }
    SIM_CHECK(!rk_roster_ended(old), "the roster changes after the job's end");
    SIM_CHECK(next->revision == old->revision + 1 && next->epoch >= old->epoch,
              "the roster goes backwards");
    SIM_CHECK(next->slot_count == sim_job.workers, "the roster has the wrong size");
    check_leader(old, next);
    check_slots(old, next);
    if (next->phase == RK_PHASE_FINISHED) {
        SIM_CHECK(seen.finalizers == sim_bit(sim_job.workers) - 1,
                  "the job is Finished before every rank has called finalize");
    } else if (next->phase == RK_PHASE_FAILED) {
        check_failure(next, next->reason);
    }
}

void sim_check_view(const sim_process *process, const rk_view *view) {
    const rk_view *old = &process->control.view;
    const rk_roster *stored = sim_store_roster();
    SIM_CHECK(old->roster.revision <= view->roster.revision &&
                  view->roster.revision <= stored->revision,
              "%s has a roster that is older than its last, or was never written", process->name);
    SIM_CHECK(view->incarnation == old->incarnation ||
                  rk_roster_find(stored, old->incarnation) == RK_NO_SLOT,
              "%s restarts its trainer without having been evicted", process->name);
    if (view->failure != REKNIT_OK && old->failure == REKNIT_OK &&
        !rk_roster_ended(&view->roster)) {
        sim_tally("member gave up alone");
        check_failure(&view->roster, view->reason);
    }
}

/* Decides from the journals themselves whether the job can go on from this epoch. */
static void judge_losses(const sim_epoch *epoch) {
    const sim_journal *furthest = NULL;
    for (uint32_t slot = 0; slot < sim_job.workers; slot++) {
        const sim_journal *journal = epoch->reported[slot];
        furthest = journal && (!furthest || journal->done > furthest->done) ? journal : furthest;
    }
    if (!furthest) {
        return;
    }
    uint32_t parts = 0;
    bool has_newcomer = false;
    bool has_donor = false;
    for (uint32_t slot = 0; slot < sim_job.workers; slot++) {
        const sim_journal *journal = epoch->reported[slot];
        has_newcomer |= !journal;
        if (journal) {
            bool committed = journal->committed.end == furthest->committed.end;
            parts |= committed ? journal->committed.held : journal->staged.held;
            has_donor |= journal->done == furthest->done && sim_journal_can_replay(journal);
        }
    }
    sim_truth.local_part_lost |= (furthest->committed.owners & ~parts) != 0;
    sim_truth.results_lost |= has_newcomer && !has_donor;
}

void sim_check_pause(const sim_process *process) {
    const sim_data *data = &process->data;
    sim_epoch *epoch = data->epoch;
    int slot = data->ledger.slot;
    if (data->ledger.held.has_history) {
        SIM_CHECK(data->journal.done > 0 || data->view.roster.slots[slot].since_epoch == 1 ||
                      data->has_been_live,
                  "%s would start the job again from zero", process->name);
        sim_journal *copy = sim_allocate(sizeof *copy);
        *copy = data->journal;
        epoch->reported[slot] = copy;
    }
    if (data->ledger.standing.finalized) {
        sim_tally("pause after finalize");
        epoch->after_finalize = true;
    }
    epoch->paused |= sim_bit((uint32_t)slot);
    if (epoch->paused == epoch->seated) {
        judge_losses(epoch);
    }
}

void sim_check_live(const sim_process *process) {
    sim_epoch *epoch = process->data.epoch;
    const sim_journal *journal = &process->data.journal;
    SIM_CHECK(!epoch->after_finalize, "%s goes on after finalize has completed", process->name);
    for (uint32_t slot = 0; slot < sim_job.workers; slot++) {
        SIM_CHECK(!epoch->reported[slot] || epoch->reported[slot]->done <= journal->done,
                  "%s would run a call again whose result slot %" PRIu32 " has", process->name,
                  slot);
    }
    for (uint64_t position = 0; position < journal->done; position++) {
        uint64_t own = journal->entries[position].epoch;
        uint64_t *agreed = &epoch->history[position];
        SIM_CHECK(own == 0 || *agreed == 0 || own == *agreed,
                  "%s has a second history at call %" PRIu64, process->name, position);
        *agreed = RK_MAX(*agreed, own);
    }
}

void sim_check_model(const sim_process *process) {
    const sim_program *program = &process->trainer.program;
    SIM_CHECK(sim_program_model(program) == sim_job.serial_models[program->slot],
              "%s ends with a model that differs from the serial one", process->name);
}

void sim_check_finalize(const sim_process *process) {
    sim_check_model(process);
    seen.finalizers |= sim_bit(process->trainer.program.slot);
}

void sim_check_end(void) {
    const rk_roster *roster = sim_store_roster();
    if (roster->phase == RK_PHASE_FINISHED) {
        sim_tally(roster->epoch == 1 ? "finished in the first epoch" : "finished after a recovery");
    }
    SIM_CHECK(rk_roster_ended(roster) || (sim_job.weather == SIM_ROUGH && sim_truth.withheld),
              "every pod has ended, but the job has not");
}
