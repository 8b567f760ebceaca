#include "sim/calls.h"

#include <inttypes.h>

#include "protocol/placement.h"
#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/disk.h"
#include "sim/epoch.h"
#include "sim/faults.h"
#include "sim/live_state.h"
#include "sim/trainer.h"

static sim_round *round_of(const sim_process *process) {
    return &process->data.epoch->rounds[sim_journal_next(&process->data.journal)];
}

static uint32_t own_bit(const sim_process *process) {
    return sim_bit((uint32_t)process->data.recovery.slot);
}

static void check_eviction(const sim_process *process, uint64_t position) {
    const sim_data *data = &process->data;
    SIM_EACH_TRAINER (trainer, process) {
        SIM_CHECK(trainer->program.loaded &&
                      data->recovery.cursors[trainer->local].position > position,
                  "%s evicts a result that a process has yet to replay", process->name);
    }
    for (uint32_t slot = 0; slot < sim_job.workers; slot++) {
        const sim_process *other = data->epoch->members[slot];
        SIM_CHECK(!other || other->data.epoch != data->epoch ||
                      !other->data.recovery.held.has_history || other->data.journal.done > position,
                  "%s evicts a result that slot %" PRIu32 " may be paused short of", process->name,
                  slot);
    }
}

void sim_evict_results(sim_process *process) {
    sim_data *data = &process->data;
    rk_recovery *recovery = &data->recovery;
    while (recovery->held.done - recovery->held.oldest_result > sim_job.results_kept &&
           rk_recovery_evict(recovery, rk_processes_replay_from(recovery))) {
        sim_cover("result evicted");
        check_eviction(process, recovery->held.oldest_result - 1);
        data->journal.entries[recovery->held.oldest_result - 1].present = false;
    }
}

void sim_call_restart_timer(sim_process *process, rk_route way) {
    sim_data *data = &process->data;
    data->passed_at = sim_now;
    if (way == RK_ROUTE_LOAD || data->timer.was_due) {
        data->due_passed_at = sim_now;
    }
    data->checkpoint_took = way == RK_ROUTE_LOAD ? 0 : sim_now - data->called_at;
    if (way == RK_ROUTE_LOAD) {
        rk_checkpoint_timer_start(&data->timer, &data->recovery, sim_now);
    } else if (sim_job.live_state) {
        rk_checkpoint_timer_pass_boundary(&data->timer, 0, sim_now);
    } else {
        rk_checkpoint_timer_pass(&data->timer, data->checkpoint_took, sim_now);
    }
}

/* The daemon saves a job's first checkpoint, and then one now and then. A ring that is being
 * replaced saves each one here, to leave void ones behind. */
static uint8_t vote(const sim_process *process, const rk_signature *signature) {
    const sim_data *data = &process->data;
    bool first = data->journal.committed.end == 0;
    rk_round_requests requests = {.checkpoint = rk_checkpoint_timer_is_due(&data->timer, sim_now)};
    requests.save = first || process->pod->unlisted_at <= sim_now || sim_one_in(4);
    requests.image = first || sim_one_in(3 * sim_job.workers);
    uint8_t flags = rk_round_flags(&data->recovery, &data->view.roster, signature, requests);
    sim_check_flags(process, signature->kind, requests, flags);
    return flags;
}

static rk_signature signature_of(const sim_trainer *trainer) {
    sim_call call = sim_program_next(&trainer->program);
    bool boundary = call.kind == RK_CALL_CHECKPOINT && sim_job.live_state;
    return (rk_signature){.kind = (uint8_t)call.kind,
                          .type = boundary ? RK_BOUNDARY_TYPE : REKNIT_FLOAT32,
                          .count = trainer->makes_wrong_call,
                          .key = call.key};
}

static bool processes_agree(sim_process *process) {
    rk_signature signatures[SIM_MAX_LOCAL];
    const rk_signature *calls[SIM_MAX_LOCAL] = {0};
    SIM_EACH_TRAINER (trainer, process) {
        SIM_CHECK(trainer->state == SIM_IN_CALL,
                  "%s runs a call that one of its processes has not made", process->name);
        signatures[trainer->local] = signature_of(trainer);
        calls[trainer->local] = &signatures[trainer->local];
    }
    rk_error error;
    if (rk_processes_compare_calls(&process->data.recovery, calls, &error) == REKNIT_OK) {
        return true;
    }
    rk_recovery_fail(&process->data.recovery, REKNIT_MISMATCH, error.text);
    return false;
}

static void check_call(const sim_trainer *trainer, const sim_round *round, sim_call call) {
    const sim_process *process = trainer->process;
    const sim_data *data = &process->data;
    const sim_program *program = &trainer->program;
    uint32_t contributors = data->epoch->contributors;
    SIM_CHECK(data->recovery.role == RK_ROLE_ACTIVE && !(data->epoch->held & own_bit(process)),
              "%s makes a call from a hand-over seat, or out of a hold", process->name);
    SIM_CHECK(round->call.kind == call.kind && round->call.key == call.key &&
                  round->common == sim_program_common(program) && !trainer->makes_wrong_call,
              "trainers disagree on call %" PRIu64 ", or on what came before", data->journal.done);
    SIM_CHECK(sim_bits(&data->recovery.contributors) == contributors &&
                  (!program->loaded || (contributors & ~program->active) == 0),
              "a rank contributes that trainers do not know to be active");
    SIM_CHECK(call.kind != RK_CALL_ALLREDUCE || contributors == program->active ||
                  round->flags & RK_FLAG_CHECKPOINT_DUE,
              "the ring has shrunk, but no checkpoint is due");
}

static void give_input(sim_trainer *trainer, sim_round *round) {
    sim_data *data = &trainer->process->data;
    const sim_program *program = &trainer->program;
    sim_call call = sim_program_next(program);
    check_call(trainer, round, call);
    uint32_t source =
        rk_processes_broadcast_source(sim_root(), &data->recovery.contributors, sim_job.processes);
    SIM_CHECK(data->epoch->contributors & sim_bit(source / sim_job.processes),
              "a broadcast comes from a rank that is absent");
    round->inputs[program->rank] =
        call.kind != RK_CALL_BROADCAST || program->rank == source ? call.input : 0;
    round->locals[data->recovery.slot].of[trainer->local] = program->local;
    trainer->called = sim_journal_next(&data->journal) + 1;
}

/* As in Python, only the first process gives the shared part. */
static void stage_checkpoint(sim_process *process, sim_round *round) {
    sim_data *data = &process->data;
    uint64_t lengths[SIM_MAX_LOCAL] = {0};
    SIM_EACH_TRAINER (trainer, process) {
        lengths[trainer->local] = sim_has_local_state(trainer->program.rank);
    }
    rk_worker_checkpoint parts = rk_processes_checkpoint(&data->recovery, lengths);
    const sim_program *first = &process->trainers[0].program;
    data->journal.staged = (sim_checkpoint){.end = data->journal.done + 1,
                                            .epoch = data->epoch->number,
                                            .step = first->step,
                                            .shared = parts.shared_from == 0 ? first->shared : 0};
    round->with_local |= parts.has_local ? own_bit(process) : 0;
    sim_faults_moment(process, SIM_AT_CHECKPOINT);
}

void sim_call_begin(sim_process *process) {
    if (!processes_agree(process)) {
        return;
    }
    sim_evict_results(process);
    sim_data *data = &process->data;
    const sim_program *program = &process->trainers[0].program;
    rk_signature signature = signature_of(process->trainers);
    sim_round *round = round_of(process);
    if (round->begun == 0) {
        round->call = sim_program_next(program);
        round->ordinal = sim_program_ordinal(program);
        round->common = sim_program_common(program);
    }
    round->begun |= own_bit(process);
    round->flags |= vote(process, &signature);
    round->with_unreceived |= data->left_a_message ? own_bit(process) : 0;
    round->with_other_messages |= data->took_other_messages ? own_bit(process) : 0;
    SIM_EACH_TRAINER (trainer, process) {
        give_input(trainer, round);
        if (signature.kind == RK_CALL_FINALIZE) {
            sim_check_model(trainer);
        }
    }
    if (signature.kind == RK_CALL_CHECKPOINT) {
        stage_checkpoint(process, round);
    } else if (signature.kind == RK_CALL_FINALIZE) {
        sim_faults_moment(process, SIM_AT_FINALIZE);
        sim_truth.finalized |= round->begun == data->epoch->contributors;
    }
    if (process->trainers[0].repeats_until > 0) {
        data->journal.image = (sim_checkpoint){0}; /* whoever loads it cannot lend */
    }
    data->called_at = sim_now;
    rk_round_begin(&data->round, &data->recovery, &data->view.roster, &signature);
    round->entered[data->round.stage] |= own_bit(process);
}

/* The lowest of the owners whose parts this member awaits, and who have sent them. */
static int next_part(const sim_process *process) {
    const sim_data *data = &process->data;
    return __builtin_ffs(
               (int)(data->parts_awaited & round_of(process)->offered[data->recovery.slot])) -
           1;
}

bool sim_call_is_running(const sim_process *process) {
    const rk_recovery *recovery = &process->data.recovery;
    return recovery->in_flight && !recovery->held.diverged && recovery->status.failure == REKNIT_OK;
}

bool sim_call_can_move(const sim_process *process) {
    const sim_data *data = &process->data;
    if (!sim_call_is_running(process)) {
        return false;
    }
    if (data->round.stage == RK_ROUND_REPLICATION) {
        int owner = next_part(process);
        return owner >= 0 && sim_epoch_flows(process, (uint32_t)owner);
    }
    bool can = round_of(process)->entered[data->round.stage] == data->epoch->contributors;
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
    if (data->recovery.held.boundary && flags & (RK_FLAG_IMAGE | RK_FLAG_SAVE)) {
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
    sim_check_round(process, round);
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

static void read_reports(sim_process *process, const sim_round *round) {
    sim_data *data = &process->data;
    for (uint32_t slot = 0; slot < sim_job.workers; slot++) {
        if (data->epoch->contributors & sim_bit(slot)) {
            rk_round_report report = {.has_local = round->with_local >> slot & 1,
                                      .balance = {.count = round->with_unreceived >> slot & 1,
                                                  .hash = round->with_other_messages >> slot & 1}};
            for (uint32_t local = 0; local < sim_job.processes; local++) {
                report.hashes[local] =
                    round->common + (slot * sim_job.processes + local == sim_job.odd_rank);
            }
            rk_round_add_report(&data->round, &data->recovery, slot, &report);
        }
    }
}

static void keep_part(sim_process *process, sim_round *round, uint32_t owner) {
    sim_checkpoint_keep(&process->data.journal.staged, owner, round->locals[owner]);
    round->kept[process->data.recovery.slot] |= sim_bit(owner);
}

static void begin_replication(sim_process *process, sim_round *round) {
    sim_data *data = &process->data;
    uint32_t slot = (uint32_t)data->recovery.slot;
    data->journal.staged.owners = sim_bits(&data->round.local_owners);
    if (round->with_local & sim_bit(slot)) {
        keep_part(process, round, slot);
    }
    for (size_t i = 0; i < data->round.replication.transfer_count; i++) {
        const rk_transfer *transfer = &data->round.replication.transfers[i];
        if (transfer->from == slot) {
            round->offered[transfer->to] |= sim_bit(slot);
        } else {
            data->parts_awaited |= sim_bit(transfer->from);
        }
    }
}

static void receive_part(sim_process *process, sim_round *round) {
    int next = next_part(process);
    RK_ASSERT(next >= 0);
    process->data.parts_awaited &= ~sim_bit((uint32_t)next);
    keep_part(process, round, (uint32_t)next);
    rk_recovery_add_local(&process->data.recovery, (uint32_t)next);
}

static void start_next_stage(sim_process *process, sim_round *round) {
    sim_data *data = &process->data;
    rk_error error;
    reknit_status status =
        rk_round_advance(&data->round, &data->recovery, &data->view.roster, &error);
    data->parts_awaited = 0;
    if (status == REKNIT_RESTART) {
        SIM_CHECK(round->with_other_messages, "%s finds fault with sound messages", process->name);
        sim_diverge(process, error.text);
    } else if (status != REKNIT_OK) {
        rk_recovery_fail(&data->recovery, status, error.text);
    } else if (data->round.stage == RK_ROUND_COMPLETE) {
        complete(process);
    } else if (data->round.stage == RK_ROUND_REPLICATION) {
        begin_replication(process, round);
    } else {
        round->entered[data->round.stage] |= own_bit(process);
    }
}

void sim_call_move(sim_process *process) {
    sim_data *data = &process->data;
    sim_round *round = round_of(process);
    if (data->round.stage == RK_ROUND_PREPARE) {
        read_reports(process, round);
    }
    if (data->round.stage == RK_ROUND_REPLICATION) {
        receive_part(process, round);
    } else {
        start_next_stage(process, round);
    }
    if (data->round.stage == RK_ROUND_REPLICATION && data->parts_awaited == 0) {
        start_next_stage(process, round);
    }
}
