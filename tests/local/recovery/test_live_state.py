"""Live state through the Python API. Frameworks and the soak try much more."""

import os
import shutil
import signal
import sys

import pytest
from support import faults
from support.checkpoint_dir import expire_leases
from support.harness import BUILD, ENVIRONMENT, TRAINERS_DIR, assert_passed


@pytest.fixture
def start(start_job, tmp_path_factory):
    def start_trainer(workers, name, *planned, env=None, **flags):
        directory = tmp_path_factory.mktemp("faults")
        for fault in planned:
            faults.plan(directory, *fault)
        command = [sys.executable, TRAINERS_DIR / "python/live_trainers.py", name]
        env = {**ENVIRONMENT, "FAULTS": str(directory), **(env or {})}
        job = start_job(workers, command, env=env, **{"memory": "64Mi", **flags})
        job.faults = directory
        return job

    return start_trainer


def result_of(job):
    job.finish()
    assert "Traceback" not in job.output
    (model,) = {event["model"] for event in job.events("trainer_result")}
    return model


def model_of(job, faults_planned=0):
    model = result_of(job)
    assert len(job.events("fault")) == faults_planned
    assert len(job.events("state_borrowed")) == faults_planned
    assert not job.events("rolled_back")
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


@pytest.mark.parametrize("step", [3, 5], ids=["midway", "last"])
@pytest.mark.parametrize(
    ("name", "reason"),
    [("evaluates_other_weights", "0 and 1 lend differ"), ("evaluates_its_average", "exchanged")],
)
def test_a_recovery_that_has_borrowed_other_contents_rolls_the_job_back(start, name, reason, step):
    job = start(2, name, (step, "evaluated", 1, "trainer"))
    assert result_of(job) == result_of(start(2, name))
    assert reason in job.events("rolled_back")[0]["message"]


@pytest.mark.parametrize(
    ("workers", "processes", "env", "reason"),
    [
        pytest.param(
            3, 1, {"DRIFT_AFTER": "2", "LAST": "1"}, "0 and 2 lend", marks=pytest.mark.thorough
        ),
        (1, 2, {"DRIFT_AFTER": "3"}, "ranks 0 and 1 lend differ"),
        (2, 2, {"DRIFT_AFTER": "3", "SHARDED": "1"}, "only some ranks lend differ"),
    ],
)
def test_arrays_that_drift_apart_are_no_success(start, workers, processes, env, reason):
    job = start(workers, "drifts", env=env, processes=processes, memory="128Mi")
    assert reason in job.failure()


def test_one_rank_may_change_its_arrays_after_the_last_boundary(start):
    assert_passed(start(2, "drifts", env={"DRIFT_AFTER": "3", "LAST": "1"}))


def test_the_regions_of_a_c_trainer_are_compared(start_job):
    job = start_job(2, [BUILD / "tests/drifting_trainer"])
    assert "ranks 0 and 1 lend differ" in job.failure()


@pytest.mark.parametrize(("workers", "processes"), [(6, 1), (2, 2)])
def test_a_shard_is_borrowed_from_the_ranks_that_have_it(start, workers, processes):
    planned = [(2, "stepped", 1, "trainer"), (4, "start", 2, "worker")]
    job = start(workers, "train_sharded", *planned, processes=processes, memory="128Mi")
    calm = start(workers, "train_sharded", processes=processes, memory="128Mi")
    assert result_of(job) == result_of(calm)
    assert len(job.events("fault")) == 2 and not job.events("rolled_back")
    assert job.events("state_borrowed")


def test_the_loss_of_every_rank_with_a_shard_rolls_back_to_disk(start, tmp_path):
    planned = [(3, "stepped", rank, what) for rank in (1, 3) for what in ("wait", "worker")]
    job = start(4, "train_sharded", *planned, checkpoint_dir=tmp_path, replicas=2, memory="128Mi")
    job.wait_for("checkpoint_saved", step=1)
    job.wait_for("fault", 2)
    for path in job.faults.glob("*-wait"):
        path.unlink()
    assert result_of(job) == result_of(start(4, "train_sharded", memory="128Mi"))
    assert "every trainer that had a region of" in job.output
    assert job.events("rolled_back", **{"from": "disk"})


def worker_of(job, slot):
    return int(job.wait_for("ring_formed", slot=slot)["pod"].removeprefix("worker-"))


def save_inside_step(start, directory, name, point, lost="worker", **flags):
    """Slot 1 is lost at this point of step 4, and stays away. Slot 0 then gets a notice."""
    processes = flags.get("processes", 1)
    planned = [(4, point, rank, "wait") for rank in range(2 * processes)]
    job = start(2, name, *planned, checkpoint_dir=directory, **flags)
    job.wait_for("checkpoint_saved", step=1)
    job.wait_for("fault", len(planned))
    (job.faults / "before-init").touch()
    if lost == "worker":
        job.kill_workers(worker_of(job, 1))
        job.wait_for("ring_paused")
    else:
        os.kill(job.wait_for("fault", rank=1)["pid"], signal.SIGKILL)
        job.wait_for("trainer_lost")
    for gate in job.faults.glob("*-wait"):
        gate.unlink()
    job.give_notice(worker_of(job, 0))
    job.wait_for("checkpoint_saved", step=4)
    return job


def leave_inside_step(start, directory, *arguments, **flags):
    save_inside_step(start, directory, *arguments, **flags).close()
    expire_leases(directory)


@pytest.mark.parametrize(
    ("name", "point", "flags"),
    [
        ("train", "stepped", {}),
        ("train", "logged", {"processes": 2}),
        ("train_overlapped", "stepped", {"processes": 2, "memory": "256Mi"}),
    ],
)
def test_a_new_job_resumes_a_step_that_was_saved_after_its_update(
    start, tmp_path, name, point, flags
):
    leave_inside_step(start, tmp_path, name, point, **flags)
    resumed = start(2, name, checkpoint_dir=tmp_path, **flags)
    assert result_of(resumed) == result_of(start(2, name, **flags))
    assert resumed.events("resumed_from_disk", step=4)


@pytest.mark.parametrize(("lost", "point"), [("worker", "stepped"), ("trainer", "logged")])
def test_a_job_rolls_back_to_its_saved_step_and_survives_a_loss_in_it(start, tmp_path, lost, point):
    job = save_inside_step(start, tmp_path, "train_large", point, lost)
    assert not job.events("state_kept", image_kept=1)
    again = faults.plan(job.faults, 4, "stepped", 1, "worker")
    job.kill_workers(worker_of(job, 0))
    (job.faults / "before-init").unlink()
    assert result_of(job) == result_of(start(2, "train_large"))
    assert not again.exists()
    assert {event["step"] for event in job.events("rolled_back")} == {4}


def test_a_new_job_that_cannot_repeat_a_saved_step_takes_the_checkpoint_before(
    start, tmp_path_factory
):
    both, alone = tmp_path_factory.mktemp("both"), tmp_path_factory.mktemp("alone")
    leave_inside_step(start, both, "train", "logged")
    (folder,) = both.glob("checkpoint-*-s4")
    for path in [folder, *both.glob("frozen-*")]:
        shutil.copytree(path, alone / path.name)
    job = start(2, "train", checkpoint_dir=both, env={"EXTRA_CALL": "1"})
    assert result_of(job) == result_of(start(2, "train"))
    assert "makes other calls" in job.events("rolled_back")[0]["message"]
    reason = start(2, "train", checkpoint_dir=alone, env={"EXTRA_CALL": "1"}).failure()
    assert "saved inside a step" in reason and "no checkpoint before it" in reason


def test_so_does_the_job_that_saved_it(start, tmp_path):
    job = save_inside_step(start, tmp_path, "train_large", "logged")
    (job.faults / "extra-call").touch()
    job.kill_workers(worker_of(job, 0))
    (job.faults / "before-init").unlink()
    assert result_of(job) == result_of(start(2, "train_large"))
    assert {event["step"] for event in job.events("rolled_back")} == {4, 1}


@pytest.mark.thorough
@pytest.mark.parametrize("waits_in", ["update", "group", "pair"])
def test_a_step_that_cannot_be_saved_leaves_the_last_ordinary_checkpoint(start, tmp_path, waits_in):
    """No copy of the weights fits in the sidecars."""
    flags = {"env": {"WAITS_IN": waits_in}, "checkpoint_dir": tmp_path}
    planned = [(4, "gate", rank, "wait") for rank in (0, 1)]
    job = start(2, "train_unsavable", *planned, **flags)
    job.wait_for("checkpoint_saved", step=3)
    job.wait_for("fault", 2)
    (job.faults / "before-init").touch()
    job.kill_workers(worker_of(job, 1))
    job.wait_for("ring_paused")
    for gate in job.faults.glob("4-*"):
        gate.unlink()
    job.give_notice(worker_of(job, 0))
    job.wait_for("worker_ended", worker=worker_of(job, 0))
    job.close()
    expire_leases(tmp_path)
    resumed = start(2, "train_unsavable", **flags)
    assert result_of(resumed) == result_of(start(2, "train_unsavable", env=flags["env"]))
    assert resumed.events("resumed_from_disk", step=3)


def test_ranks_must_agree_on_whether_a_boundary_has_shards(start):
    assert "with a region that names its ranks" in start(3, "shards_unevenly").failure()


def test_a_boundary_is_saved_only_after_the_ranks_could_compare(start, tmp_path):
    job = start(2, "counts_copies", checkpoint_dir=tmp_path, checkpoint_every="5ms")
    job.wait_for("checkpoint_saved", 30)
    saved = {event["step"] for event in job.events("checkpoint_saved")} - {1}
    assert saved <= {event["step"] for event in job.events("trainer_boundary", due=True)}


@pytest.mark.parametrize("name", ["large_calls", "refusals"])
def test_trainer_passes(start, name):
    assert_passed(start(2, name))


def test_a_call_that_needs_an_images_memory_waits_for_its_write(start, tmp_path):
    job = start(2, "gathers_while_saved", memory="128Mi", checkpoint_dir=tmp_path)
    assert_passed(job)
    assert job.events("state_kept", image_kept=1)
    assert job.events("checkpoint_saved", step=1)
