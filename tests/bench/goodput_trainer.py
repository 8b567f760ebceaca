"""Usage: stock|reknit|torchrun|torchft MODEL FOLDER. Trains in turns, until it is killed."""

import itertools
import os
import shutil
import sys
import time
from datetime import timedelta
from pathlib import Path

import turns
from rank import emit

if sys.argv[1] != "torchrun":  # whose restart is its recovery
    turns.wait_to_start()

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2LMHeadModel

RANKS = 2


def backward(model, step, rank):
    torch.manual_seed(RANKS * step + rank)
    batch = torch.randint(50257, (2, 64))
    model(batch, labels=batch).loss.backward()


def train_step(model, optimizer, step):
    optimizer.zero_grad()
    backward(model, step, dist.get_rank())
    optimizer.step()


def stock(gpt, optimizer, _):
    dist.init_process_group("gloo")
    model = DistributedDataParallel(gpt)
    for step in itertools.count():
        turns.begin_step(step, dist.get_rank(), gpt)
        train_step(model, optimizer, step)


def with_reknit(gpt, optimizer, _):
    import reknit.torch

    emit("started", cpu_seconds=time.process_time())
    reknit.torch.init()
    model = reknit.torch.DDP(gpt)
    for step in reknit.torch.State(model, optimizer).steps(10**6):
        turns.begin_step(step, dist.get_rank(), gpt)
        train_step(model, optimizer, step)


def with_torchrun(gpt, optimizer, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(gpt, optimizer), strict=True))

    def saved_steps():
        return sorted(int(path.parent.name) for path in folder.glob("*/.metadata"))

    dist.init_process_group("gloo")
    saving_group, saving = dist.new_group(), None
    # It keeps its buffers from one checkpoint to the next. The options are all for accelerators.
    stager = DefaultStager(StagingOptions(False, False, False, False))
    first = max(saved_steps(), default=0)
    if first:
        dcp.load(loaded := state(), checkpoint_id=folder / str(first))
        set_state_dict(
            gpt, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    model = DistributedDataParallel(gpt, init_sync=False)
    for step in itertools.count(first):
        turn = turns.begin_step(step, dist.get_rank(), gpt)
        if step in turn["first_steps"] and step > first:
            if saving:
                saving.result()
            for old in saved_steps()[:-1] if dist.get_rank() == 0 else ():
                shutil.rmtree(folder / str(old))
            saving = dcp.async_save(
                state(),
                checkpoint_id=folder / str(step),
                process_group=saving_group,
                async_stager=stager,
            )
        train_step(model, optimizer, step)


def with_torchft(gpt, optimizer, _):
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    def load(state):
        gpt.load_state_dict(state[0])
        optimizer.load_state_dict(state[1])

    # torchft's DDP wrapper ends a survivor whose allreduce fails. This is the call that it makes.
    parameters = list(gpt.parameters())
    gradients = torch.zeros(sum(parameter.numel() for parameter in parameters))
    parts = gradients.split([parameter.numel() for parameter in parameters])
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.grad = part.view_as(parameter)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    # One of torchft's own spares computes every step, for which there is no core.
    emit("started", cpu_seconds=time.process_time(), pid=os.getpid())
    rank = turns.wait_for_turn(lambda turn: os.getpid() in turn["pids"])["pids"].index(os.getpid())
    group = torchft.ProcessGroupGloo(timeout=timedelta(seconds=60))
    manager = torchft.Manager(
        pg=group,
        load_state_dict=load,
        state_dict=lambda: (gpt.state_dict(), optimizer.state_dict()),
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=f"replica{rank}",
        checkpoint_transport=PGTransport(group, timedelta(seconds=60), torch.device("cpu")),
        init_sync=False,
    )
    managed, share = torchft.Optimizer(manager, optimizer), 1
    while True:
        turns.begin_step(manager.current_step(), rank, gpt, share)
        managed.zero_grad(set_to_none=False)
        backward(gpt, manager.current_step(), rank)
        manager.allreduce(gradients).wait()
        managed.step()
        share = manager.num_participants() / RANKS


def main(system, model, folder):
    gpt = GPT2LMHeadModel.from_pretrained(model).train()
    optimizer = torch.optim.AdamW(gpt.parameters(), lr=5e-5, fused=True)
    systems = {"reknit": with_reknit, "torchrun": with_torchrun, "torchft": with_torchft}
    systems.get(system, stock)(gpt, optimizer, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
