"""Splits an object into a pickle with no tensor in it, and arrays over the tensors' own memory.

`World.checkpoint` copies each of those arrays once, into the sidecar's memory. A tensor on a GPU
is copied to the host first, and not to pinned memory, which torch would round up and keep for good.
"""

import functools
import io
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._core.arguments import Array
from ..._core.errors import UsageError
from ..._core.pickling import Unpickler
from ..backend import gpu
from ..backend.tensors import dense

Encoded = tuple[bytes, list[Array]]

# Most of what a pickler meets. None of them is restored in place.
_PLAIN = frozenset({bool, int, float, str, tuple, type(None), torch.dtype, torch.Size})
_ORDINARY = (Tensor, nn.Parameter)


def is_sharded(tensor: Tensor) -> bool:
    """True for a DTensor. It goes by a name, as importing the class is slow."""
    return hasattr(tensor, "_local_tensor")


def _memory_order(tensor: Tensor) -> tuple[int, ...]:
    if tensor.is_contiguous():
        return tuple(range(tensor.dim()))
    return tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def bytes_of(tensor: Tensor) -> Array:
    """With no copy if its elements lie together on the host, in whichever order.

    It is valid until the tensor is resized, which `Tensor.numpy` would forbid for good.
    """
    ordered = dense(tensor.detach().permute(_memory_order(tensor))).cpu()
    flat = ordered.as_strided([ordered.numel()], [1]).view(torch.uint8)
    if not (address := flat.data_ptr()):
        return flat.clone().numpy()
    interface = {"version": 3, "typestr": "|u1", "shape": (len(flat),), "data": (address, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=flat))


def fill(tensor: Tensor, data: Array) -> None:
    """Undoes `bytes_of`, for a tensor with no gaps."""
    if tensor.is_cpu:
        bytes_of(tensor)[:] = data
    else:
        staged = torch.empty([tensor.numel()], dtype=tensor.dtype, device="cpu")
        bytes_of(staged)[:] = data
        tensor.as_strided([tensor.numel()], [1]).copy_(staged)


def dumps_alike(value: object) -> bytes:
    """A pickle whose bytes do not depend on which of the value's parts are the same object."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, pickle.HIGHEST_PROTOCOL)
    pickler.fast = True
    pickler.dump(value)
    return stream.getvalue()


def _describe(tensor: Tensor, place: str | int) -> bytes:
    """As a pickle, or the pickler would ask Python about each part, at every boundary."""
    is_parameter = type(tensor) is not Tensor and isinstance(tensor, nn.Parameter)
    order = None if tensor.is_contiguous() else _memory_order(tensor)
    return _description(
        is_parameter, place, tensor.dtype, tensor.shape, order, tensor.requires_grad, tensor.is_cpu
    )


@functools.lru_cache(maxsize=1 << 15)
def _description(
    is_parameter: bool,
    place: str | int,
    dtype: torch.dtype,
    shape: torch.Size,
    order: tuple[int, ...] | None,
    requires_grad: bool,
    is_cpu: bool,
) -> bytes:
    form = (dtype, tuple(shape), order or tuple(range(len(shape))), requires_grad)
    device = () if is_cpu else (gpu.TYPE,)
    return dumps_alike(("parameter" if is_parameter else "tensor", place, *form, *device))


def size_of(encoded: Encoded) -> int:
    return len(encoded[0]) + sum(array.nbytes for array in encoded[1])


def differing(names: Iterable[str]) -> UsageError:
    return UsageError(
        f"this State and the checkpoint's differ in {', '.join(sorted(names))}: give it the same "
        "arguments, or use another checkpoint-dir"
    )


@dataclass
class Part:
    """Decodes as the value that `Codec.part` pickled, with what its tensors hold at `encode`."""

    pickled: bytes
    tensors: list[Tensor]  # those that were not left out, which the pickle refers to by number


@dataclass
class Codec:
    """Objects that are restored in place, and device meshes, are encoded as references."""

    objects: Mapping[str, object]
    meshes: Sequence[Any]

    def encode(self, value: object, keys: Mapping[int, str], *, alike: bool = False) -> Encoded:
        """A tensor whose id is in `keys` is left out: `decode` finds it in `shared` by that key."""
        stream = io.BytesIO()
        pickler = _Pickler(stream, self, keys)
        pickler.fast = alike  # see dumps_alike
        pickler.dump(value)
        return stream.getvalue(), pickler.arrays

    def part(self, value: object, keys: Mapping[int, str]) -> Part:
        """For a value with no array in it, which is to be encoded many times with these keys."""
        stream = io.BytesIO()
        pickler = _PartPickler(stream, self, keys)
        pickler.dump(value)
        return Part(stream.getvalue(), pickler.tensors)

    def decode(
        self,
        encoded: Encoded,
        shared: Mapping[str, Array],
        lent: Mapping[str, Tensor] | None = None,
    ) -> Any:
        """With `lent`, a tensor that was left out is the one there, or else a new, unfilled one."""
        return _Unpickler(encoded, self, shared, lent).load()


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, codec: Codec, keys: Mapping[int, str]) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.arrays: list[Array] = []
        self._names = {id(value): name for name, value in codec.objects.items()}
        self._meshes = codec.meshes
        self._keys = keys

    def persistent_id(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return None
        if id(value) in self._names:
            return ("object", self._names[id(value)])
        if type(value) in _ORDINARY and id(value) in self._keys and value.layout is torch.strided:
            return _describe(value, self._keys[id(value)])  # as below, but sooner
        if type(value) is np.ndarray and not value.dtype.hasobject:
            self.arrays.append(value)
            return ("array", len(self.arrays) - 1)
        if type(value) is Part:
            return ("part", value.pickled, value.tensors)
        if not isinstance(value, Tensor):
            return None
        gpu.check_device(value)
        if is_sharded(value):
            return ("sharded", *self._describe_sharded(value))
        if value.layout is not torch.strided or value.is_quantized:
            return None
        if id(value) in self._keys:
            return _describe(value, self._keys[id(value)])
        self.arrays.append(bytes_of(value))
        return _describe(value, len(self.arrays) - 1)

    def _describe_sharded(self, tensor: Any) -> tuple[Any, ...]:
        if tensor.device_mesh not in self._meshes:
            raise UsageError("State can keep a DTensor only on the mesh of one of its parameters")
        mesh = self._meshes.index(tensor.device_mesh)
        place = tuple(tensor.device_mesh.get_coordinate() or ())  # for reknit.export
        return (tensor._local_tensor, mesh, tensor.placements, tensor.shape, tensor.stride(), place)


class _PartPickler(_Pickler):
    def __init__(self, stream: io.BytesIO, codec: Codec, keys: Mapping[int, str]) -> None:
        super().__init__(stream, codec, keys)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return None
        if isinstance(value, Tensor) and id(value) not in self._keys:
            self.tensors.append(value)
            return ("of part", len(self.tensors) - 1)
        return super().persistent_id(value)


class _Unpickler(Unpickler):
    def __init__(
        self,
        encoded: Encoded,
        codec: Codec,
        shared: Mapping[str, Array],
        lent: Mapping[str, Tensor] | None,
        of_part: Sequence[Tensor] = (),
    ) -> None:
        super().__init__(io.BytesIO(encoded[0]))
        self._arrays = encoded[1]
        self._shared, self._lent = shared, lent
        self._codec, self._of_part = codec, of_part
        self._objects, self._meshes = codec.objects, codec.meshes

    def persistent_load(self, description: Any) -> Any:
        kind, *details = pickle.loads(description) if type(description) is bytes else description
        if kind == "object":
            if details[0] not in self._objects:
                raise differing(details)
            return self._objects[details[0]]
        if kind == "part":
            pickled, tensors = details
            return _Unpickler((pickled, []), self._codec, self._shared, self._lent, tensors).load()
        if kind == "of part":
            return self._of_part[details[0]]
        if kind == "array":
            return self._arrays[details[0]].copy(order="K")
        if kind == "sharded":
            from torch.distributed.tensor import DTensor

            local, mesh, placements, shape, stride, *_ = details
            return DTensor.from_local(
                local.detach(), self._meshes[mesh], placements, shape=shape, stride=stride
            )
        place, dtype, shape, order, requires_grad, *on_device = details
        known = self._lent.get(place) if self._lent else None
        if known is not None and (known.dtype, known.shape) == (dtype, shape):
            return known
        device = gpu.own() if on_device else "cpu"
        tensor = torch.empty_permuted(shape, order, dtype=dtype, device=device)
        if not isinstance(place, str):
            fill(tensor, self._arrays[place])
        elif self._lent is None:
            fill(tensor, self._shared[place])
        return nn.Parameter(tensor, requires_grad) if kind == "parameter" else tensor
