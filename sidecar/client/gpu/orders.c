#include <sys/eventfd.h>

#include "base/text.h"
#include "client/gpu/state.h"

static rk_nccl_control *steering_of(const rk_gpu *gpu) {
    return &gpu->world->calls.queue->nccl_control;
}

static bool is_withdrawn(const rk_gpu *gpu) {
    /* Relaxed: nothing is read on the strength of it. */
    return atomic_load_explicit(&steering_of(gpu)->issued, memory_order_relaxed) != gpu->obeyed;
}

bool rk_orders_take(rk_gpu *gpu, uint64_t call, rk_command *command) {
    rk_nccl_control *nccl_control = steering_of(gpu);
    /* Acquire: pairs with the sidecar's release, after which the command is whole. */
    uint64_t serial = atomic_load_explicit(&nccl_control->issued, memory_order_acquire);
    if (serial == 0 || serial == gpu->obeyed) {
        return false;
    }
    *command = nccl_control->command;
    /* Pairs with the sidecar's fence: if the copy caught part of the next order, this shows it. */
    atomic_thread_fence(memory_order_acquire);
    if (atomic_load_explicit(&nccl_control->issued, memory_order_relaxed) != serial ||
        command->call != call) {
        return false;
    }
    gpu->obeyed = serial;
    return true;
}

/* The one wait that depends on other ranks. It polls NCCL's error, the stream and the abort flag,
 * which the sidecar also raises at its deadline. INTERRUPTED if it is to be given up. */
static reknit_status await_nccl(rk_gpu *gpu, rk_berth *berth, bool and_stream, rk_error *error) {
    const rk_device *device = &gpu->device;
    for (;;) {
        bool idle = true;
        bool ready = false;
        /* The stream first, as a kernel that fails or is aborted also ends. */
        if (and_stream) {
            CUresult answer = device->cuda.cuStreamQuery(device->work);
            RK_TRY(rk_device_progress(device, answer, &idle, error));
        }
        RK_TRY(rk_communicator_poll(&berth->communicator, &ready, error));
        if (idle && ready) {
            return REKNIT_OK;
        }
        RK_TRY(is_withdrawn(gpu) ? REKNIT_INTERRUPTED : rk_pump_rest(gpu));
    }
}

static const rk_passage *passage_of(const rk_gpu *gpu, const rk_command *command) {
    return &gpu->passages[command->call % RK_QUEUE_SLOTS];
}

static rk_berth *berth_of(rk_gpu *gpu, const rk_command *command) {
    bool in_group = passage_of(gpu, command)->among != NULL;
    return &gpu->berths[in_group ? command->comm_index % RK_COUNT(gpu->berths) : 0];
}

/* Of a rank of the world. An absent one's is 0, as the lowest contributor stands in for a root. */
static uint32_t place_among(const rk_slot_set *slots, uint32_t processes, uint32_t rank) {
    uint32_t slot = rank / processes;
    uint32_t before = 0;
    for (uint32_t other = 0; other < slot; other++) {
        before += rk_slot_set_has(slots, other);
    }
    return rk_slot_set_has(slots, slot) ? before * processes + rank % processes : 0;
}

/* A call's ranks, as NCCL counts them. */
typedef struct {
    uint32_t size;
    uint32_t own;
    uint32_t root;
} places;

static places places_of(const rk_gpu *gpu, const rk_command *command) {
    const rk_passage *passage = passage_of(gpu, command);
    if (passage->among) {
        return (places){passage->among->size, passage->among->rank, passage->signature.root};
    }
    uint32_t processes = (uint32_t)gpu->world->processes;
    return (places){rk_slot_set_count(&command->slots) * processes,
                    place_among(&command->slots, processes, (uint32_t)gpu->world->rank),
                    place_among(&command->slots, processes, passage->signature.root)};
}

static reknit_status join_communicator(rk_gpu *gpu, const rk_command *command, places ranks,
                                       rk_error *error) {
    rk_berth *berth = berth_of(gpu, command);
    if (berth->number == command->communicator) {
        return REKNIT_OK;
    }
    /* An abort waits for the whole GPU, so those under way end before a new kernel can hang. */
    RK_TRY(rk_watchdog_abort(berth, error));
    RK_TRY(rk_watchdogs_reap(gpu, false, error));
    reknit_status started =
        rk_communicator_start(&berth->communicator, command->id, ranks.size, ranks.own, error);
    RK_TRY(rk_watchdog_start(berth, command->communicator, error));
    RK_TRY(started);
    return await_nccl(gpu, berth, false, error);
}

/* Out of place, so that the input is still whole after an abort. */
static reknit_status run(rk_gpu *gpu, const rk_command *command, const rk_passage *passage,
                         rk_error *error) {
    const reknit_world *world = gpu->world;
    rk_device *device = &gpu->device;
    rk_berth *berth = berth_of(gpu, command);
    places ranks = places_of(gpu, command);
    size_t length = rk_nccl_result_length(&passage->signature, ranks.size);
    gpu->in_scratch = 0;
    RK_TRY(rk_device_reserve_scratch(device, length, error));
    RK_TRY(join_communicator(gpu, command, ranks, error));
    RK_TRY(rk_communicator_launch(&berth->communicator, &passage->signature, ranks.root,
                                  (const void *)(uintptr_t)passage->send,
                                  (void *)(uintptr_t)device->scratch, device->work, error));
    RK_TRY(await_nccl(gpu, berth, false, error));
    if (passage->among || world->rank % world->processes == 0) {
        RK_TRY(rk_device_copy(device, RK_TO_HOST, passage->span, device->scratch, length,
                              device->work, error));
    }
    RK_TRY(await_nccl(gpu, berth, true, error));
    /* With ranks absent, the result of an allgather has gaps that NCCL's has not. */
    gpu->in_scratch = length >= passage->recv_length ? gpu->obeyed : 0;
    return REKNIT_OK;
}

static reknit_status carry_out(rk_gpu *gpu, const rk_command *command, rk_error *error) {
    const rk_passage *passage = passage_of(gpu, command);
    if (command->kind == RK_COMMAND_STAGE) {
        RK_TRY(rk_device_copy(&gpu->device, RK_TO_HOST, passage->span, passage->send,
                              passage->send_length, gpu->device.work, error));
        return rk_pump_drain(gpu, error);
    }
    if (!gpu->has_nccl) {
        return RK_FAIL(error, REKNIT_SYSTEM, "the sidecar ordered NCCL, and there is none");
    }
    return command->kind == RK_COMMAND_RUN
               ? run(gpu, command, passage, error)
               : rk_communicator_make_id(&gpu->nccl, steering_of(gpu)->id, error);
}

static void answer(const rk_gpu *gpu, const char *failure) {
    rk_nccl_control *nccl_control = steering_of(gpu);
    nccl_control->failed = failure != NULL;
    rk_text_copy(nccl_control->reason, sizeof nccl_control->reason, failure ? failure : "");
    /* Release: pairs with the sidecar's acquire, after which the answer and the span are whole. */
    atomic_store_explicit(&nccl_control->answered, gpu->obeyed, memory_order_release);
    eventfd_write(gpu->world->calls.wake_sidecar, 1);
}

reknit_status rk_orders_obey(rk_gpu *gpu, const rk_command *command, rk_error *error) {
    reknit_status status = carry_out(gpu, command, error);
    if (status == REKNIT_OK || status == REKNIT_UNAVAILABLE) {
        answer(gpu, status == REKNIT_OK ? NULL : error->text);
    } else if (status != REKNIT_INTERRUPTED) {
        return status;
    }
    if (status == REKNIT_OK) {
        return REKNIT_OK;
    }
    RK_TRY(rk_watchdog_abort(berth_of(gpu, command), error));
    return rk_pump_drain(gpu, error);
}
