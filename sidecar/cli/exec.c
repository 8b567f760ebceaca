/* reknit-exec runs the trainer, and starts it again at once when its sidecar says so. It is also
 * the preStop hook. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "cli/flags.h"
#include "cli/notice.h"
#include "cli/process.h"
#include "shm/channel.h"

enum {
    SIDECAR_WAIT_MS = 5000, /* enough for the kubelet to restart a sidecar once */
    RECONNECT_MS = 50,
    LAST_REPLY_MS = 2000, /* once told to stop */
};

static const char usage[] =
    "Usage: reknit-exec -- COMMAND...\n"
    "       reknit-exec --notice MS\n\n"
    "The first runs a trainer, and restarts it if it crashes while its job goes on.\n"
    "The second tells the sidecar that its pod ends in MS milliseconds, and waits until the\n"
    "worker has left the job or that time has passed.\n"
    "Both find the sidecar in $REKNIT_DIR, or else in /reknit.\n";

typedef struct {
    int signals;
    pid_t trainer; /* 0 once it has ended */
    int trainer_code;
    int64_t notice_ms; /* that SIGTERM gives */
    bool stopping;
} launcher;

/* As PID 1, this process also inherits the container's orphans. */
static void reap(launcher *self) {
    int status = 0;
    for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (ended == self->trainer) {
            self->trainer = 0;
            self->trainer_code = rk_process_code(status);
        }
    }
}

static bool asks_to_stop(int number) {
    return number == SIGTERM || number == SIGINT || number == RK_SIGNAL_TIME_UP;
}

static void act_on(launcher *self, int number) {
    if (number == SIGCHLD) {
        reap(self);
    } else if (number != 0 && self->trainer != 0) {
        kill(self->trainer, number == RK_SIGNAL_TIME_UP ? SIGTERM : number);
    }
    self->stopping |= asks_to_stop(number);
}

/* Lets the trainer go on until its worker has left the job, the notice has run out, or another
 * signal asks it to stop. Returns the signal to pass on then. */
static int hold_back_sigterm(launcher *self) {
    int64_t deadline = rk_now_ms() + self->notice_ms;
    int channel = -1;
    rk_error ignored;
    if (rk_notice_send("sigterm", self->notice_ms, &channel, &ignored) != REKNIT_OK) {
        return SIGTERM;
    }
    struct pollfd wanted[] = {{.fd = channel, .events = POLLIN},
                              {.fd = self->signals, .events = POLLIN}};
    int number = 0;
    while (!asks_to_stop(number)) {
        act_on(self, number);
        int ready = poll(wanted, RK_COUNT(wanted), (int)RK_MAX(deadline - rk_now_ms(), 0));
        number = ready == 0 || wanted[0].revents ? SIGTERM : rk_signals_next(self->signals, 0);
    }
    close(channel);
    return number;
}

/* Returns false if no signal came in time. */
static bool handle_signal(launcher *self, int64_t timeout_ms) {
    int number = rk_signals_next(self->signals, timeout_ms);
    act_on(self, number == SIGTERM && !self->stopping ? hold_back_sigterm(self) : number);
    return number != 0;
}

static void handle_pending_signals(launcher *self) {
    while (handle_signal(self, 0)) {
    }
}

/* The child sends back its errno if exec fails; otherwise the pipe just closes. */
static reknit_status start_trainer(launcher *self, char **command, rk_error *error) {
    int report[2];
    if (pipe2(report, O_CLOEXEC) != 0) {
        return RK_FAIL_ERRNO(error, "cannot run \"%s\"", command[0]);
    }
    pid_t child = rk_process_fork();
    int failure = child < 0 ? errno : 0;
    if (child == 0) {
        execvp(command[0], command);
        failure = errno;
        _exit(write(report[1], &failure, sizeof failure) < 0 ? EXIT_FAILURE : RK_EXIT_CANNOT_RUN);
    }
    close(report[1]);
    bool failed = child < 0 || read(report[0], &failure, sizeof failure) > 0;
    close(report[0]);
    if (failed) {
        errno = failure;
        return RK_FAIL_ERRNO(error, "cannot run \"%s\"", command[0]);
    }
    self->trainer = child;
    return REKNIT_OK;
}

/* The sidecar may take its time, as when it waits for the roster. */
static reknit_status await_reply(launcher *self, int channel, rk_note *reply, rk_error *error) {
    for (;;) {
        struct pollfd wanted[] = {{.fd = channel, .events = POLLIN},
                                  {.fd = self->signals, .events = POLLIN}};
        if (poll(wanted, RK_COUNT(wanted), self->stopping ? LAST_REPLY_MS : -1) == 0) {
            return RK_FAIL(error, REKNIT_UNAVAILABLE, "the sidecar does not answer");
        }
        if (wanted[0].revents) {
            return rk_channel_receive(channel, reply, error);
        }
        handle_pending_signals(self);
    }
}

static reknit_status ask_once(launcher *self, const rk_note *note, rk_note *reply,
                              rk_error *error) {
    int channel = -1;
    RK_TRY(rk_channel_connect(rk_sidecar_directory(), &channel, error));
    reknit_status status = rk_channel_send(channel, note, error);
    if (status == REKNIT_OK) {
        status = await_reply(self, channel, reply, error);
    }
    close(channel);
    return status;
}

static reknit_status ask(launcher *self, const rk_note *note, rk_note *reply, rk_error *error) {
    int64_t deadline = rk_now_ms() + SIDECAR_WAIT_MS;
    for (;;) {
        reknit_status status = ask_once(self, note, reply, error);
        if (status != REKNIT_UNAVAILABLE || self->stopping || rk_now_ms() >= deadline) {
            return status;
        }
        handle_signal(self, RECONNECT_MS);
    }
}

/* Whatever the trainer's own code: a 0 would have Kubernetes count its index as complete. */
static int code_when_stopped(launcher *self) {
    rk_note note = {.kind = RK_NOTE_EXITED, .value = RK_EXIT_SIGNAL_BASE + SIGTERM};
    rk_note reply;
    rk_error error;
    bool finished =
        ask(self, &note, &reply, &error) == REKNIT_OK && reply.status == REKNIT_FINISHED;
    return finished ? 0 : REKNIT_EXIT_RESTART;
}

/* Returns the note that tells how it ended. */
static rk_note run_trainer(launcher *self, char **command) {
    rk_note note = {.kind = RK_NOTE_EXITED, .value = RK_EXIT_CANNOT_RUN};
    rk_error error;
    if (start_trainer(self, command, &error) != REKNIT_OK) {
        fprintf(stderr, "reknit-exec: %s\n", error.text);
        rk_text_copy(note.text, sizeof note.text, error.text);
        return note;
    }
    while (self->trainer != 0) {
        handle_signal(self, -1);
    }
    handle_pending_signals(self);
    note.value = (uint64_t)self->trainer_code;
    return note;
}

/* The end of PID 1 would kill a hook that is just returning, which Kubernetes reports as failed.
 * The kubelet's SIGTERM follows the hook's end. */
static void await_stop_hook(const launcher *self, uint64_t code) {
    int64_t deadline = rk_now_ms() + LAST_REPLY_MS;
    bool waiting = code == REKNIT_EXIT_RESTART && getpid() == 1 && !self->stopping;
    while (waiting) {
        int number = rk_signals_next(self->signals, RK_MAX(deadline - rk_now_ms(), 0));
        waiting = number != 0 && !asks_to_stop(number);
    }
}

static int supervise(launcher *self, char **command) {
    while (!self->stopping) {
        rk_note note = run_trainer(self, command);
        if (self->stopping) {
            break;
        }
        rk_note reply;
        rk_error error;
        if (ask(self, &note, &reply, &error) != REKNIT_OK) {
            fprintf(stderr, "reknit-exec: the trainer ended with code %d, and then: %s\n",
                    (int)note.value, error.text);
            return note.text[0] ? RK_EXIT_CANNOT_RUN : REKNIT_EXIT_RESTART;
        }
        if (reply.status != REKNIT_RESTART) {
            if (reply.text[0]) {
                fprintf(stderr, "reknit-exec: %s\n", reply.text);
            }
            await_stop_hook(self, reply.value);
            return (int)reply.value;
        }
        handle_pending_signals(self);
    }
    return code_when_stopped(self);
}

static sigset_t forwarded_signals(void) {
    static const int numbers[] = {SIGTERM, SIGINT,  SIGHUP,   SIGQUIT,
                                  SIGUSR1, SIGUSR2, SIGWINCH, RK_SIGNAL_TIME_UP};
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < RK_COUNT(numbers); i++) {
        sigaddset(&signals, numbers[i]);
    }
    return signals;
}

static int refuse(const rk_error *error) {
    fprintf(stderr, "reknit-exec: %s\n", error->text);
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
    if (rk_notice_send("prestop", period_ms, &channel, &error) != REKNIT_OK) {
        fprintf(stderr, "reknit-exec: the notice was not given: %s\n", error.text);
        return 0;
    }
    poll(&(struct pollfd){.fd = channel, .events = POLLIN}, 1, (int)period_ms);
    close(channel);
    return 0;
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
    bool separated = strcmp(first, "--") == 0;
    if (separated ? count < 3 : first[0] == '-') {
        fputs(usage, stderr);
        return RK_EXIT_USAGE;
    }
    launcher self = {0};
    rk_error error;
    if (rk_notice_period(&self.notice_ms, &error) != REKNIT_OK) {
        return refuse(&error);
    }
    if (rk_signals_open(forwarded_signals(), &self.signals, &error) != REKNIT_OK) {
        fprintf(stderr, "reknit-exec: %s\n", error.text);
        return EXIT_FAILURE;
    }
    setenv("LOCAL_RANK", "0", 1);
    setenv("LOCAL_WORLD_SIZE", "1", 1);
    return supervise(&self, arguments + 1 + separated);
}
