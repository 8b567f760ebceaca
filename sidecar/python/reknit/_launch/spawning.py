"""Serves a script that starts its own ranks, as with torch.multiprocessing.spawn, in restart mode.

The script's process joins the job in their place, and they are left to meet as they always have.
"""

import atexit
import fcntl
import functools
import os
import sys
from multiprocessing.process import BaseProcess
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
    values = getattr(target, "__globals__", {}).values()
    codes = [each.__code__ for each in [target, *values] if type(each) is type(_runs_a_rank)]
    return any("init_process_group" in code.co_names for code in codes)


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
