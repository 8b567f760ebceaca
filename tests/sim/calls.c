#include "sim/calls.h"

#include <inttypes.h>

#include "protocol/placement.h"
#include "sim/checks.h"
#include "sim/epoch.h"
#include "sim/faults.h"
#include "sim/tally.h"

static sim_round *round_of(const sim_process *process) {
    return &process->data.epoch->rounds[process->data.journal.done];
}

static void enter(sim_process *process, sim_stage stage) {
    process->data.stage = stage;
    round_of(process)->entered[stage] |= sim_bit((uint32_t)process->data.ledger.slot);
}

static void evict_results(sim_process *process) {
    sim_data *data = &process->data;
    rk_ledger *ledger = &data->ledger;
    while (ledger->held.done - ledger->held.oldest_result > sim_job.results_kept &&
           rk_ledger_evict(ledger, ledger->trainer_position)) {
        sim_tally("result evicted");
        data->journal.entries[ledger->held.oldest_result - 1].present = false;
    }
}

void sim_call_begin(sim_process *process) {
    evict_results(process);
    sim_data *data = &process->data;
    const sim_program *program = &process->trainer.program;
    sim_call call = sim_program_next(program);
    sim_round *round = round_of(process);
    if (round->entered[SIM_GATHER] == 0) {
        round->call = call;
    }
    SIM_CHECK(round->call.kind == call.kind && round->call.key == call.key,
              "members disagree on call %" PRIu64, data->journal.done);
    round->inputs[program->slot] = call.input;
    round->locals[program->slot] = program->local;
    if (call.kind == RK_CALL_CHECKPOINT) {
        data->journal.staged = (sim_checkpoint){.end = data->journal.done + 1,
                                                .epoch = data->epoch->number,
                                                .step = program->step,
                                                .shared = program->shared};
        sim_faults_moment(process, SIM_AT_CHECKPOINT);
    } else if (call.kind == RK_CALL_FINALIZE) {
        sim_check_finalize(process);
        sim_faults_moment(process, SIM_AT_FINALIZE);
    }
    rk_ledger_begin(&data->ledger, call.kind);
    enter(process, SIM_GATHER);
}

/* The lowest of the owners whose parts this member awaits, and who have sent them. */
static int next_part(const sim_process *process) {
    return __builtin_ffs(
               (int)(process->data.parts_awaited & round_of(process)->entered[SIM_PARTS])) -
           1;
}

bool sim_call_can_move(const sim_process *process) {
    const sim_data *data = &process->data;
    if (!data->ledger.in_flight) {
        return false;
    }
    if (data->stage == SIM_PARTS) {
        int owner = next_part(process);
        return owner >= 0 && sim_epoch_flows(process, (uint32_t)owner);
    }
    bool can = round_of(process)->entered[data->stage] == sim_bit(sim_job.workers) - 1;
    for (uint32_t slot = 0; can && slot < sim_job.workers; slot++) {
        can = sim_epoch_flows(process, slot);
    }
    return can;
}

static void complete(sim_process *process) {
    sim_data *data = &process->data;
    const sim_round *round = round_of(process);
    rk_call_kind kind = round->call.kind;
    SIM_TRACE(process->name, "completes %s %" PRIu64,
              kind == RK_CALL_CHECKPOINT ? "checkpoint"
              : kind == RK_CALL_FINALIZE ? "finalize"
                                         : "call",
              data->journal.done);
    if (kind == RK_CALL_CHECKPOINT) {
        sim_journal_commit(&data->journal);
    } else if (kind != RK_CALL_FINALIZE) {
        sim_journal_append(&data->journal, data->journal.done,
                           (sim_entry){true, kind, round->call.key, sim_reduce(round->inputs),
                                       data->epoch->number});
    }
    rk_ledger_complete(&data->ledger, kind, 0);
    sim_faults_moment(process, kind == RK_CALL_CHECKPOINT ? SIM_AT_COMMIT : SIM_AT_RESULT);
}

static uint32_t parts_held_by(const rk_roster *roster, uint32_t slot) {
    uint32_t parts = 0;
    for (uint32_t owner = 0; owner < sim_job.workers; owner++) {
        uint32_t holders[SIM_MAX_WORKERS];
        uint32_t count = rk_placement_holders(roster, owner, holders);
        for (uint32_t i = 0; i < count; i++) {
            parts |= holders[i] == slot ? sim_bit(owner) : 0;
        }
    }
    return parts & sim_job.local_owners;
}

static void begin_parts(sim_process *process) {
    sim_data *data = &process->data;
    uint32_t slot = (uint32_t)data->ledger.slot;
    rk_slot_set owners = sim_slot_set(sim_job.local_owners);
    rk_ledger_stage_owners(&data->ledger, &owners);
    data->journal.staged.owners = sim_job.local_owners;
    if (sim_job.local_owners & sim_bit(slot)) {
        sim_checkpoint_keep(&data->journal.staged, slot, round_of(process)->locals[slot]);
    }
    data->parts_awaited = parts_held_by(&data->view.roster, slot);
    enter(process, SIM_PARTS);
}

static void receive_part(sim_process *process) {
    sim_data *data = &process->data;
    int next = next_part(process);
    RK_ASSERT(next >= 0);
    uint32_t owner = (uint32_t)next;
    data->parts_awaited &= ~sim_bit(owner);
    sim_checkpoint_keep(&data->journal.staged, owner, round_of(process)->locals[owner]);
    rk_ledger_add_local(&data->ledger, owner);
}

void sim_call_move(sim_process *process) {
    sim_data *data = &process->data;
    bool has_parts = round_of(process)->call.kind == RK_CALL_CHECKPOINT && sim_job.local_owners;
    if (!has_parts || data->stage == SIM_CLOSING) {
        complete(process);
        return;
    }
    if (data->stage == SIM_GATHER) {
        begin_parts(process);
    } else {
        receive_part(process);
    }
    if (data->parts_awaited == 0) {
        enter(process, SIM_CLOSING);
    }
}
