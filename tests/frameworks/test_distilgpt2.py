"""The README's example, with its model from the Hugging Face hub, against stock DDP on Gloo."""

import re
import sys

import pytest
from support import faults
from support.harness import ROOT, TRAINERS_DIR, EventLog, free_port

ENV = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
STEPS = 6

pytestmark = pytest.mark.thorough


def command(backend):
    wrapper = TRAINERS_DIR / "torch/example_with_faults.py"
    return [
        sys.executable,
        wrapper,
        backend,
        ROOT / "docs/examples/distilgpt2.py",
        "--steps",
        STEPS,
    ]


def outcome(event_log):
    for _ in event_log.follow():  # which is patient with each line, as the whole run is long
        pass
    assert "Traceback" not in event_log.output
    (model,) = set(re.findall(r"model sha256 (\w+)", event_log.output))
    return model, set(re.findall(r"step (\d+): loss (\S+)", event_log.output))


@pytest.fixture(scope="module")
def gloo():
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    event_log = EventLog()
    try:
        for rank in "01":
            event_log.spawn(command("gloo"), {**ENV, **place, "RANK": rank})
        model, losses = outcome(event_log)
    finally:
        event_log.close()
    assert len(losses) == STEPS
    return model, losses


@pytest.fixture
def train(start_job, tmp_path):
    def run(planned, **flags):
        paths = [faults.plan(tmp_path, *fault) for fault in planned]
        job = start_job(2, command("reknit"), env={**ENV, "FAULTS": str(tmp_path)}, **flags)
        found = outcome(job)
        job.finish()
        assert not any(path.exists() for path in paths), "a fault did not strike"
        assert len(job.events("state_borrowed")) == len(planned)
        assert not job.events("rolled_back") and not job.events("unprotected")
        return job, found

    return run


def test_on_default_settings_losses_leave_it_gloos_weights_and_losses(train, gloo):
    points = ["forward", "backward", "step", "logging"]
    planned = [(step, point, step % 2, "worker") for step, point in enumerate(points, 1)]
    assert train(planned)[1] == gloo


def test_so_does_a_hand_over(train, gloo):
    job, found = train([(1, "forward", 0, "notice")], spares=1)
    assert job.events("handed_over", slot=0)
    assert found == gloo


def test_with_less_memory_than_its_weights_it_recovers_to_the_same_weights(train, gloo):
    planned = [(2, "backward", 0, "worker"), (4, "logging", 1, "worker")]
    assert train(planned, memory="256Mi")[1][0] == gloo[0]
