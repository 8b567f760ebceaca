#include "kube/json.h"
#include "roster/store.h"
#include "unit/kube/scripted_api.h"

#define METADATA(uid, version) "'metadata':{'uid':'" uid "','resourceVersion':'" version "'}"
#define OBJECT(uid, version) "{" METADATA(uid, version) "}"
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

static void trace_pods(void *trace, const rk_pod *pods, size_t count) {
    for (size_t i = 0; i < count; i++) {
        rk_put_format(trace, "%s", pods[i].uid);
    }
    rk_put_format(trace, ";");
}

static bool before_fourth_request(void *context) {
    (void)context;
    return api_request_count() < 4;
}

Test(ring, reports_the_pods_whenever_they_change) {
    static const api_step script[] = {
        {.code = 200, .body = "{" METADATA("", "5") ",'items':[" OBJECT("b", "1") "]}"},
        {.code = 200,
         .body = EVENT("ADDED", "a") EVENT("MODIFIED", "a")
             EVENT("DELETED", "b") "{'type':'ERROR','object':{'code':410}}\n"},
        {.code = 200, .body = "{" METADATA("", "20") ",'items':null}"}};
    open_store(API_START(script));
    rk_buffer trace = {0};
    store->watch_pods(store, trace_pods, before_fourth_request, &trace);
    cr_assert_str_eq(rk_buffer_text(&trace), "b;ab;a;;");
    ASSERT_HAS(api_request(0), "labelSelector=reknit.dev%2Fring%3Dtrain&");
    rk_buffer_free(&trace);
}

Test(ring, refuses_a_name_that_no_ring_can_have) {
    static const char *const names[] = {"", "..", "a,b=c", "Train"};
    for (size_t i = 0; i < RK_COUNT(names); i++) {
        cr_assert_eq(rk_store_open_ring("/nonexistent", names[i], &store, &error), REKNIT_INVALID);
        ASSERT_HAS(error.text, "the Ring's name");
    }
}
