/* Looks into checkpoint-dir for the leader, on a thread of its own. */
#pragma once

#include "disk/disk.h"
#include "net/control/control.h"
#include "protocol/membership/member.h"

typedef struct rk_scanner rk_scanner;

/* It wakes `control` when it has an answer. A scan before the job begins claims the directory. */
REKNIT_MUST_USE reknit_status rk_scanner_start(const rk_disk *disk, rk_control *control,
                                               rk_scanner **scanner, rk_error *error);

void rk_scanner_ask(rk_scanner *scanner, const rk_rollback *rollback);

/* Tells the member the answer, if there is one. */
void rk_scanner_deliver(rk_scanner *scanner, rk_member *member);
