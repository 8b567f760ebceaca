/* One member's side of recovery: its place in the job's history, and its trainer's. It keeps only
 * numbers. The caller keeps the bytes, moves them, and says what it has done.
 *
 *   WAITING --slot--> PAUSED --plan--> SYNCING --transfers done--> LIVE
 *      ^                 ^----------------+-------- new epoch -------+
 *      +-- evicted, from anywhere
 *
 * After SYNCING every active member holds the same history. A trainer is only ever answered from
 * its own journal: a call that runs live is journalled first, and then served like a replayed one.
 * So a trainer that restarts, or whose call was cut short by a pause, needs no case of its own. */
#pragma once

#include "protocol/recovery/view.h"

#define RK_NO_POSITION UINT64_MAX

typedef enum {
    RK_WAITING,
    RK_PAUSED,
    RK_SYNCING,
    RK_LIVE
} rk_recovery_mode;

typedef enum {
    RK_ROLE_SPARE,
    RK_ROLE_UNDERSTUDY,
    RK_ROLE_ACTIVE,
    RK_ROLE_RETIRING
} rk_role;

/* Flags that ride in collectives, ORed, so that all ranks see the same ones. */
enum {
    RK_FLAG_CHECKPOINT_DUE = 1,
    RK_FLAG_HOLD = 2,         /* in a checkpoint: stop there until the next epoch */
    RK_FLAG_SAVE = 4,         /* in a checkpoint: write it to checkpoint-dir */
    RK_FLAG_IMAGE = 16,       /* in a boundary: keep an image of it, if there is room */
    RK_FLAG_LENT_RESULT = 32, /* the trainers keep the result, so a journal may drop it */
};

/* Where one of the worker's processes stands, in this run of its trainer. */
typedef struct {
    bool present;      /* it has called init */
    bool in_load;      /* it has called load_checkpoint */
    bool loaded;       /* and is past its set-up */
    bool ran_setup;    /* which ended live, and was not replayed */
    uint64_t position; /* of its next call; in set-up, the number that it has made */
    /* Where it last made a call that the journal could not answer. 0 until it has caught up. */
    uint64_t waited_at;
    /* The caller sets it with each call. The image that the trainer has loaded was saved inside
     * the step, and it has yet to come to that point, so it has nothing to lend. */
    bool repeats_saved_step;
    /* The caller keeps it up to date: its oldest call is carried by messages, and is not complete.
     */
    bool waits_for_message;
} rk_cursor;

/* The last checkpoint of which a member has begun to write files. */
typedef struct {
    uint64_t checkpoint;
    uint64_t epoch;
    bool common; /* it has written the common file, or need not */
} rk_rescued;

typedef struct {
    uint32_t processes; /* 1, unless the caller sets it after rk_recovery_init */
    uint32_t workers;   /* once it has a seat */
    rk_recovery_mode mode;
    rk_role role;
    int slot;
    int seat;
    uint64_t generation;
    uint32_t planned_amendment; /* the last whose plan it has begun */
    rk_slot_set contributors;   /* to this epoch's calls */
    rk_leader_hints hints;
    bool saved_as_hinted;
    rk_rescued rescued;
    bool cannot_save_boundary;   /* the newest, from its trainers */
    bool cannot_save_at_message; /* the same, but only while one of them waits for a message */
    rk_member_status status;
    rk_journal_state held;
    rk_slot_set staged_owners;
    bool staged_boundary;
    rk_slot_set image_owners; /* `local_owners` and `local_held` at held.image */
    rk_slot_set image_held;
    bool retiring_lends; /* as in this epoch's plan */
    bool in_flight;      /* the call at held.done is running */
    bool job_finished;
    rk_cursor cursors[RK_MAX_PROCESSES]; /* by local rank */
} rk_recovery;

void rk_recovery_init(rk_recovery *recovery, uint64_t incarnation);

/* What the caller must do about a view, at once. After each step up to SYNC but COMMIT, it also
 * drops from the journal whatever `held` no longer holds. */
typedef enum {
    RK_STEP_NONE,
    RK_STEP_FORGET,    /* evicted: end the trainer, and close the links */
    RK_STEP_ROLL_BACK, /* end the trainer; a pause follows */
    RK_STEP_PAUSE,     /* abandon the call and the transfers under way, and renew the links. A
                          trainer that rk_recovery_keeps_trainer does not keep is ended */
    RK_STEP_COMMIT,    /* commit the staged checkpoint */
    RK_STEP_SYNC,      /* make the plan's transfers, or read its checkpoint from disk */
    /* These two leave the call in flight alone. */
    RK_STEP_AMEND, /* renew the links of the hand-over seats that have changed */
    RK_STEP_SEND,  /* make the plan's transfers, which only send, beside the calls */
} rk_recovery_step;

/* Call until it gives RK_STEP_NONE. */
rk_recovery_step rk_recovery_follow(rk_recovery *recovery, const rk_view *view);

/* The plan's transfers are all sent and received. */
void rk_recovery_synced(rk_recovery *recovery, const rk_plan *plan);

/* Whether the caller must read the roster's inherited checkpoint from disk just before that. It is
 * never transferred, and the journal keeps it until the job's first checkpoint. */
bool rk_recovery_needs_inherited(const rk_recovery *recovery, const rk_view *view);

/* The entry at held.done has arrived by transfer, or from disk. */
void rk_recovery_add_entry(rk_recovery *recovery, rk_call_kind kind);

/* A newcomer has the shared part of the plan's checkpoint. */
void rk_recovery_add_checkpoint(rk_recovery *recovery, const rk_plan *plan,
                                const rk_slot_set *owners);

/* A local part has arrived: the staged checkpoint's while LIVE, else the committed one's. */
void rk_recovery_add_local(rk_recovery *recovery, uint32_t owner);

/* The call that was routed RK_ROUTE_RUN begins. A checkpoint is staged by then. */
void rk_recovery_begin(rk_recovery *recovery, rk_call_kind kind);

/* The member votes that so many calls, from the one at held.done on, may complete together. */
void rk_recovery_offer_calls(rk_recovery *recovery, uint32_t count);

/* The checkpoint that has just begun is a boundary. */
void rk_recovery_stage_boundary(rk_recovery *recovery);

/* These slots give the staged checkpoint a local part. */
void rk_recovery_stage_owners(rk_recovery *recovery, const rk_slot_set *owners);

/* The flags that the protocol wants on the next live call. */
uint8_t rk_recovery_flags(const rk_recovery *recovery, rk_call_kind kind);

/* The call in flight is complete with these flags, and journalled or committed. */
void rk_recovery_complete(rk_recovery *recovery, rk_call_kind kind, uint8_t flags);

/* For each checkpoint that completed with RK_FLAG_SAVE, named by the position after it: this member
 * has written its files, if it has any, and tried to commit them. Or it could not. */
void rk_recovery_saved(rk_recovery *recovery, uint64_t checkpoint, bool written);

/* These name a checkpoint by the position after it, or give 0: the committed one, whose local
 * parts the member can write to disk; and the newest whose common file it can write too. With live
 * state that takes an image, or trainers that wait in a call. */
uint64_t rk_recovery_newest(const rk_recovery *recovery);
uint64_t rk_recovery_savable(const rk_recovery *recovery);

/* The leader asks for files whose write has not begun. */
bool rk_recovery_rescue_is_due(const rk_recovery *recovery);

/* True if the caller is to write these files now. With a boundary's common file goes its image. */
bool rk_recovery_take_rescue(rk_recovery *recovery, rk_rescue *files);

/* The caller has given up this checkpoint's files, as its trainers cannot give the lent state. */
void rk_recovery_cannot_save_boundary(rk_recovery *recovery, uint64_t checkpoint);

/* The member has a notice. False while the job would lose something by its going now. */
bool rk_recovery_may_leave(const rk_recovery *recovery);

/* Gives up the oldest result if it lies before `needed_from`, is not the newest, and no plan can
 * count on it. */
bool rk_recovery_evict(rk_recovery *recovery, uint64_t needed_from);

/* These keep the first that they are told. */
void rk_recovery_link_broke(rk_recovery *recovery, uint32_t seat);
void rk_recovery_fail(rk_recovery *recovery, reknit_status failure, const char *reason);

/* A trainer has failed after the job finished. */
void rk_recovery_fail_after_finalize(rk_recovery *recovery, const char *reason);

/* The trainer's replay cannot go on, so the job must roll back. */
void rk_recovery_diverge(rk_recovery *recovery, const char *reason);

/* It cannot repeat the step in which the checkpoint that it has loaded was saved. */
void rk_recovery_refuse_checkpoint(rk_recovery *recovery, const char *reason);

/* A trainer's set-up is not the one in the journal, as when its script has found a save of its own.
 * Asks for a rollback in which all run their set-up again. False for an understudy, which is not
 * worth that. */
bool rk_recovery_setup_differs(rk_recovery *recovery, const char *reason);

/* A trainer's init may return. */
bool rk_recovery_can_serve(const rk_recovery *recovery);

/* False for a member that has handed its slot over, unless its trainer may have to lend. */
bool rk_recovery_keeps_trainer(const rk_recovery *recovery);

typedef enum {
    RK_ROUTE_WAIT,
    RK_ROUTE_RUN,      /* once every process says so, run it, and then ask again */
    RK_ROUTE_SERVE,    /* answer from the entry at *position, if the signatures agree */
    RK_ROUTE_LOAD,     /* answer with the committed checkpoint, if there is one */
    RK_ROUTE_PASS,     /* a checkpoint or finalize that is complete */
    RK_ROUTE_UNKNOWN,  /* the job never made this call here */
    RK_ROUTE_EVICTED,  /* the results that this trainer needs are gone */
    RK_ROUTE_TOO_LATE, /* the job finished without this call */
} rk_route;

/* Decides the trainer's next call. SERVE, LOAD and PASS move the trainer past it. For a set-up
 * call, *position comes in as that of the entry that it matches, or RK_NO_POSITION. */
rk_route rk_recovery_route(rk_recovery *recovery, uint32_t local, rk_call_kind kind,
                           uint64_t *position);

/* The trainer has yet to catch up with the journal. */
bool rk_recovery_replaying(const rk_recovery *recovery, uint32_t local);
