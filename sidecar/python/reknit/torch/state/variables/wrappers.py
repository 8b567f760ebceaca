"""Has an `enumerate`, `zip` or `islice` around one of State's loops go on where it was.

No variable need hold one, and a reference from here would keep the loop open after a `break`. So
they are looked up among Python's objects as the loop begins, and their counts follow from the
loop's. Python has no way to set those, so they are written in memory.
"""

import ctypes
import gc
import itertools
import operator
import zlib
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple

from ...._core.errors import UsageError
from ...._launch import reports
from ...data.batch_checksums import sample_of
from . import frames
from .iterators import is_iterator

_COUNTING = (enumerate, zip, itertools.islice)
_ONE_FOR_ONE = (*_COUNTING, map, itertools.starmap, itertools.takewhile, itertools.chain)
_KEEPING_ITEMS = ("accumulate", "batched", "cycle", "groupby", "pairwise")
_KINDS = {*_COUNTING, *(getattr(itertools, name, zip) for name in _KEEPING_ITEMS)}
_OVER_PLAIN_DATA = (enumerate, zip, itertools.islice, itertools.chain, itertools.cycle)
_DEEPEST = 8
_CURE = "count in a variable, and leave the loop by `break`"


class _Enumerate(ctypes.Structure):
    _fields_ = (("count", ctypes.c_ssize_t),)


class _Slice(ctypes.Structure):
    _fields_ = (
        ("source", ctypes.c_void_p),
        *((name, ctypes.c_ssize_t) for name in ("next", "stop", "step", "count")),
    )


class _Wrapper(NamedTuple):
    iterator: Any
    source: int  # which of its parts leads to the loop


class Wrappers:
    def __init__(self, script: frames.Script) -> None:
        self._script = script
        # For each loop: its first number, and its wrappers' kinds and arguments at that time.
        self.origins: dict[str, tuple[int, list[tuple[str, Any]]]] = {}
        self.zipped: dict[str, object] = {}  # iterators that cannot simply be read forward
        self._counts: dict[
            tuple[CodeType, int], int
        ] = {}  # a search for more than there are is slow
        self._unchecked: dict[str, tuple[list[int], list[int | None]]] = {}

    def begin(self, loop: str, number: int, start: int | None) -> None:
        """Its next iteration is `number`. `start` is its first, if set-up has made the wrappers.

        Otherwise they were made from values that may have changed since the loop first began.
        """
        self._unchecked.pop(loop, None)
        is_first = _site() not in self._counts
        found = self._find()
        own = [(type(each.iterator).__name__, _origin_of(each)) for each in found]
        began, origins = self.origins.get(loop, (start or 0, own))
        if began in (number, start) or [kind for kind, _ in origins] != [kind for kind, _ in own]:
            origins = own
        self.origins[loop] = began, origins
        for each in found:
            self._check(loop, each)
        if number > began:
            _move_on(loop, found, [origin for _, origin in origins], number - began)
        if is_first:
            self._unchecked[loop] = self._lines(), list(map(_count_of, found))

    def end_iteration(self, loop: str) -> None:
        """The second that is asked for shows whether each item goes straight to one iteration."""
        if loop not in self._unchecked:
            return
        lines, counts = self._unchecked.pop(loop)
        if lines != self._lines():
            raise UsageError(
                f"state.{loop} is read at two places, as to fetch ahead, and a restarted rank "
                "would lose what lies between them: read it in one `for`"
            )
        now = map(_count_of, self._find())
        if any(None not in pair and pair[0] == pair[1] for pair in zip(counts, now, strict=False)):
            raise UsageError(
                f"an enumerate, zip or islice around state.{loop} does not get one item for each "
                f"of the loop's, so a restarted rank would lose its count: {_CURE}"
            )

    def _lines(self) -> list[int]:
        return [frame.f_lineno for frame in self._script.frames().values()]

    def _find(self) -> list[_Wrapper]:
        """From the innermost."""
        site, inner = _site(), frames.stack_to_caller()[0]
        found: dict[tuple[int, int], _Wrapper] = {}
        for generation in range(3):
            if len(found) == self._counts.get(site):
                break
            for each in [each for each in gc.get_objects(generation) if type(each) in _KINDS]:
                if path := _path_to_loop(each, inner):
                    found[path.distance] = _Wrapper(each, path.part)
                    _refuse_unless_one_for_one(path.through)
        self._counts[site] = len(found)
        return [found[distance] for distance in sorted(found)]

    def _check(self, loop: str, wrapper: _Wrapper) -> None:
        if type(wrapper.iterator) is itertools.islice:
            fields = _fields_of(wrapper.iterator)
            if (fields.next, fields.step) != (fields.count, 1):
                raise UsageError(
                    f"an islice around state.{loop} skips items, which a restarted rank would do "
                    "again: give it only a stop, and skip by `continue`"
                )
        for number, other in _others(wrapper):
            name = f"argument {number + 1} of the zip around state.{loop}"
            if _is_over_plain_data(other):
                continue
            is_loop = isinstance(other, GeneratorType) and frames.is_ours(other.gi_code)
            if is_loop or number < wrapper.source:
                raise UsageError(
                    f"a restarted rank would read {name} from its start: zip the loop only with "
                    "ranges, lists and the like"
                )
            self.zipped[name] = other


def _site() -> tuple[CodeType, int]:
    caller = frames.stack_to_caller()[1]
    return caller.f_code, caller.f_lineno


class _Path(NamedTuple):
    distance: tuple[int, int]  # in frames, and then in iterators that have none
    part: int
    through: list[type]


def _parts(iterator: Any) -> Sequence[Any]:
    if type(iterator) is zip:
        return iterator.__reduce__()[1]
    parts = gc.get_referents(iterator)
    if type(iterator) is map:
        parts = [each for part in parts if type(part) is tuple for each in part]
    # Before Python 3.11, an object refers to its attributes only through its dict.
    parts += getattr(iterator, "__dict__", {}).values()
    return list({id(part): part for part in parts if is_iterator(part)}.values())


def _path_to_loop(iterator: Any, inner: list[FrameType], depth: int = 0) -> _Path | None:
    if isinstance(iterator, GeneratorType):
        frame = iterator.gi_frame if iterator.gi_running else None
        return _Path((inner.index(frame), 0), 0, []) if frame and frame in inner else None
    for number, part in enumerate(_parts(iterator) if depth < _DEEPEST else ()):
        if path := _path_to_loop(part, inner, depth + 1):
            distance = path.distance[0], path.distance[1] + 1
            return _Path(distance, number, [*path.through, type(iterator)])
    return None


def _refuse_unless_one_for_one(through: list[type]) -> None:
    for kind in through:
        if kind not in _ONE_FOR_ONE:
            what = "the items that it holds" if kind in _KINDS else "the count around it"
            raise UsageError(
                f"State's loop runs inside a {kind.__name__}, and a restarted rank would lose "
                f"{what}: do that work in the loop's body"
            )


def _others(wrapper: _Wrapper) -> list[tuple[int, Any]]:
    parts = _parts(wrapper.iterator) if type(wrapper.iterator) is zip else ()
    return [(number, part) for number, part in enumerate(parts) if number != wrapper.source]


def _sources(iterator: Any, depth: int = 0) -> Iterator[Any]:
    """The iterators at the bottom of one that may be made of others."""
    parts: Sequence[Any] = ()
    if type(iterator) in _OVER_PLAIN_DATA and depth < _DEEPEST:
        parts = _parts(iterator)
    if not parts:
        yield iterator
    for part in parts:
        yield from _sources(part, depth + 1)


def _is_over_plain_data(iterator: Any) -> bool:
    """Whether reading it has no effect but to move it on."""
    return all(
        type(each) in (itertools.count, itertools.repeat, itertools.cycle)
        or (type(each).__module__ == "builtins" and operator.length_hint(each, -1) >= 0)
        or _is_progress_over_range(each)
        for each in _sources(iterator)
    )


def _is_progress_over_range(iterator: Any) -> bool:
    frame = getattr(iterator, "gi_frame", None)
    if frame is None or not frame.f_globals.get("__name__", "").startswith("tqdm."):
        return False
    return isinstance(getattr(frame.f_locals.get("self"), "iterable", None), range)


def _fields_of(iterator: Any) -> Any:
    address = id(iterator) + object.__basicsize__
    if type(iterator) is enumerate:
        counter = _Enumerate.from_address(address)
        assert counter.count == iterator.__reduce__()[1][1]
        return counter
    fields = _Slice.from_address(address)
    assert fields.source == id(_parts(iterator)[0])
    return fields


def _count_of(wrapper: _Wrapper) -> int | None:
    """Grows by one with each item."""
    if type(wrapper.iterator) is not zip:
        return int(_fields_of(wrapper.iterator).count)
    for _, other in _others(wrapper):
        if type(other) is type(iter(range(0))) and (left := operator.length_hint(other)):
            return -left
    return None


def _origin_of(wrapper: _Wrapper) -> Any:
    if type(wrapper.iterator) is enumerate:
        return _fields_of(wrapper.iterator).count
    if type(wrapper.iterator) is itertools.islice:
        return _fields_of(wrapper.iterator).stop
    plain = (other for _, other in _others(wrapper) if _is_over_plain_data(other))
    return [_checksum_of(each) for other in plain for each in _sources(other)]


def _checksum_of(iterator: Any) -> int:
    """Of what it will give."""
    if type(iterator) is itertools.count:
        return zlib.crc32(repr(iterator).encode())
    if type(iterator).__module__ != "builtins" or isinstance(iterator, GeneratorType):
        return 0
    items = iterator.__reduce__()[1][0]
    items = [items.start, items.step] if isinstance(items, range) else items
    return zlib.crc32(repr(sample_of(items)).encode())


def _move_on(loop: str, found: list[_Wrapper], origins: list[Any], count: int) -> None:
    """If one would have ended by then, the script makes them again and again over the one loop."""
    ends = []
    for each, origin in zip(found, origins, strict=True):
        if type(each.iterator) is itertools.islice:
            _fields_of(each.iterator).stop = origin
            ends.append(origin)
        earlier = (other for number, other in _others(each) if number < each.source)
        ends += [left + 1 for other in earlier if (left := operator.length_hint(other, -1)) >= 0]
    count %= min((end for end in ends if end > 0), default=count + 1)
    for each, origin in zip(found, origins, strict=True):
        if type(each.iterator) is enumerate:
            _fields_of(each.iterator).count = origin + count
        elif type(each.iterator) is itertools.islice:
            fields = _fields_of(each.iterator)
            fields.count = fields.next = count
        elif origin != _origin_of(each):
            reports.fail_job(
                f"the zip around state.{loop} has other items than it had before the restart: keep "
                "them in a variable, and index that in the loop's body"
            )
        elif count:
            _move_zip_on(each, count)


def _move_zip_on(wrapper: _Wrapper, count: int) -> None:
    """It is at work on its first tuple, and has the items from the left of the loop's already."""
    parts = _parts(wrapper.iterator)
    (items,) = (
        t for t in gc.get_referents(wrapper.iterator) if type(t) is tuple and t is not parts
    )
    for number, other in _others(wrapper):
        if _is_over_plain_data(other):
            item = next(itertools.islice(other, count - 1, None), items[number])
            if number < wrapper.source:
                _replace(items, number, item)


def _replace(items: tuple[Any, ...], number: int, item: object) -> None:
    earlier = items[number]
    place = ctypes.c_void_p.from_address(
        id(items) + tuple.__basicsize__ + number * tuple.__itemsize__
    )
    assert place.value == id(earlier)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
    place.value = id(item)
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(earlier))
