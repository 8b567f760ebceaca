"""Collectives and checkpoints that outlive a lost worker.

Start with `reknit.init`. The trainer's one duty: the calls after loading a checkpoint equal the
calls after making it.
"""

import importlib
from types import ModuleType

from ._boosting import upstream as _upstream
from ._core.device_calls import DeviceCalls
from ._core.errors import Error, JobFailedError, MismatchError, NoMemoryError, Restart, UsageError
from ._core.group import Group
from ._core.session import Work
from ._core.world import Checkpoint, World, init
from ._launch import reports as _reports
from ._sampler import ElasticSampler

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "DeviceCalls",
    "ElasticSampler",
    "Error",
    "Group",
    "JobFailedError",
    "MismatchError",
    "NoMemoryError",
    "Restart",
    "UsageError",
    "Work",
    "World",
    "init",
]

_upstream.watch()
_reports.fail_job_on_usage_errors()


def __getattr__(name: str) -> ModuleType:
    """Each framework is optional and slow to import, so its module waits until it is used."""
    if name in ("torch", "lightgbm", "xgboost"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
