/* checkpoint-dir, as disk/disk.h describes it. Writes are slow, so a loss can tear one. */
#pragma once

#include "sim/process.h"

/* An earlier job may have left a checkpoint. */
void sim_disk_begin(void);

/* Writes this member's files of the checkpoint that it has just committed. */
void sim_disk_save(sim_process *process);

void sim_disk_scan(sim_process *process, const rk_rollback *rollback);

/* Fills the journal from the checkpoint that the roster names, and goes live. */
void sim_disk_load(sim_process *process);

/* The newest checkpoint that the job could go back to now. Its position is 0 if there is none. */
rk_saved_id sim_disk_newest(void);

void sim_disk_full_until(int64_t time);
void sim_disk_damage_newest(void);

/* Writes the files that the leader has asked for, if any, of the committed checkpoint. */
void sim_disk_rescue(sim_process *process);
