"""Addressed calls, groups and relays from Python. Most assertions are in addressed_trainers.py."""

import re
import sys
from pathlib import Path

import pytest
from test_python_api import ENVIRONMENT

TRAINERS = Path(__file__).with_name("addressed_trainers.py")


@pytest.fixture
def start(start_job):
    return lambda workers, *words, **flags: start_job(
        workers, [sys.executable, TRAINERS, *words], env=ENVIRONMENT, **flags
    )


def check_passed(job, ranks, crashes=0):
    """A failed assertion is a crash, which the job would otherwise survive."""
    job.finish()
    assert "Traceback" not in job.output
    assert (len(job.events("passed")), len(job.events("trainer_lost"))) == (ranks, crashes)


@pytest.mark.parametrize(("workers", "processes"), [(1, 1), (3, 1), (5, 1), (2, 2)])
def test_every_call_gives_the_serial_result_live_and_on_replay(start, tmp_path, workers, processes):
    job = start(workers, "every_call", processes, tmp_path / "crashed", processes=processes)
    check_passed(job, workers * processes, crashes=1)


def test_bad_arguments_are_refused(start):
    check_passed(start(2, "misuse"), 2)


def test_an_elastic_job_refuses_them_all(start):
    job = start(2, "elastic", min_workers=1, shrink_after="1h")
    check_passed(job, 2)


def test_a_lost_pod_takes_all_its_ranks_out_of_an_elastic_job(start):
    job = start(3, "shrinks", 0, processes=2, min_workers=2, restart_delay="1h")
    job.wait_for("whole", 6)
    job.kill_workers(job.wait_for("whole", rank=0)["worker"])
    job.finish()
    assert len(job.events("passed")) == 4 and "Traceback" not in job.output


@pytest.mark.parametrize(
    ("way", "where", "texts"),
    [
        (way, where, [])
        for way in "root kind blocks name size unsent unreceived skipped circle scatter".split()
        for where in ("world", "group")
    ],
)
def test_calls_that_disagree_raise_on_every_rank(start, way, where, texts):
    job = start(3, "disagrees", way, where)
    assert job.wait() == (0 if way == "scatter" else 70)
    assert sorted(event["rank"] for event in job.events("mismatch")) == [0, 1, 2]
    print("TEXT", way, where, {e["text"] for e in job.events("mismatch")})
    for event in job.events("mismatch"):
        assert all(re.search(text, event["text"]) for text in texts), event["text"]
