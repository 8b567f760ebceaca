"""The PyTorch example, applied as the manual says."""

import pytest
from harness.commands import BUILD, ROOT, wait_for
from harness.training import Training, restarts, start_undisturbed_example

MANIFEST = ROOT / "docs/examples/ddp-job.yaml"


@pytest.mark.thorough
def test_ddp_survives_the_eviction_of_rank_0_with_the_same_bits(namespace):
    namespace.cluster.load_image(BUILD / "ddp-image.tar")
    namespace.kubectl("apply", "-f", MANIFEST)
    training = Training(namespace, "ddp")
    training.await_step(1)
    victim, survivor = training.members()
    wait_for("the budget to allow an eviction", lambda: training.evict(victim))
    undisturbed = start_undisturbed_example(namespace, MANIFEST)

    assert training.await_job() == "Complete"
    pods = training.pods()
    (replacement,) = set(pods) - {survivor}
    assert replacement != victim
    assert "epoch 0 " not in namespace.logs(replacement, "trainer")
    assert "epoch 9 " in namespace.logs(replacement, "trainer")
    assert restarts(pods[survivor]) == {"reknit": 0, "trainer": 0}
    # It hands over if the replacement is there before its next checkpoint, and else leaves at that.
    losses = training.events(survivor, "peer_lost")
    assert training.events(survivor, "handed_over") or "cause=preempted" in losses[0]

    assert undisturbed.await_job() == "Complete"
    assert undisturbed.ring()["status"]["recoveries"] == 0
    assert training.hashes() == [undisturbed.hashes()[0]] * 2
