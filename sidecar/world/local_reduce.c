#include "world/local_reduce.h"

#include <xxhash.h>

#include "base/copy.h"
#include "protocol/recovery/processes.h"

uint64_t rk_local_input_hash(const rk_request *request, const uint8_t *input,
                             const rk_slot_set *contributors, uint32_t rank, uint32_t processes) {
    const rk_signature *signature = &request->signature;
    bool counts = signature->kind != RK_CALL_BROADCAST ||
                  rank == rk_processes_broadcast_source(signature->root, contributors, processes);
    return XXH3_64bits(input + request->input.offset, counts ? request->input.length : 0);
}

static const uint8_t *input_of(const rk_local_input *part) {
    return part->input + part->request->input.offset;
}

static reknit_status reduce(rk_journal *journal, const rk_kernels *kernels,
                            const rk_local_input *parts, uint32_t processes, rk_span *combined,
                            rk_error *error) {
    const rk_signature *signature = &parts[0].request->signature;
    RK_TRY(rk_journal_alloc(journal, parts[0].request->input.length, combined, error));
    uint8_t *into = rk_journal_bytes(journal, *combined);
    rk_copy(into, input_of(&parts[0]), combined->length);
    for (uint32_t local = 1; local < processes; local++) {
        kernels->combine(signature->type, signature->op, into, input_of(&parts[local]),
                         signature->count);
    }
    return REKNIT_OK;
}

static reknit_status concatenate(rk_journal *journal, const rk_local_input *parts, uint32_t count,
                                 bool with_lengths, rk_span *combined, rk_error *error) {
    uint64_t at = with_lengths ? count * sizeof(uint64_t) : 0;
    uint64_t total = at;
    for (uint32_t i = 0; i < count; i++) {
        total += parts[i].request->input.length;
    }
    RK_TRY(rk_journal_alloc(journal, total, combined, error));
    uint8_t *into = rk_journal_bytes(journal, *combined);
    for (uint32_t i = 0; i < count; i++) {
        uint64_t length = parts[i].request->input.length;
        if (with_lengths) {
            memcpy(into + i * sizeof length, &length, sizeof length);
        }
        rk_copy(into + at, input_of(&parts[i]), length);
        at += length;
    }
    return REKNIT_OK;
}

static reknit_status combine(rk_journal *journal, const rk_kernels *kernels,
                             const rk_local_input *parts, uint32_t processes,
                             rk_signature *signature, rk_span *combined, rk_error *error) {
    switch (signature->kind) {
    case RK_CALL_ALLREDUCE:
        return reduce(journal, kernels, parts, processes, combined, error);
    case RK_CALL_ALLGATHER:
        signature->count *= processes;
        return concatenate(journal, parts, processes, false, combined, error);
    case RK_CALL_ALLGATHERV:
        signature->type = REKNIT_UINT8;
        signature->count = 1;
        return concatenate(journal, parts, processes, true, combined, error);
    default:
        return concatenate(journal, parts, 1, false, combined, error);
    }
}

reknit_status rk_local_reduce(rk_journal *journal, const rk_recovery *recovery,
                              const rk_kernels *kernels, const rk_local_input *parts,
                              rk_collective_call *call, rk_span *combined, rk_error *error) {
    rk_signature *signature = &call->signature;
    *call = (rk_collective_call){.signature = parts[0].request->signature,
                                 .inputs_per_rank = recovery->processes};
    if (rk_call_is_addressed(signature->kind)) {
        *signature = (rk_signature){.kind = RK_CALL_BARRIER}; /* the messages come after it */
        return REKNIT_OK;
    }
    if (signature->kind == RK_CALL_BROADCAST) {
        uint32_t source = rk_processes_broadcast_source(signature->root, &recovery->contributors,
                                                        recovery->processes);
        signature->root = source / recovery->processes;
        if ((int)signature->root != recovery->slot) {
            return REKNIT_OK;
        }
        parts += source % recovery->processes;
    }
    if (recovery->processes == 1) {
        call->input = input_of(parts);
        call->input_length = parts->request->input.length;
        return REKNIT_OK;
    }
    RK_TRY(combine(journal, kernels, parts, recovery->processes, signature, combined, error));
    call->input = rk_journal_bytes(journal, *combined);
    call->input_length = combined->length;
    return REKNIT_OK;
}

/* With several processes, a slot's local part is each one's length as a uint64_t, and then their
 * parts. The lengths together and each part are padded to a multiple of 64 bytes. */
static uint64_t padded(uint64_t length) {
    return (length + RK_SPAN_ALIGNMENT - 1) / RK_SPAN_ALIGNMENT * RK_SPAN_ALIGNMENT;
}

reknit_status rk_local_stage_checkpoint(rk_journal *journal, const rk_recovery *recovery,
                                        const rk_local_input *parts, rk_error *error) {
    uint32_t processes = recovery->processes;
    uint64_t lengths[RK_MAX_PROCESSES] = {0};
    uint64_t total = 0;
    for (uint32_t local = 0; local < processes; local++) {
        lengths[local] = parts[local].request->local.length;
        total += padded(lengths[local]);
    }
    rk_worker_checkpoint checkpoint = rk_processes_checkpoint(recovery, lengths);
    const rk_local_input *shared = &parts[checkpoint.shared_from];
    RK_TRY(rk_journal_stage(journal, shared->request->signature.count, shared->input,
                            shared->request->input,
                            processes == 1 ? shared->request->local : (rk_span){0}, error));
    if (processes == 1 || !checkpoint.has_local) {
        return REKNIT_OK;
    }
    uint64_t at = padded(processes * sizeof(uint64_t));
    rk_span *own = &journal->staged.locals[recovery->slot];
    RK_TRY(rk_journal_alloc(journal, at + total, own, error));
    uint8_t *into = rk_journal_bytes(journal, *own);
    memset(into, 0, at);
    for (uint32_t local = 0; local < processes; local++) {
        rk_span part = parts[local].request->local;
        memcpy(into + local * sizeof part.length, &part.length, sizeof part.length);
        rk_copy(into + at, parts[local].input + part.offset, part.length);
        memset(into + at + part.length, 0, padded(part.length) - part.length);
        at += padded(part.length);
    }
    return REKNIT_OK;
}

rk_span rk_local_checkpoint_part(const rk_journal *journal, const rk_recovery *recovery,
                                 uint32_t local) {
    rk_span own = journal->committed.locals[recovery->slot];
    uint32_t processes = recovery->processes;
    if (processes == 1 || own.length == 0) {
        return own;
    }
    rk_reader lengths = rk_reader_of(rk_journal_bytes(journal, own), own.length);
    uint64_t at = padded(processes * sizeof(uint64_t));
    for (uint32_t before = 0; before < local; before++) {
        at += padded(rk_get_u64(&lengths));
    }
    return (rk_span){own.offset + at, rk_get_u64(&lengths)};
}
