"""Pickles the values of attributes, with references to what a restarted rank has from set-up."""

import collections
import dataclasses
import enum
import functools
import importlib
import io
import itertools
import marshal
import math
import pathlib
import pickle
import random
import sys
import sysconfig
import types
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from .._launch import reports
from ..torch.data.attributes import filled
from ..torch.state.variables.frames import FRAMEWORKS
from ..torch.state.variables.handles import LostHandle, PartSummarizer, is_channel
from ..torch.state.variables.iterators import is_iterator
from ..torch.state.variables.library_attributes import is_harmless

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
DATA = (
    *GENERATORS,
    *(np.ndarray, np.generic, np.dtype, np.random.BitGenerator, np.random.SeedSequence),
    *(dict, list, tuple, set, collections.deque, range, enum.Enum, pathlib.PurePath, torch.dtype),
    *(type, types.FunctionType, types.BuiltinFunctionType),  # as the others' constructors
)
_LARGE_DATA = (Dataset, DataLoader, np.memmap)
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", sysconfig.get_path("stdlib"))
_OF_TRAINING = {*FRAMEWORKS, "datasets", "functools"}  # packages


@functools.cache
def is_scripts(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None)
    in_library = not path or any(folder in path for folder in _LIBRARY_FOLDERS)
    in_library |= module.partition(".")[0] in {*FRAMEWORKS, "reknit"}
    return module == "__main__" or not in_library


def is_of_process(value: object) -> bool:
    """A file, a tracker, a progress bar or the like, which each process makes for itself."""
    module = str(type(value).__module__)
    if isinstance(value, io.IOBase) or module == "subprocess" or ".tensorboard." in module:
        return True
    return is_harmless(value) and module.partition(".")[0] not in _OF_TRAINING


class OfProcessError(pickle.PicklingError):
    """For such a value."""


class Lost(LostHandle):
    """On a restarted rank, stands for a value that could not be saved, such as an iterator."""

    __next__ = LostHandle._fail


class Names:
    """Objects, by names that are the same in every process."""

    def __init__(self) -> None:
        self.known: dict[str, Any] = {}
        self.names: dict[int, str] = {}

    def add(self, name: str, value: object) -> None:
        self.known[name], self.names[id(value)] = value, name


@dataclasses.dataclass
class SetUp:
    """What a restarted rank has too."""

    objects: Names = dataclasses.field(default_factory=Names)  # each is restored by itself
    data: Names = dataclasses.field(default_factory=Names)  # in their attributes
    variables: Any = dataclasses.field(default_factory=Names)  # what the script's code reaches


def _from_set_up(kind: str, name: str) -> Any:
    """Stands in a pickle for an object that `Unpickler` is given."""
    raise NotImplementedError


def _tensor(number: int) -> Any:
    """Likewise."""
    raise NotImplementedError


def _reference(set_up: SetUp, kind: str, value: object) -> Any:
    name = getattr(set_up, kind).names.get(id(value))
    return name and (_from_set_up, (kind, name))


class _Reduced:
    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        return self._reduced


class _LimitedStream(io.BytesIO):
    def __init__(self, room: float) -> None:
        super().__init__()
        self._room = room

    def count(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise pickle.PicklingError("it does not fit in `memory`")

    def write(self, data: Any) -> int:
        self.count(memoryview(data).nbytes)
        return super().write(data)


class DataPickler(pickle.Pickler):
    """For numbers, text, tensors, generators, and containers and the script's objects of those.

    `reducer_override` is not asked about built-in values, so long lists of them are quick.
    """

    def __init__(self, set_up: SetUp, tensors: dict[Tensor, int], room: float = math.inf) -> None:
        """It leaves tensors out, and numbers them in `tensors`. Those count towards `room`."""
        self._stream = _LimitedStream(room)
        super().__init__(self._stream, pickle.HIGHEST_PROTOCOL)
        self._set_up, self._tensors = set_up, tensors

    def pickled(self, value: object) -> bytes:
        known = len(self._tensors)
        try:
            self.dump(value)
        except Exception:
            while len(self._tensors) > known:
                self._tensors.popitem()
            raise
        return self._stream.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if reference := _reference(self._set_up, "objects", value):
            return reference
        if isinstance(value, (nn.Parameter, *_LARGE_DATA)):
            return _reference(self._set_up, "variables", value) or self._reduce_other(value)
        if isinstance(value, Tensor):
            if name := self._set_up.data.names.get(id(value)):  # it may be a view of a weight
                return filled, (_Reduced(_from_set_up, ("data", name)), self._left_out(value))
            return self._left_out(value).__reduce__()
        if isinstance(value, torch.Generator):
            return _generator, (str(value.device), value.get_state())
        is_data = isinstance(value, (*DATA, _Reduced)) or dataclasses.is_dataclass(value)
        is_data |= type(value).__name__ == "cython_function_or_method"  # as makes NumPy's seeds
        if is_data or is_scripts(type(value).__module__):
            return NotImplemented
        return self._reduce_other(value)

    def _left_out(self, tensor: Tensor) -> _Reduced:
        self._stream.count(tensor.numel() * tensor.element_size())
        return _Reduced(_tensor, (self._tensors.setdefault(tensor, len(self._tensors)),))

    def _reduce_other(self, value: Any) -> Any:
        raise pickle.PicklingError(f"a {type(value).__name__} cannot be saved")


class ObjectPickler(DataPickler):
    """Also for what the script has made in training: a scheduler, a callback, a function."""

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is weakref.ref and value() is not None:
            return weakref.ref, (value(),)
        if kind in weakref.ProxyTypes:
            return weakref.proxy, (value.__repr__.__self__,)
        if kind is Tensor or id(value) in self._set_up.objects.names:
            return super().reducer_override(value)
        if isinstance(value, Optimizer) and kind.__getstate__ is Optimizer.__getstate__:
            return self._reduce_optimizer(value)
        is_data = isinstance(value, (Tensor, *DATA)) and kind is not types.FunctionType
        if not is_data and (reference := _reference(self._set_up, "variables", value)):
            return reference
        if kind is types.FunctionType and "<" in value.__qualname__:
            return self._reduce_function(value)
        if kind is types.CellType:
            shared = _reference(self._set_up, "data", contents := value.cell_contents)
            shared = shared or _reference(self._set_up, "variables", contents)
            return _cell, (_Reduced(*shared) if shared else contents,)
        if isinstance(value, type) and value.__mro__[1:2] and _is_lightnings(value.__mro__[1]):
            return type, (value.__name__, value.__bases__, {})
        return super().reducer_override(value)

    def _reduce_other(self, value: Any) -> Any:
        module = type(value).__module__
        if isinstance(value, nn.Parameter):
            return self._left_out(value).__reduce__()
        if isinstance(value, Lost | itertools.count):
            return NotImplemented
        if isinstance(value, _LARGE_DATA) or is_iterator(value):  # whose pickle has all its items
            return super()._reduce_other(value)
        if module == "accelerate.state":  # all objects of such a class share their attributes
            return type(value), ()
        if is_of_process(value):
            raise OfProcessError(f"a {type(value).__name__} cannot be saved")
        return NotImplemented

    def _reduce_optimizer(self, optimizer: Optimizer) -> Any:
        """Its own pickle has only the attributes that all optimizers have."""
        attributes = {k: v for k, v in vars(optimizer).items() if k != "step"}  # a scheduler's
        made = _reference(self._set_up, "variables", optimizer)
        made = made or (object.__new__, (type(optimizer),))
        return *made, attributes, None, None, _set_up_optimizer

    def _reduce_function(self, function: types.FunctionType) -> Any:
        module = function.__globals__["__name__"]
        if module.startswith(("reknit.", "torch._dynamo.")):
            error = OfProcessError if module.startswith("reknit.") else pickle.PicklingError
            raise error(f"the function {function.__qualname__} cannot be saved")
        code = sys.version_info[:2], marshal.dumps(function.__code__)
        parts = function.__defaults__, function.__closure__, function.__kwdefaults__
        return _function, (*code, module, function.__qualname__, *parts), vars(function)


def _is_lightnings(kind: type) -> bool:
    """Lightning makes a subclass of this one for each optimizer that it wraps."""
    return kind.__name__ == "LightningOptimizer"


def _set_up_optimizer(optimizer: Optimizer, attributes: dict[str, Any]) -> None:
    vars(optimizer).update(attributes)
    if "param_groups" in attributes:
        optimizer._patch_step_function()  # which makes `step` call the hooks


def _generator(device: str, state: Tensor) -> torch.Generator:
    return torch.Generator(device).set_state(state)


def _cell(contents: object) -> types.CellType:
    return types.CellType(contents)


def _function(python: tuple[int, int], code: bytes, module: str, name: str, *parts: Any) -> Any:
    if python != sys.version_info[:2]:
        reports.fail_job(f"the checkpoint has the function {name}, for another release of Python")
    defaults, closure, keywords = parts
    values = vars(importlib.import_module(module))
    function = types.FunctionType(marshal.loads(code), values, None, defaults, closure)
    function.__qualname__, function.__kwdefaults__ = name, keywords
    return function


class PartsOf(PartSummarizer):
    """A value that has no pickle."""

    has_iterator = is_of_process = False

    def reducer_override(self, value: Any) -> Any:
        if id(value) not in self._known:
            self.has_iterator |= is_iterator(value)
            self.is_of_process |= is_of_process(value) or is_channel(value)
        return super().reducer_override(value)


class Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, set_up: SetUp, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._set_up, self._tensors = set_up, tensors

    def find_class(self, module: str, name: str) -> Any:
        given = {_from_set_up.__name__: self._find, _tensor.__name__: self._tensors.__getitem__}
        return (module == __name__ and given.get(name)) or super().find_class(module, name)

    def _find(self, kind: str, name: str) -> Any:
        known = getattr(self._set_up, kind).known
        if name not in known and kind != "data":
            reports.fail_job(f"the checkpoint refers to {name}, which this rank's set-up lacks")
        return known.get(name)
