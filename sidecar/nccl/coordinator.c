#include "nccl/coordinator.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "nccl/own_vote.h"

enum {
    QUIET_VOTES_PER_TIMEOUT = 5
};

static const rk_recovery *recovery_of(const rk_nccl_coordinator *coordinator) {
    return coordinator->set->recovery;
}

static void withdraw_commands(rk_nccl_coordinator *coordinator) {
    for (uint32_t process = 0; process < coordinator->processes; process++) {
        rk_nccl_command_withdraw(&coordinator->commands[process], coordinator->sessions[process]);
    }
    rk_arena_unref(&coordinator->set->journal->arena, &coordinator->result);
}

static void leave_call(rk_nccl_coordinator *coordinator) {
    withdraw_commands(coordinator);
    rk_vote_round_close(&coordinator->round);
    coordinator->voter.phase = RK_NCCL_IDLE;
    coordinator->is_running = false;
}

static void discard_communicator(rk_nccl_coordinator *coordinator, const char *cause,
                                 const char *why) {
    if (coordinator->is_running) {
        rk_slot_set_text members = rk_voters_describe(&coordinator->round.voters);
        rk_log(RK_WARN, "nccl_aborted",
               RK_FIELDS(RK_NUMBER("slot", recovery_of(coordinator)->slot),
                         RK_NUMBER("call", recovery_of(coordinator)->held.done),
                         RK_TEXT("cause", cause), RK_TEXT("members", members.text)),
               "NCCL's %s is aborted, as %s. It will be run again, or served from the journal.",
               rk_signature_describe(&coordinator->signature).text, why);
    }
    for (uint32_t process = 0; process < coordinator->processes; process++) {
        rk_session *session = coordinator->sessions[process];
        if (session) {
            /* Relaxed: nothing is read on the strength of it. */
            atomic_store_explicit(
                &session->queue->nccl_control.discarded[coordinator->command.comm_index],
                coordinator->set->communicators, memory_order_relaxed);
        }
    }
    coordinator->voter.has_communicator = coordinator->is_running = false;
}

static void abort_call(rk_nccl_coordinator *coordinator, const char *cause, const char *why) {
    discard_communicator(coordinator, cause, why);
    leave_call(coordinator);
}

void rk_coordinator_lose_trainer(rk_nccl_coordinator *coordinator) {
    discard_communicator(coordinator, "trainer", "a trainer has ended");
}

void rk_coordinators_abandon(rk_coordinators *set) {
    while (set->first) {
        rk_nccl_coordinator *coordinator = set->first;
        set->first = coordinator->next;
        abort_call(coordinator, "epoch", "the ring has changed");
        rk_vote_round_destroy(&coordinator->round);
        free(coordinator);
    }
    set->logged_staging = false;
}

void rk_coordinators_forget(rk_coordinators *set, const rk_session *session) {
    for (rk_nccl_coordinator *each = set->first; each; each = each->next) {
        for (uint32_t process = 0; process < each->processes; process++) {
            if (each->sessions[process] == session) {
                each->sessions[process] = NULL;
            }
        }
    }
}

void rk_coordinator_give_up(rk_nccl_coordinator *coordinator) {
    if (coordinator && (coordinator->voter.phase == RK_NCCL_MAKING_ID ||
                        coordinator->voter.phase == RK_NCCL_RUNNING)) {
        abort_call(coordinator, "trainer", "a member has left it");
    } else if (coordinator) {
        leave_call(coordinator);
    }
}

rk_nccl_coordinator *rk_coordinators_find(rk_coordinators *set, uint32_t local, uint32_t processes,
                                          rk_voters voters) {
    uint32_t groups = 0;
    for (rk_nccl_coordinator *each = set->first; each; each = each->next) {
        const rk_voters *its = &each->round.voters;
        if (each->local == local && its->group == voters.group && its->size == voters.size) {
            return each;
        }
        groups += each->local == local && its->group;
    }
    if (voters.group && groups == RK_GROUP_COMMUNICATORS) {
        return NULL;
    }
    rk_nccl_coordinator *coordinator = rk_allocate(1, sizeof *coordinator);
    *coordinator =
        (rk_nccl_coordinator){.set = set,
                              .next = set->first,
                              .local = local,
                              .processes = processes,
                              .round = rk_vote_round_create(set->transport, set->journal, voters),
                              .command.comm_index = voters.group ? groups + 1 : 0};
    return set->first = coordinator;
}

static void command_all(rk_nccl_coordinator *coordinator, rk_command_kind kind,
                        uint32_t processes) {
    coordinator->command.kind = kind;
    coordinator->is_running = kind == RK_COMMAND_RUN;
    for (uint32_t process = 0; process < processes; process++) {
        rk_session *session = coordinator->sessions[process];
        if (session) {
            rk_nccl_command_issue(&coordinator->commands[process], session, coordinator->command);
        }
    }
}

void rk_coordinator_gather(rk_nccl_coordinator *coordinator, rk_session *const *sessions,
                           rk_result_form form) {
    if (coordinator->voter.phase != RK_NCCL_IDLE) {
        return;
    }
    const rk_settings *settings = coordinator->set->settings;
    rk_nccl_voter *voter = &coordinator->voter;
    /* So that all the attempts together take no longer than a wait for a worker may. */
    voter->patience_ms =
        RK_MAX(settings->rejoin_timeout_ms / RK_NCCL_MOST_FAILURES, settings->heartbeat_timeout_ms);
    voter->quiet_ms = settings->heartbeat_timeout_ms / QUIET_VOTES_PER_TIMEOUT;
    coordinator->signature = sessions[0]->request.signature;
    coordinator->form = form;
    coordinator->failure.text[0] = '\0';
    for (uint32_t process = 0; process < coordinator->processes; process++) {
        voter->has_communicator &= sessions[process] == coordinator->sessions[process];
        coordinator->sessions[process] = sessions[process];
        coordinator->commands[process] = (rk_nccl_command_state){0};
    }
    if (rk_nccl_vote_begin(voter, sessions[0]->request.resident, rk_now_ms()) == RK_VERDICT_RUN) {
        command_all(coordinator, RK_COMMAND_RUN, coordinator->processes);
    }
}

reknit_status rk_coordinators_refuse_partly_resident(const rk_coordinators *set,
                                                     const rk_signature *signature,
                                                     rk_error *error) {
    return RK_FAIL(error, REKNIT_MISMATCH,
                   "the ranks disagree at call %" PRIu64
                   ", %s: only some of them keep its result on the device",
                   set->recovery->held.done, rk_signature_describe(signature).text);
}

static reknit_status fall_back(rk_nccl_coordinator *coordinator, const rk_slot_set *without_nccl,
                               rk_error *error) {
    if (rk_slot_set_lowest(without_nccl) >= recovery_of(coordinator)->workers) {
        return RK_FAIL(error, REKNIT_FAILED, "a member's vote is malformed");
    }
    rk_slot_set_text ranks =
        rk_slot_set_describe(without_nccl, recovery_of(coordinator)->processes);
    const char *pod = coordinator->set->roster->slots[rk_slot_set_lowest(without_nccl)].member.pod;
    if (!coordinator->set->logged_staging) {
        rk_emit(coordinator->set->events, RK_WARN, "nccl_missing",
                RK_FIELDS(RK_TEXT("ranks", ranks.text), RK_TEXT("peer", pod)),
                "Rank %s (%s) cannot load NCCL, so device buffers go through host memory and TCP.",
                ranks.text, pod);
    }
    leave_call(coordinator);
    coordinator->staging = coordinator->set->logged_staging = true;
    return REKNIT_OK;
}

static reknit_status start_over(rk_nccl_coordinator *coordinator, const rk_nccl_vote *all,
                                rk_error *error) {
    if (all->trainer_lost) {
        abort_call(coordinator, "trainer", "a trainer has ended");
        return REKNIT_OK;
    }
    bool saw_it = coordinator->failure.text[0];
    rk_error why;
    rk_error_set(&why, "it failed %s", saw_it ? coordinator->failure.text : "on another worker");
    abort_call(coordinator, "error", why.text);
    if (coordinator->voter.failures < RK_NCCL_MOST_FAILURES || !saw_it) {
        return REKNIT_OK;
    }
    return RK_FAIL(error, REKNIT_FAILED,
                   "NCCL failed %" PRIu32 " times in a row in %s, last %s. NCCL_DEBUG=WARN tells "
                   "more, and transport=staged does without NCCL",
                   coordinator->voter.failures, rk_signature_describe(&coordinator->signature).text,
                   coordinator->failure.text);
}

/* The trainers may take the result from their devices. The reply releases that. */
static void mark_result_kept(const rk_nccl_coordinator *coordinator) {
    for (uint32_t process = 0; process < coordinator->processes; process++) {
        rk_session *session = coordinator->sessions[process];
        if (session) {
            session->queue->nccl_control.kept = coordinator->commands[process].serial;
            session->ran_live = true;
            session->ran_live_until = session->completed + coordinator->voter.offered;
        }
    }
}

rk_span rk_coordinator_take_result(rk_nccl_coordinator *coordinator) {
    rk_span result = coordinator->result;
    coordinator->result = (rk_span){0};
    mark_result_kept(coordinator);
    leave_call(coordinator);
    return result;
}

/* Only a process that was in the last communicator too can tell. */
static void warn_of_new_sum_order(const rk_nccl_coordinator *coordinator, const char *members) {
    for (uint32_t local = 0; local < coordinator->processes; local++) {
        const rk_session *session = coordinator->sessions[local];
        const rk_nccl_control *control = session ? &session->queue->nccl_control : NULL;
        if (control && control->earlier_sum_order &&
            control->earlier_sum_order != control->sum_order) {
            rk_log(RK_WARN, "nccl_order_changed",
                   RK_FIELDS(RK_NUMBER("slot", recovery_of(coordinator)->slot),
                             RK_TEXT("members", members)),
                   "The new NCCL communicator adds in another order than the last, so the last "
                   "bits will differ from an undisturbed run's. A node may be of another kind.");
            return;
        }
    }
}

static void log_ready(const rk_nccl_coordinator *coordinator) {
    const rk_recovery *recovery = recovery_of(coordinator);
    rk_slot_set_text members = rk_voters_describe(&coordinator->round.voters);
    rk_log(RK_INFO, "nccl_ready",
           RK_FIELDS(RK_NUMBER("slot", recovery->slot),
                     RK_NUMBER("ranks", rk_coordinator_ranks(coordinator)),
                     RK_NUMBER("call", recovery->held.done), RK_TEXT("members", members.text)),
           "A new NCCL communicator of %" PRIu32 " ranks has carried its first call.",
           rk_coordinator_ranks(coordinator));
    warn_of_new_sum_order(coordinator, members.text);
}

static reknit_status count_votes(rk_nccl_coordinator *coordinator, rk_error *error) {
    const rk_nccl_vote *all = &coordinator->round.all;
    bool is_first_call = coordinator->voter.communicator_is_new;
    coordinator->set->votes++;
    switch (rk_nccl_vote_count(&coordinator->voter, all, rk_now_ms())) {
    case RK_VERDICT_NONE:
        return REKNIT_OK;
    case RK_VERDICT_MISMATCH:
        return rk_coordinators_refuse_partly_resident(coordinator->set, &coordinator->signature,
                                                      error);
    case RK_VERDICT_START_OVER:
        return start_over(coordinator, all, error);
    case RK_VERDICT_STAGE:
        return fall_back(coordinator, &all->without_nccl, error);
    case RK_VERDICT_MAKE_ID:
        rk_coordinator_lose_trainer(coordinator);
        withdraw_commands(coordinator);
        command_all(coordinator, RK_COMMAND_MAKE_ID, coordinator->round.voters.own == 0);
        return REKNIT_OK;
    case RK_VERDICT_COMPLETE:
        coordinator->is_running = false;
        if (is_first_call) {
            log_ready(coordinator);
        }
        return REKNIT_OK;
    case RK_VERDICT_RUN_ANEW:
        coordinator->command.communicator = ++coordinator->set->communicators;
        coordinator->command.slots = recovery_of(coordinator)->contributors;
        memcpy(coordinator->command.id, all->id, sizeof all->id);
        break;
    case RK_VERDICT_RUN:
        break;
    }
    command_all(coordinator, RK_COMMAND_RUN, coordinator->processes);
    return REKNIT_OK;
}

/* A member asks for the others' votes while its trainers are at work, so none waits to be asked. */
static reknit_status drive(rk_nccl_coordinator *coordinator, bool *moved, rk_error *error) {
    rk_vote_round *round = &coordinator->round;
    if (!round->is_open) {
        rk_vote_round_open(round, &coordinator->signature, recovery_of(coordinator)->held.done);
        *moved = true;
    }
    if (!round->has_cast) {
        bool due = false;
        RK_TRY(rk_own_vote_fill(coordinator, &due, error));
        if (!due) {
            return REKNIT_OK;
        }
        rk_vote_round_cast(round, &coordinator->voter.vote);
        *moved = true;
    }
    RK_TRY(rk_vote_round_drive(round, moved, error));
    return round->is_open ? REKNIT_OK : count_votes(coordinator, error);
}

static bool is_at_work(const rk_nccl_coordinator *coordinator) {
    return coordinator->voter.phase != RK_NCCL_IDLE && coordinator->voter.phase != RK_NCCL_DONE;
}

reknit_status rk_coordinators_drive(rk_coordinators *set, bool *moved, rk_error *error) {
    for (rk_nccl_coordinator *each = set->first; each; each = each->next) {
        RK_TRY(is_at_work(each) ? drive(each, moved, error) : REKNIT_OK);
    }
    return REKNIT_OK;
}

const rk_nccl_coordinator *rk_coordinators_at_work(const rk_coordinators *set) {
    const rk_nccl_coordinator *coordinator = set->first;
    while (coordinator && !is_at_work(coordinator)) {
        coordinator = coordinator->next;
    }
    return coordinator;
}

int64_t rk_coordinators_timeout(const rk_coordinators *set, int64_t timeout_ms) {
    for (const rk_nccl_coordinator *each = set->first; each; each = each->next) {
        if (is_at_work(each) && !each->round.has_cast) {
            timeout_ms =
                rk_shorten_timeout(timeout_ms, RK_MAX(each->voter.vote_at - rk_now_ms(), 1));
        }
    }
    return timeout_ms;
}
