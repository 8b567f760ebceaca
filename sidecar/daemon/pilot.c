#include "daemon/pilot.h"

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

static const rk_ledger *ledger_of(const rk_pilot *pilot) {
    return pilot->call->journal->ledger;
}

static rk_pilot *world_of(rk_pilot *pilot) {
    return pilot->world ? pilot->world : pilot;
}

static uint32_t crew_size(const rk_pilot *pilot) {
    return pilot->world ? 1 : ledger_of(pilot)->processes;
}

static uint32_t ranks_of(const rk_pilot *pilot) {
    return pilot->world ? pilot->caucus.size : pilot->call->size * crew_size(pilot);
}

/* NULL if the life that joined the call has ended. */
static rk_life *crewed_life(const rk_pilot *pilot, uint32_t hand) {
    rk_life *life = pilot->trainers[hand].life;
    return life && life->serial == pilot->crew[hand].life ? life : NULL;
}

static void stand_down(rk_pilot *pilot) {
    for (uint32_t hand = 0; hand < crew_size(pilot); hand++) {
        rk_crew_withdraw(&pilot->crew[hand], crewed_life(pilot, hand));
    }
    rk_caucus_cancel(&pilot->caucus);
    rk_arena_give(&pilot->call->journal->arena, &pilot->result);
    pilot->phase = RK_PILOT_IDLE;
    pilot->voting = false;
}

static void abort_call(rk_pilot *pilot, const char *cause, const char *why) {
    if (pilot->phase == RK_PILOT_RUNNING) {
        rk_slot_set_text members = rk_caucus_describe(&pilot->caucus);
        rk_log(RK_WARN, "nccl_aborted",
               RK_FIELDS(RK_NUMBER("slot", ledger_of(pilot)->slot),
                         RK_NUMBER("call", ledger_of(pilot)->held.done), RK_TEXT("cause", cause),
                         RK_TEXT("members", members.text)),
               "NCCL's %s is aborted, as %s. It will be run again, or served from the journal.",
               rk_signature_describe(&pilot->signature).text, why);
    }
    for (uint32_t hand = 0; hand < crew_size(pilot); hand++) {
        rk_life *life = crewed_life(pilot, hand);
        if (life) {
            /* Relaxed: nothing is read on the strength of it. */
            atomic_store_explicit(rk_queue_discarded(life->queue, pilot->command.berth),
                                  world_of(pilot)->communicators, memory_order_relaxed);
        }
    }
    stand_down(pilot);
    pilot->has_communicator = false;
}

void rk_pilot_abandon(rk_pilot *pilot) {
    const char *why = "the ring has changed";
    abort_call(pilot, "epoch", why);
    while (pilot->next) {
        rk_pilot *group = pilot->next;
        pilot->next = group->next;
        abort_call(group, "epoch", why);
        rk_caucus_close(&group->caucus);
        free(group);
    }
    pilot->staging = pilot->told_of_staging = false;
    pilot->failures = 0;
}

void rk_pilot_give_up(rk_pilot *pilot) {
    if (pilot && (pilot->phase == RK_PILOT_NAMING || pilot->phase == RK_PILOT_RUNNING)) {
        abort_call(pilot, "trainer", "a member has left it");
    } else if (pilot) {
        stand_down(pilot);
    }
}

static rk_pilot *add_pilot(rk_pilot *world, uint32_t local, uint32_t berth,
                           const rk_caucus *caucus) {
    rk_pilot *pilot = rk_allocate(1, sizeof *pilot);
    *pilot = (rk_pilot){.call = world->call,
                        .trainers = &world->trainers[local],
                        .settings = world->settings,
                        .herald = world->herald,
                        .next = world->next,
                        .world = world,
                        .caucus = *caucus,
                        .command.berth = berth};
    rk_caucus_open(&pilot->caucus);
    return world->next = pilot;
}

rk_pilot *rk_pilot_of_group(rk_pilot *world, uint32_t local, const rk_caucus *wanted) {
    uint32_t berths = 0;
    for (rk_pilot *pilot = world->next; pilot; pilot = pilot->next) {
        rk_caucus *caucus = &pilot->caucus;
        if (pilot->trainers->local != local) {
            continue;
        }
        berths++;
        if (caucus->group != wanted->group || caucus->size != wanted->size) {
            continue;
        }
        if (caucus->subject != wanted->subject) {
            rk_pilot_give_up(pilot);
            caucus->subject = wanted->subject;
            caucus->round = 0;
        }
        return pilot;
    }
    return berths < RK_GROUP_BERTHS ? add_pilot(world, local, berths + 1, wanted) : NULL;
}

static void enter(rk_pilot *pilot, rk_pilot_phase phase) {
    pilot->phase = phase;
    pilot->began_at = rk_now_ms();
    pilot->vote_at = pilot->began_at + VOTE_EVERY_MS;
    pilot->ballot = (rk_ballot){0};
}

static bool is_steered(const rk_life *life) {
    return !rk_request_uses_messages(&life->request) &&
           rk_crew_steered(life, life->completed, &life->request.signature);
}

void rk_pilot_gather(rk_pilot *pilot) {
    if (pilot->phase != RK_PILOT_IDLE) {
        return;
    }
    enter(pilot, RK_PILOT_GATHERING);
    pilot->signature = pilot->trainers[0].life->request.signature;
    pilot->failure.text[0] = '\0';
    for (uint32_t hand = 0; hand < crew_size(pilot); hand++) {
        const rk_life *life = pilot->trainers[hand].life;
        pilot->has_communicator &= life->serial == pilot->crew[hand].life;
        pilot->crew[hand] = (rk_crew){.life = life->serial};
        if (life->queue->steering.lacks_nccl) {
            rk_slot_set_add(&pilot->ballot.without_nccl, (uint32_t)ledger_of(pilot)->slot);
        }
    }
    pilot->ballot.needs_communicator = !pilot->has_communicator;
}

reknit_status rk_pilot_offer(rk_pilot *pilot, uint8_t flags, bool *ordinary, rk_error *error) {
    const rk_life *first = pilot->trainers[0].life;
    bool steered = is_steered(first);
    *ordinary = !steered || pilot->staging;
    for (uint32_t local = 0; local < ledger_of(pilot)->processes; local++) {
        rk_life *life = pilot->trainers[local].life;
        if (pilot->staging) {
            *ordinary &= !is_steered(life) || rk_crew_stage(&pilot->crew[local], life);
        } else if (is_steered(life) != steered) {
            return rk_live_call_refuse_mixed(pilot->call, &first->request.signature,
                                             steered ? first->rank : life->rank,
                                             steered ? life->rank : first->rank, error);
        }
    }
    if (steered && !pilot->staging) {
        pilot->flags = flags;
        rk_pilot_gather(pilot);
    }
    return REKNIT_OK;
}

static void note_failure(rk_pilot *pilot, uint32_t rank, const char *reason) {
    pilot->ballot.nccl_failed = true;
    rk_error_set(&pilot->failure, "on rank %" PRIu32 ", %.*s", rank, RK_STEERING_REASON_SIZE - 1,
                 reason);
    rk_text_mend(pilot->failure.text);
}

/* Keeps the first process's copy. The world's is laid out as the same call over TCP would be. */
static reknit_status keep_result(rk_pilot *pilot, const rk_life *life, rk_error *error) {
    rk_journal *journal = pilot->call->journal;
    uint32_t slots = pilot->call->size;
    bool has_heading = pilot->signature.kind == RK_CALL_ALLGATHER && !pilot->world;
    uint64_t heading = has_heading ? rk_gathered_blocks_offset(slots) : 0;
    uint64_t length = rk_steered_length(&pilot->signature, ranks_of(pilot));
    if (life->request.local.length < length || (pilot->world && length == 0)) {
        note_failure(pilot, life->rank, "the trainer left no room for the result");
        return REKNIT_OK;
    }
    RK_TRY(pilot->world
               ? rk_journal_take(journal, length, &pilot->result, error)
               : rk_live_call_take_entry(pilot->call, heading + length, &pilot->result, error));
    uint8_t *into = rk_journal_bytes(journal, pilot->result);
    memset(into, 0, heading);
    for (uint32_t i = 0; has_heading && i < slots; i++) {
        uint64_t block = length / slots;
        memcpy(into + i * sizeof block, &block, sizeof block);
    }
    memcpy(into + heading, life->input + life->request.local.offset, length);
    return REKNIT_OK;
}

/* So that all the attempts together take no longer than a wait for a worker may. */
static int64_t patience_ms(const rk_pilot *pilot) {
    return RK_MAX(pilot->settings->rejoin_timeout_ms / MOST_FAILURES,
                  pilot->settings->heartbeat_timeout_ms);
}

static void hear(rk_pilot *pilot, const rk_crew *crew, const rk_life *life) {
    const rk_steering *steering = &life->queue->steering;
    if (!rk_crew_has_answered(crew, life)) {
        pilot->ballot.not_yet = true;
        if (rk_now_ms() - pilot->began_at > patience_ms(pilot)) {
            rk_error late;
            rk_error_set(&late, "it did not end within %s",
                         rk_text_duration(patience_ms(pilot)).text);
            note_failure(pilot, life->rank, late.text);
        }
    } else if (steering->failed) {
        note_failure(pilot, life->rank, steering->reason);
    } else if (pilot->phase == RK_PILOT_NAMING) {
        memcpy(pilot->ballot.id, steering->id, sizeof steering->id);
    }
}

static reknit_status fill_ballot(rk_pilot *pilot, rk_error *error) {
    rk_ballot *ballot = &pilot->ballot;
    ballot->not_yet = false;
    for (uint32_t hand = 0; hand < crew_size(pilot); hand++) {
        const rk_life *life = crewed_life(pilot, hand);
        if (!life) {
            ballot->trainer_lost = true;
        } else if (pilot->crew[hand].order) {
            hear(pilot, &pilot->crew[hand], life);
        }
    }
    bool done = !ballot->not_yet && !ballot->trainer_lost && !ballot->nccl_failed;
    if (done && pilot->phase == RK_PILOT_RUNNING && pilot->result.length == 0) {
        return keep_result(pilot, pilot->trainers[0].life, error);
    }
    return REKNIT_OK;
}

static void order_all(rk_pilot *pilot, rk_command_kind kind, uint32_t hands) {
    pilot->command.kind = kind;
    for (uint32_t hand = 0; hand < hands; hand++) {
        rk_life *life = crewed_life(pilot, hand);
        if (life) {
            rk_crew_order(&pilot->crew[hand], life, pilot->command);
        }
    }
}

static bool has_first_rank(const rk_pilot *pilot) {
    return pilot->world ? pilot->caucus.own == 0
                        : (int)pilot->call->slots[0] == ledger_of(pilot)->slot;
}

static void fall_back(rk_pilot *pilot, const rk_slot_set *without_nccl) {
    rk_slot_set_text ranks = rk_slot_set_describe(without_nccl, ledger_of(pilot)->processes);
    const char *pod = pilot->call->roster->slots[rk_slot_set_lowest(without_nccl)].member.pod;
    if (!world_of(pilot)->told_of_staging) {
        rk_announce(
            pilot->herald, RK_WARN, "nccl_missing",
            RK_FIELDS(RK_TEXT("ranks", ranks.text), RK_TEXT("peer", pod)),
            "Rank %s (%s) cannot load NCCL, so device buffers go through host memory and TCP.",
            ranks.text, pod);
    }
    stand_down(pilot);
    pilot->staging = world_of(pilot)->told_of_staging = true;
}

static reknit_status start_over(rk_pilot *pilot, const rk_ballot *all, rk_error *error) {
    if (all->trainer_lost) {
        abort_call(pilot, "trainer", "a trainer has ended");
        pilot->failures = 0;
        return REKNIT_OK;
    }
    bool saw_it = pilot->failure.text[0];
    rk_error why;
    rk_error_set(&why, "it failed %s", saw_it ? pilot->failure.text : "on another worker");
    abort_call(pilot, "error", why.text);
    if (++pilot->failures < MOST_FAILURES || !saw_it) {
        return REKNIT_OK;
    }
    return RK_FAIL(error, REKNIT_FAILED,
                   "NCCL failed %" PRIu32 " times in a row in %s, last %s. NCCL_DEBUG=WARN tells "
                   "more, and transport=staged does without NCCL",
                   pilot->failures, rk_signature_describe(&pilot->signature).text,
                   pilot->failure.text);
}

/* The trainers may take the result from their devices. The reply releases that. */
static void tell_that_it_is_kept(const rk_pilot *pilot) {
    for (uint32_t hand = 0; hand < crew_size(pilot); hand++) {
        rk_life *life = crewed_life(pilot, hand);
        if (life) {
            life->queue->steering.kept = pilot->crew[hand].order;
            life->ran_live = true;
        }
    }
}

rk_span rk_pilot_take_result(rk_pilot *pilot) {
    rk_span result = pilot->result;
    pilot->result = (rk_span){0};
    tell_that_it_is_kept(pilot);
    stand_down(pilot);
    return result;
}

static void complete(rk_pilot *pilot) {
    const rk_ledger *ledger = ledger_of(pilot);
    if (!pilot->has_communicator) {
        rk_slot_set_text members = rk_caucus_describe(&pilot->caucus);
        rk_log(RK_INFO, "nccl_ready",
               RK_FIELDS(RK_NUMBER("slot", ledger->slot), RK_NUMBER("ranks", ranks_of(pilot)),
                         RK_NUMBER("call", ledger->held.done), RK_TEXT("members", members.text)),
               "A new NCCL communicator of %" PRIu32 " ranks has carried its first call.",
               ranks_of(pilot));
    }
    pilot->has_communicator = true;
    pilot->failures = 0;
    pilot->phase = RK_PILOT_LANDED;
    if (!pilot->world) {
        rk_span result = rk_pilot_take_result(pilot);
        rk_live_call_complete_with(pilot->call, &result);
    }
}

static reknit_status count_votes(rk_pilot *pilot, const rk_ballot *all, rk_error *error) {
    const rk_ledger *ledger = ledger_of(pilot);
    if (all->trainer_lost || all->nccl_failed) {
        return start_over(pilot, all, error);
    }
    if (rk_slot_set_count(&all->without_nccl) > 0) {
        uint32_t first = rk_slot_set_lowest(&all->without_nccl);
        if (first >= ledger->workers) {
            return RK_FAIL(error, REKNIT_FAILED, "a member's vote is malformed");
        }
        fall_back(pilot, &all->without_nccl);
    } else if (all->not_yet) {
        pilot->vote_at = rk_now_ms() + VOTE_EVERY_MS;
    } else if (all->needs_communicator) {
        pilot->has_communicator = false;
        enter(pilot, RK_PILOT_NAMING);
        order_all(pilot, RK_COMMAND_MAKE_ID, has_first_rank(pilot));
    } else if (pilot->phase == RK_PILOT_RUNNING) {
        complete(pilot);
    } else {
        if (pilot->phase == RK_PILOT_NAMING) {
            pilot->command.communicator = ++world_of(pilot)->communicators;
            pilot->command.slots = ledger->contributors;
            memcpy(pilot->command.id, all->id, sizeof all->id);
        }
        enter(pilot, RK_PILOT_RUNNING);
        order_all(pilot, RK_COMMAND_RUN, crew_size(pilot));
    }
    return REKNIT_OK;
}

reknit_status rk_pilot_drive(rk_pilot *pilot, bool *moved, rk_error *error) {
    const rk_ballot *own = &pilot->ballot;
    if (!pilot->voting) {
        RK_TRY(fill_ballot(pilot, error));
        bool urgent = own->trainer_lost || own->nccl_failed;
        if (own->not_yet && !urgent && rk_now_ms() < pilot->vote_at) {
            return REKNIT_OK;
        }
        RK_TRY(pilot->world
                   ? rk_caucus_cast(&pilot->caucus, &pilot->signature, own, sizeof *own, error)
                   : rk_live_call_start_vote(pilot->call, &pilot->signature, pilot->flags, own,
                                             sizeof *own, error));
        pilot->voting = *moved = true;
    }
    rk_ballot all = {0};
    bool counted = false;
    RK_TRY(pilot->world ? rk_caucus_count(&pilot->caucus, &all, &counted, error)
                        : rk_live_call_drive_vote(pilot->call, &all, &counted, moved, error));
    *moved |= counted;
    pilot->voting = !counted;
    return counted ? count_votes(pilot, &all, error) : REKNIT_OK;
}

static bool is_at_work(const rk_pilot *pilot) {
    return pilot->phase != RK_PILOT_IDLE && pilot->phase != RK_PILOT_LANDED;
}

reknit_status rk_pilot_drive_groups(rk_pilot *world, bool *moved, rk_error *error) {
    for (rk_pilot *pilot = world->next; pilot; pilot = pilot->next) {
        RK_TRY(is_at_work(pilot) ? rk_pilot_drive(pilot, moved, error) : REKNIT_OK);
    }
    return REKNIT_OK;
}

const rk_pilot *rk_pilot_at_work(const rk_pilot *world) {
    const rk_pilot *pilot = world;
    while (pilot && !is_at_work(pilot)) {
        pilot = pilot->next;
    }
    return pilot;
}

int64_t rk_pilot_timeout(const rk_pilot *pilot, int64_t timeout_ms) {
    for (; pilot; pilot = pilot->next) {
        if (is_at_work(pilot) && !pilot->voting) {
            timeout_ms = rk_shorten_timeout(timeout_ms, RK_MAX(pilot->vote_at - rk_now_ms(), 1));
        }
    }
    return timeout_ms;
}
