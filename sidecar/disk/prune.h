/* Removes checkpoints, in many pods at once and with no lock, as buckets offer none. A pod removes
 * only what is older than two committed checkpoints, so no race can cost the newest two. It removes
 * only Reknit's own names, and follows no link. What it cannot remove waits for the next time. */
#pragma once

#include "disk/folder.h"

/* After `job` has committed `id`. */
void rk_disk_prune(int root, uint64_t job, const rk_saved_id *id, const rk_rollback *rollback);

/* When the disk has no room for `id`: removes older uncommitted checkpoints that nobody has written
 * to lately, which else could keep it full for ever. True if there were any such, idle or not. */
bool rk_disk_make_room(int root, const rk_saved_id *id);
