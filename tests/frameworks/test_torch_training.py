"""DDP and FSDP2 on the digits: the same bits as with Gloo, and the same again after faults.

REKNIT_TEST_SEEDS=1-9 repeats the recovery tests with those seeds. THOROUGH=1 adds recipes.
"""

import os
import random
import signal
import sys
import time

import numpy as np
import pytest
from sklearn.datasets import load_digits
from support.harness import TRAINERS_DIR, EventLog

TRAINER = TRAINERS_DIR / "torch/torch_trainer.py"
THOROUGH = bool(os.environ.get("THOROUGH"))
FIRST, _, LAST = os.environ.get("REKNIT_TEST_SEEDS", "0").partition("-")
SEEDS = range(int(FIRST), int(LAST or FIRST) + 1)

DDP, FSDP = "ddp+static", "fsdp+accumulate"
RARER = ["ddp", "ddp+unused+accumulate", "ddp+compress+amp", "fsdp"] if THOROUGH else []
ON_TWO = [DDP, FSDP, *RARER]
EVERYTHING = "ddp+accumulate+amp+augment+groups"


def results(event_log, **fields):
    """Each rank's, which all its lives must agree on."""
    by_rank = {}
    for event in event_log.events("trainer_result", **fields):
        result = {key: event[key] for key in ("model", "history", "accuracy", "scale")}
        assert by_rank.setdefault(event["rank"], result) == result
        assert result["accuracy"] > 0.5
    assert by_rank
    return by_rank


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("digits")
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    np.savez(directory / "digits.npz", images=images, labels=digits.target)
    return directory


@pytest.fixture(scope="module")
def gloo(directory):
    event_log = EventLog()
    try:
        process = event_log.spawn([sys.executable, TRAINER, "gloo", directory, *ON_TWO])
        for _ in event_log.follow():
            pass
        assert process.wait() == 0, event_log.output
    finally:
        event_log.close()
    return {recipe: results(event_log, recipe=sorted(recipe.split("+"))) for recipe in ON_TWO}


@pytest.fixture
def train(start_job, directory):
    def start(workers, recipe, *, held=False, **flags):
        if held:
            (directory / "hold").touch()
        return start_job(workers, [sys.executable, TRAINER, "reknit", directory, recipe], **flags)

    yield start
    for name in ("hold", "slow"):
        (directory / name).unlink(missing_ok=True)


def finish(job, directory):
    (directory / "hold").unlink(missing_ok=True)
    job.finish()
    assert "Traceback" not in job.output
    assert not job.events("replicas_diverged")
    return results(job)


def lives(job, rank):
    return job.events("trainer_started", rank=rank)


def steps_of(job, life):
    return [event["step"] for event in job.events("trainer_step", pid=life["pid"])]


def kill_at_random(job, workers, seed, steps, processes=1):
    """A trainer and a whole worker, in either order. Each must be followed by a new trainer."""
    chance = random.Random(seed)
    pods, losses = chance.sample(range(workers), 2), chance.sample(["trainer", "worker"], 2)
    victims = [pod * processes + processes - 1 for pod in pods]
    for rank, lost, step in zip(
        victims, losses, sorted(chance.sample(range(6, steps), 2)), strict=True
    ):
        job.wait_for("trainer_step", rank=rank, step=step)
        time.sleep(chance.uniform(0, 0.01))
        earlier = lives(job, rank)
        if lost == "trainer":
            os.kill(earlier[-1]["pid"], signal.SIGKILL)
        else:
            os.killpg(earlier[-1]["worker"], signal.SIGKILL)
        successor = job.wait_for("trainer_started", len(earlier) + 1, rank=rank)
        assert (successor["worker"] == earlier[-1]["worker"]) == (lost == "trainer")
        assert job.wait_for("trainer_step", pid=successor["pid"])["step"] > 0
    return victims


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ON_TWO)
def test_undisturbed_it_gives_the_bits_of_gloo(train, directory, gloo, recipe):
    job = train(2, recipe)
    assert finish(job, directory) == gloo[recipe]
    assert len(job.events("trainer_started")) == 2


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "recipe", [pytest.param(DDP, marks=pytest.mark.every_release), *ON_TWO[1:]]
)
def test_kills_change_no_bit(train, directory, gloo, recipe, seed):
    job = train(2, recipe, held=True, verify_replay="true")
    kill_at_random(job, 2, f"{recipe} {seed}", 48)
    assert finish(job, directory) == gloo[recipe]
    assert [len(lives(job, rank)) for rank in range(2)] == [2, 2]
    assert not job.events("rolled_back")


@pytest.mark.thorough
def test_every_feature_survives_kills_and_a_preemption(train, directory):
    expected = finish(train(3, EVERYTHING), directory)
    assert expected[0]["scale"] != 2**14
    for seed in SEEDS:
        (directory / "slow").touch()  # so that the notice finds steps left
        job = train(3, EVERYTHING, held=True, verify_replay="true")
        (survivor,) = {0, 1, 2} - set(kill_at_random(job, 3, seed, 20))
        (doomed,) = lives(job, survivor)
        os.kill(doomed["worker"], signal.SIGTERM)
        job.wait_for("peer_lost", cause="preempted")
        (directory / "slow").unlink()
        successor = job.wait_for("trainer_started", 2, rank=survivor)
        assert finish(job, directory) == expected
        assert steps_of(job, successor)[0] == steps_of(job, doomed)[-1] + 1
        assert not job.events("rolled_back")


def test_hybrid_sharding_survives_kills(train, directory):
    """Each pod shards the model over its two ranks, and is a replica of the other pod."""
    expected = finish(train(2, "hsdp+accumulate", processes=2), directory)
    assert sorted(expected) == [0, 1, 2, 3]
    for seed in SEEDS:
        job = train(2, "hsdp+accumulate", processes=2, held=True, verify_replay="true")
        kill_at_random(job, 2, seed, 24, processes=2)
        assert finish(job, directory) == expected
        assert not job.events("rolled_back")
