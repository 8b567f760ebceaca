/* What `reknit run` and reknit-exec both need to look after children. */
#pragma once

#include <signal.h>
#include <sys/signalfd.h>
#include <sys/types.h>

#include "base/status.h"

enum {
    RK_EXIT_CANNOT_RUN = 127,
    RK_EXIT_SIGNAL_BASE = 128
};

/* Blocks `signals` and SIGCHLD, and returns a descriptor from which to take them. */
REKNIT_MUST_USE reknit_status rk_signals_open(sigset_t signals, int *fd, rk_error *error);

/* The next signal, or 0 if none comes in time. A negative timeout never passes. */
int rk_signals_next(int fd, int64_t timeout_ms);

/* The same, with the signal's sender and value. */
bool rk_signals_take(int fd, int64_t timeout_ms, struct signalfd_siginfo *taken);

/* Like fork, but the child has no signal blocked, and is killed if its parent dies. */
pid_t rk_process_fork(void);

/* The exit code, or 128 + the signal, as a shell gives it. */
int rk_process_code(int wait_status);

/* In the environment that children inherit. */
void rk_set_variable(const char *name, uint32_t number);

/* $REKNIT_DIR, or else /reknit. */
const char *rk_sidecar_directory(void);
