"""The trainers of test_addressed.py. The first argument names one, and the others go to it."""

import contextlib
import functools
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np
import reknit
from python_api_trainers import UFUNCS, equal, first_time, raises, say
from support.harness import poll_until

MIB = 1 << 20
SO_RCVBUFFORCE = 33


def data(rank, shape, dtype="int32"):
    """What any rank can work out of any other. Its sums and products are exact in every type."""
    return np.random.default_rng(rank).integers(1, 4, shape).astype(dtype)


def combined(size, shape, dtype, op):
    result = functools.reduce(UFUNCS[op], [data(rank, shape, dtype) for rank in range(size)])
    return (result / size).astype(dtype) if op == "avg" else result


def all_equal(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        equal(one, other)


def check_reductions(group, shape, dtype, op):
    rank, size, root = group.rank, group.size, group.size - 1
    own, expected = data(rank, shape, dtype), combined(size, shape, dtype, op)
    equal(group.allreduce(own.copy(), op), expected)
    array = np.asfortranarray(own.copy())
    assert group.reduce(array, op, root) is array
    equal(array, expected if rank == root else own)
    equal(group.reduce_scatter(own, op), np.array_split(expected, size)[rank])
    edges = sorted(np.random.default_rng(0).integers(0, len(own) + 1, size - 1))
    blocks = np.split(expected, edges)
    equal(group.reduce_scatter(own, op, [len(block) for block in blocks]), blocks[rank])
    equal(own, data(rank, shape, dtype))


def check_moves(group, root):
    rank, size = group.rank, group.size
    ranks = range(size)

    def block(source, to):
        return data(source * size + to, ((source + 2 * to) % 4, 3), "float16")

    all_equal(group.alltoall([block(rank, r) for r in ranks]), [block(r, rank) for r in ranks])
    all_equal(
        group.alltoall(data(rank, 7)), [np.array_split(data(r, 7), size)[rank] for r in ranks]
    )
    all_equal(group.allgather(block(rank, 0)), [block(r, 0) for r in ranks])
    assert group.allgather(rank) == list(ranks)
    gathered, scalars = group.gather(block(rank, 0), root), group.gather(rank / 2, root)
    if rank == root:
        all_equal(gathered, [block(r, 0) for r in ranks])
        assert scalars == [r / 2 for r in ranks]
    else:
        assert gathered is None and scalars is None
    blocks = [block(root, r) for r in ranks] if rank == root else None
    equal(group.scatter(blocks, root), block(root, rank))
    equal(group.scatter(data(rank, 7), root), np.array_split(data(root, 7), size)[rank])
    out = np.empty(6, "int32")[::2]
    assert group.scatter(data(root, (size, 3)) if rank == root else None, root, out=out) is out
    equal(out, data(root, (size, 3))[rank])
    equal(group.broadcast(data(rank, 5), root), data(root, 5))
    assert group.broadcast_object({"from": rank}, root) == {"from": root}
    assert group.allgather_object("x" * rank) == ["x" * r for r in ranks]
    group.barrier()


def check_messages(group):
    to, source = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    for count in (0, 1, 300_001):
        work = group.recv(np.empty(count, "int32"), source, async_op=True)
        assert group.send(data(group.rank, count), to) is None
        equal(work.wait(), data(source, count))
    for number, name in enumerate(["a", "b", "a", None]):
        group.send([number], to, name=name)
    got = [group.recv(np.zeros(1, int), source, name=name)[0] for name in [None, "b", "a", "a"]]
    assert got == [3, 1, 0, 2]


def check_overlap(group):
    rank, size = group.rank, group.size
    works = [
        group.reduce_scatter(data(rank, 40_000 * size), async_op=True),
        group.allreduce(data(rank, 100_001), async_op=True),
        group.alltoall(np.full(size, rank), async_op=True),
        group.scatter(np.arange(size), async_op=True),
        group.allgather_object(rank, async_op=True),
    ]
    objects, scattered, exchanged, total, block = (work.wait() for work in reversed(works))
    equal(block, np.split(combined(size, 40_000 * size, "int32", "sum"), size)[rank])
    equal(total, combined(size, 100_001, "int32", "sum"))
    assert objects == np.concatenate(exchanged).tolist() == list(range(size))
    assert scattered.tolist() == [rank]


def check_every_call(group):
    for shape in (0, 1, (7, 3), (4, 0), 100_003):
        check_reductions(group, shape, "int32", "sum")
    for dtype, op in [("float64", "avg"), ("int8", "max"), ("float16", "prod"), ("int64", "avg")]:
        check_reductions(group, 11, dtype, op)
    for root in {0, group.size - 1}:
        check_moves(group, root)
    check_messages(group)
    check_overlap(group)


def check_places(world, processes):
    assert (world.local_rank, world.local_size) == (world.rank % processes, processes)
    assert world.active == world.contributors == world.ranks == tuple(range(world.size))
    assert world.is_chief == (world.rank == 0)
    sampler = reknit.ElasticSampler(23, batch_size=2)
    used = [i for batch in sampler.batches() for i in np.concatenate(world.allgather(batch))]
    assert sorted(used) == list(range(23))


def check_twins(world):
    """Groups of the same ranks keep their messages apart, unless they are the same group."""
    groups = [world, world.group(world.ranks), world.group(world.ranks, "other")]
    to, source = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    for number, group in enumerate(groups):
        group.send([number], to)
    groups[1] = world.group(range(world.size))
    assert [group.recv(np.zeros(1, int), source)[0] for group in reversed(groups)] == [2, 1, 0]


def open_relay(world):
    """To the rank that differs in the lowest bit, over TCP."""
    if world.rank ^ 1 >= world.size:
        return None
    with socket.create_server(("127.0.0.1", 0)) as listener:
        own = socket.create_connection(listener.getsockname())
        with listener.accept()[0] as relayed:
            # Linux may grow it to 32 MiB by itself, but only by chance.
            with contextlib.suppress(PermissionError):
                relayed.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 32 * MIB)
            world.relay(relayed, world.rank ^ 1)
    return own


def check_relay(world, sock, count):
    if sock:
        sock.sendall(data(world.rank, count))
        with sock.makefile("rb", buffering=1) as stream:
            equal(np.frombuffer(stream.read(4 * count), "int32"), data(world.rank ^ 1, count))
    world.barrier()


def every_call(processes, crashed):
    """The last rank crashes once at the end, and so checks every result again on replay."""
    with reknit.init() as world:
        half = world.split(world.rank % 2, key=-world.rank, name="half")
        assert half.ranks == world.ranks[world.rank % 2 :: 2][::-1]
        quarter = half.split(0 if half.rank < 2 else None)
        assert quarter.ranks == half.ranks[:2] if half.rank < 2 else quarter is None
        twins = [world.split(0), world.split(0)]
        for number, twin in enumerate(twins):
            twin.send([number], twin.rank)
        assert [twin.recv(np.zeros(1, int), twin.rank)[0] for twin in reversed(twins)] == [1, 0]
        sock = open_relay(world)
        for group in (world, half):
            group.barrier(name="once in each")
            check_every_call(group)
        check_relay(world, sock, 5)
        if world.load_checkpoint().step == 0:
            check_relay(world, sock, 7)
            world.checkpoint(1)
        overlapping = [world.group(world.ranks[:3]), world.group(world.ranks[:-4:-1])]
        for group in filter(None, (world, half, quarter, *overlapping)):
            check_every_call(group)
        check_twins(world)
        check_relay(world, sock, 2_000_001)
        check_places(world, int(processes))
        if world.rank == world.size - 1 and first_time(crashed):
            os._exit(3)
    say("passed")


def differs_in_setup(crashed):
    """What a rank's first life sent in set-up stands, as with the world's own calls."""
    with reknit.init() as world:
        crashes = world.rank == 1 and first_time(crashed)
        name = "first" if crashes or world.rank == 0 else "a successor"
        assert world.split(0).allgather_object(name) == ["first", "first"]
        world.load_checkpoint()
        if crashes:
            os._exit(3)
        world.checkpoint(1)
    say("passed")


def check_refusals(refusals):
    for match, call in refusals.items():
        with raises(reknit.UsageError, match):
            call()


def misuse():
    one, frozen = np.zeros(1), np.broadcast_to(0.0, 1)
    with reknit.init() as world, socket.socket() as unconnected:
        group, peer = world.split(0), 1 - world.rank
        group.barrier(name="twice")
        pair = socket.socketpair()
        world.relay(pair[0], peer)
        check_refusals(
            {
                "to must be an integer from 0 to 1, not 2": lambda: world.send(one, 2),
                "source must be an integer from 0 to 1": lambda: group.recv(one, -1),
                "recv works in place.*read-only": lambda: world.recv(frozen, peer),
                "reduce works in place": lambda: world.reduce([1], root=world.rank),
                "xor is not defined for float64": lambda: world.reduce_scatter(one, "xor"),
                "a scalar has none": lambda: world.reduce_scatter(1.0),
                "2 counts that add up to 1": lambda: world.reduce_scatter(one, counts=[1, 1]),
                "counts must be a list": lambda: world.reduce_scatter(one, counts=1),
                "each of the 2 ranks, not 1": lambda: world.alltoall([one]),
                r"float64\[1\] and rank 1's is int64\[1\]": lambda: world.alltoall([one, [1]]),
                "only the first dimension may be 0": lambda: world.gather(np.zeros((1, 0))),
                "not a NoneType": lambda: world.scatter(None, world.rank),
                "must fill `out`": lambda: world.scatter(np.zeros(3), world.rank, out=one),
                "not supported": lambda: world.scatter(["a", "b"], world.rank),
                "in a group has no view": lambda: group.allreduce(one, view=True),
                "used already": lambda: group.barrier(name="twice"),
                "color must be an integer": lambda: world.split("red"),
                "key must be an integer of at most 32 bits": lambda: world.split(0, 2**31),
                "at least 1 rank": lambda: world.group([]),
                "rank 0 twice": lambda: world.group([0, 1, 0]),
                "each of ranks must be an integer from 0 to 1": lambda: world.group([0, 2]),
                "needs a socket": lambda: world.relay(5, peer),
                "not another rank": lambda: world.relay(pair[1], world.rank),
                "not a connected stream socket": lambda: world.relay(unconnected, peer),
                "relay.*already|already.*relay": lambda: world.relay(pair[1], peer),
            }
        )
        world.load_checkpoint()
        check_refusals({"before load_checkpoint": lambda: world.split(0)})
        assert world.group([peer]) is None
        check_messages(group)
    say("passed")


def elastic():
    one = np.zeros(2)
    with reknit.init() as world:
        for call in (
            lambda: world.send(one, 0),
            lambda: world.recv(one, 0),
            lambda: world.reduce(one),
            lambda: world.reduce_scatter(one),
            lambda: world.alltoall(one),
            lambda: world.gather(one),
            lambda: world.scatter(one),
            lambda: world.split(0),
            lambda: world.group([0]),
            lambda: world.relay(socket.socketpair()[0], 1 - world.rank),
        ):
            check_refusals({"this job is elastic: remove reknit.dev/min-workers": call})
        world.barrier()
    say("passed")


def shrinks(lost):
    """The middle one of three workers, each of two processes, goes for good."""
    with reknit.init() as world:
        world.load_checkpoint()
        while len(world.contributors) < 6 or world.checkpoint_due:
            world.checkpoint(0)
            world.barrier()
        say("whole", rank=world.rank, worker=int(os.environ["REKNIT_DIR"].rpartition("-")[2]))
        while world.rank // 2 == int(lost):
            time.sleep(1)
        present = [rank for rank in range(6) if rank // 2 != int(lost)]
        assert world.allreduce(np.array([world.rank], float), "avg") == np.mean(present)
        assert list(world.contributors) == present
        assert world.allgather(world.rank) == [r if r in present else None for r in range(6)]
        rows = world.allgather(data(world.rank, world.rank))
        all_equal([row for row in rows if row is not None], [data(r, r) for r in present])
        assert world.broadcast(np.array([world.rank]), root=2 * int(lost) + 1) == present[0]
        assert world.broadcast_object(world.rank, root=2 * int(lost) + 1) == present[0]
        world.checkpoint(1)
        assert list(world.active) == present and world.is_chief == (world.rank == present[0])
    say("passed")


def checkpoint_due():
    """A group fills the journal, but only a collective of the world can tell all ranks at once."""
    with reknit.init() as world:
        group = world.split(0)
        world.load_checkpoint()
        for _ in range(40):
            group.alltoall(np.zeros(MIB, "uint8"))
            check_messages(group)
            assert not world.checkpoint_due
        world.gather(1)
        assert world.checkpoint_due
        world.checkpoint(1)
        world.gather(1)
        assert not world.checkpoint_due
    say("passed")


def outrun(world, held, send, receive):
    """Rank 0 has far more to send than its journal holds. Rank 1 reads nothing until it waits."""
    world.load_checkpoint()
    if world.rank == 1:
        poll_until(Path(held).exists, "the sender to be held back")
    for number in range(100):
        letter = np.full(MIB, number, "uint8")
        if world.rank == 1:
            equal(receive(), letter)
            continue
        # The first ones may be slow for want of a link.
        alarm = threading.Timer(0.3 if number > 4 else None, Path(held).touch)
        alarm.start()
        send(letter)
        alarm.cancel()


def runs_ahead(held):
    with reknit.init() as world:
        room = np.empty(MIB, "uint8")
        outrun(world, held, lambda letter: world.send(letter, 1), lambda: world.recv(room, 0))
    say("passed")


def relays_ahead(held):
    with reknit.init() as world:
        sock = open_relay(world)
        read = functools.partial(sock.recv, MIB, socket.MSG_WAITALL)
        outrun(world, held, sock.sendall, lambda: np.frombuffer(read(), "uint8"))
    say("passed")


def writes_before_reading():
    """Both are further ahead than a sender may be, so each waits for the other."""
    with reknit.init() as world:
        sock, relayed = socket.socketpair()
        world.relay(relayed, 1 - world.rank)
        world.load_checkpoint()
        sock.sendall(bytes([world.rank]) * 16 * MIB)
        assert sock.recv(16 * MIB, socket.MSG_WAITALL) == bytes([1 - world.rank]) * 16 * MIB
    say("passed")


def drifts(lost):
    """Each life brings another input, so a replaced rank gets another sum than its peer had."""
    with reknit.init() as world:
        group = world.split(0)
        if world.load_checkpoint().step == 0:
            world.checkpoint(1)
        total = group.allreduce(np.array([os.getpid()]))
        world.barrier()
        if world.rank == 1 and first_time(lost):
            os.killpg(0, signal.SIGKILL)
        world.checkpoint(2)
        assert world.allgather(total) == [total] * 2
    say("passed")


def relays_too_much(crashed):
    """Rank 0 is blocked in a read when the job rolls back."""
    with reknit.init() as world:
        sock = open_relay(world)
        world.load_checkpoint()
        for turn in range(24):
            if turn == 23 and world.rank == 1 and first_time(crashed):
                os._exit(3)
            try:
                sock.sendall(bytes([turn]) * 4 * MIB)
                got = sock.recv(4 * MIB, socket.MSG_WAITALL)
            except ConnectionError:
                got = b""
            world.barrier()
            assert got == bytes([turn]) * 4 * MIB
    say("passed")


def waits_for_good():
    """Another thread might yet send, so the sidecars cannot call this a mismatch."""
    world = reknit.init()
    world.recv(four(), 1 - world.rank, async_op=True).wait()


def four():
    return np.zeros(4, "float32")


def recv_and_send(group, odd):
    group.recv(four(), (group.rank - 1) % group.size)
    group.send(four(), (group.rank + 1) % group.size)


def wrong_size(group, odd):
    if group.rank == 0:
        group.send(four(), 1)
    elif odd:
        group.recv(np.zeros(5, "float32"), 0)


# Each is given the world or a group of all its ranks, and whether this rank is the odd one out.
DISAGREEMENTS = {
    "root": lambda group, odd: group.gather(four(), root=int(odd)),
    "kind": lambda group, odd: (group.alltoall if odd else group.reduce_scatter)(four()),
    "blocks": lambda group, odd: group.reduce_scatter(four(), counts=[1 + odd, 2 - odd, 1]),
    "name": lambda group, odd: group.reduce(four(), name="odd" if odd else "even"),
    "size": wrong_size,
    "unsent": lambda group, odd: group.recv(four(), 0) if odd else group.allreduce(four()),
    "unreceived": lambda group, odd: odd and group.send(four(), 0),
    "skipped": lambda group, odd: odd or group.allreduce(four()),
    "circle": recv_and_send,
    "scatter": lambda group, odd: group.scatter(four(), root=int(odd)),
}


def disagrees(way, where):
    world = reknit.init()
    group = world.split(0) if where == "group" else world
    world.load_checkpoint()
    try:
        DISAGREEMENTS[way](group, world.rank == 1)
        world.checkpoint(1)
    except reknit.MismatchError as error:
        say("mismatch", rank=world.rank, text=str(error))
        if way != "scatter":  # which the trainers find out, and not the sidecars
            raise
    world.finalize()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
