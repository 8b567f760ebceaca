"""Refuses to go on from an earlier job's checkpoint where that would undo this job's settings."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ..._launch import reports

_LARGEST_TYPED_SEED = 10**8  # a larger one comes from the clock, or the script has set none
_SEED = "torch's seed"


def _is_number(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_number, value))
    return isinstance(value, int | float) and not isinstance(value, bool)


class Settings:
    """Make it before anything is restored."""

    def __init__(self, objects: Mapping[str, object]) -> None:
        self._optimizers = {name: v for name, v in objects.items() if isinstance(v, Optimizer)}
        self.values = self._read()
        if torch.initial_seed() <= _LARGEST_TYPED_SEED:
            self.values[_SEED] = torch.initial_seed()

    def _read(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, optimizer in self._optimizers.items():
            for number, group in enumerate([optimizer.defaults, *optimizer.param_groups]):
                place = f"group {number - 1} of State's {name}" if number else f"State's {name}"
                values |= {f"{k} of {place}": v for k, v in group.items() if _is_number(v)}
        return values

    def check(self, saved: Mapping[str, Any], *, is_newcomer: bool) -> None:
        """After the restore. One that training changes may come from a save of the script's."""
        restored = self._read()
        for name, value in self.values.items():
            before = saved.get(name, value)
            is_constant = "of group" not in name or restored.get(name) == before
            if value != before and is_constant and not (is_newcomer and name == _SEED):
                reports.fail_job(
                    f"checkpoint-dir holds a checkpoint of a job that differs in {name}: it had "
                    f"{before}, and this job has {value}, which the checkpoint would undo. Give it "
                    "the same, or use an empty directory"
                )
