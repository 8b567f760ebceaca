/* The roster: who leads a job and who holds each slot. It changes only by compare-and-swap. */
#pragma once

#include "base/environment.h"
#include "base/notice.h"
#include "base/slot_set.h"

enum {
    RK_NO_SLOT = -1,
    RK_MAX_SEATS = 2 * RK_MAX_WORKERS,
    RK_UID_SIZE = 40,
    RK_NAME_SIZE = 256,
    RK_HOST_SIZE = 48,
    RK_VERSION_SIZE = 64,
};

/* A member is one incarnation of one sidecar. Names and addresses are reused, and identify nothing.
 */
typedef struct {
    uint64_t incarnation; /* random; 0 stands for nobody */
    char pod_uid[RK_UID_SIZE];
    char pod[RK_NAME_SIZE];
    char node[RK_NAME_SIZE];
    char host[RK_HOST_SIZE]; /* an IPv4 or IPv6 literal */
    uint16_t control_port;
    uint16_t data_port;
} rk_identity;

typedef enum {
    RK_PHASE_FORMING, /* no slot is given out until all can be */
    RK_PHASE_RUNNING,
    RK_PHASE_PAUSED, /* a slot is empty */
    RK_PHASE_FINISHED,
    RK_PHASE_FAILED,
    RK_PHASES
} rk_phase;

typedef enum {
    RK_LOSS_NONE,
    RK_LOSS_CLOSED,
    RK_LOSS_SILENT,
    RK_LOSS_POD_GONE,
    RK_LOSS_RESTARTED,
    RK_LOSS_LINK,
    RK_LOSS_PREEMPTED,  /* it had a notice, and left at a checkpoint */
    RK_LOSS_DISMISSED,  /* it had a hand-over seat, and is not needed */
    RK_LOSS_CRASHED,    /* its trainer kept dying, or did not come back */
    RK_LOSS_POD_ENDING, /* it had a notice, and could reach no checkpoint */
    RK_LOSSES
} rk_loss;

/* Each slot has two seats. Seat `slot` is for the member that trains. Seat `slot_count + slot` is
 * the hand-over seat: for an understudy, which runs its set-up while the ring trains on, or after
 * they have swapped for the retiring member, which passes on what it holds. */
typedef struct {
    rk_identity member;
    uint64_t since_epoch; /* when `member` was given either of the slot's seats */
    rk_loss last_loss;    /* how the seat lost its previous member */
    uint32_t losses;      /* of members that died, with the job at setbacks.call */
    bool dropped;         /* an empty slot that the ring trains without */
    bool retiring;
} rk_slot;

/* Names a checkpoint. */
typedef struct {
    uint64_t generation;
    uint64_t position; /* after its call; 0 stands for none */
    uint64_t epoch;    /* in which it was made, as a void attempt may share the rest */
    uint64_t step;
} rk_saved_id;

/* How the job's current generation began. Each rollback begins a new one. */
typedef struct {
    uint64_t generation;
    uint64_t epoch;
    bool from_disk; /* or, with nothing `to` return to or `inherited`, from no state at all */
    bool new_setup; /* the trainers run their set-up live again, and its old results are dropped */
    rk_saved_id to; /* in memory, only the position and step count */
    uint64_t furthest;      /* the highest position that the job has rolled back to */
    uint64_t furthest_step; /* the highest that it had reached when it had to start over */
    uint32_t count;         /* of rollbacks since it first did, that one included */
    uint32_t repeats;       /* the rollbacks to `to` that a diverged replay forced */
    /* An earlier job's checkpoint. This job runs its own set-up and counts its own positions, and a
     * load returns this one until it has made another. Going back to it from disk, `to` has the
     * position 0. */
    rk_saved_id inherited;
} rk_rollback;

static inline bool rk_rollback_starts_over(const rk_rollback *rollback) {
    return rollback->from_disk && rollback->to.position == 0 && rollback->inherited.position == 0;
}

/* What has gone wrong since the job last got further. */
typedef struct {
    uint64_t call;
    uint32_t
        crash_loops; /* containers in which a trainer kept dying, all of the pod of `crashed` */
    rk_identity crashed;
    char reason[RK_ERROR_SIZE];
} rk_setbacks;

/* What checkpoint-dir holds. */
typedef struct {
    rk_saved_id newest;                    /* that is valid */
    bool of_this_job;                      /* its files name this job */
    uint64_t last_generation;              /* the highest of any checkpoint, valid or not */
    char environment[RK_ENVIRONMENT_SIZE]; /* of the job that made the newest */
} rk_disk_scan;

/* A pod of the job, as the store lists it. */
typedef struct {
    char uid[RK_UID_SIZE];
    rk_notice notice;
    bool job_deleted; /* so no replacement will come */
} rk_pod;

/* The settings that all members must follow alike. The job's first leader fixes them. */
typedef struct {
    uint32_t replicas;
    uint32_t min_workers;
    bool has_checkpoint_dir;
    bool verify_replay;
} rk_policy;

/* {0} is the roster of a job that nobody has led yet. */
typedef struct {
    char version[RK_VERSION_SIZE]; /* the store's own token for compare-and-swap */
    uint64_t revision;             /* counts writes */
    uint64_t epoch;                /* counts changes to the slots or their links; 0 while forming */
    /* Counts the changes to hand-over seats within this epoch. They interrupt no call, and are made
     * only once every member has carried out the epoch's plan. */
    uint32_t amendment;
    rk_phase phase;
    rk_identity leader;
    uint32_t minority;        /* not 0: the leader hears only this many members, at most half */
    uint64_t disturbed_epoch; /* the newest that changed more than the hand-over seats */
    bool held_on_disk;        /* every member wrote its files of the checkpoint of the last hold */
    bool may_start_over;      /* the script resumes from its own files, so no state need be left */
    rk_policy policy;
    rk_rollback rollback;
    rk_setbacks setbacks;
    rk_slot_set_text stalled; /* the ranks that keep the others waiting, for people to read */
    uint32_t spares;
    uint32_t recoveries;
    uint64_t step;              /* of a recent checkpoint, for people to read */
    reknit_status failure;      /* FAILED, MISMATCH or NO_MEMORY; see rk_roster_ended */
    char reason[RK_ERROR_SIZE]; /* for that, or else for the last rollback */
    char environment[RK_ENVIRONMENT_SIZE];
    uint32_t slot_count;
    rk_slot *slots; /* owned; by seat */
} rk_roster;

/* Gives the roster `count` empty slots in place of those that it had. */
void rk_roster_resize(rk_roster *roster, uint32_t count);

/* `to` must be a roster already, if only {0}. */
void rk_roster_copy(rk_roster *to, const rk_roster *from);

/* Leaves {0}. */
void rk_roster_free(rk_roster *roster);

static inline uint32_t rk_roster_seats(const rk_roster *roster) {
    return 2 * roster->slot_count;
}

static inline rk_slot *rk_roster_handover_seat(const rk_roster *roster, uint32_t slot) {
    return &roster->slots[roster->slot_count + slot];
}

static inline bool rk_roster_elastic(const rk_roster *roster) {
    return roster->policy.min_workers < roster->slot_count;
}

/* The seat of this incarnation, or RK_NO_SLOT. */
int rk_roster_find(const rk_roster *roster, uint64_t incarnation);

/* The slots that have a member to train, and their number. */
rk_slot_set rk_roster_active(const rk_roster *roster);
uint32_t rk_roster_seated(const rk_roster *roster);

/* Finished or Failed, which are final. But a Finished job gets a `failure` if a trainer fails after
 * finalize, and the store then shows it as Failed. */
bool rk_roster_ended(const rk_roster *roster);

/* "Forming", "Running", "Paused", "Finished", "Failed". */
const char *rk_phase_name(rk_phase phase);

/* "none", "closed", "silent", "pod_gone", "restarted", "link", "preempted", "dismissed", "crashed",
 * "pod_ending".
 */
const char *rk_loss_name(rk_loss loss);
