#include "base/slot_set.h"

#include <inttypes.h>

#include "base/text.h"

rk_slot_set_text rk_slot_set_describe(const rk_slot_set *set, uint32_t processes) {
    rk_slot_set_text made = {""};
    char *text = made.text;
    for (uint32_t slot = 0; slot < RK_MAX_WORKERS; slot++) {
        if (!rk_slot_set_has(set, slot)) {
            continue;
        }
        if (strlen(text) + sizeof ",1000-1023,..." > sizeof made.text) {
            rk_text_append(text, sizeof made.text, ",...");
            break;
        }
        uint32_t first = slot * processes;
        while (slot + 1 < RK_MAX_WORKERS && rk_slot_set_has(set, slot + 1)) {
            slot++;
        }
        uint32_t last = (slot + 1) * processes - 1;
        rk_text_append(text, sizeof made.text, "%s%" PRIu32, text[0] ? "," : "", first);
        if (last > first) {
            rk_text_append(text, sizeof made.text, "%c%" PRIu32, last > first + 1 ? '-' : ',',
                           last);
        }
    }
    return made;
}
