"""Usage: epochs.py LOOP

Loops whose epochs begin with lines that a restarted rank runs again.
"""

import contextlib
import copy
import os
import sys
from types import MethodType, SimpleNamespace

import numpy as np
import reknit
import torch
import torch.distributed as dist
from support.loop_steps import finish, set_up, update
from support.torch_common import report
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


class Taught(Dataset):
    def __init__(self, teacher):
        self.teacher = teacher

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return ROWS[index] + self.teacher(ROWS[index]).detach()


def derived_from_the_model():
    """$KIND says what the loader has of it."""
    model, optimizer, state = set_up()

    def scaled(factor):
        return DataLoader(ROWS[:4], collate_fn=lambda rows: torch.stack(rows) * factor)

    for _ in state.epochs(3, 2):
        if os.environ["KIND"] == "teacher":
            loader = DataLoader(Taught(copy.deepcopy(model.module)))
        else:
            loader = scaled(model.module[0].weight.sum().item())
        for inputs in state.batches(loader):
            update(model, optimizer, state, inputs)
    finish(model)


def stopped_by_later_weights():
    """Only weights from inside an epoch pass its test."""
    model, optimizer, state = set_up()
    loader = DataLoader(ROWS[:4])
    for _ in state.epochs(3):
        if any(each["step"] % 4 for each in optimizer.state.values()):
            break
        for inputs in state.batches(loader):
            update(model, optimizer, state, inputs)
    report("trainer_left", step=state.step)
    finish(model)


class Tap:
    def __init__(self, layer):
        self.handle = layer.register_forward_hook(self.note)

    def note(self, layer, inputs, output):
        self.last = output.detach().mean()


@contextlib.contextmanager
def captured(layer):
    outputs = []

    def note(layer, inputs, output):
        outputs.append(output.sum().item())
        return output * 1.01

    handle = layer.register_forward_hook(note)
    yield outputs
    handle.remove()


def doubled(layer, inputs):
    return torch.nn.functional.linear(2 * inputs, layer.weight, layer.bias)


def hooks():
    """They come and go with each epoch, or once. One reads a variable that is set again later."""
    model, optimizer, state = set_up()
    loader, layers, seen = DataLoader(ROWS[:4]), model.module, []
    first = layers[0].register_forward_hook(lambda _, __, output: output + 0.1)
    for epoch in state.epochs(3, 2):
        tap = Tap(layers[1])
        with captured(layers[0]) as outputs:
            for inputs in state.batches(loader):
                update(model, optimizer, state, inputs)
                seen.append(tap.last.item())
                mask = (layers[1].weight > 0).float()
                if state.step == 2:
                    masking = layers[1].weight.register_hook(lambda each: each * mask)  # noqa: B023
                if state.step == 10:
                    masking.remove()
        tap.handle.remove()
        seen += outputs
        if epoch == 0:
            first.remove()
            layers[2].forward = MethodType(doubled, layers[2])
    finish(model, seen, [len(each._forward_hooks) for each in layers])


def make_meter(weights):
    values = []

    def add(value):
        values.append(value)
        return sum(values) * weights.sum().item()

    return add


def closures():
    """A factory's, and a group of the optimizer's that the script holds."""
    model, optimizer, state = set_up()
    loader, group, late, total = DataLoader(ROWS[:4]), optimizer.param_groups[0], None, 0
    for _ in state.epochs(3, 2):
        meter = make_meter(model.module[0].weight.detach().clone())
        for inputs in state.batches(loader):
            group["lr"] = 0.01 / (1 + state.step)
            loss = update(model, optimizer, state, inputs).item()
            total += meter(loss) + (late(loss) if late else 0)
        late = late or make_meter(torch.rand(2))
    finish(model, total)


if __name__ == "__main__":
    reknit.torch.init()
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
