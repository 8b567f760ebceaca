/* Waits for a message that will not come.
 *
 * Either its sender waits in a call of the world's, which its own sidecar can see, or some ranks
 * wait for each other's messages in a circle. To find a circle, a rank that is stuck sends a probe
 * to the one that it waits for, who passes it on if it is stuck too. One that comes back proves it.
 */
#include <inttypes.h>

#include "base/clock.h"
#include "base/text.h"
#include "engine/engine.h"

enum {
    LOOK_EVERY_MS = 200,
    PROBE_EVERY_MS = 500
};

/* All that it sends before its first call is complete has been logged. */
static bool sends_no_more(const rk_engine *engine, const rk_local_rank *trainer) {
    const rk_session *session = trainer->session;
    if (!session || !session->has_request) {
        return false;
    }
    rk_request last;
    rk_error ignored;
    return rk_call_is_boundary(session->request.signature.kind) ||
           (trainer->exchange.sent_calls == session->published &&
            !rk_message_call_keeps_back(&trainer->exchange, session) &&
            session->published > session->completed &&
            rk_session_read(session, session->published - 1, &engine->journal, &last, &ignored) ==
                REKNIT_OK &&
            last.blocking);
}

static const rk_local_rank *sender_of(const rk_engine *engine, const rk_pending_fetch *want) {
    RK_ASSERT(engine->recovery.processes > 0);
    return &engine->trainers[want->message.line.from % engine->recovery.processes];
}

static reknit_status never_sent(const rk_pending_fetch *want, const char *senders_call,
                                const char *more, rk_error *error) {
    return RK_FAIL(error, REKNIT_MISMATCH,
                   "the ranks disagree: rank %" PRIu32 " called %s, and rank %" PRIu32
                   " called %s without sending what that waits for%s",
                   want->message.line.to, rk_signature_describe(&want->call).text,
                   want->message.line.from, senders_call, more);
}

/* The sender waits in a call of the world's, which the receiver can join only after it has had the
 * message. */
static bool blocks_receiver(const rk_engine *engine, const rk_session *sender,
                            const rk_pending_fetch *want) {
    const rk_request *request = &sender->request;
    const rk_cursor *cursor = rk_session_cursor(sender, &engine->journal);
    uint64_t segment = cursor->loaded ? rk_journal_segment(&engine->journal) : 0;
    return sends_no_more(engine, sender_of(engine, want)) && rk_request_is_worlds(request) &&
           !sender->past_barrier && want->message.segment == segment &&
           cursor->position == engine->recovery.held.done && want->position <= cursor->position;
}

static reknit_status check_want(const rk_engine *engine, const rk_pending_fetch *want,
                                rk_error *error) {
    const rk_stream_id *line = &want->message.line;
    const rk_session *sender = sender_of(engine, want)->session;
    /* A stream always has an order open, and an understudy's mistake is not the job's. */
    if (!sender || line->channel == RK_STREAM_CHANNEL || want->seat >= engine->recovery.workers) {
        return REKNIT_OK;
    }
    bool past_setup =
        want->message.segment == 0 && rk_session_cursor(sender, &engine->journal)->loaded;
    if (!past_setup && !blocks_receiver(engine, sender, want)) {
        return REKNIT_OK;
    }
    return never_sent(want,
                      past_setup ? "load_checkpoint()"
                                 : rk_signature_describe(&sender->request.signature).text,
                      "", error);
}

/* The order without which it can do nothing more, or NULL. */
static const rk_fetch *stuck_on(const rk_engine *engine, const rk_local_rank *trainer) {
    return sends_no_more(engine, trainer) ? rk_message_call_awaited(&trainer->exchange) : NULL;
}

static void pass_probe(rk_engine *engine, rk_probe probe, const rk_fetch *order) {
    probe.want.message = order->message;
    probe.want.call = order->call;
    probe.hops++;
    rk_transport_probe(engine->transport, &probe);
}

static void start_probe(rk_engine *engine, rk_local_rank *trainer) {
    const rk_fetch *order = stuck_on(engine, trainer);
    int64_t since = RK_MAX(trainer->exchange.ordered_at, trainer->probed_at);
    if (order && engine->recovery.role == RK_ROLE_ACTIVE && rk_now_ms() - since >= PROBE_EVERY_MS) {
        trainer->probed_at = rk_now_ms();
        pass_probe(engine,
                   (rk_probe){.want.ticket = order->ticket, .origin = trainer->session->rank},
                   order);
    }
}

/* Its ballot is then on its way, which a probe can overtake by passing through a third member. */
static bool votes_on(const rk_local_rank *trainer, const rk_message_id *message) {
    const rk_fetch *awaited = &trainer->exchange.group_call.awaited;
    return awaited->state == RK_FETCH_OPEN && awaited->message.segment == message->segment &&
           awaited->message.line.channel == message->line.channel &&
           awaited->message.number == message->number;
}

/* Only that of a circle's highest rank needs to go round. */
static reknit_status follow_probe(rk_engine *engine, const rk_probe *probe, rk_error *error) {
    uint32_t rank = probe->want.message.line.from;
    const rk_local_rank *sender = sender_of(engine, &probe->want);
    const rk_fetch *order =
        votes_on(sender, &probe->want.message) ? NULL : stuck_on(engine, sender);
    if (order && rank == probe->origin && order->ticket == probe->want.ticket) {
        return never_sent(&probe->want, rk_signature_describe(&order->call).text,
                          ", so they wait for each other in a circle", error);
    }
    if (order && rank < probe->origin && probe->hops <= probe->origin) {
        pass_probe(engine, *probe, order);
    }
    return REKNIT_OK;
}

static void tell_if_overdue(const rk_engine *engine, rk_local_rank *trainer) {
    const rk_fetch *order = rk_message_call_awaited(&trainer->exchange);
    int64_t since = RK_MAX(trainer->exchange.ordered_at, engine->pause.synced_at);
    if (!order || order->ticket == trainer->stall_told ||
        rk_now_ms() - since < RK_STALL_TIMEOUTS * engine->settings->heartbeat_timeout_ms) {
        return;
    }
    trainer->stall_told = order->ticket;
    const rk_stream_id *line = &order->message.line;
    char sender[16] = "";
    rk_text_append(sender, sizeof sender, "%" PRIu32, line->from);
    rk_emit_own(engine->events, RK_WARN, "stalled",
                RK_FIELDS(RK_TEXT("ranks", sender), RK_NUMBER("call", order->position)),
                "Rank %s has not sent what rank %" PRIu32 " has long been waiting for in %s.",
                sender, line->to, rk_signature_describe(&order->call).text);
}

static reknit_status look(rk_engine *engine, rk_error *error) {
    size_t count;
    const rk_pending_fetch *wants = rk_transport_pending_fetches(engine->transport, &count);
    for (size_t i = 0; i < count; i++) {
        RK_TRY(check_want(engine, &wants[i], error));
    }
    for (uint32_t local = 0; local < engine->recovery.processes; local++) {
        tell_if_overdue(engine, &engine->trainers[local]);
        start_probe(engine, &engine->trainers[local]);
    }
    for (rk_probe probe; rk_transport_take_probe(engine->transport, &probe);) {
        RK_TRY(follow_probe(engine, &probe, error));
    }
    return REKNIT_OK;
}

void rk_deadlock_check(rk_engine *engine) {
    rk_error error;
    reknit_status status = rk_dispatch_carries_messages(engine) ? look(engine, &error) : REKNIT_OK;
    if (status != REKNIT_OK) {
        rk_engine_fail(engine, status, &error);
    }
}

int64_t rk_deadlock_timeout(const rk_engine *engine, int64_t timeout_ms) {
    for (uint32_t local = 0; local < engine->recovery.processes; local++) {
        const rk_local_rank *trainer = &engine->trainers[local];
        const rk_session *session = trainer->session;
        if ((session && session->has_request && rk_request_uses_messages(&session->request)) ||
            (session && rk_message_call_keeps_back(&trainer->exchange, session)) ||
            trainer->relays.holding_back) {
            return rk_shorten_timeout(timeout_ms, LOOK_EVERY_MS);
        }
    }
    return timeout_ms;
}
