#include "sim/calls.h"

#include <inttypes.h>

#include "protocol/placement.h"
#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/disk.h"
#include "sim/epoch.h"
#include "sim/faults.h"
#include "sim/live_state.h"

static sim_round *round_of(const sim_process *process) {
    return &process->data.epoch->rounds[sim_journal_next(&process->data.journal)];
}

static void enter(sim_process *process, sim_stage stage) {
    process->data.stage = stage;
    round_of(process)->entered[stage] |= sim_bit((uint32_t)process->data.recovery.slot);
}

static void evict_results(sim_process *process) {
    sim_data *data = &process->data;
    rk_recovery *recovery = &data->recovery;
    while (recovery->held.done - recovery->held.oldest_result > sim_job.results_kept &&
           rk_recovery_evict(recovery, recovery->cursors[0].position)) {
        sim_cover("result evicted");
        data->journal.entries[recovery->held.oldest_result - 1].present = false;
    }
}

/* The daemon saves a job's first checkpoint, and then one now and then. A ring that is being
 * replaced saves each one here, to leave void ones behind. */
static uint8_t vote(const sim_process *process, rk_call_kind kind) {
    const sim_data *data = &process->data;
    bool saves = sim_job.has_disk && kind == RK_CALL_CHECKPOINT &&
                 (data->journal.committed.end == 0 || process->pod->unlisted_at <= sim_now ||
                  sim_one_in(4 * sim_job.workers));
    bool images = sim_job.live_state && kind == RK_CALL_CHECKPOINT &&
                  (data->journal.committed.end == 0 || sim_one_in(3 * sim_job.workers));
    return rk_recovery_vote(&data->recovery, kind) | (saves ? RK_FLAG_SAVE : 0) |
           (images ? RK_FLAG_IMAGE : 0);
}

static void check_call(const sim_process *process, const sim_round *round, sim_call call) {
    const sim_data *data = &process->data;
    const sim_program *program = &process->trainer.program;
    uint32_t contributors = data->epoch->contributors;
    SIM_CHECK(data->recovery.role == RK_ROLE_ACTIVE &&
                  !(data->epoch->held & sim_bit(program->slot)),
              "%s makes a call from a hand-over seat, or out of a hold", process->name);
    SIM_CHECK(round->call.kind == call.kind && round->call.key == call.key &&
                  round->common == sim_program_common(program),
              "trainers disagree on call %" PRIu64 ", or on what came before", data->journal.done);
    SIM_CHECK(sim_bits(&data->recovery.contributors) == contributors &&
                  (!program->loaded || (contributors & ~program->active) == 0),
              "a rank contributes that trainers do not know to be active");
    SIM_CHECK(call.kind != RK_CALL_ALLREDUCE || contributors == program->active ||
                  round->flags & RK_FLAG_CHECKPOINT_DUE,
              "the ring has shrunk, but no checkpoint is due");
}

void sim_call_begin(sim_process *process) {
    evict_results(process);
    sim_data *data = &process->data;
    const sim_program *program = &process->trainer.program;
    sim_call call = sim_program_next(program);
    sim_round *round = round_of(process);
    if (round->entered[SIM_GATHER] == 0) {
        round->call = call;
        round->ordinal = sim_program_ordinal(program);
        round->common = sim_program_common(program);
    }
    round->flags |= vote(process, call.kind);
    check_call(process, round, call);
    round->inputs[program->slot] = call.input;
    round->locals[program->slot] = program->local;
    if (call.kind == RK_CALL_CHECKPOINT) {
        data->journal.staged = (sim_checkpoint){.end = data->journal.done + 1,
                                                .epoch = data->epoch->number,
                                                .step = program->step,
                                                .shared = program->shared};
        sim_faults_moment(process, SIM_AT_CHECKPOINT);
    } else if (call.kind == RK_CALL_FINALIZE) {
        sim_check_model(process);
        sim_faults_moment(process, SIM_AT_FINALIZE);
    }
    rk_recovery_begin(&data->recovery, call.kind);
    if (call.kind == RK_CALL_CHECKPOINT && sim_job.live_state) {
        rk_recovery_stage_boundary(&data->recovery);
    }
    enter(process, SIM_GATHER);
    sim_truth.finalized |=
        call.kind == RK_CALL_FINALIZE && round->entered[SIM_GATHER] == data->epoch->contributors;
}

/* The lowest of the owners whose parts this member awaits, and who have sent them. */
static int next_part(const sim_process *process) {
    return __builtin_ffs(
               (int)(process->data.parts_awaited & round_of(process)->entered[SIM_PARTS])) -
           1;
}

bool sim_call_can_move(const sim_process *process) {
    const sim_data *data = &process->data;
    if (!data->recovery.in_flight) {
        return false;
    }
    if (data->stage == SIM_PARTS) {
        int owner = next_part(process);
        return owner >= 0 && sim_epoch_flows(process, (uint32_t)owner);
    }
    bool can = round_of(process)->entered[data->stage] == data->epoch->contributors;
    for (uint32_t slot = 0; can && slot < sim_job.workers; slot++) {
        can = !(data->epoch->contributors & sim_bit(slot)) || sim_epoch_flows(process, slot);
    }
    return can;
}

static void complete_checkpoint(sim_process *process, uint8_t flags) {
    sim_data *data = &process->data;
    SIM_TRACE(process->name, "completes checkpoint %" PRIu64 "%s%s", data->journal.done,
              flags & RK_FLAG_HOLD ? ", holds" : "", flags & RK_FLAG_SAVE ? ", saves" : "");
    sim_journal_commit(&data->journal);
    rk_recovery_complete(&data->recovery, RK_CALL_CHECKPOINT, flags);
    if (sim_job.live_state && flags & (RK_FLAG_IMAGE | RK_FLAG_SAVE)) {
        sim_live_state_make_image(process);
    }
    if (flags & RK_FLAG_SAVE) {
        sim_disk_save(process);
    }
    if (flags & RK_FLAG_HOLD) {
        data->epoch->held |= sim_bit((uint32_t)data->recovery.slot);
        sim_faults_moment(process, SIM_AT_HOLD);
    }
    sim_faults_moment(process, SIM_AT_COMMIT);
}

static void complete_call(sim_process *process, const sim_round *round) {
    sim_data *data = &process->data;
    rk_call_kind kind = round->call.kind;
    SIM_TRACE(process->name, "completes %s %" PRIu64,
              kind == RK_CALL_FINALIZE ? "finalize" : "call", data->journal.done);
    if (kind != RK_CALL_FINALIZE) {
        uint64_t result = sim_reduce(round->inputs, data->epoch->contributors);
        SIM_CHECK(sim_truth.inexact || kind == RK_CALL_BARRIER ||
                      result == sim_job.serial_results[round->ordinal],
                  "result %" PRIu64 " differs from the serial one", data->journal.done);
        sim_journal_append(
            &data->journal, sim_journal_next(&data->journal),
            (sim_entry){true, kind, round->call.key, result, round->flags, data->epoch->number});
    }
    sim_check_handover_seats(data->epoch, kind);
    rk_recovery_complete(&data->recovery, kind, round->flags);
    sim_faults_moment(process, kind == RK_CALL_BARRIER ? SIM_AT_SECOND_SETUP : SIM_AT_RESULT);
    for (uint32_t slot = 0; slot < sim_job.workers; slot++) {
        if (rk_roster_handover_seat(&data->view.roster, slot)->retiring) {
            sim_faults_moment(process, SIM_AT_PARTING);
        }
    }
}

static void complete(sim_process *process) {
    sim_data *data = &process->data;
    sim_round *round = round_of(process);
    if (round->call.kind == RK_CALL_CHECKPOINT) {
        complete_checkpoint(process, round->flags);
    } else {
        complete_call(process, round);
    }
    round->completed |= sim_bit((uint32_t)data->recovery.slot);
    if (round->completed == data->epoch->contributors) {
        data->epoch->settled = data->journal.done;
    }
}

uint32_t sim_replicas_held_by(const rk_roster *roster, uint32_t slot) {
    uint32_t parts = 0;
    for (uint32_t owner = 0; owner < sim_job.workers; owner++) {
        uint32_t holders[SIM_MAX_WORKERS];
        uint32_t count = rk_placement_holders(roster, owner, holders);
        for (uint32_t i = 0; i < count; i++) {
            parts |= holders[i] == slot ? sim_bit(owner) : 0;
        }
    }
    return parts;
}

static void begin_parts(sim_process *process) {
    sim_data *data = &process->data;
    uint32_t slot = (uint32_t)data->recovery.slot;
    data->journal.staged.owners = sim_job.local_owners & data->epoch->contributors;
    rk_slot_set owners = sim_slot_set(data->journal.staged.owners);
    rk_recovery_stage_owners(&data->recovery, &owners);
    if (sim_job.local_owners & sim_bit(slot)) {
        sim_checkpoint_keep(&data->journal.staged, slot, round_of(process)->locals[slot]);
    }
    data->parts_awaited =
        sim_replicas_held_by(&data->view.roster, slot) & data->journal.staged.owners;
    enter(process, SIM_PARTS);
}

static void receive_part(sim_process *process) {
    sim_data *data = &process->data;
    int next = next_part(process);
    RK_ASSERT(next >= 0);
    uint32_t owner = (uint32_t)next;
    data->parts_awaited &= ~sim_bit(owner);
    sim_checkpoint_keep(&data->journal.staged, owner, round_of(process)->locals[owner]);
    rk_recovery_add_local(&data->recovery, owner);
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
