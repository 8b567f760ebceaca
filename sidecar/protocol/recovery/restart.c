#include "protocol/recovery/restart.h"

#include "base/text.h"

enum {
    /* With no call completed in between. Preemption does not hit one call so often. */
    MOST_DEATHS = 5,
    FIRST_DELAY_MS = 100
};

_Static_assert(RK_MAX_PROCESSES <= 64, "a set of local ranks is one word");

void rk_restart_count_death(rk_restart_policy *policy, const rk_recovery *recovery, uint32_t local,
                            bool hung) {
    rk_deaths *deaths = &policy->deaths[local];
    if (deaths->call != recovery->held.done) {
        *deaths = (rk_deaths){.call = recovery->held.done};
    }
    deaths->count++;
    deaths->hangs += hung;
}

void rk_restart_forget_deaths(rk_restart_policy *policy) {
    memset(policy->deaths, 0, sizeof policy->deaths);
}

int64_t rk_restart_delay_ms(const rk_restart_policy *policy, uint32_t local) {
    uint32_t count = RK_MIN(policy->deaths[local].count, MOST_DEATHS);
    return count < 2 ? 0 : (int64_t)FIRST_DELAY_MS << 2 * (count - 2);
}

/* A spare's crashes say something of the job only before it has begun, or while it waits for a
 * replacement of a worker that crashed too. */
static bool concerns_the_job(const rk_recovery *recovery, const rk_roster *roster) {
    return recovery->role != RK_ROLE_SPARE || roster->epoch == 0 ||
           (roster->phase == RK_PHASE_PAUSED && roster->setbacks.crash_loops > 0);
}

static rk_restart_step close_report(rk_restart_policy *policy, rk_recovery *recovery,
                                    rk_restart_step step) {
    rk_restart_forget_deaths(policy);
    policy->reported_by = 0;
    recovery->status.crash_loop = 0;
    return step;
}

/* The container's end may end the pod, so a retiring member first passes its state on. */
static bool has_answer(const rk_recovery *recovery, const rk_setbacks *setbacks) {
    return setbacks->crashed.incarnation == recovery->status.incarnation &&
           setbacks->crash_loops >= recovery->status.crash_loop &&
           recovery->role != RK_ROLE_RETIRING;
}

rk_restart_step rk_restart_decide(rk_restart_policy *policy, rk_recovery *recovery,
                                  const rk_view *view, uint32_t local, const char *reason) {
    rk_member_status *status = &recovery->status;
    const rk_setbacks *setbacks = &view->roster.setbacks;
    if (policy->reported_by != 0) {
        bool over = policy->reported_by != status->incarnation || has_answer(recovery, setbacks) ||
                    !concerns_the_job(recovery, &view->roster);
        return over ? close_report(policy, recovery, RK_RESTART_CONTAINER) : RK_RESTART_WAIT;
    }
    if (policy->deaths[local].count < MOST_DEATHS) {
        return RK_RESTART_IN_PLACE;
    }
    if (recovery->role == RK_ROLE_UNDERSTUDY) {
        return RK_RESTART_GIVE_UP;
    }
    if (!concerns_the_job(recovery, &view->roster)) {
        return close_report(policy, recovery, RK_RESTART_DISMISS);
    }
    policy->reported_by = status->incarnation;
    status->crash_loop = setbacks->crash_loops + 1;
    status->crash_call = policy->deaths[local].call;
    rk_text_copy(status->crash_reason, sizeof status->crash_reason, reason);
    return RK_RESTART_WAIT;
}

static bool is_catching_up(const rk_recovery *recovery, uint32_t local) {
    const rk_cursor *cursor = &recovery->cursors[local];
    return !cursor->present || rk_recovery_replaying(recovery, local) ||
           (recovery->held.setup_ended && !cursor->loaded);
}

rk_progress rk_restart_progress(const rk_restart_policy *policy, const rk_recovery *recovery,
                                uint64_t in_call) {
    rk_progress progress = {.done = recovery->held.done,
                            .checkpoint = rk_recovery_newest(recovery),
                            .savable = rk_recovery_savable(recovery),
                            .waiting = in_call != 0};
    for (uint32_t local = 0; local < recovery->processes; local++) {
        const rk_deaths *deaths = &policy->deaths[local];
        if (!(in_call >> local & 1)) {
            progress.late |= UINT64_C(1) << local;
            progress.catching_up |= is_catching_up(recovery, local);
            progress.hangs =
                RK_MAX(progress.hangs, deaths->call == progress.done ? deaths->hangs : 0);
        }
    }
    return progress;
}

uint64_t rk_restart_take_hung(rk_restart_policy *policy, const rk_recovery *recovery,
                              uint64_t in_call) {
    const rk_leader_hints *hints = &recovery->hints;
    if (hints->hang == 0 || hints->hang == policy->hang_heeded) {
        return 0;
    }
    policy->hang_heeded = hints->hang;
    /* It may have moved on while the hint was on its way. */
    bool still = recovery->role == RK_ROLE_ACTIVE && recovery->held.done <= hints->stalled_call &&
                 rk_slot_set_has(&hints->stalled, (uint32_t)recovery->slot);
    return still ? rk_restart_progress(policy, recovery, in_call).late & hints->stalled_locals : 0;
}
