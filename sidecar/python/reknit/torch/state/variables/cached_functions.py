"""Keeps what a function under `functools.cache` or `lru_cache` has returned.

A restarted rank would call it again, and get another result unless it is pure. But a pure one's
cache may be huge, and one that returns a flag or a path is often called for its effect.
"""

import functools
import gc
import re
import threading
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from ...._launch import reports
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
        self._varies, self._is_readable = False, _shows_entries()
        self._from_set_up = {id(each): each for each in self.results()}

    def results(self) -> list[object]:
        """Unless there are many."""
        is_shown = self._is_readable and self._has_few()
        return [each.result for each in _entries_of(self._function)] if is_shown else []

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
        if id(entry.result) in self._from_set_up:  # which others may hold, or know the address of
            return False
        is_own = self._is_open(entry.result) or not numeric.may_describe_process(entry.result)
        return is_own and numeric.is_numeric(entry.result)

    def take(self) -> Any:
        self._varies = self._varies or self._may_vary()
        if self._varies and not self._is_readable:
            return True, None
        if not (self._varies or (self._is_readable and self._has_few())):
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
        if entries is None or not self._is_readable:
            reports.fail_job(
                f"the cache of `{self._function.__qualname__}` is lost, as this version of Python "
                "does not show it: keep its results in a dict"
            )
        others = [each for each in _entries_of(self._function) if not self._is_kept(each)]
        _fill(self._function, [*map(_Entry._make, entries), *others])


def _entries_of(function: Any) -> list[_Entry]:
    """From the least recently used. A cache shows them only to the garbage collector."""
    _, _, most, size = function.cache_info()  # first, as another thread may add to it
    parts = gc.get_referents(function)
    cache = next(k for k in reversed(parts) if type(k) is dict and k is not vars(function))
    pairs = [*cache.copy().items()]
    if pairs and most:  # its values are the links of a list
        link = type(pairs[0][1])
        linked = [each for each in parts if each is not CachedFunction and each is not link]
        pairs = [*zip(linked[: 2 * size : 2], linked[1::2], strict=False)]
    is_typed = function.cache_parameters()["typed"]
    return [_Entry(*_call_of(key, is_typed), result) for key, result in pairs]


def _shows_entries() -> bool:
    """Whether this Python lays out a cache as `_entries_of` expects, which none promises."""
    entries = [_Entry((1,), {}, "a"), _Entry((2.0, "b"), {"c": 3}, "d")]
    try:
        for most, is_typed in ((None, False), (4, True)):
            function = functools.lru_cache(most, is_typed)(lambda *_, **__: None)
            _fill(function, entries)
            if _entries_of(function) != entries:
                return False
    except Exception:
        return False
    return True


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


def _forward(*arguments: object, _reknit_to: Any, **keywords: object) -> object:
    return _reknit_to(*arguments, **keywords)


def _fill(function: Any, entries: list[_Entry]) -> None:
    """Only a call makes an entry, so for a moment the function gives this thread saved results."""
    inner: FunctionType = function.__wrapped__
    code, defaults, thread = inner.__code__, inner.__kwdefaults__, threading.get_ident()
    original = FunctionType(code, inner.__globals__, None, inner.__defaults__, inner.__closure__)
    original.__kwdefaults__ = defaults

    def answer(*arguments: object, **keywords: object) -> object:
        return entry.result if threading.get_ident() == thread else original(*arguments, **keywords)

    function.cache_clear()
    inner.__kwdefaults__ = (defaults or {}) | {"_reknit_to": answer}
    inner.__code__ = _forward.__code__.replace(co_freevars=code.co_freevars)
    try:
        for entry in entries:
            function(*entry.arguments, **entry.keywords)
    finally:
        inner.__code__, inner.__kwdefaults__ = code, defaults
