"""Usage: torch_loaders.py FOLDER

Reads each kind of loader as State does, and restarts at each step.

A restart makes the loader anew, and keeps only a pickle of what a checkpoint would hold.
"""

import itertools
import pickle
import random
import sys
from pathlib import Path

import datasets
import numpy as np
import reknit
import torch
from reknit.torch.backend.context import current_context
from reknit.torch.data import generators
from reknit.torch.data.carried import Carried
from reknit.torch.data.passes import Passes
from reknit.torch.data.sources import Sources
from reknit.torch.state.adapters import adapter_for
from support.torch_common import report
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

SIZE, EPOCHS, MOST_STEPS = 10, 3, 4
DATA = torch.arange(SIZE)
FILES = [Path(sys.argv[1], f"{shard}.jsonl") for shard in range(2)]


class CountsEpochs:
    def __init__(self):
        self.epoch, self.order, self.generator = 0, list(range(SIZE)), None

    def __iter__(self):
        self.epoch += 1
        self.generator = self.generator or random.Random(0)
        self.generator.shuffle(self.order)
        batch = []  # which it fills again and again
        for index in self.order:
            batch.append((index + self.epoch) % SIZE)
            if len(batch) == 3:
                yield batch
                batch.clear()


class Endless:
    def __iter__(self):
        while True:
            yield np.random.randint(SIZE)


class Plain(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(DATA[worker.id :: worker.num_workers] if worker else DATA)


class Noisy(Plain):
    def __iter__(self):
        return (each + random.random() + torch.rand(()) for each in super().__iter__())


class Cursor(IterableDataset):
    """It goes on from one epoch to the next."""

    reads = 0

    def __init__(self):
        self.at = 0

    def __iter__(self):
        while True:
            self.at += 1
            Cursor.reads += 1
            yield self.at + np.random.rand()

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Buffered(Cursor):
    """Its state lacks the samples that wait to be shuffled."""

    def __iter__(self):
        source = super().__iter__()
        waiting = list(itertools.islice(source, 5))
        for each in source:
            yield waiting.pop(random.randrange(5))
            waiting.append(each)


class OpenFile(IterableDataset):
    """A trial of its start must not move the file on."""

    def __init__(self):
        self.file = open(__file__, "rb", buffering=0)  # noqa: SIM115

    def __iter__(self):
        return iter(self.file.read(SIZE))


def hugging_face():
    files = [str(each) for each in FILES]
    return datasets.load_dataset("json", data_files=files, split="train", streaming=True)


def numbers(rows):
    return torch.tensor([row["i"] for row in rows])


def seeded():
    return torch.Generator().manual_seed(1)


AS_STOCK = {
    "shuffle": lambda: DataLoader(DATA, 3, shuffle=True),
    "own generator": lambda: DataLoader(DATA, 3, shuffle=True, generator=seeded()),
    "weighted": lambda: DataLoader(DATA, 3, sampler=WeightedRandomSampler(DATA + 1, SIZE)),
    "unbatched": lambda: DataLoader(DATA[:4], None, shuffle=True),
    "list of batches": lambda: DataLoader(DATA, batch_sampler=[DATA[:2], DATA[5:], DATA[2:3]]),
    "counts epochs": lambda: DataLoader(DATA, batch_sampler=CountsEpochs()),
    "stream": lambda: DataLoader(Plain(), 3),
    "shuffle, workers": lambda: DataLoader(DATA, 3, True, num_workers=1, persistent_workers=True),
}
OTHERS = {
    "endless": lambda: DataLoader(DATA, 3, sampler=Endless()),
    "noisy": lambda: DataLoader(Noisy(), 3),
    "cursor": lambda: DataLoader(Cursor(), 2),
    "incomplete state": lambda: DataLoader(Buffered(), None),
    "noisy, workers": lambda: DataLoader(Noisy(), 3, num_workers=2, persistent_workers=True),
}
AS_STOCK |= {
    "stateful, shuffle": lambda: StatefulDataLoader(DATA, 3, shuffle=True),
    "hugging face": lambda: DataLoader(hugging_face(), 3, collate_fn=numbers),
    "hugging face, shuffle": lambda: DataLoader(
        hugging_face().shuffle(seed=0, buffer_size=4), 3, collate_fn=numbers
    ),
}
OTHERS |= {
    "stateful": lambda: StatefulDataLoader(Cursor(), 2),
    "stateful, no state": lambda: StatefulDataLoader(Noisy(), 3),
    "stateful, workers": lambda: StatefulDataLoader(Cursor(), 2, num_workers=2),
    "stateful, hugging face, workers": lambda: StatefulDataLoader(
        hugging_face(), 3, num_workers=2, collate_fn=numbers
    ),
}


def step(batch):
    """The draws stand for dropout."""
    return torch.as_tensor(batch).tolist(), torch.rand(()).item(), random.random(), np.random.rand()


def train(make, checkpoint=None, head=lambda loader, epoch: loader):
    """Returns the steps that it made, and a checkpoint from before each."""
    generators.seed([0, 0, 0])
    loader, passes = make(), Passes(current_context())
    steps, checkpoints, first_epoch, place = [], [], 0, (0, None)
    if checkpoint:
        first_epoch, place, carried, states = pickle.loads(checkpoint)
        passes.carried = Carried(carried)
        generators.set_states(states)

    def save(epoch, place):
        checkpoints.append(
            pickle.dumps((epoch, place, passes.carried.entries, generators.states()))
        )

    for epoch in range(first_epoch, EPOCHS):
        save(epoch, place)
        loader = head(loader, epoch)
        with passes.open(loader, [], epoch, 1, place, Sources()) as batches:
            for number in range(place[0], MOST_STEPS):
                if not batches.has_more():
                    break
                if number > place[0]:
                    save(epoch, (number, batches.position()))
                steps.append(step(batches.fetch()))
        place = 0, None
    return steps, checkpoints


def stock(make):
    generators.seed([0, 0, 0])
    loader = make()
    return [step(batch) for _ in range(EPOCHS) for batch in loader]


def check_restarts(name, make):
    steps, checkpoints = train(make)
    assert len(steps) == len(checkpoints) >= 3 * EPOCHS, name
    assert name not in AS_STOCK or steps == stock(make), name
    assert max(map(len, checkpoints)) < 32_000, name  # of which the global generators are 11,000
    for number in [2, 4, 7] if "workers" in name else range(len(steps)):
        assert train(make, checkpoints[number])[0] == steps[number:], (name, number)
    report("resumed", name=name)


def reseeded(loader, epoch):
    loader.generator.manual_seed(10 + epoch)
    return loader


def made_anew(loader, epoch):
    return DataLoader(DATA, 3, shuffle=True, generator=loader.generator)


def replaced(loader, epoch):
    return DataLoader(Noisy(), 3) if epoch == 1 else loader if epoch == 0 else OTHERS["cursor"]()


def check_what_an_epochs_first_lines_do():
    for head in (reseeded, made_anew, replaced):
        steps, checkpoints = train(AS_STOCK["own generator"], head=head)
        for number, checkpoint in enumerate(checkpoints):
            again, _ = train(AS_STOCK["own generator"], checkpoint, head)
            assert again == steps[number:], (head.__name__, number)


def check_a_stateful_loader_that_the_script_reads():
    """State restores it before the script's first `iter`, or after."""
    for workers, opens_early in itertools.product([0, 1], [False, True]):
        loader, again = (StatefulDataLoader(Plain(), 2, num_workers=workers) for _ in range(2))
        batches, adapter = iter(loader), adapter_for(loader)
        next(batches)
        saved, states = adapter.take(loader), generators.states()
        expected = [step(batch) for each in (batches, loader) for batch in each]
        batches = iter(again) if opens_early else None
        generators.set_states(states)
        adapter.put(again, saved)
        batches = batches if opens_early else again
        assert [step(batch) for each in (batches, again) for batch in each] == expected


def check_that_a_state_saves_reading():
    _, checkpoints = train(OTHERS["cursor"])
    Cursor.reads = 0
    train(OTHERS["cursor"], checkpoints[-1])
    assert Cursor.reads == 2


for shard, path in enumerate(FILES):
    path.write_text("".join(f'{{"i": {i}}}\n' for i in range(shard, SIZE, 2)))
reknit.torch.init()
assert (
    train(lambda: DataLoader(OpenFile(), 3))[0][:4] == stock(lambda: DataLoader(OpenFile(), 3))[:4]
)
for name, make in (AS_STOCK | OTHERS).items():
    check_restarts(name, make)
check_what_an_epochs_first_lines_do()
check_a_stateful_loader_that_the_script_reads()
check_that_a_state_saves_reading()
report("passed")
torch.distributed.destroy_process_group()
