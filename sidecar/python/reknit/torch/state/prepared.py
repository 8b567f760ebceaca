"""The objects that Accelerate's `prepare` returns, which State knows without importing it."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..._core.errors import UsageError


def _kind(value: object) -> str:
    return type(value).__name__ if type(value).__module__.startswith("accelerate.") else ""


def unwrapped(objects: dict[str, Any]) -> dict[str, Any]:
    """The optimizers, loss scales and schedulers that are inside them, and all else as it is."""
    found: dict[str, Any] = {}
    for name, value in objects.items():
        if _kind(value) == "AcceleratedOptimizer":
            found[name] = value.optimizer
            if value.scaler is not None:
                found[f"{name}'s scaler"] = value.scaler
        else:
            found[name] = value.scheduler if _kind(value) == "AcceleratedScheduler" else value
    return found


def is_wrapper(value: object) -> bool:
    return _kind(value).startswith(("Accelerated", "DataLoader", "SkipDataLoader"))


def batches(
    loader: Any, epoch: int, read: Callable[[Any], Iterator[Any]], has_more: Callable[[], bool]
) -> Iterator[Any]:
    """Does what the loader's own pass does, around one that `read` can resume."""
    if _kind(loader) != "DataLoaderShard" or loader.skip_batches:
        raise UsageError(
            "state.batches needs a prepared loader of which each rank loads all its own batches: "
            "set dispatch_batches=False, and leave out skip_first_batches"
        )
    if set(loader.rng_types or ()) - {"generator"}:
        raise UsageError("state.batches cannot synchronize the global generators: unset rng_types")
    send = sys.modules["accelerate.utils"].send_to_device
    loader.begin()
    loader.set_epoch(epoch)
    try:
        for batch in read(loader.base_dataloader):
            loader.end_of_dataloader = not has_more()  # `accumulate` steps at the last batch
            yield send(batch, loader.device, loader._non_blocking) if loader.device else batch
    finally:
        loader.end()
