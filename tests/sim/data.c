#include "sim/data.h"

#include <inttypes.h>

#include "sim/calls.h"
#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/disk.h"
#include "sim/epoch.h"
#include "sim/faults.h"
#include "sim/network.h"
#include "sim/notices.h"
#include "sim/sidecar.h"
#include "sim/trainer.h"
#include "sim/transfers.h"

static void move(const sim_event *event) {
    sim_process *process = event->process;
    sim_data *data = &process->data;
    if (data->move != event->number) {
        return;
    }
    data->move = 0;
    /* Half of the time, the bytes had left their senders before any fault was injected. */
    bool already_sent = event->number & 2;
    if (sim_call_is_running(process) && (already_sent || sim_call_can_move(process))) {
        sim_call_move(process);
    } else if (sim_transfer_can_move(process)) {
        sim_transfer_move(process);
    }
    sim_data_stir(process);
}

static void plan_move(sim_process *process) {
    sim_data *data = &process->data;
    if (data->move == 0 && (sim_call_can_move(process) || sim_transfer_can_move(process))) {
        data->move = sim_random() | 1;
        sim_after(sim_delay(6, 80),
                  (sim_event){.run = move, .process = process, .number = data->move});
    }
}

void sim_data_stir(sim_process *process) {
    sim_trainers_serve(process);
    sim_disk_rescue(process);
    sim_sidecar_publish(process);
    const sim_epoch *epoch = process->data.epoch;
    for (uint32_t seat = 0; epoch && seat < sim_seats(); seat++) {
        sim_process *member = epoch->members[seat];
        if (member && sim_running(member) && member->data.epoch == epoch) {
            plan_move(member);
        }
    }
}

static void see_link_break(const sim_event *event) {
    sim_process *process = event->process;
    rk_recovery *recovery = &process->data.recovery;
    uint32_t seat = (uint32_t)event->number;
    sim_epoch *epoch = process->data.epoch;
    if (epoch != event->item || process->data.view.roster.slots[seat].member.incarnation == 0 ||
        !(epoch->broken[recovery->seat] & sim_bit(seat))) {
        return;
    }
    if (!recovery->status.link_broken) {
        SIM_TRACE(process->name, "data link to seat %" PRIu32 " breaks", seat);
    }
    rk_recovery_link_broke(recovery, seat);
    sim_sidecar_publish(process);
}

static void close_link(const sim_process *process, uint32_t seat) {
    sim_epoch *epoch = process->data.epoch;
    uint32_t own = (uint32_t)process->data.recovery.seat;
    sim_process *peer = epoch->members[seat];
    if (seat == own || epoch->broken[own] & sim_bit(seat) || epoch->members[own] != process) {
        return;
    }
    epoch->broken[own] |= sim_bit(seat);
    epoch->broken[seat] |= sim_bit(own);
    if (peer && sim_network_passes(process->pod, peer->pod)) {
        sim_after(
            sim_network_delay(),
            (sim_event){.run = see_link_break, .process = peer, .item = epoch, .number = own});
    }
}

void sim_data_close_links(sim_process *process) {
    for (uint32_t seat = 0; process->data.epoch && seat < sim_seats(); seat++) {
        close_link(process, seat);
    }
}

void sim_data_reset_link(sim_process *process, uint32_t seat) {
    sim_epoch *epoch = process->data.epoch;
    close_link(process, seat);
    sim_after(
        0, (sim_event){.run = see_link_break, .process = process, .item = epoch, .number = seat});
}

/* The event's number is when it should run. As in the member, its own freeze is nobody's silence.
 */
static void watch_links(const sim_event *event) {
    sim_process *process = event->process;
    sim_data *data = &process->data;
    for (uint32_t seat = 0; data->epoch && seat < sim_seats(); seat++) {
        data->heard_at[seat] += sim_now - (int64_t)event->number;
        if (!(data->epoch->seated & sim_bit(seat)) ||
            data->recovery.status.amendment != data->epoch->amendment ||
            sim_epoch_flows(process, seat)) {
            data->heard_at[seat] = sim_now;
        } else if (sim_now - data->heard_at[seat] > sim_job.timeout &&
                   !data->recovery.status.link_broken) {
            sim_data_reset_link(process, seat);
        }
    }
    plan_move(process);
    int64_t period = sim_job.timeout / 4;
    sim_after(period, (sim_event){.run = watch_links,
                                  .process = process,
                                  .number = (uint64_t)(sim_now + period)});
}

void sim_data_start(sim_process *process, uint64_t incarnation) {
    rk_recovery_init(&process->data.recovery, incarnation);
    process->data.recovery.processes = sim_job.processes;
    watch_links(&(sim_event){.process = process});
}

void sim_data_add_entry(sim_data *data, uint64_t position, sim_entry entry) {
    sim_journal_append(&data->journal, position, entry);
    rk_recovery_add_entry(&data->recovery, entry.kind);
}

void sim_data_add_shared(sim_data *data, const sim_checkpoint *from) {
    data->journal.staged = (sim_checkpoint){.end = from->end,
                                            .epoch = from->epoch,
                                            .step = from->step,
                                            .shared = from->shared,
                                            .owners = from->owners};
    sim_journal_commit(&data->journal);
    rk_slot_set owners = sim_slot_set(from->owners);
    rk_recovery_add_checkpoint(&data->recovery, &data->view.plan, &owners);
}

void sim_data_add_local(sim_data *data, uint32_t owner, sim_part local) {
    sim_checkpoint_keep(&data->journal.committed, owner, local);
    rk_recovery_add_local(&data->recovery, owner);
}

void sim_data_go_live(sim_process *process) {
    sim_data *data = &process->data;
    SIM_TRACE(process->name, "is live in epoch %" PRIu64, data->epoch->number);
    rk_recovery_synced(&data->recovery, &data->view.plan);
    if (data->recovery.role == RK_ROLE_ACTIVE) {
        data->has_been_live = true;
        data->epoch->handover_idle_at = sim_now;
        sim_check_live(process);
    }
}

static void forget(sim_process *process) {
    SIM_TRACE(process->name, "is evicted, and forgets all");
    sim_cover("evicted member rejoins");
    rk_restart_forget_deaths(&process->restarts);
    process->data.epoch = NULL;
    process->data.move = 0;
    process->data.has_been_live = process->data.cannot_replay = process->data.took_other_messages =
        false;
    sim_trainers_dismiss(process);
}

static void roll_back(sim_process *process) {
    SIM_TRACE(process->name, "rolls back to call %" PRIu64, process->data.recovery.held.done);
    process->data.cannot_replay = process->data.took_other_messages = false;
    sim_trainers_restart(process);
    sim_faults_moment(process, SIM_AT_ROLLBACK);
}

static void pause_data(sim_process *process, rk_role former_role) {
    sim_data *data = &process->data;
    const rk_recovery *recovery = &data->recovery;
    data->move = 0;
    data->epoch = sim_epoch_of(&data->view.roster);
    data->epoch->members[recovery->seat] = process;
    for (uint32_t seat = 0; seat < sim_seats(); seat++) {
        data->heard_at[seat] = sim_now;
    }
    SIM_TRACE(process->name, "pauses for epoch %" PRIu64 " in seat %d: done %" PRIu64 "%s%s",
              data->epoch->number, recovery->seat, data->journal.done,
              data->journal.staged.end ? ", staged" : "",
              recovery->held.has_history ? "" : ", newcomer");
    sim_check_pause(process);
    sim_faults_moment(process, SIM_AT_PAUSE);
    if (!rk_recovery_keeps_trainer(recovery) && former_role != RK_ROLE_RETIRING) {
        sim_trainers_dismiss(process);
    }
    if (recovery->role != former_role &&
        (former_role != RK_ROLE_SPARE || recovery->role != RK_ROLE_ACTIVE)) {
        sim_faults_moment(process, SIM_AT_NEW_ROLE);
    }
}

static void take_step(sim_process *process, rk_recovery_step step, rk_role former_role) {
    sim_data *data = &process->data;
    if (step == RK_STEP_AMEND) {
        sim_cover(data->recovery.in_flight ? "amended during a call" : "amended between calls");
        return;
    }
    if (step == RK_STEP_SEND) {
        sim_transfers_begin(process);
        return;
    }
    data->sends_setup = false;
    if (step == RK_STEP_COMMIT) {
        sim_cover("staged checkpoint committed by plan");
        sim_journal_commit(&data->journal);
        return;
    }
    if (step == RK_STEP_SYNC && data->journal.staged.end) {
        sim_cover("staged checkpoint dropped by plan");
    } else if (step == RK_STEP_PAUSE && data->journal.done > data->recovery.held.done) {
        sim_cover("newcomer interrupted");
    }
    sim_journal_trim(&data->journal, &data->recovery.held);
    if (step == RK_STEP_FORGET) {
        forget(process);
    } else if (step == RK_STEP_ROLL_BACK) {
        roll_back(process);
    } else if (step == RK_STEP_PAUSE) {
        pause_data(process, former_role);
    } else if (data->view.plan.from_disk) {
        sim_disk_load(process);
    } else {
        sim_transfers_begin(process);
    }
}

void sim_data_follow(sim_process *process, const rk_view *view) {
    sim_data *data = &process->data;
    rk_view_copy(&data->view, view);
    if (view->incarnation != data->recovery.status.incarnation ||
        (view->roster.epoch != data->recovery.status.epoch && !rk_roster_ended(&view->roster))) {
        sim_data_close_links(process); /* while recovery still knows the old seat */
    }
    rk_role former_role = data->recovery.role;
    for (rk_recovery_step step;
         (step = rk_recovery_follow(&data->recovery, view)) != RK_STEP_NONE;) {
        take_step(process, step, former_role);
    }
    sim_notice_heed(process);
    sim_data_stir(process);
}
