"""DistributedDataParallel, made to issue the same calls in its first iteration as in any other."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket, _register_comm_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from .._core.errors import UsageError
from .backend.context import current_context, finished
from .backend.gpu import check_device
from .backend.process_group import ProcessGroup

Hook = Callable[[Any, GradBucket], Future[Tensor]]

_USE_OURS = "use reknit.torch.DDP, which takes the same arguments"

_made: list["weakref.ref[DDP]"] = []
_stock: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def instances() -> list["DDP"]:
    """In the order in which they were made."""
    return [model for reference in _made if (model := reference()) is not None]


def forget_all_but(wrapped: nn.Module) -> None:
    """Those of an earlier training last until they are collected, which differs between ranks."""
    _made[:] = [weakref.ref(each) for each in wrapped.modules() if isinstance(each, DDP)]


def refuse_stock_ddp() -> None:
    """With no checkpoint it is safe, as a restarted rank then repeats every iteration."""
    if _stock:
        raise UsageError(
            "stock DistributedDataParallel makes calls in its first iterations that a restarted "
            f"rank would make alone: {_USE_OURS}"
        )


def watch_for_ddp() -> None:
    def note(parent: nn.Module, name: str, _: nn.Module | None) -> None:
        if name != "module" or not isinstance(parent, DistributedDataParallel):
            return
        context = current_context()
        if context.in_loop:
            raise UsageError("make DDP before State's loop, where a restarted rank makes it too")
        if isinstance(parent, DDP):
            return
        if context.elastic:
            raise UsageError(
                "stock DistributedDataParallel divides by the full size even when the job has "
                f"shrunk: {_USE_OURS}"
            )
        _stock.add(parent)

    nn.modules.module.register_module_module_registration_hook(note)


class _Averager:
    """The communication hook. It is apart from the model, which the reducer would keep alive."""

    def __init__(self, model: "DDP", group: ProcessGroup) -> None:
        self.group = group
        self.users_hook: tuple[Any, Hook] | None = None
        self.ticket = 0  # of the latest gradient
        self.learning_graph = False  # static_graph's first pass, where all buckets have index 0
        self._may_skip_last = model.skip_all_reduce_unused_params
        self._used_here: Tensor | None = None
        if model.static_graph:
            used_map = model.reducer._get_local_used_map()
            self._used_here = group.snapshots[used_map] = torch.zeros_like(used_map)

    def reduce(self, bucket: GradBucket) -> Future[Tensor]:
        context = self.group.context
        if self._used_here is not None:
            self._repeat_allreduce(self._used_here, bucket)
        if self.users_hook:
            state, hook = self.users_hook
            with context.futures_wait():
                future = hook(state, bucket)
        else:
            work = self.group.average_bucket(bucket.buffer())
            # The reducer reads no result before it has sent the last bucket. Waiting here needs no
            # second thread, and lets errors through as they are. On a GPU this is autograd's
            # thread, so Python's signal handlers run only after the wait.
            if bucket.is_last() or self._may_skip_last or self.learning_graph:
                work.wait()
            future = finished(work.result()[0])
        self.ticket = context.latest
        return future

    def _repeat_allreduce(self, used_here: Tensor, bucket: GradBucket) -> None:
        """With static_graph, the reducer starts this call in a process's first backward alone."""
        if bucket.index() == 0 and not self.learning_graph:
            self.group.allreduce([used_here.clone()])


class DDP(DistributedDataParallel):
    """Stock DDP, with its buckets fixed at once, in the reverse order of the parameters.

    Gradients are averaged over the ranks that contributed, so they keep their scale in a shrink.
    """

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        context = current_context()
        for option in ("delay_all_reduce_named_params", "mixed_precision"):
            if kwargs.get(option) is not None:
                raise UsageError(f"reknit.torch.DDP does not support {option}: leave it out")
        for parameter in module.parameters():
            check_device(parameter)
        context.making_ddp = True
        try:
            super().__init__(module, *args, **kwargs)
        finally:
            context.making_ddp = False
        if self._use_python_reducer:
            raise UsageError("reknit.torch.DDP does not support optimize_ddp='python_reducer'")
        # As in stock DDP, each rank trains its own copy of one that is unfrozen later.
        self.averaged = {each for each in self._module_parameters if each.requires_grad}
        self.accumulating = False  # gradients hold a part that the other ranks have not seen
        assert isinstance(self.process_group, ProcessGroup)
        self.spans_world = self.process_group.is_world
        self._averager = _Averager(self, self.process_group)
        if self._rebuilds():
            self.reducer._push_all_rebuilt_params()
            self._has_rebuilt_buckets = self.reducer._rebuild_buckets()
        _register_comm_hook(self.reducer, self._averager, _Averager.reduce)
        _made.append(weakref.ref(self))

    def _rebuilds(self) -> bool:
        return bool(self.static_graph or not self.find_unused_parameters)

    def _ddp_init_helper(self, parameters: Any, sparse: Any, names: Any, static_graph: Any) -> None:
        """Stock DDP rebuilds in the order in which gradients came, which is mostly this one."""
        if static_graph or self._rebuilds():
            parameters, sparse = parameters[::-1], sparse[::-1]
            names = {len(parameters) - 1 - index: name for index, name in names.items()}
        super()._ddp_init_helper(  # type: ignore[no-untyped-call]
            parameters, sparse, names, static_graph
        )

    def _post_forward(self, output: Any) -> Any:
        if torch.is_grad_enabled():
            if "_averager" not in vars(self):
                raise UsageError("a copy of DDP cannot train: wrap its .module, or use no_grad()")
            self.accumulating = not self.require_backward_grad_sync
            if self.static_graph:
                self._averager.learning_graph = not self._static_graph_delay_allreduce_enqueued
        return super()._post_forward(output)  # type: ignore[no-untyped-call]

    def _set_static_graph(self) -> None:
        if hasattr(self, "_averager"):
            raise UsageError("pass static_graph=True to reknit.torch.DDP instead")
        super()._set_static_graph()  # type: ignore[no-untyped-call]

    def __getstate__(self) -> Any:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_averager", None)
        return state

    def __setstate__(self, state: Any) -> None:
        """A copy, such as an average of the weights, makes no calls."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.broadcast_buffers = False

    def register_comm_hook(self, state: object, hook: Hook) -> None:
        """The hook's futures are complete when it gets them, so it overlaps no computation."""
        self._check_comm_hook(hook)  # type: ignore[no-untyped-call]
        if current_context().elastic:
            raise UsageError(
                "a communication hook divides by the full size even when the job has shrunk: "
                "leave it out, or unset min-workers"
            )
        if not isinstance(state, dist.ProcessGroup | None):
            raise UsageError(
                "a restarted rank would lose the state of this communication hook: use one whose "
                "state is None or a process group"
            )
        self._averager.users_hook = (state, hook)

    def join_hook(self, **kwargs: Any) -> NoReturn:
        raise UsageError(
            "ranks that have joined cannot checkpoint with the others: use "
            "reknit.ElasticSampler(dataset, partitioned=True), which evens out their steps"
        )
