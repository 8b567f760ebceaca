#include "protocol/placement.h"

#include <string.h>

uint32_t rk_placement_holders(const rk_roster *roster, uint32_t owner, uint32_t *holders) {
    const char *home = roster->slots[owner].member.node;
    uint32_t count = 0;
    for (int pass = 0; pass < 2; pass++) {
        for (uint32_t step = 1; step < roster->slot_count && count < roster->policy.replicas;
             step++) {
            uint32_t slot = (owner + step) % roster->slot_count;
            bool elsewhere = strcmp(roster->slots[slot].member.node, home) != 0;
            if (elsewhere == (pass == 0) && !roster->slots[slot].dropped) {
                holders[count++] = slot;
            }
        }
    }
    return count;
}
