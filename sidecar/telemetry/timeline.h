/* What each slot has been doing, as far as one member can tell. No I/O and no clock. */
#pragma once

#include "protocol/recovery/recovery.h"

typedef enum {
    RK_SLOT_TRAINING,
    RK_SLOT_PAUSED,
    RK_SLOT_REPLAYING,
    RK_SLOT_FORMING,
    RK_SLOT_STALLED,
    RK_SLOT_MISSING,
    RK_SLOT_DROPPED,
    RK_SLOT_ENDED,
    RK_ACTIVITIES,
    RK_WORKER_ACTIVITIES = RK_SLOT_FORMING /* those before it make up a worker's time */
} rk_activity;

const char *rk_activity_name(rk_activity activity);

/* What a member knows of itself, besides its view. */
typedef struct {
    rk_role role;
    int slot;
    bool begun;       /* a call of the job has completed */
    bool paused;      /* since a change of members, no call has completed */
    bool catching_up; /* one of its trainers is absent, or behind the journal */
} rk_own_state;

enum {
    RK_TRACK_LENGTH = 64
};

/* One slot's latest changes, oldest first. */
typedef struct {
    uint32_t count;
    int64_t times[RK_TRACK_LENGTH];
    uint8_t activities[RK_TRACK_LENGTH];
} rk_track;

/* {0} is an empty one. */
typedef struct {
    uint32_t slot_count;
    rk_track *tracks;
    uint64_t unpaused_epoch; /* the newest epoch that was seen outside a pause */

    bool working; /* this member's time counts, towards `own` */
    rk_activity own;
    int64_t noted_at;
    int64_t spent_ms[RK_WORKER_ACTIVITIES]; /* up to `noted_at` */
} rk_timeline;

void rk_timeline_note(rk_timeline *timeline, int64_t now, const rk_view *view,
                      const rk_own_state *state);

/* The time that this member has spent on the activity while it had a slot, up to now. */
int64_t rk_timeline_spent_ms(const rk_timeline *timeline, int64_t now, rk_activity activity);

/* `to` must be a timeline already, if only {0}. */
void rk_timeline_copy(rk_timeline *to, const rk_timeline *from);
