"""Notices, and the spares that take over."""

import os
import signal

import pytest
from support import procfs
from support.controls import ENDLESS, check_no_step_repeated, wait_at
from support.harness import PATIENCE, poll_until, reknit

MIB = 1 << 20


def check_handed_over(job, slots):
    """Gives each slot's heir."""
    heirs = {}
    for slot in slots:
        check_no_step_repeated(job, slot)
        heir = job.events("trainer_loaded", rank=slot)[-1]
        told = {(e["from"], e["to"], e["step"]) for e in job.events("handed_over", slot=slot)}
        assert told == {(f"worker-{slot}", heir["pod"], heir["step"])}
        heirs[slot] = heir
    assert len(job.events("trainer_loaded")) == job.workers + len(slots)
    assert not job.events("trainer_lost")
    assert not job.events("rolled_back")
    return heirs


def start_led_from_the_ring(training, workers, arguments=ENDLESS, **flags):
    """With one spare. Which sidecar leads is chance, so it may take a few tries."""
    for _ in range(20):
        run = training(workers, **arguments)
        job = run.start_training(spares=1, **flags)
        if job.leader() < workers:
            return run
        job.close()
    raise AssertionError("the spare always leads")


def preempt(job, *workers):
    """Returns once they have ended."""
    job.give_notice(*workers)
    for worker in workers:
        job.wait_for("worker_ended", worker=worker)


@pytest.mark.parametrize(("workers", "role"), [(1, "leader"), (3, "leader"), (4, "follower")])
def test_a_hand_over_repeats_no_step(training, workers, role):
    run = start_led_from_the_ring(training, workers, restart_delay="1h")
    job = run.job
    doomed = (job.leader() + (role == "follower")) % workers
    preempt(job, doomed)
    run.finish()
    check_handed_over(job, [doomed])
    (notice,) = job.events("preemption_notice", pod=f"worker-{doomed}")
    assert (notice["source"], notice["slot"]) == ("sigterm", doomed)
    assert 0 < notice["deadline_ms"] <= 30_000
    assert job.events("worker_ended", worker=doomed, code=75)
    assert not job.events("peer_lost")
    assert job.wait_for("job_finished")["recoveries"] == 0


def test_a_spare_that_leads_takes_over(event_log, make_pods):
    pods = make_pods(2, **ENDLESS)
    late = pods.controls.gate(2, "init")
    spare = pods.start(2)
    event_log.wait_for("leader_changed", leader="worker-2")
    _, doomed = pods.start_training(2)
    late.open()
    spare.wait_as_spare()
    doomed.sidecar.terminate()
    assert doomed.sidecar.wait(PATIENCE) == 0
    assert doomed.launcher.wait(PATIENCE) == 75
    pods.finish()
    check_no_step_repeated(event_log, 1)


def test_two_hand_over_at_once(training):
    run = training(3, **ENDLESS)
    job = run.start_training(spares=2, restart_delay="1h")
    preempt(job, 0, 1)
    run.finish()
    assert {heir["pod"] for heir in check_handed_over(job, [0, 1]).values()} == {
        "worker-3",
        "worker-4",
    }


def test_every_worker_hands_over_at_once(training):
    run = training(2, **ENDLESS)
    job = run.start_training(spares=2, restart_delay="1h")
    preempt(job, 0, 1)
    run.finish()
    check_handed_over(job, [0, 1])


def test_a_local_part_with_no_replica_is_handed_over(training):
    run = training(3, **ENDLESS, local=8 * MIB, shared=16 * MIB)
    job = run.start_training(spares=1, restart_delay="1h", replicas=0)
    preempt(job, 1)
    run.finish()
    assert check_handed_over(job, [1])[1]["local"] == 8 * MIB


def test_a_preempted_worker_returns_as_the_next_spare(training):
    run = training(2, **ENDLESS)
    job = run.start_training(spares=1)
    for turn in range(4):
        holder = int(job.events("trainer_loaded", rank=1)[-1]["pod"].removeprefix("worker-"))
        lives = job.lives(holder)
        job.give_notice(holder)
        job.wait_for("worker_started", lives + 1, worker=holder)
        job.wait_for("trainer_loaded", turn + 2, rank=1)
        job.wait_for_spares(holder)
        check_no_step_repeated(job, 1)
    run.check_result()
    assert len(run.trainers(0)) == 1
    assert len(job.events("handed_over", pod="worker-0")) == 4
    assert {event["delay_ms"] for event in job.events("worker_ended")} == {0}


def test_a_spare_with_a_notice_just_goes(training):
    run = training(2, **ENDLESS)
    job = run.start_training(spares=1, restart_delay="1h")
    preempt(job, 2)
    run.finish()
    assert not job.events("ring_paused")


@pytest.mark.parametrize("role", ["leader", "follower"])
def test_with_no_spare_a_worker_leaves_at_a_checkpoint(training, role):
    run = training(3, **ENDLESS)
    job = run.start_training()
    doomed = (job.leader() + (role == "follower")) % 3
    preempt(job, doomed)
    run.finish(restarted=[doomed])
    assert {event["cause"] for event in job.events("peer_lost", slot=doomed)} == {"preempted"}
    left_at = job.events("trainer_due", pid=run.trainers(doomed)[0]["pid"])[-1]["step"]
    assert job.events("trainer_loaded", rank=doomed)[-1]["step"] == left_at
    assert not job.events("handed_over")


def test_a_kill_with_a_spare_waiting(training):
    run = training(3, **ENDLESS | {"every": 7})
    job = run.start_training(spares=1, restart_delay="1h")
    job.kill_workers(1)
    job.wait_for("trainer_loaded", pod="worker-3", rank=1)
    run.finish()
    assert job.events("peer_lost", slot=1)
    assert not job.events("preemption_notice")


def cast_understudy(training, restart_delay="1h"):
    """Worker 3 is held in its set-up, as the understudy of worker 1."""
    flags = {"restart_delay": restart_delay, "heartbeat_timeout": "20s"}
    run = start_led_from_the_ring(training, 3, ENDLESS | {"local": MIB}, **flags)
    set_up = run.gate(3, "setup")
    run.job.give_notice(1)
    wait_at([set_up])
    return run, set_up


def catch_halfway(training, moment, **flags):
    """At "checkpoint", worker 0 has yet to make the one that is due. At "swap", the roster has
    changed, but the heir's sidecar is stopped and has nothing yet."""
    run, set_up = cast_understudy(training, **flags)
    if moment != "set-up":
        due = run.gate(0, "due")
        set_up.open()
        wait_at([due])
    if moment == "swap":
        procfs.stop(run.job.group(3))
        due.open()
        run.job.wait_for("handed_over", slot=1)
    assert len(run.job.events("trainer_loaded")) == 3
    return run


def test_status_shows_a_hand_over_under_way(training):
    run, set_up = cast_understudy(training)
    job = run.job
    job.wait_for("peer_preparing", pod="worker-0", slot=1, peer="worker-3")
    assert {"role": "understudy", "slot": 1}.items() <= job.status(3).items()
    poll_until(lambda: job.status(1)["slots"][1]["understudy"], "worker-1 to learn of it")
    assert [slot["understudy"] for slot in job.status(1)["slots"]] == ["", "worker-3", ""]
    table = reknit("status", "--dir", job.directory / "worker-1").stdout.splitlines()
    assert "Notice:      sigterm" in table
    assert table[-2].split() == ["1", "worker-1", "node-1", "127.0.0.1", "active", "worker-3"]
    set_up.open()
    job.wait_for("worker_ended", worker=1)
    run.finish()


def test_a_newcomer_is_not_ready_until_it_holds_the_state(training):
    run, set_up = cast_understudy(training)

    def is_ready(worker):
        directory = run.job.directory / f"worker-{worker}"
        return reknit("ready", "--caught-up", "--dir", directory).returncode == 0

    poll_until(lambda: run.job.status(3)["role"] == "understudy", "worker-3 to get a slot")
    poll_until(lambda: is_ready(0), "a worker that trains to be ready")
    assert not is_ready(3)
    set_up.open()
    run.job.wait_for("worker_ended", worker=1)
    poll_until(lambda: is_ready(3), "the newcomer to be ready")
    run.finish()


@pytest.mark.parametrize("moment", ["set-up", "checkpoint", "swap"])
def test_the_doomed_worker_is_killed_halfway(training, moment):
    run = catch_halfway(training, moment)
    job = run.job
    job.kill_workers(1)
    os.kill(job.group(3), signal.SIGCONT)
    if moment != "swap":
        job.wait_for("peer_lost", slot=1)
    run.finish()
    assert job.events("trainer_result", pod="worker-3", rank=1)
    assert len(run.trainers(3)) == 1


@pytest.mark.parametrize("moment", ["set-up", "checkpoint", "swap"])
def test_the_understudy_is_killed_halfway(training, moment):
    run = catch_halfway(training, moment, restart_delay="0s")
    job = run.job
    job.kill_workers(3)
    run.release()
    job.wait_for("worker_ended", worker=1)
    job.wait_for("trainer_loaded", 2, rank=1)
    run.check_result()
    assert len(run.trainers(0)) == len(run.trainers(2)) == 1
    assert not job.events("rolled_back")


def test_a_bystander_is_killed_halfway(training):
    run = catch_halfway(training, "checkpoint", restart_delay="0s")
    job = run.job
    job.kill_workers(0)
    job.wait_for("worker_ended", worker=1)
    run.check_result()
    assert job.events("peer_lost", slot=0)
    assert len(run.trainers(2)) == 1


def test_the_job_finishes_before_the_hand_over(training):
    run, set_up = cast_understudy(training)
    run.controls.stop(3)
    run.job.wait_for("job_finished")
    set_up.open()
    run.finish()
    assert not run.job.events("handed_over")
    assert not run.job.events("trainer_loaded", pod="worker-3")


def test_an_understudy_whose_set_up_differs_does_not_fail_the_job(training):
    run = training(2, **ENDLESS)
    job = run.start_training(spares=1)
    different = run.tell(2, "change-setup")
    job.give_notice(1)
    job.wait_for("trainer_error", pod="worker-2")
    different.unlink()
    job.wait_for("trainer_loaded", 2, rank=1)
    run.check_result()
    assert "allgather" in next(line for line in job.lines if line.startswith("worker-2: "))
    assert len(run.trainers(0)) == 1


def test_a_rollback_in_the_middle_of_a_hand_over(training):
    run, set_up = cast_understudy(training)
    job = run.job
    once = run.tell(0, "change-replayed-call")
    run.kill_trainer(0)
    job.wait_for("rolled_back")
    once.unlink()
    set_up.open()
    job.wait_for("worker_ended", worker=1)
    run.check_result()
    assert job.events("trainer_result", pod="worker-3", rank=1)


def test_the_doomed_trainer_crashes_halfway(training):
    run, set_up = cast_understudy(training)
    run.kill_trainer(1)
    run.job.wait_for("worker_ended", worker=1, code=75)
    set_up.open()
    run.finish()
    assert run.job.events("trainer_result", pod="worker-3", rank=1)


@pytest.mark.parametrize("point", ["init", "setup"])
def test_a_notice_before_training_begins(training, point):
    run = training(3, **ENDLESS)
    job = run.start_held_at(point)
    job.give_notice(1)
    job.wait_for("preemption_notice" if point == "setup" else "worker_ended")
    run.release()
    job.wait_for("trainer_started", 2, pod="worker-1")
    run.finish(restarted=[1])


def test_a_paused_ring_saves_its_checkpoint_when_notices_come(training, tmp_path):
    run = training(3, steps=12)
    job = run.start_held_at("step-4", checkpoint_dir=tmp_path / "saved")
    job.wait_for("checkpoint_saved", step=3)
    run.advance_to("step-10")
    absent = run.gate(2, "init")
    job.kill_workers(2)
    absent.reached()
    job.wait_for("ring_paused")
    job.give_notice(0, 1)
    job.wait_for("checkpoint_saved", step=9)
    job.kill_workers(0, 1)
    run.finish(restarted=range(3))
    assert job.events("rolled_back", step=9, **{"from": "disk"})


def test_a_worker_whose_trainer_is_down_passes_the_only_copy_to_a_spare(training):
    run = training(1)
    late = run.gate(1, "init")
    job = run.start_held_at("step-4", spares=1, restart_delay="1h")
    late.open()
    job.wait_for_spares(1)
    down = run.gate(0, "init")
    run.kill_trainer(0)
    down.reached()
    job.give_notice(0)
    job.wait_for("peer_lost", slot=0, cause="pod_ending")
    job.wait_for("trainer_loaded", pod="worker-1", step=3)
    run.check_result()


def test_a_hand_over_interrupts_the_ring_once(training):
    run = training(3, **ENDLESS)
    job = run.start_training(spares=1)
    for count, worker in enumerate((1, 2), 1):
        job.give_notice(worker)
        job.wait_for("worker_ended", count)
        job.wait_for("worker_started", 2, worker=worker)
        job.wait_for_spares(worker)
        assert job.roster()["epoch"] == 1 + count
    run.check_result()
    for event in ("peer_preparing", "handed_over", "ring_paused", "ring_resumed"):
        assert len(job.events(event, pod="worker-0")) == 2
