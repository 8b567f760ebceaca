#include "sim/checks.h"

#include <inttypes.h>
#include <string.h>

#include "protocol/membership/member_state.h"
#include "sim/calls.h"
#include "sim/coverage.h"
#include "sim/epoch.h"
#include "sim/live_state.h"
#include "sim/pod.h"
#include "sim/store.h"

enum {
    SETTLING_TIMEOUTS = 8,
    STALL_TIMEOUTS = 4 /* the leader waits for more, but hears of calls late */
};

sim_ground_truth sim_truth;

static struct {
    const sim_process *author;
    uint64_t digest;
} plans[SIM_MAX_EPOCHS];

void sim_checks_begin(void) {
    sim_truth = (sim_ground_truth){0};
    memset(plans, 0, sizeof plans);
}

void sim_truth_disturb(int64_t duration) {
    int64_t calm_at = sim_now + duration + SETTLING_TIMEOUTS * sim_job.timeout;
    if (calm_at > sim_truth.calm_at) {
        sim_truth.disturbed_ms += calm_at - RK_MAX(sim_truth.calm_at, sim_now);
        sim_truth.calm_at = calm_at;
    }
}

static uint64_t digest_of(const rk_plan *plan) {
    uint64_t digest = sim_mix(sim_mix(plan->checkpoint, plan->cut), sim_bits(&plan->active));
    for (size_t i = 0; i < plan->transfer_count; i++) {
        const rk_transfer *transfer = &plan->transfers[i];
        digest = sim_mix(sim_mix(digest, transfer->kind), sim_mix(transfer->from, transfer->to));
        digest = sim_mix(digest, sim_mix(transfer->first, transfer->end));
    }
    return digest;
}

static void check_plan(const sim_process *leader, const rk_plan *plan) {
    const sim_process *author = plans[plan->epoch].author;
    if (author != leader) {
        uint64_t digest = digest_of(plan);
        if (author) {
            sim_cover("plans of rival leaders");
            SIM_CHECK(digest == plans[plan->epoch].digest,
                      "%s and %s differ on the plan of epoch %" PRIu64, author->name, leader->name,
                      plan->epoch);
        }
        plans[plan->epoch].author = leader;
        plans[plan->epoch].digest = digest;
    }
}

/* A leader counts on these for the whole pod. */
static void check_trainers(const sim_process *process) {
    const rk_member_status *status = &process->data.recovery.status;
    SIM_EACH_TRAINER (trainer, process) {
        SIM_CHECK(!status->has_trainer || trainer->state != SIM_STARTING,
                  "%s says that it has its trainers, but one has yet to call init", process->name);
        SIM_CHECK(!status->ready || trainer->program.loaded ||
                      sim_program_next(&trainer->program).kind == RK_CALL_LOAD,
                  "%s says that it is ready, but a process is in its set-up", process->name);
    }
}

void sim_check_event(const sim_process *process) {
    int64_t training =
        2 * (int64_t)(sim_job.call_count + sim_job.loop_calls + 1) * (sim_job.compute_ms + 300);
    SIM_CHECK(sim_now < sim_truth.calm_at + training + sim_job.rejoin_timeout,
              "%s hangs, long after the last fault", process->name);
    sim_journal_check(&process->data.journal, &process->data.recovery.held);
    check_trainers(process);
    const rk_member *member = process->control.member;
    if (member->leading && member->leadership.plan.epoch != 0 &&
        member->leadership.plan.amendment == 0) {
        check_plan(process, &member->leadership.plan);
    }
}

static void check_stall(const rk_leader_hints *hints) {
    const rk_roster *roster = sim_store_roster();
    if (hints->epoch != roster->epoch || sim_job.scenario == SIM_ROUGH) {
        return;
    }
    for (uint32_t slot = 0; slot < sim_job.workers; slot++) {
        if (rk_slot_set_has(&hints->stalled, slot)) {
            const sim_process *member = sim_process_of(roster->slots[slot].member.incarnation);
            sim_cover("stalled rank named");
            SIM_CHECK(!member->data.recovery.in_flight ||
                          member->data.called_at > sim_now - STALL_TIMEOUTS * sim_job.timeout,
                      "%s is said to stall, but has long been in the call", member->name);
        }
    }
}

static void check_roster_is_as_written(const sim_process *process, const rk_roster *roster) {
    rk_roster both[] = {*roster, *sim_store_revision(roster->revision)};
    rk_buffer bytes[RK_COUNT(both)] = {0};
    for (size_t i = 0; i < RK_COUNT(both); i++) {
        rk_update_encode(&(rk_leader_update){.roster = &both[i]}, sim_now, &bytes[i]);
    }
    SIM_CHECK(bytes[0].length == bytes[1].length &&
                  memcmp(bytes[0].data, bytes[1].data, bytes[0].length) == 0,
              "%s has another roster than was written", process->name);
    rk_buffer_free(&bytes[0]);
    rk_buffer_free(&bytes[1]);
}

void sim_check_view(const sim_process *process, const rk_view *view) {
    const rk_view *old = &process->control.view;
    const rk_roster *stored = sim_store_roster();
    SIM_CHECK(old->roster.revision <= view->roster.revision &&
                  view->roster.revision <= stored->revision,
              "%s has a roster that is older than its last, or was never written", process->name);
    if (view->roster.revision != old->roster.revision) {
        check_roster_is_as_written(process, &view->roster);
    }
    SIM_CHECK(view->incarnation == old->incarnation ||
                  rk_roster_find(stored, old->incarnation) == RK_NO_SLOT,
              "%s restarts its trainer without having been evicted", process->name);
    if (!rk_hints_equal(&view->hints, &old->hints)) {
        check_stall(&view->hints);
    }
    if (view->failure == REKNIT_OK || old->failure != REKNIT_OK || rk_roster_ended(&view->roster)) {
        return;
    }
    if ((process->pod->wrong_setup && strstr(view->reason, "set-up differs")) ||
        strstr(view->reason, "as an understudy")) {
        sim_cover("understudy failed alone");
    } else {
        sim_cover("member gave up alone");
        sim_check_failure(&view->roster, view->reason);
    }
}

void sim_check_pause(const sim_process *process) {
    const sim_data *data = &process->data;
    const rk_recovery *recovery = &data->recovery;
    sim_epoch *epoch = data->epoch;
    if (recovery->held.has_history) {
        bool founder = data->view.roster.slots[recovery->seat].since_epoch == 1 &&
                       sim_job.earlier_job == SIM_NO_JOB;
        SIM_CHECK(data->journal.done > 0 || founder || data->has_been_live,
                  "%s would start the job again from zero", process->name);
        sim_journal *copy = sim_allocate(sizeof *copy);
        *copy = data->journal;
        epoch->reported[recovery->seat] = copy;
        epoch->with_state |=
            sim_live_state_is_here(process) ? sim_bit((uint32_t)recovery->seat) : 0;
    }
    SIM_EACH_TRAINER (trainer, process) {
        SIM_CHECK(!trainer->program.loaded || trainer->called <= data->journal.setup_count ||
                      trainer->repeats_until > 0 || recovery->status.report.has_state,
                  "%s reports no state, though a process has trained with it", process->name);
        if (trainer->repeats_until > 0) {
            sim_cover("loss in a repeated step");
        }
    }
    if (recovery->status.finalized) {
        sim_cover("pause after finalize");
        epoch->after_finalize = true;
    }
    epoch->diverged |= data->cannot_replay && recovery->role == RK_ROLE_ACTIVE;
    epoch->paused |= sim_bit((uint32_t)recovery->seat);
}

void sim_check_live(const sim_process *process) {
    sim_epoch *epoch = process->data.epoch;
    const sim_journal *journal = &process->data.journal;
    SIM_CHECK(!epoch->after_finalize, "%s goes on after finalize has completed", process->name);
    SIM_CHECK(journal->done >= sim_epoch_settled(epoch),
              "%s goes back to call %" PRIu64 " with no rollback", process->name, journal->done);
    for (uint32_t seat = 0; seat < sim_seats(); seat++) {
        SIM_CHECK(!epoch->reported[seat] || epoch->reported[seat]->done <= journal->done,
                  "%s would run a call again whose result seat %" PRIu32 " has", process->name,
                  seat);
    }
    for (uint64_t position = 0; position < journal->done; position++) {
        uint64_t own = journal->entries[position].epoch;
        uint64_t *agreed = &epoch->history[position];
        SIM_CHECK(own == 0 || *agreed == 0 || own == *agreed,
                  "%s has a second history at call %" PRIu64, process->name, position);
        *agreed = RK_MAX(*agreed, own);
    }
    sim_truth.local_part_lost |= sim_judge_losses(epoch).local_part_lost;
    uint32_t replicas =
        sim_replicas_held_by(&process->data.view.roster, (uint32_t)process->data.recovery.slot);
    SIM_CHECK(sim_truth.local_part_lost || (replicas & journal->committed.owners &
                                            epoch->contributors & ~journal->committed.held) == 0,
              "%s goes on without a replica that it should keep", process->name);
}

void sim_check_model(const sim_trainer *trainer) {
    const sim_program *program = &trainer->program;
    SIM_CHECK(sim_truth.inexact ||
                  sim_program_model(program) == sim_job.serial_models[program->rank],
              "%s ends with a model that differs from the serial one", trainer->process->name);
}

void sim_check_end(void) {
    const rk_roster *roster = sim_store_roster();
    if (roster->phase == RK_PHASE_FINISHED) {
        sim_cover(roster->epoch == 1 ? "finished in the first epoch" : "finished after a recovery");
    }
    SIM_CHECK(rk_roster_ended(roster) || (sim_job.scenario == SIM_ROUGH && sim_truth.withheld),
              "every pod has ended, but the job has not");
}
