/* The membership thread: it runs the membership protocol (rk_member), and connects it to the
 * control links, the roster's store and the clock. It sends the heartbeats, so nothing that can
 * block runs here. */
#pragma once

#include "membership/checkpoint_scanner.h"
#include "membership/mailbox.h"
#include "membership/roster_io.h"
#include "telemetry/events.h"

typedef struct {
    rk_control *control;
    rk_member *member;
    rk_roster_io *roster_io;
    rk_scanner *scanner;
    rk_view last_view;

    /* Set by the caller. */
    rk_events *events;
    rk_mailbox *mailbox;
    const rk_disk *disk;
    const char *job_name;
    uint32_t processes;
} rk_membership;

/* Listens where config.identity says, and starts the thread. */
REKNIT_MUST_USE reknit_status rk_membership_start(rk_membership *membership,
                                                  rk_member_config config,
                                                  const rk_credentials *credentials,
                                                  rk_store *store, rk_error *error);
