"""A write-ahead log of a rank's changes to files, with which its successor takes them back.

A restarted rank repeats the script's code since the checkpoint, and so must find the files as they
were then. No other rank knows what a lost one had done, so the log is on disk: in a hidden folder
beside the script's output, which is removed when the job has finished.
"""

import collections
import contextlib
import dataclasses
import fcntl
import json
import mmap
import os
import secrets
import shutil
import stat
import threading
import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from .calls import MOST_BYTES

Version = tuple[int, int]  # a file's time of change, and its size

# The kinds of entry. Those of the first row are written before the change.
CREATED, ADDED, APPENDED, REPLACED, MOVED, REMOVED_FOLDER = CHANGES = range(6)
LEFT, READ, MISSED, UNDONE, APPENDED_BY_THREAD, PRUNED = range(6, 12)
_OF_STEPS = (ADDED, APPENDED, APPENDED_BY_THREAD, LEFT)

SMALL = 1 << 20
_LONGEST = 8 << 20  # bytes of entries, at which the older half is dropped
_MOST_COPIES = 256  # between two checkpoints
_HEAD = 4  # bytes, by which appended ones are found again
_MARKER = 64  # bytes
_FREE_PER_COPY = 8  # times a large copy's size, so that the script's own files still fit
_SPARE_SECONDS, _SHARE_OF_TIME = 5, 0.05  # that writing the log may take


def version_of(path: str) -> Version | None:
    """None unless it is an ordinary file."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((found := os.stat(path)).st_mode):
            return found.st_mtime_ns, found.st_size
    return None


def parents(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(2, len(parts))]


@dataclasses.dataclass
class Entry:
    """CREATED is for a file that is written whole, and ADDED for one, or a folder, that others may
    add to. LEFT has the version in which a change has left a file. PRUNED has the last
    checkpoint after which more than appends are missing from the log.
    """

    kind: int
    path: str
    checkpoint: int  # the number of the one that it follows
    calls: int  # collectives since then, which order the entries of different ranks
    version: Any = None
    detail: Any = None  # a copy's name, a move's target, or where the bytes are and what they are
    rank: int = 0
    is_undone: bool = False


def _lines(entries: Iterable[Entry]) -> str:
    """Each begins a line, as the one before may have been cut short by a loss."""
    return "".join(f"\n{json.dumps([*vars(each).values()][:-2])}" for each in entries)


class _Reader:
    """Of one rank's entries. It reads each once, and finds them by path."""

    def __init__(self, rank: int, inode: int) -> None:
        self._rank, self.inode, self.offset = rank, inode, 0
        self.entries: list[Entry] = []
        self._at: dict[str, list[Entry]] = {}
        self._below: collections.defaultdict[str, list[str]] = collections.defaultdict(list)

    def read_on(self, file: BinaryIO) -> None:
        file.seek(self.offset)
        for line in file:
            try:
                self._add(Entry(*json.loads(line)))
            except ValueError:
                if not line.endswith(b"\n"):  # it is still being written
                    return
            self.offset += len(line)

    def _add(self, entry: Entry) -> None:
        entry.rank, entry.version = self._rank, entry.version and tuple(entry.version)
        if entry.kind == UNDONE:
            self.entries[entry.detail].is_undone = True
            return
        self.entries.append(entry)
        for folder in parents(entry.path) if entry.path not in self._at else ():
            self._below[folder].append(entry.path)
        self._at.setdefault(entry.path, []).append(entry)

    def under(self, path: str) -> list[Entry]:
        paths = [path, *self._below.get(path, ())]
        return [entry for each in paths for entry in self._at.get(each, ())]


class UndoLog:
    """If the log cannot be written, or only slowly, as in a mounted bucket, it is given up. The
    script goes on, and a successor finds that it is gone.
    """

    def __init__(self, output: str, name: str, rank: int) -> None:
        self.name, self._rank = name, rank
        real = Path(os.path.realpath(output))
        self._places = [each / name for each in (real, *real.parents)]
        # Not in it if that can be helped, as scripts pack, upload and remove that folder.
        is_inside = os.path.ismount(real) or (
            os.path.isdir(real) and not os.access(real.parent, os.W_OK)
        )
        self._first_place = (real if is_inside else real.parent) / name
        # For copies of files on other disks, which may be secrets, and must not reach a volume.
        self.private_folder = Path(os.environ.get("TMPDIR") or "/tmp", f"{name}-{rank}")
        self._has_begun = self._is_given_up = False
        self._began, self._seconds = time.monotonic(), 0.0
        self._large_copies: list[str] = []
        self._room, self._copies = MOST_BYTES, 0
        self._readers: dict[int, _Reader] = {}  # by rank
        self._length = 0
        self._writing = threading.RLock()

    @property
    def folder(self) -> Path:
        return next(filter(os.path.isdir, self._places), self._first_place)

    @property
    def _file(self) -> Path:
        return self.folder / f"{self._rank}.log"

    @property
    def exists(self) -> bool:
        return os.path.exists(self._file)

    def move_out_of(self, path: str) -> None:
        """Before the script removes or renames that folder."""
        if os.path.isdir(path) and not os.path.islink(path):
            real = Path(os.path.realpath(path))
            if (folder := self.folder).is_relative_to(real):
                with contextlib.suppress(OSError):
                    folder.rename(real.parent / self.name)

    def write(self, *entries: Entry) -> None:
        if self._is_given_up:
            return
        start = time.monotonic()
        try:
            if not self._has_begun:  # later, it would bring back a folder that has been removed
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with self._writing, open(self._file, "a") as file:
                file.write(_lines(entries))
                self._length = file.tell()
        except OSError:
            return self._give_up()
        self._has_begun = True
        if entries and entries[0].kind == APPENDED_BY_THREAD:  # whose time is mostly the GIL's
            return
        self._seconds += min(time.monotonic() - start, 1)  # one stall says little
        if self._seconds > _SPARE_SECONDS + _SHARE_OF_TIME * (start - self._began):
            self._give_up()

    def _give_up(self) -> None:
        self._is_given_up = True
        self.clear()

    def clear(self) -> None:
        self._readers.pop(self._rank, None)
        with contextlib.suppress(OSError):
            os.remove(self._file)

    def copy(self, path: str, size: int) -> str | None:
        """Returns the copy's path from the log's folder, if there is room."""
        if self._is_given_up or size > self._room or self._copies >= _MOST_COPIES:
            return None
        self._room, self._copies = self._room - size, self._copies + 1
        name, folder = secrets.token_hex(8), self.folder
        try:
            if os.stat(path).st_dev != os.stat(folder).st_dev:
                self.private_folder.mkdir(0o700, exist_ok=True)
                name, folder = str(self.private_folder / name), self.private_folder
            if size > SMALL:
                if shutil.disk_usage(folder).free < _FREE_PER_COPY * size:
                    return None
                self._large_copies.append(name)
            shutil.copy2(path, folder / name)
        except OSError:
            with contextlib.suppress(OSError):
                os.remove(folder / name)
            return None
        return name

    def copy_in(self, entry: Entry) -> str | None:
        has_copy = entry.kind == REPLACED and entry.detail
        return str(path) if has_copy and (path := self.folder / entry.detail).exists() else None

    def pass_checkpoint(self, checkpoint: int) -> None:
        """What came before it stays for a while, for a rollback to an earlier one."""
        if self._length > _LONGEST and not self._is_given_up:
            with self._writing:
                self._prune(checkpoint)
        self._readers.clear()
        while self._large_copies:
            with contextlib.suppress(OSError):
                os.remove(self.folder / self._large_copies.pop())
        self._room, self._copies = MOST_BYTES, 0

    def _prune(self, checkpoint: int) -> None:
        own = [*self.own_since(0).values()]
        first = min(own[len(own) // 2].checkpoint, checkpoint - 1) if own else 0
        old = [each for each in own if each.checkpoint < first and each.kind not in _OF_STEPS]
        kept = [each for each in own if each.checkpoint >= first]
        if old:
            kept.insert(0, Entry(PRUNED, "", max(each.checkpoint for each in old), 0))
        try:
            self._length = (new := self._file.with_suffix(".new")).write_text(_lines(kept))
            new.replace(self._file)
            for copy in filter(None, map(self.copy_in, old)):
                os.remove(copy)
        except OSError:
            self._give_up()

    def reaches(self, checkpoint: int) -> bool:
        """Whether it has all changes since then, but perhaps for the oldest appends."""
        return self.exists and all(e.kind != PRUNED for e in self.own_since(checkpoint).values())

    def _read(self, ranks: object = "*") -> Iterable[_Reader]:
        """By default, of all ranks that share the folder."""
        for path in self.folder.glob(f"{ranks}.log"):
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                rank, found = int(path.stem), os.fstat(file.fileno())
                reader = self._readers.get(rank)
                if not reader or reader.inode != found.st_ino or reader.offset > found.st_size:
                    reader = self._readers[rank] = _Reader(rank, found.st_ino)
                reader.read_on(file)
        return self._readers.values()

    def entries(self) -> list[Entry]:
        return [entry for reader in self._read() for entry in reader.entries]

    def entries_under(self, path: str) -> list[Entry]:
        """Those for that path, and for the paths below it."""
        return [entry for reader in self._read() for entry in reader.under(path)]

    def own_since(self, checkpoint: int) -> dict[int, Entry]:
        """By their numbers in this rank's log."""
        self._read(self._rank)
        own = enumerate(self._readers[self._rank].entries if self._rank in self._readers else ())
        return {n: each for n, each in own if each.checkpoint >= checkpoint and not each.is_undone}

    def lost_files(self, checkpoint: int) -> dict[str, Version | None]:
        """Those not of its making that this rank has removed, or read and replaced, with no copy.

        Each has the version that the rank had read, if any.
        """
        lost: dict[str, Version | None] = {}
        read, changed = set(), set()
        for each in self.own_since(checkpoint).values():
            path, was_read = each.path, (each.path, each.version) in read
            if each.kind == READ:
                read.add((path, each.version))
            elif each.kind in CHANGES and path not in changed:
                changed.add(path)
                is_lost = (
                    version_of(path) != each.version if was_read else not os.path.lexists(path)
                )
                if each.kind == REPLACED and is_lost and not self.copy_in(each):
                    lost[path] = each.version if was_read else None
        return lost

    def undo(self, checkpoint: int, lost: list[str], repeated: list[Entry]) -> list[Entry]:
        """Takes back this rank's changes since then, and the appends that its set-up has
        `repeated`. Returns its entries since then.
        """
        since = self.own_since(checkpoint)
        staying = self._staying([*since.values()], checkpoint, lost)
        lengths: dict[str, int] = {}  # before any rank's appends
        for each in [*self.entries(), *repeated]:
            if each.kind == APPENDED and each.checkpoint >= checkpoint:
                lengths[each.path] = min(each.detail[0], lengths.get(each.path, each.detail[0]))
        for each in reversed(repeated):
            with contextlib.suppress(OSError):
                self._take_back(each, lengths)
        marker = _marker([*since.values()])
        for number, entry in reversed(since.items()):
            # A later successor needs these too, if this process does not get as far.
            is_observation = entry.kind in (READ, MISSED) and entry.checkpoint == checkpoint
            if entry.kind in (APPENDED_BY_THREAD, PRUNED) or (
                is_observation and entry.path != marker
            ):
                continue
            paths = [entry.path, str(entry.detail)]
            stays = entry.kind not in (ADDED, APPENDED) and not staying.isdisjoint(paths)
            if entry.path != marker and not stays:
                with contextlib.suppress(OSError):
                    self._take_back(entry, lengths)
            self.write(Entry(UNDONE, "", checkpoint, 0, detail=number))
        return [each for each in since.values() if each.path != marker or each.kind in CHANGES]

    def _staying(self, own: list[Entry], checkpoint: int, lost: list[str]) -> set[str]:
        """The paths that are not put back as they were."""
        # A file that another rank or program has written too has more than this rank's changes.
        last = {each.path: each for each in own if each.kind in (*CHANGES, LEFT)}
        left = (each for each in last.values() if each.kind == LEFT)
        paths = {each.path for each in left if each.version != version_of(each.path)}
        for each in self.entries():
            if each.rank != self._rank and each.checkpoint >= checkpoint and each.kind in CHANGES:
                paths.add(each.path)
        if any(each.kind == PRUNED for each in own):  # what those were made of may be gone
            paths.update(last)
        if lost:  # a new file may be all that is left of those, also if a child has read them
            paths.update(lost, (each.path for each in own if each.kind == CREATED))
            # Such a child would take a part of their folder for the whole.
            folders = {each.path for each in own if each.kind == REMOVED_FOLDER}
            folders &= {folder for path in lost for folder in parents(path)}
            folders -= {at for each in own if each.kind == READ for at in parents(each.path)}
            paths.update(at for at in last if not folders.isdisjoint([at, *parents(at)]))
        return paths

    def _take_back(self, entry: Entry, lengths: dict[str, int]) -> None:
        """The change may not have been made."""
        path, now = entry.path, version_of(entry.path)
        if entry.kind == CREATED or (entry.kind == ADDED and now and not now[1]):
            os.remove(path)
        elif entry.kind == ADDED:
            os.rmdir(path)
        elif entry.kind == APPENDED and now:
            _cut_out(path, lengths[path], *entry.detail)
        elif entry.kind == MOVED and not os.path.lexists(path):
            os.rename(entry.detail, path)
        elif entry.kind == REMOVED_FOLDER:
            os.makedirs(path, exist_ok=True)
        elif entry.kind == REPLACED and now != entry.version and (copy := self.copy_in(entry)):
            shutil.copy2(copy, path)


def describe_appended(descriptor: int, data: bytes) -> tuple[int, str, int, int]:
    return os.fstat(descriptor).st_size, data[:_HEAD].hex(), len(data), zlib.crc32(data)


def _cut_out(path: str, earliest: int, start: int, head: str, size: int, checksum: int) -> None:
    """What others have appended since stays."""
    with open(path, "r+b") as file:
        with contextlib.suppress(OSError):  # some file servers have no locks
            fcntl.flock(file, fcntl.LOCK_EX)  # other restarted ranks cut their lines too
        latest, first = os.fstat(file.fileno()).st_size - size, bytes.fromhex(head)
        if latest < earliest or not size:
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
            if zlib.crc32(whole[start : start + size]) != checksum:  # a cut has moved them
                start = whole.rfind(first, earliest, latest + len(first))
            while start >= 0 and zlib.crc32(whole[start : start + size]) != checksum:
                start = whole.rfind(first, earliest, start + len(first) - 1)
        if start >= 0:
            # To the very end, as another program may append meanwhile.
            while rest := os.pread(file.fileno(), SMALL, start + size):
                start += os.pwrite(file.fileno(), rest, start)
            file.truncate(start)


def _marker(entries: list[Entry]) -> str | None:
    """A tiny file whose making or removal was a process's last change, and guarded no other.

    A script that crashes on purpose has one, so as to crash only once. So it stays as it is.
    """
    events = [each for each in entries if each.kind not in (READ, APPENDED_BY_THREAD)]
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
