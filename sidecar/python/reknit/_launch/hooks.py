"""What sitecustomize.py calls."""

import importlib
import os
from collections.abc import Callable
from types import ModuleType

from ..integrations import HOOKS
from . import ending, launchers, own_backend, spawning, variables

Hook = Callable[[ModuleType], None]


def _require_numpy(_: ModuleType) -> None:
    """Later, a script could catch the ImportError and train without protection."""
    importlib.import_module("numpy")


def start() -> list[tuple[str, Hook]]:
    """Returns names of modules, each with what to call once that module has been imported."""
    launched = launchers.was_launched()
    variables.set_stand_ins()
    variables.join_when_rank_is_read(launched)
    if launched:
        ending.finalize_at_exit()
    elif "REKNIT_HAS_LAUNCHER" not in os.environ:  # or else this process only prepares
        spawning.watch_for_ranks()
    return [
        ("torch", _require_numpy),
        ("torch", own_backend.replace_rendezvous),
        ("torch.distributed.launcher.api", launchers.replace_torchrun),
        ("accelerate.utils.launch", launchers.replace_accelerate),
        ("deepspeed.launcher.runner", launchers.replace_deepspeed),
        *HOOKS.items(),
    ]
