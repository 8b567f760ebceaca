"""Remembers the digests of large buffers for as long as the kernel sees no write to their pages.

This is userfaultfd's asynchronous write protection, of Linux 6.7. A write costs one page fault,
which the kernel handles by itself. Where it is missing, or seccomp forbids it, nothing is kept.
"""

import ctypes
import fcntl
import functools
import mmap
import os
import platform
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..._core.lending import Region

_LEAST_BYTES = 1 << 18
_MOST_BUFFERS = 1 << 12  # each splits a mapping, of which a process may have only so many

_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1  # which needs no privilege
_API, _REGISTER, _WRITE_PROTECT, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0xC018AA06, 0xC0606610
_API_VERSION, _FEATURE_WP_ASYNC, _REGISTER_MODE_WP, _MODE_WP = 0xAA, 1 << 15, 2, 1
_SCAN_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 2, 2

_Span = tuple[int, int]  # its first address, and the one after its last


class _Descriptors(NamedTuple):
    faults: int
    pagemap: int


class _Known(NamedTuple):
    digest: int
    ends: bytes  # which share their pages with other objects


_known: dict[_Span, _Known] = {}
_refused: set[_Span] = set()  # not tried again, as reading the mappings takes milliseconds


class Mapping(NamedTuple):
    start: int
    end: int
    access: str
    path: str


def mappings() -> list[Mapping]:
    lines = map(str.split, Path("/proc/self/maps").read_text(errors="replace").splitlines())
    return [
        Mapping(int(start, 16), int(end, 16), access, path)
        for addresses, access, *_, path in lines
        for start, end in [addresses.split("-")]
    ]


def digests(
    regions: Sequence[Region], compute: Callable[[Sequence[Region]], dict[str, int]]
) -> dict[str, int]:
    """As `compute` gives them. No device may write to the regions."""
    spans = {each.name: (each.address, each.address + each.size) for each in regions}
    found = {name: _known[span].digest for name, span in spans.items() if _is_as_known(span)}
    unknown = [each for each in regions if each.name not in found]
    large = [spans[each.name] for each in unknown if each.size >= _LEAST_BYTES]
    ends = {span: _ends_of(span) for span in _protect(large)}
    found |= compute(unknown) if unknown else {}
    _known.update({s: _Known(found[name], ends[s]) for name, s in spans.items() if s in ends})
    return found


def is_protected(address: int, size: int) -> bool:
    return (address, address + size) in _known


def is_available() -> bool:
    return _open(os.getpid()) is not None


@functools.cache
def _open(_pid: int) -> _Descriptors | None:
    """A fork has the descriptors of its parent's memory."""
    _known.clear()
    if (number := _USERFAULTFD.get(platform.machine())) is None:
        return None
    faults = ctypes.CDLL(None).syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY)
    if faults < 0:
        return None
    try:
        _ioctl(faults, _API, _API_VERSION, _FEATURE_WP_ASYNC, 0)
        return _Descriptors(faults, os.open("/proc/self/pagemap", os.O_RDONLY))
    except OSError:
        os.close(faults)
        return None


def _ioctl(descriptor: int, request: int, *fields: int) -> int:
    argument = bytearray(struct.pack(f"{len(fields)}Q", *fields))
    return int(fcntl.ioctl(descriptor, request, argument))


def _whole_pages(span: _Span) -> _Span:
    return span[0] + -span[0] % mmap.PAGESIZE, span[1] - span[1] % mmap.PAGESIZE


def _ends_of(span: _Span) -> bytes:
    start, end = _whole_pages(span)
    return ctypes.string_at(span[0], start - span[0]) + ctypes.string_at(end, span[1] - end)


def _is_as_known(span: _Span) -> bool:
    return span in _known and _is_unwritten(span) and _ends_of(span) == _known[span].ends


def _is_unwritten(span: _Span) -> bool:
    if (descriptors := _open(os.getpid())) is None:
        return False
    first = (ctypes.c_uint64 * 3)()
    request = (96, _SCAN_CHECK_WPASYNC, *_whole_pages(span), 0, ctypes.addressof(first), 1, 1)
    categories = (0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN)
    try:
        return not _ioctl(descriptors.pagemap, _PAGEMAP_SCAN, *request, *categories)
    except OSError:  # the memory was unmapped, and is another buffer's now
        return False


def _protect(spans: list[_Span]) -> list[_Span]:
    """Returns those that it could."""
    spans = [each for each in spans if each not in _refused][: _MOST_BUFFERS - len(_known)]
    if not spans or (descriptors := _open(os.getpid())) is None:
        return []
    # Protecting a page again would hide a write from any other buffer that lies on it.
    for other in [k for k in _known if any(k[0] < end and start < k[1] for start, end in spans)]:
        if other in spans or not _is_unwritten(other):
            del _known[other]
    shared = [each for each in mappings() if "s" in each.access]  # which others may write
    protected = []
    for span in spans:
        start, end = _whole_pages(span)
        if not any(each.start < end and start < each.end for each in shared):
            try:
                _ioctl(descriptors.faults, _REGISTER, start, end - start, _REGISTER_MODE_WP, 0)
                _ioctl(descriptors.faults, _WRITE_PROTECT, start, end - start, _MODE_WP)
            except OSError:
                continue
            protected.append(span)
    _refused.update({*spans}.difference(protected))
    return protected
