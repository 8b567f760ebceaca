"""Usage: refused.py LOOP

Loops with something that State cannot keep.
"""

import csv
import ctypes
import itertools
import os
import sys
from types import SimpleNamespace

import numpy as np
import reknit
import torch
import torch.distributed as dist
import xxhash
from support.loop_steps import STEPS, finish, set_up, update
from support.torch_common import refused
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    TensorDataset,
    WeightedRandomSampler,
)


def files_with_no_position():
    model, optimizer, state = set_up()
    reading, writing = os.pipe()
    os.write(writing, bytes(99))
    pipe, lines = os.fdopen(reading, "rb"), open(__file__)  # noqa: SIM115
    next(lines)
    for _ in state.steps(STEPS):
        update(model, optimizer, state, torch.randn(8, 4) * len(next(lines)) * len(pipe.read(1)))
    finish(model)


def unkept():
    """$KIND says what it changes, and $AT in which step."""
    model, optimizer, state = set_up()
    kind, count, data = os.environ["KIND"], ctypes.c_int(), TensorDataset(torch.randn(16, 4))
    sampler = WeightedRandomSampler(torch.ones(16), 16)
    for _ in state.epochs(1):
        for (inputs,) in state.batches(DataLoader(data, sampler=sampler)):
            update(model, optimizer, state, inputs)
            if state.step == int(os.environ["AT"]):
                count.value += kind == "in C"
                sampler.weights[0] += 99 * (kind == "weights")
                if kind == "lambda":
                    data.transform = lambda row: row
    finish(model)


def simulated():
    """A checksum in C stands for a simulator."""
    model, optimizer, state = set_up()
    simulator = xxhash.xxh64()
    for _ in state.steps(STEPS):
        simulator.update(b"step")
        update(model, optimizer, state, torch.randn(8, 4) * (simulator.intdigest() % 5))
    finish(model)


def late():
    """It first reads an iterator in step 11, and again in step 15. $KIND says which."""

    def numbers():
        count = 0
        while True:
            count += 1
            yield count

    model, optimizer, state = set_up()
    kind, holder = os.environ["KIND"], SimpleNamespace(rows=None)
    if kind == "from set-up":
        holder.rows = numbers()
    for step in state.steps(STEPS + 5):
        scale = 1
        if step in (11, 15):
            if holder.rows is None or kind == "made each time":
                holder.rows = numbers()
            scale += next(holder.rows)
        update(model, optimizer, state, torch.randn(8, 4) * scale)
    finish(model)


def read_ahead(items):
    ahead = next(items)
    for each in items:
        yield ahead
        ahead = each


def one_behind(items):
    held = []
    for each in items:
        yield from held
        held = [each]


def badly_wrapped():
    """Tries each way on a pass of its own."""
    model, optimizer, state = set_up()
    loader = DataLoader(torch.randn(32, 4), 4)
    for _ in state.epochs(1):
        with refused("read at two places"):
            list(read_ahead(state.batches(loader)))
        with refused("does not get one item for each"):
            list(enumerate(one_behind(state.batches(loader))))
        with refused("skips items"):
            list(itertools.islice(state.batches(loader), 2, None))
        with refused("inside a pairwise"):
            list(itertools.pairwise(state.batches(loader)))
        with refused("inside a filter"):
            list(enumerate(filter(len, state.batches(loader))))
        with refused("would read argument 1 of the zip around state.batches from its start"):
            list(zip(forever([1]), state.batches(loader), strict=False))
        with refused("would read argument 2 of the zip"):
            list(zip(state.batches(loader), state.batches(loader), strict=False))
        with refused("iterator `argument 2 of the zip around state.batches` across"):
            list(zip(state.batches(loader), forever([1, 2, 3]), strict=False))
        update(model, optimizer, state, torch.randn(8, 4))
    finish(model)


def hidden():
    """It tells State, wrongly, that its counts do not matter."""
    model, optimizer, state = set_up()
    counts = reknit.torch.stateless([0])
    for _ in state.steps(STEPS):
        counts[0] += 1
        update(model, optimizer, state, torch.randn(8, 4) * counts[0])


class Counting(IterableDataset):
    at = 0

    def __iter__(self):
        while True:
            self.at += 1
            yield self.at


class Shards(IterableDataset):
    """A loader of the script's own, which State restores."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        for self.at in itertools.count(self.at + 1):  # noqa: B020
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Shuffling(Shards):
    """Its state lacks the samples that wait in its buffer."""

    def __iter__(self):
        source = super().__iter__()
        while True:
            yield from reversed([*itertools.islice(source, 7)])


def forever(items):
    while True:
        yield from items


def draws():
    generator = np.random.default_rng(0)
    while True:
        yield generator.random()


def iterators():
    from torchdata.stateful_dataloader import StatefulDataLoader

    model, optimizer, _ = set_up()
    state = reknit.torch.State(model, optimizer, shards := Shards(), shuffling := Shuffling())
    shuffled = iter(shuffling)
    kept, forgotten = forever(shards), iter(StatefulDataLoader(range(9), None))
    table = csv.reader(open(__file__))  # noqa: SIM115
    stream, rows, idle = iter(Counting()), forever([1, 2, 3, 4]), iter(range(9))
    cycle, pairs = itertools.cycle(range(50)), zip(itertools.count(), itertools.repeat(1))
    drawn = draws()
    for step in state.steps(STEPS):
        scale = step + next(kept) + sum(iter(range(2)))
        if step > 0:
            scale += next(shuffled) + next(stream) + next(rows) + next(drawn)
            scale += next(cycle) + next(pairs)[0] + next(forgotten) + len(next(table))
        update(model, optimizer, state, torch.randn(8, 4) * scale)
    finish(model, next(idle))


if __name__ == "__main__":
    reknit.torch.init()
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
