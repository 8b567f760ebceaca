"""Serves scripts that never name Reknit, by patching the framework that runs their loop.

Importing this package imports no framework.
"""

from collections.abc import Callable
from types import ModuleType

# By a module's name: what to call with that module, right after it has been imported.
HOOKS: dict[str, Callable[[ModuleType], None]] = {}
