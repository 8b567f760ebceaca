/* What reknit-exec asks or tells its sidecar, each on a connection of its own. */
#pragma once

#include "shm/channel.h"

enum {
    RK_LAST_REPLY_MS = 2000 /* that the sidecar may take once the trainers are told to stop */
};

/* On success, the caller reads the reply from `channel` and closes that. */
reknit_status rk_query_send(rk_packet *packet, int *channel, rk_error *error);

/* Both are false if the sidecar does not answer in time. */
bool rk_query_job_has_finished(void);
bool rk_query_sigterm_is_coming(void);

/* For the sidecar's log. */
void rk_report_restart(uint32_t rank, bool warm);
