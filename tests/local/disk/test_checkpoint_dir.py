"""Checkpoints on disk."""

import os
import signal
from pathlib import Path

import pytest
from support.checkpoint_dir import contents, expire_leases, start_configured
from support.controls import ENDLESS, RESTART, result_of

MIB = 1 << 20
# The chief skips checkpoints while it is busy with one, which another worker may report first.
CHIEF = "worker-0"


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "check points"


def save_twice(training, directory, **flags):
    """Gives a job that is held at step 7, with steps 3 and 6 on disk."""
    run = training(3)
    job = run.start_held_at("step-4", checkpoint_dir=directory, checkpoint_every="0s", **flags)
    job.wait_for("checkpoint_saved", step=3, pod=CHIEF)
    run.advance_to("step-7")
    job.wait_for("checkpoint_saved", step=6)
    return run


@pytest.fixture
def abandoned(training, directory):
    """The directory of a run that was killed whole. Gives the folders of steps 3 and 6."""
    job = save_twice(training, directory).job
    job.process.kill()
    job.wait()
    expire_leases(directory)
    return [next(directory.glob(f"checkpoint-*-s{step}")) for step in (3, 6)]


def check_resumes(training, directory, step, workers=3, **arguments):
    run = training(workers, **arguments)
    job = run.start(checkpoint_dir=directory)
    job.wait_for("trainer_loaded", workers)
    run.finish()
    assert {event["step"] for event in job.events("trainer_loaded")} == {step}
    assert job.events("resumed_from_disk", step=step)
    return job


def test_all_workers_are_killed(training, directory):
    run = save_twice(training, directory)
    run.job.kill_workers(0, 1, 2)
    run.job.wait_for("rolled_back", step=6, **{"from": "disk"})
    run.finish(restarted=range(3))
    assert len(run.job.events("trainer_loaded", step=6)) == 3


def test_a_local_part_is_lost_with_its_replicas(training, directory):
    """The survivors hold step 6, but only the job's first checkpoint is on disk."""
    run = training(3)
    job = run.start_held_at("step-7", checkpoint_dir=directory, replicas=0)
    job.wait_for("checkpoint_saved", step=3)
    job.kill_workers(1)
    job.wait_for("rolled_back", pod="worker-0", step=3, **{"from": "disk"})
    run.finish(restarted=range(3))
    assert len(job.events("trainer_loaded", step=3)) == 3
    assert job.lives(0) == 1


def test_all_workers_are_killed_before_any_checkpoint(training, directory):
    job = training(2).start_held_at("step-2", checkpoint_dir=directory)
    job.kill_workers(0, 1)
    assert "checkpoint-dir has no checkpoint" in job.failure()


def test_a_new_run_resumes_from_a_relative_path(training, directory, abandoned, monkeypatch):
    monkeypatch.chdir(directory.parent)
    check_resumes(training, directory.name, 6)


@pytest.mark.parametrize("difference", ["must_match", "workers"])
def test_another_job_is_refused_and_harms_nothing(training, directory, abandoned, difference):
    before = contents(directory)
    run = training(3 if difference == "must_match" else 2)
    for worker in range(3 if difference == "must_match" else 0):
        run.tell(worker, "change-dataset")
    reason = run.start(checkpoint_dir=directory).failure()
    named = ("dataset", "v1", "v2") if difference == "must_match" else ("3 workers", "has 2")
    assert all(word in reason for word in named)
    assert not run.job.events("trainer_loaded")
    assert contents(directory) == before


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def tear(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("harm", "name"),
    [
        (flip_a_bit, "common.rk"),
        (tear, "slot-1.rk"),
        (tear, "manifest.json"),
        (os.unlink, "slot-2.rk"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    training, directory, abandoned, harm, name
):
    harm(abandoned[1] / name)
    job = check_resumes(training, directory, 3)
    assert name in job.events("checkpoint_damaged", step=6)[0]["message"]


def test_with_every_checkpoint_damaged_the_job_does_not_start_over(training, directory, abandoned):
    for folder in abandoned:
        flip_a_bit(folder / "common.rk")
    job = training(3).start(checkpoint_dir=directory)
    assert "none is valid" in job.failure()
    assert not job.events("trainer_loaded")


def test_a_directory_that_cannot_be_written_fails_at_the_start(training, tmp_path):
    (tmp_path / "file").touch()
    job = training(2).start(checkpoint_dir=tmp_path / "file" / "below")
    job.failure()
    assert "file/below" in job.output
    assert not job.events("trainer_loaded")


def test_a_full_disk_does_not_stop_training(training, directory, with_tmpfs):
    directory.mkdir()
    run = training(2, steps=11, shared=MIB)
    wrapper = with_tmpfs(directory, "8m")
    job = run.start_held_at(
        "step-4", checkpoint_dir=directory, checkpoint_every="0s", wrapper=wrapper
    )
    job.wait_for("checkpoint_saved", step=3, pod=CHIEF)
    filler = Path(f"/proc/{job.process.pid}/root{directory}") / "filler"
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(8 * MIB))
    run.advance_to("step-7")
    assert "No space" in job.wait_for("checkpoint_not_saved", step=6, pod=CHIEF)["error"]
    assert not job.events("checkpoint_saved", step=6)
    filler.unlink()
    run.advance_to("step-10")
    job.wait_for("checkpoint_saved", step=9)
    assert not job.events("checkpoint_not_saved", step=3)
    run.finish()


@pytest.mark.parametrize("told", ["run", "sidecars"])
def test_a_notice_to_all_saves_the_next_checkpoint(training, directory, told):
    run = training(3, **ENDLESS | {"every": 3})
    job = run.start_training(
        spares=int(told == "run"), checkpoint_dir=directory, restart_delay="1h"
    )
    job.wait_for("checkpoint_saved", step=3)
    if told == "sidecars":
        job.give_notice(0, 1, 2)
        job.wait_for("worker_ended", 3)
    job.process.terminate()
    assert job.wait() == 128 + signal.SIGTERM
    last = max(event["step"] for event in job.events("checkpoint_saved"))
    assert last > 3
    assert all(
        event["reached"] == last for event in job.events("trainer_error", status=RESTART, rank=0)
    )
    assert all(job.events("left_ring", slot=slot, cause="preempted") for slot in range(3))
    check_resumes(training, directory, last, **ENDLESS)


def test_a_job_that_has_shrunk_resumes_at_its_full_size(training, directory):
    flags = {"checkpoint_dir": directory, "min_workers": 2, "restart_delay": "1h"}
    job = training(3, **ENDLESS).start_training(**flags)
    job.kill_workers(1)
    saved = job.wait_for("trainer_due")["step"]
    job.wait_for("checkpoint_saved", step=saved)
    job.process.terminate()
    assert job.wait() == 128 + signal.SIGTERM
    last = job.events("trainer_due")[-1]["step"]
    assert last > saved

    run = training(3, **ENDLESS)
    job = run.start(**flags)
    job.wait_for("trainer_loaded", 3)
    run.run_to_the_end()
    loaded = {
        event["rank"]: (event["step"], event["local"]) for event in job.events("trainer_loaded")
    }
    assert loaded == {0: (last, 1024), 1: (last, 0), 2: (last, 1024)}
    assert result_of(job, 3)


def test_a_second_sigterm_ends_the_run_at_once(training, directory):
    run = training(2)
    job = run.start_held_at("step-4", checkpoint_dir=directory, env={"REKNIT_NOTICE_MS": "3600000"})
    job.process.terminate()
    for worker in range(2):
        job.wait_for("preemption_notice", pod=f"worker-{worker}")
    assert job.process.poll() is None
    job.process.terminate()
    assert job.wait() == 128 + signal.SIGTERM


def test_a_new_job_runs_its_set_up_live(start_job, directory):
    start_configured(start_job, directory, steps=3, rate=1).finish()
    job = start_configured(start_job, directory, steps=5, rate=10, more_setup=20)
    job.finish()
    assert [event["model"] for event in job.events("result")] == [2 * (3 * 1 + 2 * 10)] * 2


def test_a_job_that_rolls_back_from_disk_keeps_its_set_up_results(start_job, directory, tmp_path):
    job = start_configured(start_job, directory, steps=3, rate=1, hold=str(tmp_path / "go"))
    job.wait_for("checkpoint_saved", step=1)
    job.kill_workers(0, 1)
    (tmp_path / "go").touch()
    job.finish()
    assert job.events("rolled_back", **{"from": "disk"})
    assert len(job.events("configured")) == 4
    assert len({event["token"] for event in job.events("configured")}) == 1


@pytest.mark.parametrize("lost", [[1], [0, 1, 2]])
def test_a_new_job_loses_workers_before_its_first_checkpoint(training, directory, abandoned, lost):
    run = training(3)
    job = run.start_held_at("step-7", checkpoint_dir=directory)
    job.kill_workers(*lost)
    job.wait_for("trainer_loaded", 3 + len(lost))
    run.finish(restarted=lost)
    assert {event["step"] for event in job.events("trainer_loaded")} == {6}
    assert bool(job.events("rolled_back")) == (len(lost) == 3)


def test_a_replacement_keeps_the_earlier_jobs_checkpoint(training, directory, abandoned):
    """Through another epoch, for a trainer that restarts before this job's first checkpoint."""
    run = training(3)
    job = run.start_held_at("step-7", checkpoint_dir=directory)
    for count, (worker, lost) in enumerate([(1, "worker"), (2, "worker"), (1, "trainer")], 4):
        run.kill(worker, lost)
        job.wait_for("trainer_loaded", count)
    run.finish(restarted=[1, 2])
    assert {event["step"] for event in job.events("trainer_loaded")} == {6}
