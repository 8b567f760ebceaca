"""Failures of the cluster itself. Each test has a cluster of its own."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from harness.cluster import OPERATOR_NAMESPACE, Namespace
from harness.commands import CommandError, wait_for
from workloads import Counter, bare_pod, job, replicated, start_with_a_spare, template

OUTAGE_SECONDS = 60


def test_the_api_server_is_down_for_a_minute(lone_namespace):
    cluster = lone_namespace.cluster
    healthy = Counter(cluster.new_namespace(), replicated("StatefulSet"))
    hurt = Counter(lone_namespace, replicated("StatefulSet"))
    healthy_members = healthy.await_training()
    victim, *survivors = hurt.await_training()
    pods, healthy_pod = hurt.pods(), healthy.pods()[healthy_members[0]]

    def log(pod, container):
        return cluster.nodes[pod["spec"]["nodeName"]].container_log(pod, container)

    def steps(pod):
        return log(pod, "trainer").count("step ")

    cluster.stop_api_server()
    back_at = time.monotonic() + OUTAGE_SECONDS
    with pytest.raises(CommandError):
        cluster.kubectl("get", "nodes")
    # With no API to delete a pod through, a sidecar dies and its kubelet starts it again.
    node = cluster.nodes[pods[victim]["spec"]["nodeName"]]
    os.kill(node.container_pid(pods[victim], "reknit"), signal.SIGKILL)
    witness = pods[survivors[0]]
    wait_for(
        "a survivor to miss the API",
        lambda: any("roster_unavailable" in log(pods[name], "reknit") for name in survivors),
    )
    stalled_at = steps(witness)

    time.sleep(max(0, back_at - time.monotonic()))
    reached = steps(healthy_pod)
    wait_for("the healthy job to train on", lambda: steps(healthy_pod) > reached + 10)
    assert steps(witness) <= stalled_at + 1
    cluster.start_api_server()

    hurt.await_recovery(survivors)
    hurt.assert_never_restarted(survivors)
    hurt.finish(survivors[0])
    assert not healthy.events(healthy_members[0], "ring_paused")
    healthy.assert_never_restarted(healthy_members)
    healthy.finish(healthy_members[0])


def count_admissions(cluster, tries):
    def is_admitted(_):
        try:
            return bool(cluster.injects_a_sidecar())
        except CommandError:
            return False

    with ThreadPoolExecutor(tries) as pool:
        return sum(pool.map(is_admitted, range(tries)))


def test_heartbeats_notice_a_node_that_lost_power(lone_namespace):
    namespace, cluster = lone_namespace, lone_namespace.cluster
    homes = {f"pod-{index}": node for index, node in enumerate([*cluster.nodes] * 2)}
    training = Counter(
        namespace, *(bare_pod(name, len(homes), nodeName=node) for name, node in homes.items())
    )
    members = training.await_training()
    # The leader goes too, so that nobody is left who was watching the others.
    dark = homes[training.status(members[0])["leader"]]
    (lit,) = set(cluster.nodes) - {dark}
    spared = start_with_a_spare(cluster.new_namespace(), exposed=dark, safe=lit)
    victims = [name for name in homes if homes[name] == dark]
    survivors = [name for name in homes if homes[name] != dark]
    # With a failure policy, Kubernetes replaces only a pod whose kubelet has reported its end.
    rules = [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]
    owned = Counter(
        cluster.new_namespace(), job(template(), size=2, podFailurePolicy={"rules": rules})
    )
    owned.await_training()
    on_node = {pod["spec"]["nodeName"]: name for name, pod in owned.pods().items()}
    assert set(on_node) == {dark, lit}
    operators = Namespace(cluster, OPERATOR_NAMESPACE).list("pods")
    assert {pod["spec"]["nodeName"] for pod in operators} == {dark, lit}
    cluster.nodes[dark].power_off()
    cut_at = time.time()

    # Half of all calls go to the dead operator. With six tries for each, one pod in 64 is refused.
    assert count_admissions(cluster, 20) >= 16

    assert "cause=silent" in spared.await_event("safe-0", "peer_lost")[0]
    spared.await_recovery(["safe-0", "safe-1"])
    assert set(spared.members()) == {"safe-0", "safe-1", "spare"}
    assert spared.pods()["exposed"]["status"]["phase"] == "Running"

    for survivor in survivors:
        losses = training.await_event(survivor, "peer_lost", len(victims))
        assert all("cause=silent" in line for line in losses)
    pods = training.pods()
    assert [pods[name]["status"]["phase"] for name in victims] == ["Running"] * len(victims)

    for name in victims:
        replacement = bare_pod(f"new-{name}", len(homes), nodeName=homes[survivors[0]])
        # Until the node is found out, the API server may call the operator's replica there.
        wait_for("admission", lambda pod=replacement: namespace.create(pod))
        training.force_delete(name)
    training.await_recovery(survivors)
    training.assert_never_restarted(survivors)
    training.finish(survivors[0], len(homes))
    spared.assert_never_restarted(["safe-0", "safe-1", "spare"])
    spared.finish("safe-0")

    (new,) = wait_for("a replacement", lambda: set(owned.pods()) - set(on_node.values()))
    made_at = datetime.strptime(
        owned.pods()[new]["metadata"]["creationTimestamp"], "%Y-%m-%dT%H:%M:%S%z"
    )
    print(f"{new} was made {made_at.timestamp() - cut_at:.0f} s after the power was cut")
    owned.await_recovery([on_node[lit]])
    assert owned.namespace.get(f"pod/{on_node[dark]}") is None
    owned.assert_never_restarted([on_node[lit]])
    owned.finish(on_node[lit], workers=2)
    assert owned.await_job() == "Complete"
