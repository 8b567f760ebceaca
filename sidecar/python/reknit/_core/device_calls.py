"""Calls on arrays in a GPU's memory, which describe themselves by __cuda_array_interface__."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, SupportsIndex

from .arguments import index_below, is_on_device, op_code, type_code
from .errors import UsageError
from .lazy_numpy import np
from .numpy_calls import Caller
from .session import Work


@dataclass(slots=True)
class _Buffer:
    owner: object
    address: int
    count: int
    dtype: np.dtype[Any]
    stream: int


def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...] | None, item: int) -> bool:
    return (
        strides is None
        or 0 in shape
        or all(
            length == 1 or strides[axis] == item * math.prod(shape[axis + 1 :])
            for axis, length in enumerate(shape)
        )
    )


def _stream_of(array: Any, interface: Mapping[str, Any]) -> int:
    """A tensor of torch's names no stream: its work is on the current one."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return int(torch.cuda.current_stream(array.device).cuda_stream)
    return int(interface.get("stream") or 0)


def _describe(array: Any, call: str, *, written: bool) -> _Buffer:
    if not is_on_device(array):
        raise UsageError(
            f"{call} on a stream needs an array with __cuda_array_interface__, such as CuPy's, "
            f"not a {type(array).__name__}"
        )
    interface = array.__cuda_array_interface__
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    address, read_only = interface["data"]
    if not _is_contiguous(shape, interface.get("strides"), dtype.itemsize):
        raise UsageError(f"{call} needs an array on the device to be contiguous, in C order")
    if written and read_only:
        raise UsageError(f"{call} writes to this array, which is read-only")
    return _Buffer(array, address, math.prod(shape), dtype, _stream_of(array, interface))


def stream_handle(stream: object) -> int:
    """Takes PyTorch's, CuPy's, one with __cuda_stream__, or a plain handle."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or handle < 0:
        raise UsageError(f"on_stream needs a stream, or its handle as an integer, not {stream!r}")
    return handle


class DeviceCalls:
    """A group's calls on device arrays. Those that do not work in place fill `out`.

    An input is read after the stream's earlier work, and must stay unchanged until the call is
    complete. Each call returns the array that it wrote, or with `async_op=True` a `Work` for it.
    """

    def __init__(
        self, caller: Callable[[str | None, bool], Caller], size: int, stream: int | None
    ) -> None:
        """With no `stream`, each call takes the one that its array names."""
        self._caller = caller
        self._size = size
        self._stream = stream

    def allreduce(
        self, array: Any, op: str = "sum", *, name: str | None = None, async_op: bool = False
    ) -> Any:
        buffer = _describe(array, "allreduce", written=True)
        return self._run("allreduce", (buffer, buffer), buffer, [op_code(op)], name, async_op)

    def broadcast(
        self,
        array: Any,
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: bool = False,
    ) -> Any:
        buffer = _describe(array, "broadcast", written=True)
        return self._run("broadcast", (buffer, buffer), buffer, [self._rank(root)], name, async_op)

    def reduce(
        self,
        array: Any,
        op: str = "sum",
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: bool = False,
    ) -> Any:
        buffer = _describe(array, "reduce", written=self._is_root(root))
        codes = [op_code(op), self._rank(root)]
        return self._run("reduce", (buffer, buffer), buffer, codes, name, async_op)

    def send(
        self, array: Any, to: SupportsIndex, *, name: str | None = None, async_op: bool = False
    ) -> Any:
        buffer = _describe(array, "send", written=False)
        return self._run("send", (buffer,), buffer, [self._rank(to, "to")], name, async_op)

    def recv(
        self, array: Any, source: SupportsIndex, *, name: str | None = None, async_op: bool = False
    ) -> Any:
        buffer = _describe(array, "recv", written=True)
        return self._run("recv", (buffer,), buffer, [self._rank(source, "source")], name, async_op)

    def allgather(
        self, array: Any, out: Any, *, name: str | None = None, async_op: bool = False
    ) -> Any:
        """`out` gets every rank's array in order, and zeros for an absent rank."""
        own = _describe(array, "allgather", written=False)
        whole = self._one_each(out, own, "allgather", written=True)
        return self._run("allgather", (own, whole), own, [], name, async_op)

    def reduce_scatter(
        self,
        array: Any,
        out: Any,
        op: str = "sum",
        *,
        name: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """`array` has a block like `out` for each rank."""
        own = _describe(out, "reduce_scatter", written=True)
        whole = self._one_each(array, own, "reduce_scatter", written=False)
        return self._run("reduce_scatter", (whole, own), own, [op_code(op)], name, async_op)

    def alltoall(
        self, array: Any, out: Any, *, name: str | None = None, async_op: bool = False
    ) -> Any:
        """Both have a block for each rank, all of one size."""
        sent = _describe(array, "alltoall", written=False)
        if sent.count % self._size:
            raise UsageError(f"alltoall cannot divide {sent.count} elements by {self._size} ranks")
        block = _Buffer(array, sent.address, sent.count // self._size, sent.dtype, sent.stream)
        whole = self._one_each(out, block, "alltoall", written=True)
        return self._run("alltoall", (sent, whole), block, [], name, async_op)

    def gather(
        self,
        array: Any,
        out: Any,
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Only the root's `out` is used."""
        own = _describe(array, "gather", written=False)
        whole = self._one_each(out, own, "gather", written=True) if self._is_root(root) else None
        return self._run("gather", (own, whole), own, [self._rank(root)], name, async_op)

    def scatter(
        self,
        array: Any,
        out: Any,
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Only the root's `array` is used."""
        own = _describe(out, "scatter", written=True)
        is_root = self._is_root(root)
        whole = self._one_each(array, own, "scatter", written=False) if is_root else None
        return self._run("scatter", (whole, own), own, [self._rank(root)], name, async_op)

    def _rank(self, rank: SupportsIndex, what: str = "root") -> int:
        return index_below(self._size, rank, what)

    def _is_root(self, root: SupportsIndex) -> bool:
        return self._rank(root) == self._caller(None, False).rank

    def _one_each(self, array: Any, block: _Buffer, call: str, *, written: bool) -> _Buffer:
        whole = _describe(array, call, written=written)
        if (whole.count, whole.dtype) != (block.count * self._size, block.dtype):
            raise UsageError(
                f"the {'output' if written else 'input'} of {call} must have "
                f"{block.count * self._size} elements of {block.dtype}, "
                f"not {whole.count} of {whole.dtype}"
            )
        return whole

    def _run(
        self,
        call: str,
        buffers: tuple[_Buffer | None, ...],
        block: _Buffer,
        codes: list[int],
        name: str | None,
        async_op: bool,
    ) -> Any:
        """The last of `buffers` is the output. `block` gives the count and the type."""
        caller = self._caller(name, async_op)
        output = buffers[-1].owner if buffers[-1] and call != "send" else None
        addresses = (buffer.address if buffer else None for buffer in buffers)
        work: Work[object] = caller.session.start(
            getattr(caller.session.library, f"reknit_{call}"),
            (*addresses, block.count, type_code(block.dtype), *codes),
            lambda _: output,
            name=name,
            group=caller.group,
            waits=caller.waits,
            outputs=buffers,
            stream=block.stream if self._stream is None else self._stream,
        )
        return work if async_op else work.wait()
