"""Shows whether a script has changed its optimizers' own tensors by hand since the boundary.

A notice must not save such tensors as the boundary's, or the job that resumes would change them
again. To sum them all, as is done for weights, would cost each step twice as much again.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter

from torch import Tensor

from ...._core.lending import Lending
from .weight_sums import WeightSum, middle_word_of

_SAMPLED = 8  # tensors of each optimizer


class OptimizerTensors:
    def __init__(self, lending: Lending, states: Iterable[Sequence[Tensor]]) -> None:
        """Each of `states` has the tensors of one optimizer."""
        self._tensors: list[Tensor] = []
        self._words: list[Tensor] = []
        for state in states:
            self._tensors += [each for each in state if not each.is_inference()]
            self._words += map(middle_word_of, [k for k in state if k.numel() > 1][:_SAMPLED])
        self._sum = WeightSum(lending, "optimizers", self._words[0].device) if self._words else None
        self._versions = 0

    def watch(self) -> WeightSum | None:
        """Returns the sum of a few samples, as versions miss a change through `.data`."""
        self._versions = self._count_versions()
        if self._sum:
            self._sum.take(self._words)
        return self._sum

    def have_new_versions(self) -> bool:
        return self._count_versions() != self._versions

    def _count_versions(self) -> int:
        return sum(map(attrgetter("_version"), self._tensors))
