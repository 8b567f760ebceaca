"""What an allgather gives for a rank that an elastic job has lost: zeros, with two exceptions."""

import pickle
import sys
from types import FrameType

import torch
from torch import Tensor

from .context import Context

_NONE = pickle.NONE + pickle.STOP


def _gathering_objects() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not (
        frame.f_code.co_name == "all_gather_object"
        and frame.f_globals["__name__"] == "torch.distributed.distributed_c10d"
    ):
        frame = frame.f_back
    return frame is not None


def substitute(context: Context, own: Tensor) -> Tensor | None:
    """None for zeros."""
    if context.making_ddp:  # which compares the ranks' models
        return own.detach().clone()
    if own.dtype not in (torch.int64, torch.uint8) or not _gathering_objects():
        return None
    # all_gather_object gathers the sizes of the pickles, and then the pickles.
    if own.dtype is torch.int64:
        return own.new_tensor([len(_NONE)])
    return own.new_tensor(list(_NONE.ljust(own.numel())))
