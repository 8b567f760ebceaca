"""Runs a function in forks of this process, so that it leaves no trace here."""

import contextlib
import fcntl
import os
import pickle
import select
import signal
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

T = TypeVar("T")

_PATIENCE = 15.0  # seconds; a fork lacks the threads that the function may wait for


def varies(function: Callable[[], int]) -> bool:
    """Whether two runs give different numbers. False if either fails, or takes too long."""
    first, second = results(function, function)
    return first != second and None not in (first, second)


def result(function: Callable[[], T]) -> T | None:
    return results(function)[0]


def results(*functions: Callable[[], T]) -> list[T | None]:
    """Each runs in a fork of its own. One that fails, or takes too long, gives None."""
    forks = [_start(function) for function in functions]
    deadline, found = time.monotonic() + _PATIENCE, []
    for process, pipe in forks:
        waiting = select.poll()
        waiting.register(pipe, select.POLLIN)
        with open(pipe, "rb") as file:
            is_ready = waiting.poll(1000 * max(0, deadline - time.monotonic()))
            found.append(pickle.load(file) if is_ready and file.peek(1) else None)
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # SIGCHLD may be ignored
            os.kill(process, signal.SIGKILL)
            os.waitpid(process, 0)
    return found


def _start(function: Callable[[], object]) -> tuple[int, int]:
    reading, writing = os.pipe()
    if process := os.fork():
        os.close(writing)
        return process, reading
    try:
        _detach_files(but=writing)
        torch.set_num_threads(1)  # as in a DataLoader's worker: OpenMP does not survive a fork
        result = pickle.dumps(function())
        with open(writing, "wb") as file:
            file.write(result)
    finally:
        os._exit(0)


def _detach_files(but: int) -> None:
    """A fork shares each file's position, and would take its parent's data from a pipe."""
    for path in [*Path("/proc/self/fd").iterdir()]:
        if (number := int(path.name)) == but or not path.exists():
            continue
        is_input = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if is_input and stat.S_ISREG(os.fstat(number).st_mode):
            own = os.open(path, os.O_RDONLY)
            os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
        else:
            own = os.open(os.devnull, os.O_RDWR)
        os.dup2(own, number)
        os.close(own)
