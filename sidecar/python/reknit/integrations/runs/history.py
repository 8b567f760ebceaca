"""A script's runs so far, where a run is one call of `train` or `fit`.

A restarted rank runs the script from the top. In a run that the job has finished it makes no step,
but takes that run's outcome, so that the code between runs saves and builds what it did before. The
collectives of that code are answered from records. One is added as a later run is called, and one
at its first step, and every checkpoint has them all.
"""

import math
import warnings
from typing import Any

from ..._core.world import Checkpoint
from ..._launch import reports
from ...torch.backend.context import Context
from ...torch.backend.regions import regions_of_runs
from ...torch.state.checkpoint import BOUNDARY, FULL, Checkpointer
from . import records
from .calls import MOST_BYTES, Calls
from .outcome import Outcome, Stored

_BETWEEN_RUNS = max(FULL, BOUNDARY) + 1  # a kind of checkpoint, which has only the records
_RECORDS = 4  # their place in a checkpoint's shared part; a boundary has their sizes there


class History:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._records = context.earlier_runs
        self._calls = Calls(context)
        self.steps = 0  # of the runs before this one
        self.is_ahead = False  # whether the job's checkpoint is at a later point of the script
        self.next_outcome: Stored | None = None  # of the run that is being passed over
        self._read = 0  # records
        self._loaded: Checkpoint | None = None
        self._checkpointer: Checkpointer | None = None  # of the last run, until the next is called
        self._outcome: Outcome | None = None
        self._gap = "a loop of State"  # why a run that is not the first has no checkpoints

    def enter_run(self) -> bool:
        """Returns whether it can have checkpoints."""
        if self._context.in_set_up:
            return True
        if self.is_ahead:
            self._read_record()
        elif not self._gap:
            self._checkpoint_between_runs()
        if self._gap:
            reason = f"this training has no checkpoints, because of {self._gap} before it"
            warnings.warn(f"{reason}: a loss repeats it from its start", stacklevel=3)
            if self._context.world.borrowing:
                self._context.world._lending.roll_back(reason)
        elif not self.is_ahead:
            self._loaded = None
            self._calls.record(math.inf)
        return not self._gap

    def begin_loop(self) -> Checkpoint | None:
        """Before a run's first step. Returns the job's checkpoint, if it is of this run."""
        if self._context.in_set_up:
            self._load()
        elif self.is_ahead:
            self._read_record()
        elif gap := self._add_record():
            reports.fail_job(f"a lost rank could not be replayed with {gap} as a training begins")
        if self.is_ahead:
            return None
        loaded, self._loaded = self._loaded, None
        if loaded and self._records and loaded.shared[0] == BOUNDARY:
            self._context.world._lending.lend([])  # so that the next table is filled too
        self._gap = "a training that ended with an exception"  # until it is seen to return
        return loaded

    def end_loop(self) -> None:
        if not self.is_ahead:
            self._calls.record(MOST_BYTES)

    def leave_run(self, checkpointer: Checkpointer, steps: int, outcome: Outcome) -> None:
        self.steps, self._checkpointer, self._gap = steps, checkpointer, ""
        self._outcome = outcome

    def _load(self) -> None:
        world = self._context.world
        saved, self._gap = world.load_checkpoint(), ""
        if saved.shared is None:
            return
        self._loaded = saved
        kept = saved.shared[_RECORDS] if saved.shared[_RECORDS:] else []
        if kept and isinstance(kept[0], int):
            self._records += map(records.allocate, kept)
            world._lending.lend(regions_of_runs(self._records))
        else:
            self._records += kept
        self._read_record()

    def _read_record(self) -> None:
        self._calls.stop()
        self.is_ahead = self._read < len(self._records)
        if self.is_ahead:
            record = records.unpack(self._records[self._read], self._context.world.rank)
            self.next_outcome, self.steps, calls = record
            self._calls.replay(calls)
            self._read += 1
        else:
            self.next_outcome = None

    def _add_record(self) -> str:
        """A collective. Returns what could not be recorded, if anything."""
        world = self._context.world
        calls, gap = self._calls.stop()
        outcome, self._outcome = self._outcome, None
        stored = outcome and outcome.stored()
        if outcome and not stored:
            gap = "a change to the optimizer, or to weights that are larger than `memory`,"
        if gap := max(each or "" for each in world.allgather_object(gap)):
            return gap
        try:
            record = records.pack(world, (stored, self.steps, calls))
        except OSError as error:
            gap = f"a temporary file that could not be made ({error.strerror})"
        if gap := max(each or "" for each in world.allgather_object(gap)):
            return gap
        self._records.append(record)
        world._lending.lend(world._lending.regions + regions_of_runs(self._records)[-1:])
        return ""

    def _checkpoint_between_runs(self) -> None:
        """After it, no rank needs the last run's tensors."""
        context, world, last = self._context, self._context.world, self._checkpointer
        self._gap = self._add_record()
        if self._gap:
            return
        shared: list[Any] = [_BETWEEN_RUNS, *[None] * (_RECORDS - 1)]
        if last and last.full_because:
            world.checkpoint(self.steps, (*shared, self._records))
        else:
            world.boundary(self.steps, (*shared, [*map(len, self._records)]))
        if last:
            last.live.stop()
        world._lending.lend(regions_of_runs(self._records))
        context.lent_results.clear()
        self._checkpointer = None
