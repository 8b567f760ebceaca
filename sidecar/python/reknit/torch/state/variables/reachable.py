"""Watches the objects that a loop can reach at its start, for those that it changes in place.

A restarted rank's set-up makes them all again. So one that has not changed needs no saving, however
large it is, and a new job's settings are not overwritten by a stored checkpoint.
"""

import copy
import functools
import gc
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from ...data.attributes import DataAttributes
from ...data.carried import is_carried
from ..adapters import GENERATORS, Adapter, adapter_for
from ..data_sets.among_variables import DataWatch
from . import by_pickle, handles, input_files, library_attributes
from .assignments import Cell, Names
from .cached_functions import Cache, CachedFunction, draws
from .fingerprints import COLLECTIONS, SCALARS, hides_class
from .frames import Script
from .gained_attributes import GainedAttributes, OpaqueAttributes, pickles_its_attributes
from .inventory import Inventory, Parts, label_of
from .items import Items, holds_objects, is_writable_array
from .iterators import is_iterator, shows_position
from .library_globals import Libraries, watch_assigned
from .models import OF_EVERY_MODULE, Models
from .open_objects import is_open, state_attributes
from .process import watch_descriptors, watch_settings
from .script_code import Reach, ScriptCode
from .tensors import Tensors
from .uses import Uses
from .watched import DATA_BYTES, ByAdapter, Position, Watched

_MOST_ENTERED = 128  # a longer collection is taken for data, and watched as a whole
_MOST_TENSORS = 4096  # in a collection, that are saved one by one
_OF_VARIABLES = (ByAdapter, Cell, Items, Tensors, by_pickle.Opaque)
_FRAMEWORKS_HOOK = re.compile("^on_|^log|step|loss|metric|eval")  # what it calls as it trains


class Watch(Inventory):
    def __init__(
        self, script: Script, objects: Mapping[str, object], *, is_own_loop: bool = False
    ) -> None:
        """State restores `objects` itself. A framework's loop also restores its models' attributes,
        and its data's generators.
        """
        super().__init__()
        self.script, self.is_own_loop = script, is_own_loop
        self.code = ScriptCode(script, self)
        self._attributes_of = functools.partial(state_attributes, script)
        self._copies_on_write: dict[str, np.memmap] = {}
        self.loops: list[tuple[CodeType, int]] = []  # the script's frames, and their lines
        self._labels: defaultdict[int, set[str]] = defaultdict(set)  # how its code names an object
        self._numbers: dict[str, int] = {}  # any of which may be a file descriptor
        self._uses: tuple[int, Uses] | None = None  # and of how many functions
        self._opaque: dict[str, object] = {}
        # Data sets, samplers and libraries' layers, until `explore_owners` has come to them.
        self.owners: dict[str, Any] = {}
        self.data = DataWatch(self)
        self._models = Models(script, self, self.owners, is_own_loop=is_own_loop)
        self.know("sys.stdout", sys.stdout)
        self.know("sys.stderr", sys.stderr)
        for name, value in objects.items():
            self._models.know_states(f"State's {name}", value)
        for name, value in objects.items() if is_own_loop else ():
            if isinstance(value, DataLoader):  # whose `state_dict` has only its position
                self.add(f"State's {name}.dataset", value.dataset)

    def explore(self) -> None:
        self.explore_added()
        watch_assigned(self)
        self.explore_added()
        with_gradients = self.named(self.uses.with_gradients)
        self._models.watch_attributes_of_tensors(self.code.attribute_names, with_gradients)
        self.explore_added()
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
        self._models.named |= self.code.attribute_names - OF_EVERY_MODULE
        watch_descriptors(self, self.code, self.uses, self._numbers)
        self._explore_process()

    def explore_hooks(
        self, data: Iterable[DataAttributes], data_modules: Mapping[str, object]
    ) -> None:
        """For a framework's loop, which keeps the attributes of `data` itself. Of `data_modules`,
        only the attributes that the hooks name are watched.
        """
        self.data.adopt(data)
        owners = [*self.known.items()]
        self.explore_added()
        holders = [each.holder for each in self.data.attributes.values()]
        kinds = {base for each in holders for base in type(each).__mro__}
        loading = {id(member) for kind in kinds for member in vars(kind).values()}
        self.code.functions = {each for each in self.code.functions if id(each) not in loading}
        hooks = (each for each in self.code.functions if _FRAMEWORKS_HOOK.search(each.__name__))
        self.loops = [(each.__code__, 0) for each in hooks]
        self.code.attribute_names &= self.uses.named
        held = {id(value) for each in holders for value in vars(each).values()}
        for name, owner in owners:  # as a data module holds an array under another name
            values = getattr(owner, "__dict__", {})
            for key in sorted(key for key in values if f".{key}" in self.uses.written):
                if id(values[key]) in held:
                    self.add(f"{name}.{key}", values[key])
        watch_assigned(self)
        self.explore_added()
        self.owners |= data_modules
        self.explore_owners()
        for name, value in self._opaque.items():
            if not library_attributes.is_frameworks(value):
                self._watch_opaque(name, value, is_variable=False)
        self._explore_process()

    def _explore_process(self) -> None:
        watch_settings(self, self.code, is_own_loop=self.is_own_loop)
        roots, variables = [*self.known.values()], set(self.watched)
        roots += self._models.layer_classes
        Libraries(self.script, self).explore(roots)
        self.explore_added()
        for name in self.watched.keys() - variables:
            self.watched[name].is_costly = self.watched[name].cost > DATA_BYTES

    def forget(self, name: str) -> None:
        """What is watched under that name."""
        for each in (self.watched, self._opaque, self.iterators):
            each.pop(name, None)

    def explore_owners(self) -> None:
        """Watches those of their attributes that the script's code names."""
        variables = set(self.watched)
        while self.owners:
            name = next(iter(self.owners))
            self._watch_named_attributes(name, self.owners.pop(name))
            self.explore_added()
        for name in self.watched.keys() - variables:
            self._note_if_costly(self.watched[name], {label_of(name)}, is_variable=False)

    def _watch_opaque(self, name: str, value: object, *, is_variable: bool) -> None:
        """A handle that only a data set or a library's layer has is its reader, or its kernel."""
        labels = self._labels[id(value)]
        watched: Watched | None = None
        has_whole_pickle = not (handles.is_channel(value) or is_iterator(value))
        if has_whole_pickle and (opaque := self._by_pickle(name, value)).initial:
            watched = opaque
        elif is_variable and not labels.isdisjoint(self.uses.named):
            handle = handles.Handle(name, value, self.names)
            watched = handle if handle.matters(labels, self.uses) else None
        if watched:
            self.watched[f"pickle of {name}"] = watched
            self._note_if_costly(watched, labels, is_variable=is_variable)

    def _by_pickle(self, name: str, value: object) -> by_pickle.Opaque:
        if pickles_its_attributes(value):
            return OpaqueAttributes(name, value, self)
        return by_pickle.Opaque(name, value, self.names)

    @property
    def uses(self) -> Uses:
        if self._uses is None or self._uses[0] != len(self.code.functions):
            self._uses = len(self.code.functions), self._read_uses()
        return self._uses[1]

    def _read_uses(self) -> Uses:
        labels: defaultdict[CodeType, set[str]] = defaultdict(set)
        for function in self.code.functions:
            labels[function.__code__] |= {function.__name__, *self._labels[id(function)]}
        data_sets = {label for each in self.data.attributes for label in self._labels[each]}
        return Uses(self.loops, labels, data_sets)

    def named(self, labels: Collection[str]) -> list[Any]:
        """The objects that the script's code may mean by variables or attributes of these names."""
        found = (key for key, each in self._labels.items() if not each.isdisjoint(labels))
        return [self.known[self.names[key]] for key in found if key in self.names]

    def is_read(self, value: object) -> bool:
        return not self._labels[id(value)].isdisjoint(self.uses.read)

    def may_vary(self, reach: Reach) -> bool:
        """Whether such code may draw numbers, or read what has changed."""
        if draws(reach.names):
            return True
        labels = reach.names | reach.parameters
        for name, each in self.watched.items():
            if isinstance(each, Names):
                assigned = reach.names & each.assigned
                if any(key in reach.values or callable(each.values.get(key)) for key in assigned):
                    return True
            elif each.changed and isinstance(each, _OF_VARIABLES) and label_of(name) in labels:
                return True
        return any(map(self._models.is_trained, self.named(labels)))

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
            keys = (self.code.attribute_names & values.keys()) - OF_EVERY_MODULE
        else:
            named = library_attributes.used_by(kind, self.code.attribute_names)[0]
            keys = (named & values.keys()) - library_attributes.caches_of(kind)
            methods = (vars(base).get(key) for base in kind.__mro__ for key in named)
            self.code.functions.update(each for each in methods if isinstance(each, FunctionType))
        keys = {key for key in keys if not hides_class(values[key])}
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
        self.pending += [(f"{name}.{key}", values[key]) for key in sorted(keys)]

    def explore_added(self) -> None:
        """Breadth first, so that an object has its shortest name."""
        while self.pending:
            name, value = self.pending.popleft()
            if type(value) is int:
                self._numbers[name] = value
            if issubclass(type(value), SCALARS) or hides_class(value):
                continue
            self._labels[id(value)].add(label_of(name))
            if id(value) not in self.names:
                name = self.know(name, value)
                parts = () if handles.is_stateless(value) else self._watch(name, value)
                self.pending += [(name + path, part) for path, part in parts]

    def _watch(self, name: str, value: Any) -> Parts:
        """Returns the parts to go on with."""
        if isinstance(value, Tensor):
            return self._models.watch_tensor(name, value)
        elif isinstance(value, nn.Module):
            return self._models.watch_model(name, value)
        elif isinstance(value, COLLECTIONS):
            parts = [*self._watch_collection(name, value)]
            if self.script.has_module(type(value).__module__):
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
            return self.code.watch_function(name, value)
        elif type(value) is CachedFunction:
            return self._watch_cache(name, value)
        elif type(value) is np.ufunc:  # which may be from np.frompyfunc
            return [(".func", k) for k in gc.get_referents(value) if type(k) is FunctionType]
        elif isinstance(value, type):
            return self.code.watch_class(name, value)
        elif isinstance(value, DataLoader | Dataset):
            return self.data.watch(name, value)
        elif isinstance(value, ModuleType):
            self.code.watch_module(value)
        elif isinstance(value, Sampler):
            if not type(value).__module__.startswith("reknit."):
                self.owners[name] = value
        elif isinstance(value, Optimizer):
            return self._models.watch_optimizer(value)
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
            self.watched[name] = GainedAttributes(name, value, self)
            return [(f".{key}", each) for key, each in vars(value).items()]
        elif handles.is_channel(value) or not library_attributes.is_harmless(value):
            self._opaque[name] = value
        return ()

    def _watch_cache(self, name: str, function: Any) -> Parts:
        inner = function.__wrapped__
        if type(inner) is not FunctionType or not self.script.has_module(inner.__module__):
            return ()
        reach = functools.cache(lambda: self.code.reach_of(inspect.unwrap(inner)))
        cache = Cache(function, self, lambda: self.may_vary(reach()))
        self.watched[f"cache of {name}"] = cache
        return [(".__wrapped__", inner), *((f"[{n}]", k) for n, k in enumerate(cache.results()))]

    def is_open(self, value: object) -> bool:
        return is_open(self.script, value)

    def _watch_collection(self, name: str, items: Any) -> Collection[tuple[str, Any]]:
        is_entered = len(items) <= _MOST_ENTERED and not isinstance(items, set)
        has_named_tensors = len(items) <= _MOST_TENSORS and not isinstance(items, set)
        values = items.values() if isinstance(items, dict) else items
        is_covered = is_entered or (
            has_named_tensors and all(issubclass(type(each), (Tensor, *SCALARS)) for each in values)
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
            (f"[{key!r}]" if issubclass(type(key), SCALARS) else f"[{number}]", item)
            for number, (key, item) in enumerate(pairs)
        ]
        tensors = {name + path: item for path, item in parts if issubclass(type(item), Tensor)}
        unknown = {path: each for path, each in tensors.items() if id(each) not in self.names}
        self._models.watch_tensors(name, unknown)
        keys = [*items] if isinstance(items, dict) and is_entered else []
        return parts + [(f"[key {n}]", key) for n, key in enumerate(keys)] if is_entered else ()
