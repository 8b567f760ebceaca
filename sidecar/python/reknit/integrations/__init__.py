"""Serves scripts that never name Reknit, by patching the framework that runs their loop.

Importing this package imports no framework.
"""

import importlib
from collections.abc import Callable
from types import ModuleType


def _hook(integration: str, function: str) -> Callable[[ModuleType], None]:
    def patch(module: ModuleType) -> None:
        getattr(importlib.import_module(f".{integration}", __name__), function)(module)

    return patch


# By a module's name: what to call with that module, right after it has been imported.
HOOKS: dict[str, Callable[[ModuleType], None]] = {
    "accelerate.accelerator": _hook("accelerate", "patch_accelerator"),
    "transformers.training_args": _hook("huggingface", "patch_arguments"),
    "transformers.trainer": _hook("huggingface", "patch_trainer"),
    "lightning.pytorch.trainer.trainer": _hook("lightning", "patch_trainer"),
    "pytorch_lightning.trainer.trainer": _hook("lightning", "patch_trainer"),
}
