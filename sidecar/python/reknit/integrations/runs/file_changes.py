"""The script's use of files since the last checkpoint, which a restarted rank repeats.

That rank takes its own changes back. Other ranks' changes stay, so it is shown what its predecessor
saw, from their copies. Where that cannot be done, it fails the job.
"""

import collections
import contextlib
import errno
import os
import threading
import time
import weakref
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from ..._core.world import World
from ..._launch import reports, warm
from . import file_calls, repeated_appends, undo_log
from .file_calls import Handler, Listing, Stock
from .repeated_appends import ThreadsAppends, is_of_logging
from .undo_log import (
    ADDED,
    APPENDED,
    APPENDED_BY_THREAD,
    CHANGES,
    CREATED,
    LEFT,
    MISSED,
    MOVED,
    READ,
    REMOVED_FOLDER,
    REPLACED,
    Entry,
    UndoLog,
    Version,
    version_of,
)

CLOCK_TICK = 10**7  # by which a file's time may lag, in nanoseconds
_MOST_OBSERVATIONS = 1024  # an evaluation may read a file for each sample


def process_start() -> int:
    if warm.woken_at:
        return warm.woken_at - CLOCK_TICK
    with open("/proc/self/stat") as file:
        ticks = int(file.read().rpartition(")")[2].split()[19])
    booted = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    return booted + ticks * 10**9 // os.sysconf("SC_CLK_TCK") - CLOCK_TICK


def _identity(path: str, size: int) -> int | None:
    """A small file's checksum. For a large one, its folder's inode, which tells disks apart."""
    with contextlib.suppress(OSError):
        if size > undo_log.SMALL:
            return os.stat(os.path.dirname(path)).st_ino
        return zlib.crc32(Path(path).read_bytes())
    return None


class FileChanges(Handler):
    def __init__(self, world: World) -> None:
        self._world = world
        # Checkpoints keep it: where the log is, and the number and time of the checkpoint.
        self.kept = SimpleNamespace(output="", name="", checkpoint=0, time=0)
        self._log: UndoLog | None = None
        self._own_place = {"output": "", "name": ""}  # where this job would begin a log
        self._goes_elsewhere = False  # than the job from whose checkpoint it goes on
        self._process, self._process_began = os.getpid(), process_start()
        self._first_call = self._undone_at = 0
        self._reads: collections.Counter[str] = collections.Counter()
        self._hits: set[str] = set()
        self._observations = 0
        self._open: weakref.WeakSet[Any] = weakref.WeakSet()
        self._thread, self._among_threads = threading.get_ident(), threading.RLock()
        # None until there is a log. An entry would make a lost one look whole.
        self._by_threads: dict[str, ThreadsAppends] | None = None
        self._undone: collections.Counter[tuple[str, int]] = collections.Counter()  # path and kind
        self._repeats = self._has_lost_log = self._drops_appends = False
        self._earlier_reads: dict[str, list[Entry]] = {}
        self._earlier_misses: collections.Counter[str] = collections.Counter()

    def begin(self, output: str, name: str) -> None:
        self._own_place, self._log = {"output": output, "name": name}, None
        vars(self.kept).update(self._own_place)

    @property
    def log(self) -> UndoLog:
        self._log = self._log or UndoLog(self.kept.output, self.kept.name, self._world.rank)
        return self._log

    def close(self) -> tuple[Path, Path]:
        """Returns the log's folders. Python closes files too late for an entry to be written."""
        self._flush()
        for file in self._open_files():
            with contextlib.suppress(ValueError, TypeError):  # detached
                vars(file_calls.raw_of(file)).pop("write", None)
                vars(file_calls.raw_of(file)).pop("close", None)
        return self.log.folder, self.log.private_folder

    def _open_files(self) -> list[Any]:
        with self._among_threads:
            return [*self._open]

    def _flush(self) -> None:
        for file in self._open_files():
            with contextlib.suppress(OSError, ValueError):
                file.flush()

    def drop_appends(self, *, drops: bool) -> None:
        """To the files that are open, while this rank passes over finished runs."""
        self._flush()
        self._drops_appends = drops

    def before_checkpoint(self, *, ends_steps: bool) -> None:
        self._flush()  # or what is not repeated would be lost with the process, or taken back
        if self._goes_elsewhere:
            vars(self.kept).update(self._own_place)
        self.kept.checkpoint, self.kept.time = self.kept.checkpoint + 1, time.time_ns()
        self._repeats = self._has_lost_log = False
        self._earlier_reads, self._earlier_misses = {}, collections.Counter()
        self._by_threads = self._by_threads or {}
        self._reads.clear()
        self._hits.clear()
        self._observations = 0
        if ends_steps:  # so that a successor can tell an empty log from a lost one
            with file_calls.unhandled():
                self.log.write()

    def pass_checkpoint(self) -> None:
        with file_calls.unhandled():
            self.log.pass_checkpoint(self.kept.checkpoint)

    def count_calls_from_here(self) -> None:
        self._first_call += self._calls()

    def undo(self, *, is_new_job: bool) -> None:
        """In a restarted rank. A new job's script, and its inputs, may have been mended."""
        self._undone_at = time.time_ns() - CLOCK_TICK
        if is_new_job and self.kept.output != self._own_place["output"]:
            self._goes_elsewhere = True  # the other's files are not its own, nor is that log
            self.begin(**self._own_place)
        with self._among_threads, file_calls.unhandled():  # a cut must not race an append
            self._has_lost_log = not (self.log.reaches(self.kept.checkpoint) or is_new_job)
            lost = self.log.lost_files(self.kept.checkpoint)
            for path, read in lost.items():
                # What was made of such a file cannot be made again, so nothing is taken back.
                if read and read[0] < self.kept.time and not os.path.lexists(path):
                    return self.log.clear() if is_new_job else self._fail(path)
            self._expect_threads_appends()  # before their bytes move
            repeated = repeated_appends.in_set_up.take_repeated(self.kept.checkpoint)
            undone = self.log.undo(self.kept.checkpoint, [*lost], [] if is_new_job else repeated)
        self._undone = collections.Counter((each.path, each.kind) for each in undone)
        self._repeats = True
        for each in undone if not is_new_job else ():
            if each.kind == READ and each.checkpoint == self.kept.checkpoint:
                self._earlier_reads.setdefault(each.path, []).append(each)
            elif each.kind == MISSED and each.checkpoint == self.kept.checkpoint:
                self._earlier_misses[each.path] += 1

    def _expect_threads_appends(self) -> None:
        by_path = collections.defaultdict(list)
        for each in self.log.own_since(self.kept.checkpoint).values():
            if each.kind == APPENDED_BY_THREAD:
                by_path[each.path].append(each)
        self._by_threads = {path: ThreadsAppends(path, each) for path, each in by_path.items()}

    def copy_of(self, path: str, version: Version) -> str | None:
        """One that any rank made as it replaced or removed that version."""
        found = (e for e in self.log.entries_under(path) if (e.path, e.version) == (path, version))
        return next(filter(None, map(self.log.copy_in, found)), None)

    def _calls(self) -> int:
        session = self._world._session
        return session.started - session.addressed_calls - self._first_call

    def _entry(self, kind: int, path: str, version: Any = None, detail: Any = None) -> Entry:
        return Entry(kind, path, self.kept.checkpoint, self._calls(), version, detail)

    def _note(self, kind: int, path: str, version: Any = None, detail: Any = None) -> None:
        if self.kept.checkpoint and os.getpid() == self._process:
            self.log.write(self._entry(kind, path, version, detail))

    def _observe(self, kind: int, path: str, version: Version | None = None) -> None:
        self._observations += 1
        if self._observations <= _MOST_OBSERVATIONS:
            self._note(kind, path, version, version and _identity(path, version[1]))

    def _by_others(self, path: str) -> list[Entry]:
        """Their changes to it, or below it, since the checkpoint that this rank goes on from."""
        return [
            each
            for each in (self.log.entries_under(path) if self._repeats else ())
            if each.rank != self._world.rank and each.checkpoint == self.kept.checkpoint
            if each.kind in CHANGES
        ]

    def _changed_later(self, path: str) -> bool:
        """By another rank, after a collective that this one has yet to repeat."""
        calls = self._calls()
        return any(each.calls > calls and not each.is_undone for each in self._by_others(path))

    def _fail(self, path: str) -> NoReturn:
        cure = "leave it as it is, and write any new contents under another name"
        if self._has_lost_log:
            cure = f"keep {self.kept.output} on a volume that outlives a pod"
        reports.fail_job(
            f"a restarted rank repeats the code after a training, and needs {path} as it was "
            f"then, but it has changed since: {cure}"
        )

    def _check_without_log(self, path: str) -> None:
        version = version_of(path) if self._has_lost_log else None
        if version and self.kept.time < version[0] < self._process_began:
            self._fail(path)

    def path_to_read(self, path: str) -> str:
        self._check_without_log(path)
        turn, earlier = self._reads[path], self._earlier_reads.get(path, [])
        version = version_of(path)
        if turn < len(earlier):
            self._reads[path] += 1
            return path if version == earlier[turn].version else self._as_read(earlier[turn])
        if version:
            self._reads[path] += 1
            self._observe(READ, path, version)
        return path

    def _as_read(self, read: Entry) -> str:
        path = read.path
        if copy := self.copy_of(path, read.version):
            return copy
        self._roll_back_if_another_repeats(path)
        if not (version := version_of(path)):
            self._fail(path)
        is_same = _identity(path, version[1]) == read.detail
        if version[1] <= undo_log.SMALL:
            if is_same:
                return path
            is_own = version[0] >= self._undone_at
        else:  # which the script's first lines may have fetched again, or a new pod's
            is_own = version[0] >= self._process_began or not is_same
        is_written_again = is_own or any(each.is_undone for each in self._by_others(path))
        return path if is_written_again and not self._changed_later(path) else self._fail(path)

    def _roll_back_if_another_repeats(self, path: str) -> None:
        """A replayed barrier does not wait for a restarted rank that has yet to write it again."""
        others = self._by_others(path) if self._world.replaying else []
        if others and all(each.is_undone for each in others) and others[0].calls < self._calls():
            self._world._lending.roll_back(f"{path} changed as a restarted rank read it again")

    def stat(self, stock: Stock, path: str) -> Any:
        if self._earlier_misses[path]:
            self._earlier_misses[path] -= 1
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        try:
            found = stock(path)
        except FileNotFoundError:
            if stand_in := self._removed_by_another(path):
                return stock(stand_in)
            self._roll_back_if_another_repeats(path)
            if path not in self._hits:
                self._observe(MISSED, path)
            raise
        self._hits.add(path)
        return found

    def _removed_by_another(self, path: str) -> str | None:
        """Returns something of the same kind, if it was there at this point."""
        calls = self._calls()
        later = [e for e in self._by_others(path) if e.calls > calls and not e.is_undone]
        later = [each for each in later if each.path == path]
        if not later or later[0].kind not in (REPLACED, MOVED, REMOVED_FOLDER):
            return None
        if later[0].kind == REMOVED_FOLDER:
            return str(self.log.folder)
        return self.log.copy_in(later[0]) or self._fail(path)

    def listing(self, path: str) -> Listing | None:
        if not os.path.isdir(os.path.join(path, self.kept.name)):
            return None
        with os.scandir(path) as entries:
            return {each.name: each.is_dir() for each in entries if each.name != self.kept.name}

    def _replacing(self, path: str) -> list[Entry]:
        """A large file is seldom read before it is replaced, and then needs no copy."""
        if not (version := version_of(path)):
            return []
        is_needed = version[1] <= undo_log.SMALL or path in self._reads
        return [self._entry(REPLACED, path, version, is_needed and self.log.copy(path, version[1]))]

    def path_to_write(self, path: str, mode: str) -> str:
        if "w" not in mode:
            self._check_without_log(path)
        if "a" not in mode and os.path.isfile(path) and self._changed_later(path):
            return self._fail(path) if "r" in mode else str(self.log.folder / "discarded")
        if "r" in mode and self.path_to_read(path) != path:
            self._fail(path)
        if not os.path.lexists(path):
            self._note(ADDED if "a" in mode else CREATED, path)
        elif "a" not in mode and "x" not in mode:
            self.log.write(*self._replacing(path))
        return path

    def is_other_thread(self) -> bool:
        return threading.get_ident() != self._thread

    def opened(self, path: str, file: Any) -> None:
        if file in self._open or not version_of(path):
            return
        raw = file_calls.raw_of(file)
        write, close = raw.write, raw.close

        def note_and_write(data: Any) -> Any:
            if os.getpid() != self._process or is_of_logging(raw):
                return write(data)
            data = memoryview(data).tobytes()
            if self.is_other_thread():
                return self._append_in_other_thread(path, raw, write, data)
            if self._drops_appends:
                return len(data)
            with file_calls.unhandled():
                self._note(APPENDED, path, None, undo_log.describe_appended(raw.fileno(), data))
            return write(data)

        def close_and_note() -> None:
            close()
            vars(raw).pop("write", None)
            if vars(raw).pop("close", None) and not self.is_other_thread():
                with file_calls.unhandled():
                    self._note(LEFT, path, version_of(path))

        with self._among_threads:
            self._open.add(file)
        vars(raw).update({"write": note_and_write} if "a" in raw.mode else {}, close=close_and_note)

    def _append_in_other_thread(self, path: str, raw: Any, write: Stock, data: bytes) -> Any:
        with self._among_threads, file_calls.unhandled():
            if self._by_threads is None:
                repeated_appends.in_set_up.keep(path, raw, data)
                return write(data)
            earlier = self._by_threads.get(path)
            left = earlier.left_to_write(data, self.kept.checkpoint) if earlier else data
            if left:
                detail = undo_log.describe_appended(raw.fileno(), left)
                self._note(APPENDED_BY_THREAD, path, None, detail)
            return max(len(data) - len(left) + write(left), 0)

    def adding(self, path: str) -> bool:
        if is_new := not os.path.lexists(path):
            self._note(ADDED, path)
        return is_new

    def create(self, stock: Stock, path: str) -> Any:
        is_new, descriptor = self.adding(path), stock(path)
        if is_new:
            self._note(LEFT, path, version_of(path))
        return descriptor

    def mkdir(self, stock: Stock, path: str) -> None:
        if self.adding(path) or not self._repeat(path, ADDED):
            stock(path)
        else:  # it has more than this rank's files
            self._note(ADDED, path)

    def _repeat(self, path: str, kind: int) -> bool:
        """Whether the predecessor made such a change. It says so once."""
        if found := self._repeats and self._undone[path, kind] > 0:
            self._undone[path, kind] -= 1
        return found

    def _removing(self, path: str) -> list[Entry]:
        """A link's target stays as it is."""
        if os.path.islink(path):
            return [self._entry(REPLACED, path, (self.kept.time, 0))]
        return self._replacing(path)

    def remove(self, stock: Stock, path: str) -> None:
        is_folder = os.path.isdir(path) and not os.path.islink(path)
        if is_folder and os.access(path, os.R_OK) and {*os.listdir(path)} - {self.kept.name}:
            stock(path)  # which fails
        else:
            self.remove_tree(stock, path)

    def remove_tree(self, stock: Stock, path: str) -> None:
        if self._changed_later(path):
            self._fail(path)
        if not os.path.lexists(path):
            if not (self._repeat(path, REPLACED) or self._repeat(path, REMOVED_FOLDER)):
                stock(path)
            return
        self.log.move_out_of(path)
        entries = self._removing(path)
        for folder, _, names in os.walk(path, topdown=False) if not os.path.islink(path) else ():
            entries += [each for name in names for each in self._removing(f"{folder}/{name}")]
            entries.append(self._entry(REMOVED_FOLDER, folder))
        self.log.write(*entries)
        try:
            stock(path)
        finally:  # so that a file which is there later is known for another's
            self.log.write(*(self._entry(LEFT, each.path) for each in entries))

    def rename(self, stock: Stock, source: str, target: str) -> None:
        if self._changed_later(source) or self._changed_later(target):
            self._fail(target)
        # The log does not see a link being made, so the script could not make it again.
        if os.path.islink(source) or not os.path.exists(source):
            stock(source, target)
            return
        self.log.move_out_of(source)
        self.log.write(*self._removing(target), self._entry(MOVED, source, None, target))
        stock(source, target)
        self._note(LEFT, target, version_of(target))


class Appends(Handler):
    """For the steps of a training, which write all other files alike when they are repeated."""

    def __init__(self, changes: FileChanges) -> None:
        self._changes = changes

    def path_to_write(self, path: str, mode: str) -> str:
        self._changes.adding(path)
        return path

    def opened(self, path: str, file: Any) -> None:
        self._changes.opened(path, file)
