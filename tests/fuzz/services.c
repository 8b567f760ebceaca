/* What the Kubernetes API and the clouds' metadata services reply. */
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "fuzz.h"
#include "notices/metadata.h"
#include "roster/pod_view.h"
#include "scripted_curl.h"

static rk_kube *open_client(void) {
    const char *const names[] = {"token", "namespace"};
    for (size_t i = 0; i < RK_COUNT(names); i++) {
        FILE *file = fopen(names[i], "w");
        RK_ASSERT(file && fputs("word", file) >= 0);
        fclose(file);
    }
    setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1", true);
    setenv("KUBERNETES_SERVICE_PORT", "0", true);
    rk_kube *kube;
    rk_error error;
    RK_ASSERT(rk_kube_open(".", &kube, &error) == REKNIT_OK);
    return kube;
}

static void on_pods(void *seen, const rk_pod *pods, size_t count) {
    for (size_t i = 0; i < count; i++) {
        RK_ASSERT(i == 0 || strcmp(pods[i - 1].uid, pods[i].uid) < 0);
        rk_put_string(seen, pods[i].uid);
        rk_put_string(seen, pods[i].notice.source);
        rk_put_u64(seen, (uint64_t)pods[i].notice.deadline_ms);
    }
    rk_put_u64(seen, count);
}

static void on_listed(void *view, const cJSON *pods) {
    rk_pod_view_list(view, pods, 1);
}

static void on_changed(void *view, rk_kube_change change, const cJSON *pod) {
    RK_ASSERT(((rk_pod_view *)view)->listed && rk_json_text(pod, "metadata.resourceVersion")[0]);
    rk_pod_view_change(view, change, pod, 1);
}

static bool keep_going(void *view) {
    (void)view;
    return !script_has_ended();
}

static rk_buffer record_pods(const uint8_t *bytes, size_t length, size_t piece) {
    static rk_kube *kube;
    static const char *const keep[] = {"metadata.uid", "metadata.deletionTimestamp",
                                       "status.conditions", NULL};
    kube = kube ? kube : open_client();
    rk_buffer seen = {0};
    rk_pod_view view = {.handler = on_pods, .context = &seen};
    script_replies(bytes, length, piece);
    rk_kube_watch(kube, &(rk_kube_query){.path = "/api/v1/pods", .keep = keep},
                  &(rk_kube_watcher){.listed = on_listed,
                                     .changed = on_changed,
                                     .keep_going = keep_going,
                                     .context = &view});
    rk_pod_view_free(&view);
    return seen;
}

/* A listing comes before any change, and it makes no difference where the stream is cut. */
void fuzz_watch(const uint8_t *bytes, size_t length) {
    rk_buffer whole = record_pods(bytes, length, length);
    rk_buffer in_pieces = record_pods(bytes, length, 1 + length % 61);
    assert_same(&whole, &in_pieces);
}

/* Each cloud's reader gets the script. A failure is never taken for a warning with time left, and
 * no deadline is in the past or out of the clock's range, but for the value that means none. */
void fuzz_cloud(const uint8_t *bytes, size_t length) {
    static rk_warning_reader *const readers[] = {rk_read_aws, rk_read_gcp, rk_read_azure};
    static char origin[] = "http://127.0.0.1:0";
    static CURL *easy;
    for (size_t i = 0; i < RK_COUNT(readers); i++) {
        rk_metadata service = {.origin = origin, .easy = easy};
        for (script_replies(bytes, length, length); !script_has_ended();) {
            rk_warning warning = {0};
            rk_error error = {""};
            reknit_status status = readers[i](&service, &warning, &error);
            RK_ASSERT(status == REKNIT_OK || (error.text[0] && warning.left_ms == 0));
            RK_ASSERT(warning.left_ms >= 0 &&
                      (warning.left_ms < INT64_MAX / 2 || warning.left_ms == INT64_MAX));
            RK_ASSERT(warning.id[0] || warning.left_ms == 0);
        }
        easy = service.easy;
        rk_buffer_free(&service.body);
    }
}
