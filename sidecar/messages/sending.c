#include <inttypes.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/copy.h"
#include "messages/rounds.h"

enum {
    STUCK_MS = 250
};

static bool read_members(rk_call_view *call_view, rk_message_context *context,
                         const rk_session *session) {
    const rk_request *request = call_view->request;
    rk_routing *routing = &call_view->routing;
    uint32_t ranks = session->world_size;
    if (!routing->in_group) {
        routing->size = ranks;
        routing->own = session->rank;
        for (uint32_t rank = 0; rank < ranks; rank++) {
            context->members[rank] = rank;
        }
        return true;
    }
    if (request->members.length > ranks * sizeof(uint32_t)) {
        return false;
    }
    routing->own = routing->size = (uint32_t)(request->members.length / sizeof(uint32_t));
    memcpy(context->members, session->input + request->members.offset, request->members.length);
    for (uint32_t member = 0; member < routing->size; member++) {
        if (context->members[member] >= ranks) {
            return false;
        }
        routing->own = context->members[member] == session->rank ? member : routing->own;
    }
    return routing->own < routing->size;
}

static bool read_lengths(rk_call_view *call_view, rk_message_context *context,
                         const rk_session *session) {
    const rk_request *request = call_view->request;
    unsigned kind = request->signature.kind;
    if (kind != RK_CALL_REDUCE_SCATTER && kind != RK_CALL_ALLTOALLV) {
        return true;
    }
    if (request->lengths.length != call_view->routing.size * sizeof(uint64_t)) {
        return false;
    }
    memcpy(context->lengths, session->input + request->lengths.offset, request->lengths.length);
    return true;
}

reknit_status rk_call_view_read(rk_call_view *call_view, rk_message_context *context,
                                const rk_session *session, uint64_t call, const rk_request *request,
                                rk_error *error) {
    rk_journal *journal = context->journal;
    uint64_t segment = session->cursor->loaded ? rk_journal_segment(journal) : 0;
    *call_view = (rk_call_view){.request = request,
                                .call = call,
                                .routing = {.signature = request->signature,
                                            .in_group = request->group != 0,
                                            .input_length = request->input.length,
                                            .lengths = context->lengths},
                                .members = context->members,
                                .segment = segment,
                                .message_log = rk_journal_message_log(journal, segment)};
    if (!read_members(call_view, context, session) || !read_lengths(call_view, context, session) ||
        request->signature.root >= call_view->routing.size ||
        !rk_routes_input_fits(&call_view->routing)) {
        return RK_FAIL(error, REKNIT_INVALID, "the members or blocks of %s make no sense",
                       rk_signature_describe(&request->signature).text);
    }
    return REKNIT_OK;
}

/* A group's collectives share a channel whatever their names, so that the members find it out if
 * those differ. The world's have passed a barrier, and in set-up may come in another order. */
rk_stream_id rk_call_view_stream(const rk_call_view *call_view, uint32_t round, uint32_t from,
                                 uint32_t to) {
    const rk_request *request = call_view->request;
    bool paired = rk_call_is_paired(request->signature.kind);
    uint64_t words[] = {request->group, paired ? 0 : 1 + round,
                        paired || !request->group ? request->signature.key : 0};
    uint64_t channel = XXH3_64bits(words, sizeof words) | 1; /* never a relay's */
    return (rk_stream_id){channel, call_view->members[from], call_view->members[to]};
}

bool rk_call_view_shares_result(const rk_call_view *call_view) {
    return !rk_call_is_addressed(call_view->request->signature.kind);
}

void rk_message_count_add(rk_message_count *total, const rk_stream_id *stream, uint64_t number,
                          uint64_t content) {
    uint64_t words[] = {stream->channel, stream->from, stream->to, number, content};
    total->count++;
    total->hash += content ? XXH3_64bits(words, sizeof words) : 0;
}

/* Bytes of the source, and their copy in the journal once a message has needed it. */
typedef struct {
    const uint8_t *bytes;
    uint64_t length;
    uint32_t receivers;
    bool copied;
    rk_span copy;
    uint64_t hash;
} payload;

reknit_status rk_call_view_check_repeat(const rk_call_view *call_view, const rk_signature *sent,
                                        bool same_content, rk_error *error) {
    const rk_signature *signature = &call_view->request->signature;
    if (same_content && rk_signature_equal(signature, sent)) {
        return REKNIT_OK;
    }
    return RK_FAIL(error, call_view->segment != 0 ? REKNIT_RESTART : REKNIT_MISMATCH,
                   "rank %" PRIu32 " does not repeat itself after a restart: what it sends in %s "
                   "differs from what it sent in %s",
                   call_view->members[call_view->routing.own],
                   rk_signature_describe(signature).text, rk_signature_describe(sent).text);
}

/* What the rank sent before its restart stands. In set-up it may differ on purpose, in its rows
 * too, as a host's name does. */
static bool is_as_sent(const rk_call_view *call_view, const rk_message_context *context,
                       const rk_message *message, const payload *content) {
    if (call_view->segment == 0 || message->is_nccl_marker) {
        return true;
    }
    return message->span.length == content->length &&
           (!context->verify || content->length == 0 ||
            memcmp(rk_journal_bytes(context->journal, message->span), content->bytes,
                   content->length) == 0);
}

static reknit_status send_one(const rk_call_view *call_view, rk_message_context *context,
                              const rk_session *session, rk_stream_id id, payload *content,
                              rk_error *error) {
    rk_journal *journal = context->journal;
    rk_message_stream *stream = rk_message_log_stream(call_view->message_log, id);
    uint64_t number = (*rk_stream_cursor_of(&stream->sending, session->serial))++;
    if (number < stream->end) {
        const rk_message *message = rk_message_stream_find(stream, number);
        return message ? rk_call_view_check_repeat(call_view, &message->signature,
                                                   is_as_sent(call_view, context, message, content),
                                                   error)
                       : REKNIT_OK;
    }
    if (!content->copied) {
        RK_TRY(rk_journal_alloc(journal, content->length, &content->copy, error));
        rk_copy(rk_journal_bytes(journal, content->copy), content->bytes, content->length);
        content->copied = true;
        content->hash = rk_call_view_shares_result(call_view)
                            ? XXH3_64bits(content->bytes, content->length)
                            : 0;
    }
    rk_arena_ref(&journal->arena, content->copy);
    rk_message_log_add(call_view->message_log, stream,
                       (rk_message){.calls = rk_session_calls_with(session, call_view->call),
                                    .signature = call_view->request->signature,
                                    .span = content->copy,
                                    .cost = content->length / content->receivers});
    rk_message_count_add(&call_view->message_log->sent, &id, number, content->hash);
    /* What others had from a lost pod they will not fetch again, and it must not fill the journal.
     * Any trainer is behind for a moment, between its call's end and its answer. */
    if (session->catching_up && rk_session_replays(session, context->recovery, call_view->call)) {
        rk_message_log_mark_fetched(call_view->message_log, stream, number);
    }
    return REKNIT_OK;
}

reknit_status rk_call_view_send(const rk_call_view *call_view, rk_message_context *context,
                                const rk_session *session, uint32_t round, const uint8_t *source,
                                uint64_t length, rk_error *error) {
    const rk_routing *routing = &call_view->routing;
    if (routing->signature.kind == RK_CALL_RECV) {
        return REKNIT_OK; /* not even to itself */
    }
    payload whole = {.bytes = source, .length = length};
    for (uint32_t to = 0; to < routing->size; to++) {
        whole.receivers += rk_routes_between(routing, round, routing->own, to) == RK_SENDS_WHOLE;
    }
    reknit_status status = REKNIT_OK;
    const uint8_t *next_block = source;
    for (uint32_t to = 0; to < routing->size && status == REKNIT_OK; to++) {
        rk_sending sending = rk_routes_between(routing, round, routing->own, to);
        if (sending == RK_SENDS_NOTHING) {
            continue;
        }
        payload block = {.bytes = next_block, .receivers = 1};
        block.length = sending == RK_SENDS_BLOCK ? rk_routes_block_length(routing, to) : 0;
        next_block += block.length;
        status = send_one(call_view, context, session,
                          rk_call_view_stream(call_view, round, routing->own, to),
                          sending == RK_SENDS_WHOLE ? &whole : &block, error);
        rk_arena_unref(&context->journal->arena, &block.copy);
    }
    rk_arena_unref(&context->journal->arena, &whole.copy);
    rk_transport_retry_pending(context->transport);
    return status;
}

static uint64_t most_unfetched(const rk_message_context *context) {
    return context->journal->arena.budget / 4;
}

bool rk_message_call_has_outrun(const rk_message_context *context) {
    return context->lost_patience &&
           context->journal->message_log.unfetched_bytes > most_unfetched(context);
}

/* Unfetched messages cannot be evicted, so a sender that is far ahead waits for its receivers. Only
 * while they make progress: they may as well be waiting to send. */
bool rk_message_call_must_throttle(rk_message_context *context, uint64_t segment, uint32_t rank,
                                   uint64_t length) {
    const rk_message_log *message_log = rk_journal_message_log(context->journal, segment);
    uint64_t unfetched = message_log->unfetched_bytes;
    if (unfetched == 0 || segment == 0 || unfetched + length <= most_unfetched(context)) {
        context->lost_patience = false;
        context->unfetched_was = UINT64_MAX;
        return false;
    }
    if (!rk_message_log_has_unfetched(message_log, rank)) {
        return false; /* it is not ahead, and may be the receiver that its neighbours wait for */
    }
    if (unfetched < context->unfetched_was) {
        context->unfetched_at = rk_now_ms();
    }
    context->unfetched_was = unfetched;
    context->lost_patience = rk_now_ms() >= context->unfetched_at + context->patience_ms;
    return !context->lost_patience;
}

void rk_message_call_undefer(rk_message_call *message_call, uint64_t call) {
    message_call->deferred_count -= rk_message_call_defers(message_call, call);
    message_call->deferred[call % RK_QUEUE_SLOTS] = 0;
}

/* A group's collectives share their streams, so none can be sent before an earlier one. */
static bool follows_deferred(const rk_message_call *message_call, const rk_session *session,
                             uint64_t call, const rk_request *request) {
    bool follows = false;
    for (uint64_t earlier = session->completed; message_call->deferred_count && earlier < call;
         earlier++) {
        follows |= message_call->deferred[earlier % RK_QUEUE_SLOTS] == request->group;
    }
    return follows && !rk_call_is_paired(request->signature.kind);
}

/* NCCL runs only a rank's next call. If that one waits long, it may be for a rank that needs a
 * later one first, so those go as messages after all. A replay is more patient: NCCL may have run
 * them, and then that costs a rollback. */
static reknit_status send_deferred(rk_message_call *message_call, rk_session *session, bool *moved,
                                   rk_error *error) {
    rk_message_context *context = message_call->context;
    int64_t now = rk_now_ms();
    if (message_call->head != session->completed || message_call->head_at == 0) {
        message_call->head = session->completed;
        message_call->head_at = now;
    }
    if (now - message_call->head_at <
        (message_call->has_run_live ? STUCK_MS : context->patience_ms)) {
        return REKNIT_OK;
    }
    message_call->head_at = now;
    for (uint64_t call = session->completed + 1; call < message_call->sent_calls; call++) {
        rk_request request;
        rk_call_view call_view;
        RK_TRY(rk_session_read(session, call, &request, error));
        if (!rk_message_call_defers(message_call, call) ||
            rk_nccl_mode_of(&request) == RK_BY_NCCL ||
            follows_deferred(message_call, session, call, &request)) {
            continue;
        }
        RK_TRY(rk_call_view_read(&call_view, context, session, call, &request, error));
        RK_TRY(rk_call_view_send(&call_view, context, session, 0,
                                 session->input + request.input.offset, request.input.length,
                                 error));
        rk_message_call_undefer(message_call, call);
        *moved = true;
    }
    return REKNIT_OK;
}

reknit_status rk_message_call_send_ahead(rk_message_call *message_call, rk_session *session,
                                         bool *moved, rk_error *error) {
    rk_message_context *context = message_call->context;
    message_call->has_run_live |= session->ran_live;
    message_call->sent_calls = RK_MAX(message_call->sent_calls, session->completed);
    for (; rk_session_has_published(session, message_call->sent_calls);
         message_call->sent_calls++) {
        rk_request request;
        RK_TRY(rk_session_read(session, message_call->sent_calls, &request, error));
        if (rk_call_ends_segment(request.signature.kind)) {
            break;
        }
        if (rk_request_is_worlds(&request)) {
            continue;
        }
        if (rk_nccl_mode_of(&request) ||
            follows_deferred(message_call, session, message_call->sent_calls, &request)) {
            message_call->deferred[message_call->sent_calls % RK_QUEUE_SLOTS] = request.group;
            message_call->deferred_count++;
            *moved = true;
            continue;
        }
        rk_call_view call_view;
        RK_TRY(rk_call_view_read(&call_view, context, session, message_call->sent_calls, &request,
                                 error));
        if (request.input.length > 0 &&
            rk_message_call_must_throttle(context, call_view.segment, session->rank,
                                          request.input.length)) {
            break;
        }
        RK_TRY(rk_call_view_send(&call_view, context, session, 0,
                                 session->input + request.input.offset, request.input.length,
                                 error));
        *moved = true;
    }
    return rk_message_call_defers_later_calls(message_call, session)
               ? send_deferred(message_call, session, moved, error)
               : REKNIT_OK;
}
