"""Watches tensors and models: their contents, layers, hooks and attributes."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ...._core.errors import UsageError
from . import library_attributes
from .frames import Script
from .inventory import Inventory, Parts
from .watched import Items, Names, TensorAttributes, Tensors

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOKS_OF_TENSORS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Models:
    def __init__(
        self, script: Script, found: Inventory, library_layers: dict[str, Any], *, is_own_loop: bool
    ) -> None:
        """It adds to `library_layers` those whose other attributes the script's code may name."""
        self._script, self._found, self._is_own_loop = script, found, is_own_loop
        self._library_layers = library_layers
        self._storages: set[int] = set()
        self._states_tensors: dict[str, Tensor] = {}

    def know_states(self, name: str, value: object) -> None:
        self._found.know(name, value)
        tensors = {name: value} if isinstance(value, Tensor) else {}
        if isinstance(value, nn.Module):
            tensors = _tensors_of(name, value)
            for path, part in value.named_modules(prefix=name):
                self._found.know(path, part)
            for path, parameter in value.named_parameters(prefix=name):
                self._found.know(path, parameter)
            if self._is_own_loop:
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
        return self._hooks_of("", tensor, _HOOKS_OF_TENSORS)

    def watch_attributes_of_tensors(self, used: set[str]) -> None:
        """State keeps the gradients of its own tensors. A frozen teacher's only pile up."""
        families = [each for each in self._found.watched.values() if isinstance(each, Tensors)]
        others = {name: t for each in families for name, t in each.tensors.items()}
        models = (each for each in self._found.known.values() if isinstance(each, nn.Module))
        layers = (k for each in models for k in each.modules() if not getattr(k, "training", False))
        frozen = {id(each) for layer in layers for each in layer.parameters(recurse=False)}
        teachers = {name: others.pop(name) for name in [*others] if id(others[name]) in frozen}
        for owner, tensors, named in (
            ("State's tensors", self._states_tensors, used - {"grad"}),
            ("frozen tensors", teachers, used - {"grad"}),
            ("other tensors", others, used),
        ):
            attributes = TensorAttributes(tensors, named)
            self._found.watched[f"attributes of {owner}"] = Names(attributes)
            self._found.pending += attributes.items()

    def _watch_layers(self, name: str, model: nn.Module, skipped: Collection[str]) -> Parts:
        """Of a library's, settings such as a dropout's rate. The rest may be caches."""
        for path, layer in model.named_modules():
            path, values = f".{path}" if path else "", vars(layer)
            own = [k for k in type(layer).__mro__ if self._script.has_module(k.__module__)]
            own += [type(layer)] if library_attributes.is_metric(type(layer)) else []
            has_layers = own or layer._modules or isinstance(layer, _CONTAINERS)
            if has_layers and not isinstance(layer, ScriptModule):  # whose layers are fixed
                layers = Items(name + path, layer._modules, None)
                self._found.watched[f"layers of {name}{path}"] = layers
            yield from self._hooks_of(path, layer, _HOOKS)
            for key, parameter in layer._parameters.items():
                yield from self._hooks_of(f"{path}.{key}", parameter, _HOOKS_OF_TENSORS)
            if own:
                watched = Names(values, skipped=skipped)
                yield from ((f"{path}.{k}", v) for k, v in values.items() if k not in skipped)
                yield f"{path}.__class__", own[0]
            else:
                watched = Names(values, set())
                kind: Any = type(layer)
                has_more = self._is_own_loop and not isinstance(layer, DistributedDataParallel)
                if has_more:
                    self._library_layers[name + path] = layer
                for key, value in values.items():
                    is_setting = has_more and type(value) in (bool, int, str) and key[0] != "_"
                    is_setting = is_setting and key not in library_attributes.caches_of(kind)
                    if key not in skipped and (
                        is_setting or type(value) is float or key == "training"
                    ):
                        watched.add(key)
            if own or watched.names:
                self._found.watched[f"layer {name}{path}"] = watched

    def _hooks_of(self, path: str, owner: object, kinds: Iterable[str]) -> Parts:
        """The script's own."""
        hooks = (each for kind in kinds for each in (getattr(owner, kind, None) or {}).values())
        for number, hook in enumerate(hooks):
            if self._script.has_module(getattr(getattr(hook, "func", hook), "__module__", None)):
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


def _tensors_of(name: str, module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(name), *module.named_buffers(name)])


def _storage_of(tensor: Tensor) -> int:
    tensor = getattr(tensor, "_local_tensor", tensor)
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return id(tensor)
    return tensor.untyped_storage().data_ptr() or id(tensor)
