#include "sim/transfers.h"

#include <inttypes.h>

#include "sim/coverage.h"
#include "sim/data.h"
#include "sim/disk.h"
#include "sim/epoch.h"
#include "sim/faults.h"

/* NULL at the end of the lane. */
static const rk_transfer *head(const sim_data *data, const sim_lane *lane) {
    const rk_plan *plan = &data->view.plan;
    return lane->transfer < plan->transfer_count ? &plan->transfers[lane->transfer] : NULL;
}

/* Brings each lane to a transfer of its own, and goes live if neither has one left. */
static void settle(sim_process *process) {
    sim_data *data = &process->data;
    uint32_t seat = (uint32_t)data->recovery.seat;
    const rk_transfer *send;
    const rk_transfer *receive;
    while ((send = head(data, &data->sends)) &&
           (send->from != seat || send->first + data->sends.items_done == send->end)) {
        data->sends = (sim_lane){.transfer = data->sends.transfer + 1};
    }
    while ((receive = head(data, &data->receives)) &&
           (receive->to != seat || receive->first + data->receives.items_done == receive->end)) {
        data->receives = (sim_lane){.transfer = data->receives.transfer + 1};
    }
    if (data->recovery.mode == RK_LIVE) {
        data->sends_setup = send != NULL;
    } else if (!send && !receive && rk_recovery_needs_inherited(&data->recovery, &data->view)) {
        sim_disk_load(process);
    } else if (!send && !receive) {
        sim_data_go_live(process);
    }
}

void sim_transfers_begin(sim_process *process) {
    process->data.sends = process->data.receives = (sim_lane){0};
    settle(process);
}

bool sim_transfer_can_move(const sim_process *process) {
    const sim_data *data = &process->data;
    const rk_transfer *wanted =
        data->recovery.mode == RK_SYNCING ? head(data, &data->receives) : NULL;
    if (!wanted || !sim_epoch_flows(process, wanted->from)) {
        return false;
    }
    const sim_data *sender = &data->epoch->members[wanted->from]->data;
    const rk_transfer *offered = sender->recovery.mode == RK_SYNCING || sender->sends_setup
                                     ? head(sender, &sender->sends)
                                     : NULL;
    if (!offered || offered->to != wanted->to) {
        return false;
    }
    SIM_CHECK(offered->kind == wanted->kind && offered->first == wanted->first &&
                  offered->end == wanted->end,
              "seats %" PRIu32 " and %" PRIu32 " follow different plans", wanted->from, wanted->to);
    return true;
}

static void copy_entry(sim_data *to, const sim_journal *from, uint64_t position) {
    SIM_CHECK(position < from->done && from->entries[position].present,
              "the sender lacks entry %" PRIu64, position);
    if (to->recovery.held.has_history) {
        sim_cover("survivor caught up");
    }
    sim_data_add_entry(to, position, from->entries[position]);
}

static void copy_local(sim_data *to, const sim_checkpoint *from, uint32_t owner) {
    SIM_CHECK(from->end == to->journal.committed.end && from->held & sim_bit(owner),
              "the sender lacks the local part of slot %" PRIu32, owner);
    sim_cover("local part transferred");
    sim_data_add_local(to, owner, from->local[owner]);
}

void sim_transfer_move(sim_process *process) {
    sim_data *data = &process->data;
    const rk_transfer *transfer = head(data, &data->receives);
    sim_process *sender = data->epoch->members[transfer->from];
    const sim_journal *source = &sender->data.journal;
    uint64_t item = transfer->first + data->receives.items_done;
    if (transfer->kind == RK_TRANSFER_ENTRIES) {
        copy_entry(data, source, item);
    } else if (transfer->kind == RK_TRANSFER_SHARED) {
        sim_data_add_shared(data, &source->committed);
    } else {
        copy_local(data, &source->committed, (uint32_t)item);
    }
    data->receives.items_done++;
    sender->data.sends.items_done++;
    settle(process);
    settle(sender);
    sim_data_stir(sender);
    sim_faults_moment(process, SIM_AT_TRANSFER);
}
