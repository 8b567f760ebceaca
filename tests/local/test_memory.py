"""Large states, and memory over time."""

import os

import procfs

MIB = 1 << 20
# The run needs four times as much memory.
CHECKPOINT_MIB = int(os.environ.get("REKNIT_TEST_CHECKPOINT_MIB", 256))


def test_a_large_checkpoint_is_sent_without_tripping_a_heartbeat(training):
    run = training(2, shared=CHECKPOINT_MIB * MIB, in_place=1, large=16, steps=5)
    memory = f"{3 * CHECKPOINT_MIB + 64}Mi"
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
