"""Serves a script that starts its own ranks, as with torch.multiprocessing.spawn, in restart mode.

The script's process joins the job in their place, and they are left to meet as they always have.
"""

import atexit
import fcntl
import functools
import os
import sys
from multiprocessing.process import BaseProcess
from types import FunctionType
from typing import Any

from .._core import world as core
from . import own_backend, reports, variables


def watch_for_ranks() -> None:
    stock = BaseProcess.start

    @functools.wraps(stock)
    def start(process: Any) -> None:
        if _is_unserved() and _runs_a_rank(getattr(process, "_target", None)):
            _join_for_the_ranks()
        stock(process)

    BaseProcess.start = start  # type: ignore[assignment, method-assign]


def _is_unserved() -> bool:
    if variables.has_spawned or not variables.may_join() or "reknit.torch" in sys.modules:
        return False
    return core._current is None or (core._joined_early is not None and core._current._in_setup)


def _runs_a_rank(target: Any) -> bool:
    if getattr(target, "__module__", None) == "torch.multiprocessing.spawn":
        return True
    reached = [getattr(target, "__func__", target), type(getattr(target, "__self__", None))]
    for each in reached:  # which grows, by what the target's own module names
        if isinstance(each, FunctionType) and "init_process_group" in each.__code__.co_names:
            return True
        if getattr(each, "__module__", None) == getattr(target, "__module__", ""):
            reached += [named for named in _named_by(each) if named not in reached]
    return False


def _named_by(code: object) -> list[object]:
    """The functions and classes that a function uses, or that a class has."""
    if isinstance(code, FunctionType):
        values = [code.__globals__.get(name) for name in code.__code__.co_names]
    else:
        values = [*vars(code).values()] if isinstance(code, type) else []
    return [value for value in values if isinstance(value, FunctionType | type)]


def _join_for_the_ranks() -> None:
    workers, processes = variables.shape()
    reason = f"{own_backend.caller()} starts ranks, which make a backend of their own"
    took_rank = core._current is not None and workers > 1
    if took_rank and processes > 1:
        reports.fail_job(
            f"{reason}, and $RANK and $WORLD_SIZE would not count pods: set reknit.dev/processes "
            "(or `reknit run --processes`) to 1"
        )
    given = {name: value for name, value in os.environ.items() if name in variables.RANKS}
    world, variables.has_spawned = variables.join(), True
    # Only the pod's first process starts ranks. The others wait for it on this lock, and in no
    # call, where it would seem to stall them.
    lock = os.open(os.environ["REKNIT_DIR"], os.O_RDONLY)
    if world.local_rank == 0:
        fcntl.flock(lock, fcntl.LOCK_EX)
    host, _ = own_backend.meet_all_ranks(world, reason)
    if world.local_rank > 0:
        fcntl.flock(lock, fcntl.LOCK_SH)
        os.close(lock)
        raise SystemExit(0)
    atexit.register(fcntl.flock, lock, fcntl.LOCK_UN)
    os.environ.update(given, **{"MASTER_ADDR": host} if took_rank else {})
    if os.environ.pop("REKNIT_STAND_INS", None):  # or the ranks would take torchrun for granted
        del os.environ["TORCHELASTIC_RUN_ID"]
