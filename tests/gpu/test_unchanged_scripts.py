"""Scripts for GPUs that never name Reknit end as they do without it, whatever is killed.

With no card, Reknit's backend runs on the stand-in, and a script's own is Gloo, on the CPU.
"""

import sys
import tempfile
from pathlib import Path

import pytest
from libraries import ON_DOUBLES, REAL, told
from support import faults
from support.harness import EventLog, Job, free_port

HERE = Path(__file__).parent
OWN_BACKEND, WIDTH = ("nccl", 768) if REAL else ("gloo", 8)
QUIET = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def command_of(rehearsal, script, *arguments):
    kind = "cuda" if REAL else rehearsal
    return [sys.executable, *([HERE / "on_device.py", kind] if kind else []), script, *arguments]


def trainer(rehearsal, folder, *options):
    return command_of(rehearsal, HERE / "unchanged_trainer.py", folder, WIDTH, *options)


def results_of(log):
    results = {event["rank"]: event for event in log.events("trainer_result")}
    assert results[0]["model"] == results[1]["model"]
    return results


def run_without_reknit(directory, command):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env |= {**QUIET, "WORLD_SIZE": "2", "LOCAL_RANK": "0", "FAULTS": str(directory)}
    with told(EventLog()) as stock:
        for rank in "01":
            stock.spawn(command, {**env, "RANK": rank})
        stock.wait_for_silence()
    return results_of(stock)


def run_with_faults(directory, command, planned, env=None):
    paths = [faults.plan(directory, *fault) for fault in planned]
    env = {**QUIET, "FAULTS": str(directory), **(env or {})}
    with told(Job(tempfile.mkdtemp(dir=directory), 2, command, env)) as job:
        for count in range(len(paths)):  # each has its own time limit
            job.wait_for("fault", count + 1)
        job.finish()
    return job


@pytest.mark.thorough
def test_a_trainer_script_ends_as_on_its_own_backend_after_kills(tmp_path):
    planned = [(1, "substep_end", 1, "trainer"), (3, "step_end", 0, "worker")]
    env = {} if REAL else ON_DOUBLES
    job = run_with_faults(tmp_path, trainer("double", tmp_path / "ours"), planned, env)
    assert "Traceback" not in job.output and not job.events("rolled_back")
    assert len(job.events("trainer_started", backend="reknit")) == 2 + len(planned)
    assert {event["mode"] for event in job.events("state_kept")} == {"live"}
    assert job.events("nccl_ready") and job.events("state_borrowed")
    command = trainer("double", tmp_path / "reference")
    if REAL:
        assert results_of(job) == run_without_reknit(tmp_path, command)
    else:  # no backend of torch's runs on the stand-in, which rounds otherwise than the CPU
        assert results_of(job) == results_of(run_with_faults(tmp_path, command, [], env))


def check_that_all_restart_on_their_own_backend(directory, command):
    job = run_with_faults(directory, command, [(2, "step_end", 1, "trainer")])
    assert {event["mode"] for event in job.events("protection")} == {"restart"}
    assert {event["backend"] for event in job.events("trainer_started")} == {OWN_BACKEND}
    assert len(job.events("trainer_started", rank=0)) > 1 and not job.events("nccl_ready")
    assert all(result["sharded"] for result in results_of(job).values())
    return job


def test_a_script_that_shards_keeps_its_own_backend(tmp_path):
    command = command_of(None, HERE / "unchanged_fsdp.py")
    job = check_that_all_restart_on_their_own_backend(tmp_path, command)
    assert results_of(job) == run_without_reknit(tmp_path, command)


@pytest.mark.thorough
def test_a_trainer_script_that_shards_keeps_its_own_backend(tmp_path):
    check_that_all_restart_on_their_own_backend(tmp_path, trainer("cpu", tmp_path / "out", "fsdp"))
