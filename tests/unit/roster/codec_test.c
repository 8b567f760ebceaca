#include <fcntl.h>

#include "base/text.h"
#include "kube/file.h"
#include "roster/codec.h"
#include "unit/kube/scripted_api.h"

static cJSON *golden;
static rk_roster roster;
static rk_error error;

static void load(const char *path) {
    rk_buffer text = {0};
    cr_assert_eq(rk_file_read_at(AT_FDCWD, path, 4096, &text, &error), REKNIT_OK, "%s", error.text);
    cJSON_Delete(golden);
    golden = rk_json_parse(text.data, text.length);
    rk_buffer_free(&text);
    cr_assert_eq(rk_roster_from_json(golden, "12", &roster, &error), REKNIT_OK, "%s", error.text);
}

/* Released rosters must stay readable, so this file never changes. */
static void load_golden(void) {
    load("tests/unit/roster/format-1.json");
}

static void clean_up(void) {
    cJSON_Delete(golden);
    rk_roster_free(&roster);
}

TestSuite(codec, .init = load_golden, .fini = clean_up);

/* Passes the roster through text, and returns the text's size. */
static size_t round_trip(rk_roster *copy) {
    cJSON *json = rk_roster_to_json(&roster);
    rk_buffer text = {0};
    rk_json_print(&text, json);
    cJSON_Delete(json);
    json = rk_json_parse(text.data, text.length);
    cr_assert_eq(rk_roster_from_json(json, "1", copy, &error), REKNIT_OK, "%s", error.text);
    size_t size = text.length;
    cJSON_Delete(json);
    rk_buffer_free(&text);
    return size;
}

Test(codec, reads_format_1) {
    cr_assert_str_eq(roster.version, "12");
    cr_assert(roster.phase == RK_PHASE_FAILED && roster.failure == REKNIT_NO_MEMORY);
    cr_assert_str_eq(roster.reason, "the journal needs 2 GiB");
    cr_assert_str_eq(roster.environment, "numpy=2.1\nseed=4\n");
    cr_assert(roster.step == 5000000000 && roster.epoch == 7 && roster.revision == 31);
    cr_assert(roster.recoveries == 2 && roster.policy.replicas == 2 && roster.minority == 1);
    rk_identity expected = {.incarnation = 0xfedcba9876543211,
                            .pod_uid = "0b5f0c1e-6a54-4a39-9d0e-3f1c2b7a8d90",
                            .pod = "train-0",
                            .node = "node-a",
                            .host = "fd00::5",
                            .control_port = 7470,
                            .data_port = 7471};
    size_t size = offsetof(rk_identity, data_port) + sizeof expected.data_port;
    cr_assert_arr_eq(&roster.leader, &expected, size);
    cr_assert(roster.slot_count == 2 && !rk_roster_elastic(&roster));
    cr_assert_arr_eq(&roster.slots[0].member, &expected, size);
    cr_assert(roster.slots[0].since_epoch == 3 && roster.slots[0].last_loss == RK_LOSS_NONE);
    cr_assert_eq(roster.slots[1].member.incarnation, 0);
    cr_assert_eq(roster.slots[1].last_loss, RK_LOSS_POD_GONE);
}

Test(codec, reads_handover_seats_and_a_rollback) {
    load("tests/unit/roster/format-1-elastic.json");
    cr_assert(roster.policy.min_workers == 1 && roster.policy.has_checkpoint_dir);
    cr_assert(roster.policy.verify_replay && roster.spares == 3 && roster.disturbed_epoch == 6);
    const rk_rollback *rollback = &roster.rollback;
    cr_assert(rollback->generation == 4 && rollback->epoch == 5 && rollback->from_disk);
    cr_assert(rollback->to.generation == 2 && rollback->to.position == 90 &&
              rollback->repeats == 1);
    cr_assert(rollback->to.epoch == 3 && rollback->to.step == 40);
    cr_assert(rk_roster_find(&roster, 0xb) == 2 && rk_roster_handover_seat(&roster, 0)->retiring);
    cr_assert(rk_roster_find(&roster, 0xc) == 3 && !rk_roster_handover_seat(&roster, 1)->retiring);
    cr_assert(!roster.slots[0].dropped && roster.slots[1].dropped);
}

Test(codec, writes_format_1) {
    load("tests/unit/roster/format-1-elastic.json");
    cJSON *json = rk_roster_to_json(&roster);
    cr_assert(cJSON_Compare(json, golden, true));
    cJSON_Delete(json);
}

Test(codec, keeps_setbacks_and_a_failure_after_finalize) {
    roster.phase = RK_PHASE_FINISHED;
    roster.setbacks =
        (rk_setbacks){.call = 9, .crash_loops = 2, .crashed = roster.leader, .reason = "why"};
    roster.slots[1].losses = 3;
    roster.rollback = (rk_rollback){.generation = 1, .furthest = 12, .count = 4};
    rk_roster copy = {0};
    round_trip(&copy);
    cr_assert(copy.phase == RK_PHASE_FINISHED && copy.failure == roster.failure);
    cr_assert(copy.rollback.furthest == 12 && copy.rollback.count == 4);
    cr_assert(copy.setbacks.call == 9 && copy.setbacks.crash_loops == 2 &&
              copy.slots[1].losses == 3);
    cr_assert_str_eq(copy.setbacks.crashed.pod_uid, roster.leader.pod_uid);
    cr_assert_str_eq(copy.setbacks.reason, "why");
    rk_roster_free(&copy);
}

Test(codec, the_largest_roster_returns_whole_and_fits_the_api) {
    rk_roster_resize(&roster, RK_MAX_WORKERS);
    for (uint32_t i = 0; i < RK_MAX_WORKERS; i++) {
        rk_slot *slot = &roster.slots[i];
        memset(slot->member.pod_uid, 'u', RK_UID_SIZE - 1);
        memset(slot->member.pod, 'p', RK_NAME_SIZE - 1);
        memset(slot->member.node, 'n', RK_NAME_SIZE - 1);
        memset(slot->member.host, 'f', RK_HOST_SIZE - 1);
        slot->member.incarnation = UINT64_MAX - i;
        slot->member.control_port = UINT16_MAX;
        slot->member.data_port = (uint16_t)i;
        slot->since_epoch = UINT32_MAX + (uint64_t)i;
        slot->last_loss = (rk_loss)(i % RK_LOSSES);
    }
    memset(roster.environment, '\1', RK_ENVIRONMENT_SIZE - 1);
    rk_roster copy = {0};
    /* By default etcd takes 1.5 MiB. */
    cr_assert_lt(round_trip(&copy), 1 << 20);
    cr_assert_eq(copy.slot_count, RK_MAX_WORKERS);
    cr_assert_arr_eq(copy.slots, roster.slots, RK_MAX_WORKERS * sizeof(rk_slot));
    cr_assert_str_eq(copy.environment, roster.environment);
    rk_roster_free(&copy);
}

Test(codec, whatever_a_trainer_supplies_can_be_stored) {
    rk_text_copy(roster.reason, sizeof roster.reason, "\"caf\xc3\xa9\"\n\\ cut \xe2\x82");
    roster.step = UINT64_MAX;
    rk_roster copy = {0};
    round_trip(&copy);
    cr_assert_str_eq(copy.reason, "\"caf\xc3\xa9\"\n\\ cut ??");
    cr_assert_eq(copy.step, 999999999999999);
    rk_roster_free(&copy);
}

Test(codec, an_empty_status_is_a_job_that_nobody_has_led) {
    cJSON *empty = rk_json_new_object();
    cr_assert_eq(rk_roster_from_json(empty, "3", &roster, &error), REKNIT_OK);
    cJSON_Delete(empty);
    cr_assert(roster.phase == RK_PHASE_FORMING && !roster.slot_count && !roster.revision);
    cr_assert_str_eq(roster.version, "3");
    rk_roster copy = {0};
    round_trip(&copy);
    cr_assert(!copy.leader.incarnation && !copy.slot_count && copy.failure == REKNIT_OK);
    rk_roster_free(&copy);
}

Test(codec, ignores_new_members_but_refuses_a_new_format) {
    rk_json_put_text(golden, "later", "anything");
    cr_assert_eq(rk_roster_from_json(golden, "1", &roster, &error), REKNIT_OK);
    rk_json_put_integer(golden, "formatVersion", 2);
    cr_assert_eq(rk_roster_from_json(golden, "1", &roster, &error), REKNIT_FAILED);
    ASSERT_HAS(error.text, "has format 2");
}

static void assert_refused(const char *key, cJSON *value, const char *complaint) {
    cJSON *json = rk_json_copy(golden);
    rk_json_put(json, key, value);
    cr_assert_eq(rk_roster_from_json(json, "13", &roster, &error), REKNIT_INVALID, "%s", complaint);
    ASSERT_HAS(error.text, complaint);
    cr_assert(strcmp(roster.version, "12") == 0 && roster.slot_count == 2);
    cJSON_Delete(json);
}

Test(codec, names_the_damaged_member_and_keeps_the_old_roster) {
    static const char *const cases[][3] = {
        {"formatVersion", "\"1\"", "`formatVersion`"},
        {"phase", "\"running\"", "`phase`"},
        {"failure", "4", "`failure`"},
        {"epoch", "-1", "`epoch`"},
        {"revision", "1.5", "`revision`"},
        {"step", "null", "`step`"},
        {"recoveries", "4294967296", "`recoveries`"},
        {"reason", "[]", "`reason`"},
        {"leader", "\"train-0\"", "`leader`"},
        {"leader", "{\"incarnation\":17}", "leader: `incarnation`"},
        {"leader", "{\"incarnation\":\"-000000000000001\"}", "leader: `incarnation`"},
        {"leader", "{\"dataPort\":65536}", "leader: `dataPort`"},
        {"leader", "{\"podUID\":\"0123456789012345678901234567890123456789\"}", "`podUID`"},
        {"minWorkers", "3", "`minWorkers`"},
        {"verifyReplay", "1", "`verifyReplay`"},
        {"rollback", "{\"generation\":-1}", "`rollback`"},
        {"slots", "[{\"slot\":0,\"understudy\":1}]", "slot 0: `understudy`"},
        {"slots", "[{\"slot\":0,\"dropped\":true,\"incarnation\":\"0000000000000001\"}]",
         "slot 0: `dropped`"},
        {"slots", "{}", "`slots`"},
        {"slots", "[7]", "slot 0: `slot`"},
        {"slots", "[{\"slot\":1}]", "slot 0: `slot`"},
        {"slots", "[{\"slot\":0,\"lastLoss\":\"fire\"}]", "slot 0: `lastLoss`"},
        {"slots",
         "[{\"slot\":0,\"incarnation\":\"0000000000000001\"},"
         "{\"slot\":1,\"incarnation\":\"0000000000000001\"}]",
         "slot 1: `incarnation`"}};
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        assert_refused(cases[i][0], cJSON_Parse(cases[i][1]), cases[i][2]);
    }
    static const int too_many[RK_MAX_WORKERS + 1];
    assert_refused("slots", cJSON_CreateIntArray(too_many, RK_COUNT(too_many)), "`slots`");
}
