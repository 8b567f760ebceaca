#include "trainer/nccl_command.h"

rk_steered rk_nccl_command_steered(const rk_session *session, uint64_t call,
                                   const rk_signature *signature) {
    uint8_t said = session->queue->steered[call % RK_QUEUE_SLOTS];
    if (!said || !rk_call_can_be_steered(signature->kind)) {
        return RK_NOT_STEERED;
    }
    return said == RK_STEERED_OR_STAGED ? RK_STEERED_OR_STAGED : RK_STEERED;
}

static void raise_abort_flag(rk_session *session) {
    /* Relaxed, before a fence that pairs with the trainer's: if it reads any of the next order, it
     * then finds that the serial has changed. */
    atomic_store_explicit(&session->queue->nccl_control.issued, 0, memory_order_relaxed);
    atomic_thread_fence(memory_order_release);
}

void rk_nccl_command_issue(rk_nccl_command_state *crew, rk_session *session, rk_command command) {
    rk_nccl_control *nccl_control = &session->queue->nccl_control;
    command.call = session->completed;
    *crew = (rk_nccl_command_state){session->serial, ++session->orders, session->completed};
    raise_abort_flag(session);
    nccl_control->command = command;
    /* Release: pairs with the trainer's acquire, after which the command is whole. */
    atomic_store_explicit(&nccl_control->issued, crew->order, memory_order_release);
}

bool rk_nccl_command_has_answered(const rk_nccl_command_state *crew, const rk_session *session) {
    /* Acquire: pairs with the trainer's release, after which the answer and the span are whole. */
    return atomic_load_explicit(&session->queue->nccl_control.answered, memory_order_acquire) ==
           crew->order;
}

void rk_nccl_command_withdraw(rk_nccl_command_state *crew, rk_session *session) {
    if (session && crew->order && crew->order == session->orders) {
        raise_abort_flag(session);
    }
    crew->order = 0;
}

bool rk_nccl_command_stage(rk_nccl_command_state *crew, rk_session *session) {
    if (!crew->order || crew->session != session->serial || crew->call != session->completed) {
        rk_nccl_command_issue(crew, session, (rk_command){.kind = RK_COMMAND_STAGE});
    }
    return rk_nccl_command_has_answered(crew, session);
}
