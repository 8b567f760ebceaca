"""The PyTorch examples, applied as the manual says."""

import re

import pytest
from harness.commands import BUILD, ROOT, wait_for
from harness.training import Training, restarts, start_undisturbed_example, start_variant

MANIFEST = ROOT / "docs/examples/ddp-job.yaml"
FINETUNE = ROOT / "docs/examples/finetune-job.yaml"
STEPS = 10
LONG_SECONDS = 900

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("image")]


@pytest.fixture(scope="module")
def image(cluster):
    cluster.load_image(BUILD / "ddp-image.tar")


def test_ddp_survives_the_eviction_of_rank_0_with_the_same_bits(namespace):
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


@pytest.mark.parametrize(
    "command", [None, ["python3", "distilgpt2.py"]], ids=["Trainer under torchrun", "own loop"]
)
def test_distilgpt2_survives_an_eviction_on_default_settings(namespace, command):
    def start(name):
        return start_variant(namespace, FINETUNE, name, f"--steps={STEPS}", command=command)

    def losses(text):
        return re.findall(r"(?:^step \d+: loss |'loss': ')([\d.]+)", text, re.M)

    def has_trained():
        output = training.output()
        assert "Traceback" not in output
        return len(losses(output)) >= 2

    training = start("evicted")
    wait_for("two steps", has_trained, LONG_SECONDS)
    victim, survivor = training.members()
    wait_for("the budget to allow an eviction", lambda: training.evict(victim))
    # Unlike the trainer, this is not given the sidecar's package.
    find = "import importlib.util as util; print(util.find_spec('reknit'))"
    found = namespace.kubectl("exec", survivor, "-c", "trainer", "--", "python3", "-c", find)
    assert found == "None\n"

    assert training.await_job(LONG_SECONDS) == "Complete"
    pods = training.pods()
    (replacement,) = set(pods) - {survivor}
    assert training.events(replacement, "state_borrowed")
    assert restarts(pods[survivor]) == {"reknit": 0, "trainer": 0}
    assert not training.events(survivor, "trainer_lost") + training.events(survivor, "rolled_back")
    later = losses(namespace.logs(replacement, "trainer"))
    assert 0 < len(later) < STEPS

    undisturbed = start("undisturbed")
    assert undisturbed.await_job(LONG_SECONDS) == "Complete"
    assert undisturbed.ring()["status"]["recoveries"] == 0
    assert losses(undisturbed.output())[-len(later) :] == later
    assert training.hashes() == [undisturbed.hashes()[0]] * 2
    print(f"{replacement} took the last {len(later)} of {STEPS} steps")
