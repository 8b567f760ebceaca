"""Faults for jobs of device_trainers.py."""

import os
import signal
import time
from pathlib import Path

from support.harness import poll_until


def trainer_of(job, worker):
    job.wait_for("trainer_started", pod=f"worker-{worker}")
    return job.events("trainer_started", pod=f"worker-{worker}")[-1]["pid"]


def kill(job, worker, lost):
    if lost == "trainer":
        os.kill(trainer_of(job, worker), signal.SIGKILL)
    elif lost == "silent":
        job.signal_worker(worker, signal.SIGSTOP)
    else:
        job.kill_workers(worker)


def freeze(pid):
    """Each thread runs on for a moment after the signal."""
    os.kill(pid, signal.SIGSTOP)
    threads = list(Path(f"/proc/{pid}/task").glob("*/status"))
    poll_until(lambda: all("T (stopped)" in thread.read_text() for thread in threads), "a stop")


def let_frames_pass():
    """No event tells of a frame. A test must not fail if this is too short."""
    time.sleep(0.3)


def kill_when_one_has_finished(bench, job, gates, lost):
    """Of three ranks on the doubles, rank 0 finishes a call, rank 1 is lost, and rank 2 hangs.
    It leaves "1.after", "2.after" and rank 1's gate set."""
    finished = len(job.events("double_finished", rank=0))
    bench.set("1.after", "2.after")
    bench.clear(*gates)
    job.wait_for("double_held", 2)
    job.wait_for("double_finished", finished + 1, rank=0)
    bench.set(gates[1])
    kill(job, 1, lost)
    job.wait_for("double_cut_short", rank=2)


def freeze_in_nccl(bench, job, gates, victim, members):
    """The others then hang in NCCL, on real hardware too, as the victim never launches its part."""
    bench.clear(gates[victim])
    poll_until(lambda: job.status(victim)["running"], "the victim's call")
    freeze(trainer_of(job, victim))
    bench.clear(*(gate for gate in gates if gate != gates[victim]))
    for worker in members:
        poll_until(lambda worker=worker: job.status(worker)["in_nccl"], "NCCL's call")
