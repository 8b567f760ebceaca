#include "sim/restart.h"

#include <inttypes.h>

#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/data.h"
#include "sim/epoch.h"
#include "sim/fault_table.h"
#include "sim/pod.h"
#include "sim/store.h"
#include "sim/trainer.h"

typedef enum {
    STEP_ORDINARY,
    STEP_SLOW,
    STEP_KILLS_TRAINER,
    STEP_KILLS_POD,
    STEP_KILLS_RING,
} step_effect;

enum {
    MOST_HANGS_FOR_A_SLOW_STEP = 2
};

static struct {
    step_effect effect;
    uint32_t rank;
    uint32_t step;
    uint32_t hangs; /* for which a trainer has been restarted, in this generation */
    uint64_t generation;
} special;

void sim_restart_begin(void) {
    special.effect = STEP_ORDINARY;
    special.hangs = 0;
}

static void mark_next_step(sim_process *victim, step_effect effect) {
    const sim_program *program = &sim_any_trainer(victim)->program;
    special.effect = effect;
    special.rank = program->rank;
    special.step = program->step + 1;
}

static bool is_at(const sim_trainer *trainer, step_effect effect) {
    const sim_program *program = &trainer->program;
    return special.effect == effect && program->loaded && program->rank == special.rank &&
           program->step == special.step && sim_program_next(program).kind != RK_CALL_CHECKPOINT;
}

void sim_restart_hang(sim_process *victim, int64_t duration) {
    (void)duration;
    sim_trainer *trainer = sim_any_trainer(victim);
    trainer->hangs = trainer->program.loaded;
}

void sim_restart_slow_step(sim_process *victim, int64_t duration) {
    (void)duration;
    mark_next_step(victim, STEP_SLOW);
}

void sim_restart_fatal_step(sim_process *victim, int64_t duration) {
    (void)duration;
    mark_next_step(victim, STEP_KILLS_TRAINER);
}

void sim_restart_pod_killing_step(sim_process *victim, int64_t duration) {
    (void)duration;
    mark_next_step(victim, STEP_KILLS_POD);
}

void sim_restart_ring_killing_step(sim_process *victim, int64_t duration) {
    (void)duration;
    if (sim_job.workers <= 4) { /* or the simulator would run out of pods */
        mark_next_step(victim, STEP_KILLS_RING);
    }
}

static void spoil(sim_process *victim, sim_defect defect) {
    victim->pod->defect = defect;
    victim->impaired = true;
}

void sim_restart_spoil_container(sim_process *victim, int64_t duration) {
    (void)duration;
    spoil(victim, SIM_BAD_CONTAINER);
}

/* Nothing replaces a pod that restarts its containers, so in a mild scenario this is not one. */
void sim_restart_spoil_pod(sim_process *victim, int64_t duration) {
    (void)duration;
    spoil(victim, SIM_BAD_POD);
    victim->pod->restarts_containers &= sim_job.scenario == SIM_ROUGH;
    sim_truth.withheld |= victim->pod->restarts_containers;
}

void sim_restart_crash(sim_trainer *trainer, bool hung) {
    sim_process *process = trainer->process;
    if (trainer->state == SIM_EXITED || trainer->dead) {
        return;
    }
    SIM_TRACE(process->name, "trainer %" PRIu32 " %s", trainer->local,
              hung ? "is ended for hanging" : "crashes");
    if (process->data.recovery.in_flight) {
        sim_cover("call outlives its trainer");
    }
    rk_restart_count_death(&process->restarts, &process->data.recovery, trainer->local, hung);
    sim_trainer_withhold(trainer);
    trainer->dead = true;
}

void sim_restart_before_computing(sim_trainer *trainer) {
    sim_process *process = trainer->process;
    process->answered++;
    trainer->computing_since = sim_now;
    if (special.effect == STEP_SLOW && trainer->program.setup_calls == 0 &&
        !trainer->program.loaded && process->data.recovery.held.setup_ended) {
        trainer->stall = 2 * sim_job.stall_timeout; /* such a job is slow to start too */
    } else if (trainer->hangs) {
        trainer->stall = 4 * sim_job.rejoin_timeout;
    } else if (is_at(trainer, STEP_SLOW)) {
        trainer->stall = (sim_job.stall_timeout << MOST_HANGS_FOR_A_SLOW_STEP) * 2 / 3;
    }
}

static bool others_wait_for(const sim_process *process) {
    const sim_epoch *epoch = process->data.epoch;
    return epoch && process->data.recovery.role == RK_ROLE_ACTIVE &&
           (uint32_t)__builtin_popcount(epoch->contributors) * sim_job.processes > 1;
}

bool sim_restart_survives(sim_trainer *trainer) {
    sim_process *process = trainer->process;
    if (trainer->hangs && sim_now - trainer->computing_since >= 4 * sim_job.rejoin_timeout) {
        SIM_CHECK(sim_job.scenario == SIM_ROUGH || !others_wait_for(process),
                  "%s has hung for as long as it liked", process->name);
        trainer->hangs = false;
    }
    if (is_at(trainer, STEP_SLOW) && process->restarts.deaths[trainer->local].hangs > 0) {
        sim_cover("slow step gets through");
    }
    if (is_at(trainer, STEP_KILLS_POD) || is_at(trainer, STEP_KILLS_RING)) {
        SIM_CHECK(++sim_truth.pods_killed_by_step < 20, "a step kills pods without end");
        sim_truth_disturb(0);
        if (special.effect == STEP_KILLS_RING) {
            sim_fault_named("ring deleted")->inject(process, 0);
        }
        sim_pod_delete(process->pod);
        return false;
    }
    /* A defect shows before init on some nodes, and later on the others. It strikes one process. */
    bool shows = (trainer->state != SIM_STARTING || process->pod->node % 2 == 0) &&
                 trainer->local == process->pod->number % sim_job.processes;
    if ((process->pod->defect != SIM_SOUND && shows) || is_at(trainer, STEP_KILLS_TRAINER)) {
        sim_restart_crash(trainer, false);
        sim_data_stir(process);
        return false;
    }
    return true;
}

static void await_record(const sim_event *event) {
    sim_process *process = event->process;
    const rk_view *view = &process->data.view;
    if (view->roster.failure != REKNIT_OK) {
        sim_cover("failed: after finalize");
    } else if (view->failure != REKNIT_OK) {
        SIM_CHECK(sim_truth.disturbed_ms > sim_job.rejoin_timeout / 2,
                  "a failure after finalize is not recorded");
    } else {
        sim_after(sim_job.timeout / 4, (sim_event){.run = await_record, .process = process});
        return;
    }
    sim_pod_finish(process->pod, false);
}

bool sim_restart_fails_late(sim_process *process) {
    if (sim_job.scenario != SIM_ROUGH || !sim_one_in(40)) {
        return false;
    }
    rk_recovery_fail_after_finalize(&process->data.recovery, "it could not save the model");
    sim_trainers_end(process);
    await_record(&(sim_event){.process = process});
    return true;
}

static uint64_t in_call(const sim_process *process) {
    uint64_t calling = 0;
    SIM_EACH_TRAINER (trainer, process) {
        bool calls = trainer->state != SIM_STARTING && trainer->state != SIM_COMPUTING;
        calling |= (uint64_t)calls << trainer->local;
    }
    const rk_recovery *recovery = &process->data.recovery;
    return rk_processes_waiting(recovery, calling, recovery->in_flight);
}

rk_progress sim_restart_progress(const sim_process *process) {
    rk_progress progress =
        rk_restart_progress(&process->restarts, &process->data.recovery, in_call(process));
    SIM_CHECK(!process->data.recovery.in_flight || progress.late == 0,
              "%s says that a process is late for a call that has its input", process->name);
    progress.answered = process->answered;
    return progress;
}

static void end_hung(sim_trainer *trainer) {
    const sim_process *process = trainer->process;
    const rk_recovery *recovery = &process->data.recovery;
    SIM_CHECK(trainer->state == SIM_COMPUTING, "%s ends a process that waits", process->name);
    bool catching_up = rk_recovery_replaying(recovery, trainer->local) || !trainer->program.loaded;
    int64_t allowed = catching_up ? sim_job.rejoin_timeout : sim_job.stall_timeout;
    SIM_CHECK(sim_job.scenario == SIM_ROUGH || sim_now - trainer->computing_since >= allowed,
              "%s is restarted for hanging before its time", process->name);
    sim_cover("hung trainer restarted");
    sim_restart_crash(trainer, true);
    special.hangs = special.generation == recovery->generation ? special.hangs : 0;
    special.generation = recovery->generation;
    SIM_CHECK(sim_job.scenario == SIM_ROUGH || ++special.hangs <= MOST_HANGS_FOR_A_SLOW_STEP,
              "%s gets no more time for its slow step", process->name);
}

static void start_trainer(const sim_event *event) {
    if (sim_trainer_of(event)) {
        sim_trainer_start(event->item);
    }
}

static void restart_after(sim_trainer *trainer, int64_t delay) {
    trainer->dead = false;
    sim_truth_disturb(delay);
    sim_trainer_later(trainer, delay, start_trainer);
}

/* A spare that crashes for ever would keep the run from ending, so its pod is given up in time. */
static void end_container(sim_process *process) {
    sim_pod *pod = process->pod;
    SIM_TRACE(process->name, "container ends");
    pod->defect = pod->defect == SIM_BAD_CONTAINER ? SIM_SOUND : pod->defect;
    process->impaired = true;
    pod->containers++;
    if (pod->restarts_containers && pod->containers < 5) {
        sim_cover("new container");
        int64_t delay = sim_between(0, 2 * sim_job.timeout);
        SIM_EACH_TRAINER (trainer, process) {
            sim_restart_crash(trainer, false);
            restart_after(trainer, delay);
        }
    } else {
        sim_trainers_end(process);
        sim_truth_disturb(sim_job.timeout);
        sim_pod_finish(pod, false);
    }
}

static void follow_death(sim_trainer *trainer) {
    sim_process *process = trainer->process;
    sim_data *data = &process->data;
    bool had_reported = process->restarts.reported_by != 0;
    int64_t delay = rk_restart_delay_ms(&process->restarts, trainer->local);
    switch (rk_restart_decide(&process->restarts, &data->recovery, &data->view, trainer->local,
                              "it kept dying")) {
    case RK_RESTART_IN_PLACE:
        SIM_CHECK(++process->restarts_in_place < 1000 &&
                      process->restarts.deaths[trainer->local].count < 10,
                  "%s restarts without end", process->name);
        if (sim_job.processes > 1) {
            sim_cover("process restarts alone");
        }
        restart_after(trainer, delay);
        break;
    case RK_RESTART_WAIT:
        sim_truth.crash_loops += !had_reported;
        SIM_CHECK(sim_truth.crash_loops < 25, "containers are used up without end");
        break;
    case RK_RESTART_GIVE_UP:
        rk_recovery_fail(&data->recovery, REKNIT_FAILED, "it kept dying as an understudy");
        break;
    default:
        end_container(process);
    }
}

void sim_restart_serve(sim_process *process) {
    sim_data *data = &process->data;
    uint64_t hung = rk_restart_take_hung(&process->restarts, &data->recovery, in_call(process));
    SIM_EACH_TRAINER (trainer, process) {
        if (hung >> trainer->local & 1 && trainer->state != SIM_STARTING) {
            end_hung(trainer);
        }
        if (trainer->dead && !rk_roster_ended(&data->view.roster) &&
            data->view.failure == REKNIT_OK && data->recovery.status.failure == REKNIT_OK) {
            follow_death(trainer);
        }
    }
}
