"""Makes a checkpoint of State's objects, and puts one back.

What DDP keeps equal on all ranks goes in the shared part: its parameters, their gradients and the
optimizer's state for them. All else is a rank's own. A newcomer to an elastic job has no local
part, so there the shared part also holds the other parameters, and a copy of the lowest rank's own.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core.errors import UsageError
from ..._core.world import Checkpoint
from .. import _ddp
from ..backend.context import Context
from ..backend.gpu import check_device
from . import codec
from .adapters import GLOBAL_GENERATORS, Adapter, adapter_for, is_trained, stateful_within
from .fsdp import Sharding
from .gradients import Gradients, parameters_of

_VERSION = 1


class Checkpointer:
    def __init__(self, context: Context, objects: Mapping[str, object]) -> None:
        """Those of `objects` that can be are restored in place."""
        self._context = context
        named = [*objects.items()]
        named += [item for name, value in objects.items() for item in stateful_within(name, value)]
        self._adapters: dict[str, Adapter] = {"": GLOBAL_GENERATORS}
        self.objects: dict[str, Any] = {}
        for name, value in named:
            if (adapter := adapter_for(value)) and all(
                value is not v for v in self.objects.values()
            ):
                self.objects[name], self._adapters[name] = value, adapter
        self.models = [value for value in self.objects.values() if isinstance(value, nn.Module)]
        self.optimizers = [value for value in self.objects.values() if isinstance(value, Optimizer)]
        for parameter in self.parameters():
            check_device(parameter)  # which tells a restore where the GPU's tensors go
        self.sharding = Sharding(self.models)
        self.sharding.rest()
        self._gradients = Gradients(self.optimizers)
        sharded: list[Any] = [p for p in self.parameters() if codec.is_sharded(p)]
        meshes = list(dict.fromkeys(parameter.device_mesh for parameter in sharded))
        self._codec = codec.Codec(self.objects, meshes)
        if sharded and context.elastic:
            raise UsageError("a job with sharded parameters cannot shrink: unset min-workers")

    def parameters(self) -> list[Tensor]:
        found: list[Tensor] = [p for model in self.models for p in model.parameters()]
        found += filter(is_trained, self.objects.values())
        return list(dict.fromkeys(found))

    def save(self, step: int, position: object, attributes: Mapping[str, object]) -> None:
        self.sharding.rest()
        parameters = self.parameters()
        gradients = self._gradients.take(parameters)
        states, generators = self._take(random=False), self._take(random=True)
        flags = [model.require_forward_param_sync for model in _ddp.instances()]
        tensors = dict(self._replicated(parameters, gradients))
        keys = {id(tensor): key for key, tensor in tensors.items()}
        own = self._codec.encode((position, states, attributes, gradients, flags), keys)
        shared = {key: codec.bytes_of(tensors[key]) for key in sorted(tensors)}
        world = self._context.world
        for_newcomers = (
            world.broadcast_object(own, world.active[0]) if self._context.elastic else None
        )
        local = (own, self._codec.encode(generators, {}))
        world.checkpoint(step, (_VERSION, shared, for_newcomers), local)

    def restore(self, saved: Checkpoint, attributes: dict[str, object]) -> Any:
        """Returns the position."""
        if not (isinstance(saved.shared, tuple) and saved.shared[0] == _VERSION):
            raise UsageError("this checkpoint was not made by this version of reknit.torch.State")
        _, shared, for_newcomers = saved.shared
        own, generators = saved.local or (for_newcomers, None)
        position, states, values, gradients, flags = self._codec.decode(own, shared)
        if differing := states.keys() ^ self._names(random=False):
            raise codec.differing(differing)
        if generators:
            states |= self._codec.decode(generators, {})
        self.sharding.rest()
        with torch.no_grad():
            for name, adapter in self._adapters.items():
                if name in states:
                    adapter.put(self.objects.get(name), states[name])
        attributes.update(values)
        self._gradients.put(self.parameters(), gradients)
        for model, flag in zip(_ddp.instances(), flags, strict=True):
            model.require_forward_param_sync = flag
        return position

    def _names(self, *, random: bool) -> list[str]:
        return [name for name, adapter in self._adapters.items() if adapter.is_random == random]

    def _take(self, *, random: bool) -> dict[str, Any]:
        names = self._names(random=random)
        return {name: self._adapters[name].take(self.objects.get(name)) for name in names}

    def _replicated(
        self, parameters: list[Tensor], gradients: list[Any]
    ) -> Iterator[tuple[str, Tensor]]:
        """The shared tensors, by keys that are the same on every rank."""
        synced = dict.fromkeys(
            parameter
            for model in _ddp.instances()
            if model.spans_world
            for parameter in model._module_parameters
            if not codec.is_sharded(parameter)
        )
        shared = dict.fromkeys([*synced, *parameters]) if self._context.elastic else synced
        numbers = {parameter: number for number, parameter in enumerate(shared)}
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if parameter in numbers:
                yield str(numbers[parameter]), parameter
            if parameter in synced and _is_plain(gradient):
                yield f"{numbers[parameter]} gradient", gradient
        users = dict.fromkeys(numbers, 0)
        for optimizer in self.optimizers:
            for parameter in filter(numbers.__contains__, parameters_of(optimizer)):
                users[parameter] += 1
                for name, value in optimizer.state.get(parameter, {}).items():
                    if _is_plain(value):
                        yield f"{numbers[parameter]} {users[parameter]} {name}", value


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided
