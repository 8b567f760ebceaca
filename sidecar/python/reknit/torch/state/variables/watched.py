"""What a loop may change in place: how that is found, saved and put back, and the simple kinds."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, Dataset, Sampler

from ..adapters import Adapter
from . import input_files
from .fingerprints import (
    cost_of,
    digest_of,
    fingerprint,
)

if TYPE_CHECKING:
    from ...data.attributes import DataAttributes

# `batches` restores these, and a data set's caches change nothing.
DATA = (DataLoader, Dataset, Sampler)

DATA_BYTES = 1 << 20  # of costly data are read in an iteration, on average


class ABSENT:
    """The value of what has none. A class is itself again after a pickle."""


class Watched:
    changed = False  # for good, as the next restart begins from set-up again
    is_costly = False  # data that the loop's code only reads, which not each boundary compares
    is_only_loaded = False  # such data that only a data set's loading names

    def sample(self) -> object:
        """It costs next to nothing, and differs after a change to most of the data."""

    @property
    def cost(self) -> int:
        """Of a `look`, in bytes that take as long to hash."""
        return 0

    def look(self) -> None:
        """Sets `changed` if it has."""

    def end_iteration(self, *, is_early: bool) -> None:
        """In an early one it may refuse the script."""

    def take(self) -> Any:
        raise NotImplementedError

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        """`settle` makes the value to store from a saved one and the present one."""
        raise NotImplementedError


class OfDataSet(Watched):
    """The attributes of a data set, a transform or a collator."""

    changed = True

    def __init__(self, attributes: "DataAttributes") -> None:
        self.attributes = attributes
        self.shared: Collection[int] = ()  # the ids of the values that variables have

    def take(self) -> Any:
        return self.attributes.take_among_variables(self.shared)

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        self.attributes.put(saved)


class ByAdapter(Watched):
    """A random generator, or an array."""

    def __init__(self, value: Any, adapter: Adapter) -> None:
        self.value, self.adapter = value, adapter
        self.changed = adapter.is_random
        self._initial = None if self.changed else digest_of(value)

    @property
    def cost(self) -> int:
        return 0 if self.changed else cost_of(self.value)

    def sample(self) -> object:
        return fingerprint(self.value, samples=True)

    def look(self) -> None:
        self.changed = self.changed or digest_of(self.value) != self._initial

    def take(self) -> Any:
        return self.adapter.take(self.value)

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        self.changed = True
        self.adapter.put(self.value, saved)


class Position(Watched):
    """In an open file. One that is written at its end is a log, which a restart begins anew."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._initial = self._position = input_files.position_of(file)
        self._size = input_files.size_of(file)

    def look(self) -> None:
        if (
            input_files.is_readable(self._file)
            and (at := input_files.position_of(self._file)) is not None
        ):
            is_log = at == input_files.size_of(self._file) != self._size
            self._position, self.changed = at, at != self._initial and not is_log

    def take(self) -> Any:
        return self._position

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        if input_files.is_readable(self._file):
            self._file.seek(saved)
