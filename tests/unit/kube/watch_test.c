#include "kube/watch.h"
#include "unit/kube/scripted_api.h"

#define POD(name, version) "{'metadata':{'name':'" name "','resourceVersion':'" version "'}}"
#define PAGE(version, next, pods)                                                                  \
    "{'metadata':{'resourceVersion':'" version "','continue':'" next "'},'items':[" pods "]}"
#define EVENT(type, name, version) "{'type':'" type "','object':" POD(name, version) "}\n"
#define ERROR_EVENT(code) "{'type':'ERROR','object':{'code':" #code ",'message':'why'}}\n"

static const rk_kube_query pods = {.path = "/api/v1/pods"};
static rk_kube *kube;
static rk_error last_error;
static rk_buffer trace; /* "[a b]" is a listing, "+a", "~a" and "-a" are changes, "!" a failure */
static size_t script_steps;

static void clean_up(void) {
    rk_buffer_free(&trace);
    rk_kube_close(kube);
    api_stop();
}

TestSuite(watch, .fini = clean_up, .timeout = 120);

static void on_listed(void *context, const cJSON *objects) {
    rk_put_format(context, "[");
    const cJSON *pod;
    cJSON_ArrayForEach(pod, objects) {
        rk_put_format(context, "%s%s", rk_json_text(pod, "metadata.name"), pod->next ? " " : "");
    }
    rk_put_format(context, "]");
}

static void on_changed(void *context, rk_kube_change change, const cJSON *pod) {
    rk_put_format(context, "%c%s", "+~-"[change], rk_json_text(pod, "metadata.name"));
}

static void on_failed(void *context, const rk_error *error) {
    rk_put_format(context, "!");
    last_error = *error;
}

/* So every test also abandons a request that the server never answers. */
static bool script_lasts(void *context) {
    (void)context;
    return api_request_count() <= script_steps;
}

static void start(const api_step *script, size_t steps) {
    script_steps = steps;
    cr_assert_eq(rk_kube_open(api_start("127.0.0.1", script, steps), &kube, &last_error),
                 REKNIT_OK);
}

static const char *watch(const api_step *script, size_t steps, int renew_seconds) {
    start(script, steps);
    rk_kube_watch(kube, &pods,
                  &(rk_kube_watcher){.listed = on_listed,
                                     .changed = on_changed,
                                     .failed = on_failed,
                                     .keep_going = script_lasts,
                                     .context = &trace,
                                     .renew_seconds = renew_seconds});
    return rk_buffer_text(&trace);
}

#define ASSERT_TRACE(script, renew_seconds, expected)                                              \
    cr_assert_str_eq(watch(script, RK_COUNT(script), renew_seconds), expected, "got %s",           \
                     rk_buffer_text(&trace))

Test(watch, a_list_spans_pages_and_restarts_when_its_token_expires) {
    static const api_step script[] = {{.code = 200, .body = PAGE("5", "old", POD("stale", "1"))},
                                      {.code = 410, .body = "{'message':'too old'}"},
                                      {.code = 200, .body = PAGE("9", "a+b/=", POD("a", "2"))},
                                      {.code = 200, .body = PAGE("9", "more", "")},
                                      {.code = 200, .body = PAGE("9", "", POD("b", "3"))}};
    start(script, RK_COUNT(script));
    rk_kube_query query = {
        .path = pods.path, .labels = "a/b=c&d", .fields = "e!=f", .metadata_only = true};
    cJSON *objects;
    cr_assert_eq(rk_kube_list(kube, &query, &objects, &last_error), REKNIT_OK);
    on_listed(&trace, objects);
    cJSON_Delete(objects);
    cr_assert_str_eq(rk_buffer_text(&trace), "[a b]");
    ASSERT_LACKS(api_request(2), "continue");
    ASSERT_LACKS(api_request(2), "resourceVersion");
    ASSERT_HAS(api_request(3),
               "&continue=a%2Bb%2F%3D&labelSelector=a%2Fb%3Dc%26d&fieldSelector=e%21%3Df ");
    ASSERT_HAS(api_request(3), "as=PartialObjectMetadataList;");
}

Test(watch, never_reports_part_of_a_list) {
    static const api_step script[] = {{.code = 200, .body = PAGE("5", "more", POD("a", "1"))},
                                      {.code = 500, .body = ""},
                                      {.code = 200, .body = "{'kind':'Status'}"},
                                      {.code = 200, .body = PAGE("6", "", POD("b", "2"))}};
    ASSERT_TRACE(script, 0, "!![b]");
}

Test(watch, joins_split_events_and_resumes_from_a_bookmark) {
    static const api_step script[] = {
        {.code = 200, .body = PAGE("5", "", POD("a", "1"))},
        {.code = 200,
         .body = EVENT("ADDED", "b", "6") EVENT("MODIFIED", "a", "7") EVENT("BOOKMARK", "", "8"),
         .manner = API_TRICKLE},
        {.code = 200, .body = EVENT("DELETED", "a", "9") EVENT("DELETED", "b", "10") "{'type':'A"}};
    ASSERT_TRACE(script, 0, "[a]+b~a-a-b");
    ASSERT_HAS(api_request(1), "&resourceVersion=5 ");
    ASSERT_HAS(api_request(2), "&resourceVersion=8 ");
    ASSERT_HAS(api_request(3), "&resourceVersion=10 ");
    cr_assert_eq(api_connection_count(), 1);
}

Test(watch, notices_a_half_open_stream) {
    static const api_step script[] = {
        {.code = 200, .body = PAGE("5", "", "")},
        {.code = 200, .body = EVENT("ADDED", "a", "6"), .manner = API_HALF_OPEN},
        {.code = 200, .body = EVENT("DELETED", "a", "7")}};
    ASSERT_TRACE(script, 2, "[]+a!-a");
    ASSERT_HAS(last_error.text, "timed out");
    ASSERT_HAS(api_request(2), "timeoutSeconds=2&resourceVersion=6 ");
    cr_assert_eq(api_connection_count(), 2);
}

Test(watch, lists_again_when_its_version_expires) {
    static const api_step script[] = {
        {.code = 200, .body = PAGE("5", "", POD("a", "1"))},
        {.code = 200, .body = ERROR_EVENT(410), .manner = API_HALF_OPEN},
        {.code = 200, .body = PAGE("20", "", POD("b", "19"))},
        {.code = 410, .body = "{'reason':'Gone'}"},
        {.code = 200, .body = PAGE("30", "", POD("c", "29"))}};
    ASSERT_TRACE(script, 0, "[a][b][c]");
    ASSERT_HAS(api_request(5), "&resourceVersion=30 ");
}

Test(watch, lists_again_after_an_event_that_it_cannot_use) {
    static const api_step script[] = {
        {.code = 200, .body = PAGE("5", "", "")},
        {.code = 200, .body = "nonsense\n" EVENT("ADDED", "late", "7")},
        {.code = 200, .body = PAGE("8", "", POD("a", "6"))},
        {.code = 200, .body = ERROR_EVENT(500)},
        {.code = 200, .body = PAGE("9", "", POD("b", "9"))}};
    ASSERT_TRACE(script, 0, "[]![a]![b]");
    ASSERT_HAS(last_error.text, "500: why");
}

Test(watch, keeps_its_place_through_overload) {
    static const api_step script[] = {
        {.code = 200, .body = PAGE("5", "", "")},
        {.code = 429, .body = "Too many requests\n", .header = "Retry-After: 1"},
        {.code = 200, .body = EVENT("ADDED", "a", "6")}};
    ASSERT_TRACE(script, 0, "[]!+a");
    ASSERT_HAS(last_error.text, "429: Too many requests");
    cr_assert_geq(api_request_time_ms(2) - api_request_time_ms(1), 1000);
}

Test(watch, backs_off_until_it_is_allowed) {
    static const api_step script[] = {{.code = 403, .body = "{}"},
                                      {.code = 403, .body = "{}"},
                                      {.code = 403, .body = "{}"},
                                      {.code = 200, .body = PAGE("5", "", POD("a", "1"))}};
    ASSERT_TRACE(script, 0, "!!![a]");
    cr_assert_geq(api_request_time_ms(3) - api_request_time_ms(2), 800);
}

Test(watch, a_listing_keeps_only_what_was_asked_for) {
    static const api_step script[] = {
        {.code = 200,
         .body =
             PAGE("5", "", "{'metadata':{'name':'a','names':1},'spec':{'name':2,'taints':[3]}}")}};
    start(script, RK_COUNT(script));
    const rk_kube_query query = {.path = "/api/v1/nodes",
                                 .keep =
                                     (const char *const[]){"metadata.name", "spec.taints", NULL}};
    cJSON *nodes = NULL;
    cr_assert_eq(rk_kube_list(kube, &query, &nodes, &last_error), REKNIT_OK);
    rk_json_print(&trace, nodes);
    cJSON_Delete(nodes);
    cr_assert_str_eq(rk_buffer_text(&trace),
                     "[{\"metadata\":{\"name\":\"a\"},\"spec\":{\"taints\":[3]}}]");
}
