/* A message will never be sent in two cases.
 *
 * Either its sender waits in a call of the world's, which its own sidecar can see, or some ranks
 * wait for each other's messages in a circle. To find a circle, a rank that is stuck sends a probe
 * to the one that it waits for, who passes it on if it is stuck too. One that comes back proves it.
 */
#include "engine/deadlock.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/text.h"

enum {
    CHECK_EVERY_MS = 200,
    PROBE_EVERY_MS = 500
};

/* All that it sends before its first call is complete has been logged. */
static bool sends_no_more(const rk_local_rank *trainer) {
    const rk_session *session = trainer->session;
    if (!session || !session->has_request) {
        return false;
    }
    rk_request last;
    rk_error ignored;
    return rk_call_ends_segment(session->request.signature.kind) ||
           (trainer->message_call.sent_calls == session->published &&
            !rk_message_call_defers_later_calls(&trainer->message_call, session) &&
            session->published > session->completed &&
            rk_session_read(session, session->published - 1, &last, &ignored) == REKNIT_OK &&
            last.blocking);
}

static const rk_local_rank *sender_of(const rk_local_ranks *ranks,
                                      const rk_pending_fetch *pending) {
    RK_ASSERT(ranks->recovery->processes > 0);
    return &ranks->all[pending->message.stream.from % ranks->recovery->processes];
}

static reknit_status never_sent(const rk_local_ranks *ranks, const rk_pending_fetch *pending,
                                const char *senders_call, const char *more, rk_error *error) {
    rk_error_set(error,
                 "the ranks disagree: rank %" PRIu32 " called %s, and rank %" PRIu32
                 " called %s without sending what that waits for%s",
                 pending->message.stream.to, rk_signature_describe(&pending->call).text,
                 pending->message.stream.from, senders_call, more);
    return pending->message.segment == 0
               ? rk_local_ranks_fail_in_setup(ranks, REKNIT_MISMATCH, error)
               : REKNIT_MISMATCH;
}

/* The sender waits in a call of the world's, which the receiver can join only after it has had the
 * message. */
static bool blocks_receiver(const rk_local_ranks *ranks, const rk_session *sender,
                            const rk_pending_fetch *pending) {
    const rk_request *request = &sender->request;
    const rk_cursor *cursor = sender->cursor;
    uint64_t segment = cursor->loaded ? rk_journal_segment(ranks->journal) : 0;
    return sends_no_more(sender_of(ranks, pending)) && rk_request_is_worlds(request) &&
           !sender->past_barrier && pending->message.segment == segment &&
           cursor->position == ranks->recovery->held.done && pending->position <= cursor->position;
}

static reknit_status check_pending(const rk_local_ranks *ranks, const rk_pending_fetch *pending,
                                   rk_error *error) {
    const rk_stream_id *stream = &pending->message.stream;
    const rk_session *sender = sender_of(ranks, pending)->session;
    /* A relay always has a fetch open, and an understudy's mistake is not the job's. */
    if (!sender || stream->channel == RK_RELAY_CHANNEL ||
        pending->seat >= ranks->recovery->workers) {
        return REKNIT_OK;
    }
    bool past_setup = pending->message.segment == 0 && sender->cursor->loaded;
    if (!past_setup && !blocks_receiver(ranks, sender, pending)) {
        return REKNIT_OK;
    }
    return never_sent(ranks, pending,
                      past_setup ? "load_checkpoint()"
                                 : rk_signature_describe(&sender->request.signature).text,
                      "", error);
}

/* The fetch without which it can do nothing more, or NULL. */
static const rk_fetch *stuck_on(const rk_local_rank *trainer) {
    return sends_no_more(trainer) ? rk_nccl_group_call_awaited(&trainer->group_call) : NULL;
}

static void pass_probe(const rk_local_ranks *ranks, rk_probe probe, const rk_fetch *fetch) {
    probe.pending.message = fetch->message;
    probe.pending.call = fetch->call;
    probe.hops++;
    rk_transport_probe(ranks->messages.transport, &probe);
}

static void start_probe(rk_deadlock_detector *detector, const rk_local_rank *trainer) {
    const rk_local_ranks *ranks = detector->ranks;
    const rk_fetch *fetch = stuck_on(trainer);
    int64_t since =
        RK_MAX(trainer->message_call.fetching_since, detector->probed_at[trainer->local]);
    if (fetch && ranks->recovery->role == RK_ROLE_ACTIVE && rk_now_ms() - since >= PROBE_EVERY_MS) {
        detector->probed_at[trainer->local] = rk_now_ms();
        pass_probe(ranks, (rk_probe){.pending.id = fetch->id, .origin = trainer->session->rank},
                   fetch);
    }
}

/* Its vote is then on its way, which a probe can overtake by passing through a third member. */
static bool votes_on(const rk_local_rank *trainer, const rk_message_id *message) {
    const rk_fetch *awaited = &trainer->group_call.awaited;
    return awaited->state == RK_FETCH_OPEN && awaited->message.segment == message->segment &&
           awaited->message.stream.channel == message->stream.channel &&
           awaited->message.number == message->number;
}

/* Only that of a circle's highest rank needs to go round. */
static reknit_status follow_probe(const rk_local_ranks *ranks, const rk_probe *probe,
                                  rk_error *error) {
    uint32_t rank = probe->pending.message.stream.from;
    const rk_local_rank *sender = sender_of(ranks, &probe->pending);
    const rk_fetch *fetch = votes_on(sender, &probe->pending.message) ? NULL : stuck_on(sender);
    if (fetch && rank == probe->origin && fetch->id == probe->pending.id) {
        return never_sent(ranks, &probe->pending, rk_signature_describe(&fetch->call).text,
                          ", so they wait for each other in a circle", error);
    }
    if (fetch && rank < probe->origin && probe->hops <= probe->origin) {
        pass_probe(ranks, *probe, fetch);
    }
    return REKNIT_OK;
}

static void log_if_overdue(rk_deadlock_detector *detector, const rk_local_rank *trainer) {
    const rk_local_ranks *ranks = detector->ranks;
    const rk_fetch *fetch = rk_nccl_group_call_awaited(&trainer->group_call);
    int64_t since = RK_MAX(trainer->message_call.fetching_since, detector->pause->synced_at);
    if (!fetch || fetch->id == detector->logged_stall[trainer->local] ||
        rk_now_ms() - since < RK_STALL_TIMEOUTS * ranks->settings->heartbeat_timeout_ms) {
        return;
    }
    detector->logged_stall[trainer->local] = fetch->id;
    const rk_stream_id *stream = &fetch->message.stream;
    char sender[16] = "";
    rk_text_append(sender, sizeof sender, "%" PRIu32, stream->from);
    rk_emit_own(detector->events, RK_WARN, "stalled",
                RK_FIELDS(RK_TEXT("ranks", sender), RK_NUMBER("call", fetch->position)),
                "Rank %s has not sent what rank %" PRIu32 " has long been waiting for in %s.",
                sender, stream->to, rk_signature_describe(&fetch->call).text);
}

reknit_status rk_deadlock_check(rk_deadlock_detector *detector, rk_error *error) {
    const rk_local_ranks *ranks = detector->ranks;
    size_t count;
    const rk_pending_fetch *all = rk_transport_pending_fetches(ranks->messages.transport, &count);
    for (size_t i = 0; i < count; i++) {
        RK_TRY(rk_nccl_world_call_check_fetch(&ranks->nccl, &all[i], error));
        RK_TRY(check_pending(ranks, &all[i], error));
    }
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        log_if_overdue(detector, &ranks->all[local]);
        start_probe(detector, &ranks->all[local]);
    }
    for (rk_probe probe; rk_transport_take_probe(ranks->messages.transport, &probe);) {
        RK_TRY(follow_probe(ranks, &probe, error));
    }
    return REKNIT_OK;
}

int64_t rk_deadlock_timeout(const rk_local_ranks *ranks, int64_t timeout_ms) {
    for (uint32_t local = 0; local < ranks->recovery->processes; local++) {
        const rk_local_rank *trainer = &ranks->all[local];
        const rk_session *session = trainer->session;
        if ((session && session->has_request && rk_request_uses_messages(&session->request)) ||
            (session && rk_message_call_defers_later_calls(&trainer->message_call, session)) ||
            trainer->relays.throttled) {
            return rk_shorten_timeout(timeout_ms, CHECK_EVERY_MS);
        }
    }
    return timeout_ms;
}
