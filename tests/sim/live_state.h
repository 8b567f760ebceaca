/* Borrowing, lending and images, for a job whose checkpoints are boundaries. */
#pragma once

#include "sim/process.h"

/* The trainer has been given the small part of a boundary. */
void sim_live_state_load(sim_trainer *trainer);

/* True if the trainer must borrow before its next call. It then goes on by itself. */
bool sim_live_state_borrow(sim_trainer *trainer);

/* The member has completed a boundary with RK_FLAG_IMAGE, or has read one from disk. */
void sim_live_state_make_image(sim_process *process);
void sim_live_state_keep_image(sim_data *data);

/* What is true, whatever the member reports. */
bool sim_live_state_is_here(const sim_process *process);

/* True if it is to wait for a message before its next call. */
bool sim_live_state_await_message(sim_trainer *trainer);

/* It has the state, and stands still. */
bool sim_live_state_can_be_read(const sim_trainer *trainer);
