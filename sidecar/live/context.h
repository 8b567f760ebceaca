/* What the parts of live/ share. The rules that they follow are in protocol/recovery/live_state.h.
 *
 *   borrower.c   fetches chunks for a trainer that has restarted
 *   lender.c     answers other members' fetches from this one's trainers
 *   image.c      copies a boundary's lent state into memory, and to checkpoint-dir
 *   disk_feed.c  passes its bytes to the thread that writes them
 *   sizing.c     works out what fits in the memory setting, and says so
 *   export.c     gets a chunk out of a trainer */
#pragma once

#include "messages/transport.h"
#include "protocol/recovery/live_state.h"
#include "trainer/session.h"

typedef struct {
    rk_journal *journal;
    rk_recovery *recovery;
    const rk_roster *roster;
    rk_message_transport *transport;
    rk_session *sessions[RK_MAX_PROCESSES]; /* by local rank; NULL where there is no trainer */
} rk_live_context;
