"""A template: a fork of the trainer that sleeps until reknit-exec makes it the next trainer.

exec/template.h has the other side. A template that exits only makes the next restart a cold one.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from . import headroom
from .lazy_imports import Notes

_SIGNAL = signal.SIGRTMIN + 1
_RESERVE = 1 << 30  # bytes that must stay free beside a template
_FASTEST_GROWTH = 10 << 30  # bytes a second, by which a template times its looks at free memory
_PR_SET_PDEATHSIG = 1
_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)  # PyArrow's allocator does without it in a fork
# How a template shows in `top`, and that the kernel kills it first.
_MARKS = {Path("/proc/self/comm"): "reknit-template", Path("/proc/self/oom_score_adj"): "1000"}

_libc = ctypes.CDLL(None)


class Templates:
    def __init__(self, parent: int, descriptors: set[str], is_current: Callable[[], bool]) -> None:
        self._parent, self._descriptors, self._is_current = parent, descriptors, is_current
        self.notes = Notes()

    def renew(self) -> bool:
        """Returns False in this trainer, and later True in each one that goes on from here."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        restarted = False
        try:
            while (template := self._try_to_fork()) is None:
                restarted = True
                self.notes.close()
                self.notes = Notes()
            if template or restarted:
                _libc.sigqueue(self._parent, _SIGNAL, ctypes.c_void_p(template))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return restarted

    def _try_to_fork(self) -> int | None:
        """Returns the template's PID, or 0 for none. In the template, None once it is woken."""
        try:
            if self._holds_something() or headroom.free_bytes() < _RESERVE:
                return 0
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            self.notes.on_fork()
            template = _fork_an_orphan()
            # Only now, as OpenBLAS ends its threads for a fork.
            if template and _has_threads():
                os.kill(template, signal.SIGKILL)
                return 0
        except OSError:
            return 0
        if template:
            return template
        try:
            self._sleep()
        except BaseException:
            os._exit(1)
        return None

    def _holds_something(self) -> bool:
        """A file, a socket, a device, or shared memory beyond the notes."""
        shared = Path("/proc/self/maps").read_bytes().count(b" rw-s ")
        return shared > 1 or set(os.listdir("/proc/self/fd")) != self._descriptors

    def _sleep(self) -> None:
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        # An exit handler may remove one that an import made, as Matplotlib's does.
        folders = list(filter(os.path.isdir, os.environ.values()))
        unmarked = {path: path.read_text().removesuffix("\n") for path in _MARKS}
        for path, text in _MARKS.items():
            path.write_text(text)
        while True:
            free = headroom.free_bytes()
            if free < _RESERVE or os.getppid() != self._parent:
                os._exit(1)
            # Signals to the whole process group were meant for the present trainer.
            taken = signal.sigtimedwait(signal.valid_signals(), min(free / _FASTEST_GROWTH, 1))
            if taken and (taken.si_signo, taken.si_pid) == (_SIGNAL, self._parent):
                break
            may_grow = free > 2 * _RESERVE
            while may_grow and not signal.sigpending() and self.notes.import_one():
                if self._holds_something() or _has_threads():
                    os._exit(1)
        if not all(map(os.path.isdir, folders)) or not self._is_current():
            os._exit(1)
        for path, text in unmarked.items():
            path.write_text(text)


def _fork_an_orphan() -> int:
    """As os.fork, but reknit-exec inherits the child, and the script never sees it as its own."""
    reader, writer = os.pipe()
    with open(reader, "rb", 0) as source, open(writer, "wb", 0) as sink, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of threads, which the caller looks for
        if middle := os.fork():
            sink.close()
            with contextlib.suppress(ChildProcessError):  # if SIGCHLD is ignored
                os.waitpid(middle, 0)
            if not (answer := source.read(16)):
                raise ChildProcessError
            return int(answer)
        middle, orphan = os.getpid(), -1
        try:
            if orphan := os.fork():
                sink.write(b"%d" % orphan)
        finally:
            if orphan:
                os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)
    return 0


def _has_threads() -> bool:
    """One that has been joined is listed for a moment longer."""
    for _ in range(20):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
            if sum(name not in _FORK_SAFE_THREADS for name in names) == 1:
                return False
        time.sleep(0.005)
    return True
