"""Passes one thread's calls on files through a handler: Python's, torch's and safetensors'.

Of the other threads, the handler only learns which files they have opened to append to.
"""

import builtins
import contextlib
import dataclasses
import functools
import gc
import importlib
import importlib.util
import io
import os
import pathlib
import pkgutil
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

Stock = Callable[..., Any]
Listing = dict[str, bool]  # by name, whether it is a folder

_ORIGINS = ("posix", "_io")  # whose functions the import system uses
_CAPABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks)
# What programs keep for themselves, credentials among it. Kubernetes has secrets below "..data".
_SYSTEM: tuple[str, ...] = ("/proc/", "/sys/", "/dev/fd/", "/dev/std", "/etc/", "/run/secrets/")
_SYSTEM += (os.path.expanduser("~/."),)
# Other jobs share a cache of the Hugging Face Hub, wherever it is.
_SYSTEM_PARTS = ("/..", "/torchinductor_", "/models--", "/datasets--")


class _Thread(threading.local):
    is_unhandled = False


_thread = _Thread()
_routing = SimpleNamespace(handler=None, thread=None)


class Handler:
    """Paths are absolute. As it stands, it changes nothing."""

    def path_to_read(self, path: str) -> str:
        return path

    def path_to_write(self, path: str, mode: str) -> str:
        return path

    def opened(self, path: str, file: Any) -> None:
        """A file for writing, perhaps at another path than this."""

    def create(self, stock: Stock, path: str) -> Any:
        """With `os.open`, as for a temporary file or a lock, which must be the real one."""
        return stock(path)

    def stat(self, stock: Stock, path: str) -> Any:
        return stock(path)

    def listing(self, path: str) -> Listing | None:
        """None for what the folder has now."""
        return None

    def mkdir(self, stock: Stock, path: str) -> None:
        stock(path)

    def remove(self, stock: Stock, path: str) -> None:
        """A file, or an empty folder."""
        stock(path)

    def remove_tree(self, stock: Stock, path: str) -> None:
        self.remove(stock, path)

    def rename(self, stock: Stock, source: str, target: str) -> None:
        stock(source, target)


class _StandIn:
    """Like a built-in function, it does not become a method in a class."""

    def __init__(self, stock: Stock, route: Stock) -> None:
        functools.update_wrapper(self, stock, updated=())
        self._stock, self._route, self._process = stock, route, os.getpid()

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        handler, route = _routing.handler, self._route
        if threading.get_ident() != _routing.thread:
            handler, route = route in (_open, _open_to_append) and handler, _open_in_other_thread
        if not handler or _thread.is_unhandled or os.getpid() != self._process:
            return self._stock(*arguments, **options)
        _thread.is_unhandled = True  # for the calls that it makes itself
        try:
            return route(handler, self._stock, *arguments, **options)
        finally:
            _thread.is_unhandled = False

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (f"{self._stock.__module__}:{self._stock.__qualname__}",)


def _scripts_path(path: Any) -> str | None:
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    whole = os.path.abspath(os.fsdecode(path))
    real = os.path.realpath(whole)
    is_system = whole.startswith(_SYSTEM) or real.startswith(_SYSTEM)
    return None if is_system or any(part in real for part in _SYSTEM_PARTS) else whole


def _moved(path: Any, choose: Callable[[str], str]) -> Any:
    """The caller's own argument where it can be, as errors and `file.name` show it."""
    whole = _scripts_path(path)
    return chosen if whole and (chosen := choose(whole)) != whole else path


def _open(
    handler: Handler, stock: Stock, file: Any, mode: str = "r", *rest: Any, **more: Any
) -> Any:
    if more.get("opener"):
        _thread.is_unhandled = False  # for its call of os.open
        return stock(file, mode, *rest, **more)
    if not {*mode} & {*"wax+"}:
        return stock(_moved(file, handler.path_to_read), mode, *rest, **more)
    path = _moved(file, lambda whole: handler.path_to_write(whole, mode))
    opened = stock(path, mode, *rest, **more)
    if whole := _scripts_path(file):
        handler.opened(whole, opened)
    return opened


def _open_to_append(
    handler: Handler, stock: Stock, file: Any, mode: str = "r", *rest: Any, **more: Any
) -> Any:
    if "a" in mode and not more.get("opener"):
        return _open(handler, stock, file, mode, *rest, **more)
    return stock(file, mode, *rest, **more)


def _open_in_other_thread(
    handler: Handler, stock: Stock, file: Any, mode: str = "r", *rest: Any, **more: Any
) -> Any:
    opened = stock(file, mode, *rest, **more)
    if "a" in mode and not more.get("opener") and (whole := _scripts_path(file)):
        handler.opened(whole, opened)
    return opened


def _os_open(handler: Handler, stock: Stock, path: Any, flags: int, *rest: Any, **more: Any) -> Any:
    if flags & os.O_CREAT and more.get("dir_fd") is None and (whole := _scripts_path(path)):
        return handler.create(lambda _: stock(path, flags, *rest, **more), whole)
    return stock(path, flags, *rest, **more)


def _read(handler: Handler, stock: Stock, filename: Any, *rest: Any, **more: Any) -> Any:
    return stock(_moved(filename, handler.path_to_read), *rest, **more)


def _write(handler: Handler, stock: Stock, filename: Any, *rest: Any, **more: Any) -> Any:
    return stock(_moved(filename, lambda whole: handler.path_to_write(whole, "w")), *rest, **more)


def _write_tensors(handler: Handler, stock: Stock, tensors: Any, *rest: Any, **more: Any) -> Any:
    return _write(handler, functools.partial(stock, tensors), *rest, **more)


def _listing(handler: Handler, path: Any) -> Listing | None:
    whole = None if isinstance(path, bytes) else _scripts_path(path)
    return handler.listing(whole) if whole else None


def _listdir(handler: Handler, stock: Stock, path: Any = ".") -> Any:
    listing = _listing(handler, path)
    return stock(path) if listing is None else [*listing]


def _scandir(handler: Handler, stock: Stock, path: Any = ".") -> Any:
    if (listing := _listing(handler, path)) is None:
        return stock(path)
    return _Entries(_Entry(name, os.path.join(path, name), each) for name, each in listing.items())


@dataclasses.dataclass
class _Entry:
    """As of `os.scandir`."""

    name: str
    path: str
    is_folder: bool

    def __fspath__(self) -> str:
        return self.path

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self.is_folder and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if self.is_folder or (self.is_symlink() and not follow_symlinks):
            return False
        return os.path.isfile(self.path) or not os.path.lexists(self.path)  # or only in a record

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def stat(self, **options: bool) -> os.stat_result:
        return os.stat(self.path, **options)


class _Entries(contextlib.closing[Any]):
    def __init__(self, entries: Iterator[_Entry]) -> None:
        super().__init__(entries)
        self._entries = entries

    def __iter__(self) -> Iterator[_Entry]:
        return self._entries

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self) -> None:
        self._entries = iter(())


def _on_paths(name: str, count: int = 1) -> Stock:
    def route(handler: Handler, stock: Stock, *arguments: Any, **options: Any) -> Any:
        given, rest = arguments[:count], arguments[count:]
        paths = [*filter(None, map(_scripts_path, given))]
        is_relative = any(key.endswith("dir_fd") and fd is not None for key, fd in options.items())
        if len(paths) < count or is_relative:
            return stock(*arguments, **options)
        as_given = dict(zip(paths, given, strict=True))

        def call(*chosen: str) -> Any:
            return stock(*(as_given.get(each, each) for each in chosen), *rest, **options)

        return getattr(handler, name)(call, *paths)

    return route


def _original(module: object, name: str) -> object:
    """A module that was imported meanwhile still has a stand-in."""
    found = getattr(module, "__dict__", {}).get(name)
    return found._stock if type(found) is _StandIn else found


def _routes() -> dict[str, tuple[Any, Stock]]:
    """By the name under which a module may have imported it."""
    routes: dict[str, tuple[Any, Stock]] = {
        "open": (io.open, _open),
        "stat": (os.stat, _on_paths("stat")),
        "listdir": (os.listdir, _listdir),
        "scandir": (os.scandir, _scandir),
        "mkdir": (os.mkdir, _on_paths("mkdir")),
        "rmtree": (shutil.rmtree, _on_paths("remove_tree")),
        "_open_zipfile_writer": (torch.serialization._open_zipfile_writer, _write),
    }
    for name in ("remove", "unlink", "rmdir"):
        routes[name] = (getattr(os, name), _on_paths("remove"))
    for name in ("rename", "replace"):
        routes[name] = (getattr(os, name), _on_paths("rename", 2))
    if importlib.util.find_spec("safetensors"):
        safetensors = importlib.import_module("safetensors")
        routes["safe_open"] = (safetensors.safe_open, _read)
        routes["serialize_file"] = (safetensors.serialize_file, _write_tensors)
    return routes


@contextlib.contextmanager
def unhandled() -> Iterator[None]:
    before, _thread.is_unhandled = _thread.is_unhandled, True
    try:
        yield
    finally:
        _thread.is_unhandled = before


def open_to_append() -> Iterator[tuple[str, Any]]:
    """The script's files that are so already, by path. Each is the outermost of its layers."""
    layers = (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
    found = [each for each in gc.get_objects() if type(each) in layers]
    outermost: dict[int, Any] = {}
    for file in sorted(found, key=lambda each: layers.index(type(each))):
        with contextlib.suppress(AttributeError, ValueError):  # in memory, detached or closed
            if type(raw := raw_of(file)) is io.FileIO and "a" in raw.mode:
                outermost[raw.fileno()] = file
    for descriptor, file in outermost.items():
        if path := _scripts_path(os.readlink(f"/proc/self/fd/{descriptor}")):
            yield path, file


def raw_of(file: Any) -> Any:
    buffered = getattr(file, "buffer", file)
    return getattr(buffered, "raw", buffered)


def appends_handled_by(handler: Handler) -> contextlib.AbstractContextManager[None]:
    """It sees no other calls, so that a step which reads many files is no slower."""
    return _routed(handler, [(each, "open", _open_to_append) for each in (builtins, io)])


def handled_by(handler: Handler) -> contextlib.AbstractContextManager[None]:
    # For `loadtxt` and `savetxt`, which have kept the built-in function.
    openers = importlib.import_module("numpy.lib._datasource")._file_openers._file_openers
    openers[None] = lambda *arguments, **options: open(*arguments, **options)  # noqa: SIM115
    modules: list[Any] = [module for name, module in [*sys.modules.items()] if name not in _ORIGINS]
    modules.append(getattr(pathlib, "_NormalAccessor", None))  # of Python 3.10
    places: list[tuple[Any, str, Stock]] = [
        (os, "open", _os_open),
        (torch.UntypedStorage, "from_file", _read),
    ]
    for name, (stock, route) in _routes().items():
        found = [each for each in modules if _original(each, name) is stock]
        places += [(each, name, route) for each in found]
    return _routed(handler, places)


@contextlib.contextmanager
def _routed(handler: Handler, places: list[tuple[Any, str, Stock]]) -> Iterator[None]:
    with contextlib.ExitStack() as changes:
        for owner, name, route in places:
            stock = getattr(owner, name)
            stand_in = _StandIn(stock, route)
            changes.enter_context(mock.patch.object(owner, name, stand_in))
            for functions in (each for each in _CAPABILITIES if stock in each):
                functions.add(stand_in)
        _routing.handler, _routing.thread = handler, threading.get_ident()
        try:
            yield
        finally:
            _routing.handler = None
