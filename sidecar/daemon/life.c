#include "daemon/life.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "shm/file.h"
#include "shm/seal.h"

enum {
    GROWTH_UNIT = 64 * 1024 /* a whole number of pages on every processor */
};

reknit_status rk_life_create(rk_journal *journal, uint32_t local, rk_life **life, rk_error *error) {
    static uint64_t lives;
    const rk_ledger *ledger = journal->ledger;
    rk_life made = {.serial = ++lives,
                    .local = local,
                    .rank = (uint32_t)ledger->slot * ledger->processes + local,
                    .size = journal->arena.size,
                    .granted = RK_INPUT_START,
                    .oldest_view = RK_NO_POSITION,
                    .born_at_ms = rk_now_ms()};
    RK_TRY(rk_shared_file_create("reknit-input", made.size, &made.input_fd, &made.input, error));
    made.queue = (rk_queue *)made.input;
    int bells[2];
    bool paired = socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, bells) == 0;
    made.bell = paired ? bells[0] : -1;
    made.trainers_bell = paired ? bells[1] : -1;
    *life = rk_allocate(1, sizeof made);
    **life = made;
    if (!paired || !rk_shared_file_back(made.input_fd, made.input, (rk_span){0, RK_INPUT_START})) {
        reknit_status status = RK_FAIL_ERRNO(error, "cannot make the trainer's queue");
        rk_life_destroy(*life, journal);
        *life = NULL;
        return status;
    }
    return REKNIT_OK;
}

static void recall_loans(rk_life *life, rk_journal *journal, uint64_t consumed) {
    size_t count = 0;
    for (; count < life->loan_count && life->loans[count].call < consumed; count++) {
        rk_arena_give(&journal->arena, &life->loans[count].span);
    }
    if (count > 0) {
        life->loan_count -= count;
        memmove(life->loans, life->loans + count, life->loan_count * sizeof(rk_loan));
    }
}

void rk_life_lend(rk_life *life, rk_span span) {
    if (span.length > 0) {
        life->loans =
            rk_grow(life->loans, &life->loan_capacity, life->loan_count + 1, sizeof(rk_loan));
        life->loans[life->loan_count++] = (rk_loan){life->completed, span};
    }
}

void rk_life_destroy(rk_life *life, rk_journal *journal) {
    recall_loans(life, journal, UINT64_MAX);
    free(life->loans);
    rk_arena_refund(&journal->arena, life->granted - RK_INPUT_START);
    munmap(life->input, life->size);
    close(life->input_fd);
    close(life->bell);
    close(life->trainers_bell);
    free(life);
}

reknit_status rk_life_grow(rk_life *life, rk_journal *journal, uint64_t bytes, rk_error *error) {
    if (bytes <= life->granted) {
        return REKNIT_OK;
    }
    uint64_t more = RK_MIN(bytes - life->granted, UINT64_MAX / 2);
    rk_span pages = {life->granted, (more + GROWTH_UNIT - 1) / GROWTH_UNIT * GROWTH_UNIT};
    RK_TRY(rk_journal_charge(journal, pages.length, error));
    if (!rk_shared_file_back(life->input_fd, life->input, pages)) {
        rk_arena_refund(&journal->arena, pages.length);
        return RK_FAIL(error, REKNIT_NO_MEMORY, "the system has no %s to spare for shared memory",
                       rk_text_bytes(pages.length).text);
    }
    life->granted += pages.length;
    return REKNIT_OK;
}

static bool is_granted(const rk_life *life, rk_span *span) {
    if (span->length == 0) {
        span->offset = 0;
        return true;
    }
    return span->offset >= RK_INPUT_START && span->offset <= life->granted &&
           span->length <= life->granted - span->offset;
}

static bool input_fits_signature(const rk_request *request, uint32_t rank, bool elastic) {
    const rk_signature *signature = &request->signature;
    uint64_t element = rk_type_size(signature->type);
    uint64_t bytes = rk_signature_bytes(signature);
    uint64_t length = request->input.length;
    if (request->input.offset % element != 0) {
        return false;
    }
    if (rk_request_uses_messages(request)) {
        return !elastic && !rk_call_is_boundary(signature->kind); /* the exchange checks the rest */
    }
    switch (signature->kind) {
    case RK_CALL_ALLREDUCE:
    case RK_CALL_ALLGATHER:
        return length == bytes;
    case RK_CALL_BROADCAST:
        return length == (elastic || rank == signature->root ? bytes : 0);
    case RK_CALL_ALLGATHERV:
        return bytes == 0 ? length == 0 : length % bytes == 0;
    case RK_CALL_CHECKPOINT:
        return true;
    default:
        return length == 0;
    }
}

static bool is_intact(const rk_life *life, uint64_t call, const rk_request *request) {
    const rk_queue *queue = life->queue;
    size_t slot = call % RK_QUEUE_SLOTS;
    return !life->sealed || queue->request_seals[slot] ==
                                rk_seal_request(queue, call, request, queue->steered[slot]);
}

reknit_status rk_life_read(const rk_life *life, uint64_t call, const rk_journal *journal,
                           rk_request *request, rk_error *error) {
    if (call == life->completed && life->has_request) {
        *request = life->request;
        return REKNIT_OK;
    }
    memcpy(request, &life->queue->slots[call % RK_QUEUE_SLOTS].request, sizeof *request);
    request->site[sizeof request->site - 1] = '\0';
    RK_TRY(rk_signature_check(&request->signature, rk_journal_ranks(journal), error));
    if (!is_granted(life, &request->input) || !is_granted(life, &request->local) ||
        !is_granted(life, &request->members) || !is_granted(life, &request->lengths) ||
        !input_fits_signature(request, life->rank, life->elastic)) {
        return RK_FAIL(error, REKNIT_INVALID, "the input of %s is not where it should be",
                       rk_signature_describe(&request->signature).text);
    }
    if (!is_intact(life, call, request)) {
        return RK_FAIL(error, REKNIT_INVALID, "a request has a wrong checksum");
    }
    return REKNIT_OK;
}

void rk_life_look(rk_life *life, rk_journal *journal) {
    /* Acquire: pairs with the trainer's release, after which the requests and inputs are whole. It
     * is read first, so that a call finds the room of all that was consumed before it. */
    life->published = atomic_load_explicit(&life->queue->published, memory_order_acquire);
    if (life->loan_count > 0) {
        /* Acquire: pairs with the trainer's release, so its copies end before any reuse. */
        uint64_t consumed = atomic_load_explicit(&life->queue->consumed, memory_order_acquire);
        recall_loans(life, journal, RK_MIN(consumed, life->completed));
    }
}

bool rk_life_is_defaced(const rk_life *life) {
    /* Relaxed: this thread wrote them. */
    return atomic_load_explicit(&life->queue->ended, memory_order_relaxed) != REKNIT_OK ||
           atomic_load_explicit(&life->queue->completed, memory_order_relaxed) != life->completed;
}

reknit_status rk_life_fetch(rk_life *life, const rk_journal *journal, rk_error *error) {
    if (rk_life_is_defaced(life)) {
        return RK_FAIL(error, REKNIT_INVALID, "it has overwritten the sidecar's part");
    }
    /* Else a stale or empty slot would pass for a call, and the disagreement fail the job. */
    if (life->published > life->completed + RK_QUEUE_SLOTS) {
        return RK_FAIL(error, REKNIT_INVALID, "it counts more calls than the queue holds");
    }
    if (!life->has_request && rk_life_has_published(life, life->completed)) {
        RK_TRY(rk_life_read(life, life->completed, journal, &life->request, error));
        life->has_request = true;
    }
    return REKNIT_OK;
}

static void wake_trainer(const rk_life *life) {
    /* Pairs with the trainer's fence: either it sees our store, or we see that it sleeps. */
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&life->queue->trainer_asleep, memory_order_relaxed)) {
        send(life->bell, &(uint64_t){1}, sizeof(uint64_t), MSG_NOSIGNAL);
    }
}

static rk_preview *preview_of(const rk_life *life) {
    return &life->queue->previews[life->completed % RK_QUEUE_SLOTS];
}

void rk_life_preview(rk_life *life, rk_span settled) {
    rk_preview *preview = preview_of(life);
    /* Relaxed: it came with the request, and a wrong one harms only the trainer. */
    if (settled.length <= life->previewed ||
        !atomic_load_explicit(&preview->wanted, memory_order_relaxed)) {
        return;
    }
    /* Release, twice: a trainer that acquires either sees what was written before it. */
    atomic_store_explicit(&preview->offset, settled.offset, memory_order_relaxed);
    atomic_store_explicit(&preview->length, settled.length, memory_order_release);
    if (life->previewed == 0) {
        atomic_store_explicit(&preview->attempt, ++life->attempts, memory_order_release);
    }
    life->previewed = settled.length;
    wake_trainer(life);
}

void rk_life_withdraw_preview(rk_life *life) {
    if (life->previewed > 0) {
        /* Relaxed: it matters only once the call is complete, which releases it. */
        atomic_store_explicit(&preview_of(life)->attempt, 0, memory_order_relaxed);
        life->previewed = 0;
    }
}

void rk_life_answer(rk_life *life, uint64_t position) {
    size_t slot = life->completed % RK_QUEUE_SLOTS;
    life->queue->slots[slot].reply = life->reply;
    life->queue->reply_seals[slot] = rk_seal_reply(life->completed, &life->reply);
    life->reply = (rk_reply){0};
    life->positions[slot] = position;
    if (life->request.signature.kind == RK_CALL_CHECKPOINT) {
        life->oldest_view = RK_NO_POSITION;
    } else if (life->request.view) {
        life->oldest_view = RK_MIN(life->oldest_view, position);
    }
    life->previewed = 0;
    life->has_request = life->ran_live = life->past_barrier = false;
    /* Release: pairs with the trainer's acquire, after which the reply and result are whole. */
    atomic_store_explicit(&life->queue->completed, ++life->completed, memory_order_release);
    wake_trainer(life);
}

uint64_t rk_life_oldest_in_use(const rk_life *life) {
    /* Acquire: pairs with the trainer's release, so its copies end before the memory is reused. */
    uint64_t call = atomic_load_explicit(&life->queue->consumed, memory_order_acquire);
    call = RK_MAX(call, life->completed - RK_MIN(life->completed, RK_QUEUE_SLOTS));
    while (call < life->completed && life->positions[call % RK_QUEUE_SLOTS] == RK_NO_POSITION) {
        call++;
    }
    uint64_t unread =
        call < life->completed ? life->positions[call % RK_QUEUE_SLOTS] : RK_NO_POSITION;
    return RK_MIN(unread, life->oldest_view);
}

bool rk_life_all_consumed(const rk_life *life) {
    /* Relaxed: nothing is read or reused on the strength of it. */
    return atomic_load_explicit(&life->queue->consumed, memory_order_relaxed) >= life->completed;
}

void rk_life_end(rk_life *life, reknit_status status, const char *reason) {
    rk_text_copy(life->queue->reason, sizeof life->queue->reason, reason);
    /* Release: pairs with the trainer's acquire, after which the reason is whole. */
    atomic_store_explicit(&life->queue->ended, status, memory_order_release);
    wake_trainer(life);
}

bool rk_life_doze(rk_life *life) {
    /* Relaxed around a fence that pairs with the trainer's: either it sees that we sleep, or we
     * see its call. */
    atomic_store_explicit(&life->queue->sidecar_asleep, 1, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
    return atomic_load_explicit(&life->queue->published, memory_order_relaxed) == life->published &&
           (life->has_request || life->published <= life->completed);
}

void rk_life_rouse(rk_life *life) {
    /* Relaxed: a stale 1 costs the trainer one needless write. */
    atomic_store_explicit(&life->queue->sidecar_asleep, 0, memory_order_relaxed);
}
