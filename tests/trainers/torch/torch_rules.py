"""Usage: torch_rules.py DIRECTORY. One rank: what is refused, and what State brings back.

Its first life is killed, and its second raises an exception under a `finally` that finalizes.
"""

import copy
import gc
import os
import random
import signal
import sys
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import reknit
import torch
import torch.distributed as dist
from reknit.torch.backend import releases
from support.torch_common import digest, refused, report
from torch import nn
from torch.utils.data import DataLoader

DATA = torch.arange(40.0).view(20, 2)


def check_init():
    with refused("call reknit.torch.init"):
        reknit.torch.State()
    with mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="1"), refused("under torchrun"):
        os.environ.pop("REKNIT_STAND_INS", None)
        reknit.torch.init()
    with mock.patch("torch.__version__", "2.1.0"), refused("torch 2.1.0 is too old"):
        reknit.torch.init()
    if releases.installed() >= (2, 13):
        with mock.patch("torch.__version__", "3.0.0a0+git"):
            check_a_newer_release()


def check_a_newer_release():
    generator = torch.get_rng_state()
    releases.check()
    assert not torch.distributed.is_initialized() and torch.equal(generator, torch.get_rng_state())
    for name, changed, text in [
        ("torch.distributed.all_gather_single", lambda *_: None, "does not reach"),
        ("torch.distributed.Reducer._push_all_rebuilt_params", lambda _: None, "first iteration"),
    ]:
        with mock.patch(name, changed), refused(f"torch 3.0.0a0.* has changed .*{text}"):
            reknit.torch.init()


def check_set_up():
    def start(*objects):
        next(reknit.torch.State(*objects).steps(1))

    with refused("pass it by keyword"):
        reknit.torch.State(3)
    with refused("has a `epoch` of its own"):
        reknit.torch.State(epoch=0)
    with refused("only CPU and CUDA tensors"):
        reknit.torch.DDP(nn.Linear(1, 1, device="meta"))
    with refused("inside `for epoch in state.epochs"):
        next(reknit.torch.State().batches(DataLoader(DATA)))
    stock = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    with refused("use reknit.torch.DDP"):
        start(stock)
    del stock
    gc.collect()
    model = reknit.torch.DDP(nn.Linear(1, 1))
    optimizer = torch.optim.SGD([*model.parameters(), extra := torch.ones(1, requires_grad=True)])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with refused("lose the model that DDP wraps"):
        start(optimizer)
    with refused("lose a model or tensor that the optimizer trains"):
        start(model, optimizer)
    with refused("lose the position of the learning rate scheduler"):
        start(model, optimizer, extra)
    with refused("lose the state of this communication hook"):
        model.register_comm_hook({}, lambda state, bucket: None)
    with refused("partitioned=True"), model.join():
        pass
    with refused("a copy of DDP cannot train"):
        copy.deepcopy(model)(torch.ones(1))


def check_in_loop(state, model):
    for loader, text in [
        (DataLoader(DATA, None, sampler=reknit.ElasticSampler(DATA)), "must form this sampler"),
        (list(DATA), "takes a DataLoader"),
    ]:
        with refused(text):
            next(state.batches(loader))
    with refused("one loop"):
        next(state.steps(1))
    with refused("make DDP before"):
        reknit.torch.DDP(nn.Linear(1, 1))
    model(DATA).sum().backward()
    with refused("lose the state of the optimizer Adam"):
        torch.optim.Adam(model.parameters()).step()
    # What is looked for after the first iteration, which only a whole job has once.
    audit = state._loop._checks
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    with refused("lose the GradScaler"):
        audit.after_first_iteration()
    del scaler
    gc.collect()
    next(reading := iter(DataLoader(DATA)))
    with refused("a DataLoader is read across iterations"):
        audit.after_first_iteration()
    del reading
    gc.collect()


def train(life):
    """Nothing is seeded, and each kind of state has a part in each step's report."""
    table = reknit.torch.DDP(nn.Embedding(5, 2, sparse=True))
    models = [nn.Linear(2, 2).bfloat16(), nn.Linear(2, 1)]
    models[0].register_buffer("unlisted", torch.rand(2), persistent=False)
    optimizers = {"dense": torch.optim.Adam(models[0].parameters())}
    optimizers["sparse"] = torch.optim.SparseAdam(table.parameters())
    generators = [torch.Generator(), np.random.default_rng(), random.Random()]
    history, large = [], torch.rand(1000, 1000).t()
    state = reknit.torch.State(table, models, optimizers, generators, history=history, large=large)
    for epoch in state.epochs(3, checkpoint_every=3):
        if epoch == 0:
            check_in_loop(state, models[1])
            continue
        state.in_epoch = torch.rand(1)
        for rows in state.batches(DataLoader(DATA, batch_size=2)):
            draws = [random.random(), np.random.rand(), generators[1].random()]
            draws += [generators[2].random(), torch.rand(1, generator=generators[0]).item()]
            history.append(sum(draws) + torch.rand(1).item())
            state.in_epoch = state.in_epoch + history[-1]
            models[0].unlisted += 1
            inputs = rows + table(torch.randint(5, [2]))
            (models[0](inputs.bfloat16()).sum() * history[-1]).backward()
            if state.step % 2:
                for optimizer in optimizers.values():
                    optimizer.step()
                    optimizer.zero_grad()
            tensors = [*models[0].parameters(), models[0].unlisted, table.module.weight, large]
            tensors += [rows, state.in_epoch, torch.tensor(history)]
            if (life, state.step) == (0, 3):
                report("trainer_memory", peak=tracemalloc.get_traced_memory()[1])
            report("trainer_step", step=state.step, state=digest(tensors))
            if (life, state.step) == (0, 2):
                tracemalloc.start()
            if (life, state.step) == (0, 5):
                os.kill(os.getpid(), signal.SIGKILL)
            if (life, state.step) == (1, 14):
                raise KeyError("a bug of the user's")


lives = Path(sys.argv[1], "lives")
life = len(lives.read_text()) if lives.exists() else 0
lives.write_text("x" * (life + 1))
check_init()
reknit.torch.init()
report("trainer_started")
check_set_up()
gc.collect()
try:
    train(life)
finally:
    dist.destroy_process_group()
