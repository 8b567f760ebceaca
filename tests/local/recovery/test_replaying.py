"""`replaying` is true for just the calls that a rank repeats, also where they go as messages."""

import os
import signal
import sys

import pytest
from support.harness import ENVIRONMENT, TRAINERS_DIR, assert_passed

CHECKPOINT = 2


@pytest.mark.parametrize(
    ("kind", "victim", "lost", "held_at"),
    [
        ("allreduce", 1, "worker", 5),
        ("allreduce", 1, "worker", CHECKPOINT),
        ("allreduce", 2, "trainer", 5),
        ("send", 1, "worker", 5),
        ("send", 2, "worker", 5),
    ],
)
def test_no_step_is_new_twice(start_job, tmp_path, kind, victim, lost, held_at):
    command = [sys.executable, TRAINERS_DIR / "python/replay_trainers.py", tmp_path, kind, held_at]
    job = start_job(3, command, env=ENVIRONMENT, trace=True)
    job.wait_for("step", 3, step=held_at)
    if lost == "worker":
        job.kill_workers(victim)
    else:
        os.kill(job.events("step", rank=victim)[0]["pid"], signal.SIGKILL)
    job.wait_for("step", 2, rank=victim, step=held_at)
    (tmp_path / "go").touch()
    assert_passed(job, crashes=None)

    after_restart = job.events("step", rank=victim)[held_at + 1 :]
    assert [(event["step"], event["replaying"]) for event in after_restart] == [
        (step, step < held_at) for step in range(CHECKPOINT, 7)
    ]
    assert not job.events("step", rank=3 - victim, replaying=True)
    replayed = held_at - CHECKPOINT + 1  # with the load
    assert len(job.events("call", rank=victim, mode="replayed")) == replayed
    assert job.events("replay_done", rank=victim)[-1]["calls"] == replayed
