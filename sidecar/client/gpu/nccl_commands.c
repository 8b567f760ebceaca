#include "client/gpu/nccl_commands.h"

#include <sys/eventfd.h>

#include "base/text.h"
#include "client/gpu/group_records.h"
#include "client/gpu/host_memory.h"
#include "client/gpu/nccl_environment.h"
#include "client/gpu/resident.h"
#include "client/gpu/sum_order.h"
#include "client/gpu/wait.h"
#include "client/gpu/watchdog.h"

bool rk_nccl_command_take(rk_gpu *gpu, uint64_t call, rk_command *command) {
    rk_nccl_control *control = rk_gpu_nccl_control(gpu);
    /* Acquire: pairs with the sidecar's release, after which the command is whole. */
    uint64_t serial = atomic_load_explicit(&control->issued, memory_order_acquire);
    if (serial == 0 || serial == gpu->command_serial) {
        return false;
    }
    *command = control->command;
    /* Pairs with the sidecar's fence: if the copy caught part of the next one, this shows it. */
    atomic_thread_fence(memory_order_acquire);
    if (atomic_load_explicit(&control->issued, memory_order_relaxed) != serial ||
        command->call != call) {
        return false;
    }
    gpu->command_serial = serial;
    gpu->commanded = call + 1;
    return true;
}

static const rk_device_call *call_of(const rk_gpu *gpu, const rk_command *command) {
    return &gpu->device_calls[command->call % RK_QUEUE_SLOTS];
}

static rk_watched_comm *comm_of(rk_gpu *gpu, const rk_command *command) {
    return &gpu->comms[command->comm_index % RK_COUNT(gpu->comms)];
}

/* Of a rank of the world. An absent one's is 0, as the lowest contributor stands in for a root. */
static uint32_t nccl_rank_of(const rk_slot_set *slots, uint32_t processes, uint32_t rank) {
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
} nccl_ranks;

static nccl_ranks ranks_of(const rk_gpu *gpu, const rk_command *command) {
    const rk_device_call *call = call_of(gpu, command);
    if (call->group) {
        return (nccl_ranks){call->group->size, call->group->rank, call->signature.root};
    }
    uint32_t processes = (uint32_t)gpu->world->processes;
    return (nccl_ranks){rk_slot_set_count(&command->slots) * processes,
                        nccl_rank_of(&command->slots, processes, (uint32_t)gpu->world->rank),
                        nccl_rank_of(&command->slots, processes, call->signature.root)};
}

/* Tells the sidecar if the same ranks added in another order before. Two have only one order. */
static reknit_status check_sum_order(rk_gpu *gpu, const rk_command *command, nccl_ranks ranks,
                                     rk_group_record *record, rk_error *error) {
    uint64_t order = 0;
    if (ranks.size > 2) {
        RK_TRY(rk_sum_order_measure(gpu, &comm_of(gpu, command)->communicator, ranks.size,
                                    ranks.own, &order, error));
    }
    bool same_ranks = record->group || rk_slot_set_equal(&record->slots, &command->slots);
    rk_nccl_control *control = rk_gpu_nccl_control(gpu);
    control->sum_order = order;
    control->earlier_sum_order = same_ranks ? record->sum_order : 0;
    record->sum_order = order;
    record->slots = command->slots;
    return REKNIT_OK;
}

static reknit_status join_communicator(rk_gpu *gpu, const rk_command *command, nccl_ranks ranks,
                                       rk_error *error) {
    rk_watched_comm *comm = comm_of(gpu, command);
    if (comm->number == command->communicator) {
        return REKNIT_OK;
    }
    /* An abort waits for the whole GPU, so those under way end before a new kernel can hang. */
    RK_TRY(rk_watchdog_abort(comm, error));
    RK_TRY(rk_watchdogs_reap(gpu, false, error));
    RK_TRY(rk_nccl_check_shared_memory(error));
    rk_group_record *record = NULL;
    RK_TRY(rk_group_record_open(gpu, call_of(gpu, command)->group, &record, error));
    reknit_status started =
        rk_communicator_start(&comm->communicator, command->id, ranks.size, ranks.own, error);
    RK_TRY(rk_watchdog_start(comm, command->communicator, error));
    RK_TRY(started);
    /* Again, as NCCL has only now read nccl.conf into the environment. */
    RK_TRY(rk_nccl_check_variables(error));
    RK_TRY(rk_gpu_await_launch(gpu, &comm->communicator, error));
    return check_sum_order(gpu, command, ranks, record, error);
}

/* Out of place, so that the input is still whole after an abort. */
static reknit_status run_collective(rk_gpu *gpu, const rk_command *command, rk_error *error) {
    rk_device *device = &gpu->device;
    const rk_device_call *call = call_of(gpu, command);
    rk_communicator *communicator = &comm_of(gpu, command)->communicator;
    nccl_ranks ranks = ranks_of(gpu, command);
    size_t length = rk_nccl_result_length(&call->signature, ranks.size);
    gpu->in_scratch = 0;
    RK_TRY(rk_device_reserve_scratch(device, length, error));
    RK_TRY(join_communicator(gpu, command, ranks, error));
    RK_TRY(rk_communicator_launch(communicator, &call->signature, ranks.root,
                                  (const void *)(uintptr_t)call->send,
                                  (void *)(uintptr_t)device->scratch, device->work, error));
    RK_TRY(rk_gpu_await_launch(gpu, communicator, error));
    if (call->span.pins) {
        RK_TRY(rk_device_copy(device, RK_TO_HOST, call->span, device->scratch, length, device->work,
                              error));
    }
    RK_TRY(rk_gpu_await_kernel(gpu, communicator, error));
    /* With ranks absent, the result of an allgather has gaps that NCCL's has not. */
    gpu->in_scratch = length >= call->recv_length ? gpu->command_serial : 0;
    return REKNIT_OK;
}

static bool runs_resident(const rk_gpu *gpu, const rk_command *command) {
    return command->kind == RK_COMMAND_RUN && call_of(gpu, command)->resident;
}

static reknit_status carry_out(rk_gpu *gpu, const rk_command *command, rk_error *error) {
    const rk_device_call *call = call_of(gpu, command);
    if (command->kind == RK_COMMAND_STAGE) {
        return rk_gpu_copy_and_drain(gpu, RK_TO_HOST, call->span, call->send, call->send_length,
                                     error);
    }
    if (!gpu->has_nccl) {
        return RK_FAIL(error, REKNIT_SYSTEM, "the sidecar asked for NCCL, and there is none");
    }
    if (runs_resident(gpu, command)) {
        RK_TRY(join_communicator(gpu, command, ranks_of(gpu, command), error));
        return rk_resident_begin(gpu, command, error);
    }
    return command->kind == RK_COMMAND_RUN
               ? run_collective(gpu, command, error)
               : rk_communicator_make_id(&gpu->nccl, rk_gpu_nccl_control(gpu)->id, error);
}

static void answer(const rk_gpu *gpu, const char *failure) {
    rk_nccl_control *control = rk_gpu_nccl_control(gpu);
    control->failed = failure != NULL;
    rk_text_copy(control->reason, sizeof control->reason, failure ? failure : "");
    /* Release: pairs with the sidecar's acquire, after which the answer and the span are whole. */
    atomic_store_explicit(&control->answered, gpu->command_serial, memory_order_release);
    eventfd_write(gpu->world->calls.wake_sidecar, 1);
}

reknit_status rk_nccl_command_run(rk_gpu *gpu, const rk_command *command, rk_error *error) {
    reknit_status status = carry_out(gpu, command, error);
    if (status == REKNIT_OK && runs_resident(gpu, command)) {
        return REKNIT_OK;
    }
    if (status == REKNIT_OK || status == REKNIT_UNAVAILABLE) {
        answer(gpu, status == REKNIT_OK ? NULL : error->text);
    } else if (status != REKNIT_INTERRUPTED) {
        return status;
    }
    if (status == REKNIT_OK) {
        return REKNIT_OK;
    }
    /* An abort leaves the peers with rubbish, which they would report as failures of their own. So
     * the vote must count this one first. */
    rk_gpu_await_withdrawal(gpu);
    RK_TRY(rk_watchdog_abort(comm_of(gpu, command), error));
    return rk_gpu_drain(gpu, gpu->device.work, error);
}

reknit_status rk_nccl_command_continue(rk_gpu *gpu, bool *moved, rk_error *error) {
    reknit_status status = rk_resident_advance(gpu, moved, error);
    if (status == REKNIT_UNAVAILABLE) {
        answer(gpu, error->text);
        return REKNIT_OK;
    }
    return status;
}

reknit_status rk_nccl_reserve_for_replayed(rk_gpu *gpu, const rk_device_call *call,
                                           rk_error *error) {
    if (!gpu->has_nccl || call->nccl_mode != RK_BY_NCCL) {
        return REKNIT_OK;
    }
    size_t length = call->resident ? 0 : RK_MAX(call->send_length, call->recv_length);
    RK_TRY(rk_device_reserve_scratch(&gpu->device, length, error));
    return rk_group_reserve_memory(gpu, call->group, error);
}
