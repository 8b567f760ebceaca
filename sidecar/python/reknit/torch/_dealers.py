"""Each kind of sampler that can resume, as a source of this rank's batches of indices."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from .._errors import UsageError
from .._sampler import _COMMON, _NOTHING, ElasticSampler, _Pile
from ._link import Link

_USE_OURS = "give the DataLoader sampler=reknit.ElasticSampler(dataset, shuffle=True, seed=0)"


class Dealer(Protocol):
    """One pass over the data."""

    def has_more(self) -> bool:
        """The same on every rank."""

    def has_some_for_newcomers(self) -> bool:
        """Whether every rank would get a batch, should the job grow here."""

    def deal(self) -> list[int]: ...

    def foresee(self) -> Iterator[list[int]]:
        """What `deal` will give from now on, unless the ranks change."""

    def mark_used(self, contributors: Iterable[int] | None) -> None: ...

    def position(self) -> Any: ...


def dealer_for(link: Link, loader: DataLoader[Any], epoch: int, position: Any) -> Dealer:
    """`position` is None at the start of the pass."""
    if not isinstance(loader, DataLoader):
        raise UsageError(f"state.batches takes a DataLoader, not a {type(loader).__name__}")
    batcher = loader.batch_sampler
    if type(batcher) is not BatchSampler:
        raise UsageError(f"state.batches must form the batches: set batch_size, and {_USE_OURS}")
    sampler = batcher.sampler
    if isinstance(sampler, ElasticSampler):
        return _Elastic(link, batcher, sampler, epoch, position)
    if type(sampler) not in (DistributedSampler, SequentialSampler):
        endless = type(sampler).__name__ == "_InfiniteConstantSampler"
        name = "an IterableDataset" if endless else f"a {type(sampler).__name__}"
        raise UsageError(f"{name} cannot resume in the middle of an epoch: {_USE_OURS}")
    if link.elastic:
        raise UsageError(
            f"a {type(sampler).__name__} would drop a lost rank's samples when the job shrinks: "
            f"{_USE_OURS}"
        )
    if isinstance(sampler, DistributedSampler):
        sampler.set_epoch(epoch)
    return _Fixed(batcher, position or 0)


class _Fixed:
    """For a sampler whose order depends on the epoch alone."""

    def __init__(self, batcher: BatchSampler, dealt: int) -> None:
        self._batcher = batcher
        self._dealt = dealt
        self._rest = self.foresee()

    def has_more(self) -> bool:
        return self._dealt < len(self._batcher)

    def has_some_for_newcomers(self) -> bool:
        return True

    def deal(self) -> list[int]:
        self._dealt += 1
        return next(self._rest)

    def foresee(self) -> Iterator[list[int]]:
        return itertools.islice(self._batcher, self._dealt, None)

    def mark_used(self, contributors: Iterable[int] | None) -> None:
        pass

    def position(self) -> Any:
        return self._dealt


class _Elastic:
    """It does without the sampler's `batches`, to which any collective shows that one was used."""

    def __init__(
        self, link: Link, batcher: BatchSampler, sampler: ElasticSampler, epoch: int, position: Any
    ) -> None:
        if batcher.drop_last and sampler._partitioned:
            raise UsageError("a partitioned sampler cannot drop the last batch: unset drop_last")
        self._world = link.world
        self._sampler = sampler
        self._batch_size = batcher.batch_size
        self._drop_last = batcher.drop_last
        sampler._start_epoch(epoch)
        if position is not None:
            sampler.load_state_dict(position)

    def has_more(self) -> bool:
        sampler, world = self._sampler, self._world
        if not sampler._partitioned:
            return self._next_size(sampler._piles[_COMMON], len(world.contributors)) > 0
        sampler._learn_sizes(world)
        return any(len(sampler._piles[rank]) for rank in world.contributors)

    def has_some_for_newcomers(self) -> bool:
        sampler, world = self._sampler, self._world
        if sampler._partitioned or len(world.contributors) == world.size:
            return True
        return len(sampler._piles[_COMMON]) >= 2 * world.size

    def deal(self) -> list[int]:
        sampler, world = self._sampler, self._world
        pile = sampler._own_pile(world)
        sampler.batch_size = self._next_size(pile, len(world.contributors)) or self._batch_size
        positions = sampler._deal(world).get(world.rank, _NOTHING)
        sampler.batch_size = self._batch_size
        return sampler._indices(positions, world).tolist()  # type: ignore[no-any-return]

    def foresee(self) -> Iterator[list[int]]:
        pile = self._sampler._own_pile(self._world)
        ranks = (self._world.rank,) if self._sampler._partitioned else self._world.contributors
        return self._deal_from(dataclasses.replace(pile, again=list(pile.again)), ranks)

    def _deal_from(self, pile: _Pile, ranks: tuple[int, ...]) -> Iterator[list[int]]:
        while size := self._next_size(pile, len(ranks)):
            hands = np.array_split(pile.take(size * len(ranks)), len(ranks))
            yield self._sampler._indices(hands[ranks.index(self._world.rank)], self._world).tolist()
        while self._sampler._partitioned:  # the others may have more
            yield []

    def _next_size(self, pile: _Pile, ranks: int) -> int:
        """0 at the end. The last two steps are evened out where the last would leave a rank fewer
        than the two samples that BatchNorm needs.
        """
        beyond = len(pile) - self._batch_size * ranks
        if not len(pile) or (self._drop_last and beyond < 0):
            return 0
        if self._drop_last or self._sampler._partitioned or not 0 < beyond < 2 * ranks:
            return self._batch_size
        return min(self._batch_size, max(1, len(pile) // (2 * ranks)))

    def mark_used(self, contributors: Iterable[int] | None) -> None:
        self._sampler.mark_used(contributors)

    def position(self) -> Any:
        return self._sampler.state_dict()
