/* Does the member's work with the store on threads of its own, where it may block. */
#pragma once

#include "net/control/control.h"
#include "protocol/membership/member.h"
#include "roster/store.h"

typedef struct rk_roster_io rk_roster_io;

/* It wakes `control` whenever it has something to deliver. */
REKNIT_MUST_USE reknit_status rk_roster_io_start(rk_store *store, rk_control *control,
                                                 rk_roster_io **roster_io, rk_error *error);

void rk_roster_io_read(rk_roster_io *roster_io);
void rk_roster_io_write(rk_roster_io *roster_io, const rk_roster *roster);
void rk_roster_io_watch_pods(rk_roster_io *roster_io, bool wanted);

/* Tells the member what has come back. */
void rk_roster_io_deliver(rk_roster_io *roster_io, rk_member *member, int64_t now);
