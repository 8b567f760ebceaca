"""A disk that does not answer is named, and holds up only what cannot do without it."""

import sys

import pytest
from support import faults
from support.checkpoint_dir import hang, may_hang, saved_steps, start_configured
from support.controls import wait_at
from support.harness import ENVIRONMENT, PATIENCE, TRAINERS_DIR, poll_until

BRISK = {"heartbeat_timeout": "1s"}


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    return tmp_path / "checkpoints"


def test_the_last_checkpoint_is_written_before_the_job_ends(training, directory):
    run = training(2)
    job = run.start_held_at("step-4", checkpoint_dir=directory, env=may_hang(directory, "fsync"))
    job.wait_for("checkpoint_saved", step=3, pod="worker-0")  # which writes the common file
    with hang(directory):
        run.release()
        poll_until(lambda: list(directory.glob("*-s6/common.rk")), "the last write to begin")
        assert job.status()["phase"] == "Running"
    run.finish()
    assert saved_steps(directory) == [3, 6]


def test_training_goes_on_beside_a_hung_write(training, directory):
    """The journal has no room for a third checkpoint beside the one that is being written."""
    run = training(2, steps=20, shared=9 << 20, large=1001)
    flags = {"checkpoint_every": "0s", "memory": "64Mi", **BRISK}
    env = may_hang(directory, "fsync")
    job = run.start_held_at("step-4", checkpoint_dir=directory, env=env, **flags)
    job.wait_for("checkpoint_saved", step=3, pod="worker-0")
    with hang(directory):
        run.advance_to("step-19")
        assert "has not answered" in job.wait_for("checkpoint_not_saved", step=6)["error"]
        assert job.wait_for("checkpoint_slow", step=6)["directory"] == str(directory)
    run.finish()
    assert saved_steps(directory)[-1] == 18


@pytest.mark.thorough
def test_a_disk_that_hangs_from_the_start_fails_the_job_by_name(start_job, directory):
    flags = {"rejoin_timeout": "8s", **BRISK}
    with hang(directory):
        job = start_configured(start_job, directory, flags, may_hang(directory, "fsync"), steps=1)
        job.wait_for("checkpoint_slow")
        assert "checkpoint-dir is slow or hung" in job.failure()


@pytest.fixture
def restart_with_hung_reads(event_log, make_pods, directory):
    """Kills every pod after step 3 is saved. Of the next, the last hangs as it reads its part."""

    def restart(*flags):
        pods = make_pods(3, steps=11)
        flags = [f"--checkpoint-dir={directory}", "--heartbeat-timeout=1s", *flags]
        gates = [pods.controls.gate(index, "step-4") for index in range(3)]
        first = [pods.start(index, flags=flags) for index in range(3)]
        wait_at(gates)
        event_log.wait_for("checkpoint_saved", step=3)
        for pod in first:
            pod.kill()
        pods.controls.open_all()
        envs = [{}, {}, may_hang(directory, "pread", file="slot-2.rk", thread="disk-reader")]
        return pods, [pods.start(index, flags=flags, env=env) for index, env in enumerate(envs)]

    return restart


def test_a_worker_whose_reads_hang_gets_the_checkpoint_from_the_others(
    event_log, directory, restart_with_hung_reads
):
    with hang(directory):
        pods, _ = restart_with_hung_reads()
        event_log.wait_for("trainer_loaded", pod="worker-2", step=3)
    pods.finish()


@pytest.mark.parametrize("answers", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_a_hung_read_of_the_only_copy_is_named_and_waited_for(
    event_log, directory, restart_with_hung_reads, answers
):
    with hang(directory):
        patience = "10m" if answers else "20s"
        pods, started = restart_with_hung_reads("--replicas=0", f"--rejoin-timeout={patience}")
        assert event_log.wait_for("checkpoint_slow", pod="worker-2")["directory"] == str(directory)
        assert not started[2].status()["running"]
        if not answers:
            assert [pod.launcher.wait(PATIENCE) for pod in started] == [70] * 3
            event_log.wait_for_text("slot 2 is still reading checkpoint-dir")
            return
    pods.finish()


@pytest.mark.thorough
def test_a_new_job_does_not_wait_for_a_disk_that_it_needs_nothing_from(training, directory):
    run = training(2)
    env = may_hang(directory, "faccessat", thread="disk-reader")
    with hang(directory):
        job = run.start_held_at("step-7", checkpoint_dir=directory, env=env, **BRISK)
        job.wait_for("checkpoint_slow", 2)
    run.finish()


def test_a_hung_read_of_live_state_is_named(start_job, directory, tmp_path):
    def start(**flags):
        command = [sys.executable, TRAINERS_DIR / "python/live_trainers.py", "train"]
        env = {**ENVIRONMENT, "FAULTS": str(tmp_path)}
        env |= may_hang(directory, "pread", file="image-", thread="disk-reader")
        return start_job(1, command, env=env, **flags)

    undisturbed = start()
    undisturbed.finish()
    gate = faults.plan(tmp_path, 5, "start", 0, "wait")
    with hang(directory):
        job = start(checkpoint_dir=directory, **BRISK)
        job.wait_for("fault")
        job.wait_for("checkpoint_saved")
        job.kill_workers(0)
        gate.unlink()
        assert "for a read" in job.wait_for("checkpoint_slow")["message"]
        assert job.status()["phase"] == "Running"
    job.finish()
    assert job.events("trainer_result") == undisturbed.events("trainer_result")
