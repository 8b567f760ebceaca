/* Every test points the poller at a scripted server on loopback before it makes one. */
#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <stdlib.h>

#include "base/clock.h"
#include "notices/poller.h"
#include "unit/kube/scripted_api.h"

/* The service's clock is years from ours. */
#define DATE "Date: Wed, 01 Jan 2020 10:00:00 GMT"
#define REPLY(text)                                                                                \
    { .code = 200, .body = (text), .header = DATE }
#define REFUSAL(number)                                                                            \
    { .code = (number), .body = "no" }
#define ACTION(time) REPLY("{'action':'terminate','time':'2020-01-01T" time "Z'}")
#define EVENTS(list) REPLY("{'DocumentIncarnation':1,'Events':[" list "]}")
#define EVENT(type, machine, start)                                                                \
    "{'EventId':'" type "','EventType':'" type "','Resources':['" machine "'],'NotBefore':'" start \
    "'}"
#define AT(time) "Wed, 01 Jan 2020 " time " GMT"
#define START(cloud, script) start(cloud, script, RK_COUNT(script))

static rk_poller poller;
static rk_notice latest;
static int calls;

static void clean_up(void) {
    rk_poller_free(&poller);
    api_stop();
}

TestSuite(cloud, .init = cr_redirect_stderr, .fini = clean_up, .timeout = 120);

static void start(rk_cloud cloud, const api_step *script, size_t steps) {
    const char *origin = api_start_plain(script, steps);
    cr_assert_eq(setenv(RK_METADATA_URL_VARIABLE, origin, 1), 0);
    poller = rk_poller_new(cloud);
    cr_assert_str_eq(poller.service.origin, origin);
}

static void take(void *context, const rk_notice *notice) {
    (void)context;
    latest = *notice;
    calls++;
}

static void expect_no_change(int polls) {
    int before = calls;
    while (polls-- > 0) {
        rk_poller_poll(&poller, take, NULL);
    }
    cr_assert_eq(calls, before, "got \"%s\"", latest.source);
}

static void expect_notice(const char *source, int64_t left_ms) {
    int before = calls;
    int64_t began = rk_now_ms();
    rk_poller_poll(&poller, take, NULL);
    cr_assert_eq(calls, before + 1);
    cr_assert_str_eq(latest.source, source);
    if (source[0]) {
        cr_assert_geq(latest.deadline_ms, began + left_ms);
        cr_assert_leq(latest.deadline_ms, rk_now_ms() + left_ms);
    }
}

static void expect_withdrawal(void) {
    expect_notice("", 0);
}

static const char *logged(void) {
    static char text[4096];
    fclose(stderr);
    text[fread(text, 1, sizeof text - 1, cr_get_redirected_stderr())] = '\0';
    return text;
}

Test(cloud, aws_gives_one_notice_by_its_own_clock_and_can_withdraw_it) {
    static const api_step script[] = {REPLY("t0k=="), REFUSAL(404), ACTION("10:02:00"),
                                      ACTION("10:02:00"), REFUSAL(404)};
    START(RK_CLOUD_AWS, script);
    expect_no_change(1);
    expect_notice("aws", 120000);
    expect_no_change(1);
    expect_withdrawal();
    ASSERT_HAS(api_request(0), "PUT /latest/api/token ");
    ASSERT_HAS(api_request(0), "X-aws-ec2-metadata-token-ttl-seconds: 21600\r\n");
    ASSERT_HAS(api_request(4), "GET /latest/meta-data/spot/instance-action ");
    ASSERT_HAS(api_request(4), "X-aws-ec2-metadata-token: t0k==\r\n");
    cr_assert_str_empty(logged());
}

Test(cloud, aws_renews_an_expired_token_within_the_poll) {
    static const api_step script[] = {REPLY("old"), REFUSAL(401), REPLY("new"), ACTION("09:59:00")};
    START(RK_CLOUD_AWS, script);
    expect_notice("aws", 0);
    ASSERT_HAS(api_request(3), "X-aws-ec2-metadata-token: new\r\n");
}

Test(cloud, aws_puts_no_malformed_token_in_a_header) {
    static const api_step script[] = {REPLY("<html>\r\nsign in"), REPLY(""), REPLY("good\n"),
                                      ACTION("10:00:30")};
    START(RK_CLOUD_AWS, script);
    expect_no_change(2);
    expect_notice("aws", 30000);
    ASSERT_HAS(logged(), "/latest/api/token: the reply is malformed");
}

Test(cloud, a_notice_stands_through_failures) {
    static const api_step script[] = {
        REPLY("t"),   ACTION("10:02:00"), REFUSAL(500), REPLY("{'time':'soon'}"),
        REFUSAL(401), REFUSAL(404),       REPLY("t"),   ACTION("10:02:00")};
    START(RK_CLOUD_AWS, script);
    expect_notice("aws", 120000);
    expect_no_change(4);
    cr_assert_eq(api_request_count(), RK_COUNT(script));
}

Test(cloud, gcp_gives_the_time_that_a_pod_can_count_on) {
    static const api_step script[] = {REPLY("FALSE"), REPLY("TRUE\n"), REPLY("TRUE")};
    START(RK_CLOUD_GCP, script);
    expect_no_change(1);
    expect_notice("gcp", RK_PLANNED_NOTICE_MS);
    expect_no_change(1);
    ASSERT_HAS(api_request(0), "GET /computeMetadata/v1/instance/preempted ");
    ASSERT_HAS(api_request(0), "Metadata-Flavor: Google\r\n");
}

Test(cloud, polling_outlasts_a_service_that_hangs_or_refuses_and_says_so_once) {
    static const api_step script[] = {{.manner = API_SILENT},
                                      REFUSAL(404),
                                      REFUSAL(401),
                                      REPLY("FALSE"),
                                      REPLY("TRUE, and more"),
                                      {.code = 200, .body = "TRUE", .manner = API_HALF_OPEN},
                                      {.code = 200, .body = "TRUE", .manner = API_ENDLESS},
                                      REPLY("TRUE")};
    START(RK_CLOUD_GCP, script);
    expect_no_change(7);
    expect_notice("gcp", RK_PLANNED_NOTICE_MS);
    const char *log = logged();
    ASSERT_HAS(log, "cloud_notices_unavailable");
    ASSERT_HAS(log, "Timeout");
    cr_assert_eq(strchr(log, '\n'), strrchr(log, '\n'), "%s", log);
}

Test(cloud, azure_heeds_only_what_ends_this_machine) {
    static const api_step script[] = {
        REPLY("pool_3"),
        EVENTS(EVENT("Preempt", "pool_30", AT("10:00:30")) "," EVENT("Freeze", "pool_3", "")),
        EVENTS(EVENT("Reboot", "pool_3", AT("10:15:00")) "," EVENT("Preempt", "Pool_3",
                                                                   AT("10:00:30"))),
        REPLY("{}"),
        EVENTS(""),
        EVENTS(EVENT("Terminate", "pool_3", ""))};
    START(RK_CLOUD_AZURE, script);
    expect_no_change(1);
    expect_notice("azure", 30000);
    expect_no_change(1);
    expect_withdrawal();
    expect_notice("azure", 0);
    ASSERT_HAS(api_request(0), "GET /metadata/instance/compute/name?");
    /* A POST would approve an event, and so start it early. */
    for (size_t i = 1; i < RK_COUNT(script); i++) {
        ASSERT_HAS(api_request(i), "GET /metadata/scheduledevents?api-version=2020-07-01 ");
        ASSERT_HAS(api_request(i), "Metadata: true\r\n");
    }
}

static void expect_notice_with_no_deadline(void) {
    latest = (rk_notice){0};
    rk_poller_poll(&poller, take, NULL);
    cr_assert(rk_notice_given(&latest) && latest.deadline_ms == 0);
}

Test(cloud, a_far_off_event_has_no_deadline_until_it_is_near) {
    static const api_step script[] = {
        REPLY("pool_3"),
        EVENTS(EVENT("Reboot", "pool_3", AT("10:15:00"))),
        EVENTS(EVENT("Reboot", "pool_3", AT("10:15:00"))),
        {.code = 200,
         .body = "{'Events':[" EVENT("Reboot", "pool_3", AT("10:15:00")) "]}",
         .header = "Date: " AT("10:13:00")}};
    START(RK_CLOUD_AZURE, script);
    expect_notice_with_no_deadline();
    expect_no_change(1);
    expect_notice("azure", 120000);
}

Test(cloud, an_event_that_began_before_the_sidecar_has_no_deadline_and_hides_no_other) {
    static const api_step script[] = {
        REPLY("pool_3"), EVENTS(EVENT("Reboot", "pool_3", "")),
        EVENTS(EVENT("Reboot", "pool_3", "")),
        EVENTS(EVENT("Reboot", "pool_3", "") "," EVENT("Preempt", "pool_3", AT("10:00:30")))};
    START(RK_CLOUD_AZURE, script);
    expect_notice_with_no_deadline();
    expect_no_change(1);
    expect_notice("azure", 30000);
}

Test(cloud, requests_go_through_no_proxy) {
    static const api_step script[] = {REPLY("TRUE")};
    START(RK_CLOUD_GCP, script);
    /* A request to a proxy would name the whole URL. */
    setenv("http_proxy", poller.service.origin, 1);
    unsetenv("no_proxy");
    unsetenv("NO_PROXY");
    expect_notice("gcp", RK_PLANNED_NOTICE_MS);
    ASSERT_HAS(api_request(0), "GET /computeMetadata/");
}
