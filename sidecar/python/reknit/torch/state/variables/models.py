"""Watches tensors and models: their contents, layers, hooks and attributes."""

from collections.abc import Collection, Iterable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ...._core.errors import UsageError
from ..gradients import parameters_of
from . import hooks, library_attributes
from .assignments import LayerAttributes, Names, TensorAttributes
from .bytecode import attributes_of
from .frames import Script
from .inventory import Inventory, Parts
from .items import Items
from .tensors import Tensors
from .watched import Watched

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Form(Watched):
    """The names and shapes of the parameters of a model in State, which set-up must give it."""

    def __init__(self, name: str, model: nn.Module) -> None:
        self._name, self._model = name, model
        self._initial = None if any(map(_adapts_as_it_loads, model.modules())) else self._shapes()

    def _shapes(self) -> dict[str, torch.Size]:
        parameters = self._model.named_parameters(remove_duplicate=False)
        return {name: parameter.shape for name, parameter in parameters}

    def end_iteration(self, *, is_early: bool) -> None:
        if not is_early or self._initial is None or (now := self._shapes()) == self._initial:
            return
        saved = self._model.state_dict(keep_vars=True)  # from which a wrapper may hide its name
        differing = {name for name, _ in now.items() ^ self._initial.items()}
        if names := sorted(each for each in differing if (each in saved) == (each in now)):
            raise UsageError(
                f"the loop has added, removed or reshaped the parameter `{names[0]}` of "
                f"{self._name}, and a restarted rank's model would not fit the checkpoint: give "
                "it that form in set-up, as prune.identity does for pruning"
            )


def _adapts_as_it_loads(layer: nn.Module) -> bool:
    """A lazy layer does, by a hook."""
    kinds = (each for each in type(layer).__mro__ if not each.__module__.startswith("torch."))
    has_own_way = any({"load_state_dict", "_load_from_state_dict"} & {*vars(k)} for k in kinds)
    return has_own_way or bool(layer._load_state_dict_pre_hooks)


class Models:
    def __init__(
        self, script: Script, found: Inventory, library_layers: dict[str, Any], *, is_own_loop: bool
    ) -> None:
        """It adds to `library_layers` those whose other attributes the script's code may name."""
        self._script, self._found, self._is_own_loop = script, found, is_own_loop
        self._library_layers = library_layers
        self.layer_classes: dict[type, None] = {}
        self.named = {"forward"}  # and the other attributes that the script's code names
        self._storages: set[int] = set()
        self._states_tensors: dict[str, Tensor] = {}

    def know_states(self, name: str, value: object) -> None:
        self._found.know(name, value)
        tensors = {name: value} if isinstance(value, Tensor) else {}
        if isinstance(value, Optimizer) and "param_groups" in vars(value):
            self._found.know(f"{name}.param_groups", value.param_groups)
            for number, group in enumerate(value.param_groups):
                self._found.know(f"{name}.param_groups[{number}]", group)
        if isinstance(value, nn.Module):
            tensors = _tensors_of(name, value)
            for path, part in value.named_modules(prefix=name):
                self._found.know(path, part)
            for path, parameter in value.named_parameters(prefix=name):
                self._found.know(path, parameter)
            if self._is_own_loop:
                self._found.watched[f"form of {name}"] = Form(name, value)
                parts = self._watch_layers(name, value, OF_EVERY_MODULE)
                self._found.pending += [(name + path, part) for path, part in parts]
        self._storages.update(map(_storage_of, tensors.values()))
        self._states_tensors |= tensors

    def watch_model(self, name: str, model: nn.Module) -> Parts:
        self.watch_tensors(name, _tensors_of(name, model))
        public = Names(vars(model), set())
        self._found.watched[f"attributes of {name}"] = public
        for key in [key for key in vars(model) if not key.startswith("_")]:
            public.add(key)
        parts = [(f".{key}", vars(model)[key]) for key in sorted(public.names or ())]
        for path, layer in model.named_modules(prefix=name):
            if layer._buffers and not isinstance(layer, ScriptModule):
                self._found.watched[f"buffers of {path}"] = Names(layer._buffers)
        return [*parts, *self._watch_layers(name, model, OF_EVERY_MODULE - {"training"})]

    def watch_tensor(self, name: str, tensor: Tensor) -> Parts:
        self.watch_tensors(name, {name: tensor})
        return self._hooks_of("", tensor, hooks.OF_TENSORS)

    def is_trained(self, value: object) -> bool:
        """Whether it is or holds a parameter of State's that training changes."""
        tensors = (each for each in _parameters_in(value) if issubclass(type(each), Tensor))
        return any(each.requires_grad and _storage_of(each) in self._storages for each in tensors)

    def watch_optimizer(self, optimizer: Optimizer) -> Parts:
        """One for State's tensors is State's, or wraps that, or is refused."""
        is_states = any(_storage_of(each) in self._storages for each in parameters_of(optimizer))
        if is_states or not self._is_own_loop:
            return ()
        return [(".state", optimizer.state), (".param_groups", optimizer.param_groups)]

    def watch_attributes_of_tensors(self, used: set[str], with_gradients: list[object]) -> None:
        """State keeps the gradients of its own tensors. A teacher in eval mode only piles them up,
        unless the loop uses them, by an optimizer or as those of one of `with_gradients`.
        """
        families = [each for each in self._found.watched.values() if isinstance(each, Tensors)]
        others = {name: t for each in families for name, t in each.tensors.items()}
        models = (each for each in self._found.known.values() if isinstance(each, nn.Module))
        layers = (k for each in models for k in each.modules() if not getattr(k, "training", False))
        frozen = {id(each) for layer in layers for each in layer.parameters(recurse=False)}
        known = self._found.known.values()
        holders = [*with_gradients, *(each for each in known if self._uses_gradients(each))]
        trained = {id(each) for holder in holders for each in _parameters_in(holder)}
        learners = {name: others.pop(name) for name in [*others] if id(others[name]) in trained}
        teachers = {name: others.pop(name) for name in [*others] if id(others[name]) in frozen}
        for owner, tensors, named in (
            ("State's tensors", self._states_tensors, used - {"grad"}),
            ("frozen tensors", teachers, used - {"grad"}),
            ("trained tensors", learners, used | {"grad"}),
            ("other tensors", others, used),
        ):
            attributes = TensorAttributes(tensors, named)
            self._found.watched[f"attributes of {owner}"] = Names(attributes)
            self._found.pending += attributes.items()

    def _uses_gradients(self, value: object) -> bool:
        if not isinstance(value, nn.Module):
            return isinstance(value, Optimizer)
        own = (each for each in type(value).__mro__ if self._script.has_module(each.__module__))
        methods = (k for each in own for k in vars(each).values() if type(k) is FunctionType)
        return any("grad" in attributes_of(each.__code__) for each in methods)

    def _watch_layers(self, name: str, model: nn.Module, skipped: Collection[str]) -> Parts:
        """Of a library's, settings such as a dropout's rate. The rest may be caches."""
        if self._is_own_loop:
            self._found.watched[f"hooks of {name}"] = hooks.Hooks(model, self._script)
        for path, layer in model.named_modules():
            path, values = f".{path}" if path else "", vars(layer)
            own = [k for k in type(layer).__mro__ if self._script.has_module(k.__module__)]
            own += [type(layer)] if library_attributes.is_metric(type(layer)) else []
            self.layer_classes[type(layer)] = None
            has_layers = own or layer._modules or isinstance(layer, _CONTAINERS)
            if has_layers and not isinstance(layer, ScriptModule):  # whose layers are fixed
                layers = Items(name + path, layer._modules, None)
                self._found.watched[f"layers of {name}{path}"] = layers
            yield from self._hooks_of(path, layer, hooks.OF_LAYERS)
            for key, parameter in layer._parameters.items():
                yield from self._hooks_of(f"{path}.{key}", parameter, hooks.OF_TENSORS)
            if own:
                watched = Names(values, skipped=skipped)
                yield from ((f"{path}.{k}", v) for k, v in values.items() if k not in skipped)
                yield f"{path}.__class__", own[0]
            else:
                watched = LayerAttributes(values, self.named)
                kind: Any = type(layer)
                counters = library_attributes.counters_of(kind)
                has_more = self._is_own_loop and not isinstance(layer, DistributedDataParallel)
                if has_more:
                    self._library_layers[name + path] = layer
                for key, value in values.items():
                    is_setting = has_more and type(value) in (bool, int, str) and key[0] != "_"
                    is_setting = is_setting and key not in library_attributes.caches_of(kind)
                    is_setting |= type(value) is float or key == "training"
                    if key not in skipped and (is_setting or key in counters):
                        watched.add(key)
            if own or watched.names or name + path in self._library_layers:
                self._found.watched[f"layer {name}{path}"] = watched

    def _hooks_of(self, path: str, owner: object, kinds: Iterable[str]) -> Parts:
        """The script's own."""
        found = (each for kind in kinds for each in (getattr(owner, kind, None) or {}).values())
        for number, hook in enumerate(found):
            if hooks.is_scripts(hook, self._script):
                yield f"{path}.__hooks__[{number}]", hook

    def watch_tensors(self, name: str, tensors: dict[str, Tensor]) -> None:
        """But for those that State has, and views of them."""
        if any(map(is_lazy, tensors.values())):
            raise UsageError(
                f"`{name}` has lazy layers, whose first call a restarted rank could not repeat: "
                "call it once before the loop"
            )
        own = {k: t for k, t in tensors.items() if _storage_of(t) not in self._storages}
        for path, tensor in tensors.items():
            if id(tensor) not in self._found.names:
                self._found.know(path, tensor)
        if own:
            self._found.watched[f"tensors of {name}"] = Tensors(own)


def _parameters_in(holder: Any) -> Iterable[Any]:
    if isinstance(holder, Optimizer):
        return parameters_of(holder)
    if isinstance(holder, nn.Module):
        return holder.parameters()
    if isinstance(holder, list | tuple | dict):
        return holder.values() if isinstance(holder, dict) else holder
    return [holder]


def _tensors_of(name: str, module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(name), *module.named_buffers(name)])


def _storage_of(tensor: Tensor) -> int:
    tensor = getattr(tensor, "_local_tensor", tensor)
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return id(tensor)
    return tensor.untyped_storage().data_ptr() or id(tensor)
