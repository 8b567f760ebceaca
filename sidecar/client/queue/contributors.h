/* Which slots took part in each call. Only changes are recorded, so any ticket can be asked about.
 */
#pragma once

#include "shm/queue.h"

typedef struct {
    reknit_ticket first; /* it holds from this call until the next change's first */
    rk_slot_set contributors;
    rk_slot_set active;
} rk_contributor_change;

typedef struct {
    rk_contributor_change *changes;
    size_t count;
    size_t capacity;
    bool loaded;
} rk_contributor_log;

/* Until the first call, all the slots count as present. */
void rk_contributor_log_init(rk_contributor_log *contributor_log, uint32_t slots);
void rk_contributor_log_free(rk_contributor_log *contributor_log);

/* Takes each completed call in order, and returns its contributors. */
const rk_slot_set *rk_contributor_log_record(rk_contributor_log *contributor_log,
                                             reknit_ticket ticket, rk_call_kind kind,
                                             const rk_slot_set *ranks);

const rk_contributor_change *rk_contributor_log_at(const rk_contributor_log *contributor_log,
                                                   reknit_ticket ticket);
