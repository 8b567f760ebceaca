/* What the members tell each other before a checkpoint or finalize, and under verify-replay before
 * any call. */
#pragma once

#include "base/slot_set.h"
#include "journal/message_log.h"

/* Only as many hashes are sent as a slot has processes. */
typedef struct {
    uint64_t has_local;
    rk_message_count balance;          /* the messages sent, less those received */
    rk_stream_id unreceived;           /* a stream with an unfetched one, if its channel is not 0 */
    uint64_t hashes[RK_MAX_PROCESSES]; /* of the inputs; of a checkpoint, only its shared part */
} rk_prepare_report;

typedef struct {
    uint64_t hashes[RK_MAX_RANKS];
    rk_slot_set local_owners;
    /* Where a hash is not the majority's or, with none, the first's; and a bit for each local rank.
     */
    rk_slot_set diverged_slots;
    uint64_t diverged_locals;
    rk_message_count balance;
    rk_stream_id unreceived;
} rk_prepare_result;

uint64_t rk_prepare_hash(const uint8_t *input, uint64_t length);

/* The allgather that collects the reports. Its count is the bytes of one. */
rk_signature rk_prepare_signature(uint32_t processes);

/* `gathered` is its result, from the `count` members of `slots`. */
void rk_prepare_read(rk_prepare_result *prepare, const uint8_t *gathered, const uint32_t *slots,
                     uint32_t count, uint32_t processes);

/* MISMATCH if a checkpoint would leave a message unreceived. RESTART, for a rollback, if the
 * members of a group did not all take the same messages, and so may have different results. */
REKNIT_MUST_USE reknit_status rk_prepare_check_balance(const rk_prepare_result *prepare,
                                                       rk_call_kind kind, rk_error *error);
