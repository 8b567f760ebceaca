"""Copies of the weights that a script changes by hand after its optimizer's step, as by clamping.

A rank that repeats the step borrows these, as the optimizer left them, and so makes the change
only once. Which weights they are shows in the step after each comparison of the ranks.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ...._core.lending import ON_REQUEST, Region
from ...backend.regions import region_of
from .weight_sums import sum_of

_MOST_BYTES = 256 << 20  # as the script has not counted on this memory


class SteppedWeights:
    """Those of one optimizer."""

    def __init__(self, optimizer: str) -> None:
        self._optimizer = optimizer
        self.names: list[str] = []  # of the weights that are to be copied
        self.copies: dict[str, Tensor] = {}
        self._sums: dict[str, Tensor] = {}

    def region(self, name: str, tensor: Tensor) -> Region:
        return region_of(f"{self._optimizer}: {name} after its step", tensor, ON_REQUEST)

    def regions(self) -> list[Region]:
        return [self.region(*item) for item in self.copies.items()]

    def copy(self, weights: Mapping[str, Tensor]) -> None:
        """Just after the step."""
        earlier, self.copies = self.copies, {}
        for name in filter(weights.__contains__, self.names):
            weight, copy = weights[name].detach(), earlier.get(name)
            fits = copy is not None and _form(copy) == _form(weight)
            self.copies[name] = earlier[name].copy_(weight) if fits else weight.clone()

    def watch(self, weights: Mapping[str, Tensor]) -> None:
        """Just after the step, too."""
        self._sums = {n: sum_of(w) for n, w in weights.items() if w.nbytes and n not in self.names}

    def look_for_changes(self, weights: Mapping[str, Tensor]) -> None:
        """Since `watch`."""
        sums, self._sums = self._sums, {}
        if not (names := [name for name in sums if name in weights]):
            return
        device = sums[names[0]].device
        differences = (sum_of(weights[n]).to(device) - sums[n].to(device) for n in names)
        changed = [n for n, d in zip(names, torch.cat([*differences]).tolist(), strict=True) if d]
        if _bytes_of(weights, names := [*self.names, *changed]) <= _MOST_BYTES:
            self.names = names


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _bytes_of(weights: Mapping[str, Tensor], names: Iterable[str]) -> int:
    return sum(weights[name].nbytes for name in names if name in weights)
