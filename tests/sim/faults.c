#include "sim/faults.h"

#include <inttypes.h>
#include <string.h>

#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/disk.h"
#include "sim/fault_table.h"
#include "sim/notices.h"
#include "sim/pod.h"
#include "sim/store.h"
#include "sim/trainer.h"

enum {
    MOST_FAULTS = 8
};

typedef struct {
    sim_moment moment;
    const char *fault;  /* NULL for any */
    uint32_t timeouts;  /* that it lets pass after the moment */
    uint32_t countdown; /* 0 once it has fired */
} trigger;

static bool any_job(void) {
    return sim_job.scenario >= SIM_MILD;
}

/* A retiring member could carry it on alone. */
static bool job_with_a_spare(void) {
    return sim_job.scenario == SIM_ROUGH && sim_job.extra_pods > 0 && sim_job.loop_calls >= 10 &&
           (sim_elastic() || !sim_job.local_owners);
}

/* A ring that has been replaced trains on for long enough to write to the disk. */
static bool slow_job_with_a_disk(void) {
    return sim_job.scenario == SIM_ROUGH && sim_job.has_disk && sim_job.loop_calls >= 10 &&
           sim_job.compute_ms >= sim_job.timeout;
}

static bool job_with_live_state(void) {
    return any_job() && sim_job.live_state;
}

/* Its one worker, or each with no replica, has the only copy of some state. */
static bool mild_job_with_sole_copies(void) {
    return sim_job.scenario == SIM_MILD && sim_job.extra_pods > 0 && !sim_job.live_state &&
           !sim_job.has_disk &&
           (sim_job.workers == 1 ||
            (sim_job.replicas == 0 && sim_job.local_owners && !sim_elastic()));
}

static bool mild_job_with_a_disk(void) {
    return sim_job.scenario == SIM_MILD && sim_job.has_disk && sim_job.extra_pods == 0 &&
           !sim_elastic() && !sim_job.live_state;
}

static bool mild_job_with_live_state_and_a_disk(void) {
    return sim_job.scenario == SIM_MILD && sim_job.has_disk && sim_job.extra_pods == 0 &&
           !sim_elastic() && sim_job.live_state;
}

static bool mild_job_of_three_or_more(void) {
    return sim_job.scenario == SIM_MILD && sim_job.workers >= 3;
}

static bool small_rough_job_with_a_disk(void) {
    return sim_job.scenario == SIM_ROUGH && sim_job.has_disk && sim_job.workers <= 4 &&
           sim_job.loop_calls >= 10;
}

static bool several_processes_short_of_memory(void) {
    return any_job() && sim_job.processes > 1 && sim_job.results_kept < SIM_MAX_CALLS;
}

static bool rough_job_with_no_spare(void) {
    return sim_job.scenario == SIM_ROUGH && sim_job.extra_pods == 0 && !sim_elastic();
}

static bool rough_job(void) {
    return sim_job.scenario == SIM_ROUGH;
}

/* Chance alone would seldom bring these together. */
static const struct {
    bool (*suits)(void);
    uint32_t odds;
    trigger triggers[2];
} fault_pairs[] = {
    {job_with_a_spare,
     2,
     {{SIM_AT_RESULT, "node tainted", 0, 0}, {SIM_AT_PARTING, "ring deleted", 0, 0}}},
    {slow_job_with_a_disk,
     3,
     {{SIM_AT_SAVED, "all pods deleted by force", 0, 0},
      {SIM_AT_ROLLBACK, "all pods deleted", 3, 0}}},
    {mild_job_with_live_state_and_a_disk,
     2,
     {{SIM_AT_STEPS_END, "loss, and notice to the rest", 0, 0}, {SIM_AT_FINALIZE, NULL, 0, 0}}},
    {mild_job_with_live_state_and_a_disk,
     1,
     {{SIM_AT_COMMIT, "loss, and notice to the rest", 1, 0}, {SIM_AT_FINALIZE, NULL, 0, 0}}},
    {job_with_live_state,
     4,
     {{SIM_AT_RESULT, "trainer crash", 0, 0}, {SIM_AT_LENDING, "trainer crash", 0, 0}}},
    {mild_job_with_sole_copies,
     2,
     {{SIM_AT_COMMIT, "crash, and notice", 0, 0}, {SIM_AT_COMMIT, "crash, and notice", 1, 0}}},
    {mild_job_with_a_disk,
     4,
     {{SIM_AT_COMMIT, "loss, and notice to the rest", 0, 0}, {SIM_AT_FINALIZE, NULL, 0, 0}}},
    {mild_job_with_sole_copies,
     1,
     {{SIM_AT_COMMIT, "bad pod", 0, 0}, {SIM_AT_COMMIT, "bad pod", 1, 0}}},
    {small_rough_job_with_a_disk,
     2,
     {{SIM_AT_SAVED, "step kills every pod", 0, 0}, {SIM_AT_FINALIZE, NULL, 0, 0}}},
    {several_processes_short_of_memory,
     1,
     {{SIM_AT_RESULT, "trainer crash", 1, 0}, {SIM_AT_COMMIT, "trainer crash", 1, 0}}},
    {rough_job_with_no_spare,
     25,
     {{SIM_AT_RESULT, "bad pod", 0, 0}, {SIM_AT_FINALIZE, NULL, 0, 0}}},
    {mild_job_of_three_or_more,
     6,
     {{SIM_AT_RESULT, "store outage for some", 0, 0}, {SIM_AT_RESULT, "pod deleted", 0, 0}}},
    {rough_job,
     10,
     {{SIM_AT_COMMIT, "script saves by itself", 0, 0}, {SIM_AT_SECOND_SETUP, NULL, 0, 0}}},
    {any_job, 12, {{SIM_AT_CHECKPOINT, "trainer crash", 0, 0}, {SIM_AT_REPLAY, NULL, 0, 0}}},
    {any_job, 12, {{SIM_AT_NEW_ROLE, "pod deleted", 0, 0}, {SIM_AT_HOLD, "pod deleted", 0, 0}}},
    {any_job, 12, {{SIM_AT_COMMIT, "pod deleted", 0, 0}, {SIM_AT_TRANSFER, "pod deleted", 0, 0}}},
};

static struct {
    trigger triggers[MOST_FAULTS + 2];
    bool with_notices;
    bool in_outage;
    /* These keep a mild scenario mild. */
    uint32_t losses;    /* since the ring was last whole */
    uint32_t ring_size; /* at that time */
    int64_t stalled_until;
    int64_t store_upset_until;
    int64_t reserved_until;
} faults;

/* `at_work`: and no trainer is in its set-up. */
static bool ring_is_whole(bool at_work) {
    const rk_roster *roster = sim_store_roster();
    bool whole = roster->phase == RK_PHASE_RUNNING;
    for (uint32_t slot = 0; whole && slot < roster->slot_count; slot++) {
        const sim_process *member = sim_process_of(roster->slots[slot].member.incarnation);
        whole = !member || (!member->impaired && !member->pod->warning.terminating &&
                            member->data.recovery.mode == RK_LIVE &&
                            member->data.recovery.status.epoch == roster->epoch &&
                            (!at_work || sim_trainers_have_loaded(member)));
    }
    return whole;
}

/* A terminating pod may be seated before its notice is known. */
static uint32_t terminating_pods(void) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        count += sim_cluster.pods[i].warning.terminating && !sim_cluster.pods[i].gone;
    }
    return count;
}

static bool can_afford(uint32_t losses) {
    if (ring_is_whole(false)) {
        faults.losses = terminating_pods();
        faults.ring_size = rk_roster_seated(sim_store_roster());
    }
    bool needs_replicas = sim_job.local_owners && !sim_elastic();
    uint32_t most = RK_MIN(needs_replicas ? sim_job.replicas : UINT32_MAX, faults.ring_size - 1);
    if (faults.losses + losses > most) {
        return false;
    }
    faults.losses += losses;
    return true;
}

static uint32_t pods_on(uint32_t node) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        count += sim_cluster.pods[i].node == node && !sim_cluster.pods[i].gone;
    }
    return count;
}

static bool stall_keeps_mild(sim_severity kind, sim_process *victim, int64_t *duration) {
    int64_t timeout = sim_job.timeout;
    if (sim_now < faults.stalled_until) {
        return false;
    }
    if (kind != SIM_LONG_STALL) {
        bool alone = kind == SIM_STALL || (sim_now >= sim_truth.calm_at && ring_is_whole(false));
        *duration = sim_between(1, timeout / 4);
        faults.stalled_until = alone ? sim_now + 2 * timeout : faults.stalled_until;
        return alone;
    }
    if (rk_roster_seated(sim_store_roster()) < 3 || !ring_is_whole(false) ||
        sim_now < faults.store_upset_until || !can_afford(1)) {
        return false;
    }
    faults.reserved_until = sim_now + *duration + 4 * timeout;
    return victim->impaired = true;
}

static bool outage_keeps_mild(void) {
    if (sim_now < sim_truth.calm_at || !ring_is_whole(false)) {
        return false;
    }
    faults.reserved_until = INT64_MAX;
    sim_truth.network_outage = true;
    return true;
}

static bool can_afford_all(sim_severity kind, int64_t duration) {
    bool safe = sim_disk_newest().position > 0 ||
                (kind == SIM_TOTAL_NOTICE && sim_job.scenario == SIM_PLANNED && sim_job.has_disk &&
                 ring_is_whole(true));
    if (safe) {
        faults.losses += SIM_MAX_PODS;
        faults.reserved_until = sim_now + duration;
    }
    return safe;
}

static bool keeps_mild(sim_severity kind, sim_process *victim, int64_t *duration) {
    if (sim_now < faults.reserved_until) {
        return false;
    }
    switch (kind) {
    case SIM_STORE_TROUBLE:
        faults.store_upset_until =
            RK_MAX(faults.store_upset_until, sim_now + *duration + sim_job.timeout);
        return true;
    case SIM_NOTICE:
    case SIM_LOSS:
        return can_afford(1);
    case SIM_NODE_NOTICE:
    case SIM_NODE_LOSS:
        return can_afford(pods_on(victim->pod->node));
    case SIM_TOTAL_NOTICE:
    case SIM_TOTAL_LOSS:
        return can_afford_all(kind, *duration);
    case SIM_STALL:
    case SIM_LINK_FAILURE:
    case SIM_LONG_STALL:
        return stall_keeps_mild(kind, victim, duration);
    case SIM_ALONE:
    case SIM_LOSS_ALONE:
        if (!ring_is_whole(true) || sim_now < faults.store_upset_until ||
            sim_now < faults.stalled_until ||
            (kind == SIM_LOSS_ALONE && !can_afford(1) &&
             !(sim_truth.faults == 0 && sim_a_spare_waits() && !sim_job.live_state))) {
            return false;
        }
        faults.reserved_until = INT64_MAX;
        return true;
    case SIM_NETWORK_OUTAGE:
        return outage_keeps_mild();
    default:
        return kind != SIM_ROUGH_ONLY;
    }
}

/* The process whose moment it was, the leader, or any. */
static sim_process *choose_victim(sim_process *at_hand) {
    sim_process *leader = sim_process_of(sim_store_roster()->leader.incarnation);
    uint32_t way = sim_below(4);
    if (way < 2 && at_hand) {
        return at_hand;
    }
    return way == 2 ? leader : sim_cluster.pods[sim_below(sim_cluster.pod_count)].process;
}

static int64_t draw_duration(sim_severity kind) {
    bool has_deadline = kind >= SIM_NOTICE && kind <= SIM_TOTAL_NOTICE;
    if (has_deadline && (sim_job.scenario == SIM_PLANNED || sim_one_in(2))) {
        return sim_between(RK_PLANNED_NOTICE_MS, SIM_LONGEST_NOTICE_MS);
    }
    if (sim_job.scenario == SIM_ROUGH && sim_one_in(25)) {
        return sim_job.rejoin_timeout * 5 / 4;
    }
    return sim_between(1, (sim_one_in(2) ? 2 : 7) * sim_job.timeout);
}

static void deliver(const sim_fault *fault, sim_process *victim, int64_t duration) {
    SIM_TRACE("fault", "%s: %s, %" PRId64 " ms", fault->name, victim->name, duration);
    sim_cover(fault->name);
    sim_truth.faults++;
    sim_truth_disturb(sim_job.scenario == SIM_PLANNED ? 0 : duration);
    sim_truth.ample_notice =
        sim_job.scenario == SIM_PLANNED && sim_truth.faults == 1 && ring_is_whole(true);
    fault->inject(victim, duration);
}

/* The event's number counts from 1 to its trigger, if it has one. */
static void inject(const sim_event *event) {
    const char *name = event->number ? faults.triggers[event->number - 1].fault : NULL;
    bool notice = sim_job.scenario == SIM_PLANNED || (faults.with_notices && sim_one_in(2));
    for (int attempt = 0; attempt < 4 && !rk_roster_ended(sim_store_roster()); attempt++) {
        const sim_fault *fault = name ? sim_fault_named(name) : sim_fault_draw(notice);
        sim_process *victim = choose_victim(event->item);
        int64_t duration = draw_duration(fault->severity);
        if (victim && sim_running(victim) &&
            (sim_job.scenario == SIM_ROUGH || keeps_mild(fault->severity, victim, &duration))) {
            deliver(fault, victim, duration);
            return;
        }
    }
}

void sim_faults_inject(const char *name, sim_process *victim) {
    deliver(sim_fault_named(name), victim, 0);
}

static bool all_have_found_the_job(void) {
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        const sim_process *process = sim_cluster.pods[i].process;
        if (!process || process->control.view.roster.epoch == 0) {
            return false;
        }
    }
    return true;
}

/* The store is down until the first call of finalize: from an early result, or from when an
 * understudy begins a set-up that takes a while. */
static void keep_outage(sim_process *process, sim_moment moment) {
    bool ready = sim_truth.faults == 0 && all_have_found_the_job();
    bool with_understudy = sim_job.extra_pods > 0;
    if (ready && with_understudy && moment == SIM_AT_RESULT && sim_truth.notices == 0) {
        sim_notice_warn(process->pod);
    } else if (ready && moment == (with_understudy ? SIM_AT_NEW_ROLE : SIM_AT_RESULT)) {
        if (with_understudy) {
            sim_cover("outage with an understudy");
            process->trainers[0].stall = sim_job.timeout;
        }
        sim_truth.faults++;
        faults.in_outage = true;
        sim_store_down_until(INT64_MAX);
    } else if (moment == SIM_AT_FINALIZE) {
        if (faults.in_outage) {
            sim_cover("trained through an outage");
        }
        faults.in_outage = false;
        sim_truth.faults = 1;
        sim_store_down_until(0);
    }
}

void sim_faults_moment(sim_process *process, sim_moment moment) {
    if (sim_job.scenario == SIM_OUTAGE) {
        keep_outage(process, moment);
    }
    for (size_t i = 0; i < RK_COUNT(faults.triggers); i++) {
        if (faults.triggers[i].moment != moment || faults.triggers[i].countdown == 0) {
            continue;
        }
        faults.triggers[i].countdown--;
        if (faults.triggers[i].countdown == 0) {
            sim_after(sim_delay(3, 30) + faults.triggers[i].timeouts * sim_job.timeout,
                      (sim_event){.run = inject, .item = process, .number = i + 1});
        }
    }
}

static void arm_trigger(trigger *armed, trigger planned) {
    sim_moment moment = planned.moment;
    uint32_t rounds = moment == SIM_AT_ROLLBACK ? 1 : 1 + sim_below(3);
    uint32_t most = moment == SIM_AT_PARTING    ? 1
                    : moment == SIM_AT_NEW_ROLE ? 4
                                                : sim_job.workers * rounds;
    *armed = planned;
    armed->countdown = 1 + sim_below(most);
}

static bool arm_fault_pair(void) {
    for (size_t i = 0; i < RK_COUNT(fault_pairs); i++) {
        if (fault_pairs[i].suits() && sim_one_in(fault_pairs[i].odds)) {
            arm_trigger(&faults.triggers[MOST_FAULTS], fault_pairs[i].triggers[0]);
            arm_trigger(&faults.triggers[MOST_FAULTS + 1], fault_pairs[i].triggers[1]);
            return true;
        }
    }
    return false;
}

void sim_faults_begin(void) {
    memset(&faults, 0, sizeof faults);
    faults.with_notices = sim_one_in(2);
    faults.ring_size = sim_job.min_workers;
    uint32_t most = sim_job.scenario == SIM_PLANNED ? 3 : MOST_FAULTS;
    uint32_t count = sim_job.scenario == SIM_OUTAGE ? 0 : 1 + sim_below(most);
    int64_t span = 2 * sim_job.timeout + sim_job.call_count * sim_job.compute_ms;
    if (arm_fault_pair() && sim_one_in(3)) {
        count = 0; /* so that nothing spoils it */
    }
    int64_t time = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (sim_one_in(2)) {
            arm_trigger(&faults.triggers[i],
                        (trigger){.moment = (sim_moment)sim_below(SIM_MOMENTS)});
        } else {
            /* Half come on the heels of the one before. */
            time =
                sim_one_in(2) ? time + sim_between(0, 2 * sim_job.timeout) : sim_between(0, span);
            sim_after(time, (sim_event){.run = inject});
        }
    }
}
