#include "nccl/coordinator.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "nccl/ballot.h"

enum {
    QUIET_VOTES_PER_TIMEOUT = 5
};

static const rk_recovery *recovery_of(const rk_nccl_coordinator *coordinator) {
    return coordinator->call->recovery;
}

static rk_nccl_coordinator *world_of(rk_nccl_coordinator *coordinator) {
    return coordinator->world ? coordinator->world : coordinator;
}

static void withdraw_commands(rk_nccl_coordinator *coordinator) {
    for (uint32_t process = 0; process < rk_coordinator_processes(coordinator); process++) {
        rk_nccl_command_withdraw(&coordinator->commands[process], coordinator->sessions[process]);
    }
    rk_arena_unref(&coordinator->call->journal->arena, &coordinator->result);
}

static void leave_call(rk_nccl_coordinator *coordinator) {
    withdraw_commands(coordinator);
    rk_group_vote_cancel(&coordinator->group_vote);
    coordinator->voter.phase = RK_NCCL_IDLE;
    coordinator->voting = coordinator->is_running = false;
}

static void discard_communicator(rk_nccl_coordinator *coordinator, const char *cause,
                                 const char *why) {
    if (coordinator->is_running) {
        rk_slot_set_text members = rk_group_vote_describe(&coordinator->group_vote);
        rk_log(RK_WARN, "nccl_aborted",
               RK_FIELDS(RK_NUMBER("slot", recovery_of(coordinator)->slot),
                         RK_NUMBER("call", recovery_of(coordinator)->held.done),
                         RK_TEXT("cause", cause), RK_TEXT("members", members.text)),
               "NCCL's %s is aborted, as %s. It will be run again, or served from the journal.",
               rk_signature_describe(&coordinator->signature).text, why);
    }
    for (uint32_t process = 0; process < rk_coordinator_processes(coordinator); process++) {
        rk_session *session = coordinator->sessions[process];
        if (session) {
            /* Relaxed: nothing is read on the strength of it. */
            atomic_store_explicit(
                &session->queue->nccl_control.discarded[coordinator->command.comm_index],
                world_of(coordinator)->communicators, memory_order_relaxed);
        }
    }
    coordinator->voter.has_communicator = coordinator->is_running = false;
}

static void abort_call(rk_nccl_coordinator *coordinator, const char *cause, const char *why) {
    discard_communicator(coordinator, cause, why);
    leave_call(coordinator);
}

void rk_coordinator_abandon(rk_nccl_coordinator *coordinator) {
    const char *why = "the ring has changed";
    abort_call(coordinator, "epoch", why);
    while (coordinator->next) {
        rk_nccl_coordinator *group = coordinator->next;
        coordinator->next = group->next;
        abort_call(group, "epoch", why);
        rk_group_vote_close(&group->group_vote);
        free(group);
    }
    coordinator->staging = coordinator->logged_staging = false;
    coordinator->voter.failures = 0;
}

void rk_coordinator_forget(rk_nccl_coordinator *world, const rk_session *session) {
    for (rk_nccl_coordinator *coordinator = world; coordinator; coordinator = coordinator->next) {
        uint32_t process = coordinator->world ? 0 : session->local;
        if (coordinator->sessions[process] == session) {
            coordinator->sessions[process] = NULL;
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

static rk_nccl_coordinator *add_coordinator(rk_nccl_coordinator *world, uint32_t local,
                                            uint32_t comm_index, const rk_group_vote *group_vote) {
    rk_nccl_coordinator *coordinator = rk_allocate(1, sizeof *coordinator);
    *coordinator = (rk_nccl_coordinator){.call = world->call,
                                         .local = local,
                                         .settings = world->settings,
                                         .events = world->events,
                                         .next = world->next,
                                         .world = world,
                                         .group_vote = *group_vote,
                                         .command.comm_index = comm_index};
    rk_group_vote_open(&coordinator->group_vote);
    return world->next = coordinator;
}

rk_nccl_coordinator *rk_coordinator_of_group(rk_nccl_coordinator *world, uint32_t local,
                                             const rk_group_vote *wanted) {
    uint32_t in_use = 0;
    for (rk_nccl_coordinator *coordinator = world->next; coordinator;
         coordinator = coordinator->next) {
        rk_group_vote *group_vote = &coordinator->group_vote;
        if (coordinator->local != local) {
            continue;
        }
        in_use++;
        if (group_vote->group != wanted->group || group_vote->size != wanted->size) {
            continue;
        }
        if (group_vote->subject != wanted->subject) {
            rk_coordinator_give_up(coordinator);
            group_vote->subject = wanted->subject;
            group_vote->round = 0;
        }
        return coordinator;
    }
    return in_use < RK_GROUP_COMMUNICATORS ? add_coordinator(world, local, in_use + 1, wanted)
                                           : NULL;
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

static bool is_by_nccl(const rk_session *session) {
    return !rk_request_uses_messages(&session->request) && rk_nccl_mode_of(&session->request);
}

void rk_coordinator_gather(rk_nccl_coordinator *coordinator, rk_session *const *sessions) {
    if (coordinator->voter.phase != RK_NCCL_IDLE) {
        return;
    }
    const rk_settings *settings = coordinator->settings;
    rk_nccl_voter *voter = &coordinator->voter;
    /* So that all the attempts together take no longer than a wait for a worker may. */
    voter->patience_ms =
        RK_MAX(settings->rejoin_timeout_ms / RK_NCCL_MOST_FAILURES, settings->heartbeat_timeout_ms);
    voter->quiet_ms = settings->heartbeat_timeout_ms / QUIET_VOTES_PER_TIMEOUT;
    coordinator->signature = sessions[0]->request.signature;
    coordinator->failure.text[0] = '\0';
    for (uint32_t process = 0; process < rk_coordinator_processes(coordinator); process++) {
        voter->has_communicator &= sessions[process] == coordinator->sessions[process];
        coordinator->sessions[process] = sessions[process];
        coordinator->commands[process] = (rk_nccl_command_state){0};
    }
    if (rk_nccl_vote_begin(voter, sessions[0]->request.resident, rk_now_ms()) == RK_VERDICT_RUN) {
        command_all(coordinator, RK_COMMAND_RUN, rk_coordinator_processes(coordinator));
    }
}

static reknit_status refuse_partly_resident(const rk_nccl_coordinator *coordinator,
                                            const rk_signature *signature, rk_error *error) {
    return RK_FAIL(error, REKNIT_MISMATCH,
                   "the ranks disagree at call %" PRIu64
                   ", %s: only some of them keep its result on the device",
                   recovery_of(coordinator)->held.done, rk_signature_describe(signature).text);
}

/* Its input has no place on the host. The library makes one only if all workers have NCCL. */
static reknit_status refuse_to_stage(const rk_signature *signature, rk_error *error) {
    return RK_FAIL(error, REKNIT_FAILED,
                   "%s needs NCCL, which a worker has failed to load: transport=staged does "
                   "without it",
                   rk_signature_describe(signature).text);
}

reknit_status rk_coordinator_offer(rk_nccl_coordinator *coordinator, rk_session *const *sessions,
                                   uint8_t flags, bool *ordinary, rk_error *error) {
    const rk_session *first = sessions[0];
    bool by_nccl = is_by_nccl(first);
    *ordinary = !by_nccl || coordinator->staging;
    for (uint32_t local = 0; local < recovery_of(coordinator)->processes; local++) {
        rk_session *session = sessions[local];
        if (coordinator->staging && session->request.resident) {
            return refuse_to_stage(&session->request.signature, error);
        }
        if (coordinator->staging) {
            coordinator->sessions[local] = session;
            *ordinary &= !is_by_nccl(session) ||
                         rk_nccl_command_stage(&coordinator->commands[local], session);
        } else if (is_by_nccl(session) != by_nccl) {
            return rk_world_call_refuse_mixed(coordinator->call, &first->request.signature,
                                              by_nccl ? first->rank : session->rank,
                                              by_nccl ? session->rank : first->rank, error);
        } else if (!session->request.resident != !first->request.resident) {
            return refuse_partly_resident(coordinator, &first->request.signature, error);
        }
    }
    if (by_nccl && !coordinator->staging) {
        coordinator->flags = flags;
        rk_coordinator_gather(coordinator, sessions);
    }
    return REKNIT_OK;
}

static bool has_first_rank(const rk_nccl_coordinator *coordinator) {
    return coordinator->world ? coordinator->group_vote.own == 0
                              : rk_round_is_chief(recovery_of(coordinator));
}

static reknit_status fall_back(rk_nccl_coordinator *coordinator, const rk_slot_set *without_nccl,
                               rk_error *error) {
    if (rk_slot_set_lowest(without_nccl) >= recovery_of(coordinator)->workers) {
        return RK_FAIL(error, REKNIT_FAILED, "a member's vote is malformed");
    }
    rk_slot_set_text ranks =
        rk_slot_set_describe(without_nccl, recovery_of(coordinator)->processes);
    const char *pod = coordinator->call->roster->slots[rk_slot_set_lowest(without_nccl)].member.pod;
    if (!world_of(coordinator)->logged_staging) {
        rk_emit(coordinator->events, RK_WARN, "nccl_missing",
                RK_FIELDS(RK_TEXT("ranks", ranks.text), RK_TEXT("peer", pod)),
                "Rank %s (%s) cannot load NCCL, so device buffers go through host memory and TCP.",
                ranks.text, pod);
    }
    leave_call(coordinator);
    coordinator->staging = world_of(coordinator)->logged_staging = true;
    return REKNIT_OK;
}

static reknit_status start_over(rk_nccl_coordinator *coordinator, const rk_nccl_ballot *all,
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
    for (uint32_t process = 0; process < rk_coordinator_processes(coordinator); process++) {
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
    for (uint32_t local = 0; local < rk_coordinator_processes(coordinator); local++) {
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
    rk_slot_set_text members = rk_group_vote_describe(&coordinator->group_vote);
    rk_log(RK_INFO, "nccl_ready",
           RK_FIELDS(RK_NUMBER("slot", recovery->slot),
                     RK_NUMBER("ranks", rk_coordinator_ranks(coordinator)),
                     RK_NUMBER("call", recovery->held.done), RK_TEXT("members", members.text)),
           "A new NCCL communicator of %" PRIu32 " ranks has carried its first call.",
           rk_coordinator_ranks(coordinator));
    warn_of_new_sum_order(coordinator, members.text);
}

/* A resident call's entry has no result. */
static reknit_status journal_calls(rk_nccl_coordinator *coordinator, rk_error *error) {
    rk_span result = rk_coordinator_take_result(coordinator);
    if (!coordinator->voter.resident) {
        rk_world_call_complete_with(coordinator->call, &coordinator->signature, &result);
        return REKNIT_OK;
    }
    for (uint32_t i = 0; i < coordinator->voter.offered; i++) {
        RK_TRY(rk_world_call_alloc_entry(coordinator->call, 0, &result, error));
        rk_world_call_complete_with(coordinator->call, &coordinator->offered[i], &result);
    }
    return REKNIT_OK;
}

static reknit_status count_votes(rk_nccl_coordinator *coordinator, const rk_nccl_ballot *all,
                                 rk_error *error) {
    bool is_first_call = coordinator->voter.communicator_is_new;
    world_of(coordinator)->votes++;
    switch (rk_nccl_vote_count(&coordinator->voter, all, rk_now_ms())) {
    case RK_VERDICT_NONE:
        return REKNIT_OK;
    case RK_VERDICT_MISMATCH:
        return refuse_partly_resident(coordinator, &coordinator->signature, error);
    case RK_VERDICT_START_OVER:
        return start_over(coordinator, all, error);
    case RK_VERDICT_STAGE:
        return fall_back(coordinator, &all->without_nccl, error);
    case RK_VERDICT_MAKE_ID:
        discard_communicator(coordinator, "trainer", "a trainer has ended");
        withdraw_commands(coordinator);
        command_all(coordinator, RK_COMMAND_MAKE_ID, has_first_rank(coordinator));
        return REKNIT_OK;
    case RK_VERDICT_COMPLETE:
        coordinator->is_running = false;
        if (is_first_call) {
            log_ready(coordinator);
        }
        return coordinator->world ? REKNIT_OK : journal_calls(coordinator, error);
    case RK_VERDICT_RUN_ANEW:
        coordinator->command.communicator = ++world_of(coordinator)->communicators;
        coordinator->command.slots = recovery_of(coordinator)->contributors;
        memcpy(coordinator->command.id, all->id, sizeof all->id);
        break;
    case RK_VERDICT_RUN:
        break;
    }
    command_all(coordinator, RK_COMMAND_RUN, rk_coordinator_processes(coordinator));
    return REKNIT_OK;
}

reknit_status rk_coordinator_drive(rk_nccl_coordinator *coordinator, bool *moved, rk_error *error) {
    const rk_nccl_ballot *own = &coordinator->voter.ballot;
    if (!coordinator->voting) {
        bool due = false;
        RK_TRY(rk_ballot_fill(coordinator, &due, error));
        if (!due) {
            return REKNIT_OK;
        }
        RK_TRY(coordinator->world
                   ? rk_group_vote_cast(&coordinator->group_vote, &coordinator->signature, own,
                                        sizeof *own, error)
                   : rk_world_call_start_vote(coordinator->call, &coordinator->signature,
                                              coordinator->flags, own, sizeof *own, error));
        coordinator->voting = *moved = true;
    }
    rk_nccl_ballot all = {0};
    bool counted = false;
    RK_TRY(coordinator->world
               ? rk_group_vote_count(&coordinator->group_vote, &all, &counted, error)
               : rk_world_call_drive_vote(coordinator->call, &all, &counted, moved, error));
    *moved |= counted;
    coordinator->voting = !counted;
    return counted ? count_votes(coordinator, &all, error) : REKNIT_OK;
}

static bool is_at_work(const rk_nccl_coordinator *coordinator) {
    return coordinator->voter.phase != RK_NCCL_IDLE && coordinator->voter.phase != RK_NCCL_DONE;
}

/* A borrower has restarted, so a resident call may hang on it, with no vote to end that. A thread
 * that waits for the whole GPU meanwhile, in cudaFree say, would keep the trainer from lending. */
static void abort_for_borrower(rk_nccl_coordinator *world) {
    for (uint32_t local = 0;
         world->voter.has_communicator && local < rk_coordinator_processes(world); local++) {
        const rk_session *session = world->sessions[local];
        if (session && session->exporting && session->exports_to_borrower) {
            discard_communicator(world, "trainer", "a trainer has ended");
        }
    }
}

reknit_status rk_coordinator_drive_groups(rk_nccl_coordinator *world, bool *moved,
                                          rk_error *error) {
    abort_for_borrower(world);
    for (rk_nccl_coordinator *coordinator = world->next; coordinator;
         coordinator = coordinator->next) {
        RK_TRY(is_at_work(coordinator) ? rk_coordinator_drive(coordinator, moved, error)
                                       : REKNIT_OK);
    }
    return REKNIT_OK;
}

const rk_nccl_coordinator *rk_coordinator_at_work(const rk_nccl_coordinator *world) {
    const rk_nccl_coordinator *coordinator = world;
    while (coordinator && !is_at_work(coordinator)) {
        coordinator = coordinator->next;
    }
    return coordinator;
}

int64_t rk_coordinator_timeout(const rk_nccl_coordinator *coordinator, int64_t timeout_ms) {
    for (; coordinator; coordinator = coordinator->next) {
        if (is_at_work(coordinator) && !coordinator->voting) {
            timeout_ms =
                rk_shorten_timeout(timeout_ms, RK_MAX(coordinator->voter.vote_at - rk_now_ms(), 1));
        }
    }
    return timeout_ms;
}
