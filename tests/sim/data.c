#include "sim/data.h"

#include <inttypes.h>

#include "sim/calls.h"
#include "sim/checks.h"
#include "sim/epoch.h"
#include "sim/faults.h"
#include "sim/network.h"
#include "sim/sidecar.h"
#include "sim/tally.h"
#include "sim/trainer.h"
#include "sim/transfers.h"

static void move(const sim_event *event) {
    sim_process *process = event->process;
    sim_data *data = &process->data;
    if (data->move != event->number) {
        return;
    }
    data->move = 0;
    /* Half of the time, the bytes had left their senders before any fault struck. */
    bool already_sent = event->number & 2;
    if (data->ledger.in_flight && (already_sent || sim_call_can_move(process))) {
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
    sim_trainer_serve(process);
    sim_sidecar_publish(process);
    const sim_epoch *epoch = process->data.epoch;
    for (uint32_t slot = 0; epoch && slot < sim_job.workers; slot++) {
        sim_process *member = epoch->members[slot];
        if (member && sim_running(member) && member->data.epoch == epoch) {
            plan_move(member);
        }
    }
}

static void see_link_break(const sim_event *event) {
    sim_process *process = event->process;
    rk_ledger *ledger = &process->data.ledger;
    uint32_t slot = (uint32_t)event->number;
    if (process->data.epoch != event->item) {
        return;
    }
    if (!ledger->standing.link_broken) {
        SIM_TRACE(process->name, "data link to slot %" PRIu32 " breaks", slot);
    }
    rk_ledger_link_broke(ledger, slot);
    sim_sidecar_publish(process);
}

static void close_link(const sim_process *process, uint32_t slot) {
    sim_epoch *epoch = process->data.epoch;
    uint32_t own = (uint32_t)process->data.ledger.slot;
    sim_process *peer = epoch->members[slot];
    if (slot == own || epoch->broken[own] & sim_bit(slot)) {
        return;
    }
    epoch->broken[own] |= sim_bit(slot);
    epoch->broken[slot] |= sim_bit(own);
    if (peer && sim_network_passes(process->pod, peer->pod)) {
        sim_after(
            sim_network_delay(),
            (sim_event){.run = see_link_break, .process = peer, .item = epoch, .number = own});
    }
}

void sim_data_close_links(sim_process *process) {
    for (uint32_t slot = 0; process->data.epoch && slot < sim_job.workers; slot++) {
        close_link(process, slot);
    }
}

void sim_data_reset_link(sim_process *process, uint32_t slot) {
    sim_epoch *epoch = process->data.epoch;
    close_link(process, slot);
    sim_after(
        0, (sim_event){.run = see_link_break, .process = process, .item = epoch, .number = slot});
}

/* The event's number is when it should run. As in the member, its own freeze is nobody's silence.
 */
static void watch_links(const sim_event *event) {
    sim_process *process = event->process;
    sim_data *data = &process->data;
    for (uint32_t slot = 0; data->epoch && slot < sim_job.workers; slot++) {
        data->heard_at[slot] += sim_now - (int64_t)event->number;
        if (!(data->epoch->seated & sim_bit(slot)) || sim_epoch_flows(process, slot)) {
            data->heard_at[slot] = sim_now;
        } else if (sim_now - data->heard_at[slot] > sim_job.timeout &&
                   !data->ledger.standing.link_broken) {
            sim_data_reset_link(process, slot);
        }
    }
    plan_move(process);
    int64_t period = sim_job.timeout / 4;
    sim_after(period, (sim_event){.run = watch_links,
                                  .process = process,
                                  .number = (uint64_t)(sim_now + period)});
}

void sim_data_start(sim_process *process, uint64_t incarnation) {
    rk_ledger_init(&process->data.ledger, incarnation);
    watch_links(&(sim_event){.process = process});
}

static void forget(sim_process *process) {
    SIM_TRACE(process->name, "is evicted, and forgets all");
    sim_tally("evicted member rejoins");
    process->data.epoch = NULL;
    process->data.move = 0;
    process->data.has_been_live = false;
    process->data.journal = (sim_journal){0};
    sim_trainer_restart(process);
}

static void pause_data(sim_process *process) {
    sim_data *data = &process->data;
    bool empty = !data->ledger.held.has_history;
    if (empty && data->journal.done > 0) {
        sim_tally("newcomer interrupted");
    }
    if (empty) {
        data->journal = (sim_journal){0};
    }
    data->move = 0;
    data->epoch = sim_epoch_of(&data->view.roster);
    data->epoch->members[data->ledger.slot] = process;
    for (uint32_t slot = 0; slot < sim_job.workers; slot++) {
        data->heard_at[slot] = sim_now;
    }
    SIM_TRACE(process->name, "pauses for epoch %" PRIu64 " in slot %d: done %" PRIu64 "%s%s",
              data->epoch->number, data->ledger.slot, data->journal.done,
              data->journal.staged.end ? ", staged" : "",
              data->ledger.held.has_history ? "" : ", newcomer");
    sim_check_pause(process);
    sim_faults_moment(process, SIM_AT_PAUSE);
}

static void roll_back(sim_process *process) {
    sim_journal *journal = &process->data.journal;
    sim_tally("rollback in memory");
    journal->staged = (sim_checkpoint){0};
    while (journal->done > process->data.ledger.held.done) {
        journal->entries[--journal->done] = (sim_entry){0};
    }
    sim_trainer_restart(process);
}

static void sync_data(sim_process *process) {
    sim_journal *journal = &process->data.journal;
    if (journal->staged.end) {
        sim_tally("staged checkpoint dropped by plan");
        journal->staged = (sim_checkpoint){0};
    }
    sim_transfers_begin(process);
}

void sim_data_follow(sim_process *process, const rk_view *view) {
    sim_data *data = &process->data;
    rk_view_copy(&data->view, view);
    if (view->incarnation != data->ledger.standing.incarnation ||
        (view->roster.epoch != data->ledger.standing.epoch && !rk_roster_ended(&view->roster))) {
        sim_data_close_links(process); /* while the ledger still knows the old slot */
    }
    for (rk_ledger_step step; (step = rk_ledger_follow(&data->ledger, view)) != RK_STEP_NONE;) {
        if (step == RK_STEP_FORGET) {
            forget(process);
        } else if (step == RK_STEP_ROLL_BACK) {
            roll_back(process);
        } else if (step == RK_STEP_PAUSE) {
            pause_data(process);
        } else if (step == RK_STEP_COMMIT) {
            sim_tally("staged checkpoint committed by plan");
            sim_journal_commit(&data->journal);
        } else {
            sync_data(process);
        }
    }
    sim_data_stir(process);
}
