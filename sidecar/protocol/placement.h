/* Which members keep a copy of a slot's local checkpoint. */
#pragma once

#include "protocol/roster.h"

/* Fills `holders`, which has room for every slot, and returns their number: the next
 * `replicas` slots that are not dropped, around the ring, those on other nodes first. */
uint32_t rk_placement_holders(const rk_roster *roster, uint32_t owner, uint32_t *holders);
