"""Live state through the Python API. Frameworks and the soak try much more."""

import sys

import pytest
from support import faults
from support.harness import ENVIRONMENT, TRAINERS_DIR, assert_passed


@pytest.fixture
def start(start_job, tmp_path_factory):
    def start_trainer(workers, name, *planned, **flags):
        directory = tmp_path_factory.mktemp("faults")
        for fault in planned:
            faults.plan(directory, *fault)
        command = [sys.executable, TRAINERS_DIR / "python/live_trainers.py", name]
        env = {**ENVIRONMENT, "FAULTS": str(directory)}
        return start_job(workers, command, env=env, **{"memory": "64Mi", **flags})

    return start_trainer


def model_of(job, faults_planned=0):
    job.finish()
    assert "Traceback" not in job.output
    assert len(job.events("fault")) == faults_planned
    assert len(job.events("state_borrowed")) == faults_planned
    assert not job.events("rolled_back")
    (model,) = {event["model"] for event in job.events("trainer_result")}
    return model


def test_a_kill_before_or_after_the_update_changes_no_bit(start):
    planned = [(1, "start", 0, "worker"), (2, "stepped", 2, "trainer"), (4, "logged", 1, "worker")]
    assert model_of(start(3, "train", *planned), 3) == model_of(start(3, "train"))


def test_an_array_larger_than_memory_comes_from_several_lenders(start):
    job = start(3, "train_large", (3, "stepped", 1, "worker"))
    assert model_of(job, 1) == model_of(start(3, "train_large"))
    (borrowed,) = job.events("state_borrowed")
    assert borrowed["lenders"] == 2
    assert borrowed["bytes"] > 80 << 20


def test_the_loss_of_all_trainers_fails_a_job_whose_state_fits_nowhere(start):
    job = start(2, "train_large", *((3, "logged", rank, "trainer") for rank in (0, 1)))
    assert "every trainer that had the job's state has ended" in job.failure()
    assert "ends the job" in job.events("state_kept")[0]["message"]


@pytest.mark.parametrize("name", ["large_calls", "refusals"])
def test_trainer_passes(start, name):
    assert_passed(start(2, name))


def test_a_call_that_needs_an_images_memory_waits_for_its_write(start, tmp_path):
    job = start(2, "gathers_while_saved", memory="128Mi", checkpoint_dir=tmp_path)
    assert_passed(job)
    assert job.events("state_kept", image_kept=1)
    assert job.events("checkpoint_saved", step=1)
