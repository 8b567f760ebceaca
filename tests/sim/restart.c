#include "sim/restart.h"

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
    uint32_t slot;
    uint32_t step;
    uint32_t hangs; /* for which a trainer has been restarted, in this generation */
    uint64_t generation;
} special;

void sim_restart_begin(void) {
    special.effect = STEP_ORDINARY;
    special.hangs = 0;
}

static void mark_next_step(const sim_process *victim, step_effect effect) {
    special.effect = effect;
    special.slot = victim->trainer.program.slot;
    special.step = victim->trainer.program.step + 1;
}

static bool is_at(const sim_process *process, step_effect effect) {
    const sim_program *program = &process->trainer.program;
    return special.effect == effect && program->loaded && program->slot == special.slot &&
           program->step == special.step && sim_program_next(program).kind != RK_CALL_CHECKPOINT;
}

void sim_restart_hang(sim_process *victim, int64_t duration) {
    (void)duration;
    victim->trainer.hangs = victim->trainer.program.loaded;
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

void sim_restart_crash(sim_process *process, bool hung) {
    if (process->trainer.state == SIM_EXITED || process->trainer.dead) {
        return;
    }
    SIM_TRACE(process->name, "trainer %s", hung ? "is ended for hanging" : "crashes");
    if (process->data.recovery.in_flight) {
        sim_cover("call outlives its trainer");
    }
    rk_restart_count_death(&process->restarts, &process->data.recovery, 0, hung);
    sim_trainer_withhold(process);
    process->trainer.dead = true;
}

void sim_restart_before_computing(sim_process *process) {
    sim_trainer *trainer = &process->trainer;
    process->answered++;
    trainer->computing_since = sim_now;
    if (special.effect == STEP_SLOW && trainer->program.setup_calls == 0 &&
        !trainer->program.loaded && process->data.recovery.held.setup_ended) {
        trainer->stall = 2 * sim_job.stall_timeout; /* such a job is slow to start too */
    } else if (trainer->hangs) {
        trainer->stall = 4 * sim_job.rejoin_timeout;
    } else if (is_at(process, STEP_SLOW)) {
        trainer->stall = (sim_job.stall_timeout << MOST_HANGS_FOR_A_SLOW_STEP) * 2 / 3;
    }
}

static bool others_wait_for(const sim_process *process) {
    const sim_epoch *epoch = process->data.epoch;
    return epoch && process->data.recovery.role == RK_ROLE_ACTIVE &&
           __builtin_popcount(epoch->contributors) > 1;
}

bool sim_restart_survives(sim_process *process) {
    sim_trainer *trainer = &process->trainer;
    if (trainer->hangs && sim_now - trainer->computing_since >= 4 * sim_job.rejoin_timeout) {
        SIM_CHECK(sim_job.scenario == SIM_ROUGH || !others_wait_for(process),
                  "%s has hung for as long as it liked", process->name);
        trainer->hangs = false;
    }
    if (is_at(process, STEP_SLOW) && process->restarts.deaths[0].hangs > 0) {
        sim_cover("slow step gets through");
    }
    if (is_at(process, STEP_KILLS_POD) || is_at(process, STEP_KILLS_RING)) {
        SIM_CHECK(++sim_truth.pods_killed_by_step < 20, "a step kills pods without end");
        sim_truth_disturb(0);
        if (special.effect == STEP_KILLS_RING) {
            sim_fault_named("ring deleted")->inject(process, 0);
        }
        sim_pod_delete(process->pod);
        return false;
    }
    /* A defect shows before init on some nodes, and later on the others. */
    bool shows = trainer->state != SIM_STARTING || process->pod->node % 2 == 0;
    if ((process->pod->defect != SIM_SOUND && shows) || is_at(process, STEP_KILLS_TRAINER)) {
        sim_restart_crash(process, false);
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
    sim_trainer_withhold(process);
    process->trainer.state = SIM_EXITED;
    await_record(&(sim_event){.process = process});
    return true;
}

static uint64_t in_call(const sim_process *process) {
    sim_trainer_state state = process->trainer.state;
    return process->data.recovery.in_flight || (state != SIM_STARTING && state != SIM_COMPUTING);
}

rk_progress sim_restart_progress(const sim_process *process) {
    rk_progress progress =
        rk_restart_progress(&process->restarts, &process->data.recovery, in_call(process));
    progress.answered = process->answered;
    return progress;
}

static void end_if_hung(sim_process *process) {
    const rk_recovery *recovery = &process->data.recovery;
    const sim_trainer *trainer = &process->trainer;
    if (!rk_restart_take_hung(&process->restarts, recovery, in_call(process)) ||
        trainer->state != SIM_COMPUTING) {
        return;
    }
    bool catching_up = rk_recovery_replaying(recovery, 0) || !trainer->program.loaded;
    int64_t allowed = catching_up ? sim_job.rejoin_timeout : sim_job.stall_timeout;
    SIM_CHECK(sim_job.scenario == SIM_ROUGH || sim_now - trainer->computing_since >= allowed,
              "%s is restarted for hanging before its time", process->name);
    sim_cover("hung trainer restarted");
    sim_restart_crash(process, true);
    special.hangs = special.generation == recovery->generation ? special.hangs : 0;
    special.generation = recovery->generation;
    SIM_CHECK(sim_job.scenario == SIM_ROUGH || ++special.hangs <= MOST_HANGS_FOR_A_SLOW_STEP,
              "%s gets no more time for its slow step", process->name);
}

static void start_trainer(const sim_event *event) {
    if (event->number == event->process->trainer.session) {
        sim_trainer_start(event->process);
    }
}

static void restart_after(sim_process *process, int64_t delay) {
    process->trainer.dead = false;
    sim_truth_disturb(delay);
    sim_after(
        delay,
        (sim_event){.run = start_trainer, .process = process, .number = process->trainer.session});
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
        restart_after(process, sim_between(0, 2 * sim_job.timeout));
    } else {
        process->trainer.state = SIM_EXITED;
        sim_truth_disturb(sim_job.timeout);
        sim_pod_finish(pod, false);
    }
}

void sim_restart_serve(sim_process *process) {
    sim_data *data = &process->data;
    end_if_hung(process);
    if (!process->trainer.dead || rk_roster_ended(&data->view.roster) ||
        data->view.failure != REKNIT_OK || data->recovery.status.failure != REKNIT_OK) {
        return;
    }
    bool had_reported = process->restarts.reported_by != 0;
    int64_t delay = rk_restart_delay_ms(&process->restarts, 0);
    switch (
        rk_restart_decide(&process->restarts, &data->recovery, &data->view, 0, "it kept dying")) {
    case RK_RESTART_IN_PLACE:
        SIM_CHECK(process->restarts.deaths[0].count < 10, "%s restarts without end", process->name);
        restart_after(process, delay);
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
