#include "sim/epoch.h"

#include "sim/network.h"

static sim_epoch *newest;

void sim_epochs_begin(void) {
    newest = NULL;
}

sim_epoch *sim_epoch_of(const rk_roster *roster) {
    for (sim_epoch *epoch = newest; epoch; epoch = epoch->older) {
        if (epoch->number == roster->epoch) {
            return epoch;
        }
    }
    sim_epoch *epoch = sim_allocate(sizeof *epoch);
    epoch->number = roster->epoch;
    epoch->older = newest;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        epoch->seated |= roster->slots[slot].member.incarnation != 0 ? sim_bit(slot) : 0;
    }
    return newest = epoch;
}

bool sim_epoch_flows(const sim_process *to, uint32_t slot) {
    const sim_epoch *epoch = to->data.epoch;
    const sim_process *from = epoch->members[slot];
    return from == to || (from && sim_running(from) && from->data.epoch == epoch &&
                          !(epoch->broken[to->data.ledger.slot] & sim_bit(slot)) &&
                          sim_network_passes(from->pod, to->pod));
}
