"""Addressed calls, groups and relays from Python. Most assertions are in addressed_trainers.py."""

import sys

import pytest
from support.harness import ENVIRONMENT, TRAINERS_DIR, assert_passed

TRAINERS = TRAINERS_DIR / "python/addressed_trainers.py"


@pytest.fixture
def start(start_job):
    return lambda workers, *words, **flags: start_job(
        workers, [sys.executable, TRAINERS, *words], env=ENVIRONMENT, **flags
    )


@pytest.mark.parametrize(("workers", "processes"), [(1, 1), (3, 1), (5, 1), (2, 2)])
def test_every_call_gives_the_serial_result_live_and_on_replay(start, tmp_path, workers, processes):
    job = start(workers, "every_call", processes, tmp_path / "crashed", processes=processes)
    assert_passed(job, workers * processes, crashes=1)


def test_a_successor_may_send_something_else_in_setup(start, tmp_path):
    assert_passed(start(2, "differs_in_setup", tmp_path / "crashed"), 2, crashes=1)


def test_bad_arguments_are_refused(start):
    assert_passed(start(2, "misuse"), 2)


def test_only_the_worlds_collectives_make_a_checkpoint_due(start):
    assert_passed(start(2, "checkpoint_due", memory="96Mi"), 2)


@pytest.mark.parametrize("trainer", ["runs_ahead", "relays_ahead"])
def test_a_sender_that_runs_ahead_waits_for_room(start, tmp_path, trainer):
    assert_passed(start(2, trainer, tmp_path / "held", memory="64Mi", heartbeat_timeout="1m"), 2)


def test_ranks_that_both_write_to_a_relay_first_do_not_wait_for_good(start):
    assert_passed(start(2, "writes_before_reading", memory="64Mi", heartbeat_timeout="1s"), 2)


def test_a_replay_that_gives_a_group_another_sum_rolls_back(start, tmp_path):
    job = start(2, "drifts", tmp_path / "lost")
    assert_passed(job, 2)
    assert job.events("rolled_back", step=1)


def test_a_relay_that_overflows_the_journal_costs_a_rollback(start, tmp_path):
    job = start(2, "relays_too_much", tmp_path / "crashed", memory="64Mi")
    assert_passed(job, 2, crashes=1)
    assert job.events("unprotected") and job.events("rolled_back")


def test_a_long_wait_for_a_message_is_reported(start):
    job = start(2, "waits_for_good", heartbeat_timeout="500ms")
    assert "recv(float32[4], source=1)" in job.wait_for("stalled", ranks="1")["message"]
    assert not job.events("job_failed")


def test_an_elastic_job_refuses_them_all(start):
    job = start(2, "elastic", min_workers=1, shrink_after="1h")
    assert_passed(job, 2)


def test_a_lost_pod_takes_all_its_ranks_out_of_an_elastic_job(start):
    job = start(3, "shrinks", 0, processes=2, min_workers=2, restart_delay="1h")
    job.wait_for("whole", 6)
    job.kill_workers(job.wait_for("whole", rank=0)["worker"])
    assert_passed(job, 4, crashes=None)


@pytest.mark.parametrize(
    ("way", "where", "texts"),
    [
        ("root", "world", ["root=0", "rank 1 called gather(float32[*, 1], root=1)"]),
        ("root", "group", ["root=0", "rank 1 called gather(float32[*, 1], root=1)"]),
        ("kind", "group", ["reduce_scatter(", "rank 1 called alltoall("]),
        ("name", "group", ['name="odd"', 'name="even"']),
        ("blocks", "world", ["the blocks of reduce_scatter("]),
        ("size", "world", ["send(float32[4], to=1)", "recv(float32[5], source=0)"]),
        ("unsent", "world", ["rank 1 called recv(", "rank 0 called allreduce("]),
        ("unsent", "group", ["rank 1 called recv(", "rank 0 called allreduce("]),
        ("unreceived", "world", ["received", "from rank 1 to rank 0"]),
        ("skipped", "group", ["allreduce(", "rank 1 called checkpoint("]),
        ("circle", "world", ["recv(float32[4], source=2)", "in a circle"]),
        ("scatter", "world", ["scatter(root=0)", "rank 1 called scatter(root=1)"]),
    ],
)
def test_calls_that_disagree_raise_on_every_rank(start, way, where, texts):
    job = start(3, "disagrees", way, where)
    job.wait_for("mismatch", 3)
    assert sorted(event["rank"] for event in job.events("mismatch")) == [0, 1, 2]
    for event in job.events("mismatch"):
        assert all(text in event["text"] for text in texts), event["text"]
    if way != "scatter":
        job.wait_for("job_failed")
