"""Usage: torch_trainer.py reknit|gloo DIRECTORY RECIPE...

Trains on DIRECTORY/digits.npz, and does not finish while DIRECTORY/hold exists. With `gloo` it is
a stock script on two ranks, once for each recipe. A recipe is words joined by "+":

ddp, fsdp, hsdp  how the model is spread
accumulate       three batches to an update, with no exchange of gradients in the first
amp              float16 autocast, and a GradScaler that grows until it overflows
augment          an ElasticSampler, and loader workers that add noise
groups           traffic in a group and between pairs, which sets the learning rate
static, unused   DDP's static_graph and find_unused_parameters, with a layer that is skipped
compress         a communication hook
"""

import contextlib
import multiprocessing
import os
import random
import sys
import time
import types
from pathlib import Path

import numpy as np
import reknit
import torch
import torch.distributed as dist
from support.torch_common import digest, report, wait_while
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS = 4
SLOW_FROM = 20  # while DIRECTORY/slow exists


class Net(nn.Module):
    def __init__(self, has_spare_layer):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.second = nn.Sequential(nn.Flatten(), nn.Linear(144, 63), nn.ReLU(), nn.Dropout(0.2))
        self.last = nn.Linear(63, 10)
        self.spare = nn.Linear(2, 2) if has_spare_layer else None

    def forward(self, images):
        return self.last(self.second(self.first(images)))


class Noisy(TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        scale = (random.random() + np.random.rand()) / 20
        return image + scale * torch.randn(image.shape), label


class StockState(types.SimpleNamespace):
    def __init__(self, *_, **attributes):
        super().__init__(step=0, **attributes)

    def epochs(self, count, checkpoint_every):
        for self.epoch in range(count):
            yield self.epoch

    def batches(self, loader):
        loader.sampler.set_epoch(self.epoch)
        for batch in loader:
            yield batch
            self.step += 1


def spread(model, recipe, wrapper):
    if "ddp" in recipe:
        model = wrapper(
            model.to(memory_format=torch.channels_last),
            bucket_cap_mb=0.002,
            static_graph="static" in recipe,
            find_unused_parameters="unused" in recipe,
            gradient_as_bucket_view="amp" in recipe,
        )
        if "compress" in recipe:
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return model
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    size = dist.get_world_size()
    shape = {"replicate": 2, "shard": size // 2} if "hsdp" in recipe else {"shard": size}
    mesh = init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))
    for part in (model.first, model.second, model):
        fully_shard(part, mesh=mesh)
    return model


def make_loader(images, labels, recipe):
    if "augment" not in recipe:
        dataset = TensorDataset(images, labels)
        return DataLoader(dataset, batch_size=64, sampler=DistributedSampler(dataset))
    dataset = Noisy(images, labels)
    sampler = reknit.ElasticSampler(dataset, shuffle=True, seed=0)
    return DataLoader(dataset, batch_size=64, sampler=sampler, num_workers=2)


def exchanging(model, wanted):
    if hasattr(model, "no_sync"):
        return contextlib.nullcontext() if wanted else model.no_sync()
    model.set_requires_gradient_sync(wanted)
    return contextlib.nullcontext()


def gossip(loss, pair):
    """A number that all ranks end up with, and that each kind of message has a part in."""
    rank, size = dist.get_rank(), dist.get_world_size()
    heard = torch.empty(())
    receiving = dist.irecv(heard, (rank - 1) % size)
    dist.send(loss, (rank + 1) % size)
    receiving.wait()
    if pair != dist.GroupMember.NON_GROUP_MEMBER:
        dist.all_reduce(heard, group=pair)
    dist.broadcast(heard, size - 1)
    return heard.item()


def train(directory, recipe, wrapper, state_class):
    data = np.load(directory / "digits.npz")
    images, labels = torch.from_numpy(data["images"]), torch.from_numpy(data["labels"])
    torch.manual_seed(0)
    model = spread(Net(bool(recipe & {"static", "unused"})), recipe, wrapper)
    torch.manual_seed(1 + dist.get_rank())
    loader = make_loader(images[:1500], labels[:1500], recipe)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    amp = "amp" in recipe
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**14, growth_interval=2, enabled=amp)
    pair = dist.new_group([0, dist.get_world_size() - 1]) if "groups" in recipe else None
    history = []
    state = state_class(model, optimizer, scheduler, scaler, history=history, loss_sum=0.0)
    batches_to_update = 3 if "accumulate" in recipe else 1

    for _ in state.epochs(EPOCHS, checkpoint_every=5):
        model.train()
        state.loss_sum = 0.0
        for inputs, targets in state.batches(loader):
            report("trainer_step", step=state.step)
            if state.step >= SLOW_FROM and (directory / "slow").exists():
                time.sleep(1)
            phase = state.step % batches_to_update
            if phase == 0:
                optimizer.zero_grad()
            with exchanging(model, phase > 0 or batches_to_update == 1):
                with torch.autocast("cpu", torch.float16, enabled=amp):
                    loss = nn.functional.cross_entropy(model(inputs), targets)
                scaler.scale(loss).backward()
            state.loss_sum += loss.item()
            if phase == batches_to_update - 1:
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                logged = loss.detach().clone()
                dist.all_reduce(logged)
                history.append(logged.item())
                if pair is not None:
                    optimizer.param_groups[0]["lr"] *= 1 - gossip(loss.detach(), pair) / 1000
            if state.step % 10 == 9:
                with torch.no_grad():
                    model(inputs)  # which changes the calls that the next step makes
        history.append(state.loss_sum)
        model.eval()
        with torch.no_grad():
            accuracy = (model(images[1500:]).argmax(1) == labels[1500:]).float().mean()

    dist.all_reduce(accuracy, dist.ReduceOp.MIN)
    tensors = [getattr(t, "full_tensor", t.detach)() for t in model.state_dict().values()]
    wait_while(directory / "hold")
    report(
        "trainer_result",
        recipe=sorted(recipe),
        model=digest(tensors),
        history=digest([torch.tensor(history)]),
        accuracy=accuracy.item(),
        scale=scaler.get_scale(),
    )


def gloo_rank(directory, recipe, store_path, rank):
    """The process ends with its group alive, as destroying one of Gloo's can hang."""
    os.environ |= {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
    store = dist.FileStore(store_path, 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    train(directory, recipe, nn.parallel.DistributedDataParallel, StockState)
    store.set(f"done {rank}", "")
    store.wait([f"done {1 - rank}"])


def train_with_gloo(directory, recipes):
    """Imports once for all ranks and recipes."""
    import torch._dynamo
    import torch.distributed.fsdp

    torch.set_num_threads(1)
    fork = multiprocessing.get_context("fork").Process
    for number, recipe in enumerate(recipes):
        store_path = str(directory / f"store-{os.getpgrp()}-{number}")
        ranks = [fork(target=gloo_rank, args=[directory, recipe, store_path, n]) for n in (0, 1)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
            assert rank.exitcode == 0


if __name__ == "__main__":
    transport, directory, *words = sys.argv[1:]
    recipes = [set(word.split("+")) for word in words]
    if transport == "gloo":
        train_with_gloo(Path(directory), recipes)
    else:
        reknit.torch.init()
        report("trainer_started")
        train(Path(directory), *recipes, reknit.torch.DDP, reknit.torch.State)
        dist.destroy_process_group()
