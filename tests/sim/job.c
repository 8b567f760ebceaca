#include "sim/job.h"

#include "sim/world.h"

sim_job_settings sim_job;

uint64_t sim_program_common(const sim_program *program) {
    return sim_mix(sim_mix(program->shared, program->setup_digest),
                   sim_mix(program->step, program->active));
}

uint64_t sim_program_model(const sim_program *program) {
    return sim_mix(sim_program_common(program), program->local + program->rank);
}

bool sim_has_local_state(uint32_t rank) {
    return sim_job.local_owners & sim_bit(rank / sim_job.processes) &&
           sim_job.local_ranks & sim_bit(rank % sim_job.processes);
}

sim_call sim_program_next(const sim_program *program) {
    if (program->resume_calls_made < program->resume_calls) {
        return (sim_call){.kind = RK_CALL_BARRIER};
    }
    uint32_t made = program->setup_calls;
    if (made < sim_job.plain_setup_calls) {
        return (sim_call){RK_CALL_BROADCAST, 0, sim_mix(program->rank, program->setup_digest)};
    }
    made -= sim_job.plain_setup_calls;
    if (made < sim_job.keyed_setup_calls) {
        uint32_t key = program->reorders_keys ? sim_job.keyed_setup_calls - made : made + 1;
        return (sim_call){RK_CALL_ALLGATHER, key, sim_mix(program->rank, key)};
    }
    if (sim_job.loads && !program->loaded) {
        return (sim_call){.kind = RK_CALL_LOAD};
    }
    if (program->step == program->saved_step + sim_job.checkpoint_every ||
        (program->due && sim_job.heeds_due)) {
        return (sim_call){RK_CALL_CHECKPOINT, 0, program->step};
    }
    rk_call_kind kind = program->step < sim_job.loop_calls ? RK_CALL_ALLREDUCE : RK_CALL_FINALIZE;
    return (sim_call){kind, 0, sim_program_model(program)};
}

void sim_program_take(sim_program *program, uint64_t result) {
    sim_call call = sim_program_next(program);
    if (call.kind == RK_CALL_LOAD) {
        program->loaded = true;
    } else if (call.kind == RK_CALL_BARRIER) {
        program->resume_calls_made++;
    } else if (call.kind == RK_CALL_CHECKPOINT) {
        program->saved_step = program->step;
        program->previous = program->shared;
        program->due = false;
    } else if (call.kind == RK_CALL_ALLREDUCE) {
        program->step++;
        program->shared = sim_mix(program->shared, result);
        if (sim_has_local_state(program->rank)) {
            program->local = sim_mix(program->local + program->rank, result);
        }
    } else {
        program->setup_calls++;
        program->setup_digest += sim_mix(call.key, result);
    }
}

uint64_t sim_reduce(const uint64_t *inputs, uint32_t contributors) {
    uint64_t result = contributors;
    for (uint32_t rank = 0; rank < sim_ranks(); rank++) {
        bool counts = contributors & sim_bit(rank / sim_job.processes);
        result = counts ? sim_mix(result, inputs[rank]) : result;
    }
    return result;
}

uint64_t sim_step_serially(sim_program *ranks) {
    uint64_t inputs[SIM_MAX_RANKS] = {0};
    for (uint32_t rank = 0; rank < sim_ranks(); rank++) {
        ranks[rank].rank = rank;
        sim_call call = sim_program_next(&ranks[rank]);
        inputs[rank] = call.kind != RK_CALL_BROADCAST || rank == sim_root() ? call.input : 0;
    }
    uint64_t result = sim_reduce(inputs, sim_all_slots());
    for (uint32_t rank = 0; rank < sim_ranks(); rank++) {
        sim_program_take(&ranks[rank], result);
        ranks[rank].active = ranks[rank].loaded ? sim_all_slots() : 0;
    }
    return result;
}

static void run_serially(void) {
    sim_program ranks[SIM_MAX_RANKS] = {0};
    for (; sim_program_next(ranks).kind != RK_CALL_FINALIZE; sim_job.call_count++) {
        uint32_t ordinal = sim_program_ordinal(ranks);
        sim_job.serial_results[ordinal] = sim_step_serially(ranks);
    }
    for (uint32_t rank = 0; rank < sim_ranks(); rank++) {
        ranks[rank].rank = rank;
        sim_job.serial_models[rank] = sim_program_model(&ranks[rank]);
    }
}

static void draw_program(sim_job_settings *job) {
    job->plain_setup_calls = sim_below(3);
    job->keyed_setup_calls = sim_below(3);
    job->loads = !sim_one_in(30);
    job->loop_calls = job->loads ? sim_below(25) : 0;
    job->checkpoint_every = 1 + sim_below(6);
    job->heeds_due = job->scenario == SIM_PLANNED || !sim_one_in(8);
    if (job->heeds_due && sim_one_in(4)) {
        job->checkpoint_every = 12;
    }
    uint32_t owners = sim_one_in(2) ? UINT32_MAX : (uint32_t)sim_random();
    job->local_owners = sim_one_in(3) ? 0 : owners & sim_all_slots();
    job->local_ranks = 1 + sim_below(sim_bit(job->processes) - 1);
    job->odd_rank = sim_below(4 * sim_ranks());
    job->verify_replay = sim_one_in(10);
    job->results_kept = sim_one_in(6) ? sim_below(3) : SIM_MAX_CALLS;
    job->live_state = job->loads && sim_one_in(3);
    job->images_fit = !sim_one_in(4);
    job->steps_repeatable = !job->live_state || !sim_one_in(4);
    job->awaits_messages = job->live_state && job->loop_calls % 2 == 0;
    job->refuses_saved_steps = job->loop_calls % 4 == 1;
    int64_t paces[] = {5, job->timeout / 10, job->timeout, job->timeout};
    job->compute_ms = paces[sim_below(RK_COUNT(paces))];
    if (job->scenario == SIM_OUTAGE) {
        job->compute_ms = 4 * job->timeout; /* so the outage can outlast the rejoin timeout */
    }
}

static void draw_disk(sim_job_settings *job) {
    job->has_disk = sim_one_in(2);
    if (job->has_disk && job->loop_calls >= job->checkpoint_every && sim_one_in(6)) {
        bool foreign = job->scenario == SIM_ROUGH && sim_one_in(8);
        job->earlier_job = foreign && sim_one_in(2) ? SIM_OTHER_MODEL : SIM_SAME_JOB;
    }
}

static void draw_size(sim_job_settings *job) {
    job->workers = job->min_workers = 1 + sim_below(sim_one_in(2) ? 5 : SIM_MAX_WORKERS);
    job->processes = sim_one_in(3) ? 2 + sim_below(SIM_MAX_LOCAL - 1) : 1;
    job->extra_pods = sim_one_in(job->scenario == SIM_PLANNED ? 2 : 3) ? 1 + sim_below(3) : 0;
    if (job->scenario != SIM_OUTAGE && sim_one_in(2)) {
        job->min_workers = 1 + sim_below(job->workers);
        job->late_pods = sim_one_in(3) ? sim_below(job->workers) : 0;
        job->shrink_after = sim_one_in(2) ? 0 : sim_between(0, 3 * job->timeout);
    }
}

void sim_job_draw(void) {
    static const int64_t timeouts[] = {500, 1000, 5000};
    sim_job_settings *job = &sim_job;
    *job = (sim_job_settings){0};
    uint32_t scenario = sim_below(50);
    job->scenario = scenario == 0   ? SIM_OUTAGE
                    : scenario < 8  ? SIM_PLANNED
                    : scenario < 23 ? SIM_MILD
                                    : SIM_ROUGH;
    /* A notice is only as long as it is, so a job that is to act on it must be brisk. */
    job->timeout = timeouts[sim_below(RK_COUNT(timeouts) - (job->scenario == SIM_PLANNED))];
    draw_size(job);
    job->replicas = sim_below(4);
    job->nodes = 1 + sim_below(2 * job->workers);
    job->indexed = sim_one_in(2);
    /* A paused ring may need a retiring member until its deadline, and so lack its replacement. */
    job->rejoin_timeout =
        40 * job->timeout +
        (job->scenario == SIM_PLANNED || job->scenario == SIM_MILD ? SIM_LONGEST_NOTICE_MS : 0);
    job->stall_timeout = 12 * job->timeout;
    draw_program(job);
    draw_disk(job);
    run_serially();
}
