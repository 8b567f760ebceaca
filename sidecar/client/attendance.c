#include "client/attendance.h"

#include <stdlib.h>

#include "base/memory.h"
#include "client/world.h"

static void append(rk_attendance *attendance, const rk_turnout *turnout) {
    attendance->turnouts = rk_grow(attendance->turnouts, &attendance->capacity,
                                   attendance->count + 1, sizeof *turnout);
    attendance->turnouts[attendance->count++] = *turnout;
}

static const rk_turnout *turnout_at(const rk_attendance *attendance, reknit_ticket ticket) {
    const rk_turnout *turnout = &attendance->turnouts[attendance->count - 1];
    while (turnout->first > ticket) {
        turnout--;
    }
    return turnout;
}

void rk_attendance_init(rk_attendance *attendance, uint32_t slots) {
    rk_slot_set all = rk_slot_set_first(slots);
    append(attendance, &(rk_turnout){.contributors = all, .active = all});
}

void rk_attendance_free(rk_attendance *attendance) {
    free(attendance->turnouts);
}

/* A checkpoint sets the contributors too, so that a rank that loads it knows what its makers do. */
const rk_slot_set *rk_attendance_record(rk_attendance *attendance, reknit_ticket ticket,
                                        rk_call_kind kind, const rk_slot_set *ranks) {
    static const rk_slot_set untold = {0};
    const rk_turnout *last = turnout_at(attendance, ticket);
    bool sets_active = !attendance->loaded || kind == RK_CALL_CHECKPOINT;
    attendance->loaded |= kind == RK_CALL_LOAD;
    const rk_slot_set *active = sets_active ? ranks : &last->active;
    bool changed =
        !rk_slot_set_equal(ranks, &last->contributors) || !rk_slot_set_equal(active, &last->active);
    if (changed && !rk_slot_set_equal(ranks, &untold)) {
        append(attendance, &(rk_turnout){ticket, *ranks, *active});
    }
    return &turnout_at(attendance, ticket)->contributors;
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
static bool look_up(reknit_world *world, reknit_ticket ticket, rk_turnout *turnout) {
    if (rk_world_enter(world) != REKNIT_OK) {
        return false;
    }
    bool known = world->attendance.count > 0 && ticket <= world->flight.completed;
    if (known) {
        *turnout = *turnout_at(&world->attendance, ticket ? ticket : world->flight.waited);
    }
    pthread_mutex_unlock(&world->lock);
    return known;
}

int reknit_active(int *ranks, reknit_world *world) {
    rk_turnout turnout;
    return look_up(world, 0, &turnout) ? list_ranks(world, &turnout.active, ranks) : -1;
}

int reknit_contributors(int *ranks, reknit_ticket ticket, reknit_world *world) {
    rk_turnout turnout;
    return look_up(world, ticket, &turnout) ? list_ranks(world, &turnout.contributors, ranks) : -1;
}

bool reknit_is_chief(reknit_world *world) {
    rk_turnout turnout;
    return look_up(world, 0, &turnout) &&
           (int)rk_slot_set_lowest(&turnout.active) * world->processes == world->rank;
}
