#include <unistd.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/notice.h"
#include "cli/process.h"
#include "cli/supervisor.h"

/* Returns the value of --dir, or NULL. */
static const char *parse(char **arguments, rk_local_job *job) {
    const char *directory = NULL;
    int spares = 0;
    const rk_flag flags[] = {
        {"spares", "S", "extra workers, which take a slot when one empties (default 0)",
         .number = &spares, .most = RK_MAX_WORKERS},
        {"dir", "DIR", "for the job's files while it runs (default: a temporary directory)",
         .text = &directory},
        {0}};
    const rk_syntax syntax = {
        .command = "run",
        .usage = "-n N [FLAGS] [SETTINGS] -- COMMAND...",
        .summary = "Runs COMMAND as a job of N workers on this machine, and replaces those that\n"
                   "are lost. Exits 0 if the job finished, and 70 if it failed.",
        .flags = flags,
        .settings = &job->settings,
        .place = RK_IN_RUN,
        .takes_operands = true};
    job->command = rk_flags_parse(&syntax, arguments);
    job->spares = (uint32_t)spares;
    if (job->settings.workers == 0) {
        rk_usage_error(&syntax, "say how many workers to run, as in -n 4");
    }
    int highest_first_port = UINT16_MAX + 1 - (int)job->settings.workers - spares;
    if (job->settings.http_port > highest_first_port) {
        rk_usage_error(&syntax, "each worker takes a port, so --http-port must be at most %d",
                       highest_first_port);
    }
    if (!job->command[0]) {
        rk_usage_error(&syntax, "give the trainer's command, as in -- python train.py");
    }
    rk_error error;
    if (rk_notice_period(&job->notice_ms, &error) != REKNIT_OK) {
        rk_usage_error(&syntax, "%s", error.text);
    }
    return directory;
}

static sigset_t ending_signals(void) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGPIPE);
    /* Under nohup, a hang-up must stay ignored. */
    struct sigaction hang_up;
    if (sigaction(SIGHUP, NULL, &hang_up) == 0 && hang_up.sa_handler != SIG_IGN) {
        sigaddset(&signals, SIGHUP);
    }
    return signals;
}

static reknit_status run_in(const char *directory, rk_local_job *job, int signals, int *exit_code,
                            rk_error *error) {
    uint32_t count = job->settings.workers + job->spares;
    RK_TRY(rk_installation_find(&job->installation, error));
    RK_TRY(rk_workspace_create(&job->workspace, directory, count, error));
    reknit_status status = rk_reaper_start(&job->reaper, count, &job->workspace, error);
    if (status == REKNIT_OK) {
        status = rk_supervise(job, signals, exit_code, error);
        rk_reaper_stop(&job->reaper);
    }
    rk_workspace_remove(&job->workspace);
    return status;
}

int rk_command_run(char **arguments) {
    rk_local_job job = {.settings = rk_settings_default()};
    const char *directory = parse(arguments, &job);
    return rk_run_job(&job, directory);
}

int rk_run_job(rk_local_job *job, const char *directory) {
    rk_log_configure(job->settings.log_format, NULL);
    int signals = -1;
    int exit_code = 0;
    rk_error error;
    reknit_status status = rk_signals_open(ending_signals(), &signals, &error);
    if (status == REKNIT_OK) {
        status = run_in(directory, job, signals, &exit_code, &error);
        close(signals);
    }
    if (status != REKNIT_OK) {
        rk_log(RK_ERROR, "run_failed", NULL, "%s", error.text);
        return status == REKNIT_INVALID ? RK_EXIT_USAGE : REKNIT_EXIT_FAILED;
    }
    return exit_code;
}
