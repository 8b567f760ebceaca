#include "webhook/ring_assignment.h"

#include "common/ring.h"
#include "support.h"
#include "unit/kube/scripted_api.h"

#define JOB(pods)                                                                                  \
    {                                                                                              \
        .code = 200,                                                                               \
        .body = "{'kind':'Job','metadata':{'uid':'u1'},'spec':{'parallelism':" #pods "}}"          \
    }
#define NO_RING                                                                                    \
    { .code = 404, .body = "{}" }

static rk_error error;
static cJSON *ring;

TestSuite(ring_assignment, .fini = api_stop, .timeout = 120);

static reknit_status assign_elastic(const char *account, uint32_t min_workers) {
    rk_settings settings = rk_settings_default();
    settings.min_workers = min_workers;
    const rk_new_pod new_pod = {.namespace_name = "lab",
                                .pod = json("{'metadata':{" OWNED "}}"),
                                .settings = &settings,
                                .image = "image:1"};
    rk_kube *kube = NULL;
    cr_assert_eq(rk_kube_open(account, &kube, &error), REKNIT_OK);
    reknit_status status = rk_assign_ring(kube, &new_pod, &ring, &(int64_t){0}, &error);
    rk_kube_close(kube);
    return status;
}

Test(ring_assignment, the_first_pod_fixes_both_bounds) {
    static const api_step script[] = {JOB(4), NO_RING, {.code = 201, .body = "{}"}};
    cr_assert_eq(assign_elastic(API_START(script), 2), REKNIT_OK, "%s", error.text);
    ASSERT_HAS(api_request(2), "\"workers\":4,\"minWorkers\":2");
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
    static const api_step script[] = {JOB(1), NO_RING};
    cr_assert_eq(assign_elastic(API_START(script), 2), REKNIT_INVALID);
    ASSERT_HAS(error.text, "set reknit.dev/workers to the job's full size");
}
