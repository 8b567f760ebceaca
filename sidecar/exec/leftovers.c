#include "exec/leftovers.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

/* Only a child can be waited for. */
bool rk_is_child(pid_t pid) {
    siginfo_t ignored;
    return waitid(P_PID, (id_t)pid, &ignored, WEXITED | WNOHANG | WNOWAIT) == 0;
}

/* The one that it was started with, or UINT32_MAX. */
static uint32_t local_rank_of(pid_t pid) {
    static const char prefix[] = "LOCAL_RANK=";
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/environ", (int)pid);
    FILE *file = fopen(path, "re");
    if (!file) {
        return UINT32_MAX;
    }
    uint32_t rank = UINT32_MAX;
    char *variable = NULL;
    size_t size = 0;
    while (getdelim(&variable, &size, '\0', file) > 0) {
        if (strncmp(variable, prefix, strlen(prefix)) == 0) {
            rank = (uint32_t)strtoul(variable + strlen(prefix), NULL, 10);
        }
    }
    free(variable);
    fclose(file);
    return rank;
}

static bool is_left_over(pid_t pid, const rk_kept *kept, uint32_t count) {
    for (uint32_t rank = 0; rank < count; rank++) {
        if (kept[rank].trainer == pid || kept[rank].template == pid) {
            return false;
        }
    }
    uint32_t rank = local_rank_of(pid);
    return rank >= count || kept[rank].trainer == 0;
}

bool rk_leftovers_signal(const rk_kept *kept, uint32_t count, int number) {
    DIR *processes = opendir("/proc");
    if (!processes) {
        return false;
    }
    bool any = false;
    for (const struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        any |=
            pid > 0 && rk_is_child(pid) && is_left_over(pid, kept, count) && kill(pid, number) == 0;
    }
    closedir(processes);
    return any;
}
