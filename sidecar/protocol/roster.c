#include "protocol/roster.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

void rk_roster_resize(rk_roster *roster, uint32_t count) {
    RK_ASSERT(count <= RK_MAX_WORKERS);
    free(roster->slots);
    roster->slots = rk_allocate(2 * (size_t)count, sizeof(rk_slot));
    roster->slot_count = count;
}

void rk_roster_copy(rk_roster *to, const rk_roster *from) {
    RK_ASSERT(to != from);
    if (to->slot_count != from->slot_count) {
        rk_roster_resize(to, from->slot_count);
    }
    rk_slot *slots = to->slots;
    *to = *from;
    to->slots = slots;
    if (from->slot_count > 0) {
        memcpy(slots, from->slots, rk_roster_seats(from) * sizeof(rk_slot));
    }
}

void rk_roster_free(rk_roster *roster) {
    free(roster->slots);
    *roster = (rk_roster){0};
}

int rk_roster_find(const rk_roster *roster, uint64_t incarnation) {
    for (uint32_t seat = 0; incarnation != 0 && seat < rk_roster_seats(roster); seat++) {
        if (roster->slots[seat].member.incarnation == incarnation) {
            return (int)seat;
        }
    }
    return RK_NO_SLOT;
}

rk_slot_set rk_roster_active(const rk_roster *roster) {
    rk_slot_set active = {0};
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        if (roster->slots[slot].member.incarnation != 0) {
            rk_slot_set_add(&active, slot);
        }
    }
    return active;
}

uint32_t rk_roster_seated(const rk_roster *roster) {
    uint32_t seated = 0;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        seated += roster->slots[slot].member.incarnation != 0;
    }
    return seated;
}

bool rk_roster_ended(const rk_roster *roster) {
    return roster->phase == RK_PHASE_FINISHED || roster->phase == RK_PHASE_FAILED;
}

const char *rk_phase_name(rk_phase phase) {
    static const char *const names[RK_PHASES] = {"Forming", "Running", "Paused", "Finished",
                                                 "Failed"};
    return names[phase];
}

const char *rk_loss_name(rk_loss loss) {
    static const char *const names[RK_LOSSES] = {"none",      "closed",    "silent",    "pod_gone",
                                                 "restarted", "link",      "preempted", "dismissed",
                                                 "crashed",   "pod_ending"};
    return names[loss];
}
