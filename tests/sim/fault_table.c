#include "sim/fault_table.h"

#include <inttypes.h>
#include <string.h>

#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/data.h"
#include "sim/disk.h"
#include "sim/epoch.h"
#include "sim/live_state.h"
#include "sim/network.h"
#include "sim/notices.h"
#include "sim/pod.h"
#include "sim/restart.h"
#include "sim/store.h"
#include "sim/trainer.h"

static void crash_trainer(sim_process *victim, int64_t duration) {
    (void)duration;
    if (sim_job.scenario == SIM_ROUGH && sim_one_in(20)) {
        sim_cover("trainer withheld");
        sim_truth.withheld = true;
        sim_trainer_withhold(sim_any_trainer(victim));
    } else if (sim_one_in(4)) {
        SIM_EACH_TRAINER (trainer, victim) {
            sim_restart_crash(trainer, false);
        }
    } else {
        sim_restart_crash(sim_any_trainer(victim), false);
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

static void delete_all(sim_process *victim, int64_t duration) {
    (void)victim;
    (void)duration;
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        if (!sim_cluster.pods[i].gone) {
            sim_pod_delete(&sim_cluster.pods[i]);
        }
    }
}

/* Spares and those in hand-over seats are left. */
static void delete_ring(sim_process *victim, int64_t duration) {
    (void)victim;
    (void)duration;
    const rk_roster *roster = sim_store_roster();
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const sim_process *member = sim_process_of(roster->slots[slot].member.incarnation);
        if (member) {
            sim_pod_delete(member->pod);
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

/* Out of all reach, they train on and write to disk while their replacements start. */
static void delete_all_by_force(sim_process *victim, int64_t duration) {
    (void)victim;
    int64_t linger = duration + 8 * sim_job.timeout;
    uint64_t deleted = 0;
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        sim_pod *pod = &sim_cluster.pods[i];
        if (!pod->gone && pod->process) {
            deleted |= just(pod->process);
            pod->store_down_until = INT64_MAX;
            sim_pod_delete_by_force(pod, linger);
        }
    }
    separate(deleted, ~deleted, linger);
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
    uint32_t seat = sim_below(sim_one_in(2) ? sim_job.workers : sim_seats());
    const sim_epoch *epoch = victim->data.epoch;
    if (epoch && epoch->seated & sim_bit(seat) && (int)seat != victim->data.recovery.seat) {
        sim_data_reset_link(victim, seat);
    }
}

static void reset_all_links(void) {
    for (uint32_t i = 0; i < sim_cluster.process_count; i++) {
        sim_process *process = sim_cluster.processes[i];
        if (!process->dead) {
            sim_network_reset(process);
            reset_data_link(process, 0);
        }
    }
}

static void black_out(sim_process *victim, int64_t duration) {
    (void)victim;
    cut(UINT64_MAX, UINT64_MAX, duration);
}

static void reset_and_drop_dials(sim_process *victim, int64_t duration) {
    (void)victim;
    reset_all_links();
    sim_network_drop_dials(duration);
}

static void reset_and_refuse(sim_process *victim, int64_t duration) {
    (void)victim;
    reset_all_links();
    sim_network_refuse(duration);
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

static void stall_trainer(sim_process *victim, int64_t duration) {
    sim_any_trainer(victim)->stall = 2 * RK_MIN(duration, 5 * sim_job.timeout);
}

/* The trainer crashes after each step, and then cannot repeat it. */
static void spoil_replays(sim_process *victim, int64_t duration) {
    (void)duration;
    victim->bad_replays = sim_one_in(4) ? UINT32_MAX : 1 + sim_below(2);
}

static void make_wrong_call(sim_process *victim, int64_t duration) {
    (void)duration;
    if (sim_job.processes > 1 && sim_one_in(3)) {
        sim_any_trainer(victim)->makes_wrong_call = sim_truth.wrong_program = true;
    }
}

static void leave_message(sim_process *victim, int64_t duration) {
    (void)duration;
    if (sim_one_in(4)) {
        victim->data.left_a_message = sim_truth.wrong_program = true;
    }
}

/* As when a restarted rank's input to a group's collective is not its predecessor's. */
static void take_other_messages(sim_process *victim, int64_t duration) {
    (void)duration;
    victim->data.took_other_messages = sim_trainers_have_loaded(victim);
}

/* From now on, a trainer that starts makes more calls in its set-up. */
static void save_by_itself(sim_process *victim, int64_t duration) {
    (void)duration;
    for (uint32_t i = 0; i < sim_cluster.process_count; i++) {
        const sim_process *process = sim_cluster.processes[i];
        bool sets_up = process->data.recovery.role == RK_ROLE_ACTIVE &&
                       !process->data.recovery.held.setup_ended;
        if (sim_job.resume_calls > 0 || !sim_trainers_have_loaded(victim) ||
            (sets_up && !process->dead)) {
            return;
        }
    }
    sim_job.resume_calls = 1 + sim_below(3);
    crash_trainer(victim, 0);
}

static void fill_disk(sim_process *victim, int64_t duration) {
    (void)victim;
    sim_disk_full_until(sim_now + duration);
}

static void damage_checkpoint(sim_process *victim, int64_t duration) {
    sim_disk_damage_newest();
    if (sim_job.has_disk && sim_one_in(2)) {
        delete_all(victim, duration);
    }
}

static void taint_pod(sim_process *victim, int64_t duration) {
    sim_notice_warn(victim->pod);
    if (sim_one_in(2) && !victim->pod->warning.terminating) {
        sim_notice_withdraw(victim->pod, duration / 4);
    }
}

static void taint_node(sim_process *victim, int64_t duration) {
    (void)duration;
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        if (sim_cluster.pods[i].node == victim->pod->node) {
            sim_notice_warn(&sim_cluster.pods[i]);
        }
    }
}

static void notify_pod(sim_process *victim, int64_t duration) {
    sim_notice_with_deadline(victim->pod, duration);
    if (sim_job.scenario == SIM_ROUGH && sim_one_in(6)) {
        sim_notice_withdraw(victim->pod, sim_between(0, RK_MIN(duration, sim_job.timeout)));
    }
}

static void notify_node(sim_process *victim, int64_t duration) {
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        if (sim_cluster.pods[i].node == victim->pod->node) {
            sim_notice_with_deadline(&sim_cluster.pods[i], duration);
        }
    }
}

static void notify_all(sim_process *victim, int64_t duration) {
    (void)victim;
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        sim_notice_with_deadline(&sim_cluster.pods[i], duration);
    }
}

/* The newest boundary whose lent state a member still has. */
static uint64_t newest_with_state(void) {
    uint64_t newest = 0;
    for (uint32_t i = 0; i < sim_cluster.process_count; i++) {
        const sim_process *process = sim_cluster.processes[i];
        const sim_journal *journal = &process->data.journal;
        bool savable = true;
        SIM_EACH_TRAINER (trainer, process) {
            savable &=
                sim_live_state_can_be_read(trainer) &&
                (sim_job.steps_repeatable || trainer->program.shared == journal->committed.shared);
        }
        if (sim_running(process)) {
            newest = RK_MAX(newest, savable ? journal->committed.end : journal->image.end);
        }
    }
    return newest;
}

/* The event's number is the checkpoint that every member had. */
static void check_rescue(const sim_event *event) {
    if (sim_job.scenario == SIM_MILD && !rk_roster_ended(sim_store_roster())) {
        SIM_CHECK(sim_disk_newest().position >=
                      (sim_job.live_state ? newest_with_state() : event->number),
                  "a paused ring lets its notices run out, and has not saved its checkpoint");
        sim_cover("paused ring saved");
    }
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        sim_pod *pod = &sim_cluster.pods[i];
        if (pod->warning.terminating || pod == event->item) {
            pod->replaced = false;
            sim_pod_replace(pod);
        }
    }
}

/* No replacement comes until the notices have run out. */
static void lose_and_notify_all(sim_process *victim, int64_t duration) {
    uint64_t checkpoint = sim_job.has_disk ? victim->data.journal.committed.end : 0;
    for (uint32_t i = 0; i < sim_cluster.process_count; i++) {
        checkpoint = RK_MIN(checkpoint, sim_cluster.processes[i]->data.journal.committed.end);
    }
    if (checkpoint == 0 || sim_job.extra_pods > 0 || sim_elastic() || sim_truth.faults > 1) {
        return;
    }
    duration = 2 * (RK_PLANNED_NOTICE_MS + sim_job.timeout);
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        sim_cluster.pods[i].replaced = true;
    }
    sim_pod_delete(victim->pod);
    notify_all(victim, duration);
    sim_truth_disturb(duration);
    sim_after(duration - 1,
              (sim_event){.run = check_rescue, .item = victim->pod, .number = checkpoint});
}

/* Its trainer is not restarted, as its pod is ending. */
static void crash_and_notify(sim_process *victim, int64_t duration) {
    (void)duration;
    if (victim->data.journal.committed.end > 0 && !sim_job.live_state) {
        sim_trainer_withhold(sim_any_trainer(victim));
        sim_notice_with_deadline(victim->pod, SIM_LONGEST_NOTICE_MS);
        sim_truth_disturb(SIM_LONGEST_NOTICE_MS);
        victim->impaired = true;
        sim_data_stir(victim);
    }
}

static const sim_fault faults[] = {
    {"trainer crash", crash_trainer, SIM_HARMLESS},
    {"trainer crash", crash_trainer, SIM_HARMLESS},
    {"pod deleted", delete_pod, SIM_LOSS},
    {"pod deleted", delete_pod, SIM_LOSS},
    {"pod deleted by force", delete_by_force, SIM_LOSS},
    {"sidecar restart", restart_sidecar, SIM_LOSS},
    {"node powered off", power_off, SIM_NODE_LOSS},
    {"several pods deleted", delete_several, SIM_ROUGH_ONLY},
    {"freeze", freeze, SIM_STALL},
    {"freeze", freeze, SIM_LONG_STALL},
    {"member isolated", isolate, SIM_LONG_STALL},
    {"partition", partition, SIM_STALL},
    {"one-way partition", partition_one_way, SIM_STALL},
    {"pair cut off", cut_pair, SIM_STALL},
    {"control links reset", reset_control_links, SIM_STALL},
    {"data link reset", reset_data_link, SIM_LINK_FAILURE},
    {"blackout", black_out, SIM_NETWORK_OUTAGE},
    {"links reset, dials dropped", reset_and_drop_dials, SIM_LINK_FAILURE},
    {"links reset, dials dropped", reset_and_drop_dials, SIM_NETWORK_OUTAGE},
    {"links reset, dials refused", reset_and_refuse, SIM_NETWORK_OUTAGE},
    {"store outage", stop_store, SIM_STORE_TROUBLE},
    {"store outage for some", stop_store_for_some, SIM_STORE_TROUBLE},
    {"store unreliable", upset_store, SIM_STORE_TROUBLE},
    {"store touched by another", touch_store, SIM_STORE_TROUBLE},
    {"all pods deleted", delete_all, SIM_TOTAL_LOSS},
    {"ring deleted", delete_ring, SIM_TOTAL_LOSS},
    {"all pods deleted by force", delete_all_by_force, SIM_ROUGH_ONLY},
    {"trainer stalls", stall_trainer, SIM_HARMLESS},
    {"trainer hangs", sim_restart_hang, SIM_ALONE},
    {"slow step", sim_restart_slow_step, SIM_ALONE},
    {"bad container", sim_restart_spoil_container, SIM_LOSS_ALONE},
    {"bad pod", sim_restart_spoil_pod, SIM_LOSS_ALONE},
    {"step kills its trainer", sim_restart_fatal_step, SIM_ROUGH_ONLY},
    {"step kills every pod", sim_restart_ring_killing_step, SIM_ROUGH_ONLY},
    {"step kills its pod", sim_restart_pod_killing_step, SIM_ROUGH_ONLY},
    {"script saves by itself", save_by_itself, SIM_ALONE},
    {"loss, and notice to the rest", lose_and_notify_all, SIM_LOSS_ALONE},
    {"crash, and notice", crash_and_notify, SIM_LOSS_ALONE},
    {"replay differs", spoil_replays, SIM_ROUGH_ONLY},
    {"wrong call", make_wrong_call, SIM_ROUGH_ONLY},
    {"message left unreceived", leave_message, SIM_ROUGH_ONLY},
    {"group takes different messages", take_other_messages, SIM_ROUGH_ONLY},
    {"disk full", fill_disk, SIM_HARMLESS},
    {"checkpoint damaged", damage_checkpoint, SIM_ROUGH_ONLY},
};

static const sim_fault notices[] = {
    {"pod tainted", taint_pod, SIM_TAINT},
    {"node tainted", taint_node, SIM_TAINT},
    {"notice", notify_pod, SIM_NOTICE},
    {"notice", notify_pod, SIM_NOTICE},
    {"node drained", notify_node, SIM_NODE_NOTICE},
    {"notice to all pods", notify_all, SIM_TOTAL_NOTICE},
};

const sim_fault *sim_fault_draw(bool notice) {
    return notice ? &notices[sim_below(RK_COUNT(notices))] : &faults[sim_below(RK_COUNT(faults))];
}

const sim_fault *sim_fault_named(const char *name) {
    for (size_t i = 0; i < RK_COUNT(faults) + RK_COUNT(notices); i++) {
        const sim_fault *fault =
            i < RK_COUNT(notices) ? &notices[i] : &faults[i - RK_COUNT(notices)];
        if (strcmp(fault->name, name) == 0) {
            return fault;
        }
    }
    sim_violation("there is no fault \"%s\"", name);
}
