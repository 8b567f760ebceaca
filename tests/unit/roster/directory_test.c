#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "roster/store.h"
#include "unit/kube/scripted_api.h"
#include "unit/scratch.h"

enum {
    WRITERS = 4,
    WINS_EACH = 150,
    STOPS_MID_WRITE = 20,
};

static char scratch[] = "/tmp/reknit-roster-XXXXXX";
static rk_store *store;
static rk_roster roster;
static rk_error error;

static rk_store *open_store(const char *pod_uid) {
    rk_store *opened = NULL;
    RK_ASSERT(rk_store_open_directory("ring", pod_uid, &opened, &error) == REKNIT_OK);
    return opened;
}

static void set_up(void) {
    cr_assert(mkdtemp(scratch) && chdir(scratch) == 0 && mkdir("ring", 0700) == 0);
    store = open_store(NULL);
}

static void clean_up(void) {
    store->close(store);
    rk_roster_free(&roster);
    remove_scratch(scratch);
}

TestSuite(directory, .init = set_up, .fini = clean_up, .timeout = 120);

static size_t count_files(const char *pattern) {
    glob_t found = {0};
    size_t count = glob(pattern, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

static pid_t fork_child(void) {
    pid_t child = fork();
    RK_ASSERT(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    }
    return child;
}

static int signal_and_wait(pid_t child, int signal_number) {
    int status = 0;
    cr_assert(kill(child, signal_number) == 0 && waitpid(child, &status, WUNTRACED) == child);
    return status;
}

static uint64_t read_revision(void) {
    cr_assert_eq(store->read(store, &roster, &error), REKNIT_OK, "%s", error.text);
    return roster.revision;
}

/* Adds one to the stored revision, and returns whether that won. */
static bool increment(void) {
    RK_ASSERT(store->read(store, &roster, &error) == REKNIT_OK);
    roster.revision++;
    reknit_status status = store->write(store, &roster, &error);
    RK_ASSERT(status == REKNIT_OK || status == REKNIT_MISMATCH || status == REKNIT_UNAVAILABLE);
    return status == REKNIT_OK;
}

Test(directory, a_write_needs_the_newest_version) {
    cr_assert_eq(store->write(store, &roster, &error), REKNIT_MISMATCH);
    cr_assert_eq(read_revision(), 0);
    rk_roster stale = {0};
    rk_roster_copy(&stale, &roster);
    for (roster.revision = 1; roster.revision <= 2; roster.revision++) {
        cr_assert_eq(store->write(store, &roster, &error), REKNIT_OK, "%s", error.text);
        cr_assert_eq(store->write(store, &stale, &error), REKNIT_MISMATCH);
    }
    cr_assert_eq(read_revision(), 2);
    rk_roster_free(&stale);
}

Test(directory, racing_processes_never_both_win) {
    for (int i = 0; i < WRITERS; i++) {
        if (fork_child() == 0) {
            for (int wins = 0; wins < WINS_EACH;) {
                wins += increment();
            }
            _exit(0);
        }
    }
    for (int i = 0; i < WRITERS; i++) {
        int status = -1;
        cr_assert(wait(&status) > 0 && status == 0);
    }
    cr_assert_eq(read_revision(), (uint64_t)WRITERS * WINS_EACH);
    cr_assert_eq(count_files("ring/drafts/*"), 0);
}

static void stop_in_mid_write(pid_t writer) {
    for (;;) {
        cr_assert(WIFSTOPPED(signal_and_wait(writer, SIGSTOP)));
        if (count_files("ring/drafts/*") > 0) {
            return;
        }
        kill(writer, SIGCONT);
        rk_sleep_ms(1);
    }
}

Test(directory, a_stopped_writer_neither_blocks_nor_undoes_a_write) {
    /* The writer's count of its wins; it is read only while the writer is stopped. */
    volatile uint64_t *wins =
        mmap(NULL, sizeof *wins, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    cr_assert(wins != MAP_FAILED);
    pid_t writer = fork_child();
    if (writer == 0) {
        for (;;) {
            *wins += increment();
        }
    }
    for (uint64_t own_wins = 0; own_wins < STOPS_MID_WRITE; own_wins++) {
        stop_in_mid_write(writer);
        cr_assert_eq(read_revision(), *wins + own_wins);
        cr_assert(increment(), "%s", error.text);
        kill(writer, SIGCONT);
    }
    stop_in_mid_write(writer);
    signal_and_wait(writer, SIGKILL);
    cr_assert(increment(), "%s", error.text);
    cr_assert_eq(count_files("ring/drafts/*"), 0);
}

Test(directory, a_damaged_file_is_reported_and_kept) {
    cr_assert(increment());
    cr_assert_eq(truncate("ring/roster.json", 20), 0);
    cr_assert_eq(store->read(store, &roster, &error), REKNIT_INVALID);
    cr_assert_str_eq(error.text, "roster directory ring: roster.json is not JSON");
    cr_assert_eq(store->write(store, &roster, &error), REKNIT_INVALID);
    struct stat file;
    cr_assert(stat("ring/roster.json", &file) == 0 && file.st_size == 20);
}

typedef struct {
    rk_buffer trace;
    int polls;
    void (*before_poll)(int number);
    int poll_limit;
} observer;

static void trace_pods(void *context, const rk_pod *pods, size_t count) {
    observer *self = context;
    rk_put_format(&self->trace, "%d:", self->polls);
    for (size_t i = 0; i < count; i++) {
        rk_put_format(&self->trace, "%s", pods[i].uid);
    }
    rk_put_format(&self->trace, " ");
}

static bool next_poll(void *context) {
    observer *self = context;
    self->before_poll(++self->polls);
    return self->polls <= self->poll_limit;
}

/* The trace has the number of the poll, and the pods, for each report. */
static void assert_reports(void (*before_poll)(int number), int polls, const char *expected) {
    observer self = {.before_poll = before_poll, .poll_limit = polls};
    store->watch_pods(store, trace_pods, next_poll, &self);
    cr_assert_str_eq(rk_buffer_text(&self.trace), expected, "got %s", rk_buffer_text(&self.trace));
    rk_buffer_free(&self.trace);
}

static pid_t start_stopped_pod(const char *uid) {
    pid_t pod = fork_child();
    if (pod == 0) {
        open_store(uid);
        raise(SIGSTOP);
        _exit(1);
    }
    cr_assert_eq(waitpid(pod, NULL, WUNTRACED), pod);
    return pod;
}

static void come_and_go(int poll) {
    static pid_t first;
    static pid_t second;
    if (poll == 2) {
        first = start_stopped_pod("b");
        second = start_stopped_pod("a");
    } else if (poll == 3) {
        signal_and_wait(first, SIGKILL);
        first = start_stopped_pod("b");
    } else if (poll == 4) {
        signal_and_wait(second, SIGKILL);
    } else if (poll == 5) {
        signal_and_wait(first, SIGKILL);
    }
}

Test(directory, a_pod_exists_until_its_process_ends) {
    assert_reports(come_and_go, 5, "1: 2:ab 4:b 5: ");
    cr_assert_eq(count_files("ring/pods/*"), 0);
}

static rk_store *early;
static rk_store *late;

static void interrupt(int poll) {
    if (poll == 1) {
        early = open_store("a");
        cr_assert(increment());
    } else if (poll == 2) {
        cr_assert_eq(rename("ring", "away"), 0);
        early->close(early);
        late = open_store("b");
        cr_assert_eq(late->read(late, &roster, &error), REKNIT_SYSTEM);
        cr_assert_eq(store->write(store, &roster, &error), REKNIT_SYSTEM);
        ASSERT_HAS(error.text, "roster directory ring: cannot open it");
    } else if (poll == 3) {
        cr_assert_eq(renameat2(AT_FDCWD, "away", AT_FDCWD, "ring", RENAME_NOREPLACE), 0);
        cr_assert_eq(late->read(late, &roster, &error), REKNIT_OK);
        cr_assert_eq(roster.revision, 1);
    } else {
        late->close(late);
    }
}

Test(directory, a_missing_directory_is_an_outage) {
    assert_reports(interrupt, 3, "1:a 3:b ");
}

Test(directory, refuses_a_uid_that_is_no_file_name) {
    rk_store *other;
    cr_assert_eq(rk_store_open_directory("ring", "a/b", &other, &error), REKNIT_INVALID);
    cr_assert_eq(rk_store_open_directory("ring", "", &other, &error), REKNIT_INVALID);
}
