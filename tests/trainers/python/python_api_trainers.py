"""The trainers of test_python_api.py. The first argument names one, and the others go to it."""

import contextlib
import functools
import gc
import json
import os
import re
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np
import reknit

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
UFUNCS = {"sum": np.add, "avg": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def equal(actual, expected, what=""):
    same = actual.dtype == expected.dtype and np.array_equal(actual, expected)
    assert same, f"{what}: {actual!r} is not {expected!r}"


@contextlib.contextmanager
def raises(kind, match=""):
    """As pytest's, which is too slow to import in every trainer."""
    try:
        yield
    except kind as error:
        assert re.search(match, str(error)), error
    else:
        raise AssertionError(f"no {kind.__name__} with {match!r}")


def say(event, **fields):
    """On a line of its own, even in the middle of another rank's traceback."""
    os.write(1, f"\n{json.dumps({'event': event, **fields})}\n".encode())


def wait_for_file(path):
    while not Path(path).exists():
        time.sleep(0.01)


def first_time(path):
    """True once, however often the trainer is started."""
    if Path(path).exists():
        return False
    Path(path).touch()
    return True


def in_world(body):
    def trainer(*arguments):
        with reknit.init() as world:
            body(world, *arguments)
        say("passed", rank=world.rank)

    return trainer


def refused(pattern):
    return raises(reknit.UsageError, match=pattern)


def sample(dtype, count, rank):
    """Numbers so small that every sum and product of three is exact, in any order."""
    low = 0 if np.dtype(dtype).kind in "ub" else -4
    high = 2 if dtype == "bool" else 5
    return np.random.default_rng([count, rank]).integers(low, high, count).astype(dtype)


def reduced(inputs, op):
    total = functools.reduce({**UFUNCS, **BITWISE}[op], inputs)
    if op == "avg":
        return (total.astype(np.float64) / len(inputs)).astype(total.dtype)
    return total


@in_world
def every_type_and_operator(world):
    import ml_dtypes  # noqa: F401 (it gives NumPy bfloat16)

    world.load_checkpoint()
    for dtype in ["bool", *INTEGERS, *FLOATS]:
        for count in (0, 1, 7, 300_001):
            inputs = [sample(dtype, count, rank) for rank in range(world.size)]
            for op in [*UFUNCS, *BITWISE]:
                array = inputs[world.rank].copy()
                if (op in BITWISE and dtype in FLOATS) or (op, dtype) == ("avg", "bool"):
                    with refused(f"{op} is not defined for {dtype}"):
                        world.allreduce(array, op)
                else:
                    assert world.allreduce(array, op) is array
                    equal(array, reduced(inputs, op), f"{op} of {dtype}[{count}]")
            equal(world.broadcast(inputs[world.rank].copy(), root=1), inputs[1])
            for block, expected in zip(world.allgather(inputs[world.rank]), inputs, strict=True):
                equal(block, expected)
        world.checkpoint(1)


@in_world
def layouts(world):
    grid = np.arange(12.0).reshape(3, 4)
    mine = np.array(grid, order="CF"[world.rank])
    equal(world.allreduce(mine), 2 * grid)
    equal(world.allgather(mine)[1], 2 * grid)

    whole = np.arange(6)
    world.allreduce(whole[::-2], async_op=True)
    world.barrier()
    equal(whole, np.array([0, 2, 2, 6, 4, 10]))

    swapped = np.array([1, 300], "><"[world.rank] + "i4")
    assert world.allreduce(swapped).tolist() == [2, 600]
    unaligned = world.empty(17, np.uint8)[1:].view(np.float64)
    unaligned[:] = 1.5
    assert world.allreduce(unaligned).tolist() == [3, 3]

    equal(world.allreduce(np.array(world.rank + 1.0)), np.array(3.0))
    assert [(each.shape, int(each)) for each in world.allgather(world.rank)] == [((), 0), ((), 1)]
    uneven = world.allgather(np.full((3 * world.rank, 2, 5), 7, np.int16))
    equal(uneven[0], np.empty((0, 2, 5), np.int16))
    equal(uneven[1], np.full((3, 2, 5), 7, np.int16))


@in_world
def objects_and_properties(world):
    assert (world.size, world.local_rank, world.is_chief) == (3, 0, world.rank == 0)
    assert world.active == world.contributors == (0, 1, 2)
    assert os.environ["RANK"] == str(world.rank)
    assert not world.replaying and not world.checkpoint_due

    value = {"rank": world.rank, "array": np.arange(100_000 * world.rank), "text": "é\0"}
    for rank, got in enumerate(world.allgather_object(value, name="all")):
        assert (got["rank"], got["text"]) == (rank, "é\0")
        equal(got["array"], np.arange(100_000 * rank))
    unpicklable = threading.Lock()
    assert world.broadcast_object("two" if world.rank == 2 else unpicklable, root=2) == "two"
    assert world.broadcast_object(None, async_op=True).wait() is None
    assert world.load_checkpoint() == reknit.Checkpoint(0, None, None)


@in_world
def asynchronous(world):
    world.load_checkpoint()
    arrays = [np.full(3, number) for number in range(700)]
    works = [world.allreduce(array, async_op=True) for array in arrays]
    for number in np.random.default_rng(world.rank).permutation(len(works)):
        assert works[number].wait() is arrays[number]
        assert works[number].is_completed()
        equal(arrays[number], np.full(3, 2 * number))

    for _ in range(600):  # nothing but the package keeps these arrays
        world.allreduce(np.ones(1000), async_op=True)
    last = world.allgather(np.ones(world.rank), async_op=True)
    while not last.is_completed():
        time.sleep(0.001)
    assert [len(block) for block in last.wait()] == [0, 1]

    results = []
    works = [world.allreduce(np.full(50_000, number), async_op=True) for number in range(8)]
    waiters = [threading.Thread(target=lambda w=w: results.append(w.wait()[0])) for w in works]
    for waiter in waiters:
        waiter.start()
    world.barrier()
    for waiter in waiters:
        waiter.join()
    assert sorted(results) == list(range(0, 16, 2))


def shared_memory():
    with reknit.init() as world:
        world.load_checkpoint()
        for step in range(40):  # far more than fits, unless it is used again
            array = world.empty((1024, 1024), np.float32)
            array[:] = step
            view = world.allreduce(array, view=True)
            assert view.shape == array.shape and not view.flags.writeable
            assert (view == 2 * step).all() and (array == step).all()
            world.checkpoint(step + 1)
        assert world.empty((0, 3)).shape == (0, 3)
        with raises(reknit.NoMemoryError, match="GiB"):
            world.empty(2**32, np.uint8)
        with raises(reknit.NoMemoryError, match="MiB"):
            world.allreduce(np.zeros(100 * 2**20, np.uint8), view=True)
        view = world.allreduce(array[0], view=True)
    del world
    gc.collect()
    assert (array == 39).all() and len(view.tobytes()) == 4096
    say("passed")


def misuse():
    for must_match, pattern in [
        ({"a=b": 1}, "'='"),
        ({"reknit": 1}, "reserved"),
        ({"long": "x" * 5000}, "more than 4095 bytes"),
        ({1: 1}, "must be a string"),
        (["list"], "must be a dict"),
    ]:
        with refused(pattern):
            reknit.init(must_match=must_match)
    world = reknit.init()
    ones = np.ones(2)
    world.barrier(name="once")
    for call, pattern in [
        (reknit.init, "only once"),
        (lambda: world.allreduce(ones, name="once"), 'name="once".*used already'),
        (lambda: world.allreduce(ones, name="a\0b"), "NUL"),
        (lambda: world.allreduce(ones, "median"), "unknown operator 'median'"),
        (lambda: world.allreduce([1, 2]), "not a list"),
        (lambda: world.allreduce(np.frombuffer(bytes(8))), "read-only"),
        (lambda: world.allreduce(np.ones(2, complex)), "complex128 are not supported"),
        (lambda: world.allgather(np.array([None])), "object are not supported"),
        (lambda: world.allgather(np.ones((2, 0))), "only the first dimension"),
        (lambda: world.broadcast(ones, root=2**32), "from 0 to 1"),
        (lambda: world.broadcast_object(1, root=-1), "from 0 to 1"),
        (lambda: world.empty(-1), "dimension"),
        (lambda: world.checkpoint(1), "load_checkpoint first"),
    ]:
        with refused(pattern):
            call()
    world.load_checkpoint()
    with refused("only once"):
        world.load_checkpoint()
    with refused("step must be an integer"):
        world.checkpoint(-1)
    with raises(TypeError, match="pickle"):
        world.checkpoint(1, local=threading.Lock())
    equal(world.allreduce(ones, name="once"), np.full(2, 2.0))
    world.finalize()
    world.finalize()
    with refused("follow finalize"):
        world.barrier()
    say("passed")


@in_world
def checkpoint_and_crash(world, marker):
    grid = np.arange(6.0).reshape(2, 3)
    assert world.allgather_object(world.rank, name="ranks") == [0, 1]
    saved = world.load_checkpoint()
    if saved.step:
        assert saved.step == 7 and saved.local == {"rank": 1} and world.replaying
        expected = [2 * grid, grid.T, grid[:, ::2], 2 * grid, np.empty(0)]
        for array, wanted in zip(saved.shared, expected, strict=True):
            equal(array, wanted)
            assert array.flags.writeable and array.flags.aligned
        say("restored")
    else:
        view, in_flight = world.allreduce(grid, view=True), grid.copy()
        world.allreduce(in_flight, async_op=True)
        shared = [view, grid.T, grid[:, ::2], in_flight, np.empty(0)]
        world.checkpoint(7, shared=shared, local={"rank": 1} if world.rank else None)
    equal(world.allreduce(np.array([world.rank + 1])), np.array([3]))
    if world.rank == 1 and first_time(marker):
        os.kill(os.getpid(), signal.SIGKILL)
    world.barrier()
    assert not world.replaying


@in_world
def checkpoint_due(world):
    """Rank 0 sees each call complete early, and must not see the flag any earlier for it."""
    world.load_checkpoint()
    history = []
    for step in range(40):
        works = [world.allreduce(np.ones(2**17), async_op=True) for _ in range(2)]
        while world.rank == 0 and not works[1].is_completed():
            time.sleep(0.001)
        history.append(world.checkpoint_due)
        for work in works:
            work.wait()
            history.append(world.checkpoint_due)
        if world.checkpoint_due:
            world.checkpoint(step + 1)
            assert not world.checkpoint_due
    assert any(history) and world.allgather_object(history) == [history, history]


def count_connections():
    """To the sidecar. The bells are sockets too, but their closing tells it nothing."""
    count = 0
    for path in Path("/proc/self/fd").iterdir():
        if "socket:" in os.path.realpath(path):
            with socket.socket(fileno=os.dup(int(path.name))) as found:
                count += found.type == socket.SOCK_SEQPACKET
    return count


@in_world
def forks_and_crashes(world, marker):
    """The child lives on until its parent's next life has joined."""
    if first_time(marker):
        done, tell = os.pipe()
        in_parent = count_connections()
        if os.fork() == 0:
            with refused("forked child"):
                world.barrier()
            with refused("forked child"):
                reknit.init()
            say("child", sockets=count_connections(), parents=in_parent)
            os.write(tell, b"x")
            wait_for_file(f"{marker}.again")
            os._exit(0)
        os.close(tell)
        os.read(done, 1)
        os.kill(os.getpid(), signal.SIGKILL)
    Path(f"{marker}.again").touch()


@in_world
def interrupted_call(world, marker):
    array = np.array([world.rank + 1])
    if world.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        with raises(KeyboardInterrupt):
            world.allreduce(array)
        Path(marker).touch()
    else:
        wait_for_file(marker)
        world.allreduce(array)
    world.barrier()
    assert array[0] == 3


def interrupted_init(marker):
    """One worker stays away until the other has been interrupted while it waits in init."""
    if os.environ["REKNIT_DIR"].endswith("0"):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with raises(KeyboardInterrupt):
            reknit.init()
        Path(marker).touch()
    wait_for_file(marker)
    with reknit.init() as world:
        world.barrier()
    say("passed")


def exits(how, marker):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with reknit.init() as world:
        world.barrier()
        if first_time(marker):
            if how == "sigterm":
                signal.raise_signal(signal.SIGTERM)
            elif how == "exception":
                raise RuntimeError("on purpose")
            elif how == "calls_in_flight":
                world.barrier(async_op=True)
        say("exiting")
        sys.exit(0)


DISAGREEMENTS = {
    "kind": lambda world, odd: world.barrier() if odd else world.allreduce(np.ones(2)),
    "count": lambda world, odd: world.allreduce(np.ones(500_000 if odd else 2)),
    "type": lambda world, odd: world.allreduce(np.ones(2, "int64" if odd else "float64")),
    "op": lambda world, odd: world.allreduce(np.ones(2), "max" if odd else "sum"),
    "root": lambda world, odd: world.broadcast(np.ones(2), root=int(odd)),
    "name": lambda world, odd: world.barrier(name="b" if odd else "a"),
    "columns": lambda world, odd: world.allgather(np.ones((2, 4 if odd else 3))),
    "step": lambda world, odd: world.checkpoint(2 if odd else 1),
    "finalize": lambda world, odd: world.finalize() if odd else world.barrier(),
    "object_root": lambda world, odd: world.broadcast_object(1, root=int(odd)),
}


def disagrees(way):
    world = reknit.init()
    world.load_checkpoint()
    try:
        DISAGREEMENTS[way](world, world.rank == 1)
    except reknit.MismatchError as error:
        say("mismatch", rank=world.rank, text=str(error))
        if way != "object_root":
            with raises(reknit.MismatchError):
                world.barrier()
            raise
    world.finalize()


def differs():
    data = "v2" if os.environ["REKNIT_DIR"].endswith("1") else "v1"
    try:
        reknit.init(must_match={"same": {"a\nb", "c", "d"}, "data": data})
    except reknit.MismatchError as error:
        say("mismatch", text=str(error))
        raise


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
