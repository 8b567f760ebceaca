/* The sidecar's end of shm/steering.h: orders to one trainer. */
#pragma once

#include "daemon/life.h"

typedef struct {
    uint64_t life;  /* the serial of the one that it is about */
    uint64_t order; /* the serial of its open order, or 0 */
    uint64_t call;  /* that it is for */
} rk_crew;

/* How the trainer has published a call that is not yet answered. */
rk_steered rk_crew_steered(const rk_life *life, uint64_t call, const rk_signature *signature);

/* Gives the order, for the life's next call. */
void rk_crew_order(rk_crew *crew, rk_life *life, rk_command command);

bool rk_crew_has_answered(const rk_crew *crew, const rk_life *life);

/* Raises the abort flag, unless another order has followed. Accepts a NULL `life`. */
void rk_crew_withdraw(rk_crew *crew, rk_life *life);

/* Has the input of the life's next call copied to its span. Ask again until it returns true. */
bool rk_crew_stage(rk_crew *crew, rk_life *life);
