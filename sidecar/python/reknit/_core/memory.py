"""Arrays over memory that libreknit owns."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from .arguments import Array
from .lazy_numpy import np


class Memory:
    """The base of the arrays over one block. It lives as long as any of them."""

    def __init__(self, release: Callable[[], object] | None = None) -> None:
        if release:
            # Not at exit, when arrays over the block may still be read.
            weakref.finalize(self, release).atexit = False

    def as_bytes(self, address: int | None, size: int, *, writable: bool) -> Array:
        if size == 0:
            nothing = np.empty(0, np.uint8)
            nothing.flags.writeable = writable
            return nothing
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, not writable),
        }
        return np.asarray(self)
