/* What a member does in either role: it talks to the store, adopts rosters, and keeps the deadline.
 */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/text.h"
#include "protocol/membership/decision.h"

enum {
    FIRST_STORE_BACKOFF_MS = 20
};

rk_member *rk_member_create(const rk_member_config *config, const rk_member_actions *actions,
                            int64_t now) {
    rk_member *member = rk_allocate(1, sizeof *member);
    member->config = *config;
    member->actions = *actions;
    member->now = member->wake_at = member->store_retry_at = now;
    member->self.identity = config->identity;
    member->self.index = config->index;
    member->view.incarnation = config->identity.incarnation;
    member->must_read = true;
    rk_follower_start(member);
    return member;
}

void rk_member_destroy(rk_member *member) {
    rk_view_free(&member->view);
    rk_roster_free(&member->proposal);
    rk_plan_free(&member->leadership.plan);
    rk_peers_clear(&member->peers);
    rk_roster_changes_free(&member->changes);
    rk_buffer_free(&member->outgoing);
    free(member);
}

static void give_up(rk_member *member, reknit_status failure, const char *reason) {
    member->view.failure = failure;
    rk_text_copy(member->view.reason, sizeof member->view.reason, reason);
    member->view_changed = member->self_changed = true;
}

/* Time in which this process did not run is not the silence of others. */
static void excuse_gap(rk_member *member, int64_t gap) {
    member->follower.heard_at += gap;
    member->leadership.since += gap;
    member->leadership.minority_since += gap;
    for (size_t i = 0; i < member->peers.count; i++) {
        member->peers.all[i]->heard_at += gap;
        member->peers.all[i]->progress_at += gap;
    }
    member->must_read = true;
}

static bool degraded(const rk_member *member) {
    const rk_view *view = &member->view;
    const rk_member_status *own = &member->self.status;
    if (view->roster.phase != RK_PHASE_RUNNING || own->failure != REKNIT_OK ||
        (member->leading ? rk_leader_degraded(member) : rk_follower_degraded(member))) {
        return true;
    }
    return member->seated &&
           (view->plan.epoch != view->roster.epoch || own->link_broken || !own->has_trainer ||
            own->finalized || own->diverged || own->held_epoch == view->roster.epoch ||
            rk_is_reading_disk(&view->roster, &view->plan, own));
}

static void pass_time(rk_member *member, int64_t now) {
    int64_t gap = now - member->now;
    if (gap == 0 && member->leading) {
        return; /* or it would look at every peer for each heartbeat of a burst */
    }
    if (gap > 2 * rk_member_interval(member)) {
        excuse_gap(member, gap);
    } else if (degraded(member)) {
        member->waited_ms += gap;
    } else if (!member->seated) {
        member->waited_ms = 0;
    }
    member->now = now;
}

/* The leader normally ends the job, for all at once. A member that cannot get that far gives up
 * by itself a little later. */
static void keep_deadline(rk_member *member) {
    rk_view *view = &member->view;
    const rk_member_status *own = &member->self.status;
    int64_t grace = 2 * rk_member_timeout(member);
    int64_t limit = member->config.rejoin_timeout_ms;
    if (own->failure != REKNIT_OK) {
        member->waited_ms = RK_MAX(member->waited_ms, limit + 1);
    }
    bool overdue = member->waited_ms > limit;
    member->self_changed |= overdue != member->self.overdue;
    member->self.overdue = overdue;
    if (!overdue && !member->seated && view->failure != REKNIT_OK) {
        give_up(member, REKNIT_OK, ""); /* it was a bystander, and the job has got on without it */
    }
    if (view->failure != REKNIT_OK || member->waited_ms <= limit + grace) {
        return;
    }
    if (own->failure != REKNIT_OK) {
        give_up(member, own->failure, own->reason);
    } else {
        char reason[RK_ERROR_SIZE];
        rk_describe_wait(member, reason, sizeof reason);
        give_up(member, REKNIT_FAILED, reason);
    }
}

/* The first incarnation is random, and this keeps the next ones so (splitmix64). */
static uint64_t next_incarnation(uint64_t value) {
    value += 0x9e3779b97f4a7c15;
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
    value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
    return (value ^ (value >> 31)) | 1;
}

static bool evicted_by(const rk_member *member, const rk_roster *roster) {
    const rk_roster *old = &member->view.roster;
    int before = rk_roster_find(old, member->view.incarnation);
    int after = rk_roster_find(roster, member->view.incarnation);
    return before != RK_NO_SLOT && (after == RK_NO_SLOT || roster->slots[after].since_epoch !=
                                                               old->slots[before].since_epoch);
}

static void begin_incarnation(rk_member *member, const rk_roster *roster) {
    /* In a later epoch than the next, the slot's last loss may be another member's. */
    const rk_roster *old = &member->view.roster;
    int slot = rk_roster_find(old, member->view.incarnation);
    member->self.pod_gone |= roster->epoch == old->epoch + 1 &&
                             roster->slot_count == old->slot_count &&
                             roster->slots[slot].last_loss == RK_LOSS_POD_GONE;
    rk_member_status *own = &member->self.status;
    uint64_t incarnation = next_incarnation(member->view.incarnation);
    member->view.incarnation = member->self.identity.incarnation = incarnation;
    member->view.failure = REKNIT_OK;
    if (!member->seated && own->failure != REKNIT_OK) {
        member->setup_failed = true;
        give_up(member, own->failure, own->reason);
    }
    *own = (rk_member_status){.incarnation = incarnation};
    member->view.plan.epoch = 0;
    member->waited_ms = 0;
    member->was_evicted = true;
}

static void take_role(rk_member *member, uint64_t predecessor, bool predecessor_evicted) {
    const rk_view *view = &member->view;
    const rk_roster *roster = &view->roster;
    bool leads = roster->leader.incarnation == view->incarnation;
    if (leads && !member->leading) {
        rk_follower_stop(member);
        rk_leader_start(member, predecessor);
    } else if (leads) {
        rk_peers_seat(&member->peers, member->now, roster);
    } else if (member->leading) {
        rk_leader_stop(member);
        rk_follower_start(member);
    } else if (roster->leader.incarnation != predecessor) {
        rk_follower_change_leader(member);
    } else if (predecessor_evicted) {
        /* It has evicted itself, so that incarnation is over. */
        rk_follower_mark_leader_dead(member);
    }
    member->leading = leads;
}

static void adopt_roster(rk_member *member, const rk_roster *roster) {
    rk_view *view = &member->view;
    if (roster->revision <= view->roster.revision) {
        return;
    }
    if (evicted_by(member, roster)) {
        begin_incarnation(member, roster);
    }
    uint64_t predecessor = view->roster.leader.incarnation;
    bool predecessor_evicted = rk_roster_find(&view->roster, predecessor) != RK_NO_SLOT &&
                               rk_roster_find(roster, predecessor) == RK_NO_SLOT;
    bool was_seated = member->seated;
    if (roster->epoch != view->roster.epoch && roster->phase == RK_PHASE_RUNNING) {
        member->side_known_until = 0; /* the sides were counted among other members */
    }
    if (member->leading || roster->leader.incarnation == view->incarnation) {
        rk_roster_changes_note(&member->changes, &view->roster, roster);
    }
    rk_roster_copy(&view->roster, roster);
    member->just_read = false;
    member->self.revision = roster->revision;
    member->self.epoch = roster->epoch;
    member->seated = (uint32_t)rk_roster_find(roster, view->incarnation) < roster->slot_count;
    member->view_changed = member->self_changed = true;
    if (member->seated && !was_seated) {
        member->waited_ms = 0;
    }
    if (rk_roster_ended(roster)) {
        /* The other trainers may still be saving what the job has made. */
        bool carries_on = roster->phase == RK_PHASE_FINISHED && member->seated;
        give_up(member, carries_on ? REKNIT_OK : roster->failure, roster->reason);
    }
    take_role(member, predecessor, predecessor_evicted);
}

void rk_member_notice(rk_member *member, const rk_notice *notice) {
    member->self.notice = *notice;
    member->self_changed = true;
    rk_member_choose_notice(member);
}

void rk_member_scanned(rk_member *member, reknit_status status, const rk_disk_scan *scan,
                       const rk_error *error) {
    member->scan.state = RK_SCAN_ANSWERED;
    member->scan.status = status;
    if (status == REKNIT_OK) {
        member->scan.found = *scan;
    } else {
        member->scan.error = *error;
    }
}

static void store_failed(rk_member *member) {
    member->must_read = true;
    member->store_backoff_ms = RK_MIN(RK_MAX(FIRST_STORE_BACKOFF_MS, 2 * member->store_backoff_ms),
                                      rk_member_interval(member));
    member->store_retry_at = member->now + member->store_backoff_ms;
    /* Nobody could have answered a minority leader's call for a better one. */
    member->leadership.minority_since = member->now;
}

void rk_member_roster_read(rk_member *member, int64_t now, reknit_status status,
                           const rk_roster *roster, const rk_error *error) {
    pass_time(member, now);
    member->store_busy = false;
    if (status != REKNIT_OK) {
        member->store_error = *error;
        store_failed(member);
        if (status == REKNIT_FAILED) {
            rk_member_status *own = &member->self.status;
            own->failure = status;
            rk_text_copy(own->reason, sizeof own->reason, error->text);
        }
        return;
    }
    member->store_error.text[0] = '\0';
    member->must_read = false;
    member->leadership.read_at = now;
    if (roster->revision >= member->view.roster.revision) {
        adopt_roster(member, roster);
        rk_text_copy(member->view.roster.version, RK_VERSION_SIZE, roster->version);
        member->just_read = true;
    }
}

void rk_member_roster_written(rk_member *member, int64_t now, reknit_status status,
                              const char *version) {
    pass_time(member, now);
    member->store_busy = false;
    if (status == REKNIT_MISMATCH) {
        member->must_read = true;
    } else if (status != REKNIT_OK) {
        rk_error_set(&member->store_error, "the roster cannot be written");
        store_failed(member);
    } else {
        member->store_backoff_ms = 0;
        member->leadership.read_at = member->leadership.written_at = now;
        rk_text_copy(member->proposal.version, RK_VERSION_SIZE, version);
        adopt_roster(member, &member->proposal);
    }
}

/* Rosters and plans are true whoever brings them. */
static void take_update(rk_member *member, bool is_answer, const void *bytes, size_t length) {
    rk_leader_update update;
    rk_roster roster = {0};
    rk_plan plan = {0};
    if (rk_update_decode(&update, &member->view.roster, &roster, &plan, member->now, bytes,
                         length)) {
        if (is_answer && update.leader == member->view.roster.leader.incarnation) {
            rk_follower_answered(member, &update);
            rk_member_take_hints(member, &update);
        }
        if (update.roster) {
            adopt_roster(member, update.roster);
        } else if (roster.revision > member->self.missed_revision) {
            member->self.missed_revision = roster.revision;
            member->self_changed = true;
        }
        if (update.plan) {
            rk_member_take_plan(member, update.plan);
        }
    }
    rk_roster_free(&roster);
    rk_plan_free(&plan);
}

void rk_member_message(rk_member *member, int64_t now, uint64_t link, const void *bytes,
                       size_t length) {
    pass_time(member, now);
    rk_heartbeat heartbeat;
    if (link == member->follower.link || link == member->follower.next_leader_link) {
        take_update(member, link == member->follower.link, bytes, length);
    } else if (rk_heartbeat_decode(&heartbeat, now, bytes, length)) {
        rk_peers_hear(&member->peers, now, link, &heartbeat);
        member->must_read |= heartbeat.revision > member->view.roster.revision;
    } else {
        /* A leader that makes itself known says nothing more on that link. */
        member->actions.hang_up(member->actions.context, link);
        rk_member_link_closed(member, now, link);
        take_update(member, false, bytes, length);
    }
}

void rk_member_link_closed(rk_member *member, int64_t now, uint64_t link) {
    pass_time(member, now);
    if (link == member->follower.link) {
        rk_follower_link_closed(member);
        return;
    }
    if (link == member->follower.next_leader_link) {
        rk_follower_next_leader_link_closed(member);
        return;
    }
    rk_peers_dial_closed(&member->peers, link);
    rk_peer *peer = rk_peers_on_link(&member->peers, link);
    if (peer) {
        rk_peers_set_link(&member->peers, peer, 0);
        /* One that did not yet know this leader may just have gone to look for another. It is then
         * called, as if it had never been heard. */
        peer->closed = member->leading && peer->last.revision >= member->leadership.first_revision;
        peer->heard &= peer->closed;
    }
}

void rk_member_pods(rk_member *member, const rk_pod *pods, size_t count) {
    if (member->leading) {
        rk_peers_list(&member->peers, pods, count);
        member->leadership.listed = true;
        member->leadership.job_deleted |= count > 0 && pods[0].job_deleted;
    }
}

void rk_member_set_status(rk_member *member, const rk_member_status *status) {
    if (status->incarnation == member->view.incarnation) {
        member->self.status = *status;
        member->self_changed = true;
    }
}

void rk_member_progress(rk_member *member, const rk_progress *progress) {
    if (progress->done != member->self.progress.done ||
        progress->answered != member->self.progress.answered) {
        member->waited_ms = 0;
    }
    member->self.progress = *progress;
}

/* The leader may have ended with the job, so each member writes this by itself. */
static void record_late_failure(rk_member *member) {
    const rk_member_status *own = &member->self.status;
    rk_roster *proposal = &member->proposal;
    if (member->waited_ms > member->config.rejoin_timeout_ms && member->view.failure == REKNIT_OK) {
        give_up(member, REKNIT_FAILED, own->reason);
    }
    if (!rk_member_store_free(member)) {
        return;
    }
    if (member->must_read || member->view.roster.version[0] == '\0') {
        rk_member_read(member);
        return;
    }
    rk_roster_copy(proposal, &member->view.roster);
    proposal->failure = REKNIT_FAILED;
    rk_text_copy(proposal->reason, sizeof proposal->reason, own->reason);
    rk_member_write(member);
}

int64_t rk_member_advance(rk_member *member, int64_t now) {
    pass_time(member, now);
    member->wake_at = now + rk_member_interval(member);
    if (!rk_roster_ended(&member->view.roster)) {
        if (!member->setup_failed) {
            keep_deadline(member);
        }
        if (member->view.failure != REKNIT_OK && (member->seated || member->setup_failed)) {
            /* Its trainer is gone for good, and if it has a slot, the job is too. */
            member->self.status.failure = member->view.failure;
            rk_text_copy(member->self.status.reason, RK_ERROR_SIZE, member->view.reason);
        }
        /* A leader that its predecessor named has the roster without the store's version. */
        member->must_read |= member->leading && member->view.roster.version[0] == '\0';
        if (member->must_read && rk_member_store_free(member)) {
            rk_member_read(member);
        }
    } else if (member->self.status.failed_after_finalize &&
               member->view.roster.failure == REKNIT_OK) {
        record_late_failure(member);
    }
    if (member->leading) {
        rk_leader_advance(member);
    } else {
        rk_follower_advance(member);
    }
    /* What a follower has heard from those that hung up would be stale by the time it leads. */
    rk_peers_prune(&member->peers,
                   member->leading ? now - 10 * rk_member_timeout(member) : INT64_MAX);
    member->just_read = member->self_changed = false;
    if (member->view_changed) {
        member->view_changed = false;
        member->actions.view_changed(member->actions.context, &member->view);
    }
    return member->wake_at;
}
