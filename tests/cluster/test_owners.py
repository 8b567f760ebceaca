"""JobSet, TrainJob, PyTorchJob and LeaderWorkerSet, on a real API server.

Their controllers do not run. The tests define the kinds, and make the Jobs, StatefulSets and pods
that those controllers would. No node matches the pods, so nothing trains.
"""

import copy
import json

import pytest
from harness.cluster import OPERATOR_NAMESPACE, RELEASE
from test_admission import (
    DRY_RUN,
    ENABLED,
    job,
    may,
    owners,
    pod,
    refusal,
    replicated,
    ring_of,
    set_phase,
    sidecar,
    soon,
    template,
    uid,
    variable,
    wait_for_list,
)

ELASTIC = {**ENABLED, "min-workers": "3"}  # more than any one Job or StatefulSet here runs
OPERATOR = f"{OPERATOR_NAMESPACE}:{RELEASE}-operator"


def create_custom(namespace, api_version, kind, spec, **metadata):
    if not namespace.cluster.define_stand_in(api_version, kind):
        pytest.skip(f"the cluster has the real {kind}, whose controller would interfere")
    manifest = {"apiVersion": api_version, "kind": kind, "metadata": {"name": "t", **metadata}}
    return soon(f"the kind {kind}", lambda: namespace.create({**manifest, "spec": spec}))


def controlled_by(owner):
    identity = {key: owner["metadata"][key] for key in ("name", "uid")}
    kind = {key: owner[key] for key in ("apiVersion", "kind")}
    return {"ownerReferences": [{**kind, **identity, "controller": True}]}


def places(pods):
    """The slot that each pod's sidecar asks for, by the pod's host name."""
    return {
        each["spec"].get("hostname", each["metadata"]["name"]): int(
            variable(sidecar(each), "REKNIT_POD_INDEX")["value"]
        )
        for each in pods
    }


def only_ring(namespace, pods):
    (name,) = {ring_of(each) for each in pods}
    return soon("the Ring", lambda: namespace.get(f"ring/{name}"))


def part(name, replicas, pods, settings):
    spec = job(name, settings, completionMode="Indexed", parallelism=pods, completions=pods)["spec"]
    return {"name": name, "replicas": replicas, "template": {"spec": spec}}


def start_attempt(namespace, job_set, attempt):
    for each in job_set["spec"]["replicatedJobs"]:
        for index in range(each["replicas"]):
            keys = {
                "jobset-name": "t",
                "replicatedjob-name": each["name"],
                "job-index": str(index),
                "restart-attempt": str(attempt),
            }
            child = {**job(f"t-{each['name']}-{index}"), **copy.deepcopy(each["template"])}
            child["metadata"] |= controlled_by(job_set)
            labels = {f"jobset.sigs.k8s.io/{key}": value for key, value in keys.items()}
            child["spec"]["template"]["metadata"]["labels"] = labels
            namespace.create(child)
    selector = f"reknit.dev/ring,jobset.sigs.k8s.io/restart-attempt={attempt}"
    return wait_for_list(namespace, "pods", 5, "-l", selector)


def test_the_job_set_of_a_train_job_is_one_job_for_each_attempt(namespace):
    train_job = create_custom(namespace, "trainer.kubeflow.org/v1alpha1", "TrainJob", {})
    parts = [part("data", 1, 1, {}), part("chief", 1, 1, ELASTIC), part("node", 2, 2, ELASTIC)]
    version, spec = "jobset.x-k8s.io/v1alpha2", {"replicatedJobs": parts}
    job_set = create_custom(namespace, version, "JobSet", spec, **controlled_by(train_job))
    queued = {"name": "queued", "labels": {"kueue.x-k8s.io/queue-name": "q"}}
    printed = refusal(namespace, {**job_set, "metadata": queued}, DRY_RUN, "--warnings-as-errors")
    assert "cannot resume" in printed
    pods = start_attempt(namespace, job_set, 0)
    hosts = ["t-chief-0-0", "t-node-0-0", "t-node-0-1", "t-node-1-0", "t-node-1-1"]
    assert places(pods) == {host: index for index, host in enumerate(hosts)}
    ring = only_ring(namespace, pods)
    assert (ring["spec"]["workers"], owners(ring)) == (5, {uid(job_set)})
    assert not may(namespace, OPERATOR, "patch", "jobsets")
    assert namespace.get("job/t-node-0")["spec"]["backoffLimit"] == 2**31 - 1

    # The operator spares a failed job's Jobs for a while if any of their pods lives.
    set_phase(namespace, ring_of(pods[0]), "Failed")
    status = json.dumps({"status": {"phase": "Failed"}})
    names = [each["metadata"]["name"] for each in pods]
    namespace.kubectl("patch", "pods", *names, "--subresource=status", "-p", status)

    def ended():
        jobs = namespace.list("jobs")
        found = {
            each["metadata"]["name"] for each in jobs if "activeDeadlineSeconds" in each["spec"]
        }
        return found == {"t-chief-0", "t-node-0", "t-node-1"}

    soon("the Jobs to be ended", ended)
    namespace.kubectl("delete", "jobs", "--all")
    second = only_ring(namespace, start_attempt(namespace, job_set, 1))
    assert uid(second) != uid(ring)


def test_a_pytorch_job_counts_its_master_and_loses_the_controllers_variables(namespace):
    settings = {**ENABLED, "processes": "2"}
    specs = {"Master": {"template": template(settings)}}
    specs["Worker"] = {"replicas": 2, "template": template(settings)}
    owner = create_custom(
        namespace, "kubeflow.org/v1", "PyTorchJob", {"pytorchReplicaSpecs": specs}
    )
    pods = []
    for kind, index in [("worker", 1), ("master", 0), ("worker", 0)]:
        manifest = pod(f"t-{kind}-{index}", settings)
        keys = {"job-name": "t", "replica-type": kind, "replica-index": str(index)}
        labels = {f"training.kubeflow.org/{key}": value for key, value in keys.items()}
        manifest["metadata"] |= {"labels": labels, **controlled_by(owner)}
        manifest["spec"]["containers"][0]["env"] = [
            {"name": name, "value": "3"} for name in ("WORLD_SIZE", "WORLD_SIZE", "RANK")
        ]
        pods.append(namespace.create(manifest))
    assert places(pods) == {"t-master-0": 0, "t-worker-0": 1, "t-worker-1": 2}
    ring = only_ring(namespace, pods)
    assert (ring["spec"]["workers"], owners(ring)) == (3, {uid(owner)})
    variables = pods[0]["spec"]["containers"][0]["env"]
    assert [each for each in variables if each["name"] in ("WORLD_SIZE", "RANK")] == [
        {"name": "WORLD_SIZE", "value": "6"}
    ]
    assert "--processes=2" in sidecar(pods[0])["command"]


def group_set(name, owner, **spec):
    manifest = replicated("StatefulSet", name, ELASTIC, podManagementPolicy="Parallel", **spec)
    manifest["metadata"] |= controlled_by(owner)
    metadata = manifest["spec"]["template"]["metadata"]
    metadata["annotations"]["leaderworkerset.sigs.k8s.io/size"] = "3"
    metadata["labels"]["leaderworkerset.sigs.k8s.io/name"] = "t"
    metadata["labels"]["leaderworkerset.sigs.k8s.io/template-revision-hash"] = "first"
    return manifest


def test_each_group_of_a_leader_worker_set_is_a_job_until_a_rollout(namespace):
    owner = create_custom(namespace, "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", {})
    namespace.create(group_set("t", owner, replicas=2, updateStrategy={"type": "OnDelete"}))
    first, second = wait_for_list(namespace, "pods", 2)
    namespace.create(group_set("t-1", second, replicas=2, ordinals={"start": 1}))
    group = wait_for_list(namespace, "pods", 4)[1:]
    assert places([first, *group]) == {"t-0": 0, "t-1": 0, "t-1-1": 1, "t-1-2": 2}
    ring = only_ring(namespace, group)
    assert (ring["spec"]["workers"], owners(ring)) == (3, {uid(owner)})
    assert ring_of(first) != ring_of(second)

    labels = {"leaderworkerset.sigs.k8s.io/template-revision-hash": "second"}
    change = json.dumps({"spec": {"template": {"metadata": {"labels": labels}}}})
    namespace.kubectl("patch", "statefulset/t", "-p", change)
    namespace.kubectl("delete", "pod", "t-1")

    def revisions():
        rings = namespace.list("rings")
        return [each["spec"]["revision"] for each in rings] == ["first", "second"]

    soon("the old Ring to make way for a new one", revisions)
    assert namespace.get(f"ring/{ring_of(first)}")
