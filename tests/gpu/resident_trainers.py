"""Trainers with live state whose results stay on the device: resident_trainers.py NAME

A file WORKER.POINT-STEP holds a trainer at that point. With .trainer or .worker after the name, the
first process to come there kills that.
"""

import contextlib
import os
import signal

import numpy as np
import resident_model as model
from device_trainers import CONTROLS, STEPS, WORKER, check, main, mark, pass_point, refused
from driver import Buffer, Stream
from reknit._core import lending
from reknit._core.arguments import op_code, type_code


def come_to(point, step):
    for what, kill, target in [("trainer", os.kill, os.getpid()), ("worker", os.killpg, 0)]:
        with contextlib.suppress(FileNotFoundError):
            (CONTROLS / f"{WORKER}.{point}-{step}.{what}").unlink()
            kill(target or os.getpgrp(), signal.SIGKILL)
    pass_point(f"{point}-{step}")


def start(world, source, result, count=None, op="sum"):
    session = world._session
    count = count or source.__cuda_array_interface__["shape"][0]
    codes = type_code(np.dtype(np.float32)), op_code(op)
    return session.start(
        session.library.reknit_allreduce,
        (source.address.value, result.address.value, count, *codes),
        lambda _: result,
        stream=source.stream.cuda_stream,
        flags=lending.RESIDENT_RESULT,
    )


def lend(world, weights, size):
    flags = lending.PREVIOUS | lending.ON_DEVICE
    address, stream = weights.address.value, weights.stream.cuda_stream
    regions = [lending.Region("weights", address, size, flags, weights, stream)]
    world._lending.lend(regions)
    return regions


def buckets_of(stream, sizes):
    return [(Buffer(stream, size), Buffer(stream, size)) for size in sizes]


def data_parallel(world, stream):
    """A step as DDP makes it. It checks each result against the ranks that took part in it."""
    weights = Buffer(stream, model.COUNT).put(model.first_weights())
    buckets, spare = buckets_of(stream, model.SIZES), Buffer(stream, 4)
    cuts = np.cumsum(model.SIZES)[:-1]
    saved = world.load_checkpoint()
    regions = lend(world, weights, 4 * model.COUNT)
    for step in range(saved.step, STEPS):
        if saved.shared is None or step > saved.step:
            world.boundary(step, b"nothing", last=step == STEPS - 1)
        if os.environ.get("BARRIER"):  # a successor then borrows, even if there is an image
            world.barrier()
        read = weights.put(model.by_hand(weights.get())).get()
        mark("trainer_saw", step=step, hash=model.digest(read))
        come_to("forward", step)
        works = []
        parts = np.split(model.gradient(read, world.rank, step), cuts)
        for (bucket, result), part in zip(buckets, parts, strict=True):
            works.append(start(world, bucket.put(part), result))
            if len(works) == 2:
                come_to("backward", step)
                if (CONTROLS / f"{WORKER}.frees-{step}").exists():
                    spare.free()
        captures = (CONTROLS / f"{WORKER}.captures-{step}").exists()
        with Stream().capture() if captures else contextlib.nullcontext():
            come_to("launched", step)
        works[-1].wait()
        come_to("reduced", step)
        everyone = [np.split(model.gradient(read, r, step), cuts) for r in range(world.size)]
        for number, work in enumerate(works):
            check(work.wait(), sum(everyone[rank][number] for rank in work.contributors))
        if world.borrowing:
            world._lending.borrow(regions)
        else:
            total = np.concatenate([result.get() for _, result in buckets])
            weights.put(model.updated(read, total))
        come_to("stepped", step)
    world.barrier()
    mark("trainer_result", rank=world.rank, hash=model.digest(weights.get()))


def begin(world, stream, count):
    """Leaves a communicator, a boundary, and so many free buckets."""
    world.load_checkpoint()
    lend(world, Buffer(stream, 1).put(0), 4)
    world.boundary(0, b"nothing")
    world.allreduce(Buffer(stream, 1).put(1))
    return buckets_of(stream, [8] * count)


def among_other_calls(world, stream):
    """The ranks wait at different places, and one sends where the other does not receive."""
    rank, one = world.rank, Buffer(stream, 1)
    buckets = begin(world, stream, 303)
    works = [start(world, buckets[0][0].put(0), buckets[0][1])]
    if rank == 0:
        works[0].wait()
    works.append(start(world, buckets[1][0].put(1), buckets[1][1]))
    works[1].wait()
    if rank == 1:
        check(world.recv(one, 0), 5)
    works.append(start(world, buckets[2][0].put(2), buckets[2][1]))
    if rank == 0:
        world.send(one.put(5), 1)
    for number, (bucket, result) in enumerate(buckets[3:], 3):  # more than the queue holds
        works.append(start(world, bucket.put(number), result))
        if number == 10:
            check(world.allreduce(one.put(1)), 2)
    while not works[-1].is_completed():
        os.sched_yield()
    for number, work in enumerate(works):
        check(work.wait(), 2 * number)
    mark("trainer_result", rank=rank)


def differing_counts(world, stream):
    first, second = begin(world, stream, 2)
    start(world, first[0].put(1), first[1])
    start(world, second[0].put(1), second[1], count=4 + world.rank).wait()
    mark("trainer_result", rank=world.rank)


def resident_on_one_rank(world, stream):
    [(bucket, result)] = begin(world, stream, 1)
    (start(world, bucket, result) if world.rank else world.allreduce(bucket, async_op=True)).wait()
    mark("trainer_result", rank=world.rank)


def bad_arguments(world, stream):
    early = Buffer(stream, 8), Buffer(stream, 8)
    refused("does not allow", start, world, *early)
    [(bucket, result)] = begin(world, stream, 1)
    refused("must not overlap", start, world, bucket, bucket)
    check(start(world, bucket.put(7), result, op="avg").wait(), 7)
    refused("does not allow", start, world, bucket, result)
    world.boundary(1, b"nothing")
    check(start(world, bucket.put(3), result).wait(), 3)
    world.checkpoint(2, b"nothing")
    refused("does not allow", start, world, bucket, result)
    mark("trainer_result", rank=world.rank)


def tell_if_allowed(world, stream):
    begin(world, stream, 0)
    mark("trainer_result", allowed=world._lending.can_be_resident())


main(globals())
