"""Joins the job in place of a framework's own init_process_group."""

import os
from typing import Any, TypeVar, cast

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._launch import variables
from ..torch import DDP, init
from ..torch.backend.context import Context, current_context
from ..torch.backend.process_group import BACKEND
from .runs import repeated_appends

T = TypeVar("T")

OPT_OUT = "REKNIT_RESTART_MODE"

_joined = False


def joined() -> Context | None:
    """None if the script has a process group of its own, or none."""
    return current_context() if _joined and dist.is_initialized() else None


def join(*, served: bool) -> None:
    """A framework takes a process group that exists. If it is not served, it makes its own."""
    global _joined
    if (
        _joined
        or variables.has_spawned
        or (dist.is_initialized() and dist.get_backend() != BACKEND)
    ):
        return
    if not served or os.environ.get(OPT_OUT, "").lower() not in ("", "0", "false"):
        repeated_appends.in_set_up.stop()
        variables.join()  # or else it would take a missing $RANK for 0
        return
    if not dist.is_initialized():
        init()
    _joined = True
    DistributedDataParallel.__new__ = staticmethod(_new_ddp)  # type: ignore[assignment, method-assign]
    dist.broadcast_object_list = _broadcast_object_list


def as_at_first(value: T) -> T:
    """In set-up, a collective. Returns what this rank's first process passed."""
    world = current_context().world
    return cast(T, world.allgather_object(value)[world.rank])


def _new_ddp(kind: type, *_: Any, **__: Any) -> Any:
    """So that a name which was imported before the job was joined makes ours too."""
    return object.__new__(DDP if kind is DistributedDataParallel else kind)


_stock_broadcast = dist.broadcast_object_list


def _broadcast_object_list(
    object_list: list[Any], src: int | None = None, group: Any = None, *rest: Any, **options: Any
) -> None:
    """A restarted root gets what the others got, whatever it has now, such as a new run's name."""
    if group not in (None, dist.group.WORLD) or rest[1:] or options.get("group_src") is not None:
        _stock_broadcast(object_list, src, group, *rest, **options)
        return
    world, root = current_context().world, src or 0
    object_list[:] = world.broadcast_object(object_list if world.rank == root else [], root)
