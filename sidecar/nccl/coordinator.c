#include "nccl/coordinator.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/gathered.h"
#include "base/memory.h"
#include "base/text.h"

enum {
    VOTE_EVERY_MS = 100,
    MOST_FAILURES = 5
};

static const rk_recovery *recovery_of(const rk_nccl_coordinator *coordinator) {
    return coordinator->call->recovery;
}

static rk_nccl_coordinator *world_of(rk_nccl_coordinator *coordinator) {
    return coordinator->world ? coordinator->world : coordinator;
}

static uint32_t process_count(const rk_nccl_coordinator *coordinator) {
    return coordinator->world ? 1 : recovery_of(coordinator)->processes;
}

static uint32_t ranks_of(const rk_nccl_coordinator *coordinator) {
    return coordinator->world ? coordinator->group_vote.size
                              : coordinator->call->size * process_count(coordinator);
}

static void leave_call(rk_nccl_coordinator *coordinator) {
    for (uint32_t process = 0; process < process_count(coordinator); process++) {
        rk_nccl_command_withdraw(&coordinator->commands[process], coordinator->sessions[process]);
    }
    rk_group_vote_cancel(&coordinator->group_vote);
    rk_arena_unref(&coordinator->call->journal->arena, &coordinator->result);
    coordinator->phase = RK_COORDINATOR_IDLE;
    coordinator->voting = false;
}

static void abort_call(rk_nccl_coordinator *coordinator, const char *cause, const char *why) {
    if (coordinator->phase == RK_COORDINATOR_RUNNING) {
        rk_slot_set_text members = rk_group_vote_describe(&coordinator->group_vote);
        rk_log(RK_WARN, "nccl_aborted",
               RK_FIELDS(RK_NUMBER("slot", recovery_of(coordinator)->slot),
                         RK_NUMBER("call", recovery_of(coordinator)->held.done),
                         RK_TEXT("cause", cause), RK_TEXT("members", members.text)),
               "NCCL's %s is aborted, as %s. It will be run again, or served from the journal.",
               rk_signature_describe(&coordinator->signature).text, why);
    }
    for (uint32_t process = 0; process < process_count(coordinator); process++) {
        rk_session *session = coordinator->sessions[process];
        if (session) {
            /* Relaxed: nothing is read on the strength of it. */
            atomic_store_explicit(
                &session->queue->nccl_control.discarded[coordinator->command.comm_index],
                world_of(coordinator)->communicators, memory_order_relaxed);
        }
    }
    leave_call(coordinator);
    coordinator->has_communicator = false;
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
    coordinator->failures = 0;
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
    if (coordinator && (coordinator->phase == RK_COORDINATOR_MAKING_ID ||
                        coordinator->phase == RK_COORDINATOR_RUNNING)) {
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

static void enter(rk_nccl_coordinator *coordinator, rk_coordinator_phase phase) {
    coordinator->phase = phase;
    coordinator->began_at = rk_now_ms();
    coordinator->vote_at = coordinator->began_at + VOTE_EVERY_MS;
    coordinator->vote = (rk_nccl_vote){0};
}

static bool is_by_nccl(const rk_session *session) {
    return !rk_request_uses_messages(&session->request) && rk_nccl_mode_of(&session->request);
}

void rk_coordinator_gather(rk_nccl_coordinator *coordinator, rk_session *const *sessions) {
    if (coordinator->phase != RK_COORDINATOR_IDLE) {
        return;
    }
    enter(coordinator, RK_COORDINATOR_GATHERING);
    coordinator->signature = sessions[0]->request.signature;
    coordinator->failure.text[0] = '\0';
    for (uint32_t process = 0; process < process_count(coordinator); process++) {
        rk_session *session = sessions[process];
        coordinator->has_communicator &= session == coordinator->sessions[process];
        coordinator->sessions[process] = session;
        coordinator->commands[process] = (rk_nccl_command_state){0};
        if (session->queue->nccl_control.lacks_nccl) {
            rk_slot_set_add(&coordinator->vote.without_nccl,
                            (uint32_t)recovery_of(coordinator)->slot);
        }
    }
    coordinator->vote.needs_communicator = !coordinator->has_communicator;
}

reknit_status rk_coordinator_offer(rk_nccl_coordinator *coordinator, rk_session *const *sessions,
                                   uint8_t flags, bool *ordinary, rk_error *error) {
    const rk_session *first = sessions[0];
    bool by_nccl = is_by_nccl(first);
    *ordinary = !by_nccl || coordinator->staging;
    for (uint32_t local = 0; local < recovery_of(coordinator)->processes; local++) {
        rk_session *session = sessions[local];
        if (coordinator->staging) {
            coordinator->sessions[local] = session;
            *ordinary &= !is_by_nccl(session) ||
                         rk_nccl_command_stage(&coordinator->commands[local], session);
        } else if (is_by_nccl(session) != by_nccl) {
            return rk_world_call_refuse_mixed(coordinator->call, &first->request.signature,
                                              by_nccl ? first->rank : session->rank,
                                              by_nccl ? session->rank : first->rank, error);
        }
    }
    if (by_nccl && !coordinator->staging) {
        coordinator->flags = flags;
        rk_coordinator_gather(coordinator, sessions);
    }
    return REKNIT_OK;
}

static void record_failure(rk_nccl_coordinator *coordinator, uint32_t rank, const char *reason) {
    coordinator->vote.nccl_failed = true;
    rk_error_set(&coordinator->failure, "on rank %" PRIu32 ", %.*s", rank, RK_NCCL_REASON_SIZE - 1,
                 reason);
    rk_text_mend(coordinator->failure.text);
}

/* Keeps the first process's copy. The world's is laid out as the same call over TCP would be. */
static reknit_status keep_result(rk_nccl_coordinator *coordinator, const rk_session *session,
                                 rk_error *error) {
    rk_journal *journal = coordinator->call->journal;
    uint32_t slots = coordinator->call->size;
    bool has_heading = coordinator->signature.kind == RK_CALL_ALLGATHER && !coordinator->world;
    uint64_t heading = has_heading ? rk_gathered_blocks_offset(slots) : 0;
    uint64_t length = rk_nccl_result_length(&coordinator->signature, ranks_of(coordinator));
    if (session->request.local.length < length || (coordinator->world && length == 0)) {
        record_failure(coordinator, session->rank, "the trainer left no room for the result");
        return REKNIT_OK;
    }
    RK_TRY(coordinator->world ? rk_journal_alloc(journal, length, &coordinator->result, error)
                              : rk_world_call_alloc_entry(coordinator->call, heading + length,
                                                          &coordinator->result, error));
    uint8_t *into = rk_journal_bytes(journal, coordinator->result);
    memset(into, 0, heading);
    for (uint32_t i = 0; has_heading && i < slots; i++) {
        uint64_t block = length / slots;
        memcpy(into + i * sizeof block, &block, sizeof block);
    }
    memcpy(into + heading, session->input + session->request.local.offset, length);
    return REKNIT_OK;
}

/* So that all the attempts together take no longer than a wait for a worker may. */
static int64_t patience_ms(const rk_nccl_coordinator *coordinator) {
    return RK_MAX(coordinator->settings->rejoin_timeout_ms / MOST_FAILURES,
                  coordinator->settings->heartbeat_timeout_ms);
}

static void read_outcome(rk_nccl_coordinator *coordinator, const rk_nccl_command_state *state,
                         const rk_session *session) {
    const rk_nccl_control *nccl_control = &session->queue->nccl_control;
    if (!rk_nccl_command_has_answered(state, session)) {
        coordinator->vote.not_yet = true;
        if (rk_now_ms() - coordinator->began_at > patience_ms(coordinator)) {
            rk_error late;
            rk_error_set(&late, "it did not end within %s",
                         rk_text_duration(patience_ms(coordinator)).text);
            record_failure(coordinator, session->rank, late.text);
        }
    } else if (nccl_control->failed) {
        record_failure(coordinator, session->rank, nccl_control->reason);
    } else if (coordinator->phase == RK_COORDINATOR_MAKING_ID) {
        memcpy(coordinator->vote.id, nccl_control->id, sizeof nccl_control->id);
    }
}

static reknit_status fill_vote(rk_nccl_coordinator *coordinator, rk_error *error) {
    rk_nccl_vote *vote = &coordinator->vote;
    vote->not_yet = false;
    for (uint32_t process = 0; process < process_count(coordinator); process++) {
        const rk_session *session = coordinator->sessions[process];
        if (!session) {
            vote->trainer_lost = true;
        } else if (coordinator->commands[process].serial) {
            read_outcome(coordinator, &coordinator->commands[process], session);
        }
    }
    bool done = !vote->not_yet && !vote->trainer_lost && !vote->nccl_failed;
    if (done && coordinator->phase == RK_COORDINATOR_RUNNING && coordinator->result.length == 0) {
        return keep_result(coordinator, coordinator->sessions[0], error);
    }
    return REKNIT_OK;
}

static void command_all(rk_nccl_coordinator *coordinator, rk_command_kind kind,
                        uint32_t processes) {
    coordinator->command.kind = kind;
    for (uint32_t process = 0; process < processes; process++) {
        rk_session *session = coordinator->sessions[process];
        if (session) {
            rk_nccl_command_issue(&coordinator->commands[process], session, coordinator->command);
        }
    }
}

static bool has_first_rank(const rk_nccl_coordinator *coordinator) {
    return coordinator->world ? coordinator->group_vote.own == 0
                              : rk_round_is_chief(recovery_of(coordinator));
}

static void fall_back(rk_nccl_coordinator *coordinator, const rk_slot_set *without_nccl) {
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
}

static reknit_status start_over(rk_nccl_coordinator *coordinator, const rk_nccl_vote *all,
                                rk_error *error) {
    if (all->trainer_lost) {
        abort_call(coordinator, "trainer", "a trainer has ended");
        coordinator->failures = 0;
        return REKNIT_OK;
    }
    bool saw_it = coordinator->failure.text[0];
    rk_error why;
    rk_error_set(&why, "it failed %s", saw_it ? coordinator->failure.text : "on another worker");
    abort_call(coordinator, "error", why.text);
    if (++coordinator->failures < MOST_FAILURES || !saw_it) {
        return REKNIT_OK;
    }
    return RK_FAIL(error, REKNIT_FAILED,
                   "NCCL failed %" PRIu32 " times in a row in %s, last %s. NCCL_DEBUG=WARN tells "
                   "more, and transport=staged does without NCCL",
                   coordinator->failures, rk_signature_describe(&coordinator->signature).text,
                   coordinator->failure.text);
}

/* The trainers may take the result from their devices. The reply releases that. */
static void mark_result_kept(const rk_nccl_coordinator *coordinator) {
    for (uint32_t process = 0; process < process_count(coordinator); process++) {
        rk_session *session = coordinator->sessions[process];
        if (session) {
            session->queue->nccl_control.kept = coordinator->commands[process].serial;
            session->ran_live = true;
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
    for (uint32_t local = 0; local < process_count(coordinator); local++) {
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

static void complete(rk_nccl_coordinator *coordinator) {
    const rk_recovery *recovery = recovery_of(coordinator);
    if (!coordinator->has_communicator) {
        rk_slot_set_text members = rk_group_vote_describe(&coordinator->group_vote);
        rk_log(RK_INFO, "nccl_ready",
               RK_FIELDS(RK_NUMBER("slot", recovery->slot),
                         RK_NUMBER("ranks", ranks_of(coordinator)),
                         RK_NUMBER("call", recovery->held.done), RK_TEXT("members", members.text)),
               "A new NCCL communicator of %" PRIu32 " ranks has carried its first call.",
               ranks_of(coordinator));
        warn_of_new_sum_order(coordinator, members.text);
    }
    coordinator->has_communicator = true;
    coordinator->failures = 0;
    coordinator->phase = RK_COORDINATOR_DONE;
    if (!coordinator->world) {
        rk_span result = rk_coordinator_take_result(coordinator);
        rk_world_call_complete_with(coordinator->call, &result);
    }
}

static reknit_status count_votes(rk_nccl_coordinator *coordinator, const rk_nccl_vote *all,
                                 rk_error *error) {
    const rk_recovery *recovery = recovery_of(coordinator);
    if (all->trainer_lost || all->nccl_failed) {
        return start_over(coordinator, all, error);
    }
    if (rk_slot_set_count(&all->without_nccl) > 0) {
        uint32_t first = rk_slot_set_lowest(&all->without_nccl);
        if (first >= recovery->workers) {
            return RK_FAIL(error, REKNIT_FAILED, "a member's vote is malformed");
        }
        fall_back(coordinator, &all->without_nccl);
    } else if (all->not_yet) {
        coordinator->vote_at = rk_now_ms() + VOTE_EVERY_MS;
    } else if (all->needs_communicator) {
        coordinator->has_communicator = false;
        enter(coordinator, RK_COORDINATOR_MAKING_ID);
        command_all(coordinator, RK_COMMAND_MAKE_ID, has_first_rank(coordinator));
    } else if (coordinator->phase == RK_COORDINATOR_RUNNING) {
        complete(coordinator);
    } else {
        if (coordinator->phase == RK_COORDINATOR_MAKING_ID) {
            coordinator->command.communicator = ++world_of(coordinator)->communicators;
            coordinator->command.slots = recovery->contributors;
            memcpy(coordinator->command.id, all->id, sizeof all->id);
        }
        enter(coordinator, RK_COORDINATOR_RUNNING);
        command_all(coordinator, RK_COMMAND_RUN, process_count(coordinator));
    }
    return REKNIT_OK;
}

reknit_status rk_coordinator_drive(rk_nccl_coordinator *coordinator, bool *moved, rk_error *error) {
    const rk_nccl_vote *own = &coordinator->vote;
    if (!coordinator->voting) {
        RK_TRY(fill_vote(coordinator, error));
        bool urgent = own->trainer_lost || own->nccl_failed;
        if (own->not_yet && !urgent && rk_now_ms() < coordinator->vote_at) {
            return REKNIT_OK;
        }
        RK_TRY(coordinator->world
                   ? rk_group_vote_cast(&coordinator->group_vote, &coordinator->signature, own,
                                        sizeof *own, error)
                   : rk_world_call_start_vote(coordinator->call, &coordinator->signature,
                                              coordinator->flags, own, sizeof *own, error));
        coordinator->voting = *moved = true;
    }
    rk_nccl_vote all = {0};
    bool counted = false;
    RK_TRY(coordinator->world
               ? rk_group_vote_count(&coordinator->group_vote, &all, &counted, error)
               : rk_world_call_drive_vote(coordinator->call, &all, &counted, moved, error));
    *moved |= counted;
    coordinator->voting = !counted;
    return counted ? count_votes(coordinator, &all, error) : REKNIT_OK;
}

static bool is_at_work(const rk_nccl_coordinator *coordinator) {
    return coordinator->phase != RK_COORDINATOR_IDLE && coordinator->phase != RK_COORDINATOR_DONE;
}

reknit_status rk_coordinator_drive_groups(rk_nccl_coordinator *world, bool *moved,
                                          rk_error *error) {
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
                rk_shorten_timeout(timeout_ms, RK_MAX(coordinator->vote_at - rk_now_ms(), 1));
        }
    }
    return timeout_ms;
}
