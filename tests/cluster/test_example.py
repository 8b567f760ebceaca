"""The example Job, applied as the manual says."""

from harness.commands import wait_for
from harness.local import LocalCluster
from harness.training import RECOVERY, restarts, start_example, start_undisturbed_example


def test_a_deleted_rank_0_rejoins_and_the_model_has_the_same_bits(namespace):
    undisturbed = start_undisturbed_example(namespace)
    training = start_example(namespace)
    training.await_step(30)
    victim, *survivors = training.members()
    before = training.pods()
    training.force_delete(victim)

    assert training.await_job() == "Complete"
    after = training.pods()
    (replacement,) = set(after) - set(before)
    assert "rank 0 resumes from checkpoint" in namespace.logs(replacement, "trainer")
    assert training.events(replacement, "replay_done")
    for pod in survivors:
        assert restarts(after[pod]) == {"reknit": 0, "trainer": 0}
        assert "resumes" not in namespace.logs(pod, "trainer")
        assert all(training.events(pod, event) for event in RECOVERY)
        assert victim in training.events(pod, "peer_lost")[0]

    assert undisturbed.await_job() == "Complete"
    assert undisturbed.ring()["status"]["recoveries"] == 0
    assert training.hashes() == [undisturbed.hashes()[0]] * 4

    ring = training.ring()
    name = ring["metadata"]["name"]
    assert "Finished" in namespace.kubectl("get", "rings", name).split()
    assert ring["status"]["recoveries"] == 1

    def reasons():
        events = namespace.list("events", f"--field-selector=involvedObject.name={name}")
        return {event["reason"] for event in events}

    wait_for("the Ring's Events", lambda: {"PeerLost", "PeerAdmitted", "RingResumed"} <= reasons())
    if isinstance(namespace.cluster, LocalCluster):
        assert {pod["spec"]["nodeName"] for pod in before.values()} == set(namespace.cluster.nodes)
