#include "client/queue/contributors.h"

#include <stdlib.h>

#include "base/memory.h"

static void append(rk_contributor_log *contributor_log, const rk_contributor_change *change) {
    contributor_log->changes = rk_grow(contributor_log->changes, &contributor_log->capacity,
                                       contributor_log->count + 1, sizeof *change);
    contributor_log->changes[contributor_log->count++] = *change;
}

const rk_contributor_change *rk_contributor_log_at(const rk_contributor_log *contributor_log,
                                                   reknit_ticket ticket) {
    const rk_contributor_change *change = &contributor_log->changes[contributor_log->count - 1];
    while (change->first > ticket) {
        change--;
    }
    return change;
}

void rk_contributor_log_init(rk_contributor_log *contributor_log, uint32_t slots) {
    rk_slot_set all = rk_slot_set_first(slots);
    append(contributor_log, &(rk_contributor_change){.contributors = all, .active = all});
}

void rk_contributor_log_free(rk_contributor_log *contributor_log) {
    free(contributor_log->changes);
}

/* A checkpoint sets the contributors too, so that a rank that loads it knows what its makers do. */
const rk_slot_set *rk_contributor_log_record(rk_contributor_log *contributor_log,
                                             reknit_ticket ticket, rk_call_kind kind,
                                             const rk_slot_set *ranks) {
    const rk_contributor_change *last = rk_contributor_log_at(contributor_log, ticket);
    bool sets_active = !contributor_log->loaded || kind == RK_CALL_CHECKPOINT;
    contributor_log->loaded |= kind == RK_CALL_LOAD;
    const rk_slot_set *active = sets_active ? ranks : &last->active;
    bool changed =
        !rk_slot_set_equal(ranks, &last->contributors) || !rk_slot_set_equal(active, &last->active);
    if (changed) {
        append(contributor_log, &(rk_contributor_change){ticket, *ranks, *active});
    }
    return &rk_contributor_log_at(contributor_log, ticket)->contributors;
}
