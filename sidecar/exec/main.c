/* reknit-exec runs the trainers, and starts one again at once when its sidecar says so. It is also
 * the preStop hook. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/notice.h"
#include "base/signature.h"
#include "cli/flags.h"
#include "cli/install.h"
#include "cli/notice.h"
#include "cli/process.h"
#include "config/values.h"
#include "exec/command.h"
#include "exec/delegation.h"
#include "exec/launcher.h"
#include "exec/template.h"

static const char usage[] =
    "Usage: reknit-exec -- COMMAND...\n"
    "       reknit-exec --notice MS\n\n"
    "The first runs $" RK_PROCESSES_VARIABLE " trainers, or one, and restarts any that crashes\n"
    "while its job goes on.\n"
    "The second tells the sidecar that its pod ends in MS milliseconds, and waits until the\n"
    "worker has left the job or that time has passed.\n"
    "Both find the sidecar in $REKNIT_DIR, or else in /reknit.\n";

static int refuse(const rk_error *error) {
    rk_log_plain("reknit-exec: ", error->text);
    return RK_EXIT_USAGE;
}

/* Exits 0 whatever the sidecar does: the pod ends all the same. */
static int give_notice(const char *period) {
    int64_t period_ms = 0;
    int channel = -1;
    rk_error error;
    if (rk_notice_parse_period("--notice", period, &period_ms, &error) != REKNIT_OK) {
        return refuse(&error);
    }
    if (rk_notice_send(RK_NOTICE_HOOK, period_ms, &channel, &error) != REKNIT_OK) {
        fprintf(stderr, "reknit-exec: the notice was not given: %s\n", error.text);
        return 0;
    }
    poll(&(struct pollfd){.fd = channel, .events = POLLIN}, 1, (int)period_ms);
    close(channel);
    return 0;
}

static reknit_status count_processes(uint32_t *processes, rk_error *error) {
    const char *text = getenv(RK_PROCESSES_VARIABLE);
    *processes = 1;
    if (text && text[0] &&
        rk_parse_count(text, 1, RK_MAX_PROCESSES, processes, error) != REKNIT_OK) {
        rk_error_prefix(error, RK_PROCESSES_VARIABLE "=\"%.80s\"", text);
        return REKNIT_INVALID;
    }
    return REKNIT_OK;
}

/* Puts a folder that lies beside the library first in a search path. */
static void put_first(const char *variable, const char *folder) {
    const char *library = getenv("REKNIT_LIBRARY");
    const char *slash = library ? strrchr(library, '/') : NULL;
    const char *others = getenv(variable);
    others = others ? others : "";
    char *path = NULL;
    if (slash && asprintf(&path, "%.*s/%s%s%s", (int)(slash - library), library, folder,
                          others[0] ? ":" : "", others) > 0) {
        setenv(variable, path, 1);
        free(path);
    }
}

/* First, so that Python runs its sitecustomize.py, which in turn runs the image's own. */
static void supply_python(char *const *command) {
    put_first("PYTHONPATH", RK_PYTHON_NAME);
    const char *path = getenv("PATH");
    if (path && path[0] && rk_sets_pythonpath(command)) {
        put_first("PATH", RK_PYTHON_NAME "/on-path");
    }
}

static int run_command(rk_launch *launch) {
    supply_python(launch->command);
    unsetenv("REKNIT_JOINED");
    bool names_launcher = rk_names_launcher(launch->command);
    rk_templates_allow(launch->command, names_launcher);
    if (names_launcher) {
        launch->processes = 1;
        /* For `--node-rank $RANK`. Any pod may become rank 0, so each prepares as that one does. */
        setenv("RANK", "0", 0);
        setenv("REKNIT_HAS_LAUNCHER", "1", 1);
    }
    rk_delegation_offer(launch->processes);
    if (launch->processes > 1 && rk_delegate_python(launch->command)) {
        launch->processes = 1;
    }
    return rk_launcher_run(launch);
}

static int run_trainers(char **command, bool is_delegate) {
    rk_launch launch = {.command = command, .is_delegate = is_delegate};
    rk_error error;
    if (rk_notice_period(&launch.notice_ms, &error) != REKNIT_OK ||
        count_processes(&launch.processes, &error) != REKNIT_OK) {
        return refuse(&error);
    }
    rk_set_variable("LOCAL_WORLD_SIZE", launch.processes);
    /* Or each would start a thread for every core. */
    if (launch.processes > 1) {
        setenv("OMP_NUM_THREADS", "1", 0);
    }
    if (!is_delegate) {
        return run_command(&launch);
    }
    rk_templates_allow(command, false);
    int code = rk_launcher_run(&launch);
    return rk_delegation_report(code, &error) == REKNIT_OK ? code : EXIT_FAILURE;
}

int main(int count, char **arguments) {
    const char *first = count > 1 ? arguments[1] : "-";
    if (strcmp(first, "--help") == 0 || strcmp(first, "-h") == 0) {
        fputs(usage, stdout);
        return 0;
    }
    if (strcmp(first, "--version") == 0) {
        printf("reknit-exec %s\n", REKNIT_VERSION);
        return 0;
    }
    if (strcmp(first, "--notice") == 0 && count == 3) {
        return give_notice(arguments[2]);
    }
    if (strncmp(first, "--notice=", strlen("--notice=")) == 0 && count == 2) {
        return give_notice(strchr(first, '=') + 1);
    }
    if (strcmp(first, "--delegate") == 0 && count > 2) {
        return run_trainers(arguments + 2, true);
    }
    bool separated = strcmp(first, "--") == 0;
    if (separated ? count < 3 : first[0] == '-') {
        fputs(usage, stderr);
        if (count > 1) {
            fprintf(stderr, "\nreknit-exec: %s is unknown, or has the wrong arguments\n", first);
        }
        return RK_EXIT_USAGE;
    }
    return run_trainers(arguments + 1 + separated, false);
}
