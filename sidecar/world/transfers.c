#include "world/transfers.h"

#include <inttypes.h>

#include "net/data/frame_kinds.h"

static const rk_frame_kind frame_kinds[RK_TRANSFER_KINDS] = {
    [RK_TRANSFER_ENTRIES] = RK_FRAME_ENTRY,
    [RK_TRANSFER_SHARED] = RK_FRAME_COMMON,
    [RK_TRANSFER_LOCAL] = RK_FRAME_LOCAL,
};

static void drop_outgoing(rk_transfers *transfers) {
    rk_arena_unref(&transfers->journal->arena, &transfers->outgoing);
    transfers->has_outgoing = false;
}

void rk_transfers_abandon(rk_transfers *transfers) {
    drop_outgoing(transfers);
    rk_arena_unref(&transfers->journal->arena, &transfers->place);
    transfers->has_place = false;
}

void rk_transfers_start(rk_transfers *transfers, const rk_plan *plan, rk_checkpoint *checkpoint) {
    RK_ASSERT(!transfers->has_place);
    transfers->plan = plan;
    transfers->checkpoint = checkpoint;
    transfers->sending = transfers->receiving = (rk_transfer_cursor){0};
}

/* Moves the cursor on to this member's next item, and gives its transfer, or NULL at the end. */
static const rk_transfer *next_transfer(const rk_transfers *transfers, rk_transfer_cursor *cursor) {
    uint32_t own = (uint32_t)transfers->recovery->seat;
    for (; cursor->transfer < transfers->plan->transfer_count;
         cursor->transfer++, cursor->item = 0) {
        const rk_transfer *transfer = &transfers->plan->transfers[cursor->transfer];
        uint32_t end = cursor == &transfers->sending ? transfer->from : transfer->to;
        if (end == own && transfer->first + cursor->item < transfer->end) {
            return transfer;
        }
    }
    return NULL;
}

static reknit_status describe_item(const rk_transfers *transfers, const rk_transfer *transfer,
                                   rk_frame *frame, rk_span *bytes, rk_error *error) {
    const rk_checkpoint *checkpoint = transfers->checkpoint;
    uint64_t item = transfer->first + transfers->sending.item;
    *frame = (rk_frame){.kind = (uint8_t)frame_kinds[transfer->kind], .position = item};
    *bytes = (rk_span){0};
    if (transfer->kind == RK_TRANSFER_ENTRIES) {
        const rk_entry *entry = rk_journal_entry(transfers->journal, item);
        if (entry) {
            frame->signature = entry->signature;
            frame->flags = entry->flags;
            frame->length = entry->span.length;
            *bytes = entry->span;
            return REKNIT_OK;
        }
    } else if (transfer->kind == RK_TRANSFER_SHARED) {
        frame->position = checkpoint->step;
        *bytes = checkpoint->common;
    } else if (item < RK_MAX_WORKERS) {
        *bytes = checkpoint->locals[item];
    }
    frame->length = bytes->length;
    if (bytes->length == 0) {
        return RK_FAIL(error, REKNIT_FAILED,
                       "slot %" PRIu32
                       " was to send what it does not hold, which is a bug in Reknit",
                       transfer->from);
    }
    return REKNIT_OK;
}

static reknit_status send_items(rk_transfers *transfers, bool *moved, rk_error *error) {
    const rk_transfer *transfer;
    while ((transfer = next_transfer(transfers, &transfers->sending))) {
        if (!transfers->has_outgoing) {
            rk_span bytes;
            RK_TRY(describe_item(transfers, transfer, &transfers->outgoing_frame, &bytes, error));
            rk_arena_ref(&transfers->journal->arena, bytes);
            transfers->outgoing = bytes;
            transfers->has_outgoing = true;
        }
        if (!rk_mesh_send(transfers->mesh, transfer->to, &transfers->outgoing_frame,
                          rk_journal_bytes(transfers->journal, transfers->outgoing))) {
            break;
        }
        drop_outgoing(transfers);
        transfers->sending.item++;
        *moved = true;
    }
    return REKNIT_OK;
}

static bool is_expected(const rk_transfers *transfers, const rk_transfer *transfer,
                        const rk_frame *frame) {
    const rk_journal_state *held = &transfers->recovery->held;
    if (frame->kind != frame_kinds[transfer->kind]) {
        return false;
    }
    if (transfer->kind == RK_TRANSFER_SHARED) {
        return frame->length >= sizeof(rk_slot_set) && !held->has_history;
    }
    bool fits = frame->position < RK_MAX_WORKERS;
    if (transfer->kind == RK_TRANSFER_ENTRIES) {
        fits = frame->position == held->done &&
               frame->length >= rk_entry_trailer_length(frame->flags, transfers->recovery);
    }
    return fits && frame->position == transfer->first + transfers->receiving.item;
}

static void keep_item(rk_transfers *transfers, const rk_frame *frame) {
    rk_journal *journal = transfers->journal;
    rk_checkpoint *checkpoint = transfers->checkpoint;
    if (frame->kind == RK_FRAME_ENTRY) {
        rk_journal_append(journal, &(rk_entry){frame->signature, transfers->place, frame->flags});
        rk_recovery_add_entry(transfers->recovery, frame->signature.kind);
    } else if (frame->kind == RK_FRAME_COMMON) {
        checkpoint->step = frame->position;
        checkpoint->common = transfers->place;
        rk_recovery_add_checkpoint(transfers->recovery, transfers->plan,
                                   rk_journal_owners(journal, checkpoint));
    } else {
        rk_arena_unref(&journal->arena, &checkpoint->locals[frame->position]);
        checkpoint->locals[frame->position] = transfers->place;
        rk_recovery_add_local(transfers->recovery, (uint32_t)frame->position);
    }
    transfers->place = (rk_span){0};
    transfers->has_place = false;
}

static reknit_status receive_items(rk_transfers *transfers, bool *moved, rk_error *error) {
    const rk_transfer *transfer;
    const rk_frame *next;
    while ((transfer = next_transfer(transfers, &transfers->receiving)) &&
           (next = rk_mesh_peek(transfers->mesh, transfer->from))) {
        rk_frame frame = *next;
        if (!is_expected(transfers, transfer, &frame)) {
            return RK_FAIL(error, REKNIT_FAILED,
                           "slot %" PRIu32 " sent what was not planned, which is a bug in Reknit",
                           transfer->from);
        }
        if (!transfers->has_place) {
            RK_TRY(rk_journal_alloc(transfers->journal, frame.length, &transfers->place, error));
            transfers->has_place = true;
        }
        if (!rk_mesh_receive(transfers->mesh, transfer->from,
                             rk_journal_bytes(transfers->journal, transfers->place))) {
            break;
        }
        keep_item(transfers, &frame);
        transfers->receiving.item++;
        *moved = true;
    }
    return REKNIT_OK;
}

reknit_status rk_transfers_drive(rk_transfers *transfers, bool *moved, rk_error *error) {
    RK_TRY(send_items(transfers, moved, error));
    return receive_items(transfers, moved, error);
}

bool rk_transfers_done(const rk_transfers *transfers) {
    size_t count = transfers->plan->transfer_count;
    return transfers->sending.transfer == count && transfers->receiving.transfer == count;
}
