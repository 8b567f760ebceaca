#include "common/metrics.h"

#include <criterion/criterion.h>
#include <string.h>

#include "common/ring.h"
#include "support.h"
#include "telemetry/metrics.h"

static rk_buffer text;

static void expect_rings(const char *phase, int count) {
    char sample[80];
    snprintf(sample, sizeof sample, "\nreknit_operator_rings{phase=\"%s\"} %d\n", phase, count);
    rk_buffer_clear(&text);
    rk_metrics_describe_operator(&text);
    cr_expect(strstr(rk_buffer_text(&text), sample), "no %s", sample);
}

static const cJSON *ring(const char *uid, const char *phase) {
    return json("{'metadata':{'uid':'%s'},'status':{'phase':'%s'}}", uid, phase);
}

Test(metrics, follow_the_rings_phases) {
    rk_metrics_note_rings(json("[{'metadata':{'uid':'a'}},{'metadata':{'uid':'b'}}]"));
    expect_rings("Forming", 2);
    rk_metrics_note_ring(RK_KUBE_MODIFIED, ring("a", "Running"));
    rk_metrics_note_ring(RK_KUBE_ADDED, ring("c", "Running"));
    rk_metrics_note_ring(RK_KUBE_DELETED, ring("b", ""));
    expect_rings("Forming", 0);
    expect_rings("Running", 2);
    rk_metrics_note_rings(json("[]"));
    expect_rings("Running", 0);
}

Test(metrics, count_unfinished_rings_with_no_running_pod) {
    cJSON *rings = json("[{'metadata':{'uid':'a'},'status':{'phase':'Running'}},"
                        "{'metadata':{'uid':'b'},'status':{'phase':'Running'}},"
                        "{'metadata':{'uid':'c'},'status':{'phase':'Finished'}}]");
    for (int i = 0; i < 3; i++) {
        rk_ring_mark(cJSON_GetArrayItem(rings, i), i == 0);
    }
    rk_metrics_note_rings(rings);
    expect_rings("Running", 2);
    cr_expect(strstr(rk_buffer_text(&text), "\nreknit_operator_idle_rings 1\n"));
}

static int expect_known(const char *query) {
    int names = 0;
    for (const char *name = query; (name = strstr(name, "reknit_")); name++, names++) {
        int length = (int)strspn(name, "abcdefghijklmnopqrstuvwxyz_");
        char plain[128];
        char labelled[128];
        snprintf(plain, sizeof plain, "\n%.*s ", length, name);
        snprintf(labelled, sizeof labelled, "\n%.*s{", length, name);
        cr_expect(strstr(rk_buffer_text(&text), plain) || strstr(rk_buffer_text(&text), labelled),
                  "there is no %.*s", length, name);
    }
    return names;
}

Test(metrics, include_all_that_the_dashboard_names) {
    static char dashboard[1 << 16];
    FILE *file = fopen("helm/reknit/dashboards/reknit.json", "r");
    cr_assert_not_null(file);
    size_t length = fread(dashboard, 1, sizeof dashboard - 1, file);
    fclose(file);
    cr_assert_not_null(kept(rk_json_parse(dashboard, length)));
    rk_metrics_note_rings(json("[]"));
    rk_metrics_describe_operator(&text);
    rk_metrics_describe(&text);
    cr_expect_gt(expect_known(dashboard), 10);
}
