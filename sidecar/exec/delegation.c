#include "exec/delegation.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/log.h"
#include "cli/notice.h"
#include "cli/process.h"

#define PID_VARIABLE "REKNIT_EXEC_PID"

void rk_delegation_offer(uint32_t copies) {
    char program[PATH_MAX];
    if (realpath("/proc/self/exe", program)) {
        setenv("REKNIT_EXEC", program, 1);
    }
    rk_set_variable(PID_VARIABLE, (uint32_t)getpid());
    rk_set_variable("REKNIT_EXEC_COPIES", copies);
}

reknit_status rk_delegation_report(int value, rk_error *error) {
    const char *text = getenv(PID_VARIABLE);
    pid_t first = text ? (pid_t)strtol(text, NULL, 10) : 0;
    if (first <= 0) {
        return RK_FAIL(error, REKNIT_INVALID, "--delegate is for a command that reknit-exec runs");
    }
    if (sigqueue(first, RK_SIGNAL_DELEGATE, (union sigval){.sival_int = value}) != 0) {
        return RK_FAIL_ERRNO(error, "the launcher cannot signal the reknit-exec that started it");
    }
    return REKNIT_OK;
}

static void reap(rk_delegation *self) {
    int status = 0;
    for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (ended == self->command) {
            self->command = 0;
            self->command_code = rk_process_code(status);
        }
    }
}

static void take_report(rk_delegation *self, pid_t sender, int value) {
    if (sender == self->delegate && value != RK_DELEGATE_BEGINS) {
        self->delegate = 0;
        self->delegate_code = value;
    } else if (value == RK_DELEGATE_BEGINS) {
        /* Its trainers would find the job finished, and exit 0 without having run. */
        rk_log_plain("reknit-exec: ", "the command starts a second launcher, but a job has only "
                                      "one. Give each a job of its own");
        kill(sender, SIGKILL);
        if (self->command) {
            kill(self->command, SIGKILL);
        }
        self->delegate_code = self->delegate_code ? self->delegate_code : REKNIT_EXIT_FAILED;
    }
}

static void forward(rk_delegation *self, int number) {
    self->signalled |= number == SIGTERM || number == SIGINT || number == RK_SIGNAL_TIME_UP;
    if (self->delegate) {
        kill(self->delegate, number);
    } else if (self->command) {
        kill(self->command, number == RK_SIGNAL_TIME_UP ? SIGTERM : number);
    }
}

int rk_delegation_await(rk_delegation *self) {
    /* The last report may still be queued when the command has ended. */
    struct signalfd_siginfo taken;
    while (true) {
        if (!rk_signals_take(self->signals, self->command ? INT_MAX : 0, &taken)) {
            if (!self->command) {
                break;
            }
        } else if (taken.ssi_signo == SIGCHLD) {
            reap(self);
        } else if ((int)taken.ssi_signo == RK_SIGNAL_DELEGATE) {
            take_report(self, (pid_t)taken.ssi_pid, taken.ssi_int);
        } else {
            forward(self, (int)taken.ssi_signo);
        }
    }
    if (self->delegate && self->delegate_code == 0) {
        rk_log_plain("reknit-exec: ", "the command has ended before its launcher's trainers did");
        return REKNIT_EXIT_RESTART;
    }
    /* A shell may hide the launcher's code, as `torchrun train.py | tee log` does. */
    return self->delegate_code ? self->delegate_code : self->command_code;
}
