/* The steps of a pass over a Ring, against a scripted API server. */
#include "common/edit.h"
#include "common/proposal.h"
#include "controller/disruption_budget.h"
#include "controller/jobs.h"
#include "controller/lost_pods.h"
#include "controller/pod_problems.h"
#include "controller/reconcile.h"
#include "support.h"
#include "unit/kube/scripted_api.h"

#define DONE FOUND("{}")
#define TRACKED "'name':'p','uid':'p1','finalizers':['batch.kubernetes.io/job-tracking']," OWNED
#define ENDED(end)                                                                                 \
    "'phase':'Failed','containerStatuses':[{'name':'t','state':{'terminated':{" end "}}}]"
#define RAN(seconds)                                                                               \
    "'startedAt':'2030-01-01T00:00:00Z','finishedAt':'2030-01-01T00:00:" seconds "Z'"
#define CRASHED "{'metadata':{" TRACKED "},'status':{" ENDED("'exitCode':1") "}}"
#define PREEMPTED "{'metadata':{" TRACKED "},'status':{" ENDED("'exitCode':75") "}}"

static rk_api api = {.namespace_name = "lab"};
static rk_error error;

static void clean_up(void) {
    rk_kube_close(api.kube);
    api_stop();
}

TestSuite(controller, .fini = clean_up, .timeout = 120);

static void connect_to(const char *account) {
    cr_assert_eq(rk_kube_open(account, &api.kube, &error), REKNIT_OK);
}

static rk_pass pass_over(const char *status, const char *pods) {
    return (rk_pass){.api = &api,
                     .ring = json("{'metadata':{'name':'r','uid':'r1'," OWNED
                                  "},'spec':{'workers':3,'secretName':'s'},'status':{%s}}",
                                  status),
                     .pods = json("[%s]", pods)};
}

Test(controller, releases_a_pod_that_was_taken_away_and_no_other) {
    static const api_step script[] = {DONE, DONE, DONE, DONE, DONE, DONE, DONE, DONE, DONE};
    connect_to(API_START(script));
    const struct {
        const char *metadata;
        const char *status;
        bool released;
        bool own_failure;
    } cases[] = {
        {"", "'phase':'Running'", false, false},
        {",'deletionTimestamp':'now'", "'phase':'Running'", true, false},
        {",'deletionTimestamp':'now'", "'phase':'Succeeded'", false, false},
        {"", "'phase':'Succeeded','conditions':[{'type':'DisruptionTarget','status':'True'}]", true,
         false},
        {"", ENDED("'exitCode':137"), false, true},
        {"", ENDED("'exitCode':137") ",'conditions':[{'type':'DisruptionTarget','status':'True'}]",
         true, false},
        {"", ENDED("'exitCode':75," RAN("30")), true, false},
        {"", ENDED("'exitCode':75," RAN("01")), false, false},
        {"", ENDED("'exitCode':255,'reason':'Unknown'"), true, false},
        {"", "'phase':'Failed','reason':'OutOfcpu'", false, false},
    };
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        const cJSON *pod =
            json("{'metadata':{" TRACKED "%s},'status':{%s}}", cases[i].metadata, cases[i].status);
        size_t before = api_request_count();
        cr_assert_eq(rk_release_if_lost(&api, pod, &error), REKNIT_OK);
        cr_assert_eq(api_request_count() - before, cases[i].released, "%zu", i);
        cr_assert_eq(rk_pod_failed_by_itself(pod), cases[i].own_failure, "%zu", i);
    }
    ASSERT_HAS(api_request(0), "PATCH /api/v1/namespaces/lab/pods/p ");
    ASSERT_HAS(api_request(0), "\"uid\":\"p1\"");
}

Test(controller, replaces_a_pod_on_an_unreachable_node_only_once_it_has_lost_its_slot) {
    static const api_step script[] = {
        FOUND("{}"), FOUND("{'spec':{'taints':[{'key':'node.kubernetes.io/unreachable'}]}}"), DONE,
        DONE, DONE};
    connect_to(API_START(script));
    rk_taints *unreachable = rk_taints_new_unreachable();
    rk_taints_record(unreachable, "dead", "node.kubernetes.io/unreachable");
    const char *pods = "{'metadata':{" TRACKED "},'spec':{'nodeName':'dead'}},"
                       "{'metadata':{'name':'bare'},'spec':{'nodeName':'dead'}},"
                       "{'metadata':{" OWNED "},'spec':{'nodeName':'alive'}}";
    rk_pass pass = pass_over("'slots':[{'podUID':'p1'}]", pods);
    cr_assert_eq(rk_replace_unreachable_pods(&pass, unreachable, &error), REKNIT_OK);
    cr_assert(pass.again && api_request_count() == 0);

    pass = pass_over("'slots':[{'lastLoss':'silent'}]", pods);
    cr_assert_eq(rk_replace_unreachable_pods(&pass, unreachable, &error), REKNIT_OK);
    cr_assert_eq(api_request_count(), 1, "the node is back");
    cr_assert_eq(rk_replace_unreachable_pods(&pass, unreachable, &error), REKNIT_OK);
    ASSERT_HAS(api_request(2), "finalizers");
    ASSERT_HAS(api_request(3), "DELETE /api/v1/namespaces/lab/pods/p ");
    ASSERT_HAS(api_request(3), "\"gracePeriodSeconds\":0");
    cr_assert_eq(api_request_count(), 5);
    rk_taints_free(unreachable);
}

#define LIFTED                                                                                     \
    FOUND("{'metadata':{'name':'train','uid':'u1','annotations':{'reknit.dev/"                     \
          "backoff-limit':'1'}}}")

Test(controller, ends_a_job_by_its_own_failures_and_not_by_preemptions) {
    static const api_step script[] = {LIFTED, LIFTED, DONE, DONE};
    connect_to(API_START(script));
    rk_pass pass = pass_over("", CRASHED "," PREEMPTED "," PREEMPTED);
    cr_assert_eq(rk_reconcile_jobs(&pass, &error), REKNIT_OK);
    cr_assert_eq(api_request_count(), 1);
    pass = pass_over("", CRASHED "," CRASHED);
    cr_assert_eq(rk_reconcile_jobs(&pass, &error), REKNIT_OK);
    ASSERT_HAS(api_request(2), "BackoffLimitExceeded");
    ASSERT_HAS(api_request(3), "\"activeDeadlineSeconds\":1");
}

Test(controller, lifts_a_limit_that_the_webhook_missed) {
    static const api_step script[] = {
        FOUND("{'metadata':{'name':'train','uid':'u1'},'spec':{'backoffLimit':0}}"), DONE};
    connect_to(API_START(script));
    rk_pass pass = pass_over("", "");
    cr_assert_eq(rk_reconcile_jobs(&pass, &error), REKNIT_OK);
    ASSERT_HAS(api_request(1), "\"backoffLimit\":2147483647");
    ASSERT_HAS(api_request(1), "\"reknit.dev/backoff-limit\":\"0\"");
}

#define OWN_BUDGET "{'metadata':{'name':'s','labels':{'reknit.dev/ring':'r'}}}"
#define SELECTING(operator)                                                                        \
    "{'spec':{'selector':{'matchExpressions':[{'key':'app','operator':'"                           \
    operator"','values':['a']}]}}}"

Test(controller, keeps_a_disruption_budget_until_the_user_has_one_or_the_ring_ends) {
    static const api_step script[] = {
        LIST(SELECTING("NotIn")), DONE, LIST(OWN_BUDGET "," SELECTING("In")), DONE,
        LIST(OWN_BUDGET),         DONE};
    connect_to(API_START(script));
    const char *const *status = RK_TEXTS("", "", "'phase':'Finished'");
    for (; *status; status++) {
        rk_pass pass = pass_over(*status, "{'metadata':{'labels':{'app':'a'}}}");
        cr_assert_eq(rk_reconcile_disruption_budget(&pass, &error), REKNIT_OK, "%s", error.text);
    }
    ASSERT_HAS(api_request(1), "\"minAvailable\":2");
    ASSERT_HAS(api_request(3), "DELETE ");
    ASSERT_HAS(api_request(5), "DELETE ");
}

#define SAYING(name, words)                                                                        \
    "{'metadata':{'name':'" name "'},'spec':{'containers':[{'name':'t'}]},'status':{" ENDED(       \
        "'exitCode':70,'message':'" words "'") "}}"

Test(controller, keeps_the_last_lines_of_the_trainer_that_the_reason_names) {
    static const api_step script[] = {DONE, DONE};
    connect_to(API_START(script));
    rk_pass pass = pass_over("'phase':'Failed','reason':'t-10: the trainer died'",
                             SAYING("t-1", "the job failed") "," SAYING("t-10", "ImportError"));
    cr_assert_eq(rk_report_pod_problems(&pass, &error), REKNIT_OK);
    ASSERT_HAS(api_request(0), "ImportError");
    ASSERT_HAS(api_request(1), "\"reknit.dev/trainer-log\":\"t-10:\\nImportError\"");
}

#define POD_WITH(secret, phase)                                                                    \
    "{'metadata':{'name':'p','uid':'p1'," OWNED                                                    \
    ",'labels':{'reknit.dev/ring':'r'},'annotations':{'ring.reknit.dev/"                           \
    "proposal':'{\\'workers\\':1}'}},'spec':{'volumes':[{'name':'reknit-credentials','secret':{'"  \
    "secretName':'" secret "'}}]},'status':{'phase':'" phase "'}}"
#define RUNNING_RING                                                                               \
    FOUND("{'metadata':{'name':'r','annotations':{'reknit.dev/"                                    \
          "live':'yes'},'ownerReferences':[{}]},'spec':{'workers':1,'secretName':'s'},'status':{'" \
          "phase':'Running'}}")
#define EXISTS                                                                                     \
    { .code = 409, .body = "{}" }

static void reconcile(const char *account) {
    connect_to(account);
    const rk_node_taints taints = {rk_taints_new_terminating(RK_TEXTS("key")),
                                   rk_taints_new_unreachable()};
    cr_assert_eq(rk_reconcile(&api, &taints, "r", 0, &(bool){false}, &error), REKNIT_OK, "%s",
                 error.text);
    rk_taints_free(taints.terminating);
    rk_taints_free(taints.unreachable);
}

Test(controller, makes_the_ring_that_a_stored_pod_waits_for) {
    static const api_step script[] = {MISSING, LIST(POD_WITH("s", "Pending")), DONE};
    reconcile(API_START(script));
    ASSERT_HAS(api_request(2), "POST /apis/reknit.dev/v1alpha1/namespaces/lab/rings ");
    ASSERT_HAS(api_request(2), "\"workers\":1");
}

Test(controller, replaces_a_pod_that_waits_for_another_secret) {
    static const api_step script[] = {
        RUNNING_RING, LIST(POD_WITH("other", "Pending") "," POD_WITH("s", "Running")), DONE, DONE};
    reconcile(API_START(script));
    ASSERT_HAS(api_request(2), "DELETE /api/v1/namespaces/lab/pods/p ");
    ASSERT_HAS(api_request(3), "another size or sidecar image");
    cr_assert_eq(api_request_count(), 4);
}

Test(controller, says_when_the_keys_of_a_running_job_are_gone) {
    static const api_step script[] = {
        RUNNING_RING, LIST(POD_WITH("s", "Pending") "," POD_WITH("s", "Running")),
        EXISTS,       EXISTS,
        EXISTS,       EXISTS,
        DONE,         DONE};
    reconcile(API_START(script));
    ASSERT_HAS(api_request(7), "SecretLost");
}

Test(proposal, brings_the_ring_to_the_controller_only_while_the_pod_waits) {
    const cJSON *owner = rk_json_get(json("{" OWNED "}"), "ownerReferences")->child;
    const cJSON *ring =
        kept(rk_proposal_new("r", json("{'workers':3,'image':'i','revision':'2'}"), owner));
    cJSON *pod = json("{'status':{'phase':'Pending'}}");
    rk_proposal_attach(pod, ring);
    expect_json(kept(rk_proposal_read(pod)), ring);
    rk_json_put_text(rk_edit_object(pod, "status"), "phase", "Running");
    cr_assert_null(rk_proposal_read(pod));

    const cJSON *larger = kept(rk_proposal_new("r", json("{'workers':4,'image':'i'}"), owner));
    cr_assert_str_neq(rk_json_text(larger, "spec.secretName"),
                      rk_json_text(ring, "spec.secretName"));
}
