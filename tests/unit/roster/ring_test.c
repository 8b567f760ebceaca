#include <stdatomic.h>

#include "base/json.h"
#include "roster/store.h"
#include "unit/kube/scripted_api.h"

#define METADATA(uid, version) "'metadata':{'uid':'" uid "','resourceVersion':'" version "'}"
#define OBJECT(uid, version) "{" METADATA(uid, version) "}"
#define LIST(items) "{" METADATA("", "5") ",'items':[" items "]}"
#define EVENT(type, uid) "{'type':'" type "','object':" OBJECT(uid, "9") "}\n"

static rk_store *store;
static rk_roster roster;
static rk_error error;

static void clean_up(void) {
    if (store) {
        store->close(store);
    }
    rk_roster_free(&roster);
    api_stop();
}

TestSuite(ring, .fini = clean_up, .timeout = 120);

static void open_store(const char *account) {
    cr_assert_eq(rk_store_open_ring(account, "train", &store, &error), REKNIT_OK, "%s", error.text);
}

static cJSON *sent_body(size_t index) {
    return cJSON_Parse(strstr(api_request(index), "\r\n\r\n"));
}

Test(ring, waits_for_the_operator_and_then_swaps) {
    static const api_step script[] = {{.code = 403, .body = "{'message':'forbidden'}"},
                                      {.code = 404, .body = "{'message':'not found'}"},
                                      {.code = 200, .body = OBJECT("u1", "5")},
                                      {.code = 200, .body = OBJECT("u1", "6")},
                                      {.code = 409, .body = "{}"}};
    open_store(API_START(script));
    cr_assert_eq(store->write(store, &roster, &error), REKNIT_MISMATCH);
    for (int i = 0; i < 2; i++) {
        cr_assert_eq(store->read(store, &roster, &error), REKNIT_SYSTEM);
        ASSERT_HAS(error.text, "cannot read the Ring lab/train");
        ASSERT_HAS(error.text, "operator");
    }
    cr_assert_eq(store->read(store, &roster, &error), REKNIT_OK, "%s", error.text);
    roster.epoch = 3;
    cr_assert_eq(store->write(store, &roster, &error), REKNIT_OK, "%s", error.text);
    cr_assert_str_eq(roster.version, "6");
    ASSERT_HAS(api_request(3), "PUT /apis/reknit.dev/v1alpha1/namespaces/lab/rings/train/status ");
    cJSON *sent = sent_body(3);
    cr_assert(rk_json_is(sent, "metadata.resourceVersion", "5"));
    cr_assert(rk_json_is(sent, "metadata.uid", "u1"));
    cr_assert_eq(rk_json_integer(sent, "status.epoch", 0), 3);
    cJSON_Delete(sent);
    cr_assert_eq(store->write(store, &roster, &error), REKNIT_MISMATCH);
}

Test(ring, a_ring_made_again_belongs_to_another_job) {
    static const api_step script[] = {{.code = 200, .body = OBJECT("u1", "5")},
                                      {.code = 200, .body = OBJECT("u2", "8")}};
    open_store(API_START(script));
    cr_assert_eq(store->read(store, &roster, &error), REKNIT_OK);
    cr_assert_eq(store->read(store, &roster, &error), REKNIT_FAILED);
    ASSERT_HAS(error.text, "was u1 and is now u2");
    cr_assert_str_eq(roster.version, "5");
}

Test(ring, records_an_event_on_the_ring) {
    static const api_step script[] = {{.code = 200, .body = OBJECT("u1", "5")},
                                      {.code = 201, .body = "{}"}};
    open_store(API_START(script));
    cr_assert_eq(store->read(store, &roster, &error), REKNIT_OK);
    store->record_event(store, RK_WARN, "peer_lost", "Lost \"train-1\".");
    ASSERT_HAS(api_request(1), "POST /api/v1/namespaces/lab/events ");
    cJSON *sent = sent_body(1);
    cr_assert(rk_json_is(sent, "reason", "PeerLost") && rk_json_is(sent, "type", "Warning"));
    cr_assert(rk_json_is(sent, "message", "Lost \"train-1\"."));
    cr_assert(rk_json_is(sent, "involvedObject.uid", "u1"));
    cJSON_Delete(sent);
}

static rk_buffer trace;
static atomic_int reports_left;
static atomic_bool noticed;

static void trace_pods(void *context, const rk_pod *pods, size_t count) {
    (void)context;
    for (size_t i = 0; i < count; i++) {
        rk_put_format(&trace, "%s%s", pods[i].uid, pods[i].notice.source);
        noticed = rk_notice_given(&pods[i].notice);
    }
    rk_put_format(&trace, ";");
    reports_left--;
}

static bool wants_reports(void *context) {
    (void)context;
    return reports_left > 0;
}

static bool wants_a_taint(void *context) {
    (void)context;
    return !noticed;
}

static const char *watch_for(int reports) {
    reports_left = reports;
    store->watch_pods(store, trace_pods, wants_reports, NULL);
    return rk_buffer_text(&trace);
}

static const char *first_request_for(const char *path) {
    size_t index = 0;
    while (!strstr(api_request(index), path)) {
        index++;
    }
    return api_request(index);
}

Test(ring, reports_the_pods_whenever_they_change) {
    static const api_step script[] = {
        {.only = "/pods?", .code = 200, .body = LIST(OBJECT("b", "1"))},
        {.only = "/pods?",
         .code = 200,
         .body = EVENT("ADDED", "a") EVENT("MODIFIED", "a")
             EVENT("DELETED", "b") "{'type':'ERROR','object':{'code':410}}\n"},
        {.only = "/pods?", .code = 200, .body = "{" METADATA("", "20") ",'items':null}"}};
    open_store(API_START(script));
    cr_assert_str_eq(watch_for(4), "b;ab;a;;");
    ASSERT_HAS(first_request_for("/pods?"), "labelSelector=reknit.dev%2Fring%3Dtrain&");
}

#define POD_ON_N1 "{" METADATA("a", "1") ",'spec':{'nodeName':'n1'}}"
#define DOOMING_N1 "{" METADATA("u1", "5") ",'spec':{'doomedNodes':{'n1':'k'}}}"

Test(ring, learns_of_a_doomed_node_from_its_own_ring_alone) {
    static const api_step script[] = {{.only = "/pods?", .code = 200, .body = LIST(POD_ON_N1)},
                                      {.only = "/rings?", .code = 403, .body = "{}"},
                                      {.only = "/rings?", .code = 200, .body = LIST(DOOMING_N1)}};
    open_store(API_START(script));
    store->watch_pods(store, trace_pods, wants_a_taint, NULL);
    ASSERT_HAS(rk_buffer_text(&trace), "ataint:k;");
    ASSERT_HAS(first_request_for("/rings?"), "fieldSelector=metadata.name%3Dtrain ");
}

Test(ring, a_new_leader_withdraws_no_notice_before_it_has_listed_the_ring) {
    static const api_step script[] = {{.only = "/rings/train ", .code = 200, .body = DOOMING_N1},
                                      {.only = "/pods?", .code = 200, .body = LIST(POD_ON_N1)}};
    open_store(API_START(script));
    cr_assert_eq(store->read(store, &roster, &error), REKNIT_OK, "%s", error.text);
    cr_assert_str_eq(watch_for(1), "ataint:k;");
}

Test(ring, refuses_a_name_that_no_ring_can_have) {
    static const char *const names[] = {"", "..", "a,b=c", "Train"};
    for (size_t i = 0; i < RK_COUNT(names); i++) {
        cr_assert_eq(rk_store_open_ring("/nonexistent", names[i], &store, &error), REKNIT_INVALID);
        ASSERT_HAS(error.text, "the Ring's name");
    }
}
