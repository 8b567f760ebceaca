"""Keeps the gradients that a loop is accumulating, and not those that an optimizer has used."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .codec import is_sharded

_SPENT = 0  # comes back as zeros, which an optimizer treats otherwise than no gradient


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _first_gradient(optimizer: Optimizer) -> Tensor | None:
    return next((p.grad for p in parameters_of(optimizer) if p.grad is not None), None)


class Gradients:
    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self._at_step: dict[Optimizer, tuple[weakref.ref[Tensor], int]] = {}
        self.steps = 0  # of all optimizers, in this process
        for optimizer in optimizers:
            optimizer.register_step_post_hook(self._note_step)

    def _note_step(self, optimizer: Optimizer, *_: Any) -> None:
        """One gradient stands for all, to keep this cheap."""
        self.steps += 1
        if (gradient := _first_gradient(optimizer)) is not None:
            self._at_step[optimizer] = (weakref.ref(gradient), gradient._version)

    def take(self, parameters: Sequence[Tensor]) -> list[Tensor | int | None]:
        spent = {
            id(parameter)
            for optimizer, (reference, version) in self._at_step.items()
            if (gradient := _first_gradient(optimizer)) is not None
            and gradient is reference()
            and gradient._version == version
            for parameter in parameters_of(optimizer)
        }
        taken = [_unless_spent(p.grad, spent=id(p) in spent) for p in parameters]
        dense = {n: g for n, g in enumerate(taken) if isinstance(g, Tensor) and not g.is_sparse}
        for number, is_used in zip(dense, _are_nonzero(dense.values()), strict=True):
            if not is_used:
                taken[number] = _SPENT
        return taken

    def put(self, parameters: Sequence[Tensor], saved: Sequence[Tensor | int | None]) -> None:
        for parameter, gradient in zip(parameters, saved, strict=True):
            if isinstance(gradient, int):
                parameter.grad = torch.zeros_like(parameter)
            else:
                parameter.grad = None if gradient is None else gradient.to(parameter.device)


def _unless_spent(gradient: Tensor | None, *, spent: bool) -> Tensor | int | None:
    if gradient is None or not spent:
        return gradient
    return None if gradient.is_sparse else _SPENT


def _are_nonzero(gradients: Iterable[Any]) -> list[bool]:
    """With one wait for a GPU."""
    flags = [(each._local_tensor if is_sharded(each) else each).any() for each in gradients]
    on_device = [each for each in flags if not each.is_cpu]
    fetched = iter(torch.stack(on_device).cpu().tolist() if on_device else ())
    return [bool(each) if each.is_cpu else next(fetched) for each in flags]
