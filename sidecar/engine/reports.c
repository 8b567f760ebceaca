#include "engine/reports.h"

#include <stdlib.h>

#include "base/text.h"

/* Once for the job, by its first rank 0, and again if the script turns out to need restarts. */
static void announce_level(const rk_requests *requests, const rk_local_rank *trainer,
                           const char *reason) {
    rk_local_ranks *ranks = requests->ranks;
    if (ranks->restart_announced || (ranks->replay_announced && !ranks->own_backend) ||
        trainer->session->rank != 0 ||
        ranks->view->roster.slots[ranks->recovery->seat].since_epoch > 1) {
        return;
    }
    ranks->restart_announced = ranks->own_backend;
    ranks->replay_announced = !ranks->own_backend;
    if (ranks->own_backend) {
        rk_emit_own(requests->events, RK_WARN, "protection", RK_FIELDS(RK_TEXT("mode", "restart")),
                    "After a loss all ranks restart, and Reknit keeps none of their state: %s.",
                    reason);
    } else {
        rk_emit_own(requests->events, RK_INFO, "protection", RK_FIELDS(RK_TEXT("mode", "replay")),
                    "After a loss only the lost ranks restart, and they replay their calls: %s.",
                    reason);
    }
}

static void log_restart(const rk_local_rank *trainer, bool warm) {
    rk_log(RK_INFO, "trainer_restarted",
           RK_FIELDS(RK_NUMBER("local_rank", trainer->local),
                     RK_TEXT("start", warm ? "warm" : "cold")),
           "This worker's trainer has restarted %s.",
           warm ? "with its imports done" : "from its command");
}

static reknit_status act_on(const rk_requests *requests, rk_local_rank *trainer, uint64_t kind,
                            rk_error *text) {
    rk_local_ranks *ranks = requests->ranks;
    if (kind == RK_REPORT_WARM_RESTART || kind == RK_REPORT_COLD_RESTART) {
        log_restart(trainer, kind == RK_REPORT_WARM_RESTART);
        return REKNIT_OK;
    }
    if (kind == RK_REPORT_EXIT_CODE) {
        trainer->exit_code = (uint8_t)strtoul(text->text, NULL, 10);
        return REKNIT_OK;
    }
    /* So a request to restart that comes after the restart does nothing. */
    if (!trainer->session) {
        return RK_FAIL(text, REKNIT_RESTART, "this trainer has lost its place in the job");
    }
    switch (kind) {
    case RK_REPORT_ON_REKNIT:
    case RK_REPORT_OWN_BACKEND:
        ranks->own_backend = requests->drain->at_once = kind == RK_REPORT_OWN_BACKEND;
        ranks->recovery->status.may_start_over |= ranks->own_backend;
        announce_level(requests, trainer, text->text);
        const rk_identity *self = &ranks->view->roster.slots[ranks->recovery->seat].member;
        rk_error_set(text, "%s %s", self->host, self->pod_uid);
        return REKNIT_OK;
    case RK_REPORT_UNCHANGED_SCRIPT:
        ranks->recovery->status.may_start_over = true;
        return REKNIT_OK;
    case RK_REPORT_RESTART_ALL:
        rk_local_ranks_fail(ranks, REKNIT_RESTART, text);
        return REKNIT_OK;
    case RK_REPORT_SCRIPT_ENDS:
        /* Many scripts exit 0 on SIGTERM. */
        if (rk_drain_is_due(requests->drain)) {
            return RK_FAIL(text, REKNIT_RESTART, "this trainer was asked to stop");
        }
        trainer->script_ended = true;
        return REKNIT_OK;
    default:
        return RK_FAIL(text, REKNIT_INVALID, "the report is of no known kind");
    }
}

void rk_report_answer(const rk_requests *requests, rk_local_rank *trainer, rk_packet *packet) {
    rk_error text;
    rk_error_set(&text, "%s", packet->text);
    rk_text_mend(text.text);
    packet->status = act_on(requests, trainer, packet->value, &text);
    rk_text_copy(packet->text, sizeof packet->text, text.text);
}
