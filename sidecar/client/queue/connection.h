/* The process's one connection to its sidecar. Its closing tells the sidecar that the trainer has
 * died, so no forked child keeps it open. */
#pragma once

#include "shm/channel.h"

#define RK_NO_DEADLINE INT64_MAX
#define RK_SIDECAR_GONE "the sidecar has gone, so this trainer must start again"

typedef struct {
    int fd;             /* -1 until it is open */
    unsigned process;   /* tells a forked child from its parent */
    int64_t give_up_ms; /* when to stop waiting for a sidecar that is restarting */
} rk_connection;

void rk_connection_init(rk_connection *connection);
bool rk_connection_is_inherited(const rk_connection *connection);

/* Names the socket of live state, which a forked child closes too, or -1 before it is closed. */
void rk_connection_set_state_socket(int fd);

/* The waits here and in the queue's return INTERRUPTED at a deadline, and after a signal if they
 * have one. That sets no error. This gives the deadline for a wait that starts now. */
int64_t rk_wait_deadline(bool interruptible);

struct pollfd;
REKNIT_MUST_USE reknit_status rk_wait_poll(struct pollfd *fds, size_t count, int64_t deadline,
                                           rk_error *error);

/* INVALID if the process has a connection already, or was not started with a sidecar. */
REKNIT_MUST_USE reknit_status rk_connection_open(rk_connection *connection, int64_t deadline,
                                                 rk_error *error);

REKNIT_MUST_USE reknit_status rk_connection_receive(rk_connection *connection, int64_t deadline,
                                                    rk_packet *packet, rk_error *error);

bool rk_connection_has_closed(const rk_connection *connection);

/* Hangs up, and leaves the descriptor valid for threads that poll it. */
void rk_connection_shut(rk_connection *connection);

void rk_connection_close(rk_connection *connection);
