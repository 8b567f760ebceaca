#include "telemetry/slot_events.h"

#include <inttypes.h>

#include "telemetry/stats.h"

/* Of one kind and one change, so that a mass loss is not a burst of API writes. All are logged. */
enum {
    MOST_RECORDED = 3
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
};

typedef struct {
    rk_events *events;
    uint64_t own;
    const rk_roster *before;
    const rk_roster *after;
    uint32_t losses;
    uint32_t hand_overs;
    uint32_t admissions;
    uint32_t castings;
    rk_slot_set dropped;
    rk_slot_set grown;
} teller;

static rk_events *events_for(const teller *t, uint32_t *told) {
    return (*told)++ < MOST_RECORDED ? t->events : NULL;
}

static void tell_loss(teller *t, uint32_t slot) {
    const rk_identity *lost = &t->before->slots[slot].member;
    rk_loss loss = t->after->slots[slot].last_loss;
    const rk_field *fields =
        RK_FIELDS(RK_NUMBER("slot", slot), RK_TEXT("peer", lost->pod),
                  RK_TEXT("cause", rk_loss_name(loss)), RK_NUMBER("epoch", t->after->epoch));
    rk_events *events = events_for(t, &t->losses);
    if (lost->incarnation != t->own) {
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

static void tell_hand_over(teller *t, uint32_t slot) {
    const char *from = t->before->slots[slot].member.pod;
    const char *to = t->after->slots[slot].member.pod;
    rk_stats_count(RK_RECOVERY_HAND_OVER);
    rk_emit(events_for(t, &t->hand_overs), RK_INFO, "handed_over",
            RK_FIELDS(RK_NUMBER("slot", slot), RK_TEXT("from", from), RK_TEXT("to", to),
                      RK_NUMBER("step", t->after->step), RK_NUMBER("epoch", t->after->epoch)),
            "%s hands slot %" PRIu32 " to %s at a checkpoint, so no step is repeated.", from, slot,
            to);
}

static bool is_handed_over(const teller *t, uint32_t slot) {
    return t->before->slots[slot].member.incarnation != 0 &&
           t->after->slots[slot].member.incarnation != 0 &&
           t->after->slots[slot].last_loss == RK_LOSS_NONE;
}

static bool has_changed(const teller *t, uint32_t seat) {
    return t->before->slots[seat].member.incarnation != t->after->slots[seat].member.incarnation;
}

static void tell_departure(teller *t, uint32_t slot) {
    if (has_changed(t, slot) && is_handed_over(t, slot)) {
        tell_hand_over(t, slot);
    } else if (has_changed(t, slot) && t->before->slots[slot].member.incarnation != 0) {
        tell_loss(t, slot);
    }
    if (t->after->slots[slot].dropped && !t->before->slots[slot].dropped && t->before->epoch > 0) {
        rk_stats_count(RK_RECOVERY_SHRINK);
        rk_slot_set_add(&t->dropped, slot);
    }
}

static void tell_arrival(teller *t, uint32_t seat) {
    const rk_slot *taken = &t->after->slots[seat];
    uint32_t slot = seat % t->after->slot_count;
    if (!has_changed(t, seat) || taken->member.incarnation == 0 || taken->retiring ||
        taken->since_epoch == 1) {
        return;
    }
    const char *pod = taken->member.pod;
    const rk_field *fields =
        RK_FIELDS(RK_NUMBER("slot", slot), RK_TEXT("peer", pod),
                  RK_TEXT("node", taken->member.node), RK_NUMBER("epoch", t->after->epoch));
    if (seat != slot) {
        rk_emit(events_for(t, &t->castings), RK_INFO, "peer_preparing", fields,
                "%s runs its set-up for slot %" PRIu32 " while the ring trains on.", pod, slot);
    } else if (!is_handed_over(t, slot)) {
        rk_stats_count(t->before->slots[seat].dropped ? RK_RECOVERY_GROWTH
                                                      : RK_RECOVERY_REPLACEMENT);
        rk_emit(events_for(t, &t->admissions), RK_INFO, "peer_admitted", fields,
                "%s takes slot %" PRIu32 ", and catches up from its peers.", pod, slot);
    }
    if (t->before->slots[seat].dropped) {
        rk_slot_set_add(&t->grown, slot);
    }
}

static void tell_pause(const teller *t) {
    const rk_roster *after = t->after;
    if (t->before->phase != RK_PHASE_RUNNING || after->disturbed_epoch <= t->before->epoch) {
        return;
    }
    rk_emit(t->events, t->losses > 0 ? RK_WARN : RK_INFO, "ring_paused",
            RK_FIELDS(RK_NUMBER("missing", t->losses), RK_NUMBER("epoch", after->epoch)),
            t->losses > 0 ? "The ring is paused. The others wait inside their current call."
                          : "The ring is paused for a moment, with no worker lost.");
}

static void tell_size(const teller *t, const rk_slot_set *slots, bool grew) {
    const rk_roster *roster = t->after;
    if (rk_slot_set_count(slots) == 0) {
        return;
    }
    uint32_t active = rk_roster_seated(roster);
    rk_slot_set_text text = rk_slot_set_describe(slots, 1);
    rk_emit(t->events, grew ? RK_INFO : RK_WARN, grew ? "ring_grew" : "ring_shrunk",
            RK_FIELDS(RK_NUMBER("active", active), RK_NUMBER("workers", roster->slot_count),
                      RK_TEXT("slots", text.text), RK_NUMBER("epoch", roster->epoch)),
            "The ring goes on %s slot%s %s: %" PRIu32 " of %" PRIu32 " workers train.",
            grew ? "with" : "without", rk_slot_set_count(slots) == 1 ? "" : "s", text.text, active,
            roster->slot_count);
}

void rk_emit_slot_events(rk_events *events, const rk_view *before, const rk_roster *roster) {
    teller t = {
        .events = events, .own = before->incarnation, .before = &before->roster, .after = roster};
    if (before->roster.slot_count != roster->slot_count) {
        return; /* it is not this job's roster any more */
    }
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        tell_departure(&t, slot);
    }
    tell_pause(&t);
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        tell_arrival(&t, seat);
    }
    tell_size(&t, &t.dropped, false);
    tell_size(&t, &t.grown, true);
}
