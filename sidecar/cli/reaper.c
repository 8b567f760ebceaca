#include "cli/reaper.h"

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

static _Noreturn void guard(const rk_reaper *reaper, int parent_pipe,
                            const rk_workspace *workspace) {
    /* Out of reach of a signal to the run's group. */
    setsid();
    prctl(PR_SET_NAME, "reknit-reaper");
    char nothing;
    while (read(parent_pipe, &nothing, 1) < 0 && errno == EINTR) {
    }
    for (uint32_t i = 0; i < reaper->count; i++) {
        if (reaper->groups[i] > 0) {
            kill(-reaper->groups[i], SIGKILL);
        }
    }
    rk_sleep_ms(DYING_MS);
    rk_workspace_remove(workspace);
    _exit(0);
}

reknit_status rk_reaper_start(rk_reaper *reaper, uint32_t count, const rk_workspace *workspace,
                              rk_error *error) {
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
    *reaper = (rk_reaper){.groups = shared, .count = count, .pid = fork(), .parent_pipe = ends[1]};
    if (reaper->pid == 0) {
        close(ends[1]);
        guard(reaper, ends[0], workspace);
    }
    close(ends[0]);
    if (reaper->pid < 0) {
        rk_error_set_errno(error, "cannot start a process");
        rk_reaper_stop(reaper);
        return REKNIT_SYSTEM;
    }
    return REKNIT_OK;
}

void rk_reaper_stop(rk_reaper *reaper) {
    /* If it has been reaped, its number may be another process's by now. */
    if (reaper->pid > 0 && waitpid(reaper->pid, NULL, WNOHANG) == 0) {
        kill(reaper->pid, SIGKILL);
        waitpid(reaper->pid, NULL, 0);
    }
    close(reaper->parent_pipe);
    munmap((void *)reaper->groups, reaper->count * sizeof(pid_t));
}
