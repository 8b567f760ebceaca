"""Joins the job, and makes Reknit torch.distributed's default group."""

import contextlib
import importlib
import os
import sys
from collections.abc import Mapping
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.distributed import distributed_c10d

from ..._core import session
from ..._core import world as core
from ..._core.errors import UsageError
from ..._launch import ending, reports
from .. import _ddp, _probe
from ..data import generators
from . import gpu, releases
from .context import Context
from .process_group import BACKEND, ProcessGroup


def init(*, must_match: Mapping[str, object] | None = None) -> core.World:
    """Takes the place of init_process_group, and returns what `reknit.init` does.

    torch.distributed.destroy_process_group() finalizes, and so does an exit with code 0.
    """
    _check_environment()
    releases.check()
    # DDP and the optimizers import it, which takes seconds that a spare can spend before it waits.
    importlib.import_module("torch._dynamo")
    if isinstance(must_match, Mapping | None):  # or else reknit.init says what is wrong
        must_match = {"torch": torch.__version__, **(must_match or {})}
    world = core.init(must_match=must_match)
    reports.send(reports.ON_REKNIT, "torch.distributed runs on Reknit's backend")
    ending.finalize_at_exit()
    session.LIBRARY_PATHS += [os.path.dirname(torch.__file__) + os.sep, contextlib.__file__]
    _draw_as_before(world)
    context = Context(world)
    hook = sys.excepthook

    def on_uncaught(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """A future can pass on only a RuntimeError, which would hide how the process must exit."""
        failure = context.background_failure
        if isinstance(failure, SystemExit):
            raise failure
        if failure:
            kind, error, trace = type(failure), failure, failure.__traceback__
        hook(kind, error, trace)

    _register_backend(context)
    dist.init_process_group(BACKEND, store=HashStore(), rank=world.rank, world_size=world.size)
    # In place of torch's hook, which loses the message when the one that it wraps exits.
    sys.excepthook = on_uncaught
    _ddp.watch_for_ddp()
    return world


def _draw_as_before(world: core.World) -> None:
    """A restarted rank gets the call's first result, and so the generators of its predecessor."""
    if probe := _probe.current():
        probe.share_generators(world.rank)
    ranks = world.allgather_object(generators.states(), name="reknit.torch: generators")
    if (own := ranks[world.rank]) is not None:
        generators.set_states(own)


def _register_backend(context: Context) -> None:
    """From torch 2.13 on, ProcessGroup.new_group makes every group but the first."""

    def create(options: Any, _: object) -> ProcessGroup | None:
        default = ProcessGroup(context, context.world)
        ranks = options.global_ranks_in_group
        return default.new_group(ranks, options.group_id) if ranks else default

    dist.Backend.register_backend(BACKEND, create, extended_api=True, devices=["cpu", gpu.TYPE])
    if releases.installed() >= (2, 13):
        return
    make_group = distributed_c10d._new_process_group_helper

    def make_ours(
        size: int, rank: int, ranks: list[int], _: str, *rest: Any, **options: Any
    ) -> Any:
        """Another backend would wait for ever for its peers, on this process's private store."""
        options["device_id"] = None
        return make_group(size, rank, ranks, BACKEND, *rest, **options)

    distributed_c10d._new_process_group_helper = make_ours  # type: ignore[assignment]


def _check_environment() -> None:
    if dist.is_torchelastic_launched() and "REKNIT_STAND_INS" not in os.environ:
        raise UsageError(
            "this script runs under torchrun, but Reknit could not take the launcher's place: if "
            "the command sets PYTHONPATH, let it add to $PYTHONPATH, and leave out -I and -E"
        )
    if dist.is_initialized():
        raise UsageError(
            "torch.distributed is initialized already: call reknit.torch.init() once, in place of "
            "init_process_group"
        )
    if os.environ.get("TORCH_DIST_INIT_BARRIER", "0") != "0":
        raise UsageError("TORCH_DIST_INIT_BARRIER needs a TCPStore, and there is none: unset it")
