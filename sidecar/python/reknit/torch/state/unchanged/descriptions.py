"""A model's or an optimizer's state for a boundary, pickled only when its parts have changed."""

import operator
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..adapters import take_module
from ..codec import Codec, Part
from .snapshots import Snapshot, are_dicts

Keys = Mapping[int, str]  # of the lent tensors: another object whenever one of them has changed

# All that `state_dict`, `named_buffers` and `parameters` call and read, if they are torch's own.
_METHODS = frozenset(
    {"state_dict", "_save_to_state_dict", "get_extra_state", "named_modules", "_named_members"}
    | {"named_buffers", "named_parameters", "parameters"}
)
_METHODS_OF = operator.attrgetter(*_METHODS)
_TORCHS_OWN = _METHODS_OF(nn.Module)
_HOOKS = operator.attrgetter("_state_dict_pre_hooks", "_state_dict_hooks")
_MEMBERS = operator.attrgetter("_parameters", "_buffers", "_modules")
_FLAGS = operator.attrgetter("training", "_version")
_NOT_PERSISTENT = operator.attrgetter("_non_persistent_buffers_set")


def _each(read: Any, modules: Iterable[nn.Module]) -> list[Any]:
    return [*chain.from_iterable(map(read, modules))]


def _snapshot_of(modules: list[nn.Module]) -> object:
    """None if code other than torch's has a say in their state."""
    if (
        any(_METHODS_OF(kind) != _TORCHS_OWN for kind in {*map(type, modules)})
        or not all(vars(each).keys().isdisjoint(_METHODS) for each in modules)
        or any(_each(_HOOKS, modules))
        or not are_dicts(members := _each(_MEMBERS, modules))
    ):
        return None
    not_persistent = [
        (n, {*names}) for n, names in enumerate(map(_NOT_PERSISTENT, modules)) if names
    ]
    return Snapshot(members, _each(_FLAGS, modules)), not_persistent


class ModelDescription:
    def __init__(self, model: nn.Module, codec: Codec) -> None:
        self._model, self._codec = model, codec
        self._modules: list[nn.Module] = []
        self._snapshot: object = None
        self._keys: Keys | None = None
        self._part: Part | None = None
        self._parameters: list[Tensor] = []

    def parameters(self) -> list[Tensor]:
        if self._snapshot is None or self._snapshot != _snapshot_of(self._modules):
            self._parameters, self._part = [*self._model.parameters()], None
            self._modules = [module for _, module in self._model.named_modules()]
            self._snapshot = _snapshot_of(self._modules)
        return self._parameters

    def take(self, keys: Keys) -> Any:
        """It relies on the look that `parameters` has just taken."""
        if self._snapshot is None:
            return take_module(self._model)
        if self._part is None or keys is not self._keys:
            self._part, self._keys = self._codec.part(take_module(self._model), keys), keys
        return self._part


class OptimizerDescription:
    def __init__(self, optimizer: Optimizer, codec: Codec) -> None:
        self._optimizer, self._codec = optimizer, codec
        self._snapshot: object = None
        self._keys: Keys | None = None
        self._part: Part | None = None

    def take(self, keys: Keys) -> Any:
        """Its settings are pickled each time, and so is a state that is not all lent tensors."""
        saved = self._optimizer.state_dict()
        state = saved.get("state") if type(saved) is dict else None
        if type(state) is not dict or not are_dicts(entries := [*state.values()]):
            return saved
        snapshot = Snapshot(entries)
        now = ([*state], snapshot)
        if keys is not self._keys or now != self._snapshot:
            is_lent = all(id(each) in keys for each in snapshot.values)
            self._part = self._codec.part(state, keys) if is_lent else None
            self._snapshot, self._keys = now if is_lent else None, keys
        return saved | {"state": self._part} if self._part else saved
