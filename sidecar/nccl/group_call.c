/* A call of a group, or a reduce-scatter, whose input is still on the device.
 *
 * A pilot runs it by NCCL. Each member then logs the whole result, and an empty receipt in the
 * place of each letter of the first round. So the member before this one, round the ring, tells
 * what has become of the call, and this one watches for that while it votes:
 *
 *   WATCHING --> the pilot lands --------------------------------> complete
 *       +------> a receipt: it was run already --> FETCHING -----> complete
 *       +------> a letter, or there is no NCCL --> STAGING ------> an ordinary exchange
 *
 * NCCL starts only with the vote of every member, and one that has logged a call never votes on it
 * again. So a call has one result for as long as any member holds it. A member that replays looks
 * at its own log first, and so does each in turn, which passes a result on round the ring. */
#include <xxhash.h>

#include "base/clock.h"
#include "messages/rounds.h"
#include "nccl/coordinator.h"

enum {
    RESULTS = 2 /* as a round: they have a line of their own, to the next member */
};

static rk_stream_id line_to_next(const rk_call_view *call_view, uint32_t round, uint32_t from) {
    return rk_call_view_line(call_view, round, from, (from + 1) % call_view->routing.size);
}

/* The one that this life is to send or take next. All members count results alike. */
static rk_message_id next_message(const rk_call_view *call_view, const rk_session *session,
                                  uint32_t round, uint32_t from) {
    uint32_t own = call_view->routing.own;
    bool takes = from != own && round != RESULTS;
    rk_message_stream *line = rk_message_log_stream(
        call_view->message_log, line_to_next(call_view, round, takes ? from : own));
    return (rk_message_id){
        call_view->segment, line_to_next(call_view, round, from),
        *rk_stream_cursor_of(takes ? &line->receiving : &line->sending, session->serial)};
}

/* The same on every member. In a group each call sends the next member one letter. The world's have
 * a position, but named ones may come in any order in set-up. */
static uint64_t name_call(const rk_call_view *call_view, const rk_session *session,
                          const rk_journal *journal) {
    rk_message_id name = next_message(call_view, session, 0, call_view->routing.own);
    name.line.from = name.line.to = 0;
    if (!call_view->routing.in_group) {
        uint64_t in_set_up = call_view->routing.signature.key ? 0 : session->next_unkeyed;
        name.number =
            call_view->segment ? rk_session_cursor(session, journal)->position : in_set_up;
    }
    return XXH3_64bits(&name, sizeof name);
}

static void ask_source(rk_message_call *exchange, const rk_call_view *call_view,
                       const rk_session *session, uint32_t round) {
    rk_nccl_group_call *group_call = &exchange->group_call;
    rk_transport_cancel(exchange->context->transport, &group_call->order);
    group_call->order =
        (rk_fetch){.message = next_message(call_view, session, round, group_call->source),
                   .call = call_view->routing.signature,
                   .position = rk_session_cursor(session, exchange->context->journal)->position};
    rk_transport_fetch(exchange->context->transport, &group_call->order);
    group_call->awaited = group_call->order;
    exchange->ordered_at = rk_now_ms();
}

static void watch(rk_message_call *exchange, const rk_call_view *call_view,
                  const rk_session *session) {
    const rk_routing *routing = &call_view->routing;
    rk_message_id own = next_message(call_view, session, 0, routing->own);
    bool is_logged = own.number < rk_message_log_stream(call_view->message_log, own.line)->end;
    rk_nccl_group_call *group_call = &exchange->group_call;
    group_call->phase = RK_NCCL_GROUP_CALL_WATCHING;
    group_call->source = (routing->own + (is_logged ? 0 : routing->size - 1)) % routing->size;
    ask_source(exchange, call_view, session, 0);
}

void rk_nccl_group_call_end(rk_message_call *exchange) {
    rk_transport_cancel(exchange->context->transport, &exchange->group_call.order);
    exchange->group_call = (rk_nccl_group_call){0};
}

/* Whoever held the result may be lost, and then all must vote again. An order for the result must
 * not be repeated: if the call is now staged, it would wait for good, and pass for a mismatch. */
void rk_message_call_pause(rk_message_call *exchange) {
    if (exchange->group_call.phase != RK_NCCL_GROUP_CALL_STAGING) {
        rk_nccl_group_call_end(exchange);
    }
}

/* Nobody need ever fetch it, so it may be evicted from the start. */
static void log_message(const rk_call_view *call_view, rk_journal *journal,
                        const rk_session *session, rk_stream_id id, rk_span span) {
    rk_message_stream *line = rk_message_log_stream(call_view->message_log, id);
    uint64_t number = (*rk_stream_cursor_of(&line->sending, session->serial))++;
    if (number >= line->end) {
        rk_arena_ref(&journal->arena, span);
        rk_message_log_add(call_view->message_log, line,
                           (rk_message){.signature = call_view->routing.signature,
                                        .span = span,
                                        .cost = span.length,
                                        .is_receipt = span.length == 0});
        rk_message_log_mark_fetched(call_view->message_log, line, number);
    }
}

static void log_result(const rk_call_view *call_view, rk_message_context *context,
                       const rk_session *session, rk_span whole) {
    const rk_routing *routing = &call_view->routing;
    log_message(call_view, context->journal, session,
                line_to_next(call_view, RESULTS, routing->own), whole);
    for (uint32_t other = 0; other < routing->size; other++) {
        if (rk_routes_between(routing, 0, routing->own, other) != RK_SENDS_NOTHING) {
            log_message(call_view, context->journal, session,
                        rk_call_view_line(call_view, 0, routing->own, other), (rk_span){0});
        }
        if (rk_routes_between(routing, 0, other, routing->own) != RK_SENDS_NOTHING) {
            rk_message_stream *line = rk_message_log_stream(
                call_view->message_log, rk_call_view_line(call_view, 0, other, routing->own));
            ++*rk_stream_cursor_of(&line->receiving, session->serial);
        }
    }
    rk_transport_review(context->transport);
}

/* A reduce-scatter has run as an allreduce, or a lost member's block would exist nowhere. */
static rk_span own_part(const rk_routing *routing, rk_span whole) {
    if (routing->signature.kind != RK_CALL_REDUCE_SCATTER) {
        return whole;
    }
    rk_span part = {whole.offset, routing->lengths[routing->own]};
    for (uint32_t member = 0; member < routing->own; member++) {
        part.offset += routing->lengths[member];
    }
    return part;
}

/* Takes `whole` over. */
static reknit_status complete(rk_message_call *exchange, const rk_call_view *call_view,
                              rk_session *session, rk_span whole, rk_span *table, rk_error *error) {
    const rk_routing *routing = &call_view->routing;
    rk_nccl_group_call_end(exchange);
    rk_session_pin(session, whole);
    if (whole.length == 0 ||
        whole.length != rk_steered_length(&routing->signature, routing->size)) {
        return RK_FAIL(error, REKNIT_FAILED, "the result of %s is malformed",
                       rk_signature_describe(&routing->signature).text);
    }
    log_result(call_view, exchange->context, session, whole);
    return rk_message_call_lend_row(exchange->context->journal, session, own_part(routing, whole),
                                    table, error);
}

/* Nobody orders an understudy's ballots, but for its own pod. */
static bool has_a_vote(const rk_call_view *call_view, const rk_recovery *recovery) {
    bool heard = true;
    for (uint32_t i = 0; recovery->role != RK_ROLE_ACTIVE && i < call_view->routing.size; i++) {
        heard &= (int)(call_view->members[i] / recovery->processes) == recovery->slot;
    }
    return heard;
}

static rk_nccl_coordinator *find_coordinator(const rk_message_call *exchange,
                                             const rk_call_view *call_view,
                                             const rk_session *session) {
    rk_message_context *context = exchange->context;
    return rk_coordinator_of_group(
        context->coordinator, session->local,
        &(rk_group_vote){.transport = context->transport,
                         .journal = context->journal,
                         .group = call_view->request->group,
                         .members = context->members,
                         .size = call_view->routing.size,
                         .own = call_view->routing.own,
                         .subject = name_call(call_view, session, context->journal)});
}

/* Until all have made the call, it waits for one that has not logged it, and then for nobody. The
 * world's ranks have made it once they are past its barrier. */
static void note_awaited(rk_nccl_group_call *group_call, const rk_call_view *call_view,
                         const rk_nccl_coordinator *coordinator) {
    uint32_t missing = rk_group_vote_missing(&coordinator->group_vote);
    bool waits = call_view->routing.in_group && coordinator->phase == RK_COORDINATOR_GATHERING &&
                 missing != call_view->routing.own;
    group_call->awaited.state = waits ? RK_FETCH_OPEN : RK_FETCH_NONE;
    group_call->awaited.message.line = line_to_next(call_view, 0, missing);
    group_call->awaited.ticket = coordinator->group_vote.orders[missing].ticket;
}

static reknit_status follow_source(rk_message_call *exchange, const rk_call_view *call_view,
                                   const rk_session *session, rk_error *error) {
    rk_nccl_group_call *group_call = &exchange->group_call;
    if (group_call->source == call_view->routing.own &&
        group_call->order.state == RK_FETCH_FILLED) {
        RK_TRY(rk_call_view_check_repeat(call_view, &group_call->order.signature, true, error));
    }
    RK_TRY(rk_fetch_check(&group_call->order, error));
    group_call->awaited.state = RK_FETCH_NONE;
    group_call->phase =
        group_call->order.is_receipt ? RK_NCCL_GROUP_CALL_FETCHING : RK_NCCL_GROUP_CALL_STAGING;
    if (group_call->phase == RK_NCCL_GROUP_CALL_FETCHING) {
        ask_source(exchange, call_view, session, RESULTS);
    }
    return REKNIT_OK;
}

/* A replay may lack a berth for a call that NCCL ran in an earlier epoch, and to stage that would
 * cost a rollback. So it gives the member before it time to tell. Silence shows the call is new. */
static bool may_be_told(rk_message_call *exchange) {
    exchange->has_run_live |= rk_now_ms() - exchange->ordered_at >= exchange->context->patience_ms;
    return !exchange->has_run_live;
}

/* Sets *whole if the pilot has landed. */
static reknit_status vote(rk_message_call *exchange, const rk_call_view *call_view,
                          const rk_session *session, rk_span *whole, rk_error *error) {
    rk_nccl_group_call *group_call = &exchange->group_call;
    bool told = group_call->order.state != RK_FETCH_OPEN;
    if (group_call->source == call_view->routing.own ||
        !has_a_vote(call_view, exchange->context->journal->recovery)) {
        return told ? follow_source(exchange, call_view, session, error) : REKNIT_OK;
    }
    rk_nccl_coordinator *coordinator = find_coordinator(exchange, call_view, session);
    if (coordinator && coordinator->phase == RK_COORDINATOR_DONE) {
        *whole = rk_coordinator_take_result(coordinator);
        exchange->has_run_live = true;
        return REKNIT_OK;
    }
    /* That member has only counted the last vote sooner. */
    bool is_landing =
        coordinator && coordinator->phase == RK_COORDINATOR_RUNNING && group_call->order.is_receipt;
    if (told && !is_landing) {
        rk_coordinator_give_up(coordinator);
        return follow_source(exchange, call_view, session, error);
    }
    if (!coordinator || coordinator->staging) {
        group_call->phase = !coordinator && may_be_told(exchange) ? RK_NCCL_GROUP_CALL_WATCHING
                                                                  : RK_NCCL_GROUP_CALL_STAGING;
        group_call->awaited.state = RK_FETCH_NONE;
        return REKNIT_OK;
    }
    rk_coordinator_gather(coordinator);
    note_awaited(group_call, call_view, coordinator);
    return REKNIT_OK;
}

reknit_status rk_nccl_group_call_advance(rk_message_call *exchange, const rk_call_view *call_view,
                                         rk_session *session, rk_span *table, bool *staged,
                                         rk_error *error) {
    rk_nccl_group_call *group_call = &exchange->group_call;
    rk_span whole = {0};
    if (group_call->phase == RK_NCCL_GROUP_CALL_NONE) {
        watch(exchange, call_view, session);
    }
    if (group_call->phase == RK_NCCL_GROUP_CALL_WATCHING) {
        RK_TRY(vote(exchange, call_view, session, &whole, error));
    }
    bool fetched = group_call->phase == RK_NCCL_GROUP_CALL_FETCHING &&
                   group_call->order.state != RK_FETCH_OPEN;
    if (fetched) {
        RK_TRY(rk_fetch_check(&group_call->order, error));
        whole = group_call->order.held;
        group_call->order.held = (rk_span){0};
    }
    *staged = group_call->phase == RK_NCCL_GROUP_CALL_STAGING &&
              rk_nccl_command_stage(&group_call->crew, session);
    return fetched || whole.length > 0 ? complete(exchange, call_view, session, whole, table, error)
                                       : REKNIT_OK;
}
