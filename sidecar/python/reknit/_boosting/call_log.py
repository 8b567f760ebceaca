"""Keeps the results of the script's own collectives, for a rank that restarts in a later training.

Such a rank runs the script from the top, but the sidecar has dropped every result from before the
last checkpoint. So the few calls between trainings, and in their set-up, go in the checkpoint.
"""

import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from .._core.errors import MismatchError
from .._core.world import World

# A method's name, the place of the argument that it returned if any, and its pickled result.
_Call = tuple[str, int | str | None, bytes]
Calls = list[_Call]

_MAX_BYTES = 256 << 20
_METHODS = (
    *("allreduce", "broadcast", "allgather", "barrier", "send", "recv", "reduce"),
    *("reduce_scatter", "alltoall", "gather", "scatter", "broadcast_object", "allgather_object"),
)


class CallLog:
    """Wraps the world's methods. Until `record` or `replay`, they work as ever."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._recorded: Calls | None = None
        self._to_replay: Iterator[_Call] | None = None
        self._ticket = self._bytes = 0
        self._gap = ""
        for name in _METHODS:
            setattr(world, name, self._logged(name, getattr(world, name)))

    def record(self) -> None:
        self._recorded, self._to_replay = [], None
        self._ticket, self._bytes = self._world._waited, 0

    def replay(self, calls: Calls) -> None:
        self._recorded, self._to_replay = None, iter(calls)

    def stop(self) -> Calls:
        """Returns what was recorded."""
        recorded = self._recorded or []
        self._recorded = self._to_replay = None
        return recorded

    def gap(self) -> str:
        """Describes what has been left out of the record, if anything."""
        missed = self._world._waited != self._ticket or self._world._session.has_pending_calls
        if self._recorded is not None and missed:
            self._gap = self._gap or "an asynchronous call or a call in a group"
        return self._gap

    def _logged(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def logged(*arguments: Any, **options: Any) -> Any:
            given: dict[Any, Any] = dict(enumerate(arguments)) | options
            if self._to_replay is not None:
                return _replayed(name, given, next(self._to_replay, None))
            if self._recorded is None or options.get("async_op") or self.gap():
                return method(*arguments, **options)
            result = method(*arguments, **options)
            in_place = hasattr(result, "ndim") and not name.endswith("_object")
            place = next((k for k, v in given.items() if in_place and v is result), None)
            self._recorded.append((name, place, pickle.dumps(result)))
            self._ticket = self._world._waited
            self._bytes += len(self._recorded[-1][2])
            if self._bytes > _MAX_BYTES:
                self._recorded, self._gap = [], f"calls with results of over {_MAX_BYTES >> 20} MiB"
            return result

        return logged


def _replayed(name: str, given: dict[Any, Any], call: _Call | None) -> Any:
    if call is None or call[0] != name:
        raise MismatchError(
            f"this rank does not repeat itself after a restart: between trainings it called {name} "
            f"where it had called {call[0] if call else 'nothing more'}"
        )
    _, place, result = call
    if place is None:
        return pickle.loads(result)
    given[place][...] = pickle.loads(result)
    return given[place]
