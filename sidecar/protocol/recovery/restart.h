/* What a member does about a trainer that has died or hangs.
 *
 * It restarts the trainer in place. After several deaths at one call it reports a crash loop, and
 * waits for the leader (membership/setbacks.c) to give the slot to a spare, to allow a new
 * container, or to end the job. */
#pragma once

#include "protocol/recovery/recovery.h"

/* How the last trainer to call init has fared. */
typedef enum {
    RK_TRAINER_ABSENT,     /* none has called it since reknit-exec last asked */
    RK_TRAINER_DIED_EARLY, /* before init */
    RK_TRAINER_JOINED,
    RK_TRAINER_REFUSED,
    RK_TRAINER_OUT_OF_MEMORY,
    RK_TRAINER_RESTARTING, /* it was told to start again */
    RK_TRAINER_HUNG,       /* it was ended for keeping the others waiting */
    RK_TRAINER_FINALIZED,
} rk_trainer_state;

/* One local rank's, with the journal's end at `call`. */
typedef struct {
    uint64_t call;
    uint32_t count;
    uint32_t hangs; /* among them */
} rk_deaths;

/* It outlasts an eviction, which may be the leader's answer. */
typedef struct {
    rk_deaths deaths[RK_MAX_PROCESSES];
    uint64_t reported_by; /* the incarnation whose crash loop awaits an answer, or 0 */
    uint64_t hang_heeded; /* the last of the leader's hints.hang that was acted on */
} rk_restart_policy;

void rk_restart_count_death(rk_restart_policy *policy, const rk_recovery *recovery, uint32_t local,
                            bool hung);

/* The member has been evicted, and its journal starts again. */
void rk_restart_forget_deaths(rk_restart_policy *policy);

typedef enum {
    RK_RESTART_IN_PLACE,
    RK_RESTART_WAIT,      /* ask again after the next view */
    RK_RESTART_CONTAINER, /* this container has had its chance */
    RK_RESTART_DISMISS,   /* the same, for a member that the job does not count on */
    RK_RESTART_GIVE_UP,   /* an understudy fails alone */
} rk_restart_step;

/* What follows the rank's last death. `reason` describes its deaths, for the roster. */
rk_restart_step rk_restart_decide(rk_restart_policy *policy, rk_recovery *recovery,
                                  const rk_view *view, uint32_t local, const char *reason);

/* How long to wait before a restart in place. */
int64_t rk_restart_delay_ms(const rk_restart_policy *policy, uint32_t local);

/* `in_call` has a bit for each local rank that waits for Reknit. The caller fills in `step` and
 * `answered`. */
rk_progress rk_restart_progress(const rk_restart_policy *policy, const rk_recovery *recovery,
                                uint64_t in_call);

/* The local ranks, a bit for each, whose trainers the leader has newly found to hang. */
uint64_t rk_restart_take_hung(rk_restart_policy *policy, const rk_recovery *recovery,
                              uint64_t in_call);
