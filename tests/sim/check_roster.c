#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"
#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/disk.h"
#include "sim/epoch.h"
#include "sim/pod.h"
#include "sim/store.h"

enum {
    WRITES_TO_FORM_AND_FINISH = 3,
    WRITES_PER_NEWCOMER = 3, /* to assign it, to swap, and to let the old member go */
    WRITES_PER_FAULT = 8,
};

static void trace_roster(const rk_roster *roster, const sim_process *writer) {
    char slots[512] = "";
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_slot *seat = &roster->slots[slot];
        const rk_slot *handover_seat = rk_roster_handover_seat(roster, slot);
        if (seat->member.incarnation != 0) {
            rk_text_append(slots, sizeof slots, " %s", seat->member.pod);
        } else {
            rk_text_append(slots, sizeof slots, " (%s)",
                           seat->dropped ? "dropped" : rk_loss_name(seat->last_loss));
        }
        if (handover_seat->member.incarnation != 0) {
            rk_text_append(slots, sizeof slots, "%c%s", handover_seat->retiring ? '>' : '<',
                           handover_seat->member.pod);
        }
    }
    sim_print(writer->name,
              "WRITES revision %" PRIu64 ", epoch %" PRIu64 ", generation %" PRIu64 ", %s%s:%s %s",
              roster->revision, roster->epoch, roster->rollback.generation,
              rk_phase_name(roster->phase), roster->minority ? ", minority" : "", slots,
              roster->reason);
}

static const sim_process *holder_of(const rk_roster *roster, uint32_t seat) {
    return sim_process_of(roster->slots[seat].member.incarnation);
}

static void check_hold(const rk_roster *old, const char *change) {
    const sim_epoch *epoch = sim_epoch_of(old);
    SIM_CHECK(epoch->held == epoch->contributors, "%s, but the ring does not hold", change);
    sim_cover(change);
}

/* Whether a member that stays has the checkpoint, with this slot's part if the job needs that. */
static bool is_kept_by_another(const rk_roster *next, uint32_t slot, const sim_checkpoint *own) {
    uint32_t needed = sim_elastic() ? 0 : own->owners & sim_bit(slot);
    for (uint32_t seat = 0; seat < rk_roster_seats(next); seat++) {
        const sim_process *member = holder_of(next, seat);
        if (member && member->data.journal.done + 1 >= own->end &&
            ((member->data.journal.committed.held | member->data.journal.staged.held) & needed) ==
                needed) {
            return true;
        }
    }
    return false;
}

static void check_leaving(const rk_roster *old, const rk_roster *next, uint32_t slot) {
    const sim_process *member = holder_of(old, slot);
    const sim_journal *journal = &member->data.journal;
    if (old->phase == RK_PHASE_PAUSED) {
        sim_cover("left a paused ring");
        SIM_CHECK(!member->data.recovery.held.has_history ||
                      journal->done <= journal->committed.end || journal->staged.end != 0,
                  "%s leaves between checkpoints", member->name);
    } else {
        check_hold(old, "left at a checkpoint");
    }
    SIM_CHECK(member->pod->warning.terminating, "%s leaves without a deadline", member->name);
    SIM_CHECK(!member->data.recovery.held.has_history ||
                  is_kept_by_another(next, slot, &journal->committed) ||
                  sim_disk_newest().position >= journal->committed.end || sim_truth.disk_damaged,
              "%s leaves with the only copy of some state", member->name);
}

/* A member whose dials are refused may be behind a firewall. With no disk to fall back on, it is
 * waited for as long as its pod is listed and the job's fate hangs on it. */
static void check_refused(const rk_roster *old, const rk_roster *next, uint32_t slot) {
    const sim_process *member = holder_of(old, slot);
    const sim_pod *pod = member->pod;
    if (sim_job.has_disk || member->impaired || pod->warning.ever || pod->created_at > 0 ||
        !member->data.recovery.held.has_history ||
        member->data.recovery.generation != old->rollback.generation ||
        sim_judge_losses(sim_epoch_of(old)).local_part_lost) {
        return;
    }
    SIM_CHECK(is_kept_by_another(next, slot, &member->data.journal.committed),
              "%s is evicted for a refused dial, with the only copy of some state", member->name);
}

static void check_eviction(const rk_roster *old, const rk_roster *next, uint32_t seat) {
    const sim_process *member = holder_of(old, seat);
    rk_loss loss = next->slots[seat].last_loss;
    bool trains = seat < old->slot_count;
    char path[32];
    snprintf(path, sizeof path, "lost: %s", rk_loss_name(loss));
    sim_cover(path);
    if (old->minority != 0 && loss == RK_LOSS_SILENT) {
        sim_cover("eviction by a minority");
    }
    SIM_CHECK(member, "seat %" PRIu32 " changed its incarnation before it was evicted", seat);
    if (trains && loss == RK_LOSS_PREEMPTED) {
        check_leaving(old, next, seat);
    } else if (trains) {
        sim_truth.unplanned_loss = true;
        SIM_CHECK(sim_job.scenario == SIM_ROUGH || member->impaired || sim_truth.network_outage,
                  "%s is evicted, though alive and well connected", member->name);
        if (loss == RK_LOSS_CLOSED) {
            check_refused(old, next, seat);
        }
    } else if (old->slots[seat].retiring && loss != RK_LOSS_PREEMPTED) {
        sim_truth.unplanned_loss = true;
        sim_cover("retiring member lost");
    }
}

static void check_admission(const rk_roster *next, uint32_t seat) {
    const sim_process *member = holder_of(next, seat);
    SIM_CHECK(next->slots[seat].since_epoch == next->epoch + (next->amendment > 0),
              "a newcomer passes for a survivor");
    SIM_CHECK(member, "seat %" PRIu32 " goes to an incarnation that has ended", seat);
    SIM_CHECK(strcmp(next->environment, sim_environment(member->pod->wrong_environment)) == 0,
              "%s is seated with the wrong environment", member->name);
    if (seat < next->slot_count && next->slots[seat].last_loss == RK_LOSS_CRASHED &&
        rk_roster_handover_seat(next, seat)->since_epoch > 0 &&
        rk_roster_handover_seat(next, seat)->retiring) {
        sim_cover("crashing member passes its state on");
    } else if (seat >= next->slot_count) {
        sim_cover("understudy assigned");
        SIM_CHECK(member->failed_setups < 3, "%s is assigned again and again", member->name);
    } else if (rk_notice_given(&member->pod->warning.notice) && !member->pod->warning.terminating) {
        sim_cover("tainted pod fills a slot");
    } else if (next->epoch > 1 && member->pod->created_at == 0 && !member->impaired) {
        sim_cover("extra pod seated");
    }
}

/* An understudy has taken its slot. */
static void check_promotion(const rk_roster *old, const rk_roster *next, uint32_t slot) {
    const sim_process *holder = holder_of(old, slot);
    SIM_CHECK(!rk_roster_handover_seat(old, slot)->retiring, "a retiring member trains again");
    if (old->slots[slot].dropped) {
        check_hold(old, "ring grew");
    } else if (rk_roster_handover_seat(next, slot)->retiring &&
               next->slots[slot].last_loss == RK_LOSS_NONE) {
        check_hold(old, "handed over");
        SIM_CHECK(holder->pod->warning.ever, "%s retires without a notice", holder->name);
        if (!holder_of(next, slot)->control.status.ready) {
            sim_cover("handed over at the last chance");
        }
    } else {
        sim_cover("understudy fills an empty slot");
    }
}

/* Returns whether the seat has changed. */
static bool check_seat(const rk_roster *old, const rk_roster *next, uint32_t seat) {
    uint64_t before = old->slot_count ? old->slots[seat].member.incarnation : 0;
    uint64_t after = next->slots[seat].member.incarnation;
    SIM_CHECK(after == 0 || rk_roster_find(next, after) == (int)seat, "a member has two seats");
    if (before == after) {
        return false;
    }
    if (before != 0 && rk_roster_find(next, before) == RK_NO_SLOT) {
        check_eviction(old, next, seat);
    }
    int came_from = rk_roster_find(old, after);
    if (after != 0 && came_from == RK_NO_SLOT) {
        check_admission(next, seat);
    } else if (after != 0) {
        SIM_CHECK((uint32_t)came_from % next->slot_count == seat % next->slot_count,
                  "a member changes its rank");
        if (seat < next->slot_count) {
            check_promotion(old, next, seat);
        }
    }
    return true;
}

static void check_size(const rk_roster *old, const rk_roster *next) {
    uint32_t seated = rk_roster_seated(next);
    uint32_t dropped = 0;
    for (uint32_t slot = 0; slot < next->slot_count; slot++) {
        dropped += next->slots[slot].dropped;
        if (next->slots[slot].dropped && !old->slots[slot].dropped) {
            sim_cover(old->epoch == 0 ? "ring started small" : "ring shrank");
            sim_truth.inexact = true;
        }
    }
    SIM_CHECK(dropped <= sim_job.workers - sim_job.min_workers, "a job shrinks below its minimum");
    SIM_CHECK(next->phase != RK_PHASE_RUNNING || seated + dropped == sim_job.workers,
              "a job runs with an empty slot");
    if (sim_elastic() && next->phase == RK_PHASE_RUNNING && old->phase == RK_PHASE_PAUSED &&
        rk_roster_seated(old) < sim_job.min_workers) {
        sim_cover("refilled from below the minimum");
    }
}

static bool has_lost_an_understudy(const rk_roster *old, const rk_roster *next) {
    for (uint32_t seat = old->slot_count; seat < rk_roster_seats(old); seat++) {
        if (old->slots[seat].member.incarnation != 0 && !old->slots[seat].retiring &&
            next->slots[seat].member.incarnation == 0) {
            return true;
        }
    }
    return false;
}

static void check_seats(const rk_roster *old, const rk_roster *next) {
    bool changed = false;
    for (uint32_t seat = 0; seat < rk_roster_seats(next); seat++) {
        changed |= check_seat(old, next, seat);
    }
    if (next->amendment > old->amendment) {
        sim_epoch_amend(old, next);
    }
    SIM_CHECK(sim_job.scenario != SIM_PLANNED || sim_job.live_state || sim_truth.notices > 1 ||
                  sim_truth.unplanned_loss || next->epoch == old->epoch ||
                  next->disturbed_epoch == next->epoch || has_lost_an_understudy(old, next),
              "the ring is interrupted only for an understudy to come, or a retiring member to go");
    SIM_CHECK(!changed || next->epoch > old->epoch || next->amendment > old->amendment ||
                  rk_roster_ended(next),
              "the seats change within an epoch");
    if (!changed && next->epoch > old->epoch) {
        sim_cover(sim_epoch_of(old)->held ? "hold ended with no change" : "epoch with no change");
    }
}

static void check_leader(const rk_roster *old, const rk_roster *next, const sim_process *writer) {
    bool new_leader = old->leader.incarnation != next->leader.incarnation;
    if (new_leader && old->epoch > 0) {
        sim_cover(strcmp(next->leader.pod, writer->name) == 0 ? "take-over"
                                                              : "leader stepped down");
        if (rk_roster_find(next, next->leader.incarnation) == RK_NO_SLOT) {
            sim_cover("leader without a slot");
        }
    }
    if (next->minority != 0 && old->minority == 0) {
        sim_cover("minority leader");
    }
    bool figures = next->step != old->step || next->spares != old->spares ||
                   strcmp(next->stalled.text, old->stalled.text) != 0;
    /* One fault may end many pods, and the leader hears of them one by one. */
    bool further_loss = old->phase == RK_PHASE_PAUSED && next->phase == RK_PHASE_PAUSED &&
                        rk_roster_seated(next) < rk_roster_seated(old);
    sim_truth.writes += new_leader || (!further_loss && (!figures || next->epoch != old->epoch));
    uint32_t most =
        WRITES_TO_FORM_AND_FINISH + WRITES_PER_FAULT * sim_truth.faults +
        WRITES_PER_NEWCOMER * (sim_job.workers - sim_job.min_workers + sim_truth.notices);
    SIM_CHECK(sim_job.scenario == SIM_ROUGH || sim_truth.network_outage || sim_truth.writes <= most,
              "%" PRIu32 " writes for %" PRIu32 " faults", sim_truth.writes, sim_truth.faults);
}

void sim_check_write(const rk_roster *old, const rk_roster *next, const sim_process *writer) {
    if (sim_tracing) {
        trace_roster(next, writer);
    }
    bool fails_late = old->phase == RK_PHASE_FINISHED && next->phase == RK_PHASE_FINISHED &&
                      old->failure == REKNIT_OK &&
                      writer->data.recovery.status.failed_after_finalize;
    SIM_CHECK(!rk_roster_ended(old) || fails_late, "the roster changes after the job's end");
    SIM_CHECK(next->revision == old->revision + 1 && next->epoch >= old->epoch,
              "the roster goes backwards");
    SIM_CHECK(next->epoch < SIM_MAX_EPOCHS, "the epochs never end");
    SIM_CHECK(next->slot_count == sim_job.workers, "the roster has the wrong size");
    check_leader(old, next, writer);
    check_seats(old, next);
    check_size(old, next);
    sim_check_rollback(old, next);
    if (next->phase == RK_PHASE_FINISHED) {
        SIM_CHECK(sim_truth.finalized, "the job is Finished before every rank has called finalize");
    } else if (next->phase == RK_PHASE_FAILED) {
        sim_check_failure(next, next->reason);
    }
}

bool sim_a_spare_waits(void) {
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        const sim_pod *pod = &sim_cluster.pods[i];
        if (pod->process && !pod->warning.ever && !pod->process->data.epoch &&
            pod->process->data.recovery.status.has_trainer) {
            return true;
        }
    }
    return false;
}

static bool handover_is_pending(const sim_epoch *epoch) {
    bool wanted = epoch->dropped != 0;
    for (uint32_t slot = 0; slot < sim_job.workers; slot++) {
        const sim_process *member = epoch->members[slot];
        wanted |= member && rk_notice_given(&member->pod->warning.notice);
    }
    return epoch->seated != epoch->contributors || (wanted && sim_a_spare_waits());
}

static bool a_swap_is_due(const sim_epoch *epoch) {
    for (uint32_t slot = 0; slot < sim_job.workers; slot++) {
        const sim_process *understudy = epoch->members[sim_job.workers + slot];
        const sim_process *holder = epoch->members[slot];
        if (understudy && understudy->data.recovery.status.ready &&
            !understudy->pod->warning.ever &&
            (!holder || rk_notice_given(&holder->pod->warning.notice))) {
            return true;
        }
    }
    return false;
}

void sim_check_handover_seats(sim_epoch *epoch, rk_call_kind kind) {
    if (sim_job.scenario != SIM_PLANNED) {
        return;
    }
    if (kind != RK_CALL_ALLREDUCE || !handover_is_pending(epoch)) {
        epoch->handover_idle_at = sim_now;
    }
    if (!a_swap_is_due(epoch)) {
        epoch->swap_due_at = INT64_MAX;
    } else {
        epoch->swap_due_at = RK_MIN(epoch->swap_due_at, sim_now);
    }
    SIM_CHECK(sim_now - 2 * sim_job.timeout - 3 * sim_job.compute_ms < epoch->swap_due_at,
              "the ring trains on, though an understudy is ready");
    int64_t ample = 4 * sim_job.timeout + (SIM_MAX_SETUP + 3) * sim_job.compute_ms;
    SIM_CHECK(sim_now < epoch->handover_idle_at + ample,
              "the ring trains on, and keeps a spare or a retiring member waiting");
}

void sim_check_deadline(const sim_pod *pod) {
    const rk_roster *roster = sim_store_roster();
    int seat =
        pod->process ? rk_roster_find(roster, pod->process->control.view.incarnation) : RK_NO_SLOT;
    if (seat != RK_NO_SLOT && !rk_roster_ended(roster)) {
        sim_cover("killed at its deadline");
        SIM_CHECK(!sim_truth.ample_notice || sim_truth.notices > 1,
                  "%s has not left, though it had ample notice", pod->process->name);
    }
}
