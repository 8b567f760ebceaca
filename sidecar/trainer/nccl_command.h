/* The sidecar's end of shm/nccl_control.h: commands to one trainer. */
#pragma once

#include "trainer/session.h"

typedef struct {
    uint64_t session; /* the serial of the session that it went to */
    uint64_t serial;  /* of the open command, or 0 */
    uint64_t call;    /* its number in the queue */
} rk_nccl_command_state;

/* Whether the call is to go by NCCL. Safe on any request. */
rk_nccl_mode rk_nccl_mode_of(const rk_request *request);

/* Issues the command, for the session's next call. */
void rk_nccl_command_issue(rk_nccl_command_state *state, rk_session *session, rk_command command);

bool rk_nccl_command_has_answered(const rk_nccl_command_state *state, const rk_session *session);

/* Raises the abort flag, unless another command has followed. Accepts a NULL session. */
void rk_nccl_command_withdraw(rk_nccl_command_state *state, rk_session *session);

/* Has the input of the session's next call copied to its span. Ask again until it returns true. */
bool rk_nccl_command_stage(rk_nccl_command_state *state, rk_session *session);
