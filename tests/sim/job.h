/* The job that a seed draws: its settings, its training program, and what a serial run computes. */
#pragma once

#include "base/signature.h"

enum {
    SIM_MAX_WORKERS = 10,
    SIM_MAX_SEATS = 2 * SIM_MAX_WORKERS,
    SIM_MAX_LOCAL = 3, /* processes in a pod */
    SIM_MAX_RANKS = SIM_MAX_WORKERS * SIM_MAX_LOCAL,
    SIM_MAX_SETUP = 8,
    SIM_MAX_CALLS = 64,
    SIM_LONGEST_NOTICE_MS = 45000
};

typedef enum {
    SIM_OUTAGE,  /* the store is down for all of the training, and nothing else goes wrong */
    SIM_PLANNED, /* only notices, with time to act on them */
    SIM_MILD,    /* only faults that the job must survive */
    SIM_ROUGH,   /* anything */
} sim_scenario;

/* What left a checkpoint in checkpoint-dir before this job began. */
typedef enum {
    SIM_NO_JOB,
    SIM_SAME_JOB,
    SIM_OTHER_MODEL,
} sim_earlier_job;

typedef struct {
    sim_scenario scenario;
    uint32_t workers;
    uint32_t processes; /* in each pod */
    uint32_t min_workers;
    uint32_t late_pods; /* of the workers */
    uint32_t extra_pods;
    uint32_t replicas;
    uint32_t nodes;
    bool indexed;
    int64_t timeout; /* of heartbeats */
    int64_t rejoin_timeout;
    int64_t stall_timeout;
    int64_t shrink_after;
    bool verify_replay;
    bool has_disk;
    sim_earlier_job earlier_job;

    uint32_t plain_setup_calls;
    uint32_t keyed_setup_calls;
    uint32_t resume_calls; /* of trainers that start from now on */
    bool loads;            /* if not, the job is all set-up */
    uint32_t loop_calls;
    uint32_t checkpoint_every;
    bool heeds_due;        /* and checkpoints then too */
    uint32_t local_owners; /* a bit for each slot that has local state */
    uint32_t local_ranks;  /* and for each of its processes that has */
    uint32_t odd_rank;     /* whose shared state has another hash, if there is such a rank */
    uint32_t results_kept; /* beyond this, results are evicted */
    bool live_state;       /* its checkpoints are boundaries */
    bool images_fit;
    bool refuses_saved_steps; /* as a script does that makes other calls the second time */
    bool awaits_messages;     /* from the other workers, before each of the world's calls */
    bool steps_repeatable;    /* so that a trainer can be saved from inside one */
    int64_t compute_ms;       /* at most, between two calls */

    uint32_t call_count;                    /* before finalize */
    uint64_t serial_results[SIM_MAX_CALLS]; /* by ordinal */
    uint64_t serial_models[SIM_MAX_RANKS];
} sim_job_settings;

extern sim_job_settings sim_job;

void sim_job_draw(void);

static inline uint32_t sim_bit(uint32_t slot) {
    return 1U << slot;
}

static inline uint32_t sim_seats(void) {
    return 2 * sim_job.workers;
}

static inline uint32_t sim_ranks(void) {
    return sim_job.workers * sim_job.processes;
}

/* Of the program's broadcasts. */
static inline uint32_t sim_root(void) {
    return sim_ranks() - 1;
}

static inline uint32_t sim_all_slots(void) {
    return sim_bit(sim_job.workers) - 1;
}

static inline bool sim_elastic(void) {
    return sim_job.min_workers < sim_job.workers;
}

static inline const char *sim_environment(bool wrong) {
    return wrong ? "model=b\n" : "model=a\n";
}

/* One run of one rank's training program. */
typedef struct {
    uint32_t rank;
    bool reorders_keys;    /* as a program may when it restarts */
    uint32_t resume_calls; /* with which it begins, to load a save of its own */
    uint32_t resume_calls_made;
    uint32_t setup_calls;
    uint64_t setup_digest;
    bool loaded;
    uint32_t step;
    uint32_t saved_step;
    bool due;
    uint32_t active; /* as it was told at its load or its last checkpoint */
    uint64_t shared;
    uint64_t previous; /* `shared`, as at its checkpoint */
    uint64_t local;
} sim_program;

typedef struct {
    rk_call_kind kind;
    uint32_t key; /* 0 if it has none */
    uint64_t input;
} sim_call;

bool sim_has_local_state(uint32_t rank);

sim_call sim_program_next(const sim_program *program);

/* The call that sim_program_next gave has returned. */
void sim_program_take(sim_program *program, uint64_t result);

/* Counts the calls that have a result, which checkpoints that were due do not shift. */
static inline uint32_t sim_program_ordinal(const sim_program *program) {
    return program->setup_calls + program->loaded + program->step;
}

/* What all ranks must have alike as they make a call. */
uint64_t sim_program_common(const sim_program *program);

uint64_t sim_program_model(const sim_program *program);

/* The result of a call, from the input of each contributor's ranks. */
uint64_t sim_reduce(const uint64_t *inputs, uint32_t contributors);

/* Takes every rank through its next call, as if nothing could go wrong. Returns the result. */
uint64_t sim_step_serially(sim_program *ranks);
