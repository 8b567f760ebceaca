#include "controller/terminating_nodes.h"

#include "common/edit.h"
#include "support.h"
#include "unit/kube/scripted_api.h"

#define KARPENTER "karpenter.sh/disrupted"
#define NODE(key) "{'spec':{'taints':[{'key':'gpu'},{'key':'" key "'}]}}"
#define PODS "[{'spec':{'nodeName':'n1'}},{'spec':{'nodeName':'n1'}},{'spec':{'nodeName':'n2'}},{}]"

static rk_taints *taints;
static rk_api api = {.namespace_name = "lab"};

static void set_up(void) {
    static const char *const extra[] = {"example.com/ending", NULL};
    taints = rk_taints_new_terminating(extra);
}

static void clean_up(void) {
    rk_taints_free(taints);
    rk_kube_close(api.kube);
    api_stop();
}

TestSuite(terminating_nodes, .init = set_up, .fini = clean_up, .timeout = 120);

static const char *judge(const char *key) {
    return rk_taints_match(taints, json(NODE("%s"), key));
}

Test(terminating_nodes, only_a_taint_that_announces_the_end_counts) {
    const char *const *key =
        RK_TEXTS("aws-node-termination-handler/spot-itn", KARPENTER, "example.com/ending",
                 "cloud.google.com/impending-node-termination", "ToBeDeletedByClusterAutoscaler");
    for (; *key; key++) {
        cr_assert_str_eq(judge(*key), *key);
    }
    key = RK_TEXTS("node.kubernetes.io/unschedulable", "DeletionCandidateOfClusterAutoscaler",
                   "aws-node-termination-handler/rebalance-recommendation");
    for (; *key; key++) {
        cr_assert_str_empty(judge(*key));
    }
}

Test(terminating_nodes, only_a_change_is_news) {
    cr_assert_not(rk_taints_record(taints, "n1", ""));
    cr_assert(rk_taints_record(taints, "n1", KARPENTER));
    cr_assert_not(rk_taints_record(taints, "n1", KARPENTER));
    expect_json(kept(rk_taints_nodes(taints)), json("{'n1':'" KARPENTER "'}"));
    cr_assert(rk_taints_record(taints, "n1", ""));
    cr_assert_str_empty(rk_taints_lookup(taints, "n1"));
}

/* Returns whether to look again. */
static bool publish(const char *account, const char *published) {
    const cJSON *ring = json("{'metadata':{'name':'train','resourceVersion':'7'},"
                             "'spec':{'doomedNodes':{%s}}}",
                             published);
    bool again = false;
    rk_error error;
    cr_assert_eq(rk_kube_open(account, &api.kube, &error), REKNIT_OK);
    cr_assert_eq(rk_publish_terminating_nodes(&api, taints, ring, json(PODS), &again, &error),
                 REKNIT_OK, "%s", error.text);
    return again;
}

Test(terminating_nodes, publishes_the_jobs_own_nodes_and_forgets_those_it_has_left) {
    static const api_step script[] = {{.code = 200, .body = NODE(KARPENTER)},
                                      {.code = 404, .body = "{}"},
                                      {.code = 200, .body = "{}"}};
    rk_taints_record(taints, "n1", KARPENTER);
    rk_taints_record(taints, "elsewhere", KARPENTER);
    cr_assert_not(publish(API_START(script), "'n2':'k','left':'k'"));
    ASSERT_HAS(api_request(0), "GET /api/v1/nodes/n1 ");
    ASSERT_HAS(api_request(2), "PATCH /apis/reknit.dev/v1alpha1/namespaces/lab/rings/train ");
    expect_json(kept(cJSON_Parse(strstr(api_request(2), "\r\n\r\n"))),
                json("{'metadata':{'resourceVersion':'7'},'spec':{'doomedNodes':"
                     "{'n1':'" KARPENTER "','n2':null,'left':null}}}"));
}

Test(terminating_nodes, asks_nothing_while_the_ring_is_right) {
    static const api_step script[] = {{.code = 500, .body = "{}"}};
    rk_taints_record(taints, "n2", KARPENTER);
    cr_assert_not(publish(API_START(script), "'n2':'" KARPENTER "'"));
    cr_assert_eq(api_request_count(), 0);
}

Test(terminating_nodes, an_operator_that_lags_does_not_undo_the_others_work) {
    static const api_step script[] = {{.code = 200, .body = NODE(KARPENTER)}};
    cr_assert(publish(API_START(script), "'n1':'" KARPENTER "'"));
    cr_assert_eq(api_request_count(), 1);
}
