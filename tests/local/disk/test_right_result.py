"""checkpoint-dir never gives a job the wrong model, and never loses one in silence."""

import os
import shutil
import signal

import pytest
from support.checkpoint_dir import contents, start_configured
from support.harness import poll_until, reknit

BRISK = {"heartbeat_timeout": "1s"}


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "checkpoints"


@pytest.fixture
def held(start_job, directory, tmp_path):
    """held(**flags) gives a job that has saved step 1, and waits for the file `go`."""

    def start(**flags):
        job = start_configured(start_job, directory, flags, steps=3, rate=1, hold=f"{tmp_path}/go")
        job.wait_for("checkpoint_saved", step=1)
        return job

    return start


def model_of(job):
    job.finish()
    (only,) = {event["model"] for event in job.events("result")}
    return only


def test_a_second_job_is_refused_while_the_first_lives(start_job, held, directory, tmp_path):
    first = held()
    before = contents(directory)
    reason = start_configured(start_job, directory, steps=9, rate=1000).failure()
    assert "in use by" in reason and str(first.directory) in reason
    assert contents(directory) == before
    first.kill_workers(0, 1)
    (tmp_path / "go").touch()
    assert model_of(first) == 6


def test_a_killed_job_frees_the_directory_by_itself(start_job, held, directory):
    first = held(**BRISK)
    first.process.kill()
    first.wait()
    second = start_configured(start_job, directory, steps=2, rate=10)
    assert model_of(second) == 2 + 20
    assert second.events("checkpoint_dir_busy")
    assert not list(directory.glob(".*.lease"))


def test_a_successor_waits_for_a_job_that_is_paused(start_job, held, directory):
    """As in a rollout, where the last old pod may outlive the start of the new job."""
    first = held(restart_delay="1h", **BRISK)
    first.kill_workers(1)
    poll_until(lambda: list(directory.glob(".*.ending.lease")), "the job to say that it may end")
    second = start_configured(start_job, directory, steps=2, rate=10)
    second.wait_for("checkpoint_dir_busy")
    leases = set()
    poll_until(
        lambda: leases.update(directory.glob(".*.ending.lease")) or len(leases) > 8, "renewals"
    )
    assert not second.events("ring_formed")
    first.process.send_signal(signal.SIGINT)
    assert model_of(second) == 2 + 20


@pytest.mark.parametrize("trains", [True, False])
def test_a_job_that_was_away_while_another_came(start_job, held, directory, tmp_path, trains):
    first = held(**BRISK)
    os.kill(first.process.pid, signal.SIGSTOP)
    first.kill_workers(0, 1)
    start_configured(start_job, directory, steps=5 if trains else 0, rate=1000).finish()
    before = contents(directory)
    (tmp_path / "go").touch()
    os.kill(first.process.pid, signal.SIGCONT)
    if trains:
        assert "now belongs to" in first.failure()
        assert contents(directory) == before
    else:
        assert model_of(first) == 6


@pytest.mark.parametrize("unsaved", [0, 2])
def test_a_job_that_only_finds_a_finished_run_fails(start_job, directory, unsaved):
    def start(steps):
        return start_configured(start_job, directory, steps=steps, rate=1, last_checkpoint=3)

    start(3 + unsaved).finish()
    assert "holds a finished run" in start(3 + unsaved).failure()
    assert model_of(start(4 + unsaved)) == 2 * (4 + unsaved)


def test_a_run_that_was_killed_after_its_last_step_may_be_finished(start_job, held, directory):
    first = held()
    first.process.send_signal(signal.SIGINT)
    first.wait()
    second = start_configured(start_job, directory, steps=1, rate=1)
    assert model_of(second) == 2
    assert not second.events("checkpoint_dir_busy")


def test_never_a_silent_start_from_zero(start_job, directory, tmp_path):
    def start(where, steps=4, **options):
        return start_configured(start_job, where, steps=steps, rate=steps, **options)

    first = start(directory, 3)
    assert model_of(first) == 18
    assert first.events("starting_from_zero", level="info")
    folder = next(directory.glob("checkpoint-*-s3"))
    assert "the folder of one checkpoint" in start(folder).failure()
    shutil.copytree(folder, tmp_path / "copied" / "best")
    assert "best is a checkpoint under another name" in start(tmp_path / "copied").failure()
    for manifest in directory.glob("*/manifest.json"):
        manifest.unlink()
    assert model_of(start("~/checkpoints", env={"HOME": str(tmp_path)})) == 18 + 8

    for name in ("manifest.json", "slot-1.rk"):
        for path in directory.glob(f"*/{name}"):
            path.unlink()
    before = contents(directory)
    assert "none is whole" in start(directory).failure()
    assert contents(directory) == before
    assert start(tmp_path).wait_for("starting_from_zero")["level"] == "warn"


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("s3://b/run", "mount the"),
        ("s3:/b/run", "mount the"),
        ("~x/y", "absolute"),
        ("$HOME/y", "absolute"),
    ],
)
def test_what_is_no_path_is_refused(tmp_path, path, advice):
    answer = reknit("run", "-n", 1, f"--checkpoint-dir={path}", "--", "true", cwd=tmp_path)
    assert answer.returncode != 0 and advice in answer.stderr
    assert not list(tmp_path.iterdir())


def test_a_first_checkpoint_that_cannot_be_written_fails_the_job(training, directory, with_tmpfs):
    directory.mkdir()
    run = training(2, shared=4 << 20)
    job = run.start(checkpoint_dir=directory, wrapper=with_tmpfs(directory, "1m"))
    reason = job.failure()
    assert "first checkpoint cannot be written" in reason and "No space" in reason
