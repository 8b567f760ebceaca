"""The trainers of test_elastic_api.py. The first argument names one, and the others go to it."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import reknit
from python_api_trainers import first_time, say, wait_for_file


def lose_this_worker():
    os.killpg(0, signal.SIGKILL)


def absent_rank():
    """Rank 0 of three is lost with calls in flight, and does not come back."""
    with reknit.init() as world:
        rank = world.rank
        assert world.active == world.contributors == (0, 1, 2)
        world.load_checkpoint()
        with_all = world.allreduce(np.array([rank + 1.0]), "avg", async_op=True)
        if rank == 0:
            world.barrier()
            lose_this_worker()
        world.barrier(async_op=True)
        without = world.allreduce(np.array([rank + 1.0]), "avg", async_op=True)
        while not without.is_completed():
            time.sleep(0.01)
        assert world.contributors == (0, 1, 2), "only a wait changes them"
        assert without.wait() == 2.5 and without.contributors == world.contributors == (1, 2)
        assert with_all.wait() == 2 and with_all.contributors == (0, 1, 2)
        assert world.contributors == (1, 2) and world.checkpoint_due
        assert world.active == (0, 1, 2) and not world.is_chief

        assert world.allgather(rank) == [None, 1, 2]
        absent, empty, rows = world.allgather(np.full((rank - 1, 2), 7))
        assert absent is None and empty.shape == (0, 2) and rows.tolist() == [[7, 7]]
        assert world.allgather_object(str(rank)) == [None, "1", "2"]
        for root, source in [(0, 1), (2, 2)]:
            for count in (1, 100_000):
                assert (world.broadcast(np.full(count, rank), root) == source).all()
            assert world.broadcast_object(str(rank), root) == str(source)

        world.checkpoint(1)
        assert world.active == (1, 2) and world.is_chief == (rank == 1)
        for _ in range(300):
            world.barrier()
        assert with_all.contributors == (0, 1, 2), "however long ago it was"
    say("passed")


def sampling(directory, mode):
    """Rank 1 is lost with a batch in its hand, and rank 2 crashes while it has to replay that.

    Training ends one whole epoch after the ring has grown back.
    """
    lost, crashed, welcome = (Path(directory, name) for name in ("lost", "crashed", "welcome"))
    if lost.exists() and os.environ["REKNIT_DIR"].endswith("1"):
        wait_for_file(welcome)
    partitioned = mode == "partitioned"
    with reknit.init() as world:
        sizes = [40, 23, 31] if partitioned else [94] * 3
        first = sum(sizes[: world.rank]) if partitioned else 0
        sampler = reknit.ElasticSampler(sizes[world.rank], batch_size=3, partitioned=partitioned)
        saved = world.load_checkpoint()
        step, uses, end = saved.step, np.zeros(94, int), None
        if step:
            uses, end, progress = saved.shared
            sampler.load_state_dict(progress)
        for epoch in sampler.epochs(10_000):
            for batch in sampler.batches():
                if (world.rank, step) == (1, 4) and first_time(lost):
                    lose_this_worker()
                if (world.rank, step) == (2, 6) and first_time(crashed):
                    os.kill(os.getpid(), signal.SIGKILL)
                uses += world.allreduce(np.bincount(first + batch, minlength=len(uses)))
                step += 1
                if end is None and step > 6 and len(world.contributors) == 3:
                    end = epoch + 1
                if step == 2 or (step > 6 and world.checkpoint_due):
                    world.checkpoint(step, shared=(uses, end, sampler.state_dict()))
                time.sleep(0.01)
            say("epoch", number=epoch, step=step, uses=uses.tolist())
            uses[:] = 0
            if epoch == end:
                break
    say("passed")


def displaced(directory):
    """Trains until `stop` exists, and makes no checkpoint while `hoard` does."""
    with reknit.init() as world:
        say("joined", rank=world.rank, pid=os.getpid())
        step = world.load_checkpoint().step
        say("loaded", rank=world.rank, step=step)
        while True:
            orders = np.array([Path(directory, name).exists() for name in ("stop", "hoard")])
            stop, hoard = world.allreduce(orders, "or")
            if stop:
                break
            world.broadcast(np.zeros(2**18 if hoard else 1))
            step += 1
            if not hoard and (step == 1 or world.checkpoint_due):
                world.checkpoint(step)
                say("saved", step=step)
            time.sleep(0.005)
    say("passed")


def traced():
    with reknit.init() as world:
        world.allgather_object(None, name="traced")


def exit_0(number, frame):
    del number, frame
    sys.exit(0)


def preempted(where):
    """Its peer, where it has one, never gets as far."""
    signal.signal(signal.SIGTERM, exit_0)
    timer = threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM])
    if where == "init":
        timer.start()
    with reknit.init() as world:
        timer.start()
        if where == "call":
            world.barrier()
        elif where == "computing":
            time.sleep(1000)


def idle():
    with reknit.init():
        time.sleep(1000)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
