/* A sidecar's control thread: the real member, wired to the network, the store and recovery. */
#pragma once

#include "sim/process.h"

void sim_sidecar_start(sim_process *process, const rk_identity *identity);

/* The member has been told something, and is to be advanced. */
void sim_sidecar_wake(sim_process *process);

/* Hands recovery's status over, if it has changed. */
void sim_sidecar_publish(sim_process *process);
