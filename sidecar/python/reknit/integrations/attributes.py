"""Keeps the attributes that no `state_dict` has: a callback's count, a metric's sums, a loop's."""

import collections
import dataclasses
import enum
import functools
import io
import pathlib
import pickle
import random
import sys
import sysconfig
import types
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from ..torch.data.attributes import filled
from ..torch.state.adapters import adapter_for
from ..torch.state.variables.frames import FRAMEWORKS

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
COLLATOR = "collator"

_SCALARS = {bool, int, float, str, bytes, type(None)}
_DATA = (
    *GENERATORS,
    *(np.ndarray, np.generic, np.dtype, np.random.BitGenerator, np.random.SeedSequence),
    *(dict, list, tuple, set, collections.deque, range, enum.Enum, pathlib.PurePath, torch.dtype),
    *(type, types.FunctionType, types.BuiltinFunctionType),  # as the others' constructors
)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
# Their modules hold only settings, and a model has hundreds of them.
_MODEL_LIBRARIES = ("torch.", "transformers.", "peft.", "torchvision.", "timm.")
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", sysconfig.get_path("stdlib"))
_MISSING = object()
_MOST_FUNCTIONS = 16

# Pickles by owner and attribute, and the tensors that they refer to by number.
Snapshot = tuple[dict[str, dict[str, bytes]], list[Tensor]]


@functools.cache
def is_scripts(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None)
    in_library = not path or any(folder in path for folder in _LIBRARY_FOLDERS)
    return module == "__main__" or not (in_library or module.partition(".")[0] in FRAMEWORKS)


@dataclasses.dataclass
class _Owner:
    value: Any
    skipped: Collection[str]
    whole: Collection[str]
    initial: dict[str, Any] | None

    def items(self) -> Iterator[tuple[str, Any]]:
        initial = self.initial or {}
        for key, value in vars(self.value).items():
            if initial.get(key, _MISSING) is not value and key not in self.skipped:
                yield key, value


class Attributes:
    """It keeps what is made of numbers, text, tensors, generators and containers of those."""

    def __init__(self) -> None:
        self._owners: dict[str, _Owner] = {}
        self._referred: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self.in_data: set[int] = set()  # the ids of the values that a data set has too
        self.stateful: dict[str, Any] = {}  # models and the like that were met, for State to keep

    def refer_to(self, name: str, value: object) -> None:
        """Every process has its own `value`, which a kept attribute may point to."""
        self._referred[name], self._names[id(value)] = value, name

    def keep(
        self,
        name: str,
        owner: object,
        *,
        skipped: Collection[str] = (),
        whole: Collection[str] = (),
        settings: bool = False,
    ) -> None:
        """Those in `whole` are kept whatever they hold. Of `settings`, only those assigned to."""
        if id(owner) in self._names:
            return
        self.refer_to(name, owner)
        kept = _Owner(owner, skipped, whole, dict(vars(owner)) if settings else None)
        self._owners[name] = kept
        for key, value in kept.items():
            self._look_into(f"{name}.{key}", value)

    def keep_model(self, name: str, model: nn.Module, skipped: Collection[str] = ()) -> None:
        if id(model) in self._names:
            return
        self.stateful[name] = model
        parts = [
            item for item in model.named_modules(prefix=name) if id(item[1]) not in self._names
        ]
        for path, part in parts:
            self.refer_to(path, part)
        for path, part in parts:
            del self._names[id(part)]
            settings = type(part).__module__.startswith(_MODEL_LIBRARIES)
            self.keep(path, part, skipped={*_OF_EVERY_MODULE, *skipped}, settings=settings)

    def other_than_modules(self) -> dict[str, Any]:
        return {k: v for k, v in self._referred.items() if not isinstance(v, nn.Module)}

    def code(self) -> dict[str, Any]:
        """The classes and functions of the objects, whose globals and closures may hold state."""
        found: dict[Any, str] = {}
        for name, value in self._referred.items():
            if name == COLLATOR:  # which runs ahead of the steps, and again after a restart
                continue
            found.setdefault(type(value), f"the class of {name}")
            for key, part in getattr(value, "__dict__", {}).items():
                for function in _functions_in(part) if id(part) not in self._names else ():
                    found.setdefault(function, f"{name}.{key}")
        named: dict[str, Any] = {}
        for each, name in found.items():
            named[name + "'" * sum(other.startswith(name) for other in named)] = each
        return named

    def _look_into(self, name: str, value: object) -> None:
        if id(value) in self._names or isinstance(value, Dataset | DataLoader):
            return
        if isinstance(value, nn.Module):
            self.keep_model(name, value)
        elif is_scripts(type(value).__module__) and hasattr(value, "__dict__"):
            if isinstance(value, Optimizer):
                self.stateful[name] = value
            elif not isinstance(value, _DATA):
                self.keep(name, value)

    def state_dict(self) -> Snapshot:
        tensors: dict[Tensor, int] = {}
        kept: dict[str, dict[str, bytes]] = {}
        for name, owner in self._owners.items():
            for key, value in owner.items():
                if (data := self._pickled(key, value, key in owner.whole, tensors)) is not None:
                    kept.setdefault(name, {})[key] = data
        return kept, [*tensors]

    def _pickled(
        self, key: str, value: Any, whole: bool, tensors: dict[Tensor, int]
    ) -> bytes | None:
        if type(value) in _SCALARS:
            return pickle.dumps(value)
        if id(value) in self._names:
            return None
        if isinstance(value, nn.Module):
            warnings.warn(
                f"the module {key!r} was made after training began, so a restarted rank would "
                "lack it: make it in __init__",
                stacklevel=1,
            )
        if callable(value):
            return None
        stream, known = io.BytesIO(), len(tensors)
        try:
            # Its factory is often a lambda.
            plain = dict(value) if isinstance(value, collections.defaultdict) else value
            _Pickler(stream, self._names, tensors, whole).dump(plain)
        except (pickle.PicklingError, AttributeError, TypeError):
            if whole:
                raise
            while len(tensors) > known:
                tensors.popitem()
            return None
        return stream.getvalue()

    def load_state_dict(self, saved: Snapshot) -> None:
        kept, tensors = saved
        for name, values in kept.items():
            if name not in self._owners:
                continue
            owner = self._owners[name]
            for key, data in values.items():
                value = _Unpickler(data, self._referred, tensors).load()
                if key in owner.whole:
                    vars(owner.value)[key] = value
                elif id(current := vars(owner.value).get(key)) in self.in_data:
                    vars(owner.value)[key] = filled(current, value)
                else:
                    put(owner.value, key, value)


def _functions_in(value: Any) -> Iterator[types.FunctionType]:
    """A scheduler has a list of them."""
    for each in value[:_MOST_FUNCTIONS] if type(value) in (list, tuple) else [value]:
        function = each.func if isinstance(each, functools.partial) else each
        if isinstance(function, types.FunctionType) and is_scripts(function.__module__):
            yield function


def put(owner: object, key: str, value: Any) -> None:
    """In place where it can be, as others may refer to a list or a generator."""
    current = vars(owner).get(key)
    alike = type(current) is type(value) or all(isinstance(v, dict) for v in (current, value))
    if alike and isinstance(value, (list, dict, set, *GENERATORS)):
        adapter = adapter_for(current)
        assert adapter
        adapter.put(current, adapter.take(value))
    else:
        vars(owner)[key] = value


def _shared(key: str | int) -> Any:
    """Stands in a pickle for a tensor or an object that `_Unpickler` is given."""
    raise NotImplementedError


class _Pickler(pickle.Pickler):
    """`reducer_override` is not asked about built-in values, so long lists of them are quick."""

    def __init__(
        self, stream: io.BytesIO, names: dict[int, str], tensors: dict[Tensor, int], whole: bool
    ) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._names, self._tensors, self._whole = names, tensors, whole

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._names:
            return _shared, (self._names[id(value)],)
        if isinstance(value, nn.Parameter | np.memmap | Dataset | DataLoader):
            raise pickle.PicklingError(f"a {type(value).__name__} is not kept as an attribute")
        if isinstance(value, Tensor):
            return _shared, (self._tensors.setdefault(value, len(self._tensors)),)
        if isinstance(value, torch.Generator):
            state, setter = value.get_state(), torch.Generator.set_state
            return torch.Generator, (str(value.device),), state, None, None, setter
        is_data = isinstance(value, _DATA) or dataclasses.is_dataclass(value)
        if self._whole or is_data or is_scripts(type(value).__module__):
            return NotImplemented
        raise pickle.PicklingError(f"a {type(value).__name__} is not kept as an attribute")


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, referred: dict[str, Any], tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._referred, self._tensors = referred, tensors

    def find_class(self, module: str, name: str) -> Any:
        if name == _shared.__name__ and module == __name__:
            return lambda key: self._referred[key] if isinstance(key, str) else self._tensors[key]
        return super().find_class(module, name)
