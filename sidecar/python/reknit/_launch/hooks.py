"""What sitecustomize.py calls."""

from collections.abc import Callable
from types import ModuleType

from ..integrations import HOOKS
from . import ending, launchers, own_backend, variables

Hook = Callable[[ModuleType], None]


def start() -> list[tuple[str, Hook]]:
    """Returns names of modules, each with what to call once that module has been imported."""
    launched = launchers.was_launched()
    variables.set_stand_ins()
    variables.join_when_rank_is_read(launched)
    if launched:
        ending.finalize_at_exit()
    return [
        ("torch", own_backend.replace_rendezvous),
        ("torch.distributed.launcher.api", launchers.replace_torchrun),
        ("accelerate.utils.launch", launchers.replace_accelerate),
        *HOOKS.items(),
    ]
