"""Chooses between live state and full checkpoints, and says when to make either."""

import warnings
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from .. import _ddp
from ..backend.context import Context
from .checkpoint import UNAVERAGED, Checkpointer
from .live.live_state import CALLS_IN_STEP, STEPS_TWICE

_SHARDED = "parameters are sharded, so no other rank has this one's"
_NO_DDP = "no optimizer of State trains a model that reknit.torch.DDP spreads over all ranks"
_REPLACED = "the loop has made a new optimizer, which takes the place of State's"
# Live state can serve these, but a loss then rolls the job back more often, or a step is slower.
_ONE_RANK = "the job has one rank, so no other has its state"
_ADDRESSED = "the loop makes addressed calls, or calls in a group"
_OWN_STATE = "each rank has much state of its own"
_WATCHED = "the loop's variables hold much data that could change, and is read at each checkpoint"

_OBSTACLES = (STEPS_TWICE, CALLS_IN_STEP, _ADDRESSED, _OWN_STATE, _WATCHED, _REPLACED)
_MUCH_WATCHED = 32 << 20
_LARGE_OWN_STATE = 16 << 20
# A full checkpoint is in the sidecar three times, and the journal needs room beside it.
_COPIES = 4


def _with_adams_state(parameters: Iterable[Tensor]) -> int:
    """An optimizer makes its tensors at its first step, so this counts on Adam's two."""
    return sum(p.nbytes * (3 if p.requires_grad else 1) for p in parameters)


def fits_in_full(context: Context, parameters: Iterable[Tensor], own_bytes: int = 0) -> bool:
    shared = _with_adams_state(parameters) + sum(map(len, context.earlier_runs))
    own = own_bytes * context.world.local_size
    return _COPIES * (shared + 2 * own) <= context.world._lending.memory


class Policy:
    def __init__(self, context: Context, checkpointer: Checkpointer) -> None:
        self._context = context
        self._checkpointer = checkpointer
        self._live = checkpointer.live
        self._replicas = checkpointer.replicas
        self._ddps = _ddp.instances()
        self._excused = 0
        self._unaveraged = [
            parameter
            for model in self._ddps
            if model.spans_world and not context.elastic
            for parameter in model._module_parameters
            if parameter not in model.averaged
        ]
        self._has_unfrozen = False  # one of those

    def begin(self) -> None:
        """After the load. A checkpoint's choice stands, as the other ranks have made it too."""
        if self._checkpointer.full_because:
            self._use_full_checkpoints(self._checkpointer.full_because)
        elif reason := self._obstacle_at_start():
            self._use_full_checkpoints(reason)

    def excuse_step(self) -> None:
        """A boundary was passed over for a cause that will not last."""
        self._excused += 1

    def agree(self, *, wanted: bool, first: bool) -> bool:
        """Whether all ranks checkpoint now, by choice if it is `wanted`."""
        world = self._context.world
        unreduced = self._accumulates() or self._checkpointer.sharding.accumulating
        may_differ = self._weights_may_differ()
        if self._checkpointer.full_because:
            if not (wanted or world.checkpoint_due):
                # This tells a restarted rank that the step before is over, and so is `replaying`.
                if not any(model.accumulating and model.spans_world for model in self._ddps):
                    world.barrier()
                return False
            unreduced, may_differ = world.allreduce(np.array([unreduced, may_differ]), op="or")
            if may_differ:
                self._share_nothing()
            return not unreduced
        if any(model.accumulating and model.spans_world for model in self._ddps):
            return False
        stepped = bool(self._live.steps) or self._is_replaced()
        holds_gradients = not (stepped or first) and self._checkpointer.holds_gradients()
        compare = self._checkpointer.look_at_variables() or self._checkpointer.comparison_due
        votes = [unreduced, stepped, holds_gradients, compare, may_differ, *self._obstacles()]
        agreed = world.allreduce(np.array(votes), op="or")
        unreduced, stepped, holds_gradients, compare, may_differ, *seen = agreed
        self._checkpointer.comparison_due = bool(compare)
        # Gradients that wait for a step are as large as the model, and would have to be copied.
        if unreduced or not (stepped or ((wanted or world.checkpoint_due) and not holds_gradients)):
            return False
        self._excused = 0
        if may_differ:
            self._share_nothing()
        elif any(seen):
            self._live.catch_up()
            self._checkpointer.compare_replicas()
            self._use_full_checkpoints(_OBSTACLES[seen.index(True)])
        return True

    def _weights_may_differ(self) -> bool:
        """An unaveraged gradient is one rank's, and clipping by norm scales all others by it."""
        self._has_unfrozen |= any(each.requires_grad for each in self._unaveraged)
        if not self._has_unfrozen or self._checkpointer.full_because == UNAVERAGED:
            return False
        own = _with_adams_state(self._replicas.names) + self._checkpointer.own_bytes
        return fits_in_full(self._context, (), own)

    def _share_nothing(self) -> None:
        if self._replicas.has_borrowed and not self._checkpointer.full_because:
            self._context.world._lending.roll_back(f"a rank was lost just as {UNAVERAGED}")
        self._use_full_checkpoints(UNAVERAGED)

    def _accumulates(self) -> bool:
        return any(model.accumulating for model in self._ddps)

    def _obstacle_at_start(self) -> str | None:
        if self._checkpointer.sharded:
            return _SHARDED
        if not any(map(self._replicas.trained_by, self._replicas.optimizers.values())):
            return _NO_DDP
        return _ONE_RANK if self._context.world.size == 1 and self._full_fits() else None

    def _obstacles(self) -> list[bool]:
        live, own = self._live, self._checkpointer.own_bytes
        large = own > _LARGE_OWN_STATE and 4 * own > sum(t.nbytes for t in live.tensors.values())
        watches_much = self._watches_much()
        if watches_much and not self._full_fits():
            warnings.warn(
                f"each step is slower, as State reads `{self._checkpointer.variables.costliest()}` "
                "to see whether it has changed: if it is constant, pass it to "
                "reknit.torch.stateless()",
                stacklevel=1,
            )
        return [
            max(live.steps.values(), default=0) > 1 + self._excused,
            CALLS_IN_STEP in live.obstacles,
            live.made_addressed_calls and self._full_fits(),
            large and self._full_fits(),
            watches_much and self._full_fits(),
            self._is_replaced(),
        ]

    def _is_replaced(self) -> bool:
        """State's optimizers step no more then, so no boundary would follow."""
        return self._live.has_foreign_step and not self._live.steps and self._full_fits()

    def _watches_much(self) -> bool:
        """After a step, as what has changed in it is watched no more."""
        watched = self._checkpointer.variables.watched_bytes() if self._live.steps else 0
        return watched > _MUCH_WATCHED and watched > sum(
            t.nbytes for t in self._live.tensors.values()
        )

    def _full_fits(self) -> bool:
        return fits_in_full(self._context, self._replicas.names, self._checkpointer.own_bytes)

    def _use_full_checkpoints(self, reason: str) -> None:
        self._checkpointer.full_because = reason
        self._live.stop()
        session = self._context.session
        session.run(session.library.reknit_explain_checkpoints, reason.encode(), session.handle)
