/* The sidecar's side of a file that it shares with its trainer. It is a memfd, so a container's
 * small /dev/shm does not limit it, and it goes with its last user. */
#pragma once

#include "shm/queue.h"

/* Mapped whole, with no memory behind it yet. Nobody can change its size. */
REKNIT_MUST_USE reknit_status rk_shared_file_create(const char *name, uint64_t size, int *fd,
                                                    uint8_t **base, rk_error *error);

/* Puts memory behind whole pages, on the caller's account. False if the kernel has none. */
REKNIT_MUST_USE bool rk_shared_file_back(int fd, uint8_t *base, rk_span pages);
