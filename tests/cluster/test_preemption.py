"""Notices, spares, scaling and checkpoint-dir."""

import json
import os
import re
import signal
import tempfile
import time

import pytest
from harness.cluster import EXTRA_TAINT
from harness.commands import wait_for
from harness.local import LocalCluster
from harness.training import fields
from workloads import (
    NAME,
    WORKERS,
    Counter,
    bare_pod,
    job,
    replicated,
    start_with_a_spare,
    template,
)

KARPENTER_TAINT = "karpenter.sh/disrupted"
USER = 4321
LONG_GRACE_SECONDS = 3600


@pytest.fixture
def local_namespace(namespace):
    if not isinstance(namespace.cluster, LocalCluster):
        pytest.skip("needs the nodes' files or processes, which KUBECONFIG does not give")
    return namespace


def printed_ring(namespace):
    heads, cells = namespace.kubectl("get", "rings").splitlines()
    # A cell may be empty, so the heads tell where each begins.
    columns = re.finditer(r"\S+ *", heads)
    return {head[0].strip(): cells[head.start() : head.end()].strip() for head in columns}


@pytest.mark.thorough
def test_a_drain_and_then_a_taint_hand_over_with_no_step_repeated(lone_namespace):
    namespace, cluster = lone_namespace, lone_namespace.cluster
    training = start_with_a_spare(namespace, exposed="node2", safe="node1")
    assert printed_ring(namespace)["SPARES"] == "1"
    cluster.kubectl("drain", "node2", "--force", "--delete-emptydir-data", "--timeout=120s")
    training.await_hand_over("safe-0", "exposed", "spare")
    assert namespace.get("pod/exposed") is None

    # A worker goes back to node2, in place of one that is deleted.
    cluster.kubectl("uncordon", "node2")
    namespace.create(bare_pod("returned", nodeName="node2"))
    training.await_ring(spares=1)
    namespace.kubectl("delete", "pod", "spare")
    training.await_hand_over("safe-0", "spare", "returned")

    def await_notice(count):
        return fields(training.await_event("returned", "preemption_notice", count)[-1])["source"]

    # With no spare, a taint changes nothing, and it can be taken back.
    epoch = training.ring()["status"]["epoch"]
    cluster.kubectl("taint", "node", "node2", f"{EXTRA_TAINT}:PreferNoSchedule")
    assert await_notice(1) == f"taint:{EXTRA_TAINT}"
    cluster.kubectl("taint", "node", "node2", f"{EXTRA_TAINT}-")
    training.await_event("returned", "notice_withdrawn")
    namespace.create(bare_pod("last", nodeName="node1"))
    training.await_ring(spares=1, epoch=epoch)

    cluster.kubectl("taint", "node", "node2", f"{KARPENTER_TAINT}:NoSchedule")
    assert await_notice(2) == f"taint:{KARPENTER_TAINT}"
    training.await_hand_over("safe-0", "returned", "last")
    assert not training.events("safe-0", "peer_lost")
    assert not namespace.list("events", "--field-selector=reason=FailedPreStopHook")
    training.assert_never_restarted(["safe-0", "safe-1", "last"])
    training.finish("safe-0")


@pytest.mark.thorough
def test_a_pod_that_outlives_its_hook_becomes_the_spare_and_the_job_completes(namespace):
    pods = template("OnFailure", workers=2)
    # The kubelet runs the hook before it restarts a container that has failed this.
    pods["spec"]["containers"][0]["livenessProbe"] = {
        "exec": {"command": ["test", "!", "-e", "/tmp/sicken"]},
        "periodSeconds": 2,
        "timeoutSeconds": 60,
        "failureThreshold": 1,
    }
    training = Counter(namespace, job(pods, size=3))
    victim, witness = training.await_training()
    (spare,) = set(training.pods()) - {victim, witness}
    training.await_ring(spares=1)
    training.tell(victim, "sicken")

    assert fields(training.await_event(victim, "preemption_notice")[0])["source"] == "prestop"
    training.await_hand_over(witness, victim, spare)
    training.await_event(victim, "notice_withdrawn")
    training.await_ring(spares=1)
    training.finish(witness, workers=2)
    assert training.await_job() == "Complete"


@pytest.mark.parametrize(
    "kind",
    [
        "StatefulSet",
        *(pytest.param(kind, marks=pytest.mark.thorough) for kind in ("Deployment", "Job")),
    ],
)
def test_an_elastic_workload_goes_from_4_to_2_to_4(namespace, kind):
    def scale(size):
        if kind == "Job":
            change = json.dumps({"spec": {"parallelism": size}})
            namespace.kubectl("patch", "job", NAME, "-p", change)
        else:
            namespace.kubectl("scale", f"{kind}/{NAME}", f"--replicas={size}")
        training.await_ring(active=size, phase="Running")
        training.await_step(training.step() + 3)

    settings = {"min_workers": 2}
    manifest = (
        job(template(**settings), size=4) if kind == "Job" else replicated(kind, 4, **settings)
    )
    training = Counter(namespace, manifest)
    training.await_ring(active=4)
    training.await_training()
    scale(2)
    stayers = list(training.pods())
    assert set(training.members()) == {*stayers, None}
    scale(4)

    (ring,) = namespace.list("rings")
    assert (ring["spec"]["workers"], ring["spec"]["minWorkers"]) == (4, 2)
    assert training.events(stayers[0], "ring_shrunk") and training.events(stayers[0], "ring_grew")
    training.assert_never_restarted(stayers)
    training.finish(stayers[0], workers=4, elastic=True)
    sizes = "".join(str(len(ranks)) for _, _, ranks in training.steps_of(stayers[0]))
    assert re.fullmatch("[23]*4+3*2+3*4+", sizes)
    assert kind != "Job" or training.await_job() == "Complete"


def template_with_checkpoint_dir(namespace):
    # Both nodes see this directory, and only the trainer's user may write it.
    storage = tempfile.mkdtemp(dir=namespace.cluster.directory)
    os.chown(storage, USER, USER)
    pods = template(checkpoint_dir="/data/run", checkpoint_every="1h")
    pods["spec"]["volumes"] = [{"name": "data", "hostPath": {"path": storage}}]
    pods["spec"]["containers"][0] |= {
        "securityContext": {"runAsUser": USER},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    }
    return pods


@pytest.mark.parametrize("own_hook", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_long_grace_period_does_not_delay_the_departure(namespace, own_hook):
    pods = template()
    pods["spec"]["terminationGracePeriodSeconds"] = LONG_GRACE_SECONDS
    if own_hook:  # Reknit's is then the sidecar's, and this keeps SIGTERM from coming first
        hook = {"exec": {"command": ["sleep", "120"]}}
        pods["spec"]["containers"][0]["lifecycle"] = {"preStop": hook}
    training = Counter(namespace, job(pods, size=2))
    victim, witness = training.await_training()
    # As at a node's shutdown, the kubelet stops the pod, and nothing deletes it.
    namespace.kubectl("patch", "pod", victim, "-p", '{"spec": {"activeDeadlineSeconds": 1}}')

    notice = fields(training.await_event(victim, "preemption_notice")[0])
    assert notice["source"] == "prestop" and int(notice["deadline_ms"]) <= 15000
    assert fields(training.await_event(witness, "peer_lost")[0])["cause"] == "preempted"


def delete_job(namespace):
    """The wait is far shorter than the pods' grace period."""
    began = time.monotonic()
    namespace.kubectl("delete", "job", NAME)
    wait_for("the pods to go", lambda: not namespace.list("pods"), interval=0.2)
    print(f"the pods went {time.monotonic() - began:.1f} s after their Job")


def test_the_pods_of_a_deleted_job_end_at_once(namespace):
    pods = template()
    pods["spec"]["terminationGracePeriodSeconds"] = LONG_GRACE_SECONDS
    Counter(namespace, job(pods, size=2)).await_training()
    delete_job(namespace)


def test_a_deleted_job_first_writes_its_checkpoint_dir(local_namespace):
    namespace = local_namespace
    pods = template_with_checkpoint_dir(namespace)
    pods["spec"]["terminationGracePeriodSeconds"] = LONG_GRACE_SECONDS
    training = Counter(namespace, job(pods, size=2))
    training.await_training()
    reached = training.step()
    delete_job(namespace)

    namespace.create(job(pods, size=2))
    members = training.await_training()
    assert all(training.steps_of(pod)[0][0] > reached for pod in members)
    training.finish(members[0], workers=2)


def test_a_job_resumes_from_disk_after_a_suspension_and_the_loss_of_all_pods(local_namespace):
    namespace = local_namespace
    training = Counter(
        namespace, job(template_with_checkpoint_dir(namespace), backoffLimitPerIndex=2)
    )

    def await_resumption(old_pods, past):
        def resumed():
            new = set(training.pods()) - set(old_pods)
            return len(new) == WORKERS and all(map(training.steps_of, new)) and sorted(new)

        new = wait_for("the new pods to train", resumed)
        event = fields(training.await_event(new[0], "rolled_back")[0])
        assert event["from"] == "disk" and int(event["step"]) >= past
        assert {training.steps_of(pod)[0][0] for pod in new} == {int(event["step"]) + 1}
        return new, int(event["step"])

    # The notices bring a checkpoint to disk long before checkpoint-every would.
    first = training.await_training()
    wait_for("the Ring to be live", lambda: printed_ring(namespace)["LIVE"] == "yes")
    reached = training.step()
    namespace.kubectl("patch", "job", NAME, "-p", json.dumps({"spec": {"suspend": True}}))
    wait_for("the pods to go", lambda: not namespace.list("pods"))
    wait_for("the Ring to say so", lambda: printed_ring(namespace)["LIVE"] == "no")
    namespace.kubectl("patch", "job", NAME, "-p", json.dumps({"spec": {"suspend": False}}))
    second, saved = await_resumption(first, past=reached)

    # Frozen sidecars can act on no notice.
    for pod in training.pods().values():
        node = namespace.cluster.nodes[pod["spec"]["nodeName"]]
        os.kill(node.container_pid(pod, "reknit"), signal.SIGSTOP)
    namespace.kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
    third, _ = await_resumption(second, past=saved)
    assert len(namespace.list("rings")) == 1
    training.finish(third[0])
    assert training.await_job() == "Complete"


@pytest.mark.thorough
def test_a_new_pod_wins_the_index_of_one_that_is_stuck_terminating(local_namespace):
    namespace = local_namespace
    pods = template()
    pods["spec"]["terminationGracePeriodSeconds"] = 600
    training = Counter(namespace, job(pods))
    stuck, *survivors = training.await_training()
    pod = training.pods()[stuck]
    node = namespace.cluster.nodes[pod["spec"]["nodeName"]]
    sidecar = node.container_pid(pod, "reknit")
    os.kill(sidecar, signal.SIGSTOP)
    namespace.kubectl("delete", "pod", stuck, "--wait=false")

    training.await_recovery(survivors)
    (new,) = set(training.pods()) - set(survivors)
    assert training.members() == [new, *survivors]
    assert namespace.get(f"pod/{stuck}")["status"]["phase"] == "Running"

    epoch = training.ring()["status"]["epoch"]
    os.kill(sidecar, signal.SIGCONT)
    wait_for("the old pod to give up", lambda: not namespace.get(f"pod/{stuck}"))
    assert training.ring()["status"]["epoch"] == epoch
    training.assert_never_restarted([new, *survivors])
    training.finish(new)
    assert training.await_job() == "Complete"
