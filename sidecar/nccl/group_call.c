/* A call of a group whose input is still on the device.
 *
 * A coordinator runs it by NCCL. Each member then logs the whole result, and an empty marker in the
 * place of each message of the first round. So the log of the previous member, round the ring,
 * shows what has become of the call, and this member watches that log while it votes:
 *
 *   WATCHING --> the coordinator is done -------------------------> complete
 *       +------> a marker: it was run already --> FETCHING -------> complete
 *       +------> a message, or there is no NCCL --> STAGING ------> it goes as messages
 *
 * NCCL starts only with the vote of every member, and one that has logged a call never votes on it
 * again. So a call has one result for as long as any member holds it. A member that replays looks
 * at its own log first, and so does each in turn, which passes a result on round the ring. */
#include "nccl/group_call.h"

#include <inttypes.h>
#include <xxhash.h>

#include "base/clock.h"
#include "messages/rounds.h"

enum {
    RESULTS = 2 /* as a round: they have a stream of their own, to the next member */
};

static rk_message_context *context_of(const rk_nccl_group_call *group_call) {
    return group_call->message_call->context;
}

static rk_stream_id stream_to_next(const rk_call_view *call_view, uint32_t round, uint32_t from) {
    return rk_call_view_stream(call_view, round, from, (from + 1) % call_view->routing.size);
}

/* The one that this session is to send or take next. All members count results alike. */
static rk_message_id next_message(const rk_call_view *call_view, const rk_session *session,
                                  uint32_t round, uint32_t from) {
    uint32_t own = call_view->routing.own;
    bool takes = from != own && round != RESULTS;
    rk_message_stream *stream = rk_message_log_stream(
        call_view->message_log, stream_to_next(call_view, round, takes ? from : own));
    return (rk_message_id){
        call_view->segment, stream_to_next(call_view, round, from),
        *rk_stream_cursor_of(takes ? &stream->receiving : &stream->sending, session->serial)};
}

/* The same on every member, as each call sends the next member one message. */
static uint64_t name_call(const rk_call_view *call_view, const rk_session *session) {
    rk_message_id name = next_message(call_view, session, 0, call_view->routing.own);
    name.stream.from = name.stream.to = 0;
    return XXH3_64bits(&name, sizeof name);
}

static void ask_source(rk_nccl_group_call *group_call, const rk_call_view *call_view,
                       const rk_session *session, uint32_t round) {
    rk_transport_cancel(context_of(group_call)->transport, &group_call->fetch);
    group_call->fetch =
        (rk_fetch){.message = next_message(call_view, session, round, group_call->source),
                   .call = call_view->routing.signature,
                   .position = session->cursor->position,
                   .calls = rk_session_calls_with(session, call_view->call)};
    rk_transport_fetch(context_of(group_call)->transport, &group_call->fetch);
    group_call->awaited = group_call->fetch;
    group_call->message_call->fetching_since = rk_now_ms();
}

static void watch(rk_nccl_group_call *group_call, const rk_call_view *call_view,
                  const rk_session *session) {
    const rk_routing *routing = &call_view->routing;
    rk_message_id own = next_message(call_view, session, 0, routing->own);
    bool is_logged = own.number < rk_message_log_stream(call_view->message_log, own.stream)->end;
    group_call->phase = RK_NCCL_GROUP_CALL_WATCHING;
    group_call->source = (routing->own + (is_logged ? 0 : routing->size - 1)) % routing->size;
    ask_source(group_call, call_view, session, 0);
}

void rk_nccl_group_call_reset(rk_nccl_group_call *group_call) {
    rk_transport_cancel(context_of(group_call)->transport, &group_call->fetch);
    *group_call = (rk_nccl_group_call){.message_call = group_call->message_call,
                                       .coordinators = group_call->coordinators};
}

/* Whoever held the result may be lost, and then all must vote again. A fetch of the result must
 * not be repeated: if the call is now staged, it would wait for good, and pass for a mismatch. */
void rk_nccl_group_call_pause(rk_nccl_group_call *group_call) {
    if (group_call->phase != RK_NCCL_GROUP_CALL_STAGING) {
        rk_nccl_group_call_reset(group_call);
    }
}

/* Nobody need ever fetch it, so it may be evicted from the start. */
static void log_message(const rk_call_view *call_view, rk_journal *journal,
                        const rk_session *session, rk_stream_id id, rk_span span) {
    rk_message_stream *stream = rk_message_log_stream(call_view->message_log, id);
    uint64_t number = (*rk_stream_cursor_of(&stream->sending, session->serial))++;
    if (number >= stream->end) {
        rk_arena_ref(&journal->arena, span);
        rk_message_log_add(call_view->message_log, stream,
                           (rk_message){.calls = rk_session_calls_with(session, call_view->call),
                                        .signature = call_view->routing.signature,
                                        .span = span,
                                        .cost = span.length,
                                        .is_nccl_marker = span.length == 0});
        rk_message_log_mark_fetched(call_view->message_log, stream, number);
    }
}

static void log_result(const rk_call_view *call_view, rk_message_context *context,
                       const rk_session *session, rk_span whole) {
    const rk_routing *routing = &call_view->routing;
    log_message(call_view, context->journal, session,
                stream_to_next(call_view, RESULTS, routing->own), whole);
    for (uint32_t other = 0; other < routing->size; other++) {
        if (rk_routes_between(routing, 0, routing->own, other) != RK_SENDS_NOTHING) {
            log_message(call_view, context->journal, session,
                        rk_call_view_stream(call_view, 0, routing->own, other), (rk_span){0});
        }
        if (rk_routes_between(routing, 0, other, routing->own) != RK_SENDS_NOTHING) {
            rk_message_stream *stream = rk_message_log_stream(
                call_view->message_log, rk_call_view_stream(call_view, 0, other, routing->own));
            ++*rk_stream_cursor_of(&stream->receiving, session->serial);
        }
    }
    rk_transport_retry_pending(context->transport);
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
static reknit_status complete(rk_nccl_group_call *group_call, const rk_call_view *call_view,
                              rk_session *session, rk_span whole, rk_span *table, rk_error *error) {
    const rk_routing *routing = &call_view->routing;
    rk_nccl_group_call_reset(group_call);
    rk_session_pin(session, whole);
    if (whole.length == 0 ||
        whole.length != rk_nccl_result_length(&routing->signature, routing->size)) {
        return RK_FAIL(error, REKNIT_FAILED, "the result of %s is malformed",
                       rk_signature_describe(&routing->signature).text);
    }
    log_result(call_view, context_of(group_call), session, whole);
    return rk_message_call_pin_row(context_of(group_call)->journal, session,
                                   own_part(routing, whole), table, error);
}

/* Nobody fetches an understudy's votes, but for its own pod. */
static bool has_a_vote(const rk_call_view *call_view, const rk_recovery *recovery) {
    bool heard = true;
    for (uint32_t i = 0; recovery->role != RK_ROLE_ACTIVE && i < call_view->routing.size; i++) {
        heard &= (int)(call_view->members[i] / recovery->processes) == recovery->slot;
    }
    return heard;
}

static rk_nccl_coordinator *find_coordinator(const rk_nccl_group_call *group_call,
                                             const rk_call_view *call_view,
                                             const rk_session *session) {
    rk_voters voters = {call_view->request->group, context_of(group_call)->members,
                        call_view->routing.size, call_view->routing.own};
    rk_nccl_coordinator *coordinator =
        rk_coordinators_find(group_call->coordinators, session->local, 1, voters);
    uint64_t subject = name_call(call_view, session);
    if (coordinator && coordinator->round.subject != subject) {
        rk_coordinator_give_up(coordinator);
        coordinator->round.subject = subject;
        coordinator->round.counted = 0;
    }
    return coordinator;
}

/* Until all have made the call, it waits for one that has not logged it, and then for nobody. */
static void update_awaited(rk_nccl_group_call *group_call, const rk_call_view *call_view,
                           const rk_nccl_coordinator *coordinator) {
    uint32_t member;
    const rk_fetch *missing = rk_vote_round_missing(&coordinator->round, &member);
    bool waits = missing && coordinator->voter.phase == RK_NCCL_GATHERING;
    group_call->awaited.state = waits ? RK_FETCH_OPEN : RK_FETCH_NONE;
    group_call->awaited.message.stream = stream_to_next(call_view, 0, member);
    group_call->awaited.id = missing ? missing->id : 0;
}

static reknit_status follow_source(rk_nccl_group_call *group_call, const rk_call_view *call_view,
                                   const rk_session *session, rk_error *error) {
    if (group_call->source == call_view->routing.own &&
        group_call->fetch.state == RK_FETCH_FILLED) {
        RK_TRY(rk_call_view_check_repeat(call_view, &group_call->fetch.signature, true, error));
    }
    RK_TRY(rk_fetch_check(&group_call->fetch, error));
    group_call->awaited.state = RK_FETCH_NONE;
    group_call->phase =
        group_call->fetch.is_nccl_marker ? RK_NCCL_GROUP_CALL_FETCHING : RK_NCCL_GROUP_CALL_STAGING;
    if (group_call->phase == RK_NCCL_GROUP_CALL_FETCHING) {
        ask_source(group_call, call_view, session, RESULTS);
    }
    return REKNIT_OK;
}

/* A replay may lack a communicator for a call that NCCL ran in an earlier epoch, and to stage that
 * would cost a rollback. So it gives the member before it time to answer, and takes silence for a
 * new call. */
static bool may_yet_hear(rk_nccl_group_call *group_call) {
    group_call->message_call->has_run_live |=
        rk_now_ms() - group_call->message_call->fetching_since >=
        context_of(group_call)->patience_ms;
    return !group_call->message_call->has_run_live;
}

/* Sets *whole, and *done, if the coordinator is done. */
static reknit_status vote(rk_nccl_group_call *group_call, const rk_call_view *call_view,
                          rk_session *session, rk_span *whole, bool *done, rk_error *error) {
    bool answered = group_call->fetch.state != RK_FETCH_OPEN;
    if (group_call->source == call_view->routing.own ||
        !has_a_vote(call_view, context_of(group_call)->recovery)) {
        return answered ? follow_source(group_call, call_view, session, error) : REKNIT_OK;
    }
    rk_nccl_coordinator *coordinator = find_coordinator(group_call, call_view, session);
    if (coordinator && coordinator->voter.phase == RK_NCCL_DONE) {
        *whole = rk_coordinator_take_result(coordinator);
        *done = group_call->message_call->has_run_live = true;
        return REKNIT_OK;
    }
    /* That member has only counted the last vote sooner. */
    bool is_completing = coordinator && coordinator->voter.phase == RK_NCCL_RUNNING &&
                         group_call->fetch.is_nccl_marker;
    if (answered && !is_completing) {
        rk_coordinator_give_up(coordinator);
        return follow_source(group_call, call_view, session, error);
    }
    if (!coordinator || coordinator->staging) {
        group_call->phase = !coordinator && may_yet_hear(group_call) ? RK_NCCL_GROUP_CALL_WATCHING
                                                                     : RK_NCCL_GROUP_CALL_STAGING;
        group_call->awaited.state = RK_FETCH_NONE;
        return REKNIT_OK;
    }
    rk_coordinator_gather(coordinator, &session, (rk_result_form){0});
    update_awaited(group_call, call_view, coordinator);
    return REKNIT_OK;
}

/* Sets *table once the call is complete, or *staged once its input is on the host. */
static reknit_status advance(rk_nccl_group_call *group_call, const rk_call_view *call_view,
                             rk_session *session, rk_span *table, bool *staged, rk_error *error) {
    rk_span whole = {0};
    bool ran = false;
    if (!call_view->routing.in_group) {
        /* A reduce-scatter of the world's, which has passed a barrier as NCCL could not run it. */
        group_call->phase = RK_NCCL_GROUP_CALL_STAGING;
    } else if (group_call->phase == RK_NCCL_GROUP_CALL_NONE) {
        watch(group_call, call_view, session);
    }
    if (group_call->phase == RK_NCCL_GROUP_CALL_WATCHING) {
        RK_TRY(vote(group_call, call_view, session, &whole, &ran, error));
    }
    bool fetched = group_call->phase == RK_NCCL_GROUP_CALL_FETCHING &&
                   group_call->fetch.state != RK_FETCH_OPEN;
    if (fetched) {
        RK_TRY(rk_fetch_check(&group_call->fetch, error));
        whole = group_call->fetch.held;
        group_call->fetch.held = (rk_span){0};
    }
    *staged = group_call->phase == RK_NCCL_GROUP_CALL_STAGING &&
              rk_nccl_command_stage(&group_call->command, session);
    return fetched || ran ? complete(group_call, call_view, session, whole, table, error)
                          : REKNIT_OK;
}

reknit_status rk_nccl_group_call_advance(rk_nccl_group_call *group_call, rk_session *session,
                                         rk_span *result, bool *done, rk_error *error) {
    rk_message_call *message_call = group_call->message_call;
    if (rk_request_has_no_span(&session->request)) {
        return RK_FAIL(error, REKNIT_MISMATCH,
                       "rank %" PRIu32
                       " passed device memory to %s, and host memory before it restarted",
                       session->rank, rk_signature_describe(&session->request.signature).text);
    }
    if (rk_nccl_mode_of(&session->request) && rk_message_call_is_unsent(message_call, session)) {
        rk_call_view call_view;
        bool staged = false;
        *result = (rk_span){0};
        RK_TRY(rk_call_view_read(&call_view, message_call->context, session, session->completed,
                                 &session->request, error));
        RK_TRY(advance(group_call, &call_view, session, result, &staged, error));
        *done = result->length > 0;
        if (*done) {
            rk_message_call_undefer(message_call, session->completed);
        }
        if (!staged) {
            return REKNIT_OK;
        }
        rk_nccl_group_call_reset(group_call);
    }
    return rk_message_call_advance(message_call, session, result, done, error);
}

const rk_fetch *rk_nccl_group_call_awaited(const rk_nccl_group_call *group_call) {
    return group_call->awaited.state == RK_FETCH_OPEN
               ? &group_call->awaited
               : rk_message_call_awaited(group_call->message_call);
}
