#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/memory.h"
#include "daemon/exchange_rounds.h"

static void cancel_orders(rk_exchange *exchange) {
    for (uint32_t member = 0; member < exchange->order_count; member++) {
        rk_post_cancel(exchange->desk->post, &exchange->orders[member]);
    }
    exchange->order_count = exchange->checked = 0;
    exchange->ordered = false;
}

void rk_exchange_reset(rk_exchange *exchange) {
    cancel_orders(exchange);
    rk_detour_end(exchange);
    free(exchange->orders);
    *exchange = (rk_exchange){.desk = exchange->desk};
}

static void order_round(rk_exchange *exchange, const rk_party *party, const rk_life *life,
                        uint32_t round) {
    const rk_routing *routing = &party->routing;
    cancel_orders(exchange);
    exchange->orders =
        rk_grow(exchange->orders, &exchange->order_capacity, routing->size, sizeof(rk_order));
    exchange->order_count = routing->signature.kind == RK_CALL_SEND ? 0 : routing->size;
    exchange->ordered = true;
    exchange->ordered_at = rk_now_ms();
    exchange->round = round;
    for (uint32_t from = 0; from < exchange->order_count; from++) {
        rk_order *order = &exchange->orders[from];
        *order = (rk_order){.call = routing->signature,
                            .position = rk_life_cursor(life, exchange->desk->journal)->position};
        if (rk_routes_between(routing, round, from, routing->own) == RK_SENDS_NOTHING) {
            continue;
        }
        rk_line_id id = rk_party_line(party, round, from, routing->own);
        rk_line *line = rk_letters_line(party->letters, id);
        uint64_t number = (*rk_bookmark_of(&line->receiving, life->serial))++;
        order->message = (rk_message_id){party->stretch, id, number};
        rk_post_order(exchange->desk->post, order);
    }
}

static reknit_status check_order(const rk_order *order, rk_error *error) {
    RK_TRY(rk_order_check(order, error));
    if (order->state == RK_ORDER_FILLED && order->is_receipt) {
        return RK_FAIL(error, REKNIT_RESTART,
                       "rank %" PRIu32 " cannot replay %s through host memory, as NCCL has run it",
                       order->message.line.to, rk_signature_describe(&order->call).text);
    }
    return REKNIT_OK;
}

/* Each is checked as it comes: after a disagreement, the others may never. */
static reknit_status check_orders(rk_exchange *exchange, rk_error *error) {
    for (uint32_t member = exchange->checked; member < exchange->order_count; member++) {
        const rk_order *order = &exchange->orders[member];
        RK_TRY(check_order(order, error));
        exchange->checked += member == exchange->checked && order->state != RK_ORDER_OPEN;
    }
    return REKNIT_OK;
}

const rk_order *rk_exchange_awaited(const rk_exchange *exchange) {
    const rk_order *first = exchange->checked < exchange->order_count
                                ? &exchange->orders[exchange->checked]
                                : &exchange->detour.awaited;
    return first->state == RK_ORDER_OPEN ? first : NULL;
}

static bool brings_data(const rk_exchange *exchange, const rk_party *party, uint32_t from) {
    return rk_routes_between(&party->routing, exchange->round, from, party->routing.own) >
           RK_SENDS_TOKEN;
}

/* Counts the round's messages, and sets *any if one of them brings data. */
static reknit_status accept_round(rk_exchange *exchange, const rk_party *party, bool *any,
                                  rk_error *error) {
    rk_tally *tally = party->stretch == 0 ? &exchange->received_in_setup : &exchange->received;
    *any = false;
    for (uint32_t from = 0; from < exchange->order_count; from++) {
        const rk_order *order = &exchange->orders[from];
        if (order->state != RK_ORDER_FILLED) {
            continue;
        }
        const uint8_t *bytes = rk_journal_bytes(exchange->desk->journal, order->bytes);
        rk_tally_add(tally, &order->message.line, order->message.number,
                     rk_party_shares_result(party) ? XXH3_64bits(bytes, order->bytes.length) : 0);
        if (!brings_data(exchange, party, from)) {
            continue;
        }
        *any = true;
        if (!rk_routes_message_fits(&party->routing, exchange->round, from, order->bytes.length)) {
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
static reknit_status reduce(rk_exchange *exchange, const rk_signature *signature, rk_span *sum,
                            rk_error *error) {
    rk_journal *journal = exchange->desk->journal;
    const rk_kernels *kernels = &exchange->desk->kernels;
    uint64_t length = exchange->orders[0].bytes.length;
    size_t count = length / rk_type_size(signature->type);
    RK_TRY(rk_journal_take(journal, length, sum, error));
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

static reknit_status lend_table(rk_journal *journal, rk_life *life, uint32_t rows, rk_span *table,
                                rk_error *error) {
    RK_TRY(rk_journal_take(journal, rows * sizeof(rk_span), table, error));
    rk_life_lend(life, *table);
    return REKNIT_OK;
}

static reknit_status lend_blocks(rk_exchange *exchange, rk_life *life, rk_span *table,
                                 rk_error *error) {
    rk_journal *journal = exchange->desk->journal;
    RK_TRY(lend_table(journal, life, exchange->order_count, table, error));
    rk_span *rows = (rk_span *)rk_journal_bytes(journal, *table);
    for (uint32_t member = 0; member < exchange->order_count; member++) {
        rk_order *order = &exchange->orders[member];
        rows[member] = order->bytes;
        rk_life_lend(life, order->held);
        order->held = (rk_span){0};
    }
    return REKNIT_OK;
}

reknit_status rk_exchange_lend_row(rk_journal *journal, rk_life *life, rk_span row, rk_span *table,
                                   rk_error *error) {
    RK_TRY(lend_table(journal, life, 1, table, error));
    memcpy(rk_journal_bytes(journal, *table), &row, sizeof row);
    return REKNIT_OK;
}

static reknit_status begin_second_round(rk_exchange *exchange, const rk_party *party,
                                        const rk_life *life, rk_span sum, rk_error *error) {
    rk_journal *journal = exchange->desk->journal;
    cancel_orders(exchange);
    reknit_status status = rk_party_send(party, exchange->desk, life, 1,
                                         rk_journal_bytes(journal, sum), sum.length, error);
    rk_arena_give(&journal->arena, &sum);
    RK_TRY(status);
    order_round(exchange, party, life, 1);
    return REKNIT_OK;
}

/* Leaves the exchange `ordered` only if another round follows. */
static reknit_status end_round(rk_exchange *exchange, const rk_party *party, rk_life *life,
                               rk_span *result, rk_error *error) {
    const rk_signature *signature = &party->routing.signature;
    bool any;
    RK_TRY(accept_round(exchange, party, &any, error));
    if (any && exchange->round == 0 && rk_call_reduces(signature->kind)) {
        rk_span sum;
        RK_TRY(reduce(exchange, signature, &sum, error));
        if (rk_routes_rounds(&party->routing) > 1) {
            return begin_second_round(exchange, party, life, sum, error);
        }
        rk_life_lend(life, sum);
        RK_TRY(rk_exchange_lend_row(exchange->desk->journal, life, sum, result, error));
    } else if (any) {
        RK_TRY(lend_blocks(exchange, life, result, error));
    }
    cancel_orders(exchange);
    return REKNIT_OK;
}

/* Orders the first round, unless the call is on its detour, or sets *result if that has ended. */
static reknit_status begin(rk_exchange *exchange, const rk_party *party, rk_life *life,
                           rk_span *result, rk_error *error) {
    const rk_request *request = party->request;
    bool unsent = rk_request_is_worlds(request) || rk_exchange_defers(exchange, life->completed);
    if (unsent && rk_crew_steered(life, life->completed, &request->signature)) {
        bool staged = false;
        RK_TRY(rk_detour_advance(exchange, party, life, result, &staged, error));
        if (!staged) {
            return REKNIT_OK;
        }
    }
    if (unsent) {
        rk_detour_end(exchange);
        RK_TRY(rk_party_send(party, exchange->desk, life, 0, life->input + request->input.offset,
                             request->input.length, error));
    }
    order_round(exchange, party, life, 0);
    return check_orders(exchange, error);
}

reknit_status rk_exchange_advance(rk_exchange *exchange, rk_life *life, rk_span *result, bool *done,
                                  rk_error *error) {
    const rk_request *request = &life->request;
    bool is_worlds = rk_request_is_worlds(request);
    *done = false;
    *result = (rk_span){0};
    RK_TRY(check_orders(exchange, error));
    if (exchange->checked < exchange->order_count ||
        (!is_worlds && exchange->sent_calls <= life->completed)) {
        return REKNIT_OK;
    }
    rk_party party;
    RK_TRY(rk_party_read(&party, exchange->desk, life, request, error));
    if (!exchange->ordered) {
        RK_TRY(begin(exchange, &party, life, result, error));
        if (!exchange->ordered && result->length == 0) {
            return REKNIT_OK;
        }
        rk_exchange_undefer(exchange, life->completed);
    } else if (exchange->order_count > 0 && party.routing.size != exchange->order_count) {
        return RK_FAIL(error, REKNIT_INVALID, "a group has changed during a call");
    }
    while (exchange->ordered && exchange->checked == exchange->order_count) {
        RK_TRY(end_round(exchange, &party, life, result, error));
        RK_TRY(check_orders(exchange, error));
    }
    *done = !exchange->ordered;
    return REKNIT_OK;
}
