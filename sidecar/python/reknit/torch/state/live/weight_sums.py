"""The sum of the weights' bits, which shows whether the script has changed them since.

`_version` misses what is written through `.data`. A sum reads each weight once, on its own device,
and nothing waits for it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...._core.lending import ON_REQUEST, Lending, Region, Sum
from ...backend.regions import region_of

_WORD = 8
_SMALL_BYTES = 1 << 16  # such tensors are joined first, which saves kernels


def sum_of(weight: Tensor) -> Tensor:
    """Of its 64-bit words, the last of which is filled up with zeros. It wraps around."""
    return _words(_bytes(weight)).sum(0, keepdim=True)


def middle_word_of(tensor: Tensor) -> Tensor:
    """A view of up to 8 bytes."""
    return _bytes(tensor)[tensor.nbytes // (2 * _WORD) * _WORD :][:_WORD]


class WeightSum:
    def __init__(self, lending: Lending, name: str, device: torch.device) -> None:
        self._lending, self._name = lending, f"{name}: sum"
        self._sum = torch.zeros(1, dtype=torch.int64, device=device)
        self.forget()

    def forget(self) -> None:
        """Lets go of the weights' memory."""
        self._places: list[tuple[int, int]] = []
        self._small: list[Tensor] = []  # as words
        self._others: list[Tensor] = []  # as words, or else as bytes
        self._described = Sum([], self.region())

    def region(self) -> Region:
        return region_of(self._name, self._sum, ON_REQUEST)

    def take(self, weights: Sequence[Tensor]) -> None:
        self._sum.copy_(self._of(weights))

    def borrow(self, weights: Sequence[Tensor]) -> bool:
        """Takes the other ranks', and returns whether these weights agree with it."""
        self._lending.borrow([self.region()])
        return torch.equal(self._of(weights), self._sum)

    def guard(self) -> None:
        """Until the next `set_changes`, a notice does not save weights that have another sum."""
        self._lending.add_sum(self._described)

    def _of(self, weights: Sequence[Tensor]) -> Tensor:
        places = [(each.data_ptr(), each.nbytes) for each in weights]
        if places != self._places:
            self._describe(weights)
            self._places = places
        device = self._sum.device
        sums = [_words(each).sum(0, keepdim=True).to(device) for each in self._others]
        return torch.cat([self._sum[:0], *self._small, *sums]).sum(0, keepdim=True)

    def _describe(self, weights: Sequence[Tensor]) -> None:
        self._small, self._others = [], []
        for flat in (_bytes(each) for each in weights if each.nbytes):
            if not _is_whole_words(flat):
                self._others.append(flat)
            elif flat.nbytes > _SMALL_BYTES or flat.device != self._sum.device:
                self._others.append(_words(flat))
            else:
                self._small.append(_words(flat))
        self._described = Sum([region_of("weight", each) for each in weights], self.region())


def _bytes(weight: Tensor) -> Tensor:
    return weight.detach().as_strided([weight.numel()], [1]).view(torch.uint8)


def _is_whole_words(flat: Tensor) -> bool:
    return len(flat) % _WORD == flat.data_ptr() % _WORD == flat.storage_offset() % _WORD == 0


def _words(flat: Tensor) -> Tensor:
    if flat.dtype is torch.int64:
        return flat
    if not _is_whole_words(flat):
        flat = torch.cat([flat, flat.new_zeros(-len(flat) % _WORD)])
    return flat.view(torch.int64)
