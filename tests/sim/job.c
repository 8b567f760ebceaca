#include "sim/job.h"

#include "sim/world.h"

sim_job_settings sim_job;

uint64_t sim_program_model(const sim_program *program) {
    return sim_mix(sim_mix(program->shared, program->local), program->setup_digest + program->slot);
}

sim_call sim_program_next(const sim_program *program) {
    uint32_t made = program->setup_calls;
    if (made < sim_job.plain_setup_calls) {
        return (sim_call){RK_CALL_BROADCAST, 0, sim_mix(program->slot, program->setup_digest)};
    }
    made -= sim_job.plain_setup_calls;
    if (made < sim_job.keyed_setup_calls) {
        uint32_t key = program->reorders_keys ? sim_job.keyed_setup_calls - made : made + 1;
        return (sim_call){RK_CALL_ALLGATHER, key, sim_mix(program->slot, key)};
    }
    if (sim_job.loads && !program->loaded) {
        return (sim_call){.kind = RK_CALL_LOAD};
    }
    if (program->step == program->saved_step + sim_job.checkpoint_every) {
        return (sim_call){RK_CALL_CHECKPOINT, 0, program->step};
    }
    rk_call_kind kind = program->step < sim_job.loop_calls ? RK_CALL_ALLREDUCE : RK_CALL_FINALIZE;
    return (sim_call){kind, 0, sim_program_model(program)};
}

void sim_program_take(sim_program *program, uint64_t result) {
    sim_call call = sim_program_next(program);
    if (call.kind == RK_CALL_LOAD) {
        program->loaded = true;
    } else if (call.kind == RK_CALL_CHECKPOINT) {
        program->saved_step = program->step;
    } else if (call.kind == RK_CALL_ALLREDUCE) {
        program->step++;
        program->shared = sim_mix(program->shared, result);
        if (sim_job.local_owners & sim_bit(program->slot)) {
            program->local = sim_mix(program->local + program->slot, result);
        }
    } else {
        program->setup_calls++;
        program->setup_digest += sim_mix(call.key, result);
    }
}

uint64_t sim_reduce(const uint64_t *inputs) {
    uint64_t result = 0;
    for (uint32_t slot = 0; slot < sim_job.workers; slot++) {
        result = sim_mix(result, inputs[slot]);
    }
    return result;
}

static void run_serially(void) {
    sim_program ranks[SIM_MAX_WORKERS] = {0};
    uint64_t inputs[SIM_MAX_WORKERS] = {0};
    for (;; sim_job.call_count++) {
        RK_ASSERT(sim_job.call_count < SIM_MAX_CALLS);
        for (uint32_t slot = 0; slot < sim_job.workers; slot++) {
            ranks[slot].slot = slot;
            inputs[slot] = sim_program_next(&ranks[slot]).input;
            sim_job.serial_models[slot] = sim_program_model(&ranks[slot]);
        }
        uint64_t result = sim_job.serial_results[sim_job.call_count] = sim_reduce(inputs);
        if (sim_program_next(&ranks[0]).kind == RK_CALL_FINALIZE) {
            return;
        }
        for (uint32_t slot = 0; slot < sim_job.workers; slot++) {
            sim_program_take(&ranks[slot], result);
        }
    }
}

static void draw_program(sim_job_settings *job) {
    job->plain_setup_calls = sim_below(3);
    job->keyed_setup_calls = sim_below(3);
    job->loads = !sim_one_in(30);
    job->loop_calls = job->loads ? sim_below(25) : 0;
    job->checkpoint_every = 1 + sim_below(6);
    uint32_t owners = sim_one_in(2) ? UINT32_MAX : (uint32_t)sim_random();
    job->local_owners = sim_one_in(3) ? 0 : owners & (sim_bit(job->workers) - 1);
    job->results_kept = sim_one_in(6) ? sim_below(3) : SIM_MAX_CALLS;
    int64_t paces[] = {5, job->timeout / 10, job->timeout, job->timeout};
    job->compute_ms = paces[sim_below(RK_COUNT(paces))];
    if (job->weather == SIM_OUTAGE) {
        job->compute_ms = 4 * job->timeout; /* so the outage can outlast the rejoin timeout */
    }
}

void sim_job_draw(void) {
    static const int64_t timeouts[] = {500, 1000, 5000};
    sim_job_settings *job = &sim_job;
    *job = (sim_job_settings){0};
    uint32_t weather = sim_below(50);
    job->weather = weather == 0 ? SIM_OUTAGE : weather < 20 ? SIM_MILD : SIM_ROUGH;
    job->workers = 1 + sim_below(sim_one_in(2) ? 5 : SIM_MAX_WORKERS);
    job->extra_pods = sim_one_in(3) ? 1 + sim_below(3) : 0;
    job->replicas = sim_below(4);
    job->nodes = 1 + sim_below(2 * job->workers);
    job->indexed = sim_one_in(2);
    job->timeout = timeouts[sim_below(RK_COUNT(timeouts))];
    job->rejoin_timeout = 40 * job->timeout;
    draw_program(job);
    run_serially();
}
