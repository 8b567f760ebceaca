/* Which slots took part in each call. Only changes are recorded, so any ticket can be asked about.
 */
#pragma once

#include "shm/queue.h"

typedef struct {
    reknit_ticket first; /* it holds from this call until the next turnout's first */
    rk_slot_set contributors;
    rk_slot_set active;
} rk_turnout;

typedef struct {
    rk_turnout *turnouts;
    size_t count;
    size_t capacity;
    bool loaded;
} rk_attendance;

/* Until the first call, all the slots count as present. */
void rk_attendance_init(rk_attendance *attendance, uint32_t slots);
void rk_attendance_free(rk_attendance *attendance);

/* Takes each completed call in order, and returns its contributors. */
const rk_slot_set *rk_attendance_record(rk_attendance *attendance, reknit_ticket ticket,
                                        rk_call_kind kind, const rk_slot_set *ranks);
