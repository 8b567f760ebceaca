"""XGBoost across the job's ranks, each with its own rows."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .training import train

__all__ = ["train"]


def __getattr__(name: str) -> Any:
    """XGBoost is imported at the first use, as `wire` must work without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".training", __name__), name)
