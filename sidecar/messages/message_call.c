#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/memory.h"
#include "messages/rounds.h"

static void cancel_orders(rk_message_call *exchange) {
    for (uint32_t member = 0; member < exchange->order_count; member++) {
        rk_transport_cancel(exchange->context->transport, &exchange->orders[member]);
    }
    exchange->order_count = exchange->checked = 0;
    exchange->ordered = false;
}

void rk_message_call_reset(rk_message_call *exchange) {
    cancel_orders(exchange);
    rk_nccl_group_call_end(exchange);
    free(exchange->orders);
    *exchange = (rk_message_call){.context = exchange->context};
}

static void order_round(rk_message_call *exchange, const rk_call_view *call_view,
                        const rk_session *session, uint32_t round) {
    const rk_routing *routing = &call_view->routing;
    cancel_orders(exchange);
    exchange->orders =
        rk_grow(exchange->orders, &exchange->order_capacity, routing->size, sizeof(rk_fetch));
    exchange->order_count = routing->signature.kind == RK_CALL_SEND ? 0 : routing->size;
    exchange->ordered = true;
    exchange->ordered_at = rk_now_ms();
    exchange->round = round;
    for (uint32_t from = 0; from < exchange->order_count; from++) {
        rk_fetch *order = &exchange->orders[from];
        *order = (rk_fetch){.call = routing->signature,
                            .position =
                                rk_session_cursor(session, exchange->context->journal)->position};
        if (rk_routes_between(routing, round, from, routing->own) == RK_SENDS_NOTHING) {
            continue;
        }
        rk_stream_id id = rk_call_view_line(call_view, round, from, routing->own);
        rk_message_stream *line = rk_message_log_stream(call_view->message_log, id);
        uint64_t number = (*rk_stream_cursor_of(&line->receiving, session->serial))++;
        order->message = (rk_message_id){call_view->segment, id, number};
        rk_transport_fetch(exchange->context->transport, order);
    }
}

static reknit_status check_order(const rk_fetch *order, rk_error *error) {
    RK_TRY(rk_fetch_check(order, error));
    if (order->state == RK_FETCH_FILLED && order->is_receipt) {
        return RK_FAIL(error, REKNIT_RESTART,
                       "rank %" PRIu32 " cannot replay %s through host memory, as NCCL has run it",
                       order->message.line.to, rk_signature_describe(&order->call).text);
    }
    return REKNIT_OK;
}

/* Each is checked as it comes: after a disagreement, the others may never. */
static reknit_status check_orders(rk_message_call *exchange, rk_error *error) {
    for (uint32_t member = exchange->checked; member < exchange->order_count; member++) {
        const rk_fetch *order = &exchange->orders[member];
        RK_TRY(check_order(order, error));
        exchange->checked += member == exchange->checked && order->state != RK_FETCH_OPEN;
    }
    return REKNIT_OK;
}

const rk_fetch *rk_message_call_awaited(const rk_message_call *exchange) {
    const rk_fetch *first = exchange->checked < exchange->order_count
                                ? &exchange->orders[exchange->checked]
                                : &exchange->group_call.awaited;
    return first->state == RK_FETCH_OPEN ? first : NULL;
}

static bool brings_data(const rk_message_call *exchange, const rk_call_view *call_view,
                        uint32_t from) {
    return rk_routes_between(&call_view->routing, exchange->round, from, call_view->routing.own) >
           RK_SENDS_TOKEN;
}

/* Counts the round's messages, and sets *any if one of them brings data. */
static reknit_status accept_round(rk_message_call *exchange, const rk_call_view *call_view,
                                  bool *any, rk_error *error) {
    rk_message_count *tally =
        call_view->segment == 0 ? &exchange->received_in_setup : &exchange->received;
    *any = false;
    for (uint32_t from = 0; from < exchange->order_count; from++) {
        const rk_fetch *order = &exchange->orders[from];
        if (order->state != RK_FETCH_FILLED) {
            continue;
        }
        const uint8_t *bytes = rk_journal_bytes(exchange->context->journal, order->bytes);
        rk_message_count_add(
            tally, &order->message.line, order->message.number,
            rk_call_view_shares_result(call_view) ? XXH3_64bits(bytes, order->bytes.length) : 0);
        if (!brings_data(exchange, call_view, from)) {
            continue;
        }
        *any = true;
        if (!rk_routes_message_fits(&call_view->routing, exchange->round, from,
                                    order->bytes.length)) {
            return RK_FAIL(error, REKNIT_MISMATCH,
                           "the ranks disagree about the blocks of %s: rank %" PRIu32
                           " sent rank %" PRIu32 " a block of %" PRIu64 " elements, which is not "
                           "what that one expects",
                           rk_signature_describe(&order->call).text, order->message.line.from,
                           order->message.line.to,
                           order->bytes.length / rk_type_size(order->call.type));
        }
    }
    return REKNIT_OK;
}

/* In the order of the members, whenever their blocks came. */
static reknit_status reduce(rk_message_call *exchange, const rk_signature *signature, rk_span *sum,
                            rk_error *error) {
    rk_journal *journal = exchange->context->journal;
    const rk_kernels *kernels = &exchange->context->kernels;
    uint64_t length = exchange->orders[0].bytes.length;
    size_t count = length / rk_type_size(signature->type);
    RK_TRY(rk_journal_alloc(journal, length, sum, error));
    uint8_t *into = rk_journal_bytes(journal, *sum);
    memcpy(into, rk_journal_bytes(journal, exchange->orders[0].bytes), length);
    for (uint32_t member = 1; member < exchange->order_count; member++) {
        kernels->combine(signature->type, signature->op, into,
                         rk_journal_bytes(journal, exchange->orders[member].bytes), count);
    }
    if (signature->op == REKNIT_AVG) {
        kernels->divide(signature->type, into, count, exchange->order_count);
    }
    return REKNIT_OK;
}

static reknit_status lend_table(rk_journal *journal, rk_session *session, uint32_t rows,
                                rk_span *table, rk_error *error) {
    RK_TRY(rk_journal_alloc(journal, rows * sizeof(rk_span), table, error));
    rk_session_pin(session, *table);
    return REKNIT_OK;
}

static reknit_status lend_blocks(rk_message_call *exchange, rk_session *session, rk_span *table,
                                 rk_error *error) {
    rk_journal *journal = exchange->context->journal;
    RK_TRY(lend_table(journal, session, exchange->order_count, table, error));
    rk_span *rows = (rk_span *)rk_journal_bytes(journal, *table);
    for (uint32_t member = 0; member < exchange->order_count; member++) {
        rk_fetch *order = &exchange->orders[member];
        rows[member] = order->bytes;
        rk_session_pin(session, order->held);
        order->held = (rk_span){0};
    }
    return REKNIT_OK;
}

reknit_status rk_message_call_lend_row(rk_journal *journal, rk_session *session, rk_span row,
                                       rk_span *table, rk_error *error) {
    RK_TRY(lend_table(journal, session, 1, table, error));
    memcpy(rk_journal_bytes(journal, *table), &row, sizeof row);
    return REKNIT_OK;
}

static reknit_status begin_second_round(rk_message_call *exchange, const rk_call_view *call_view,
                                        const rk_session *session, rk_span sum, rk_error *error) {
    rk_journal *journal = exchange->context->journal;
    cancel_orders(exchange);
    reknit_status status = rk_call_view_send(call_view, exchange->context, session, 1,
                                             rk_journal_bytes(journal, sum), sum.length, error);
    rk_arena_unref(&journal->arena, &sum);
    RK_TRY(status);
    order_round(exchange, call_view, session, 1);
    return REKNIT_OK;
}

/* Leaves the exchange `ordered` only if another round follows. */
static reknit_status end_round(rk_message_call *exchange, const rk_call_view *call_view,
                               rk_session *session, rk_span *result, rk_error *error) {
    const rk_signature *signature = &call_view->routing.signature;
    bool any;
    RK_TRY(accept_round(exchange, call_view, &any, error));
    if (any && exchange->round == 0 && rk_call_reduces(signature->kind)) {
        rk_span sum;
        RK_TRY(reduce(exchange, signature, &sum, error));
        if (rk_routes_rounds(&call_view->routing) > 1) {
            return begin_second_round(exchange, call_view, session, sum, error);
        }
        rk_session_pin(session, sum);
        RK_TRY(rk_message_call_lend_row(exchange->context->journal, session, sum, result, error));
    } else if (any) {
        RK_TRY(lend_blocks(exchange, session, result, error));
    }
    cancel_orders(exchange);
    return REKNIT_OK;
}

/* Orders the first round, unless the call is on its detour, or sets *result if that has ended. */
static reknit_status begin(rk_message_call *exchange, const rk_call_view *call_view,
                           rk_session *session, rk_span *result, rk_error *error) {
    const rk_request *request = call_view->request;
    bool unsent =
        rk_request_is_worlds(request) || rk_message_call_defers(exchange, session->completed);
    if (unsent && rk_nccl_command_steered(session, session->completed, &request->signature)) {
        bool staged = false;
        RK_TRY(rk_nccl_group_call_advance(exchange, call_view, session, result, &staged, error));
        if (!staged) {
            return REKNIT_OK;
        }
    }
    if (unsent) {
        rk_nccl_group_call_end(exchange);
        RK_TRY(rk_call_view_send(call_view, exchange->context, session, 0,
                                 session->input + request->input.offset, request->input.length,
                                 error));
    }
    order_round(exchange, call_view, session, 0);
    return check_orders(exchange, error);
}

reknit_status rk_message_call_advance(rk_message_call *exchange, rk_session *session,
                                      rk_span *result, bool *done, rk_error *error) {
    const rk_request *request = &session->request;
    bool is_worlds = rk_request_is_worlds(request);
    *done = false;
    *result = (rk_span){0};
    RK_TRY(check_orders(exchange, error));
    if (exchange->checked < exchange->order_count ||
        (!is_worlds && exchange->sent_calls <= session->completed)) {
        return REKNIT_OK;
    }
    rk_call_view call_view;
    RK_TRY(rk_call_view_read(&call_view, exchange->context, session, request, error));
    if (!exchange->ordered) {
        RK_TRY(begin(exchange, &call_view, session, result, error));
        if (!exchange->ordered && result->length == 0) {
            return REKNIT_OK;
        }
        rk_message_call_undefer(exchange, session->completed);
    } else if (exchange->order_count > 0 && call_view.routing.size != exchange->order_count) {
        return RK_FAIL(error, REKNIT_INVALID, "a group has changed during a call");
    }
    while (exchange->ordered && exchange->checked == exchange->order_count) {
        RK_TRY(end_round(exchange, &call_view, session, result, error));
        RK_TRY(check_orders(exchange, error));
    }
    *done = !exchange->ordered;
    return REKNIT_OK;
}
