"""Gives each sample of an epoch once, to whichever ranks are there.

An epoch is an order of the samples. The state holds only positions in that order, and changes only
as a function of the world's contributors, so every rank has the same and a replay repeats it.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

from ._core.arguments import index_below
from ._core.errors import UsageError
from ._core.lazy_numpy import np
from ._core.world import World, current_world

if TYPE_CHECKING:
    from numpy.typing import NDArray

Indices: TypeAlias = "NDArray[np.int64]"
SizeRule = Callable[[int, int], int]  # from the samples left and the ranks: a batch's size, or 0

_VERSION = 1  # of the state, and of the shuffle that its positions refer to
_COMMON = -1  # the owner of data that is not partitioned


def _nothing() -> Indices:
    return np.empty(0, np.int64)


_USE_BATCHES = "a loop over the sampler itself counts nothing as used: loop over its batches()"


def _shuffled(size: int, seed: int, epoch: int, owner: int) -> Indices:
    """Sorts by SplitMix64, which gives no ties. NumPy's own streams may change with its version."""
    digest = hashlib.sha256(f"{seed} {epoch} {owner}".encode()).digest()
    keys = np.arange(size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys += np.uint64(int.from_bytes(digest[:8], "little"))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    return np.argsort(keys)


@dataclass
class _Remaining:
    """The positions left to assign: `again`, and then those from `cursor` to `size`."""

    size: int
    cursor: int = 0
    again: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.again) + self.size - self.cursor

    def peek(self, count: int) -> Indices:
        again = np.array(self.again[:count], np.int64)
        end = min(self.size, self.cursor + count - len(again))
        return np.concatenate([again, np.arange(self.cursor, end, dtype=np.int64)])

    def take(self, count: int) -> Indices:
        taken = self.peek(count)
        self.cursor += max(0, len(taken) - len(self.again))
        del self.again[:count]
        return taken

    def put_back(self, positions: Indices) -> None:
        self.again = sorted([*self.again, *positions.tolist()])


class ElasticSampler:
    """Indices into `dataset`, which is anything with a length, or a number of samples.

    Across any shrink, grow, restart or rollback, each sample of an epoch is used once, and every
    rank takes the same number of steps. Put `state_dict()` in the shared part of each checkpoint.

    With `shuffle=False` the order is kept within a batch, across ranks and across steps, and a lost
    rank's samples come first in the next step.

    With `partitioned=True`, `dataset` is this rank's own, of any size. A rank that has run out gets
    empty batches. An absent rank's samples wait for its return, and the epoch ends without them
    once the ranks that are there have run out.
    """

    def __init__(
        self,
        dataset: Sized | SupportsIndex,
        *,
        batch_size: SupportsIndex = 1,
        shuffle: bool = True,
        seed: SupportsIndex = 0,
        partitioned: bool = False,
    ) -> None:
        size = len(dataset) if isinstance(dataset, Sized) else dataset
        self._size = index_below(sys.maxsize, size, "dataset, if it has no length,")
        self.batch_size = batch_size
        self._shuffle = bool(shuffle)
        self._seed = index_below(2**64, seed, "seed")
        self._partitioned = bool(partitioned)
        self._read_from: int | None = None  # when a loop over the sampler itself began
        self.restart_epoch(0)

    @property
    def batch_size(self) -> int:
        """The most samples that one rank gets in a step. It is the same on every rank."""
        return self._batch_size

    @batch_size.setter
    def batch_size(self, value: SupportsIndex) -> None:
        if not isinstance(value, SupportsIndex) or not 0 < value.__index__() < sys.maxsize:
            raise UsageError(f"batch_size must be an integer of at least 1, not {value!r}")
        self._batch_size = value.__index__()

    @property
    def epoch(self) -> int:
        """The epoch being assigned. When `batches` has assigned all of one, it is the next."""
        return self._epoch

    def set_epoch(self, epoch: SupportsIndex) -> None:
        """Starts that epoch. Naming the current one changes nothing, so a loaded state goes on."""
        epoch = index_below(sys.maxsize, epoch, "epoch")
        if epoch != self._epoch:
            self.restart_epoch(epoch)

    def epochs(self, count: SupportsIndex) -> Iterator[int]:
        """Sets and yields each epoch, from the current one to `count` - 1."""
        return map(self._enter, range(self._epoch, index_below(sys.maxsize, count, "count")))

    def batches(self) -> Iterator[Indices]:
        """Yields this rank's batch for each step that is left in the epoch. The last may be empty.

        Wait for the step's collective in the loop's body, and checkpoint only after it. A batch is
        assigned again unless its rank is among the world's contributors when the body ends, takes
        `state_dict` or calls `mark_used`. A body with no collective is judged with the next.
        """
        world = current_world()
        self._read_from = None
        while shares := self._assign(world, self._batch_size):
            try:
                yield self._indices(shares.get(world.rank, _nothing()), world)
            except GeneratorExit:
                if self._pending and self._pending[-1] is shares:
                    self._abandon(world)
                raise
            if world._waited > self._assigned_at:
                self.mark_used()
        self.mark_used()
        # At once, so that a checkpoint between epochs resumes with the next, and a rank that joins
        # there cannot reopen this one.
        self.restart_epoch(self._epoch + 1)

    def mark_used(self, contributors: Iterable[int] | None = None) -> None:
        """Judges the batches that are out by `contributors`, or else by the world's.

        It is for a body that makes further collectives after the one that used the batch.
        """
        if not self._pending:
            return
        present = set(current_world().contributors if contributors is None else contributors)
        while self._pending:
            self._put_back(self._pending.pop(), but=present)

    def __iter__(self) -> Iterator[int]:
        """This rank's unused samples, as `batches` gives them while the contributors stay the same.

        It counts nothing as used, so a data loader may read ahead of `batches`.
        """
        world = current_world()
        indices = self._indices(self._own_positions(world), world)
        return map(int, indices) if self._pending else self._read_alone(indices, world)

    def __len__(self) -> int:
        """One rank's samples in the whole epoch, rounded up, as for torch's DistributedSampler."""
        if self._partitioned:
            return self._size
        ranks = self._ranks or len(current_world().contributors)
        # torch's BatchSampler divides this by its batch size. Rounded up, it could count a last
        # step that is dropped because some rank's batch is short.
        drops = getattr(sys._getframe(1).f_locals.get("self"), "drop_last", False)
        return self._size // ranks if drops else -(-self._size // ranks)

    @property
    def partitioned(self) -> bool:
        return self._partitioned

    def unassigned(self) -> int:
        """How many samples are left for the ranks that are there. It is the same on every rank.

        This and the next three are for a loop that calls `mark_used` itself, as State's does.
        """
        if not self._partitioned:
            return len(self._remaining[_COMMON])
        world = current_world()
        self._learn_sizes(world)
        return sum(len(self._remaining[rank]) for rank in world.contributors)

    def take(self, size_for: SizeRule) -> Indices:
        """This rank's batch in the next step."""
        world = current_world()
        size = self._next_size(size_for, self._own_remaining(world), len(world.contributors))
        return self._indices(self._assign(world, size).get(world.rank, _nothing()), world)

    def upcoming(self, size_for: SizeRule) -> Iterator[Indices]:
        """What `take` will give from now on, unless the ranks change."""
        world = current_world()
        own = self._own_remaining(world)
        left = replace(own, again=list(own.again))
        ranks = (world.rank,) if self._partitioned else world.contributors

        def batches() -> Iterator[Indices]:
            while size := self._next_size(size_for, left, len(ranks)):
                shares = np.array_split(left.take(size * len(ranks)), len(ranks))
                yield self._indices(shares[ranks.index(world.rank)], world)

        return batches()

    def restart_epoch(self, epoch: int) -> None:
        """Unlike `set_epoch`, it begins even the current one again."""
        self._epoch = epoch
        self._remaining = {} if self._partitioned else {_COMMON: _Remaining(self._size)}
        self._order: Indices | None = None
        self._pending: list[dict[int, Indices]] = []  # steps assigned and not yet judged, by rank
        self._assigned_at: int = 0
        self._ranks = 0  # in the epoch's first step
        self._read_from = None

    def _next_size(self, size_for: SizeRule, left: _Remaining, ranks: int) -> int:
        """With partitioned data it never ends, as the other ranks may have more."""
        return self._batch_size if self._partitioned else size_for(len(left), ranks)

    def state_dict(self) -> dict[str, Any]:
        """Small, and the same on every rank. Inside `batches`, this step is behind it."""
        if self._pending and current_world()._waited <= self._assigned_at:
            raise UsageError(
                "the sampler cannot be saved between a batch and its collective: checkpoint at "
                "the end of the loop's body"
            )
        if self._read_from is not None and current_world()._waited > self._read_from:
            raise UsageError(f"the sampler cannot be saved here, as {_USE_BATCHES}")
        self.mark_used()
        left = [
            {"owner": owner, **asdict(self._remaining[owner])} for owner in sorted(self._remaining)
        ]
        return {**self._settings(), "epoch": self._epoch, "ranks": self._ranks, "piles": left}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Refuses the state of a sampler with other data or settings. `batch_size` may differ."""
        if not isinstance(state, Mapping):
            raise UsageError(f"a sampler's state is a dict, not a {type(state).__name__}")
        for key, own in self._settings().items():
            if state.get(key) != own:
                raise UsageError(
                    f"this sampler has {key}={own}, but the state has {state.get(key)}"
                )
        self.restart_epoch(state["epoch"])
        self._ranks = state.get("ranks", 0)  # which the first release did not store
        self._remaining = {
            remaining["owner"]: _Remaining(
                remaining["size"], remaining["cursor"], list(remaining["again"])
            )
            for remaining in state["piles"]
        }

    def __getstate__(self) -> dict[str, Any]:
        if self._partitioned:
            raise UsageError("a partitioned sampler is one rank's own: save its state_dict()")
        return {**self.state_dict(), "batch_size": self._batch_size}

    def __setstate__(self, state: dict[str, Any]) -> None:
        settings = {key: state[key] for key in ("batch_size", "shuffle", "seed")}
        ElasticSampler.__init__(self, state["size"], **settings)
        self.load_state_dict(state)

    def _settings(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "partitioned": self._partitioned,
            "size": None if self._partitioned else self._size,
            "shuffle": self._shuffle,
            "seed": self._seed,
        }

    def _enter(self, epoch: int) -> int:
        self.set_epoch(epoch)
        return epoch

    def _owner(self, rank: int) -> int:
        return rank if self._partitioned else _COMMON

    def _own_remaining(self, world: World) -> _Remaining:
        remaining = self._remaining.get(self._owner(world.rank), _Remaining(self._size))
        if remaining.size != self._size:
            raise UsageError(
                f"rank {world.rank} has {self._size} samples, "
                f"but began the epoch with {remaining.size}"
            )
        return remaining

    def _indices(self, positions: Indices, world: World) -> Indices:
        if not self._shuffle:
            return positions.copy()
        if self._order is None:
            self._order = _shuffled(self._size, self._seed, self._epoch, self._owner(world.rank))
        return self._order[positions]

    def _read_alone(self, indices: Indices, world: World) -> Iterator[int]:
        """Refuses to go on where it would drop or repeat samples, unless `batches` takes over."""
        ranks = world.contributors
        checked_at = self._read_from = world._waited
        try:
            for index in indices:
                if self._read_from is not None and checked_at != world._waited:
                    checked_at = world._waited
                    if world.contributors != ranks:
                        raise UsageError(f"the ranks have changed, and {_USE_BATCHES}")
                yield int(index)
        finally:
            self._read_from = None

    def _assign(self, world: World, size: int) -> dict[int, Indices]:
        """Each rank's positions for one step, or {} at the end of the epoch."""
        if self._partitioned:
            self._learn_sizes(world)
            shares = {rank: self._remaining[rank].take(size) for rank in world.contributors}
        else:
            ranks = world.contributors
            taken = self._remaining[_COMMON].take(size * len(ranks))
            shares = dict(zip(ranks, np.array_split(taken, len(ranks)), strict=True))
        if not any(map(len, shares.values())):
            return {}
        self._pending.append(shares)
        self._ranks = self._ranks or len(shares)
        self._assigned_at = world._waited
        return shares

    def _learn_sizes(self, world: World) -> None:
        """A collective, at an epoch's first step and when a rank is first seen in it."""
        self._own_remaining(world)
        if any(rank not in self._remaining for rank in world.contributors):
            for rank, size in enumerate(world.allgather(np.int64(self._size))):
                if size is not None:
                    self._remaining.setdefault(rank, _Remaining(int(size)))

    def _put_back(self, shares: dict[int, Indices], but: set[int]) -> None:
        for rank in shares.keys() - but:
            self._remaining[self._owner(rank)].put_back(shares[rank])

    def _abandon(self, world: World) -> None:
        """The loop was left. Its last batch was used only if the collective had been made."""
        if world._waited <= self._assigned_at:
            self._put_back(self._pending.pop(), but=set())
        self.mark_used()

    def _own_positions(self, world: World) -> Indices:
        ranks = world.contributors
        if world.rank not in ranks:
            return _nothing()
        remaining = self._own_remaining(world)
        left = remaining.peek(len(remaining))
        parts = [shares.get(world.rank, _nothing()) for shares in self._pending]
        if self._partitioned:
            return np.concatenate([*parts, left])
        place = ranks.index(world.rank)
        in_full_steps = len(left) - len(left) % (self._batch_size * len(ranks))
        if in_full_steps:
            steps = left[:in_full_steps].reshape(-1, len(ranks), self._batch_size)
            parts.append(steps[:, place].ravel())
        return np.concatenate([*parts, np.array_split(left[in_full_steps:], len(ranks))[place]])
