/* The two halves of a sidecar tell each other their whole state, never a change to it, so that a
 * missed or repeated message does no harm. The member (member.h) gives recovery (recovery.h) a
 * view, and recovery gives the member a status, which also goes to the leader. */
#pragma once

#include "protocol/recovery/plan.h"

/* A wait of this many heartbeat timeouts is reported as a stall. */
enum {
    RK_STALL_TIMEOUTS = 6
};

/* What one member is to do about notices that will not wait for the ring's next checkpoint. */
typedef struct {
    bool may_leave; /* it has a notice, and the members that stay can recover without it */
    /* Not 0: it writes these files of the checkpoint that ends here to checkpoint-dir, now. */
    uint64_t checkpoint;
    bool common;
    rk_slot_set parts;
} rk_rescue;

/* What the leader asks of, and sees in, one epoch. */
typedef struct {
    uint64_t epoch;
    bool hold;           /* checkpoint soon, and stop there for a change of members */
    bool save;           /* checkpoint soon, and write it to checkpoint-dir */
    bool all_may_leave;  /* the job is deleted, and needs no further checkpoint */
    rk_slot_set awaited; /* the slots that the ring has long lacked a worker for */
    uint64_t stalled_call;
    rk_slot_set stalled;     /* the slots that have long kept the others waiting in that call */
    uint64_t stalled_locals; /* a bit for each local rank that does so in one of them */
    uint64_t hang;    /* not 0: those trainers are to be restarted, once for each such number */
    rk_rescue rescue; /* differs from member to member */
} rk_leader_hints;

bool rk_rescues_equal(const rk_rescue *a, const rk_rescue *b);
bool rk_hints_equal(const rk_leader_hints *a, const rk_leader_hints *b);

typedef struct {
    uint64_t incarnation; /* changes when the member is evicted */
    rk_roster roster;
    rk_plan plan; /* this member's share; it counts only if its epoch is the roster's */
    rk_leader_hints hints;
    rk_notice notice; /* the most pressing one for this pod */
    /* Not OK: the job has failed, or this member has given up on it. */
    reknit_status failure;
    char reason[RK_ERROR_SIZE];
} rk_view;

void rk_view_copy(rk_view *to, const rk_view *from);
void rk_view_free(rk_view *view);

/* Whether the job waits for other slots than `*told`, which is updated. If so, `sentence` says so.
 */
bool rk_view_tell_wait(const rk_view *view, rk_slot_set *told, rk_error *sentence);

/* How far a member is with its files of a checkpoint in checkpoint-dir. */
typedef enum {
    RK_UNSAVED,
    RK_SAVING,
    RK_SAVED
} rk_saving;

typedef struct {
    uint64_t incarnation;
    bool has_trainer; /* all of its processes have called init, with this environment */
    char environment[RK_ENVIRONMENT_SIZE];
    bool has_history;        /* by now, which a newcomer's report does not show */
    uint64_t epoch;          /* the newest that recovery has paused for */
    rk_journal_state report; /* as of that pause */
    uint32_t amendment;      /* the newest of that epoch whose links it would accept */
    uint64_t synced_epoch;
    uint64_t setup_count; /* once `setup_ended` */
    bool setup_ended;
    bool ready;               /* an understudy's trainer waits in its load */
    uint64_t held_epoch;      /* in which it stopped at a checkpoint, as asked */
    rk_saving saving;         /* of that checkpoint */
    bool has_local;           /* its newest checkpoint has a local part */
    rk_slot_set local_owners; /* the slots that gave that checkpoint one */
    rk_slot_set local_held;   /* the parts that are here, of that or of the staged checkpoint */
    bool diverged;            /* it needs a rollback, for `reason` */
    bool refuses_checkpoint;  /* and that must go past the one that this generation began with */
    bool has_state;           /* rk_recovery_has_state */
    bool found_no_lender;     /* in this epoch, for a trainer that must borrow */
    bool may_start_over;      /* as in the roster */
    bool link_broken;         /* in that epoch, to or from `broken_seat` */
    uint32_t broken_seat;
    bool finalized;             /* so every rank has called finalize */
    bool failed_after_finalize; /* for `reason`. The leader may be gone, so it is not sent */
    /* Not 0: a trainer keeps dying, and the member waits for the roster to count this many. */
    uint32_t crash_loop;
    uint64_t crash_call;
    char crash_reason[RK_ERROR_SIZE];
    /* Not OK: the job cannot go on. */
    reknit_status failure;
    char reason[RK_ERROR_SIZE];
} rk_member_status;

/* Whether a slot's member has yet to read the checkpoint that this epoch's plan has it read. */
bool rk_is_reading_disk(const rk_roster *roster, const rk_plan *plan,
                        const rk_member_status *status);

/* What changes with every call. It is sampled, and only hints and timers depend on it. */
typedef struct {
    uint64_t done;       /* calls in the journal */
    uint64_t step;       /* of the committed checkpoint */
    uint64_t checkpoint; /* rk_recovery_newest */
    uint64_t savable;    /* rk_recovery_savable */
    uint64_t answered;   /* changes with each answer to a trainer, replayed or in a group too */
    bool waiting;        /* some trainer is in a call */
    uint64_t late;       /* a bit for each local rank that is not */
    bool catching_up;    /* one of those starts, loads or replays */
    uint32_t hangs;      /* how often one of those has been restarted for hanging at `done` */
} rk_progress;
