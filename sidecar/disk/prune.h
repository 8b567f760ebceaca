/* Removing checkpoints, in many pods at once and with no lock. A pod removes only what is older
 * than the checkpoint that it works on, so one that runs late cannot harm a newer one. It removes
 * only the vault's own names, and follows no link. What it cannot remove waits for the next time.
 */
#pragma once

#include "disk/folder.h"

/* After `id` is sealed. */
void rk_disk_prune(int root, const rk_saved_id *id);

/* When the disk has no room for `id`: removes older unsealed checkpoints that nobody has written to
 * lately, which else could keep it full for ever. True if there were any. */
bool rk_disk_make_room(int root, const rk_saved_id *id);
