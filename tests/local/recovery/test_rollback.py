"""The journal's budget, and rollbacks in memory."""

import os
import re
import signal
import sys

import pytest
from support.harness import ENVIRONMENT, TRAINERS_DIR, assert_passed

MIB = 1 << 20
OVERFLOWING = {"large": MIB // 2, "steps": 52, "every": 100}  # 2 MiB of results a step


def check_rolled_back(job, step, times=1):
    for worker in range(job.workers):
        job.wait_for("rolled_back", times, pod=f"worker-{worker}")
        told = job.events("rolled_back", pod=f"worker-{worker}")
        assert [(event["from"], event["step"]) for event in told] == [("memory", step)] * times
        assert job.events("trainer_loaded", pod=f"worker-{worker}")[-1]["step"] == step


def test_a_checkpoint_is_due_when_the_journal_is_half_full(training):
    run = training(2, **OVERFLOWING, due=1)
    due = run.gate(0, "due")
    job = run.start(memory="64Mi")
    due.reached()
    status = job.status(0)
    assert 0.4 < status["journal_bytes"] / status["journal_limit_bytes"] < 0.8
    run.finish()
    first, second = ([e["step"] for e in job.events("trainer_due", rank=rank)] for rank in (0, 1))
    assert first == second
    assert 2 <= len(first) <= 10
    assert not job.events("unprotected")


def start_overflowing(training):
    run = training(2, **OVERFLOWING)
    job = run.start_held_at("step-50", memory="64Mi")
    job.wait_for("unprotected", pod="worker-0")
    assert len(job.events("unprotected", pod="worker-0")) == 1
    return run


def test_a_journal_that_overflows_says_so_once_and_the_job_goes_on(training):
    run = start_overflowing(training)
    status = run.job.status()
    assert status["journal_bytes"] <= status["journal_limit_bytes"] <= 64 * MIB
    run.finish()


@pytest.mark.parametrize("lost", ["trainer", "worker"])
def test_a_loss_while_unprotected_before_any_checkpoint(training, lost):
    run = start_overflowing(training)
    run.kill(1, lost)
    run.job.wait_for("rolled_back")
    run.finish(restarted=[0, 1])
    assert run.job.events("rolled_back", pod="worker-0", step=0, **{"from": "memory"})


@pytest.mark.parametrize("lost", ["trainer", "worker"])
def test_a_loss_while_unprotected_goes_back_to_the_checkpoint(training, lost):
    run = training(2, large=MIB, steps=40, every=20)
    job = run.start_held_at("step-39", memory="64Mi")
    job.wait_for("unprotected", 2, pod="worker-0")
    run.kill(1, lost)
    job.wait_for("rolled_back")
    run.finish(restarted=[0, 1])
    assert job.events("rolled_back", pod="worker-0", step=20, **{"from": "memory"})
    assert job.wait_for("job_finished")["recoveries"] == 1
    assert [event["step"] for event in job.events("trainer_loaded", rank=0)] == [0, 20]
    assert job.lives(0) == 1


@pytest.mark.parametrize("lost", ["trainer", "worker"])
def test_a_replay_that_makes_another_call_rolls_back(training, lost):
    run = training(3)
    job = run.start_held_at("step-5")
    run.tell(1, "change-replayed-call")
    run.kill(1, lost)
    reason = job.wait_for("rolled_back")["message"]
    assert "op=avg" in reason
    assert "op=max" in reason
    run.finish(restarted=range(3))
    check_rolled_back(job, 3)


def test_a_replay_that_keeps_diverging_fails_the_job(training):
    run = training(3)
    job = run.start_held_at("step-5")
    run.tell(1, "change-replayed-call")
    for times in (1, 2):
        run.kill_trainer(1)
        job.wait_for("rolled_back", times, pod="worker-0")
        run.advance_to("step-5")
    check_rolled_back(job, 3, times=2)
    assert job.status()["generation"] == 2
    run.kill_trainer(1)
    job.wait_for("job_failed")
    run.release()
    assert re.search("op=max.*Rolling back 2 times", job.failure())


def test_a_set_up_that_differs_from_the_other_ranks_fails_the_job(training):
    run = training(3)
    job = run.start_held_at("step-5")
    run.tell(1, "change-setup")
    run.kill_trainer(1)
    run.release()
    assert re.search("disagree.*allgather", job.failure())
    assert len(job.events("rolled_back", pod="worker-0")) == 1


@pytest.mark.parametrize("lost", ["trainer", "worker"])
@pytest.mark.parametrize("point", ["step-1", "step-5"])
def test_a_script_that_resumes_by_itself_runs_its_set_up_again(training, lost, point):
    """Its new set-up has more calls than the job had made by its checkpoint."""
    run = training(3)
    job = run.start_held_at(point)
    for worker in range(3):
        run.tell(worker, "resume-by-itself")
    run.kill(1, lost)
    assert "runs its set-up afresh" in job.wait_for("rolled_back")["message"]
    run.advance_to(point)
    job.kill_workers(2)  # whose successor replays the new set-up
    run.finish(restarted=range(3))
    assert len(job.events("rolled_back", pod="worker-0")) == 1
    assert job.events("trainer_loaded", rank=0)[-1]["step"] == (3 if point == "step-5" else 0)


@pytest.mark.parametrize(
    ("way", "victim", "lost", "held_at"),
    [
        ("other", 1, "trainer", 2),
        ("other", 1, "worker", 2),
        ("more", 2, "worker", 2),
        ("more", 1, "worker", 0),
        ("fewer", 2, "trainer", 0),
    ],
)
def test_a_set_up_that_differs_only_in_a_group_is_run_again(
    start_job, tmp_path, way, victim, lost, held_at
):
    command = [sys.executable, TRAINERS_DIR / "python/own_resume_trainer.py", tmp_path, way]
    job = start_job(3, [*command, held_at], env=ENVIRONMENT)
    job.wait_for("held", 3)
    (tmp_path / "saved").touch()
    if lost == "worker":
        job.kill_workers(victim)
    else:
        os.kill(job.wait_for("held", rank=victim)["pid"], signal.SIGKILL)
    (tmp_path / "go").touch()
    assert_passed(job, crashes=None)
    (rollback,) = job.events("rolled_back", pod="worker-0")
    assert "runs its set-up afresh" in rollback["message"]
    assert rollback["step"] == held_at


def test_a_worker_is_lost_during_a_rollback(training):
    run = training(3)
    job = run.start_held_at("step-5")
    once = run.tell(1, "change-replayed-call")
    differing = run.gate(1, "load")
    run.kill_trainer(1)
    differing.reached()
    run.gate(1, "init")  # or its successor would outrun the test
    differing.open()
    job.wait_for("rolled_back", pod="worker-2")
    once.unlink()
    run.advance_to("load")
    job.kill_workers(2)
    run.finish(restarted=range(3))
    assert job.events("peer_lost", slot=2)
    assert len(job.events("rolled_back", pod="worker-0")) == 1
