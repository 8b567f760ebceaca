"""A script's runs so far, where a run is one call of `train` or `fit`.

A restarted rank runs the script from the top. In a run that the job has finished it makes no step,
but takes that run's outcome, so that the code between runs saves and builds what it did before. The
collectives and file reads of that code are answered from records. One is added as a later run is
called, and one at its first step, and every checkpoint has them all.
"""

import contextlib
import math
import os
import secrets
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..._core.world import Checkpoint
from ..._launch import ending, own_backend
from ...torch.backend.context import Context
from ...torch.backend.regions import regions_of_runs
from ...torch.state.checkpoint import BOUNDARY, FULL, Checkpointer
from ...torch.state.policy import fits_in_full
from . import file_calls, records, repeated_appends, set_up
from .calls import MOST_BYTES, Calls
from .file_changes import Appends, FileChanges
from .file_record import FileRecord, Recorder, Replayer
from .outcome import Outcome, Stored

_BETWEEN_RUNS = max(FULL, BOUNDARY) + 1  # a kind of checkpoint, which has only the records
_RECORDS = 4  # their place in a checkpoint's shared part; a boundary has their sizes there
_CLOCK_SKEW = 2 * 10**9  # of a file server, in nanoseconds
_FILES_PER_WEIGHT = 4  # room in a record for a framework's own checkpoint, with Adam's state


class History:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._records = context.earlier_runs
        self._calls = Calls(context)
        self.has_given_up = False  # on checkpoints, for the rest of the script
        self.is_in_restart_mode = False
        self.steps = 0  # of the runs before this one
        self.is_ahead = False  # whether the job's checkpoint is at a later point of the script
        self.next_outcome: Stored | None = None  # of the run that is being passed over
        self._read = 0  # records
        self._loaded: Checkpoint | None = None
        self._checkpointer: Checkpointer | None = None  # of the last run, until the next is called
        self._outcome: Outcome | None = None
        self._gap = "a loop of State before it"  # why a later run has no checkpoints
        # Checkpoints keep it. A file that is newer than the first run's start is the job's work.
        self.first_run = SimpleNamespace(began=None, calls=0)
        self.calls_in_set_up = 0  # all but the last found nothing left to train
        self._weights = 0  # of the last run, in bytes
        self.changes = FileChanges(context.world)
        self._is_new_job = False  # that goes on from an earlier one's checkpoint
        self._handling_files = contextlib.ExitStack()
        self._recorder: Recorder | None = None
        self._replayer: Replayer | None = None
        self._files_after_run = FileRecord()

    def enter_run(self, output: str) -> bool:
        """Returns whether it can have checkpoints. `output` is the folder for its files."""
        if self._context.in_set_up:
            self.first_run.calls = self.calls_in_set_up = self.calls_in_set_up + 1
            place = os.path.abspath(output), f".reknit-{secrets.token_hex(4)}"
            places: list[Any] = self._context.world.allgather_object(place)
            self.changes.begin(*places[0])  # that of rank 0's first process
            ending.remove_when_finished(self._close_undo_log)
            return True
        if self.is_ahead:
            self._read_record()
            if self._loaded and not self.is_ahead:
                vars(self.changes.kept).update(self._loaded.local)
                self._log_appends()
                self.undo_changes()
        elif not self._gap:
            self._checkpoint_between_runs()
        if self._gap:
            self.give_up(self._gap)
        elif not self.is_ahead:
            self._loaded = None
            self._calls.record(math.inf)
            self.changes.count_calls_from_here()
            self._record_files()
        return not self._gap

    def enter_restart_mode(self, reason: str) -> None:
        """In set-up. The script stays on Reknit's backend, but all ranks restart after a loss."""
        world, token = self._context.world, secrets.token_hex(8)
        self.has_given_up = self.is_in_restart_mode = True
        repeated_appends.in_set_up.stop()
        # A replayed set-up has the first one's weights, and not those of the script's newest save.
        if world.allgather_object(token)[world.rank] != token:
            set_up.run_again(world, "restart mode")
        own_backend.meet_all_ranks(world, reason)
        self._context.in_set_up = False

    def give_up(self, cause: str) -> None:
        """In a later run, before its first step: it goes on without checkpoints."""
        self.has_given_up = True
        self._calls.stop()
        self._log_changes()
        reason = f"this training has no checkpoints, because of {cause}"
        warnings.warn(f"{reason}: a loss repeats it from its start", stacklevel=4)
        if self._context.world.borrowing:
            self._context.world._lending.roll_back(reason)
        self._gap = self._gap or f"{cause} in an earlier one"

    def begin_loop(self) -> Checkpoint | None:
        """Before a run's first step. Returns the job's checkpoint, if it is of this run."""
        if self._context.in_set_up:
            self.first_run.began = time.time_ns() - _CLOCK_SKEW
            self._end_set_up()
            self._load()
        elif self.is_ahead:
            self._read_record(after_run=True)
        elif gap := self._add_record():
            self.give_up(gap)
        if self.is_ahead or self.has_given_up:
            return None
        self._log_appends()
        loaded, self._loaded = self._loaded, None
        if loaded and self._records and loaded.shared[0] == BOUNDARY:
            self._context.world._lending.lend([])  # so that the next table is filled too
        self._gap = "an exception in an earlier one"  # until it is seen to return
        return loaded

    def end_loop(self) -> None:
        if not self.is_ahead:
            self._calls.record(MOST_BYTES)
            self.changes.count_calls_from_here()
            self._log_changes()

    def undo_changes(self) -> None:
        """Once it has borrowed, as the other ranks have then come to wait, and read no file."""
        self.changes.undo(is_new_job=self._is_new_job)

    def leave_run(self, checkpointer: Checkpointer, steps: int, outcome: Outcome) -> None:
        self.steps, self._checkpointer, self._gap = steps, checkpointer, ""
        self._outcome = outcome
        self._weights = sum(each.nbytes for each in checkpointer.parameters())
        self._record_files()

    def leave_finished_run(self, checkpointer: Checkpointer) -> None:
        self._weights = sum(each.nbytes for each in checkpointer.parameters())
        self._replay_files(self._files_after_run)

    def _end_set_up(self) -> None:
        files = [*file_calls.open_to_append()]
        for _, file in files:
            with contextlib.suppress(OSError, ValueError):
                file.flush()
        repeated_appends.in_set_up.stop()
        for path, file in files:
            self.changes.opened(path, file)

    def _close_undo_log(self) -> tuple[Path, Path]:
        self._handling_files.close()
        return self.changes.close()

    def _log_appends(self) -> None:
        self._handling_files.close()
        self._handling_files.enter_context(file_calls.appends_handled_by(Appends(self.changes)))

    def _log_changes(self) -> None:
        self._handling_files.close()
        self._handling_files.enter_context(file_calls.handled_by(self.changes))

    def _record_files(self) -> None:
        self._handling_files.close()
        room = MOST_BYTES + _FILES_PER_WEIGHT * self._weights
        self._recorder = Recorder(self.changes, self.first_run.began, room)
        if self._context.world.replaying:
            self._recorder.check_replayed_reads(self._context.world)
        self._handling_files.enter_context(file_calls.handled_by(self._recorder))

    def _replay_files(self, record: FileRecord) -> None:
        if self._replayer is None:
            self._handling_files.close()
            self._replayer = Replayer(self.changes)
            self._handling_files.callback(self._replayer.close)
            self._handling_files.enter_context(file_calls.handled_by(self._replayer))
        with file_calls.unhandled():
            self._replayer.follow(record)

    def _load(self) -> None:
        world = self._context.world
        saved, self._gap = world.load_checkpoint(), ""
        self._is_new_job = bool(saved.inherited_size)
        if saved.shared is None:
            return
        self._loaded = saved
        kept = saved.shared[_RECORDS] if saved.shared[_RECORDS:] else []
        if kept and isinstance(kept[0], int):
            self._records += map(records.allocate, kept)
            world._lending.lend(regions_of_runs(self._records))
        else:
            self._records += kept
        self._read_record(after_run=True)

    def _read_record(self, *, after_run: bool = False) -> None:
        self._calls.stop()
        self.is_ahead = self._read < len(self._records)
        self.changes.drop_appends(drops=self.is_ahead)
        if self.is_ahead:
            record = records.unpack(self._records[self._read], self._context.world.rank)
            self.next_outcome, self.steps, calls, self._files_after_run = record
            self._calls.replay(calls)
            self._replay_files(FileRecord() if after_run else self._files_after_run)
            self._read += 1
        else:
            self.next_outcome = self._replayer = None
            self._handling_files.close()

    def _add_record(self) -> str:
        """A collective. Returns what could not be recorded, if anything."""
        world = self._context.world
        calls, gap = self._calls.stop()
        self._handling_files.close()
        recorder, self._recorder = self._recorder, None
        outcome, self._outcome = self._outcome, None
        stored = outcome and outcome.stored()
        if outcome and not stored:
            gap = "a change to the optimizer, or to weights that are larger than `memory`"
        if gap := max(each or "" for each in world.allgather_object(gap)):
            return gap
        assert recorder
        files = recorder.finish(world)
        try:
            record = records.pack(world, (stored, self.steps, calls, files))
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
        if gap := self._add_record():
            self._gap = f"{gap} before it"
            return
        shared: list[Any] = [_BETWEEN_RUNS, *[None] * (_RECORDS - 1)]
        self.changes.before_checkpoint(ends_steps=True)
        local = vars(self.changes.kept)
        if last and last.full_because and fits_in_full(context, ()):
            world.checkpoint(self.steps, (*shared, self._records), local)
        else:
            if last and last.full_because:
                world._lending.lend(regions_of_runs(self._records))
            world.boundary(self.steps, (*shared, [*map(len, self._records)]), local)
        self.changes.pass_checkpoint()
        if last:
            last.live.stop()
        world._lending.lend(regions_of_runs(self._records))
        context.lent_results.clear()
        self._checkpointer = None
