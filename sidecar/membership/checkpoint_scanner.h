/* The membership thread's work in checkpoint-dir, done on threads of its own: it claims and scans
 * the directory for the leader, and keeps the job's lease on it. */
#pragma once

#include "disk/disk.h"
#include "net/control/control.h"
#include "protocol/membership/member.h"
#include "telemetry/events.h"

typedef struct rk_scanner rk_scanner;

typedef struct {
    const rk_disk *disk;
    const char *job_name; /* by which another job that wants the directory is told of this one */
    const rk_member_config *member;
    rk_control *control; /* is woken when there is an answer */
    rk_events *events;
} rk_scanner_options;

REKNIT_MUST_USE reknit_status rk_scanner_start(const rk_scanner_options *options,
                                               rk_scanner **scanner, rk_error *error);

void rk_scanner_ask(rk_scanner *scanner, const rk_rollback *rollback);

/* Tells the member the answer, if there is one, and renews the lease when that is due. Call it
 * several times in a heartbeat timeout. */
void rk_scanner_service(rk_scanner *scanner, rk_member *member, const rk_view *view);

/* From any thread, as the process ends: drops its lease, so that no successor waits for it. */
void rk_scanner_leave(rk_scanner *scanner);
