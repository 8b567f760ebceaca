#include "webhook/admission.h"

#include <criterion/criterion.h>
#include <openssl/evp.h>
#include <string.h>

#include "common/edit.h"
#include "support.h"

#define ENABLED "'reknit.dev/enabled':'true'"
#define SPEC "'spec':{'containers':[{'name':'trainer','command':['python','train.py']}]}"

static const cJSON *respond(const cJSON *review) {
    const cJSON *response = rk_json_get(kept(rk_admit(&ADMISSION, review)), "response");
    cr_assert_str_eq(rk_json_text(response, "uid"), "r1");
    return response;
}

static const cJSON *respond_to_pod(const char *annotations) {
    return respond(review_of(
        "Pod", json("{'metadata':{'annotations':{%s}," OWNED "}," SPEC "}", annotations)));
}

static void expect_refusal(const cJSON *response, const char *words) {
    cr_assert(cJSON_IsFalse(rk_json_get(response, "allowed")));
    cr_assert_null(rk_json_get(response, "patch"));
    const char *message = rk_json_text(response, "status.message");
    cr_assert(strstr(message, words), "%s", message);
}

static const cJSON *patch_in(const cJSON *response) {
    static unsigned char text[16384];
    const char *encoded = rk_json_text(response, "patch");
    int length = EVP_DecodeBlock(text, (const unsigned char *)encoded, (int)strlen(encoded));
    cr_assert_gt(length, 0);
    text[length] = '\0';
    return kept(cJSON_Parse((const char *)text));
}

Test(admission, patches_a_pod_of_an_indexed_job_as_on_record) {
    static char golden[16384];
    FILE *file = fopen("tests/unit/operator/indexed_job_patch.json", "r");
    cr_assert_not_null(file);
    cr_assert_gt(fread(golden, 1, sizeof golden - 1, file), 0);
    fclose(file);

    const cJSON *response =
        respond_to_pod(ENABLED ",'batch.kubernetes.io/job-completion-index':'2'");
    cr_assert(rk_json_true(response, "allowed"));
    cr_assert_str_eq(rk_json_text(response, "patchType"), "JSONPatch");
    expect_json(patch_in(response), kept(cJSON_Parse(golden)));
}

Test(admission, leaves_a_pod_alone_unless_it_is_enabled) {
    const cJSON *plain = json("{'uid':'r1','allowed':true}");
    expect_json(respond_to_pod("'reknit.dev/enabled':' False'"), plain);
    expect_json(respond_to_pod("'reknit.dev/workers':'2','other.dev/workers':'x'"), plain);
}

Test(admission, refuses_mistakes) {
    expect_refusal(respond_to_pod("'reknit.dev/enabled':'ture'"), "enabled=\"ture\": use true");
    expect_refusal(respond_to_pod(ENABLED ",'reknit.dev/worker':'2'"), "mean reknit.dev/workers?");
    expect_refusal(respond_to_pod(ENABLED ",'reknit.dev/container':'main'"),
                   "reknit.dev/container=\"main\": no such trainer; use one of trainer");
}

Test(admission, refuses_pods_that_cannot_take_a_sidecar) {
    const char *const cases[][2] = {
        {"{'name':'reknit'}", "the pod has no trainer"},
        {"{'name':'t','volumeMounts':[{'name':'data','mountPath':'/reknit'}]}", "it elsewhere"},
        {"{'name':'t'},{'name':'reknit','resources':{'limits':{'memory':'1Mi'}}}", "least 64Mi"},
    };
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        cJSON *pod =
            json("{'metadata':{'annotations':{" ENABLED "}," OWNED "},'spec':{'containers':[%s]}}",
                 cases[i][0]);
        expect_refusal(respond(review_of("Pod", pod)), cases[i][1]);
    }
}

Test(admission, a_bare_pod_needs_a_job_and_workers) {
    cJSON *pod = json("{'metadata':{'annotations':{" ENABLED "}}," SPEC "}");
    cJSON *annotations = rk_edit_object(rk_edit_object(pod, "metadata"), "annotations");
    expect_refusal(respond(review_of("Pod", pod)), "reknit.dev/job is missing");
    rk_json_put_text(annotations, "reknit.dev/job", "j");
    expect_refusal(respond(review_of("Pod", pod)), "reknit.dev/workers is missing");
    rk_json_put_text(annotations, "reknit.dev/workers", "4");
    cr_assert(rk_json_true(respond(review_of("Pod", pod)), "allowed"));
}

Test(admission, warns_that_the_ring_pins_the_workers) {
    expect_json(rk_json_get(respond_to_pod(ENABLED ",'reknit.dev/workers':'9'"), "warnings"),
                json("['reknit.dev/workers is ignored: the job began with 4']"));
}

Test(admission, checks_a_template_unless_it_is_already_stored) {
    const cJSON *job = json("{'spec':{'template':{'metadata':{'annotations':{" ENABLED
                            ",'reknit.dev/cpu':'lots'}}," SPEC "}}}");
    cJSON *review = review_of("Job", job);
    expect_refusal(respond(review), "reknit.dev/cpu=\"lots\"");
    rk_json_put(rk_edit_object(review, "request"), "oldObject", rk_json_copy(job));
    cr_assert(rk_json_true(respond(review), "allowed"));
}

Test(admission, has_no_answer_for_what_is_no_review) {
    cr_assert_null(rk_admit(&ADMISSION, NULL));
    cr_assert_null(rk_admit(&ADMISSION, json("[]")));
    cr_assert_null(rk_admit(&ADMISSION, review_of("Pod", json("7"))));
}

Test(admission, refuses_containers_that_are_no_array) {
    const cJSON *pod = json("{'metadata':{'annotations':{" ENABLED "}," OWNED "},"
                            "'spec':{'containers':{'first':{}}}}");
    expect_refusal(respond(review_of("Pod", pod)), "the pod has no trainer");
}

Test(admission, survives_members_of_the_wrong_type) {
    cJSON *pod = json("{'metadata':{'labels':[],'annotations':{" ENABLED "}," OWNED "},'spec':{"
                      "'volumes':{},'initContainers':3,'containers':[null,{'name':'t','env':'x',"
                      "'command':[1],'volumeMounts':[2]}]}}");
    cr_assert(rk_json_true(respond(review_of("Pod", pod)), "allowed"));
}

static const cJSON *sidecar_command(const cJSON *response) {
    const cJSON *patch = patch_in(response);
    const cJSON *step = patch->child;
    while (!rk_json_is(step, "path", "/spec/initContainers")) {
        step = step->next;
    }
    return rk_json_get(rk_json_get(step, "value")->child, "command");
}

Test(admission, passes_the_settings_on_to_the_sidecar) {
    rk_buffer command = {0};
    rk_json_print(
        &command,
        sidecar_command(respond_to_pod(
            ENABLED ",'reknit.dev/min-workers':'2','reknit.dev/trace':'Yes',"
                    "'reknit.dev/shrink-after':'90','reknit.dev/verify-replay':'1',"
                    "'reknit.dev/cloud-notices':'AWS','reknit.dev/checkpoint-every':'0'")));
    const char *const *flag =
        RK_TEXTS("--workers=4", "--trace=true", "--shrink-after=1m30s", "--verify-replay=true",
                 "--cloud-notices=aws", "--checkpoint-every=0s");
    for (; *flag; flag++) {
        cr_assert(strstr(rk_buffer_text(&command), *flag), "%s", rk_buffer_text(&command));
    }
    cr_assert_null(strstr(rk_buffer_text(&command), "min-workers"), "the Ring is not elastic");
    rk_buffer_free(&command);
}

static cJSON *saving_pod(const char *path, const char *mount, const char *volume) {
    return json("{'metadata':{'annotations':{" ENABLED ",'reknit.dev/checkpoint-dir':'%s'}," OWNED
                "},'spec':{'volumes':[{'name':'v',%s}],'containers':[{'name':'t',"
                "'volumeMounts':[{'name':'v','mountPath':%s}]}]}}",
                path, volume, mount);
}

Test(admission, wants_checkpoint_dir_on_a_volume_that_all_pods_can_write) {
    const char *claim = "'persistentVolumeClaim':{'claimName':'c'}";
    const char *const refused[][4] = {
        {"/database", "'/data'", claim, "=\"/database\": the container t mounts no volume there"},
        {"/data", "'/data/run'", claim, "mounts no volume there"},
        {"/data/../tmp", "'/data'", claim, "use a path without \"..\""},
        {"data", "'/data'", claim, "use an absolute path"},
        {"/data", "'/data'", "'emptyDir':{}", "the volume v goes with its pod"},
        {"/data", "'/data'", "'configMap':{}", "is read-only"},
        {"/data", "'/data'", "'nfs':{'readOnly':true}", "is read-only"},
        {"/data", "'/data','readOnly':true", claim, "is read-only"},
        {"/data", "'/data','subPathExpr':'$(POD)'", claim, "may differ between pods"},
        {"/usr/run", "'/usr'", claim, "would hide the sidecar's own files"},
    };
    for (size_t i = 0; i < RK_COUNT(refused); i++) {
        const char *const *row = refused[i];
        expect_refusal(respond(review_of("Pod", saving_pod(row[0], row[1], row[2]))), row[3]);
    }
    for (const char *const *path = RK_TEXTS("/data", "/data/", "//data/./a..b"); *path; path++) {
        cJSON *review = review_of("Pod", saving_pod(*path, "'/data/'", claim));
        cr_assert(rk_json_true(respond(review), "allowed"), "%s", *path);
    }
}

static reknit_status assign_ring_with_folder(rk_kube *kube, const rk_new_pod *new_pod, cJSON **ring,
                                             int64_t *index, rk_error *error) {
    RK_TRY(ADMISSION.assign_ring(kube, new_pod, ring, index, error));
    rk_json_put_text(rk_edit_object(*ring, "spec"), "checkpointFolder", "run-7");
    return REKNIT_OK;
}

Test(admission, gives_the_sidecar_the_rings_folder_in_checkpoint_dir) {
    rk_admission admission = ADMISSION;
    admission.assign_ring = assign_ring_with_folder;
    cJSON *review = review_of("Pod", saving_pod("/data", "'/data'", "'nfs':{}"));
    rk_buffer patch = {0};
    rk_json_print(&patch, patch_in(rk_json_get(kept(rk_admit(&admission, review)), "response")));
    cr_assert(strstr(rk_buffer_text(&patch), "/data/run-7\""), "%s", rk_buffer_text(&patch));
    rk_buffer_free(&patch);
}

Test(admission, refuses_checkpoint_dir_on_a_claim_of_each_pods_own) {
    cJSON *set = json("{'spec':{'volumeClaimTemplates':[{'metadata':{'name':'v'}}]}}");
    rk_json_put(rk_edit_object(set, "spec"), "template",
                rk_json_copy(saving_pod("/data", "'/data'", "'nfs':{}")));
    expect_refusal(respond(review_of("StatefulSet", set)), "each pod has its own volume v");
}

static cJSON *elastic_set(int replicas, const char *annotations) {
    return json("{'spec':{'replicas':%d,'template':{'metadata':{'annotations':{" ENABLED
                ",'reknit.dev/min-workers':'3'%s}}," SPEC "}}}",
                replicas, annotations);
}

Test(admission, checks_min_workers_against_the_size_that_a_job_begins_with) {
    expect_refusal(respond(review_of("StatefulSet", elastic_set(2, ""))),
                   "min-workers=\"3\": the StatefulSet runs only 2 pods");
    expect_refusal(respond(review_of("StatefulSet", elastic_set(4, ",'reknit.dev/workers':'2'"))),
                   "use at most the number of workers");
    cJSON *scaled = review_of("StatefulSet", elastic_set(2, ",'reknit.dev/trace':'on'"));
    rk_json_put(rk_edit_object(scaled, "request"), "oldObject", rk_json_copy(elastic_set(4, "")));
    const cJSON *const allowed[] = {
        scaled, review_of("StatefulSet", elastic_set(0, "")),
        review_of("StatefulSet", elastic_set(2, ",'reknit.dev/workers':'4'"))};
    for (size_t i = 0; i < RK_COUNT(allowed); i++) {
        cr_assert(rk_json_true(respond(allowed[i]), "allowed"), "%zu", i);
    }
}

static const cJSON *respond_to_gpus(const char *gpus, const char *annotations) {
    return respond(review_of(
        "Pod", json("{'metadata':{'annotations':{" ENABLED "%s}," OWNED "},'spec':{'containers':[{"
                    "'name':'t','resources':{'limits':{'nvidia.com/gpu':'%s'}}}]}}",
                    annotations, gpus)));
}

Test(admission, several_processes_need_a_command_or_a_launcher_of_their_own) {
    expect_refusal(respond_to_gpus("4", ""), "4 processes (one for each GPU), but has no command");
    expect_refusal(respond_to_gpus("65", ""), "nvidia.com/gpu stands for");
    cr_assert(rk_json_true(respond_to_gpus("4", ",'reknit.dev/processes':'1'"), "allowed"));
    const cJSON *unwrapped = respond_to_gpus("4", ",'reknit.dev/exec':'false'");
    cr_assert(rk_json_true(unwrapped, "allowed"));
    cr_assert(strstr(rk_json_get(unwrapped, "warnings")->child->valuestring, "its 4 processes"));
    expect_refusal(
        respond(review_of("StatefulSet", elastic_set(129, ",'reknit.dev/processes':'64'"))),
        "at most 8192 ranks");
}

Test(admission, refuses_to_start_several_ray_nodes_in_a_pod) {
    const cJSON *pod =
        json("{'metadata':{'annotations':{" ENABLED ",'reknit.dev/processes':'2'},"
             "'ownerReferences':[{'kind':'RayCluster','controller':true}]}," SPEC "}");
    expect_refusal(respond(review_of("Pod", pod)), "would start 2 Ray nodes");
}

Test(admission, spares_exclude_workers_and_must_leave_enough_of_them) {
    expect_refusal(respond_to_pod(ENABLED ",'reknit.dev/spares':'1','reknit.dev/workers':'2'"),
                   "exclude each other");
    expect_refusal(respond(review_of("StatefulSet", elastic_set(4, ",'reknit.dev/spares':'2'"))),
                   "give it at least 5 pods");
    cr_assert(rk_json_true(
        respond(review_of("StatefulSet", elastic_set(5, ",'reknit.dev/spares':'2'"))), "allowed"));
}

static const cJSON *respond_to_devices(const char *resources, const char *annotations) {
    return respond(review_of(
        "Job", json("{'spec':{'parallelism':2,'template':{'metadata':{'annotations':{" ENABLED
                    "%s}},'spec':{'containers':[{'name':'t','command':['x'],'resources':{%s}}]}}}}",
                    annotations, resources)));
}

Test(admission, devices_that_cannot_be_counted_need_processes) {
    expect_refusal(respond_to_devices("'claims':[{'name':'gpus'}]", ""),
                   "cannot be read from the resource claims");
    expect_refusal(respond_to_devices("'limits':{'nvidia.com/mig-1g.5gb':'2'}", ""), "MIG devices");
    cr_assert(
        rk_json_true(respond_to_devices("'limits':{'nvidia.com/mig-1g.5gb':'1'}", ""), "allowed"));
    cr_assert(rk_json_true(respond_to_devices("'claims':[{}]", ",'reknit.dev/processes':'8'"),
                           "allowed"));
}
