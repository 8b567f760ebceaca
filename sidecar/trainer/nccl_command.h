/* The sidecar's end of shm/nccl_control.h: orders to one trainer. */
#pragma once

#include "trainer/session.h"

typedef struct {
    uint64_t session; /* the serial of the one that it is about */
    uint64_t order;   /* the serial of its open order, or 0 */
    uint64_t call;    /* that it is for */
} rk_nccl_command_state;

/* How the trainer has published a call that is not yet answered. */
rk_steered rk_nccl_command_steered(const rk_session *session, uint64_t call,
                                   const rk_signature *signature);

/* Gives the order, for the life's next call. */
void rk_nccl_command_issue(rk_nccl_command_state *crew, rk_session *session, rk_command command);

bool rk_nccl_command_has_answered(const rk_nccl_command_state *crew, const rk_session *session);

/* Raises the abort flag, unless another order has followed. Accepts a NULL `life`. */
void rk_nccl_command_withdraw(rk_nccl_command_state *crew, rk_session *session);

/* Has the input of the life's next call copied to its span. Ask again until it returns true. */
bool rk_nccl_command_stage(rk_nccl_command_state *crew, rk_session *session);
