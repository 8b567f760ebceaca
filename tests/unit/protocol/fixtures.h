#pragma once

#include <stdio.h>
#include <string.h>

#include "protocol/roster.h"

/* A running job with a slot for each letter of `nodes`, on the node of that name. */
static inline rk_roster roster_on(const char *nodes, uint32_t replicas) {
    rk_roster roster = {.epoch = 7, .phase = RK_PHASE_RUNNING, .policy.replicas = replicas};
    rk_roster_resize(&roster, (uint32_t)strlen(nodes));
    roster.policy.min_workers = roster.slot_count;
    for (uint32_t slot = 0; slot < roster.slot_count; slot++) {
        rk_identity *member = &roster.slots[slot].member;
        member->incarnation = 100 + slot;
        member->node[0] = nodes[slot];
        snprintf(member->pod, sizeof member->pod, "pod-%u", slot);
    }
    return roster;
}
