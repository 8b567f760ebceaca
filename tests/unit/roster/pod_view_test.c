#include "roster/pod_view.h"

#include <criterion/criterion.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/buffer.h"

#define POD(metadata, rest) "{'metadata':{'uid':'a'" metadata "},'spec':{'nodeName':'n1'}" rest "}"
#define DELETED(grace) ",'deletionTimestamp':'t','deletionGracePeriodSeconds':" #grace
#define TARGET(status)                                                                             \
    ",'status':{'conditions':[{'type':'Ready','status':'True'},"                                   \
    "{'type':'DisruptionTarget','status':'" status "'}]}"

static rk_buffer trace;

static void record(void *context, const rk_pod *pods, size_t count) {
    (void)context;
    cr_assert_eq(count, 1);
    rk_put_format(&trace, "%s@%" PRId64 " ", pods[0].notice.source, pods[0].notice.deadline_ms);
}

static rk_pod_view view = {.handler = record};

/* In the text, each ' stands for a ". The result lasts until the next call. */
static const cJSON *parse(const char *text) {
    static cJSON *value;
    char copy[512];
    snprintf(copy, sizeof copy, "%s", text);
    for (char *quote = strchr(copy, '\''); quote; quote = strchr(quote, '\'')) {
        *quote = '"';
    }
    cJSON_Delete(value);
    value = cJSON_Parse(copy);
    cr_assert_not_null(value);
    return value;
}

static void change(const char *pod, int64_t now) {
    rk_pod_view_change(&view, RK_KUBE_MODIFIED, parse(pod), now);
}

static void list_a_healthy_pod(void) {
    rk_pod_view_list(&view, parse("[" POD("", "") "]"), 0);
    cr_assert_str_eq(rk_buffer_text(&trace), "@0 ");
    rk_buffer_clear(&trace);
}

TestSuite(pod_view, .init = list_a_healthy_pod);

Test(pod_view, a_deletions_deadline_counts_from_first_sight_and_only_comes_closer) {
    change(POD(DELETED(30), ""), 1000);
    change(POD(DELETED(30), TARGET("True")), 2000);
    rk_pod_view_list(&view, parse("[" POD(DELETED(30), "") "]"), 3000);
    change(POD(DELETED(0), ""), 4000);
    cr_assert_str_eq(rk_buffer_text(&trace), "deletion@16000 deletion@16000 deletion@4000 ");
}

Test(pod_view, a_disruption_has_no_deadline_and_can_be_withdrawn) {
    change(POD("", TARGET("True")), 1000);
    change(POD("", TARGET("False")), 2000);
    cr_assert_str_eq(rk_buffer_text(&trace), "disruption@0 @0 ");
}

Test(pod_view, a_taint_reaches_the_pods_of_its_node_and_yields_to_a_deletion) {
    rk_pod_view_spec(&view, parse("{'doomedNodes':{'n2':'other'}}"));
    rk_pod_view_spec(&view, parse("{'doomedNodes':{'n1':'a.b/c','n2':'other'}}"));
    rk_pod_view_spec(&view, parse("{}"));
    rk_pod_view_spec(&view, parse("{'doomedNodes':{'n1':'k'}}"));
    change(POD(DELETED(120), ""), 1000);
    cr_assert_str_eq(rk_buffer_text(&trace), "taint:a.b/c@0 @0 taint:k@0 deletion@16000 ");
}
