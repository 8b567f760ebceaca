"""Notices the hooks that a script has added to its model in steps that a restarted rank skips."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from .._launch import reports
from .attribute_pickles import is_scripts
from .joining import OPT_OUT

_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class ModuleHooks:
    """A closure cannot be saved, nor the handle that removes it. Libraries add their own again."""

    def __init__(self, model: nn.Module) -> None:
        self._owners = [(name, vars(part)) for name, part in model.named_modules()]
        self._parameters = [*model.named_parameters()]

    def state_dict(self) -> list[str]:
        return [name for name, _, _ in self._hooks()]

    def load_state_dict(self, saved: list[str]) -> None:
        wanted = Counter(saved)
        for name, table, key in [*self._hooks()]:
            wanted[name] -= 1
            if wanted[name] < 0:
                del table[key]
        for name in +wanted:
            reports.fail_job(
                f"a restarted rank would lack the hook {name}, which was added during training: "
                f"add it before, and switch it on with an attribute, or set {OPT_OUT}=1"
            )

    def _hooks(self) -> Iterator[tuple[str, dict[int, Any], int]]:
        tables = [(name, part[key]) for name, part in self._owners for key in _TABLES if part[key]]
        tables += [(name, p._backward_hooks) for name, p in self._parameters if p._backward_hooks]
        for owner, table in tables:
            for key, hook in table.items():
                code = hook.func if isinstance(hook, functools.partial) else hook
                module = getattr(code, "__module__", None) or ""
                if is_scripts(module):
                    name = getattr(code, "__qualname__", type(code).__name__)
                    yield f"{name} on {owner or 'the model'!r}", table, key
