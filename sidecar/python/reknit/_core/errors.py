"""What libreknit's statuses become, and how they end the process."""

import contextlib
import functools
import signal
import sys
from collections.abc import Iterator
from types import TracebackType

OK, INVALID, MISMATCH, NO_MEMORY, FAILED, RESTART, FINISHED, UNAVAILABLE, SYSTEM = range(9)
INTERRUPTED = 9

EXIT_FAILED = 70
EXIT_RESTART = 75

ENDED_BY_SIGNAL = "a signal ended this trainer before it had finished"


class Error(Exception):
    """The base of Reknit's errors."""


class UsageError(Error, ValueError):
    """A bad argument, or a call out of order. The call was not made."""


class JobFailedError(Error):
    """The job has failed, or has refused this worker. Uncaught, it exits with 70."""


class MismatchError(JobFailedError):
    """The workers' calls, environments or versions disagree."""


class NoMemoryError(Error, MemoryError):
    """Something does not fit in the sidecar's memory. Uncaught, it exits with 70."""


class Restart(SystemExit):
    """This process has lost its place. It exits with 75, and is started again."""

    def __init__(self, reason: str) -> None:
        super().__init__(EXIT_RESTART)
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


def restart(reason: str) -> Restart:
    """Prints the reason, as Python prints nothing for a SystemExit."""
    # In one write, as a rollback makes every trainer of a `reknit run` print at the same moment.
    print(f"reknit: {reason}\n", end="", file=sys.stderr, flush=True)
    return Restart(reason)


_ERRORS: dict[int, type[Error]] = {
    INVALID: UsageError,
    MISMATCH: MismatchError,
    NO_MEMORY: NoMemoryError,
    FAILED: JobFailedError,
}


def exception_for(status: int, text: str) -> BaseException:
    if status == FINISHED:
        return SystemExit(0)
    if status in (RESTART, UNAVAILABLE):
        return restart(text)
    return _ERRORS.get(status, Error)(text)


@functools.cache
def exit_70_on_uncaught_failures() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        interactive = hasattr(sys, "ps1") or sys.flags.inspect
        if isinstance(error, JobFailedError | NoMemoryError) and not interactive:
            raise SystemExit(EXIT_FAILED)

    sys.excepthook = hook


def raised_by_signal_handler(trace: TracebackType | None) -> bool:
    """A handler shows in a traceback as a function that was passed its caller's frame.

    One that has deleted its arguments is known by being installed.
    """
    handlers = [getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()]
    while trace and trace.tb_next:
        if trace.tb_next.tb_frame.f_code in handlers:
            return True
        for value in trace.tb_next.tb_frame.f_locals.values():
            arguments = value if type(value) is tuple else (value,)
            if any(argument is trace.tb_frame for argument in arguments):
                return True
        trace = trace.tb_next
    return False


@contextlib.contextmanager
def signals_cannot_exit_0() -> Iterator[None]:
    """Kubernetes would record the worker as complete, and never replace it."""
    try:
        yield
    except SystemExit as exiting:
        if exiting.code in (0, None) and raised_by_signal_handler(exiting.__traceback__):
            raise restart(ENDED_BY_SIGNAL) from None
        raise
