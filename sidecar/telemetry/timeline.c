#include "telemetry/timeline.h"

#include <stdlib.h>

#include "base/memory.h"

const char *rk_activity_name(rk_activity activity) {
    static const char *const names[RK_ACTIVITIES] = {
        [RK_SLOT_TRAINING] = "training",   [RK_SLOT_PAUSED] = "paused",
        [RK_SLOT_REPLAYING] = "replaying", [RK_SLOT_FORMING] = "forming",
        [RK_SLOT_STALLED] = "stalled",     [RK_SLOT_MISSING] = "missing",
        [RK_SLOT_DROPPED] = "dropped",     [RK_SLOT_ENDED] = "ended"};
    return names[activity];
}

static void resize(rk_timeline *timeline, uint32_t slot_count) {
    if (timeline->slot_count != slot_count) {
        free(timeline->tracks);
        timeline->tracks = rk_allocate(RK_MAX(slot_count, 1), sizeof *timeline->tracks);
        timeline->slot_count = slot_count;
    }
}

/* For a slot that has a member, in a ring that has begun. */
static rk_activity activity_of_member(const rk_timeline *timeline, const rk_view *view,
                                      const rk_own_state *state, uint32_t slot) {
    const rk_roster *roster = &view->roster;
    bool behind = state->role == RK_ROLE_ACTIVE && state->catching_up;
    uint64_t started_in = RK_MAX(roster->slots[slot].since_epoch, roster->rollback.epoch);
    bool is_new = state->paused && started_in > RK_MAX(timeline->unpaused_epoch, 1);
    if (roster->phase == RK_PHASE_PAUSED) {
        return RK_SLOT_PAUSED;
    }
    if (is_new || (behind && state->slot == (int)slot)) {
        return RK_SLOT_REPLAYING;
    }
    if (rk_slot_set_has(&view->hints.stalled, slot)) {
        return RK_SLOT_STALLED;
    }
    return state->paused || behind || rk_slot_set_count(&view->hints.stalled) > 0
               ? RK_SLOT_PAUSED
               : RK_SLOT_TRAINING;
}

static rk_activity activity_of(const rk_timeline *timeline, const rk_view *view,
                               const rk_own_state *state, uint32_t slot) {
    const rk_roster *roster = &view->roster;
    if (rk_roster_ended(roster)) {
        return RK_SLOT_ENDED;
    }
    if (roster->epoch == 0 ||
        (roster->epoch == 1 && state->role == RK_ROLE_ACTIVE && !state->begun)) {
        return RK_SLOT_FORMING;
    }
    if (roster->slots[slot].member.incarnation == 0) {
        return roster->slots[slot].dropped ? RK_SLOT_DROPPED : RK_SLOT_MISSING;
    }
    return activity_of_member(timeline, view, state, slot);
}

static void extend(rk_track *track, int64_t now, rk_activity activity) {
    if (track->count > 0 && track->activities[track->count - 1] == activity) {
        return;
    }
    if (track->count == RK_TRACK_LENGTH) {
        track->count--;
        memmove(track->times, track->times + 1, track->count * sizeof *track->times);
        memmove(track->activities, track->activities + 1, track->count);
    }
    track->times[track->count] = now;
    track->activities[track->count++] = (uint8_t)activity;
}

void rk_timeline_note(rk_timeline *timeline, int64_t now, const rk_view *view,
                      const rk_own_state *state) {
    timeline->spent_ms[timeline->own] = rk_timeline_spent_ms(timeline, now, timeline->own);
    timeline->noted_at = now;
    timeline->working = false;
    timeline->unpaused_epoch = state->paused ? timeline->unpaused_epoch : view->roster.epoch;
    resize(timeline, view->roster.slot_count);
    for (uint32_t slot = 0; slot < timeline->slot_count; slot++) {
        rk_activity activity = activity_of(timeline, view, state, slot);
        extend(&timeline->tracks[slot], now, activity);
        activity = activity == RK_SLOT_STALLED ? RK_SLOT_PAUSED : activity;
        if (state->role == RK_ROLE_ACTIVE && state->slot == (int)slot &&
            activity < RK_WORKER_ACTIVITIES) {
            timeline->working = true;
            timeline->own = activity;
        }
    }
}

int64_t rk_timeline_spent_ms(const rk_timeline *timeline, int64_t now, rk_activity activity) {
    bool goes_on = timeline->working && timeline->own == activity;
    return timeline->spent_ms[activity] + (goes_on ? now - timeline->noted_at : 0);
}

void rk_timeline_copy(rk_timeline *to, const rk_timeline *from) {
    resize(to, from->slot_count);
    rk_track *tracks = to->tracks;
    *to = *from;
    to->tracks = tracks;
    for (uint32_t slot = 0; slot < from->slot_count; slot++) {
        tracks[slot] = from->tracks[slot];
    }
}
