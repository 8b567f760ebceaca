"""XGBoost across the job's ranks, each with its own rows."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .estimators import XGBClassifier, XGBRanker, XGBRegressor
    from .training import cv, train

__all__ = ["XGBClassifier", "XGBRanker", "XGBRegressor", "cv", "train"]


def __getattr__(name: str) -> Any:
    """XGBoost is imported at the first use, as `wire` must work without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = ".estimators" if name.startswith("XGB") else ".training"
    return getattr(importlib.import_module(module, __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
