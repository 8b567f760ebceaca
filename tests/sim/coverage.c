#include "sim/coverage.h"

#include <stdio.h>
#include <string.h>

#include "base/status.h"

static const char *const names[] = {
    /* Faults */
    "trainer crash", "pod deleted", "pod deleted by force", "sidecar restart", "node powered off",
    "several pods deleted", "freeze", "member isolated", "partition", "one-way partition",
    "blackout", "links reset, dials dropped", "links reset, dials refused", "pair cut off",
    "control links reset", "data link reset", "store outage", "store outage for some",
    "store unreliable", "store touched by another", "write applied, reported failed",
    "write applied late", "replacement withheld", "trainer withheld", "wrong environment",
    "address reused", "result evicted", "all pods deleted", "ring deleted",
    "all pods deleted by force", "trainer stalls", "replay differs", "disk full",
    "write to disk failed", "read from disk hangs", "checkpoint damaged", "pod tainted",
    "node tainted", "notice", "node drained", "notice to all pods", "notice withdrawn",
    "killed at its deadline", "delta lacks its seats", "delta needs no seat",
    /* Paths */
    "take-over", "leader without a slot", "minority leader", "eviction by a minority",
    "lost: closed", "lost: silent", "lost: pod_gone", "lost: restarted", "lost: link",
    "evicted member rejoins", "extra pod seated", "epoch with no change", "plans of rival leaders",
    "staged checkpoint committed by plan", "staged checkpoint dropped by plan",
    "survivor caught up", "newcomer interrupted", "local part transferred",
    "load waits for a staged checkpoint", "call outlives its trainer", "pause after finalize",
    "trained through an outage", "stalled rank named",
    /* Notices and elasticity */
    "loss, and notice to the rest", "crash, and notice", "paused ring saved",
    "image saved at a notice", "trainer's state saved at a notice", "amended during a call",
    "amended between calls", "understudy assigned", "handed over", "handed over at the last chance",
    "left at a checkpoint", "left a paused ring", "outage with an understudy",
    "hold ended with no change", "leader stepped down", "lost: preempted", "lost: dismissed",
    "retiring member lost", "understudy fills an empty slot", "understudy failed alone",
    "tainted pod fills a slot", "ring started small", "ring shrank", "ring grew",
    "refilled from below the minimum", "elastic slot does without its part",
    /* Rollbacks and failures */
    "rollback for a trainer", "rollback for a newcomer", "rollback to a retiring member",
    "script saves by itself", "set-up run again", "second set-up interrupted",
    "rollback for a local part", "rollback from disk", "resumed from an earlier job",
    "inherited checkpoint read again", "torn checkpoint passed over", "void checkpoint passed over",
    "damaged checkpoint passed over",
    /* Live state */
    "state borrowed", "retiring member lends", "no lender found", "image loaded",
    "saved step repeated", "saved from inside a boundary", "loss in a repeated step",
    "saved step passed over", "saved at a message", "rollback to an image", "failed: no image",
    /* Several processes, and messages */
    "process restarts alone", "neighbour lends", "share of the boundary lost", "wrong call",
    "message left unreceived", "group takes different messages", "failed: ranks disagree",
    /* Votes on calls by NCCL */
    "NCCL: rank fooled", "NCCL: calls completed together", "NCCL: member one call behind",
    "NCCL: member several calls behind",
    /* Crashes and hangs */
    "trainer hangs", "slow step", "bad container", "bad pod", "step kills its trainer",
    "step kills its pod", "step kills every pod", "hung trainer restarted",
    "slow step gets through", "new container", "lost: crashed",
    "crashing member passes its state on", "failed: crashes in two pods",
    "failed: crashes in one pod", "failed: a slot keeps losing its pod", "failed: after finalize",
    /* Ends */
    "finished in the first epoch", "finished after a recovery", "failed: state lost",
    "failed: local part lost", "failed: nothing on disk", "failed: disk damaged",
    "failed: replays diverge", "failed: rollbacks make no progress", "failed: another job's disk",
    "failed: set-up differs", "failed: environments differ", "failed: timeout",
    "member gave up alone"};

static unsigned long counts[RK_COUNT(names)];

void sim_cover(const char *name) {
    size_t i = 0;
    while (strcmp(names[i], name) != 0) {
        RK_ASSERT(i + 1 < RK_COUNT(names));
        i++;
    }
    counts[i]++;
}

bool sim_coverage_print(void) {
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
