"""The variables that torchrun gives to a script.

A pod has no rank until it joins the job, and a spare should first do all that needs none. So the
job is joined when the script first asks for its rank.
"""

import os
import sys
import sysconfig
import threading
from types import FrameType
from typing import Any

from .._core import world as core
from . import reports, warm

RANKS = ("RANK", "GROUP_RANK", "ROLE_RANK")
has_spawned = False  # ranks of its own, which this process only waits for

_LOOKUPS = ("get", "getenv", "__contains__")
_process = os.getpid()
_joining = threading.RLock()
_has_read_stand_in = False  # the $RANK that reknit-exec sets for what precedes a launcher


def shape() -> tuple[int, int]:
    """The job's workers, and the processes of each."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return int(os.environ.get("WORLD_SIZE", processes)) // processes, processes


def set_stand_ins() -> None:
    workers, processes = shape()
    stand_ins = {
        "GROUP_WORLD_SIZE": workers,
        "ROLE_WORLD_SIZE": workers * processes,
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
    }
    for name, value in stand_ins.items():
        os.environ.setdefault(name, str(value))
    if "TORCHELASTIC_RUN_ID" not in os.environ:  # or else a real torchrun may have set it
        os.environ.update(TORCHELASTIC_RUN_ID="none", REKNIT_STAND_INS="1")


def may_join() -> bool:
    """Not in a fork, such as a loader's worker."""
    return os.getpid() == _process


@warm.on_restart
def _adopt_process() -> None:
    global _process
    _process = os.getpid()


def join() -> core.World:
    warm.before_join()
    with _joining:
        version = getattr(sys.modules.get("torch"), "__version__", None)
        world = core._current or core.join_early({"torch": version} if version else {})
    if _has_read_stand_in and world.rank != 0:
        reports.fail_job(
            "the command names a launcher, so $RANK was 0 when this script read it, but no "
            "launcher has started the script: start it with one, or take that out of the command"
        )
    return world


def _find_reader(frame: FrameType) -> tuple[FrameType, bool]:
    """The code that reads a variable through `frame`, and whether it can do without it."""
    has_default = False
    while frame.f_back and frame.f_code.co_name in _LOOKUPS:
        frame, has_default = frame.f_back, True
    return frame, has_default


def _needs_its_rank(launched: bool) -> bool:
    """Without a launcher the process may only prepare for training, or call `init` by itself."""
    frame, has_default = _find_reader(sys._getframe(2))
    if not has_default:
        return True
    if launched:
        return not frame.f_globals.get("__name__", "").startswith("torch.")
    file = frame.f_code.co_filename
    in_library = "-packages/" in file or file.startswith(sysconfig.get_path("stdlib"))
    integrated = any(name.startswith("reknit.integrations.") for name in list(sys.modules))
    return not in_library and (integrated or "reknit.torch" not in sys.modules)


def _is_read_by_script() -> bool:
    frame, _ = _find_reader(sys._getframe(2))
    return frame.f_globals.get("__name__") == "__main__"


def join_when_rank_is_read(launched: bool) -> None:
    stock: Any = type(os.environ)
    has_stand_in = not launched and "REKNIT_HAS_LAUNCHER" in os.environ

    class Environment(stock):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            global _has_read_stand_in
            if has_stand_in and name == "RANK" and core._current is None:
                _has_read_stand_in |= _is_read_by_script()
            try:
                return super().__getitem__(name)
            except KeyError:
                if name not in RANKS or not may_join() or not _needs_its_rank(launched):
                    raise
            join()
            return super().__getitem__(name)

    os.environ.__class__ = Environment
