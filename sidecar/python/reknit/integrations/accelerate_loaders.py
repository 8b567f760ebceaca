"""Puts a Feed under a loader of Accelerate's, which reads a batch ahead and makes collectives."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from .attributes import put
from .loop import FrameworkLoop, obstacle_in, refuse


class Epoch:
    """One pass over a DataLoaderShard, of which each rank loads its own batches."""

    def __init__(self, loop: FrameworkLoop, loader: Any, epoch: int) -> None:
        self._loader = loader
        self._feed = loop.feed(loader.base_dataloader, epoch)
        self._changes = contextlib.ExitStack()
        self._changes.callback(self._feed.close)
        self._change(base_dataloader=self._feed, end_of_dataloader=False)

    @property
    def is_spent(self) -> bool:
        return bool(self._loader.end_of_dataloader)

    def close(self) -> None:
        self._changes.close()

    def state(self) -> Any:
        return self._feed.state(), getattr(self._loader, "synchronized_generator", None)

    def restore(self, state: Any, *, begun: bool) -> None:
        fed, generator = state
        self._feed.restore(fed, read_ahead=True)
        if generator is not None:
            put(self._loader, "synchronized_generator", generator)
        if begun:  # the others have made the pass's opening broadcast
            self._change(rng_types=None, skip_batches=0)

    def _change(self, **values: Any) -> None:
        self._changes.enter_context(mock.patch.multiple(self._loader, create=True, **values))


class DispatchedEpoch(Epoch):
    """Of a DataLoaderDispatcher: rank 0 loads all ranks' batches, and announces them one ahead."""

    def __init__(self, loop: FrameworkLoop, loader: Any, epoch: int) -> None:
        super().__init__(loop, loader, epoch)
        self._feed.marks_each_batch = False
        if loader.state.process_index > 0:
            self._feed.read_nothing()
        self._stock_fetch, self._stock_slice = loader._fetch_batches, loader.slice_fn
        self._announced: Any = None
        self._resuming = False
        self._padding: Any = None  # samples from the first batch, which fill up the last
        self._slices = 0
        self._change(_fetch_batches=self._fetch, slice_fn=self._slice)

    def state(self) -> Any:
        return super().state(), self._announced, self._padding

    def restore(self, state: Any, *, begun: bool) -> None:
        rest, self._announced, self._padding = state
        super().restore(rest, begun=begun)
        self._resuming = begun

    def _fetch(self, batches: Iterator[Any]) -> tuple[Any, Any]:
        if not self._resuming:
            self._feed.mark()
            batch, announcement = self._stock_fetch(batches)
            self._announced = (announcement, self._loader._stop_iteration)
            return batch, announcement
        self._resuming = False
        module = sys.modules[type(self._loader).__module__]
        with mock.patch.object(module, "broadcast_object_list"):
            batch, _ = self._stock_fetch(batches)
        announcement, self._loader._stop_iteration = self._announced
        return batch, announcement

    def _slice(self, *arguments: Any, **options: Any) -> Any:
        self._slices += 1
        part = self._stock_slice(*arguments, **options)
        if self._slices > 1 or self._loader._drop_last:
            return part
        if self._padding is None:
            self._padding = _copied(part)
        return self._padding


def _copied(batch: Any) -> Any:
    return sys.modules["accelerate.utils"].recursively_apply(lambda tensor: tensor.clone(), batch)


_KINDS = {"DataLoaderShard": Epoch, "DataLoaderDispatcher": DispatchedEpoch}


def obstacle_in_prepared(loader: Any) -> str | None:
    if type(loader).__name__ in _KINDS:
        return obstacle_in(loader.base_dataloader)
    return "a training loader that Accelerate has not prepared"


def open_epoch(loop: FrameworkLoop, loader: Any, epoch: int) -> Epoch:
    if obstacle := obstacle_in_prepared(loader):
        refuse(obstacle, "use one kind of loader in all epochs")
    return _KINDS[type(loader).__name__](loop, loader, epoch)
