"""The broadcast with which DDP begins, cut down to what differs between the ranks.

The sidecar keeps a set-up call's result for the job's life, and this one is as large as the model.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from .context import Context
from .regions import region_of

PIECE = 1 << 20


def differing_parts(context: Context, buffer: Tensor) -> Iterator[Tensor]:
    """A collective. The parts are views, and the same on every rank."""
    data = buffer.detach().view(-1).view(torch.uint8)
    regions = [region_of(str(number), piece) for number, piece in enumerate(data.split(PIECE))]  # type: ignore[no-untyped-call]
    own = [*context.world._lending.digests(regions).values()]
    ranks = [each for each in context.world.allgather_object(own) if each is not None]
    start = 0
    for differs, run in itertools.groupby(len({*each}) > 1 for each in zip(*ranks, strict=True)):
        end = start + len([*run]) * PIECE
        if differs:
            yield data[start:end]
        start = end


def is_too_large_to_keep(context: Context, size: int) -> bool:
    """Counts `size` in. What is not kept, a restarted rank gets with its state."""
    context.initial_sync_bytes += size
    return was_dropped(context)


def was_dropped(context: Context) -> bool:
    return context.initial_sync_bytes > context.world._lending.memory // 8
