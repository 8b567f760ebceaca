#include "webhook/inject.h"

#include <criterion/criterion.h>

#include "common/edit.h"
#include "support.h"

#define TRAINER "{'name':'trainer','command':['python','train.py']}"
#define CONTAINERS "'containers':[" TRAINER "]"

static cJSON *inject(cJSON *pod) {
    rk_settings settings;
    rk_error error;
    cr_assert_eq(rk_template_read(pod, &settings, &error), REKNIT_OK, "%s", error.text);
    settings.workers = 4;
    const cJSON *ring = json("{'metadata':{'name':'ring'},'spec':{'workers':4,'secretName':'secret'"
                             ",'image':'image:1'}}");
    rk_inject(pod, &(rk_injection){&settings, ring, "Never", RK_OWN_INDEX});
    return pod;
}

/* Also checks that a second call changes nothing. */
static cJSON *injected(const char *annotations, const char *spec) {
    cJSON *pod = inject(json("{'metadata':{'annotations':{%s'reknit.dev/enabled':'true'}},"
                             "'spec':{%s}}",
                             annotations, spec));
    expect_json(inject(kept(rk_json_copy(pod))), pod);
    return pod;
}

static cJSON *sidecar_of(const cJSON *pod) {
    return rk_find_named(rk_json_get(pod, "spec.initContainers"), "reknit");
}

static const cJSON *container_of(const cJSON *pod, const char *name) {
    return rk_find_named(rk_json_get(pod, "spec.containers"), name);
}

static bool has_flag(const cJSON *pod, const char *flag) {
    return rk_has_text(rk_json_get(sidecar_of(pod), "command"), flag);
}

Test(inject, wraps_the_command_only_if_there_is_one_and_exec_is_on) {
    expect_json(rk_json_get(container_of(injected("", CONTAINERS), "trainer"), "command"),
                json("['/reknit/reknit-exec','--','python','train.py']"));
    cJSON *pod = injected("'reknit.dev/exec':'no',", CONTAINERS);
    expect_json(rk_json_get(container_of(pod, "trainer"), "command"),
                json("['python','train.py']"));
    pod = injected("", "'containers':[{'name':'trainer','args':['x']}]");
    cr_assert_null(rk_json_get(container_of(pod, "trainer"), "command"));
}

Test(inject, touches_only_the_named_container) {
    cJSON *pod = injected("'reknit.dev/container':'trainer',",
                          "'containers':[{'name':'logs','command':['tail']}," TRAINER "]");
    expect_json(container_of(pod, "logs"), json("{'name':'logs','command':['tail']}"));
    expect_json(rk_json_get(container_of(pod, "trainer"), "volumeMounts"),
                json("[{'name':'reknit-shared','mountPath':'/reknit'}]"));
}

Test(inject, restores_a_stripped_restart_policy_and_nothing_else) {
    cJSON *pod = injected("", CONTAINERS);
    cJSON_DeleteItemFromObject(sidecar_of(pod), "restartPolicy");
    expect_json(
        kept(rk_patch_between(pod, inject(kept(rk_json_copy(pod))))),
        json("[{'op':'add','path':'/spec/initContainers/0/restartPolicy','value':'Always'}]"));
}

Test(inject, keeps_its_trainer_when_another_webhook_puts_a_container_first) {
    cJSON *pod = injected("", CONTAINERS);
    cJSON *containers = rk_edit_array(rk_edit_object(pod, "spec"), "containers");
    cJSON *trainer = cJSON_DetachItemFromArray(containers, 0);
    rk_json_put(containers, NULL, rk_json_copy(json("{'name':'proxy','command':['envoy']}")));
    rk_json_put(containers, NULL, trainer);
    expect_json(inject(kept(rk_json_copy(pod))), pod);
}

Test(inject, completes_a_declared_sidecar) {
    cJSON *pod = injected("", "'initContainers':[{'name':'fetch'}],'containers':[{'name':'reknit',"
                              "'image':'auto','env':[{'name':'TZ','value':'UTC'}],'resources':"
                              "{'limits':{'memory':'1G','cpu':'2'},'requests':{'memory':'100Mi'}}},"
                              "" TRAINER "]");
    const cJSON *sidecar = sidecar_of(pod);
    cr_assert_null(container_of(pod, "reknit"));
    cr_assert_eq(cJSON_GetArrayItem(rk_json_get(pod, "spec.initContainers"), 1), sidecar);
    cr_assert_str_eq(rk_json_text(sidecar, "image"), "image:1");
    cr_assert_not_null(rk_find_named(rk_json_get(sidecar, "env"), "TZ"));
    cr_assert(has_flag(pod, "--memory=1000000000"));
    expect_json(rk_json_get(sidecar, "resources"),
                json("{'limits':{'memory':'1G','cpu':'2'},"
                     "'requests':{'memory':'100Mi','cpu':'2000m'}}"));
}

Test(inject, annotations_outrank_declared_resources) {
    cJSON *pod = injected("'reknit.dev/memory':'256 MiB','reknit.dev/cpu':'1.5',",
                          "'initContainers':[{'name':'reknit','image':'mine:3','resources':"
                          "{'limits':{'memory':'1Gi','cpu':'1'},'requests':{'memory':'1Gi'}}}],"
                          "" CONTAINERS);
    cr_assert_str_eq(rk_json_text(sidecar_of(pod), "image"), "mine:3");
    expect_json(rk_json_get(sidecar_of(pod), "resources"),
                json("{'limits':{'memory':'256Mi','cpu':'1500m'},"
                     "'requests':{'memory':'256Mi','cpu':'1500m'}}"));
}

Test(inject, inherits_any_uid_but_root) {
    cJSON *pod = injected("", "'securityContext':{'runAsUser':100123}," CONTAINERS);
    cr_assert_null(rk_json_get(sidecar_of(pod), "securityContext.runAsUser"));
    pod = injected("", "'securityContext':{'runAsUser':0}," CONTAINERS);
    cr_assert_eq(rk_json_integer(sidecar_of(pod), "securityContext.runAsUser", 0), 65532);
}

Test(inject, fixes_no_ports_on_the_host_network) {
    cr_assert(has_flag(injected("", CONTAINERS), "--data-port=7471"));
    cr_assert_not(has_flag(injected("", "'hostNetwork':true," CONTAINERS), "--data-port=7471"));
}

/* `flag` is NULL if the sidecar's default is right, and `declared` 0 if it has no port. */
static void expect_http_port(const cJSON *pod, const char *flag, int declared) {
    const cJSON *port = rk_find_named(rk_json_member(sidecar_of(pod), "ports"), "reknit-metrics");
    cr_expect(flag ? has_flag(pod, flag) : !has_flag(pod, "--http-port=off"));
    cr_expect_eq(rk_json_integer(port, "containerPort", 0), declared);
}

Test(inject, takes_an_http_port_only_where_it_is_free_or_asked_for) {
    const char *on_host = "'hostNetwork':true," CONTAINERS;
    expect_http_port(injected("", CONTAINERS), NULL, 7472);
    expect_http_port(injected("", "'containers':[{'name':'t','ports':[{'containerPort':7472}]}]"),
                     "--http-port=off", 0);
    expect_http_port(injected("", on_host), "--http-port=off", 0);
    expect_http_port(injected("'reknit.dev/http-port':' 9100',", on_host), "--http-port=9100",
                     9100);
    expect_http_port(injected("'reknit.dev/http-port':'Any',", on_host), "--http-port=any", 0);
    expect_http_port(injected("'reknit.dev/http-port':'off',", CONTAINERS), "--http-port=off", 0);
}

Test(inject, corrects_a_world_size_of_the_template) {
    cJSON *pod = injected("", "'containers':[{'name':'t','env':[{'name':'WORLD_SIZE',"
                              "'valueFrom':{}}]}]");
    expect_json(rk_find_named(rk_json_get(container_of(pod, "t"), "env"), "WORLD_SIZE"),
                json("{'name':'WORLD_SIZE','value':'4'}"));
}

static const char *value_of(const cJSON *pod, const char *name) {
    return rk_json_text(rk_find_named(rk_json_get(container_of(pod, "t"), "env"), name), "value");
}

Test(inject, starts_a_process_for_each_gpu_unless_told_otherwise) {
    const char *const cases[][4] = {
        {"", "'nvidia.com/gpu':'8'", "8", "32"},
        {"", "'nvidia.com/gpu':'0','amd.com/gpu':'2'", "2", "8"},
        {"", "'nvidia.com/gpu':'1'", "", "4"},
        {"'reknit.dev/processes':'1',", "'nvidia.com/gpu':'8'", "", "4"},
        {"'reknit.dev/processes':' 3',", "'cpu':'8'", "3", "12"},
    };
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        char text[200];
        snprintf(text, sizeof text,
                 "'containers':[{'name':'t','command':['x'],'resources':{'limits':{%s}}}]",
                 cases[i][1]);
        cJSON *pod = injected(cases[i][0], text);
        cr_assert_str_eq(value_of(pod, "REKNIT_PROCESSES"), cases[i][2]);
        cr_assert_str_eq(value_of(pod, "WORLD_SIZE"), cases[i][3]);
        snprintf(text, sizeof text, "--processes=%s", cases[i][2][0] ? cases[i][2] : "1");
        cr_assert_eq(has_flag(pod, text), cases[i][2][0] != '\0');
    }
}

static const cJSON *stop_hook(const cJSON *container) {
    return rk_json_get(container, "lifecycle.preStop");
}

Test(inject, holds_back_sigterm_for_a_time_that_fits_the_grace_period) {
    const char *const cases[][2] = {
        {"0", "0"},      {"1", "500"},      {"10", "9000"}, {"20", "15000"},
        {"30", "15000"}, {"120", "105000"}, {"-1", "0"},    {"999999999999999", "86385000"}};
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        char spec[256];
        snprintf(spec, sizeof spec, "'terminationGracePeriodSeconds':%s," CONTAINERS, cases[i][0]);
        const cJSON *pod = injected("", spec);
        const cJSON *trainer = container_of(pod, "trainer");
        expect_json(
            stop_hook(trainer),
            json("{'exec':{'command':['/reknit/reknit-exec','--notice','%s']}}", cases[i][1]));
        const cJSON *variable = rk_find_named(rk_json_get(trainer, "env"), "REKNIT_NOTICE_MS");
        cr_assert_str_eq(rk_json_text(variable, "value"), cases[i][1]);
        cr_assert_null(stop_hook(sidecar_of(pod)));
    }
}

Test(inject, hooks_the_sidecar_if_the_trainer_has_a_hook_of_its_own) {
    const cJSON *pod =
        injected("", "'containers':[{'name':'t','lifecycle':{'preStop':{'sleep':{'seconds':5}}}}]");
    expect_json(stop_hook(container_of(pod, "t")), json("{'sleep':{'seconds':5}}"));
    expect_json(stop_hook(sidecar_of(pod)),
                json("{'exec':{'command':['/usr/local/bin/reknit-exec','--notice','15000']}}"));
}

#define SAVING "'reknit.dev/checkpoint-dir':'/data/runs/$(HOME)',"
#define MOUNTING(context)                                                                          \
    "'containers':[{'name':'t','securityContext':{" context "},'volumeMounts':["                   \
    "{'name':'runs','mountPath':'/data/runs/','subPath':'a'},{'name':'data','mountPath':'/"        \
    "data'}]}]"

Test(inject, gives_the_sidecar_only_the_mount_that_holds_the_checkpoints) {
    const cJSON *pod = injected(SAVING, MOUNTING(""));
    const cJSON *mounts = rk_json_get(sidecar_of(pod), "volumeMounts");
    expect_json(rk_find_named(mounts, "runs"),
                json("{'name':'runs','mountPath':'/data/runs/','subPath':'a'}"));
    cr_assert_null(rk_find_named(mounts, "data"));
    cr_assert(has_flag(pod, "--checkpoint-dir=/data/runs/$$(HOME)"));
    cr_assert_null(rk_json_get(sidecar_of(pod), "securityContext.runAsUser"));
}

static void expect_user(const cJSON *pod, int64_t user, int64_t group) {
    const cJSON *context = rk_json_get(sidecar_of(pod), "securityContext");
    cr_assert_eq(rk_json_integer(context, "runAsUser", -1), user);
    cr_assert_eq(rk_json_integer(context, "runAsGroup", -1), group);
    cr_assert_eq(rk_json_true(context, "runAsNonRoot"), user != 0);
}

Test(inject, writes_checkpoints_as_the_trainers_user) {
    expect_user(injected(SAVING, MOUNTING("'runAsUser':7,'runAsGroup':8")), 7, 8);
    expect_user(injected(SAVING, "'securityContext':{'runAsUser':0}," MOUNTING("")), 0, -1);
    expect_user(injected("", MOUNTING("'runAsUser':7,'runAsGroup':8")), -1, -1);
}

Test(inject, tells_the_autoscaler_that_its_volume_is_no_reason_to_keep_a_node) {
    const char *key = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
    char own[128];
    snprintf(own, sizeof own, "'%s':'cache',", key);
    const cJSON *annotations = rk_json_get(injected(own, CONTAINERS), "metadata.annotations");
    expect_json(rk_json_member(annotations, key), json("'cache,reknit-shared'"));
}

Test(inject, keeps_the_ports_that_it_encrypts_out_of_istio) {
    const char *const cases[][2] = {
        {"", "7470,7471"},
        {"'traffic.sidecar.istio.io/excludeOutboundPorts':'17470, 7471',", "17470, 7471,7470"},
        {"'reknit.dev/encrypt':'never',", "7470"}};
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        const cJSON *pod = injected(cases[i][0], CONTAINERS);
        cr_assert_str_eq(rk_annotation_of(pod, "traffic.sidecar.istio.io/excludeOutboundPorts"),
                         cases[i][1]);
    }
}

Test(inject, passes_over_a_proxy_and_heeds_the_default_container) {
    const char *const cases[][2] = {
        {"", "'containers':[{'name':'linkerd-proxy'}," TRAINER ",{'name':'logs'}]"},
        {"'kubectl.kubernetes.io/default-container':'trainer',",
         "'containers':[{'name':'mesh'}," TRAINER "]"},
    };
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        const cJSON *pod = injected(cases[i][0], cases[i][1]);
        cr_assert_not_null(rk_json_get(container_of(pod, "trainer"), "volumeMounts"));
        cr_assert_null(rk_json_get(rk_json_get(pod, "spec.containers")->child, "volumeMounts"));
    }
}

static cJSON *with_resources(const char *annotations, const char *requests, const char *limits) {
    char spec[256];
    snprintf(spec, sizeof spec,
             "'containers':[{'name':'t','resources':{'requests':{%s},'limits':{%s}}}]", requests,
             limits);
    return injected(annotations, spec);
}

Test(inject, limits_the_sidecars_cpu_only_where_the_other_containers_have_a_limit) {
    const char *const whole = "'cpu':'8','memory':'1Gi'";
    const char *const small = "'cpu':'100m','memory':'1Gi'";
    const char *const cases[][5] = {
        {"", whole, "", "500m", ""},
        {"", whole, whole, "1000m", "1000m"},
        {"", small, small, "500m", "500m"},
        {"'reknit.dev/cpu':'10m',", whole, whole, "10m", "10m"},
        {"", small, whole, "500m", "2000m"},
        {"'reknit.dev/cpu':'3',", small, whole, "3000m", "3000m"},
    };
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        const cJSON *sidecar = sidecar_of(with_resources(cases[i][0], cases[i][1], cases[i][2]));
        cr_assert_str_eq(rk_json_text(sidecar, "resources.requests.cpu"), cases[i][3], "%zu", i);
        cr_assert_str_eq(rk_json_text(sidecar, "resources.limits.cpu"), cases[i][4], "%zu", i);
    }
}

Test(inject, adds_the_sidecar_to_pod_level_resources_once) {
    const cJSON *pod = injected(
        "", "'resources':{'requests':{'cpu':'4'},'limits':{'cpu':'4','memory':'1Gi'}}," CONTAINERS);
    expect_json(rk_json_get(pod, "spec.resources"),
                json("{'requests':{'cpu':'4500m'},'limits':{'cpu':'4500m','memory':'3Gi'}}"));
}

Test(inject, gives_a_seccomp_profile_only_beside_a_trainer_that_has_one) {
    cr_assert_null(
        rk_json_get(sidecar_of(injected("", CONTAINERS)), "securityContext.seccompProfile"));
    const cJSON *pod =
        injected("", "'containers':[{'name':'t','securityContext':{'seccompProfile':{}}}]");
    cr_assert_str_eq(rk_json_text(sidecar_of(pod), "securityContext.seccompProfile.type"),
                     "RuntimeDefault");
}

static const cJSON *shm_volume(const cJSON *pod) {
    return rk_find_named(rk_json_get(pod, "spec.volumes"), "reknit-shm");
}

#define GPU "'resources':{'limits':{'nvidia.com/gpu':'1'}}"

Test(inject, gives_a_gpu_trainer_shared_memory_unless_it_has_some) {
    const cJSON *pod = injected("", "'containers':[{'name':'t'," GPU "}]");
    expect_json(shm_volume(pod), json("{'name':'reknit-shm','emptyDir':{'medium':'Memory'}}"));
    expect_json(rk_find_named(rk_json_get(container_of(pod, "t"), "volumeMounts"), "reknit-shm"),
                json("{'name':'reknit-shm','mountPath':'/dev/shm'}"));
    cr_assert(shm_volume(with_resources("", "", "'nvidia.com/mig-1g.5gb':'1'")));
    cr_assert(shm_volume(injected("", "'containers':[{'name':'t','resources':{'claims':[{}]}}]")));
    cr_assert_null(shm_volume(with_resources("", "", "'nvidia.com/gpu':'0'")));
    cr_assert_null(shm_volume(injected("", "'hostIPC':true,'containers':[{'name':'t'," GPU "}]")));
    cr_assert_null(
        shm_volume(injected("", "'containers':[{'name':'t'," GPU
                                ",'volumeMounts':[{'name':'m','mountPath':'/dev/shm/'}]}]")));
}

Test(inject, spreads_only_pods_that_the_user_has_not_placed) {
    const char *path = "spec.topologySpreadConstraints";
    cr_assert_str_eq(
        rk_json_text(rk_json_get(injected("", CONTAINERS), path)->child, "whenUnsatisfiable"),
        "ScheduleAnyway");
    expect_json(rk_json_get(injected("", "'topologySpreadConstraints':[{}]," CONTAINERS), path),
                json("[{}]"));
    cr_assert_null(rk_json_get(injected("", "'affinity':{'podAffinity':{}}," CONTAINERS), path));
}

Test(inject, is_undone_in_a_copy) {
    cJSON *pod = injected("", CONTAINERS);
    rk_uninject(pod);
    cr_assert_not(rk_is_injected(pod));
    cr_assert_null(sidecar_of(pod));
    expect_json(rk_json_get(pod, "metadata.labels"), json("{}"));
    expect_json(container_of(pod, "trainer"),
                json("{'name':'trainer','command':['python','train.py'],'env':[],'volumeMounts':[],"
                     "'lifecycle':{},'terminationMessagePolicy':'FallbackToLogsOnError'}"));
}
