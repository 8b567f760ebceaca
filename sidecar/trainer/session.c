#include "trainer/session.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "shm/checksum.h"
#include "shm/file.h"
#include "shm/mapping.h"

enum {
    AMPLE_BUDGET = 1 << 30
};

reknit_status rk_session_create(rk_journal *journal, const rk_recovery *recovery, uint32_t local,
                                rk_session **session, rk_error *error) {
    static uint64_t sessions;
    rk_session made = {.serial = ++sessions,
                       .local = local,
                       .rank = (uint32_t)recovery->slot * recovery->processes + local,
                       .world_size = recovery->workers * recovery->processes,
                       .cursor = &recovery->cursors[local],
                       .size = journal->arena.size,
                       .granted = RK_INPUT_START,
                       .oldest_view = RK_NO_POSITION,
                       .started_at_ms = rk_now_ms()};
    RK_TRY(rk_shared_file_create("reknit-input", made.size, &made.input_fd, &made.input, error));
    made.queue = (rk_queue *)made.input;
    int pair[2];
    bool paired = socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, pair) == 0;
    made.wake_fd = paired ? pair[0] : -1;
    made.trainer_wake_fd = paired ? pair[1] : -1;
    paired = paired && socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) == 0;
    made.state_fd = paired ? pair[0] : -1;
    made.trainer_state_fd = paired ? pair[1] : -1;
    *session = rk_allocate(1, sizeof made);
    **session = made;
    if (!paired || !rk_shared_file_back(made.input_fd, made.input, (rk_span){0, RK_INPUT_START})) {
        reknit_status status = RK_FAIL_ERRNO(error, "cannot make the trainer's queue");
        rk_session_destroy(*session, journal);
        *session = NULL;
        return status;
    }
    made.queue->budget = journal->arena.budget;
    return REKNIT_OK;
}

void rk_session_send_state(const rk_session *session, const rk_state_message *message) {
    send(session->state_fd, message, sizeof *message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool rk_session_receive_state(const rk_session *session, rk_state_message *message) {
    *message = (rk_state_message){0};
    return recv(session->state_fd, message, sizeof *message, MSG_DONTWAIT) > 0;
}

static void release_pins(rk_session *session, rk_journal *journal, uint64_t consumed) {
    size_t count = 0;
    for (; count < session->pin_count && session->pins[count].call < consumed; count++) {
        rk_arena_unref(&journal->arena, &session->pins[count].span);
    }
    if (count > 0) {
        session->pin_count -= count;
        memmove(session->pins, session->pins + count, session->pin_count * sizeof(rk_pin));
    }
}

void rk_session_pin(rk_session *session, rk_span span) {
    if (span.length > 0) {
        session->pins =
            rk_grow(session->pins, &session->pin_capacity, session->pin_count + 1, sizeof(rk_pin));
        session->pins[session->pin_count++] = (rk_pin){session->completed, span};
    }
}

void rk_session_destroy(rk_session *session, rk_journal *journal) {
    release_pins(session, journal, UINT64_MAX);
    free(session->pins);
    rk_arena_refund(&journal->arena, session->granted - RK_INPUT_START);
    munmap(session->input, session->size);
    close(session->input_fd);
    close(session->wake_fd);
    close(session->trainer_wake_fd);
    close(session->state_fd);
    close(session->trainer_state_fd);
    free(session);
}

/* Inputs grow in whole huge pages, unless they are small or the rounding would be felt. */
static uint64_t round_up(const rk_journal *journal, uint64_t bytes) {
    bool huge = bytes > RK_HUGE_PAGE / 4 && journal->arena.budget > AMPLE_BUDGET;
    uint64_t unit = huge ? RK_HUGE_PAGE : RK_INPUT_UNIT;
    return (RK_MIN(bytes, UINT64_MAX / 2) + unit - 1) / unit * unit;
}

void rk_session_shrink(rk_session *session, rk_journal *journal, uint64_t bytes) {
    uint64_t end = round_up(journal, RK_MAX(bytes, RK_INPUT_START));
    if (end < session->granted && !session->has_request &&
        fallocate(session->input_fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)end,
                  (off_t)(session->granted - end)) == 0) {
        rk_arena_refund(&journal->arena, session->granted - end);
        session->granted = end;
    }
}

reknit_status rk_session_grow(rk_session *session, rk_journal *journal, uint64_t bytes,
                              rk_error *error) {
    if (bytes <= session->granted) {
        return REKNIT_OK;
    }
    uint64_t end = round_up(journal, bytes);
    rk_span pages = {session->granted, end - session->granted};
    RK_TRY(rk_journal_charge(journal, pages.length, error));
    uint64_t start = pages.offset / RK_HUGE_PAGE * RK_HUGE_PAGE; /* this may complete a huge page */
    if (!rk_shared_file_back(session->input_fd, session->input, (rk_span){start, end - start})) {
        rk_arena_refund(&journal->arena, pages.length);
        return RK_FAIL(error, REKNIT_NO_MEMORY, "the system has no %s to spare for shared memory",
                       rk_text_bytes(pages.length).text);
    }
    session->granted += pages.length;
    return REKNIT_OK;
}

bool rk_session_has_granted(const rk_session *session, rk_span *span) {
    if (span->length == 0) {
        span->offset = 0;
        return true;
    }
    return span->offset >= RK_INPUT_START && span->offset <= session->granted &&
           span->length <= session->granted - span->offset;
}

static bool sizes_are_sound(const rk_lent_sizes *sizes) {
    uint64_t most = UINT64_MAX / RK_MAX_RANKS / RK_MAX_PROCESSES;
    return sizes->image < most && sizes->partial < most && sizes->frozen < sizes->image &&
           sizes->previous < sizes->image + sizes->partial * RK_MAX_PROCESSES;
}

static bool input_fits_signature(const rk_session *session, const rk_request *request) {
    bool elastic = session->elastic;
    const rk_signature *signature = &request->signature;
    uint64_t element = rk_type_size(signature->type);
    uint64_t bytes = rk_signature_bytes(signature);
    uint64_t length = request->input.length;
    if (request->input.offset % element != 0) {
        return false;
    }
    bool may_lend_result =
        (signature->kind == RK_CALL_ALLREDUCE || signature->kind == RK_CALL_BROADCAST) &&
        bytes <= RK_STATE_CHUNK_BYTES;
    if (request->lent_result && !may_lend_result) {
        return false;
    }
    if (request->resident) {
        return signature->kind == RK_CALL_ALLREDUCE && rk_request_has_no_span(request);
    }
    if (rk_request_has_no_span(request)) {
        return session->local > 0 && !(elastic && rk_request_uses_messages(request));
    }
    if (signature->kind == RK_CALL_REDUCE_SCATTER) {
        return !elastic && length == bytes; /* NCCL may run it, and then no other check does */
    }
    if (rk_request_uses_messages(request)) {
        return !elastic && !rk_call_ends_segment(signature->kind); /* messages/ checks the rest */
    }
    switch (signature->kind) {
    case RK_CALL_ALLREDUCE:
    case RK_CALL_ALLGATHER:
        return length == bytes;
    case RK_CALL_BROADCAST:
        return length == (elastic || session->rank == signature->root ? bytes : 0);
    case RK_CALL_ALLGATHERV:
        return bytes == 0 ? length == 0 : length % bytes == 0;
    case RK_CALL_CHECKPOINT:
        return !rk_signature_is_boundary(signature) || sizes_are_sound(&request->lent);
    default:
        return length == 0;
    }
}

reknit_status rk_session_read(const rk_session *session, uint64_t call, rk_request *request,
                              rk_error *error) {
    if (call == session->completed && session->has_request) {
        *request = session->request;
        return REKNIT_OK;
    }
    memcpy(request, &session->queue->slots[call % RK_QUEUE_SLOTS].request, sizeof *request);
    request->site[sizeof request->site - 1] = '\0';
    RK_TRY(rk_signature_check(&request->signature, session->world_size, error));
    if (!rk_session_has_granted(session, &request->input) ||
        !rk_session_has_granted(session, &request->local) ||
        !rk_session_has_granted(session, &request->members) ||
        !rk_session_has_granted(session, &request->lengths) ||
        !input_fits_signature(session, request)) {
        return RK_FAIL(error, REKNIT_INVALID, "the input of %s is not where it should be",
                       rk_signature_describe(&request->signature).text);
    }
    if (request->checksum != rk_checksum_request(session->queue, call, request)) {
        return RK_FAIL(error, REKNIT_INVALID, "a request has a wrong checksum");
    }
    return REKNIT_OK;
}

void rk_session_poll(rk_session *session, rk_journal *journal) {
    /* Acquire: pairs with the trainer's release, after which the requests and inputs are whole. It
     * is read first, so that a call finds the room of all that was consumed before it. */
    session->published = atomic_load_explicit(&session->queue->published, memory_order_acquire);
    if (session->pin_count > 0) {
        /* Acquire: pairs with the trainer's release, so its copies end before any reuse. */
        uint64_t consumed = atomic_load_explicit(&session->queue->consumed, memory_order_acquire);
        release_pins(session, journal, RK_MIN(consumed, session->completed));
    }
}

bool rk_session_is_corrupt(const rk_session *session) {
    /* Relaxed: this thread wrote them. */
    return atomic_load_explicit(&session->queue->ended, memory_order_relaxed) != REKNIT_OK ||
           atomic_load_explicit(&session->queue->completed, memory_order_relaxed) !=
               session->completed;
}

reknit_status rk_session_fetch(rk_session *session, rk_error *error) {
    if (rk_session_is_corrupt(session)) {
        return RK_FAIL(error, REKNIT_INVALID, "it has overwritten the sidecar's part");
    }
    /* Else a stale or empty slot would pass for a call, and the disagreement fail the job. */
    if (session->published > session->completed + RK_QUEUE_SLOTS) {
        return RK_FAIL(error, REKNIT_INVALID, "it counts more calls than the queue holds");
    }
    if (!session->has_request && rk_session_has_published(session, session->completed)) {
        RK_TRY(rk_session_read(session, session->completed, &session->request, error));
        session->has_request = true;
    }
    return REKNIT_OK;
}

static void wake_trainer(const rk_session *session) {
    /* Pairs with the trainer's fence: either it sees our store, or we see that it sleeps. */
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&session->queue->trainer_asleep, memory_order_relaxed)) {
        send(session->wake_fd, &(uint64_t){1}, sizeof(uint64_t), MSG_NOSIGNAL);
    }
}

static rk_partial_result *partial_result_of(const rk_session *session) {
    return &session->queue->slots[session->completed % RK_QUEUE_SLOTS].partial_result;
}

void rk_session_show_partial_result(rk_session *session, rk_span settled) {
    rk_partial_result *partial = partial_result_of(session);
    if (settled.length <= session->partial_bytes || !session->request.wants_partial_result) {
        return;
    }
    /* Release, twice: a trainer that acquires either sees what was written before it. */
    atomic_store_explicit(&partial->offset, settled.offset, memory_order_relaxed);
    atomic_store_explicit(&partial->length, settled.length, memory_order_release);
    if (session->partial_bytes == 0) {
        atomic_store_explicit(&partial->attempt, ++session->attempts, memory_order_release);
    }
    session->partial_bytes = settled.length;
    wake_trainer(session);
}

void rk_session_withdraw_partial_result(rk_session *session) {
    if (session->partial_bytes > 0) {
        /* Relaxed: it matters only once the call is complete, which releases it. */
        atomic_store_explicit(&partial_result_of(session)->attempt, 0, memory_order_relaxed);
        session->partial_bytes = 0;
    }
}

void rk_session_answer(rk_session *session, uint64_t position) {
    size_t slot = session->completed % RK_QUEUE_SLOTS;
    session->reply.checksum = rk_checksum_reply(session->completed, &session->reply);
    session->queue->slots[slot].reply = session->reply;
    session->reply = (rk_reply){0};
    session->positions[slot] = position;
    if (session->request.signature.kind == RK_CALL_CHECKPOINT) {
        session->oldest_view = RK_NO_POSITION;
    } else if (session->request.view) {
        session->oldest_view = RK_MIN(session->oldest_view, position);
    }
    if (rk_call_ends_segment(session->request.signature.kind)) {
        session->segment_start = session->completed + 1;
    }
    session->partial_bytes = 0;
    session->has_request = session->past_barrier = false;
    session->ran_live = session->completed + 1 < session->ran_live_until;
    /* Release: pairs with the trainer's acquire, after which the reply and result are whole. */
    atomic_store_explicit(&session->queue->completed, ++session->completed, memory_order_release);
    wake_trainer(session);
}

uint64_t rk_session_oldest_in_use(const rk_session *session) {
    /* Acquire: pairs with the trainer's release, so its copies end before the memory is reused. */
    uint64_t call = atomic_load_explicit(&session->queue->consumed, memory_order_acquire);
    call = RK_MAX(call, session->completed - RK_MIN(session->completed, RK_QUEUE_SLOTS));
    while (call < session->completed &&
           session->positions[call % RK_QUEUE_SLOTS] == RK_NO_POSITION) {
        call++;
    }
    uint64_t unread =
        call < session->completed ? session->positions[call % RK_QUEUE_SLOTS] : RK_NO_POSITION;
    return RK_MIN(unread, session->oldest_view);
}

bool rk_session_all_consumed(const rk_session *session) {
    /* Relaxed: nothing is read or reused on the strength of it. */
    return atomic_load_explicit(&session->queue->consumed, memory_order_relaxed) >=
           session->completed;
}

void rk_session_end(rk_session *session, reknit_status status, const char *reason) {
    rk_text_copy(session->queue->reason, sizeof session->queue->reason, reason);
    /* Release: pairs with the trainer's acquire, after which the reason is whole. */
    atomic_store_explicit(&session->queue->ended, status, memory_order_release);
    wake_trainer(session);
}

bool rk_session_arm_wakeup(rk_session *session) {
    /* Relaxed around a fence that pairs with the trainer's: either it sees that we sleep, or we
     * see its call. */
    atomic_store_explicit(&session->queue->sidecar_asleep, 1, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
    return atomic_load_explicit(&session->queue->published, memory_order_relaxed) ==
               session->published &&
           (session->has_request || session->published <= session->completed);
}

void rk_session_disarm_wakeup(rk_session *session) {
    /* Relaxed: a stale 1 costs the trainer one needless write. */
    atomic_store_explicit(&session->queue->sidecar_asleep, 0, memory_order_relaxed);
}
