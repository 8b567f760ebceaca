"""The order of NCCL's sums, from one communicator to the next."""

import datetime
import json
import re
import statistics
import time

import pytest
from faults import freeze_in_nccl, kill
from libraries import REAL

COUNTS = [1_000, 300_000, 25 * 2**20 // 4] if REAL else [1_000]
NCCL_LOG = {
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT",
    "NCCL_DEBUG_TIMESTAMP_LEVELS": "ALL",
    "NCCL_DEBUG_TIMESTAMP_FORMAT": "%s.%3f ",
}


def gates(step):
    return [f"worker-{worker}.step-{step}" for worker in range(3)]


def rebuild(bench, times, before_each=lambda: None, env=None):
    """Kills one of three trainers in each step's allreduce. Gives the job, and when it killed."""
    for step in range(1, times + 1):
        bench.set(*gates(step))
    env = {"STEPS": str(times + 1), "COUNTS": json.dumps(COUNTS), **(env or {})}
    job, killed_at = bench.start("same_sums", 3, env), []
    for step in range(1, times + 1):
        job.wait_for("trainer_held", 3, point=f"step-{step}")
        before_each()
        freeze_in_nccl(bench, job, gates(step), step % 3, range(3))
        killed_at.append(time.time())
        kill(job, step % 3, "trainer")
    job.finish()
    assert len(job.events("nccl_ready", slot=0)) == times + 1
    assert len(job.events("trainer_started")) == 3 + times
    return job, killed_at


def hashes(job):
    return {seen["hash"] for seen in job.events("trainer_saw")}


def spread(seconds):
    return f"median {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s"


def durations(directory, what):
    """From NCCL's own log, which has a line at the start and one at the end."""
    for log in directory.glob("nccl-*.log"):
        text = log.read_text()
        starts, ends = (
            re.findall(rf"(\d{{10}}\.\d+) .* - {what} {word}", text)
            for word in ("START", "COMPLETE")
        )
        yield from (float(end) - float(start) for start, end in zip(starts, ends, strict=False))


@pytest.mark.parametrize("times", [1, pytest.param(20, marks=pytest.mark.thorough)])
def test_new_communicators_give_the_same_bits(bench, times, record_property):
    bench.set("order.1")
    log = {**NCCL_LOG, "NCCL_DEBUG_FILE": str(bench.directory / "nccl-%p.log")}
    job, killed_at = rebuild(bench, times, env=log)
    assert len(hashes(job)) == 1 and not job.events("nccl_order_changed")
    ready = [event["time"].replace("Z", "+00:00") for event in job.events("nccl_ready", slot=0)]
    ready_at = [datetime.datetime.fromisoformat(text).timestamp() for text in ready[1:]]
    pauses = [end - start for start, end in zip(killed_at, ready_at, strict=True)]
    record_property("from a kill to the next result", spread(pauses))
    for what in ("Abort", "Init"):
        if seconds := list(durations(bench.directory, what)):
            record_property(what, spread(seconds))


@pytest.mark.doubles
def test_another_order_is_reported(bench):
    bench.set("order.1")
    job, _ = rebuild(bench, 1, before_each=lambda: bench.set("order.0"))
    assert len(hashes(job)) == 2
    assert sorted(event["slot"] for event in job.events("nccl_order_changed")) == [0, 2]


@pytest.mark.doubles
def test_a_communicator_that_adds_wrongly_is_never_used(bench):
    bench.set("1.miscounts")
    job = bench.start("train", 3)
    assert "on rank 1, a new communicator added a test pattern up to" in job.failure()
    assert not job.events("double_began")
    blamed = re.findall(r"it failed on rank (\d)", job.output)
    assert set(blamed) == {"1"}, "a rank took the rubbish of an abort for a failure of its own"
