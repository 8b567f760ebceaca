"""reknit.h, for ctypes."""

import contextlib
import ctypes
import functools
import os
import sys
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from .errors import Error, UsageError

MAX_IN_FLIGHT = 256


class Pair(ctypes.Structure):
    _fields_ = (("key", c_char_p), ("value", c_char_p))


class InitOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("must_match", ctypes.POINTER(Pair)),
        ("must_match_count", c_size_t),
        ("interruptible", c_bool),
    )


class Call(ctypes.Structure):
    """A reknit_options, followed by the ticket that it points to."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("ticket_address", c_void_p),
        ("view_address", c_void_p),
        ("site", c_char_p),
        ("group", c_void_p),
        ("waits", c_bool),
        ("stream", c_void_p),
        ("on_device", c_bool),
        ("flags", c_uint64),
        ("ticket", c_uint64),
    )


OPTIONS_SIZE = Call.ticket.offset


class State(ctypes.Structure):
    parts: list[object]  # the memory that it points to
    _fields_ = (
        ("struct_size", c_size_t),
        ("step", c_uint64),
        ("shared", c_void_p),
        ("shared_size", c_size_t),
        ("local", c_void_p),
        ("local_size", c_size_t),
    )


class RegionStruct(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("address", c_void_p),
        ("size", c_size_t),
        ("flags", ctypes.c_uint),
        ("stream", c_void_p),
        ("ranks", ctypes.POINTER(c_int)),
        ("rank_count", c_size_t),
    )


_P = c_void_p
_PROTOTYPES: dict[str, tuple[Any, ...]] = {  # the result's type, and then the arguments'
    "reknit_init": (c_int, _P, _P),
    "reknit_init_resume": (c_int, _P),
    "reknit_finalize": (c_int, _P, _P),
    "reknit_abort": (None, _P),
    "reknit_close": (None, _P),
    "reknit_allreduce": (c_int, _P, _P, c_size_t, c_int, c_int, _P, _P),
    "reknit_broadcast": (c_int, _P, _P, c_size_t, c_int, c_int, _P, _P),
    "reknit_allgather": (c_int, _P, _P, c_size_t, c_int, _P, _P),
    "reknit_allgatherv": (c_int, _P, _P, _P, c_size_t, c_size_t, c_int, _P, _P),
    "reknit_barrier": (c_int, _P, _P),
    "reknit_send": (c_int, _P, c_size_t, c_int, c_int, _P, _P),
    "reknit_recv": (c_int, _P, c_size_t, c_int, c_int, _P, _P),
    "reknit_reduce": (c_int, _P, _P, c_size_t, c_int, c_int, c_int, _P, _P),
    "reknit_reduce_scatter": (c_int, _P, _P, c_size_t, c_int, c_int, _P, _P),
    "reknit_reduce_scatterv": (c_int, _P, _P, _P, c_int, c_int, _P, _P),
    "reknit_alltoall": (c_int, _P, _P, c_size_t, c_int, _P, _P),
    "reknit_alltoallv": (c_int, _P, _P, _P, _P, c_size_t, c_int, _P, _P),
    "reknit_gather": (c_int, _P, _P, c_size_t, c_int, c_int, _P, _P),
    "reknit_gatherv": (c_int, _P, _P, _P, c_size_t, c_size_t, c_int, c_int, _P, _P),
    "reknit_scatter": (c_int, _P, _P, c_size_t, c_int, c_int, _P, _P),
    "reknit_split": (c_int, c_int, c_int, _P, _P, _P),
    "reknit_group_of": (c_int, _P, c_size_t, c_char_p, _P, _P),
    "reknit_group_rank": (c_int, _P),
    "reknit_group_ranks": (c_int, _P, _P),
    "reknit_relay": (c_int, c_int, c_int, _P),
    "reknit_wait": (c_int, c_uint64, _P),
    "reknit_test": (c_int, c_uint64, _P, _P),
    "reknit_load_checkpoint": (c_int, _P, _P, _P),
    "reknit_checkpoint": (c_int, _P, _P, _P),
    "reknit_checkpoint_due": (c_bool, _P),
    "reknit_boundary": (c_int, _P, _P, _P),
    "reknit_lend": (c_int, _P, c_size_t, _P),
    "reknit_borrow": (c_int, _P, c_size_t, _P),
    "reknit_set_changes": (None, c_int, _P),
    "reknit_add_sum": (c_int, _P, c_size_t, _P, _P),
    "reknit_has_previous": (c_bool, _P),
    "reknit_can_be_resident": (c_bool, _P, c_size_t, _P),
    "reknit_borrowing": (c_bool, _P),
    "reknit_compare_by": (c_int, c_uint64, _P),
    "reknit_digest": (c_int, _P, c_size_t, _P, _P),
    "reknit_roll_back": (c_int, c_char_p, _P),
    "reknit_explain_checkpoints": (c_int, c_char_p, _P),
    "reknit_memory": (c_size_t, _P),
    "reknit_alloc": (c_int, _P, c_size_t, _P),
    "reknit_free": (None, _P, _P),
    "reknit_rank": (c_int, _P),
    "reknit_size": (c_int, _P),
    "reknit_local_rank": (c_int, _P),
    "reknit_local_size": (c_int, _P),
    "reknit_inherited_size": (c_int, _P),
    "reknit_inherited_finished": (c_bool, _P),
    "reknit_active": (c_int, _P, _P),
    "reknit_contributors": (c_int, _P, c_uint64, _P),
    "reknit_is_chief": (c_bool, _P),
    "reknit_is_elastic": (c_bool, _P),
    "reknit_is_traced": (c_bool, _P),
    "reknit_replaying": (c_bool, _P),
    "reknit_lightgbm_attach": (c_int, _P, _P),
    "reknit_report": (c_int, c_int, c_char_p, _P, c_size_t),
    "reknit_finalize_at_exit": (c_bool, _P, _P, c_bool, c_char_p, c_char_p),
    "reknit_has_checkpoint_dir": (c_bool, _P),
    "reknit_pass_over_checkpoint": (c_int, c_char_p, _P),
    "reknit_error": (c_char_p, _P),
    "free": (None, _P),
}


def _open(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    # An allocator that was preloaded replaces libc's free only in the global scope.
    library.free = ctypes.CDLL(None).free  # type: ignore[attr-defined]
    for name, (result, *arguments) in _PROTOTYPES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def load() -> ctypes.CDLL:
    """Prefers the sidecar's own, which is sure to speak its version."""
    bundled = str(Path(__file__).parents[1] / "libreknit.so")
    failures = []
    for path in filter(None, (os.environ.get("REKNIT_LIBRARY"), bundled)):
        try:
            return _open(path)
        except (OSError, AttributeError) as failure:
            failures.append(str(failure))
    raise Error(
        f"cannot load libreknit ({'; '.join(failures)}): start this program with `reknit run`, "
        "install the package with pip, or set REKNIT_LIBRARY"
    )


def point_to_pips_nccl() -> None:
    """pip's NCCL is on no search path, and torch would have to share an older one that is."""
    if os.environ.get("REKNIT_NCCL_LIBRARY"):
        return
    with contextlib.suppress(OSError):
        ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)
        return
    for directory in sys.path:
        if (path := Path(directory, "nvidia/nccl/lib/libnccl.so.2")).exists():
            os.environ["REKNIT_NCCL_LIBRARY"] = str(path.absolute())
            return


def c_string(text: object, what: str) -> bytes:
    if not isinstance(text, str) or "\0" in text:
        raise UsageError(f"{what} must be a string with no NUL, not {text!r:.100}")
    return text.encode(errors="backslashreplace")
