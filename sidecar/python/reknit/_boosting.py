"""What training with LightGBM and with XGBoost have in common."""

import contextlib
import io
import operator
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ._core.arguments import describe
from ._core.errors import MismatchError, UsageError
from ._core.world import Checkpoint, World, current_world

T = TypeVar("T")


def known_version(
    framework: str, version: str, oldest: tuple[int, int], newest: tuple[int, int]
) -> tuple[int, int]:
    """Major and minor. Both adapters rely on internals, which may change unseen in any other."""
    parts = re.match(r"(\d+)\.(\d+)", version)
    if parts and oldest <= (found := (int(parts[1]), int(parts[2]))) <= newest:
        return found
    wanted = f"{framework}>={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}"
    raise UsageError(
        f"reknit.{framework} does not know {framework} {version}: pip install '{wanted}'"
    )


def fingerprint(*arrays: ArrayLike | None) -> str:
    checksum = 0
    for array in arrays:
        if array is not None:
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return f"{checksum:08x}"


def first(values: list[T | None]) -> T | None:
    return next((value for value in values if value is not None), None)


def quietly() -> contextlib.AbstractContextManager[object]:
    """For rounds that an earlier process has reported."""
    return contextlib.redirect_stdout(io.StringIO())


class Training:
    """One call of `train`, which has the job's checkpoints to itself."""

    def __init__(self, framework: str, checkpoint_rounds: int | None) -> None:
        self.world: World = current_world()
        self._name = f"reknit.{framework}.train"
        self._every = _checked_interval(checkpoint_rounds)
        self.frameworks_calls: Callable[[], int] = lambda: 0  # that do not pass through Python
        if self.world._elastic:
            raise UsageError(
                f"{self._name} cannot go on without a worker's shard, and this job may shrink: "
                "remove min-workers, and add spares instead"
            )
        if self.world._checkpointer:
            raise UsageError(
                f"a job can train once, and {self.world._checkpointer} has been called: "
                "start a job for each model"
            )
        if not self.world._in_setup:
            raise UsageError(
                f"{self._name} loads and makes checkpoints itself: remove load_checkpoint"
            )

    def claim(self) -> None:
        """Comes before the first collective. Until then, a refusal leaves the world as it was."""
        self.world._checkpointer = self._name

    def agree(self, topic: str, facts: Mapping[str, object], advice: str = "") -> None:
        """A restarted rank gets the facts of the job's start, so it is held to them too."""
        mine = {key: _text(value) for key, value in facts.items()}
        for rank, theirs in enumerate(self._gather(topic, mine)):
            for key in sorted(mine.keys() | theirs.keys()):
                if mine.get(key) != theirs.get(key):
                    raise MismatchError(
                        f"workers disagree on {key}: rank {self.world.rank} has "
                        f"{mine.get(key, 'none')}, but rank {rank} began the job with "
                        f"{theirs.get(key, 'none')}{advice and '. '}{advice}"
                    )

    def keep_to_shard(self, rows: int, labels: ArrayLike | None) -> None:
        mine = f"{rows} rows with label checksum {fingerprint(labels)}"
        original = self._gather("shard", mine)[self.world.rank]
        if mine != original:
            raise MismatchError(
                f"rank {self.world.rank} began the job with {original}, and now has {mine}: "
                "load the same rows in the same order each time, and seed any shuffle or split"
            )

    def _gather(self, topic: str, value: object) -> list[Any]:
        return self.world.allgather_object(value, name=f"boosting {topic}")

    def load(self) -> Checkpoint:
        with self._as_checkpointer():
            return self.world.load_checkpoint()

    def wants_checkpoint(self, done: int) -> bool:
        return self.world.checkpoint_due or (self._every is not None and done % self._every == 0)

    def checkpoint(self, done: int, shared: object, local: object) -> None:
        with self._as_checkpointer():
            self.world.checkpoint(done, shared, local)

    @contextlib.contextmanager
    def _as_checkpointer(self) -> Iterator[None]:
        self.world._checkpointer = ""
        try:
            yield
        finally:
            self.claim()

    def without_collectives(self, function: Callable[..., T], *arguments: object) -> T:
        """For users' code that a restarted rank runs again by itself."""
        before = self.world._waited, self.frameworks_calls()
        try:
            return function(*arguments)
        finally:
            if (self.world._waited, self.frameworks_calls()) != before:
                raise UsageError(
                    f"{_text(function)} made a collective call, which a restarted rank could not "
                    f"repeat: inside {self._name}, only a custom metric may make one"
                )


def _checked_interval(rounds: int | None) -> int | None:
    if rounds is None:
        return None
    with contextlib.suppress(TypeError):
        if operator.index(rounds) > 0:
            return operator.index(rounds)
    raise UsageError(f"checkpoint_rounds must be a positive integer or None, not {rounds!r}")


def _text(value: object) -> str:
    """Free of addresses, which differ between processes."""
    if callable(value):
        return str(getattr(value, "__qualname__", type(value).__qualname__))
    return describe(value)
