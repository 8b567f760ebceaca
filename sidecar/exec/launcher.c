#include "exec/launcher.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/signature.h"
#include "base/text.h"
#include "cli/nccl_files.h"
#include "cli/notice.h"
#include "cli/process.h"
#include "exec/delegation.h"
#include "exec/hidden_exit.h"
#include "exec/leftovers.h"
#include "exec/queries.h"
#include "exec/template.h"
#include "shm/channel.h"

#define NEVER INT64_MAX

enum {
    SIDECAR_WAIT_MS = 5000, /* enough for the kubelet to restart a sidecar once */
    RECONNECT_MS = 50,
    REWATCH_MS = 1000,
    FLUSH_MS = 100,  /* for a `tee` that outlives its trainer to write the last lines */
    GRACE_MS = 5000, /* for a dismissed trainer's neighbours to end, and again after SIGTERM */
};

typedef enum {
    DUE,
    RUNNING,
    ENDED,  /* and the sidecar is yet to be told */
    ASKING, /* the sidecar may take its time, as when it waits for the roster */
    DONE
} trainer_state;

typedef struct {
    uint32_t rank;
    trainer_state state;
    pid_t pid;
    rk_template template;
    int code;
    bool is_python;   /* and so no shell, which could hide a crash */
    rk_error failure; /* why it could not be started, or empty */
    int channel;      /* while ASKING */
    int64_t start_at; /* while DUE */
    int64_t ended_at;
    int64_t ask_at;
    int64_t give_up_at; /* on a sidecar that does not listen */
} trainer;

typedef struct {
    const rk_launch *launch;
    trainer trainers[RK_MAX_PROCESSES];
    trainer *end;
    int signals;
    int nccl_files;   /* a watch on them, or -1 */
    int watch;        /* on which the sidecar names trainers to kill, or -1 */
    int64_t watch_at; /* when to open it */
    int notice;       /* the sidecar's channel while a SIGTERM is held back, or -1 */
    int64_t notice_ends_at;
    bool stopping;
    int64_t replies_end_at; /* once stopping */
    bool cut_short;         /* a trainer was stopped, and has no result */
    bool dismissed;         /* a trainer may not go on, so the worker cannot */
    int64_t signal_at;      /* when the rest of a dismissed worker get their next signal */
    int next_signal;
    int exit_code;  /* the first result that is not 0 */
    pid_t delegate; /* the reknit-exec that has taken over from this one, or 0 */
    rk_error said;
} launcher;

/* Neighbours tend to fail alike. */
static void say(launcher *self, const char *text) {
    if (text[0] && strcmp(text, self->said.text) != 0) {
        rk_log_plain("reknit-exec: ", text);
        rk_error_set(&self->said, "%s", text);
    }
}

static void note_end(trainer *one, int code) {
    one->state = ENDED;
    one->code = code;
    one->ended_at = one->ask_at = rk_now_ms();
    one->give_up_at = one->ask_at + SIDECAR_WAIT_MS;
}

/* This process also inherits orphans. */
static void reap(launcher *self) {
    int status = 0;
    for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
        for (trainer *one = self->trainers; one < self->end; one++) {
            if (one->state == RUNNING && one->pid == ended) {
                note_end(one, rk_process_code(status));
            } else if (one->template.pid == ended) {
                one->template = (rk_template){0};
            }
        }
    }
}

static void signal_trainers(const launcher *self, int number) {
    for (const trainer *one = self->trainers; one < self->end; one++) {
        if (one->state == RUNNING) {
            kill(one->pid, number);
        }
    }
}

static void stop(launcher *self, int number) {
    if (self->notice >= 0) {
        close(self->notice);
    }
    self->notice = -1;
    self->notice_ends_at = NEVER;
    self->stopping = true;
    self->replies_end_at = RK_MIN(self->replies_end_at, rk_now_ms() + RK_LAST_REPLY_MS);
    signal_trainers(self, number);
}

/* The trainers go on until their worker has left the job, the notice has run out, or another signal
 * asks them to stop. */
static bool hold_back_sigterm(launcher *self) {
    int channel = -1;
    rk_error ignored;
    if (self->stopping || self->dismissed || self->notice >= 0 ||
        rk_notice_send("sigterm", self->launch->notice_ms, &channel, &ignored) != REKNIT_OK) {
        return false;
    }
    self->notice = channel;
    self->notice_ends_at = rk_now_ms() + self->launch->notice_ms;
    return true;
}

static void take_template(launcher *self, pid_t sender, pid_t template) {
    for (trainer *one = self->trainers; one < self->end; one++) {
        if (one->template.woken_at && one->template.pid == sender) {
            one->template.pid = 0;
            one->pid = sender;
            one->state = RUNNING;
            rk_report_restart(one->rank, true);
        }
        if (one->pid == sender) {
            rk_template_replace(&one->template, template);
        }
    }
}

/* At once, as they hold the command's output open. */
static void end_templates(launcher *self) {
    for (trainer *one = self->trainers; one < self->end; one++) {
        rk_template_replace(&one->template, 0);
    }
}

static void handle_signals(launcher *self) {
    struct signalfd_siginfo taken;
    bool child_ended = false;
    while (!self->delegate && rk_signals_take(self->signals, 0, &taken)) {
        int number = (int)taken.ssi_signo;
        if (number == SIGCHLD) {
            child_ended = true; /* what it said before is still queued */
        } else if (number == RK_SIGNAL_TEMPLATE) {
            take_template(self, (pid_t)taken.ssi_pid, taken.ssi_int);
        } else if (number == RK_SIGNAL_DELEGATE) {
            self->delegate = taken.ssi_int == RK_DELEGATE_BEGINS ? (pid_t)taken.ssi_pid : 0;
        } else if (number == SIGINT) {
            stop(self, SIGINT);
        } else if (number != SIGTERM && number != RK_SIGNAL_TIME_UP) {
            signal_trainers(self, number);
        } else if (number == RK_SIGNAL_TIME_UP || !hold_back_sigterm(self)) {
            stop(self, SIGTERM);
        }
    }
    if (child_ended) {
        reap(self);
    }
}

/* The child sends back its errno if exec fails; otherwise the pipe just closes. */
static reknit_status spawn(char **command, pid_t *child, rk_error *error) {
    int report[2];
    if (pipe2(report, O_CLOEXEC) != 0) {
        return RK_FAIL_ERRNO(error, "cannot run \"%s\"", command[0]);
    }
    *child = rk_process_fork();
    int failure = *child < 0 ? errno : 0;
    if (*child == 0) {
        execvp(command[0], command);
        failure = errno;
        _exit(write(report[1], &failure, sizeof failure) < 0 ? EXIT_FAILURE : RK_EXIT_CANNOT_RUN);
    }
    close(report[1]);
    bool failed = *child < 0 || read(report[0], &failure, sizeof failure) > 0;
    close(report[0]);
    errno = failure;
    return failed ? RK_FAIL_ERRNO(error, "cannot run \"%s\"", command[0]) : REKNIT_OK;
}

static bool runs_python(const rk_launch *launch) {
    const char *slash = strrchr(launch->command[0], '/');
    return strncmp(slash ? slash + 1 : launch->command[0], "python", strlen("python")) == 0;
}

static void start(launcher *self, trainer *one) {
    if (one->pid) {
        rk_report_restart(one->rank, false);
    }
    rk_set_variable("LOCAL_RANK", one->rank);
    one->state = RUNNING;
    one->failure.text[0] = '\0';
    one->is_python = runs_python(self->launch);
    if (spawn(self->launch->command, &one->pid, &one->failure) != REKNIT_OK) {
        say(self, one->failure.text);
        note_end(one, RK_EXIT_CANNOT_RUN);
    }
}

/* As a container's restart would. One that cannot be killed is not waited for long. */
static bool has_cleared_leftovers(const launcher *self, const trainer *one) {
    rk_kept kept[RK_MAX_PROCESSES];
    for (const trainer *other = self->trainers; other < self->end; other++) {
        pid_t waking = other->template.woken_at ? other->template.pid : 0;
        kept[other->rank] =
            (rk_kept){other->state == RUNNING ? other->pid : waking, other->template.pid};
    }
    int64_t since = rk_now_ms() - one->ended_at;
    return one->pid == 0 ||
           !rk_leftovers_signal(kept, self->launch->processes, since < FLUSH_MS ? 0 : SIGKILL) ||
           rk_now_ms() - one->start_at > GRACE_MS;
}

static void ask_whom_to_kill(launcher *self, bool first) {
    rk_error ignored;
    rk_packet packet = {.kind = RK_PACKET_WATCH, .value = first};
    if (rk_channel_send(self->watch, &packet, &ignored) != REKNIT_OK) {
        close(self->watch);
        self->watch = -1;
    }
}

/* The sidecar cannot signal the processes of another container. */
static void keep_watch(launcher *self) {
    rk_error ignored;
    if (self->watch >= 0 || rk_now_ms() < self->watch_at) {
        return;
    }
    self->watch_at = rk_now_ms() + REWATCH_MS;
    if (rk_channel_connect(rk_sidecar_directory(), &self->watch, &ignored) == REKNIT_OK) {
        ask_whom_to_kill(self, true);
    } else {
        self->watch = -1;
    }
}

static void kill_as_told(launcher *self) {
    rk_packet reply;
    rk_error ignored;
    if (rk_channel_receive(self->watch, &reply, &ignored) != REKNIT_OK) {
        close(self->watch);
        self->watch = -1;
        return;
    }
    if (reply.text[0]) {
        rk_log_plain("reknit-exec: ", reply.text);
    }
    for (const trainer *one = self->trainers; one < self->end; one++) {
        if (one->state == RUNNING && reply.value >> one->rank & 1) {
            kill(one->pid, SIGKILL);
        }
    }
    ask_whom_to_kill(self, false);
}

static void settle(launcher *self, trainer *one, int code, bool finished) {
    one->state = DONE;
    self->exit_code = self->exit_code ? self->exit_code : code;
    if (!finished && !self->dismissed) {
        self->dismissed = true;
        self->signal_at = rk_now_ms() + GRACE_MS;
    }
}

static void handle_no_reply(launcher *self, trainer *one, reknit_status status, rk_error *error) {
    if (status == REKNIT_UNAVAILABLE && !self->stopping && rk_now_ms() < one->give_up_at) {
        one->state = ENDED;
        one->ask_at = rk_now_ms() + RECONNECT_MS;
        return;
    }
    rk_error_prefix(error, "the trainer ended with code %d, and then", one->code);
    say(self, error->text);
    settle(self, one, one->failure.text[0] ? RK_EXIT_CANNOT_RUN : REKNIT_EXIT_RESTART, false);
}

static reknit_status tell_sidecar(trainer *one, rk_error *error) {
    rk_packet note = {.kind = RK_PACKET_EXITED,
                      .rank = one->rank,
                      .size = (uint32_t)one->pid,
                      .processes = one->is_python,
                      .value = (uint64_t)one->code};
    rk_text_copy(note.text, sizeof note.text, one->failure.text);
    return rk_query_send(&note, &one->channel, error);
}

static void ask(launcher *self, trainer *one) {
    rk_error error;
    one->state = ASKING;
    reknit_status status = tell_sidecar(one, &error);
    if (status != REKNIT_OK) {
        handle_no_reply(self, one, status, &error);
    }
}

static void take_reply(launcher *self, trainer *one) {
    rk_packet reply;
    rk_error error;
    reknit_status status = rk_channel_receive(one->channel, &reply, &error);
    close(one->channel);
    if (status != REKNIT_OK) {
        handle_no_reply(self, one, status, &error);
    } else if (reply.fd_count == 1) {
        one->code = rk_hidden_exit_code(reply.fds[0]);
        ask(self, one);
    } else if (reply.status == REKNIT_RESTART) {
        one->state = DUE;
        one->start_at = rk_now_ms() + (int64_t)reply.value;
        if (reply.value > 0) { /* the crash repeats, and the template may be its cause */
            rk_template_replace(&one->template, 0);
        }
    } else {
        say(self, reply.text);
        settle(self, one, (int)reply.value, reply.status == REKNIT_FINISHED);
    }
}

/* Returns when it next has something to do unprompted. */
static int64_t advance(launcher *self, trainer *one) {
    if (one->state == ASKING && (self->dismissed || rk_now_ms() >= self->replies_end_at)) {
        close(one->channel);
        if (!self->dismissed) {
            say(self, "the sidecar does not answer");
        }
        settle(self, one, REKNIT_EXIT_RESTART, false);
    }
    if ((one->state == DUE || one->state == ENDED) && (self->stopping || self->dismissed)) {
        one->state = DONE;
        self->cut_short = true;
        rk_template_replace(&one->template, 0);
    }
    if (one->state == DUE) {
        bool is_clear = has_cleared_leftovers(self, one);
        rk_nccl_files_remove_abandoned(rk_sidecar_directory());
        if (!is_clear || rk_now_ms() < one->start_at || rk_template_wake(&one->template)) {
            return rk_now_ms() + RECONNECT_MS;
        }
        start(self, one);
    }
    if (one->state == ENDED && rk_now_ms() >= one->ask_at) {
        ask(self, one);
    }
    return one->state == ENDED ? one->ask_at : one->state == ASKING ? self->replies_end_at : NEVER;
}

/* Returns false once every trainer is done. */
static bool advance_all(launcher *self, int64_t *wake_at) {
    if (rk_now_ms() >= self->signal_at) {
        signal_trainers(self, self->next_signal);
        self->next_signal = SIGKILL;
        self->signal_at = rk_now_ms() + GRACE_MS;
    }
    bool was_dismissed = self->dismissed;
    bool busy = false;
    keep_watch(self);
    *wake_at = RK_MIN(RK_MIN(self->signal_at, self->notice_ends_at),
                      self->watch < 0 ? self->watch_at : NEVER);
    for (trainer *one = self->trainers; one < self->end; one++) {
        int64_t due_at = advance(self, one);
        *wake_at = RK_MIN(*wake_at, due_at);
        busy |= one->state != DONE;
    }
    if (self->dismissed != was_dismissed) {
        *wake_at = 0;
    }
    return busy;
}

static void await_news(launcher *self, int64_t wake_at) {
    struct pollfd wanted[4 + RK_MAX_PROCESSES] = {{.fd = self->signals, .events = POLLIN},
                                                  {.fd = self->notice, .events = POLLIN},
                                                  {.fd = self->watch, .events = POLLIN},
                                                  {.fd = self->nccl_files, .events = POLLIN}};
    struct pollfd *channels = wanted + 4;
    for (const trainer *one = self->trainers; one < self->end; one++) {
        channels[one->rank] = (struct pollfd){one->state == ASKING ? one->channel : -1, POLLIN, 0};
    }
    wake_at = RK_MIN(wake_at, rk_nccl_files_claim(self->nccl_files));
    poll(wanted, 4 + self->launch->processes,
         wake_at == NEVER ? -1 : (int)RK_MAX(wake_at - rk_now_ms(), 0));
    handle_signals(self);
    if (wanted[2].revents) {
        kill_as_told(self);
    }
    if (self->notice >= 0 && (wanted[1].revents || rk_now_ms() >= self->notice_ends_at)) {
        stop(self, SIGTERM);
    }
    for (trainer *one = self->trainers; one < self->end; one++) {
        if (channels[one->rank].revents) {
            take_reply(self, one);
        }
    }
}

/* Whatever the trainers' own codes: a 0 would have Kubernetes count the index as complete. */
static int code_when_stopped(void) {
    /* Being stopped after finalize is no failure of the job's. */
    return rk_query_job_has_finished() ? 0 : REKNIT_EXIT_RESTART;
}

static sigset_t forwarded_signals(void) {
    static const int numbers[] = {SIGTERM, SIGINT,  SIGHUP,   SIGQUIT,
                                  SIGUSR1, SIGUSR2, SIGWINCH, RK_SIGNAL_TIME_UP};
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < RK_COUNT(numbers); i++) {
        sigaddset(&signals, numbers[i]);
    }
    sigaddset(&signals, RK_SIGNAL_DELEGATE);
    sigaddset(&signals, RK_SIGNAL_TEMPLATE);
    return signals;
}

/* A worker may leave before the container's preStop hook, Reknit's or the user's, has ended or even
 * begun. The end of PID 1 would kill that hook. The kubelet's SIGTERM follows the hook's end. */
static void await_stop_hook(const launcher *self) {
    bool waiting = self->exit_code == REKNIT_EXIT_RESTART && getpid() == 1 && !self->stopping &&
                   self->notice < 0;
    int64_t deadline =
        rk_now_ms() +
        (waiting && rk_query_sigterm_is_coming() ? self->launch->notice_ms : RK_LAST_REPLY_MS);
    while (waiting) {
        int number = rk_signals_next(self->signals, RK_MAX(deadline - rk_now_ms(), 0));
        waiting = number != 0 && number != SIGTERM && number != SIGINT;
    }
}

static int leave_to_delegate(launcher *self) {
    const trainer *command = self->trainers;
    rk_delegation delegation = {.signals = self->signals,
                                .delegate = self->delegate,
                                .command = command->state == RUNNING ? command->pid : 0,
                                .command_code = command->code,
                                .signalled = self->stopping || self->notice >= 0};
    if (self->watch >= 0) {
        close(self->watch);
    }
    if (delegation.signalled) {
        kill(self->delegate, self->stopping ? RK_SIGNAL_TIME_UP : SIGTERM);
    }
    self->exit_code = rk_delegation_await(&delegation);
    self->stopping = delegation.signalled;
    await_stop_hook(self);
    return self->exit_code;
}

int rk_launcher_run(const rk_launch *launch) {
    launcher self = {.launch = launch,
                     .notice = -1,
                     .watch = -1,
                     .notice_ends_at = NEVER,
                     .replies_end_at = NEVER,
                     .signal_at = NEVER,
                     .next_signal = SIGTERM};
    self.end = self.trainers + launch->processes;
    for (uint32_t rank = 0; rank < launch->processes; rank++) {
        self.trainers[rank].rank = rank;
    }
    rk_error error;
    if (rk_signals_open(forwarded_signals(), &self.signals, &error) != REKNIT_OK ||
        (launch->is_delegate && rk_delegation_report(RK_DELEGATE_BEGINS, &error) != REKNIT_OK)) {
        say(&self, error.text);
        return EXIT_FAILURE;
    }
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    self.nccl_files = rk_nccl_files_watch();
    for (int64_t wake_at = 0; advance_all(&self, &wake_at);) {
        await_news(&self, wake_at);
        if (self.delegate) {
            end_templates(&self);
            return leave_to_delegate(&self);
        }
    }
    end_templates(&self);
    rk_nccl_files_remove_abandoned(rk_sidecar_directory());
    await_stop_hook(&self);
    return self.exit_code == 0 && self.cut_short ? code_when_stopped() : self.exit_code;
}
