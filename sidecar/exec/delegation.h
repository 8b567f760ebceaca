/* A command with a launcher, such as `sh -c "prepare && torchrun train.py"`, runs once. The Python
 * package replaces the launcher with a second reknit-exec, which runs and restarts the trainers.
 * The first one then only passes signals on to it, and waits for the rest of the command. */
#pragma once

#include <signal.h>
#include <stdbool.h>

#include "base/status.h"

/* From the second to the first. Its value is RK_DELEGATE_BEGINS, and later the exit code. */
#define RK_SIGNAL_DELEGATE SIGRTMIN

enum {
    RK_DELEGATE_BEGINS = -1
};

/* Tells a launcher in the command how to reach this process. */
void rk_delegation_offer(uint32_t copies);

/* Signals the first reknit-exec. */
reknit_status rk_delegation_report(int value, rk_error *error);

typedef struct {
    int signals;
    pid_t delegate; /* the second reknit-exec, until it has ended */
    pid_t command;  /* until it has ended */
    int delegate_code;
    int command_code;
    bool signalled; /* to end */
} rk_delegation;

/* Returns the worker's exit code, once the command has ended. */
int rk_delegation_await(rk_delegation *self);
