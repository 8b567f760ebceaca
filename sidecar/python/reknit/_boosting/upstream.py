"""Warns when a job trains with LightGBM's or XGBoost's own functions, which see one shard alone."""

import contextlib
import functools
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._core import world

_CLASSES = {"lightgbm": "LGBMClassifier", "xgboost": "XGBClassifier"}
_quiet: set[str] = set()


def watch() -> None:
    """Imports neither: it waits for the script to do so."""
    for name in _CLASSES:
        if module := sys.modules.get(name):
            _watch_rounds(module)
    sys.meta_path.insert(0, _AfterImport())


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    silenced = _CLASSES.keys() - _quiet
    _quiet.update(silenced)
    try:
        yield
    finally:
        _quiet.difference_update(silenced)


class _AfterImport:
    def __init__(self) -> None:
        self._finding = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _CLASSES or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_watch(module: ModuleType) -> None:
                execute(module)
                _watch_rounds(module)

            vars(spec.loader)["exec_module"] = execute_and_watch
        return spec


def _watch_rounds(framework: ModuleType) -> None:
    """Every way to train comes to `Booster.update`, however it was imported."""
    if framework.__name__ not in _CLASSES or not hasattr(framework, "Booster"):
        return  # a loader may serve other modules, and a script may have a framework's name
    name, update = framework.__name__, framework.Booster.update

    @functools.wraps(update)
    def watched(booster: Any, *arguments: Any, **options: Any) -> Any:
        if name not in _quiet and _trains_on_a_shard(framework, booster):
            _quiet.add(name)
            warnings.warn(
                f"{name}'s own train, cv and fit see only this rank's rows. To train on those of "
                f"all ranks, use reknit.{name}.train, reknit.{name}.cv, or a class such as "
                f"reknit.{name}.{_CLASSES[name]}",
                stacklevel=_level_outside(framework),
            )
        return update(booster, *arguments, **options)

    framework.Booster.update = watched


def _trains_on_a_shard(framework: ModuleType, booster: Any) -> bool:
    if world._current is None or world._current.size == 1:
        return False
    if framework.__name__ == "xgboost":
        return not framework.collective.is_distributed()
    return not booster._network


def _level_outside(framework: ModuleType) -> int:
    inside = framework.__path__[0] + os.sep
    level, frame = 2, sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith(inside):
        level, frame = level + 1, frame.f_back
    return level
