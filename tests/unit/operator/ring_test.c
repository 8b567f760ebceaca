#include "common/ring.h"

#include <criterion/criterion.h>
#include <string.h>

#include "common/owners.h"
#include "controller/dependents.h"
#include "controller/workqueue.h"
#include "support.h"

Test(names, fit_a_label_and_differ_by_all_of_their_input) {
    char longest[254] = "";
    memset(longest, 'a', sizeof longest - 1);
    rk_name first = rk_name_of(longest, "uid");
    cr_assert_eq(strlen(first.text), 63);
    cr_assert_str_neq(first.text, rk_name_of(longest, "other uid").text);
    longest[252] = 'b';
    cr_assert_str_neq(first.text, rk_name_of(longest, "uid").text);
}

/* Running jobs find their Rings by these names, across upgrades. */
Test(names, never_change) {
    cr_assert_str_eq(rk_name_of("_My.Run", "0").text, "my-run-0b7c05cd");
}

Test(workloads, run_as_many_pods_as_parallelism_and_completions_allow) {
    cr_assert_eq(rk_workload_pod_count(json("{'spec':{'parallelism':8,'completions':3}}")), 3);
    cr_assert_eq(rk_workload_pod_count(json("{'spec':{'parallelism':2,'completions':9}}")), 2);
    cr_assert_eq(rk_workload_pod_count(json("{'spec':{'parallelism':5}}")), 5);
    cr_assert_eq(rk_workload_pod_count(json("{'spec':{'replicas':7}}")), 7);
}

Test(dependents, belong_to_the_workload_or_else_to_the_ring) {
    const char *const cases[][2] = {{"", "u1"}, {",'job':'j'", "r"}, {",'revision':'2'", "r"}};
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        cJSON *ring = json("{'metadata':{'name':'n','uid':'r'," OWNED "},"
                           "'spec':{'secretName':'s'%s}}",
                           cases[i][0]);
        const cJSON *owners = rk_json_get(kept(rk_ring_role(ring)), "metadata.ownerReferences");
        cr_assert_eq(cJSON_GetArraySize(owners), 1);
        cr_assert(rk_owners_include(owners, cases[i][1]));
    }
}

Test(queue, holds_a_ring_once_and_news_outranks_a_deferral) {
    rk_workqueue *queue = rk_workqueue_new();
    rk_workqueue_add(queue, "ns", "a");
    rk_workqueue_add(queue, "ns", "a");
    rk_task task;
    cr_assert(rk_workqueue_take(queue, &task));
    task.failures = 3;
    rk_workqueue_retry(queue, task, 20);
    cr_assert(rk_workqueue_take(queue, &task));
    cr_assert_eq(task.failures, 3);

    rk_workqueue_add(queue, "ns", "a");
    rk_workqueue_retry(queue, task, 20);
    cr_assert(rk_workqueue_take(queue, &task));
    cr_assert_eq(task.failures, 0);

    rk_workqueue_add(queue, "ns", "b");
    rk_workqueue_close(queue);
    cr_assert_not(rk_workqueue_take(queue, &task));
    rk_workqueue_free(queue);
}
