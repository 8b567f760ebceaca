"""Large states, and memory over time."""

import re
from pathlib import Path

import pytest
from support import procfs
from support.cgroup import MemoryLimit, cgroups
from support.controls import wait_at
from support.harness import PATIENCE

MIB = 1 << 20


@pytest.mark.parametrize("mebibytes", [256, pytest.param(3072, marks=pytest.mark.thorough)])
def test_a_large_checkpoint_is_sent_without_tripping_a_heartbeat(training, mebibytes):
    free = int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1]) // 1024
    if free < 5 * mebibytes:
        pytest.skip(f"it needs {5 * mebibytes} MiB of memory")
    run = training(2, shared=mebibytes * MIB, in_place=1, large=16, steps=5)
    memory = f"{3 * mebibytes + 64}Mi"
    job = run.start_held_at("step-4", heartbeat_timeout="1s", memory=memory)
    job.kill_workers(1)
    run.finish(restarted=[1])
    assert job.events("trainer_loaded", pod="worker-1", step=3)
    assert [event["slot"] for event in job.events("peer_lost", pod="worker-0")] == [1]
    assert not job.events("evicted")
    assert len(job.events("ring_resumed", pod="worker-0")) == 1


def test_a_tensor_larger_than_dev_shm(training, with_tmpfs):
    run = training(2, large=20 * MIB, steps=1)
    run.start(wrapper=with_tmpfs("/dev/shm", "64m"))
    run.finish()


def test_fifty_restarts_leave_memory_flat(training):
    """Worker 0 sees its own trainer die 50 times, and its peer as often."""
    run = training(2, steps=57, every=2, large=50_001, shared=MIB, local=MIB // 4)
    job = run.start_held_at("step-1")
    sidecar = job.group(0)
    for step in range(2, 57):
        run.kill_trainer(0)
        job.kill_workers(1)
        run.advance_to(f"step-{step}")
        if step == 6:
            resident, descriptors, mappings = procfs.footprint(sidecar)
            journal = job.status(0)["journal_bytes"]
    resident_now, descriptors_now, mappings_now = procfs.footprint(sidecar)
    assert resident_now < resident + 4096
    assert descriptors_now <= descriptors + 4
    assert mappings_now <= mappings + 16
    assert job.status(0)["journal_bytes"] <= journal + MIB // 4
    run.finish(restarted=[0, 1])
    assert (len(run.trainers(0)), job.lives(0), job.lives(1)) == (56, 1, 56)


@pytest.fixture
def start_limited(event_log, make_pods):
    """Gives pods whose sidecars are each in a cgroup that allows them just their `memory`."""
    if obstacle := cgroups.obstacle():
        pytest.skip(obstacle)
    limits = [MemoryLimit(96 * MIB) for _ in range(2)]

    def start(pods):
        return [
            pods.start(index, flags=["--memory=96Mi"], wrapper=limit.wrapper)
            for index, limit in enumerate(limits)
        ]

    yield start, limits
    event_log.close()
    kills = [limit.kills() for limit in limits]
    for limit in limits:
        limit.remove()
    assert kills == [0, 0]


def test_a_journal_that_overflows_stays_within_the_containers_limit(
    event_log, make_pods, start_limited
):
    start, limits = start_limited
    pods = make_pods(2, steps=32, every=1000, large=MIB)
    gates = [pods.controls.gate(index, "step-31") for index in range(2)]
    start(pods)
    wait_at(gates)
    event_log.wait_for("unprotected")
    assert all(limit.shared_bytes() > 48 * MIB for limit in limits)
    pods.finish()


def test_too_little_memory_is_an_error_and_no_kill(event_log, make_pods, start_limited):
    start, _ = start_limited
    started = start(make_pods(2, shared=128 * MIB, steps=3))
    assert [pod.launcher.wait(PATIENCE) for pod in started] == [70, 70]
    event_log.wait_for_text("needs a memory setting of at least")
    assert all(pod.status()["phase"] == "Failed" for pod in started)


def test_a_sidecar_keeps_no_buffer_of_the_checkpoints_that_it_has_written(training, tmp_path):
    """Each file takes a block of 1 MiB, which malloc would keep from its second use on."""
    run = training(1, steps=14)
    job = run.start_held_at("step-1", checkpoint_dir=tmp_path / "saved", checkpoint_every="0s")
    before = procfs.private_kib(job.group(0))
    for step in (3, 6, 9):
        run.advance_to(f"step-{step + 1}")
        job.wait_for("checkpoint_saved", step=step)
    assert procfs.private_kib(job.group(0)) - before < 512
    run.finish()
