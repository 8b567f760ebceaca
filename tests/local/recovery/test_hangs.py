"""Trainers that keep the others waiting."""

import os
import signal
from datetime import datetime

from support import procfs
from support.harness import poll_until

BRISK = {"heartbeat_timeout": "2s", "stall_timeout": "2s"}


def hang_at(run, worker, point, **flags):
    gate = run.gate(worker, point)
    run.start(**BRISK | flags)
    return gate, gate.reached()["pid"]


def test_a_hung_trainer_is_named_and_restarted(training):
    run = training(3)
    gate, trainer = hang_at(run, 1, "step-4")
    gate.disarm()
    os.kill(trainer, signal.SIGSTOP)
    run.job.wait_for("trainer_hung", rank=1)
    run.finish(restarted=[1])
    assert run.job.events("stalled", ranks="1")
    assert not procfs.is_alive(trainer)
    assert not run.job.events("ring_paused")


def test_the_time_doubles_so_that_slow_work_gets_through(training):
    run = training(2)
    hang_at(run, 1, "step-4")
    job = run.job
    first, second = (
        datetime.fromisoformat(job.wait_for("trainer_hung", n)["time"]) for n in (1, 2)
    )
    assert (second - first).total_seconds() > 3.9
    job.wait_for("trainer_held", 3)
    run.finish(restarted=[1])
    assert len(run.trainers(1)) == 3


def test_a_trainer_that_replays_is_waited_for_and_the_roster_shows_it(training):
    run = training(2)
    job = run.start_held_at("step-5", heartbeat_timeout="1s", stall_timeout="2s")
    replaying = run.gate(1, "step-4")
    run.kill_trainer(1)
    replaying.reached()
    run.release(but=replaying)
    poll_until(lambda: job.roster().get("stalled") == "1", "the stall to reach the roster")
    poll_until(lambda: job.status()["stalled"] == "1", "the stall to show in the status")
    run.finish(restarted=[1])
    assert not job.events("trainer_hung")


def test_only_the_hung_processes_of_a_pod_are_named_and_restarted(training):
    run = training(2)
    gates = [run.gate(f"{worker}.0", "step-4") for worker in range(2)]
    job = run.start(processes=2, **BRISK)
    for gate in gates:
        gate.reached()
        gate.disarm()
    job.finish()
    assert {event["ranks"] for event in job.events("stalled")} == {"0,2"}
    assert sorted(event["rank"] for event in job.events("trainer_hung")) == [0, 2]
    assert len(job.events("trainer_started")) == 6
    assert len({event["hash"] for event in job.events("trainer_result")}) == 1


def test_a_spare_takes_the_slot_of_a_trainer_that_does_not_come_back(training):
    run = training(2)
    late = run.gate(2, "init")
    job = run.start_held_at("step-4", spares=1, **BRISK)
    late.open()
    job.wait_for_spares(2)
    stuck = run.gate(1, "init")
    run.kill_trainer(1)
    run.release(but=stuck)
    job.wait_for("peer_lost", slot=1, cause="crashed")
    run.check_result()
    assert job.events("trainer_result", rank=1, pod="worker-2")
