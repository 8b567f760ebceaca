#pragma once

#include "daemon/herald.h"
#include "protocol/standing.h"

/* Announces who has come and gone by this roster, of a later epoch than the view's. */
void rk_story_tell_slots(rk_herald *herald, const rk_view *before, const rk_roster *roster);
