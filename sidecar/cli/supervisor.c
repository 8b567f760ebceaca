#include "cli/supervisor.h"

#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/worker.h"
#include "cli/notice.h"
#include "cli/process.h"
#include "cli/query.h"
#include "disk/owner.h"
#include "net/credentials.h"
#include "roster/store.h"

enum {
    LOOK_MS = 2000,      /* between looks at the roster, when no child has news */
    CLOSE_LOOK_MS = 100, /* the same, while a worker is stopped */
    GRACE_MS = 3000,     /* for trainers to end by themselves, and again after SIGTERM */
    SHORT_RUN_MS = 30000,
    FIRST_BACKOFF_MS = 250,
    MOST_DOUBLINGS = 5,
    MOST_SIDECAR_FAILURES = 5,
};

typedef struct {
    rk_worker worker;
    uint32_t starts;
    uint32_t short_runs;       /* in a row, that ended with nobody killing them */
    uint32_t sidecar_failures; /* among those */
    int64_t started_at;
    int64_t stopped_at; /* 0 unless its sidecar is stopped */
    int64_t start_at;   /* when its next start is due; 0 if none is */
    int64_t kill_at;    /* 0 unless its trainer has outlived a sidecar that left the job */
    bool gave_up;       /* its trainer took the job for failed, and the roster is unchanged since */
} supervised;

typedef struct {
    const rk_local_job *job;
    int signals;
    rk_store *store;
    rk_roster roster; /* the last that could be read */
    supervised *workers;
    uint32_t count;
    int64_t deserted_at; /* 0 while some worker runs */
    int interruption;    /* a signal, or 0 */
    int exit_code;
    bool ending;
    rk_error failure; /* empty while the job has not failed */
} supervisor;

static bool has_failed(const supervisor *self) {
    return self->failure.text[0] != '\0';
}

static bool has_finished(const supervisor *self) {
    return self->roster.phase == RK_PHASE_FINISHED;
}

static bool is_running(const supervised *one) {
    return one->worker.launcher != 0 && one->stopped_at == 0;
}

static bool is_seated(const supervisor *self, const supervised *one) {
    for (uint32_t i = 0; i < rk_roster_seats(&self->roster); i++) {
        const rk_identity *member = &self->roster.slots[i].member;
        if (member->incarnation != 0 && strcmp(member->pod_uid, one->worker.pod_uid) == 0) {
            return true;
        }
    }
    return false;
}

static uint32_t count_running(const supervisor *self) {
    uint32_t running = 0;
    for (uint32_t i = 0; i < self->count; i++) {
        running += is_running(&self->workers[i]);
    }
    return running;
}

/* A roster that cannot be read is for the sidecars to report. */
static void read_roster(supervisor *self) {
    rk_roster newest = {0};
    rk_error ignored;
    if (self->store->read(self->store, &newest, &ignored) == REKNIT_OK &&
        newest.revision > self->roster.revision) {
        rk_roster_copy(&self->roster, &newest);
        for (uint32_t i = 0; i < self->count; i++) {
            self->workers[i].gave_up = false;
        }
    }
    rk_roster_free(&newest);
    if (self->roster.phase == RK_PHASE_FAILED && !has_failed(self)) {
        rk_error_set(&self->failure, "%s",
                     self->roster.reason[0] ? self->roster.reason : "the roster gives no reason");
    }
}

/* A spare has nothing to give up. */
static bool may_still_train(const supervisor *self, const supervised *one) {
    bool formed = self->roster.epoch > 0;
    return is_running(one) && !one->gave_up &&
           (formed ? is_seated(self, one) : one->worker.id < self->job->settings.workers);
}

/* Sidecars that cannot reach the roster cannot write there that the job has failed. */
static void note_giving_up(supervisor *self, supervised *one) {
    one->gave_up = true;
    for (uint32_t i = 0; i < self->count; i++) {
        if (may_still_train(self, &self->workers[i])) {
            return;
        }
    }
    cJSON *state = NULL;
    rk_error ignored;
    bool told = rk_query_state(one->worker.directory, &state, &ignored) == REKNIT_OK &&
                rk_json_text(state, "reason")[0];
    rk_error_set(&self->failure, "every trainer has given up: %s",
                 told ? rk_json_text(state, "reason") : "the roster cannot be reached");
    cJSON_Delete(state);
}

static void note_sidecar_failure(supervisor *self, supervised *one, int status) {
    bool never_started = one->starts == 1 && WIFEXITED(status);
    if (++one->sidecar_failures >= MOST_SIDECAR_FAILURES || never_started) {
        rk_error_set(&self->failure, "the sidecar of %s %s (exit code %d); its own lines say why",
                     rk_worker_name(one->worker.id).text,
                     never_started ? "cannot start" : "keeps failing", rk_process_code(status));
    }
}

static int64_t restart_delay_ms(const supervisor *self, const supervised *one) {
    int64_t backoff_ms = 0;
    if (one->short_runs > 1) {
        backoff_ms = (int64_t)FIRST_BACKOFF_MS << RK_MIN(one->short_runs - 2, MOST_DOUBLINGS);
    }
    return RK_MAX(self->job->settings.restart_delay_ms, backoff_ms);
}

static void handle_loss(supervisor *self, supervised *one, bool of_sidecar, int status) {
    int code = rk_process_code(status);
    bool preempted = one->kill_at != 0 || (!of_sidecar && code == REKNIT_EXIT_RESTART);
    bool killed = preempted || code == RK_EXIT_SIGNAL_BASE + SIGKILL;
    if (killed || rk_now_ms() - one->started_at > SHORT_RUN_MS) {
        one->short_runs = one->sidecar_failures = 0;
    }
    one->short_runs += !killed;
    if (of_sidecar && !killed) {
        note_sidecar_failure(self, one, status);
    } else if (!of_sidecar && code == REKNIT_EXIT_FAILED) {
        note_giving_up(self, one);
    }
    rk_worker_kill(&one->worker, self->job);
    one->stopped_at = one->kill_at = 0;
    if (has_failed(self)) {
        return;
    }
    int64_t delay_ms = restart_delay_ms(self, one);
    one->start_at = rk_now_ms() + delay_ms;
    rk_log(RK_WARN, "worker_ended",
           RK_FIELDS(RK_NUMBER("worker", one->worker.id),
                     RK_TEXT("part", of_sidecar ? "sidecar" : "reknit-exec"),
                     RK_NUMBER("code", code), RK_NUMBER("delay_ms", delay_ms)),
           "%s has ended, and starts again in %s.", rk_worker_name(one->worker.id).text,
           rk_text_duration(delay_ms).text);
}

/* A worker that is lost or displaced after the job finished takes nothing from the result. */
static void handle_exit_after_finish(supervisor *self, const supervised *one, int status) {
    int code = rk_process_code(status);
    bool of_another = code == REKNIT_EXIT_FAILED && !is_seated(self, one);
    if (WIFEXITED(status) && code != 0 && code != REKNIT_EXIT_RESTART && !of_another) {
        rk_log(RK_ERROR, "trainer_failed",
               RK_FIELDS(RK_NUMBER("worker", one->worker.id), RK_NUMBER("code", code)),
               "The job finished, but then the trainer of %s ended with code %d.",
               rk_worker_name(one->worker.id).text, code);
        self->exit_code = self->exit_code ? self->exit_code : code;
    }
}

/* As in a pod, the trainer gets SIGTERM and some time to act on it. */
static void stop_trainers(supervised *one) {
    kill(one->worker.launcher, RK_SIGNAL_TIME_UP);
    one->kill_at = rk_now_ms() + GRACE_MS;
}

static void kill_if_due(const supervised *one) {
    if (one->kill_at != 0 && one->kill_at <= rk_now_ms() && one->worker.launcher != 0) {
        kill(one->worker.launcher, SIGKILL);
    }
}

static void handle_child(supervisor *self, supervised *one, pid_t child, int status) {
    bool is_sidecar = child == one->worker.sidecar;
    if (WIFSTOPPED(status) || WIFCONTINUED(status)) {
        if (is_sidecar) {
            one->stopped_at = WIFSTOPPED(status) ? rk_now_ms() : 0;
            one->start_at = 0;
        }
        return;
    }
    *(is_sidecar ? &one->worker.sidecar : &one->worker.launcher) = 0;
    read_roster(self);
    if (self->ending || has_failed(self)) {
        return;
    }
    if (has_finished(self)) {
        if (!is_sidecar && one->worker.sidecar != 0) {
            handle_exit_after_finish(self, one, status);
        }
    } else if (is_sidecar && rk_process_code(status) == 0 && one->worker.launcher != 0) {
        stop_trainers(one);
    } else {
        handle_loss(self, one, is_sidecar, status);
    }
}

static void await_news(supervisor *self, int64_t timeout_ms) {
    int number = rk_signals_next(self->signals, RK_MAX(timeout_ms, 0));
    if (number != 0 && number != SIGCHLD) {
        self->interruption = number;
        self->ending = true;
    }
    int status = 0;
    for (pid_t child; (child = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
        for (uint32_t i = 0; i < self->count; i++) {
            supervised *one = &self->workers[i];
            if (child == one->worker.sidecar || child == one->worker.launcher) {
                handle_child(self, one, child, status);
            }
        }
    }
}

/* A silent worker is left as it is until its replacement is due, so it may wake before then. */
static void watch_silent(supervisor *self, supervised *one) {
    const rk_settings *settings = &self->job->settings;
    if (one->stopped_at == 0 || rk_now_ms() - one->stopped_at < settings->heartbeat_timeout_ms) {
        return;
    }
    if (has_finished(self)) {
        rk_worker_kill(&one->worker, self->job);
        one->stopped_at = 0;
    } else if (one->start_at == 0 && !is_seated(self, one)) {
        one->start_at = rk_now_ms() + settings->restart_delay_ms;
        rk_log(RK_WARN, "worker_silent",
               RK_FIELDS(RK_NUMBER("worker", one->worker.id),
                         RK_NUMBER("delay_ms", settings->restart_delay_ms)),
               "%s is stopped and holds no slot; it is replaced in %s.",
               rk_worker_name(one->worker.id).text,
               rk_text_duration(settings->restart_delay_ms).text);
    }
}

static void start_if_due(supervisor *self, supervised *one) {
    if (one->start_at == 0 || one->start_at > rk_now_ms() || has_finished(self)) {
        return;
    }
    rk_worker_kill(&one->worker, self->job);
    one->start_at = one->stopped_at = 0;
    one->started_at = rk_now_ms();
    one->starts++;
    rk_error error;
    if (rk_worker_start(&one->worker, self->job, &error) != REKNIT_OK) {
        self->failure = error;
    }
}

/* With no sidecar running, nobody else keeps the deadline. */
static void check_somebody_runs(supervisor *self) {
    const rk_settings *settings = &self->job->settings;
    int64_t patience_ms = RK_MAX(settings->rejoin_timeout_ms, settings->heartbeat_timeout_ms);
    if (count_running(self) > 0 || has_finished(self)) {
        self->deserted_at = 0;
    } else if (self->deserted_at == 0) {
        self->deserted_at = rk_now_ms();
    } else if (rk_now_ms() - self->deserted_at >= patience_ms) {
        rk_error_set(&self->failure,
                     "every worker has been stopped or down for %s (rejoin-timeout)",
                     rk_text_duration(patience_ms).text);
    }
}

static int64_t time_to_wait_ms(const supervisor *self) {
    int64_t wait_ms = self->deserted_at ? CLOSE_LOOK_MS : LOOK_MS;
    for (uint32_t i = 0; i < self->count; i++) {
        const supervised *one = &self->workers[i];
        if (one->start_at != 0 && !has_finished(self)) {
            wait_ms = RK_MIN(wait_ms, one->start_at - rk_now_ms());
        } else if (one->stopped_at != 0 || one->kill_at != 0) {
            wait_ms = RK_MIN(wait_ms, CLOSE_LOOK_MS);
        }
    }
    return wait_ms;
}

static bool is_over(const supervisor *self) {
    bool trainers_left = false;
    for (uint32_t i = 0; i < self->count; i++) {
        trainers_left |= self->workers[i].worker.launcher != 0;
    }
    return self->ending || has_failed(self) || (has_finished(self) && !trainers_left);
}

static void keep_workers_going(supervisor *self) {
    while (!is_over(self)) {
        read_roster(self);
        for (uint32_t i = 0; i < self->count && !has_failed(self); i++) {
            watch_silent(self, &self->workers[i]);
            kill_if_due(&self->workers[i]);
            start_if_due(self, &self->workers[i]);
        }
        if (!has_failed(self)) {
            check_somebody_runs(self);
        }
        if (!is_over(self)) {
            await_news(self, time_to_wait_ms(self));
        }
    }
}

/* A further signal cuts it short. */
static void await_trainers(supervisor *self, int64_t patience_ms) {
    int64_t deadline = rk_now_ms() + patience_ms;
    self->interruption = 0;
    while (count_running(self) > 0 && rk_now_ms() < deadline && self->interruption == 0) {
        await_news(self, deadline - rk_now_ms());
    }
}

static void signal_launchers(const supervisor *self, int number) {
    for (uint32_t i = 0; i < self->count; i++) {
        if (self->workers[i].worker.launcher != 0) {
            kill(self->workers[i].worker.launcher, number);
        }
    }
}

/* Only a checkpoint on disk outlives the run, so nothing else is worth a long wait. */
static void preempt_workers(supervisor *self) {
    int64_t notice_ms = self->job->notice_ms;
    if (!self->job->settings.checkpoint_dir[0]) {
        notice_ms = RK_MIN(notice_ms, GRACE_MS);
    }
    rk_log(RK_WARN, "run_preempted", RK_FIELDS(RK_NUMBER("deadline_ms", notice_ms)),
           "Every worker has a notice of %s. Another signal ends them at once.",
           rk_text_duration(notice_ms).text);
    signal_launchers(self, SIGTERM);
    await_trainers(self, notice_ms);
}

static void end_workers(supervisor *self) {
    self->ending = true;
    if (self->roster.phase == RK_PHASE_FAILED) {
        await_trainers(self, GRACE_MS);
    }
    signal_launchers(self, RK_SIGNAL_TIME_UP);
    await_trainers(self, GRACE_MS);
    /* All stop before any dies, so that none reports the others as lost. */
    for (uint32_t i = 0; i < self->count; i++) {
        if (self->workers[i].worker.sidecar != 0) {
            kill(self->workers[i].worker.sidecar, SIGSTOP);
        }
    }
    for (uint32_t i = 0; i < self->count; i++) {
        rk_worker_kill(&self->workers[i].worker, self->job);
    }
}

static void drop_leases(void *context, void *task) {
    (void)context;
    rk_disk_drop_lease(task, NULL);
}

/* The sidecars were killed, and the next run would wait for their leases. The disk may hang. */
static void free_checkpoint_dir(const rk_local_job *job) {
    rk_worker_options options = {
        .name = "disk-lease", .task_size = sizeof(rk_disk), .capacity = 1, .run = drop_leases};
    rk_worker_thread *thread;
    rk_credentials credentials = {0};
    rk_error ignored;
    if (job->settings.checkpoint_dir[0] &&
        rk_credentials_load(&credentials, job->workspace.credentials, &ignored) == REKNIT_OK &&
        rk_worker_thread_start(&options, &thread, &ignored) == REKNIT_OK) {
        rk_worker_submit(thread,
                         &(rk_disk){job->settings.checkpoint_dir,
                                    rk_disk_job_identity(credentials.link_key, RK_LINK_KEY_SIZE)});
        rk_worker_wait(thread, GRACE_MS);
    }
    rk_credentials_free(&credentials);
}

reknit_status rk_supervise(const rk_local_job *job, int signals, int *exit_code, rk_error *error) {
    supervisor self = {
        .job = job, .signals = signals, .count = job->settings.workers + job->spares};
    RK_TRY(rk_store_open_directory(job->workspace.roster, NULL, &self.store, error));
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    self.workers = rk_allocate(self.count, sizeof *self.workers);
    for (uint32_t i = 0; i < self.count; i++) {
        self.workers[i].worker.id = i;
        self.workers[i].start_at = rk_now_ms();
    }
    keep_workers_going(&self);

    bool failed = has_failed(&self);
    *error = self.failure;
    *exit_code = self.exit_code;
    int interruption = self.interruption;
    if (interruption == SIGTERM && !failed) {
        preempt_workers(&self);
    }
    if (interruption != 0) {
        rk_log(RK_WARN, "run_interrupted", RK_FIELDS(RK_NUMBER("signal", interruption)),
               "Ending every worker.");
        *exit_code = RK_EXIT_SIGNAL_BASE + interruption;
    }
    end_workers(&self);
    free_checkpoint_dir(job);
    self.store->close(self.store);
    rk_roster_free(&self.roster);
    free(self.workers);
    return failed ? REKNIT_FAILED : REKNIT_OK;
}
