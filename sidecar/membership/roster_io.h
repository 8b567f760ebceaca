/* Reads and writes the roster, and watches the job's pods, on background threads. These calls to
 * the store can block, which the membership thread must not. Its functions are for that thread. */
#pragma once

#include "net/control/control.h"
#include "protocol/membership/member.h"
#include "roster/store.h"

typedef struct rk_roster_io rk_roster_io;

/* It wakes `control` whenever it has something to deliver. */
REKNIT_MUST_USE reknit_status rk_roster_io_start(rk_store *store, rk_control *control,
                                                 rk_roster_io **roster_io, rk_error *error);

/* One read or write at a time: the last one's result must have been delivered. */
void rk_roster_io_read(rk_roster_io *io);
void rk_roster_io_write(rk_roster_io *io, const rk_roster *roster);

void rk_roster_io_watch_pods(rk_roster_io *io, bool wanted);

/* Gives the member the result and the list of pods that have come since the last call, if any. */
void rk_roster_io_deliver(rk_roster_io *io, rk_member *member, int64_t now);
