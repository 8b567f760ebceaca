#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/disk.h"
#include "sim/epoch.h"
#include "sim/live_state.h"
#include "sim/pod.h"
#include "sim/store.h"

static uint32_t parts_of(const sim_journal *journal, uint64_t checkpoint) {
    if (journal->committed.end == checkpoint) {
        return journal->committed.held;
    }
    return journal->staged.end == checkpoint ? journal->staged.held : 0;
}

static bool is_boundary(const sim_journal *journal) {
    return sim_job.live_state && journal->committed.end > 0;
}

sim_losses sim_judge_losses(const sim_epoch *epoch) {
    if (epoch->paused != epoch->seated) {
        return (sim_losses){0};
    }
    const sim_journal *furthest = NULL;
    uint32_t with_state = 0;
    for (uint32_t seat = 0; seat < sim_seats(); seat++) {
        const sim_journal *journal = epoch->reported[seat];
        furthest = journal && (!furthest || journal->done > furthest->done) ? journal : furthest;
        with_state |= journal ? sim_bit(seat) : 0;
    }
    if (!furthest) {
        return (sim_losses){.state_lost = true};
    }
    uint32_t parts = 0;
    bool has_donor = false;
    bool has_lender = false;
    const sim_checkpoint *image = NULL;
    for (uint32_t seat = 0; seat < sim_seats(); seat++) {
        const sim_journal *journal = epoch->reported[seat];
        if (journal) {
            parts |= parts_of(journal, furthest->committed.end);
            has_donor |= journal->done == furthest->done && sim_journal_can_replay(journal);
            bool trains = seat < sim_job.workers;
            has_lender |=
                epoch->with_state & sim_bit(seat) && (trains || journal->done == furthest->done);
            if (trains && journal->image.end > (image ? image->end : 0)) {
                image = &journal->image;
            }
        }
    }
    uint32_t needed = sim_all_slots() & ~epoch->dropped;
    return (sim_losses){.furthest = furthest,
                        .local_part_lost = (furthest->committed.owners & needed & ~parts) != 0,
                        .results_lost = (needed & ~with_state) != 0 && !has_donor,
                        .diverged = epoch->diverged,
                        .trainers_lost = is_boundary(furthest) && !has_lender,
                        .image = image,
                        .only_retired = (with_state & sim_all_slots()) == 0};
}

static bool needs_rollback(sim_losses losses) {
    return losses.results_lost || losses.diverged || losses.only_retired || losses.trainers_lost;
}

static bool lacks_image(sim_losses losses) {
    return needs_rollback(losses) && is_boundary(losses.furthest) && !losses.image;
}

static bool is_beyond_memory(sim_losses losses) {
    return losses.state_lost || lacks_image(losses) || (losses.local_part_lost && !sim_elastic());
}

static void check_first_generation(const rk_roster *first) {
    const rk_rollback *start = &first->rollback;
    const char *saved = sim_environment(sim_job.earlier_job == SIM_OTHER_MODEL);
    SIM_CHECK(start->from_disk == (sim_job.earlier_job != SIM_NO_JOB),
              "a job starts from zero, though checkpoint-dir has a checkpoint");
    SIM_CHECK(!start->from_disk || strcmp(first->environment, saved) == 0,
              "a job trains from another's checkpoint");
}

static void check_rollback_in_memory(const rk_rollback *rollback, sim_losses losses) {
    if (rollback->new_setup) {
        sim_cover(losses.diverged ? "set-up run again" : "second set-up interrupted");
    }
    SIM_CHECK(needs_rollback(losses) || (rollback->new_setup && sim_job.resume_calls > 0),
              "the job rolls back, though a replay would do");
    bool to_image = is_boundary(losses.furthest);
    const sim_checkpoint *newest = to_image ? losses.image : &losses.furthest->committed;
    uint64_t step = newest && newest->end > 0 ? newest->step : rollback->inherited.step;
    SIM_CHECK(newest && rollback->to.position == newest->end && rollback->to.step == step,
              "a rollback does not name the newest checkpoint");
    sim_cover(to_image              ? "rollback to an image"
              : losses.diverged     ? "rollback for a trainer"
              : losses.results_lost ? "rollback for a newcomer"
                                    : "rollback to a retiring member");
}

void sim_check_rollback(const rk_roster *old, const rk_roster *next) {
    const rk_rollback *rollback = &next->rollback;
    if (old->epoch == 0 && next->epoch > 0) {
        check_first_generation(next);
    }
    if (rollback->generation == old->rollback.generation) {
        return;
    }
    SIM_CHECK(rollback->generation > old->rollback.generation &&
                  rollback->generation > rollback->to.generation &&
                  rollback->epoch == next->epoch && next->epoch > old->epoch,
              "a generation does not follow those before it");
    if (old->epoch == 0) {
        return;
    }
    bool again = rollback->to.position == old->rollback.to.position;
    sim_truth.rollbacks =
        rollback->to.position > sim_truth.rolled_back_to ? 1 : sim_truth.rollbacks + 1;
    sim_truth.rolled_back_to = RK_MAX(sim_truth.rolled_back_to, rollback->to.position);
    SIM_CHECK(sim_truth.rollbacks <= 8, "the job rolls back without end, and gets no further");
    sim_losses losses = sim_judge_losses(sim_epoch_of(old));
    sim_truth.rollbacks_for_divergence =
        (again ? sim_truth.rollbacks_for_divergence : 0) +
        (!rollback->from_disk && strstr(next->reason, "replay differs") &&
         sim_job.results_kept == SIM_MAX_CALLS);
    SIM_CHECK(sim_truth.rollbacks_for_divergence <= 2,
              "a replay that differs is tried again and again");
    if (strstr(next->reason, "saved step")) {
        SIM_CHECK(sim_truth.refused_in_generation == old->rollback.generation &&
                      rollback->from_disk,
                  "a saved step that cannot be repeated is loaded again from memory");
        SIM_CHECK(!again, "a job returns to a saved step that it cannot repeat");
        sim_cover("saved step passed over");
    } else if (rollback->from_disk) {
        SIM_CHECK(is_beyond_memory(losses), "the job goes back to disk, though memory would do");
        sim_cover(losses.state_lost ? "rollback from disk" : "rollback for a local part");
    } else {
        check_rollback_in_memory(rollback, losses);
    }
    SIM_CHECK(sim_job.scenario != SIM_PLANNED || sim_truth.unplanned_loss ||
                  rollback->to.position >= sim_epoch_settled(sim_epoch_of(old)),
              "steps are lost, though every member left in good time");
}

static bool has_trainer(const sim_process *process) {
    return process && !process->dead && process->data.recovery.status.has_trainer;
}

/* A retiring member that a paused ring still needs cannot train again. */
static uint32_t fit_to_train(void) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        const sim_pod *pod = &sim_cluster.pods[i];
        count += has_trainer(pod->process) && !pod->warning.terminating &&
                 !pod->wrong_environment && !pod->wrong_setup && pod->unlisted_at == INT64_MAX &&
                 pod->process->data.recovery.role != RK_ROLE_RETIRING;
    }
    return count;
}

/* Whether the reason names a slot that truly has no trainer, and that the job cannot do without. */
static bool names_the_missing(const rk_roster *roster, const char *reason) {
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        uint64_t incarnation = roster->slots[slot].member.incarnation;
        char name[24];
        snprintf(name, sizeof name, "slot %" PRIu32 " ", slot);
        bool missing = incarnation != 0 ? !has_trainer(sim_process_of(incarnation))
                                        : fit_to_train() < sim_job.min_workers;
        const rk_slot *handover_seat = rk_roster_handover_seat(roster, slot);
        missing |= handover_seat->retiring &&
                   !has_trainer(sim_process_of(handover_seat->member.incarnation));
        if (missing && strstr(reason, name)) {
            return true;
        }
    }
    return strstr(reason, "the leader, ") != NULL; /* all that a follower can know */
}

/* Members that vanished in silence could as well be cut off, so the job waits for them. */
static bool can_go_on(void) {
    const rk_roster *roster = sim_store_roster();
    bool has_state = false;
    uint32_t needed = 0;
    uint32_t held = 0;
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        const sim_process *member = sim_process_of(roster->slots[seat].member.incarnation);
        if (member && !member->dead && member->data.recovery.held.has_history) {
            const sim_journal *journal = &member->data.journal;
            has_state |= !is_boundary(journal) || sim_live_state_is_here(member);
            needed |= sim_elastic() ? 0 : journal->committed.owners;
            held |= journal->committed.held;
        }
    }
    return (has_state && (needed & ~held) == 0) || roster->epoch == 0 ||
           sim_disk_newest().position > 0;
}

static bool trains_with_wrong_setup(const rk_roster *roster) {
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const sim_process *member = sim_process_of(roster->slots[slot].member.incarnation);
        if (member && member->pod->wrong_setup) {
            return true;
        }
    }
    return false;
}

void sim_check_failure(const rk_roster *roster, const char *reason) {
    bool long_disturbed = sim_truth.disturbed_ms > sim_job.rejoin_timeout;
    sim_truth.withheld |= !can_go_on();
    sim_losses losses = sim_judge_losses(sim_epoch_of(roster));
    bool lost = is_beyond_memory(losses) && (!sim_job.has_disk || sim_truth.disk_was_empty);
    const struct {
        const char *words;
        const char *path;
        bool is_true;
    } causes[] = {
        {"8 times has not helped", "failed: rollbacks make no progress", sim_truth.rollbacks >= 8},
        {"no checkpoint before it", "failed: nothing on disk", sim_truth.refused_in_generation > 0},
        {"recover from", "failed: no image", lost && lacks_image(losses)},
        {"in another pod", "failed: crashes in two pods", sim_truth.crash_loops >= 2},
        {"containers of this pod", "failed: crashes in one pod", sim_truth.crash_loops >= 3},
        {"lost its worker 8 times", "failed: a slot keeps losing its pod",
         sim_truth.pods_killed_by_step + sim_truth.faults + sim_cluster.failed_pods >= 8},
        {"has no checkpoint", "failed: nothing on disk", lost && sim_job.has_disk},
        {"had the job's state", "failed: state lost", lost && losses.state_lost},
        {"local checkpoint", "failed: local part lost", lost && losses.local_part_lost},
        {"is damaged", "failed: disk damaged", sim_truth.disk_damaged},
        {"or gone", "failed: disk damaged", sim_truth.disk_pruned},
        {"has not helped", "failed: replays diverge", sim_truth.divergences > 2},
        {"start afresh", "failed: another job's disk", sim_job.earlier_job > SIM_SAME_JOB},
        {"set-up differs", "failed: set-up differs", trains_with_wrong_setup(roster)},
        {"the ranks disagree", "failed: ranks disagree", sim_truth.wrong_program},
        {"environments differ", "failed: environments differ",
         sim_truth.wrong_environment && roster->epoch == 0},
        {"start afresh", "failed: environments differ", sim_truth.wrong_environment},
        {"rejoin-timeout", "failed: timeout",
         long_disturbed || (sim_truth.withheld && names_the_missing(roster, reason))},
        /* Another pod took the place of a withheld one just too late. */
        {"kept failing", "failed: timeout", sim_truth.withheld && sim_now < sim_truth.calm_at},
    };
    /* A crash, which is mild, may end the last trainer that has live state. */
    bool by_crashes = sim_job.scenario == SIM_MILD && sim_job.live_state &&
                      (lost || sim_truth.refused_in_generation > 0);
    SIM_CHECK(sim_job.scenario == SIM_ROUGH || by_crashes, "a job fails in a mild scenario: %s",
              reason);
    for (size_t i = 0; i < RK_COUNT(causes); i++) {
        if (strstr(reason, causes[i].words) && causes[i].is_true) {
            sim_cover(causes[i].path);
            return;
        }
    }
    sim_violation("a job fails for a reason that is not true: %s", reason);
}
