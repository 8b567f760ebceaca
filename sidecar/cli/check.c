/* `reknit check`. The trainers make the faults and record their tensors: see torch/_probe.py. */
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/process.h"
#include "cli/supervisor.h"

enum {
    FAULTY_STEP = 3,
    FEWEST_STEPS = 8,
    DEFAULT_STEPS = 12,
    MOST_STEPS = 100000,
    NOTICE_MS = 600000,
    POLL_MS = 50,
    LINE_SIZE = 1024,
};

typedef struct {
    const char *name;
    const char *description;
    uint32_t spares;
} trial;

static const trial trials[] = {
    {"undisturbed", "with no fault", 0},
    {"kill", "with a lost worker", 0},
    {"hand-over", "with a preemption", 1},
};

typedef struct {
    rk_local_job job;
    int steps;
    char directory[PATH_MAX];
} check;

typedef struct {
    char text[PATH_MAX + 64];
} path;

static path mark_of(const check *self, const trial *run, const char *name) {
    path found = {""};
    rk_text_append(found.text, sizeof found.text, "%s/%s.%s", self->directory, run->name, name);
    return found;
}

static path record_of(const check *self, const trial *run, int step, uint32_t rank) {
    path found = {""};
    rk_text_append(found.text, sizeof found.text, "%s/%s-%d-%u", self->directory, run->name, step,
                   rank);
    return found;
}

static bool exists(path file) {
    return access(file.text, F_OK) == 0;
}

static _Noreturn void become_job(check *self, const trial *run) {
    path plan = {""};
    rk_text_append(plan.text, sizeof plan.text, "%s %d %s", run->name, self->steps,
                   self->directory);
    setenv("REKNIT_CHECK", plan.text, 1);
    if (!freopen(mark_of(self, run, "log").text, "a", stdout) ||
        dup2(STDOUT_FILENO, STDERR_FILENO) < 0) {
        _exit(RK_EXIT_CANNOT_RUN);
    }
    self->job.spares = run->spares;
    _exit(rk_run_job(&self->job, NULL));
}

/* Prints each step as it ends, and returns the job's exit code. */
static int run_job(check *self, const trial *run) {
    printf("Running %s:", run->description);
    fflush(stdout);
    pid_t job = rk_process_fork();
    if (job == 0) {
        become_job(self, run);
    }
    int status = 0;
    pid_t ended = job < 0 ? -1 : 0;
    for (int step = 1; ended == 0; rk_sleep_ms(POLL_MS)) {
        /* The job would try a trainer that crashes many more times. */
        if (exists(mark_of(self, run, "crashed"))) {
            kill(job, SIGINT);
            waitpid(job, &status, 0);
            puts("\nA trainer crashed.");
            return REKNIT_EXIT_FAILED;
        }
        ended = waitpid(job, &status, WNOHANG);
        for (; exists(record_of(self, run, step, 0)); step++) {
            printf(" %d", step);
        }
        fflush(stdout);
    }
    puts("");
    return ended < 0 ? RK_EXIT_CANNOT_RUN : rk_process_code(status);
}

/* Says so if a tensor differs. A rank records nothing for the step that it borrows for. */
static bool records_agree(const check *self, const trial *run, int step, uint32_t rank) {
    FILE *expected = fopen(record_of(self, trials, step, rank).text, "re");
    FILE *found = fopen(record_of(self, run, step, rank).text, "re");
    char number[LINE_SIZE] = "";
    char line[LINE_SIZE] = "";
    char other[LINE_SIZE] = "";
    bool agree = true;
    if (expected && found && fgets(number, LINE_SIZE, expected) && fgets(other, LINE_SIZE, found)) {
        while (agree && fgets(line, LINE_SIZE, expected)) {
            agree = fgets(other, LINE_SIZE, found) && strcmp(line, other) == 0;
        }
    }
    if (!agree) {
        number[strcspn(number, "\n")] = line[strcspn(line, "\n")] = '\0';
        printf("The run %s first differs at the start of step %s, on rank %u, in%s.\n%s\n",
               run->description, number, rank, line + strcspn(line, " "),
               step <= FAULTY_STEP
                   ? "That is before the fault, so the script is not deterministic."
                   : "Look for something that the loop carries over and State does not keep.");
    }
    if (expected) {
        fclose(expected);
    }
    if (found) {
        fclose(found);
    }
    return agree;
}

static bool agrees(const check *self, const trial *run) {
    const rk_settings *settings = &self->job.settings;
    uint32_t ranks = settings->workers * RK_MAX(settings->processes, 1);
    int step = 0;
    for (; exists(record_of(self, trials, step, 0)); step++) {
        for (uint32_t rank = 0; rank < ranks; rank++) {
            if (!records_agree(self, run, step, rank)) {
                return false;
            }
        }
    }
    if (!exists(mark_of(self, run, "resumed")) ||
        !exists(record_of(self, run, step - 1, ranks - 1))) {
        printf("The run %s ended before a new worker had trained. Try more --steps.\n",
               run->description);
        return false;
    }
    return true;
}

static bool passes(check *self, const trial *run) {
    int code = run_job(self, run);
    if (code != 0) {
        printf("The run %s failed, with exit code %d.\n", run->description, code);
        return false;
    }
    if (run == trials && !exists(record_of(self, run, FEWEST_STEPS - 1, 0))) {
        printf("The check needs %d steps of state.steps or state.batches, and saw fewer.\n",
               FEWEST_STEPS);
        return false;
    }
    return run == trials || agrees(self, run);
}

static void parse(char **arguments, check *self) {
    const rk_flag flags[] = {{"steps", "S", "how many steps each run makes (default 12)",
                              .number = &self->steps, .most = MOST_STEPS},
                             {0}};
    const rk_syntax syntax = {
        .command = "check",
        .usage = "-n N [FLAGS] [SETTINGS] -- COMMAND...",
        .summary = "Runs a PyTorch trainer's first steps with no fault, with a lost worker and\n"
                   "with a preemption. Exits 0 if all give the same bits, and else 1.",
        .flags = flags,
        .settings = &self->job.settings,
        .place = RK_IN_RUN,
        .takes_operands = true};
    self->job.command = rk_flags_parse(&syntax, arguments);
    self->job.notice_ms = NOTICE_MS;
    const rk_settings *settings = &self->job.settings;
    if (settings->workers == 0 || !self->job.command[0]) {
        rk_usage_error(&syntax, "give the workers and the command, as in -n 2 -- python train.py");
    }
    if (self->steps < FEWEST_STEPS) {
        rk_usage_error(&syntax, "--steps must be at least %d", FEWEST_STEPS);
    }
    if (settings->checkpoint_dir[0] ||
        (settings->min_workers > 0 && settings->min_workers < settings->workers)) {
        rk_usage_error(&syntax, "with --checkpoint-dir or --min-workers, the runs would differ");
    }
}

static int remove_entry(const char *name, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(name);
}

int rk_command_check(char **arguments) {
    check self = {.job.settings = rk_settings_default(), .steps = DEFAULT_STEPS};
    parse(arguments, &self);
    const char *parent = getenv("TMPDIR");
    char name[PATH_MAX];
    rk_error error;
    if (rk_path_join(name, parent && parent[0] ? parent : "/tmp", "reknit-check-XXXXXX", &error) !=
            REKNIT_OK ||
        !mkdtemp(name) || !realpath(name, self.directory)) {
        perror("reknit check: cannot make a temporary directory");
        return EXIT_FAILURE;
    }
    for (const trial *run = trials; run < trials + RK_COUNT(trials); run++) {
        if (!passes(&self, run)) {
            printf("Its output is in %s\n", mark_of(&self, run, "log").text);
            return EXIT_FAILURE;
        }
    }
    nftw(self.directory, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
    puts("The script recovers: all three runs have the same bits.");
    return 0;
}
