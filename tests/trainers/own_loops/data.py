"""Usage: data.py LOOP

Loops whose data sets, samplers and loaders have state.
"""

import os
import sys

import numpy as np
import reknit
import torch
import torch.distributed as dist
from support.loop_steps import STEPS, finish, set_up, update
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Sampler,
)


class Redrawn(Dataset):
    def __init__(self):
        self.rows, self.chosen, self.generator = torch.randn(16, 4), [*range(4)], None

    def __len__(self):
        return len(self.chosen)

    def __getitem__(self, index):
        if self.generator is None:
            self.generator = np.random.default_rng(dist.get_rank())
        return self.rows[self.chosen[index]] + self.generator.random()

    def redraw(self):
        self.chosen = torch.randperm(16)[:4].tolist()
        self.rows.mul_(0.9)


class Rotating(Sampler):
    def __init__(self):
        self.first, self.weights = 0, torch.ones(4)

    def __iter__(self):
        for number in range(4):
            yield (self.first + number + int(self.weights.sum())) % 4
        self.first += 1


def changed_data():
    """With $FULL, a worker loads it."""
    model, optimizer, state = set_up()
    data, sampler = Redrawn(), Rotating()
    loader = DataLoader(data, sampler=sampler, num_workers=int("FULL" in os.environ))
    for _ in state.epochs(3, 2):
        sampler.first = 0
        for inputs in state.batches(loader):
            update(model, optimizer, state, inputs)
        data.redraw()
        sampler.weights = sampler.weights + 0.25
    finish(model)


class Unseeded(IterableDataset):
    def __iter__(self):
        yield from np.ones((int(os.environ["ALIKE"]), 4), np.float32)
        yield from np.random.default_rng().random((40, 4), np.float32)


def unseeded_stream():
    model, optimizer, state = set_up()
    for _ in state.epochs(1):
        for inputs in state.batches(DataLoader(Unseeded(), 4)):
            update(model, optimizer, state, inputs)
    finish(model)


class MaybeRandom(Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.rand(4) if os.environ["KIND"] == "random" else torch.full([4], index / 400)


def stateful_workers():
    from torchdata.stateful_dataloader import StatefulDataLoader

    model, optimizer, _ = set_up()
    loader = StatefulDataLoader(MaybeRandom(), 8, num_workers=1)
    state, batches = reknit.torch.State(model, optimizer, loader), iter(loader)
    for _ in state.steps(STEPS):
        update(model, optimizer, state, next(batches))
    finish(model)


if __name__ == "__main__":
    reknit.torch.init()
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
