/* What a dead trainer leaves behind: loaders, exporters, the rest of a pipeline. They may hold a
 * port or a GPU that its successor needs. As a subreaper, reknit-exec becomes their parent. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* A local rank's processes that are no leftovers. Each is a PID, or 0. */
typedef struct {
    pid_t trainer;
    pid_t template;
} rk_kept;

bool rk_is_child(pid_t pid);

/* Sends the signal, which may be 0, to every child of this process that is neither kept nor a
 * living trainer's orphan. Returns whether there was any. Their own children are next, once they
 * have died. */
bool rk_leftovers_signal(const rk_kept *kept, uint32_t count, int number);
