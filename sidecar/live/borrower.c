#include "live/borrower.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"

enum {
    LANES = RK_BORROW_LANES + 1,
    ASK_AGAIN_MS = 4,
    /* A new epoch is on its way by then, and ends the wait. */
    AFTER_NO_LENDER_MS = 200,
};

static rk_lane *lane_at(rk_borrower *borrower, size_t index) {
    return index < RK_BORROW_LANES ? &borrower->lanes[index] : &borrower->result;
}

static void free_lane(const rk_borrower *borrower, rk_lane *lane) {
    rk_checkpoint_reader_cancel(borrower->images->reader, &lane->read);
    rk_transport_cancel(borrower->context->transport, &lane->fetch);
    lane->state = RK_LANE_IDLE;
}

static void open_lane(const rk_borrower *borrower, rk_lane *lane, const rk_state_range *range) {
    free_lane(borrower, lane);
    /* Another kind of range may be with other lenders. */
    lane->search.refusals = 0;
    lane->fetch = (rk_fetch){
        .of_state = true, .range = *range, .position = borrower->context->recovery->held.done};
    lane->state = RK_LANE_WAITING;
    lane->ask_at = lane->blocked_since = 0;
}

void rk_borrower_begin(rk_borrower *borrower, rk_reply *reply) {
    const rk_recovery *recovery = borrower->context->recovery;
    if (recovery->held.boundary) {
        borrower->source = rk_recovery_loads_image(recovery) ? RK_FROM_IMAGE : RK_FROM_TRAINERS;
        borrower->began_at = rk_now_ms();
    } else if (recovery->held.checkpoint == 0 && borrower->images->on_disk) {
        borrower->source = RK_FROM_IMAGE; /* of an earlier job */
    }
    reply->state_source = borrower->source;
    reply->position = recovery->held.done;
    reply->calls_to_replay = recovery->held.done - rk_resume_position(&recovery->held);
}

static void ask(const rk_borrower *borrower, rk_lane *lane, uint32_t index) {
    const rk_live_context *context = borrower->context;
    if (!lane->has_search) {
        lane->search = rk_lender_search_begin(context->recovery, context->roster, index);
        lane->has_search = true;
    }
    lane->fetch.seat = lane->search.seat;
    lane->state = RK_LANE_ASKING;
    if (lane->lender != 0) {
        lane->fetch.seat = (lane->lender - 1) / context->recovery->processes;
        lane->fetch.range.holder = (uint16_t)((lane->lender - 1) % context->recovery->processes);
        if (!rk_slot_set_has(&context->recovery->contributors, lane->fetch.seat)) {
            lane->fetch.outcome = RK_RANGE_NO_STATE;
            lane->state = RK_LANE_DONE;
            return;
        }
    }
    rk_transport_fetch(context->transport, &lane->fetch);
}

static rk_lending lending_of(const rk_fetch *fetch) {
    switch (fetch->outcome) {
    case RK_RANGE_LATER:
    case RK_RANGE_BLOCKED:
        return RK_LENDS_LATER;
    case RK_RANGE_NO_STATE:
        return RK_LENDS_NEVER;
    case RK_RANGE_MISSING: /* another may have had room for its previous bytes */
        return fetch->range.kind == RK_RANGE_PREVIOUS ? RK_LENDS_NEVER : RK_LENDS_NOW;
    default:
        return RK_LENDS_NOW;
    }
}

static reknit_status check_blocked(const rk_borrower *borrower, rk_lane *lane, uint32_t rank,
                                   rk_error *error) {
    if (lane->fetch.outcome != RK_RANGE_BLOCKED) {
        return REKNIT_OK;
    }
    lane->blocked_since = lane->blocked_since ? lane->blocked_since : rk_now_ms();
    if (rk_now_ms() - lane->blocked_since < borrower->patience_ms) {
        return REKNIT_OK;
    }
    return RK_FAIL(error, REKNIT_RESTART,
                   "rank %" PRIu32 " cannot borrow the job's state, as the others wait for it in "
                   "an addressed call or a group's, or have no memory to lend through",
                   rank);
}

static reknit_status take_answer(rk_borrower *borrower, rk_lane *lane, uint32_t rank,
                                 rk_error *error) {
    const rk_live_context *context = borrower->context;
    rk_fetch *fetch = &lane->fetch;
    rk_lending lending = lending_of(fetch);
    /* The trainer itself goes round the lenders that a region names. */
    bool is_final = lending == RK_LENDS_NOW || (lane->lender != 0 && lending == RK_LENDS_NEVER);
    bool may_find =
        lane->lender != 0 || rk_lender_search_advance(&lane->search, context->roster, lending);
    if (is_final || (!may_find && fetch->range.kind == RK_RANGE_PREVIOUS)) {
        fetch->outcome = is_final ? fetch->outcome : RK_RANGE_MISSING;
        lane->state = RK_LANE_DONE;
        borrower->bytes += fetch->held.length;
        if (fetch->held.length > 0) {
            rk_slot_set_add(&borrower->lenders, fetch->seat % context->recovery->workers);
        }
        return REKNIT_OK;
    }
    rk_transport_cancel(context->transport, fetch);
    lane->state = RK_LANE_WAITING;
    lane->ask_at = lending == RK_LENDS_LATER ? rk_now_ms() + ASK_AGAIN_MS : 0;
    if (!may_find) {
        rk_recovery_found_no_lender(context->recovery);
        lane->search.refusals = 0;
        lane->ask_at = rk_now_ms() + AFTER_NO_LENDER_MS;
    }
    return check_blocked(borrower, lane, rank, error);
}

static reknit_status advance(rk_borrower *borrower, uint32_t index, uint32_t rank, bool *moved,
                             rk_error *error) {
    rk_lane *lane = lane_at(borrower, index);
    if (lane->state == RK_LANE_ASKING && lane->fetch.state != RK_FETCH_OPEN) {
        RK_TRY(take_answer(borrower, lane, rank, error));
        *moved = true;
    }
    if (lane->state == RK_LANE_READING && lane->read.done) {
        RK_TRY(rk_images_check_read(borrower->images, &lane->read, error));
        lane->state = RK_LANE_DONE;
        *moved = true;
    }
    if (lane->state == RK_LANE_WAITING && rk_now_ms() >= lane->ask_at) {
        ask(borrower, lane, index);
        *moved = true;
    }
    return REKNIT_OK;
}

static reknit_status hand_to_trainer(rk_lane *lane, uint16_t index, const rk_session *session,
                                     rk_error *error) {
    const rk_fetch *fetch = &lane->fetch;
    if (fetch->outcome == RK_RANGE_MISSING && fetch->range.kind != RK_RANGE_PREVIOUS) {
        return RK_FAIL(error, REKNIT_RESTART,
                       "rank %" PRIu32 " needs a region of %s that the others do not lend, by "
                       "that name and size",
                       session->rank, rk_text_bytes(fetch->range.size).text);
    }
    if (fetch->outcome == RK_RANGE_NO_STATE && lane->is_last_lender) {
        return RK_FAIL(error, REKNIT_RESTART,
                       "every trainer that had a region of rank %" PRIu32 "'s has ended",
                       session->rank);
    }
    lane->state = RK_LANE_IDLE;
    rk_session_send_state(session, &(rk_state_message){.kind = RK_STATE_BORROW,
                                                       .lane = index,
                                                       .outcome = fetch->outcome,
                                                       .span = fetch->bytes});
    return REKNIT_OK;
}

static void log_caught_up(const rk_borrower *borrower, const rk_session *session, bool exact) {
    uint32_t lenders = rk_slot_set_count(&borrower->lenders);
    rk_log(exact ? RK_INFO : RK_WARN, "state_borrowed",
           RK_FIELDS(RK_NUMBER("rank", session->rank),
                     RK_NUMBER("step", borrower->context->journal->committed.step),
                     RK_NUMBER("bytes", borrower->bytes), RK_NUMBER("lenders", lenders),
                     RK_NUMBER("transfer_ms", borrower->transfer_ms),
                     RK_NUMBER("borrow_ms", rk_now_ms() - borrower->began_at)),
           "Rank %" PRIu32 " has borrowed %s from %" PRIu32 " worker%s.%s", session->rank,
           rk_text_bytes(borrower->bytes).text, lenders, lenders == 1 ? "" : "s",
           exact ? ""
                 : " None had the previous weights, so its forward pass may have read newer ones.");
}

static reknit_status open_requested(rk_borrower *borrower, const rk_state_message *message,
                                    rk_error *error) {
    const rk_state_range *range = &message->range;
    bool of_image = borrower->source == RK_FROM_IMAGE;
    const rk_recovery *recovery = borrower->context->recovery;
    if (message->lane >= RK_BORROW_LANES ||
        message->lender > recovery->workers * recovery->processes ||
        range->length > RK_STATE_CHUNK_BYTES ||
        (of_image ? range->kind != RK_RANGE_IMAGE : range->kind > RK_RANGE_RESULT)) {
        return RK_FAIL(error, REKNIT_INVALID, "it asks to borrow what cannot be lent");
    }
    rk_lane *lane = &borrower->lanes[message->lane];
    open_lane(borrower, lane, range);
    lane->lender = message->lender;
    lane->is_last_lender = message->is_last_lender;
    if (of_image) {
        lane->state = RK_LANE_READING;
        return rk_images_read(borrower->images, range, &lane->read, &lane->fetch.held,
                              &lane->fetch.bytes, error);
    }
    return REKNIT_OK;
}

static reknit_status take_message(rk_borrower *borrower, const rk_session *session,
                                  const rk_state_message *message, rk_error *error) {
    if (message->kind == RK_STATE_BORROW) {
        if (borrower->transfer_began_at == 0) {
            borrower->transfer_began_at = rk_now_ms();
        }
        return open_requested(borrower, message, error);
    }
    if (borrower->transfer_began_at > 0) {
        borrower->transfer_ms += rk_now_ms() - borrower->transfer_began_at;
        borrower->transfer_began_at = 0;
    }
    for (size_t index = 0; index < RK_BORROW_LANES; index++) {
        free_lane(borrower, &borrower->lanes[index]);
    }
    if (message->kind == RK_STATE_CAUGHT_UP) {
        if (borrower->source == RK_FROM_TRAINERS) {
            log_caught_up(borrower, session, message->outcome != RK_RANGE_MISSING);
        }
        rk_borrower_reset(borrower);
    }
    return REKNIT_OK;
}

reknit_status rk_borrower_drive(rk_borrower *borrower, rk_session *session, bool *moved,
                                rk_error *error) {
    rk_state_message message;
    for (int turn = 0; turn < LANES && borrower->source != RK_FROM_NOWHERE &&
                       rk_session_receive_state(session, &message);
         turn++) {
        RK_TRY(take_message(borrower, session, &message, error));
        *moved = true;
    }
    for (uint32_t index = 0; borrower->source != RK_FROM_NOWHERE && index < LANES; index++) {
        RK_TRY(advance(borrower, index, session->rank, moved, error));
        if (index < RK_BORROW_LANES && borrower->lanes[index].state == RK_LANE_DONE) {
            RK_TRY(hand_to_trainer(&borrower->lanes[index], (uint16_t)index, session, error));
            borrower->chunks++;
        }
    }
    return REKNIT_OK;
}

reknit_status rk_borrower_fetch_result(rk_borrower *borrower, uint64_t position,
                                       const rk_session *session, bool *ready, rk_error *error) {
    const rk_journal *journal = borrower->context->journal;
    const rk_entry *entry = rk_journal_entry(journal, position);
    rk_lane *lane = &borrower->result;
    uint64_t length = rk_signature_bytes(&entry->signature);
    if (lane->state == RK_LANE_IDLE) {
        open_lane(borrower, lane,
                  &(rk_state_range){.kind = RK_RANGE_RESULT,
                                    .holder = RK_ANY_HOLDER,
                                    .key = position,
                                    .size = length,
                                    .length = (uint32_t)length});
    }
    *ready = lane->state == RK_LANE_DONE;
    bool is_result = *ready && lane->fetch.bytes.length == length &&
                     rk_journal_is_dropped_result(journal, entry, lane->fetch.bytes);
    if (borrower->source != RK_FROM_TRAINERS || (*ready && !is_result)) {
        return RK_FAIL(error, REKNIT_RESTART,
                       "rank %" PRIu32 " cannot replay: the others have overwritten their results, "
                       "and those" RK_WAS_EVICTED,
                       session->rank);
    }
    return REKNIT_OK;
}

rk_span rk_borrower_take_result(rk_borrower *borrower) {
    rk_span span = borrower->result.fetch.held;
    borrower->result.fetch.held = (rk_span){0};
    free_lane(borrower, &borrower->result);
    return span;
}

static int64_t lane_timeout(const rk_lane *lane, int64_t timeout_ms) {
    return lane->state == RK_LANE_WAITING
               ? rk_shorten_timeout(timeout_ms, RK_MAX(lane->ask_at - rk_now_ms(), 0))
               : timeout_ms;
}

int64_t rk_borrower_timeout(const rk_borrower *borrower, int64_t timeout_ms) {
    for (size_t index = 0; index < RK_BORROW_LANES; index++) {
        timeout_ms = lane_timeout(&borrower->lanes[index], timeout_ms);
    }
    return lane_timeout(&borrower->result, timeout_ms);
}

void rk_borrower_enter_epoch(rk_borrower *borrower) {
    for (size_t index = 0; index < LANES; index++) {
        rk_lane *lane = lane_at(borrower, index);
        if (lane->state == RK_LANE_ASKING) {
            rk_transport_cancel(borrower->context->transport, &lane->fetch);
            lane->state = RK_LANE_WAITING;
        }
        lane->has_search = false;
        lane->ask_at = lane->blocked_since = 0;
    }
}

void rk_borrower_reset(rk_borrower *borrower) {
    for (size_t index = 0; index < LANES; index++) {
        free_lane(borrower, lane_at(borrower, index));
    }
    *borrower = (rk_borrower){.context = borrower->context,
                              .images = borrower->images,
                              .patience_ms = borrower->patience_ms};
}
