"""Watches the objects that a loop can reach at its start, for those that it changes in place.

A restarted rank's set-up makes them all again. So one that has not changed needs no saving, however
large it is, and a new job's settings are not overwritten by a stored checkpoint.
"""

import argparse
import copy
import functools
import re
import sys
import threading
import zlib
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from multiprocessing.sharedctypes import Synchronized
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ...._core.errors import UsageError
from ...data.attributes import DataAttributes
from ...data.carried import is_carried
from ..adapters import GENERATORS, Adapter, adapter_for
from ..data_sets.among_variables import DataWatch
from . import by_pickle, handles, input_files, library_attributes
from .bytecode import attributes_of, codes_within, globals_of
from .fingerprints import COLLECTIONS, SCALARS
from .frames import Script
from .iterators import is_iterator, shows_position
from .uses import Uses
from .watched import (
    ABSENT,
    DATA_BYTES,
    ByAdapter,
    Cell,
    Items,
    Members,
    Names,
    Position,
    TensorAttributes,
    Tensors,
    Watched,
    held_by,
    holds_objects,
    is_writable_array,
)

_MOST_ENTERED = 128  # a longer collection is taken for data, and watched as a whole
_MOST_TENSORS = 4096  # in a collection, that are saved one by one
_LONGEST_NAME = 200
_FRAMEWORKS_HOOK = re.compile("^on_|^log|step|loss|metric|eval")  # what it calls as it trains
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOKS_OF_TENSORS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))

_Parts = Iterable[tuple[str, Any]]


class Watch:
    def __init__(
        self, script: Script, objects: Mapping[str, object], *, is_own_loop: bool = False
    ) -> None:
        """State restores `objects` itself. A framework's loop also restores its models' attributes,
        and its data's generators.
        """
        self._script, self.is_own_loop = script, is_own_loop
        self.watched: dict[str, Watched] = {}
        self.iterators: dict[str, object] = {}
        self.known: dict[str, Any] = {}  # all that a restarted rank has too, by name
        self.names: dict[int, str] = {}
        self._globals: dict[int, Names] = {}
        self._pending: deque[tuple[str, Any]] = deque()
        self._storages: set[int] = set()
        self._states_tensors: dict[str, Tensor] = {}
        self._copies_on_write: dict[str, np.memmap] = {}
        self._modules: list[ModuleType] = []  # the script's own, that its code refers to
        self.attribute_names: set[str] = set()  # that its code uses, on whichever object
        self._codes: set[CodeType] = set()
        self.loops: list[tuple[CodeType, int]] = []  # the script's frames, and their lines
        self._functions: set[FunctionType] = set()  # the script's
        self._labels: defaultdict[int, set[str]] = defaultdict(set)  # how its code names an object
        self._numbers: dict[str, int] = {}  # any of which may be a file descriptor
        self._opaque: dict[str, object] = {}
        # Data sets, samplers and libraries' layers, until `explore_owners` has come to them.
        self.owners: dict[str, Any] = {}
        self.data = DataWatch(self)
        self.know("sys.stdout", sys.stdout)
        self.know("sys.stderr", sys.stderr)
        for name, value in objects.items():
            self._know_states(f"State's {name}", value)
        for name, value in objects.items() if is_own_loop else ():
            if isinstance(value, DataLoader):  # whose `state_dict` has only its position
                self.add(f"State's {name}.dataset", value.dataset)

    def add(self, name: str, value: object) -> None:
        self._pending.append((name, value))

    def add_code(self, code: CodeType) -> None:
        """For what it reaches through a module, as in `utils.count += 1`."""
        self._codes.update(codes_within(code))
        names = attributes_of(code) - self.attribute_names
        self.attribute_names |= names
        for module in self._modules:
            self.add_globals(vars(module), names & vars(module).keys())

    def add_globals(self, values: dict[str, Any], names: Iterable[str]) -> None:
        module = values.get("__name__")
        if id(values) not in self._globals:
            key = f"globals of {module}"
            while key in self.watched:  # attrs gives the methods that it makes a copy
                key += "'"
            self.watched[key] = self._globals[id(values)] = Names(values, set())
        watched = self._globals[id(values)]
        for name in sorted(set(names).difference(watched.names or ())):
            watched.add(name)
            path = name if module == "__main__" else f"{module}.{name}"
            self._pending.append((path, values.get(name)))

    def explore(self) -> None:
        self.explore_added()
        self._watch_attributes_of_tensors()
        for name, array in self._copies_on_write.items():  # most only stand in for a read-only one
            if self.uses.may_write(self._labels[id(array)]):
                self.watched[name] = ByAdapter(array, Adapter(np.array, np.copyto))
        for name, value in self.known.items():  # as a column of lists of tokens is
            if isinstance(value, np.ndarray) and isinstance(self.watched.get(name), Items):
                self._note_if_costly(self.watched[name], self._labels[id(value)], is_variable=True)
        opaque = set(self._opaque)
        self.explore_owners()
        if not self.is_own_loop:
            return
        for name, value in self._opaque.items():
            self._watch_opaque(name, value, is_variable=name in opaque)
        self._watch_process()

    def explore_hooks(self, data: Iterable[DataAttributes]) -> None:
        """For a framework's loop, which keeps the attributes of `data` itself."""
        self.data.adopt(data)
        owners = [*self.known.items()]
        self.explore_added()
        holders = [each.holder for each in self.data.attributes.values()]
        kinds = {base for each in holders for base in type(each).__mro__}
        loading = {id(member) for kind in kinds for member in vars(kind).values()}
        self._functions = {each for each in self._functions if id(each) not in loading}
        hooks = (each for each in self._functions if _FRAMEWORKS_HOOK.search(each.__name__))
        self.loops = [(each.__code__, 0) for each in hooks]
        self.attribute_names &= self.uses.named
        held = {id(value) for each in holders for value in vars(each).values()}
        for name, owner in owners:  # as a data module holds an array under another name
            values = getattr(owner, "__dict__", {})
            for key in sorted(key for key in values if f".{key}" in self.uses.written):
                if id(values[key]) in held:
                    self.add(f"{name}.{key}", values[key])
        self.explore_added()
        self.explore_owners()

    def forget(self, name: str) -> None:
        """What is watched under that name."""
        for each in (self.watched, self._opaque, self.iterators):
            each.pop(name, None)

    def _watch_attributes_of_tensors(self) -> None:
        """State keeps the gradients of its own tensors. A frozen teacher's only pile up."""
        families = [each for each in self.watched.values() if isinstance(each, Tensors)]
        others = {name: t for each in families for name, t in each.tensors.items()}
        models = (each for each in self.known.values() if isinstance(each, nn.Module))
        layers = (k for each in models for k in each.modules() if not getattr(k, "training", False))
        frozen = {id(each) for layer in layers for each in layer.parameters(recurse=False)}
        teachers = {name: others.pop(name) for name in [*others] if id(others[name]) in frozen}
        for owner, tensors, named in (
            ("State's tensors", self._states_tensors, self.attribute_names - {"grad"}),
            ("frozen tensors", teachers, self.attribute_names - {"grad"}),
            ("other tensors", others, self.attribute_names),
        ):
            attributes = TensorAttributes(tensors, named)
            self.watched[f"attributes of {owner}"] = Names(attributes)
            self._pending += attributes.items()
        self.explore_added()

    def explore_owners(self) -> None:
        """Watches those of their attributes that the script's code names."""
        variables, functions = set(self.watched), len(self._functions)
        while self.owners:
            name = next(iter(self.owners))
            self._watch_named_attributes(name, self.owners.pop(name))
            self.explore_added()
        if len(self._functions) > functions:
            vars(self).pop("uses", None)
        for name in self.watched.keys() - variables:
            self._note_if_costly(self.watched[name], {_label_of(name)}, is_variable=False)

    def _watch_opaque(self, name: str, value: object, *, is_variable: bool) -> None:
        """A handle that only a data set or a library's layer has is its reader, or its kernel."""
        labels = self._labels[id(value)]
        watched: Watched | None = None
        has_whole_pickle = not (handles.is_channel(value) or is_iterator(value))
        if has_whole_pickle and (opaque := by_pickle.Opaque(name, value, self.names)).initial:
            watched = opaque
        elif is_variable and not labels.isdisjoint(self.uses.named):
            handle = handles.Handle(name, value, self.names)
            watched = handle if handle.matters(labels, self.uses) else None
        if watched:
            self.watched[f"pickle of {name}"] = watched
            self._note_if_costly(watched, labels, is_variable=is_variable)

    @functools.cached_property
    def uses(self) -> Uses:
        labels: defaultdict[CodeType, set[str]] = defaultdict(set)
        for function in self._functions:
            labels[function.__code__] |= {function.__name__, *self._labels[id(function)]}
        data_sets = {label for each in self.data.attributes for label in self._labels[each]}
        return Uses(self.loops, labels, data_sets)

    def generators(self) -> list[object]:
        adapted = (each for each in self.watched.values() if isinstance(each, ByAdapter))
        return [each.value for each in adapted if isinstance(each.value, GENERATORS)]

    def loss_of(self, value: object) -> str:
        """For an object that the loop has made, and that cannot be pickled."""
        return handles.loss_of(value, self.names, self.uses) if self.is_own_loop else ""

    def _note_if_costly(self, data: Watched, labels: set[str], *, is_variable: bool) -> None:
        if data.cost <= DATA_BYTES:
            data.is_costly = False
        elif is_variable or not labels <= self.data.watched_keys:
            data.is_costly = not self.uses.may_write(labels)
        else:  # a batch's variable often has the name of a data set's attribute
            attributes = {f".{each}" for each in labels}
            data.is_costly = attributes.isdisjoint(self.uses.written)
            data.is_only_loaded = attributes.isdisjoint(self.uses.named_outside_loading)

    def _named_attributes(self, owner: Any) -> set[str]:
        """Those that the script's code refers to. Its other samples and tables cost nothing."""
        kind: Any = type(owner)
        values = getattr(owner, "__dict__", {})
        if isinstance(owner, nn.Module):
            keys = (self.attribute_names & values.keys()) - _OF_EVERY_MODULE
        else:
            named = library_attributes.used_by(kind, self.attribute_names)[0]
            keys = (named & values.keys()) - library_attributes.caches_of(kind)
            methods = (vars(base).get(key) for base in kind.__mro__ for key in named)
            self._functions.update(each for each in methods if isinstance(each, FunctionType))
        arrays = {key for key in keys if isinstance(values[key], Tensor | np.ndarray)}
        if isinstance(owner, Sampler):  # whose lists are restored with its pass
            keys = {k for k in keys if isinstance(values[k], SCALARS) or not is_carried(values[k])}
        elif isinstance(owner, nn.Module) and owner._forward_pre_hooks:
            keys -= arrays  # which those compute, as for spectral_norm
        return keys

    def _watch_named_attributes(self, name: str, owner: Any) -> None:
        if isinstance(owner, DataLoader):
            keys = self.data.keys_of_loader(owner)
        else:
            keys = self.data.keys_to_watch(owner, self._named_attributes(owner))
        values = getattr(owner, "__dict__", {})
        if keys and id(owner) not in self.data.attributes:
            self.watched[f"named attributes of {name}"] = watched = Names(values, set())
            for key in keys:
                watched.add(key)
        self._pending += [(f"{name}.{key}", values[key]) for key in sorted(keys)]

    def _watch_process(self) -> None:
        codes = [each for each in self._codes if "environ" in each.co_names]
        texts = {each for code in codes for each in code.co_consts if isinstance(each, str)}
        if names := [each for each in texts if each.isidentifier()]:
            self.watched["os.environ"] = by_pickle.Environment(names)
        if any("os" in code.co_names for code in self._codes):
            read = self.uses.descriptors
            numbers = {f"descriptor {each}": int(each) for each in read if each.isdecimal()}
            numbers |= {k: v for k, v in self._numbers.items() if _label_of(k) in read}
            for name, number in numbers.items():
                if file := input_files.of_descriptor(number):
                    self.watched[f"descriptor {name}"], self.iterators[name] = Position(file), file

    def explore_added(self) -> None:
        """Breadth first, so that an object has its shortest name."""
        while self._pending:
            name, value = self._pending.popleft()
            if type(value) is int:
                self._numbers[name] = value
            if isinstance(value, SCALARS):
                continue
            self._labels[id(value)].add(_label_of(name))
            if id(value) not in self.names:
                name = self.know(name, value)
                parts = () if handles.is_stateless(value) else self._watch(name, value)
                self._pending += [(name + path, part) for path, part in parts]

    def know(self, name: str, value: object) -> str:
        if len(name) > _LONGEST_NAME:  # as along a linked list
            name = f"{name[: _LONGEST_NAME // 2]}...{zlib.crc32(ascii(name).encode()):x}"
        while name in self.known:
            name += "'"
        self.known[name] = value
        self.names.setdefault(id(value), name)
        return name

    def _know_states(self, name: str, value: object) -> None:
        self.know(name, value)
        tensors = {name: value} if isinstance(value, Tensor) else {}
        if isinstance(value, nn.Module):
            tensors = _tensors_of(name, value)
            for path, part in value.named_modules(prefix=name):
                self.know(path, part)
            for path, parameter in value.named_parameters(prefix=name):
                self.know(path, parameter)
            if self.is_own_loop:
                parts = self._watch_layers(name, value, _OF_EVERY_MODULE)
                self._pending += [(name + path, part) for path, part in parts]
        self._storages.update(map(_storage_of, tensors.values()))
        self._states_tensors |= tensors

    def _watch(self, name: str, value: Any) -> _Parts:
        """Returns the parts to go on with."""
        if isinstance(value, Tensor):
            self._watch_tensors(name, {name: value})
            return self._hooks_of("", value, _HOOKS_OF_TENSORS)
        elif isinstance(value, nn.Module):
            self._watch_tensors(name, _tensors_of(name, value))
            public = Names(vars(value), set())
            self.watched[f"attributes of {name}"] = public
            for key in [key for key in vars(value) if not key.startswith("_")]:
                public.add(key)
            parts = [(f".{key}", vars(value)[key]) for key in sorted(public.names or ())]
            for path, layer in value.named_modules(prefix=name):
                if layer._buffers and not isinstance(layer, ScriptModule):
                    self.watched[f"buffers of {path}"] = Names(layer._buffers)
            return [*parts, *self._watch_layers(name, value, _OF_EVERY_MODULE - {"training"})]
        elif isinstance(value, COLLECTIONS):
            parts = [*self._watch_collection(name, value)]
            if self._script.has_module(type(value).__module__):
                parts += [
                    (".__dict__", getattr(value, "__dict__", None)),
                    (".__class__", type(value)),
                ]
            return parts
        elif isinstance(value, np.ndarray):
            if holds_objects(value):
                self.watched[name] = Items(name, value, self._attributes_of)
            elif is_writable_array(value):
                self.watched[name] = ByAdapter(value, Adapter(copy.copy, np.copyto))
            elif isinstance(value, np.memmap) and value.mode == "c":
                self._copies_on_write[name] = value
        elif isinstance(value, MethodType):
            return [(".__self__", value.__self__), (".__func__", value.__func__)]
        elif isinstance(value, BuiltinMethodType | MethodWrapperType):
            if hasattr(type(value.__self__), value.__name__):  # as in `draw = generator.random`
                return [(".__self__", value.__self__)]
        elif isinstance(value, functools.partial):
            return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
        elif isinstance(value, FunctionType):
            return self._watch_function(name, value)
        elif isinstance(value, type):
            if self._script.has_module(value.__module__):
                return self._watch_class(name, value)
        elif isinstance(value, DataLoader | Dataset):
            return self.data.watch(name, value)
        elif isinstance(value, ModuleType):
            if self._script.has_module(vars(value).get("__name__")):
                self.add_globals(vars(value), self.attribute_names & vars(value).keys())
                self._modules.append(value)
        elif isinstance(value, Sampler):
            if not type(value).__module__.startswith("reknit."):
                self.owners[name] = value
        elif isinstance(value, Optimizer):
            pass
        elif (attributes := self._attributes_of(value)) is not None:
            self.watched[name] = Names(attributes)
            if handles.has_native_base(type(value)) or handles.is_channel(value):
                self._opaque[name] = value
            parts = [(f".{key}", each) for key, each in attributes.items()]
            return [*parts, (".__class__", type(value))]
        elif is_iterator(value):
            self.iterators[name] = value
            if not shows_position(value):
                self._opaque[name] = value
        elif isinstance(value, input_files.FILES) and input_files.is_readable(value):
            self.watched[name] = Position(value)
            self.iterators[name] = value  # which refuses it if it has no position
            if isinstance(value, by_pickle.IN_MEMORY):
                self._opaque[name] = value
        elif isinstance(value, GENERATORS) and (adapter := adapter_for(value)):
            self.watched[name] = ByAdapter(value, adapter)
        elif (
            self.is_own_loop
            and not handles.is_channel(value)
            and library_attributes.has_only_attributes(value)
            and library_attributes.is_plain([value])
        ):
            self.watched[name] = by_pickle.GuardedNames(vars(value), self.names)
            return [(f".{key}", each) for key, each in vars(value).items()]
        elif handles.is_channel(value) or not library_attributes.is_harmless(value):
            self._opaque[name] = value
        return ()

    def is_open(self, value: object) -> bool:
        """Whether its attributes are its state. Those of a progress bar or a logger are not."""
        kind = type(value)
        if issubclass(kind, _BaseDataLoaderIter):  # wherever its package is installed
            return False
        is_plain = issubclass(kind, SimpleNamespace | argparse.Namespace)
        has_state = hasattr(kind, "load_state_dict") and not kind.__module__.startswith("reknit.")
        has_state &= not is_iterator(value)  # whose position lies deeper than its attributes
        if not (is_plain or has_state or self._script.has_module(kind.__module__)):
            return False
        return type(getattr(value, "__dict__", None)) is dict

    def _attributes_of(self, value: object) -> MutableMapping[str, Any] | None:
        """None unless they are its state."""
        kind: Any = type(value)
        if self._script.has_module(kind.__module__) and (slots := _slots_of(kind)):
            return Members(value, [*slots, *getattr(value, "__dict__", ())])
        if isinstance(value, Synchronized):
            return Members(value, ["value"])
        return vars(value) if self.is_open(value) or isinstance(value, threading.local) else None

    def _watch_layers(self, name: str, model: nn.Module, skipped: Collection[str]) -> _Parts:
        """Of a library's, settings such as a dropout's rate. The rest may be caches."""
        for path, layer in model.named_modules():
            path, values = f".{path}" if path else "", vars(layer)
            own = [k for k in type(layer).__mro__ if self._script.has_module(k.__module__)]
            own += [type(layer)] if library_attributes.is_metric(type(layer)) else []
            has_layers = own or layer._modules or isinstance(layer, _CONTAINERS)
            if has_layers and not isinstance(layer, ScriptModule):  # whose layers are fixed
                self.watched[f"layers of {name}{path}"] = Items(name + path, layer._modules, None)
            yield from self._hooks_of(path, layer, _HOOKS)
            for key, parameter in layer._parameters.items():
                yield from self._hooks_of(f"{path}.{key}", parameter, _HOOKS_OF_TENSORS)
            if own:
                watched = Names(values, skipped=skipped)
                yield from ((f"{path}.{k}", v) for k, v in values.items() if k not in skipped)
                yield f"{path}.__class__", own[0]
            else:
                watched = Names(values, set())
                kind: Any = type(layer)
                has_more = self.is_own_loop and not isinstance(layer, DistributedDataParallel)
                if has_more:
                    self.owners[name + path] = layer
                for key, value in values.items():
                    is_setting = has_more and type(value) in (bool, int, str) and key[0] != "_"
                    is_setting = is_setting and key not in library_attributes.caches_of(kind)
                    if key not in skipped and (
                        is_setting or type(value) is float or key == "training"
                    ):
                        watched.add(key)
            if own or watched.names:
                self.watched[f"layer {name}{path}"] = watched

    def _hooks_of(self, path: str, owner: object, kinds: Iterable[str]) -> _Parts:
        """The script's own."""
        hooks = (each for kind in kinds for each in (getattr(owner, kind, None) or {}).values())
        for number, hook in enumerate(hooks):
            if self._script.has_module(getattr(getattr(hook, "func", hook), "__module__", None)):
                yield f"{path}.__hooks__[{number}]", hook

    def _watch_class(self, name: str, kind: type) -> _Parts:
        members = {k: v for k, v in vars(kind).items() if not k.startswith(("__", "_abc_"))}
        data = [key for key, each in members.items() if not hasattr(type(each), "__get__")]
        self.watched[name] = Names(Members(kind, data))
        for key, each in vars(kind).items():
            function = each.__func__ if isinstance(each, staticmethod | classmethod) else each
            yield f".{key}", each.fget if isinstance(each, property) else function
        yield from ((".__base__", base) for base in kind.__bases__)

    def is_scripts(self, function: FunctionType) -> bool:
        return self._script.has_module(function.__globals__.get("__name__"))

    def _watch_function(self, name: str, function: FunctionType) -> _Parts:
        if self.is_scripts(function):
            self._functions.add(function)
            self.add_code(function.__code__)
            attributes = vars(function)
            self.watched[f"attributes of {name}"] = Names(attributes)
            yield from ((f".{key}", each) for key, each in attributes.items())
            for key, value in _defaults_of(function).items():
                yield f"'s {key}", value
            self.add_globals(function.__globals__, globals_of(function.__code__))
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            for key, cell in cells:
                self.watched[f"cell of {name}'s {key}"] = Cell(cell)
                if (value := held_by(cell)) is not ABSENT:
                    yield f"'s {key}", value
        if wrapped := vars(function).get("__wrapped__"):  # as by torch.no_grad()
            yield ".__wrapped__", wrapped

    def _watch_collection(self, name: str, items: Any) -> Collection[tuple[str, Any]]:
        is_entered = len(items) <= _MOST_ENTERED and not isinstance(items, set)
        has_named_tensors = len(items) <= _MOST_TENSORS and not isinstance(items, set)
        values = items.values() if isinstance(items, dict) else items
        is_covered = is_entered or (
            has_named_tensors and all(isinstance(each, (Tensor, *SCALARS)) for each in values)
        )
        if not (is_covered and isinstance(items, tuple)):
            watched = Items(name, items, None if is_covered else self._attributes_of)
            if watched.can_change():
                self.watched[name] = watched
            for number, each in enumerate(watched.iterators()):
                self.iterators[f"iterator {number} in {name}"] = each
        if not has_named_tensors:
            return ()
        pairs = items.items() if isinstance(items, dict) else enumerate(items)
        parts = [
            (f"[{key!r}]" if isinstance(key, SCALARS) else f"[{number}]", item)
            for number, (key, item) in enumerate(pairs)
        ]
        tensors = {name + path: item for path, item in parts if isinstance(item, Tensor)}
        self._watch_tensors(name, {k: t for k, t in tensors.items() if id(t) not in self.names})
        keys = [*items] if isinstance(items, dict) and is_entered else []
        return parts + [(f"[key {n}]", key) for n, key in enumerate(keys)] if is_entered else ()

    def _watch_tensors(self, name: str, tensors: dict[str, Tensor]) -> None:
        """But for those that State has, and views of them."""
        if any(map(is_lazy, tensors.values())):
            raise UsageError(
                f"`{name}` has lazy layers, whose first call a restarted rank could not repeat: "
                "call it once before the loop"
            )
        own = {k: t for k, t in tensors.items() if _storage_of(t) not in self._storages}
        for path, tensor in tensors.items():
            if id(tensor) not in self.names:
                self.know(path, tensor)
        if own:
            self.watched[f"tensors of {name}"] = Tensors(own)


def _label_of(name: str) -> str:
    """The last variable or attribute in it that the script would write: `rows` of `a.rows[3]`."""
    words = re.findall(r"\w+", re.sub(r"\[.*?\]", "", name))
    return next((each for each in reversed(words) if not each.startswith("__")), "")


def _defaults_of(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    last = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(last, reversed(function.__defaults__ or ()), strict=False))
    return defaults | (function.__kwdefaults__ or {})


@functools.cache
def _slots_of(kind: type) -> list[str]:
    members = (
        item for each in kind.__mro__ if "__slots__" in vars(each) for item in vars(each).items()
    )
    return [key for key, each in members if isinstance(each, MemberDescriptorType)]


def _tensors_of(name: str, module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(name), *module.named_buffers(name)])


def _storage_of(tensor: Tensor) -> int:
    tensor = getattr(tensor, "_local_tensor", tensor)
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return id(tensor)
    return tensor.untyped_storage().data_ptr() or id(tensor)
