"""A pass over an IterableDataset, which a restarted rank opens again at its position."""

import contextlib
import copy
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..._core.errors import UsageError
from ..._launch import reports
from . import forks, generators
from .batch_checksums import batch_checksum
from .carried import Attributes
from .stateful import has_shuffle_buffer, is_stateful

_CURE = "seed its random numbers, and have it read the same data each time"


class Stream:
    """It resumes by `state_dict` if the loader or data set has one, and else by reading forward.

    It reads one batch ahead, to know whether there is one. That batch's checksum is part of the
    position, as many a `state_dict` is incomplete.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        attributes: Attributes,
        label: str,
        position: Any,
        *,
        is_new: bool,
        starting_workers: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        """One that `is_new` to the job is refused now, if its start shows that a fault would."""
        self._loader, self._starting_workers = loader, starting_workers
        self._seeds: list[int] = position[1] if position else generators.seeds_for_pass(label)
        if position is None:
            if is_new and forks.varies(self._first_checksum):
                raise UsageError(
                    f"this {type(loader.dataset).__name__} gives another first batch each time "
                    f"that it is read, so a restarted rank would lose or repeat samples: {_CURE}"
                )
            self._open(0, None)
            return
        taken, _, state, checksum = position
        if state is not None:
            self._open(taken, state)
            if self._checksum() == checksum:
                return
            self.close()
            attributes.rewind()
        self._open(0, None)
        while self._taken < taken and self.has_more():
            self.fetch()
        if self._checksum() != checksum:
            reports.fail_job(
                f"after {taken} batches, this {type(loader.dataset).__name__} does not give the "
                "batch that it gave before the restart, so samples would be lost or repeated: "
                + _CURE
            )

    def _first_checksum(self) -> int:
        self._open(0, None)
        with contextlib.closing(self):
            return self._checksum()

    def _open(self, taken: int, state: bytes | None) -> None:
        loader: Any = copy.copy(self._loader)
        # Workers that persisted would hold a state from earlier passes, which no restart has.
        vars(loader).update(persistent_workers=False, in_order=True, _iterator=None)
        key = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(loader)[key] = _Requests(loader, self._seeds[0])
        loader.generator = torch.Generator().manual_seed(self._seeds[0])
        self._source = None
        if is_stateful(loader):
            self._source = loader
            loader.load_state_dict({})
        elif loader.num_workers == 0 and hasattr(loader.dataset, "load_state_dict"):
            self._source = loader.dataset
        if has_shuffle_buffer(loader.dataset):
            self._source = None
        self._taken, self._state = taken, state
        self._ahead: list[Any] | None = None  # the next batch, or nothing at the end
        with generators.seeded(self._seeds, -1), self._starting_workers():
            if self._source is not None and state is not None:
                self._source.load_state_dict(pickle.loads(state))
            self._batches = iter(loader)

    def has_more(self) -> bool:
        if self._ahead is None:
            with generators.seeded(self._seeds, self._taken):
                self._ahead = list(itertools.islice(self._batches, 1))
        return bool(self._ahead)

    def has_some_for_newcomers(self) -> bool:
        return True

    def fetch(self) -> Any:
        assert self._ahead
        (batch,), self._ahead = self._ahead, None
        self._taken += 1
        if self._source is not None:
            self._state = pickle.dumps(self._source.state_dict())
        return batch

    def mark_used(self, contributors: Iterable[int] | None) -> None:
        pass

    def position(self) -> Any:
        return self._taken, self._seeds, self._state, self._checksum()

    def close(self) -> None:
        self._batches, self._source = iter(()), None
        # Hugging Face's data set would begin every later pass at the state that was loaded.
        if getattr(self._loader.dataset, "_starting_state_dict", None):
            self._loader.dataset._starting_state_dict = None  # type: ignore[attr-defined]

    def _checksum(self) -> int:
        self.has_more()
        return batch_checksum(self._ahead)


class _Requests:
    """In place of the endless sampler, whose indices only tell a worker to load another batch."""

    is_restored_by_state = True

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._indices = None if loader.batch_size is None else [None] * loader.batch_size
        self._seed = seed
        self._workers = loader.num_workers
        self._reseeds = is_stateful(loader) and loader.num_workers > 0

    def __iter__(self) -> Iterator[Any]:
        """Each worker's first batch has the seeds of `worker_init_fn`, which may choose shards."""
        for number in itertools.count():
            if self._reseeds and number >= self._workers:
                seed = generators.derived_seed(self._seed, number)
                yield generators.SeedsWorker(seed, self._indices)
            else:
                yield self._indices
