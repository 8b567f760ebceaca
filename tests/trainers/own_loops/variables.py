"""Usage: variables.py LOOP

Loops whose variables State must find and keep.
"""

import array
import collections
import copy
import dataclasses
import gzip
import io
import itertools
import operator
import os
import sys
import textwrap
import time
from pathlib import Path
from types import ModuleType

import numpy as np
import reknit
import torch
import torch.distributed as dist
from support.loop_steps import STEPS, finish, set_up, update
from support.torch_common import digest
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    Subset,
    TensorDataset,
)
from tqdm import tqdm, trange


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


def added_groups():
    """Fine-tunes the last layer, and adds the others at an epoch's start and inside an epoch."""
    torch.manual_seed(dist.get_rank())
    layers = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 1))
    layers[1].requires_grad_("FROZEN" not in os.environ)  # in which case DDP never averages it
    model = reknit.torch.DDP(layers)
    optimizer = torch.optim.Adam(layers[2].parameters(), 0.01)
    state = reknit.torch.State(model, optimizer)
    loader = DataLoader(TensorDataset(torch.randn(32, 4)), 8)
    for epoch in state.epochs(3):
        if epoch == 1:
            layers[1].requires_grad_(True)
            optimizer.add_param_group({"params": layers[1].parameters(), "lr": 0.001})
        for (inputs,) in state.batches(loader):
            if state.step == 7:
                optimizer.add_param_group({"params": layers[0].parameters(), "lr": 0.002})
            model.zero_grad()
            update(model, optimizer, state, inputs)
            model.zero_grad()
    finish(model, [group["lr"] for group in optimizer.param_groups])


def remade():
    """Quantizes, prunes, grows a buffer, and replaces its optimizer."""
    torch.manual_seed(0)
    quantizer = torch.ao.quantization.default_per_channel_weight_fake_quant()
    layers = nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 1))
    layers[2].quantizer = quantizer  # which resizes its buffers
    layers[2].register_forward_hook(lambda own, _, out: out + quantizer(own.weight.T).sum())
    layers.register_buffer("bank", torch.zeros(0, 4))
    if "LATE" not in os.environ:
        prune.identity(layers[1], "weight")
    model = reknit.torch.DDP(layers, broadcast_buffers=False)
    state = reknit.torch.State(model, optimizer=torch.optim.Adam(model.parameters(), 0.001))
    for step in state.steps(12, checkpoint_every=3):
        if step == 1:
            prune.l1_unstructured(layers[1], "weight", 0.3)
        if step == 6:
            state.optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9)
        layers.bank = torch.cat([layers.bank, torch.randn(1, 4)])
        update(model, state.optimizer, state, layers.bank)
    finish(model, [len(layers.bank)])


def toggled():
    """Freezes each of two models while it trains the other. An average begins late."""
    torch.manual_seed(dist.get_rank())
    models = [
        reknit.torch.DDP(nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 1)))
        for _ in range(2)
    ]
    first, second = optimizers = [torch.optim.Adam(each.parameters(), 0.001) for each in models]
    average = torch.optim.swa_utils.AveragedModel(models[0].module)
    state = reknit.torch.State(*models, *optimizers, average)
    for step in state.steps(12):
        models[0].requires_grad_(True), models[1].requires_grad_(False)
        update(models[0], first, state, torch.randn(8, 4))
        models[0].requires_grad_(False), models[1].requires_grad_(True)
        update(models[1], second, state, torch.randn(8, 4))
        if step in (3, 8):
            average.update_parameters(models[0].module)
    finish(nn.ModuleList([*models, average]))


def late_average():
    """Rank 0 alone keeps it, through `.data`. Later the loop changes one of torch's settings."""
    torch.manual_seed(0)
    model = reknit.torch.DDP(
        nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 600), nn.Linear(600, 1))
    )
    optimizer, average = torch.optim.SGD(model.parameters(), 0.001), copy.deepcopy(model.module)
    state = reknit.torch.State(model, optimizer, average.requires_grad_(False))
    for step in state.steps(12):
        update(model, optimizer, state, torch.randn(8, 4).float())
        if step >= 4 and dist.get_rank() == 0:
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(weight.data, 0.5)
        if step == 3:
            torch.set_default_dtype(torch.float64)
    finish(nn.ModuleList([model, average]))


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
    table, bank = np.zeros((1000, 100)), torch.zeros(100_000)
    flags, lists = [False] * int(os.environ.get("ROWS", 10_000)), [[] for _ in range(200)]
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


def changed_unseen():
    """Its code seems only to read the samples, which are too many to compare at each boundary."""
    model, optimizer, state = set_up()
    data = Subset([[1] for _ in range(5000)], range(5000))
    for step in state.steps(STEPS):
        assert step != 9 or operator.setitem(data.dataset[7], 0, 2) is None
        update(model, optimizer, state, torch.randn(8, 4) * data[7][0])
    finish(model)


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
        assert state._loop._checkpointer.variables.watched_bytes() < 1 << 20
        assert "FULL" in os.environ or state._loop._checkpointer.own_bytes < 50_000
    finish(model, frame["a"].tolist(), flags, counts, text.getvalue(), os.environ["SEEN"])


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


if __name__ == "__main__":
    reknit.torch.init()
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
