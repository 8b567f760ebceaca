"""This process's GPU: its streams, its generator, and the pinned memory that leads to it.

No stream of torch's ever waits on another rank, so waiting for one here always ends.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.errors import UsageError

TYPE = "cuda"

_INTEGERS = {1: torch.uint8, 2: torch.int16}  # by an element's size; larger ones are cut into int32
_CHECKSUM_PART = 1 << 20  # elements, each of which takes 12 bytes of device memory meanwhile

used: torch.device | None = None  # that of the first tensor that was not on the CPU


def runtime() -> Any:
    return getattr(torch, TYPE)


def check_device(tensor: Tensor) -> None:
    global used
    if tensor.is_cpu or tensor.device == used:
        return
    if tensor.device.type != TYPE:
        raise UsageError(
            f"reknit.torch takes only CPU and CUDA tensors, and this one is on {tensor.device}: "
            "move it with .cpu() or .cuda()"
        )
    if used is not None:
        raise UsageError(
            f"this process uses {used}, and this tensor is on {tensor.device}: run one process for "
            "each GPU, with the annotation reknit.dev/processes or `reknit run --processes`"
        )
    used = tensor.device


def check_together(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        check_device(tensor)
        if tensor.is_cpu != tensors[0].is_cpu:
            raise UsageError(
                f"the tensors of a call must be on one device, not {tensors[0].device} and "
                f"{tensor.device}"
            )


def own() -> torch.device:
    """Where saved device state goes. A replacement may have another index, or no GPU."""
    if used is not None:
        return used
    if runtime().is_available():
        return torch.device(TYPE, runtime().current_device())
    return torch.device("cpu")


def current_stream() -> Any:
    return runtime().current_stream(used)


def on_current_stream(action: Callable[[], None]) -> Callable[[], None]:
    """Whichever thread does it later, it follows this stream's work, and ends on the device."""
    stream = current_stream()

    def act() -> None:
        with runtime().device(used), runtime().stream(stream):
            action()
            stream.synchronize()

    return act


def complete(tensor: Tensor) -> None:
    """After this, any stream may read what the current one has written to it."""
    if not tensor.is_cpu:
        current_stream().synchronize()


def pinned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def on_host(tensor: Tensor) -> Tensor:
    """Itself, or else a contiguous copy of what the current stream leaves in it."""
    return tensor if tensor.is_cpu else pinned(tensor.shape, tensor.dtype).copy_(tensor.detach())


def checksum(tensors: Sequence[Tensor]) -> Tensor:
    """Of the bits of dense tensors on the device. It stays there, so nothing waits for it."""
    parts: list[list[Tensor]] = [[]]  # small tensors share one, which saves kernels
    room = _CHECKSUM_PART
    for tensor in tensors:
        flat = tensor.detach().as_strided([tensor.numel()], [1])
        bits = flat.view(_INTEGERS.get(flat.element_size(), torch.int32))
        for piece in torch.split(bits, _CHECKSUM_PART):
            if len(piece) > room:
                parts.append([])
                room = _CHECKSUM_PART
            parts[-1].append(piece)
            room -= len(piece)
    return _weighted_sum(torch.stack([_weighted_sum(torch.cat(part)) for part in parts]))


def _weighted_sum(values: Tensor) -> Tensor:
    """By place, so that a change of order shows too. It wraps around at 64 bits."""
    return torch.arange(1, len(values) + 1, device=values.device).mul_(values).sum()


def generator_states() -> list[Tensor]:
    """Empty in a process that has not started CUDA, which asking would do."""
    return [runtime().get_rng_state(own())] if runtime().is_initialized() else []


def set_generator_states(states: Sequence[Tensor]) -> None:
    if states and (device := own()).type == TYPE:
        runtime().set_rng_state(states[0], device)
