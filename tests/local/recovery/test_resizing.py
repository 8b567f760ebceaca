"""Jobs that shrink and grow. trainer.c reports a set of ranks as the bits of a number."""

import re
import signal

import pytest
from support.controls import ENDLESS, wait_at
from support.harness import poll_until


def bits(*ranks):
    return sum(1 << rank for rank in ranks)


def wait_for_roll(job, *ranks, count=1):
    """Until worker 0 has made a call with just these ranks, for the `count`th time."""
    return job.wait_for("trainer_roll", count, pod="worker-0", present=bits(*ranks))


def finish(run, *ranks):
    """These ranks must end with one hash, and every average must be that of its contributors."""
    run.run_to_the_end()
    job = run.job
    assert not job.events("trainer_corrupt")
    assert not job.events("rolled_back")
    results = job.events("trainer_result")
    assert sorted(result["rank"] for result in results) == list(ranks)
    assert len({(result["hash"], result["steps"]) for result in results}) == 1
    for roll in job.events("trainer_roll"):
        assert roll["average"] == pytest.approx(roll["present"] / roll["present"].bit_count())


@pytest.mark.parametrize("victim", [0, 3])
def test_the_call_in_flight_is_finished_by_the_rest(training, victim):
    run = training(4, **ENDLESS | {"large": 250_001})
    rest = [rank for rank in range(4) if rank != victim]
    caught = [run.gate(rank, "in-roll-4") for rank in rest]
    blocker = run.gate(victim, "roll-4")
    job = run.start(min_workers=2, restart_delay="1h")
    wait_at([*caught, blocker])
    job.kill_workers(victim)
    run.release()
    for rank in rest:
        roll = job.wait_for("trainer_roll", 2, rank=rank)
        assert (roll["step"], roll["present"]) == (4, bits(*rest))
        assert roll["active"] == bits(0, 1, 2, 3), "active changed between checkpoints"
        assert roll["voice"] == (0 if victim == 3 else 3), "the wrong rank spoke for the root"
        assert job.wait_for("trainer_due", rank=rank)["step"] == 5
    shrunk = job.wait_for("ring_shrunk")
    assert (shrunk["active"], shrunk["workers"]) == (3, 4)
    states = ["dropped" if slot == victim else "active" for slot in range(4)]
    poll_until(lambda: [slot["state"] for slot in job.status()["slots"]] == states, "the status")
    finish(run, *rest)
    assert len(job.events("trainer_started")) == 4


def test_a_worker_that_is_back_within_shrink_after_keeps_the_hash(training):
    run = training(3, **ENDLESS)
    job = run.start_training(min_workers=1, shrink_after="1h")
    job.kill_workers(1)
    job.wait_for("peer_admitted", slot=1)
    run.finish(restarted=[1])
    assert not job.events("ring_shrunk")


def test_a_worker_with_a_notice_leaves_between_steps(training):
    run = training(3, **ENDLESS)
    job = run.start_training(min_workers=1, restart_delay="1h")
    job.give_notice(1)
    roll = wait_for_roll(job, 0, 2)
    assert roll["step"] == job.events("trainer_due", rank=1)[-1]["step"]
    assert roll["active"] == bits(0, 2)
    finish(run, 0, 2)
    assert job.events("peer_lost", slot=1, cause="preempted")


def test_a_job_starts_small_and_grows(training):
    run = training(3, **ENDLESS)
    late = run.gate(2, "init")
    job = run.start(min_workers=2, heartbeat_timeout="2s", rejoin_timeout="6s")
    assert wait_for_roll(job, 0, 1)["step"] == 0
    assert job.events("trainer_loaded", pod="worker-0", active=bits(0, 1))

    set_up = run.gate(2, "setup")
    late.open()
    set_up.reached()
    calls = job.status(0)["calls"]
    poll_until(lambda: job.status(0)["calls"] > calls, "the ring to train during the set-up")
    set_up.open()
    roll = wait_for_roll(job, 0, 1, 2)
    loaded = job.wait_for("trainer_loaded", rank=2)
    assert (loaded["step"], loaded["local"]) == (roll["step"], 0)
    assert loaded["active"] == roll["active"] == bits(0, 1, 2)
    finish(run, 0, 1, 2)
    assert job.events("ring_grew", active=3, workers=3)
    assert len(job.events("trainer_started")) == 3


def test_a_job_falls_below_its_minimum_waits_and_refills(training):
    run = training(4, **ENDLESS)
    job = run.start_training(min_workers=2)
    returns = {worker: run.gate(worker, "init") for worker in (1, 2, 3)}
    job.kill_workers(2, 3)
    wait_for_roll(job, 0, 1)
    job.kill_workers(1)
    job.wait_for("peer_lost", pod="worker-0", slot=1)
    wait_at(returns.values())
    poll_until(lambda: job.status(0)["phase"] == "Paused", "the pause")

    returns[1].open()
    job.wait_for("trainer_loaded", 2, pod="worker-1")
    calls = job.status(0)["calls"]
    poll_until(lambda: job.status(0)["calls"] > calls, "two workers to train")
    run.release()
    wait_for_roll(job, 0, 1, 2, 3, count=2)
    finish(run, 0, 1, 2, 3)
    assert min(roll["present"].bit_count() for roll in job.events("trainer_roll")) == 2
    assert len(run.trainers(0)) == 1


def test_a_job_that_stays_below_its_minimum_fails(training):
    run = training(3, **ENDLESS)
    job = run.start_training(min_workers=2, restart_delay="1h", rejoin_timeout="6s")
    job.kill_workers(1, 2)
    assert re.search(r"rejoin-timeout.*slot [12]", job.failure())


def test_a_trainer_replays_across_a_shrink(training):
    run = training(3, **ENDLESS)
    job = run.start_held_at("roll-4", min_workers=2, restart_delay="1h")
    due = run.gate(1, "due")
    job.kill_workers(2)
    run.release(but=due)
    wait_at([due])
    run.kill_trainer(1)
    job.wait_for("replay_done", pod="worker-1")
    finish(run, 0, 1)
    for life in run.trainers(1):
        rolls = job.events("trainer_roll", pid=life["pid"])
        assert [(roll["step"], roll["present"]) for roll in rolls] == [
            (0, bits(0, 1, 2)),
            (4, bits(0, 1)),
        ]


def test_a_silent_worker_is_dropped_and_its_replacement_grows_the_ring(training):
    run = training(3, **ENDLESS)
    job = run.start_training(min_workers=2, heartbeat_timeout="2s", restart_delay="500ms")
    back = run.gate(2, "init")
    job.signal_worker(2, signal.SIGSTOP)
    wait_for_roll(job, 0, 1)
    back.open()
    wait_for_roll(job, 0, 1, 2, count=2)
    finish(run, 0, 1, 2)
    assert job.events("worker_silent", worker=2)
