"""What sitecustomize.py calls."""

from collections.abc import Callable
from types import ModuleType

from ..integrations import HOOKS


def start() -> dict[str, Callable[[ModuleType], object]]:
    """Returns, by a module's name, what to call once that module has been imported."""
    return {**HOOKS}
