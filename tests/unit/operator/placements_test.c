#include "controller/placements.h"

#include <criterion/criterion.h>

#include "support.h"

static const cJSON *pod_of(const char *ring, const char *node) {
    return json("{'metadata':{'uid':'%s-0','namespace':'lab','labels':{'reknit.dev/ring':'%s'}},"
                "'spec':{'nodeName':'%s'}}",
                ring, ring, node);
}

/* The one Ring that has a pod on the node, or "none". */
static void expect_ring_on(rk_placements *placements, const char *node, const char *ring) {
    rk_workqueue *queue = rk_workqueue_new();
    rk_placements_enqueue(placements, "spec.nodeName", node, queue);
    rk_workqueue_retry(queue, (rk_task){.namespace_name = {"lab"}, .ring = {"none"}}, 2);
    rk_task task;
    cr_assert(rk_workqueue_take(queue, &task));
    cr_assert_str_eq(task.ring.text, ring);
    rk_workqueue_free(queue);
}

Test(placements, follow_pods_from_their_creation_to_their_deletion) {
    rk_placements *placements = rk_placements_new();
    cr_assert(rk_placements_record(placements, RK_KUBE_ADDED, pod_of("a", "")));
    cr_assert(rk_placements_record(placements, RK_KUBE_ADDED, pod_of("b", "n2")));
    expect_ring_on(placements, "n1", "none");
    cr_assert(rk_placements_record(placements, RK_KUBE_MODIFIED, pod_of("a", "n1")));
    cr_assert(!rk_placements_record(placements, RK_KUBE_MODIFIED, pod_of("a", "n1")));
    expect_ring_on(placements, "n1", "a");
    cr_assert(!rk_placements_record(placements, RK_KUBE_DELETED, pod_of("a", "n1")));
    expect_ring_on(placements, "n1", "none");
    expect_ring_on(placements, "n2", "b");
    rk_placements_replace(placements, json("[]"));
    expect_ring_on(placements, "n2", "none");
    rk_placements_free(placements);
}
