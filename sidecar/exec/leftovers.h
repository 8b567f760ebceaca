/* What a dead trainer leaves behind: loaders, exporters, the rest of a pipeline. They may hold a
 * port or a GPU that its successor needs. As a subreaper, reknit-exec becomes their parent. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Sends the signal, which may be 0, to every child of this process that is neither a trainer nor a
 * living trainer's orphan. `trainers` has a PID, or 0, for each local rank. Returns whether there
 * was any. Their own children are next, once they have died. */
bool rk_leftovers_signal(const pid_t *trainers, uint32_t count, int number);
