#include "client/group.h"

#include <stdlib.h>

#include "base/memory.h"
#include "client/world.h"

/* SplitMix64's step, so that every bit of each value reaches every bit of an id. */
static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) + UINT64_C(0x9e3779b97f4a7c15);
    hash = (hash ^ hash >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    hash = (hash ^ hash >> 27) * UINT64_C(0x94d049bb133111eb);
    return hash ^ hash >> 31;
}

/* Takes `members`. NULL if this rank is not among them. */
static reknit_group *find_or_add(reknit_world *world, uint64_t origin, uint32_t *members,
                                 uint32_t size) {
    reknit_group made = {.id = mix(0, origin),
                         .members = members,
                         .size = size,
                         .rank = size,
                         .next = world->everyone.next};
    for (uint32_t i = 0; i < size; i++) {
        made.id = mix(made.id, members[i]);
        if (members[i] == world->everyone.rank) {
            made.rank = i;
        }
    }
    made.id = RK_MAX(made.id, 1);
    reknit_group *group = world->everyone.next;
    while (group && group->id != made.id) {
        group = group->next;
    }
    if (group || made.rank == size) {
        free(members);
        return group;
    }
    group = rk_allocate(1, sizeof *group);
    *group = made;
    world->everyone.next = group;
    return group;
}

static int compare_places(const void *a, const void *b) {
    int64_t left = *(const int64_t *)a;
    int64_t right = *(const int64_t *)b;
    return (left > right) - (left < right);
}

reknit_group *rk_group_split(reknit_world *world, reknit_group *parent, uint64_t name,
                             const rk_split_choice *choices) {
    /* A restarted rank may make its named splits in another order. */
    uint64_t origin = mix(mix(1, parent->id), name ? name : ++parent->unnamed_splits);
    int32_t color = choices[parent->rank].color;
    if (color < 0) {
        return NULL;
    }
    int64_t *places = rk_allocate(parent->size, sizeof *places);
    uint32_t size = 0;
    for (uint32_t rank = 0; rank < parent->size; rank++) {
        if (choices[rank].color == color) {
            places[size++] = ((int64_t)choices[rank].key - INT32_MIN) * RK_MAX_RANKS + rank;
        }
    }
    qsort(places, size, sizeof *places, compare_places);
    uint32_t *members = rk_allocate(size, sizeof *members);
    for (uint32_t i = 0; i < size; i++) {
        uint32_t rank = (uint32_t)(places[i] % RK_MAX_RANKS);
        members[i] = parent->members ? parent->members[rank] : rank;
    }
    free(places);
    return find_or_add(world, origin, members, size);
}

bool rk_groups_have(const reknit_world *world, const reknit_group *group) {
    const reknit_group *known = world->everyone.next;
    while (known && known != group) {
        known = known->next;
    }
    return known != NULL;
}

void rk_groups_free(reknit_world *world) {
    while (world->everyone.next) {
        reknit_group *group = world->everyone.next;
        world->everyone.next = group->next;
        free(group->members);
        free(group);
    }
}

static reknit_status check_members(reknit_world *world, const int *ranks, size_t count) {
    if (!ranks || count == 0) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "a group needs at least 1 rank");
    }
    bool listed[RK_MAX_RANKS] = {0};
    for (size_t i = 0; i < count; i++) {
        if (ranks[i] < 0 || ranks[i] >= world->size) {
            return RK_FAIL(&world->error, REKNIT_INVALID,
                           "the group's member %d is not a rank from 0 to %d", ranks[i],
                           world->size - 1);
        }
        if (listed[ranks[i]]) {
            return RK_FAIL(&world->error, REKNIT_INVALID, "the group lists rank %d twice",
                           ranks[i]);
        }
        listed[ranks[i]] = true;
    }
    return REKNIT_OK;
}

static reknit_status group_of(reknit_world *world, const int *ranks, size_t count, const char *name,
                              reknit_group **group) {
    if (!group) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "`group` is NULL");
    }
    *group = NULL;
    RK_TRY(rk_world_check_open(world));
    RK_TRY(rk_world_check_fixed(world, "a group"));
    RK_TRY(check_members(world, ranks, count));
    uint32_t *members = rk_allocate(count, sizeof *members);
    for (size_t i = 0; i < count; i++) {
        members[i] = (uint32_t)ranks[i];
    }
    rk_signature named = {0};
    rk_signature_set_name(&named, name ? name : "");
    *group = find_or_add(world, named.key, members, (uint32_t)count);
    return REKNIT_OK;
}

reknit_status reknit_group_of(const int *ranks, size_t count, const char *name,
                              reknit_group **group, reknit_world *world) {
    RK_TRY(rk_world_enter(world));
    return rk_world_leave(world, group_of(world, ranks, count, name, group));
}

int reknit_group_rank(const reknit_group *group) {
    return group ? (int)group->rank : -1;
}

int reknit_group_size(const reknit_group *group) {
    return group ? (int)group->size : -1;
}

int reknit_group_ranks(int *ranks, const reknit_group *group) {
    for (uint32_t i = 0; ranks && group && i < group->size; i++) {
        ranks[i] = (int)group->members[i];
    }
    return reknit_group_size(group);
}
