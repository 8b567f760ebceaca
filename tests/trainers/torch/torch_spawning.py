"""Usage: spawn | fork, DIRECTORY, PORT

An ordinary script that starts two ranks in each pod by itself, and resumes from its own file. With
a file `wait` in DIRECTORY, the last rank waits half way, once.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

kind, directory, port = sys.argv[1:]
saved, order = Path(directory, "saved"), Path(directory, "wait")


def say(event, **fields):
    fields["worker"] = int(os.environ["REKNIT_DIR"].rpartition("-")[2])
    os.write(1, f"\n{json.dumps({'event': event, **fields})}\n".encode())


def train(local_rank, pod, pods):
    rank = 2 * pod + local_rank
    dist.init_process_group("gloo", rank=rank, world_size=2 * pods)
    first, weight = torch.load(saved) if saved.exists() else (0, 0)
    for step in range(first, 6):
        if (step, rank) == (3, 2 * pods - 1) and order.exists():
            order.unlink()
            say("waiting", pid=os.getpid())
            signal.pause()
        dist.all_reduce(gradient := torch.tensor((rank + 1.0) * step))
        weight += gradient.item()
        if rank == 0:
            torch.save((step + 1, weight), f"{saved}.new")
            os.replace(f"{saved}.new", saved)
        dist.barrier()
    say("result", rank=rank, weight=weight, first=first)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["MASTER_PORT"] = port
    if kind == "spawn":
        mp.spawn(train, (0, 1), nprocs=2)
    else:
        place = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        ranks = [mp.get_context(kind).Process(target=train, args=(n, *place)) for n in range(2)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
        if any(each.exitcode for each in ranks):
            sys.exit(1)
    say("ended")
