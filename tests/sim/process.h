/* Pods, and the lives of their sidecars. Each part of a process belongs to the file named. */
#pragma once

#include "protocol/membership/member.h"
#include "protocol/recovery/checkpoint_round.h"
#include "protocol/recovery/checkpoint_timer.h"
#include "protocol/recovery/live_state.h"
#include "protocol/recovery/processes.h"
#include "protocol/recovery/restart.h"
#include "sim/journal.h"
#include "sim/world.h"

enum {
    SIM_MAX_PODS = 64,
    SIM_MAX_PROCESSES = 96
};

/* notices.c */
typedef struct {
    rk_notice notice; /* in force */
    bool told;        /* to the sidecar itself */
    rk_notice listed;
    int64_t listed_from;
    int64_t listed_until;
    bool ever;
    bool terminating; /* it has had one with a deadline */
    bool heeded;
} sim_warning;

/* restart.c: what kills each of a pod's trainers. */
typedef enum {
    SIM_SOUND,
    SIM_BAD_CONTAINER,
    SIM_BAD_POD,
} sim_defect;

typedef struct {
    uint32_t number;
    uint32_t address; /* reused once the pod is gone */
    uint32_t node;
    int index;
    bool wrong_environment;
    bool wrong_setup; /* its trainer cannot repeat the job's set-up */
    sim_defect defect;
    uint32_t containers;      /* that have ended */
    bool restarts_containers; /* where another pod would end with its trainer's */
    sim_warning warning;
    bool replaced;
    bool gone;
    bool silent; /* its address drops packets, where another would refuse them */
    int64_t created_at;
    int64_t unlisted_at;
    int64_t store_down_until;
    sim_process *process; /* the newest; NULL before the first */
} sim_pod;

typedef struct sim_epoch sim_epoch;

/* sidecar.c: the thread that runs the member. */
typedef struct {
    rk_member *member;
    int64_t wake_at;
    int64_t advanced_at;
    uint64_t link_count;
    rk_view view; /* the newest, on its way to recovery */
    bool view_on_its_way;
    rk_member_status status; /* the newest, on its way to the member */
    bool status_on_its_way;
    bool scanning;
} sim_control;

/* store.c */
typedef struct {
    bool busy;
    bool watching;
    int64_t listed_as_of;
} sim_store_client;

/* A place in the transfers of a plan. */
typedef struct {
    size_t transfer;
    uint64_t items_done;
} sim_lane;

/* data.c: the thread that runs recovery. */
typedef struct {
    rk_recovery recovery;
    rk_view view;
    sim_journal journal;
    bool has_been_live;
    bool cannot_replay; /* in this generation */
    sim_epoch *epoch;   /* whose links it has; NULL without a seat */
    int64_t heard_at[SIM_MAX_SEATS];
    uint64_t move; /* the event that is to move its data; 0 if there is none */
    /* calls.c */
    rk_round round;
    uint32_t parts_awaited;
    int64_t called_at; /* when its last live call began */
    rk_checkpoint_timer timer;
    int64_t passed_at;     /* when a trainer last loaded, or passed a checkpoint */
    int64_t due_passed_at; /* the same, for a checkpoint that was due */
    int64_t checkpoint_took;
    bool left_a_message;      /* unreceived */
    bool took_other_messages; /* than the rest of its group, in this generation */
    /* transfers.c */
    bool sends_setup; /* while it is live */
    sim_lane sends;
    sim_lane receives;
} sim_data;

typedef enum {
    SIM_STARTING,
    SIM_IN_INIT,
    SIM_COMPUTING,
    SIM_BORROWING,
    SIM_IN_CALL,
    SIM_EXITED,
} sim_trainer_state;

/* trainer.c */
typedef struct {
    sim_process *process;
    uint32_t local;
    sim_trainer_state state;
    uint64_t session;
    sim_program program;
    uint64_t called; /* the position after its last live call */
    int64_t computing_since;
    bool hangs;
    bool makes_wrong_call;
    bool dead;     /* and its member is yet to say what follows */
    int64_t stall; /* added to its next computation */
    /* live_state.c */
    bool has_state;           /* it has not loaded a boundary, or has borrowed all that it needs */
    uint32_t repeats_until;   /* the step at which the image that it has loaded was saved, or 0 */
    uint32_t previous_shares; /* that it has borrowed, of the state as at the boundary */
    bool lacks_share;         /* nobody has the next */
    uint64_t lenders_at;      /* the journal's end, as it was told at its load */
    rk_lender_search search;
    uint64_t search_epoch;
} sim_trainer;

struct sim_process {
    char name[12];
    sim_pod *pod;
    bool dead;
    int64_t frozen_until;
    uint32_t bad_replays; /* that are still to come */
    uint32_t failed_setups;
    uint32_t restarts_in_place;
    bool impaired; /* a fault has given cause to evict it */
    sim_control control;
    sim_store_client store;
    sim_data data;
    sim_trainer trainers[SIM_MAX_LOCAL];
    rk_restart_policy restarts;
    uint64_t answered;
};

#define SIM_EACH_TRAINER(name, process)                                                            \
    for (__typeof__ (&(process)->trainers[0])(name) = (process)->trainers;                         \
         (name) < (process)->trainers + sim_job.processes; (name)++)

static inline bool sim_running(const sim_process *process) {
    return !process->dead && process->frozen_until <= sim_now;
}
