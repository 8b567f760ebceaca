"""Jobs that cannot go on. Each must fail with the reason, and never hang or start from zero."""

import re
import signal
import sys

import pytest
from support.harness import ENVIRONMENT

MIB = 1 << 20


def check_nobody_started_over(job):
    assert len(job.events("trainer_loaded", step=0)) == job.workers
    assert not job.events("trainer_result")


def test_no_replacement_comes(training):
    run = training(4)
    blocker, caught = run.gate(3, "transfer-4"), run.gate(2, "in-transfer-4")
    job = run.start(rejoin_timeout="5s", restart_delay="1h")
    blocker.reached()
    caught.reached()
    job.kill_workers(2)
    run.release()
    assert re.search(r"slots? 2\b", job.failure())
    for pod in ("worker-0", "worker-1", "worker-3"):
        assert job.events("peer_lost", pod=pod, slot=2)
        assert job.events("job_failed", pod=pod)
        assert job.events("trainer_error", pod=pod)


def test_a_worker_never_calls_init(training):
    run = training(3)
    run.gate(1, "init")
    job = run.start(rejoin_timeout="5s")
    job.wait_for("job_failed")
    run.release()
    assert re.search(r"slots? 1\b|2 of 3", job.failure())
    assert not job.events("ring_formed")


@pytest.mark.parametrize("workers", [2, 4])
def test_every_worker_dies(training, workers):
    run = training(workers)
    job = run.start_held_at("step-4")
    job.kill_workers(*range(workers))
    assert "lost" in job.failure()
    check_nobody_started_over(job)


@pytest.mark.parametrize(("replicas", "victims"), [(0, [2]), (1, [1, 2, 3])])
def test_a_local_checkpoint_is_lost_with_all_its_replicas(training, replicas, victims):
    run = training(4)
    job = run.start_held_at("step-4", replicas=replicas)
    job.kill_workers(*victims)
    run.release()
    reason = job.failure()
    assert "local" in reason
    assert re.search(r"(slot|rank)s? [123]", reason)
    check_nobody_started_over(job)


@pytest.mark.parametrize("workers", [1, 3])
def test_every_worker_is_stopped(training, workers):
    run = training(workers)
    job = run.start_held_at("step-4", rejoin_timeout="5s", heartbeat_timeout="3s")
    for worker in range(workers):
        job.signal_worker(worker, signal.SIGSTOP)
    assert "every worker has been stopped" in job.failure()


def test_the_roster_stays_out_of_reach(training):
    run = training(2)
    job = run.start_held_at("step-4", rejoin_timeout="5s", heartbeat_timeout="3s")
    (job.directory / "roster").rename(job.directory / "hidden")
    job.kill_workers(1)
    run.release()
    assert "given up" in job.failure()
    assert job.events("roster_unavailable")


def test_a_trainer_that_always_crashes(training):
    run = training(3)
    run.tell(1, "crash")
    job = run.start()
    assert re.search(r"rank 1 .* exit code 3. So it was in another pod", job.failure())
    assert (len(run.trainers(1)), job.lives(1)) == (10, 2)
    assert len(run.trainers(0)) == len(run.trainers(2)) == 1


def test_a_trainer_that_always_crashes_before_init(start_job):
    job = start_job(1, ["sh", "-c", "echo attempt; exit 3"])
    assert re.search(r"\b3\b", job.failure())
    assert job.lines.count("attempt") == 10


def test_a_trainer_that_exits_0_without_init(start_job):
    assert "exiting 0 without calling init" in start_job(1, ["true"]).failure()


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("pass", "exited 0 without calling init"),
        ("reknit.init(must_match=1)", "UsageError: must_match must be a dict"),
        ("reknit.init().checkpoint(1)", "call load_checkpoint first"),
    ],
)
def test_a_script_that_would_end_alike_again_fails_the_job_at_once(start_job, program, reason):
    command = [sys.executable, "-c", f"import reknit; print('attempt', flush=True); {program}"]
    job = start_job(1, command, env=ENVIRONMENT)
    assert reason in job.failure()
    assert reason in job.wait_for("job_failed")["message"]
    assert job.lines.count("attempt") == 1


def test_a_usage_error_in_a_trainers_child_does_not_fail_the_job(start_job):
    child = [sys.executable, "-c", "import reknit; reknit.init()"]
    program = f"import reknit, subprocess\nwith reknit.init(): subprocess.run({child})"
    job = start_job(1, [sys.executable, "-c", program], env=ENVIRONMENT)
    job.finish()
    assert "UsageError" in job.output


def test_a_trainer_that_exits_0_without_finalize(training):
    run = training(3)
    run.tell(2, "skip-finalize")
    assert "finalize" in run.start().failure()
    assert len(run.trainers(2)) == 1


def test_first_workers_that_differ(training):
    run = training(3)
    run.tell(1, "change-dataset")
    job = run.start()
    reason = job.failure()
    assert all(word in reason for word in ("dataset", "v1", "v2"))
    assert len(job.events("trainer_error")) == 3


@pytest.mark.parametrize("lost", ["trainer", "worker"])
def test_a_trainer_that_comes_back_making_other_calls(training, lost):
    run = training(3)
    job = run.start_held_at("step-5")
    run.tell(1, "change-call")
    run.kill(1, lost)
    run.release()
    reason = job.failure()
    assert "op=avg" in reason
    assert "op=max" in reason
    assert job.events("rolled_back")


def test_a_checkpoint_too_large_for_the_memory(training):
    job = training(2, shared=80 * MIB).start(memory="64Mi")
    needed = re.search(r"needs a memory setting of at least ([\d.]+) MiB", job.failure())
    assert job.events("trainer_error", status=3)  # REKNIT_NO_MEMORY
    assert not job.events("worker_ended")
    training(2, shared=80 * MIB).start(memory=f"{needed[1]}Mi").finish()


def test_the_memory_that_a_refused_call_names_is_enough_to_train(start_job):
    source = """
import numpy, reknit
with reknit.init() as world:
    model = world.broadcast(numpy.zeros(2_000_000))
    world.load_checkpoint()
    for step in (1, 2, 3):
        model += world.allreduce(model)
        world.checkpoint(step, shared=model, local=model[::2].copy())
"""

    def start(memory):
        return start_job(3, [sys.executable, "-c", source], env=ENVIRONMENT, memory=memory)

    needed = re.search(r"at least ([\d.]+) MiB", start("64Mi").failure())
    start(f"{needed[1]}Mi").finish()
