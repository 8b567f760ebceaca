#include "daemon/crew.h"

rk_steered rk_crew_steered(const rk_life *life, uint64_t call, const rk_signature *signature) {
    uint8_t said = life->queue->steered[call % RK_QUEUE_SLOTS];
    if (!said || !rk_call_can_be_steered(signature->kind)) {
        return RK_NOT_STEERED;
    }
    return said == RK_STEERED_OR_STAGED ? RK_STEERED_OR_STAGED : RK_STEERED;
}

static void raise_abort_flag(rk_life *life) {
    /* Relaxed, before a fence that pairs with the trainer's: if it reads any of the next order, it
     * then finds that the serial has changed. */
    atomic_store_explicit(&life->queue->steering.issued, 0, memory_order_relaxed);
    atomic_thread_fence(memory_order_release);
}

void rk_crew_order(rk_crew *crew, rk_life *life, rk_command command) {
    rk_steering *steering = &life->queue->steering;
    command.call = life->completed;
    *crew = (rk_crew){life->serial, ++life->orders, life->completed};
    raise_abort_flag(life);
    steering->command = command;
    /* Release: pairs with the trainer's acquire, after which the command is whole. */
    atomic_store_explicit(&steering->issued, crew->order, memory_order_release);
}

bool rk_crew_has_answered(const rk_crew *crew, const rk_life *life) {
    /* Acquire: pairs with the trainer's release, after which the answer and the span are whole. */
    return atomic_load_explicit(&life->queue->steering.answered, memory_order_acquire) ==
           crew->order;
}

void rk_crew_withdraw(rk_crew *crew, rk_life *life) {
    if (life && crew->order && crew->order == life->orders) {
        raise_abort_flag(life);
    }
    crew->order = 0;
}

bool rk_crew_stage(rk_crew *crew, rk_life *life) {
    if (!crew->order || crew->life != life->serial || crew->call != life->completed) {
        rk_crew_order(crew, life, (rk_command){.kind = RK_COMMAND_STAGE});
    }
    return rk_crew_has_answered(crew, life);
}
