"""The trainers of test_processes.py. The first argument names one, and the others go to it."""

import os
import sys

import numpy as np
import reknit
from python_api_trainers import equal, in_world, reduced, sample, say


def check_shared_results(world):
    ranks = range(world.size)
    for dtype, count in [("float32", 0), ("int8", 7), ("float16", 33), ("float64", 100_001)]:
        inputs = [sample(dtype, count, rank) for rank in ranks]
        mine = inputs[world.rank]
        for op in ("sum", "avg", "min", "max"):
            equal(world.allreduce(mine.copy(), op), reduced(inputs, op), f"{op} of {dtype}")
        equal(world.allreduce(mine, view=True), reduced(inputs, "sum"))
        for root in ranks:
            equal(world.broadcast(mine.copy(), root), inputs[root])
        equal(np.array(world.allgather(mine)), np.array(inputs))
    assert world.contributors == tuple(ranks)
    for rank, block in enumerate(world.allgather(np.full((world.rank % 3, 3), world.rank, "i1"))):
        equal(block, np.full((rank % 3, 3), rank, "i1"))
    assert world.allgather_object("x" * world.rank) == ["x" * rank for rank in ranks]
    assert world.broadcast_object({"from": world.rank}, 1) == {"from": 1}
    pending = [world.allreduce(np.array([i + world.rank]), async_op=True) for i in range(20)]
    for i, work in enumerate(pending):
        assert work.wait().tolist() == [i * world.size + sum(ranks)]
    world.barrier()


def check_addressed_calls(world):
    rank, size, last = world.rank, world.size, world.size - 1
    inputs = [sample("int32", 4 * size + 1, each) for each in range(size)]
    total = reduced(inputs, "sum")
    equal(world.reduce(inputs[rank].copy(), root=last), total if rank == last else inputs[rank])
    equal(world.reduce_scatter(inputs[rank]), np.array_split(total, size)[rank])
    received = world.alltoall([np.full(to, rank) for to in range(size)])
    equal(np.array(received), np.array([np.full(rank, source) for source in range(size)]))
    gathered = world.gather(inputs[rank], root=1)
    assert np.array_equal(gathered, inputs) if rank == 1 else gathered is None
    equal(world.scatter(inputs if rank == 1 else None, root=1), inputs[rank])
    world.send(inputs[rank], (rank + 1) % size)
    equal(world.recv(np.empty_like(total), (rank - 1) % size), inputs[rank - 1])


@in_world
def every_call(world, processes):
    place = (world.rank, world.size, world.local_rank, world.local_size)
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    assert tuple(int(os.environ[name]) for name in names) == place
    assert place[2:] == (world.rank % int(processes), int(processes))
    assert (world.active, world.is_chief) == (tuple(range(world.size)), world.rank == 0)
    across = world.split(world.local_rank)
    within = world.split(world.rank // world.local_size)
    check_shared_results(world)
    world.load_checkpoint()
    check_shared_results(world)
    check_addressed_calls(world)
    total = across.allreduce(within.allreduce(np.array([world.rank])))
    assert total.tolist() == [sum(range(world.size))]
    world.checkpoint(1, shared="model", local=world.rank)


def disagrees(way):
    """Local rank 1 differs from its neighbour, in the same way on every worker."""
    odd = os.environ["LOCAL_RANK"] == "1"
    try:
        with reknit.init(must_match={"data": odd and way == "must_match"}) as world:
            world.load_checkpoint()
            world.allreduce(np.zeros(3 + (odd and way == "count")))
            world.checkpoint(1 + (odd and way == "step"))
    except reknit.MismatchError as error:
        say("mismatch", text=str(error))
        raise


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
