"""Tells state from a cache, among the attributes that a library's object gains in the loop.

A restarted rank makes a cache again, unless it gets back the flag that says it has one.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

from . import handles, input_files
from .assignments import CountedNames
from .by_pickle import Opaque, Summarizer
from .bytecode import stores_of
from .fingerprints import SCALARS
from .iterators import is_iterator
from .library_attributes import counters_of, has_only_attributes, is_harmless, is_plain, used_by
from .script_code import Reach
from .watched import DATA_BYTES

if TYPE_CHECKING:
    from .reachable import Watch

_OWN_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


class GainedAttributes(CountedNames):
    def __init__(self, name: str, owner: object, watch: "Watch") -> None:
        super().__init__(vars(owner))
        self._name, self._owner, self._watch = name, owner, watch
        self._caches: set[str] = set()
        self._marks: set[str] = set()  # they have changed only along with a cache
        kind: Any = type(owner)
        self._counters = counters_of(kind)
        self._independent: set[str] = set()
        self._handles: dict[str, handles.Handle] = {}

    def look(self) -> None:
        super().look()
        for key in self.just_changed:
            self._handles.pop(key, None)
            (self._caches.add if self._is_cache(key) else self._caches.discard)(key)
        if self._caches.isdisjoint(self.just_changed):
            self._independent |= self.just_changed
            self._marks -= self.just_changed
        else:
            others = self.just_changed - self._caches - self._independent
            self._marks |= others - self._counters
        for each in self._handles.values():
            each.look()

    def end_iteration(self, *, is_early: bool) -> None:
        self.look()
        for each in self._handles.values():
            each.end_iteration(is_early=is_early)

    def take(self) -> Any:
        left_out = self._caches | self._marks
        taken = {key: value for key, value in super().take().items() if key not in left_out}
        lost = {key: each.take() for key, each in self._handles.items() if each.changed}
        return taken | {key: handles.LostHandle(loss) for key, loss in lost.items()}

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        super().put(saved, settle)
        self._independent.update(saved)

    def _is_cache(self, key: str) -> bool:
        value, known = self.values.get(key), self._watch.names
        if is_plain([value], known):
            return False
        is_read = self._watch.is_read(self._owner) and not is_harmless(self._owner)
        if is_iterator(value) or input_files.is_input(value):  # which are kept or refused
            return not is_read
        if summary := Summarizer(value, known, most=DATA_BYTES).summary():
            return summary.size > DATA_BYTES and (is_harmless(self._owner) or self._is_loaded(key))
        if is_read and not (is_harmless(value) or handles.is_stateless(value)):
            self._handles[key] = handles.Handle(f"{self._name}.{key}", value, known)
        return True

    def _is_loaded(self, key: str) -> bool:
        """Whether the object has set it once, from nothing that an argument or the loop decides."""
        if self.times[key] > 1 or any(each[-1] == key for each in self._watch.uses.targets):
            return False
        kind, sources = type(self._owner), []
        for name, member in (item for base in kind.__mro__ for item in vars(base).items()):
            function = getattr(member, "fget", member) if type(member) is property else member
            if name == key and type(member) is functools.cached_property:
                sources.append(set(member.func.__code__.co_names))
            elif type(function) is FunctionType and name != "__init__":
                code = function.__code__
                parameters = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount + 2]
                for store in (each for each in stores_of(code) if each.name == key):
                    if not store.read_before.isdisjoint(parameters):
                        return False
                    sources.append(set(store.read_before) & {*code.co_names})
        names = used_by(kind, set().union(*sources))[0] - self.just_changed
        return bool(sources) and not self._watch.may_vary(Reach(names, names, set()))


def pickles_its_attributes(value: object) -> bool:
    own = (vars(base) for base in type(value).__mro__[:-1])
    return has_only_attributes(value) and not any(k in each for each in own for k in _OWN_PICKLING)


class OpaqueAttributes(Opaque):
    """One whose pickle is just its attributes. Those from set-up are compared by their pickles."""

    def __init__(self, name: str, value: object, watch: "Watch") -> None:
        self._from_set_up = dict(vars(value))
        self._gained = GainedAttributes(name, value, watch)
        super().__init__(name, value, watch.names)

    def _compared(self) -> object:
        return self._from_set_up

    def look(self) -> None:
        self._gained.look()
        self.changed = self.changed or bool(self._gained.take())
        super().look()

    def end_iteration(self, *, is_early: bool) -> None:
        self._gained.end_iteration(is_early=is_early)

    def take(self) -> Any:
        parts = self._from_set_up.items()
        gained = self._gained.assigned
        return {
            k: v for k, v in parts if k not in gained and not issubclass(type(v), SCALARS)
        } | self._gained.take()

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        self.changed = True
        self._gained.put(saved, settle)
