"""Usage: own_loops.py LOOP [FILE]

Loops in the styles of training scripts, which give State only the model and the optimizer.
With $FULL, an optimizer's step has a closure, so that the job makes full checkpoints.
"""

import array
import collections
import copy
import csv
import ctypes
import dataclasses
import gzip
import io
import itertools
import os
import random
import sys
import textwrap
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import reknit
import torch
import torch.distributed as dist
from support.faults import strike
from support.torch_common import digest, refused, report
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
    TensorDataset,
    WeightedRandomSampler,
)
from tqdm import tqdm, trange

STEPS = 12
updates = 0


def set_up(width=8, **options):
    if "NO_SEED" not in os.environ:
        torch.manual_seed(dist.get_rank())
    network = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 1))
    model = reknit.torch.DDP(network, **options)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    report("trainer_set_up")
    return model, optimizer, reknit.torch.State(model, optimizer)


def update(model, optimizer, state, inputs):
    global updates
    strike(state.step, "start")
    time.sleep(float(os.environ.get("STEP_DELAY", 0)))
    optimizer.zero_grad()
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step(*[lambda: None] * ("FULL" in os.environ))
    updates += 1
    strike(state.step, "stepped")
    return loss.detach()


def finish(model, *values):
    strike(STEPS, "finished")
    report("trainer_result", model=digest(model.parameters()), values=repr((updates, values)))


def prefetch():
    """Also a layer that thaws, a timer, and what it would be costly or impossible to keep."""
    model, optimizer, state = set_up(find_unused_parameters=True)
    first = model.module[0].requires_grad_(False)
    data, table = torch.randn(1 << 20, 4), np.zeros(5)
    generator, log = np.random.default_rng(dist.get_rank()), io.StringIO()
    seen, calls = set(), 0

    def noise():
        while True:
            yield torch.rand(8, 4)

    def get_batch():
        nonlocal calls
        calls += 1
        return data[generator.integers(len(data), size=8)] + next(noises) / calls

    noises = noise()
    batch, mean, best, began = get_batch(), None, 1e9, time.time()
    history = [torch.zeros(())] * 70
    for count, step in enumerate(tqdm(state.steps(STEPS, 3), file=log), 100):
        with torch.enable_grad():
            large = data * 2
        if step == 2:
            first.requires_grad_(True)
        loss = update(model, optimizer, state, batch + large[0])
        batch = get_batch()
        mean = loss if mean is None else 0.9 * mean + 0.1 * loss
        if loss < best:
            best = loss.item()
        history.append(loss)
        table[step % 5] += loss.item()
        seen.add(count)
        print(time.time() - began, file=log)
        began = time.time()
        assert state._loop._checkpointer.own_bytes < 50_000
    finish(model, mean.item(), best, digest(history), table.tolist(), sorted(seen), calls, step)


class Meter:
    def __init__(self, file):
        self.values, self.total, self.file = collections.deque(maxlen=3), 0.0, file

    def update(self, value):
        self.values.append(value)
        self.total += value
        self.file.flush()


class Trainer:
    """Meters, an epoch in a method of its own, and a sum that steers the rate."""

    def __init__(self):
        self.model, self.optimizer, self.state = set_up()
        data = TensorDataset(torch.randn(32, 4))
        self.loader = DataLoader(data, 4, sampler=DistributedSampler(data))
        self.samples, self.overall = 0, collections.defaultdict(lambda: Meter(sys.stderr))

    def train_epoch(self, scale):
        meter, total = Meter(os.fdopen(2, "w", closefd=False)), torch.zeros(())
        for number, (inputs,) in enumerate(self.state.batches(self.loader)):
            loss = update(self.model, self.optimizer, self.state, inputs * scale + number)
            total += loss
            meter.update(loss.item())
            self.overall["loss"].update(loss.item())
            self.samples += len(inputs)
        dist.all_reduce(total)
        return total.item(), meter.total, list(meter.values)

    def fit(self):
        results, scale = [], 1.0
        for _ in self.state.epochs(3, 3):
            scale *= 0.9
            results.append(self.train_epoch(scale))
            self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + results[-1][0])
        finish(self.model, results, self.samples, self.overall["loss"].total)


def meters():
    Trainer().fit()


def averages():
    """One is a model that changes through `.data`, and one a dict that begins to change later."""
    model, optimizer, state = set_up(width=600)
    teacher = copy.deepcopy(model.module).requires_grad_(False)
    shadow = {name: value.clone() for name, value in model.state_dict().items()}
    for step in state.steps(STEPS, 3):
        inputs = torch.randn(8, 4)
        update(model, optimizer, state, inputs + teacher(inputs))
        for mean, now in zip(teacher.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(now.data, 0.1)
        if step >= 3:
            for name, value in model.state_dict().items():
                shadow[name].lerp_(value, 0.2)
        assert "FULL" in os.environ or state._loop._checkpointer.own_bytes < 50_000
    finish(model, digest(teacher.parameters()), digest(shadow.values()))


def wrapped():
    """Every count is in an iterator that no variable holds."""
    model, optimizer, state = set_up()
    data = TensorDataset(torch.randn(64, 4))
    loader, seen = DataLoader(data, 4, sampler=DistributedSampler(data)), []
    bar = {"file": io.StringIO()}
    for turn, _, letter in zip(trange(10, 13, **bar), state.epochs(9, 3), "abcd", strict=False):
        for number, (scale, (inputs,), count) in enumerate(
            tqdm(
                itertools.islice(
                    zip([0.5, 1, 2, 3, 4, 5], state.batches(loader), itertools.count(7)),
                    (turn - 9) * 5 - len(seen),
                ),
                **bar,
            ),
            len(seen),
        ):
            update(model, optimizer, state, inputs * scale)
            seen.append((turn, letter, number, scale, count))
    assert seen[-1] == (12, "c", 14, 4, 11)
    finish(model, seen)


def sparse():
    """Late in the loop, one element of each changes. $ROWS makes too much to watch at each step."""
    model, optimizer, state = set_up()
    table, bank = np.zeros((int(os.environ.get("ROWS", 1000)), 100)), torch.zeros(100_000)
    flags, lists = [False] * 10_000, [[] for _ in range(200)]
    by_name = {str(number): np.zeros(2) for number in range(200)}
    for step in state.steps(STEPS, 3):
        loss = update(model, optimizer, state, torch.randn(8, 4)).item()
        if step == 4:
            table[777, 33] = bank.data[54_321] = by_name["123"][1] = loss
            flags[4321] = True
            lists[177].append(loss)
    sums = [table.sum(), bank.sum().item(), sum(flags), lists[177], by_name["123"].sum()]
    assert all(sums)
    finish(model, sums)


def reads_files():
    """Of each kind, some from set-up and some that the loop opens. Two others are only written."""
    model, optimizer, state = set_up()
    folder = Path(os.environ["FAULTS"], f"rank {dist.get_rank()}")
    folder.mkdir(exist_ok=True)
    for shard in range(4):
        (folder / str(shard)).write_text("".join(f"{shard}{n}é\r\n" for n in range(99)), "utf-8")
    (folder / "zipped").write_bytes(gzip.compress(bytes(range(99))))
    text, binary = (folder / "0").open(encoding="utf-8"), (folder / "0").open("rb")
    both, zipped = (folder / "1").open("r+b"), gzip.open(folder / "zipped")  # noqa: SIM115
    log, status = (folder / "log").open("w+"), (folder / "status").open("w")
    memory, seen, shard = io.BytesIO(bytes(range(99))), [], None
    for step in state.steps(STEPS, 3):
        if step % 4 == 0:
            shard = (folder / str(step // 4)).open(encoding="utf-8")
        seen += [text.readline(), np.fromfile(binary, np.uint8, 3).tolist(), shard.readline()]
        seen += [both.read(2), zipped.read(1), memory.read(1)]
        update(model, optimizer, state, torch.randn(8, 4))
        print(step, file=log)
        print(step, file=status)
    log.seek(0)
    assert "\0" not in log.read()
    finish(model, seen)


def files_with_no_position():
    model, optimizer, state = set_up()
    reading, writing = os.pipe()
    os.write(writing, bytes(99))
    pipe, lines = os.fdopen(reading, "rb"), open(__file__)  # noqa: SIM115
    next(lines)
    for _ in state.steps(STEPS):
        update(model, optimizer, state, torch.randn(8, 4) * len(next(lines)) * len(pipe.read(1)))
    finish(model)


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Counted(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.dropout, self.linear, self._scale = nn.Dropout(0.0), nn.Linear(4, 1), 1.0

    def forward(self, inputs):
        Counted.calls += 1
        self._scale *= 0.9
        return self.linear(self.dropout(inputs)) * self._scale / Counted.calls


class Augmented(Dataset):
    def __init__(self):
        self.generator, self.scale, self.loaded = np.random.default_rng(dist.get_rank()), 1, False
        self.rows = np.zeros(4, np.float32)

    def __len__(self):
        return STEPS // 3

    def __getitem__(self, index):
        if not self.loaded:
            self.rows[:], self.loaded = 1, True
        return self.generator.random(4, np.float32) * self.scale + self.rows


def out_of_sight():
    """Changes that no version shows, or that lie far inside. With $FULL, among many objects."""
    torch.manual_seed(dist.get_rank())
    network = Counted()
    model = reknit.torch.DDP(network)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    state = reknit.torch.State(model, optimizer)
    library = {"__name__": "collections"}  # whose code State does not read
    exec("def add(tensor, value): tensor.data[len(tensor) // 3 + 1] += value", library)
    add, helpers = library["add"], sys.modules.setdefault("helpers", ModuleType("helpers"))
    helpers.__file__, helpers.count = __file__, 0
    tensors = [torch.zeros(50_000) for _ in range(8)]
    tensors += [torch.from_numpy(np.zeros(50_000)), torch.zeros(50_000, 2)[:, 0]]
    pairs = [(number, torch.zeros(9)) for number in range(150)]
    rows = [[0] * 10 for _ in range(20_000 if "FULL" in os.environ else 200)]
    deep = []
    for _ in range(100):
        deep = [deep]
    slotted = Slotted()
    loader, counter = (
        DataLoader(Augmented(), num_workers=int("FULL" in os.environ)),
        collections.UserList(),
    )
    wrapper = textwrap.TextWrapper()
    for epoch in state.epochs(3, 3):
        if epoch == 1:
            loader.dataset.scale = 2
        for inputs in state.batches(loader):
            counter.append(state.step)
            wrapper.width += 1
            loss = update(model, optimizer, state, inputs).item()
            for tensor in (tensors[1], *tensors[8:], pairs[77][1]):
                add(tensor, loss)
            rows[177][3] += loss
            inmost = deep
            while inmost and isinstance(inmost[0], list):
                inmost = inmost[0]
            inmost.append(loss)
            slotted.count += 1
            helpers.count += 1
            network.dropout.p += 0.02
    sums = [each.sum().item() for each in (*tensors, pairs[77][1])]
    sums += [counter, wrapper.width]
    finish(model, sums, rows[177], repr(deep), slotted.count, helpers.count, network.dropout.p)


def opaque():
    """State that lies in C or in the process, beside constant data that no step may read."""
    import pandas as pd

    network = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0), nn.Softmax(1), nn.Linear(4, 1))
    network[0].frozen = nn.Parameter(torch.ones(1 << 20), requires_grad=False)
    torch.manual_seed(dist.get_rank())
    for parameter in network.parameters():
        nn.init.normal_(parameter)
    model = reknit.torch.DDP(network)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    state = reknit.torch.State(model, optimizer)
    frame, constant = pd.DataFrame({"a": [0.0, 1.0]}), pd.DataFrame({"a": np.ones(1 << 21)})
    samples = TensorDataset(torch.ones(1 << 20, 4))
    flags, counts, text = bytearray(3), array.array("i"), io.StringIO()
    descriptor = os.open(__file__, os.O_RDONLY)
    for step in state.steps(STEPS, 3):
        inputs = torch.randn(8, 4) * constant.iloc[step, 0] + samples[step][0]
        loss = update(model, optimizer, state, inputs).item()
        frame.loc[step % 2, "a"] += loss
        flags[step % 3] += 1
        counts.append(os.read(descriptor, 1)[0])
        text.write(f"{step} ")
        os.environ["SEEN"] = os.environ.get("SEEN", "") + "x"
        if step == 3:
            network[1].p, network[2].dim = 0.5, 0
        assert state._loop._checkpointer.variables.watched_bytes() < 100_000
        assert "FULL" in os.environ or state._loop._checkpointer.own_bytes < 50_000
    finish(model, frame["a"].tolist(), flags, counts, text.getvalue(), os.environ["SEEN"])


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


MODULE = """
model, optimizer, state = set_up()
x, total = torch.randn(8, 4), 0.0
for step in state.steps(STEPS, 3):
    total += update(model, optimizer, state, x).item()
    x = torch.stack([torch.randn(4) + step for _ in range(8)])
finish(model, total)
"""


def module():
    exec(MODULE, globals())


def unseeded():
    """It also starts late, and logs as the manual says."""
    split = torch.randperm(1000)[0].item(), random.random(), np.random.rand()
    report("trainer_split", split=split)
    model, optimizer, state = set_up()
    for step in state.steps(STEPS, 4, start=2):
        update(model, optimizer, state, torch.randn(8, 4))
        if not world.replaying:
            report("trainer_logged", step=step)
    finish(model)


def joiner():
    """It goes on until the job has shrunk and grown again."""
    model, optimizer, state = set_up()
    random.seed(world.rank)
    np.random.seed(world.rank)
    own, sizes = np.random.default_rng(world.rank), []
    for _ in state.steps(10_000):
        draws = [torch.rand(1, dtype=torch.double).item(), random.random(), np.random.rand()]
        report("trainer_drew", draws=[*draws, own.random()])
        update(model, optimizer, state, torch.ones(8, 4))
        sizes.append(len(world.contributors))
        time.sleep(0.1 * (sizes[-1] == 1))
        if 1 in sizes and sizes[-3:] == [2, 2, 2]:
            break
    finish(model)


def exported():
    """Saves what reknit.export should find. Its tensors span blocks, are tied, or are frozen."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 601), *(nn.Linear(601, 601) for _ in range(3)))
    network.extend([nn.BatchNorm1d(601), nn.Linear(601, 1)])
    network[1].requires_grad_(False)
    network[3].weight = network[2].weight
    if "SHARDED" in os.environ:
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(network)
    else:
        model = reknit.torch.DDP(network)
    other = nn.Conv2d(2, 3, 2).to(torch.bfloat16, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    state = reknit.torch.State(model, optimizer, other=other, meter=Meter(None))
    for _ in state.steps(3):
        update(model, optimizer, state, torch.randn(8, 4))
    whole = {k: getattr(t, "full_tensor", t.detach)() for k, t in network.state_dict().items()}
    if world.rank == 0:
        torch.save([whole, other.state_dict()], sys.argv[2])


def hidden():
    """Its count is where State does not look."""
    model, optimizer, state = set_up()
    for _ in state.steps(STEPS):
        hidden.count = getattr(hidden, "count", 0) + 1
        update(model, optimizer, state, torch.randn(8, 4) * hidden.count)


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


def forever(items):
    while True:
        yield from items


def draws():
    generator = np.random.default_rng(0)
    while True:
        yield generator.random()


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


def iterators():
    from torchdata.stateful_dataloader import StatefulDataLoader

    model, optimizer, _ = set_up()
    state = reknit.torch.State(model, optimizer, shards := Shards())
    kept, forgotten = forever(shards), iter(StatefulDataLoader(range(9), None))
    table = csv.reader(open(__file__))  # noqa: SIM115
    stream, rows, idle = iter(Counting()), forever([1, 2, 3, 4]), iter(range(9))
    cycle, pairs = itertools.cycle(range(50)), zip(itertools.count(), itertools.repeat(1))
    drawn = draws()
    for step in state.steps(STEPS):
        scale = step + next(kept) + sum(iter(range(2)))
        if step > 0:
            scale += next(stream) + next(rows) + next(drawn)
            scale += next(cycle) + next(pairs)[0] + next(forgotten) + len(next(table))
        update(model, optimizer, state, torch.randn(8, 4) * scale)
    finish(model, next(idle))


if __name__ == "__main__":
    world = reknit.torch.init()
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
