#include <stdlib.h>

#include "kube/client.h"
#include "unit/kube/scripted_api.h"

static rk_kube *kube;
static rk_kube_reply reply;
static rk_error error;

static void clean_up(void) {
    cJSON_Delete(reply.body);
    rk_kube_close(kube);
    api_stop();
}

TestSuite(client, .fini = clean_up, .timeout = 120);

static void open_client(const char *account) {
    cr_assert_eq(rk_kube_open(account, &kube, &error), REKNIT_OK, "%s", error.text);
}

static reknit_status send_request(rk_kube_request request) {
    cJSON_Delete(reply.body);
    request.path = "/thing";
    request.timeout_ms = request.timeout_ms ? request.timeout_ms : 60000;
    return rk_kube_send(kube, &request, &reply, &error);
}

static reknit_status get(void) {
    return send_request((rk_kube_request){0});
}

static const api_step two_successes[] = {{.code = 200, .body = "{'n':1}"},
                                         {.code = 200, .body = "{'n':2}"}};

Test(client, sends_each_kind_of_request_on_one_connection) {
    static const api_step script[] = {{.code = 200, .body = "{'n':1}"},
                                      {.code = 200, .body = "{}"},
                                      {.code = 200, .body = "{'n':3}", .manner = API_TRICKLE}};
    open_client(API_START(script));
    cr_assert_str_eq(rk_kube_namespace(kube), "lab");
    cJSON *body = rk_json_new_object();
    rk_json_put_text(body, "key", "value");
    rk_kube_request patch = {.method = "PATCH", .body = body, .content_type = RK_KUBE_MERGE_PATCH};
    cr_assert_eq(send_request(patch), REKNIT_OK, "%s", error.text);
    cJSON_Delete(body);
    ASSERT_HAS(api_request(0), "PATCH /thing HTTP/1.1\r\n");
    ASSERT_HAS(api_request(0), "Content-Type: application/merge-patch+json\r\n");
    ASSERT_HAS(api_request(0), "\r\n\r\n{\"key\":\"value\"}");

    cr_assert_eq(send_request((rk_kube_request){.method = "DELETE"}), REKNIT_OK);
    ASSERT_HAS(api_request(1), "DELETE /thing ");
    cr_assert_eq(get(), REKNIT_OK);
    ASSERT_HAS(api_request(2), "GET /thing ");
    ASSERT_LACKS(api_request(2), "Content-");
    cr_assert_eq(rk_json_integer(reply.body, "n", 0), 3);
    cr_assert_eq(api_connection_count(), 1);
}

Test(client, follows_a_rotated_token) {
    open_client(API_START(two_successes));
    cr_assert_eq(get(), REKNIT_OK);
    api_write_account_file("token", "second-token\n");
    cr_assert_eq(get(), REKNIT_OK);
    ASSERT_HAS(api_request(0), "Authorization: Bearer first-token\r\n");
    ASSERT_HAS(api_request(1), "Authorization: Bearer second-token\r\n");

    api_write_account_file("token", "two\r\nlines");
    cr_assert_eq(get(), REKNIT_SYSTEM);
    ASSERT_HAS(error.text, "token must hold one word");
    cr_assert_eq(api_request_count(), 2);
}

Test(client, reaches_an_ipv6_address) {
    open_client(api_start("::1", two_successes, 1));
    cr_assert_eq(get(), REKNIT_OK, "%s", error.text);
    ASSERT_HAS(api_request(0), "Host: [::1]:");
}

Test(client, ignores_proxy_variables) {
    open_client(API_START(two_successes));
    /* The proxy is this same server, which would hang up on a CONNECT in the clear. */
    rk_buffer proxy = {0};
    rk_put_format(&proxy, "http://127.0.0.1:%s", getenv("KUBERNETES_SERVICE_PORT"));
    setenv("https_proxy", rk_buffer_text(&proxy), 1);
    unsetenv("no_proxy");
    unsetenv("NO_PROXY");
    rk_buffer_free(&proxy);
    cr_assert_eq(get(), REKNIT_OK, "%s", error.text);
}

Test(client, keeps_its_token_from_an_unknown_server) {
    open_client(API_START(two_successes));
    api_distrust();
    cr_assert_eq(get(), REKNIT_SYSTEM);
    ASSERT_HAS(error.text, "certificate");
    cr_assert_eq(api_request_count(), 0);
}

Test(client, passes_on_what_the_server_says) {
    static const api_step script[] = {
        {.code = 403, .body = "{'kind':'Status','message':'rings is forbidden'}"},
        {.code = 409, .body = "{'kind':'Status','message':'it was modified'}"},
        {.code = 502, .body = "Bad gateway\nand more"},
        {.code = 200, .body = "<html>"},
        {.code = 200, .body = "{}"}};
    open_client(API_START(script));
    cr_assert_eq(get(), REKNIT_SYSTEM);
    cr_assert(reply.code == RK_HTTP_FORBIDDEN && !reply.body);
    cr_assert_str_eq(error.text, "the Kubernetes API answered 403: rings is forbidden");
    cr_assert_eq(get(), REKNIT_MISMATCH);
    cr_assert_eq(get(), REKNIT_SYSTEM);
    cr_assert_str_eq(error.text, "the Kubernetes API answered 502: Bad gateway");
    cr_assert_eq(get(), REKNIT_SYSTEM);
    ASSERT_HAS(error.text, "not JSON");
    cr_assert_eq(get(), REKNIT_OK);
}

Test(client, waits_out_overload_only_if_there_is_time) {
    static const api_step script[] = {
        {.code = 429, .body = "Too many requests\n", .header = "Retry-After: 1"},
        {.code = 200, .body = "{}"},
        {.code = 429, .body = "Too many requests\n", .header = "Retry-After: 50"}};
    open_client(API_START(script));
    cr_assert_eq(get(), REKNIT_OK, "%s", error.text);
    cr_assert_geq(api_request_time_ms(1) - api_request_time_ms(0), 1000);
    cr_assert_eq(get(), REKNIT_SYSTEM);
    cr_assert(reply.code == RK_HTTP_TOO_MANY_REQUESTS && reply.retry_after_ms == 50000);
    cr_assert_str_eq(error.text, "the Kubernetes API answered 429: Too many requests");
}

Test(client, gives_up_a_silent_connection) {
    static const api_step script[] = {
        {.code = 200, .body = "{}"}, {.manner = API_SILENT}, {.code = 200, .body = "{}"}};
    open_client(API_START(script));
    cr_assert_eq(get(), REKNIT_OK);
    cr_assert_eq(send_request((rk_kube_request){.timeout_ms = 1000}), REKNIT_SYSTEM);
    cr_assert_eq(reply.code, 0);
    ASSERT_HAS(error.text, "timed out");
    cr_assert_eq(get(), REKNIT_OK, "%s", error.text);
    cr_assert_eq(api_connection_count(), 2);
}

Test(client, does_not_call_it_a_conflict_if_the_request_went_twice) {
    static const api_step script[] = {
        {.code = 200, .body = "{}"}, {.manner = API_HANG_UP}, {.code = 409, .body = "{}"}};
    open_client(API_START(script));
    cr_assert_eq(get(), REKNIT_OK);
    cJSON *body = rk_json_new_object();
    cr_assert_eq(send_request((rk_kube_request){.method = "PUT", .body = body}), REKNIT_SYSTEM);
    cJSON_Delete(body);
    cr_assert_eq(reply.code, RK_HTTP_CONFLICT, "%s", error.text);
    cr_assert_str_eq(api_request(1), api_request(2));
}

Test(client, refuses_an_endless_reply) {
    static char spaces[1 << 16];
    memset(spaces, ' ', sizeof spaces - 1);
    static const api_step script[] = {{.code = 200, .body = spaces, .manner = API_ENDLESS}};
    open_client(API_START(script));
    cr_assert_eq(get(), REKNIT_SYSTEM);
    ASSERT_HAS(error.text, "is over 64.0 MiB");
}

Test(client, names_what_is_missing_outside_a_pod) {
    const char *account = API_START(two_successes);
    cr_assert_eq(rk_kube_open("/nonexistent", &kube, &error), REKNIT_SYSTEM);
    ASSERT_HAS(error.text, "/nonexistent/namespace");
    unsetenv("KUBERNETES_SERVICE_HOST");
    cr_assert_eq(rk_kube_open(account, &kube, &error), REKNIT_INVALID);
    ASSERT_HAS(error.text, "KUBERNETES_SERVICE_HOST");
}

Test(client, keeps_names_inside_their_segment) {
    rk_buffer path = {0};
    rk_kube_put_path(&path, "/api/v1", "a b", "pods", "x/y?z=%\xc3\xa9-1.~");
    cr_assert_str_eq(rk_buffer_text(&path),
                     "/api/v1/namespaces/a%20b/pods/x%2Fy%3Fz%3D%25%C3%A9-1.~");
    rk_buffer_free(&path);
}
