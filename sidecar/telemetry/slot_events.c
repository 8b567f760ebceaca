#include "telemetry/slot_events.h"

#include <inttypes.h>

#include "telemetry/stats.h"

/* Kubernetes Events for one change of the roster, so that a mass loss is not a burst of API writes.
 * All are logged. */
enum {
    MAX_EVENTS_OF_A_KIND = 3
};

static const char *const loss_sentences[RK_LOSSES] = {
    [RK_LOSS_NONE] = "it left",
    [RK_LOSS_CLOSED] = "its connection closed",
    [RK_LOSS_SILENT] = "its heartbeats stopped",
    [RK_LOSS_POD_GONE] = "its pod is gone",
    [RK_LOSS_RESTARTED] = "its sidecar started again",
    [RK_LOSS_LINK] = "its data links kept failing",
    [RK_LOSS_PREEMPTED] = "it had a notice, and left at a checkpoint",
    [RK_LOSS_DISMISSED] = "it is not needed",
    [RK_LOSS_POD_ENDING] = "its pod was about to end, and no checkpoint was near",
    [RK_LOSS_CRASHED] = "its trainer kept dying, or did not come back",
};

typedef struct {
    rk_events *events;
    uint64_t own;
    const rk_roster *before;
    const rk_roster *after;
    uint32_t losses;
    uint32_t hand_overs;
    uint32_t admissions;
    uint32_t preparations;
    rk_slot_set dropped;
    rk_slot_set grown;
} roster_change;

static rk_events *events_for(const roster_change *change, uint32_t *emitted) {
    return (*emitted)++ < MAX_EVENTS_OF_A_KIND ? change->events : NULL;
}

static void emit_loss(roster_change *change, uint32_t slot) {
    const rk_identity *lost = &change->before->slots[slot].member;
    rk_loss loss = change->after->slots[slot].last_loss;
    const rk_field *fields =
        RK_FIELDS(RK_NUMBER("slot", slot), RK_TEXT("peer", lost->pod),
                  RK_TEXT("cause", rk_loss_name(loss)), RK_NUMBER("epoch", change->after->epoch));
    rk_events *events = events_for(change, &change->losses);
    if (lost->incarnation != change->own) {
        rk_emit(events, RK_WARN, "peer_lost", fields, "Slot %" PRIu32 " lost %s: %s.", slot,
                lost->pod, loss_sentences[loss]);
    } else if (loss == RK_LOSS_PREEMPTED) {
        rk_log(RK_INFO, "left_ring", fields, "This worker has left the ring at a checkpoint.");
    } else {
        rk_log(RK_WARN, "evicted", fields,
               "The ring gave this worker up, as %s. Its trainer must start again.",
               loss_sentences[loss]);
    }
}

static void emit_hand_over(roster_change *change, uint32_t slot) {
    const char *from = change->before->slots[slot].member.pod;
    const char *to = change->after->slots[slot].member.pod;
    rk_stats_count(RK_RECOVERY_HAND_OVER);
    rk_emit(
        events_for(change, &change->hand_overs), RK_INFO, "handed_over",
        RK_FIELDS(RK_NUMBER("slot", slot), RK_TEXT("from", from), RK_TEXT("to", to),
                  RK_NUMBER("step", change->after->step), RK_NUMBER("epoch", change->after->epoch)),
        "%s hands slot %" PRIu32 " to %s at a checkpoint, so no step is repeated.", from, slot, to);
}

static bool is_handed_over(const roster_change *change, uint32_t slot) {
    return change->before->slots[slot].member.incarnation != 0 &&
           change->after->slots[slot].member.incarnation != 0 &&
           change->after->slots[slot].last_loss == RK_LOSS_NONE;
}

static bool has_changed(const roster_change *change, uint32_t seat) {
    return change->before->slots[seat].member.incarnation !=
           change->after->slots[seat].member.incarnation;
}

static void emit_departure(roster_change *change, uint32_t slot) {
    if (has_changed(change, slot) && is_handed_over(change, slot)) {
        emit_hand_over(change, slot);
    } else if (has_changed(change, slot) && change->before->slots[slot].member.incarnation != 0) {
        emit_loss(change, slot);
    }
    if (change->after->slots[slot].dropped && !change->before->slots[slot].dropped &&
        change->before->epoch > 0) {
        rk_stats_count(RK_RECOVERY_SHRINK);
        rk_slot_set_add(&change->dropped, slot);
    }
}

static void emit_arrival(roster_change *change, uint32_t seat) {
    const rk_slot *taken = &change->after->slots[seat];
    uint32_t slot = seat % change->after->slot_count;
    if (!has_changed(change, seat) || taken->member.incarnation == 0 || taken->retiring ||
        taken->since_epoch == 1) {
        return;
    }
    const char *pod = taken->member.pod;
    const rk_field *fields =
        RK_FIELDS(RK_NUMBER("slot", slot), RK_TEXT("peer", pod),
                  RK_TEXT("node", taken->member.node), RK_NUMBER("epoch", change->after->epoch));
    if (seat != slot) {
        rk_emit(events_for(change, &change->preparations), RK_INFO, "peer_preparing", fields,
                "%s runs its set-up for slot %" PRIu32 " while the ring trains on.", pod, slot);
    } else if (!is_handed_over(change, slot)) {
        rk_stats_count(change->before->slots[seat].dropped ? RK_RECOVERY_GROWTH
                                                           : RK_RECOVERY_REPLACEMENT);
        rk_emit(events_for(change, &change->admissions), RK_INFO, "peer_admitted", fields,
                "%s takes slot %" PRIu32 ", and catches up from its peers.", pod, slot);
    }
    if (change->before->slots[seat].dropped) {
        rk_slot_set_add(&change->grown, slot);
    }
}

static void emit_pause(const roster_change *change) {
    const rk_roster *after = change->after;
    if (change->before->phase != RK_PHASE_RUNNING ||
        after->disturbed_epoch <= change->before->epoch) {
        return;
    }
    rk_emit(change->events, change->losses > 0 ? RK_WARN : RK_INFO, "ring_paused",
            RK_FIELDS(RK_NUMBER("missing", change->losses), RK_NUMBER("epoch", after->epoch)),
            change->losses > 0 ? "The ring is paused. The others wait inside their current call."
                               : "The ring is paused for a moment, with no worker lost.");
}

static void emit_size(const roster_change *change, const rk_slot_set *slots, bool grew) {
    const rk_roster *roster = change->after;
    if (rk_slot_set_count(slots) == 0) {
        return;
    }
    uint32_t active = rk_roster_seated(roster);
    rk_slot_set_text text = rk_slot_set_describe(slots, 1);
    rk_emit(change->events, grew ? RK_INFO : RK_WARN, grew ? "ring_grew" : "ring_shrunk",
            RK_FIELDS(RK_NUMBER("active", active), RK_NUMBER("workers", roster->slot_count),
                      RK_TEXT("slots", text.text), RK_NUMBER("epoch", roster->epoch)),
            "The ring goes on %s slot%s %s: %" PRIu32 " of %" PRIu32 " workers train.",
            grew ? "with" : "without", rk_slot_set_count(slots) == 1 ? "" : "s", text.text, active,
            roster->slot_count);
}

void rk_emit_slot_events(rk_events *events, const rk_view *before, const rk_roster *roster) {
    roster_change change = {
        .events = events, .own = before->incarnation, .before = &before->roster, .after = roster};
    if (before->roster.slot_count != roster->slot_count) {
        return; /* it is not this job's roster any more */
    }
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        emit_departure(&change, slot);
    }
    emit_pause(&change);
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        emit_arrival(&change, seat);
    }
    emit_size(&change, &change.dropped, false);
    emit_size(&change, &change.grown, true);
}
