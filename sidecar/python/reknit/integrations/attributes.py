"""Keeps the attributes that no `state_dict` has: a callback's count, a metric's sums, a loop's."""

import collections
import dataclasses
import enum
import functools
import inspect
import math
import operator
import pickle
import re
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from .._launch import reports
from ..torch.data.attributes import filled
from ..torch.state.adapters import adapter_for
from ..torch.state.variables.fingerprints import COLLECTIONS
from ..torch.state.variables.frames import FRAMEWORKS
from ..torch.state.variables.items import is_writable_array
from ..torch.state.variables.iterators import Iterators, is_iterator
from ..torch.state.variables.library_attributes import counters_of, is_frameworks, is_harmless
from ..torch.state.variables.watched import DATA_BYTES
from .attribute_pickles import (
    DATA,
    GENERATORS,
    DataPickler,
    Lost,
    ObjectPickler,
    OfProcessError,
    PartsOf,
    SetUp,
    Unpickler,
    is_of_process,
    is_scripts,
)
from .joining import OPT_OUT

COLLATOR = "collator"

_SCALARS = {bool, int, float, str, bytes, type(None)}
_LAYERS = "_modules"
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {_LAYERS}
# Their modules hold only settings, and a model has hundreds of them.
_MODEL_LIBRARIES = ("torch.", "transformers.", "peft.", "torchvision.", "timm.")
_WITH_STATE = ("LRSchedulerConfig", "TrainerCallback")  # though they have no state_dict
_MISSING = object()
_MOST_FUNCTIONS = 16
_MOST_ITEMS = 64  # a longer list or dict is taken for data
_MOST_TENSORS = 4096  # in a collection, that are restored in place


class _Fails(enum.Enum):
    """When a restarted rank fails the job for a new value that could not be saved."""

    AT_ONCE = enum.auto()
    AT_USE = enum.auto()
    IF_STALE = enum.auto()  # at its use, unless set-up left none, so that the script makes it again
    NEVER = enum.auto()


Place = tuple[str, str]  # an owner's name, and its attribute's
# A pickle for each value from set-up, or None if it was deleted; one pickle of all new values;
# those that it lacks; and the tensors that the pickles refer to by number.
Snapshot = tuple[dict[Place, bytes | None], bytes, dict[Place, tuple[_Fails, str]], list[Tensor]]


def _items_of(value: Any) -> Collection[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


class _Owner:
    def __init__(
        self, value: Any, skipped: Collection[str], settings: Collection[str] | bool
    ) -> None:
        self.value, self._skipped, self.settings = value, skipped, settings
        self._initial = {k: v for k, v in vars(value).items() if k not in skipped}
        self._items = {
            key: [*_items_of(each)]
            for key, each in self._initial.items()
            if isinstance(each, list | dict) and (len(each) <= _MOST_ITEMS or key == _LAYERS)
        }

    def attributes(self) -> Iterator[tuple[str, Any, bool]]:
        """Those to save, each with whether it is new: it, or an item in it, is not set-up's."""
        initial, items, settings = self._initial, self._items, self.settings
        for key, value in vars(self.value).items():
            if initial.get(key, _MISSING) is not value:
                if key not in self._skipped:
                    yield key, value, True
            elif key in items and not _are_same(items[key], _items_of(value)):
                yield key, value, True
            elif settings is not True and key not in (settings or ()):
                yield key, value, False
        if not initial.keys() <= vars(self.value).keys():
            yield from ((key, _MISSING, True) for key in initial if key not in vars(self.value))


def _are_same(first: Collection[Any], second: Collection[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Attributes:
    """Of what set-up has made it keeps the data. What the script assigns later it keeps whole."""

    def __init__(self) -> None:
        self._owners: dict[str, _Owner] = {}
        self._set_up = SetUp()
        self._names = self._set_up.objects.names
        self._whole: set[Place] = set()
        self._optimizers: dict[Place, Optimizer] = {}  # that only the script's variables hold
        self._errors: dict[Place, Exception] = {}  # of the new values with no pickle, last time
        self._first_parts: dict[Place, tuple[object, object]] = {}  # each of those, and its summary
        self._of_libraries: dict[str, object] = {}  # objects from set-up, for State to watch
        self._mixed: set[Place] = set()  # collections from set-up, likewise
        self._of_process: dict[str, object] = {}  # from set-up
        self._room = 0
        self._iterators: dict[str, object] = {}  # from set-up
        self._moved: set[str] = set()  # those that have been read since, and so count as new
        self._positions = Iterators((), self._names)
        self.in_data: set[int] = set()  # the ids of the values that a data set has too
        self.stateful: dict[str, Any] = {}  # models and the like that were met, for State to keep

    def refer_to(self, name: str, value: object) -> None:
        """Every process has its own `value`, which a kept attribute may point to."""
        self._set_up.objects.add(name, value)

    def keep(
        self,
        name: str,
        owner: object,
        *,
        skipped: Collection[str] = (),
        whole: Collection[str] = (),
        settings: Collection[str] | bool = False,
    ) -> None:
        """Those in `whole` are kept whatever they hold. `settings`, which may be all of them, are
        kept only once they have changed, so that a new job may have others.
        """
        if id(owner) in self._names:
            return
        self.refer_to(name, owner)
        self._owners[name] = kept = _Owner(owner, skipped, settings)
        self._whole.update((name, key) for key in whole)
        for key, value, _ in kept.attributes():
            if key not in whole:
                self._look_into(f"{name}.{key}", value)
        for key, value in vars(owner).items():
            for number, each in enumerate(_items_of(value) if key == "peft_config" else [value]):
                if key not in skipped and _is_configuration(each):
                    self.keep(f"{name}.{key}[{number}]", each, settings=True)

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
            settings = type(part).__module__.startswith(_MODEL_LIBRARIES) or [_LAYERS]
            self.keep(
                path, part, skipped={*_OF_EVERY_MODULE, *skipped} - {_LAYERS}, settings=settings
            )

    def other_than_modules(self) -> dict[str, Any]:
        return {k: v for k, v in self._set_up.objects.known.items() if not isinstance(v, nn.Module)}

    def data_modules(self) -> dict[str, object]:
        """The script's objects whose attributes from set-up are not saved, as those may be huge."""
        owners = (
            (name, each.value) for name, each in self._owners.items() if each.settings is True
        )
        return {name: each for name, each in owners if is_scripts(type(each).__module__)}

    def code(self) -> dict[str, Any]:
        """The classes and functions of the objects, whose globals and closures may hold state,
        and what they hold that only State's watch of variables can restore.
        """
        found: dict[Any, str] = {}
        for name, value in self._set_up.objects.known.items():
            if name == COLLATOR:  # which runs ahead of the steps, and again after a restart
                continue
            found.setdefault(type(value), f"the class of {name}")
            for key, part in getattr(value, "__dict__", {}).items():
                for function in _functions_in(part) if id(part) not in self._names else ():
                    found.setdefault(function, f"{name}.{key}")
        named: dict[str, Any] = {}
        for each, name in found.items():
            named[name + "'" * sum(other.startswith(name) for other in named)] = each
        for name, owner in self._owners.items():
            for key, value, _ in owner.attributes():
                if self._is_mixed(value) and (name, key) not in self._whole:
                    self._mixed.add((name, key))
                    # The watch would refuse an iterator, for which only a recovery need fail.
                    if not any(each.startswith(f"{name}.{key}[") for each in self._iterators):
                        named[f"{name}.{key}"] = value
        return named | self._of_libraries

    def _is_mixed(self, value: Any) -> bool:
        """A collection that has more than data, such as a lambda or a device."""
        is_short = isinstance(value, COLLECTIONS) and len(value) <= _MOST_TENSORS
        return is_short and not self._is_data(_plain(value))

    def begin(self, variables: Any, room: int) -> None:
        """`variables` has what that `code` reaches. `room` is for new values other than data."""
        self._positions.moved(self._iterators)
        self._set_up.variables, self._room = variables, room
        for name, value in self._of_process.items():
            variables.know(name, value)
        for name, value in variables.known.items():
            if isinstance(value, Optimizer) and id(value) not in self._names:
                self._optimizers[name, ""] = value

    def _look_into(self, name: str, value: Any, depth: int = 3) -> None:
        if id(value) in self._names or isinstance(value, Dataset | DataLoader):
            return
        if isinstance(value, nn.Module):
            self.keep_model(name, value)
        elif isinstance(value, Tensor):
            if value.layout is torch.strided and not value.is_inference():
                self._set_up.data.add(name, value)
        elif isinstance(value, list | tuple | dict):
            self._set_up.data.add(name, value)
            items = _items_of(value)
            for number, item in enumerate(items if depth and len(items) <= _MOST_TENSORS else ()):
                if not (is_scripts(type(item).__module__) and self._is_data(item)):
                    self._look_into(f"{name}[{number}]", item, depth - 1)
        elif is_iterator(value) and not is_scripts(type(value).__module__):
            self._iterators[name] = value
        elif _goes_by_state_dict(value):
            self.stateful[name] = value
            self.refer_to(name, value)
        elif (
            is_scripts(type(value).__module__)
            and not isinstance(value, DATA)
            and hasattr(value, "__dict__")
        ):
            self.keep(name, value)
        elif is_of_process(value):
            self._of_process[name] = value
        elif _is_librarys(value):
            self._of_libraries[name] = value

    def _is_data(self, value: object) -> bool:
        if isinstance(value, nn.Module | Optimizer):
            return False
        try:
            DataPickler(self._set_up, {}).pickled(value)
        except Exception:
            return False
        return True

    def state_dict(self) -> Snapshot:
        tensors: dict[Tensor, int] = {}
        data: dict[Place, bytes | None] = {}
        new: dict[Place, Any] = dict(self._optimizers)
        for name in self._positions.moved(self._iterators):
            self._moved.add(re.sub(r"(\[\d+\])+$", "", name))  # or the list that holds it
        for name, owner in self._owners.items():
            for key, value, is_new in owner.attributes():
                if value is _MISSING or type(value) in _SCALARS:
                    data[name, key] = None if value is _MISSING else pickle.dumps(value)
                elif is_new or (name, key) in self._whole or f"{name}.{key}" in self._moved:
                    new[name, key] = _plain(value)
                elif not (
                    id(value) in self._names or callable(value) or (name, key) in self._mixed
                ):
                    try:
                        data[name, key] = DataPickler(self._set_up, tensors).pickled(_plain(value))
                    except (pickle.PicklingError, AttributeError, TypeError):
                        if isinstance(value, COLLECTIONS) and len(value) <= _MOST_TENSORS:
                            new[name, key] = _plain(value)  # it has gained more than data
        try:
            pickled = self._pickled_together(new, self._errors.keys(), tensors, self._room)
        except Exception:
            pickled = self._pickled_together(new, new.keys() - self._whole, tensors, math.inf)
        losses = {place: self._loss_of(place, new[place]) for place in self._errors}
        self._first_parts = {k: v for k, v in self._first_parts.items() if k in losses}
        return data, pickled, losses, [*tensors]

    def _loss_of(self, place: Place, value: Any) -> tuple[_Fails, str]:
        error, values = self._errors[place], (value, *_items_of(value))
        kinds = {base for each in values for base in type(each).__mro__}
        if any("load_state_dict" in vars(kind) or kind.__name__ in _WITH_STATE for kind in kinds):
            fails = _Fails.AT_ONCE
        elif any(map(is_iterator, values)):
            fails = _Fails.AT_USE
        elif isinstance(error, OfProcessError):
            fails = _Fails.NEVER
        else:
            fails = _Fails.AT_USE if self._has_state(place, value) else _Fails.IF_STALE
        return fails, _describe_loss(place, error)

    def _has_state(self, place: Place, value: Any) -> bool:
        """Whether one that the script makes again would differ, by the parts that have a pickle."""
        if isinstance(value, Dataset | DataLoader | dict):  # a dict may be a cache
            return False
        parts = PartsOf(value, self._names, most=DATA_BYTES)
        now, first = parts.summary(), self._first_parts.get(place)
        if not first or first[0] is not value:
            first = self._first_parts[place] = value, now
        kind: Any = type(value)
        counts = is_scripts(kind.__module__) and bool(counters_of(kind))
        return not parts.is_of_process and (parts.has_iterator or counts or now != first[1])

    def _pickled_together(
        self,
        new: dict[Place, Any],
        doubtful: Collection[Place],
        tensors: dict[Tensor, int],
        room: float,
    ) -> bytes:
        """A scheduler and its optimizer, for example, must refer to each other afterwards."""
        errors = {place: self._error_in(new[place]) for place in new if place in doubtful}
        self._errors = {place: error for place, error in errors.items() if error}
        saved = {place: value for place, value in new.items() if place not in self._errors}
        return ObjectPickler(self._set_up, tensors, room).pickled(saved)

    def _error_in(self, value: object) -> Exception | None:
        """Data is saved whatever its size."""
        try:
            ObjectPickler(self._set_up, {}, self._room).pickled(value)
        except Exception as error:
            try:
                DataPickler(self._set_up, {}).pickled(value)
            except Exception:
                return error.with_traceback(None)
        return None

    def load_state_dict(self, saved: Snapshot) -> None:
        data, pickled, losses, tensors = saved
        for (name, key), each in data.items():
            if name in self._owners and each is None:
                vars(self._owners[name].value).pop(key, None)
            elif name in self._owners and each:
                self._put(name, key, Unpickler(each, self._set_up, tensors).load(), is_new=False)
        for (name, key), value in Unpickler(pickled, self._set_up, tensors).load().items():
            if name in self._owners:
                self._put(name, key, value, is_new=True)
        for (name, key), (fails, message) in losses.items():
            values = vars(self._owners[name].value) if name in self._owners else {}
            if fails is _Fails.AT_ONCE:
                reports.fail_job(message)
            if fails is _Fails.AT_USE or (fails is _Fails.IF_STALE and _is_set(values.get(key))):
                values[key] = Lost(message)

    def _put(self, name: str, key: str, value: Any, *, is_new: bool) -> None:
        owner = self._owners[name].value
        current = vars(owner).get(key)
        may_be_shared = isinstance(current, collections.deque) or is_writable_array(current)
        if key == _LAYERS and any(map(self._has_new_weights, filter(None, value.values()))):
            reports.fail_job(_describe_loss((name, key), "DDP does not know its weights"))
        if (name, key) in self._whole:
            vars(owner)[key] = value
        elif id(current) in self.in_data or (may_be_shared and not is_new):
            vars(owner)[key] = filled(current, value)
        else:
            put(owner, key, value)

    def _has_new_weights(self, layer: nn.Module) -> bool:
        return any(id(each) not in self._set_up.variables.names for each in layer.parameters())


def _goes_by_state_dict(value: Any) -> bool:
    """A framework's loops have one too, and its wrappers of optimizers."""
    if isinstance(value, Optimizer):
        return "param_groups" in vars(value)
    module, is_torchs = type(value).__module__, isinstance(value, LRScheduler | torch.GradScaler)
    is_other = is_torchs or module.partition(".")[0] not in FRAMEWORKS
    return is_other and not is_scripts(module) and hasattr(type(value), "load_state_dict")


def _is_librarys(value: object) -> bool:
    """Whether it is a library's object that may have state, and `DataPickler` leaves out."""
    module = str(type(value).__module__)
    is_data = isinstance(value, (*DATA, *_SCALARS)) or dataclasses.is_dataclass(value)
    is_code = inspect.isroutine(value) or inspect.ismodule(value)
    is_others = is_scripts(module) or is_frameworks(value)
    return not (is_data or is_code or is_others or is_harmless(value))


def _is_configuration(value: object) -> bool:
    """One of Hugging Face's, such as a model's `config` or Trainer's label smoother."""
    kinds = [
        k for k in type(value).__mro__ if str(k.__module__).startswith(("transformers.", "peft."))
    ]
    is_settings = any(k.__name__.endswith("Config") or dataclasses.is_dataclass(k) for k in kinds)
    return is_settings and not isinstance(value, dict)


def _is_set(value: object) -> bool:
    return value is not None and not (isinstance(value, list | dict) and not value)


def _plain(value: Any) -> Any:
    """A defaultdict's factory is often a lambda."""
    return dict(value) if isinstance(value, collections.defaultdict) else value


def _describe_loss(place: Place, cause: object) -> str:
    name = f"a layer of {place[0]}" if place[1] == _LAYERS else ".".join(filter(None, place))
    return (
        f"a restarted rank would lack {name}, which the script has changed during training "
        f"({cause}): make it before, and keep what changes in numbers and tensors, or set "
        f"{OPT_OUT}=1"
    )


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
