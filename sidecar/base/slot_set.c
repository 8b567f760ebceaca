#include "base/slot_set.h"

#include <inttypes.h>

#include "base/text.h"

static bool has_rank(const rk_slot_set *set, uint32_t processes, uint64_t locals, uint32_t rank) {
    return rank < RK_MAX_WORKERS * processes && rk_slot_set_has(set, rank / processes) &&
           (locals >> rank % processes & 1);
}

rk_slot_set_text rk_slot_set_describe_ranks(const rk_slot_set *set, uint32_t processes,
                                            uint64_t locals) {
    rk_slot_set_text made = {""};
    char *text = made.text;
    for (uint32_t rank = 0; locals != 0 && rank < RK_MAX_WORKERS * processes; rank++) {
        if (!has_rank(set, processes, locals, rank)) {
            continue;
        }
        if (strlen(text) + sizeof ",1000-1023,..." > sizeof made.text) {
            rk_text_append(text, sizeof made.text, ",...");
            break;
        }
        uint32_t first = rank;
        while (has_rank(set, processes, locals, rank + 1)) {
            rank++;
        }
        rk_text_append(text, sizeof made.text, "%s%" PRIu32, text[0] ? "," : "", first);
        if (rank > first) {
            rk_text_append(text, sizeof made.text, "%c%" PRIu32, rank > first + 1 ? '-' : ',',
                           rank);
        }
    }
    return made;
}

rk_slot_set_text rk_slot_set_describe(const rk_slot_set *set, uint32_t processes) {
    return rk_slot_set_describe_ranks(set, processes, UINT64_MAX);
}
