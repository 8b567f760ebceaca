/* One of a worker's processes, across its restarts. */
#pragma once

#include "messages/message_call.h"
#include "messages/relays.h"

/* How the last trainer to call init has fared. */
typedef enum {
    RK_TRAINER_ABSENT, /* none has called it since reknit-exec last asked */
    RK_TRAINER_JOINED,
    RK_TRAINER_REFUSED,
    RK_TRAINER_OUT_OF_MEMORY, /* it was refused memory, for the reason in `refusal` */
    RK_TRAINER_RESTARTING,    /* it was told to start again */
    RK_TRAINER_FINALIZED,
} rk_trainer_state;

typedef struct rk_socket_client rk_socket_client;

typedef struct {
    uint32_t local;
    rk_socket_client *client; /* that has called init, or NULL */
    rk_session *session;      /* from when init is answered */
    rk_message_call message_call;
    rk_relays relays;
    uint64_t logged_stall; /* the id of the last fetch that was reported as overdue */
    int64_t probed_at;

    rk_trainer_state state;
    rk_error refusal;
    uint32_t deaths; /* with the journal's end at `died_at` */
    uint64_t died_at;
} rk_local_rank;

/* A connection to the socket. */
struct rk_socket_client {
    int fd;       /* -1 if there is none */
    bool waiting; /* for the answer to `packet` */
    rk_packet packet;
    rk_local_rank *trainer; /* once it has called init */
};
