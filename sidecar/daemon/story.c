#include "daemon/story.h"

#include <inttypes.h>

/* Of one kind and one change, so that a mass loss is not a burst of API writes. All are logged. */
enum {
    MOST_RECORDED = 3
};

static const char *const loss_sentences[RK_LOSSES] = {
    [RK_LOSS_NONE] = "it left",
    [RK_LOSS_CLOSED] = "its connection closed",
    [RK_LOSS_SILENT] = "its heartbeats stopped",
    [RK_LOSS_POD_GONE] = "its pod is gone",
    [RK_LOSS_RESTARTED] = "its sidecar started again",
    [RK_LOSS_LINK] = "its data links kept failing",
};

static void tell_losses(rk_herald *herald, const rk_view *before, const rk_roster *roster) {
    uint32_t told = 0;
    for (uint32_t slot = 0; slot < before->roster.slot_count; slot++) {
        const rk_identity *lost = &before->roster.slots[slot].member;
        if (lost->incarnation == 0 || lost->incarnation == roster->slots[slot].member.incarnation) {
            continue;
        }
        rk_loss loss = roster->slots[slot].last_loss;
        const rk_field *fields =
            RK_FIELDS(RK_NUMBER("slot", slot), RK_TEXT("peer", lost->pod),
                      RK_TEXT("cause", rk_loss_name(loss)), RK_NUMBER("epoch", roster->epoch));
        if (lost->incarnation == before->incarnation) {
            rk_log(RK_WARN, "evicted", fields,
                   "The ring gave this worker up, as %s. Its trainer must start again.",
                   loss_sentences[loss]);
        } else {
            rk_announce(told++ < MOST_RECORDED ? herald : NULL, RK_WARN, "peer_lost", fields,
                        "Slot %" PRIu32 " lost %s: %s.", slot, lost->pod, loss_sentences[loss]);
        }
    }
}

static void tell_admissions(rk_herald *herald, const rk_roster *before, const rk_roster *roster) {
    uint32_t told = 0;
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        const rk_identity *member = &roster->slots[slot].member;
        if (member->incarnation != 0 &&
            roster->slots[slot].since_epoch > RK_MAX(before->epoch, 1)) {
            rk_announce(told++ < MOST_RECORDED ? herald : NULL, RK_INFO, "peer_admitted",
                        RK_FIELDS(RK_NUMBER("slot", slot), RK_TEXT("peer", member->pod),
                                  RK_TEXT("node", member->node), RK_NUMBER("epoch", roster->epoch)),
                        "%s takes slot %" PRIu32 ", and catches up from its peers.", member->pod,
                        slot);
        }
    }
}

static void tell_epoch(rk_herald *herald, const rk_view *before, const rk_roster *roster) {
    if (before->roster.epoch == 0) {
        rk_announce(herald, RK_INFO, "ring_formed",
                    RK_FIELDS(RK_NUMBER("workers", roster->slot_count),
                              RK_NUMBER("epoch", roster->epoch),
                              RK_NUMBER("slot", rk_roster_find(roster, before->incarnation)),
                              RK_TEXT("leader", roster->leader.pod)),
                    "The ring has formed with %" PRIu32 " worker%s.", roster->slot_count,
                    roster->slot_count == 1 ? "" : "s");
    }
    tell_losses(herald, before, roster);
    if (before->roster.phase == RK_PHASE_RUNNING) {
        uint32_t missing = 0;
        for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
            missing += roster->slots[slot].member.incarnation !=
                       before->roster.slots[slot].member.incarnation;
        }
        rk_announce(herald, RK_WARN, "ring_paused",
                    RK_FIELDS(RK_NUMBER("missing", missing), RK_NUMBER("epoch", roster->epoch)),
                    missing > 0 ? "The ring is paused. The others wait inside their current call."
                                : "The ring is paused while its data links are made again.");
    }
    tell_admissions(herald, &before->roster, roster);
}

void rk_story_tell(rk_herald *herald, const rk_view *before, const rk_view *after) {
    const rk_roster *roster = &after->roster;
    rk_herald_set_leading(herald, roster->leader.incarnation == after->incarnation);
    /* The leader that a latecomer reads of may be long dead. */
    if (roster->leader.incarnation != before->roster.leader.incarnation &&
        (before->roster.revision > 0 || roster->epoch == 0)) {
        rk_log(RK_INFO, "leader_changed",
               RK_FIELDS(RK_TEXT("leader", roster->leader.pod), RK_NUMBER("epoch", roster->epoch)),
               "%s leads the job.", roster->leader.pod);
    }
    /* A latecomer's first roster is no news. */
    if (before->roster.revision > 0 && roster->epoch != before->roster.epoch) {
        tell_epoch(herald, before, roster);
    }
    const rk_field *totals =
        RK_FIELDS(RK_NUMBER("step", roster->step), RK_NUMBER("recoveries", roster->recoveries),
                  RK_NUMBER("epoch", roster->epoch));
    if (roster->phase == RK_PHASE_FINISHED && before->roster.phase != RK_PHASE_FINISHED) {
        rk_announce(herald, RK_INFO, "job_finished", totals, "The job has finished.");
    }
    if (after->failure != REKNIT_OK && before->failure == REKNIT_OK) {
        rk_announce(herald, RK_ERROR, "job_failed", totals, "The job has failed: %s.",
                    after->reason);
    }
}
