#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/memory.h"
#include "messages/rounds.h"

static void cancel_fetches(rk_message_call *message_call) {
    for (uint32_t member = 0; member < message_call->fetch_count; member++) {
        rk_transport_cancel(message_call->context->transport, &message_call->fetches[member]);
    }
    message_call->fetch_count = message_call->checked = 0;
    message_call->fetching = false;
}

void rk_message_call_reset(rk_message_call *message_call) {
    cancel_fetches(message_call);
    free(message_call->fetches);
    *message_call = (rk_message_call){.context = message_call->context};
}

static void fetch_round(rk_message_call *message_call, const rk_call_view *call_view,
                        const rk_session *session, uint32_t round) {
    const rk_routing *routing = &call_view->routing;
    cancel_fetches(message_call);
    message_call->fetches = rk_grow(message_call->fetches, &message_call->fetch_capacity,
                                    routing->size, sizeof(rk_fetch));
    message_call->fetch_count = routing->signature.kind == RK_CALL_SEND ? 0 : routing->size;
    message_call->fetching = true;
    message_call->fetching_since = rk_now_ms();
    message_call->round = round;
    for (uint32_t from = 0; from < message_call->fetch_count; from++) {
        rk_fetch *fetch = &message_call->fetches[from];
        *fetch = (rk_fetch){.call = routing->signature, .position = session->cursor->position};
        if (rk_routes_between(routing, round, from, routing->own) == RK_SENDS_NOTHING) {
            continue;
        }
        rk_stream_id id = rk_call_view_stream(call_view, round, from, routing->own);
        rk_message_stream *stream = rk_message_log_stream(call_view->message_log, id);
        uint64_t number = (*rk_stream_cursor_of(&stream->receiving, session->serial))++;
        fetch->calls = rk_session_calls_with(session, call_view->call);
        fetch->message = (rk_message_id){call_view->segment, id, number};
        rk_transport_fetch(message_call->context->transport, fetch);
    }
}

static reknit_status check_fetch(const rk_fetch *fetch, rk_error *error) {
    RK_TRY(rk_fetch_check(fetch, error));
    if (fetch->state == RK_FETCH_FILLED && fetch->is_nccl_marker) {
        return RK_FAIL(error, REKNIT_RESTART,
                       "rank %" PRIu32 " cannot replay %s through host memory, as NCCL has run it",
                       fetch->message.stream.to, rk_signature_describe(&fetch->call).text);
    }
    return REKNIT_OK;
}

/* Each is checked as it comes: after a disagreement, the others may never. */
static reknit_status check_fetches(rk_message_call *message_call, rk_error *error) {
    for (uint32_t member = message_call->checked; member < message_call->fetch_count; member++) {
        const rk_fetch *fetch = &message_call->fetches[member];
        RK_TRY(check_fetch(fetch, error));
        message_call->checked += member == message_call->checked && fetch->state != RK_FETCH_OPEN;
    }
    return REKNIT_OK;
}

const rk_fetch *rk_message_call_awaited(const rk_message_call *message_call) {
    if (message_call->checked == message_call->fetch_count) {
        return NULL;
    }
    const rk_fetch *first = &message_call->fetches[message_call->checked];
    return first->state == RK_FETCH_OPEN ? first : NULL;
}

static bool brings_data(const rk_message_call *message_call, const rk_call_view *call_view,
                        uint32_t from) {
    return rk_routes_between(&call_view->routing, message_call->round, from,
                             call_view->routing.own) > RK_SENDS_TOKEN;
}

/* Counts the round's messages, and sets *any if one of them brings data. */
static reknit_status accept_round(rk_message_call *message_call, const rk_call_view *call_view,
                                  bool *any, rk_error *error) {
    rk_message_count *total =
        call_view->segment == 0 ? &message_call->received_in_setup : &message_call->received;
    *any = false;
    for (uint32_t from = 0; from < message_call->fetch_count; from++) {
        const rk_fetch *fetch = &message_call->fetches[from];
        if (fetch->state != RK_FETCH_FILLED) {
            continue;
        }
        const uint8_t *bytes = rk_journal_bytes(message_call->context->journal, fetch->bytes);
        rk_message_count_add(
            total, &fetch->message.stream, fetch->message.number,
            rk_call_view_shares_result(call_view) ? XXH3_64bits(bytes, fetch->bytes.length) : 0);
        if (!brings_data(message_call, call_view, from)) {
            continue;
        }
        *any = true;
        if (!rk_routes_message_fits(&call_view->routing, message_call->round, from,
                                    fetch->bytes.length)) {
            return RK_FAIL(error, REKNIT_MISMATCH,
                           "the ranks disagree about the blocks of %s: rank %" PRIu32
                           " sent rank %" PRIu32 " a block of %" PRIu64 " elements, which is not "
                           "what that one expects",
                           rk_signature_describe(&fetch->call).text, fetch->message.stream.from,
                           fetch->message.stream.to,
                           fetch->bytes.length / rk_type_size(fetch->call.type));
        }
    }
    return REKNIT_OK;
}

/* In the order of the members, whenever their blocks came. */
static reknit_status reduce(rk_message_call *message_call, const rk_signature *signature,
                            rk_span *sum, rk_error *error) {
    rk_journal *journal = message_call->context->journal;
    const rk_kernels *kernels = &message_call->context->kernels;
    uint64_t length = message_call->fetches[0].bytes.length;
    size_t count = length / rk_type_size(signature->type);
    RK_TRY(rk_journal_alloc(journal, length, sum, error));
    uint8_t *into = rk_journal_bytes(journal, *sum);
    memcpy(into, rk_journal_bytes(journal, message_call->fetches[0].bytes), length);
    for (uint32_t member = 1; member < message_call->fetch_count; member++) {
        kernels->combine(signature->type, signature->op, into,
                         rk_journal_bytes(journal, message_call->fetches[member].bytes), count);
    }
    if (signature->op == REKNIT_AVG) {
        kernels->divide(signature->type, into, count, message_call->fetch_count);
    }
    return REKNIT_OK;
}

static reknit_status pin_table(rk_journal *journal, rk_session *session, uint32_t rows,
                               rk_span *table, rk_error *error) {
    RK_TRY(rk_journal_alloc(journal, rows * sizeof(rk_span), table, error));
    rk_session_pin(session, *table);
    return REKNIT_OK;
}

static reknit_status pin_blocks(rk_message_call *message_call, rk_session *session, rk_span *table,
                                rk_error *error) {
    rk_journal *journal = message_call->context->journal;
    RK_TRY(pin_table(journal, session, message_call->fetch_count, table, error));
    rk_span *rows = (rk_span *)rk_journal_bytes(journal, *table);
    for (uint32_t member = 0; member < message_call->fetch_count; member++) {
        rk_fetch *fetch = &message_call->fetches[member];
        rows[member] = fetch->bytes;
        rk_session_pin(session, fetch->held);
        fetch->held = (rk_span){0};
    }
    return REKNIT_OK;
}

reknit_status rk_message_call_pin_row(rk_journal *journal, rk_session *session, rk_span row,
                                      rk_span *table, rk_error *error) {
    RK_TRY(pin_table(journal, session, 1, table, error));
    memcpy(rk_journal_bytes(journal, *table), &row, sizeof row);
    return REKNIT_OK;
}

static reknit_status begin_second_round(rk_message_call *message_call,
                                        const rk_call_view *call_view, const rk_session *session,
                                        rk_span sum, rk_error *error) {
    rk_journal *journal = message_call->context->journal;
    cancel_fetches(message_call);
    reknit_status status = rk_call_view_send(call_view, message_call->context, session, 1,
                                             rk_journal_bytes(journal, sum), sum.length, error);
    rk_arena_unref(&journal->arena, &sum);
    RK_TRY(status);
    fetch_round(message_call, call_view, session, 1);
    return REKNIT_OK;
}

/* Leaves `fetching` set only if another round follows. */
static reknit_status end_round(rk_message_call *message_call, const rk_call_view *call_view,
                               rk_session *session, rk_span *result, rk_error *error) {
    const rk_signature *signature = &call_view->routing.signature;
    bool any;
    RK_TRY(accept_round(message_call, call_view, &any, error));
    if (any && message_call->round == 0 && rk_call_reduces(signature->kind)) {
        rk_span sum;
        RK_TRY(reduce(message_call, signature, &sum, error));
        if (rk_routes_rounds(&call_view->routing) > 1) {
            return begin_second_round(message_call, call_view, session, sum, error);
        }
        rk_session_pin(session, sum);
        RK_TRY(
            rk_message_call_pin_row(message_call->context->journal, session, sum, result, error));
    } else if (any) {
        RK_TRY(pin_blocks(message_call, session, result, error));
    }
    cancel_fetches(message_call);
    return REKNIT_OK;
}

bool rk_message_call_is_unsent(const rk_message_call *message_call, const rk_session *session) {
    return !message_call->fetching && (rk_request_is_worlds(&session->request) ||
                                       rk_message_call_defers(message_call, session->completed));
}

static reknit_status begin(rk_message_call *message_call, const rk_call_view *call_view,
                           const rk_session *session, rk_error *error) {
    const rk_request *request = call_view->request;
    if (rk_message_call_is_unsent(message_call, session)) {
        RK_TRY(rk_call_view_send(call_view, message_call->context, session, 0,
                                 session->input + request->input.offset, request->input.length,
                                 error));
    }
    fetch_round(message_call, call_view, session, 0);
    return check_fetches(message_call, error);
}

reknit_status rk_message_call_advance(rk_message_call *message_call, rk_session *session,
                                      rk_span *result, bool *done, rk_error *error) {
    const rk_request *request = &session->request;
    bool is_worlds = rk_request_is_worlds(request);
    *done = false;
    *result = (rk_span){0};
    RK_TRY(check_fetches(message_call, error));
    if (message_call->checked < message_call->fetch_count ||
        (!is_worlds && message_call->sent_calls <= session->completed)) {
        return REKNIT_OK;
    }
    rk_call_view call_view;
    RK_TRY(rk_call_view_read(&call_view, message_call->context, session, session->completed,
                             request, error));
    if (!message_call->fetching) {
        RK_TRY(begin(message_call, &call_view, session, error));
        rk_message_call_undefer(message_call, session->completed);
    } else if (message_call->fetch_count > 0 &&
               call_view.routing.size != message_call->fetch_count) {
        return RK_FAIL(error, REKNIT_INVALID, "a group has changed during a call");
    }
    while (message_call->fetching && message_call->checked == message_call->fetch_count) {
        RK_TRY(end_round(message_call, &call_view, session, result, error));
        RK_TRY(check_fetches(message_call, error));
    }
    *done = !message_call->fetching;
    return REKNIT_OK;
}
