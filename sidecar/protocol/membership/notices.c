/* Notices to members that the job cannot recover without, while the ring is not about to reach a
 * checkpoint: it is paused, a trainer is missing or catches up, or a step outlasts the notice. The
 * checkpoint that they have goes to a spare, and to checkpoint-dir. */
#include "protocol/membership/decision.h"

static bool has_deadline(const rk_peer *peer) {
    return peer && rk_peer_notice(peer)->deadline_ms != 0;
}

/* Also gives the first deadline, which is 0 if there is none. */
static bool rest_can_recover(const rk_member *member, int64_t *deadline) {
    bool going[RK_MAX_SEATS];
    *deadline = 0;
    for (uint32_t seat = 0; seat < rk_roster_seats(&member->view.roster); seat++) {
        const rk_peer *peer = member->peers.seats[seat];
        going[seat] = has_deadline(peer);
        if (going[seat] && (*deadline == 0 || rk_peer_notice(peer)->deadline_ms < *deadline)) {
            *deadline = rk_peer_notice(peer)->deadline_ms;
        }
    }
    return *deadline == 0 || rk_can_recover_without(member, going);
}

/* If it is `late`, a member that is in a long step cannot. */
static bool can_reach_checkpoint(const rk_member *member, bool late) {
    const rk_roster *roster = &member->view.roster;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        if (peer && peer->last.status.held_epoch != roster->epoch &&
            (!rk_in_touch(member, peer) || !peer->last.status.has_trainer ||
             (late && member->now - peer->progress_at >= rk_member_interval(member)))) {
            return false;
        }
    }
    return roster->phase == RK_PHASE_RUNNING;
}

static bool checkpoint_is_near(rk_member *member, int64_t deadline) {
    return can_reach_checkpoint(member, rk_member_due(member, deadline - RK_LAST_CHANCE_MS));
}

/* It was paused just short of a checkpoint that another has passed, and commits that if it is told
 * to write it. */
static bool has_staged(const rk_member *member, const rk_peer *peer, uint64_t checkpoint) {
    const rk_member_status *status = &peer->last.status;
    return (uint32_t)peer->seat < member->view.roster.slot_count && status->report.staged &&
           status->report.done + 1 == checkpoint && status->synced_epoch != status->epoch;
}

static bool can_write(const rk_member *member, const rk_peer *peer, uint64_t checkpoint,
                      uint32_t part) {
    const rk_member_status *status = &peer->last.status;
    const rk_progress *progress = &peer->last.progress;
    bool staged = has_staged(member, peer, checkpoint);
    return (staged || progress->checkpoint == checkpoint || progress->savable == checkpoint) &&
           rk_slot_set_has(staged ? &status->report.staged_held : &status->local_held, part);
}

/* The first from `part` on that has this slot's part of the checkpoint. */
static rk_peer *find_writer(const rk_member *member, uint64_t checkpoint, uint32_t part) {
    uint32_t seats = rk_roster_seats(&member->view.roster);
    for (uint32_t step = 0; step < seats; step++) {
        rk_peer *peer = member->peers.seats[(part + step) % seats];
        if (peer && rk_in_touch(member, peer) && can_write(member, peer, checkpoint, part)) {
            return peer;
        }
    }
    return NULL;
}

/* The writer of the common file: one that can save the newest checkpoint. Trainers come to wait at
 * different times, so one that has been asked keeps the task. NULL until all are known. */
static rk_peer *find_chief(const rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    rk_peer *chief = NULL;
    uint64_t newest = 0;
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        rk_peer *peer = member->peers.seats[seat];
        if (!peer || !rk_in_touch(member, peer)) {
            continue;
        }
        if (peer->last.status.epoch != roster->epoch) {
            return NULL; /* a member writes only the parts that it is first told to */
        }
        uint64_t savable = peer->last.progress.savable;
        bool was_asked = peer->sent_rescue.common && peer->sent_rescue.checkpoint == savable;
        if (savable > newest || (savable == newest && was_asked)) {
            newest = savable;
            chief = peer;
        }
    }
    return chief;
}

/* Each file has one writer. A replica stands in for a slot that has lost its member. Returns false
 * if nobody can write the newest checkpoint yet, as trainers may still come to wait. */
static bool share_out_files(const rk_member *member) {
    rk_peer *chief = find_chief(member);
    if (!chief) {
        return false;
    }
    uint64_t newest = chief->rescue.checkpoint = chief->last.progress.savable;
    chief->rescue.common = true;
    for (uint32_t slot = 0; slot < member->view.roster.slot_count; slot++) {
        bool has_part = rk_slot_set_has(&chief->last.status.local_owners, slot);
        rk_peer *writer = has_part ? find_writer(member, newest, slot) : NULL;
        if (writer) {
            writer->rescue.checkpoint = newest;
            rk_slot_set_add(&writer->rescue.parts, slot);
        }
    }
    return newest >= chief->last.progress.checkpoint;
}

void rk_hint_at_rescue(rk_member *member) {
    int64_t deadline;
    bool safe = rest_can_recover(member, &deadline);
    for (size_t i = 0; i < member->peers.count; i++) {
        rk_peer *peer = member->peers.all[i];
        /* While it has a trainer, a checkpoint that nobody has told of yet may change the answer.
         */
        peer->rescue =
            (rk_rescue){.may_leave = safe && has_deadline(peer) && !peer->last.status.has_trainer};
    }
    if (!safe && member->view.roster.policy.has_checkpoint_dir &&
        !checkpoint_is_near(member, deadline)) {
        share_out_files(member);
    }
}

/* Of a ring whose members are all to end, the first at `deadline`. One that can reach no further
 * checkpoint writes the one that it has, and each member stays until its own files are written. */
static bool has_last_checkpoint(rk_member *member, int64_t deadline) {
    const rk_roster *roster = &member->view.roster;
    bool any_checkpoint = false;
    bool stopped = true;
    bool saved = true;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        const rk_member_status *status = peer ? &peer->last.status : NULL;
        any_checkpoint |= peer && peer->last.progress.checkpoint > 0;
        stopped &= !peer || (status->held_epoch == roster->epoch && status->saving != RK_SAVING);
        saved &= peer ? status->saving == RK_SAVED : roster->slots[slot].dropped;
    }
    if (!stopped && can_reach_checkpoint(member, false)) {
        return false;
    }
    return (stopped && saved) || share_out_files(member) || !any_checkpoint ||
           rk_member_due(member, deadline - RK_LAST_CHANCE_MS);
}

/* The roster is gone, so nothing will end this hold. */
void rk_hint_at_deletion(rk_member *member, rk_leader_hints *hints) {
    const rk_roster *roster = &member->view.roster;
    if (!member->leadership.job_deleted) {
        return;
    }
    int64_t deadline;
    rest_can_recover(member, &deadline);
    bool all_end = true;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        all_end &= !peer || !rk_in_touch(member, peer) || has_deadline(peer);
    }
    bool can_save = roster->policy.has_checkpoint_dir;
    hints->hold = hints->save = can_save && deadline != 0;
    hints->all_may_leave = !can_save || (all_end && has_last_checkpoint(member, deadline)) ||
                           member->leadership.hints.all_may_leave;
}

bool rk_rescue_by_spare(rk_member *member) {
    int64_t deadline;
    if (rest_can_recover(member, &deadline) || checkpoint_is_near(member, deadline)) {
        return false;
    }
    for (uint32_t slot = 0; slot < member->view.roster.slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        if (has_deadline(peer) && rk_in_touch(member, peer) && peer->last.progress.checkpoint > 0 &&
            peer->last.status.has_state && rk_retire_for_spare(member, slot, RK_LOSS_POD_ENDING)) {
            return true;
        }
    }
    return false;
}
