"""The webhook, the controller and the chart, on a real API server.

No node matches these pods, so nothing trains, and the tests write a Ring's phase themselves.
"""

import copy
import json

import pytest
from harness.cluster import OPERATOR_NAMESPACE, RELEASE, Namespace
from harness.commands import ROOT, CommandError, wait_for

RING_LABEL = "reknit.dev/ring"
DEPENDENTS = "secrets,serviceaccounts,roles,rolebindings,poddisruptionbudgets"
DEPENDENT_COUNT = 6  # there are two Secrets
DRY_RUN = "--dry-run=server"
ENABLED = {"enabled": "true"}


def template(settings, **spec):
    annotations = {f"reknit.dev/{key}": value for key, value in settings.items()}
    trainer = {"name": "trainer", "image": "localhost/none", "command": ["train"]}
    return {
        "metadata": {"annotations": annotations},
        "spec": {"containers": [trainer], "nodeSelector": {"no-such": "node"}, **spec},
    }


def pod(name, settings, **spec):
    manifest = {"apiVersion": "v1", "kind": "Pod", **template(settings, **spec)}
    manifest["metadata"]["name"] = name
    return manifest


def joined(**settings):
    return {**ENABLED, "job": "Run_1", "workers": "2", **settings}


def job(name, settings=ENABLED, **spec):
    pods = template(settings, restartPolicy="Never")
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name},
        "spec": {"template": pods, **spec},
    }


def replicated(kind, name, settings=ENABLED, **spec):
    pods = template(settings)
    pods["metadata"]["labels"] = {"app": name}
    return {
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {"template": pods, "selector": {"matchLabels": {"app": name}}, **spec},
    }


def cron_job(name, settings):
    return {
        **job(name),
        "kind": "CronJob",
        "spec": {"schedule": "0 0 1 1 *", "jobTemplate": {"spec": job(name, settings)["spec"]}},
    }


def soon(what, condition):
    return wait_for(what, condition, timeout=120, interval=0.3)


def wait_for_list(namespace, kinds, count, *flags):
    def listed():
        objects = namespace.list(kinds, *flags)
        return [objects] if len(objects) == count else None

    return soon(f"{count} {kinds}", listed)[0]


def dependents(namespace):
    return wait_for_list(namespace, DEPENDENTS, DEPENDENT_COUNT, "-l", RING_LABEL)


def uids(objects):
    return {uid(each) for each in objects}


def await_warning(namespace, reason):
    """Returns the message of such an Event of a Ring."""
    selector = f"--field-selector=involvedObject.kind=Ring,reason={reason}"
    return soon(f"the Event {reason}", lambda: namespace.list("events", selector))[0]["message"]


def ring_of(admitted):
    return admitted["metadata"]["labels"][RING_LABEL]


def owners(stored):
    return {owner["uid"] for owner in stored["metadata"].get("ownerReferences", [])}


def uid(stored):
    return stored["metadata"]["uid"]


def variable(container, name):
    return next((entry for entry in container["env"] if entry["name"] == name), None)


def sidecar(admitted):
    (container,) = admitted["spec"]["initContainers"]
    return container


def set_phase(namespace, ring, phase):
    status = json.dumps({"status": {"phase": phase}})
    namespace.kubectl("patch", "ring", ring, "--subresource=status", "--type=merge", "-p", status)


def refusal(namespace, manifest, *flags):
    with pytest.raises(CommandError) as caught:
        namespace.create(manifest, *flags)
    return caught.value.stderr


def may(namespace, account, *action):
    return "yes" in namespace.kubectl(
        "auth", "can-i", *action, f"--as=system:serviceaccount:{account}", check=False
    )


def test_mistakes_are_refused_when_they_are_applied(namespace):
    bad = {**ENABLED, "memory": "512m"}
    named = 'reknit.dev/memory="512m": to Kubernetes, m means thousandths'
    for manifest, words in [
        (pod("a", joined(**bad)), named),
        (job("a", bad), named),
        (cron_job("a", bad), named),
        (replicated("StatefulSet", "a", bad), named),
        (replicated("Deployment", "a", bad), named),
        (pod("a", {"enable": "true"}), "did you mean reknit.dev/enabled?"),
        (pod("a", joined(container="main")), "use one of trainer"),
        (pod("a", ENABLED), "reknit.dev/job is missing"),
        (job("a", {**ENABLED, "checkpoint-dir": "/data"}), "trainer mounts no volume there"),
        (job("a", {**ENABLED, "min-workers": "3"}, parallelism=2), "the Job runs only 2 pods"),
    ]:
        assert words in refusal(namespace, manifest)
    assert "initContainers" not in namespace.create(pod("off", {"enabled": "False"}))["spec"]
    assert namespace.list("rings") == []


def test_warnings_reach_whoever_applies_the_workload(namespace):
    manifest = job("a", suspend=True)
    manifest["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 5
    printed = refusal(namespace, manifest, DRY_RUN, "--warnings-as-errors")
    for words in ("cannot resume", "terminationGracePeriodSeconds is 5", "one worker"):
        assert words in printed
    namespace.create(job("a", parallelism=2), DRY_RUN, "--warnings-as-errors")


def test_the_example_for_spot_nodes_is_admitted(namespace):
    # Its claim does not exist, so no pod starts.
    namespace.kubectl("apply", "-f", ROOT / "docs/examples/spot-job.yaml")
    for admitted in wait_for_list(namespace, "pods", 5):
        assert "--workers=4" in sidecar(admitted)["command"]
        assert "/checkpoints" in [mount["mountPath"] for mount in sidecar(admitted)["volumeMounts"]]


def test_a_restricted_pod_is_admitted_and_a_second_call_repairs_it(namespace):
    enforce = "pod-security.kubernetes.io/enforce=restricted"
    namespace.kubectl("label", "namespace", namespace.name, enforce)
    context = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    manifest = pod("a", joined(memory="1.5 GiB", cpu="1"), securityContext=context)
    manifest["spec"]["automountServiceAccountToken"] = False
    manifest["spec"]["containers"].insert(0, {"name": "reknit", "image": "auto"})
    assert "violates PodSecurity" in refusal(namespace, manifest, DRY_RUN)
    manifest["spec"]["containers"][1]["securityContext"] = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }
    namespace.create(manifest, DRY_RUN)
    assert namespace.list("rings") == []

    admitted = namespace.create(manifest)
    assert sidecar(admitted)["resources"]["requests"] == {"cpu": "1", "memory": "1536Mi"}
    (trainer,) = admitted["spec"]["containers"]
    assert trainer["command"] == ["/reknit/reknit-exec", "--", "train"]
    assert [mount["mountPath"] for mount in trainer["volumeMounts"]] == ["/reknit"]

    stripped = {
        **pod("b", joined(memory="1.5 GiB", cpu="1")),
        "spec": copy.deepcopy(admitted["spec"]),
    }
    del sidecar(stripped)["restartPolicy"]
    assert namespace.create(stripped)["spec"] == admitted["spec"]


def test_a_job_gets_confined_objects_that_go_with_it(namespace):
    name = "n" * 60
    manifest = job(name, completionMode="Indexed", parallelism=5, completions=3)
    first = namespace.create(manifest)
    pods = wait_for_list(namespace, "pods", 3)
    (ring,) = wait_for_list(namespace, "rings", 1)
    made = [ring, *dependents(namespace)]
    assert ring["spec"]["workers"] == 3
    assert {ring_of(each) for each in pods} == {ring["metadata"]["name"]}
    assert all(owners(each) == {uid(first)} for each in made)
    assert "job-completion-index" in str(variable(sidecar(pods[0]), "REKNIT_POD_INDEX"))

    worker = f"{namespace.name}:{ring['spec']['secretName']}"
    own = f"rings/{ring_of(pods[0])}"
    soon("the Role", lambda: may(namespace, worker, "update", own, "--subresource=status"))
    assert not may(namespace, worker, "update", own)
    assert not may(namespace, worker, "get", "rings/another")
    assert not may(namespace, worker, "update", "rings/another", "--subresource=status")
    assert not may(namespace, worker, "get", "secrets")
    assert not may(namespace, worker, "list", "rings")
    assert not may(namespace, worker, "list", "nodes")
    trainer = f"{namespace.name}:default"
    assert not may(namespace, trainer, "update", own, "--subresource=status")
    assert not may(namespace, trainer, "list", "pods")
    operator = f"{OPERATOR_NAMESPACE}:{RELEASE}-operator"
    assert may(namespace, operator, "create", "secrets")
    assert not may(namespace, operator, "get", "secrets")

    namespace.kubectl("delete", "job", name)
    second = namespace.create(manifest)

    def only_new_objects():
        objects = namespace.list("rings") + namespace.list(DEPENDENTS, "-l", RING_LABEL)
        return [owners(each) for each in objects] == [{uid(second)}] * len(made) and objects

    names = {each["metadata"]["name"] for each in soon("a fresh set", only_new_objects)}
    assert names.isdisjoint(each["metadata"]["name"] for each in made)


def test_a_stateful_set_keeps_its_ring_and_secret_when_it_changes(namespace):
    namespace.create(replicated("StatefulSet", "s", replicas=2, podManagementPolicy="Parallel"))
    before = wait_for_list(namespace, "pods", 2)[0]
    made = dependents(namespace)
    namespace.kubectl("scale", "statefulset/s", "--replicas=3")
    late = wait_for_list(namespace, "pods", 3)[2]
    assert ring_of(late) == ring_of(before)
    assert variable(late["spec"]["containers"][0], "WORLD_SIZE")["value"] == "2"
    assert "pod-index" in str(variable(sidecar(late), "REKNIT_POD_INDEX"))
    assert uids(dependents(namespace)) == uids(made)


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_each_revision_is_a_job_of_its_own(namespace, kind):
    spec = {
        "Deployment": {"strategy": {"rollingUpdate": {"maxUnavailable": "100%", "maxSurge": 1}}},
        # Its rollout would wait for each pod to run, so the test deletes them.
        "StatefulSet": {"podManagementPolicy": "Parallel", "updateStrategy": {"type": "OnDelete"}},
    }
    workload = namespace.create(replicated(kind, "d", replicas=3, **spec[kind]))
    seen = uids(wait_for_list(namespace, "rings", 1))

    def only_a_new_ring():
        rings = namespace.list("rings")
        return len(rings) == 1 and uid(rings[0]) not in seen and rings[0]

    for value in ("new", None):
        change = {"spec": {"template": {"metadata": {"labels": {"version": value}}}}}
        namespace.kubectl("patch", kind, "d", "-p", json.dumps(change))
        if kind == "StatefulSet":
            generation = namespace.get("statefulset/d")["metadata"]["generation"]
            observed = f"--for=jsonpath={{.status.observedGeneration}}={generation}"
            namespace.kubectl("wait", "statefulset/d", observed)
            namespace.kubectl("delete", "pods", "--all", "--wait=false")
        ring = soon("the old Ring to go", only_a_new_ring)
        assert (ring["spec"]["workers"], owners(ring)) == (3, {uid(workload)})
        seen.add(uid(ring))


def test_bare_pods_share_a_ring_until_the_last_one_goes(namespace):
    pods = [namespace.create(pod(name, joined())) for name in "ab"]
    wait_for_list(namespace, "rings", 1)
    ring = f"ring/{ring_of(pods[0])}"
    soon("adoption", lambda: owners(namespace.get(ring)) == {uid(each) for each in pods})
    assert "the job Run_1 has 2 workers" in refusal(namespace, pod("c", joined(workers="3")))
    made = dependents(namespace)

    namespace.kubectl("delete", "pod", "a")
    soon("the collector", lambda: owners(namespace.get(ring)) == {uid(pods[1])})
    assert ring_of(namespace.create(pod("a", joined()))) == ring_of(pods[1])
    assert uids(dependents(namespace)) == uids(made)

    namespace.kubectl("delete", "pods", "--all")
    wait_for_list(namespace, "rings", 0)
    # The next Ring of this name must not find the old keys.
    assert namespace.list(DEPENDENTS, "-l", RING_LABEL) == []


def test_joined_jobs_share_a_ring_which_does_not_capture_the_next(namespace):
    indexed = {"completionMode": "Indexed", "completions": 1}
    jobs = [
        namespace.create(job("a", joined(), **indexed)),
        namespace.create(job("b", joined(), **indexed)),
    ]
    pods = wait_for_list(namespace, "pods", 2)
    (ring,) = {ring_of(each) for each in pods}
    assert sum(bool(variable(sidecar(each), "REKNIT_POD_INDEX")) for each in pods) == 1
    dependents(namespace)
    soon("adoption", lambda: owners(namespace.get(f"ring/{ring}")) == {uid(each) for each in jobs})

    set_phase(namespace, ring, "Finished")
    namespace.create(job("c", joined(workers="1")))
    assert ring_of(wait_for_list(namespace, "pods", 3)[2]) != ring


def set_quota(namespace, limits):
    namespace.kubectl("create", "quota", "q", f"--hard={limits}")
    soon("the quota", lambda: namespace.get("quota/q")["status"].get("used"))


def test_a_refused_pod_leaves_no_ring_and_a_guaranteed_one_stays_so(namespace):
    set_quota(namespace, "limits.cpu=8")
    assert "must specify limits.cpu" in refusal(namespace, pod("a", joined(workers="9")))
    manifest = pod("a", joined())
    manifest["spec"]["containers"][0]["resources"] = {"limits": {"cpu": "2", "memory": "1Gi"}}
    assert namespace.create(manifest)["status"]["qosClass"] == "Guaranteed"
    (ring,) = wait_for_list(namespace, "rings", 1)
    assert ring["spec"]["workers"] == 2


def test_pod_level_resources_and_a_gpu_are_admitted(namespace):
    manifest = pod("a", joined(), resources={"limits": {"cpu": "2", "memory": "1Gi"}})
    manifest["spec"]["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": "1"}}
    spec = namespace.create(manifest, DRY_RUN)["spec"]
    assert "/dev/shm" in [mount["mountPath"] for mount in spec["containers"][0]["volumeMounts"]]
    if "resources" in spec:  # Kubernetes drops them before 1.34
        assert spec["resources"]["limits"] == {"cpu": "2500m", "memory": "3Gi"}


def test_the_ring_says_why_its_job_cannot_start(namespace):
    set_quota(namespace, "secrets=0")
    namespace.create(job("a", parallelism=2))
    assert "exceeded quota" in await_warning(namespace, "FailedCreate")
    assert "node affinity/selector" in await_warning(namespace, "PodUnschedulable")


def test_a_users_disruption_budget_takes_the_place_of_the_rings(namespace):
    namespace.create(replicated("Deployment", "d", replicas=3))
    (budget,) = wait_for_list(namespace, "poddisruptionbudgets", 1)
    assert budget["spec"]["minAvailable"] == 2
    namespace.kubectl("create", "pdb", "mine", "--selector=app=d", "--min-available=1")
    wait_for_list(namespace, "poddisruptionbudgets", 0, "-l", RING_LABEL)
    namespace.kubectl("delete", "pdb", "mine")
    wait_for_list(namespace, "poddisruptionbudgets", 1, "-l", RING_LABEL)


def test_a_job_with_lifted_limits_can_be_applied_again(namespace):
    manifest = job("a", completionMode="Indexed", completions=2, backoffLimitPerIndex=0)
    for _ in range(2):
        namespace.kubectl("apply", "-f", "-", stdin=json.dumps(manifest))
        assert namespace.get("job/a")["spec"]["backoffLimitPerIndex"] == 2**31 - 1


@pytest.mark.thorough
def test_upgrades_and_an_outage_of_the_operator(lone_namespace):
    namespace = lone_namespace
    system = Namespace(namespace.cluster, OPERATOR_NAMESPACE)
    operator = f"{RELEASE}-operator"
    certificate = system.get(f"secret/{operator}")["data"]

    def upgrade(*values):
        namespace.cluster.upgrade_reknit("--wait", "--set", ",".join(values))
        assert system.get(f"secret/{operator}")["data"] == certificate

    namespace.create(job("doomed", backoffLimit=1000))
    (doomed,) = wait_for_list(namespace, "pods", 1)
    running = namespace.create(pod("a", joined()))
    wait_for_list(namespace, "rings", 2)

    system.kubectl("scale", f"deployment/{operator}", "--replicas=0")
    wait_for_list(system, "pods", 0)
    assert "failed calling webhook" in refusal(namespace, pod("b", joined()))
    namespace.create(pod("plain", {}))
    namespace.create(pod("off", {"enabled": "false"}))
    namespace.create(job("waiting", parallelism=0))
    set_phase(namespace, ring_of(doomed), "Failed")
    namespace.kubectl("delete", "pod", doomed["metadata"]["name"])

    upgrade("replicas=1")
    namespace.kubectl("wait", "job/doomed", "--for=condition=Failed", "--timeout=90s")

    upgrade("logFormat=json")

    def replacement():
        admitted = namespace.create(pod("b", joined()), DRY_RUN)
        return "--log-format=json" in sidecar(admitted)["command"] and admitted

    assert ring_of(soon("the new operator", replacement)) == ring_of(running)
    assert sidecar(system.create(pod("beside", joined()), DRY_RUN))
