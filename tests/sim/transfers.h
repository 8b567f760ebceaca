/* A plan's transfers. An item moves only when it is next for both its sender and its receiver, as
 * if the links had no buffers, so an order that could deadlock does. */
#pragma once

#include "sim/process.h"

void sim_transfers_begin(sim_process *process);

/* These are about the next item that the process is to receive. */
bool sim_transfer_can_move(const sim_process *process);
void sim_transfer_move(sim_process *process);
