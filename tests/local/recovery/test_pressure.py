"""Jobs with the least memory, of which 31 MiB are the journal's. See pressure_trainers.py."""

import sys

import pytest
from support import procfs
from support.harness import ENVIRONMENT, TRAINERS_DIR, assert_passed, poll_until

TRAINERS = TRAINERS_DIR / "python/pressure_trainers.py"


@pytest.fixture
def start(start_job, tmp_path):
    def start(workers, name, *words, **flags):
        command = [sys.executable, TRAINERS, name, tmp_path, *words]
        return start_job(workers, command, env=ENVIRONMENT, memory="64Mi", **flags)

    return start


def assert_survived(job, ranks, rolled_back=False):
    assert_passed(job, ranks, crashes=None)
    assert bool(job.events("rolled_back")) == rolled_back


def test_a_crash_with_a_full_journal_does_not_fail_the_call_in_flight(start):
    assert_survived(start(2, "dies_in_a_call"), 2, rolled_back=True)


def test_a_rank_is_not_held_back_for_what_its_neighbour_sent(start):
    assert_survived(start(1, "neighbours_swap", processes=2, heartbeat_timeout="10m"), 2)


def test_a_receiver_that_falls_too_far_behind_costs_a_rollback(start):
    assert_survived(start(2, "outruns", "once", heartbeat_timeout="1s"), 2, rolled_back=True)


def test_a_receiver_that_is_always_too_far_behind_fails_the_job(start):
    job = start(2, "outruns", "always", heartbeat_timeout="1s")
    assert "rank 0 is out of memory" in job.failure()
    assert {event["generation"] for event in job.events("rolled_back")} == {1}


def test_a_result_is_not_delivered_from_memory_that_a_rollback_has_freed(start, tmp_path):
    job = start(2, "waits_through_a_rollback")
    job.wait_for("rolled_back", pod="worker-0")
    poll_until(lambda: not job.status(0)["trainer"], "rank 0 to be sent back")
    (tmp_path / "rolled_back").touch()
    assert_survived(job, 2, rolled_back=True)
    assert len(job.events("result", rank=0)) == 1


def test_a_burst_of_calls_behind_a_slow_rank_leaves_room_for_their_results(start, tmp_path):
    job = start(2, "bursts")
    job.wait_for("started", number=2)
    trainer = job.events("started")[0]["pid"]
    poll_until(lambda: procfs.stat(trainer)[0] == "S", "rank 0 to wait for room")
    assert not job.events("started", number=9)
    (tmp_path / "go").touch()
    assert_survived(job, 2)
    assert not job.events("out_of_memory"), "a call that only had to wait was logged as an error"
