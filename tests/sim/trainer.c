#include "sim/trainer.h"

#include <inttypes.h>

#include "protocol/fingerprint.h"
#include "protocol/recovery/processes.h"
#include "sim/calls.h"
#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/data.h"
#include "sim/faults.h"
#include "sim/live_state.h"
#include "sim/pod.h"
#include "sim/restart.h"

static void exit_trainer(sim_process *process, bool success, const char *why) {
    SIM_TRACE(process->name, "trainer exits %d: %s", !success, why);
    process->trainer.state = SIM_EXITED;
    process->trainer.session++;
    rk_recovery_trainer_left(&process->data.recovery, 0);
    sim_pod_finish(process->pod, success);
}

static void later(sim_process *process, int64_t delay, void (*run)(const sim_event *)) {
    sim_after(delay,
              (sim_event){.run = run, .process = process, .number = process->trainer.session});
}

static bool outlived(const sim_event *event) {
    return event->number != event->process->trainer.session;
}

/* The refusal comes late here, so that the leader has to pass this worker over by itself. */
static void refuse(const sim_event *event) {
    sim_process *process = event->process;
    const rk_roster *roster = &process->data.view.roster;
    rk_error error;
    if (outlived(event)) {
        return;
    }
    if (roster->epoch == 0) {
        later(process, sim_job.timeout, refuse);
    } else if (rk_fingerprint_admit(roster->environment, process->data.recovery.status.environment,
                                    &error) != REKNIT_OK) {
        exit_trainer(process, false, error.text);
    }
}

static void call_init(const sim_event *event) {
    sim_process *process = event->process;
    if (!outlived(event) && sim_restart_survives(process)) {
        SIM_TRACE(process->name, "trainer calls init");
        process->trainer.state = SIM_IN_INIT;
        rk_recovery_trainer_came(&process->data.recovery, 0,
                                 sim_environment(process->pod->wrong_environment));
        later(process, sim_job.timeout, refuse);
        sim_data_stir(process);
    }
}

void sim_trainer_start(sim_process *process) {
    int64_t delay = sim_delay(30, 2 * sim_job.timeout);
    sim_truth_disturb(delay + (sim_truth.wrong_environment ? sim_job.timeout : 0));
    later(process, delay, call_init);
}

void sim_trainer_withhold(sim_process *process) {
    if (process->trainer.state != SIM_EXITED) {
        process->trainer = (sim_trainer){.session = process->trainer.session + 1};
        rk_recovery_trainer_left(&process->data.recovery, 0);
    }
}

void sim_trainer_restart(sim_process *process) {
    if (process->trainer.dead) {
        return;
    }
    if (process->data.recovery.in_flight) {
        sim_cover("call outlives its trainer");
    }
    sim_trainer_withhold(process);
    if (process->trainer.state != SIM_EXITED) {
        sim_trainer_start(process);
    }
}

void sim_trainer_dismiss(sim_process *process) {
    if (process->trainer.dead) {
        return;
    }
    if (process->data.view.notice.deadline_ms != 0) {
        sim_trainer_withhold(process);
    } else {
        sim_trainer_restart(process);
    }
}

static void make_call(const sim_event *event) {
    if (!outlived(event) && sim_restart_survives(event->process)) {
        event->process->trainer.state = SIM_IN_CALL;
        sim_data_stir(event->process);
    }
}

static void compute(sim_process *process) {
    process->trainer.state = SIM_COMPUTING;
    sim_restart_before_computing(process);
    if (process->trainer.stall > 0) {
        sim_truth_disturb(process->trainer.stall);
    }
    later(process, process->trainer.stall + sim_between(0, sim_job.compute_ms), make_call);
    process->trainer.stall = 0;
}

static void load(sim_program *program, const sim_checkpoint *checkpoint) {
    if (checkpoint->owners & ~checkpoint->held & sim_bit(program->slot)) {
        SIM_CHECK(sim_elastic() && sim_truth.local_part_lost,
                  "slot %" PRIu32 " loads a checkpoint without its local part", program->slot);
        sim_cover("elastic slot does without its part");
        sim_truth.inexact = true;
    }
    program->step = program->saved_step = checkpoint->step;
    program->shared = checkpoint->shared;
    program->local = checkpoint->local[program->slot];
}

static void diverge(sim_process *process, const char *reason) {
    SIM_TRACE(process->name, "cannot replay: %s", reason);
    process->data.cannot_replay = true;
    sim_truth.divergences++;
    rk_recovery_diverge(&process->data.recovery, reason);
}

/* Returns false if the trainer's call turns out not to be the one in the journal. */
static bool replay(sim_process *process) {
    if (!process->trainer.program.loaded) {
        if (process->pod->wrong_setup) {
            process->failed_setups++;
            rk_recovery_fail(&process->data.recovery, REKNIT_MISMATCH, "its set-up differs");
        }
        return !process->pod->wrong_setup;
    }
    SIM_CHECK(sim_job.scenario != SIM_PLANNED || sim_truth.unplanned_loss,
              "%s repeats a step, though every member left in good time", process->name);
    if (process->bad_replays == 0) {
        return true;
    }
    process->bad_replays--;
    diverge(process, "its replay differs");
    return false;
}

static void take_result(sim_process *process, uint64_t position, sim_call call) {
    sim_program *program = &process->trainer.program;
    const sim_entry *entry = &process->data.journal.entries[position];
    SIM_CHECK(entry->present && entry->kind == call.kind && entry->key == call.key,
              "%s is served entry %" PRIu64 ", which is not its call", process->name, position);
    bool live = process->trainer.called == position + 1;
    if (!live && !replay(process)) {
        return;
    }
    sim_program_take(program, entry->value);
    program->due = entry->flags & RK_FLAG_CHECKPOINT_DUE;
    if (live && program->loaded && process->bad_replays > 0) {
        sim_trainer_restart(process);
        return;
    }
    if (rk_recovery_replaying(&process->data.recovery, 0)) {
        sim_faults_moment(process, SIM_AT_REPLAY);
    }
    compute(process);
}

/* A load, or a checkpoint. */
static void pass(sim_process *process, rk_route way) {
    sim_program *program = &process->trainer.program;
    sim_program_take(program, 0);
    if (way == RK_ROUTE_LOAD) {
        const sim_journal *journal = &process->data.journal;
        const sim_checkpoint *newest =
            journal->committed.end ? &journal->committed : &journal->inherited;
        SIM_CHECK(newest->end > 0 || sim_job.earlier_job == SIM_NO_JOB,
                  "%s starts from zero, though an earlier job left a checkpoint", process->name);
        load(program, newest);
        process->trainer.has_state = true;
        if (process->data.recovery.held.boundary) {
            sim_live_state_load(process);
        }
    }
    program->active = sim_bits(&process->data.recovery.held.active);
    compute(process);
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

static void route(sim_process *process) {
    sim_data *data = &process->data;
    sim_program *program = &process->trainer.program;
    sim_call call = sim_program_next(program);
    uint64_t position = call.kind == RK_CALL_LOAD || call.kind == RK_CALL_FINALIZE
                            ? RK_NO_POSITION
                            : sim_journal_match(&data->journal, call.key,
                                                program->resume_calls_made + program->setup_calls);
    rk_route way = rk_recovery_route(&data->recovery, 0, call.kind, &position);
    bool differs = way == RK_ROUTE_UNKNOWN ||
                   (way == RK_ROUTE_SERVE && data->journal.entries[position].kind != call.kind);
    if (differs && program->resume_calls > 0 && !program->loaded) {
        find_other_setup(process);
        return;
    }
    SIM_CHECK(way != RK_ROUTE_UNKNOWN, "%s has a sound call refused", process->name);
    if (way == RK_ROUTE_WAIT) {
        if (call.kind == RK_CALL_LOAD && data->journal.staged.end) {
            sim_cover("load waits for a staged checkpoint");
        }
    } else if (way == RK_ROUTE_RUN) {
        process->trainer.called = sim_journal_next(&data->journal) + 1;
        process->trainer.called_at = sim_now;
        sim_call_begin(process);
    } else if (way == RK_ROUTE_TOO_LATE) {
        SIM_CHECK(data->cannot_replay || !data->recovery.held.has_history || sim_job.live_state,
                  "%s has a sound call refused", process->name);
        exit_trainer(process, true, "the job has finished");
    } else if (way == RK_ROUTE_EVICTED) {
        SIM_CHECK(!sim_journal_can_replay(&data->journal),
                  "%s is told that results are gone, but has them all", process->name);
        diverge(process, "its results did not fit in memory");
    } else if (way == RK_ROUTE_SERVE) {
        take_result(process, position, call);
    } else if (call.kind == RK_CALL_FINALIZE) {
        sim_check_model(process);
        if (!sim_restart_fails_late(process)) {
            exit_trainer(process, true, "finalized");
        }
    } else {
        pass(process, way);
    }
}

void sim_trainer_serve(sim_process *process) {
    sim_trainer *trainer = &process->trainer;
    const rk_recovery *recovery = &process->data.recovery;
    if (trainer->state == SIM_EXITED) {
        return;
    }
    sim_restart_serve(process);
    if (process->data.view.failure != REKNIT_OK) {
        exit_trainer(process, false, process->data.view.reason);
    } else if ((trainer->state <= SIM_IN_INIT || trainer->state == SIM_BORROWING) &&
               recovery->job_finished) {
        exit_trainer(process, true, "the job has finished");
    } else if (trainer->state == SIM_IN_INIT && rk_recovery_can_serve(recovery)) {
        trainer->program = (sim_program){.slot = (uint32_t)recovery->slot,
                                         .resume_calls = sim_job.resume_calls,
                                         .reorders_keys = recovery->held.setup_ended};
        compute(process);
    } else if (trainer->state == SIM_IN_CALL && recovery->status.failure == REKNIT_OK &&
               !sim_live_state_borrow(process)) {
        route(process);
    }
    bool stuck = recovery->status.failure != REKNIT_OK || process->data.cannot_replay;
    if (trainer->state == SIM_IN_CALL && stuck && recovery->job_finished) {
        exit_trainer(process, true, "the job has finished");
    }
}
