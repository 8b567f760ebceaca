#pragma once

#include "base/status.h"

/* Starts a thread that runs until the process ends. */
REKNIT_MUST_USE reknit_status rk_thread_start(const char *name, void *(*run)(void *),
                                              void *argument, rk_error *error);
