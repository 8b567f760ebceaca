#include "sim/faults.h"

#include <inttypes.h>
#include <string.h>

#include "sim/checks.h"
#include "sim/data.h"
#include "sim/epoch.h"
#include "sim/network.h"
#include "sim/pod.h"
#include "sim/store.h"
#include "sim/tally.h"
#include "sim/trainer.h"

enum {
    MOST_FAULTS = 8
};

static struct {
    struct {
        sim_moment moment;
        uint32_t countdown; /* 0 once it has struck */
    } ambushes[MOST_FAULTS];
    bool in_outage;
    /* These keep mild weather mild. */
    uint32_t losses; /* since the ring was last whole */
    int64_t stalled_until;
    int64_t store_upset_until;
    int64_t reserved_until;
} faults;

static void crash_trainer(sim_process *victim, int64_t duration) {
    (void)duration;
    if (sim_job.weather == SIM_ROUGH && sim_one_in(20)) {
        sim_tally("trainer withheld");
        sim_truth.withheld = true;
        sim_trainer_withhold(victim);
    } else {
        sim_trainer_restart(victim);
    }
    sim_data_stir(victim);
}

static void delete_pod(sim_process *victim, int64_t duration) {
    (void)duration;
    sim_pod_delete(victim->pod);
}

static void delete_by_force(sim_process *victim, int64_t duration) {
    sim_pod_delete_by_force(victim->pod, duration);
}

static void restart_sidecar(sim_process *victim, int64_t duration) {
    (void)duration;
    sim_pod_restart_sidecar(victim->pod);
}

static void power_off(sim_process *victim, int64_t duration) {
    (void)duration;
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        if (sim_cluster.pods[i].node == victim->pod->node && !sim_cluster.pods[i].gone) {
            sim_pod_power_off(&sim_cluster.pods[i]);
        }
    }
}

static void delete_several(sim_process *victim, int64_t duration) {
    (void)duration;
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        if (&sim_cluster.pods[i] == victim->pod || (!sim_cluster.pods[i].gone && sim_one_in(3))) {
            sim_pod_delete(&sim_cluster.pods[i]);
        }
    }
}

static void freeze(sim_process *victim, int64_t duration) {
    victim->frozen_until = RK_MAX(victim->frozen_until, sim_now + duration);
}

/* Each set has a bit for each pod, and covers those that are yet to be made. */
static void cut(uint64_t senders, uint64_t receivers, int64_t duration) {
    for (uint32_t from = 0; from < SIM_MAX_PODS; from++) {
        for (uint32_t to = 0; to < SIM_MAX_PODS && senders >> from & 1; to++) {
            if (from != to && receivers >> to & 1) {
                sim_network_cut(from, to, duration);
            }
        }
    }
}

static void separate(uint64_t one_side, uint64_t other_side, int64_t duration) {
    SIM_TRACE("fault", "between the pods %" PRIx64 " and %" PRIx64, one_side, other_side);
    cut(one_side, other_side, duration);
    cut(other_side, one_side, duration);
}

static uint64_t just(const sim_process *process) {
    return UINT64_C(1) << process->pod->number;
}

static void isolate(sim_process *victim, int64_t duration) {
    separate(just(victim), ~just(victim), duration);
}

static void partition(sim_process *victim, int64_t duration) {
    uint64_t side = just(victim) | sim_random();
    separate(side, ~side, duration);
}

static void partition_one_way(sim_process *victim, int64_t duration) {
    uint64_t side = just(victim) | (sim_one_in(2) ? sim_random() : 0);
    side = sim_one_in(2) ? side : ~side;
    SIM_TRACE("fault", "from the pods %" PRIx64, side);
    cut(side, ~side, duration);
}

static void cut_pair(sim_process *victim, int64_t duration) {
    separate(just(victim), UINT64_C(1) << sim_below(sim_cluster.pod_count), duration);
}

static void reset_control_links(sim_process *victim, int64_t duration) {
    (void)duration;
    sim_network_reset(victim);
}

static void reset_data_link(sim_process *victim, int64_t duration) {
    (void)duration;
    uint32_t slot = sim_below(sim_job.workers);
    const sim_epoch *epoch = victim->data.epoch;
    if (epoch && epoch->seated & sim_bit(slot) && (int)slot != victim->data.ledger.slot) {
        sim_data_reset_link(victim, slot);
    }
}

static void stop_store(sim_process *victim, int64_t duration) {
    (void)victim;
    sim_store_down_until(sim_now + duration);
}

static void stop_store_for_some(sim_process *victim, int64_t duration) {
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        if (&sim_cluster.pods[i] == victim->pod || sim_one_in(3)) {
            sim_cluster.pods[i].store_down_until = sim_now + duration;
        }
    }
}

static void upset_store(sim_process *victim, int64_t duration) {
    (void)victim;
    sim_store_unreliable_until(sim_now + duration);
}

static void touch_store(sim_process *victim, int64_t duration) {
    (void)victim;
    (void)duration;
    sim_store_touch();
}

/* On what terms a fault may strike in mild weather. */
typedef enum {
    HARMLESS,
    NEEDS_RESULTS, /* if no results are evicted */
    LOSS,          /* if enough copies of all state remain */
    NODE_LOSS,     /* the same, for each pod on the node */
    STALL,         /* if it is short, and far from any other */
    LINK_FAILURE,  /* if it is long after any other fault */
    LONG_STALL,    /* as a loss, if the others are a majority and nothing else goes wrong */
    ROUGH_ONLY,
} severity;

typedef struct {
    const char *name;
    void (*strike)(sim_process *victim, int64_t duration);
    severity severity;
} fault;

static const fault catalogue[] = {
    {"trainer crash", crash_trainer, NEEDS_RESULTS},
    {"trainer crash", crash_trainer, NEEDS_RESULTS},
    {"pod deleted", delete_pod, LOSS},
    {"pod deleted", delete_pod, LOSS},
    {"pod deleted by force", delete_by_force, LOSS},
    {"sidecar restart", restart_sidecar, LOSS},
    {"node powered off", power_off, NODE_LOSS},
    {"several pods deleted", delete_several, ROUGH_ONLY},
    {"freeze", freeze, STALL},
    {"freeze", freeze, LONG_STALL},
    {"member isolated", isolate, LONG_STALL},
    {"partition", partition, STALL},
    {"one-way partition", partition_one_way, STALL},
    {"pair cut off", cut_pair, STALL},
    {"control links reset", reset_control_links, STALL},
    {"data link reset", reset_data_link, LINK_FAILURE},
    {"store outage", stop_store, HARMLESS},
    {"store outage for some", stop_store_for_some, HARMLESS},
    {"store unreliable", upset_store, HARMLESS},
    {"store touched by another", touch_store, HARMLESS},
};

static bool ring_is_whole(void) {
    const rk_roster *roster = sim_store_roster();
    bool whole = roster->phase == RK_PHASE_RUNNING;
    for (uint32_t slot = 0; whole && slot < roster->slot_count; slot++) {
        const sim_process *member = sim_process_of(roster->slots[slot].member.incarnation);
        whole = !member->impaired && member->data.ledger.mode == RK_LIVE &&
                member->data.ledger.standing.epoch == roster->epoch;
    }
    return whole;
}

static bool can_afford(uint32_t losses) {
    faults.losses = ring_is_whole() ? 0 : faults.losses;
    uint32_t most =
        RK_MIN(sim_job.local_owners ? sim_job.replicas : UINT32_MAX, sim_job.workers - 1);
    if (faults.losses + losses > most || sim_job.results_kept < SIM_MAX_CALLS) {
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

static bool keeps_mild(severity kind, sim_process *victim, int64_t *duration) {
    int64_t timeout = sim_job.timeout;
    if (sim_now < faults.reserved_until || kind == ROUGH_ONLY) {
        return false;
    }
    if (kind == STALL || kind == LINK_FAILURE) {
        bool alone = sim_now >= faults.stalled_until &&
                     (kind == STALL || (sim_now >= sim_truth.calm_at && ring_is_whole()));
        *duration = sim_between(1, timeout / 4);
        faults.stalled_until = alone ? sim_now + 2 * timeout : faults.stalled_until;
        return alone;
    }
    if (kind == LONG_STALL) {
        if (sim_job.workers < 3 || sim_now < faults.stalled_until || !ring_is_whole() ||
            sim_now < faults.store_upset_until || !can_afford(1)) {
            return false;
        }
        faults.reserved_until = sim_now + *duration + 4 * timeout;
        return victim->impaired = true;
    }
    if (kind == HARMLESS) {
        faults.store_upset_until = RK_MAX(faults.store_upset_until, sim_now + *duration + timeout);
        return true;
    }
    if (kind == NEEDS_RESULTS) {
        return sim_job.results_kept == SIM_MAX_CALLS;
    }
    return can_afford(kind == NODE_LOSS ? pods_on(victim->pod->node) : 1);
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

static int64_t draw_duration(void) {
    if (sim_job.weather == SIM_ROUGH && sim_one_in(25)) {
        return sim_job.rejoin_timeout * 5 / 4;
    }
    return sim_between(1, (sim_one_in(2) ? 2 : 7) * sim_job.timeout);
}

static void strike(const sim_event *event) {
    for (int attempt = 0; attempt < 4 && !rk_roster_ended(sim_store_roster()); attempt++) {
        const fault *chosen = &catalogue[sim_below(RK_COUNT(catalogue))];
        sim_process *victim = choose_victim(event->item);
        int64_t duration = draw_duration();
        if (victim && sim_running(victim) &&
            (sim_job.weather == SIM_ROUGH || keeps_mild(chosen->severity, victim, &duration))) {
            SIM_TRACE("fault", "%s: %s, %" PRId64 " ms", chosen->name, victim->name, duration);
            sim_tally(chosen->name);
            sim_truth.faults++;
            sim_truth_disturb(duration);
            chosen->strike(victim, duration);
            return;
        }
    }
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

/* The store is down from an early result until the first call of finalize. */
static void keep_outage(const sim_process *process, sim_moment moment) {
    if (moment == SIM_AT_RESULT && sim_truth.faults == 0 &&
        !process->data.ledger.standing.finalized && all_have_found_the_job()) {
        sim_truth.faults++;
        faults.in_outage = true;
        sim_store_down_until(INT64_MAX);
    } else if (moment == SIM_AT_FINALIZE && faults.in_outage) {
        sim_tally("trained through an outage");
        faults.in_outage = false;
        sim_store_down_until(0);
    }
}

void sim_faults_moment(sim_process *process, sim_moment moment) {
    if (sim_job.weather == SIM_OUTAGE) {
        keep_outage(process, moment);
    }
    for (size_t i = 0; i < MOST_FAULTS; i++) {
        if (faults.ambushes[i].moment == moment && faults.ambushes[i].countdown > 0 &&
            --faults.ambushes[i].countdown == 0) {
            sim_after(sim_delay(3, 30), (sim_event){.run = strike, .item = process});
        }
    }
}

void sim_faults_begin(void) {
    memset(&faults, 0, sizeof faults);
    uint32_t count = sim_job.weather == SIM_OUTAGE ? 0 : 1 + sim_below(MOST_FAULTS);
    int64_t span = 2 * sim_job.timeout + sim_job.call_count * sim_job.compute_ms;
    int64_t time = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (sim_one_in(2)) {
            faults.ambushes[i].moment = (sim_moment)sim_below(SIM_MOMENTS);
            faults.ambushes[i].countdown = 1 + sim_below(sim_job.workers * (1 + sim_below(3)));
        } else {
            /* Half come on the heels of the one before. */
            time =
                sim_one_in(2) ? time + sim_between(0, 2 * sim_job.timeout) : sim_between(0, span);
            sim_after(time, (sim_event){.run = strike});
        }
    }
}
