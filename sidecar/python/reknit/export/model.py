"""Puts a model's tensors together from what reknit.torch.State saved, without the script."""

import io
import itertools
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core import pickling
from .._core.errors import Error
from ..torch.state.checkpoint import BOUNDARY, FULL, UNFINISHED
from .stored_checkpoint import DamagedError, StoredCheckpoint

_NEEDED_MODULES = ("builtins", "collections", "copyreg", "numpy", "torch")
_WRAPPERS = ("module.", "_orig_mod.")  # DDP's and torch.compile's


class _Ignored:
    """Stands for any class or function of the script's."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = __init__


@dataclass(eq=False)
class _Stored:
    """What the codec put in place of a tensor, an array or one of State's objects."""

    kind: str
    details: list[Any]


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, of_part: Sequence[Any] = ()) -> None:
        super().__init__(io.BytesIO(pickled))
        self._of_part = of_part

    def find_class(self, module: str, name: str) -> Any:
        is_needed = module.partition(".")[0] in _NEEDED_MODULES
        return super().find_class(module, name) if is_needed else _Ignored

    def persistent_load(self, description: Any) -> Any:
        if isinstance(description, bytes):
            description = _Unpickler(description).load()
        if description[0] == "part":
            return _Unpickler(*description[1:]).load()
        if description[0] == "of part":
            return self._of_part[description[1]]
        return _Stored(description[0], description[1:])


class _Rank:
    def __init__(self, checkpoint: StoredCheckpoint, shared: Any, part: memoryview) -> None:
        (pickled, self._arrays), _ = _unpack(part)
        self._checkpoint, self._shared = checkpoint, shared
        self.position, self.states = _Unpickler(pickled).load()[:2]
        if self.states is None:
            raise DamagedError("a rank could not save its models")

    def stored(self, model: str) -> dict[str, _Stored]:
        """A module's extra state need not be a tensor, and is then left out."""
        found = {k: v for k, v in self.states[model][0].items() if isinstance(v, _Stored)}
        found |= {k: self.states[v.details[0]] for k, v in found.items() if v.kind == "object"}
        return {key: each for key, each in found.items() if each.kind != "array"}

    def tensor(self, stored: _Stored) -> Tensor:
        place, dtype, shape, order, *_ = stored.details
        if not isinstance(place, str):
            data = self._arrays[place]
        elif self._shared[0] == BOUNDARY:
            data = np.frombuffer(self._checkpoint.region(place), np.uint8)
        else:
            data = self._shared[1][place]
        tensor = torch.empty_permuted(shape, order, dtype=dtype)
        tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()[:] = data
        return tensor.contiguous()


def _unpack(part: memoryview) -> Any:
    return pickling.unpack(np.frombuffer(part, np.uint8))


def _ranks(checkpoint: StoredCheckpoint) -> Iterator[_Rank]:
    part = checkpoint.shared()
    try:
        shared = _unpack(part)
    except (Error, ImportError, AttributeError):
        shared = None
    if not (type(shared) is tuple and len(shared) > 2 and shared[0] in (FULL, BOUNDARY)):
        raise Error("this checkpoint was not made by reknit.torch.State")
    return (_Rank(checkpoint, shared, part) for part in checkpoint.local_parts())


def is_before_loops_end(checkpoint: StoredCheckpoint) -> bool:
    return UNFINISHED in next(_ranks(checkpoint)).position[6:]


def _is_model(state: object) -> bool:
    return type(state) is tuple and [isinstance(part, dict) for part in state] == [True] * 3


def read_model(
    checkpoint: StoredCheckpoint, name: str | None
) -> tuple[str, list[str], dict[str, Tensor]]:
    """The model's name, the other models' names, and its tensors. Buffers are the first rank's."""
    ranks = _ranks(checkpoint)
    first = next(ranks)
    models = [each for each, state in first.states.items() if _is_model(state)]
    chosen = name or next(iter(models), "")
    if chosen not in models:
        have = ", ".join(map(repr, models)) or "none"
        raise Error(f"the checkpoint has no such model: State was given {have}")
    stored = first.stored(chosen)
    tensors = {key: first.tensor(each) for key, each in stored.items() if each.kind != "sharded"}
    shards: dict[str, dict[int, Tensor]] = {key: {} for key in stored if key not in tensors}
    for number, rank in enumerate(itertools.chain([first], ranks) if shards else ()):
        for key, each in rank.stored(chosen).items():
            if key in shards:
                local, _, _, _, _, *coordinate = each.details  # which format 1 lacks
                place = coordinate[0][_sharding(key, each)[0]] if coordinate else number
                if place not in shards[key]:
                    shards[key][place] = rank.tensor(local)
    for key in list(shards):
        tensors[key] = _joined(key, stored[key], shards.pop(key))
    while wrapper := next((w for w in _WRAPPERS if _all_begin(tensors, w)), None):
        tensors = {key.removeprefix(wrapper): tensor for key, tensor in tensors.items()}
    return chosen, [each for each in models if each != chosen], tensors


def _all_begin(tensors: dict[str, Tensor], prefix: str) -> bool:
    return bool(tensors) and all(key.startswith(prefix) for key in tensors)


def _sharding(key: str, stored: _Stored) -> tuple[int, int]:
    """The mesh's dimension along which a tensor is split, and the tensor's."""
    split = [(n, each) for n, each in enumerate(stored.details[2]) if not each.is_replicate()]
    if len(split) != 1 or type(split[0][1]).__name__ != "Shard":
        raise Error(f"{key} is not split along one dimension, as FSDP2 does, so it cannot be read")
    return split[0][0], split[0][1].dim


def _joined(key: str, stored: _Stored, shards: dict[int, Tensor]) -> Tensor:
    shape, dimension = stored.details[3], _sharding(key, stored)[1]
    pieces = [shard for _, shard in sorted(shards.items()) if shard.numel()]
    whole = torch.cat(pieces or list(shards.values()), dimension)
    if whole.shape[dimension] < shape[dimension]:
        raise Error(f"the checkpoint lacks a shard of {key}")
    return whole.narrow(dimension, 0, shape[dimension]).contiguous()
