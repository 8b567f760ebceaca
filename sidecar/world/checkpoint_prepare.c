#include "world/checkpoint_prepare.h"

#include <inttypes.h>
#include <xxhash.h>

#include "base/gathered.h"
#include "base/text.h"

uint64_t rk_prepare_hash(const uint8_t *input, uint64_t length) {
    return XXH3_64bits(input, length);
}

rk_signature rk_prepare_signature(uint32_t processes) {
    return (rk_signature){.kind = RK_CALL_ALLGATHER,
                          .type = REKNIT_UINT8,
                          .count =
                              offsetof(rk_prepare_report, hashes) + processes * sizeof(uint64_t)};
}

/* Boyer and Moore's vote, and then a count to confirm it. */
static uint64_t majority_hash(const uint64_t *hashes, uint32_t count) {
    uint64_t candidate = 0;
    uint32_t lead = 0;
    for (uint32_t i = 0; i < count; i++) {
        candidate = lead == 0 ? hashes[i] : candidate;
        lead = hashes[i] == candidate ? lead + 1 : lead - 1;
    }
    uint32_t votes = 0;
    for (uint32_t i = 0; i < count; i++) {
        votes += hashes[i] == candidate;
    }
    return 2 * votes > count || count == 0 ? candidate : hashes[0];
}

void rk_prepare_read(rk_prepare_result *prepare, const uint8_t *gathered, const uint32_t *slots,
                     uint32_t count, uint32_t processes) {
    size_t length = rk_prepare_signature(processes).count;
    uint64_t hashes[RK_MAX_RANKS];
    prepare->local_owners = prepare->diverged_slots = (rk_slot_set){0};
    prepare->balance = (rk_message_count){0};
    prepare->unreceived = (rk_stream_id){0};
    for (uint32_t i = 0; i < count; i++) {
        rk_prepare_report report;
        memcpy(&report, gathered + rk_gathered_blocks_offset(count) + i * length, length);
        memcpy(&prepare->hashes[slots[i] * processes], report.hashes, processes * sizeof(uint64_t));
        memcpy(&hashes[i * processes], report.hashes, processes * sizeof(uint64_t));
        prepare->balance.count += report.balance.count;
        prepare->balance.hash += report.balance.hash;
        prepare->unreceived = prepare->unreceived.channel ? prepare->unreceived : report.unreceived;
        if (report.has_local) {
            rk_slot_set_add(&prepare->local_owners, slots[i]);
        }
    }
    uint64_t majority = majority_hash(hashes, count * processes);
    prepare->diverged_locals = 0;
    for (uint32_t i = 0; i < count * processes; i++) {
        if (hashes[i] != majority) {
            rk_slot_set_add(&prepare->diverged_slots, slots[i / processes]);
            prepare->diverged_locals |= UINT64_C(1) << i % processes;
        }
    }
}

reknit_status rk_prepare_check_balance(const rk_prepare_result *prepare, rk_call_kind kind,
                                       rk_error *error) {
    const rk_stream_id *stream = &prepare->unreceived;
    if (prepare->balance.count == 0 && prepare->balance.hash != 0) {
        return RK_FAIL(error, REKNIT_RESTART,
                       "a rank does not repeat itself after a restart: its input to a group's "
                       "collective differs from what other members had from its predecessor");
    }
    if (prepare->balance.count == 0 || kind != RK_CALL_CHECKPOINT) {
        return REKNIT_OK;
    }
    rk_error_set(error, "the ranks disagree: a checkpoint was called before every message sent was "
                        "received");
    if (stream->channel) {
        rk_text_append(error->text, sizeof error->text,
                       ", such as one from rank %" PRIu32 " to rank %" PRIu32, stream->from,
                       stream->to);
    }
    return REKNIT_MISMATCH;
}
