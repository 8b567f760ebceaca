#include "sim/trainer.h"

#include <inttypes.h>

#include "protocol/environment.h"
#include "sim/calls.h"
#include "sim/checks.h"
#include "sim/data.h"
#include "sim/faults.h"
#include "sim/pod.h"
#include "sim/tally.h"

static void exit_trainer(sim_process *process, bool success, const char *why) {
    SIM_TRACE(process->name, "trainer exits %d: %s", !success, why);
    process->trainer.state = SIM_EXITED;
    process->trainer.life++;
    rk_ledger_trainer_left(&process->data.ledger);
    sim_pod_finish(process->pod, success);
}

static void later(sim_process *process, int64_t delay, void (*run)(const sim_event *)) {
    sim_after(delay, (sim_event){.run = run, .process = process, .number = process->trainer.life});
}

static bool outlived(const sim_event *event) {
    return event->number != event->process->trainer.life;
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
    } else if (rk_environment_admit(roster->environment, process->data.ledger.standing.environment,
                                    &error) != REKNIT_OK) {
        exit_trainer(process, false, error.text);
    }
}

static void call_init(const sim_event *event) {
    sim_process *process = event->process;
    if (!outlived(event)) {
        SIM_TRACE(process->name, "trainer calls init");
        process->trainer.state = SIM_IN_INIT;
        rk_ledger_trainer_came(&process->data.ledger,
                               process->pod->wrong_environment ? "model=b\n" : "model=a\n");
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
        process->trainer = (sim_trainer){.life = process->trainer.life + 1};
        rk_ledger_trainer_left(&process->data.ledger);
    }
}

void sim_trainer_restart(sim_process *process) {
    if (process->data.ledger.in_flight) {
        sim_tally("call outlives its trainer");
    }
    sim_trainer_withhold(process);
    if (process->trainer.state != SIM_EXITED) {
        sim_trainer_start(process);
    }
}

static void make_call(const sim_event *event) {
    if (!outlived(event)) {
        event->process->trainer.state = SIM_IN_CALL;
        sim_data_stir(event->process);
    }
}

static void compute(sim_process *process) {
    process->trainer.state = SIM_COMPUTING;
    later(process, sim_between(0, sim_job.compute_ms), make_call);
}

static void load(sim_program *program, const sim_checkpoint *checkpoint) {
    SIM_CHECK(!(checkpoint->owners & ~checkpoint->held & sim_bit(program->slot)),
              "slot %" PRIu32 " loads a checkpoint without its local part", program->slot);
    program->step = program->saved_step = checkpoint->step;
    program->shared = checkpoint->shared;
    program->local = checkpoint->local[program->slot];
}

static uint64_t result_at(const sim_process *process, uint64_t position, sim_call call) {
    const sim_entry *entry = &process->data.journal.entries[position];
    SIM_CHECK(entry->present && entry->kind == call.kind && entry->key == call.key,
              "%s is served entry %" PRIu64 ", which is not its call", process->name, position);
    return entry->value;
}

static void fail_for_eviction(sim_process *process) {
    SIM_CHECK(!sim_journal_can_replay(&process->data.journal),
              "%s is told that results are gone, but has them all", process->name);
    rk_ledger_diverge(&process->data.ledger, "its results did not fit in memory");
    if (process->data.ledger.job_finished) {
        exit_trainer(process, true, "the job has finished");
    }
}

static void route(sim_process *process) {
    sim_data *data = &process->data;
    sim_program *program = &process->trainer.program;
    sim_call call = sim_program_next(program);
    uint64_t position = call.kind == RK_CALL_LOAD || call.kind == RK_CALL_FINALIZE
                            ? RK_NO_POSITION
                            : sim_journal_match(&data->journal, call.key, program->setup_calls);
    rk_route way = rk_ledger_route(&data->ledger, call.kind, &position);
    SIM_CHECK(way != RK_ROUTE_UNKNOWN && (way != RK_ROUTE_TOO_LATE || data->ledger.held.diverged),
              "%s has a sound call refused", process->name);
    if (way == RK_ROUTE_WAIT) {
        if (call.kind == RK_CALL_LOAD && data->journal.staged.end) {
            sim_tally("load waits for a staged checkpoint");
        }
    } else if (way == RK_ROUTE_TOO_LATE) {
        exit_trainer(process, true, "the job has finished");
    } else if (way == RK_ROUTE_RUN) {
        sim_call_begin(process);
    } else if (way == RK_ROUTE_EVICTED) {
        fail_for_eviction(process);
    } else if (call.kind == RK_CALL_FINALIZE) {
        sim_check_model(process);
        exit_trainer(process, true, "finalized");
    } else {
        sim_program_take(program, way == RK_ROUTE_SERVE ? result_at(process, position, call) : 0);
        if (way == RK_ROUTE_LOAD) {
            load(program, &data->journal.committed);
        }
        if (rk_ledger_replaying(&data->ledger)) {
            sim_faults_moment(process, SIM_AT_REPLAY);
        }
        compute(process);
    }
}

void sim_trainer_serve(sim_process *process) {
    sim_trainer *trainer = &process->trainer;
    const rk_ledger *ledger = &process->data.ledger;
    if (trainer->state == SIM_EXITED) {
        return;
    }
    if (process->data.view.failure != REKNIT_OK) {
        exit_trainer(process, false, process->data.view.reason);
    } else if (trainer->state <= SIM_IN_INIT && ledger->job_finished) {
        exit_trainer(process, true, "the job has finished");
    } else if (trainer->state == SIM_IN_INIT && ledger->held.has_history) {
        trainer->program = (sim_program){.slot = (uint32_t)ledger->slot,
                                         .reorders_keys = ledger->held.setup_ended};
        compute(process);
    } else if (trainer->state == SIM_IN_CALL) {
        route(process);
    }
}
