"""Keeps the attributes that no `state_dict` has: a callback's count, a metric's sums, a loop's."""

import collections
import contextlib
import functools
import operator
import pickle
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from .._launch import reports
from ..torch.data.attributes import filled
from ..torch.state.adapters import adapter_for
from ..torch.state.variables.frames import FRAMEWORKS
from ..torch.state.variables.handles import LostHandle
from .attribute_pickles import (
    DATA,
    GENERATORS,
    DataPickler,
    ObjectPickler,
    OfProcessError,
    SetUp,
    Unpickler,
    is_scripts,
)
from .joining import OPT_OUT

COLLATOR = "collator"

_SCALARS = {bool, int, float, str, bytes, type(None)}
_LAYERS = "_modules"
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {_LAYERS}
# Their modules hold only settings, and a model has hundreds of them.
_MODEL_LIBRARIES = ("torch.", "transformers.", "peft.", "torchvision.", "timm.")
_WITH_STATE = (
    "Module",
    "Optimizer",
    "LRScheduler",
    "LRSchedulerConfig",
    "Callback",
    "TrainerCallback",
)
_MISSING = object()
_MOST_FUNCTIONS = 16
_MOST_ITEMS = 64  # a longer list or dict is taken for data
_MOST_TENSORS = 4096  # in a collection, that are restored in place

Place = tuple[str, str]  # an owner's name, and its attribute's
# A pickle for each value that is data, one pickle of all new values, the reason for each of those
# that it lacks, and the tensors that the pickles refer to by number.
Snapshot = tuple[dict[Place, bytes], bytes, dict[Place, "_Loss"], list[Tensor]]
_Loss = tuple[str, bool]  # a message, and whether a restarted rank cannot make the value again


def _items_of(value: Any) -> Collection[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


class _Owner:
    def __init__(
        self, value: Any, skipped: Collection[str], settings: Collection[str] | bool
    ) -> None:
        self.value, self._skipped, self._settings = value, skipped, settings
        self._initial = {k: v for k, v in vars(value).items() if k not in skipped}
        self._items = {
            key: [*_items_of(each)]
            for key, each in self._initial.items()
            if isinstance(each, list | dict) and (len(each) <= _MOST_ITEMS or key == _LAYERS)
        }

    def attributes(self) -> Iterator[tuple[str, Any, bool]]:
        """Those to save, each with whether it is new: it, or an item in it, is not set-up's."""
        initial, items, settings = self._initial, self._items, self._settings
        for key, value in vars(self.value).items():
            if initial.get(key, _MISSING) is not value:
                if key not in self._skipped:
                    yield key, value, True
            elif key in items and not _are_same(items[key], _items_of(value)):
                yield key, value, True
            elif settings is not True and key not in (settings or ()):
                yield key, value, False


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
        self._unsaved: set[Place] = set()  # new values that had no pickle the last time
        self._fits: Callable[[int], bool] = lambda _: True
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

    def code(self) -> dict[str, Any]:
        """The classes and functions of the objects, whose globals and closures may hold state."""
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
        return named

    def begin(self, variables: Any, fits: Callable[[int], bool]) -> None:
        """`variables` has what that `code` reaches. `fits` is as for `ObjectPickler`."""
        self._set_up.variables, self._fits = variables, fits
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
                if not is_scripts(type(item).__module__) or isinstance(item, nn.Module | Optimizer):
                    self._look_into(f"{name}[{number}]", item, depth - 1)
        elif _goes_by_state_dict(value):
            self.stateful[name] = value
            self.refer_to(name, value)
        elif (
            is_scripts(type(value).__module__)
            and not isinstance(value, DATA)
            and hasattr(value, "__dict__")
        ):
            self.keep(name, value)

    def state_dict(self) -> Snapshot:
        tensors: dict[Tensor, int] = {}
        data: dict[Place, bytes] = {}
        new: dict[Place, Any] = dict(self._optimizers)
        for name, owner in self._owners.items():
            for key, value, is_new in owner.attributes():
                if type(value) in _SCALARS:
                    data[name, key] = pickle.dumps(value)
                elif is_new or (name, key) in self._whole:
                    new[name, key] = _plain(value)
                elif id(value) not in self._names and not callable(value):
                    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                        data[name, key] = DataPickler(self._set_up, tensors).pickled(_plain(value))
        try:
            pickled, losses = self._pickled_together(new, self._unsaved & new.keys(), tensors)
        except Exception:
            pickled, losses = self._pickled_together(new, new.keys() - self._whole, tensors)
        return data, pickled, losses, [*tensors]

    def _pickled_together(
        self, new: dict[Place, Any], doubtful: set[Place], tensors: dict[Tensor, int]
    ) -> tuple[bytes, dict[Place, _Loss]]:
        """A scheduler and its optimizer, for example, must refer to each other afterwards."""
        errors: dict[Place, Exception] = {}
        for place in sorted(doubtful):
            try:
                ObjectPickler(self._set_up, {}, self._fits).pickled(new[place])
            except Exception as error:
                errors[place] = error
        self._unsaved = {*errors}
        losses = {
            place: (_describe_loss(place, error), _has_state(new[place]))
            for place, error in errors.items()
            if not isinstance(error, OfProcessError) or _has_state(new[place])
        }
        saved = {place: value for place, value in new.items() if place not in errors}
        return ObjectPickler(self._set_up, tensors, self._fits).pickled(saved), losses

    def load_state_dict(self, saved: Snapshot) -> None:
        data, pickled, losses, tensors = saved
        values = {
            at: Unpickler(each, self._set_up, tensors).load()
            for at, each in data.items()
            if at[0] in self._owners
        }
        values |= Unpickler(pickled, self._set_up, tensors).load()
        for (name, key), value in values.items():
            if name in self._owners:
                self._put(name, key, value)
        for (name, key), (loss, has_state) in losses.items():
            present = vars(self._owners[name].value).get(key) if name in self._owners else None
            if has_state:
                reports.fail_job(loss)
            # Where set-up has left nothing, the script will make it again when it needs it.
            if present is not None and not (isinstance(present, list | dict) and not present):
                vars(self._owners[name].value)[key] = LostHandle(loss)

    def _put(self, name: str, key: str, value: Any) -> None:
        owner = self._owners[name].value
        if key == _LAYERS and any(map(self._has_new_weights, filter(None, value.values()))):
            reports.fail_job(_describe_loss((name, key), "DDP does not know its weights"))
        if (name, key) in self._whole:
            vars(owner)[key] = value
        elif id(current := vars(owner).get(key)) in self.in_data:
            vars(owner)[key] = filled(current, value)
        else:
            put(owner, key, value)

    def _has_new_weights(self, layer: nn.Module) -> bool:
        return any(id(each) not in self._set_up.variables.names for each in layer.parameters())


def _goes_by_state_dict(value: Any) -> bool:
    """A framework's loops have one too, and its wrappers of optimizers."""
    module = type(value).__module__
    if isinstance(value, Optimizer):
        return "param_groups" in vars(value)
    is_other = module.partition(".")[0] not in FRAMEWORKS or isinstance(
        value, LRScheduler | torch.GradScaler
    )
    return is_other and not is_scripts(module) and hasattr(type(value), "load_state_dict")


def _has_state(value: Any) -> bool:
    """Whether it, or an item in it, is a model, an optimizer, a scheduler or a callback."""
    kinds = {base for each in (value, *_items_of(value)) for base in type(each).__mro__}
    return any(kind.__name__ in _WITH_STATE for kind in kinds)


def _plain(value: Any) -> Any:
    """A defaultdict's factory is often a lambda."""
    return dict(value) if isinstance(value, collections.defaultdict) else value


def _describe_loss(place: Place, cause: object) -> str:
    name = f"a layer of {place[0]}" if place[1] == _LAYERS else ".".join(filter(None, place))
    return (
        f"a restarted rank would lack {name}, which the script has set during training ({cause}): "
        f"make it before, and switch to it with an attribute, or set {OPT_OUT}=1"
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
