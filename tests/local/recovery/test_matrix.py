"""One loss, at each delicate moment, in worlds of several sizes."""

import os
import signal

import pytest
from support import procfs
from support.harness import poll_until

# For each moment: the gate before a call, and the gate after it was started but not awaited.
CALLS = {
    "setup": ("setup", "in-setup"),
    "transfer": ("transfer-4", "in-transfer-4"),
    "checkpoint": ("checkpoint-6", "in-checkpoint-6"),
    "finalize": ("finalize", "in-finalize"),
}

each_world = pytest.mark.parametrize("workers", [1, 2, 3, 4, 7, 10])
each_loss = pytest.mark.parametrize("lost", ["trainer", "worker"])


def wait_until_noticed(run, victim, lost):
    if lost == "trainer":
        run.job.wait_for("trainer_lost", pod=f"worker-{victim}")
    elif run.workers > 1:
        run.job.wait_for("peer_lost", slot=victim)


def check_ending(run, victim, lost):
    job = run.job
    if lost == "worker" and run.workers == 1:
        assert "lost" in job.failure()
        assert len(job.events("trainer_joined", pid=run.trainers(0)[-1]["pid"])) == 0
        return
    run.finish(restarted=[victim])
    assert (job.lives(victim) > 1) == (lost == "worker")
    if lost == "trainer":
        assert not job.events("ring_paused"), "a trainer's death took a new epoch"
    else:
        assert job.events("peer_admitted", slot=victim)


def catch_among_peers(run, victim, before, inside):
    """The call cannot complete, because the victim's neighbour has not made it."""
    neighbour = (victim + 1) % run.workers
    blocker, caught = run.gate(neighbour, before), run.gate(victim, inside)
    job = run.start()
    blocker.reached()
    caught.reached()
    caught.disarm()
    if "transfer" in inside:
        ends = job.group(victim), job.group(neighbour)
        poll_until(lambda: procfs.in_flight(*ends) > 16384, "payload to be on its way")
    status = job.status(victim)
    assert status["phase"] == "Running"
    poll_until(lambda: status["calls"] <= job.status(neighbour)["calls"], "the status")


def catch_alone(run, before, inside):
    """The call cannot complete, because the sidecar is stopped."""
    approach, caught = run.gate(0, before), run.gate(0, inside)
    job = run.start()
    approach.reached()
    procfs.stop(job.group(0))
    approach.open()
    caught.reached()
    caught.disarm()


@each_world
@each_loss
@pytest.mark.parametrize("moment", CALLS)
def test_loss_inside_a_call(training, workers, lost, moment):
    run, victim = training(workers), workers // 2
    if workers == 1:
        catch_alone(run, *CALLS[moment])
    else:
        catch_among_peers(run, victim, *CALLS[moment])
    sidecar, trainer = run.job.group(victim), run.trainers(victim)[0]["pid"]
    run.kill(victim, lost)
    if workers == 1 and lost == "trainer":
        poll_until(lambda: not procfs.is_alive(trainer), "the trainer to die")
        os.kill(sidecar, signal.SIGCONT)
        if moment == "finalize":
            # The call outlives the trainer and needs nobody else, so a rerun is optional.
            run.check_result()
            assert not run.job.events("trainer_done", pid=trainer)
            return
    wait_until_noticed(run, victim, lost)
    if moment == "finalize":
        # Until the victim is back, and so all have paused, the job may rightly finish without it.
        back = "trainer_joined" if workers > 1 else "trainer_started"
        run.job.wait_for(back, 2, pod=f"worker-{victim}")
    check_ending(run, victim, lost)


@each_world
@each_loss
def test_loss_during_replay(training, workers, lost):
    run, victim = training(workers), workers // 2
    job = run.start_held_at("step-5")
    replay = run.gate(victim, "step-4")
    first_lost = "trainer" if workers == 1 else lost
    run.kill(victim, first_lost)
    assert replay.reached()["replaying"]
    assert job.events("trainer_loaded", pod=f"worker-{victim}")[-1]["step"] == 3
    assert not job.events("replay_done")
    replay.disarm()
    run.kill(victim, lost)
    job.wait_for("trainer_started", 3, pod=f"worker-{victim}")
    check_ending(run, victim, lost)
    if workers > 1 or lost == "trainer":
        assert job.events("replay_done", pod=f"worker-{victim}")


def test_the_hash_depends_on_the_world_and_on_every_step(undisturbed):
    assert len({undisturbed(2), undisturbed(3), undisturbed(2, steps=7)}) == 3
