/* Notices that come by the socket, and when a pod that has had one may end. */
#include "base/clock.h"
#include "base/text.h"
#include "engine/engine.h"

/* Longer than any real grace period. */
#define LONGEST_NOTICE_MS ((uint64_t)7 * 24 * 3600 * 1000)

static bool job_is_over(const rk_engine *engine) {
    return rk_roster_ended(&engine->view.roster) || engine->view.failure != REKNIT_OK;
}

bool rk_drain_may_go(rk_engine *engine) {
    rk_role role = engine->recovery.role;
    /* A member with no trainer would never reach the checkpoint that it is waiting for. */
    bool needed =
        role == RK_ROLE_RETIRING || (role == RK_ROLE_ACTIVE && engine->recovery.status.has_trainer);
    if (needed && !job_is_over(engine)) {
        return false;
    }
    rk_checkpoint_writer_hurry(engine->checkpoint_writer);
    return rk_checkpoint_writer_collect(engine->checkpoint_writer);
}

bool rk_drain_is_due(const rk_engine *engine) {
    return engine->view.notice.deadline_ms != 0 || engine->drain.notice.deadline_ms > rk_now_ms();
}

static void post(rk_engine *engine, const rk_notice *notice) {
    engine->drain.notice = *notice;
    rk_mailbox_post_notice(engine->mailbox, RK_NOTICE_FROM_POD, notice);
}

void rk_drain_begin(rk_engine *engine, const rk_packet *packet) {
    const rk_notice *earlier = &engine->drain.notice;
    int64_t now = rk_now_ms();
    rk_notice notice = {.deadline_ms = now + (int64_t)RK_MIN(packet->value, LONGEST_NOTICE_MS)};
    rk_text_copy(notice.source, sizeof notice.source, packet->text[0] ? packet->text : "unknown");
    rk_text_mend(notice.source);
    /* The SIGTERM that follows a hook brings no more time. */
    if (earlier->deadline_ms + RK_NOTICE_LAPSE_MS > now) {
        notice = *rk_notice_sooner(earlier, &notice);
    }
    post(engine, &notice);
}

bool rk_drain_answer(rk_engine *engine) {
    bool go = rk_drain_may_go(engine) || rk_now_ms() >= engine->drain.notice.deadline_ms;
    engine->drain.let_go |= go;
    return go;
}

void rk_drain_on_trainer_join(rk_engine *engine) {
    if (engine->drain.let_go) {
        engine->drain.let_go = false;
        post(engine, &(rk_notice){0});
    }
}
