/* Runs the real protocol code in a simulated cluster, once for each seed.
 * See docs/internals/simulator.md. */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/disk.h"
#include "sim/epoch.h"
#include "sim/faults.h"
#include "sim/nccl.h"
#include "sim/network.h"
#include "sim/pod.h"
#include "sim/restart.h"
#include "sim/store.h"

static char how_to_repeat[512];

static void say_how_to_repeat(int signal_number) {
    (void)signal_number;
    ssize_t written = write(STDERR_FILENO, how_to_repeat, strlen(how_to_repeat));
    (void)written;
    _exit(1);
}

static void dispatch(const sim_event *event) {
    const sim_process *process = event->process;
    if (!process) {
        event->run(event);
    } else if (sim_running(process)) {
        event->run(event);
        sim_check_event(process);
    } else if (!process->dead) {
        /* A process that wakes finds its timers and its sockets ready in any order. */
        sim_after(process->frozen_until - sim_now + sim_below(3), *event);
    }
}

static void run_seed(uint64_t seed) {
    static const char *const scenarios[] = {"outage", "planned", "mild", "rough"};
    sim_world_begin(seed);
    sim_job_draw();
    SIM_TRACE("job",
              "%s scenario, %u to %u workers of %u, %u replicas, %u calls, timeout %" PRId64
              " ms%s",
              scenarios[sim_job.scenario], sim_job.min_workers, sim_job.workers, sim_job.processes,
              sim_job.replicas, sim_job.call_count, sim_job.timeout,
              sim_job.has_disk ? ", checkpoint-dir" : "");
    sim_checks_begin();
    sim_epochs_begin();
    sim_network_begin();
    sim_store_begin();
    sim_disk_begin();
    sim_cluster_begin();
    sim_restart_begin();
    sim_faults_begin();
    for (sim_event event; sim_next_event(&event);) {
        dispatch(&event);
    }
    sim_check_end();
    sim_cluster_end();
    sim_store_end();
    sim_nccl_run();
    sim_world_end();
}

static bool parse_number(const char *text, uint64_t *number) {
    char *end = NULL;
    errno = 0;
    *number = strtoull(text, &end, 10);
    return text[0] >= '0' && text[0] <= '9' && *end == '\0' && errno == 0;
}

int main(int argc, char **argv) {
    uint64_t first = 1;
    uint64_t count = 1;
    bool coverage = false;
    for (int i = 1; i < argc; i++) {
        uint64_t *number = strcmp(argv[i], "--seed") == 0    ? &first
                           : strcmp(argv[i], "--count") == 0 ? &count
                                                             : NULL;
        if (strcmp(argv[i], "--trace") == 0) {
            sim_tracing = true;
        } else if (strcmp(argv[i], "--coverage") == 0) {
            coverage = true;
        } else if (number && i + 1 < argc && parse_number(argv[i + 1], number)) {
            i++;
        } else {
            fprintf(stderr, "usage: %s [--seed N] [--count N] [--trace] [--coverage]\n", argv[0]);
            return 2;
        }
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    signal(SIGABRT, say_how_to_repeat);
    signal(SIGSEGV, say_how_to_repeat);
    for (uint64_t seed = first; seed - first < count; seed++) {
        snprintf(how_to_repeat, sizeof how_to_repeat,
                 "seed %" PRIu64 " failed. Repeat it with: %s --seed %" PRIu64 " --trace\n", seed,
                 argv[0], seed);
        run_seed(seed);
    }
    if (coverage && !sim_coverage_print()) {
        fprintf(stderr, "a fault or a path was never reached\n");
        return 1;
    }
    printf("%" PRIu64 " seeds from %" PRIu64 " kept every promise\n", count, first);
    return 0;
}
