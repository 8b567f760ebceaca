#include "roster/codec.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

enum {
    FORMAT_VERSION = 1,
    INCARNATION_DIGITS = 16,
};

/* The largest integer that cJSON prints without an exponent. */
static const uint64_t max_count = 999999999999999;

static const reknit_status failures[] = {REKNIT_FAILED, REKNIT_MISMATCH, REKNIT_NO_MEMORY};

static const char *failure_name(size_t index) {
    static const char *const names[RK_COUNT(failures)] = {"failed", "mismatch", "no_memory"};
    return names[index];
}

static const char *phase_name(size_t index) {
    return rk_phase_name((rk_phase)index);
}

static const char *loss_name(size_t index) {
    return rk_loss_name((rk_loss)index);
}

static void put_count(cJSON *object, const char *key, uint64_t count) {
    rk_json_put_integer(object, key, (int64_t)RK_MIN(count, max_count));
}

static void put_count_if_any(cJSON *object, const char *key, uint64_t count) {
    if (count > 0) {
        put_count(object, key, count);
    }
}

static void put_text_if_any(cJSON *object, const char *key, const char *text) {
    if (text[0]) {
        rk_json_put_text(object, key, text);
    }
}

static void put_identity(cJSON *object, const rk_identity *identity) {
    put_text_if_any(object, "pod", identity->pod);
    put_text_if_any(object, "podUID", identity->pod_uid);
    put_text_if_any(object, "node", identity->node);
    put_text_if_any(object, "host", identity->host);
    put_count_if_any(object, "controlPort", identity->control_port);
    put_count_if_any(object, "dataPort", identity->data_port);
    if (identity->incarnation != 0) {
        rk_json_put_format(object, "incarnation", "%016" PRIx64, identity->incarnation);
    }
}

static void put_seat(cJSON *object, const rk_slot *slot) {
    put_identity(object, &slot->member);
    put_count_if_any(object, "sinceEpoch", slot->since_epoch);
    put_count_if_any(object, "losses", slot->losses);
    if (slot->last_loss != RK_LOSS_NONE) {
        rk_json_put_text(object, "lastLoss", rk_loss_name(slot->last_loss));
    }
}

static void put_flag_if_set(cJSON *object, const char *key, bool flag) {
    if (flag) {
        rk_json_put_bool(object, key, true);
    }
}

static void put_slot(cJSON *object, const rk_roster *roster, uint32_t slot) {
    const rk_slot *handover_seat = rk_roster_handover_seat(roster, slot);
    put_count(object, "slot", slot);
    put_seat(object, &roster->slots[slot]);
    put_flag_if_set(object, "dropped", roster->slots[slot].dropped);
    if (handover_seat->member.incarnation != 0 || handover_seat->last_loss != RK_LOSS_NONE) {
        put_seat(rk_json_put_object(object, handover_seat->retiring ? "retiring" : "understudy"),
                 handover_seat);
    }
}

static void put_rollback(cJSON *object, const rk_rollback *rollback) {
    put_count(object, "generation", rollback->generation);
    put_count(object, "epoch", rollback->epoch);
    put_flag_if_set(object, "fromDisk", rollback->from_disk);
    put_flag_if_set(object, "newSetup", rollback->new_setup);
    put_count(object, "step", rollback->to.step);
    put_count(object, "position", rollback->to.position);
    put_count_if_any(object, "savedGeneration", rollback->to.generation);
    put_count_if_any(object, "savedEpoch", rollback->to.epoch);
    put_count_if_any(object, "furthest", rollback->furthest);
    put_count_if_any(object, "furthestStep", rollback->furthest_step);
    put_count_if_any(object, "count", rollback->count);
    put_count_if_any(object, "repeats", rollback->repeats);
    put_count_if_any(object, "inheritedGeneration", rollback->inherited.generation);
    put_count_if_any(object, "inheritedPosition", rollback->inherited.position);
    put_count_if_any(object, "inheritedEpoch", rollback->inherited.epoch);
    put_count_if_any(object, "inheritedStep", rollback->inherited.step);
}

static void put_setbacks(cJSON *object, const rk_setbacks *setbacks) {
    put_count(object, "call", setbacks->call);
    put_count_if_any(object, "crashLoops", setbacks->crash_loops);
    put_identity(object, &setbacks->crashed);
    put_text_if_any(object, "reason", setbacks->reason);
}

cJSON *rk_roster_to_json(const rk_roster *roster) {
    cJSON *json = rk_json_new_object();
    put_count(json, "formatVersion", FORMAT_VERSION);
    bool failed_late = roster->phase == RK_PHASE_FINISHED && roster->failure != REKNIT_OK;
    rk_json_put_text(json, "phase", rk_phase_name(failed_late ? RK_PHASE_FAILED : roster->phase));
    put_flag_if_set(json, "afterFinalize", failed_late);
    for (size_t i = 0; i < RK_COUNT(failures); i++) {
        if (roster->failure == failures[i]) {
            rk_json_put_text(json, "failure", failure_name(i));
        }
    }
    put_text_if_any(json, "reason", roster->reason);
    put_count(json, "active", rk_roster_seated(roster));
    put_count(json, "step", roster->step);
    put_count(json, "recoveries", roster->recoveries);
    put_count(json, "epoch", roster->epoch);
    put_count_if_any(json, "amendment", roster->amendment);
    put_count(json, "revision", roster->revision);
    put_count(json, "spares", roster->spares);
    put_count_if_any(json, "disturbedEpoch", roster->disturbed_epoch);
    put_flag_if_set(json, "heldOnDisk", roster->held_on_disk);
    put_flag_if_set(json, "mayStartOver", roster->may_start_over);
    put_count(json, "replicas", roster->policy.replicas);
    put_count_if_any(json, "minWorkers",
                     rk_roster_elastic(roster) ? roster->policy.min_workers : 0);
    put_flag_if_set(json, "hasCheckpointDir", roster->policy.has_checkpoint_dir);
    put_flag_if_set(json, "verifyReplay", roster->policy.verify_replay);
    if (roster->rollback.generation > 0) {
        put_rollback(rk_json_put_object(json, "rollback"), &roster->rollback);
    }
    if (roster->setbacks.call > 0 || roster->setbacks.crash_loops > 0) {
        put_setbacks(rk_json_put_object(json, "setbacks"), &roster->setbacks);
    }
    put_text_if_any(json, "stalled", roster->stalled.text);
    put_count_if_any(json, "minority", roster->minority);
    put_text_if_any(json, "environment", roster->environment);
    put_identity(rk_json_put_object(json, "leader"), &roster->leader);
    cJSON *slots = rk_json_put_array(json, "slots");
    for (uint32_t i = 0; i < roster->slot_count; i++) {
        put_slot(rk_json_put_object(slots, NULL), roster, i);
    }
    return json;
}

/* Reads one object. As with rk_reader, a bad member gives zero and is checked for at the end. */
typedef struct {
    const cJSON *object;
    const char *bad_key; /* the first one */
} fields;

static bool expect(fields *from, const char *key, bool good) {
    if (!good && !from->bad_key) {
        from->bad_key = key;
    }
    return good;
}

static reknit_status check(const fields *from, rk_error *error) {
    return from->bad_key ? RK_FAIL(error, REKNIT_INVALID, "`%s` is missing or wrong", from->bad_key)
                         : REKNIT_OK;
}

static bool has(const fields *from, const char *key) {
    return rk_json_member(from->object, key) != NULL;
}

static uint64_t get_count(fields *from, const char *key, uint64_t limit) {
    int64_t count = rk_json_integer(from->object, key, -1);
    return expect(from, key, count >= 0 && (uint64_t)count <= limit) ? (uint64_t)count : 0;
}

static uint64_t get_count_if_any(fields *from, const char *key, uint64_t limit) {
    return has(from, key) ? get_count(from, key, limit) : 0;
}

static void get_text_if_any(fields *from, const char *key, char *text, size_t size) {
    const char *found = cJSON_GetStringValue(rk_json_member(from->object, key));
    expect(from, key, found ? rk_text_copy(text, size, found) : !has(from, key));
    rk_text_mend(text);
}

static size_t get_name(fields *from, const char *key, const char *(*name)(size_t), size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (rk_json_is(from->object, key, name(i))) {
            return i;
        }
    }
    expect(from, key, false);
    return 0;
}

static void get_identity(fields *from, rk_identity *identity) {
    get_text_if_any(from, "pod", identity->pod, sizeof identity->pod);
    get_text_if_any(from, "podUID", identity->pod_uid, sizeof identity->pod_uid);
    get_text_if_any(from, "node", identity->node, sizeof identity->node);
    get_text_if_any(from, "host", identity->host, sizeof identity->host);
    identity->control_port = (uint16_t)get_count_if_any(from, "controlPort", UINT16_MAX);
    identity->data_port = (uint16_t)get_count_if_any(from, "dataPort", UINT16_MAX);
    if (has(from, "incarnation")) {
        const char *digits = rk_json_text(from->object, "incarnation");
        size_t length = strspn(digits, "0123456789abcdef");
        expect(from, "incarnation", length == INCARNATION_DIGITS && !digits[length]);
        identity->incarnation = strtoull(digits, NULL, 16);
    }
}

static bool get_flag(fields *from, const char *key) {
    const cJSON *flag = rk_json_member(from->object, key);
    return expect(from, key, !flag || cJSON_IsBool(flag)) && cJSON_IsTrue(flag);
}

/* An object that may be left out reads as one with no members. */
static fields get_object_if_any(fields *from, const char *key) {
    const cJSON *object = rk_json_member(from->object, key);
    return (fields){.object = expect(from, key, !object || cJSON_IsObject(object)) ? object : NULL};
}

static void get_seat(fields *from, uint32_t index, rk_roster *roster) {
    rk_slot *seat = &roster->slots[index];
    rk_identity member = {0};
    get_identity(from, &member);
    expect(from, "incarnation", rk_roster_find(roster, member.incarnation) == RK_NO_SLOT);
    seat->member = member;
    seat->since_epoch = get_count_if_any(from, "sinceEpoch", max_count);
    seat->losses = (uint32_t)get_count_if_any(from, "losses", UINT32_MAX);
    if (has(from, "lastLoss")) {
        seat->last_loss = (rk_loss)get_name(from, "lastLoss", loss_name, RK_LOSSES);
    }
}

static reknit_status get_slot(const cJSON *json, uint32_t index, rk_roster *roster,
                              rk_error *error) {
    fields from = {.object = json};
    rk_slot *slot = &roster->slots[index];
    expect(&from, "slot", get_count(&from, "slot", RK_MAX_WORKERS) == index);
    get_seat(&from, index, roster);
    slot->dropped = get_flag(&from, "dropped");
    expect(&from, "dropped", !slot->dropped || slot->member.incarnation == 0);
    bool retiring = has(&from, "retiring");
    fields handover_seat = get_object_if_any(&from, retiring ? "retiring" : "understudy");
    get_seat(&handover_seat, roster->slot_count + index, roster);
    rk_roster_handover_seat(roster, index)->retiring = retiring;
    RK_TRY(check(&from, error));
    return check(&handover_seat, error);
}

static void get_rollback(fields *from, rk_rollback *rollback) {
    rollback->generation = get_count_if_any(from, "generation", max_count);
    rollback->epoch = get_count_if_any(from, "epoch", max_count);
    rollback->from_disk = get_flag(from, "fromDisk");
    rollback->new_setup = get_flag(from, "newSetup");
    rollback->to.step = get_count_if_any(from, "step", max_count);
    rollback->to.position = get_count_if_any(from, "position", max_count);
    rollback->to.generation = get_count_if_any(from, "savedGeneration", max_count);
    rollback->to.epoch = get_count_if_any(from, "savedEpoch", max_count);
    rollback->furthest = get_count_if_any(from, "furthest", max_count);
    rollback->furthest_step = get_count_if_any(from, "furthestStep", max_count);
    rollback->count = (uint32_t)get_count_if_any(from, "count", UINT32_MAX);
    rollback->repeats = (uint32_t)get_count_if_any(from, "repeats", UINT32_MAX);
    rollback->inherited.generation = get_count_if_any(from, "inheritedGeneration", max_count);
    rollback->inherited.position = get_count_if_any(from, "inheritedPosition", max_count);
    rollback->inherited.epoch = get_count_if_any(from, "inheritedEpoch", max_count);
    rollback->inherited.step = get_count_if_any(from, "inheritedStep", max_count);
}

static void get_setbacks(fields *from, rk_setbacks *setbacks) {
    setbacks->call = get_count_if_any(from, "call", max_count);
    setbacks->crash_loops = (uint32_t)get_count_if_any(from, "crashLoops", UINT32_MAX);
    get_identity(from, &setbacks->crashed);
    get_text_if_any(from, "reason", setbacks->reason, sizeof setbacks->reason);
}

static reknit_status get_members(const cJSON *leader, const cJSON *slots, rk_roster *roster,
                                 rk_error *error) {
    fields from = {.object = leader};
    get_identity(&from, &roster->leader);
    if (check(&from, error) != REKNIT_OK) {
        rk_error_prefix(error, "leader");
        return REKNIT_INVALID;
    }
    rk_roster_resize(roster, (uint32_t)cJSON_GetArraySize(slots));
    uint32_t index = 0;
    const cJSON *slot;
    cJSON_ArrayForEach(slot, slots) {
        if (get_slot(slot, index, roster, error) != REKNIT_OK) {
            rk_error_prefix(error, "slot %" PRIu32, index);
            return REKNIT_INVALID;
        }
        index++;
    }
    return REKNIT_OK;
}

static reknit_status get_roster(const cJSON *json, rk_roster *roster, rk_error *error) {
    fields from = {.object = json};
    uint64_t format = get_count(&from, "formatVersion", max_count);
    RK_TRY(check(&from, error));
    if (format != FORMAT_VERSION) {
        return RK_FAIL(error, REKNIT_FAILED,
                       "the roster has format %" PRIu64 ", but Reknit %s knows only format %d; run "
                       "one release in all of the job's pods",
                       format, REKNIT_VERSION, FORMAT_VERSION);
    }
    roster->phase = (rk_phase)get_name(&from, "phase", phase_name, RK_PHASES);
    if (has(&from, "failure")) {
        roster->failure = failures[get_name(&from, "failure", failure_name, RK_COUNT(failures))];
    } else if (roster->phase == RK_PHASE_FAILED) {
        roster->failure = REKNIT_FAILED;
    }
    if (get_flag(&from, "afterFinalize") && roster->phase == RK_PHASE_FAILED) {
        roster->phase = RK_PHASE_FINISHED;
    }
    get_text_if_any(&from, "reason", roster->reason, sizeof roster->reason);
    roster->step = get_count(&from, "step", max_count);
    roster->recoveries = (uint32_t)get_count(&from, "recoveries", UINT32_MAX);
    roster->epoch = get_count(&from, "epoch", max_count);
    roster->amendment = (uint32_t)get_count_if_any(&from, "amendment", UINT32_MAX);
    roster->revision = get_count(&from, "revision", max_count);
    roster->spares = (uint32_t)get_count_if_any(&from, "spares", UINT32_MAX);
    roster->disturbed_epoch = get_count_if_any(&from, "disturbedEpoch", max_count);
    roster->held_on_disk = get_flag(&from, "heldOnDisk");
    roster->may_start_over = get_flag(&from, "mayStartOver");
    roster->policy.replicas = (uint32_t)get_count(&from, "replicas", UINT32_MAX);
    roster->policy.has_checkpoint_dir = get_flag(&from, "hasCheckpointDir");
    roster->policy.verify_replay = get_flag(&from, "verifyReplay");
    fields rollback = get_object_if_any(&from, "rollback");
    get_rollback(&rollback, &roster->rollback);
    expect(&from, "rollback", !rollback.bad_key);
    fields setbacks = get_object_if_any(&from, "setbacks");
    get_setbacks(&setbacks, &roster->setbacks);
    expect(&from, "setbacks", !setbacks.bad_key);
    get_text_if_any(&from, "stalled", roster->stalled.text, sizeof roster->stalled.text);
    roster->minority = (uint32_t)get_count_if_any(&from, "minority", RK_MAX_WORKERS);
    get_text_if_any(&from, "environment", roster->environment, sizeof roster->environment);

    const cJSON *leader = rk_json_member(json, "leader");
    const cJSON *slots = rk_json_member(json, "slots");
    expect(&from, "leader", cJSON_IsObject(leader));
    expect(&from, "slots", cJSON_IsArray(slots) && cJSON_GetArraySize(slots) <= RK_MAX_WORKERS);
    uint32_t workers = (uint32_t)cJSON_GetArraySize(slots);
    uint32_t min_workers = (uint32_t)get_count_if_any(&from, "minWorkers", workers);
    roster->policy.min_workers = min_workers > 0 ? min_workers : workers;
    RK_TRY(check(&from, error));
    return get_members(leader, slots, roster, error);
}

reknit_status rk_roster_from_json(const cJSON *json, const char *version, rk_roster *roster,
                                  rk_error *error) {
    rk_roster decoded = {0};
    bool empty = !json || (cJSON_IsObject(json) && !json->child);
    reknit_status status = empty ? REKNIT_OK : get_roster(json, &decoded, error);
    if (status == REKNIT_OK &&
        !(version[0] && rk_text_copy(decoded.version, sizeof decoded.version, version))) {
        status = RK_FAIL(error, REKNIT_INVALID, "`resourceVersion` is missing or wrong");
    }
    if (status == REKNIT_INVALID) {
        rk_error_prefix(error, "the roster is damaged");
    }
    if (status != REKNIT_OK) {
        rk_roster_free(&decoded);
        return status;
    }
    rk_roster_free(roster);
    *roster = decoded;
    return REKNIT_OK;
}
