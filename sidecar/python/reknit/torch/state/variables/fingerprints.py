"""Values that differ once an object has changed."""

import ctypes
import itertools
import zlib
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ...._core.lending import Region
from ...._core.world import current_world
from ...backend import gpu, pages

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
COLLECTIONS = (list, tuple, dict, set, deque)

_SMALL_BYTES = 1 << 16
_LARGE_BYTES = 1 << 24
_CALL_BYTES = 1 << 15  # take as long to hash as a tensor to prepare
_GPU_SPEEDUP = 8
_PAGES_SPEEDUP = 64
_SAMPLED_ITEMS = 8
_SAMPLED_ON_GPU = 16  # tensors, each of which takes several calls of torch's
_PIECE_BYTES = 64


def hides_class(value: object) -> bool:
    """Whether `isinstance` raises for it, as for a dead proxy. State looks no further at one."""
    try:
        value.__class__  # noqa: B018
    except Exception:
        return True
    return False


def version_of(tensor: Tensor) -> int:
    """It misses a change that is made through `.data` or NumPy."""
    return 0 if tensor.is_inference() else tensor._version


def digest_of(array: Any) -> int:
    return digests_of_arrays([array])[0]


def digests_of_arrays(arrays: Sequence[Any]) -> list[int]:
    """In one call, as it takes long to begin to watch the pages of each by itself."""
    found, regions = {}, []
    for place, array in enumerate(arrays):
        if array.nbytes <= _SMALL_BYTES:
            found[str(place)] = zlib.crc32(array.tobytes())
            continue
        dense = array if array.flags.forc else np.ascontiguousarray(array)
        region = Region(str(place), dense.ctypes.data, dense.nbytes, 0, dense)
        if dense is array:
            regions.append(region)
        else:
            found |= _digests([region], seldom_change=False)
    found |= _digests(regions, seldom_change=True) if regions else {}
    return [found[str(place)] for place in range(len(arrays))]


def _digests(regions: Sequence[Region], *, seldom_change: bool) -> dict[str, int]:
    compute = current_world()._lending.digests
    return pages.digests(regions, compute) if seldom_change else compute(regions)


def digests_of(tensors: Sequence[Tensor], *, seldom_change: bool = True) -> list[int]:
    """Of all their elements. A GPU's are read where they are, as a copy would take far longer."""
    parts = [(number, part) for number, each in enumerate(tensors) for part in _dense_parts(each)]
    regions, sums = [], {}
    for place, (_, part) in enumerate(parts):
        if part.is_cpu:
            size = _extent_of(part) * part.itemsize
            regions.append(Region(str(place), part.data_ptr(), size, 0, part))
            # A GPU writes to pinned memory unseen by the kernel.
            seldom_change &= not (torch.cuda.is_initialized() and part.is_pinned())  # type: ignore[no-untyped-call]
        else:
            flat = part.detach().as_strided([_extent_of(part)], [1])
            sums[str(place)] = gpu.checksum([flat])
    found = _digests(regions, seldom_change=seldom_change) if regions else {}
    if sums:  # with one wait for the GPU
        found |= zip(sums, torch.stack([*sums.values()]).cpu().tolist(), strict=True)
    digests = [0] * len(tensors)
    for place, (number, _) in enumerate(parts):
        digests[number] = hash((digests[number], found[str(place)]))
    return digests


def cost_of(value: Any) -> int:
    """Of the next digest of an array or tensor, in bytes that take as long to hash on the host."""
    if isinstance(value, np.ndarray):
        is_large = value.nbytes > _SMALL_BYTES
        return _cost_on_host(value.ctypes.data, value.nbytes) if is_large else value.nbytes
    sizes = ((part, _extent_of(part) * part.itemsize) for part in _dense_parts(value))
    return _CALL_BYTES + sum(
        _cost_on_host(part.data_ptr(), size) if part.is_cpu else size // _GPU_SPEEDUP
        for part, size in sizes
    )


def _cost_on_host(address: int, size: int) -> int:
    return size // _PAGES_SPEEDUP if pages.is_protected(address, size) else size


def bytes_in(tensor: Tensor) -> int:
    return sum(_extent_of(part) * part.itemsize for part in _dense_parts(tensor))


def _extent_of(tensor: Tensor) -> int:
    """From its first element to its last, with any gaps."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _dense_parts(tensor: Any) -> list[Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # as a DTensor has
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for each in inner if isinstance(each, Tensor) for part in _dense_parts(each)]
    if tensor.is_meta or tensor.is_mkldnn or is_lazy(tensor):
        return []
    if tensor.is_sparse:
        return [*_dense_parts(tensor._indices()), *_dense_parts(tensor._values())]
    if tensor.is_nested or tensor.layout is not torch.strided:
        return _dense_parts(tensor.detach().values())
    # FSDP2 frees the memory of the tensors that it has gathered.
    has_memory = tensor.numel() and tensor.untyped_storage().nbytes() and tensor.data_ptr()
    return [tensor] if has_memory else []


def lies_in_file(tensor: Tensor) -> bool:
    """Whether it is large, and maps a file that it cannot change, or that keeps what is written."""
    if type(tensor) is not Tensor or not tensor.is_cpu or bytes_in(tensor) < _LARGE_BYTES:
        return False
    address = _dense_parts(tensor)[0].data_ptr()
    for start, end, access, path in pages.mappings():
        if start <= address < end:
            return "w" not in access or ("s" in access and path != "(deleted)")
    return False


def samples_of(tensors: Sequence[Tensor]) -> list[bytes]:
    """A few bytes of each, which show most writes through `.data`. They must have no gaps.

    On a GPU only some are read, with one wait for all, and the others' are empty.
    """
    samples = [_sample_at(each.data_ptr(), each.nbytes) if each.is_cpu else b"" for each in tensors]
    places = [place for place, each in enumerate(tensors) if not each.is_cpu and each.nbytes]
    if places := places[:: -1 - len(places) // _SAMPLED_ON_GPU]:
        flat = (tensors[n].detach().as_strided([tensors[n].numel()], [1]) for n in places)
        pieces = [each[len(each) // 2 :][:_SAMPLED_ITEMS].view(torch.uint8) for each in flat]
        fetched = torch.split(torch.cat(pieces).cpu(), [*map(len, pieces)])
        for place, piece in zip(places, fetched, strict=True):
            samples[place] = bytes(piece.tolist())
    return samples


def _sample_at(address: int, size: int) -> bytes:
    length = min(size, _PIECE_BYTES)
    return ctypes.string_at(address + (size - length) // 2, length)


def fingerprint(value: Any, depth: int = 2, *, samples: bool = False) -> Any:
    """With `samples`, it also has a few of the elements of arrays, and of the host's tensors."""
    if hides_class(value):
        return id(value)
    if isinstance(value, SCALARS):
        return hash(value) if value == value else None  # each NaN has a hash of its own
    if isinstance(value, Tensor):
        parts = (each for each in (_dense_parts(value) if samples else ()) if each.is_cpu)
        pieces = [_sample_at(each.data_ptr(), _extent_of(each) * each.itemsize) for each in parts]
        return id(value), version_of(value), pieces
    if samples and isinstance(value, np.ndarray):
        return value.flat[:: value.size // _PIECE_BYTES + 1].tobytes()
    if not isinstance(value, COLLECTIONS) or depth == 0:
        return id(value)
    if isinstance(value, list | tuple):
        items = [*value[:: len(value) // _SAMPLED_ITEMS + 1], *value[-1:]]
    else:
        each = value.values() if isinstance(value, dict) else value
        items = list(itertools.islice(each, _SAMPLED_ITEMS))
    return len(value), [fingerprint(item, depth - 1, samples=samples) for item in items]
