"""In the style of timm: mixup, a weight average, accumulation, and a scheduler of its own."""

import contextlib
import copy
import math
import os
import sys
from collections import OrderedDict

import numpy as np
import reknit.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

CLASSES, EPOCHS, ACCUMULATED = 4, 4, 2


class Average(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.module = copy.deepcopy(model).eval()

    @torch.no_grad()
    def update(self, model, step):
        decay = min(0.99, (1 + step) / (10 + step))
        pairs = zip(self.module.state_dict().values(), model.state_dict().values(), strict=True)
        for mean, now in pairs:
            mean.copy_(mean.lerp(now, 1 - decay) if mean.is_floating_point() else now)


class Mixup:
    enabled = True

    def __call__(self, inputs, labels):
        share = np.random.beta(0.8, 0.8) if self.enabled else 1.0
        targets = nn.functional.one_hot(labels, CLASSES) * 0.9 + 0.1 / CLASSES
        return [share * each + (1 - share) * each.flip(0) for each in (inputs, targets)]


class Cosine:
    def __init__(self, optimizer, updates):
        self.optimizer, self.updates = optimizer, updates
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])

    def step_update(self, done):
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * (1 + math.cos(math.pi * done / self.updates)) / 2

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, saved):
        vars(self).update(saved)


class Saver:
    """Keeps the files of the two best epochs."""

    def __init__(self, model, folder):
        self.model, self.folder, self.files = model, folder, []

    def save(self, epoch, loss):
        path = os.path.join(self.folder, f"checkpoint-{epoch}.pth")
        torch.save(self.model.state_dict(), path)
        self.files = sorted([*self.files, (loss, path)])
        while len(self.files) > 2:
            with contextlib.suppress(OSError):
                os.remove(self.files.pop()[1])
        return self.files[0][0]


def mean_over_ranks(tensor):
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def share_statistics(model):
    for name, buffer in model.named_buffers():
        if "running" in name:
            dist.all_reduce(buffer)
            buffer /= dist.get_world_size()


def train_one_epoch(epoch, model, loader, optimizer, scheduler, average, mixup, state):
    mixup.enabled = epoch < 2
    model.train()
    updates = epoch * math.ceil(len(loader) / ACCUMULATED)
    last, losses = len(loader) - 1, []
    optimizer.zero_grad()
    for index, (inputs, labels) in enumerate(state.batches(loader)):
        needs_update = index == last or (index + 1) % ACCUMULATED == 0
        inputs, targets = mixup(inputs, labels)

        def forward(inputs=inputs, targets=targets):
            return nn.functional.cross_entropy(model(inputs), targets) / ACCUMULATED

        with contextlib.nullcontext() if needs_update else model.no_sync():
            loss = forward()
            loss.backward()
        if not needs_update:
            continue
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        updates += 1
        average.update(model, updates)
        losses.append(mean_over_ranks(loss).item())
        scheduler.step_update(updates)
    return OrderedDict(loss=sum(losses) / len(losses))


def main():
    reknit.torch.init()
    rank = dist.get_rank()
    torch.manual_seed(42)
    points = torch.randn(56, 6)
    data = TensorDataset(points, points[:, :CLASSES].argmax(1))
    layers = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.1)
    model = nn.Sequential(*layers, nn.Linear(16, CLASSES))
    torch.manual_seed(42 + rank)
    np.random.seed(42 + rank)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, weight_decay=0.05)
    average, mixup = Average(model), Mixup()
    model = reknit.torch.DDP(model)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data), drop_last=True)
    scheduler = Cosine(optimizer, EPOCHS * math.ceil(len(loader) / ACCUMULATED))
    saver = Saver(average, sys.argv[1]) if rank == 0 else None
    best, results = None, []
    state = reknit.torch.State(model, optimizer, scheduler, average)
    with contextlib.suppress(KeyboardInterrupt):
        for epoch in state.epochs(EPOCHS):
            loader.sampler.set_epoch(epoch)
            metrics = train_one_epoch(
                epoch, model, loader, optimizer, scheduler, average, mixup, state
            )
            share_statistics(model)
            share_statistics(average)
            with torch.no_grad():
                loss = nn.functional.cross_entropy(average.module(points), data.tensors[1])
            results.append({**metrics, "average": mean_over_ranks(loss).item()})
            if saver:
                best = saver.save(epoch, results[-1]["average"])
    print(best, results)


if __name__ == "__main__":
    main()
