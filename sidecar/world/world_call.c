#include "world/world_call.h"

#include <inttypes.h>

#include "base/gathered.h"
#include "net/data/frame_kinds.h"

/* Pieces in one turn, so that a long call cannot keep a pause waiting. */
enum {
    MOST_PIECES = 64
};

void rk_world_call_init(rk_world_call *call, rk_journal *journal, rk_recovery *recovery,
                        rk_mesh *mesh, const rk_roster *roster) {
    *call = (rk_world_call){.journal = journal,
                            .recovery = recovery,
                            .mesh = mesh,
                            .collective = rk_collective_create(),
                            .transfers = {.journal = journal, .recovery = recovery, .mesh = mesh},
                            .kernels = rk_kernels_fastest(),
                            .roster = roster};
}

/* No call starts between an abandoned one and the next plan, so `kept` is free if it is needed. */
static void keep_pinned(rk_span *span, rk_span *kept) {
    if (span->length > 0) {
        RK_ASSERT(kept->length == 0);
        *kept = *span;
        *span = (rk_span){0};
    }
}

void rk_world_call_abandon(rk_world_call *call) {
    keep_pinned(&call->entry.span, &call->pinned.abandoned);
    keep_pinned(&call->combined, &call->pinned.combined);
    rk_transfers_abandon(&call->transfers);
}

void rk_world_call_unpin(rk_world_call *call) {
    rk_arena *arena = &call->journal->arena;
    rk_arena_unref(arena, &call->pinned.completed);
    rk_arena_unref(arena, &call->pinned.abandoned);
    rk_arena_unref(arena, &call->pinned.combined);
}

static uint32_t own_slot(const rk_world_call *call) {
    return (uint32_t)call->recovery->slot;
}

void rk_world_call_enter_epoch(rk_world_call *call) {
    call->size = 0;
    for (uint32_t slot = 0; slot < call->roster->slot_count; slot++) {
        if (rk_slot_set_has(&call->recovery->contributors, slot)) {
            call->slots[call->size++] = slot;
        }
    }
}

/* An absent slot's is 0. */
static uint32_t rank_of(const rk_world_call *call, uint32_t slot) {
    for (uint32_t rank = RK_MIN(slot + 1, call->size); rank > 0; rank--) {
        if (call->slots[rank - 1] == slot) {
            return rank - 1;
        }
    }
    return 0;
}

uint8_t rk_world_call_partial_flag(const rk_world_call *call) {
    return call->size < call->roster->slot_count ? RK_ENTRY_PARTIAL : 0;
}

static reknit_status allocate_result(void *context, size_t length, uint8_t **result,
                                     rk_error *error) {
    rk_world_call *call = context;
    uint64_t trailer = rk_entry_trailer_length(call->entry.flags, call->recovery);
    RK_TRY(rk_journal_alloc(call->journal, length + trailer, &call->entry.span, error));
    *result = rk_journal_bytes(call->journal, call->entry.span);
    return REKNIT_OK;
}

static size_t report_length(const rk_world_call *call) {
    return offsetof(rk_round_report, hashes) + call->recovery->processes * sizeof(uint64_t);
}

static reknit_status start_collective(rk_world_call *call, rk_error *error) {
    rk_collective_call collective = call->last;
    if (call->round.stage == RK_ROUND_PREPARE) {
        collective.input = (const uint8_t *)&call->report;
        collective.input_length = report_length(call);
        collective.signature = (rk_signature){
            .kind = RK_CALL_ALLGATHER, .type = REKNIT_UINT8, .count = collective.input_length};
    }
    collective.signature.root = rank_of(call, collective.signature.root);
    collective.rank = rank_of(call, own_slot(call));
    collective.size = call->size;
    collective.flags = call->entry.flags;
    collective.allocate = allocate_result;
    collective.context = call;
    return rk_collective_start(call->collective, &collective, error);
}

static uint64_t hash_input(const rk_world_call *call, const rk_local_input *parts, uint32_t local) {
    const rk_recovery *recovery = call->recovery;
    return rk_local_input_hash(parts[local].request, parts[local].input, &recovery->contributors,
                               own_slot(call) * recovery->processes + local, recovery->processes);
}

static reknit_status prepare_checkpoint_or_finalize(rk_world_call *call,
                                                    const rk_local_input *parts,
                                                    rk_message_count balance, rk_error *error) {
    rk_journal *journal = call->journal;
    rk_call_kind kind = call->entry.signature.kind;
    if (kind == RK_CALL_CHECKPOINT) {
        RK_TRY(rk_local_stage_checkpoint(journal, call->recovery, parts, error));
    }
    const rk_message_stream *unfetched = rk_message_log_find_unfetched(&journal->message_log);
    call->last = (rk_collective_call){.signature.kind = RK_CALL_BARRIER};
    call->report = (rk_round_report){.has_local = journal->staged.locals[own_slot(call)].length > 0,
                                     .balance = balance,
                                     .unreceived = unfetched ? unfetched->id : (rk_stream_id){0}};
    for (uint32_t local = 0; local < call->recovery->processes; local++) {
        uint64_t given = parts[local].request->shared_digest;
        bool hashes = given == 0 && call->size > 1 && call->recovery->processes == 1;
        call->report.hashes[local] = hashes ? hash_input(call, parts, local) : given;
        uint32_t rank = own_slot(call) * call->recovery->processes + local;
        rk_lent_comparison_add(&call->report.lent,
                               rk_lent_comparison_of(rank, parts[local].request->lent_digests));
        call->report.replayed_setup |=
            journal->committed.common.length == 0 && !call->recovery->cursors[local].ran_setup;
    }
    return REKNIT_OK;
}

static reknit_status prepare_collective(rk_world_call *call, const rk_local_input *parts,
                                        rk_error *error) {
    RK_TRY(rk_local_reduce(call->journal, call->recovery, &call->kernels, parts, &call->last,
                           &call->combined, error));
    call->entry.flags |= rk_world_call_partial_flag(call);
    if (call->roster->policy.verify_replay) {
        call->entry.flags |= RK_ENTRY_HASHED;
        for (uint32_t local = 0; local < call->recovery->processes; local++) {
            call->report.hashes[local] = hash_input(call, parts, local);
        }
    }
    return REKNIT_OK;
}

reknit_status rk_world_call_start(rk_world_call *call, const rk_local_input *parts, uint8_t flags,
                                  rk_message_count balance, rk_error *error) {
    rk_call_kind kind = parts->request->signature.kind;
    call->entry = (rk_entry){.signature = parts->request->signature, .flags = flags};
    call->first_input = *parts;
    RK_TRY(kind == RK_CALL_CHECKPOINT || kind == RK_CALL_FINALIZE
               ? prepare_checkpoint_or_finalize(call, parts, balance, error)
               : prepare_collective(call, parts, error));
    rk_round_begin(&call->round, call->recovery, call->roster, &call->entry.signature);
    return start_collective(call, error);
}

static rk_payload payload_of(const rk_world_call *call, const rk_piece *piece) {
    const rk_arena *arena = &call->journal->arena;
    uint64_t in_journal = (uintptr_t)piece->bytes - (uintptr_t)arena->base;
    uint64_t in_input = (uintptr_t)piece->bytes - (uintptr_t)call->first_input.input;
    if (!piece->zero_copy || call->round.stage != RK_ROUND_LAST) {
        return (rk_payload){.bytes = piece->bytes, .file = -1};
    }
    return in_journal < arena->size
               ? (rk_payload){piece->bytes, arena->fd, in_journal}
               : (rk_payload){piece->bytes, call->first_input.input_file, in_input};
}

static bool send_piece(rk_world_call *call) {
    rk_piece piece;
    if (!rk_collective_next_send(call->collective, &piece)) {
        return false;
    }
    rk_frame frame = {.kind = RK_FRAME_PIECE,
                      .flags = piece.flags,
                      .position = call->recovery->held.done,
                      .length = piece.length,
                      .signature = call->entry.signature};
    if (!rk_mesh_send_zero_copy(call->mesh, call->slots[piece.peer], &frame,
                                payload_of(call, &piece))) {
        return false;
    }
    rk_collective_sent(call->collective);
    return true;
}

static reknit_status check_piece(const rk_world_call *call, uint32_t peer, const rk_frame *frame,
                                 rk_error *error) {
    uint64_t position = call->recovery->held.done;
    if (frame->kind != RK_FRAME_PIECE || frame->position != position) {
        return RK_FAIL(error, REKNIT_FAILED,
                       "rank %" PRIu32 " sent no part of call %" PRIu64
                       " where one was due, which is a bug in Reknit",
                       peer, position);
    }
    uint32_t processes = call->recovery->processes;
    return rk_signatures_compare(&frame->signature, peer * processes, &call->entry.signature,
                                 own_slot(call) * processes, position, error);
}

static reknit_status receive_piece(rk_world_call *call, bool *received, rk_error *error) {
    uint32_t rank;
    if (!rk_collective_next_receive(call->collective, &rank)) {
        return REKNIT_OK;
    }
    uint32_t peer = call->slots[rank];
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

static reknit_status move_pieces(rk_world_call *call, bool *moved, rk_error *error) {
    size_t settled = rk_collective_settled(call->collective);
    for (int turn = 0; turn < MOST_PIECES; turn++) {
        bool sent = send_piece(call);
        bool received = false;
        RK_TRY(receive_piece(call, &received, error));
        if (!sent && !received) {
            break;
        }
        *moved = true;
        if (rk_collective_settled(call->collective) > settled) {
            break; /* for the trainer to copy it while it is in the cache */
        }
    }
    return REKNIT_OK;
}

static void complete(rk_world_call *call) {
    rk_journal *journal = call->journal;
    rk_entry *entry = &call->entry;
    rk_call_kind kind = entry->signature.kind;
    rk_world_call_unpin(call); /* all have begun this call, so they have read the last */
    if (kind == RK_CALL_CHECKPOINT) {
        rk_journal_commit(journal);
    } else if (kind != RK_CALL_FINALIZE) {
        rk_entry_write_trailer(entry, journal->arena.base, call->recovery, call->round.hashes,
                               &call->recovery->contributors);
        rk_journal_append(journal, entry);
        rk_arena_ref(&journal->arena, entry->span);
        keep_pinned(&entry->span, &call->pinned.completed);
    }
    rk_arena_unref(&journal->arena, &entry->span);
    rk_arena_unref(&journal->arena, &call->combined);
    rk_recovery_complete(call->recovery, kind, entry->flags);
}

static void read_reports(rk_world_call *call) {
    const uint8_t *gathered = rk_journal_bytes(call->journal, call->entry.span);
    size_t length = report_length(call);
    for (uint32_t rank = 0; rank < call->size; rank++) {
        rk_round_report report;
        memcpy(&report, gathered + rk_gathered_blocks_offset(call->size) + rank * length, length);
        rk_round_add_report(&call->round, call->recovery, call->slots[rank], &report);
    }
    rk_arena_unref(&call->journal->arena, &call->entry.span);
}

static reknit_status start_next_stage(rk_world_call *call, rk_error *error) {
    rk_journal *journal = call->journal;
    rk_round *round = &call->round;
    if (round->stage == RK_ROUND_PREPARE) {
        read_reports(call);
    }
    RK_TRY(rk_round_advance(round, call->recovery, call->roster, error));
    if (round->stage == RK_ROUND_LAST) {
        return start_collective(call, error);
    }
    if (round->stage == RK_ROUND_REPLICATION) {
        *rk_journal_owners(journal, &journal->staged) = round->local_owners;
        rk_transfers_start(&call->transfers, &round->replication, &journal->staged);
    } else {
        call->entry.flags = rk_collective_flags(call->collective);
        complete(call);
    }
    return REKNIT_OK;
}

rk_span rk_world_call_final_prefix(const rk_world_call *call) {
    return (rk_span){call->entry.span.offset, rk_collective_settled(call->collective)};
}

reknit_status rk_world_call_drive(rk_world_call *call, bool *moved, rk_error *error) {
    if (call->round.stage == RK_ROUND_REPLICATION) {
        RK_TRY(rk_transfers_drive(&call->transfers, moved, error));
        if (!rk_transfers_done(&call->transfers)) {
            return REKNIT_OK;
        }
        RK_TRY(start_next_stage(call, error));
    }
    RK_TRY(move_pieces(call, moved, error));
    if (!rk_collective_done(call->collective)) {
        return REKNIT_OK;
    }
    *moved = true;
    return start_next_stage(call, error);
}

void rk_world_call_complete_with(rk_world_call *call, rk_entry entry) {
    call->entry = entry;
    rk_recovery_begin(call->recovery, entry.signature.kind);
    complete(call);
}
