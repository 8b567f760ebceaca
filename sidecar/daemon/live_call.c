#include "daemon/live_call.h"

#include <inttypes.h>

#include "base/gathered.h"
#include "daemon/frames.h"
#include "protocol/placement.h"

/* Pieces in one turn, so that a long call cannot keep a pause waiting. */
enum {
    MOST_PIECES = 64
};

void rk_live_call_init(rk_live_call *call, rk_journal *journal, rk_mesh *mesh,
                       const rk_roster *roster) {
    *call = (rk_live_call){.journal = journal,
                           .mesh = mesh,
                           .collective = rk_collective_create(),
                           .transfers = {.journal = journal, .mesh = mesh},
                           .roster = roster};
}

void rk_live_call_abandon(rk_live_call *call) {
    rk_arena_give(&call->journal->arena, &call->entry.result);
    rk_transfers_abandon(&call->transfers);
}

static uint32_t own_slot(const rk_live_call *call) {
    return (uint32_t)call->journal->ledger->slot;
}

static reknit_status allocate_result(void *context, size_t length, uint8_t **result,
                                     rk_error *error) {
    rk_live_call *call = context;
    RK_TRY(rk_journal_take(call->journal, length, &call->entry.result, error));
    *result = rk_journal_bytes(call->journal, call->entry.result);
    return REKNIT_OK;
}

static reknit_status start_collective(rk_live_call *call, rk_signature signature,
                                      const uint8_t *input, size_t length, rk_error *error) {
    rk_collective_call collective = {.signature = signature,
                                     .rank = own_slot(call),
                                     .size = call->roster->slot_count,
                                     .input = input,
                                     .input_length = length,
                                     .flags = call->entry.flags,
                                     .allocate = allocate_result,
                                     .context = call};
    return rk_collective_start(call->collective, &collective, error);
}

reknit_status rk_live_call_start(rk_live_call *call, const rk_request *request,
                                 const uint8_t *input, uint8_t flags, rk_error *error) {
    const rk_signature *signature = &request->signature;
    call->entry = (rk_entry){.signature = *signature, .flags = flags};
    if (signature->kind != RK_CALL_CHECKPOINT) {
        call->stage = RK_STAGE_LAST;
        rk_ledger_begin(call->journal->ledger, signature->kind);
        return start_collective(call, *signature, input + request->input.offset,
                                request->input.length, error);
    }
    RK_TRY(rk_journal_stage(call->journal, signature->count, input, request->input, request->local,
                            error));
    call->stage = RK_STAGE_CENSUS;
    call->has_local = request->local.length > 0;
    rk_ledger_begin(call->journal->ledger, RK_CALL_CHECKPOINT);
    rk_signature census = {.kind = RK_CALL_ALLGATHER, .type = REKNIT_BOOL, .count = 1};
    return start_collective(call, census, &call->has_local, 1, error);
}

static bool send_piece(rk_live_call *call) {
    rk_piece piece;
    if (!rk_collective_next_send(call->collective, &piece)) {
        return false;
    }
    rk_frame frame = {.kind = RK_FRAME_PIECE,
                      .flags = piece.flags,
                      .position = call->journal->ledger->held.done,
                      .length = piece.length,
                      .signature = call->entry.signature};
    if (!rk_mesh_send(call->mesh, piece.peer, &frame, piece.bytes)) {
        return false;
    }
    rk_collective_sent(call->collective);
    return true;
}

static reknit_status check_piece(const rk_live_call *call, uint32_t peer, const rk_frame *frame,
                                 rk_error *error) {
    uint64_t position = call->journal->ledger->held.done;
    if (frame->kind != RK_FRAME_PIECE || frame->position != position) {
        return RK_FAIL(error, REKNIT_FAILED,
                       "rank %" PRIu32 " sent no part of call %" PRIu64
                       " where one was due, which is a bug in Reknit",
                       peer, position);
    }
    if (!rk_signature_equal(&frame->signature, &call->entry.signature)) {
        return RK_FAIL(error, REKNIT_MISMATCH,
                       "the ranks disagree about call %" PRIu64 ": rank %" PRIu32
                       " called %s, and rank %" PRIu32 " called %s",
                       position, peer, rk_signature_describe(&frame->signature).text,
                       own_slot(call), rk_signature_describe(&call->entry.signature).text);
    }
    return REKNIT_OK;
}

static reknit_status receive_piece(rk_live_call *call, bool *received, rk_error *error) {
    uint32_t peer;
    if (!rk_collective_next_receive(call->collective, &peer)) {
        return REKNIT_OK;
    }
    const rk_frame *frame = rk_mesh_peek(call->mesh, peer);
    if (!frame) {
        return REKNIT_OK;
    }
    RK_TRY(check_piece(call, peer, frame, error));
    uint8_t flags = frame->flags;
    uint8_t *place;
    RK_TRY(rk_collective_place(call->collective, frame->length, &place, error));
    *received = rk_mesh_receive(call->mesh, peer, place);
    return *received ? rk_collective_received(call->collective, flags, error) : REKNIT_OK;
}

static reknit_status move_pieces(rk_live_call *call, bool *moved, rk_error *error) {
    for (int turn = 0; turn < MOST_PIECES; turn++) {
        bool sent = send_piece(call);
        bool received = false;
        RK_TRY(receive_piece(call, &received, error));
        if (!sent && !received) {
            break;
        }
        *moved = true;
    }
    return REKNIT_OK;
}

/* All first copies come before all second ones, so that every member is busy in each round. */
static void plan_replication(rk_live_call *call, const rk_slot_set *owners) {
    const rk_roster *roster = call->roster;
    call->replication.transfer_count = 0;
    for (uint32_t copy = 0; copy < RK_MIN(roster->replicas, roster->slot_count - 1); copy++) {
        for (uint32_t owner = 0; owner < roster->slot_count; owner++) {
            uint32_t holders[RK_MAX_WORKERS];
            if (rk_slot_set_has(owners, owner) &&
                rk_placement_holders(roster, owner, holders) > copy &&
                (owner == own_slot(call) || holders[copy] == own_slot(call))) {
                rk_plan_add(&call->replication, (rk_transfer){RK_TRANSFER_LOCAL, owner,
                                                              holders[copy], owner, owner + 1});
            }
        }
    }
}

/* Returns whether any slot has a local part. */
static bool read_census(rk_live_call *call) {
    rk_journal *journal = call->journal;
    uint32_t size = call->roster->slot_count;
    const uint8_t *has_local =
        rk_journal_bytes(journal, call->entry.result) + rk_gathered_blocks_offset(size);
    rk_slot_set *owners = rk_journal_owners(journal, &journal->staged);
    bool any = false;
    for (uint32_t slot = 0; slot < size; slot++) {
        if (has_local[slot]) {
            rk_slot_set_add(owners, slot);
            any = true;
        }
    }
    rk_arena_give(&journal->arena, &call->entry.result);
    rk_ledger_stage_owners(journal->ledger, owners);
    plan_replication(call, owners);
    return any;
}

static void complete(rk_live_call *call) {
    rk_call_kind kind = call->entry.signature.kind;
    call->entry.flags = rk_collective_flags(call->collective);
    if (kind == RK_CALL_CHECKPOINT) {
        rk_journal_commit(call->journal);
    } else if (kind != RK_CALL_FINALIZE) {
        rk_journal_append(call->journal, &call->entry);
    }
    call->entry.result = (rk_span){0};
    rk_ledger_complete(call->journal->ledger, kind);
}

reknit_status rk_live_call_drive(rk_live_call *call, bool *moved, rk_error *error) {
    if (call->stage == RK_STAGE_REPLICATION) {
        RK_TRY(rk_transfers_drive(&call->transfers, moved, error));
        if (!rk_transfers_done(&call->transfers)) {
            return REKNIT_OK;
        }
        call->stage = RK_STAGE_LAST;
        RK_TRY(start_collective(call, call->entry.signature, NULL, 0, error));
    }
    RK_TRY(move_pieces(call, moved, error));
    if (!rk_collective_done(call->collective)) {
        return REKNIT_OK;
    }
    *moved = true;
    if (call->stage == RK_STAGE_CENSUS && read_census(call)) {
        call->stage = RK_STAGE_REPLICATION;
        rk_transfers_start(&call->transfers, &call->replication, &call->journal->staged);
    } else {
        complete(call);
    }
    return REKNIT_OK;
}
