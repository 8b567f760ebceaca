"""A few bytes of each weight, copied at the boundary and after its optimizer's step.

They show whether the script has changed the weights since, as by putting their average in their
place. `_version` misses what is written through `.data`, and a hash would slow every step.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from ...._core.lending import ON_REQUEST, Lending, Region, Samples
from ...backend.regions import region_of

_COPY_BYTES = 1 << 17  # the same on every rank, whatever becomes of the optimizer
_PIECE_BYTES = 128
_MORE_PIECES = 32  # which go to the large tensors


class WeightSamples:
    def __init__(self, lending: Lending, name: str, device: torch.device) -> None:
        self._lending, self._name = lending, f"{name}: samples"
        self._copy = torch.zeros(_COPY_BYTES, dtype=torch.uint8, device=device)
        self.forget()

    def forget(self) -> None:
        """Lets go of the weights' memory."""
        self._places: list[tuple[int, int]] = []
        self._pieces: list[Tensor] = []
        self._used = self._copy[:0]
        self._described = Samples([], self.region())

    def region(self) -> Region:
        return region_of(self._name, self._copy, ON_REQUEST)

    def take(self, weights: Iterable[Tensor]) -> None:
        if self._cut(weights):
            torch.cat(self._pieces, out=self._used)

    def borrow(self, weights: Iterable[Tensor]) -> bool:
        """Takes the other ranks', and returns whether these weights agree with them."""
        self._lending.borrow([self.region()])
        return not self._cut(weights) or torch.equal(torch.cat(self._pieces), self._used)

    def guard(self) -> None:
        """Until the next `set_changes`, a notice does not save weights that differ from these."""
        self._lending.add_samples(self._described)

    def _cut(self, weights: Iterable[Tensor]) -> bool:
        """Returns whether there are any pieces."""
        weights = [each for each in weights if each.is_cpu == self._copy.is_cpu and each.nbytes]
        places = [(each.data_ptr(), each.nbytes) for each in weights]
        if places != self._places:
            self._places, self._pieces = places, [*_pieces_of(weights)]
            self._used = self._copy[: sum(map(len, self._pieces))]
            regions = [region_of("sample", piece) for piece in self._pieces]
            self._described = Samples(regions, self.region())
        return bool(self._pieces)


def _pieces_of(weights: Sequence[Tensor]) -> Iterator[Tensor]:
    total = sum(each.nbytes for each in weights)
    length = min(_PIECE_BYTES, _COPY_BYTES // (len(weights) + _MORE_PIECES))
    for weight in weights:
        flat = weight.detach().as_strided([weight.numel()], [1]).view(torch.uint8)
        count = min(1 + _MORE_PIECES * len(flat) // total, -(-len(flat) // _PIECE_BYTES))
        for number in range(count):
            start = len(flat) * (2 * number + 1) // (2 * count) // _PIECE_BYTES * _PIECE_BYTES
            yield flat[start : start + length]
