"""Resumes from the checkpoint of an earlier job that had another number of workers.

DDP's weights are the same on all ranks, so any number can go on from them. A rank that the earlier
job lacked begins as a newcomer to an elastic job does. What was divided among the ranks is refused.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..._core.world import Checkpoint, World
from ..._launch import reports
from ..._sampler import ElasticSampler
from ..data.passes import Passes
from .checkpoint import FULL, Checkpointer
from .gradients import parameters_of

_NOT_READERS = (nn.Module, Tensor, np.ndarray, list, tuple, dict, set)


class Resizing:
    def __init__(self, world: World, saved_size: int) -> None:
        self._world, self._saved_size = world, saved_size

    def adapt(self, saved: Checkpoint, checkpointer: Checkpointer) -> Checkpoint:
        if checkpointer.sharded:
            self._refuse("each rank has saved its own shard of the parameters")
        trained = {p for each in checkpointer.optimizers for p in parameters_of(each)}
        if any(p.requires_grad for p in trained - checkpointer.replicas.synced):
            self._refuse("an optimizer trains tensors that DDP does not keep equal on all ranks")
        for name, value in checkpointer.objects.items():
            if _reads_own_data(value):
                self._refuse(f"State's {name}, a {type(value).__name__}, has each rank's position")
        if saved.local and self._world.rank >= self._saved_size:
            saved = replace(saved, local=(saved.local[0], None))  # without the generators
        if isinstance(saved.shared, tuple) and saved.shared[0] == FULL:
            saved = replace(saved, shared=saved.shared[:3])  # its reason may be the old size
        return saved

    def check_carried(self, passes: Passes) -> None:
        if name := passes.carried.find_position():
            self._refuse(f"{name} carries each rank's position from one epoch to the next")

    def redeal(
        self, passes: Passes, loader: DataLoader[Any], epoch: int, position: Any
    ) -> tuple[int, Any]:
        """The place in the epoch for this job's ranks."""
        return passes.redeal(loader, epoch, position, self._saved_size) or self._refuse(
            "it was made inside an epoch, whose other samples only a DistributedSampler, or an "
            "ElasticSampler that is not partitioned, can deal out anew"
        )

    def _refuse(self, cause: str) -> NoReturn:
        before, now = (n // self._world.local_size for n in (self._saved_size, self._world.size))
        reports.fail_job(
            f"checkpoint-dir holds a checkpoint of a job of {before} workers, and this job has "
            f"{now}, but {cause}. Resume with {before} workers, or take the model from "
            "`python -m reknit.export` and use an empty directory"
        )


def _reads_own_data(value: object) -> bool:
    if isinstance(value, ElasticSampler):
        return value.partitioned
    return isinstance(value, Iterable) and not isinstance(value, _NOT_READERS)
