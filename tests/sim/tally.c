#include "sim/tally.h"

#include <stdio.h>
#include <string.h>

#include "sim/world.h"

static const char *const names[] = {
    /* Faults */
    "trainer crash", "pod deleted", "pod deleted by force", "sidecar restart", "node powered off",
    "several pods deleted", "freeze", "member isolated", "partition", "one-way partition",
    "pair cut off", "control links reset", "data link reset", "store outage",
    "store outage for some", "store unreliable", "store touched by another",
    "write applied, reported failed", "write applied late", "replacement withheld",
    "trainer withheld", "wrong environment", "address reused", "result evicted",
    /* Paths */
    "take-over", "leader without a slot", "minority leader", "eviction by a minority",
    "lost: closed", "lost: silent", "lost: pod_gone", "lost: restarted", "lost: link",
    "evicted member rejoins", "extra pod seated", "epoch for a link alone",
    "plans of rival leaders", "staged checkpoint committed by plan",
    "staged checkpoint dropped by plan", "survivor caught up", "newcomer interrupted",
    "local part transferred", "load waits for a staged checkpoint", "call outlives its trainer",
    "pause after finalize", "trained through an outage",
    /* Ends */
    "finished in the first epoch", "finished after a recovery", "failed: state lost",
    "failed: local part lost", "rollback in memory", "failed: environments differ",
    "failed: timeout", "member gave up alone"};

static unsigned long counts[RK_COUNT(names)];

void sim_tally(const char *name) {
    size_t i = 0;
    while (strcmp(names[i], name) != 0) {
        RK_ASSERT(i + 1 < RK_COUNT(names));
        i++;
    }
    counts[i]++;
}

bool sim_tally_print(void) {
    bool complete = true;
    size_t rows = (RK_COUNT(names) + 1) / 2;
    for (size_t row = 0; row < rows; row++) {
        for (size_t i = row; i < RK_COUNT(names); i += rows) {
            printf("%8lu  %-*s", counts[i], i < rows ? 36 : 0, names[i]);
            complete &= counts[i] > 0;
        }
        putchar('\n');
    }
    return complete;
}
