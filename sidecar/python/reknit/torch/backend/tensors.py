"""Puts tensors as libreknit takes them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..._core.arguments import _TYPES, op_code
from ..._core.errors import UsageError
from .gpu import check_device, check_together

_TYPE_CODES = {getattr(torch, name): code for code, name in enumerate(_TYPES)}
_BYTE = _TYPE_CODES[torch.uint8]
_OP_NAMES = {"PRODUCT": "prod", "BAND": "and", "BOR": "or", "BXOR": "xor"}
_OP_CODES = {
    getattr(ReduceOp, name): op_code(_OP_NAMES.get(name, name))
    for name in ("SUM", "AVG", "MIN", "MAX", *_OP_NAMES)
}


def dense(tensor: Tensor) -> Tensor:
    """The tensor with its elements in order in memory: itself, or else a copy."""
    check_device(tensor)
    if tensor.layout is not torch.strided:
        raise UsageError(f"this call takes no {tensor.layout} tensor: use .to_dense()")
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()  # the result of a functional collective
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """One after another, in one dimension."""
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise UsageError("the tensors in a list must have one dtype")
    check_together(tensors)
    return torch.cat([dense(tensor).detach().view(-1) for tensor in tensors])


def spread(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    """Undoes `joined`."""
    blocks = flat.split_with_sizes([tensor.numel() for tensor in tensors])
    for tensor, block in zip(tensors, blocks, strict=True):
        tensor.data.copy_(block.view(tensor.shape))


def moved_as(tensor: Tensor) -> tuple[int, int]:
    """The count and the type, for a call that only moves data. Other types travel as bytes."""
    code = _TYPE_CODES.get(tensor.dtype)
    return (tensor.nbytes, _BYTE) if code is None else (tensor.numel(), code)


def reduced_as(tensor: Tensor, op: ReduceOp | ReduceOp.RedOpType) -> tuple[int, int]:
    """The type and the operator."""
    kind = getattr(op, "op", op)
    if kind not in _OP_CODES:
        raise UsageError(f"{kind} is not supported: multiply first, and use ReduceOp.SUM")
    if tensor.dtype not in _TYPE_CODES:
        raise UsageError(f"tensors of {tensor.dtype} cannot be reduced, only {', '.join(_TYPES)}")
    return _TYPE_CODES[tensor.dtype], _OP_CODES[kind]


def check_fits(given: Sequence[Tensor], each: Tensor, count: int, what: str) -> None:
    """`given` must hold `count` like `each`, as the library writes or reads that much."""
    size = sum(tensor.numel() for tensor in given)
    if size != count * each.numel() or any(tensor.dtype != each.dtype for tensor in given):
        types = " and ".join(sorted({str(tensor.dtype) for tensor in given}))
        raise UsageError(
            f"{what} must have {count} x {each.numel()} elements of {each.dtype}, "
            f"not {size} of {types}"
        )
