"""What all process groups of this process share, and the Work that stands for each call."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from ..._core.arguments import Array
from ..._core.errors import UsageError
from ..._core.world import World
from . import gpu

_current: "Context | None" = None


def current_context() -> "Context":
    if _current is None:
        raise UsageError("call reknit.torch.init() first, in place of init_process_group")
    return _current


def finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _devices_of(work: "Work") -> set[torch.device]:
    return {tensor.device for tensor in work.result() if not tensor.is_cpu}


class Context:
    def __init__(self, world: World) -> None:
        global _current
        self.world = world
        self.session = world._session
        self.elastic = world._elastic
        self.in_set_up = True
        self.in_loop = False
        self.latest = 0  # ticket
        self.world_collectives = 0  # how many were started: only they bring checkpoint_due
        self.making_ddp = False
        self.initial_sync_bytes = 0
        self.lent_results: dict[int, torch.Tensor] = {}  # by address; it keeps them alive
        self.earlier_runs: list[Array] = []  # equal on all ranks, and in every checkpoint
        # By their bucket, each with the boundaries that have passed since it was last used.
        self.resident_results: dict[object, tuple[torch.Tensor, int]] = {}
        self.background_failure: BaseException | None = None
        self._futures = threading.local()
        self._awaited: queue.SimpleQueue[tuple[Work, Future[Any]]] | None = None
        _current = self

    def settle(self) -> int:
        """Waits for all calls, so that all ranks see the job alike. Returns the latest ticket."""
        if self.latest > self.session.waited:
            self.session.wait(self.latest)
        if self.session.has_pending_calls:
            self.session.drain()
        return self.session.waited

    def pass_boundary(self) -> None:
        """Lets go of the results that libreknit has done with, such as an earlier model's."""
        self.lent_results.clear()
        self.resident_results = {
            key: (result, age + 1)
            for key, (result, age) in self.resident_results.items()
            if age < 2
        }

    @contextlib.contextmanager
    def futures_wait(self) -> Iterator[None]:
        """Here get_future waits, so calls that callbacks start have one order on all ranks."""
        self._futures.wait = True
        try:
            yield
        finally:
            self._futures.wait = False

    def future_of(self, work: "Work") -> Future[Any]:
        if getattr(self._futures, "wait", False):
            work.wait()
            return finished(work.result())
        if self._awaited is None:
            self._awaited = queue.SimpleQueue()
            threading.Thread(target=self._complete, args=[self._awaited], daemon=True).start()
        # With a device, it orders the streams of its callbacks and of those who wait for them.
        inner: Future[Any] = Future(devices=[*_devices_of(work)])
        # An exception that is set on the very future that DDP's reducer holds crashes it.
        outer = inner.then(lambda done: done.wait())
        self._awaited.put((work, inner))
        return outer

    def _complete(self, awaited: "queue.SimpleQueue[tuple[Work, Future[Any]]]") -> None:
        with self.futures_wait():
            while True:
                self._fulfil(*awaited.get())

    def _fulfil(self, work: "Work", future: Future[Any]) -> None:
        for device in _devices_of(work):
            gpu.runtime().set_device(device)  # a new thread has the first
        try:
            work.wait()
        except BaseException as failure:
            self.background_failure = failure
            future.set_exception(RuntimeError(f"reknit: {failure}"))
        else:
            future.set_result(work.result())


class Work(dist.Work):
    """Calls complete in order, so the ticket of its last call stands for all of them."""

    def __init__(
        self,
        context: Context,
        outputs: list[torch.Tensor],
        check: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self.ticket = context.latest
        self._context = context
        self._outputs = outputs
        self._check = check
        self._future: Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """There is no timeout: while a rank is replaced, the others wait."""
        if self.ticket:
            self._context.session.wait(self.ticket)
        if self._check:
            self._check()
        return True

    def is_completed(self) -> bool:
        return not self.ticket or self._context.session.test(self.ticket)

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> Future[Any]:
        if self._future is None:
            self._future = self._context.future_of(self)
        return self._future
