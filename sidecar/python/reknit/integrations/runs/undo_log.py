"""A write-ahead log of a rank's changes to files, with which its successor takes them back.

A restarted rank repeats the script's code since the checkpoint, and so must find the files as they
were then. No other rank knows what a lost one had done, so the log is on disk: in a hidden folder
beside the script's output, which is removed when the job has finished.
"""

import contextlib
import dataclasses
import json
import mmap
import os
import secrets
import shutil
import stat
import zlib
from pathlib import Path
from typing import Any

from .calls import MOST_BYTES

Version = tuple[int, int]  # a file's time of change, and its size

# The kinds of entry. Those of the first row are written before the change.
CREATED, ADDED, APPENDED, REPLACED, MOVED, REMOVED_FOLDER = CHANGES = range(6)
LEFT, READ, MISSED, UNDONE = range(6, 10)

SMALL = 1 << 20
_MOST_COPIES = 256  # between two checkpoints
_HEAD = 32  # bytes, by which appended ones are found again
_MARKER = 64  # bytes


def version_of(path: str) -> Version | None:
    """None unless it is an ordinary file."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((found := os.stat(path)).st_mode):
            return found.st_mtime_ns, found.st_size
    return None


@dataclasses.dataclass
class Entry:
    """CREATED is for a file that is written whole, and ADDED for one, or a folder, that others may
    add to. LEFT has the version in which a change has left a file.
    """

    kind: int
    path: str
    checkpoint: int  # the number of the one that it follows
    calls: int  # collectives since then, which order the entries of different ranks
    version: Any = None
    detail: Any = None  # a copy's name, a move's target, or what identifies the bytes
    rank: int = 0
    is_undone: bool = False


class UndoLog:
    """If the log cannot be written, the script goes on, and a successor finds that it is gone."""

    def __init__(self, output: str, name: str, rank: int) -> None:
        self.name, self._rank = name, rank
        self._places = [each / name for each in (Path(output), *Path(output).parents)]
        self._large_copies: list[str] = []
        self._room, self._copies = MOST_BYTES, 0
        self._parsed: dict[int, tuple[int, list[Entry]]] = {}  # by rank, with the file's size

    @property
    def folder(self) -> Path:
        return next(filter(os.path.isdir, self._places), self._places[0])

    @property
    def exists(self) -> bool:
        return os.path.exists(self.folder / f"{self._rank}.log")

    def move_out_of(self, path: str) -> None:
        """Before the script removes or renames that folder."""
        if (folder := self.folder).is_relative_to(path):
            with contextlib.suppress(OSError):
                folder.rename(Path(path).parent / self.name)

    def write(self, *entries: Entry) -> None:
        lines = "".join(f"\n{json.dumps([*vars(each).values()][:-2])}" for each in entries)
        with contextlib.suppress(OSError):
            (folder := self.folder).mkdir(parents=True, exist_ok=True)
            with open(folder / f"{self._rank}.log", "a") as file:
                file.write(lines)

    def copy(self, path: str, size: int) -> str | None:
        """Returns the copy's name, if there is room."""
        if size > self._room or self._copies >= _MOST_COPIES:
            return None
        name = secrets.token_hex(8)
        if size > SMALL:
            self._large_copies.append(name)
        try:
            (folder := self.folder).mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, folder / name)
        except OSError:
            return None
        self._room, self._copies = self._room - size, self._copies + 1
        return name

    def copy_in(self, entry: Entry) -> str | None:
        has_copy = entry.kind == REPLACED and entry.detail
        return str(path) if has_copy and (path := self.folder / entry.detail).exists() else None

    def pass_checkpoint(self) -> None:
        """The rest stays, for a rollback to an earlier one."""
        while self._large_copies:
            with contextlib.suppress(OSError):
                os.remove(self.folder / self._large_copies.pop())
        self._room, self._copies = MOST_BYTES, 0

    def entries(self) -> list[Entry]:
        """Of all ranks that share the folder."""
        for path in self.folder.glob("*.log"):
            rank, size = int(path.stem), path.stat().st_size
            if self._parsed.get(rank, (None,))[0] != size:
                self._parsed[rank] = size, _parse(path, rank)
        return [entry for _, entries in self._parsed.values() for entry in entries]

    def undo(self, checkpoint: int) -> list[Entry]:
        """Takes back this rank's changes since then. Returns its entries since then."""
        entries = self.entries()
        own = [each for each in entries if each.rank == self._rank]
        since = {n: each for n, each in enumerate(own) if each.checkpoint >= checkpoint}
        since = {number: each for number, each in since.items() if not each.is_undone}
        # A file that another rank or program has written too has more than this rank's changes.
        last = {each.path: each for each in since.values() if each.kind in (*CHANGES, LEFT)}
        shared = {
            path
            for path, each in last.items()
            if each.kind == LEFT and each.version != version_of(path)
        }
        for each in entries:
            if each.rank != self._rank and each.checkpoint >= checkpoint and each.kind in CHANGES:
                shared.add(each.path)
        marker = _marker([*since.values()])
        for number, entry in reversed(since.items()):
            # A later successor needs these too, if this process does not get as far.
            is_observation = entry.kind in (READ, MISSED) and entry.checkpoint == checkpoint
            if is_observation and entry.path != marker:
                continue
            is_whole = entry.kind in (CREATED, REPLACED, MOVED)
            is_shared = is_whole and not shared.isdisjoint([entry.path, str(entry.detail)])
            if entry.path != marker and not is_shared:
                with contextlib.suppress(OSError):
                    self._take_back(entry)
            self.write(Entry(UNDONE, "", checkpoint, 0, detail=number))
        return [each for each in since.values() if each.path != marker or each.kind in CHANGES]

    def _take_back(self, entry: Entry) -> None:
        """The change may not have been made."""
        path, now = entry.path, version_of(entry.path)
        if entry.kind == CREATED or (entry.kind == ADDED and now and not now[1]):
            os.remove(path)
        elif entry.kind == ADDED:
            os.rmdir(path)
        elif entry.kind == APPENDED and now and now[1]:
            _cut_out(path, *entry.detail)
        elif entry.kind == MOVED and not os.path.lexists(path):
            os.rename(entry.detail, path)
        elif entry.kind == REMOVED_FOLDER:
            os.makedirs(path, exist_ok=True)
        elif entry.kind == REPLACED and now != entry.version:
            if copy := self.copy_in(entry):
                shutil.copy2(copy, path)
            elif not now:  # for the script to remove again
                Path(path).touch()
                os.utime(path, ns=(entry.version[0],) * 2)


def describe_appended(data: bytes) -> tuple[str, int, int]:
    return data[:_HEAD].hex(), len(data), zlib.crc32(data)


def _cut_out(path: str, head: str, size: int, checksum: int) -> None:
    """What others have appended since stays."""
    with open(path, "r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
            first = bytes.fromhex(head)
            start = whole.rfind(first)
            while start >= 0 and zlib.crc32(whole[start : start + size]) != checksum:
                start = whole.rfind(first, 0, start + len(first) - 1)
        if start >= 0:
            file.seek(start + size)
            rest = file.read()
            file.seek(start)
            file.write(rest)
            file.truncate()


def _marker(entries: list[Entry]) -> str | None:
    """A tiny file whose making or removal was a process's last change, and guarded no other.

    A script that crashes on purpose has one, so as to crash only once. So it stays as it is.
    """
    events = [each for each in entries if each.kind != READ]
    if not (events and events[-1].kind == LEFT):
        return None
    path, version = events[-1].path, events[-1].version
    own = [each for each in events if each.path == path and each.kind != LEFT]
    if not own or any(each.kind != MISSED for each in own[:-1]):
        return None
    if version is None:
        return path if own[-1].kind == REPLACED and own[-1].version[1] <= _MARKER else None
    guarded = events[events.index(own[0]) :]
    is_alone = all(each.path == path for each in guarded if each.kind in CHANGES)
    return path if own[-1].kind in (CREATED, ADDED) and version[1] <= _MARKER and is_alone else None


def _parse(path: Path, rank: int) -> list[Entry]:
    entries: list[Entry] = []
    for line in path.read_text().splitlines():
        try:
            entry = Entry(*json.loads(line))
        except ValueError:  # cut short by a loss
            continue
        entry.rank, entry.version = rank, entry.version and tuple(entry.version)
        if entry.kind == UNDONE:
            entries[entry.detail].is_undone = True
        else:
            entries.append(entry)
    return entries
