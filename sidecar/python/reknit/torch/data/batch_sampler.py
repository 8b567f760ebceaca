"""Each kind of sampler that can resume, as a source of this rank's batches of indices."""

import copy
import itertools
import pickle
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ..._core.errors import UsageError
from ..._core.world import World
from ..._launch import reports
from ..._sampler import ElasticSampler
from . import generators


class ResumableBatchSampler(Protocol):
    """One pass over the data."""

    def has_more(self) -> bool:
        """The same on every rank."""

    def has_some_for_newcomers(self) -> bool:
        """Whether every rank would get a batch, should the job grow here."""

    def next_batch(self) -> Any: ...

    def upcoming(self) -> Iterator[Any]:
        """What `next_batch` will give from now on, unless the ranks change."""

    def earlier(self) -> list[Any] | None:
        """The batches before the position at which it was opened, if there is any telling."""

    def mark_used(self, contributors: Iterable[int] | None) -> None: ...

    def position(self) -> Any: ...


class Fixed:
    """For a sampler whose order depends on the epoch alone."""

    def __init__(self, batcher: BatchSampler | list[list[int]], taken: int) -> None:
        self._batcher = batcher
        self._taken = taken
        self._rest: Iterator[Any] = self.upcoming()

    def has_more(self) -> bool:
        return self._taken < len(self._batcher)

    def has_some_for_newcomers(self) -> bool:
        return True

    def next_batch(self) -> Any:
        self._taken += 1
        return next(self._rest)

    def upcoming(self) -> Iterator[Any]:
        return itertools.islice(self._batcher, self._taken, None)

    def earlier(self) -> list[Any] | None:
        return [*itertools.islice(self._batcher, self._taken)]

    def mark_used(self, contributors: Iterable[int] | None) -> None:
        pass

    def position(self) -> Any:
        return self._taken


class Distributed(Fixed):
    """For a DistributedSampler. Each step takes the next samples of an order that all ranks share.

    So the position is their number, from which other ranks or another batch size can go on.
    """

    def __init__(self, batcher: BatchSampler, position: Any) -> None:
        sampler: Any = batcher.sampler
        self._shape: tuple[int, int] | None = (sampler.num_replicas, batcher.batch_size)
        stride = sampler.num_replicas * batcher.batch_size
        if not isinstance(position, tuple):  # format 1 has a number of batches
            position = (position or 0) * stride, self._shape
        used, shape = position
        if shape == self._shape:
            self._starts: Sequence[int] = range(0, sys.maxsize, stride)
            super().__init__(batcher, used // stride)
            return
        order = _whole_order(sampler)
        self._shape, self._starts = None, _step_starts(used, len(order), batcher)
        steps = (order[start:end] for start, end in itertools.pairwise(self._starts))
        # Only a rank that would have no sample repeats one, where the sampler pads any short rank.
        own = [step[sampler.rank :: sampler.num_replicas] or step[:1] for step in steps]
        super().__init__(own, 0)

    def position(self) -> Any:
        return self._starts[self._taken], self._shape


def _whole_order(sampler: DistributedSampler[Any]) -> list[int]:
    whole: Any = copy.copy(sampler)
    whole.rank, whole.num_replicas = 0, 1
    whole.num_samples = whole.total_size = len(whole.dataset)
    return list(whole)


def _step_starts(used: int, size: int, batcher: Any) -> list[int]:
    """With the last one's end. The last two are evened out, as for an ElasticSampler."""
    ranks, starts = batcher.sampler.num_replicas, [used]
    while share := _batch_size_for(size - starts[-1], ranks, batcher.batch_size, batcher.drop_last):
        starts.append(min(size, starts[-1] + share * ranks))
    return starts


def _batch_size_for(left: int, ranks: int, batch_size: int, drop_last: bool) -> int:
    """0 at the end. The last two steps are evened out where the last would leave a rank fewer than
    the two samples that BatchNorm needs.
    """
    beyond = left - batch_size * ranks
    if left <= 0 or (drop_last and beyond < 0):
        return 0
    if drop_last or not 0 < beyond < 2 * ranks:
        return batch_size
    # No fewer than leaves one step for the rest.
    return min(batch_size, max(left // (2 * ranks), -(-beyond // ranks)))


class Elastic:
    """It does without the sampler's `batches`, to which any collective shows that one was used."""

    def __init__(
        self,
        world: World,
        batcher: BatchSampler,
        sampler: ElasticSampler,
        epoch: int,
        position: Any,
    ) -> None:
        if batcher.drop_last and sampler.partitioned:
            raise UsageError("a partitioned sampler cannot drop the last batch: unset drop_last")
        self._world = world
        self._sampler = sampler
        self._batch_size = sampler.batch_size = batcher.batch_size
        self._drop_last = batcher.drop_last
        sampler.restart_epoch(epoch)
        if position is not None:
            sampler.load_state_dict(position)

    def has_more(self) -> bool:
        return self._size_for(self._sampler.unassigned(), len(self._world.contributors)) > 0

    def has_some_for_newcomers(self) -> bool:
        sampler, world = self._sampler, self._world
        if sampler.partitioned or len(world.contributors) == world.size:
            return True
        return sampler.unassigned() >= 2 * world.size

    def next_batch(self) -> Any:
        return self._sampler.take(self._size_for).tolist()

    def upcoming(self) -> Iterator[Any]:
        return (batch.tolist() for batch in self._sampler.upcoming(self._size_for))

    def earlier(self) -> list[Any] | None:
        return None

    def _size_for(self, left: int, ranks: int) -> int:
        return _batch_size_for(left, ranks, self._batch_size, self._drop_last)

    def mark_used(self, contributors: Iterable[int] | None) -> None:
        self._sampler.mark_used(contributors)

    def position(self) -> Any:
        return self._sampler.state_dict()


class Redrawn(Fixed):
    """For any other sampler. A restarted rank draws the pass's indices again, up to its position.

    The first batch is drawn from the global generators, as a DataLoader does, which gives torch's
    own samplers their usual order. Later ones are kept apart from the numbers that training draws.
    """

    def __init__(self, loader: DataLoader[Any], label: str, position: Any) -> None:
        self._batches = loader._index_sampler
        self._checksum, expected = 0, []  # of the indices so far
        if position is None:
            self._taken, self._seeds = 0, generators.seeds_for_pass(label)
            before = generators.states()
            rest = self._draw_first()
            pairs = zip(before, generators.states(), strict=True)
            used = [a if pickle.dumps(a) != pickle.dumps(b) else None for a, b in pairs]
            self._start = pickle.dumps(used)
        else:
            self._taken, self._seeds, self._start, *expected = position
            with generators.preserved():
                generators.set_states(pickle.loads(self._start))
                rest = self._draw_first()
        self._rest, self._batcher = rest, [*itertools.islice(rest, self._taken)]
        for batch in self._batcher:
            self._add_to_checksum(batch)
        if expected not in ([], [self._checksum]):
            sampler = getattr(self._batches, "sampler", self._batches)
            reports.fail_job(
                f"this {type(sampler).__name__} does not give the indices that it gave before the "
                "restart: seed it, and compute its weights or the like at the last epoch's end"
            )

    def _add_to_checksum(self, batch: Any) -> None:
        parts = batch if type(batch) in (list, tuple) else [batch]
        plain = (each.tolist() if hasattr(each, "tolist") else each for each in parts)
        indices = [each for each in plain if type(each) in (int, str, list)]
        self._checksum = zlib.crc32(repr(indices).encode(), self._checksum)

    def next_batch(self) -> Any:
        self._add_to_checksum(batch := super().next_batch())
        return batch

    def _draw_first(self) -> Iterator[Any]:
        batches = iter(self._batches)
        return itertools.chain(_next_of(batches), self._draw_rest(batches))

    def _draw_rest(self, batches: Iterator[Any]) -> Iterator[Any]:
        for number in itertools.count():
            with generators.seeded(self._seeds, number):
                drawn = _next_of(batches)
            if not drawn:
                return
            yield from drawn

    def has_more(self) -> bool:
        return any(True for _ in self.upcoming())

    def upcoming(self) -> Iterator[Any]:
        self._rest, ahead = itertools.tee(self._rest)
        return ahead

    def position(self) -> Any:
        return self._taken, self._seeds, self._start, self._checksum


def _next_of(batches: Iterator[Any]) -> list[Any]:
    """Empty at the end. It is a copy, as a sampler may fill the same list again."""
    return [copy.copy(batch) for batch in itertools.islice(batches, 1)]
