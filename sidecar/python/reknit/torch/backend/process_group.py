"""The process group. It hands tensors' addresses to libreknit, with no array in between."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from ..._core.errors import UsageError
from ..._core.group import Group
from ..._core.lending import LENT_RESULT, RESIDENT_RESULT
from . import gpu, initial_sync, missing_ranks
from .context import Context, Work
from .tensors import check_fits, dense, joined, moved_as, reduced_as, spread

BACKEND = "reknit"

Finish = Callable[[], None] | None


def _nothing(_: int) -> None:
    pass


def _target(tensors: Sequence[Tensor], *, filled: bool = False) -> tuple[Tensor, Finish]:
    """One buffer for these outputs, and what copies it to them if it is not theirs."""
    if len(tensors) == 1:
        buffer = dense(tensors[0])
    elif filled:
        buffer = joined(tensors)
    else:
        gpu.check_together(tensors)
        size = sum(tensor.numel() for tensor in tensors)
        buffer = torch.empty(size, dtype=tensors[0].dtype, device=tensors[0].device)
    if buffer is tensors[0]:
        return buffer, None
    finish = functools.partial(spread, buffer.view(-1), tensors)
    return buffer, finish if buffer.is_cpu else gpu.on_current_stream(finish)


def _host_target(tensors: Sequence[Tensor]) -> tuple[Tensor, Finish]:
    """The same, for a call that takes host memory only."""
    if tensors[0].is_cpu:
        return _target(tensors)
    buffer = gpu.pinned([sum(tensor.numel() for tensor in tensors)], tensors[0].dtype)
    return buffer, gpu.on_current_stream(lambda: spread(buffer, tensors))


def _op_of(opts: Any) -> Any:
    return ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _listed(tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


class ProcessGroup(dist.ProcessGroup):
    """Its methods are called by torch.distributed, under the names and with the lists it uses."""

    def __init__(self, context: Context, members: Group) -> None:
        super().__init__(members.rank, members.size)  # type: ignore[call-arg]
        self.context = context
        self.is_world = members is context.world
        self._handle = members._handle
        self._rank, self._size = members.rank, members.size
        self._library = context.session.library
        self._name = self._description = ""
        # Each key is copied to its value as its next allreduce starts. Later, a GPU may be writing.
        self.snapshots: dict[Tensor, Tensor] = {}

    def _start(
        self,
        function: Callable[..., int],
        arguments: tuple[object, ...],
        opts: Any,
        written: Tensor | None = None,
        finish: Finish = None,
        tag: int | None = None,
        sent: Tensor | None = None,
        flags: int = 0,
    ) -> None:
        """`written` is kept until the call completes. So is `sent` on a GPU: it is not copied."""
        context, start = self.context, self.context.session.start
        kept: object = written
        if not ((written is None or written.is_cpu) and (sent is None or sent.is_cpu)):
            kept = buffers = [tensor for tensor in (sent, written) if tensor is not None]
            gpu.check_together(buffers)
            start = self._start_on_device
        context.latest = start(
            function,
            arguments,
            _nothing,
            name=f"tag {tag}" if tag else None,
            group=self._handle,
            waits=not getattr(opts, "asyncOp", True),
            outputs=kept,
            on_completion=finish,
            flags=flags,
        )._call.ticket
        context.world_collectives += self.is_world and tag is None

    def _start_on_device(self, *arguments: Any, **options: Any) -> Any:
        with gpu.runtime().device(gpu.used):  # each device has a default stream, named 0
            stream = gpu.current_stream().cuda_stream
            return self.context.session.start(*arguments, stream=stream, **options)

    def _check_one_each(self, tensors: Sequence[Tensor], what: str) -> None:
        if len(tensors) != self._size:
            raise UsageError(f"{what} must have {self._size} tensors, not {len(tensors)}")

    def _check_alike(self, tensors: Sequence[Tensor], each: Tensor, what: str) -> None:
        self._check_one_each(tensors, what)
        for tensor in tensors:
            check_fits([tensor], each, 1, f"each tensor in {what}")

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        tensors = _listed(tensors)
        if tensors[0].is_sparse:
            return self._allreduce_sparse(tensors[0], _op_of(opts))
        if self.snapshots and tensors[0] in self.snapshots:
            self.snapshots.pop(tensors[0]).copy_(tensors[0])
        buffer, finish = _target(tensors, filled=True)
        address = buffer.data_ptr()
        arguments = (address, address, buffer.numel(), *reduced_as(buffer, _op_of(opts)))
        self._start(self._library.reknit_allreduce, arguments, opts, buffer, finish)
        return Work(self.context, tensors)

    def average_bucket(self, bucket: Tensor) -> Work:
        """DDP leaves a bucket alone until its next backward pass, so the result can be lent."""
        if bucket.is_sparse or self.context.in_set_up or not self.is_world:
            return self.allreduce([bucket], ReduceOp.AVG)
        self.context.lent_results[bucket.data_ptr()] = bucket
        resident = None if bucket.is_cpu else self._resident_result(bucket)
        result, flags = (bucket, LENT_RESULT) if resident is None else (resident, RESIDENT_RESULT)
        codes = reduced_as(bucket, ReduceOp.AVG)
        arguments = (bucket.data_ptr(), result.data_ptr(), bucket.numel(), *codes)
        self._start(self._library.reknit_allreduce, arguments, None, result, flags=flags)
        return Work(self.context, [result])

    def _resident_result(self, bucket: Tensor) -> Tensor | None:
        """Where the bucket's average can stay on the GPU. A second one in a step finds it taken."""
        lending, results = self.context.world._lending, self.context.resident_results
        if not (bucket.is_floating_point() and bucket.numel() and lending.can_be_resident()):
            return None
        key = (bucket.data_ptr(), bucket.shape, bucket.dtype)
        result = results[key][0] if key in results else torch.empty_like(bucket)
        results[key] = (result, 0)
        return result if lending.can_be_resident(result.data_ptr(), result.nbytes) else None

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            self.allreduce([tensor for tensor in tensors if tensor.dtype == dtype], _op_of(opts))
        return Work(self.context, tensors)

    def _allreduce_sparse(self, tensor: Tensor, op: Any) -> Work:
        """Gathers the entries, and adds them in the order of the ranks."""
        gpu.check_device(tensor)
        if op != ReduceOp.SUM and op != ReduceOp.AVG:
            raise UsageError("sparse tensors can be reduced only with SUM and AVG")
        own = tensor.detach().coalesce()
        members = Group(self.context.session, self._handle)
        data = gpu.on_host(own.values()).contiguous().view(-1).view(torch.uint8)
        places = gpu.on_host(own.indices())
        parts = [
            part
            for part in members.allgather_object((places.numpy(), data.numpy()))
            if part is not None
        ]
        self.context.latest = self.context.settle()
        indices = torch.cat([torch.from_numpy(part[0]) for part in parts], dim=1)
        values = torch.cat([torch.from_numpy(part[1]) for part in parts]).view(own.dtype)
        values = values.view(indices.shape[1], *own.values().shape[1:])
        total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
        total = total.coalesce() / len(parts) if op == ReduceOp.AVG else total.coalesce()
        with torch.no_grad():
            tensor.copy_(total.to(tensor.device))
        gpu.complete(tensor)
        return Work(self.context, [tensor])

    def broadcast(self, tensors: Any, opts: Any) -> Work:  # type: ignore[override]
        tensors = _listed(tensors)
        buffer, finish = _target(tensors, filled=True)
        context = self.context
        is_model = context.making_ddp and context.in_set_up and self.is_world and not finish
        if is_model and buffer.nbytes > initial_sync.PIECE:
            for part in initial_sync.differing_parts(context, buffer):
                dropped = initial_sync.is_too_large_to_keep(context, part.nbytes)
                self._broadcast(part, opts, None, lent_result=dropped)
        else:
            self._broadcast(buffer, opts, finish, lent_result=False)
        return Work(context, tensors)

    def _broadcast(self, buffer: Tensor, opts: Any, finish: Finish, *, lent_result: bool) -> None:
        address = buffer.data_ptr()
        arguments = (address, address, *moved_as(buffer), getattr(opts, "rootRank", opts))
        function = self._library.reknit_broadcast
        self._start(function, arguments, opts, buffer, finish, flags=LENT_RESULT * lent_result)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        buffer, finish = _target(tensors, filled=True)
        address = buffer.data_ptr()
        codes = (*reduced_as(buffer, opts.reduceOp), opts.rootRank)
        arguments = (address, address, buffer.numel(), *codes)
        self._start(self._library.reknit_reduce, arguments, opts, buffer, finish)
        return Work(self.context, tensors)

    def barrier(self, opts: Any = None) -> Work:
        self._start(self._library.reknit_barrier, (), opts)
        return Work(self.context, [])

    def monitored_barrier(self, *_: Any, **__: Any) -> None:
        """Lightning waits so for `prepare_data`."""
        self.barrier().wait()

    def _allgather(self, outputs: list[Tensor], tensor: Tensor, opts: Any) -> Work:
        check_fits(outputs, tensor, self._size, "the output of an allgather")
        context, sent = self.context, dense(tensor)
        buffer, finish = _target(outputs)
        substitute = missing_ranks.substitute(context, sent) if context.elastic else None
        arguments = (sent.data_ptr(), buffer.data_ptr(), *moved_as(sent))
        self._start(self._library.reknit_allgather, arguments, opts, buffer, finish, sent=sent)
        if substitute is not None:
            context.session.wait(context.latest)
            for rank in set(range(self._size)) - set(context.session.contributors(context.latest)):
                buffer.view(self._size, -1)[rank] = substitute
            spread(buffer.view(-1), outputs)
            gpu.complete(buffer)
        return Work(context, outputs)

    def allgather(  # type: ignore[override]
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        self._check_alike(outputs[0], tensors[0], "the output of an allgather")
        return self._allgather(outputs[0], tensors[0], opts)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        for number, tensor in enumerate(tensors):
            self.allgather([[of_rank[number] for of_rank in outputs]], [tensor])
        return Work(self.context, [tensor for of_rank in outputs for tensor in of_rank])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._allgather([output], input, opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        for output, tensor in zip(outputs, inputs, strict=True):
            self._allgather([output], tensor, None)
        return Work(self.context, outputs)

    def gather(  # type: ignore[override]
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any
    ) -> Work:
        sent = dense(tensors[0])
        buffer, finish = sent, None  # which only the root's call would write to
        if opts.rootRank == self._rank:
            self._check_alike(outputs[0], sent, "gather_list")
            buffer, finish = _target(outputs[0])
        arguments = (sent.data_ptr(), buffer.data_ptr(), *moved_as(sent), opts.rootRank)
        self._start(self._library.reknit_gather, arguments, opts, buffer, finish, sent=sent)
        return Work(self.context, outputs[0] if outputs else [])

    def scatter(  # type: ignore[override]
        self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any
    ) -> Work:
        buffer, finish = _target(outputs)
        sent = buffer  # which only the root's call would read
        if opts.rootRank == self._rank:
            self._check_alike(tensors[0], buffer, "scatter_list")
            sent = joined(tensors[0])
        arguments = (sent.data_ptr(), buffer.data_ptr(), *moved_as(buffer), opts.rootRank)
        self._start(self._library.reknit_scatter, arguments, opts, buffer, finish, sent=sent)
        return Work(self.context, outputs)

    def reduce_scatter(  # type: ignore[override]
        self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any = None
    ) -> Work:
        blocks = tensors[0]
        self._check_one_each(blocks, "input_list")
        check_fits(outputs, blocks[self._rank], 1, "the output of a reduce_scatter")
        sent, (buffer, finish) = joined(blocks), _target(outputs)
        counts = (ctypes.c_size_t * self._size)(*(block.numel() for block in blocks))
        arguments = (sent.data_ptr(), buffer.data_ptr(), counts, *reduced_as(sent, _op_of(opts)))
        self._start(
            self._library.reknit_reduce_scatterv, arguments, opts, buffer, finish, sent=sent
        )
        return Work(self.context, outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        check_fits([input], output, self._size, "the input of a reduce_scatter")
        sent, (buffer, finish) = dense(input), _target([output])
        codes = reduced_as(sent, _op_of(opts))
        arguments = (sent.data_ptr(), buffer.data_ptr(), buffer.numel(), *codes)
        self._start(self._library.reknit_reduce_scatter, arguments, opts, buffer, finish, sent=sent)
        return Work(self.context, [output])

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        for output, tensor in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, tensor, _op_of(opts))
        return Work(self.context, outputs)

    def _exchange(
        self, outputs: list[Tensor], expected: list[int], sent: Tensor, sizes: list[int], opts: Any
    ) -> Work:
        """An all-to-all, with the elements from and for each rank.

        A rank cannot tell whether the others' blocks are even, so sizes always travel.
        """
        if any(output.dtype != sent.dtype for output in outputs):
            raise UsageError(f"the output of an all_to_all must be {sent.dtype}, as its input is")
        gpu.check_together([sent, *outputs])
        sent, (buffer, finish) = gpu.on_host(sent), _host_target(outputs)
        address, counts = ctypes.c_void_p(), (ctypes.c_size_t * self._size)()

        def deliver() -> None:
            if address and list(counts) == expected:
                ctypes.memmove(buffer.data_ptr(), address, buffer.nbytes)
                if finish:
                    finish()
            self._library.free(address)
            address.value = None

        def check() -> None:
            if list(counts) != expected:
                raise UsageError(
                    f"all_to_all expected {expected} elements from the ranks, not {list(counts)}"
                )

        element = moved_as(sent.new_empty(1))
        rows = (ctypes.c_size_t * self._size)(*sizes)
        arguments = (sent.data_ptr(), rows, ctypes.byref(address), counts, *element)
        self._start(self._library.reknit_alltoallv, arguments, opts, buffer, deliver)
        return Work(self.context, outputs, check)

    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        self._check_one_each(outputs, "output_tensor_list")
        self._check_one_each(tensors, "input_tensor_list")
        expected, sizes = ([block.numel() for block in side] for side in (outputs, tensors))
        return self._exchange(outputs, expected, joined(tensors), sizes, opts)

    def _block_sizes(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        rows = rows or [len(tensor) // self._size] * self._size
        if len(rows) != self._size or sum(rows) != len(tensor) or min(rows) < 0:
            raise UsageError(
                f"all_to_all cannot split {len(tensor)} rows as {rows} among {self._size} ranks"
            )
        return [count * math.prod(tensor.shape[1:]) for count in rows]

    def all_to_all_single(
        self, output: Tensor, input: Tensor, got: list[int], given: list[int], opts: Any = None
    ) -> Work:
        expected, sizes = self._block_sizes(output, got), self._block_sizes(input, given)
        return self._exchange([output], expected, dense(input), sizes, opts)

    # Their names before torch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        sent = dense(tensors[0])
        arguments = (sent.data_ptr(), *moved_as(sent), dstRank)
        self._start(self._library.reknit_send, arguments, None, tag=tag, sent=sent)
        return Work(self.context, tensors)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        buffer, finish = _target(tensors)
        arguments = (buffer.data_ptr(), *moved_as(buffer), srcRank)
        self._start(self._library.reknit_recv, arguments, None, buffer, finish, tag)
        return Work(self.context, tensors)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        raise UsageError("a restarted rank could not repeat a recv from any rank: give it `src`")

    def _get_backend(self, device: torch.device) -> Any:
        """torch asks a group's backend what it supports, and this group is its own."""
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        pass

    def _end_coalescing(self, device: torch.device) -> Work:
        return Work(self.context, [])

    def new_group(
        self, ranks: list[int], group_name: str, group_desc: str | None = None, **_: Any
    ) -> "ProcessGroup | None":
        """Whichever backend was asked for, as a restarted rank could not rejoin another's group."""
        members: Group | None = self.context.world
        if ranks != list(range(self._size)):
            # torch numbers its groups, and a restarted rank repeats only those of set-up.
            members = self.context.world.group(ranks, group_name if self.context.in_set_up else "")
        if members is None:
            return None
        group = ProcessGroup(self.context, members)
        group.setGroupName(group_name)
        group.setGroupDesc(group_desc or "undefined")
        return group

    def shutdown(self) -> None:
        """Ends the job, unless destroy_process_group was reached by way of an exception."""
        if self is dist.group.WORLD:
            error = sys.exc_info()[1] or getattr(sys, "last_value", None)
            self.context.world.__exit__(error and type(error), error, error and error.__traceback__)

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
