"""Keeps which parameters an optimizer trains, for a loop that adds layers as it unfreezes them.

An optimizer's `state_dict` only numbers them, and loads only into groups of the same sizes.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..._launch import reports
from .gradients import parameters_of

# For each optimizer whose groups have changed, their parameters' places among State's.
Places = dict[str, list[list[int | None]]]


def _ids_in(optimizer: Optimizer) -> list[list[int]]:
    return [[*map(id, group["params"])] for group in optimizer.param_groups]


class ParameterGroups:
    def __init__(self, objects: Mapping[str, object]) -> None:
        self._optimizers = {name: v for name, v in objects.items() if isinstance(v, Optimizer)}
        self._initial = {name: _ids_in(each) for name, each in self._optimizers.items()}

    def take(self, parameters: Sequence[Tensor]) -> Places:
        now = {name: _ids_in(each) for name, each in self._optimizers.items()}
        changed = {name: groups for name, groups in now.items() if groups != self._initial[name]}
        places = {id(each): place for place, each in enumerate(parameters)} if changed else {}
        return {name: [[*map(places.get, ids)] for ids in each] for name, each in changed.items()}

    def put(self, parameters: Sequence[Tensor], saved: Places, *, before_epoch: bool) -> None:
        """Before the optimizers' state, which has the groups' settings."""
        for name, groups in saved.items():
            optimizer = self._optimizers[name]
            if any(place is None or place >= len(parameters) for each in groups for place in each):
                reports.fail_job(
                    f"the loop has changed the groups of State's {name}, and a restarted rank "
                    "cannot find all their parameters: make them in set-up, and give them to State"
                )
            present = optimizer.param_groups  # which the script may hold, or a group in it
            present[:] = [*present, *({} for _ in groups)][: len(groups)]
            for group, places in zip(present, groups, strict=True):
                group["params"] = [parameters[place] for place in places if place is not None]
            vars(optimizer).pop("add_param_group", None)
            if before_epoch:  # whose first lines run again
                vars(optimizer)["add_param_group"] = functools.partial(_add_if_new, optimizer)


def _add_if_new(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
    given = param_group["params"]
    items = [given] if isinstance(given, Tensor) else [*given]
    tensors = {each[1] if isinstance(each, tuple) else each for each in items}  # some have names
    if tensors.isdisjoint(parameters_of(optimizer)):
        type(optimizer).add_param_group(optimizer, param_group | {"params": items})
