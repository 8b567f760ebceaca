"""What the package tells the sidecar about a script. The kinds are those of shm/channel.h."""

import ctypes
import sys
from typing import NoReturn

from .._core import errors, library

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
