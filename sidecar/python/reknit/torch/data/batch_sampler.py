"""Each kind of sampler that can resume, as a source of this rank's batches of indices."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from ..._core.errors import UsageError
from ..._sampler import _COMMON, _NOTHING, ElasticSampler, _Remaining
from ..backend.context import Context

_USE_OURS = "give the DataLoader sampler=reknit.ElasticSampler(dataset, shuffle=True, seed=0)"


class ResumableBatchSampler(Protocol):
    """One pass over the data."""

    def has_more(self) -> bool:
        """The same on every rank."""

    def has_some_for_newcomers(self) -> bool:
        """Whether every rank would get a batch, should the job grow here."""

    def next_batch(self) -> list[int]: ...

    def upcoming(self) -> Iterator[list[int]]:
        """What `next_batch` will give from now on, unless the ranks change."""

    def mark_used(self, contributors: Iterable[int] | None) -> None: ...

    def position(self) -> Any: ...


def batch_sampler_for(
    context: Context, loader: DataLoader[Any], epoch: int, position: Any
) -> ResumableBatchSampler:
    """`position` is None at the start of the pass."""
    if not isinstance(loader, DataLoader):
        raise UsageError(f"state.batches takes a DataLoader, not a {type(loader).__name__}")
    batcher = loader.batch_sampler
    if type(batcher) is not BatchSampler:
        raise UsageError(f"state.batches must form the batches: set batch_size, and {_USE_OURS}")
    sampler = batcher.sampler
    if isinstance(sampler, ElasticSampler):
        return _Elastic(context, batcher, sampler, epoch, position)
    if type(sampler) not in (DistributedSampler, SequentialSampler):
        endless = type(sampler).__name__ == "_InfiniteConstantSampler"
        name = "an IterableDataset" if endless else f"a {type(sampler).__name__}"
        raise UsageError(f"{name} cannot resume in the middle of an epoch: {_USE_OURS}")
    if context.elastic:
        raise UsageError(
            f"a {type(sampler).__name__} would drop a lost rank's samples when the job shrinks: "
            f"{_USE_OURS}"
        )
    if isinstance(sampler, DistributedSampler):
        sampler.set_epoch(epoch)
    return _Fixed(batcher, position or 0)


class _Fixed:
    """For a sampler whose order depends on the epoch alone."""

    def __init__(self, batcher: BatchSampler, taken: int) -> None:
        self._batcher = batcher
        self._taken = taken
        self._rest = self.upcoming()

    def has_more(self) -> bool:
        return self._taken < len(self._batcher)

    def has_some_for_newcomers(self) -> bool:
        return True

    def next_batch(self) -> list[int]:
        self._taken += 1
        return next(self._rest)

    def upcoming(self) -> Iterator[list[int]]:
        return itertools.islice(self._batcher, self._taken, None)

    def mark_used(self, contributors: Iterable[int] | None) -> None:
        pass

    def position(self) -> Any:
        return self._taken


class _Elastic:
    """It does without the sampler's `batches`, to which any collective shows that one was used."""

    def __init__(
        self,
        context: Context,
        batcher: BatchSampler,
        sampler: ElasticSampler,
        epoch: int,
        position: Any,
    ) -> None:
        if batcher.drop_last and sampler._partitioned:
            raise UsageError("a partitioned sampler cannot drop the last batch: unset drop_last")
        self._world = context.world
        self._sampler = sampler
        self._batch_size = batcher.batch_size
        self._drop_last = batcher.drop_last
        sampler._start_epoch(epoch)
        if position is not None:
            sampler.load_state_dict(position)

    def has_more(self) -> bool:
        sampler, world = self._sampler, self._world
        if not sampler._partitioned:
            return self._next_size(sampler._remaining[_COMMON], len(world.contributors)) > 0
        sampler._learn_sizes(world)
        return any(len(sampler._remaining[rank]) for rank in world.contributors)

    def has_some_for_newcomers(self) -> bool:
        sampler, world = self._sampler, self._world
        if sampler._partitioned or len(world.contributors) == world.size:
            return True
        return len(sampler._remaining[_COMMON]) >= 2 * world.size

    def next_batch(self) -> list[int]:
        sampler, world = self._sampler, self._world
        remaining = sampler._own_remaining(world)
        sampler.batch_size = self._next_size(remaining, len(world.contributors)) or self._batch_size
        positions = sampler._assign(world).get(world.rank, _NOTHING)
        sampler.batch_size = self._batch_size
        return sampler._indices(positions, world).tolist()  # type: ignore[no-any-return]

    def upcoming(self) -> Iterator[list[int]]:
        remaining = self._sampler._own_remaining(self._world)
        ranks = (self._world.rank,) if self._sampler._partitioned else self._world.contributors
        return self._batches_of(dataclasses.replace(remaining, again=list(remaining.again)), ranks)

    def _batches_of(self, remaining: _Remaining, ranks: tuple[int, ...]) -> Iterator[list[int]]:
        while size := self._next_size(remaining, len(ranks)):
            shares = np.array_split(remaining.take(size * len(ranks)), len(ranks))
            yield self._sampler._indices(
                shares[ranks.index(self._world.rank)], self._world
            ).tolist()
        while self._sampler._partitioned:  # the others may have more
            yield []

    def _next_size(self, remaining: _Remaining, ranks: int) -> int:
        """0 at the end. The last two steps are evened out where the last would leave a rank fewer
        than the two samples that BatchNorm needs.
        """
        beyond = len(remaining) - self._batch_size * ranks
        if not len(remaining) or (self._drop_last and beyond < 0):
            return 0
        if self._drop_last or self._sampler._partitioned or not 0 < beyond < 2 * ranks:
            return self._batch_size
        return min(self._batch_size, max(1, len(remaining) // (2 * ranks)))

    def mark_used(self, contributors: Iterable[int] | None) -> None:
        self._sampler.mark_used(contributors)

    def position(self) -> Any:
        return self._sampler.state_dict()
