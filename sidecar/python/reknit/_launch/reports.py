"""What the package tells the sidecar about a script. The kinds are those of shm/channel.h."""

import contextlib
import ctypes
import os
import sys
import traceback
from types import TracebackType
from typing import NoReturn

from .._core import errors, library, session, world

ON_REKNIT, OWN_BACKEND, UNCHANGED_SCRIPT, RESTART_ALL, SCRIPT_ENDS, FAILURE = range(6)


def _exchange(kind: int, reason: str) -> tuple[int, str]:
    answer = ctypes.create_string_buffer(1024)
    text = library.c_string(reason, "a reason")
    status = library.load().reknit_report(kind, text, answer, len(answer))
    return status, answer.value.decode(errors="replace")


def send(kind: int, reason: str = "") -> str:
    status, answer = _exchange(kind, reason)
    if status:
        raise errors.exception_for(status, answer)
    return answer


def fail_job(reason: str) -> NoReturn:
    """For what no restart would mend."""
    print(f"reknit: {reason}", file=sys.stderr, flush=True)
    _exchange(FAILURE, reason)
    raise SystemExit(errors.EXIT_FAILED)


def _would_repeat(trace: TracebackType | None) -> bool:
    """Not in a process that a trainer has started, nor where the sidecar has turned `init` away."""
    if world._current:
        return True
    joining = session.Session.__init__.__code__
    is_from_join = any(frame.f_code is joining for frame, _ in traceback.walk_tb(trace))
    return not is_from_join and "REKNIT_JOINED" not in os.environ


def fail_job_on_usage_errors() -> None:
    """On uncaught ones. LOCAL_RANK tells a trainer from a program that is run by hand in a pod."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        if isinstance(error, errors.UsageError) and _would_repeat(trace):
            with contextlib.suppress(errors.Error):  # as where there is no library
                if _exchange(FAILURE, f"UsageError: {error}")[0] != errors.UNAVAILABLE:
                    raise SystemExit(errors.EXIT_FAILED)

    if "LOCAL_RANK" in os.environ and not (hasattr(sys, "ps1") or sys.flags.inspect):
        sys.excepthook = hook
