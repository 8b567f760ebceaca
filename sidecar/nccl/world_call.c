#include "nccl/world_call.h"

#include <inttypes.h>

#include "base/gathered.h"

static rk_nccl_coordinator *find_coordinator(const rk_nccl_world_call *world) {
    const rk_world_call *call = world->call;
    uint32_t processes = call->recovery->processes;
    uint32_t ranks[RK_MAX_WORKERS];
    rk_voters voters = {.ranks = ranks, .size = call->size};
    for (uint32_t member = 0; member < call->size; member++) {
        ranks[member] = call->slots[member] * processes;
        voters.own = (int)call->slots[member] == call->recovery->slot ? member : voters.own;
    }
    return rk_coordinators_find(world->coordinators, 0, processes, voters);
}

static reknit_status refuse_mixed(const rk_world_call *call, const rk_signature *signature,
                                  uint32_t on_device, uint32_t on_host, rk_error *error) {
    return RK_FAIL(error, REKNIT_MISMATCH,
                   "the ranks disagree at call %" PRIu64 ", %s: rank %" PRIu32
                   " passed device memory, and rank %" PRIu32 " host memory%s",
                   call->recovery->held.done, rk_signature_describe(signature).text, on_device,
                   on_host, signature->kind == RK_CALL_REDUCE_SCATTER ? " or uneven blocks" : "");
}

reknit_status rk_nccl_world_call_check_fetch(const rk_nccl_world_call *world,
                                             const rk_pending_fetch *pending, rk_error *error) {
    const rk_recovery *recovery = world->call->recovery;
    const rk_stream_id *stream = &pending->message.stream;
    if (pending->message.segment != RK_VOTE_SEGMENT || stream->channel != 0 ||
        !recovery->in_flight || pending->position != recovery->held.done) {
        return REKNIT_OK;
    }
    RK_TRY(rk_signatures_compare(&pending->call, stream->to, &world->call->entry.signature,
                                 stream->from, pending->position, error));
    return refuse_mixed(world->call, &pending->call, stream->to, stream->from, error);
}

static bool is_by_nccl(const rk_session *session) {
    return rk_nccl_mode_of(&session->request) != RK_NOT_BY_NCCL;
}

static reknit_status compare_processes(const rk_nccl_world_call *world, rk_session *const *sessions,
                                       rk_error *error) {
    const rk_session *first = sessions[0];
    const rk_signature *signature = &first->request.signature;
    for (uint32_t local = 1; local < world->call->recovery->processes; local++) {
        const rk_session *other = sessions[local];
        if (is_by_nccl(other) != is_by_nccl(first)) {
            return is_by_nccl(first)
                       ? refuse_mixed(world->call, signature, first->rank, other->rank, error)
                       : refuse_mixed(world->call, signature, other->rank, first->rank, error);
        }
        if (!other->request.resident != !first->request.resident) {
            return rk_coordinators_refuse_partly_resident(world->coordinators, signature, error);
        }
    }
    return REKNIT_OK;
}

/* Sets *staged once every input is on the host. A reduce-scatter's is needed only after its
 * barrier. The library leaves out a call's span only if all workers have NCCL. */
static reknit_status stage(rk_nccl_coordinator *coordinator, rk_session *const *sessions,
                           bool *staged, rk_error *error) {
    *staged = true;
    for (uint32_t local = 0; local < coordinator->processes; local++) {
        rk_session *session = coordinator->sessions[local] = sessions[local];
        if (rk_request_has_no_span(&session->request)) {
            return RK_FAIL(error, REKNIT_FAILED,
                           "%s needs NCCL, which a worker has failed to load: transport=staged "
                           "does without it",
                           rk_signature_describe(&session->request.signature).text);
        }
        *staged &= !is_by_nccl(session) || rk_request_uses_messages(&session->request) ||
                   rk_nccl_command_stage(&coordinator->commands[local], session);
    }
    return REKNIT_OK;
}

reknit_status rk_nccl_world_call_offer(rk_nccl_world_call *world, rk_session *const *sessions,
                                       uint8_t flags, bool *ordinary, rk_error *error) {
    if (world->coordinator && world->coordinator->staging) {
        return stage(world->coordinator, sessions, ordinary, error);
    }
    RK_TRY(compare_processes(world, sessions, error));
    *ordinary = !is_by_nccl(sessions[0]);
    if (*ordinary) {
        return REKNIT_OK;
    }
    bool gathers = sessions[0]->request.signature.kind == RK_CALL_ALLGATHER;
    rk_result_form form = {.flags = flags | rk_world_call_partial_flag(world->call),
                           .heading = gathers ? rk_gathered_blocks_offset(world->call->size) : 0};
    form.trailer = rk_entry_trailer_length(form.flags, world->call->recovery);
    world->coordinator = world->coordinator ? world->coordinator : find_coordinator(world);
    rk_coordinator_gather(world->coordinator, sessions, form);
    return REKNIT_OK;
}

/* As the same allgather over TCP would have it. */
static void write_heading(const rk_nccl_coordinator *coordinator, uint8_t *into) {
    uint64_t block = rk_nccl_result_length(&coordinator->signature, coordinator->processes);
    memset(into, 0, coordinator->form.heading);
    for (uint32_t i = 0; coordinator->form.heading && i < coordinator->round.voters.size; i++) {
        memcpy(into + i * sizeof block, &block, sizeof block);
    }
}

reknit_status rk_nccl_world_call_journal(rk_nccl_world_call *world, bool *moved, rk_error *error) {
    rk_nccl_coordinator *coordinator = world->coordinator;
    rk_journal *journal = world->call->journal;
    if (coordinator->voter.phase != RK_NCCL_DONE) {
        return REKNIT_OK;
    }
    *moved = true;
    rk_entry entry = {coordinator->signature, rk_coordinator_take_result(coordinator),
                      coordinator->round.all.flags};
    if (!coordinator->voter.resident) {
        write_heading(coordinator, rk_journal_bytes(journal, entry.span));
        rk_world_call_complete_with(world->call, entry);
        return REKNIT_OK;
    }
    for (uint32_t i = 0; i < coordinator->voter.offered; i++) {
        entry.signature = coordinator->offered[i];
        RK_TRY(rk_journal_alloc(journal, coordinator->form.trailer, &entry.span, error));
        rk_world_call_complete_with(world->call, entry);
    }
    return REKNIT_OK;
}

/* A borrower has restarted, so a resident call may hang on it, with no vote to end that. A thread
 * that waits for the whole GPU meanwhile, in cudaFree say, would keep the trainer from lending. */
void rk_nccl_world_call_make_way_for_lending(const rk_nccl_world_call *world) {
    rk_nccl_coordinator *coordinator = world->coordinator;
    for (uint32_t local = 0;
         coordinator && coordinator->voter.has_communicator && local < coordinator->processes;
         local++) {
        const rk_session *session = coordinator->sessions[local];
        if (session && session->exporting && session->exports_to_borrower) {
            rk_coordinator_lose_trainer(coordinator);
        }
    }
}
