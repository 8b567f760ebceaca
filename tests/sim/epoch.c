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
    epoch->swap_due_at = INT64_MAX;
    epoch->generation_began = roster->rollback.epoch;
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        epoch->seated |= roster->slots[seat].member.incarnation != 0 ? sim_bit(seat) : 0;
        epoch->dropped |= roster->slots[seat].dropped ? sim_bit(seat) : 0;
    }
    epoch->contributors = epoch->seated & sim_all_slots();
    return newest = epoch;
}

void sim_epoch_amend(const rk_roster *old, const rk_roster *next) {
    sim_epoch *epoch = sim_epoch_of(old);
    epoch->amendment = next->amendment;
    epoch->handover_idle_at = sim_now;
    for (uint32_t seat = next->slot_count; seat < rk_roster_seats(next); seat++) {
        uint64_t holder = next->slots[seat].member.incarnation;
        if (holder == old->slots[seat].member.incarnation) {
            continue;
        }
        epoch->seated = (epoch->seated & ~sim_bit(seat)) | (holder != 0 ? sim_bit(seat) : 0);
        epoch->paused &= ~sim_bit(seat);
        epoch->members[seat] = NULL;
        epoch->broken[seat] = 0;
        for (uint32_t other = 0; other < rk_roster_seats(next); other++) {
            epoch->broken[other] &= ~sim_bit(seat);
        }
    }
}

uint64_t sim_epoch_settled(const sim_epoch *epoch) {
    uint64_t settled = 0;
    for (const sim_epoch *other = newest; other; other = other->older) {
        if (other->number <= epoch->number && other->generation_began == epoch->generation_began) {
            settled = RK_MAX(settled, other->settled);
        }
    }
    return settled;
}

bool sim_epoch_flows(const sim_process *to, uint32_t seat) {
    const sim_epoch *epoch = to->data.epoch;
    const sim_process *from = epoch->members[seat];
    return from == to || (from && sim_running(from) && from->data.epoch == epoch &&
                          !(epoch->broken[to->data.recovery.seat] & sim_bit(seat)) &&
                          sim_network_passes(from->pod, to->pod));
}
