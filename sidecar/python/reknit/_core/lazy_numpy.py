"""NumPy, imported at its first use.

Reknit starts before a script's first line. NumPy reads OMP_NUM_THREADS and its like as it loads,
and would miss those that the script sets at its top.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["np"]

if TYPE_CHECKING:
    import numpy as np
else:

    class _NumPy:
        def __getattr__(self, name: str) -> object:
            vars(self)[name] = getattr(importlib.import_module("numpy"), name)
            return vars(self)[name]

    np = _NumPy()
