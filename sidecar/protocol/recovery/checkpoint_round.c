#include "protocol/recovery/checkpoint_round.h"

#include <inttypes.h>

#include "base/text.h"
#include "protocol/placement.h"

bool rk_round_is_chief(const rk_recovery *recovery) {
    return (int)rk_slot_set_lowest(&recovery->contributors) == recovery->slot;
}

uint8_t rk_round_flags(const rk_recovery *recovery, const rk_roster *roster,
                       const rk_signature *signature, rk_round_requests requests) {
    uint8_t flags = rk_recovery_flags(recovery, signature->kind);
    bool save = requests.save && roster->policy.has_checkpoint_dir && rk_round_is_chief(recovery);
    if (signature->kind != RK_CALL_CHECKPOINT) {
        bool due = (requests.checkpoint || save) && recovery->held.setup_ended;
        return due ? flags | RK_FLAG_CHECKPOINT_DUE : flags;
    }
    if (requests.has_partial_regions) {
        return flags & (uint8_t)~RK_FLAG_SAVE;
    }
    if (requests.is_uncompared) {
        return flags; /* a notice cannot wait for the comparison */
    }
    bool image = requests.image && rk_signature_is_boundary(signature);
    return flags | (save ? RK_FLAG_SAVE : 0) | (image ? RK_FLAG_IMAGE : 0);
}

static bool is_checkpoint_or_finalize(const rk_round *round) {
    return round->kind == RK_CALL_CHECKPOINT || round->kind == RK_CALL_FINALIZE;
}

void rk_round_begin(rk_round *round, rk_recovery *recovery, const rk_roster *roster,
                    const rk_signature *signature) {
    round->kind = signature->kind;
    rk_recovery_begin(recovery, round->kind);
    if (rk_signature_is_boundary(signature)) {
        rk_recovery_stage_boundary(recovery);
    }
    if (!is_checkpoint_or_finalize(round) && !roster->policy.verify_replay) {
        round->stage = RK_ROUND_LAST;
        return;
    }
    round->stage = RK_ROUND_PREPARE;
    round->local_owners = (rk_slot_set){0};
    round->balance = (rk_message_count){0};
    round->unreceived = (rk_stream_id){0};
    round->replayed_setup = false;
    round->lent = (rk_lent_comparison){0};
}

void rk_round_add_report(rk_round *round, const rk_recovery *recovery, uint32_t slot,
                         const rk_round_report *report) {
    memcpy(&round->hashes[slot * recovery->processes], report->hashes,
           recovery->processes * sizeof *report->hashes);
    round->balance.count += report->balance.count;
    round->balance.hash += report->balance.hash;
    round->unreceived = round->unreceived.channel ? round->unreceived : report->unreceived;
    round->replayed_setup |= report->replayed_setup != 0;
    rk_lent_comparison_add(&round->lent, report->lent);
    if (report->has_local) {
        rk_slot_set_add(&round->local_owners, slot);
    }
}

static reknit_status check_balance(const rk_round *round, rk_recovery *recovery, rk_error *error) {
    const rk_stream_id *stream = &round->unreceived;
    if (round->balance.count == 0 && round->balance.hash != 0) {
        return RK_FAIL(error, REKNIT_RESTART,
                       "a rank does not repeat itself after a restart: its input to a group's "
                       "collective differs from what other members had from its predecessor");
    }
    if (round->balance.count == 0 || round->kind != RK_CALL_CHECKPOINT) {
        return REKNIT_OK;
    }
    rk_error_set(error, "the ranks disagree: a checkpoint was called before every message sent was "
                        "received");
    if (stream->channel) {
        rk_text_append(error->text, sizeof error->text,
                       ", such as one from rank %" PRIu32 " to rank %" PRIu32, stream->from,
                       stream->to);
    }
    bool again = round->replayed_setup && rk_recovery_setup_differs(recovery, error->text);
    return again ? REKNIT_RESTART : REKNIT_MISMATCH;
}

/* All first copies come before all second ones, so that every member is busy in each round. */
static void plan_replication(rk_round *round, const rk_recovery *recovery,
                             const rk_roster *roster) {
    uint32_t own = (uint32_t)recovery->slot;
    uint32_t others = rk_slot_set_count(&recovery->contributors) - 1;
    round->replication.transfer_count = 0;
    for (uint32_t copy = 0; copy < RK_MIN(roster->policy.replicas, others); copy++) {
        for (uint32_t owner = 0; owner < roster->slot_count; owner++) {
            uint32_t holders[RK_MAX_WORKERS];
            if (rk_slot_set_has(&round->local_owners, owner) &&
                rk_placement_holders(roster, owner, holders) > copy &&
                (owner == own || holders[copy] == own)) {
                rk_plan_add(&round->replication, (rk_transfer){RK_TRANSFER_LOCAL, owner,
                                                               holders[copy], owner, owner + 1});
            }
        }
    }
}

static reknit_status end_prepare(rk_round *round, rk_recovery *recovery, const rk_roster *roster,
                                 rk_error *error) {
    if (!is_checkpoint_or_finalize(round)) {
        round->stage = RK_ROUND_LAST;
        return REKNIT_OK;
    }
    RK_TRY(check_balance(round, recovery, error));
    RK_TRY(rk_lent_comparison_check(&round->lent, recovery->workers * recovery->processes, error));
    if (rk_slot_set_count(&round->local_owners) == 0) {
        round->stage = RK_ROUND_COMPLETE;
        return REKNIT_OK;
    }
    rk_recovery_stage_owners(recovery, &round->local_owners);
    plan_replication(round, recovery, roster);
    round->stage = RK_ROUND_REPLICATION;
    return REKNIT_OK;
}

reknit_status rk_round_advance(rk_round *round, rk_recovery *recovery, const rk_roster *roster,
                               rk_error *error) {
    if (round->stage == RK_ROUND_PREPARE) {
        return end_prepare(round, recovery, roster, error);
    }
    round->stage = round->stage == RK_ROUND_REPLICATION ? RK_ROUND_LAST : RK_ROUND_COMPLETE;
    return REKNIT_OK;
}

/* Boyer and Moore's vote, and then a count to confirm it. */
static uint64_t majority_hash(const uint64_t *hashes, uint32_t count) {
    uint64_t candidate = 0;
    uint32_t lead = 0;
    for (uint32_t i = 0; i < count; i++) {
        candidate = lead == 0 ? hashes[i] : candidate;
        lead = hashes[i] == candidate ? lead + 1 : lead - 1;
    }
    uint32_t votes = 0;
    for (uint32_t i = 0; i < count; i++) {
        votes += hashes[i] == candidate;
    }
    return 2 * votes > count || count == 0 ? candidate : hashes[0];
}

static bool is_compared(const rk_round *round, const rk_recovery *recovery, uint32_t rank) {
    return rk_slot_set_has(&recovery->contributors, rank / recovery->processes) &&
           round->hashes[rank] != 0;
}

rk_diverged_ranks rk_round_diverged(const rk_round *round, const rk_recovery *recovery) {
    uint32_t processes = recovery->processes;
    uint64_t hashes[RK_MAX_RANKS];
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < recovery->workers * processes; rank++) {
        if (is_compared(round, recovery, rank)) {
            hashes[count++] = round->hashes[rank];
        }
    }
    uint64_t majority = majority_hash(hashes, count);
    rk_diverged_ranks diverged = {0};
    for (uint32_t rank = 0; rank < recovery->workers * processes; rank++) {
        if (is_compared(round, recovery, rank) && round->hashes[rank] != majority) {
            rk_slot_set_add(&diverged.slots, rank / processes);
            diverged.locals |= UINT64_C(1) << rank % processes;
        }
    }
    return diverged;
}
