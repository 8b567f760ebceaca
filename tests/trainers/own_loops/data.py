"""Usage: data.py LOOP

Loops whose data sets, samplers and loaders have state.
"""

import functools
import itertools
import multiprocessing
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
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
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


class Labelled(Dataset):
    """The loop changes one label in each step. With workers, the count of reads is theirs."""

    def __init__(self, size):
        self.labels, self.level, self.reads = np.zeros(size, np.float32), 0, 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor([index, self.labels[-4:].sum(), self.level, self.reads // 3]) / 9


class Shuffled:
    def __init__(self):
        self.buckets, self.passes = [[0, 1], [2, 3]], 0

    def __iter__(self):
        self.passes += 1
        for bucket in self.buckets:
            bucket.reverse()
            yield from ([(each + self.passes) % 4] for each in bucket)


def made_in_each_epoch():
    """No variable leads to its data as the loop begins."""
    model, optimizer, state = set_up()
    for _ in state.epochs(3, 2):
        data = Labelled(1 << 19)
        order = torch.randperm(4).repeat(1 << 17).numpy()
        labels = data.labels if "FULL" in os.environ else None
        loader = DataLoader(Subset(data, order), batch_sampler=Shuffled())
        for inputs in state.batches(loader):
            loss = update(model, optimizer, state, inputs).item()
            (data.labels if labels is None else labels)[-1 - state.step % 4] = loss
            data.level += 1
    finish(model)


def loader_for_each_epoch():
    """Its sampler is from set-up, and each epoch sets a part of it back."""
    model, optimizer, state = set_up()
    data, sampler = Labelled(4), Shuffled()
    rotating = Rotating()
    for epoch in state.epochs(3, 2):
        rotating.first = 0
        options = {"sampler": rotating} if epoch < 2 else {"batch_sampler": sampler}
        for inputs in state.batches(DataLoader(data, **options)):
            update(model, optimizer, state, inputs)
    finish(model)


def changed_under_workers():
    """They see a change only in the next epoch. $PERSISTENT ones never do."""
    model, optimizer, state = set_up()
    persistent = "PERSISTENT" in os.environ
    data = (Redrawn if persistent else lambda: Labelled(1 << 19))()
    loader = DataLoader(data, num_workers=1, persistent_workers=persistent)
    for _ in state.epochs(3, 2):
        for inputs in state.batches(loader):
            loss = update(model, optimizer, state, inputs).item()
            if persistent:
                data.redraw()
            else:
                data.labels[-1 - state.step % 4], data.level = loss, state.step
    finish(model)


def lost_data():
    """$KIND says what a restarted rank cannot get back."""
    model, optimizer, state = set_up()
    kind, data = os.environ["KIND"], Labelled(4)
    loader = DataLoader(data, num_workers=1, persistent_workers=True)
    for epoch in state.epochs(3, 2):
        if kind == "replaced" and epoch == 0:
            loader = DataLoader(data, sampler=Rotating())
        if kind == "from the model":
            loader = DataLoader(Labelled(1 << 19))
            loader.dataset.labels += model.module[0].bias[0].item()
        for inputs in state.batches(loader):
            update(model, optimizer, state, inputs)
    finish(model)


class Late(Dataset):
    """Its state is out of sight, and shows in no worker's first batches. No fork of the trainer
    could load a sample, but for a loader's own.
    """

    def __init__(self):
        self.loads = itertools.count()

    def __len__(self):
        return 4 * 40

    def __getitem__(self, index):
        assert multiprocessing.parent_process()
        shift = int(os.environ.get("SHIFT", 0))
        is_late = next(self.loads) >= 24
        noise = np.random.default_rng().random() if "UNSEEDED" in os.environ else 0
        return torch.tensor([torch.rand(()), is_late, get_worker_info().id + noise, scale + shift])


scale = 1.0


def late_state():
    """The loop changes a global that the workers have a copy of, and with $IN_ENVIRON a variable of
    their environment.
    """
    global scale
    model, optimizer, state = set_up()
    loader = DataLoader(Late(), 10, num_workers=2)
    for _ in state.epochs(1):
        for inputs in state.batches(loader):
            update(model, optimizer, state, inputs)
            scale += 0.25
            os.environ["SHIFT"] = str(state.step * ("IN_ENVIRON" in os.environ))
            torch.manual_seed(state.step)
    finish(model)


class Cached(Dataset):
    """It keeps each sample as it first made it, which with $NOISY is at random."""

    def __init__(self):
        self.known, self.steps = {}, [Warming()]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index not in self.known:
            make = torch.rand if "NOISY" in os.environ else torch.ones
            self.known[index] = make(1 << 12) * (index + 1)
        return self.steps[0](self.known[index][:4])


class Warming:
    def __init__(self):
        self.calls = 0

    def __call__(self, sample):
        self.calls += 1
        return sample * self.calls / 99


def cached():
    model, optimizer, state = set_up()
    loader = DataLoader(Cached())
    for _ in state.epochs(3, 2):
        for inputs in state.batches(loader):
            update(model, optimizer, state, inputs)
    finish(model)


def hugging_face():
    import datasets

    model, optimizer, state = set_up()
    noise, table = np.random.default_rng(0), {"x": torch.eye(4).tolist()}
    rows, noisy = datasets.Dataset.from_dict(table), datasets.Dataset.from_dict(table)
    noisy.set_transform(lambda batch: {"x": torch.tensor(batch["x"]) + noise.random()})
    loader = DataLoader(noisy)
    for epoch in state.epochs(4):
        rows = rows.shuffle(seed=epoch).with_format("torch")
        for batch in state.batches(DataLoader(rows) if epoch % 2 == 0 else loader):
            update(model, optimizer, state, batch["x"])
    finish(model)


class OwnSubset(Subset):
    pass


def part_of_itself():
    model, optimizer, state = set_up()
    data = Labelled(4)
    for _ in state.epochs(3, 2):
        data = (OwnSubset if "OWN" in os.environ else Subset)(data, [1, 2, 3, 0])
        for inputs in state.batches(DataLoader(data)):
            update(model, optimizer, state, inputs)
    finish(model)


def remade_from_the_last():
    """Each epoch's loader takes from the one before only what a checkpoint has."""
    model, optimizer, state = set_up()
    loader = DataLoader(Labelled(4))
    for epoch in state.epochs(3, 2):
        loader = DataLoader(loader.dataset, loader.batch_size, shuffle=epoch > 0)
        for inputs in state.batches(loader):
            update(model, optimizer, state, inputs)
    finish(model)


def remade_for_the_next():
    """The last step's loss chooses the next epoch's samples. $KIND says how."""
    model, optimizer, state = set_up()
    kind, data = os.environ["KIND"], Labelled(4) if "WORKERS" not in os.environ else torch.eye(4)
    workers, rows = int("WORKERS" in os.environ), torch.randn(64, 4)
    loaders, loader, sampler = {"train": DataLoader(data)}, DataLoader(data), None
    for epoch in state.epochs(3, 2):
        if sampler:
            sampler.seed += 1
        for inputs in state.batches(loaders["train"] if kind == "subset" else loader):
            loss = update(model, optimizer, state, inputs).item()
        if kind == "weights":
            weights = WeightedRandomSampler([1, loss, 2, 1 / loss], 4)
            loader = DataLoader(data, sampler=weights, num_workers=workers)
        elif kind == "subset":
            chosen = Subset(data, [int(loss * 1000 * k) % 4 for k in range(4)])
            loaders["train"] = DataLoader(chosen, shuffle=True, num_workers=workers)
        elif epoch == 0:
            sampler = DistributedSampler(rows, seed=int(loss * 1000))
            loader = DataLoader(rows, 8, sampler=sampler, num_workers=workers)
    finish(model)


def always_remade():
    """No line of the pass reads the variable, so only the epoch's start has it."""
    model, optimizer, state = set_up()
    np.random.seed(0)
    rows, loaders = torch.randn(99, 4), [DataLoader(torch.randn(4, 4)) for _ in range(3)]
    loader, kind = loaders[0], os.environ["KIND"]
    for epoch in state.epochs(3, 2):
        for inputs in state.batches(loader):
            update(model, optimizer, state, inputs)
        part = (OwnSubset if kind == "own" else Subset)(rows, [*np.random.permutation(99)[:80]])
        loader = loaders[epoch - 2] if kind == "from set-up" else DataLoader(part, 20)
    finish(model)


def hard_samples():
    """Each epoch makes its loader from what the one before has chosen, if there was one."""
    model, optimizer, state = set_up()
    data, chosen = Labelled(4), None
    for _ in state.epochs(3, 2):
        sampler = None if chosen is None else WeightedRandomSampler(chosen, 4)
        losses = []
        for inputs in state.batches(DataLoader(data, sampler=sampler)):
            losses.append(update(model, optimizer, state, inputs))
        chosen = torch.stack(losses)
    finish(model)


@functools.cache
def hidden_loader():
    return DataLoader(torch.eye(4), sampler=Rotating())


def reset_out_of_sight():
    model, optimizer, state = set_up()
    hidden_loader()
    for epoch in state.epochs(3, 2):
        if epoch == 1:
            hidden_loader().sampler.first = 0
        for inputs in state.batches(hidden_loader()):
            update(model, optimizer, state, inputs)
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
    level = 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        is_random = os.environ["KIND"] == "random"
        return torch.rand(4) if is_random else torch.full([4], index / 9 + self.level)


def stateful_workers():
    from torchdata.stateful_dataloader import StatefulDataLoader

    model, optimizer, _ = set_up()
    loader = StatefulDataLoader(MaybeRandom(), 8, num_workers=1)

    def epochs():
        while True:
            yield from loader
            loader.dataset.level += 1

    state, batches = reknit.torch.State(model, optimizer, loader), epochs()
    for _ in state.steps(STEPS):
        inputs = next(batches)
        loader.dataset.level += 0.25 * (state.step % 5 == 0)  # just after its worker has begun
        update(model, optimizer, state, inputs)
    finish(model)


if __name__ == "__main__":
    reknit.torch.init()
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
