#include "engine/drain.h"

#include <string.h>

#include "base/clock.h"
#include "base/text.h"

/* Longer than any real grace period. */
#define LONGEST_NOTICE_MS ((uint64_t)7 * 24 * 3600 * 1000)

/* A notice from a hook or a signal is never withdrawn, so it lapses this long after its deadline.
 */
enum {
    LAPSE_MS = 30000
};

static bool job_is_over(const rk_drain *drain) {
    const rk_view *view = drain->view;
    bool rescuing = rk_recovery_rescue_is_due(drain->recovery) || drain->images->holds_trainers;
    return rk_roster_ended(&view->roster) || view->failure != REKNIT_OK ||
           (view->hints.all_may_leave && !rescuing);
}

bool rk_drain_may_go(rk_drain *drain) {
    if (!rk_recovery_may_leave(drain->recovery) && !job_is_over(drain)) {
        return false;
    }
    rk_checkpoint_writer_hurry(drain->checkpoint_writer);
    return rk_checkpoint_writer_collect(drain->checkpoint_writer);
}

bool rk_drain_is_due(const rk_drain *drain) {
    return drain->view->notice.deadline_ms != 0 || drain->notice.deadline_ms > rk_now_ms();
}

bool rk_drain_expects_sigterm(const rk_drain *drain) {
    return strcmp(drain->view->notice.source, RK_NOTICE_DELETION) == 0 ||
           strcmp(drain->notice.source, RK_NOTICE_HOOK) == 0;
}

static void post(rk_drain *drain, rk_notice notice, rk_notice planned) {
    drain->notice = notice;
    drain->planned = planned;
    rk_mailbox_post_notice(drain->mailbox, RK_NOTICE_FROM_POD, &planned,
                           notice.deadline_ms + LAPSE_MS);
}

void rk_drain_begin(rk_drain *drain, const rk_packet *packet) {
    const rk_notice *earlier = &drain->notice;
    int64_t now = rk_now_ms();
    rk_notice notice = {.deadline_ms = now + (int64_t)RK_MIN(packet->value, LONGEST_NOTICE_MS)};
    rk_text_copy(notice.source, sizeof notice.source, packet->text[0] ? packet->text : "unknown");
    rk_text_mend(notice.source);
    /* A node that shuts down cuts the grace period short, and the hook cannot learn that. */
    rk_notice planned = notice;
    if (drain->in_cluster) {
        planned.deadline_ms = RK_MIN(notice.deadline_ms, now + RK_PLANNED_NOTICE_MS);
    }
    /* The SIGTERM that follows a hook brings no more time. */
    if (earlier->deadline_ms + LAPSE_MS > now) {
        notice = *rk_notice_sooner(earlier, &notice);
        planned = *rk_notice_sooner(&drain->planned, &planned);
    }
    post(drain, notice, planned);
}

bool rk_drain_answer(rk_drain *drain) {
    bool go = drain->at_once || rk_drain_may_go(drain) || rk_now_ms() >= drain->notice.deadline_ms;
    drain->let_go |= go;
    return go;
}

void rk_drain_on_trainer_join(rk_drain *drain) {
    if (drain->let_go) {
        drain->let_go = false;
        post(drain, (rk_notice){0}, (rk_notice){0});
    }
}
