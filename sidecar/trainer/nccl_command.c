#include "trainer/nccl_command.h"

rk_nccl_mode rk_nccl_mode_of(const rk_request *request) {
    if (!request->by_nccl || !rk_call_can_use_nccl(request->signature.kind)) {
        return RK_NOT_BY_NCCL;
    }
    return request->by_nccl == RK_BY_NCCL_OR_STAGED ? RK_BY_NCCL_OR_STAGED : RK_BY_NCCL;
}

static void raise_abort_flag(rk_session *session) {
    /* Relaxed, before a fence that pairs with the trainer's: if it reads any of the next command,
     * it then finds that the serial has changed. */
    atomic_store_explicit(&session->queue->nccl_control.issued, 0, memory_order_relaxed);
    atomic_thread_fence(memory_order_release);
}

void rk_nccl_command_issue(rk_nccl_command_state *state, rk_session *session, rk_command command) {
    rk_nccl_control *nccl_control = &session->queue->nccl_control;
    command.call = session->completed;
    *state = (rk_nccl_command_state){session->serial, ++session->nccl_commands, session->completed};
    raise_abort_flag(session);
    nccl_control->command = command;
    /* Release: pairs with the trainer's acquire, after which the command is whole. */
    atomic_store_explicit(&nccl_control->issued, state->serial, memory_order_release);
}

bool rk_nccl_command_has_answered(const rk_nccl_command_state *state, const rk_session *session) {
    /* Acquire: pairs with the trainer's release, after which the answer and the span are whole. */
    return atomic_load_explicit(&session->queue->nccl_control.answered, memory_order_acquire) ==
           state->serial;
}

void rk_nccl_command_withdraw(rk_nccl_command_state *state, rk_session *session) {
    if (session && state->serial && state->serial == session->nccl_commands) {
        raise_abort_flag(session);
    }
    state->serial = 0;
}

bool rk_nccl_command_stage(rk_nccl_command_state *state, rk_session *session) {
    if (!state->serial || state->session != session->serial || state->call != session->completed) {
        rk_nccl_command_issue(state, session, (rk_command){.kind = RK_COMMAND_STAGE});
    }
    return rk_nccl_command_has_answered(state, session);
}
