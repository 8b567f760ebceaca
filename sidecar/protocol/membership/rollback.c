/* What follows when a replay will not do: a rollback in memory, one from disk, or failure. */
#include <inttypes.h>

#include "base/text.h"
#include "protocol/fingerprint.h"
#include "protocol/membership/decision.h"

/* Rollbacks that get no further. A replay that differs is the program's fault, and will not mend.
 * Any other cause may be bad luck, for a while. */
enum {
    MOST_FOR_DIVERGENCE = 2,
    MOST_ROLLBACKS = 8
};

/* NULL while the answer is awaited, or if the job has been ended for it. */
static const rk_disk_scan *scan_disk(rk_member *member, const rk_rollback *last) {
    const rk_roster *roster = &member->view.roster;
    rk_scan_request *request = &member->scan;
    bool is_ours = request->epoch == roster->epoch &&
                   request->first_revision == member->leadership.first_revision;
    if (request->state == RK_SCAN_NONE || (request->state == RK_SCAN_ANSWERED && !is_ours)) {
        request->state = RK_SCAN_ASKED;
        request->epoch = roster->epoch;
        request->first_revision = member->leadership.first_revision;
        member->actions.scan_disk(member->actions.context, last);
    }
    if (request->state != RK_SCAN_ANSWERED) {
        return NULL;
    }
    if (request->status != REKNIT_OK) {
        rk_end_job(member, REKNIT_FAILED, request->error.text);
        return NULL;
    }
    return &request->found;
}

/* Another job's checkpoint is neither trained from nor written over. Whether the number of workers
 * may differ is for the trainer to say, when it loads. */
static bool fits_this_job(rk_member *member, const rk_disk_scan *scan) {
    const rk_roster *next = &member->proposal;
    rk_error error;
    if (rk_fingerprint_resume(scan->environment, next->environment, &error) == REKNIT_OK) {
        return true;
    }
    rk_text_append(error.text, sizeof error.text, ". To start afresh, use an empty directory");
    return !rk_end_job(member, REKNIT_MISMATCH, error.text);
}

/* Those in hand-over seats come back as spares, but for one whose memory the rollback may need. */
static void begin_generation(rk_member *member, rk_rollback rollback, const char *reason) {
    rk_roster *next = &member->proposal;
    rollback.generation = RK_MAX(rollback.generation, next->rollback.generation) + 1;
    rollback.epoch = next->epoch + 1;
    next->rollback = rollback;
    next->step = rollback.to.step;
    rk_text_copy(next->reason, sizeof next->reason, reason);
    for (uint32_t seat = next->slot_count; seat < rk_roster_seats(next); seat++) {
        if (next->slots[seat].member.incarnation != 0 &&
            (rollback.from_disk || !next->slots[seat].retiring)) {
            rk_evict(member, seat, RK_LOSS_DISMISSED);
        }
    }
}

/* Only the job's own checkpoint brings its set-up results back, so that a new job's settings count.
 * A job that is yet to begin has made none, even if it has an earlier one's identity. */
static rk_rollback to_disk(const rk_rollback *last, const rk_disk_scan *scan) {
    rk_rollback rollback = {.generation = scan->last_generation,
                            .from_disk = scan->newest.position > 0,
                            .to = scan->newest,
                            .inherited = last->inherited};
    if (!scan->of_this_job || last->generation == 0 ||
        scan->newest.generation <= last->inherited.generation) {
        rollback.inherited = scan->newest;
        rollback.to = (rk_saved_id){.step = scan->newest.step};
    }
    return rollback;
}

bool rk_begin_history(rk_member *member) {
    if (!member->proposal.policy.has_checkpoint_dir) {
        return true;
    }
    const rk_disk_scan *scan = scan_disk(member, &member->view.roster.rollback);
    if (!scan || (scan->newest.position > 0 && !fits_this_job(member, scan))) {
        return false;
    }
    rk_rollback start = to_disk(&member->proposal.rollback, scan);
    begin_generation(member, start, start.from_disk ? "an earlier job left a checkpoint" : "");
    return true;
}

static bool fail(rk_member *member, const char *why, const char *sequel) {
    rk_error reason;
    rk_error_set(&reason, "%s, %s", why, sequel);
    return rk_end_job(member, REKNIT_FAILED, reason.text);
}

static bool give_up_rolling_back(rk_member *member, reknit_status failure, const char *why,
                                 uint32_t times) {
    rk_error reason;
    rk_error_set(&reason, "%s. Rolling back %" PRIu32 " times has not helped", why, times);
    return rk_end_job(member, failure, reason.text);
}

/* A job that keeps returning to one checkpoint, or to older ones in between, does so ever later,
 * and then fails. */
static bool roll_back(rk_member *member, rk_rollback rollback, const char *why) {
    const rk_rollback *last = &member->view.roster.rollback;
    bool got_further =
        rollback.to.position > last->furthest || rollback.furthest_step > last->furthest_step;
    uint32_t earlier = got_further ? 0 : last->count;
    if (earlier >= MOST_ROLLBACKS) {
        return give_up_rolling_back(member, REKNIT_FAILED, why, earlier);
    }
    if (!rk_member_due(member, member->leadership.planned_at + rk_backoff_ms(member, earlier))) {
        return false;
    }
    rollback.count = earlier + 1;
    rollback.furthest = RK_MAX(rollback.to.position, last->furthest);
    rollback.furthest_step = RK_MAX(rollback.furthest_step, last->furthest_step);
    begin_generation(member, rollback, why);
    return true;
}

static const rk_peer *find_diverged(const rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        if (peer && peer->last.status.diverged && peer->last.status.epoch == roster->epoch) {
            return peer;
        }
    }
    return NULL;
}

static bool any_found_no_lender(const rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        if (peer && peer->last.status.found_no_lender && peer->last.status.epoch == roster->epoch) {
            return true;
        }
    }
    return false;
}

/* A member that has diverged knows more of the cause than the plan does. */
static const char *why_no_plan(const rk_member *member) {
    const rk_peer *diverged = find_diverged(member);
    return diverged ? diverged->last.status.reason : member->leadership.plan_error.text;
}

static bool lacks_image(const rk_member *member) {
    return member->leadership.plan.boundary && member->leadership.plan.checkpoint == 0;
}

/* An unchanged script resumes from its own files, as it would under its launcher. On its own
 * backend it shows no steps, and each time has cost a pod. A replay that differs would again. */
static bool start_over_or_fail(rk_member *member, const char *why, const char *sequel) {
    const rk_rollback from_nothing = {.from_disk = true, .furthest_step = member->proposal.step};
    if (!member->view.roster.may_start_over || (lacks_image(member) && find_diverged(member))) {
        return fail(member, why, sequel);
    }
    if (member->view.roster.phase != RK_PHASE_RUNNING) {
        return false;
    }
    if (lacks_image(member) || from_nothing.furthest_step > 0) {
        return roll_back(member, from_nothing, why);
    }
    begin_generation(member, from_nothing, why);
    return true;
}

static bool roll_back_from_disk(rk_member *member) {
    const char *why =
        lacks_image(member) ? why_no_plan(member) : member->leadership.plan_error.text;
    if (!member->view.roster.policy.has_checkpoint_dir) {
        return start_over_or_fail(
            member, why,
            "so nothing is left to recover from. A checkpoint-dir guards against this");
    }
    const rk_disk_scan *scan = member->view.roster.phase == RK_PHASE_RUNNING
                                   ? scan_disk(member, &member->view.roster.rollback)
                                   : NULL;
    if (scan && scan->newest.position == 0) {
        return start_over_or_fail(member, why,
                                  "and checkpoint-dir has no checkpoint to recover from");
    }
    if (!scan || !fits_this_job(member, scan)) {
        return false;
    }
    return roll_back(member, to_disk(&member->proposal.rollback, scan), why);
}

static bool is_checkpoint_refused(const rk_member *member) {
    const rk_peer *diverged = find_diverged(member);
    return diverged && diverged->last.status.refuses_checkpoint;
}

/* A scan passes over whatever lies beyond the checkpoint that the job last returned to. A later one
 * that is refused may be on disk, and is then refused once more. */
static bool roll_back_further(rk_member *member) {
    rk_rollback last = member->view.roster.rollback;
    if (find_diverged(member)->last.status.report.checkpoint <= last.to.position) {
        (last.to.position > 0 ? &last.to : &last.inherited)->position--;
    }
    const rk_disk_scan *scan =
        member->view.roster.phase == RK_PHASE_RUNNING ? scan_disk(member, &last) : NULL;
    if (scan && scan->newest.position == 0) {
        return fail(member, why_no_plan(member), "and checkpoint-dir has no checkpoint before it");
    }
    return scan && fits_this_job(member, scan) &&
           roll_back(member, to_disk(&member->proposal.rollback, scan), why_no_plan(member));
}

static bool lacks_results(const rk_peer *peer) {
    const rk_journal_state *held = &peer->last.status.report;
    return held->oldest_result > rk_resume_position(held);
}

/* The roster's figure may be that of a checkpoint that was lost with its only holder. */
static uint64_t step_to_return_to(const rk_member *member) {
    const rk_plan *plan = &member->leadership.plan;
    uint64_t step = 0;
    for (uint32_t seat = 0; seat < rk_roster_seats(&member->view.roster); seat++) {
        const rk_peer *peer = member->peers.seats[seat];
        if (peer && peer->last.status.has_history) {
            const rk_journal_state *held = &peer->last.status.report;
            uint64_t of_image = held->image == plan->checkpoint ? held->image_step : 0;
            step = RK_MAX(step, plan->boundary ? of_image : peer->last.progress.step);
        }
    }
    return step;
}

static bool roll_back_in_memory(rk_member *member) {
    const rk_rollback *last = &member->view.roster.rollback;
    const rk_peer *diverged = find_diverged(member);
    const char *why = why_no_plan(member);
    rk_rollback rollback = {
        .to = {.position = member->leadership.plan.checkpoint, .step = step_to_return_to(member)},
        .new_setup = member->leadership.plan.new_setup,
        .inherited = last->inherited};
    if (last->to.position == rollback.to.position) {
        rollback.repeats = last->repeats;
    }
    if (diverged && !lacks_results(diverged) && rollback.repeats >= MOST_FOR_DIVERGENCE) {
        return give_up_rolling_back(member, REKNIT_MISMATCH, why, rollback.repeats);
    }
    rollback.repeats += diverged != NULL;
    return roll_back(member, rollback, why);
}

/* Some members have long been reading the checkpoint from disk, and the others could send it all.
 */
static bool may_bypass_slow_disks(rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    const rk_slot_set *needed = NULL;
    rk_slot_set held = {0};
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        if (peer && rk_in_touch(member, peer) && peer->last.status.synced_epoch == roster->epoch) {
            needed = &peer->last.status.local_owners;
            rk_slot_set_unite(&held, &peer->last.status.local_held);
        }
    }
    return needed && rk_slot_set_equal(needed, &held) && member->leadership.plan.checkpoint > 0 &&
           rk_member_due(member, member->leadership.planned_at +
                                     RK_STALL_TIMEOUTS * rk_member_timeout(member));
}

bool rk_roll_back_or_fail(rk_member *member) {
    const rk_leadership *leadership = &member->leadership;
    bool whole = member->view.roster.phase == RK_PHASE_RUNNING;
    if (member->view.roster.epoch == 0 || leadership->planned_epoch != member->view.roster.epoch) {
        return false;
    }
    switch (leadership->plan_outcome) {
    case RK_PLAN_MADE:
        /* A pause that cut the reading short could lose local parts, and go to disk again. */
        if (leadership->plan.from_disk && !rk_ring_is_live(member)) {
            return whole && may_bypass_slow_disks(member);
        }
        /* A pause puts the divergence in the member's report, and stops everyone else. */
        return whole && (find_diverged(member) || any_found_no_lender(member));
    case RK_PLAN_ROLL_BACK:
        return is_checkpoint_refused(member) ? roll_back_further(member)
                                             : whole && roll_back_in_memory(member);
    case RK_PLAN_LOST:
        return is_checkpoint_refused(member) ? roll_back_further(member)
                                             : roll_back_from_disk(member);
    default:
        return rk_end_job(member, REKNIT_FAILED, leadership->plan_error.text);
    }
}
