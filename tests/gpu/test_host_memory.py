"""The host memory that calls on the device pin, and the files that NCCL has in /dev/shm."""

import os
import signal
from pathlib import Path

import pytest
from faults import kill, trainer_of
from support.harness import poll_until

pytestmark = pytest.mark.doubles


def start(bench, trainer, workers, env=None, **flags):
    return bench.start(trainer, workers, env, script="pinning_trainers.py", **flags)


def told(job, what, point):
    return {event["rank"]: event[what] for event in job.events("trainer_pinned", point=point)}


@pytest.mark.parametrize(("transport", "others_take"), [("nccl", 0), ("auto", 4)])
def test_only_a_pods_first_process_pins_for_the_worlds_calls(bench, transport, others_take):
    """A replay too. Every process has 1 MiB for small copies."""
    bench.set("worker-1.step-1")
    job = start(bench, "of_the_world", 2, processes=2, transport=transport)
    job.wait_for("trainer_held", 2)
    job.kill_workers(1)
    job.wait_for("trainer_held", 4)
    bench.clear("worker-1.step-1")
    job.finish()
    assert "Traceback" not in job.output
    assert told(job, "mib", "end") == {0: 5, 1: 1, 2: 5, 3: 1}
    shared = told(job, "shared_mib", "end")
    assert shared[1] <= others_take + 2 and shared[0] >= 4


def test_a_process_that_pins_nothing_can_still_stage(bench):
    bench.set("worker-1.old-nccl")
    job = start(bench, "of_the_world", 2, processes=2)
    job.finish()
    assert "Traceback" not in job.output and job.events("nccl_missing")
    assert told(job, "mib", "end") == {0: 5, 1: 1, 2: 5, 3: 5}


@pytest.mark.parametrize("state_mib", [0, 16])
def test_a_peak_is_given_back_and_a_checkpoint_is_not_pinned(bench, state_mib):
    job = start(bench, "with_one_peak", 1, {"STATE_MIB": str(state_mib)}, processes=2)
    job.finish()
    assert "Traceback" not in job.output
    assert told(job, "mib", "set-up") == {0: 33, 1: 1}
    assert told(job, "shared_mib", "set-up")[0] >= 32
    assert told(job, "mib", 11) == {0: 2, 1: 1}
    assert told(job, "shared_mib", 11)[0] <= state_mib + 2
    assert told(job, "pinnings", 11) == told(job, "pinnings", 5)


class DevShm:
    """That of a job's own mount namespace."""

    def __init__(self, job):
        self.job = job
        job.wait_for("worker_started")
        self.path = Path(f"/proc/{job.process.pid}/root/dev/shm")

    def files(self):
        return {path.name for path in self.path.iterdir()}

    def await_file_of(self, worker):
        """Returns the name of the file that its trainer has open, once that is claimed."""

        def claimed():
            descriptors = Path(f"/proc/{trainer_of(self.job, worker)}/fd")
            held = {Path(os.path.realpath(each)).name for each in descriptors.iterdir()}
            return held & set(os.listdir(self.job.directory / f"worker-{worker}")) & self.files()

        (name,) = poll_until(claimed, "a claim")
        return name


@pytest.mark.parametrize("lost", ["trainer", "pod"])
def test_kills_while_a_communicator_is_made_do_not_fill_dev_shm(bench, with_tmpfs, lost):
    """It has room for one file for each rank, and no more."""
    bench.set("1.init")
    env = {"DOUBLE_USES_DEV_SHM": "1"}
    job = bench.start("train", 2, env, wrapper=with_tmpfs("/dev/shm", "80m"))
    shm = DevShm(job)
    (shm.path / "nccl-others").write_text("of a process that has died, in another job")
    for life in (1, 2):
        job.wait_for(
            "double_held", pid=job.wait_for("trainer_started", life, pod="worker-1")["pid"]
        )
        name = shm.await_file_of(1)
        kill(job, 1, lost)
        poll_until(lambda name=name: name not in shm.files(), "the file's removal")
    job.wait_for("double_held", pid=job.wait_for("trainer_started", 3, pod="worker-1")["pid"])
    assert "nccl-others" in shm.files()
    bench.clear("1.init")
    job.finish()
    assert len(job.events("trainer_result")) == 2
    assert not job.events("nccl_aborted", cause="error")


def test_a_dead_trainers_file_stays_while_anyone_has_it_open(bench, with_tmpfs):
    bench.set("worker-0.step-1", "worker-1.step-1")
    env = {"DOUBLE_USES_DEV_SHM": "to the end"}
    job = bench.start("train", 2, env, wrapper=with_tmpfs("/dev/shm", "128m"))
    shm = DevShm(job)
    job.wait_for("trainer_held", 2)
    name = shm.await_file_of(1)
    with (shm.path / name).open("r+"):
        kill(job, 1, "trainer")
        job.wait_for("trainer_held", 3)
        assert name in shm.files()
    poll_until(lambda: name not in shm.files(), "the file's removal")
    bench.clear("worker-0.step-1", "worker-1.step-1")
    job.finish()


def test_a_run_that_is_killed_leaves_no_file(bench, with_tmpfs):
    bench.set("worker-0.step-1")
    env = {"DOUBLE_USES_DEV_SHM": "to the end"}
    job = bench.start("train", 2, env, wrapper=with_tmpfs("/dev/shm", "128m"))
    shm = DevShm(job)
    job.wait_for("trainer_held")
    assert {shm.await_file_of(0), shm.await_file_of(1)} == shm.files()
    folder = os.open(shm.path, os.O_RDONLY)  # which outlasts the namespace
    try:
        os.kill(job.process.pid, signal.SIGKILL)
        job.wait_for_silence()
        assert os.listdir(folder) == []
    finally:
        os.close(folder)
