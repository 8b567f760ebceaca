/* Removes the files that NCCL leaves in /dev/shm when its process is killed.
 *
 * NCCL unlinks a file only once all its users have attached, or when the communicator ends. Its
 * name is random, nothing in it names a process, and /dev/shm may be shared with anyone. But each
 * user keeps it open. So a file is claimed when one of this process's descendants is seen to have
 * it open, and a claimed file is removed once no process at all has. The claims are links in the
 * worker's directory, where they outlast a restart of the container. */
#pragma once

#include <stdint.h>

/* Gives a descriptor that is readable when there is something to claim, or -1. */
int rk_nccl_files_watch(void);

/* Claims new files, and removes those that have been abandoned. Returns when to call it again,
 * whatever the watch says. */
int64_t rk_nccl_files_claim(int watch);

void rk_nccl_files_remove_abandoned(const char *worker_directory);
