/* Makes the replies to a trainer's calls, whether they have just run or are replayed. */
#pragma once

#include "engine/local_ranks.h"
#include "protocol/recovery/checkpoint_timer.h"
#include "telemetry/pause_timer.h"

typedef struct {
    const rk_pause_timer *pause;
    int64_t call_began_us; /* the world's last */
    rk_checkpoint_timer checkpoint;
} rk_call_timing;

/* For any route but RUN and WAIT. An addressed call has then passed its barrier, and any other is
 * answered. FINISHED if the job has ended without the call. */
REKNIT_MUST_USE reknit_status rk_reply_from_journal(rk_local_ranks *ranks, rk_call_timing *timing,
                                                    rk_local_rank *trainer, rk_route route,
                                                    uint64_t position, rk_error *error);
void rk_reply_to_message_call(const rk_local_ranks *ranks, rk_local_rank *trainer);

/* Logs it if a restarted trainer has just caught up. */
void rk_reply_log_replay_done(const rk_local_ranks *ranks, rk_session *session);
