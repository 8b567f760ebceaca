"""Losses in the middle of calls on the device. The trainer checks each result as it gets it."""

import contextlib
import hashlib
import os
import random
import signal
import time

import numpy as np
import pytest
from faults import freeze, freeze_in_nccl, kill, kill_when_one_has_finished, trainer_of
from support.harness import poll_until

STEP = "step-3"  # one step after a checkpoint, so that a successor has calls to replay


def undisturbed(ranks, steps=6):
    digest = np.full(3, ranks - 1 + 7, np.int64).tobytes()
    for step in range(steps):
        total = sum((np.arange(70_001) * (rank + 3) + step) % 251 for rank in range(ranks))
        digest = hashlib.sha256(digest + total.astype(np.float32).tobytes()).digest()
    return digest.hex()


def start_held(bench, workers, **flags):
    """Returns the job with every trainer waiting before STEP, and their gates."""
    gates = [f"worker-{worker}.{STEP}" for worker in range(workers)]
    bench.set(*gates)
    job = bench.start("train", workers, **flags)
    job.wait_for("trainer_held", workers * flags.get("processes", 1), point=STEP)
    return job, gates


def finish(job, ranks, restarts=1):
    job.finish()
    assert [result["hash"] for result in job.events("trainer_result")] == [
        undisturbed(ranks)
    ] * ranks
    assert len(job.events("trainer_started")) == ranks + restarts, "a survivor restarted"


def freeze_in_allreduce(bench, job, gates, victim):
    freeze_in_nccl(bench, job, gates, victim, range(len(gates)))


@pytest.mark.parametrize(
    ("victim", "lost"), [(0, "trainer"), (1, "trainer"), (0, "worker"), (1, "silent")]
)
def test_a_loss_in_the_middle_of_an_allreduce(bench, victim, lost):
    job, gates = start_held(bench, 2, heartbeat_timeout="2s" if lost == "silent" else "5s")
    freeze_in_allreduce(bench, job, gates, victim)
    kill(job, victim, lost)
    finish(job, 2)
    assert job.events("nccl_aborted", slot=1 - victim)
    assert len(job.events("nccl_ready", slot=1 - victim)) == 2
    assert job.events("replay_done", slot=victim)
    assert bool(job.events("ring_paused")) == (lost != "trainer")


@pytest.mark.doubles
@pytest.mark.parametrize("lost", ["trainer", "worker"])
def test_a_loss_when_one_rank_has_finished_and_another_hangs(bench, lost):
    job, gates = start_held(bench, 3)
    kill_when_one_has_finished(bench, job, gates, lost)
    job.wait_for("double_aborted", rank=0)  # before any rerun, as rank 2's abort may wait for it
    bench.clear("1.after", "2.after", gates[1])
    finish(job, 3)


@pytest.mark.doubles
def test_a_rank_whose_peer_aborted_reports_success_and_its_rubbish_is_not_used(bench):
    bench.set("worker-0.close", "0.before")
    job = bench.start("closes_early", 2)
    job.wait_for("double_held")
    job.wait_for("trainer_held")
    job.wait_for("double_began", rank=1)
    freeze(job.group(1))  # so that rank 1 is not told
    bench.clear("worker-0.close")
    job.wait_for("double_fooled", rank=1)
    job.wait_for("double_cut_short", rank=1)
    bench.clear("0.before")
    os.kill(job.group(1), signal.SIGCONT)
    job.finish()
    assert len(job.events("trainer_result")) == 2
    assert len(job.events("trainer_started", pod="worker-1")) == 1


@pytest.mark.doubles
def test_nccl_notices_a_death_before_the_sidecars_do(bench):
    job, gates = start_held(bench, 2)
    began = len(job.events("double_began", rank=0))
    bench.set("0.notices", "1.before")
    bench.clear(*gates)
    job.wait_for("double_held")
    job.wait_for("double_began", began + 1, rank=0)
    freeze(job.group(1))
    kill(job, 1, "trainer")
    job.wait_for("double_failed", rank=0)
    bench.clear("1.before")
    os.kill(job.group(1), signal.SIGCONT)
    finish(job, 2)


@pytest.mark.doubles
def test_a_trainer_whose_abort_never_returns_is_replaced(bench):
    job, gates = start_held(bench, 2)
    stuck = trainer_of(job, 0)
    bench.set("0.abort")
    freeze_in_allreduce(bench, job, gates, 1)
    kill(job, 1, "trainer")
    job.wait_for_text("NCCL's abort has not returned in 30 s")
    job.wait_for("trainer_lost", slot=0)
    bench.clear("0.abort")
    finish(job, 2, restarts=2)
    assert not job.events("double_aborted", pid=stuck)


@pytest.mark.doubles
@pytest.mark.thorough
def test_an_abort_that_never_returns_after_finalize_is_given_up(bench):
    bench.set("0.abort")
    job = bench.start("one_call", 1, {"DOUBLE_EXITS_SAFELY": "1"})
    job.finish()
    assert job.events("double_held", point="abort") and not job.events("double_aborted")


@pytest.mark.doubles
def test_a_replacement_keeps_device_memory_for_its_communicator(bench):
    bench.set("worker-1.call")
    sizes = {"DOUBLE_DEVICE_BYTES": str(1100 << 20), "DOUBLE_COMMUNICATOR_BYTES": str(400 << 20)}
    job = bench.start("fills_the_device", 2, sizes)
    job.wait_for("trainer_held")
    kill(job, 1, "trainer")
    job.wait_for("trainer_held", 2)
    bench.clear("worker-1.call")
    job.finish()
    assert len(job.events("nccl_ready", slot=1)) == 2


@pytest.mark.doubles
def test_a_loss_while_the_communicator_is_made(bench):
    bench.set("1.init")
    job = bench.start("train", 3)
    job.wait_for("double_held", point="init")
    kill(job, 0, "trainer")
    job.wait_for("nccl_aborted", slot=2)
    bench.clear("1.init")
    finish(job, 3)


@pytest.mark.doubles
def test_one_of_a_workers_processes_dies(bench):
    job, gates = start_held(bench, 2, processes=2)
    bench.set("3.before")
    bench.clear(*gates)
    os.kill(job.wait_for("double_held")["pid"], signal.SIGKILL)
    job.wait_for("nccl_aborted", 2)
    bench.clear("3.before")
    finish(job, 4)


@pytest.mark.parametrize("lost", ["trainer", "worker"])
def test_a_loss_on_the_staged_path(bench, lost):
    job, gates = start_held(bench, 2, transport="staged")
    bench.clear(gates[0])
    poll_until(lambda: job.status(0)["running"], "the survivor's call")
    kill(job, 1, lost)
    bench.clear(gates[1])
    finish(job, 2)
    assert job.events("replay_done", slot=1)
    assert not job.events("nccl_ready")


@pytest.mark.doubles
def test_a_replacement_without_nccl_makes_the_job_stage(bench):
    job, gates = start_held(bench, 2)
    bench.set("worker-1.old-nccl")
    freeze_in_allreduce(bench, job, gates, 1)
    kill(job, 1, "worker")
    finish(job, 2)
    assert job.events("nccl_missing", peer="worker-1")


def test_an_elastic_job_runs_the_call_again_among_the_rest(bench):
    job, gates = start_held(bench, 3, min_workers=2, restart_delay="10m")
    freeze_in_allreduce(bench, job, gates, 1)
    kill(job, 1, "worker")
    job.wait_for("trainer_result", 2)
    assert [result["ranks"] for result in job.events("trainer_result")] == [2, 2]
    job.wait_for("nccl_ready", ranks=2)
    job.wait_for("nccl_aborted", cause="epoch")


@pytest.mark.doubles
def test_an_error_that_stays_fails_the_job_with_its_text(bench):
    job, gates = start_held(bench, 2)
    bench.set("1.error")
    bench.clear(*gates)
    reason = job.failure()
    assert "NCCL failed 5 times in a row in allreduce(float32[70001], op=sum)" in reason
    assert 'on rank 1, the communicator gave "unhandled system error": the double says so' in reason


@pytest.mark.doubles
def test_a_hang_with_every_rank_alive_ends_at_the_deadline_and_is_run_again(bench):
    job, gates = start_held(bench, 2, rejoin_timeout="15s", heartbeat_timeout="3s")
    bench.set("1.before")
    bench.clear(*gates)
    job.wait_for_text("it did not end within 3")
    job.wait_for("double_cut_short", rank=1)
    bench.clear("1.before")
    finish(job, 2, restarts=0)


@pytest.mark.doubles
def test_closing_the_world_ends_a_hanging_call_and_leaves_its_buffer_alone(bench):
    bench.set("worker-0.close", "1.before")
    job = bench.start("closes_early", 2)
    job.wait_for("double_held")
    job.wait_for("trainer_held")
    bench.clear("worker-0.close")
    job.wait_for("trainer_closed")
    job.wait_for("double_cut_short", rank=1)
    bench.clear("1.before")
    job.finish()
    assert len(job.events("trainer_result")) == 2


@pytest.mark.doubles
def test_a_loss_while_another_thread_holds_the_drivers_lock(bench):
    bench.set("worker-0.free", "1.before")
    job = bench.start("frees_meanwhile", 2)
    job.wait_for("double_held")
    job.wait_for("double_began", rank=0)
    bench.clear("worker-0.free")
    job.wait_for("double_free_waits")
    kill(job, 1, "trainer")
    job.wait_for("double_cut_short", rank=0)
    bench.clear("1.before")
    job.finish()
    assert len(job.events("trainer_started", pod="worker-0")) == 1


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(3))
def test_kills_at_random_times(bench, seed):
    chance, steps = random.Random(seed), 320
    bench.set(f"worker-0.step-{steps - 1}")
    bench.set("1.notices")
    job = bench.start("train", 3, {"STEPS": str(steps)})
    for _ in range(12):
        seen = len(job.events("trainer_step"))
        job.wait_until(
            lambda seen=seen: (
                len(job.events("trainer_step")) > seen + 2 or job.events("trainer_held")
            ),
            "progress",
        )
        time.sleep(chance.random() / 20)
        with contextlib.suppress(ProcessLookupError):
            kill(job, chance.randrange(3), chance.choice(["trainer", "worker"]))
    bench.clear(f"worker-0.step-{steps - 1}")
    job.finish()
    assert {result["hash"] for result in job.events("trainer_result")} == {undisturbed(3, steps)}
    assert len(job.events("nccl_ready")) > 3, "no kill broke the first communicator"
