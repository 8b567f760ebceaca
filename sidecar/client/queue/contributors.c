#include "client/queue/contributors.h"

#include <stdlib.h>

#include "base/memory.h"
#include "client/world.h"

static void append(rk_contributor_log *contributor_log, const rk_contributor_change *change) {
    contributor_log->changes = rk_grow(contributor_log->changes, &contributor_log->capacity,
                                       contributor_log->count + 1, sizeof *change);
    contributor_log->changes[contributor_log->count++] = *change;
}

static const rk_contributor_change *change_at(const rk_contributor_log *contributor_log,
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
    const rk_contributor_change *last = change_at(contributor_log, ticket);
    bool sets_active = !contributor_log->loaded || kind == RK_CALL_CHECKPOINT;
    contributor_log->loaded |= kind == RK_CALL_LOAD;
    const rk_slot_set *active = sets_active ? ranks : &last->active;
    bool changed =
        !rk_slot_set_equal(ranks, &last->contributors) || !rk_slot_set_equal(active, &last->active);
    if (changed) {
        append(contributor_log, &(rk_contributor_change){ticket, *ranks, *active});
    }
    return &change_at(contributor_log, ticket)->contributors;
}

static int list_ranks(const reknit_world *world, const rk_slot_set *set, int *ranks) {
    int count = 0;
    for (int rank = 0; rank < world->size; rank++) {
        if (rk_slot_set_has(set, (uint32_t)(rank / world->processes))) {
            if (ranks) {
                ranks[count] = rank;
            }
            count++;
        }
    }
    return count;
}

/* False if that is not known. */
static bool look_up(reknit_world *world, reknit_ticket ticket, rk_contributor_change *change) {
    if (rk_world_enter(world) != REKNIT_OK) {
        return false;
    }
    bool known = world->contributor_log.count > 0 && ticket <= world->calls.completed;
    if (known) {
        *change = *change_at(&world->contributor_log, ticket ? ticket : world->calls.waited);
    }
    pthread_mutex_unlock(&world->lock);
    return known;
}

int reknit_active(int *ranks, reknit_world *world) {
    rk_contributor_change change;
    return look_up(world, 0, &change) ? list_ranks(world, &change.active, ranks) : -1;
}

int reknit_contributors(int *ranks, reknit_ticket ticket, reknit_world *world) {
    rk_contributor_change change;
    return look_up(world, ticket, &change) ? list_ranks(world, &change.contributors, ranks) : -1;
}

bool reknit_is_chief(reknit_world *world) {
    rk_contributor_change change;
    return look_up(world, 0, &change) &&
           (int)rk_slot_set_lowest(&change.active) * world->processes == world->rank;
}
