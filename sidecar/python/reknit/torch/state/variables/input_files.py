"""Files that the loop reads. A restarted rank opens each again, and must find its place in it."""

import contextlib
import fcntl
import io
import mmap
import os
import stat
from typing import Any, NoReturn

from ...._launch import reports

FILES = (io.IOBase, mmap.mmap)


def is_readable(value: Any) -> bool:
    try:
        return not value.closed and (isinstance(value, mmap.mmap) or value.readable())
    except ValueError:  # a wrapper whose file was detached
        return False


def is_input(value: Any) -> bool:
    """Whether it is an open file that can only be read, or that is being read by `next`."""
    if not (issubclass(type(value), io.IOBase) and is_readable(value)):
        return False
    return not value.writable() or (value.seekable() and position_of(value) is None)


def position_of(file: Any) -> int | None:
    """None for a pipe, and for a text file that is read by `next` or `for`."""
    try:
        return file.tell() if isinstance(file, mmap.mmap) or file.seekable() else None
    except (OSError, ValueError):
        return None


def size_of(file: Any) -> int | None:
    """Of one that can be written too."""
    if isinstance(file, mmap.mmap) or not file.writable() or (at := position_of(file)) is None:
        return None
    with contextlib.suppress(OSError):  # it may be in memory
        file.flush()
        return os.fstat(file.fileno()).st_size
    size: int = file.seek(0, os.SEEK_END)
    file.seek(at)
    return size


def of_descriptor(number: int) -> io.FileIO | None:
    """If it is that of a file, pipe or socket that can be read."""
    try:
        access, mode = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE, os.fstat(number).st_mode
    except (OSError, OverflowError, ValueError):
        return None
    if access == os.O_WRONLY or not (
        stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
    ):
        return None
    is_written_too = access == os.O_RDWR and stat.S_ISREG(mode)
    return io.FileIO(number, "r+" if is_written_too else "r", closefd=False)


def describe(file: Any) -> tuple[Any, ...]:
    """For `reopen`. The file is one that the loop has opened."""
    binary = file.buffer if type(file) is io.TextIOWrapper else file
    is_plain = type(getattr(binary, "raw", binary)) is io.FileIO and not isinstance(file.name, int)
    options = (
        {"mode": "rb"} if binary is file else {"encoding": file.encoding, "errors": file.errors}
    )
    return str(getattr(file, "name", "")), position_of(file), options if is_plain else None


def reopen(name: str, position: int | None, options: dict[str, Any] | None) -> Any:
    if position is None or options is None or not os.path.isfile(name):
        return LostFile(name, position)
    file = open(name, **options)  # noqa: SIM115
    file.seek(position)
    return file


class LostFile:
    """On a restarted rank, stands for one that cannot be opened again, such as a compressed one."""

    def __init__(self, name: str, position: int | None) -> None:
        self.name, self.position = name, position

    def close(self) -> None:
        pass

    def _fail(self, *_: object) -> NoReturn:
        reports.fail_job(
            f"the loop opened the file {self.name!r} and reads it across iterations, and a "
            "restarted rank cannot open it again: open it before the loop"
        )

    read = readline = readlines = readinto = seek = tell = fileno = __iter__ = __next__ = _fail


def prefer_open(saved: Any, present: Any) -> Any:
    """The script's own has all its options, which `reopen` cannot know."""
    position = saved.position if isinstance(saved, LostFile) else position_of(saved)
    if position is None or not is_input(present) or str(getattr(present, "name", "")) != saved.name:
        return saved
    saved.close()
    present.seek(position)
    return present
