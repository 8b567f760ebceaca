#include "telemetry/status_json.h"

#include "telemetry/stats.h"

static void put_slot(cJSON *item, const rk_roster *roster, uint32_t slot) {
    const rk_identity *member = &roster->slots[slot].member;
    const rk_slot *handover_seat = rk_roster_handover_seat(roster, slot);
    const char *absence = roster->slots[slot].dropped ? "dropped" : "empty";
    rk_json_put_integer(item, "slot", slot);
    rk_json_put_text(item, "pod", member->pod);
    rk_json_put_text(item, "node", member->node);
    rk_json_put_text(item, "host", member->host);
    rk_json_put_text(item, "state", member->incarnation ? "active" : absence);
    rk_json_put_text(item, "understudy", handover_seat->retiring ? "" : handover_seat->member.pod);
}

cJSON *rk_status_json_put(cJSON *object, const rk_view *view, const char *pod, rk_role role,
                          int slot) {
    const rk_roster *roster = &view->roster;
    rk_json_put_text(object, "pod", pod);
    rk_json_put_text(object, "role", rk_role_name(role));
    rk_json_put_integer(object, "slot", slot);
    rk_json_put_text(object, "notice", view->notice.source);
    rk_json_put_text(object, "phase", rk_phase_name(roster->phase));
    rk_json_put_text(object, "reason", view->failure ? view->reason : "");
    rk_json_put_text(object, "leader", roster->leader.pod);
    rk_json_put_integer(object, "epoch", (int64_t)roster->epoch);
    rk_json_put_integer(object, "generation", (int64_t)roster->rollback.generation);
    rk_json_put_integer(object, "spares", roster->spares);
    rk_json_put_text(object, "stalled", roster->stalled.text);
    rk_json_put_integer(object, "recoveries", roster->recoveries);
    cJSON *slots = rk_json_put_array(object, "slots");
    for (uint32_t index = 0; index < roster->slot_count; index++) {
        put_slot(rk_json_put_object(slots, NULL), roster, index);
    }
    return slots;
}
