/* Groups. Each is only a list of ranks and a number, which all its members work out alike. */
#pragma once

#include "client/queue/destination.h"

/* What each rank brings to a split. */
typedef struct {
    int32_t color;
    int32_t key;
} rk_split_choice;

/* This rank's part of `parent`, or NULL. `name` is the key in the split's signature. */
reknit_group *rk_group_split(reknit_world *world, reknit_group *parent, uint64_t name,
                             const rk_split_choice *choices);

bool rk_groups_have(const reknit_world *world, const reknit_group *group);
void rk_groups_free(reknit_world *world);
