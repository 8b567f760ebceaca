"""Loaders, subsets and samplers of torch's own that the loop has made for later epochs.

No line that a restarted rank runs would make them again. They only choose among the samples of
set-up's data, so a checkpoint can have them whole.
"""

import weakref
from collections.abc import Callable, Container, Iterable
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data

from ..variables.fingerprints import SCALARS
from ..variables.watched import DATA

_STOCK = (
    *(data.DataLoader, data.Subset, data.ConcatDataset, data.BatchSampler),
    *(data.DistributedSampler, data.RandomSampler, data.SequentialSampler),
    *(data.SubsetRandomSampler, data.WeightedRandomSampler),
)
_NUMBERS = ("indices", "weights", "cumulative_sizes")  # the attributes that hold many


def is_stock(value: object) -> bool:
    return type(value) in _STOCK


def _parts_of(value: Any) -> Iterable[object]:
    for key, each in vars(value).items():
        if key == "datasets":
            yield from each
        elif not (key in _NUMBERS and type(each) in (list, tuple, range, Tensor, np.ndarray)):
            yield each


class Lasting:
    def __init__(self, from_set_up: Container[int]) -> None:
        self._from_set_up = from_set_up
        self._found: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def __contains__(self, value: object) -> bool:
        return id(value) in self._found

    def add(self, values: Iterable[object]) -> None:
        """Of those that have outlasted an epoch."""
        for each in values:
            if (
                issubclass(type(each), DATA)
                and id(each) not in self._from_set_up
                and each not in self
            ):
                self._found[id(each)] = each
                self.add(_parts_of(each) if is_stock(each) else ())

    def can_be_saved(self, value: Any) -> bool:
        """Persistent workers may have state of their own."""
        if not (is_stock(value) and value in self) or vars(value).get("persistent_workers"):
            return False
        return all(self._is_given(each) or self.can_be_saved(each) for each in _parts_of(value))

    def _is_given(self, value: object) -> bool:
        has_name = isinstance(value, FunctionType) and "<" not in value.__qualname__
        return has_name or isinstance(value, SCALARS) or id(value) in self._from_set_up

    def settled(self, saved: Any, present: Any, settle: Callable[[Any, Any], Any]) -> object:
        """Inside an epoch a checkpoint is restored again, once the pass has the first copy."""
        if present not in self or type(present) is not type(saved):
            self.add([saved])
            return saved
        values = vars(present)
        values.update({key: settle(each, values.get(key)) for key, each in vars(saved).items()})
        return present
