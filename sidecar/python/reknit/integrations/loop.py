"""State's loop, for a framework that runs the iterations itself.

All that comes before the first step is set-up, which a restarted rank repeats. It then takes the
framework to the line at which the checkpoint was made, and is overwritten there.
"""

import bisect
import contextlib
import functools
import time
from types import SimpleNamespace
from typing import Any, NoReturn

from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset

from .._core.errors import UsageError
from .._core.world import Checkpoint
from .._launch import reports
from ..torch import _ddp, _probe
from ..torch.backend.context import current_context
from ..torch.data.pickles import ARRAYS
from ..torch.data.sources import Sources
from ..torch.data.stateful import is_stateful
from ..torch.state.checkpoint import Checkpointer
from ..torch.state.codec import Encoded
from ..torch.state.live.replicas import SMALL
from ..torch.state.loop import _FIRST_ITERATIONS, _Loop
from ..torch.state.policy import fits_in_full
from . import logs
from .attributes import Attributes
from .feed import Feed, follow
from .joining import OPT_OUT, joined
from .module_hooks import ModuleHooks
from .runs import outcome
from .runs.history import History

_history_of = functools.cache(History)


def refuse(cause: str, cure: str) -> NoReturn:
    reports.fail_job(
        f"a lost rank could not be replayed with {cause}: {cure}, or set {OPT_OUT}=1 to have all "
        "ranks restart after a loss"
    )


def do_without_replay(cause: str) -> None:
    """Before a training's first step. A later one keeps the checkpoint of those before it."""
    runs = _history_of(current_context())
    if current_context().in_set_up:
        runs.enter_restart_mode(f"a lost rank could not be replayed with {cause}")
    else:
        runs.give_up(cause)


def obstacle_in(loader: object) -> str | None:
    """Why a `Feed` cannot stand in for it, if it cannot."""
    if isinstance(loader, DataLoader) and not is_stateful(loader):
        return None
    return f"training data in a {type(loader).__name__}"


def history() -> History | None:
    """None if the script has a process group of its own, or none, or is in restart mode."""
    runs = _history_of(context) if (context := joined()) else None
    return None if runs and runs.is_in_restart_mode else runs


def is_repeating_earlier_runs() -> bool:
    """Whether this rank has restarted, and is at a point that the job's checkpoint has passed."""
    return bool((runs := history()) and runs.is_ahead)


class FrameworkLoop(_Loop):
    """That of one call of `train` or `fit`, at whose end `changes` is closed."""

    def __init__(self, changes: contextlib.ExitStack) -> None:
        super().__init__({}, {})
        if self._context.elastic:
            reports.fail_job(
                "under min-workers, this framework's sampler would drop a lost rank's samples: "
                "unset it, or write the loop with reknit.torch.State"
            )
        reports.send(reports.UNCHANGED_SCRIPT)
        self._history = _history_of(self._context)
        self._open = changes.enter_context(contextlib.ExitStack())
        self._iterations = 0
        self._probing = contextlib.ExitStack()
        self._place: Any = None
        self._outcome: outcome.Stored | None = None
        self._sources = Sources()
        self._data: list[object] = []  # the loaders, data sets and collators in those
        self._run = SimpleNamespace(began=time.time())  # which checkpoints keep
        self._at_end: Encoded | None = None

    @property
    def is_over(self) -> bool:
        """After `begin`: whether the job is in a later run. This rank has the outcome then."""
        return self._outcome is not None

    @property
    def has_checkpoints(self) -> bool:
        """If not, the framework's loop runs as it is, and calls no more than `leave`."""
        return not self._history.has_given_up

    def feed(self, loader: Any, epoch: int, number: int = 0, count: int = 1) -> Feed:
        return Feed(self._loaders, loader, self.data_state(loader), epoch, number, count)

    def data_state(self, *data: object) -> Sources:
        new = [each for each in data if all(each is not other for other in self._data)]
        self._data += new
        follow(self._sources, *new)
        return self._sources

    def purge_events(self, writer: Any, step: int) -> None:
        logs.purge_events(writer, step, self._run.began if self._context.earlier_runs else None)

    def begin(
        self,
        objects: dict[str, Any],
        kept: Attributes,
        wrapped: nn.Module,
        length: str,
        full_because: str,
    ) -> Any:
        """Ends set-up. Returns the place at which to call `resume`, or None at a first start."""
        context, self._length, self._kept = self._context, length, kept
        kept.keep("first run", self._history.first_run)
        kept.keep("run", self._run)
        kept.keep("file changes", self._history.changes.kept)
        objects["hooks"] = ModuleHooks(wrapped)
        for name, value in {**kept.stateful, **objects, "attributes": kept}.items():
            if value is not None:
                self._objects[name] = value
        needs_full = full_because or wrapped not in _ddp.instances()  # as on one rank
        if needs_full and self._records_crowd_out(wrapped):
            self._history.give_up("full checkpoints that would not fit in `memory`")
            return None
        if not context.in_set_up:
            _ddp.forget_all_but(wrapped)
            context.initial_sync_bytes = 0
        elif probe := _probe.current():
            probe.before_load()
        self._loaded = self._history.begin_loop()
        if not self.has_checkpoints:
            return None
        context.in_set_up = not self._history.is_ahead
        if self._history.is_ahead:
            self._take_outcome()
        else:
            self._open.enter_context(self._running(0))
            self._open.enter_context(register_optimizer_step_post_hook(self._note_step))
        if self._history.first_run.calls != self._history.calls_in_set_up:
            reports.fail_job(
                "the script has resumed a training from a file of its last step, but the job's "
                "checkpoint has that training too: use another checkpoint-dir, or do not resume"
            )
        if self._history.is_ahead:
            return None
        if full_because and not self._checkpointer.full_because:
            self._policy._use_full_checkpoints(full_because)
        return self._place

    def _records_crowd_out(self, model: nn.Module) -> bool:
        """Those of earlier runs. Once a run has had a checkpoint, that is settled."""
        is_new = bool(self._context.earlier_runs) and not self._history.is_ahead
        return is_new and not fits_in_full(self._context, model.parameters())

    def _take_outcome(self) -> None:
        self._outcome = self._history.next_outcome
        if self._outcome is None:
            refuse("a script that skips a training in one start and not in the next", "train alike")
        self._checkpointer = Checkpointer(self._context, self._objects, frames=False)
        self._checkpointer.live.stop()
        self._follow_the_scripts_code()
        outcome.restore(self._checkpointer, self._outcome, at_return=False)

    def _follow_the_scripts_code(self) -> None:
        known = {**self._checkpointer.objects, **self._kept.other_than_modules()}
        data = (each for each in self._data if isinstance(each, DataLoader | Dataset))
        values = (v for each in self._sources.attributes for v in vars(each.holder).values())
        self._kept.in_data = {id(each) for each in values if isinstance(each, ARRAYS)}
        roots = self._kept.code() | {f"data {n}": each for n, each in enumerate(data)}
        self._checkpointer.variables.follow(
            roots, known, self._sources.attributes, self._kept.data_modules()
        )
        self._sources.around = self._checkpointer.variables.watch.data
        self._kept.begin(self._checkpointer.variables.watch, self._room_for_new_objects())

    def _room_for_new_objects(self) -> int:
        """Such as an optimizer that the script makes during training. Each rank saves its own."""
        sizes, weights = (
            range(self._context.world._lending.memory),
            self._checkpointer.replicas.names,
        )
        room = bisect.bisect(
            sizes, False, key=lambda n: not fits_in_full(self._context, weights, n)
        )
        return max(room, SMALL)

    def _note_step(self, optimizer: Optimizer, *_: Any) -> None:
        """If a new optimizer takes the place of all others, checkpoints are full from then on."""
        self._checkpointer.live.has_foreign_step |= optimizer not in self._checkpointer.optimizers

    def _load(self) -> None:
        self._follow_the_scripts_code()
        self._resuming = None
        if saved := self._loaded:
            self._restore(saved)
            self._resuming, self._loaded = saved, None
            self._checkpointer.borrow(saved, again_later=True)

    def resume(self) -> None:
        """Restores again, to undo what the framework has done on its way here."""
        assert self._resuming
        saved, self._resuming = self._resuming, None
        self._history.undo_changes()
        self._restore(saved)
        self._checkpointer.borrow(saved)

    def is_due(self, step: int, *, wanted: bool = False) -> bool:
        """All ranks ask before each iteration, and `save` if it says so."""
        first = self._saved_at is None
        self._probing.close()
        self._context.settle()
        self.step = self._history.steps + step
        return self._policy.agree(wanted=wanted or first, first=first)

    def save(self, place: object, *, last: bool) -> None:
        self._history.changes.before_checkpoint(ends_steps=last)
        # The 1 stands for the middle of an epoch, where State leaves the borrowing to `resume`.
        self._save((1, (place, self._length if last else None)), last=last)
        self._history.changes.pass_checkpoint()

    def begin_iteration(self) -> None:
        self._iterations += 1
        self._checkpointer.variables.check_iterators(refuse=self._iterations <= _FIRST_ITERATIONS)
        self._probing.close()
        self._probing.enter_context(self._probed())

    def is_last_due(self, step: int) -> bool:
        """A checkpoint after the last step keeps a later loss from repeating it, and its files."""
        if not self._checkpointer.full_because:
            self._checkpointer.live.catch_up()
            self._checkpointer.compare_replicas()
        return self.is_due(step, wanted=True)

    def end(self) -> None:
        # Not to compare again: a borrower would take weights that the script has since changed.
        self._saved_at = None
        self._open.close()
        self._history.end_loop()
        if not self.is_over:
            self._at_end = outcome.describe(self._checkpointer)

    def leave(self, result: Any) -> Any:
        """As the call returns. Returns its result, which is the first if it has been repeated."""
        if self._outcome:
            self._history.leave_finished_run(self._checkpointer)
            return outcome.restore(self._checkpointer, self._outcome, at_return=True)
        if self._at_end:
            left = outcome.Outcome(self._context, self._checkpointer, self._at_end, result)
            self._history.leave_run(self._checkpointer, self.step, left)
        return result

    def lend_again(self) -> None:
        """For when the framework has moved the tensors."""
        if self._at_end and not self._checkpointer.full_because:
            self._checkpointer.live.lend()

    def _restore(self, saved: Checkpoint) -> tuple[int, Any]:
        try:
            number, (self._place, length) = super()._restore(saved)
        except UsageError as error:  # as for a new layer, which each further restart would lack too
            reports.fail_job(str(error))
        if length not in (None, self._length):
            reports.fail_job(
                f"checkpoint-dir holds a run that has finished, with {length} and not "
                f"{self._length}: use another, and resume from the framework's own files"
            )
        return number, self._place
