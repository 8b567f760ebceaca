/* The data thread: it follows the roster, and moves the trainers' calls and their data.
 *
 * Each file here uses only those below it, and only engine.c sees the whole state:
 *
 *   engine.c              the loop, and the steps of a recovery
 *   socket_requests.c     answers what comes by the socket
 *   dispatch.c            takes each call to where it runs
 *   reply.c               makes a call's reply
 *   trainer_lifecycle.c   whether a trainer may join, and what follows when it ends
 *   deadlock.c            finds a wait for a message that will never be sent
 *   status.c              describes it all
 *   drain.c               when a pod with a notice may end
 *   local_ranks.c         the trainers' sessions, and failing the job
 *   socket_server.c       the socket's connections */
#pragma once

#include "config/settings.h"
#include "disk/disk.h"
#include "membership/mailbox.h"
#include "net/data/mesh.h"
#include "telemetry/events.h"

typedef struct {
    const char *pod;
    const char *directory; /* for the socket */
    bool in_cluster;
    const rk_settings *settings;
    uint64_t incarnation;
    const rk_disk *disk;
    rk_mailbox *mailbox;
    rk_events *events;
    rk_mesh *mesh;
} rk_engine_options;

typedef struct rk_engine rk_engine;

/* The engine, and all that the options point to, must last until the process ends. */
REKNIT_MUST_USE reknit_status rk_engine_open(const rk_engine_options *options, rk_engine **opened,
                                             rk_error *error);

/* The thread's function. Its argument is the engine. */
void *rk_engine_run(void *argument);
