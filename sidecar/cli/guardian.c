#include "cli/guardian.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"

enum {
    DYING_MS = 100 /* for killed sidecars to stop making files */
};

static _Noreturn void guard(const rk_guardian *guardian, int lifeline,
                            const rk_workspace *workspace) {
    /* Out of reach of a signal to the run's group. */
    setsid();
    prctl(PR_SET_NAME, "reknit-guardian");
    char nothing;
    while (read(lifeline, &nothing, 1) < 0 && errno == EINTR) {
    }
    for (uint32_t i = 0; i < guardian->count; i++) {
        if (guardian->groups[i] > 0) {
            kill(-guardian->groups[i], SIGKILL);
        }
    }
    rk_sleep_ms(DYING_MS);
    rk_workspace_remove(workspace);
    _exit(0);
}

reknit_status rk_guardian_start(rk_guardian *guardian, uint32_t count,
                                const rk_workspace *workspace, rk_error *error) {
    size_t size = count * sizeof(pid_t);
    void *shared = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED) {
        return RK_FAIL_ERRNO(error, "cannot map memory");
    }
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) {
        munmap(shared, size);
        return RK_FAIL_ERRNO(error, "cannot make a pipe");
    }
    *guardian = (rk_guardian){.groups = shared, .count = count, .pid = fork(), .lifeline = ends[1]};
    if (guardian->pid == 0) {
        close(ends[1]);
        guard(guardian, ends[0], workspace);
    }
    close(ends[0]);
    if (guardian->pid < 0) {
        rk_error_set_errno(error, "cannot start a process");
        rk_guardian_dismiss(guardian);
        return REKNIT_SYSTEM;
    }
    return REKNIT_OK;
}

void rk_guardian_dismiss(rk_guardian *guardian) {
    /* If it has been reaped, its number may be another process's by now. */
    if (guardian->pid > 0 && waitpid(guardian->pid, NULL, WNOHANG) == 0) {
        kill(guardian->pid, SIGKILL);
        waitpid(guardian->pid, NULL, 0);
    }
    close(guardian->lifeline);
    munmap((void *)guardian->groups, guardian->count * sizeof(pid_t));
}
