#include "webhook/ring_assignment.h"

#include "common/ring.h"
#include "support.h"
#include "unit/kube/scripted_api.h"

#define JOB(pods)                                                                                  \
    {                                                                                              \
        .code = 200,                                                                               \
        .body = "{'kind':'Job','metadata':{'uid':'u1'},'spec':{'parallelism':" #pods "}}"          \
    }

static rk_error error;
static cJSON *ring;

TestSuite(ring_assignment, .fini = api_stop, .timeout = 120);

static reknit_status assign(const char *account, const cJSON *pod, const rk_settings *settings) {
    const rk_new_pod new_pod = {"lab", pod, settings, "image:1"};
    rk_kube *kube = NULL;
    cr_assert_eq(rk_kube_open(account, &kube, &error), REKNIT_OK);
    reknit_status status = rk_assign_ring(kube, &new_pod, &ring, &(int64_t){0}, &error);
    rk_kube_close(kube);
    if (ring) {
        kept(ring);
    }
    for (size_t i = 0; i < api_request_count(); i++) {
        cr_assert_eq(strncmp(api_request(i), "GET ", 4), 0, "a side effect: %s", api_request(i));
    }
    return status;
}

static reknit_status assign_elastic(const char *account, uint32_t min_workers) {
    return assign(account, json("{'metadata':{" OWNED "}}"),
                  &(rk_settings){.min_workers = min_workers});
}

Test(ring_assignment, the_first_pod_proposes_both_bounds) {
    static const api_step script[] = {JOB(4), MISSING};
    cr_assert_eq(assign_elastic(API_START(script), 2), REKNIT_OK, "%s", error.text);
    cr_assert_eq(rk_json_integer(ring, "spec.workers", 0), 4);
    cr_assert_eq(rk_ring_min_workers(ring), 2);
}

Test(ring_assignment, a_run_of_a_cron_job_has_a_checkpoint_folder_of_its_own) {
    static const api_step script[] = {
        FOUND(
            "{'kind':'Job','spec':{},'metadata':{'uid':'u1','ownerReferences':[{"
            "'apiVersion':'batch/v1','kind':'CronJob','name':'c','uid':'c1','controller':true}]}}"),
        MISSING, JOB(4), MISSING};
    const char *account = API_START(script);
    cr_assert_eq(assign_elastic(account, 0), REKNIT_OK, "%s", error.text);
    cr_assert_str_eq(rk_json_text(ring, "spec.checkpointFolder"), "train");
    cr_assert_eq(assign_elastic(account, 0), REKNIT_OK, "%s", error.text);
    cr_assert_null(rk_json_get(ring, "spec.checkpointFolder"));
}

Test(ring_assignment, spares_are_among_the_workloads_pods) {
    static const api_step script[] = {JOB(5), MISSING, JOB(2), MISSING};
    const char *account = API_START(script);
    const cJSON *pod = json("{'metadata':{" OWNED "}}");
    cr_assert_eq(assign(account, pod, &(rk_settings){.spares = 2}), REKNIT_OK, "%s", error.text);
    cr_assert_eq(rk_json_integer(ring, "spec.workers", 0), 3);
    cr_assert_eq(assign(account, pod, &(rk_settings){.spares = 2}), REKNIT_INVALID);
    ASSERT_HAS(error.text, "give it at least 3 pods");
}

#define SET                                                                                        \
    FOUND("{'metadata':{'uid':'s1'},'spec':{'replicas':2},'status':{'currentRevision':'a'}}")

static const char *assign_revision(const char *account, const char *revision) {
    const cJSON *pod = json(
        "{'metadata':{'labels':{'controller-revision-hash':'%s'},'ownerReferences':[{"
        "'apiVersion':'apps/v1','kind':'StatefulSet','name':'s','uid':'s1','controller':true}]}}",
        revision);
    cr_assert_eq(assign(account, pod, &(rk_settings){0}), REKNIT_OK, "%s", error.text);
    return rk_json_text(ring, "metadata.name");
}

Test(ring_assignment, each_revision_of_a_stateful_set_is_a_job) {
    static const api_step script[] = {SET, MISSING, MISSING, SET, MISSING};
    const char *account = API_START(script);
    const char *first = assign_revision(account, "a");
    cr_assert_str_neq(assign_revision(account, "b"), first);
}

Test(ring_assignment, a_stored_ring_with_no_revision_serves_the_current_one) {
    static const api_step script[] = {
        SET, MISSING,
        FOUND("{'metadata':{'name':'stored','annotations':{'reknit.dev/live':'yes'}}}")};
    cr_assert_str_eq(assign_revision(API_START(script), "a"), "stored");
    ASSERT_HAS(api_request(2), rk_name_of("s", "s1").text);
}

Test(ring_assignment, a_pod_joins_the_ring_that_a_stored_pod_waits_for) {
    static const api_step script[] = {
        EMPTY_LIST,
        FOUND("{'metadata':{'resourceVersion':'1'},'items':[{'status':{'phase':'Pending'},'"
              "metadata':{"
              "'labels':{'reknit.dev/ring':'proposed'},'annotations':{'ring.reknit.dev/proposal':"
              "'{\\'workers\\':3,\\'job\\':\\'j\\'}'}}}]}")};
    cr_assert_eq(assign(API_START(script), json("{}"), &(rk_settings){.job = "j", .workers = 2}),
                 REKNIT_INVALID);
    ASSERT_HAS(error.text, "has 3 workers in the Ring proposed");
}

Test(ring_assignment, a_workload_that_was_scaled_below_its_minimum_keeps_its_ring) {
    static const api_step script[] = {
        JOB(1), {.code = 200, .body = "{'spec':{'workers':4,'minWorkers':2}}"}};
    cr_assert_eq(assign_elastic(API_START(script), 2), REKNIT_OK, "%s", error.text);
    cr_assert_eq(rk_json_integer(ring, "spec.workers", 0), 4);
    cr_assert_eq(rk_ring_min_workers(ring), 2);
    cr_assert_eq(api_request_count(), 2);
}

Test(ring_assignment, a_workload_that_begins_below_its_minimum_must_name_its_size) {
    static const api_step script[] = {JOB(1), MISSING};
    cr_assert_eq(assign_elastic(API_START(script), 2), REKNIT_INVALID);
    ASSERT_HAS(error.text, "set reknit.dev/workers to the job's full size");
}
