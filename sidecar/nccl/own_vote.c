#include "nccl/own_vote.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/text.h"
#include "shm/checksum.h"

_Static_assert((int)RK_VOTE_ID_SIZE == RK_NCCL_ID_SIZE, "a vote carries a communicator's id");

static bool read_resident(const rk_session *session, uint32_t ahead, rk_signature *signature) {
    uint64_t call = session->completed + ahead;
    rk_request request;
    rk_error unneeded; /* it is found again when the call's turn comes */
    if (!rk_session_has_published(session, call) ||
        rk_session_read(session, call, &request, &unneeded) != REKNIT_OK || !request.resident) {
        return false;
    }
    *signature = request.signature;
    return true;
}

static uint32_t count_from_next(const rk_session *session, const _Atomic uint64_t *counter) {
    /* Acquire: pairs with the trainer's release, after which those calls are published. */
    uint64_t calls = atomic_load_explicit(counter, memory_order_acquire);
    return (uint32_t)RK_MIN(calls - RK_MIN(calls, session->completed), RK_QUEUE_SLOTS);
}

static rk_nccl_report report_resident(const rk_nccl_command_state *command, rk_session *session,
                                      rk_journal *journal) {
    const rk_nccl_control *control = &session->queue->nccl_control;
    /* Acquire: pairs with the trainer's release, after which the counts are of this attempt. */
    if (atomic_load_explicit(&control->running, memory_order_acquire) != command->serial) {
        return (rk_nccl_report){0};
    }
    uint32_t finished = count_from_next(session, &control->finished);
    rk_nccl_report report = {.awaited = count_from_next(session, &control->awaited)};
    rk_session_poll(session, journal);
    rk_signature signature;
    while (report.finished < finished && read_resident(session, report.finished, &signature)) {
        report.finished++;
    }
    return report;
}

/* Copies the signatures out, as the trainer may die before the vote is counted. Gives their hash.
 */
static uint64_t list_resident(const rk_session *session, uint32_t count, rk_signature *signatures) {
    uint64_t hash = 0;
    for (uint32_t i = 0; i < count; i++) {
        rk_signature *each = &signatures[i];
        *each = session->request.signature;
        bool whole = read_resident(session, i, each); /* if not, the members' hashes differ */
        uint64_t words[] = {each->count, each->key, each->type, each->op, whole};
        hash = rk_checksum_bytes(hash, words, sizeof words);
    }
    return hash;
}

static void record_failure(rk_nccl_coordinator *coordinator, uint32_t rank, const char *reason) {
    rk_error_set(&coordinator->failure, "on rank %" PRIu32 ", %.*s", rank, RK_NCCL_REASON_SIZE - 1,
                 reason);
    rk_text_mend(coordinator->failure.text);
}

static uint64_t result_length(const rk_nccl_coordinator *coordinator) {
    return rk_nccl_result_length(&coordinator->signature, rk_coordinator_ranks(coordinator));
}

/* Keeps the first process's copy. */
static reknit_status keep_result(rk_nccl_coordinator *coordinator, const rk_session *session,
                                 rk_error *error) {
    rk_journal *journal = coordinator->set->journal;
    const rk_result_form *form = &coordinator->form;
    uint64_t length = result_length(coordinator);
    RK_TRY(rk_journal_alloc(journal, form->heading + length + form->trailer, &coordinator->result,
                            error));
    memcpy(rk_journal_bytes(journal, coordinator->result) + form->heading,
           session->input + session->request.local.offset, length);
    return REKNIT_OK;
}

static rk_nccl_report read_report(rk_nccl_coordinator *coordinator, uint32_t process, int64_t now) {
    const rk_nccl_voter *voter = &coordinator->voter;
    const rk_nccl_command_state *command = &coordinator->commands[process];
    rk_session *session = coordinator->sessions[process];
    if (!session || !command->serial) {
        return (rk_nccl_report){.lost = !session, .finished = 1, .awaited = 1};
    }
    const rk_nccl_control *control = &session->queue->nccl_control;
    bool answered = rk_nccl_command_has_answered(command, session);
    bool runs = voter->phase == RK_NCCL_RUNNING;
    rk_nccl_report report = runs && voter->resident
                                ? report_resident(command, session, coordinator->set->journal)
                                : (rk_nccl_report){.finished = answered, .awaited = 1};
    rk_error late;
    const char *failure = NULL;
    if (answered && control->failed) {
        failure = control->reason;
    } else if (report.finished == 0 && rk_nccl_vote_is_overdue(voter, now)) {
        rk_error_set(&late, "it did not end within %s", rk_text_duration(voter->patience_ms).text);
        failure = late.text;
    } else if (runs && !voter->resident && process == 0 &&
               session->request.local.length < result_length(coordinator)) {
        failure = "the trainer left no room for the result";
    }
    report.failed = failure != NULL;
    if (failure) {
        record_failure(coordinator, session->rank, failure);
    }
    return report;
}

static void offer_resident_calls(rk_nccl_coordinator *coordinator) {
    rk_nccl_voter *voter = &coordinator->voter;
    for (uint32_t process = 0; process < coordinator->processes; process++) {
        rk_nccl_vote_sign(voter, list_resident(coordinator->sessions[process], voter->offered,
                                               coordinator->offered));
    }
    rk_recovery_offer_calls(coordinator->set->recovery, voter->offered);
}

reknit_status rk_own_vote_fill(rk_nccl_coordinator *coordinator, bool *due, rk_error *error) {
    rk_nccl_voter *voter = &coordinator->voter;
    rk_nccl_vote *vote = &voter->vote;
    int64_t now = rk_now_ms();
    rk_nccl_report reports[RK_MAX_PROCESSES];
    for (uint32_t process = 0; process < coordinator->processes; process++) {
        reports[process] = read_report(coordinator, process, now);
    }
    *due = rk_nccl_vote_fill(voter, reports, coordinator->processes, now);
    vote->flags = coordinator->form.flags;
    if (!*due || vote->not_yet || vote->trainer_lost || vote->nccl_failed) {
        return REKNIT_OK;
    }
    const rk_session *first = coordinator->sessions[0];
    for (uint32_t process = 0; process < coordinator->processes; process++) {
        if (coordinator->sessions[process]->queue->nccl_control.lacks_nccl) {
            rk_slot_set_add(&vote->without_nccl, (uint32_t)coordinator->set->recovery->slot);
        }
    }
    if (voter->phase == RK_NCCL_MAKING_ID && coordinator->commands[0].serial) {
        memcpy(vote->id, first->queue->nccl_control.id, sizeof vote->id);
    } else if (voter->phase == RK_NCCL_RUNNING && voter->resident) {
        offer_resident_calls(coordinator);
    } else if (voter->phase == RK_NCCL_RUNNING && coordinator->result.length == 0) {
        return keep_result(coordinator, first, error);
    }
    return REKNIT_OK;
}
