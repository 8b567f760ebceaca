"""A crashed trainer's restart in place: warm, from its template, against cold."""

import os
import signal
import statistics
import time

from launch import HERE, PYTHON, reknit_job, scratch
from report import Section, Target, table
from support import procfs
from support.harness import poll_until

SCRIPTS = {"DDP loop": "restart_ddp.py", "Trainer": "restart_hf.py"}


def strike(job, trainer, start):
    """Returns the next trainer, with the seconds until it has joined and has made a step."""
    template = procfs.template_of(trainer)
    if start == "cold":
        os.kill(template, signal.SIGKILL)
        poll_until(lambda: not procfs.is_alive(template), "the template's end")
    joins, restarts = len(job.events("joined")), len(job.events("trainer_restarted"))
    killed_at = time.monotonic()
    os.kill(trainer, signal.SIGKILL)
    joined = job.wait_for("joined", joins + 1)
    stepped = job.wait_for("step", pid=joined["pid"])
    assert job.wait_for("trainer_restarted", restarts + 1)["start"] == start
    job.wait_for("step", 5, pid=joined["pid"])
    return joined["pid"], (joined["at"] - killed_at, stepped["at"] - killed_at)


def measure(script, rounds):
    times = {"warm": [], "cold": []}
    with scratch() as folder, reknit_job(2, [PYTHON, HERE / script, folder]) as job:
        trainer = job.wait_for("joined", rank=1)["pid"]
        job.wait_for("step", 5, pid=trainer)
        procfs.await_lazy_imports(trainer)
        for start, found in times.items():
            for _ in range(rounds):
                trainer, seconds = strike(job, trainer, start)
                found.append(seconds)
        assert not job.events("rolled_back")
    return times


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def run(options):
    rows, figures = [], {}
    for name, script in SCRIPTS.items():
        times = measure(script, 1 if options.quick else 3)
        steps = {start: statistics.median(s for _, s in found) for start, found in times.items()}
        for start, found in times.items():
            columns = map(spread, zip(*found, strict=True))
            rows.append([name, start, *columns, steps[start] / steps["cold"]])
        figures[name] = steps["warm"]
    head = ["Script", "Restart", "Joined, s", "First step, s", "First step, over cold"]
    target = Target("Seconds from a crash to the first step", "under", 1, figures)
    return Section([table(head, rows)], [target])
