/* The HTTP thread. It serves the figures of stats.h as Prometheus metrics, and as the status page
 * with its WebSocket feed. */
#pragma once

#include "protocol/roster.h"

/* Port 0 means any. `identity` must stay. The port is opened only after rk_status_server_open, and
 * a failure to open it is only logged. */
REKNIT_MUST_USE reknit_status rk_status_server_start(const rk_identity *identity, uint16_t port,
                                                     rk_error *error);

/* For when the trainers have called init, and so have taken any port that they want for
 * themselves. From one thread, as often as it likes. */
void rk_status_server_open(void);
