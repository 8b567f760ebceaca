"""Keeps what a function under `functools.cache` or `lru_cache` has returned.

A restarted rank would call it again, and get another result unless it is pure. But a pure one's
cache may be huge, and one that returns a flag or a path is often called for its effect.
"""

import functools
import gc
import re
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from . import numeric
from .fingerprints import hides_class
from .library_attributes import is_plain
from .watched import DATA_BYTES, Watched

if TYPE_CHECKING:
    from .reachable import Watch

CachedFunction = type(functools.cache(abs))

_FEW_ENTRIES = 128
_DRAWS = re.compile(
    r"rand(om|n|int|perm|range)?(_like|_)?|(normal|uniform|bernoulli|exponential|orthogonal)_?"
    r"|multinomial|dropout|shuffle|choices?|permutation|integers|gauss|r?sample|(kaiming|xavier)_.*"
)


def draws(names: Iterable[str]) -> bool:
    """Whether code that uses these names may draw random numbers."""
    return any(map(_DRAWS.fullmatch, names))


class _Entry(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any


class Cache(Watched):
    """It is saved if the function `may_vary`, and else only if it has a few small tensors or the
    like, which a library may have drawn or the loop may have changed.
    """

    def __init__(self, function: Any, watch: "Watch", may_vary: Callable[[], bool]) -> None:
        self._function, self._may_vary = function, may_vary
        self._known, self._is_open = watch.names, watch.is_open
        self._initial = self._counts()
        self._varies = False

    def results(self) -> list[object]:
        """Unless there are many."""
        return [each.result for each in _entries_of(self._function)] if self._has_few() else []

    def _has_few(self) -> bool:
        return bool(self._function.cache_info().currsize <= _FEW_ENTRIES)

    def _counts(self) -> tuple[int, ...]:
        """Hits decide which entry a full cache drops next."""
        hits, misses, most, size = self._function.cache_info()
        return hits * (size == most), misses, size

    def look(self) -> None:
        self.changed = self.changed or self._counts() != self._initial

    def _is_kept(self, entry: _Entry) -> bool:
        parts = (*entry.arguments, *entry.keywords.values(), entry.result)
        if any(map(hides_class, parts)) or not is_plain(parts, self._known):
            return False
        if self._varies or id(entry.result) in self._known:
            return True
        is_own = self._is_open(entry.result) or not numeric.may_describe_process(entry.result)
        return is_own and numeric.is_numeric(entry.result)

    def take(self) -> Any:
        self._varies = self._varies or self._may_vary()
        if not (self._varies or self._has_few()):
            return None
        entries = [each for each in _entries_of(self._function) if self._is_kept(each)]
        new = (each.result for each in entries if id(each.result) not in self._known)
        if not self._varies and sum(map(numeric.size_of, new)) > DATA_BYTES:
            return None
        return self._varies, [*map(tuple, entries)]

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        if saved is None:
            return
        self.changed, (self._varies, entries) = True, saved
        others = [each for each in _entries_of(self._function) if not self._is_kept(each)]
        _fill(self._function, [*map(_Entry._make, entries), *others])


def _entries_of(function: Any) -> list[_Entry]:
    """From the least recently used. A cache shows them only to the garbage collector."""
    parts = gc.get_referents(function)
    cache = next(k for k in reversed(parts) if type(k) is dict and k is not vars(function))
    if cache and function.cache_info().maxsize:  # its values are the links of a list
        kinds = (CachedFunction, type(next(iter(cache.values()))))
        linked = [each for each in parts if each is not kinds[0] and each is not kinds[1]]
        cache = dict(zip(linked[: 2 * len(cache) : 2], linked[1::2], strict=False))
    is_typed = function.cache_parameters()["typed"]
    return [_Entry(*_call_of(key, is_typed), result) for key, result in [*cache.items()]]


def _call_of(key: Any, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A key has the arguments, a mark and the keywords, and then the types of all values."""
    if type(key) is not tuple:
        return (key,), {}
    mark = next((place for place, each in enumerate(key) if type(each) is object), None)
    if mark is None:
        return key[: len(key) // 2] if is_typed else key, {}
    pairs = key[mark + 1 :]
    pairs = pairs[: (len(pairs) - mark) // 3 * 2] if is_typed else pairs
    return key[:mark], dict(zip(pairs[::2], pairs[1::2], strict=True))


def _give(*_: object, _result: object, **__: object) -> object:
    return _result


def _fill(function: Any, entries: list[_Entry]) -> None:
    """Only a call makes an entry, so the function gives the saved results for a moment."""
    inner: FunctionType = function.__wrapped__
    code, defaults = inner.__code__, inner.__kwdefaults__
    function.cache_clear()
    inner.__code__ = _give.__code__.replace(co_freevars=code.co_freevars)
    try:
        for each in entries:
            inner.__kwdefaults__ = {"_result": each.result}
            function(*each.arguments, **each.keywords)
    finally:
        inner.__code__, inner.__kwdefaults__ = code, defaults
