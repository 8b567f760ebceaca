"""Rolls the job back if the weights that a rank has borrowed were not its optimizer's outcome.

A script may exchange them for an evaluation, as with a weight average. The others then lend what
they evaluate, and the restarted rank averages and evaluates the wrong values. Only that rank looks
for this, so it costs nothing until a loss.
"""

from collections.abc import Iterable

from torch import Tensor, nn

from ...backend.context import Context
from ..variables.fingerprints import digests_of

_EXCHANGED = "a rank was lost in an evaluation for which the script had changed the weights"


class BorrowedWeights:
    def __init__(self, context: Context, models: Iterable[nn.Module]) -> None:
        self._session, self._lending = context.session, context.world._lending
        self._models = [*models]
        self._weights: list[Tensor] = []
        self._digests: list[int] = []  # which are the other ranks', in the call that they wait in
        self._training: list[nn.Module] = []
        self._differed = self._was_evaluating = False  # at the last call as a borrower

    def watch(self, weights: Iterable[Tensor]) -> None:
        """They have just been borrowed."""
        added = [each.detach() for each in weights]  # the lent memory, whatever `.data` becomes
        self._weights += added
        self._digests += digests_of(added, seldom_change=False)
        self._training = [m for model in self._models for m in model.modules() if m.training]
        self._session.before_call[self] = self._check

    def end(self) -> None:
        if not self._lending.borrowing:
            self._check()
        self.forget()

    def forget(self) -> None:
        self._session.before_call.pop(self, None)
        self._weights, self._digests, self._differed = [], [], False

    def _check(self) -> None:
        """The library mends a difference in the call that the others wait in. That is enough for a
        change that was merely made twice, unless it was evaluated, or is undone afterwards.
        """
        if self._lending.borrowing:
            self._differed = self._differ()
            self._was_evaluating = not all(each.training for each in self._training)
        elif not self._differed:
            self.forget()
        elif self._was_evaluating or self._differ():
            self.forget()
            self._lending.roll_back(_EXCHANGED)

    def _differ(self) -> bool:
        return digests_of(self._weights, seldom_change=False) != self._digests
