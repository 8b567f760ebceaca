#include "sim/trainer.h"

#include <inttypes.h>

#include "protocol/fingerprint.h"
#include "sim/calls.h"
#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/data.h"
#include "sim/faults.h"
#include "sim/live_state.h"
#include "sim/pod.h"
#include "sim/restart.h"

void sim_trainers_end(sim_process *process) {
    SIM_EACH_TRAINER (trainer, process) {
        sim_trainer_withhold(trainer);
        trainer->state = SIM_EXITED;
    }
}

/* The container ends with its last process, or with the first that fails. */
static void exit_trainer(sim_trainer *trainer, bool success, const char *why) {
    sim_process *process = trainer->process;
    SIM_TRACE(process->name, "trainer %" PRIu32 " exits %d: %s", trainer->local, !success, why);
    sim_trainer_withhold(trainer);
    trainer->state = SIM_EXITED;
    SIM_EACH_TRAINER (other, process) {
        if (success && other->state != SIM_EXITED) {
            return;
        }
    }
    sim_trainers_end(process);
    sim_pod_finish(process->pod, success);
}

void sim_trainer_later(sim_trainer *trainer, int64_t delay, void (*run)(const sim_event *)) {
    sim_after(delay, (sim_event){.run = run,
                                 .process = trainer->process,
                                 .item = trainer,
                                 .number = trainer->session});
}

sim_trainer *sim_trainer_of(const sim_event *event) {
    sim_trainer *trainer = event->item;
    return event->number == trainer->session ? trainer : NULL;
}

/* The refusal comes late here, so that the leader has to pass this worker over by itself. */
static void refuse(const sim_event *event) {
    sim_trainer *trainer = sim_trainer_of(event);
    const sim_data *data = &event->process->data;
    rk_error error;
    if (!trainer) {
        return;
    }
    if (data->view.roster.epoch == 0) {
        sim_trainer_later(trainer, sim_job.timeout, refuse);
    } else if (rk_fingerprint_admit(data->view.roster.environment,
                                    data->recovery.status.environment, &error) != REKNIT_OK) {
        exit_trainer(trainer, false, error.text);
    }
}

static void call_init(const sim_event *event) {
    sim_process *process = event->process;
    sim_trainer *trainer = sim_trainer_of(event);
    if (trainer && sim_restart_survives(trainer)) {
        SIM_TRACE(process->name, "trainer %" PRIu32 " calls init", trainer->local);
        trainer->state = SIM_IN_INIT;
        rk_recovery_trainer_came(&process->data.recovery, trainer->local,
                                 sim_environment(process->pod->wrong_environment));
        sim_trainer_later(trainer, sim_job.timeout, refuse);
        sim_data_stir(process);
    }
}

void sim_trainer_start(sim_trainer *trainer) {
    int64_t delay = sim_delay(30, 2 * sim_job.timeout);
    sim_truth_disturb(delay + (sim_truth.wrong_environment ? sim_job.timeout : 0));
    sim_trainer_later(trainer, delay, call_init);
}

void sim_trainers_begin(sim_process *process) {
    for (uint32_t local = 0; local < sim_job.processes; local++) {
        process->trainers[local] = (sim_trainer){.process = process, .local = local};
        sim_trainer_start(&process->trainers[local]);
    }
}

void sim_trainer_withhold(sim_trainer *trainer) {
    if (trainer->state != SIM_EXITED) {
        *trainer = (sim_trainer){
            .process = trainer->process, .local = trainer->local, .session = trainer->session + 1};
        rk_recovery_trainer_left(&trainer->process->data.recovery, trainer->local);
    }
}

static void restart(sim_trainer *trainer) {
    if (trainer->dead || trainer->state == SIM_EXITED) {
        return;
    }
    if (trainer->process->data.recovery.in_flight) {
        sim_cover("call outlives its trainer");
    }
    sim_trainer_withhold(trainer);
    sim_trainer_start(trainer);
}

void sim_trainers_restart(sim_process *process) {
    SIM_EACH_TRAINER (trainer, process) {
        restart(trainer);
    }
}

void sim_trainers_dismiss(sim_process *process) {
    SIM_EACH_TRAINER (trainer, process) {
        if (process->data.view.notice.deadline_ms == 0) {
            restart(trainer);
        } else if (!trainer->dead) {
            sim_trainer_withhold(trainer);
        }
    }
}

bool sim_trainers_have_loaded(const sim_process *process) {
    bool loaded = true;
    SIM_EACH_TRAINER (trainer, process) {
        loaded &= trainer->program.loaded;
    }
    return loaded;
}

sim_trainer *sim_any_trainer(sim_process *process) {
    return &process->trainers[sim_below(sim_job.processes)];
}

static void make_call(const sim_event *event) {
    sim_trainer *trainer = sim_trainer_of(event);
    if (trainer && sim_live_state_await_message(trainer)) {
        sim_trainer_later(trainer, 1 + sim_job.timeout / 20, make_call);
    } else if (trainer && sim_restart_survives(trainer)) {
        trainer->state = SIM_IN_CALL;
        sim_data_stir(event->process);
    }
}

static void compute(sim_trainer *trainer) {
    trainer->state = SIM_COMPUTING;
    sim_restart_before_computing(trainer);
    if (trainer->stall > 0) {
        sim_truth_disturb(trainer->stall);
    }
    sim_trainer_later(trainer, trainer->stall + sim_between(0, sim_job.compute_ms), make_call);
    trainer->stall = 0;
}

static void load(sim_program *program, const sim_checkpoint *checkpoint) {
    uint32_t slot = program->rank / sim_job.processes;
    if (checkpoint->owners & ~checkpoint->held & sim_bit(slot)) {
        SIM_CHECK(sim_elastic() && sim_truth.local_part_lost,
                  "slot %" PRIu32 " loads a checkpoint without its local part", slot);
        sim_cover("elastic slot does without its part");
        sim_truth.inexact = true;
    }
    program->step = program->saved_step = checkpoint->step;
    program->shared = checkpoint->shared;
    program->local = checkpoint->local[slot].of[program->rank % sim_job.processes];
}

void sim_diverge(sim_process *process, const char *reason) {
    SIM_TRACE(process->name, "cannot replay: %s", reason);
    process->data.cannot_replay = true;
    sim_truth.divergences++;
    rk_recovery_diverge(&process->data.recovery, reason);
}

/* That is the fault of a pod's last process. */
static bool replays_badly(const sim_trainer *trainer) {
    return trainer->process->bad_replays > 0 && trainer->local == sim_job.processes - 1;
}

/* Returns false if the trainer's call turns out not to be the one in the journal. */
static bool replay(sim_trainer *trainer) {
    sim_process *process = trainer->process;
    if (!trainer->program.loaded) {
        if (process->pod->wrong_setup) {
            process->failed_setups++;
            rk_recovery_fail(&process->data.recovery, REKNIT_MISMATCH, "its set-up differs");
        }
        return !process->pod->wrong_setup;
    }
    SIM_CHECK(sim_job.scenario != SIM_PLANNED || sim_truth.unplanned_loss,
              "%s repeats a step, though every member left in good time", process->name);
    if (!replays_badly(trainer)) {
        return true;
    }
    process->bad_replays--;
    sim_diverge(process, "its replay differs");
    return false;
}

static void take_result(sim_trainer *trainer, uint64_t position, sim_call call) {
    sim_process *process = trainer->process;
    sim_program *program = &trainer->program;
    const sim_entry *entry = &process->data.journal.entries[position];
    SIM_CHECK(entry->present && entry->kind == call.kind && entry->key == call.key,
              "%s is served entry %" PRIu64 ", which is not its call", process->name, position);
    bool live = trainer->called == position + 1;
    if (!live && !replay(trainer)) {
        return;
    }
    sim_program_take(program, entry->value);
    program->due = entry->flags & RK_FLAG_CHECKPOINT_DUE;
    process->data.timer.was_due |= live && program->due;
    if (live && program->loaded && replays_badly(trainer)) {
        restart(trainer);
        return;
    }
    if (rk_recovery_replaying(&process->data.recovery, trainer->local)) {
        sim_faults_moment(process, SIM_AT_REPLAY);
    }
    if (program->saved_step > 0 && sim_program_next(program).kind == RK_CALL_CHECKPOINT) {
        sim_faults_moment(process, SIM_AT_STEPS_END);
    }
    sim_evict_results(process);
    compute(trainer);
}

/* A load, or a checkpoint. */
static void pass(sim_trainer *trainer, rk_route way) {
    sim_process *process = trainer->process;
    sim_program *program = &trainer->program;
    sim_program_take(program, 0);
    sim_call_restart_timer(process, way);
    if (way == RK_ROUTE_LOAD) {
        const sim_journal *journal = &process->data.journal;
        const sim_checkpoint *newest =
            journal->committed.end ? &journal->committed : &journal->inherited;
        SIM_CHECK(newest->end > 0 || sim_job.earlier_job == SIM_NO_JOB,
                  "%s starts from zero, though an earlier job left a checkpoint", process->name);
        load(program, newest);
        trainer->has_state = true;
        if (process->data.recovery.held.boundary) {
            sim_live_state_load(trainer);
        }
    }
    program->active = sim_bits(&process->data.recovery.held.active);
    compute(trainer);
}

static void find_other_setup(sim_process *process) {
    if (rk_recovery_setup_differs(&process->data.recovery, "it resumes by itself")) {
        process->data.cannot_replay = true;
        sim_truth.divergences++;
    } else {
        process->pod->wrong_setup = true;
        rk_recovery_fail(&process->data.recovery, REKNIT_MISMATCH, "its set-up differs");
    }
}

/* True if the call is to run live. */
static bool route(sim_trainer *trainer) {
    sim_process *process = trainer->process;
    sim_data *data = &process->data;
    sim_program *program = &trainer->program;
    sim_call call = sim_program_next(program);
    uint64_t position = call.kind == RK_CALL_LOAD || call.kind == RK_CALL_FINALIZE
                            ? RK_NO_POSITION
                            : sim_journal_match(&data->journal, call.key,
                                                program->resume_calls_made + program->setup_calls);
    rk_route way = rk_recovery_route(&data->recovery, trainer->local, call.kind, &position);
    bool differs = way == RK_ROUTE_UNKNOWN ||
                   (way == RK_ROUTE_SERVE && data->journal.entries[position].kind != call.kind);
    if (differs && program->resume_calls > 0 && !program->loaded) {
        find_other_setup(process);
        return false;
    }
    SIM_CHECK(way != RK_ROUTE_UNKNOWN, "%s has a sound call refused", process->name);
    if (way == RK_ROUTE_WAIT) {
        if (call.kind == RK_CALL_LOAD && data->journal.staged.end) {
            sim_cover("load waits for a staged checkpoint");
        }
    } else if (way == RK_ROUTE_TOO_LATE) {
        SIM_CHECK(data->cannot_replay || !data->recovery.held.has_history || sim_job.live_state,
                  "%s has a sound call refused", process->name);
        exit_trainer(trainer, true, "the job has finished");
    } else if (way == RK_ROUTE_EVICTED) {
        SIM_CHECK(!sim_journal_can_replay(&data->journal),
                  "%s is told that results are gone, but has them all", process->name);
        sim_diverge(process, "its results did not fit in memory");
    } else if (way == RK_ROUTE_SERVE) {
        take_result(trainer, position, call);
    } else if (way == RK_ROUTE_PASS && call.kind == RK_CALL_FINALIZE) {
        sim_check_model(trainer);
        if (!sim_restart_fails_late(process)) {
            exit_trainer(trainer, true, "finalized");
        }
    } else if (way != RK_ROUTE_RUN) {
        pass(trainer, way);
    }
    return way == RK_ROUTE_RUN;
}

static bool serve(sim_trainer *trainer) {
    sim_process *process = trainer->process;
    const rk_recovery *recovery = &process->data.recovery;
    bool runs = false;
    if (trainer->state == SIM_EXITED) {
        return false;
    }
    if (process->data.view.failure != REKNIT_OK) {
        exit_trainer(trainer, false, process->data.view.reason);
    } else if ((trainer->state <= SIM_IN_INIT || trainer->state == SIM_BORROWING) &&
               recovery->job_finished) {
        exit_trainer(trainer, true, "the job has finished");
    } else if (trainer->state == SIM_IN_INIT && rk_recovery_can_serve(recovery)) {
        trainer->program =
            (sim_program){.rank = (uint32_t)recovery->slot * sim_job.processes + trainer->local,
                          .resume_calls = sim_job.resume_calls,
                          .reorders_keys = recovery->held.setup_ended};
        compute(trainer);
    } else if (trainer->state == SIM_IN_CALL && recovery->status.failure == REKNIT_OK &&
               !sim_live_state_borrow(trainer)) {
        runs = route(trainer);
    }
    bool stuck = recovery->status.failure != REKNIT_OK || process->data.cannot_replay;
    if (trainer->state == SIM_IN_CALL && stuck && recovery->job_finished) {
        exit_trainer(trainer, true, "the job has finished");
    }
    return runs;
}

void sim_trainers_serve(sim_process *process) {
    uint64_t routed = 0;
    sim_restart_serve(process);
    SIM_EACH_TRAINER (trainer, process) {
        routed |= (uint64_t)serve(trainer) << trainer->local;
    }
    if (rk_processes_may_run(&process->data.recovery, routed)) {
        sim_call_begin(process);
    }
}
