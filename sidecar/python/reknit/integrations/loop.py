"""State's loop, for a framework that runs the iterations itself.

All that comes before the first step is set-up, which a restarted rank repeats. It then takes the
framework to the line at which the checkpoint was made, and is overwritten there.
"""

import contextlib
import warnings
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from .._core.world import Checkpoint
from .._launch import reports
from ..torch.backend.context import Context
from ..torch.data.stateful import is_stateful
from ..torch.state.loop import _Loop
from .feed import Feed
from .joining import OPT_OUT

_LATER_RUN = "only a script's first training run has checkpoints"


def refuse(cause: str, cure: str) -> NoReturn:
    reports.fail_job(
        f"a lost rank could not be replayed with {cause}: {cure}, or set {OPT_OUT}=1 to have all "
        "ranks restart after a loss"
    )


def begin_later_run(context: Context) -> None:
    warnings.warn(
        f"{_LATER_RUN}: a loss in this one repeats it from its start. Make it a job of its own",
        stacklevel=3,
    )
    if context.world.borrowing:
        context.world._lending.roll_back(_LATER_RUN)


class FrameworkLoop(_Loop):
    def __init__(self) -> None:
        super().__init__({}, {})
        if self._context.elastic:
            reports.fail_job(
                "under min-workers, this framework's sampler would drop a lost rank's samples: "
                "unset it, or write the loop with reknit.torch.State"
            )
        self._open = contextlib.ExitStack()
        self._probing = contextlib.ExitStack()
        self._place: Any = None

    def feed(self, loader: Any, epoch: int) -> Feed:
        if not isinstance(loader, DataLoader) or is_stateful(loader):
            refuse(f"training data in a {type(loader).__name__}", "use torch's DataLoader")
        return Feed(self._loaders, loader, epoch)

    def begin(self, objects: dict[str, Any], length: str, full_because: str) -> Any:
        """Ends set-up. Returns the place at which to call `resume`, or None at a first start."""
        self._length = length
        for name, value in objects.items():
            if value is not None:
                self._objects[name] = value
        self._open.enter_context(self._running(0))
        if full_because and not self._checkpointer.full_because:
            self._policy._use_full_checkpoints(full_because)
        return self._place

    def resume(self) -> None:
        """Restores again, to undo what the framework has done on its way here."""
        assert self._resuming
        saved, self._resuming = self._resuming, None
        self._restore(saved)
        self._checkpointer.borrow(saved)

    def is_due(self, step: int, *, wanted: bool = False) -> bool:
        """All ranks ask before each iteration, and `save` if it says so."""
        first = self._saved_at is None
        self._probing.close()
        self._context.settle()
        self.step = step
        return self._policy.agree(wanted=wanted or first, first=first)

    def save(self, place: object, *, last: bool) -> None:
        # The 1 stands for the middle of an epoch, where State leaves the borrowing to `resume`.
        self._save((1, (place, self._length if last else None)), last=last)

    def begin_iteration(self) -> None:
        """For `reknit check`."""
        self._probing.close()
        self._probing.enter_context(self._probed())

    def is_last_due(self, step: int) -> bool:
        """A checkpoint after the last step keeps a later loss from repeating it, and its files."""
        if not self._checkpointer.full_because:
            self._checkpointer.compare_replicas()
        return self.is_due(step, wanted=True)

    def end(self) -> None:
        # Not to compare again: a borrower would take weights that the script has since changed.
        self._saved_at = None
        self._open.close()

    def lend_again(self) -> None:
        """For when the framework has moved the tensors."""
        if self._objects and not self._checkpointer.full_because:
            self._checkpointer.live.lend()

    def _restore(self, saved: Checkpoint) -> tuple[int, Any]:
        number, (self._place, length) = super()._restore(saved)
        if length not in (None, self._length):
            reports.fail_job(
                f"checkpoint-dir holds a run that has finished, with {length} and not "
                f"{self._length}: use another, and resume from the framework's own files"
            )
        return number, self._place
