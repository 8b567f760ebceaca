"""Usage: epochs.py LOOP

Loops whose epochs begin with lines that a restarted rank runs again.
"""

import os
import sys
from types import SimpleNamespace

import numpy as np
import reknit
import torch
import torch.distributed as dist
from support.loop_steps import finish, set_up, update
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, WeightedRandomSampler

ROWS = torch.linspace(0, 1, 4 * 64).view(64, 4)


def undone_by_the_pass():
    """At each checkpoint, all is as set-up has left it."""
    model, optimizer, state = set_up()
    loader, is_first, phase = DataLoader(ROWS[:4]), False, 0
    owner, queue, tensor = SimpleNamespace(is_first=False), [], torch.zeros(())
    for epoch in state.epochs(3, 2):
        is_first = owner.is_first = owner.gained = True
        queue.append(epoch)
        tensor += 1
        for inputs in state.batches(loader):
            flags = is_first + owner.is_first + hasattr(owner, "gained")
            update(model, optimizer, state, inputs + flags + phase + len(queue) + tensor)
            is_first = owner.is_first = False
            vars(owner).pop("gained", None)
            queue.clear()
            tensor.zero_()
            phase = (phase + 1) % 5
    finish(model)


class Growing(Dataset):
    size = 6

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return ROWS[index]


def grown_in_place():
    """$KIND says what holds the number of samples, which the sampler reads as it is made."""
    model, optimizer, state = set_up()
    pool, data, state.size = [*range(6)], Growing(), 6
    for _ in state.epochs(3, 2):
        pool.extend([len(pool), len(pool) + 1])
        data.size += 2
        state.size += 2
        parts = {"list": Subset(ROWS, pool), "data": data, "state": Subset(ROWS, range(state.size))}
        part = parts[os.environ["KIND"]]
        for inputs in state.batches(DataLoader(part, sampler=DistributedSampler(part))):
            update(model, optimizer, state, inputs)
    finish(model)


def drawn_by_own_generators():
    model, optimizer, _ = set_up()
    given, own = torch.Generator().manual_seed(0), np.random.default_rng(0)
    state = reknit.torch.State(model, optimizer, given)
    for _ in state.epochs(3, 2):
        order = torch.randperm(32, generator=given)[:4] + torch.from_numpy(own.integers(32, size=4))
        for inputs in state.batches(DataLoader(ROWS, sampler=order.tolist())):
            update(model, optimizer, state, inputs)
    finish(model)


def scored_in_the_pass():
    model, optimizer, state = set_up()
    scores = torch.full([64], 0.01)
    for _ in state.epochs(3, 2):
        loader = DataLoader(range(64), sampler=WeightedRandomSampler(scores, 4))
        for index in state.batches(loader):
            scores[index] = 1 + update(model, optimizer, state, ROWS[index])
    finish(model)


def seeded_by_the_model():
    """The weights are not kept as they were at the epoch's start."""
    model, optimizer, state = set_up()
    for _ in state.epochs(3, 2):
        seed = int(model.module[0].weight.sum().abs() * 1e6)
        for inputs in state.batches(
            DataLoader(ROWS, 8, sampler=DistributedSampler(ROWS, seed=seed))
        ):
            update(model, optimizer, state, inputs)
    finish(model)


if __name__ == "__main__":
    reknit.torch.init()
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
