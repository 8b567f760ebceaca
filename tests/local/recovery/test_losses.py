"""Losses that a job must outlive."""

import os
import signal

import pytest
from support import procfs
from support.harness import poll_until

MIB = 1 << 20


def others(run, *gone):
    return [f"worker-{worker}" for worker in range(run.workers) if worker not in gone]


def choose(job, role):
    leader = job.leader()
    return {"leader": leader, "follower": (leader + 2) % job.workers}[role]


@pytest.mark.parametrize("workers", [2, 3, 4, 7, 10])
def test_the_leader_is_killed(training, workers):
    run = training(workers)
    job = run.start_held_at("transfer-4")
    leader, changes = job.leader(), len(job.events("leader_changed"))
    job.kill_workers(leader)
    job.wait_for("leader_changed", changes + 1)
    run.finish(restarted=[leader])


def test_rank_0_is_killed_and_every_survivor_logs_the_recovery(training):
    run = training(4)
    job = run.start_held_at("step-4")
    job.kill_workers(0)
    for pod in others(run, 0):
        job.wait_for("peer_lost", pod=pod, slot=0, peer="worker-0")
    run.finish(restarted=[0])
    event_log = ["ring_formed", "peer_lost", "ring_paused", "peer_admitted", "ring_resumed"]
    for pod in others(run, 0):
        told = [event["event"] for event in job.events(pod=pod) if event["event"] in event_log]
        assert sorted(told) == sorted(event_log)
        assert (told[0], told[-1]) == ("ring_formed", "ring_resumed")
        assert job.events("job_finished", pod=pod)


@pytest.mark.parametrize(
    ("workers", "victims"), [(3, [0, 1]), (4, [1, 3]), (7, [2, 3]), (10, [0, 1, 4, 5, 8])]
)
def test_several_workers_die_at_once(training, workers, victims):
    run = training(workers)
    job = run.start_held_at("transfer-4")
    job.kill_workers(*victims)
    run.finish(restarted=victims)
    assert {event["slot"] for event in job.events("peer_lost")} == set(victims)


def test_every_trainer_dies_at_once(training):
    run = training(4)
    job = run.start_held_at("transfer-4")
    for worker in range(4):
        run.kill_trainer(worker)
    run.finish(restarted=range(4))
    assert len(job.events("trainer_lost")) == 4
    assert len(job.events("worker_started")) == 4


def test_most_die_at_once_and_recovery_takes_few_epochs_and_writes(training):
    run = training(10, local=0)
    job = run.start_held_at("step-4")
    before = job.roster()
    victims = sorted({job.leader(), 1, 2, 3, 4, 5, 6, 7})
    job.kill_workers(*victims)
    run.advance_to("step-5")
    after = job.roster()
    assert 0 < int(after["epoch"]) - int(before["epoch"]) < len(victims)
    assert int(after["revision"]) - int(before["revision"]) <= 10
    run.finish(restarted=victims)


@pytest.mark.parametrize("role", ["leader", "follower"])
def test_a_silent_worker_is_evicted_and_all_learn_of_it(training, role):
    run = training(5)
    job = run.start_held_at("transfer-4", heartbeat_timeout="3s")
    victim = choose(job, role)
    silent = job.group(victim)
    job.signal_worker(victim, signal.SIGSTOP)
    run.finish(restarted=[victim])
    for pod in others(run, victim):
        assert job.events("peer_lost", pod=pod, slot=victim)[0]["cause"] in ("silent", "link")
    assert job.events("worker_silent", worker=victim)
    assert not procfs.is_alive(silent)


@pytest.mark.parametrize("role", ["leader", "follower"])
def test_an_evicted_worker_that_wakes_joins_as_a_newcomer(training, role):
    run = training(3)
    job = run.start_held_at("transfer-4", heartbeat_timeout="3s", restart_delay="1h")
    victim = choose(job, role)
    job.signal_worker(victim, signal.SIGSTOP)
    job.wait_for("peer_lost", slot=victim, cause="silent")
    job.signal_worker(victim, signal.SIGCONT)
    job.wait_for("evicted", pod=f"worker-{victim}")
    run.finish(restarted=[victim])
    assert job.lives(victim) == 1


@pytest.mark.parametrize("role", ["leader", "follower"])
def test_a_loss_before_the_first_ring(training, role):
    run = training(4)
    latecomer = run.gate(3, "init")
    job = run.start()
    latecomer.reached()
    for worker in range(3):
        job.wait_for("trainer_started", pod=f"worker-{worker}")
    leader = int(poll_until(lambda: job.status(0)["leader"], "a leader")[-1])
    victim = leader if role == "leader" else (leader + 1) % 3
    assert job.status(victim)["phase"] == "Forming"
    job.kill_workers(victim)
    job.wait_for("trainer_started", 2, pod=f"worker-{victim}")
    assert not job.events("ring_formed")
    run.finish(restarted=[victim])


def catch_donor(job, newcomer, donors):
    """Lets the newcomer's sidecar run in short bursts, until a donor has bulk data on its way to
    it. It is left stopped then. Gives None if the whole transfer slipped through."""
    sidecar, joined = job.group(newcomer), len(job.events("trainer_joined"))

    def sending():
        os.kill(sidecar, signal.SIGCONT)
        os.sched_yield()
        os.kill(sidecar, signal.SIGSTOP)
        busy = [one for one in donors if procfs.in_flight(job.group(one), sidecar) > 65536]
        return busy or len(job.events("trainer_joined")) > joined

    found = poll_until(sending, "the checkpoint to be sent")
    return None if found is True else found[0]


def test_the_donor_of_a_checkpoint_dies_halfway(training):
    run = training(4, shared=48 * MIB, large=16, steps=5)
    job = run.start_held_at("step-4", heartbeat_timeout="20s")
    for life in range(2, 12):
        start = run.gate(3, "init")
        job.kill_workers(3)
        start.reached()
        start.open()
        assert job.lives(3) == life
        donor = catch_donor(job, 3, donors=[0, 1, 2])
        if donor is not None:
            break
    assert donor is not None, "no transfer was caught"
    assert not job.events("trainer_joined", pid=run.trainers(3)[-1]["pid"])
    job.kill_workers(donor)
    os.kill(job.group(3), signal.SIGCONT)
    run.finish(restarted=[3, donor])
    assert job.events("trainer_loaded", pid=run.trainers(3)[-1]["pid"], step=3)
    assert job.events("peer_lost", slot=donor)


@pytest.mark.parametrize("point", ["step-7", "in-transfer-7", "finalize"])
def test_a_loss_at_the_very_end_while_the_others_run_on(training, point):
    run = training(3)
    gate = run.gate(1, point)
    job = run.start()
    gate.reached()
    gate.disarm()
    job.kill_workers(1)
    run.finish(restarted=[1])


@pytest.mark.parametrize("point", ["in-finalize", "end"])
def test_a_worker_lost_after_the_job_finished_is_not_run_again(training, point):
    run = training(3)
    gate = run.gate(1, point)
    job = run.start()
    gate.reached()
    job.wait_for("trainer_done", 2)
    job.kill_workers(1)
    run.finish()
    assert job.lives(1) == 1


def test_a_trainer_killed_before_it_saw_finalize_complete_does_not_spoil_the_job(training):
    run = training(3)
    gate = run.gate(1, "in-finalize")
    job = run.start()
    gate.reached()
    poll_until(lambda: job.status(1)["phase"] == "Finished", "the job to finish")
    run.kill_trainer(1)
    run.finish()
