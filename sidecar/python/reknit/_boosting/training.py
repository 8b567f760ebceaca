"""The job's trainings, one after another, and the checkpoint that covers them all.

A restarted rank runs the script from the top. The first training's set-up is the job's, which the
sidecar answers again, and ends by loading the checkpoint. That has a record of every training so
far. The rank takes the finished ones from their records, and goes on in the last.
"""

import contextlib
import functools
import io
import operator
import pickle
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .._core.arguments import describe
from .._core.errors import Error, MismatchError, UsageError
from .._core.world import World, current_world
from . import upstream
from .call_log import CallLog, Calls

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


@dataclass
class Record:
    """Of one training. Checkpoints store its fields by name."""

    calls_before: Calls = field(default_factory=list)  # since the previous training
    setup_calls: Calls | None = None  # None until set-up has ended
    setup_traffic: Any = None  # what the framework itself received in set-up
    rounds: int = 0
    shared: Any = None  # these two are the framework's state after those rounds
    local: Any = None
    facts: dict[str, str] = field(default_factory=dict)  # of the first training's set-up
    finished: bool = False
    error: bytes = b""  # the pickled exception that ended it


class _Job:
    def __init__(self, world: World) -> None:
        self.world = world
        self.calls = CallLog(world)
        self.records: list[Record] = []  # empty until the checkpoint has been loaded
        self.begun = 0  # how many of them this process has reached
        self.claimed = False
        self.busy = False

    def load(self) -> None:
        with self._as_checkpointer():
            saved = self.world.load_checkpoint()
        if isinstance(saved.shared, dict):
            parts = zip(saved.shared["trainings"], saved.local, strict=True)
            self.records = [Record(**local, shared=shared) for shared, local in parts]
        else:  # a fresh start, or the checkpoint of a release in which a job trained once
            self.records = [Record(rounds=saved.step, shared=saved.shared, local=saved.local)]
        self.begun = 1

    def checkpoint(self) -> None:
        local = [dict(vars(record)) for record in self.records]
        shared = {"trainings": [fields.pop("shared") for fields in local]}
        with self._as_checkpointer():
            self.world.checkpoint(sum(record.rounds for record in self.records), shared, local)

    @contextlib.contextmanager
    def _as_checkpointer(self) -> Iterator[None]:
        name, self.world._checkpointer = self.world._checkpointer, ""
        try:
            yield
        finally:
            self.world._checkpointer = name


_job_of = functools.cache(_Job)


class Training:
    """One call of `train`, `cv` or `fit`."""

    def __init__(self, name: str, checkpoint_rounds: int | None) -> None:
        self.world: World = current_world()
        self._name = name
        self._every = _checked_interval(checkpoint_rounds)
        self._job = _job_of(self.world)
        self._is_first = not self._job.records
        self._names_calls = not self._job.claimed  # in set-up, a name may be used once
        self.record = Record()
        self._facts: dict[str, str] = {}
        self.is_restored = False  # its set-up is in the record, and no longer in the sidecar
        self.frameworks_calls: Callable[[], int] = lambda: 0  # that do not pass through Python
        if self.world._elastic:
            raise UsageError(
                f"{name} cannot go on without a worker's shard, and this job may shrink: "
                "remove min-workers, and add spares instead"
            )
        if self._job.busy:
            raise UsageError(f"{name} was called inside another training: train one at a time")
        if self._is_first and not self.world._in_setup:
            raise UsageError(f"{name} loads and makes checkpoints itself: remove load_checkpoint")
        self._refuse_gap()

    @property
    def is_later(self) -> bool:
        """Whether it comes after the job's set-up, so that its own must be recorded."""
        return not self._is_first

    @contextlib.contextmanager
    def running(self, settings: Mapping[str, object]) -> Iterator[None]:
        """Until this, a refusal leaves the world as it was."""
        job = self._job
        self.world._checkpointer, job.claimed, job.busy = self._name, True, True
        try:
            with upstream.unwatched():
                if self.is_later:
                    self._begin()
                self.agree("settings", settings)
                yield
            self.raise_recorded_error()
        except Exception as error:
            self.record.error = self.record.error or _pickled(error)
            raise
        finally:
            job.busy, self.record.finished = False, True
            self._stop_recording_setup()
            if job.begun < len(job.records):
                job.calls.replay(job.records[job.begun].calls_before)
            elif job.records:
                job.calls.record()

    def _begin(self) -> None:
        job = self._job
        calls_before = job.calls.stop()
        if job.begun == len(job.records):
            job.records.append(Record(calls_before))
            if job.records[-2].error:
                # What that training left unread must not be recorded as this one's set-up.
                self.world.barrier()
                job.checkpoint()
        self.record = job.records[job.begun]
        job.begun += 1
        if self.record.setup_calls is None:
            job.calls.record()
        else:
            self.is_restored = True
            job.calls.replay(self.record.setup_calls)

    def end_setup(self) -> Record:
        """Returns the record, which has no rounds unless this rank has restarted."""
        if self._is_first:
            self._job.load()
            self._refuse_other_run(self._job.records[0])
            self.record = self._job.records[0]
            self.record.facts = self._facts
            return self.record
        self._refuse_gap()
        self._stop_recording_setup()
        if not self.is_restored:
            self._job.checkpoint()
        return self.record

    def _refuse_other_run(self, saved: Record) -> None:
        """A new job runs its set-up live, and could else add its trees to another model's."""
        for key in sorted(saved.facts.keys() | self._facts.keys()) if saved.facts else ():
            was, now = saved.facts.get(key, "none"), self._facts.get(key, "none")
            extends = key == "num_boost_round" and not saved.finished and int(now) > saved.rounds
            if was != now and not extends and not key.startswith("the version of"):
                raise MismatchError(
                    f"the checkpoint was made with {was} for {key}, and rank {self.world.rank} "
                    f"now has {now}. To start afresh, use an empty checkpoint-dir"
                )

    def _stop_recording_setup(self) -> None:
        calls = self._job.calls.stop()
        if self.record.setup_calls is None:
            self.record.setup_calls = calls

    def _refuse_gap(self) -> None:
        if gap := self._job.calls.gap():
            raise UsageError(
                f"{self._name} comes after {gap} since the last training, which a restarted rank "
                "could not repeat: between trainings, make only small, blocking calls of the world"
            )

    def keep_setup_traffic(self, traffic: object) -> None:
        """A search on the same rows has the same each time, and then keeps one copy."""
        known = (record.setup_traffic for record in self._job.records)
        self.record.setup_traffic = next((each for each in known if each == traffic), traffic)

    def raise_recorded_error(self) -> None:
        """A search may catch an exception and go on, so a restarted rank must meet it too."""
        if self.record.error:
            raise pickle.loads(self.record.error)

    def agree(self, topic: str, facts: Mapping[str, object], advice: str = "") -> None:
        """A restarted rank gets the facts of the job's start, so it is held to them too."""
        mine = {key: name_of(value) for key, value in facts.items()}
        self._facts |= mine
        for rank, theirs in enumerate(self._gather(topic, mine)):
            for key in sorted(mine.keys() | theirs.keys()):
                if mine.get(key) != theirs.get(key):
                    raise MismatchError(
                        f"workers disagree on {key}: rank {self.world.rank} has "
                        f"{mine.get(key, 'none')}, but rank {rank} began the job with "
                        f"{theirs.get(key, 'none')}{advice and '. '}{advice}"
                    )

    def keep_to_shard(self, rows: int, *labels: ArrayLike | None) -> None:
        mine = f"{rows} rows with label checksum {fingerprint(*labels)}"
        self._facts["its rows"] = mine
        original = self._gather("shard", mine)[self.world.rank]
        if mine != original:
            raise MismatchError(
                f"rank {self.world.rank} began the job with {original}, and now has {mine}: "
                "load the same rows in the same order each time, and seed any shuffle or split"
            )

    def _gather(self, topic: str, value: object) -> list[Any]:
        name = f"boosting {topic}" if self._names_calls else None
        return self.world.allgather_object(value, name=name)

    def wants_checkpoint(self, done: int) -> bool:
        return self.world.checkpoint_due or (self._every is not None and done % self._every == 0)

    def keep(self, done: int, shared: list[bytes], local: object) -> None:
        """The framework's state, for the next checkpoint.

        The ranks' shared parts are compared as pickles, and only bytes pickle alike once loaded.
        """
        self.record.rounds, self.record.shared, self.record.local = done, shared, local

    def checkpoint(self) -> None:
        self._job.checkpoint()

    def without_collectives(self, function: Callable[..., T], *arguments: object) -> T:
        """For users' code that a restarted rank runs again by itself."""
        before = self.world._waited, self.frameworks_calls()
        try:
            return function(*arguments)
        finally:
            if (self.world._waited, self.frameworks_calls()) != before:
                raise UsageError(
                    f"{name_of(function)} made a collective call, which a restarted rank could not "
                    f"repeat: inside {self._name}, only a custom metric may make one"
                )


def _checked_interval(rounds: int | None) -> int | None:
    if rounds is None:
        return None
    with contextlib.suppress(TypeError):
        if operator.index(rounds) > 0:
            return operator.index(rounds)
    raise UsageError(f"checkpoint_rounds must be a positive integer or None, not {rounds!r}")


def _pickled(error: Exception) -> bytes:
    try:
        pickle.loads(pickled := pickle.dumps(error))
    except Exception:
        return pickle.dumps(Error(f"this training had ended with {error!r}"))
    return pickled


def name_of(value: object) -> str:
    """Free of addresses, which differ between processes."""
    if callable(value):
        return str(getattr(value, "__qualname__", type(value).__qualname__))
    return describe(value)
