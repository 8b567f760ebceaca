#include <inttypes.h>

#include "sim/calls.h"
#include "sim/checks.h"

/* As the manual gives them. */
enum {
    LONGEST_REPLAY_MS = 5000,
    CHECKPOINT_COST_RATIO = 20
};

static void check_timer(const sim_process *process, bool requested) {
    const sim_data *data = &process->data;
    int64_t since = sim_now - data->passed_at;
    if (sim_job.live_state) {
        SIM_CHECK(requested || sim_now - data->due_passed_at < LONGEST_REPLAY_MS,
                  "%s lets boundaries put off the next comparison of the state", process->name);
        return;
    }
    SIM_CHECK(requested || since < LONGEST_REPLAY_MS ||
                  since < CHECKPOINT_COST_RATIO * data->checkpoint_took,
              "%s lets a replay grow without bound", process->name);
    SIM_CHECK(!requested || (since >= LONGEST_REPLAY_MS &&
                             since >= CHECKPOINT_COST_RATIO * data->checkpoint_took),
              "%s spends too much of its time on checkpoints", process->name);
}

void sim_check_flags(const sim_process *process, rk_call_kind kind, rk_round_requests requests,
                     uint8_t flags) {
    const sim_data *data = &process->data;
    bool lowest = (data->epoch->contributors & (sim_bit((uint32_t)data->recovery.slot) - 1)) == 0;
    bool saves = kind == RK_CALL_CHECKPOINT && sim_job.has_disk && lowest && requests.save;
    SIM_CHECK(data->recovery.hints.save || saves == ((flags & RK_FLAG_SAVE) != 0),
              "checkpoint-dir is not written when the lowest contributor wants it, and only then");
    SIM_CHECK(sim_job.live_state || !(flags & RK_FLAG_IMAGE), "a full checkpoint has an image");
    SIM_CHECK(data->journal.setup_ended || flags == 0, "a checkpoint is due in the set-up");
    if (kind == RK_CALL_ALLREDUCE) {
        SIM_CHECK(!requests.checkpoint || flags & RK_FLAG_CHECKPOINT_DUE,
                  "the trainers are not told that a checkpoint is due");
        check_timer(process, requests.checkpoint);
    }
}

static void check_replicas(const sim_process *process, const sim_round *round) {
    const sim_data *data = &process->data;
    uint32_t owners = sim_job.local_owners & data->epoch->contributors;
    SIM_CHECK(data->journal.staged.owners == owners,
              "checkpoint %" PRIu64 " has the wrong local parts", data->journal.done);
    for (uint32_t slot = 0; owners != 0 && slot < sim_job.workers; slot++) {
        SIM_CHECK(
            !(data->epoch->contributors & sim_bit(slot)) ||
                (sim_replicas_held_by(&data->view.roster, slot) & owners & ~round->kept[slot]) == 0,
            "%s commits a checkpoint before slot %" PRIu32 " has its replicas", process->name,
            slot);
    }
}

/* Of two ranks, either may be the one that differs. */
static void check_diverged(const sim_data *data) {
    uint32_t slot = sim_job.odd_rank / sim_job.processes;
    uint32_t odd = slot < sim_job.workers ? data->epoch->contributors & sim_bit(slot) : 0;
    if ((uint32_t)__builtin_popcount(data->epoch->contributors) * sim_job.processes > 2) {
        rk_diverged_ranks named = rk_round_diverged(&data->round, &data->recovery);
        SIM_CHECK(sim_bits(&named.slots) == odd &&
                      named.locals == (odd ? sim_bit(sim_job.odd_rank % sim_job.processes) : 0),
                  "the wrong ranks are said to have diverged");
    }
}

void sim_check_round(const sim_process *process, const sim_round *round) {
    const sim_data *data = &process->data;
    rk_call_kind kind = round->call.kind;
    SIM_CHECK(round->begun == data->epoch->contributors,
              "%s completes a call that has not begun everywhere", process->name);
    SIM_CHECK(!sim_job.verify_replay || round->entered[RK_ROUND_PREPARE] == round->begun,
              "under verify-replay, a call has no hashes of its inputs");
    if (kind == RK_CALL_CHECKPOINT || kind == RK_CALL_FINALIZE) {
        SIM_CHECK(round->with_other_messages == 0,
                  "%s keeps what came of a group whose members took different messages",
                  process->name);
    }
    if (kind == RK_CALL_CHECKPOINT) {
        SIM_CHECK(round->with_unreceived == 0, "%s commits a checkpoint that loses a message",
                  process->name);
        check_replicas(process, round);
        check_diverged(data);
    }
}
