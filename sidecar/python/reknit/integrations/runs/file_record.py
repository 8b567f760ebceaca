"""The files of the code between two runs, which a restarted rank repeats long after.

Later runs may have replaced or removed them, and a recorded barrier does not wait for the rank that
writes one. So the rank reads from the record what it read at first, and leaves alone every file
that has changed since its first process came to write it.
"""

import collections
import contextlib
import dataclasses
import errno
import itertools
import os
import shutil
import tempfile
import time
import weakref
import zlib
from typing import Any

import numpy as np

from ..._core.arguments import Array
from ..._core.world import World
from ..._launch import reports
from .file_calls import Handler, Listing, Stock
from .file_changes import CLOCK_TICK, FileChanges, process_start
from .undo_log import Version, parents, version_of

Checksum = tuple[int, int]  # with the size

_COPIED_AS_READ = 4 << 20  # bytes, in case they are appended to, or written by another program
_MOST_INPUTS = 1024  # are checked; an evaluation may read a whole data set
_MOST_SHARE = 4  # what only some ranks have read is sent to all, through 1/4 of `memory` at most


@dataclasses.dataclass
class FileRecord:
    """All by path."""

    # Each read's contents, or their checksum if they could not be kept, or None if not even that.
    reads: dict[str, list[Array | Checksum | None]] = dataclasses.field(default_factory=dict)
    misses: dict[str, int] = dataclasses.field(default_factory=dict)  # before it was found
    listings: dict[str, list[Listing]] = dataclasses.field(default_factory=dict)  # of their folders
    replaced: dict[str, Checksum] = dataclasses.field(default_factory=dict)  # by the first write
    inputs: dict[str, Checksum | None] = dataclasses.field(default_factory=dict)  # of their heads


def _contents(path: str) -> Array:
    return np.asarray(np.memmap(path, np.uint8, "c")) if os.path.getsize(path) else np.zeros(0, "B")


def _checksum(contents: Array) -> Checksum:
    return len(contents), zlib.crc32(contents.data)


def _checksum_of(path: str) -> Checksum | None:
    """Not through a mapping, which ends the process if another rank cuts the file short."""
    size = crc = 0
    if not os.path.isfile(path):
        return None
    with contextlib.suppress(OSError), open(path, "rb") as file:
        while piece := file.read(1 << 20):
            size, crc = size + len(piece), zlib.crc32(piece, crc)
    return size, crc


def _checksum_of_head(path: str) -> Checksum | None:
    """With the whole file's size."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fstat(file.fileno()).st_size, zlib.crc32(file.read(1 << 20))
    return None


class Recorder(Handler):
    """Most scripts train once, so it copies little before it is known to be needed.

    It passes each call on to `changes`, which copies a large file if the script replaces it.
    """

    def __init__(self, changes: FileChanges, since: int, room: int) -> None:
        """Files older than `since` are inputs, which seldom change. `room` is for large ones."""
        self._changes = changes
        self._since, self._room, self._room_for_copies = since, room, _COPIED_AS_READ
        self._reads: list[tuple[str, Version]] = []
        self._inputs: dict[str, Version] = {}
        self._copies: dict[tuple[str, Version], Array] = {}
        self._misses: collections.Counter[str] = collections.Counter()
        self._hits: set[str] = set()
        self._listings: dict[str, list[Listing]] = {}
        self._found: dict[str, Checksum | None] = {}
        self._from_copies: set[str] = set()

    def path_to_read(self, path: str) -> str:
        source = self._changes.path_to_read(path)
        if source != path:
            self._from_copies.add(path)
        if not (version := version_of(source)):
            return source
        if version[0] < self._since and path not in self._found:
            self._inputs[path] = version
            return source
        self._reads.append(read := (path, version))
        self._hits.add(path)
        if read not in self._copies and version[1] <= self._room_for_copies:
            with contextlib.suppress(OSError):
                self._copies[read] = np.fromfile(source, np.uint8)
                self._room_for_copies -= version[1]
        return source

    def _note_write(self, path: str) -> None:
        if path not in self._found:
            self._found[path] = _checksum_of(path)

    def path_to_write(self, path: str, mode: str) -> str:
        self._note_write(path)
        return self._changes.path_to_write(path, mode)

    def opened(self, path: str, file: Any) -> None:
        self._changes.opened(path, file)

    def create(self, stock: Stock, path: str) -> Any:
        return self._changes.create(stock, path)

    def mkdir(self, stock: Stock, path: str) -> None:
        self._changes.mkdir(stock, path)

    def remove(self, stock: Stock, path: str) -> None:
        self._changes.remove(stock, path)

    def remove_tree(self, stock: Stock, path: str) -> None:
        self._changes.remove_tree(stock, path)

    def rename(self, stock: Stock, source: str, target: str) -> None:
        self._note_write(target)
        self._changes.rename(stock, source, target)

    def stat(self, stock: Stock, path: str) -> Any:
        try:
            found = self._changes.stat(stock, path)
        except FileNotFoundError:
            self._misses[path] += path not in self._hits
            raise
        self._hits.add(path)
        return found

    def listing(self, path: str) -> Listing | None:
        shown = self._changes.listing(path)
        with contextlib.suppress(OSError):
            if os.stat(path).st_mtime_ns >= self._since:
                with os.scandir(path) as entries:
                    found = {entry.name: entry.is_dir() for entry in entries}
                self._listings.setdefault(path, []).append(found if shown is None else shown)
        return shown

    def check_replayed_reads(self, world: World) -> None:
        """For a rank that replays this code with no record. Its barriers wait for nobody, so it may
        read a file as another restarted rank writes it. A rollback has them wait again.
        """
        unordered: list[tuple[str, Version]] | None = None
        checks = world._session.before_call

        def check() -> None:
            nonlocal unordered
            if unordered is not None:  # all ranks have caught up, and made their writes
                del checks[Recorder]
            elif not world.replaying:
                unordered = [each for each in self._reads if each[0] not in self._from_copies]
            for path, version in unordered or ():
                if path not in self._found and version_of(path) not in (version, None):
                    checks.pop(Recorder, None)
                    world._lending.roll_back(f"{path} changed as a restarted rank read it again")

        checks[Recorder] = check

    def finish(self, world: World) -> FileRecord:
        """A collective."""
        world.barrier()  # after which no rank writes
        self._reads[:0] = [each for each in self._inputs.items() if version_of(each[0]) != each[1]]
        for read in dict.fromkeys(self._reads):
            if read not in self._copies and read[1][1] <= self._room:
                is_there = version_of(read[0]) == read[1]
                if source := read[0] if is_there else self._changes.copy_of(*read):
                    self._copies[read] = _contents(source)
                    self._room -= len(self._copies[read])
        sums = {read: _checksum(contents) for read, contents in self._copies.items()}
        ranks: list[Any] = world.allgather_object(sorted({*sums.values()}))
        common = set(ranks[0]).intersection(*ranks)
        room = world._lending.memory // (_MOST_SHARE * world.size)
        kept: dict[tuple[str, Version], Any] = {}
        for read in sorted(sums, key=sums.__getitem__):
            room -= 0 if sums[read] in common else sums[read][0]
            kept[read] = self._copies[read] if sums[read] in common or room >= 0 else sums[read]
        record = FileRecord()
        for read in self._reads:
            path, version = read
            if read not in kept:
                kept[read] = _checksum_of(path) if version_of(path) == version else None
            record.reads.setdefault(path, []).append(kept[read])
        for path in itertools.islice(filter(os.path.isfile, self._inputs), _MOST_INPUTS):
            record.inputs[path] = _checksum_of_head(path)
        record.misses = dict(+self._misses)
        folders = {folder for path in record.reads for folder in parents(path)}
        record.listings = {path: each for path, each in self._listings.items() if path in folders}
        for path, found in self._found.items():
            if found and found != _checksum_of(path):
                record.replaced[path] = found
        return record


def _fail_for(path: str) -> None:
    reports.fail_job(
        f"a restarted rank needs {path} as the script read it between two trainings, but it has "
        "changed since, and no copy was kept: leave that file as it is"
    )


class Replayer(Handler):
    """A write goes to a scratch file, unless the real one is missing, as on a new pod's disk, or is
    as the first process found it, as when the script's first lines have just made it anew.
    """

    def __init__(self, changes: FileChanges) -> None:
        self._changes = changes
        self._began = time.time_ns() - CLOCK_TICK
        self._process_began = process_start()
        self._scratch = tempfile.TemporaryDirectory()
        self._names = (f"{self._scratch.name}/{number}" for number in itertools.count())
        self._own: set[str] = set()  # files and folders that it writes in earnest
        self._diverted: dict[str, str] = {}
        self._extended: set[str] = set()  # scratch files that began as copies of the real ones
        self._open: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._served: dict[int, str] = {}  # scratch files with recorded contents, by their id
        self.follow(FileRecord())

    def follow(self, record: FileRecord) -> None:
        for path in self._served.values():
            os.remove(path)
        self._served.clear()
        self._record, self._turns = record, collections.Counter[str]()
        self._folders = {folder for path in record.reads for folder in parents(path)}

    def close(self) -> None:
        """A log that the script has opened goes on at the end of the real one."""
        for file, path in [*self._open.items()]:
            if not file.closed:
                file.flush()
                with open(path, "a+b" if file.readable() else "ab") as real:
                    os.dup2(real.fileno(), file.fileno(), inheritable=False)
        for path, copy in self._diverted.items():
            if copy not in self._extended and self._is_cut_short(path, copy):
                shutil.copyfile(copy, path)
        self._scratch.cleanup()

    def _is_cut_short(self, path: str, copy: str) -> bool:
        """By the loss of an earlier process, as it wrote the file again."""
        real, whole = version_of(path), version_of(copy)
        if not (real and whole and real[0] < self._process_began and real[1] < whole[1]):
            return False
        return _checksum_of(path) == _checksum(_contents(copy)[: real[1]])

    def path_to_read(self, path: str) -> str:
        latest = self._diverted.get(path, path)
        if not (reads := self._record.reads.get(path)):
            self._check_input(path)
            return latest
        read = reads[min(self._turns[path], len(reads) - 1)]
        self._turns[path] += 1
        if isinstance(read, np.ndarray):
            return self._serve(read)
        for each in dict.fromkeys([path, latest]):
            if read and _checksum_of(each) == read:
                return each
        if not (latest != path or (path in self._own and os.path.exists(path))):
            _fail_for(path)
        return latest

    def _check_input(self, path: str) -> None:
        """One that this process has made anew may differ, as by a time stamp."""
        first, now = self._record.inputs.get(path), version_of(path)
        if first and now and now[0] < self._process_began and _checksum_of_head(path) != first:
            _fail_for(path)

    def _serve(self, contents: Array) -> str:
        if id(contents) not in self._served:
            self._served[id(contents)] = next(self._names)
            contents.tofile(self._served[id(contents)])
        return self._served[id(contents)]

    def stat(self, stock: Stock, path: str) -> Any:
        if self._record.misses.get(path):
            self._record.misses[path] -= 1
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if (reads := self._record.reads.get(path)) and not os.path.exists(path):
            read = reads[min(self._turns[path], len(reads) - 1)]
            return stock(self._serve(read) if isinstance(read, np.ndarray) else path)
        is_gone = path in self._folders and not os.path.exists(path)
        return stock(self._scratch.name if is_gone else path)

    def listing(self, path: str) -> Listing | None:
        listings = self._record.listings.get(path, [])
        return listings.pop(0) if listings else self._changes.listing(path)

    def _is_own(self, path: str) -> bool:
        return not self._own.isdisjoint([path, *parents(path)])

    def _claim(self, path: str, mode: str = "w") -> bool:
        """Whether to write it in earnest."""
        if self._is_own(path):
            return True
        if not os.path.lexists(path):
            if os.path.dirname(path) in self._folders:  # which `stat` has shown
                self.mkdir(os.makedirs, os.path.dirname(path))
        elif path in self._diverted:
            return False
        elif os.path.isfile(path):
            if not self._is_made_anew(path, mode):
                return False
        else:
            return not os.path.isdir(path)  # a device or a pipe
        self._own.add(path)
        return True

    def _is_made_anew(self, path: str, mode: str) -> bool:
        found, now = self._record.replaced.get(path), version_of(path)
        if not (found and now):
            return False
        if "a" in mode and now[1] < found[0]:  # a log, which lacks a training's lines too
            return now[0] >= self._process_began
        return now[1] == found[0] and found == _checksum_of(path)

    def path_to_write(self, path: str, mode: str) -> str:
        if self._claim(path, mode) or os.path.isdir(path):
            return path
        if path not in self._diverted or "x" in mode:
            self._diverted[path] = next(self._names)
            if "r" in mode or "a" in mode:
                self._extended.add(shutil.copyfile(path, self._diverted[path]))
        return self._diverted[path]

    def opened(self, path: str, file: Any) -> None:
        if self._changes.is_other_thread():
            self._changes.opened(path, file)
        elif file.name == self._diverted.get(path):
            self._open[file] = path

    def create(self, stock: Stock, path: str) -> Any:
        if not os.path.lexists(path):
            self._claim(path)
        return stock(path)

    def mkdir(self, stock: Stock, path: str) -> None:
        if not os.path.lexists(path):
            self._claim(path)
            with contextlib.suppress(FileExistsError):  # another rank is doing the same
                stock(path)

    def remove(self, stock: Stock, path: str) -> None:
        self._diverted.pop(path, None)
        if self._is_own(path):
            with contextlib.suppress(FileNotFoundError):
                stock(path)
            return
        below = self._own if os.path.isdir(path) else ()
        for each in [own for own in below if own.startswith(f"{path}/")]:
            self.remove(shutil.rmtree if os.path.isdir(each) else os.remove, each)
        with contextlib.suppress(OSError):
            os.rmdir(path)  # if it is empty

    def rename(self, stock: Stock, source: str, target: str) -> None:
        if source in self._diverted:
            shutil.move(self._diverted.pop(source), self.path_to_write(target, "w"))
            return
        # What a library has just written in its own way is this rank's too.
        is_new = not os.path.lexists(target) and (version_of(source) or (0,))[0] >= self._began
        if not ((self._is_own(source) or is_new) and os.path.lexists(source)):
            return
        if self._claim(target):
            stock(source, target)
        elif os.path.isdir(source):
            shutil.rmtree(source)
        else:
            shutil.move(source, self.path_to_write(target, "w"))
