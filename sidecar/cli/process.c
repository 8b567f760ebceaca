#include "cli/process.h"

#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shm/channel.h"

reknit_status rk_signals_open(sigset_t signals, int *fd, rk_error *error) {
    /* If it came to us ignored, children would vanish without a status. */
    signal(SIGCHLD, SIG_DFL);
    sigaddset(&signals, SIGCHLD);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    *fd = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
    return *fd < 0 ? RK_FAIL_ERRNO(error, "cannot watch for signals") : REKNIT_OK;
}

bool rk_signals_take(int fd, int64_t timeout_ms, struct signalfd_siginfo *taken) {
    struct pollfd wanted = {.fd = fd, .events = POLLIN};
    return poll(&wanted, 1, (int)RK_MIN(timeout_ms, INT_MAX)) > 0 &&
           read(fd, taken, sizeof *taken) == sizeof *taken;
}

int rk_signals_next(int fd, int64_t timeout_ms) {
    struct signalfd_siginfo taken;
    return rk_signals_take(fd, timeout_ms, &taken) ? (int)taken.ssi_signo : 0;
}

pid_t rk_process_fork(void) {
    pid_t parent = getpid();
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (getppid() != parent) {
            _exit(RK_EXIT_SIGNAL_BASE + SIGKILL);
        }
        sigset_t none;
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, NULL);
    }
    return child;
}

int rk_process_code(int wait_status) {
    return WIFSIGNALED(wait_status) ? RK_EXIT_SIGNAL_BASE + WTERMSIG(wait_status)
                                    : WEXITSTATUS(wait_status);
}

void rk_set_variable(const char *name, uint32_t number) {
    char text[16];
    snprintf(text, sizeof text, "%u", number);
    setenv(name, text, 1);
}

const char *rk_sidecar_directory(void) {
    const char *directory = getenv(RK_DIRECTORY_VARIABLE);
    return directory && directory[0] ? directory : RK_DEFAULT_DIRECTORY;
}
