/* The leader answers heartbeats, plans each epoch, and writes what decision.c wants. */
#include "protocol/membership/decision.h"

/* At a time. If the network has reset every link, the handshakes of the members come first. */
enum {
    MOST_PROBES = 8
};

void rk_leader_start(rk_member *member, uint64_t predecessor) {
    const rk_roster *roster = &member->view.roster;
    rk_peers *peers = &member->peers;
    int64_t now = member->now;
    rk_plan_free(&member->leadership.plan);
    member->leadership = (rk_leadership){.since = now,
                                         .arrived_at = now,
                                         .whole_at = now,
                                         .read_at = now,
                                         .written_at = now,
                                         .first_revision = roster->revision};
    /* Every member is dialling, at about a millisecond each, and calls would add to that. */
    int64_t handshakes_ms = RK_MIN(roster->slot_count, rk_member_interval(member));
    rk_peers_seat(peers, now, roster);
    rk_peers_hear(peers, now, 0, &member->self);
    for (size_t i = 0; i < peers->count; i++) {
        rk_peer *peer = peers->all[i];
        peer->listed = true; /* the listing is yet to be made */
        peer->heard = peer->heard && peer->heard_at > now - rk_member_interval(member);
        peer->heard_at = now;
        peer->called_at = now + handshakes_ms;
    }
    /* What this member knew of the last leader need not be waited for again. */
    rk_peer *last = rk_peers_find(peers, predecessor);
    if (last && !last->heard) {
        last->heard_at = member->follower.heard_at;
        last->called_at = now - rk_member_interval(member); /* the fault may be this member's */
        last->closed = member->follower.leader_dead;
    }
    member->actions.watch_pods(member->actions.context, true);
}

static void send_update(rk_member *member, uint64_t link, const rk_leader_update *update) {
    rk_buffer_clear(&member->outgoing);
    rk_update_encode(update, member->now, &member->outgoing);
    member->actions.send(member->actions.context, link, member->outgoing.data,
                         member->outgoing.length);
}

/* Adds the roster, or a delta from the revision that the peer has or will have by then. */
static void add_roster(rk_member *member, rk_peer *peer, rk_leader_update *update) {
    rk_roster *roster = &member->view.roster;
    bool missed = peer->last.missed_revision > RK_MAX(peer->last.revision, peer->sent_whole);
    uint64_t held = RK_MAX(peer->last.revision, missed ? peer->sent_whole : peer->sent_revision);
    if (held >= roster->revision) {
        return;
    }
    update->roster = roster;
    if (!missed) {
        update->delta = rk_roster_changes_since(&member->changes, held);
    }
    peer->sent_revision = roster->revision;
    peer->sent_whole = update->delta.known ? peer->sent_whole : roster->revision;
}

void rk_leader_stop(rk_member *member) {
    for (size_t i = 0; i < member->peers.count; i++) {
        rk_peer *peer = member->peers.all[i];
        rk_member_hang_up(member, &peer->call);
        rk_member_hang_up(member, &peer->probe);
        if (peer->link != 0) {
            /* It names the new leader. Those that miss it find that in the store. */
            rk_leader_update last = {0};
            add_roster(member, peer, &last);
            /* The others wait for the new leader, so it must not be left with a delta that fails.
             */
            last.delta.known &=
                peer->last.identity.incarnation != member->view.roster.leader.incarnation;
            send_update(member, peer->link, &last);
            member->actions.hang_up(member->actions.context, peer->link);
        }
    }
    rk_peers_clear(&member->peers);
    rk_roster_changes_free(&member->changes);
    member->actions.watch_pods(member->actions.context, false);
}

bool rk_leader_degraded(const rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_peer *peer = member->peers.seats[slot];
        if (peer ? member->now - peer->heard_at > rk_member_timeout(member)
                 : !roster->slots[slot].dropped) {
            return true;
        }
    }
    return false;
}

/* The slot's member has the set-up, and so has any other that trains. */
static uint32_t sender_to_understudy(const rk_member *member, uint32_t slot) {
    rk_slot_set active = rk_roster_active(&member->view.roster);
    return member->peers.seats[slot] ? slot : rk_slot_set_lowest(&active);
}

/* The epoch's own plan has been carried out, and could not be made again without those who left. */
static void plan_amendment(rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    rk_leadership *leadership = &member->leadership;
    rk_peer *const *seats = member->peers.seats;
    if (rk_plan_is_for(&leadership->plan, roster)) {
        return;
    }
    leadership->planned_epoch = roster->epoch;
    leadership->plan_outcome = RK_PLAN_MADE;
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        if (seats[seat] && (seats[seat]->last.status.epoch != roster->epoch ||
                            seats[seat]->last.status.amendment != roster->amendment)) {
            return;
        }
    }
    rk_plan_free(&leadership->plan);
    leadership->plan = (rk_plan){.epoch = roster->epoch, .amendment = roster->amendment};
    for (uint32_t seat = roster->slot_count; seat < rk_roster_seats(roster); seat++) {
        /* Whether one does was in the epoch's own plan, which a new leader has not seen. */
        leadership->plan.retiring_lends |=
            seats[seat] && roster->slots[seat].retiring && seats[seat]->last.status.report.boundary;
        if (seats[seat] && seats[seat]->last.status.synced_epoch != roster->epoch) {
            uint32_t from = sender_to_understudy(member, seat - roster->slot_count);
            rk_plan_add(&leadership->plan, (rk_transfer){RK_TRANSFER_ENTRIES, from, seat, 0,
                                                         seats[from]->last.status.setup_count});
        }
    }
    rk_member_take_plan(member, &leadership->plan);
}

/* With slots still empty this only finds out early whether waiting for them is of any use. */
static void plan_epoch(rk_member *member) {
    const rk_roster *roster = &member->view.roster;
    rk_leadership *leadership = &member->leadership;
    if (leadership->planned_epoch == roster->epoch) {
        return;
    }
    const rk_journal_state *reports[RK_MAX_SEATS];
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        const rk_peer *peer = member->peers.seats[seat];
        /* Once all ranks have finalized, no newcomer may start to write their outputs again. */
        if (peer && (peer->last.status.epoch != roster->epoch || peer->last.status.finalized)) {
            return;
        }
        reports[seat] = peer ? &peer->last.status.report : NULL;
    }
    leadership->planned_epoch = roster->epoch;
    leadership->planned_at = member->now;
    leadership->plan_outcome =
        rk_plan_make(roster, reports, &leadership->plan, &leadership->plan_error);
    if (roster->phase != RK_PHASE_RUNNING) {
        leadership->plan.epoch = 0;
    }
    rk_member_take_plan(member, &leadership->plan);
}

/* A member that cannot read the store would never find this leader, and be evicted for it. */
static void dial_if_unreached(rk_member *member, rk_peer *peer) {
    bool unreached = peer->seat != RK_NO_SLOT && !peer->heard && peer->loss == RK_LOSS_NONE;
    if (!unreached) {
        rk_member_hang_up(member, &peer->call);
    } else if (peer->call == 0 &&
               rk_member_due(member, peer->called_at + rk_member_interval(member))) {
        peer->call = member->actions.dial(member->actions.context, &peer->last.identity);
        peer->called_at = member->now;
        rk_leader_update update = {.leader = member->view.incarnation,
                                   .roster = &member->view.roster};
        /* Most have the last leader's roster. Any other is called again, with all the seats. */
        if (!peer->was_called) {
            update.delta = rk_roster_changes_since(&member->changes, member->changes.since);
        }
        peer->was_called = true;
        send_update(member, peer->call, &update);
    }
}

/* A member that lives would dial again, but need not be waited for if it does not pick up. Nothing
 * is sent, so a living one leaves the link open. */
static void probe_the_closed(rk_member *member) {
    uint32_t probes = 0;
    for (size_t i = 0; i < member->peers.count; i++) {
        rk_peer *peer = member->peers.all[i];
        if (peer->seat == RK_NO_SLOT || !peer->closed || peer->refused) {
            rk_member_hang_up(member, &peer->probe);
        } else if (++probes <= MOST_PROBES && peer->probe == 0) {
            peer->probe = member->actions.dial(member->actions.context, &peer->last.identity);
        }
    }
}

static rk_leader_update update_for(const rk_member *member, const rk_peer *peer, bool degraded) {
    rk_leader_hints hints = member->leadership.hints;
    hints.rescue = peer->rescue;
    return (rk_leader_update){.leader = member->view.incarnation,
                              .minority = member->leadership.minority,
                              .degraded = degraded,
                              .hints = hints,
                              .pod_listed = member->leadership.listed,
                              .notice = peer->pod_notice};
}

static void update_peer(rk_member *member, rk_peer *peer, bool degraded, rk_plan *share) {
    const rk_roster *roster = &member->view.roster;
    const rk_plan *plan = &member->leadership.plan;
    rk_leader_update update = update_for(member, peer, degraded);
    add_roster(member, peer, &update);
    if (peer->seat != RK_NO_SLOT && rk_plan_is_for(plan, roster) &&
        (peer->sent_plan_epoch != plan->epoch || peer->sent_amendment != plan->amendment)) {
        rk_plan_extract(share, plan, (uint32_t)peer->seat);
        update.plan = share;
        peer->sent_plan_epoch = plan->epoch;
        peer->sent_amendment = plan->amendment;
    }
    if (peer->owed_answer || update.roster || update.plan ||
        !rk_rescues_equal(&peer->rescue, &peer->sent_rescue)) {
        peer->sent_rescue = peer->rescue;
        peer->owed_answer = false;
        send_update(member, peer->link, &update);
    }
}

static void keep_store(rk_member *member) {
    const rk_leadership *leadership = &member->leadership;
    const rk_roster *roster = &member->view.roster;
    bool wants_change = rk_decide(member);
    if (member->must_read || !rk_member_store_free(member)) {
        return;
    }
    /* Reading is how a leader that has nothing to write learns that it was deposed. */
    bool calm =
        roster->phase == RK_PHASE_RUNNING && leadership->minority == 0 && !leadership->wants_hold;
    int64_t period = calm ? 2 * rk_member_timeout(member) : 2 * rk_member_interval(member);
    if (wants_change) {
        rk_member_write(member);
    } else if (rk_member_due(member, leadership->read_at + period)) {
        rk_member_read(member);
    }
}

static void update_hints(rk_member *member) {
    rk_leader_hints hints = {.epoch = member->view.roster.epoch};
    rk_hint_at_handover(member, &hints);
    rk_hint_at_stall(member, &hints);
    rk_hint_at_wait(member, &hints);
    rk_hint_at_rescue(member);
    rk_hint_at_deletion(member, &hints);
    if (!rk_hints_equal(&hints, &member->leadership.hints)) {
        member->leadership.hints = hints;
        for (size_t i = 0; i < member->peers.count; i++) {
            member->peers.all[i]->owed_answer = true;
        }
    }
    rk_leader_update own =
        update_for(member, rk_peers_find(&member->peers, member->view.incarnation), false);
    rk_member_take_hints(member, &own);
}

void rk_leader_advance(rk_member *member) {
    rk_peers_hear(&member->peers, member->now, 0, &member->self);
    if (!rk_roster_ended(&member->view.roster)) {
        (member->view.roster.amendment == 0 ? plan_epoch : plan_amendment)(member);
        keep_store(member);
        update_hints(member);
        probe_the_closed(member);
    }
    bool degraded = rk_leader_degraded(member);
    rk_plan share = {0};
    for (size_t i = 0; i < member->peers.count; i++) {
        dial_if_unreached(member, member->peers.all[i]);
        if (member->peers.all[i]->link != 0) {
            update_peer(member, member->peers.all[i], degraded, &share);
        }
    }
    rk_plan_free(&share);
}
