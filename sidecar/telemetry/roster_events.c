#include "telemetry/roster_events.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/text.h"
#include "telemetry/slot_events.h"
#include "telemetry/stats.h"

static void emit_formation(rk_events *events, uint64_t own, const rk_roster *roster) {
    uint32_t active = roster->epoch == 1 ? rk_roster_seated(roster) : roster->slot_count;
    rk_emit(events, RK_INFO, "ring_formed",
            RK_FIELDS(RK_NUMBER("workers", roster->slot_count), RK_NUMBER("active", active),
                      RK_NUMBER("epoch", roster->epoch),
                      RK_NUMBER("slot", rk_roster_find(roster, own)),
                      RK_TEXT("leader", roster->leader.pod)),
            "The ring has formed with %" PRIu32 " worker%s.", active, active == 1 ? "" : "s");
}

static void emit_generation(rk_events *events, const rk_roster *roster) {
    const rk_rollback *rollback = &roster->rollback;
    uint64_t step = rollback->to.step;
    if (rk_rollback_starts_over(rollback)) {
        rk_emit(events, RK_WARN, "rolled_back",
                RK_FIELDS(RK_NUMBER("step", step), RK_TEXT("from", "script"),
                          RK_NUMBER("generation", rollback->generation),
                          RK_NUMBER("epoch", rollback->epoch)),
                "Every trainer starts again, from the script's own files, because %s.",
                roster->reason);
    } else if (rollback->epoch > 1) {
        const char *from = rollback->from_disk ? "disk" : "memory";
        rk_stats_count(rollback->from_disk ? RK_RECOVERY_ROLLBACK_DISK
                                           : RK_RECOVERY_ROLLBACK_MEMORY);
        rk_emit(events, RK_WARN, "rolled_back",
                RK_FIELDS(RK_NUMBER("step", step), RK_TEXT("from", from),
                          RK_NUMBER("generation", rollback->generation),
                          RK_NUMBER("epoch", rollback->epoch)),
                "Every trainer starts again at step %" PRIu64 ", from %s%s, because %s.", step,
                from, rollback->new_setup ? ", and runs its set-up afresh" : "", roster->reason);
    } else if (rollback->from_disk) {
        rk_emit(events, RK_INFO, "resumed_from_disk", RK_FIELDS(RK_NUMBER("step", step)),
                "The job begins at step %" PRIu64 ", which an earlier one left in checkpoint-dir.",
                step);
    }
}

static void emit_epoch(rk_events *events, const rk_view *before, const rk_roster *roster) {
    if (before->roster.epoch == 0) {
        emit_formation(events, before->incarnation, roster);
    }
    rk_emit_slot_events(events, before, roster);
    if (roster->rollback.generation != before->roster.rollback.generation) {
        emit_generation(events, roster);
    }
}

/* Several sources may give notice of one pod's end. Only the first notice is reported, and the
 * first that has a deadline. */
static void emit_notice(rk_events *events, const rk_notice *before, const rk_view *view) {
    const rk_notice *notice = &view->notice;
    int seat = rk_roster_find(&view->roster, view->incarnation);
    int slot = seat < (int)view->roster.slot_count ? seat : RK_NO_SLOT;
    if (!rk_notice_given(notice) && rk_notice_given(before)) {
        rk_emit_own(events, RK_INFO, "notice_withdrawn",
                    RK_FIELDS(RK_TEXT("source", before->source), RK_NUMBER("slot", slot)),
                    "The notice from %s no longer stands.", before->source);
    } else if (notice->deadline_ms != 0 && before->deadline_ms == 0) {
        int64_t left = RK_MAX(notice->deadline_ms - rk_now_ms(), 0);
        rk_emit_own(events, RK_WARN, "preemption_notice",
                    RK_FIELDS(RK_TEXT("source", notice->source), RK_NUMBER("deadline_ms", left),
                              RK_NUMBER("slot", slot)),
                    "This pod is to end within %s, by a notice from %s.",
                    rk_text_duration((left + 500) / 1000 * 1000).text, notice->source);
    } else if (rk_notice_given(notice) && !rk_notice_given(before)) {
        rk_emit_own(events, RK_WARN, "preemption_notice",
                    RK_FIELDS(RK_TEXT("source", notice->source), RK_NUMBER("deadline_ms", -1),
                              RK_NUMBER("slot", slot)),
                    "This pod may soon end, by a notice from %s that names no time.",
                    notice->source);
    }
}

/* A late heartbeat takes a stall out of the leader's hints for a moment. When it comes back, it
 * must not be reported again. */
static void emit_stall(rk_events *events, const rk_leader_hints *hints, uint32_t processes) {
    static rk_leader_hints emitted;
    uint32_t count =
        rk_slot_set_count(&hints->stalled) * (uint32_t)__builtin_popcountll(hints->stalled_locals);
    if (count == 0 ||
        (hints->epoch == emitted.epoch && hints->stalled_call == emitted.stalled_call &&
         rk_slot_set_equal(&hints->stalled, &emitted.stalled))) {
        return;
    }
    emitted = *hints;
    rk_slot_set_text ranks =
        rk_slot_set_describe_ranks(&hints->stalled, processes, hints->stalled_locals);
    rk_emit(events, RK_WARN, "stalled",
            RK_FIELDS(RK_TEXT("ranks", ranks.text), RK_NUMBER("call", hints->stalled_call)),
            "%s %s %s not reached call %" PRIu64 ", in which the others have long been waiting.",
            count == 1 ? "Rank" : "Ranks", ranks.text, count == 1 ? "has" : "have",
            hints->stalled_call);
}

static void emit_wait(rk_events *events, rk_slot_set before, const rk_view *view) {
    rk_error sentence;
    if (rk_view_tell_wait(view, &before, &sentence)) {
        rk_emit(events, RK_INFO, "waiting_for_workers",
                RK_FIELDS(RK_TEXT("slots", rk_slot_set_describe(&before, 1).text)), "%s",
                sentence.text);
    }
}

static void emit_crash_loop(rk_events *events, const rk_setbacks *before,
                            const rk_setbacks *after) {
    if (after->crash_loops > 0 &&
        (after->crash_loops > before->crash_loops || after->call != before->call)) {
        rk_emit(events, RK_WARN, "crash_loop",
                RK_FIELDS(RK_TEXT("peer", after->crashed.pod), RK_NUMBER("call", after->call)),
                "%s. A spare, a new container or a new pod tries next.", after->reason);
    }
}

static void emit_end(rk_events *events, const rk_view *before, const rk_view *after) {
    const rk_roster *roster = &after->roster;
    const rk_field *totals =
        RK_FIELDS(RK_NUMBER("step", roster->step), RK_NUMBER("recoveries", roster->recoveries),
                  RK_NUMBER("epoch", roster->epoch));
    if (roster->phase == RK_PHASE_FINISHED && before->roster.phase != RK_PHASE_FINISHED &&
        roster->failure == REKNIT_OK) {
        rk_emit(events, RK_INFO, "job_finished", totals, "The job has finished.");
    }
    if (before->roster.phase == RK_PHASE_FINISHED && roster->failure != before->roster.failure) {
        rk_emit_own(events, RK_ERROR, "job_failed", totals, "The job has failed: %s.",
                    roster->reason);
    }
    /* A spare whose set-up for a slot fails is dismissed with a failure that is not the job's. */
    bool is_own = after->incarnation != before->incarnation && roster->phase != RK_PHASE_FAILED;
    if (after->failure != REKNIT_OK && before->failure == REKNIT_OK && !is_own) {
        rk_emit(events, RK_ERROR, "job_failed", totals, "The job has failed: %s.", after->reason);
    }
}

void rk_emit_roster_events(rk_events *events, const rk_view *before, const rk_view *after,
                           uint32_t processes) {
    const rk_roster *roster = &after->roster;
    rk_events_set_leading(events, roster->leader.incarnation == after->incarnation);
    /* The first roster that a member reads in a running job may name a leader that is long dead. */
    if (roster->leader.incarnation != before->roster.leader.incarnation &&
        roster->leader.incarnation != 0 && (before->roster.revision > 0 || roster->epoch == 0)) {
        rk_log(RK_INFO, "leader_changed",
               RK_FIELDS(RK_TEXT("leader", roster->leader.pod), RK_NUMBER("epoch", roster->epoch)),
               "%s leads the job.", roster->leader.pod);
    }
    if (!rk_roster_ended(roster)) {
        emit_notice(events, &before->notice, after);
    }
    /* The first roster that a member reads is no change. */
    if (before->roster.revision > 0 &&
        (roster->epoch != before->roster.epoch || roster->amendment != before->roster.amendment)) {
        emit_epoch(events, before, roster);
    }
    if (before->roster.revision > 0 && !rk_roster_ended(roster)) {
        emit_crash_loop(events, &before->roster.setbacks, &roster->setbacks);
    }
    emit_wait(events, before->hints.awaited, after);
    emit_stall(events, &after->hints, processes);
    emit_end(events, before, after);
}
