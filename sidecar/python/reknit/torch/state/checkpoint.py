"""Makes a checkpoint of State's objects, and puts one back.

In a full checkpoint, what DDP keeps equal on all ranks goes in the shared part: its parameters,
their gradients and the optimizer's state for them. A boundary leaves the replicated tensors out, as
they are lent. All else is a rank's own. A newcomer to an elastic job has no local
part, so there the shared part also holds a copy of the lowest rank's own.
"""

import json
import warnings
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..._core.errors import UsageError
from ..._core.world import Checkpoint, FinalState
from .. import _ddp
from ..backend.context import Context
from ..backend.gpu import check_device
from ..data.generators import derived_seed, seed, seeds_for_pass
from . import codec
from .adapters import (
    GENERATORS,
    GLOBAL_GENERATORS,
    Adapter,
    adapter_for,
    is_trained,
    reseed,
    stateful_within,
)
from .fsdp import Sharding
from .gradients import Gradients, parameters_of
from .live.live_state import LiveState
from .live.replicas import Replicas
from .parameter_groups import ParameterGroups
from .unchanged.descriptions import ModelDescription, OptimizerDescription
from .variables.variables import Variables
from .variables.watched import ABSENT

# The shared part's first item. Checkpoint directories of format 1 have FULL, with no reason.
FULL, BOUNDARY = 1, 2
UNFINISHED = "unfinished"  # in the position of a checkpoint that State's loop made before its end
MODELS_ONLY = "models only"  # the shared part's third item, if no job can go on from it
# A reason for full checkpoints, in which nothing is shared.
UNAVERAGED = "layers that DDP does not average have been unfrozen, so the ranks' weights may differ"
_ATTRIBUTE, _OBJECT = "State's attribute", "State's object"  # in the snapshot of an epoch's start


class Checkpointer:
    def __init__(self, context: Context, objects: Mapping[str, object], *, frames: bool) -> None:
        """Those of `objects` that can be are restored in place. With `frames`, so are variables."""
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
        self._codec = codec.Codec(self.objects, ())
        self._models = {
            name: ModelDescription(value, self._codec)
            for name, value in self.objects.items()
            if isinstance(value, nn.Module)
        }
        self._descriptions: dict[str, ModelDescription | OptimizerDescription] = {
            name: OptimizerDescription(value, self._codec)
            for name, value in self.objects.items()
            if isinstance(value, Optimizer)
        } | self._models
        for parameter in self.parameters():
            check_device(parameter)  # which tells a restore where the GPU's tensors go
        self.sharding = Sharding(self.models)
        self.sharding.rest()
        sharded: list[Any] = [p for p in self.parameters() if codec.is_sharded(p)]
        self._codec.meshes = list(dict.fromkeys(parameter.device_mesh for parameter in sharded))
        self.sharded = bool(sharded)
        if sharded and context.elastic:
            raise UsageError("a job with sharded parameters cannot shrink: unset min-workers")
        self.replicas = Replicas(context, self.objects)
        self.live = LiveState(context, self.replicas, self._codec)
        self._gradients = Gradients(self.optimizers)  # its hooks must follow those of `live`
        self.full_because = ""  # empty while the job has live state
        self.own_bytes = 0  # in the last checkpoint
        self.comparison_due = False  # at the next boundary; Policy makes all ranks agree on it
        self._boundaries = 0
        self.variables = Variables(self.objects, enabled=frames)
        self.groups = ParameterGroups(self.objects)
        self._required_grad = {p: p.requires_grad for p in self.parameters()}

    def look_at_variables(self) -> bool:
        """Returns whether they, or frozen weights, have something that the ranks must compare."""
        self.variables.look(at_all=False)
        lendable = self.variables.lendable()
        if lendable.keys() != self.replicas.in_variables.keys():
            self.replicas.in_variables = lendable
            self.replicas.find_parameters()
        is_compared = self.replicas.untrained.keys() >= lendable.keys()
        return (
            self.replicas.frozen_shows_change()
            or bool(self.variables.found_late)
            or not is_compared
        )

    def parameters(self) -> list[Tensor]:
        found = [p for model in self._models.values() for p in model.parameters()]
        found += filter(is_trained, self.objects.values())
        return list({id(each): each for each in found}.values())

    @property
    def optimizer_steps(self) -> int:
        return self._gradients.steps

    def holds_gradients(self) -> bool:
        return any(isinstance(each, Tensor) for each in self._gradients.take(self.parameters()))

    def begin_epoch(self, attributes: Mapping[str, object]) -> None:
        """Its first lines may make a loader from a generator, a list or a number of State's."""
        in_place = {id(each) for each in self.objects.values()}
        taken: dict[Hashable, Any] = {
            (_ATTRIBUTE, name): each
            for name, each in attributes.items()
            if id(each) not in in_place
        }
        for name, each in self.objects.items():
            if not (isinstance(each, nn.Module | Optimizer | DataLoader) or is_trained(each)):
                taken[_OBJECT, name] = self._adapters[name].take(each)
        self.variables.begin_epoch(taken)

    def _go_back_to_epochs_start(self, attributes: dict[str, object]) -> None:
        for key, value in self.variables.snapshot().items():
            if value is ABSENT or not isinstance(key, tuple):
                continue
            if key[0] == _ATTRIBUTE:
                attributes[key[1]] = value
            elif key[0] == _OBJECT:
                with torch.no_grad():
                    self._adapters[key[1]].put(self.objects[key[1]], value)

    def save(
        self, step: int, position: object, attributes: Mapping[str, object], *, last: bool
    ) -> None:
        self.sharding.rest()
        parameters = self.parameters()
        gradients = self._gradients.take(parameters)
        world = self._context.world
        if self.full_because:
            self.variables.look()
            tensors = dict(self._replicated(parameters, gradients))
            keys = {id(tensor): key for key, tensor in tensors.items()}
            states = self._take(random=False)
        else:
            self._prepare_boundary(len(parameters))
            tensors, keys = self.live.tensors, self.live.keys
            states = self._take_for_boundary(keys)
        generators = self._take(random=True)
        flags = [model.require_forward_param_sync for model in _ddp.instances()]
        required = self._required_grad.items()
        toggled = {
            n: not first for n, (p, first) in enumerate(required) if p.requires_grad != first
        }
        more = toggled, self.variables.take(), self.groups.take(parameters), self.live.take()
        values = self._take_attributes(attributes)
        own = self._codec.encode((position, states, values, gradients, flags, *more), keys)
        self.own_bytes = codec.size_of(own)
        for_newcomers = (
            world.broadcast_object(own, world.active[0]) if self._context.elastic else None
        )
        local = (own, self._codec.encode(generators, {}))
        runs = self._context.earlier_runs
        if self.full_because and world.local_rank and not all(t.is_cpu for t in tensors.values()):
            # The pod keeps its first process's, so a copy off the GPU would only be compared.
            world.checkpoint(step, None, local)
        elif self.full_because:
            shared = {key: codec.bytes_of(tensors[key]) for key in sorted(tensors)}
            world.checkpoint(step, (FULL, shared, for_newcomers, self.full_because, runs), local)
        else:
            # As text, since a pickle's bytes depend on which of its objects are the same object.
            untrained = json.dumps(self.replicas.untrained)
            common = (BOUNDARY, untrained, for_newcomers, self._boundaries, [*map(len, runs)])
            world.boundary(step, common, local, last=last)
            self.live.pass_boundary()

    def take_models(self, step: int) -> FinalState:
        """For reknit.export, as the script has left them. It makes no call."""
        models = {n: v for n, v in self.objects.items() if isinstance(v, nn.Module | Tensor)}
        tensors: Mapping[str, Tensor]
        try:
            self.sharding.rest()
            if self.full_because:
                parameters = self.parameters()
                found = self._replicated(parameters, [None] * len(parameters))
                tensors = {key: each for key, each in found if isinstance(each, nn.Parameter)}
                shared = {key: codec.bytes_of(each) for key, each in tensors.items()}
            else:
                self.replicas.find_parameters()
                self.live.lend()
                tensors, shared = self.live.tensors, {}
            states = {name: self._adapters[name].take(each) for name, each in models.items()}
            own = self._codec.encode(((), states), {id(t): key for key, t in tensors.items()})
        except Exception as error:  # the script has trained, and may do as it likes with them
            warnings.warn(f"checkpoint-dir will lack the final model: {error}", stacklevel=1)
            shared, own = {}, self._codec.encode(((), None), {})
        kind = FULL if self.full_because else BOUNDARY
        return FinalState(step, (kind, shared, MODELS_ONLY), (own, None), kind == BOUNDARY)

    def compare_replicas(self) -> None:
        """A collective. It rolls the job back if the ranks' trained tensors differ."""
        self.variables.look()
        late, self.variables.found_late = self.variables.found_late, ""
        if name := self.replicas.compare(first=self._boundaries == 0, found_late=late):
            self._context.world._lending.roll_back(
                f"the ranks' copies of {name!r} differ, which DDP should keep equal: a rank must "
                "not change it, or the optimizer's settings, in a way of its own"
            )
        self.live.confirm()

    def _prepare_boundary(self, parameter_count: int) -> None:
        if parameter_count + len(self.replicas.in_variables) != len(self.replicas.names):
            self.replicas.find_parameters()
        self.replicas.note_unfrozen()
        # The second shows which untrained parameters a step changes.
        if self._boundaries < 2 or self.comparison_due or self._context.world.checkpoint_due:
            self.live.catch_up()
            self.compare_replicas()
        self.comparison_due = False
        self._boundaries += 1
        self.live.look_for_changes_by_hand()
        self.live.lend()

    def borrow(self, saved: Checkpoint, *, again_later: bool = False) -> None:
        """After each `restore`, fills the tensors that a boundary leaves out."""
        if saved.shared[0] != BOUNDARY:
            return
        self.live.fill(again_later=again_later)
        if self.full_because:  # as in a job of one rank that resumes a larger one
            self.live.stop()
        lending = self._context.world._lending
        if again_later or not lending.borrowing:
            return
        self.replicas.has_borrowed = True  # and the sidecar says that a checkpoint is due
        if name := self.replicas.changed_though_frozen():
            lending.roll_back(f"{name!r} was taken for frozen, and has begun to change")

    def restore(self, saved: Checkpoint, attributes: dict[str, object], *, again: bool) -> Any:
        """Returns the position. One inside an epoch is restored `again` after its first lines."""
        if not (isinstance(saved.shared, tuple) and saved.shared[0] in (FULL, BOUNDARY)):
            raise UsageError("this checkpoint was not made by this version of reknit.torch.State")
        kind, shared, for_newcomers, *rest = saved.shared
        own, generators = saved.local or (for_newcomers, None)
        self.own_bytes = codec.size_of(own)
        lent = None
        if kind == BOUNDARY:
            self.replicas.untrained = {key: tuple(v) for key, v in json.loads(shared).items()}
            self._boundaries = rest[0]
            shared, lent = {}, {name: parameter for parameter, name in self.replicas.names.items()}
            lent = self.live.tensors | lent | self.variables.tensors()
        elif rest:
            self.full_because = rest[0]
        position, states, values, gradients, flags, *more = self._codec.decode(own, shared, lent)
        if differing := states.keys() ^ self._names(random=False):
            raise codec.differing(differing)
        if generators:
            states |= self._codec.decode(generators, {})
        self.sharding.rest()
        before_epoch = bool(more) and not again and position[2][0] > 0
        self.groups.put(self.parameters(), more[2] if more else {}, before_epoch=before_epoch)
        with torch.no_grad():
            for name, adapter in self._adapters.items():
                if name in states:
                    adapter.put(self.objects.get(name), states[name])
        is_encoded = isinstance(values, tuple)
        attributes.update(self._codec_of_weights().decode(values, {}) if is_encoded else values)
        if not (generators or again):
            self._seed_newcomer(saved.step)
        if more:  # which format 1 lacks
            toggled, variables, _, changed_by_hand = more
            self.live.put(changed_by_hand)
            for number, (parameter, first) in enumerate(self._required_grad.items()):
                parameter.requires_grad_(toggled.get(number, first))
            is_resized = saved.inherited_size not in (0, self._context.world.size)
            self.variables.put(
                variables,
                before_epoch=before_epoch,
                is_newcomer=not generators,
                is_resized=is_resized,
            )
            if before_epoch:
                self._go_back_to_epochs_start(attributes)
            self.look_at_variables()
        self._gradients.put(self.parameters(), gradients)
        for model, flag in zip(_ddp.instances(), flags, strict=True):
            model.require_forward_param_sync = flag
        return position

    def _take_attributes(self, attributes: Mapping[str, object]) -> object:
        """An optimizer that the loop has made must come back with the weights, not with copies."""
        found = attributes.values()
        if any(isinstance(each, Optimizer) and each not in self.optimizers for each in found):
            return self._codec_of_weights().encode(attributes, {})
        return attributes

    def _codec_of_weights(self) -> codec.Codec:
        weights = {f"parameter {n}": each for n, each in enumerate(self.parameters())}
        return codec.Codec(weights | self.objects, self._codec.meshes)

    def _seed_newcomer(self, step: int) -> None:
        """Its set-up has seeded it as at the job's start, so it would draw those numbers again."""
        seeds = seeds_for_pass(f"rank {self._context.world.rank} joins at step {step}")
        torch.manual_seed(seeds[0])  # the GPU's too
        seed(seeds)
        candidates = [*self.objects.values(), *self.variables.generators()]
        for number, each in enumerate(candidates):
            if isinstance(each, GENERATORS):
                reseed(each, derived_seed(seeds[0], number))

    def _names(self, *, random: bool) -> list[str]:
        return [name for name, adapter in self._adapters.items() if adapter.is_random == random]

    def _take(self, *, random: bool) -> dict[str, Any]:
        names = self._names(random=random)
        return {name: self._adapters[name].take(self.objects.get(name)) for name in names}

    def _take_for_boundary(self, keys: Mapping[int, str]) -> dict[str, Any]:
        """After `parameters`."""
        return {
            name: self._descriptions[name].take(keys)
            if name in self._descriptions
            else self._adapters[name].take(self.objects[name])
            for name in self._names(random=False)
        }

    def _has_been_trained(self, parameter: Tensor) -> bool:
        return parameter.requires_grad or any(each.state.get(parameter) for each in self.optimizers)

    def _replicated(
        self, parameters: list[Tensor], gradients: list[Any]
    ) -> Iterator[tuple[str, Tensor]]:
        """The shared tensors, by keys that are the same on every rank."""
        synced = dict.fromkeys(
            parameter
            for model in _ddp.instances()
            if model.spans_world and self.full_because != UNAVERAGED
            for parameter in model._module_parameters
            if not codec.is_sharded(parameter)
            and (parameter in model.averaged or not self._has_been_trained(parameter))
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
