/* Does the member's work with the store on threads of its own, where it may block. */
#pragma once

#include "net/control.h"
#include "protocol/member.h"
#include "roster/store.h"

typedef struct rk_clerk rk_clerk;

/* It wakes `control` whenever it has something to deliver. */
REKNIT_MUST_USE reknit_status rk_clerk_start(rk_store *store, rk_control *control, rk_clerk **clerk,
                                             rk_error *error);

void rk_clerk_read(rk_clerk *clerk);
void rk_clerk_write(rk_clerk *clerk, const rk_roster *roster);
void rk_clerk_watch_pods(rk_clerk *clerk, bool wanted);

/* Tells the member what has come back. */
void rk_clerk_deliver(rk_clerk *clerk, rk_member *member, int64_t now);
