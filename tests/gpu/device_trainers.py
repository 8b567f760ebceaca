"""Trainers with buffers on the device: device_trainers.py NAME [ARGUMENT...]"""

import ctypes
import hashlib
import json
import os
import socket
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import reknit

WORKER = Path(os.environ["REKNIT_DIR"]).name
CONTROLS = Path(os.environ["DOUBLE_DIR"])
STEPS = int(os.environ.get("STEPS", "6"))
# NCCL refuses two ranks on one card, unless it takes them for two hosts.
os.environ["NCCL_HOSTID"] = f"{WORKER}-{os.environ.get('LOCAL_RANK')}"
if (CONTROLS / f"{WORKER}.old-nccl").exists():
    os.environ["DOUBLE_NCCL_VERSION"] = "22501"
if (CONTROLS / f"{WORKER}.other-algorithm").exists():
    os.environ["NCCL_ALGO"] = "Tree"

from driver import Buffer, Stream, take_all_memory, use_device  # noqa: E402


def mark(event, **fields):
    line = json.dumps({"event": event, "pod": WORKER, "pid": os.getpid(), **fields})
    os.write(1, f"{line}\n".encode())


def pass_point(point):
    path = CONTROLS / f"{WORKER}.{point}"
    if path.exists():
        mark("trainer_held", point=point)
    while path.exists():
        time.sleep(0.005)


def values(rank, step, count):
    """Whole numbers, whose sum is the same in any order."""
    return (np.arange(count) * (rank + 3) + step) % 251


def check(buffer, expected):
    np.testing.assert_array_equal(buffer.get(), expected)


def refused(text, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except reknit.UsageError as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"{text!r} was not refused")


def train(world, stream):
    """Checks every result against the ranks that took part in it."""
    calls = world.on_stream(stream)
    count = 70_001
    gradient, seed = Buffer(stream, count), Buffer(stream, 3, np.int64)
    own, gathered = Buffer(stream, 5, np.int16), Buffer(stream, (world.size, 5), np.int16)
    digest = calls.broadcast(seed.put(world.rank + 7), world.size - 1).get().tobytes()
    saved = world.load_checkpoint()
    digest = saved.shared or digest
    for step in range(saved.step, STEPS):
        pass_point(f"step-{step}")
        work = world.allreduce(gradient.put(values(world.rank, step, count)), async_op=True)
        check(work.wait(), sum(values(rank, step, count) for rank in world.contributors))
        calls.allgather(own.put(world.rank + step + 1), gathered)
        present = world.contributors
        check(gathered, [[(r + step + 1) * (r in present)] * 5 for r in range(world.size)])
        calls.broadcast(seed.put(world.rank), 1)
        check(seed, [1 if 1 in world.contributors else world.contributors[0]] * 3)
        if step % 20 == 0:
            mark("trainer_step", step=step)
        digest = hashlib.sha256(digest + gradient.get().tobytes()).digest()
        if step % 2 or world.checkpoint_due:
            world.checkpoint(step + 1, shared=digest)
    mark("trainer_result", rank=world.rank, hash=digest.hex(), ranks=len(world.contributors))


def noise(rank, step, count):
    """Fractions, whose sum depends on its order."""
    return np.random.default_rng([rank, step]).random(count, np.float32)


def in_groups(world, stream):
    """On four ranks, of which each of two groups lacks one. Tells what each call gave."""
    count, rank = 30_000, world.rank  # so that a staged allreduce has two rounds
    front, back = world.split(0 if rank < 3 else None), world.group([3, 2, 1])
    whole, third, quarter = (Buffer(stream, count // parts) for parts in (1, 3, 4))

    def saw(call, buffer, expected):
        got = buffer.get()
        np.testing.assert_allclose(got, expected, rtol=1e-6)
        digest = hashlib.sha256(got.tobytes()).hexdigest()[:16]
        mark("trainer_saw", call=call, hash=digest, as_host=np.array_equal(got, expected))

    def block_of(group, step):
        total = sum(noise(member, step, count) for member in group.ranks)
        return np.split(total, group.size)[group.rank]

    def make_calls(point, step):
        pass_point(point)
        own = noise(rank, step, count)
        if front:
            front.allreduce(whole.put(own))
            saw(f"{point} allreduce", whole, sum(noise(r, step, count) for r in front.ranks))
            assert front.allreduce(np.ones(count)).sum() == 3 * count
            front.on_stream(stream).allgather(third.put(rank + step), whole)
            saw(f"{point} allgather", whole, np.repeat(np.arange(3) + step, count // 3))
        if back:
            saw(f"{point} broadcast", back.broadcast(whole.put(own), 2), noise(1, step, count))
            back.on_stream(stream).reduce_scatter(whole.put(own), third)
            saw(f"{point} reduce_scatter {rank}", third, block_of(back, step))
        world.gather(own[:1], step % 4)  # so that the ranks have sent unlike numbers of messages
        world.on_stream(stream).reduce_scatter(whole.put(own), quarter)
        saw(f"{point} world {rank}", quarter, block_of(world, step))

    make_calls("first", STEPS)
    make_calls("set-up", STEPS + 1)
    start = world.load_checkpoint().step
    mark("trainer_loaded", step=start)
    for step in range(start, STEPS):
        make_calls(f"step-{step}", step)
        if step % 2 or world.checkpoint_due:
            world.checkpoint(step + 1, shared=b"nothing")
    mark("trainer_result", rank=rank)


def out_of_step(world, stream):
    """What messages allow, and NCCL alone would not."""
    rank, (one, other) = world.rank, [Buffer(stream, 4) for _ in range(2)]
    first, second = world.group([0, 1], "first"), world.group([0, 1], "second")
    world.load_checkpoint()
    calls = [(first, one.put(1)), (second, other.put(2))][:: -1 if rank else 1]
    for work in [group.allreduce(buffer, async_op=True) for group, buffer in calls]:
        work.wait()
    check(one, 2)
    check(other, 4)
    if rank == 0:
        works = [world.recv(one, 1, async_op=True), first.allreduce(other, async_op=True)]
        check(works[1].wait(), 8)
        check(works[0].wait(), 8)
    else:
        world.send(first.allreduce(other), 0)
    mixed = first.allreduce(one.put(1) if rank else np.ones(4, np.float32))
    assert (mixed.get() if rank else mixed).tolist() == [2] * 4
    mark("trainer_result", rank=rank)


def without_checkpoints(world, stream):
    group, buffer = world.group([0, 1]), Buffer(stream, 500_000)
    if not world.load_checkpoint().step:
        world.checkpoint(1, shared=b"nothing")
    for step in range(STEPS):
        if (CONTROLS / f"{WORKER}.on-host").exists():
            assert (group.allreduce(np.full(500_000, step, np.float32)) == 2 * step).all()
        else:
            check(group.allreduce(buffer.put(step)), 2 * step)
    pass_point("end")
    mark("trainer_result", rank=world.rank)


def many_groups(world, stream):
    buffer = Buffer(stream, 1)
    for number in [*range(34), 0, 33]:
        check(world.group([0, 1], str(number)).allreduce(buffer.put(number)), 2 * number)
    mark("trainer_result", rank=world.rank)


def many_groups_in_two_epochs(world, stream):
    """Rank 2 is in none of them."""
    buffer = Buffer(stream, 1)
    world.load_checkpoint()
    for number in range(34):
        pass_point(f"group-{number}")
        if group := world.group([0, 1], str(number)):
            check(group.allreduce(buffer.put(number)), 2 * number)
    pass_point("end")
    mark("trainer_result", rank=world.rank)


def one_call_in_a_group(world, stream):
    world.load_checkpoint()
    if group := world.group([0, 1]):
        group.barrier()  # opens the links that messages take
        pass_point("call")
        check(group.allreduce(Buffer(stream, 4).put(1)), 2)
    pass_point("end")
    world.barrier()
    mark("trainer_result", rank=world.rank)


def differing_calls(world, stream):
    group = world.group([0, 1])
    group.allreduce(Buffer(stream, 4 + world.rank).put(1))


def barrier_and_allreduce(world, stream):
    if world.rank:
        world.allreduce(Buffer(stream, 4).put(1))
    else:
        world.barrier()


def waiting_in_a_circle(world, stream):
    world.group([0, 1], f"of {world.rank}").allreduce(Buffer(stream, 4).put(1))


def frees_meanwhile(world, stream):
    """The first life of rank 0 frees memory while its allreduce hangs."""
    buffer, spare = Buffer(stream, 4).put(1), Buffer(stream, 4)
    work = world.allreduce(buffer, async_op=True)
    if world.rank == 0:
        pass_point("free")
        spare.free()
    check(work.wait(), world.size)
    mark("trainer_result", rank=world.rank)


def every_call(world, stream):
    calls, rank, size = world.on_stream(stream), world.rank, world.size
    ranks = np.arange(size)
    # Each is larger than the last, so that the pinned memory comes in several pieces.
    for count, dtype, op, expected in [
        (1, np.float32, "sum", (ranks + 1).sum()),
        (1_001, np.float16, "sum", (ranks + 1).sum()),
        (50_001, np.int32, "max", size),
        (60_001, np.int64, "min", 1),
        (200_001, np.float32, "prod", (ranks + 1).prod()),
        (700_001, np.int16, "sum", (ranks + 1).sum()),
        (700_001, np.int32, "xor", np.bitwise_xor.reduce(ranks + 1)),
    ]:
        check(world.allreduce(Buffer(stream, count, dtype).put(rank + 1), op), expected)
    # NCCL scales each input before it adds them, so a third of 1 + 2 + 3 need not be 2.
    mean = world.allreduce(Buffer(stream, 9_001, np.float64).put(rank + 1), "avg").get()
    np.testing.assert_allclose(mean, (ranks + 1).mean(), rtol=1e-15)
    one, each, other = Buffer(stream, 1), Buffer(stream, size), Buffer(stream, size)
    check(world.broadcast(one.put(rank), root=2), 2)
    check(calls.allgather(one.put(rank), each), ranks)
    check(calls.reduce_scatter(each.put(ranks), one), rank * size)
    check(calls.alltoall(each.put(ranks + 10 * rank), other), rank + 10 * ranks)
    check(world.reduce(one.put(1), root=1), size if rank == 1 else 1)
    calls.gather(one.put(rank), each.put(-1) if rank == 0 else None)
    check(each, ranks if rank == 0 else ranks + 10 * rank)
    check(calls.scatter(each.put(ranks * 2) if rank == 1 else None, one, 1), rank * 2)
    # A recv that waits must not hold up the send behind it.
    receiving = world.recv(one, (rank - 1) % size, async_op=True)
    world.send(Buffer(stream, 1).put(rank), (rank + 1) % size)
    check(receiving.wait(), (rank - 1) % size)
    half = world.split(rank % 2)
    check(half.allreduce(one.put(rank)), sum(half.ranks))
    mark("trainer_result", rank=rank)


def in_order(world, stream):
    """A call returns at once, reads its input only when the stream gets there, and keeps order."""
    buffers = [Buffer(stream, 100).put(0) for _ in range(3)]
    world.allreduce(buffers[0])
    go_on = stream.block()
    on_host = np.ones(4)
    works = [world.allreduce(buffer.put(world.rank + 1), async_op=True) for buffer in buffers]
    works.append(world.allreduce(on_host, async_op=True))
    assert not any(work.is_completed() for work in works)
    go_on.set()
    assert works[-1].wait().tolist() == [world.size] * 4
    for buffer in buffers:
        check(buffer, world.size * (world.size + 1) / 2)
    many = [Buffer(stream, 1, np.int32).put(n) for n in range(300)]
    for n, work in enumerate([world.allreduce(buffer, async_op=True) for buffer in many]):
        check(work.wait(), n * world.size)
    mark("trainer_result", rank=world.rank)


def bad_arguments(world, stream):
    calls, buffer = world.on_stream(stream), Buffer(stream, (2, 3))

    def described(**changes):
        interface = {**buffer.__cuda_array_interface__, **changes}
        return type("Described", (), {"__cuda_array_interface__": interface})()

    host = np.zeros(6, np.float32)
    refused("not device memory", world.allreduce, described(data=(host.ctypes.data, False)))
    refused("contiguous", world.allreduce, described(strides=(4, 8)))
    refused("read-only", world.allreduce, described(data=(buffer.address.value, True)))
    refused("__cuda_array_interface__", calls.allreduce, host)
    refused("must have 12 elements", calls.allgather, buffer, buffer)
    refused("on_stream", world.allgather, buffer)
    refused("no view", world.allreduce, buffer, view=True)
    refused("a stream", world.on_stream, "default")
    check(world.allreduce(buffer.put(1)), world.size)
    check(world.on_stream(0).allreduce(buffer), world.size**2)
    world.allreduce(described(shape=(0, 3), data=(0, False)))
    if not os.environ.get("REKNIT_TEST_GPU"):
        use_device(1)
        refused("on GPU 1, and this process uses GPU 0", world.allreduce, Buffer(stream, 1))
    mark("trainer_result", rank=world.rank)


def closes_early(world, stream):
    """The first life of rank 0 closes the world while its allreduce hangs."""
    buffer = Buffer(stream, 4).put(1)
    work = world.allreduce(buffer, async_op=True)
    if (CONTROLS / f"{WORKER}.close").exists():
        pass_point("close")
        world._session.library.reknit_close(world._session.handle)
        check(buffer, 1)
        mark("trainer_closed")
        os._exit(75)
    check(work.wait(), world.size)
    mark("trainer_result", rank=world.rank)


def from_new_threads(world, stream):
    """None has a current context."""
    buffer = Buffer(stream, 4).put(1)
    results = []
    for _ in range(2):
        thread = threading.Thread(target=lambda: results.append(world.allreduce(buffer)))
        thread.start()
        thread.join()
    assert results == [buffer] * 2
    mark("trainer_result", rank=world.rank)


def with_a_capture(world, stream):
    captured = Stream()
    buffer, other = Buffer(stream, 4).put(1), Buffer(captured, 4)
    with captured.capture():
        refused("captured into a CUDA graph", world.allreduce, other)
    world.allreduce(buffer)
    go_on = stream.block()
    work = world.allreduce(buffer, async_op=True)
    with captured.capture():
        go_on.set()
        work.wait()
    check(buffer, world.size**2)
    mark("trainer_result", rank=world.rank)


def with_torchs_stream(world, stream):
    """A tensor of torch's names no stream, so the call must ask torch for the current one."""
    tensor = Buffer(stream, 4)
    del tensor.__cuda_array_interface__["stream"]
    tensor.device = "cuda:0"
    cuda = SimpleNamespace(current_stream={"cuda:0": stream}.get)
    sys.modules["torch"] = SimpleNamespace(Tensor=Buffer, cuda=cuda)
    go_on = stream.block()
    work = world.allreduce(tensor.put(1), async_op=True)
    threading.Timer(0.3, go_on.set).start()  # by when a call on another stream has read rubbish
    check(work.wait(), world.size)
    mark("trainer_result", rank=world.rank)


def averages_alone(world, stream):
    count = 32 * 4096 + 1  # one more than NCCL's 32 blocks share evenly
    check(world.allreduce(Buffer(stream, count).put(7), "avg"), 7)
    mark("trainer_result", rank=world.rank)


def one_call(world, stream):
    check(world.allreduce(Buffer(stream, 4).put(1)), world.size)
    mark("trainer_result", rank=world.rank)


def tell_variables(*_):
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    nvls, collnet = (getenv(b"NCCL_%s_ENABLE" % name).decode() for name in (b"NVLS", b"COLLNET"))
    mark("trainer_result", nvls=nvls, collnet=collnet)


def same_sums(world, stream):
    """Adds up the same fractions in each step, at sizes for which NCCL has different algorithms."""
    counts = json.loads(os.environ["COUNTS"])
    buffers = [(Buffer(stream, count), noise(world.rank, 0, count)) for count in counts]
    for step in range(world.load_checkpoint().step, STEPS):
        pass_point(f"step-{step}")
        sums = [world.allreduce(buffer.put(own)).get().tobytes() for buffer, own in buffers]
        mark("trainer_saw", step=step, hash=hashlib.sha256(b"".join(sums)).hexdigest())
        world.checkpoint(step + 1, shared=b"nothing")


def fills_the_device(world, stream):
    buffer = Buffer(stream, 500_000)
    check(world.allreduce(buffer.put(1)), world.size)
    take_all_memory()
    world.load_checkpoint()
    pass_point("call")
    check(world.allreduce(buffer.put(1)), world.size)
    mark("trainer_result", rank=world.rank)


def mixed(world, stream):
    world.allreduce(Buffer(stream, 4).put(1) if world.rank else np.ones(4, np.float32))


def scatter_sum(world, stream, own, on_host):
    if on_host:
        return world.reduce_scatter(own)
    block = Buffer(stream, len(own) // world.size)
    return world.on_stream(stream).reduce_scatter(Buffer(stream, len(own)).put(own), block).get()


def mixed_blocks(world, stream):
    scatter_sum(world, stream, np.ones(4, np.float32), on_host=world.rank == 0)


def scatters_sums(world, stream):
    world.load_checkpoint()
    for step in range(3):
        on_host = (CONTROLS / f"{WORKER}.on-host").exists()
        got = scatter_sum(world, stream, noise(world.rank, step, 4000), on_host)
        total = sum(noise(rank, step, 4000) for rank in range(world.size))
        np.testing.assert_allclose(got, np.split(total, world.size)[world.rank], rtol=1e-6)
        digest = hashlib.sha256(got.tobytes()).hexdigest()
        mark("trainer_saw", call=f"{step} {world.rank}", hash=digest)
    pass_point("end")
    mark("trainer_result", rank=world.rank)


def host_reads_device(_, stream):
    ctypes.string_at(Buffer(stream, 1).address.value, 1)


def with_a_relay(world, stream):
    """The votes on a reduce-scatter go between the same two ranks as the relay's bytes."""
    own, relayed = socket.socketpair()
    world.relay(relayed, 1 - world.rank)
    world.load_checkpoint()
    whole, half = Buffer(stream, 8), Buffer(stream, 4)
    for step in range(20):
        check(world.on_stream(stream).reduce_scatter(whole.put(step), half), [2 * step] * 4)
        own.sendall(bytes([step]))
        assert own.recv(1) == bytes([step])
    mark("trainer_result", rank=world.rank)


def main(trainers):
    mark("trainer_started")
    if library := os.environ.get("PRELOADED_NCCL"):
        ctypes.CDLL(library)
    pass_point("start")
    use_device(0)
    trainer = trainers[sys.argv[1]]
    if os.environ.get("END") == "finalize":
        trainer(world := reknit.init(), Stream())
        world.finalize()
    else:
        with reknit.init() as world:
            trainer(world, Stream())


if __name__ == "__main__":
    main(globals())
