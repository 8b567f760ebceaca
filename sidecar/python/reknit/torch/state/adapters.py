"""Takes the state out of each kind of object, and puts it back in place."""

import copy
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core.errors import UsageError
from ..backend import gpu
from ..data import stateful


class Adapter(NamedTuple):
    take: Callable[[Any], Any]
    put: Callable[[Any, Any], object]
    is_random: bool = False  # so that no rank may be given another's


def take_module(module: nn.Module) -> Any:
    state = module.state_dict(keep_vars=True)
    saved = {id(value) for value in state.values()}
    unlisted = {name: buffer for name, buffer in module.named_buffers() if id(buffer) not in saved}
    return state, unlisted, {name: part.training for name, part in module.named_modules()}


def _fit_buffers(module: nn.Module, state: dict[str, Any]) -> None:
    """A loop may grow a buffer, such as a memory bank, or fill one that began as None."""
    for path, part in module.named_modules():
        for name, buffer in part._buffers.items():
            value = state.get(f"{path}.{name}" if path else name)
            if not isinstance(value, Tensor) or nn.parameter.is_lazy(buffer):
                continue
            if buffer is None:
                part._buffers[name] = value.clone()
            elif buffer.shape != value.shape:
                buffer.data = torch.empty_like(value, device=buffer.device)


def _load_module(module: nn.Module, state: dict[str, Any]) -> None:
    _fit_buffers(module, state)
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        if "in loading state_dict" not in str(error):
            raise
        raise UsageError(
            "the checkpoint's model has other tensors than the one that set-up makes. If the loop "
            "adds, prunes or parametrizes layers, give the model that form in set-up, as with "
            "prune.identity. If the script has changed, use another checkpoint-dir. "
            + " ".join(str(error).split())
        ) from error


def _put_module(module: nn.Module, saved: Any) -> None:
    state, unlisted, training = saved
    _load_module(module, state)
    for path, value in unlisted.items():
        owner_path, _, name = path.rpartition(".")
        owner = module.get_submodule(owner_path)
        buffer = getattr(owner, name, None)
        if buffer is not None and (buffer.shape, buffer.dtype) == (value.shape, value.dtype):
            if not torch.equal(buffer, value.to(buffer.device)):  # it may be an expanded constant
                buffer.copy_(value)
        else:
            owner.register_buffer(name, value, persistent=False)
    for name, part in module.named_modules():
        part.training = training[name]


def _put_optimizer(optimizer: Optimizer, saved: Any) -> None:
    """load_state_dict casts each tensor to its parameter's type, which would change its bits."""
    groups, state = (vars(optimizer).get(key) for key in ("param_groups", "state"))
    optimizer.load_state_dict(saved)
    if groups is not None:  # the script may hold them, and a wrapper shares its new list
        for number, (before, now) in enumerate(zip(groups, optimizer.param_groups, strict=False)):
            if before is not now:
                _put_collection(before, now)
                optimizer.param_groups[number] = before
    if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
        return
    if groups is not None and state is not None:
        _put_collection(state, dict(optimizer.state))
        optimizer.param_groups, optimizer.state = groups, state
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            for key, value in saved["state"].get(index, {}).items():
                loaded = optimizer.state[parameter].get(key)
                if isinstance(value, Tensor) and isinstance(loaded, Tensor):
                    optimizer.state[parameter][key] = value.to(loaded.device)


def _put_tensor(tensor: Tensor, saved: Tensor) -> None:
    if tensor.shape == saved.shape:
        tensor.copy_(saved)
    else:
        tensor.set_(saved.to(tensor.device))  # type: ignore[call-overload]


def _put_collection(collection: Any, saved: Any) -> None:
    collection.clear()
    (collection.extend if isinstance(collection, list) else collection.update)(saved)


_BY_METHODS = Adapter(lambda value: value.state_dict(), lambda value, s: value.load_state_dict(s))
_BY_TYPE: dict[type, Adapter] = {
    nn.Module: Adapter(take_module, _put_module),
    Optimizer: Adapter(_BY_METHODS.take, _put_optimizer),
    Tensor: Adapter(Tensor.detach, _put_tensor),
    np.ndarray: Adapter(np.ndarray.view, np.copyto),
    torch.Generator: Adapter(torch.Generator.get_state, torch.Generator.set_state, True),
    random.Random: Adapter(random.Random.getstate, random.Random.setstate, True),
    np.random.RandomState: Adapter(lambda r: r.get_state(False), lambda r, s: r.set_state(s), True),
    np.random.Generator: Adapter(
        lambda r: r.bit_generator.state, lambda r, s: setattr(r.bit_generator, "state", s), True
    ),
}
GENERATORS = tuple(kind for kind, adapter in _BY_TYPE.items() if adapter.is_random)
_COLLECTION = Adapter(copy.copy, _put_collection)


class _Pickled:
    """Loads as `value`. It spares the codec a call of Python's for each number in that."""

    def __init__(self, value: object) -> None:
        self._pickle = pickle.dumps(value)

    def __reduce__(self) -> Any:
        return pickle.loads, (self._pickle,)


def _take_global_generators(_: None) -> Any:
    on_host = torch.get_rng_state(), _Pickled(random.getstate()), np.random.get_state(legacy=False)
    return (*on_host, *gpu.generator_states())


def _put_global_generators(_: None, saved: Any) -> None:
    torch.set_rng_state(saved[0])
    random.setstate(saved[1])
    np.random.set_state(saved[2])
    gpu.set_generator_states(saved[3:])


GLOBAL_GENERATORS = Adapter(_take_global_generators, _put_global_generators, True)


def adapter_for(value: object) -> Adapter | None:
    """None for a value that can only be replaced."""
    for kind, adapter in _BY_TYPE.items():
        if isinstance(value, kind):
            return adapter
    if stateful.is_stateful(value):
        return Adapter(stateful.take, stateful.restore)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return _BY_METHODS
    return _COLLECTION if isinstance(value, list | dict | set) else None


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def is_trained(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_leaf and value.requires_grad


def stateful_within(name: str, value: object) -> Iterator[tuple[str, Any]]:
    """The models, optimizers and the like in a list, tuple or dict, at any depth."""
    if isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, list | tuple | dict):
                yield from stateful_within(f"{name}[{key!r}]", item)
            elif adapter_for(item) and (
                is_trained(item) or not isinstance(item, Tensor | np.ndarray)
            ):
                yield f"{name}[{key!r}]", item
