"""What the PyTorch trainers of these tests share."""

import contextlib
import hashlib
import json
import os
import time
from pathlib import Path

import pytest
import reknit
import torch
import torch.distributed as dist

if not hasattr(dist, "all_gather_single"):  # before torch 2.13
    dist.all_gather_single = dist.all_gather_into_tensor
    dist.reduce_scatter_single = dist.reduce_scatter_tensor


def report(event, **fields):
    """One write, so that the lines of several processes do not mix."""
    fields = {"event": event, "rank": int(os.environ["RANK"]), "pid": os.getpid(), **fields}
    fields["worker"] = os.getpgrp()
    os.write(1, (json.dumps(fields) + "\n").encode())


def digest(tensors):
    flat = (tensor.detach().cpu().contiguous().view(-1) for tensor in tensors)
    data = [tensor.view(torch.uint8).numpy().tobytes() for tensor in flat]
    return hashlib.sha256(b"".join(data)).hexdigest()


def wait_while(path):
    while Path(path).exists():
        time.sleep(0.02)


@contextlib.contextmanager
def refused(text):
    with pytest.raises(reknit.UsageError, match=text):
        yield
