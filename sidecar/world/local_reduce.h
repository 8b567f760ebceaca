/* Makes one slot's input out of those of its processes, so that between pods a call runs as if each
 * had one. */
#pragma once

#include "collectives/collective.h"
#include "collectives/kernels.h"
#include "journal/journal.h"

/* One process's call. Its spans lie in `input`. */
typedef struct {
    const rk_request *request;
    const uint8_t *input;
    int input_file; /* the file behind `input`, or -1 if a send must copy it */
} rk_local_input;

/* Of as much of a rank's input as counts: in a broadcast, only its source's does. */
uint64_t rk_local_input_hash(const rk_request *request, const uint8_t *input,
                             const rk_slot_set *contributors, uint32_t rank, uint32_t processes);

/* Sets the call's signature, with a slot for its root, and its input. With several processes that
 * is a copy in *combined, which the caller releases; else it is the part's own. */
REKNIT_MUST_USE reknit_status rk_local_reduce(rk_journal *journal, const rk_recovery *recovery,
                                              const rk_kernels *kernels,
                                              const rk_local_input *parts, rk_collective_call *call,
                                              rk_span *combined, rk_error *error);

/* Stages one process's shared part, and all their local parts as the slot's one. */
REKNIT_MUST_USE reknit_status rk_local_stage_checkpoint(rk_journal *journal,
                                                        const rk_recovery *recovery,
                                                        const rk_local_input *parts,
                                                        rk_error *error);

/* A process's own, out of the slot's committed local part. */
rk_span rk_local_checkpoint_part(const rk_journal *journal, const rk_recovery *recovery,
                                 uint32_t local);
