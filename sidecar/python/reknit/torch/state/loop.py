"""The training loop's state, and the loops that restore it and checkpoint it."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
from torch.utils.data import DataLoader

from ..._core.arguments import index_below
from ..._core.errors import EXIT_FAILED, Error, UsageError
from ..._core.world import Checkpoint, FinalState
from .. import _ddp, _probe
from ..backend.context import current_context
from ..data.passes import Pass, Passes
from . import prepared
from .adapters import adapter_for
from .checkpoint import MODELS_ONLY, UNFINISHED, Checkpointer
from .checks import Checks
from .data_sets.made_in_loop import DataSets
from .policy import Policy
from .resizing import Resizing
from .settings import Settings
from .variables.statement import ForStatement

_FIRST_ITERATIONS = 10  # in which a script is refused for what it would lose


class State:
    """All that a restarted rank needs to go on. Its loops restore it first, and checkpoint it.

    Pass models, optimizers, schedulers, a GradScaler, generators, and whatever else has
    `state_dict` and `load_state_dict`. Keywords become attributes. Those, and any that you set
    later, are kept for each rank, as are buffers, sharded tensors, the global generators, and the
    variables that the loop carries from one iteration to the next.
    """

    __slots__ = ("__dict__", "_loop")

    def __init__(self, *objects: object, **attributes: object) -> None:
        named = {f"argument {n}": value for n, value in enumerate(objects, 1) if value is not None}
        for name, value in named.items():
            if adapter_for(value) is None and not isinstance(value, tuple):
                raise UsageError(
                    f"State's {name}, a {type(value).__name__}, has no state_dict and "
                    "load_state_dict: pass it by keyword, and use it as an attribute of the state"
                )
        for name in attributes.keys() & dir(State):
            raise UsageError(f"State has a `{name}` of its own: use that, or another keyword")
        for name in attributes:
            if prepared.is_wrapper(attributes[name]):
                raise UsageError(f"pass State the prepared `{name}` as an argument, not by keyword")
        vars(self).update(attributes)
        self._loop = _Loop(prepared.unwrapped(named), vars(self), frames=True)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    @property
    def step(self) -> int:
        """How many iterations of `steps` or `batches` are complete, over all epochs."""
        return self._loop.step

    @property
    def epoch(self) -> int:
        """How many epochs are complete."""
        return self._loop.epoch

    def steps(
        self, count: SupportsIndex, checkpoint_every: SupportsIndex = 0, *, start: SupportsIndex = 0
    ) -> Iterator[int]:
        """Yields the steps below `count` that are left. With no checkpoint, it begins at `start`.

        With live state there is a boundary after each optimizer's step. Otherwise it checkpoints
        before the first step, when one is due, and every `checkpoint_every` steps.
        """
        every = _count(checkpoint_every, "checkpoint_every")
        self._loop.statement = statement = ForStatement()
        loop = self._loop.steps(_count(count, "count"), every, _count(start, "start"))
        return statement.around(loop)

    def epochs(
        self, count: SupportsIndex, checkpoint_every: SupportsIndex = 0, *, start: SupportsIndex = 0
    ) -> Iterator[int]:
        """Yields the epochs below `count` that are left. It starts and checkpoints like `steps`."""
        every = _count(checkpoint_every, "checkpoint_every")
        self._loop.statement = statement = ForStatement()
        loop = self._loop.epochs(_count(count, "count"), every, _count(start, "start"))
        return statement.around(loop)

    def batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Inside `epochs`, yields the batches that are left. Each is a step."""
        loop = self._loop
        if prepared.is_wrapper(loader):
            return prepared.batches(loader, loop.epoch, loop.batches, lambda: loop.has_more())
        return loop.batches(loader)


def _count(value: SupportsIndex, what: str) -> int:
    return index_below(sys.maxsize, value, what)


def _closing_quietly() -> contextlib.suppress:
    """Nothing can be raised as a generator is closed, and the next call raises the same again."""
    return contextlib.suppress(Error, SystemExit)


class _Loop:
    """A checkpoint comes before an iteration, or after the last."""

    def __init__(
        self, objects: dict[str, object], attributes: dict[str, Any], *, frames: bool = False
    ) -> None:
        """With `frames`, it keeps the variables of the code that runs it."""
        self._frames = frames
        self._context = current_context()
        self._objects = objects
        self._attributes = attributes
        self.step = self.epoch = 0
        self._saved_at: tuple[int, int] | None = None
        self._resuming: Checkpoint | None = None  # one from the middle of this epoch
        self._settings: Settings | None = None
        self._resizing: Resizing | None = None  # if a job of another size made the checkpoint
        self._epoch_began: int | None = None  # the latest ticket at that time
        self._in_last_epoch = False
        self.statement: ForStatement | None = None
        self._batch: int | None = None  # that is in use, or in which the script left its pass
        self._left_at: int | None = None  # that batch, in the epoch before
        self._began: dict[str, tuple[int, int]] = {}  # the progress before each open iteration
        self._has_broken = False  # the checkpoint is from after the script's `break`
        self._passes = 0  # over a loader, in this epoch
        self._loaders = Passes(self._context, is_own_loop=frames)
        self.has_more: Callable[[], bool] = lambda: False  # whether the pass has another batch

    def steps(self, count: int, every: int, start: int) -> Iterator[int]:
        with self._running(every, (start, 0)):
            self._checkpointer.variables.begin_loop("steps", self.step, start)
            while self.step < count and not self._has_broken:
                self._checkpoint_if_due(last=self._is_last(count - self.step))
                with self._saving_at_break(), self._iteration("steps"), self._probed():
                    yield self.step
                self.step += 1
            self._save_final_state()

    def epochs(self, count: int, every: int, start: int) -> Iterator[int]:
        with self._running(every, (0, start)):
            self._checkpointer.variables.begin_loop("epochs", self.epoch, start)
            while self.epoch < count and not self._has_broken:
                self._in_last_epoch = self.epoch == count - 1
                if not self._resuming:
                    self._checkpoint_if_due(last=self._in_last_epoch and self.step == 0)
                    self._checkpointer.begin_epoch(self._attributes)
                self._data_sets.begin_epoch(resuming=bool(self._resuming))
                self._loaders.carried.begin_epoch()
                self._epoch_began, self._passes = self._context.settle(), 0
                self._batch = None
                with self._saving_at_break(), self._iteration("epochs"):
                    yield self.epoch
                if self._resuming:
                    raise UsageError("this epoch must go on in state.batches, but did not reach it")
                self._left_at = self._batch
                self._data_sets.end_epoch()
                self.epoch += 1
            self._save_final_state()

    def batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        if self._epoch_began is None:
            raise UsageError("use state.batches(loader) inside `for epoch in state.epochs(count)`")
        self._passes += 1
        repeatable = self._passes == 1 and self._head_made_no_call()
        sources = self._data_sets.begin_pass(loader, self._passes, resuming=bool(self._resuming))
        # Again, to undo what the epoch's first lines have just done for the second time.
        first, position = self._restore(self._resuming) if self._resuming else (0, None)
        if self._resuming:
            self._checkpointer.borrow(self._resuming)
            if self._resizing:
                first, position = self._resizing.redeal(self._loaders, loader, self.epoch, position)
        self._resuming = None
        self._checkpointer.variables.begin_loop("batches", first)
        models, where = self._checkpointer.models, (self.epoch, self._passes, (first, position))
        name = self._checkpointer.variables.watch.names.get(id(loader))
        with self._loaders.open(loader, models, *where, sources, name) as sampler:
            self.has_more = sampler.has_more
            try:
                yield from self._pass(sampler, first, repeatable, self._end_of(loader))
            except GeneratorExit:
                with _closing_quietly():
                    if self._context.in_loop and not sys.is_finalizing():
                        self._checkpointer.live.catch_up_after_step()
                raise
            self._batch = None
            self._checkpointer.live.catch_up_after_step()

    def _end_of(self, loader: DataLoader[Any]) -> int:
        """The number of the batch at which training ends, if that is in this pass and known."""
        with contextlib.suppress(TypeError):  # a stream has no length
            if self._in_last_epoch:
                return len(loader)
        return sys.maxsize

    def _is_last(self, steps_left: int) -> bool:
        """Whether a boundary here is the last, given the distance from the one before."""
        return 0 < steps_left <= self.step - (self._saved_at or (self.step,))[0]

    def _pass(self, sampler: Pass, number: int, repeatable: bool, end: int) -> Iterator[Any]:
        first = number
        while sampler.has_more():
            may_checkpoint = repeatable and number > first and sampler.has_some_for_newcomers()
            if repeatable and number > first and not may_checkpoint:
                self._policy.excuse_step()
            last = self._is_last(end - number)
            if may_checkpoint and self._agree_to_checkpoint(last=last):
                sampler.mark_used(None)
                self._save((number, sampler.position()), last=last)
                continue  # as a rank does that loads this checkpoint
            gradients = self._latest_gradients()
            self._batch = number
            with self._iteration("batches"), self._probed():
                yield sampler.fetch()
            self.step += 1
            number += 1
            # A batch is used once its gradient is in an allreduce, whatever the later calls find.
            if (latest := self._latest_gradients()) > gradients and self._context.elastic:
                sampler.mark_used(self._context.session.contributors(latest))
            elif not self._ddp_accumulates():
                sampler.mark_used(None)

    def _head_made_no_call(self) -> bool:
        if self._context.settle() == self._epoch_began:
            return True
        warnings.warn(
            "a collective between the start of an epoch and state.batches would be repeated by a "
            "restarted rank alone, so such an epoch has no checkpoint inside it: move the call to "
            "the epoch's end",
            stacklevel=3,
        )
        return False

    @contextlib.contextmanager
    def _running(self, every: int, start: tuple[int, int] = (0, 0)) -> Iterator[None]:
        context = self._context
        if not context.in_set_up:
            raise UsageError(
                "a trainer has one loop over state.steps or state.epochs: make it cover all "
                "phases, and tell them apart by state.step or state.epoch"
            )
        self._every = every
        self.step, self.epoch = self._start = start
        objects = {**self._objects, **self._attributes}
        self._checkpointer = Checkpointer(context, objects, frames=self._frames)
        self._checks: Checks | None = Checks(self._checkpointer)
        self._data_sets = DataSets(self._checkpointer.variables, self._checks.data_from_set_up)
        self._ddps = _ddp.instances()
        self._policy = Policy(context, self._checkpointer)
        with contextlib.closing(self._checks):
            context.in_set_up, context.in_loop = False, True
            self._load()
            if self._saved_at is None:
                self._checks.try_loaders()
            self._policy.begin()
            try:
                yield
                self._end_live_state()
                is_unsaved = self._saved_at not in (None, (self.step, self.epoch))
                if is_unsaved and not self._checkpointer.full_because:
                    self._checkpointer.compare_replicas()
            except GeneratorExit:
                with _closing_quietly():
                    if not sys.is_finalizing():  # as after an exception, when modules are gone
                        self._end_live_state()
                raise
            finally:
                context.in_loop, self._epoch_began = False, None
                self._loaders.clear()
                self._checkpointer.variables.close()

    def _load(self) -> None:
        if probe := _probe.current():
            probe.before_load()
        world = self._context.world
        self._settings = Settings(self._checkpointer.objects)
        saved = world.load_checkpoint(any_size=True)
        if saved.shared is None:
            return
        if isinstance(saved.shared, tuple) and saved.shared[2:3] == (MODELS_ONLY,):
            self._pass_over("has only the final models")
        if saved.inherited_size not in (0, world.size):
            self._resizing = Resizing(world, saved.inherited_size)
            saved = self._resizing.adapt(saved, self._checkpointer)
        if self._restore(saved)[0] > 0:
            self._resuming = saved
        if self._resizing:
            self._resizing.check_carried(self._loaders)
        self._checkpointer.borrow(saved, again_later=bool(self._resuming))

    def _pass_over(self, why: str) -> None:
        """The job goes on from the one before, and so repeats the last iterations."""
        session, reason = self._context.session, f"the newest checkpoint {why}".encode()
        session.run(session.library.reknit_pass_over_checkpoint, reason, session.handle)

    def _end_live_state(self) -> None:
        if not self._checkpointer.full_because:
            self._checkpointer.live.end()

    def _restore(self, saved: Checkpoint) -> tuple[int, Any]:
        """Returns the place in the epoch: the next batch's number, and the sampler's position."""
        position = self._checkpointer.restore(saved, self._attributes, again=bool(self._resuming))
        self.step, self.epoch, place, *rest = position  # format 1 has no more
        in_workers, data_sets = rest[5:] or ({}, None)
        is_own = bool(saved.local and saved.local[1]) and not self._resizing
        self._loaders.restore(rest[0] if rest else None, in_workers if is_own else {})
        self._data_sets.restore(
            data_sets, is_own=is_own and bool(data_sets), is_earlier_jobs=bool(saved.inherited_size)
        )
        if not self._resizing:
            self._data_sets.restore_samplers(self._loaders.carried)
        if saved.inherited_size and self._settings and len(rest) > 1 and not self._resuming:
            self._settings.check(rest[1], is_newcomer=not (saved.local and saved.local[1]))
        after_break, ending, self._left_at = rest[2:5] or (None, None, None)
        if ending == "inside an epoch" and saved.inherited_finished:
            self._pass_over("is from a `break` inside an epoch, whose other batches it would skip")
        if after_break:
            self._has_broken = not saved.inherited_finished
            if saved.inherited_finished:  # a new job goes on with the next iteration
                self.step, self.epoch = after_break
        self._saved_at = (self.step, self.epoch)
        return place  # type: ignore[no-any-return]

    def _save(
        self,
        place: tuple[int, Any],
        *,
        last: bool,
        after_break: tuple[int, int] | None = None,
        ending: str | None = None,
    ) -> None:
        settings = self._settings.values if self._settings else {}
        carried = self._loaders.carried.entries
        ending = ending or (UNFINISHED if self.statement else None)
        data_sets = self._data_sets.state(self._loaders.carried, is_inside_pass=place[0] > 0)
        more = (carried, settings, after_break, ending, self._left_at)
        position = (self.step, self.epoch, place, *more, self._loaders.in_workers, data_sets)
        step, epoch = after_break or (self.step, self.epoch)
        self._checkpointer.save(step or epoch, position, self._attributes, last=last)
        self._saved_at = (self.step, self.epoch)

    def _save_final_state(
        self, after_break: tuple[int, int] | None = None, *, is_like_end: bool = True
    ) -> None:
        """Unless the code after the loop needs something that only an iteration can make."""
        if self._saved_at in (None, (self.step, self.epoch)) and not after_break:
            return
        needs_iteration = not (is_like_end and self._checkpointer.variables.end_loop())
        if self._context.world.allreduce(np.array([needs_iteration]), op="or")[0]:
            return
        self._checkpointer.comparison_due = True
        if self._policy.agree(wanted=True, first=False):
            # A script that leaves each pass at the same batch would go on with the next epoch.
            is_cut_short = self._batch not in (None, self._left_at)
            ending = "inside an epoch" if is_cut_short else "after an iteration"
            self._save((0, None), last=True, after_break=after_break, ending=ending)

    @contextlib.contextmanager
    def _saving_at_break(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            assert self.statement
            if (is_plain := self.statement.is_plain_break()) is not None:
                if self._resuming:
                    self._undo_false_break()
                self._checkpointer.variables.left_head = self.statement.head
                with _closing_quietly():
                    self._context.settle()
                    self._save_final_state(self._counts_so_far(), is_like_end=is_plain)
            raise

    def _undo_false_break(self) -> None:
        """The epoch's first lines have seen later weights. The code after the loop must not run."""
        try:
            self._context.world._lending.roll_back(
                "a restarted rank left the loop at an epoch's start: decide that at an epoch's end"
            )
        except SystemExit as ending:  # which a generator cannot raise as it is closed
            os._exit(ending.code if isinstance(ending.code, int) else 1)
        except Error:
            os._exit(EXIT_FAILED)

    def _take_final_models(self) -> FinalState | None:
        """As the trainer finishes, if the loop has made no checkpoint after its last iteration."""
        step, epoch = self._counts_so_far()
        if self._checkpointer.full_because and (step, epoch) == self._saved_at:
            return None  # the sidecars have it, and write it
        return self._checkpointer.take_models(step or epoch)

    def _counts_so_far(self) -> tuple[int, int]:
        """Of steps and epochs. An iteration that the script has left counts if it has trained."""
        trained = {loop for loop, before in self._began.items() if before != self._progress()}
        return self.step + bool(trained - {"epochs"}), self.epoch + ("epochs" in trained)

    def _checkpoint_if_due(self, *, last: bool) -> None:
        if self._agree_to_checkpoint(last=last):
            self._save((0, None), last=last)

    def _agree_to_checkpoint(self, *, last: bool) -> bool:
        """The first is made at once, as a script that sets no seed cannot repeat its start."""
        if self._saved_at is None:
            return self._policy.agree(wanted=True, first=True)
        if self._saved_at == (self.step, self.epoch):
            return False
        self._checkpointer.comparison_due |= last  # so that no difference goes to disk unseen
        passed = self._every and self.step // self._every > self._saved_at[0] // self._every
        return self._policy.agree(wanted=bool(passed), first=False)

    @contextlib.contextmanager
    def _iteration(self, loop: str) -> Iterator[None]:
        context = self._context
        collectives = context.world_collectives
        self._began[loop] = self._progress()
        if context.session.library.reknit_has_checkpoint_dir(context.session.handle):
            context.world._take_final_state = self._take_final_models
        yield
        self._began.pop(loop, None)
        self._began.pop("batches", None)  # one that the script has left ends with its epoch
        # Only the world's collectives say that a checkpoint is due.
        if collectives == context.world_collectives and not self._ddp_accumulates(world=True):
            context.world.barrier()
            context.world_collectives += 1
        context.settle()
        if self._checks:
            self._checks.after_first_iteration()
            self._checks = None
        made = max(self.step - self._start[0], self.epoch - self._start[1])
        self._checkpointer.variables.end_iteration(loop, is_early=made < _FIRST_ITERATIONS)

    @contextlib.contextmanager
    def _probed(self) -> Iterator[None]:
        """Around a step, for `reknit check`."""
        if probe := _probe.current():
            probe.before_step(self._context.world, self.step, self._checkpointer.objects)
        yield
        if probe:
            probe.after_step(self._context.world)

    def _ddp_accumulates(self, *, world: bool = False) -> bool:
        return any(model.accumulating and (model.spans_world or not world) for model in self._ddps)

    def _progress(self) -> tuple[int, int]:
        return self._latest_gradients(), self._checkpointer.optimizer_steps

    def _latest_gradients(self) -> int:
        return max((model._averager.ticket for model in self._ddps), default=0)
