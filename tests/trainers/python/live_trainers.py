"""Usage: live_trainers.py NAME. Live state and large calls, with NumPy."""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import reknit
from support.faults import strike

LARGE = 80 << 20  # more than the tests' memory setting


def report(event, **fields):
    os.write(1, (json.dumps({"event": event, **fields}) + "\n").encode())


def train(world, table_bytes=8):
    saved = world.load_checkpoint()
    weights, momentum, table = np.zeros(1000), np.zeros(1000), np.zeros(table_bytes // 8)
    random = saved.local or np.random.default_rng(world.rank)
    if saved.step == 0:
        table[:] = np.arange(table.size)
    arrays = {"weights": weights, "momentum": momentum, "table": table}
    world.lend(arrays, previous=["weights"], frozen=["table"])
    for step in range(saved.step, 6):
        if step > saved.step:
            world.boundary(step, local=random)
        strike(step, "start")
        loss = np.array([weights.sum() + table[-1 - step % table.size]])
        gradient = world.allreduce(random.random(1000) + np.sin(loss), op="avg")
        if world.borrowing:
            world.borrow()
        else:
            momentum[:] = momentum / 2 + gradient
            weights -= momentum
        strike(step, "stepped")
        if os.environ.get("EXTRA_CALL") or Path(os.environ["FAULTS"], "extra-call").exists():
            world.barrier()
        random.random(int(abs(world.allreduce(loss)[0])) % 7)
        strike(step, "logged")
    digest = hashlib.sha256(b"".join([weights, momentum, table])).hexdigest()
    report("trainer_result", rank=world.rank, model=digest)


def train_large(world):
    train(world, LARGE)


def train_overlapped(world):
    """Its previous bytes are several chunks, and it changes them while a call is in flight."""
    saved = world.load_checkpoint()
    weights, average = np.ones(1_200_000), np.zeros(1000)
    world.lend({"weights": weights, "average": average}, previous=["weights"])
    total = saved.local or 0.0
    for step in range(saved.step, 6):
        if step > saved.step:
            world.boundary(step, local=total)
        total += np.sin(weights + world.rank).sum()
        weights += world.allreduce(np.array([total]))[0] % 1 * np.linspace(0, 1, weights.size)
        strike(step, "stepped")
        call = world.allreduce(np.array([total]), async_op=True)
        average += weights[:1000]
        total = call.wait()[0]
    report("trainer_result", model=hashlib.sha256(b"".join([weights, average])).hexdigest())


def train_unsavable(world):
    """Its loss steers it. After the gate comes the kind of call that $WAITS_IN names."""
    saved = world.load_checkpoint()
    weights, rate = np.ones(LARGE // 8), saved.local or 1.0
    waits_in = os.environ["WAITS_IN"]
    world.lend({"weights": weights}, previous=["weights"] * (waits_in == "update"))
    for step in range(saved.step, 6):
        if step > saved.step:
            world.boundary(step, local=rate, last=step == 3)
        loss = np.sin(weights[:1] + world.rank)
        gradient = world.allreduce(loss)
        if world.borrowing:
            world.borrow()
        else:
            weights[:8] -= rate * gradient
        strike(step, "gate")
        if waits_in == "group":
            world.group([1, 0]).barrier()
        elif waits_in == "pair" and world.rank == 0:
            world.recv(np.zeros(1), 1)
        elif waits_in == "pair":
            world.send(loss, 0)
        rate = 1 / (3 + world.allreduce(loss)[0])
    report("trainer_result", model=hashlib.sha256(weights[:8]).hexdigest())


def evaluates_other_weights(world):
    """A rank that is lost meanwhile borrows those, and puts them back as its own."""
    saved = world.load_checkpoint()
    weights = np.ones(100)
    world.lend({"weights": weights}, previous=["weights"])
    for step in range(saved.step, 6):
        if step > saved.step:
            world.boundary(step)
        gradient = world.allreduce(np.sin(weights + world.rank))
        if world.borrowing:
            world.borrow()
        else:
            weights -= gradient / 10
        held, weights[:] = weights.copy(), 0.25
        strike(step, "evaluated")
        world.barrier()
        weights[:] = held
    world.finalize()
    report("trainer_result", model=hashlib.sha256(weights).hexdigest())


def evaluates_its_average(world):
    """It exchanges two arrays for that, and the evaluation steers it."""
    saved = world.load_checkpoint()
    weights, average, rate = np.ones(100), np.zeros(100), saved.local or 0.1
    world.lend({"weights": weights, "average": average}, previous=["weights"])
    for step in range(saved.step, 6):
        if step > saved.step:
            world.boundary(step, local=rate)
        gradient = world.allreduce(np.sin(weights + world.rank))
        if world.borrowing:
            world.borrow()
        else:
            weights -= rate * gradient
            average += (weights - average) / 4
        weights[:], average[:] = average.copy(), weights.copy()
        strike(step, "evaluated")
        rate = world.allreduce(weights[:1] ** 2)[0] / 10
        weights[:], average[:] = average.copy(), weights.copy()
    world.finalize()
    report("trainer_result", model=hashlib.sha256(weights).hexdigest())


def drifts(world):
    """After step $DRIFT_AFTER the last rank's array differs. It may be a shard."""
    saved = world.load_checkpoint()
    weights = np.zeros(8)
    shard = {"weights": range(world.rank % 2, world.size, 2)} if "SHARDED" in os.environ else None
    world.lend({"weights": weights}, ranks=shard)
    for step in range(saved.step, 4):
        if step > saved.step:
            world.boundary(step, last=step == 3 and "LAST" in os.environ)
        world.barrier()
        weights[0] += step == int(os.environ["DRIFT_AFTER"]) and world.rank == world.size - 1
    report("passed")


def train_sharded(world):
    """Even ranks have one half of the weights, and odd ranks the other."""
    saved = world.load_checkpoint()
    half = world.rank % 2
    shard = np.full(600_000, float(half)) if saved.local is None else saved.local
    replicas = range(half, world.size, 2)
    world.lend({"shard": shard}, previous=["shard"], ranks={"shard": replicas})
    for step in range(saved.step, 6):
        if step > saved.step and step == 1:
            world.checkpoint(step, local=shard)
        elif step > saved.step:
            world.boundary(step)
        strike(step, "start")
        gradient = world.allreduce(np.sin(shard[-2:] + world.rank))
        if world.borrowing:
            world.borrow()
        else:
            shard += gradient[half] * np.linspace(0, 1, shard.size)
        strike(step, "stepped")
        world.barrier()
    halves = world.allgather(shard)
    report("trainer_result", model=hashlib.sha256(b"".join(halves)).hexdigest())


def shards_unevenly(world):
    world.load_checkpoint()
    world.lend({"a": np.zeros(8)}, ranks={"a": [1, 2]} if world.rank else {})
    world.boundary(1)


def counts_copies(world):
    """It reports the boundaries before which it would have compared the ranks' state."""
    world.load_checkpoint()
    world.lend({"weights": np.zeros(8)})
    for step in range(1, 10**6):
        report("trainer_boundary", step=step, due=world.checkpoint_due)
        world.boundary(step)
        world.barrier()
        time.sleep(0.002)


def gathers_while_saved(world):
    """The image and the call do not fit side by side."""
    table = np.ones(26 << 20, np.uint8)
    world.load_checkpoint()
    world.lend({"table": table})
    world.boundary(1, last=True)
    assert all(part.all() for part in world.allgather(table))
    report("passed")


def large_calls(world):
    values = np.arange(LARGE // 4 + 1, dtype=np.int32)
    world.load_checkpoint()
    assert np.array_equal(world.allreduce(values + world.rank), 2 * values + 1)
    assert np.array_equal(world.broadcast(values * world.rank, root=1), values)
    report("passed")


def refusals(world):
    weights = np.zeros((4, 4))
    world.load_checkpoint()
    with pytest.raises(reknit.UsageError, match="contiguous"):
        world.lend({"weights": weights[:, 0]})
    with pytest.raises(reknit.UsageError, match="no array named 'bias'"):
        world.lend({"weights": weights}, previous=["bias"])
    with pytest.raises(reknit.UsageError, match="and another"):
        world.lend({"weights": weights}, ranks={"weights": [world.rank]})
    with pytest.raises(reknit.UsageError, match="ranks"):
        world.lend({"weights": weights}, ranks={"weights": [0, 2]})
    world.lend({"weights": weights})
    with pytest.raises(reknit.UsageError, match="borrow"):
        world.borrow()
    world.boundary(1)
    report("passed")


if __name__ == "__main__":
    report("trainer_started")
    while Path(os.environ["FAULTS"], "before-init").exists():
        time.sleep(0.02)
    with reknit.init() as joined:
        globals()[sys.argv[1]](joined)
