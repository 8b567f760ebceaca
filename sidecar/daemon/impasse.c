/* Waits for a message that will not come. */
#include <inttypes.h>

#include "base/clock.h"
#include "base/text.h"
#include "daemon/engine.h"

enum {
    STALL_TIMEOUTS = 6,
    LOOK_EVERY_MS = 200
};

/* The sender waits in a call of the world's, which the receiver can join only after it has had the
 * message. */
static bool blocks_receiver(const rk_engine *engine, const rk_life *sender, const rk_want *want) {
    const rk_request *request = &sender->request;
    const rk_cursor *cursor = rk_life_cursor(sender, &engine->journal);
    uint64_t stretch = cursor->loaded ? rk_journal_stretch(&engine->journal) : 0;
    bool sends_no_more = request->blocking || rk_call_is_boundary(request->signature.kind);
    return sender->has_request && rk_request_is_worlds(request) && !sender->past_barrier &&
           sends_no_more && want->message.stretch == stretch &&
           cursor->position == engine->ledger.held.done && want->position <= cursor->position;
}

static reknit_status check_want(const rk_engine *engine, const rk_want *want, rk_error *error) {
    const rk_line_id *line = &want->message.line;
    const rk_life *sender = engine->trainers[line->from % engine->ledger.processes].life;
    /* A stream always has an order open, and an understudy's mistake is not the job's. */
    if (!sender || line->channel == RK_STREAM_CHANNEL || want->seat >= engine->ledger.workers) {
        return REKNIT_OK;
    }
    bool past_setup =
        want->message.stretch == 0 && rk_life_cursor(sender, &engine->journal)->loaded;
    if (!past_setup && !blocks_receiver(engine, sender, want)) {
        return REKNIT_OK;
    }
    return RK_FAIL(error, REKNIT_MISMATCH,
                   "the ranks disagree: rank %" PRIu32 " called %s, and rank %" PRIu32
                   " called %s without sending what that waits for",
                   line->to, rk_signature_describe(&want->call).text, line->from,
                   past_setup ? "load_checkpoint()"
                              : rk_signature_describe(&sender->request.signature).text);
}

static void tell_if_overdue(const rk_engine *engine, rk_trainer *trainer) {
    const rk_order *order = rk_exchange_awaited(&trainer->exchange);
    int64_t since = RK_MAX(trainer->exchange.ordered_at, engine->pause.synced_at);
    if (!order || order->ticket == trainer->stall_told ||
        rk_now_ms() - since < STALL_TIMEOUTS * engine->settings->heartbeat_timeout_ms) {
        return;
    }
    trainer->stall_told = order->ticket;
    const rk_line_id *line = &order->message.line;
    char sender[16] = "";
    rk_text_append(sender, sizeof sender, "%" PRIu32, line->from);
    rk_announce_own(engine->herald, RK_WARN, "stalled",
                    RK_FIELDS(RK_TEXT("ranks", sender), RK_NUMBER("call", order->position)),
                    "Rank %s has not sent what rank %" PRIu32 " has long been waiting for in %s.",
                    sender, line->to, rk_signature_describe(&order->call).text);
}

void rk_impasse_look(rk_engine *engine) {
    if (!rk_serve_carries_messages(engine)) {
        return;
    }
    size_t count;
    const rk_want *wants = rk_post_wants(engine->post, &count);
    for (size_t i = 0; i < count; i++) {
        rk_error error;
        reknit_status status = check_want(engine, &wants[i], &error);
        if (status != REKNIT_OK) {
            rk_engine_fail(engine, status, &error);
            return;
        }
    }
    for (uint32_t local = 0; local < engine->ledger.processes; local++) {
        tell_if_overdue(engine, &engine->trainers[local]);
    }
}

int64_t rk_impasse_timeout(const rk_engine *engine, int64_t timeout_ms) {
    for (uint32_t local = 0; local < engine->ledger.processes; local++) {
        const rk_life *life = engine->trainers[local].life;
        if (life && life->has_request && rk_request_uses_messages(&life->request)) {
            return timeout_ms < 0 ? LOOK_EVERY_MS : RK_MIN(timeout_ms, LOOK_EVERY_MS);
        }
    }
    return timeout_ms;
}
