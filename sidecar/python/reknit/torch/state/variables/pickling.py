"""Pickles the values of variables, apart from what a restarted rank has or makes by itself."""

import functools
import io
import pickle
from collections import defaultdict, deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ...._core.pickling import Unpickler
from ..data_sets.lasting import is_stock
from ..data_sets.replaced import Replaced, outline_of
from . import handles, input_files
from .fingerprints import COLLECTIONS, SCALARS, hides_class
from .hooks import Hooks, RestoredHandle
from .iterators import Iterators, Lost, is_iterator
from .made_functions import MadeFunction, Variable, can_be_made, has_name
from .reachable import Watch
from .tensors import Contents
from .watched import DATA

# A pickle, and the tensors and arrays that it leaves to the checkpoint's codec.
Pickled = tuple[bytes, list[Any]]

_LONG = 64  # items, from which a call of Python's for each one is too slow


def _left_out(*_: object) -> None:
    """Stands for what is no training state, such as a file. A defaultdict wants it callable."""


def _method(function: Any, owner: object) -> MethodType:
    return MethodType(function, owner)


def _is_patch(method: MethodType) -> bool:
    """Python's own pickle goes by its name, which would then lead a restarted rank to another."""
    name, owner = getattr(method, "__name__", ""), method.__self__
    is_replaced = not isinstance(owner, type) and name in getattr(owner, "__dict__", ())
    return (
        is_replaced or getattr(getattr(owner, name, None), "__func__", None) is not method.__func__
    )


def _set_attributes(owner: object, values: dict[str, Any]) -> None:
    vars(owner).update(values)


class _DataPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        raise pickle.PicklingError  # it is not called for numbers, strings and plain collections


class Kinds:
    """What the first object of each of a library's classes has shown."""

    def __init__(self) -> None:
        self.picklable: dict[type, bool] = {}
        self.losses: dict[type, str] = {}


class Pickler(pickle.Pickler):
    def __init__(self, watch: Watch, iterators: Iterators, kinds: Kinds) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, pickle.HIGHEST_PROTOCOL)
        self._watch, self._iterators, self._kinds = watch, iterators, kinds
        self._outside: list[Any] = []
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._variables: dict[int, Variable] = {}  # of closures, by their cells
        self.is_whole = True

    def pickled(self, value: object) -> Pickled:
        self.dump(value)
        return self._stream.getvalue(), self._outside

    def met(self) -> dict[int, object]:
        return {identity: value for identity, (value, _) in self._seen.items()}

    def persistent_id(self, value: Any) -> Any:
        if issubclass(type(value), SCALARS) or type(value) is tuple:
            return None
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self._describe(value)
        return self._seen[id(value)][1]

    def reducer_override(self, value: Any) -> Any:
        """Loading asks an empty object for `__setstate__`, at which a `__getattr__` may raise."""
        kind = type(value)
        if kind is MethodType and _is_patch(value):
            return _method, (value.__func__, value.__self__)
        if not hasattr(kind, "__getattr__") or hasattr(kind, "__setstate__"):
            return NotImplemented
        parts = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        has_attributes = len(parts) > 2 and type(parts[2]) is dict
        return (*(*parts, None, None)[:5], _set_attributes) if has_attributes else parts

    def _describe(self, value: Any) -> Any:
        if type(value) is Contents:
            return self._put_outside("outside", value.tensor)
        if type(value) in (MadeFunction, Variable):
            return None
        if name := self._watch.names.get(id(value)):
            return "known", name
        if issubclass(type(value), RemovableHandle):
            return "hook's handle", value.id
        if hides_class(value):
            return ("left out",)
        if isinstance(value, Tensor) or (type(value) is np.ndarray and not value.dtype.hasobject):
            return self._put_outside("outside", value)
        if type(value) in (list, dict, set) and len(value) > _LONG:
            return self._describe_long(value)
        if isinstance(value, type):
            is_local = "<locals>" in value.__qualname__
            return ("class", value.__module__, value.__qualname__) if is_local else None
        if isinstance(value, input_files.LostFile):
            self.is_whole = False
            return "file", len(self._seen), value.name, value.position, None
        if isinstance(value, handles.LostHandle):
            self.is_whole = False
            return "handle", value._loss
        if self._watch.data.lasting.can_be_saved(value) or self._is_state(value):
            return None
        self.is_whole = False
        if isinstance(value, DATA):
            return "replaced", *outline_of(value, self._watch.names)
        if input_files.is_input(value):
            return "file", len(self._seen), *input_files.describe(value)
        if isinstance(value, FunctionType) and can_be_made(value, self._watch.script):
            if handles.is_stateless(value):
                return ("left out",)
            return "function", MadeFunction.of(value, self._watch.script, self._variables)
        if is_iterator(value):
            name = self._iterators.name_if_lost(value)
            return ("lost", name) if name else ("left out",)
        if loss := self._loss_of(value):
            return "handle", loss
        is_awaited = self._watch.is_own_loop and handles.is_background_work(value)
        return ("finished",) if is_awaited else ("left out",)

    def _loss_of(self, value: object) -> str:
        kind, losses = type(value), self._kinds.losses
        if self._kinds.picklable.get(kind, True) or handles.is_stateless(value):
            return ""
        if kind not in losses:
            losses[kind] = self._watch.loss_of(value)
        return losses[kind]

    def _put_outside(self, kind: str, value: object) -> tuple[str, int]:
        self._outside.append(value)
        return kind, len(self._outside) - 1

    def _describe_long(self, items: Any) -> Any:
        """A history of losses grows for as long as the job runs."""
        kinds = set(map(type, items)) if type(items) is list else set()
        if len(kinds) == 1 and isinstance(items[0], np.number):
            return self._put_outside("numbers", np.array(items))
        numbers = kinds == {Tensor} and items[0].ndim == 0
        if numbers and len({(t.shape, t.dtype, t.device) for t in items}) == 1:
            with torch.no_grad():
                return self._put_outside("stacked", torch.stack(items))
        stream = io.BytesIO()
        try:
            _DataPickler(stream, pickle.HIGHEST_PROTOCOL).dump(items)
        except pickle.PicklingError:
            return None
        return self._put_outside("data", stream.getvalue())

    def _is_state(self, value: Any) -> bool:
        kind = type(value)
        if isinstance(value, FunctionType):
            return has_name(value)
        if isinstance(value, (*DATA, ModuleType)) or kind.__module__.startswith("reknit."):
            return False
        if isinstance(value, (*COLLECTIONS, nn.Module, Optimizer, MethodType, functools.partial)):
            return True
        if self._watch.is_open(value):
            return True
        if is_iterator(value):
            return False
        picklable = self._kinds.picklable
        if kind not in picklable:
            try:
                picklable[kind] = bool(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
            except Exception:
                picklable[kind] = False
        return picklable[kind]


class _Unpickler(Unpickler):
    def __init__(self, pickled: Pickled, watch: Watch) -> None:
        super().__init__(io.BytesIO(pickled[0]))
        self._outside, self._watch = pickled[1], watch
        self._made: dict[int | str, Any] = {}

    def persistent_load(self, description: Any) -> Any:
        kind, *details = description
        if kind == "known":
            return self._watch.known.get(details[0], _left_out)
        if kind == "class":
            named = (c for c in _subclasses(object) if [c.__module__, c.__qualname__] == details)
            return next(named)
        if kind == "left out":
            return _left_out
        if kind == "finished":
            return handles.Finished()
        if kind == "replaced":
            return Replaced(*details)
        if kind == "function":
            return details[0]
        if kind == "hook's handle":
            watchers = [each for each in self._watch.watched.values() if isinstance(each, Hooks)]
            return RestoredHandle(details[0], watchers)
        if kind == "lost":
            return Lost(details[0])
        if kind == "handle":
            return handles.LostHandle(details[0])
        if kind == "file":
            if (key := f"file {details[0]}") not in self._made:
                self._made[key] = input_files.reopen(*details[1:])
            return self._made[key]
        value = self._outside[details[0]]
        if kind == "outside":
            return value
        if details[0] not in self._made:
            items = pickle.loads(value) if kind == "data" else [*value]
            self._made[details[0]] = [k.clone() for k in items] if kind == "stacked" else items
        return self._made[details[0]]


def _subclasses(kind: type) -> Iterator[type]:
    """The newest first, as a function that is called again makes its classes again."""
    children: list[type] = type.__subclasses__(kind)
    for each in reversed(children):
        yield each
        yield from _subclasses(each)


def unpickle(pickled: Pickled, watch: Watch) -> Any:
    return _Unpickler(pickled, watch).load()


class Settler:
    """Fills the gaps in a saved value from the value that the variable has now."""

    def __init__(
        self, watch: Watch, *, is_newcomer: bool, is_resized: bool, before_epoch: bool
    ) -> None:
        self._watch, self._is_newcomer, self._before_epoch = watch, is_newcomer, before_epoch
        self._has_own_share = not (is_newcomer or is_resized)  # of the data
        self._seen: dict[int, object] = {}
        self._results: dict[int, tuple[Any, Any]] = {}  # so that two names share one again

    def __call__(self, saved: Any, present: Any) -> Any:
        if id(saved) in self._results:
            return self._results[id(saved)][1]
        if saved is _left_out:
            return present
        if isinstance(saved, handles.Finished):
            return saved if present is None else present
        present = None if hides_class(present) else present
        if is_stock(saved) and id(saved) not in self._watch.names:
            if self._has_own_share:
                first_copy = None if self._before_epoch else present
                settled = self._watch.data.lasting.settled(saved, first_copy, self)
                self._results[id(saved)] = saved, settled
                return settled
            saved = Replaced(*outline_of(saved, self._watch.names))
        if isinstance(saved, Replaced):
            if not (isinstance(present, DATA) and (name := self._watch.names.get(id(present)))):
                return present
            self._watch.data.replaced.add(id(present))
            # Inside an epoch, what its first lines make of set-up's is compared instead.
            is_compared = self._before_epoch or not self._watch.is_own_loop
            return present if is_compared else saved.in_place_of(present, name)
        if isinstance(saved, MadeFunction):
            is_new = id(present) not in self._watch.names
            return saved.settled(present, self, self._watch.script, is_new=is_new)
        if isinstance(saved, handles.LostHandle):
            is_fresh = handles.is_stateless(present) or (self._is_newcomer and present is not None)
            return present if is_fresh else saved
        if isinstance(saved, SCALARS) or id(saved) in self._watch.names or id(saved) in self._seen:
            return saved
        if isinstance(saved, input_files.LostFile) or input_files.is_input(saved):
            self._results[id(saved)] = saved, input_files.prefer_open(saved, present)
            return self._results[id(saved)][1]
        if type(saved) is MethodType:
            function, owner = (getattr(present, key, None) for key in ("__func__", "__self__"))
            function, owner = self(saved.__func__, function), self(saved.__self__, owner)
            return present if function is None or owner is None else _method(function, owner)
        if type(saved) is functools.partial:
            parts = [
                [k.func, k.args, k.keywords] if type(k) is functools.partial else None
                for k in (saved, present)
            ]
            function, arguments, keywords = self(*parts)
            if function is None:
                return present
            vars(made := functools.partial(function, *arguments, **keywords)).update(vars(saved))
            return made
        self._seen[id(saved)] = saved
        if isinstance(saved, dict):
            self._settle_dict(saved, present if isinstance(present, dict) else {})
        elif type(saved) in (list, tuple, deque):
            others = dict(enumerate(present)) if isinstance(present, list | tuple | deque) else {}
            items = [self(item, others.get(number)) for number, item in enumerate(saved)]
            if type(saved) is tuple:
                return tuple(items)
            saved.clear()
            saved.extend(items)
        elif not isinstance(saved, type) and self._watch.is_open(saved):
            self(vars(saved), vars(present) if type(present) is type(saved) else None)
        return saved

    def _settle_dict(self, saved: dict[Any, Any], present: dict[Any, Any]) -> None:
        if isinstance(saved, defaultdict):
            factory = getattr(present, "default_factory", None)
            saved.default_factory = self(saved.default_factory, factory)
        for key, value in list(saved.items()):
            if isinstance(value, handles.Finished):  # the loop may start it again if it is missing
                value = _left_out
            if (value is _left_out or isinstance(value, Replaced)) and key not in present:
                del saved[key]
            elif (settled := self(value, present.get(key))) is not value:
                saved[key] = settled
