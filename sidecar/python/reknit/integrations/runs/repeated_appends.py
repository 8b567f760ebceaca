"""Appends that a restarted rank repeats, and that it cannot take back beforehand.

Those of set-up are made before it knows that it has restarted. Another thread's may never be made
again, as a monitor's are not. So both are left out only where the file has the same bytes already.
"""

import collections
import contextlib
import io
import itertools
import logging
import os
import re
import zlib
from typing import Any

from ..._launch import warm
from . import file_calls
from .calls import MOST_BYTES
from .undo_log import APPENDED, SMALL, Entry, describe_appended, version_of

_MOST_LINES_BEHIND = 256  # that a thread may have yet to write at a checkpoint
_TAIL = 4096  # bytes, by which it is seen that a file has only grown


def is_of_logging(raw: object) -> bool:
    """Such a log keeps all its lines, as they may say why a process ended."""
    handlers = [each() for each in logging._handlerList]  # type: ignore[attr-defined]
    files = [each for each in handlers if isinstance(each, logging.FileHandler)]
    return any(file_calls.raw_of(vars(each).get("stream")) is raw for each in files)


class SetUpAppends(file_calls.Handler):
    """Has what the script appends from its framework's import to its first step, and what its
    other threads append while a restarted rank passes over finished runs.
    """

    def __init__(self) -> None:
        self._routing = contextlib.ExitStack()
        self._has_started = self._has_stopped = False
        self._writes: dict[str, list[tuple[bytes, Any]]] = collections.defaultdict(list)
        self._room = SMALL

    def start(self) -> None:
        if not self._has_started:
            warm.on_restart(self.start)  # the routing is for one process
        self._has_started = True
        self._routing.close()
        if not self._has_stopped:
            self._routing.enter_context(file_calls.appends_handled_by(self))

    def stop(self) -> None:
        self._routing.close()
        self._has_stopped = True

    def opened(self, path: str, file: Any) -> None:
        if self._has_stopped or not version_of(path):
            return
        raw = file_calls.raw_of(file)
        write = raw.write

        def keep_and_write(data: Any) -> Any:
            if not self._has_stopped and not is_of_logging(raw):
                self.keep(path, raw, memoryview(data).tobytes())
            return write(data)

        vars(raw)["write"] = keep_and_write

    def keep(self, path: str, raw: Any, data: bytes) -> None:
        """Before it is written."""
        self._room -= len(data)
        if self._room >= 0:
            self._writes[path].append((data, describe_appended(raw.fileno(), data)))

    def take_repeated(self, checkpoint: int) -> list[Entry]:
        """Of the files that had all of it before. A part may belong with a new time stamp."""
        writes, self._writes = self._writes, collections.defaultdict(list)
        return [
            Entry(APPENDED, path, checkpoint, 0, None, detail)
            for path, own in writes.items()
            if self._room >= 0 and _has_lines(path, b"".join(data for data, _ in own), own[0][1][0])
            for _, detail in own
        ]


def _has_lines(path: str, text: bytes, end: int) -> bool:
    """Before `end`, and in this order. Other ranks' lines may be between them."""
    wanted = collections.deque(io.BytesIO(text))
    with contextlib.suppress(OSError), open(path, "rb") as file:
        while wanted and (line := file.readline(end - file.tell())):
            if line == wanted[0]:
                wanted.popleft()
        return not wanted
    return False


in_set_up = SetUpAppends()


class ThreadsAppends:
    """What other threads of this rank's lost processes have appended to a file since a checkpoint.

    Bytes that repeat it are held back. They are dropped once they have come to its end, and are
    written after all if they turn out to differ.
    """

    def __init__(self, path: str, entries: list[Entry]) -> None:
        self._earlier, self._held = _read(path, entries), bytearray()
        self._path, self._entries = path, entries
        self._tail: tuple[int, bytes] | None = None  # its offset, and its bytes
        self._last_checkpoint = max(each.checkpoint for each in entries)
        lines = itertools.islice(re.finditer(rb"(?m)^.", self._earlier), _MOST_LINES_BEHIND)
        self._places = [each.start() for each in lines]  # at which the next bytes may be

    def left_to_write(self, data: bytes, checkpoint: int) -> bytes:
        earlier, is_late = self._earlier, checkpoint > self._last_checkpoint + 1 and not self._held
        places = [] if is_late else self._places
        places = [at for at in places if earlier.startswith(data[: len(earlier) - at], at)]
        if (places or self._held) and not self._is_in_file():
            places, self._held = [], bytearray()  # which has gone with the rest
        self._places = [at + len(data) for at in places if at + len(data) < len(earlier)]
        if self._places:
            self._held += data
            return b""
        held, self._held = bytes(self._held), bytearray()
        return data[len(earlier) - places[0] :] if places else held + data

    def _is_in_file(self) -> bool:
        """The undo log, or the repeated code, may have emptied or replaced it."""
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            if self._tail:
                start, tail = self._tail
                if os.pread(file.fileno(), len(tail), start) == tail:
                    return True
            size = file.seek(0, os.SEEK_END)
            self._tail = file.seek(max(size - _TAIL, 0)), file.read(_TAIL)
            is_in_place = _read(self._path, self._entries) == self._earlier
            return is_in_place or _has_lines(self._path, self._earlier, size)
        return False


def _read(path: str, entries: list[Entry]) -> bytes:
    pieces = []
    if sum(each.detail[2] for each in entries) <= MOST_BYTES:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            # A file that was emptied meanwhile has a later append at the same place.
            for start, _, size, checksum in {e.detail[0]: e.detail for e in entries}.values():
                file.seek(start)
                if zlib.crc32(piece := file.read(size)) == checksum:
                    pieces.append(piece)
    return b"".join(pieces)
