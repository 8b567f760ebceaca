#include "cli/worker.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "cli/process.h"
#include "cli/query.h"
#include "shm/channel.h"

enum {
    LONGEST_PROBE_PAUSE_MS = 200
};

typedef struct {
    char **words; /* ends with NULL */
    size_t count;
    size_t capacity;
} command_line;

static void add_word(void *context, const char *word) {
    command_line *line = context;
    line->words = rk_grow(line->words, &line->capacity, line->count + 2, sizeof *line->words);
    line->words[line->count++] = rk_duplicate(word);
    line->words[line->count] = NULL;
}

static _Noreturn void become(const command_line *line) {
    /* Outside the terminal's foreground group, reading it would stop the whole worker, and so
     * could writing to it. */
    int nothing = open("/dev/null", O_RDONLY);
    if (nothing > STDIN_FILENO) {
        dup2(nothing, STDIN_FILENO);
        close(nothing);
    }
    signal(SIGTTOU, SIG_IGN);
    execv(line->words[0], line->words);
    rk_log(RK_ERROR, "start_failed", NULL, "Cannot run %s: %s.", line->words[0], strerror(errno));
    _exit(RK_EXIT_CANNOT_RUN);
}

static _Noreturn void become_sidecar(const rk_worker *worker, const rk_local_job *job) {
    char node[32];
    snprintf(node, sizeof node, "node-%u", worker->id);
    setenv("REKNIT_POD_NAME", rk_worker_name(worker->id).text, 1);
    setenv("REKNIT_POD_UID", worker->pod_uid, 1);
    setenv("REKNIT_POD_IP", "127.0.0.1", 1);
    setenv("REKNIT_NODE_NAME", node, 1);
    unsetenv("REKNIT_POD_INDEX");
    if (worker->id < job->settings.workers) {
        rk_set_variable("REKNIT_POD_INDEX", worker->id);
    }
    rk_settings settings = job->settings;
    if (settings.http_port > 0) {
        settings.http_port += (int)worker->id;
    }
    const char *words[] = {job->installation.reknit,
                           "sidecar",
                           "--dir",
                           worker->directory,
                           "--credentials",
                           job->workspace.credentials,
                           "--roster-dir",
                           job->workspace.roster};
    command_line line = {0};
    for (size_t i = 0; i < RK_COUNT(words); i++) {
        add_word(&line, words[i]);
    }
    rk_settings_to_flags(&settings, add_word, &line);
    become(&line);
}

/* The startup probe. */
static void await_sidecar(const rk_worker *worker) {
    rk_error error;
    for (int64_t pause_ms = 2; rk_query_ready(worker->directory, &error) != REKNIT_OK;
         pause_ms = RK_MIN(pause_ms + 1 + pause_ms / 8, LONGEST_PROBE_PAUSE_MS)) {
        if (kill(worker->sidecar, 0) != 0) {
            _exit(REKNIT_EXIT_RESTART);
        }
        rk_sleep_ms(pause_ms);
    }
}

static _Noreturn void become_launcher(const rk_worker *worker, const rk_local_job *job) {
    await_sidecar(worker);
    setenv(RK_DIRECTORY_VARIABLE, worker->directory, 1);
    setenv("REKNIT_LIBRARY", job->installation.library, 1);
    uint32_t processes = RK_MAX(job->settings.processes, 1);
    rk_set_variable(RK_PROCESSES_VARIABLE, processes);
    rk_set_variable("WORLD_SIZE", job->settings.workers * processes);
    /* The workers share this machine's cores. */
    setenv("OMP_NUM_THREADS", "1", 0);
    command_line line = {0};
    add_word(&line, job->installation.exec);
    add_word(&line, "--");
    for (char **word = job->command; *word; word++) {
        add_word(&line, *word);
    }
    become(&line);
}

/* Both sides set the group, so that it holds whichever runs first. 0 makes a new one. */
static pid_t fork_into_group(pid_t group, const rk_local_job *job) {
    pid_t child = rk_process_fork();
    if (child >= 0) {
        setpgid(child, group);
    }
    if (child == 0) {
        close(job->reaper.parent_pipe);
    }
    return child;
}

reknit_status rk_worker_start(rk_worker *worker, const rk_local_job *job, rk_error *error) {
    rk_short_text name = rk_worker_name(worker->id);
    RK_TRY(rk_path_join(worker->directory, job->workspace.root, name.text, error));
    uint64_t uid[2];
    if (getrandom(uid, sizeof uid, 0) != sizeof uid) {
        return RK_FAIL_ERRNO(error, "cannot draw a UID for %s", name.text);
    }
    snprintf(worker->pod_uid, sizeof worker->pod_uid, "%016" PRIx64 "%016" PRIx64, uid[0], uid[1]);

    pid_t sidecar = fork_into_group(0, job);
    if (sidecar == 0) {
        become_sidecar(worker, job);
    }
    if (sidecar < 0) {
        return RK_FAIL_ERRNO(error, "cannot start the sidecar of %s", name.text);
    }
    job->reaper.groups[worker->id] = worker->group = worker->sidecar = sidecar;

    pid_t launcher = fork_into_group(sidecar, job);
    if (launcher == 0) {
        become_launcher(worker, job);
    }
    if (launcher < 0) {
        return RK_FAIL_ERRNO(error, "cannot start the trainer of %s", name.text);
    }
    worker->launcher = launcher;
    rk_log(RK_INFO, "worker_started",
           RK_FIELDS(RK_NUMBER("worker", worker->id), RK_NUMBER("pid", worker->group)),
           "Started %s in %s.", name.text, worker->directory);
    return REKNIT_OK;
}

void rk_worker_kill(rk_worker *worker, const rk_local_job *job) {
    if (worker->group == 0) {
        return;
    }
    kill(-worker->group, SIGKILL);
    job->reaper.groups[worker->id] = 0;
    /* As a subreaper, this process inherits each member whose parent dies. */
    while (waitpid(-worker->group, NULL, 0) > 0) {
    }
    worker->group = worker->sidecar = worker->launcher = 0;
}
