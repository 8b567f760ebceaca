#include "webhook/ring_assignment.h"

#include "base/text.h"
#include "common/ring.h"
#include "support.h"
#include "unit/kube/scripted_api.h"
#include "webhook/template.h"

#define CONTROLLED_BY(version, kind, name, uid)                                                    \
    "'ownerReferences':[{'apiVersion':'" version "','kind':'" kind "','name':'" name               \
    "','uid':'" uid "','controller':true}]"
#define TEMPLATE(annotations) "'template':{'metadata':{'annotations':{" annotations "}}}"
#define ON "'reknit.dev/enabled':'Yes'"

static rk_error error;
static cJSON *ring;
static int64_t place;

TestSuite(multi_template, .fini = api_stop, .timeout = 120);

static reknit_status assign(const char *account, const cJSON *pod) {
    rk_settings settings = rk_settings_default();
    const char *job = rk_annotation(pod, "job");
    rk_text_copy(settings.job, sizeof settings.job, job ? job : "");
    const rk_new_pod wanted = {"lab", pod, &settings, "image:1"};
    rk_kube *kube = NULL;
    cr_assert_eq(rk_kube_open(account, &kube, &error), REKNIT_OK);
    reknit_status status = rk_assign_ring(kube, &wanted, &ring, &place, &error);
    rk_kube_close(kube);
    return status;
}

/* Returns the Ring's name. */
static const char *expect_place(const char *account, const cJSON *pod, int64_t index,
                                int64_t workers, const char *owner) {
    cr_assert_eq(assign(account, pod), REKNIT_OK, "%s", error.text);
    cr_assert_eq(place, index);
    cr_assert_eq(rk_json_integer(ring, "spec.workers", 0), workers);
    cr_assert_str_eq(rk_json_text(rk_json_get(ring, "metadata.ownerReferences")->child, "uid"),
                     owner);
    return rk_json_text(kept(ring), "metadata.name");
}

#define PART(name, replicas, pods, annotations)                                                    \
    "{'name':'" name "','replicas':" #replicas ",'template':{'spec':{'parallelism':" #pods         \
    "," TEMPLATE(annotations) "}}}"

static const char CHILD[] = "{'kind':'Job','spec':{},'metadata':{'uid':'u1'," CONTROLLED_BY(
    "jobset.x-k8s.io/v1alpha2", "JobSet", "set", "s1") "}}";
// clang-format off
static const char SET[] = "{'metadata':{'uid':'s1'},'spec':{'replicatedJobs':["
    PART("dataset-initializer", 1, 1, "") ","
    PART("off", 1, 1, "'reknit.dev/enabled':'false'") ","
    PART("other", 3, 1, ON ",'reknit.dev/job':' other '") ","
    PART("chief", 1, 1, ON) ","
    PART("node", 2, 3, ON) "]}}";
// clang-format on

static cJSON *set_pod(const char *part, int job, const char *annotations, int attempt) {
    return json("{'metadata':{" OWNED ",'annotations':{%s},'labels':{"
                "'jobset.sigs.k8s.io/replicatedjob-name':'%s','jobset.sigs.k8s.io/job-index':'%d',"
                "'jobset.sigs.k8s.io/restart-attempt':'%d'}}}",
                annotations, part, job, attempt);
}

#define AT(index) "'batch.kubernetes.io/job-completion-index':'" #index "'"
#define SET_STEPS FOUND(CHILD), FOUND(SET), MISSING

Test(multi_template, a_job_set_numbers_the_pods_of_all_enabled_jobs_anew_at_each_attempt) {
    static const api_step script[] = {SET_STEPS, SET_STEPS, SET_STEPS, SET_STEPS};
    const char *account = API_START(script);
    const char *name = expect_place(account, set_pod("chief", 0, AT(0), 0), 0, 7, "s1");
    ASSERT_HAS(api_request(1), "GET /apis/jobset.x-k8s.io/v1alpha2/namespaces/lab/jobsets/set");
    cr_assert_str_eq(expect_place(account, set_pod("node", 1, AT(2), 0), 6, 7, "s1"), name);
    cr_assert_str_eq(expect_place(account, set_pod("node", 1, "", 0), RK_NO_INDEX, 7, "s1"), name);
    cr_assert_str_neq(expect_place(account, set_pod("node", 0, AT(1), 1), 2, 7, "s1"), name);
}

Test(multi_template, a_job_of_its_own_within_a_job_set_counts_only_its_own_pods) {
    static const api_step script[] = {FOUND(CHILD), FOUND(SET), EMPTY_LIST, EMPTY_LIST};
    expect_place(API_START(script), set_pod("other", 2, AT(0) ",'reknit.dev/job':'other'", 0), 2, 3,
                 "u1");
}

Test(multi_template, a_job_set_that_is_gone_gets_no_ring) {
    static const api_step script[] = {FOUND(CHILD), FOUND("{'metadata':{'uid':'s2'}}")};
    cr_assert_eq(assign(API_START(script), set_pod("node", 0, AT(0), 0)), REKNIT_INVALID);
    ASSERT_HAS(error.text, "JobSet set, no longer exists");
}

#define PYTORCH(specs)                                                                             \
    FOUND("{'apiVersion':'kubeflow.org/v1','kind':'PyTorchJob','metadata':{'uid':'p1'},"           \
          "'spec':{'pytorchReplicaSpecs':{" specs "}}}"),                                          \
        MISSING
#define WORKERS "'Worker':{'replicas':3," TEMPLATE(ON) "}"
#define MASTER "'Master':{" TEMPLATE(ON) "}"

static cJSON *pytorch_pod(const char *type, int index) {
    return json("{'metadata':{%s,'labels':{'training.kubeflow.org/replica-type':'%s',"
                "'training.kubeflow.org/replica-index':'%d'}}}",
                CONTROLLED_BY("kubeflow.org/v1", "PyTorchJob", "torch", "p1"), type, index);
}

Test(multi_template, the_master_of_a_pytorch_job_comes_first_if_there_is_one) {
    static const api_step script[] = {PYTORCH(WORKERS "," MASTER), PYTORCH(WORKERS "," MASTER),
                                      PYTORCH(WORKERS)};
    const char *account = API_START(script);
    const char *name = expect_place(account, pytorch_pod("master", 0), 0, 4, "p1");
    cr_assert_str_eq(expect_place(account, pytorch_pod("worker", 2), 3, 4, "p1"), name);
    expect_place(account, pytorch_pod("worker", 2), 2, 3, "p1");
}

#define LEADERS(annotations)                                                                       \
    FOUND("{'metadata':{'name':'g','uid':'lead'," CONTROLLED_BY(                                   \
        "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "g",                                     \
        "l1") "},'spec':{" TEMPLATE(annotations) "}}")
#define FOLLOWERS FOUND("{'metadata':{'name':'g-1','uid':'follow'}}")

static cJSON *group_pod(const char *name, const char *owner, const char *revision) {
    return json(
        "{'metadata':{'name':'%s'," CONTROLLED_BY(
            "apps/v1", "StatefulSet", "x",
            "%s") ","
                  "'annotations':{'leaderworkerset.sigs.k8s.io/size':'3'},'labels':{"
                  "'leaderworkerset.sigs.k8s.io/name':'g','apps.kubernetes.io/pod-index':'%s',"
                  "'leaderworkerset.sigs.k8s.io/template-revision-hash':'%s'}}}",
        name, owner, strrchr(name, '-') + 1, revision);
}

#define LEADER_STEPS LEADERS(ON), LEADERS(ON), MISSING

Test(multi_template, each_group_of_each_revision_of_a_leader_worker_set_is_a_job) {
    static const api_step script[] = {LEADER_STEPS, FOLLOWERS,    LEADERS(ON),
                                      MISSING,      LEADER_STEPS, LEADER_STEPS};
    const char *account = API_START(script);
    const char *name = expect_place(account, group_pod("g-1", "lead", "a"), 0, 3, "l1");
    cr_assert_str_eq(expect_place(account, group_pod("g-1-2", "follow", "a"), 2, 3, "l1"), name);
    cr_assert_str_eq(rk_json_text(ring, "spec.checkpointFolder"), "group-1");
    cr_assert_str_neq(expect_place(account, group_pod("g-0", "lead", "a"), 0, 3, "l1"), name);
    cr_assert_null(rk_json_get(ring, "spec.checkpointFolder"));
    cr_assert_str_neq(expect_place(account, group_pod("g-1", "lead", "b"), 0, 3, "l1"), name);
}

Test(multi_template, a_leader_that_does_not_train_holds_no_slot) {
    static const api_step script[] = {FOLLOWERS, LEADERS(""), MISSING};
    expect_place(API_START(script), group_pod("g-1-2", "follow", "a"), 1, 2, "l1");
}

Test(multi_template, a_group_that_cannot_be_told_is_refused) {
    static const api_step script[] = {FOLLOWERS, MISSING};
    cr_assert_eq(assign(API_START(script), group_pod("g-1-2", "follow", "a")), REKNIT_INVALID);
    ASSERT_HAS(error.text, "use groupIdentity Ordinal");
}
