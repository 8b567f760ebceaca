"""What a checkpoint must know of FSDP2."""

from collections.abc import Iterable
from typing import Any

from torch import nn


class Sharding:
    def __init__(self, models: Iterable[nn.Module]) -> None:
        # By a method, as importing FSDP is slow.
        self._groups: list[Any] = [
            group
            for model in models
            for module in model.modules()
            if hasattr(type(module), "_get_fsdp_state")
            for group in _groups_of(type(module)._get_fsdp_state(module))  # type: ignore[attr-defined]
        ]

    @property
    def accumulating(self) -> bool:
        """Whether it holds gradients that are not yet reduced, and so not in any `.grad`."""
        return any(
            group._partial_reduce_output is not None or any(map(_holds_gradient, group.fsdp_params))
            for group in self._groups
        )

    def rest(self) -> None:
        """Leaves it as a new process has it, so that both go on to gather the same parameters.

        A forward pass with no backward leaves the root unsharded, and a note of what to prefetch.
        """
        for group in self._groups:
            group.reshard()
            group._post_forward_indices.clear()
            getattr(group.comm_ctx, "post_forward_order", []).clear()


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # before torch 2.12


def _holds_gradient(parameter: Any) -> bool:
    unsharded = getattr(parameter, "_unsharded_param", None)
    return parameter.unsharded_accumulated_grad is not None or (
        unsharded is not None and unsharded.grad is not None
    )
