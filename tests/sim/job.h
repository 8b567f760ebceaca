/* The job that a seed draws: its settings, its training program, and what a serial run computes. */
#pragma once

#include "base/signature.h"

enum {
    SIM_MAX_WORKERS = 10,
    SIM_MAX_CALLS = 64
};

typedef enum {
    SIM_OUTAGE, /* the store is down for all of the training, and nothing else goes wrong */
    SIM_MILD,   /* only faults that the job must survive */
    SIM_ROUGH,  /* anything */
} sim_weather;

typedef struct {
    sim_weather weather;
    uint32_t workers;
    uint32_t extra_pods;
    uint32_t replicas;
    uint32_t nodes;
    bool indexed;
    int64_t timeout; /* of heartbeats */
    int64_t rejoin_timeout;

    uint32_t plain_setup_calls;
    uint32_t keyed_setup_calls;
    bool loads; /* if not, the job is all set-up */
    uint32_t loop_calls;
    uint32_t checkpoint_every;
    uint32_t local_owners; /* a bit for each slot that has local state */
    uint32_t results_kept; /* beyond this, results are evicted */
    int64_t compute_ms;    /* at most, between two calls */

    uint32_t call_count; /* before finalize */
    uint64_t serial_results[SIM_MAX_CALLS];
    uint64_t serial_models[SIM_MAX_WORKERS];
} sim_job_settings;

extern sim_job_settings sim_job;

void sim_job_draw(void);

static inline uint32_t sim_bit(uint32_t slot) {
    return 1U << slot;
}

/* One life of one rank's training program. */
typedef struct {
    uint32_t slot;
    bool reorders_keys; /* as a program may when it restarts */
    uint32_t setup_calls;
    uint64_t setup_digest;
    bool loaded;
    uint32_t step;
    uint32_t saved_step;
    uint64_t shared;
    uint64_t local;
} sim_program;

typedef struct {
    rk_call_kind kind;
    uint32_t key; /* 0 if it has none */
    uint64_t input;
} sim_call;

sim_call sim_program_next(const sim_program *program);

/* The call that sim_program_next gave has returned. */
void sim_program_take(sim_program *program, uint64_t result);

uint64_t sim_program_model(const sim_program *program);

/* The result of a call, from each slot's input. */
uint64_t sim_reduce(const uint64_t *inputs);
