"""Which releases of torch will do.

DDP's layout and FSDP's prefetching are reached through names that torch keeps private, so a release
that is newer than the tested ones must first pass a check, on a group that only records its calls.
"""

import inspect
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket, HashStore, _register_comm_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from ..._core.errors import UsageError
from .context import Work, finished
from .process_group import ProcessGroup

OLDEST, NEWEST_TESTED = (2, 8), (2, 16)

_RECORDER = "reknit_check"
_DDP_NAMES = (
    *("_ddp_init_helper", "_post_forward", "_set_static_graph", "_check_comm_hook"),
    *("_module_parameters", "_use_python_reducer", "_has_rebuilt_buckets"),
    *("require_forward_param_sync", "require_backward_grad_sync"),
    *("forward_sync_buffers", "skip_all_reduce_unused_params"),
)


def installed() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def check() -> None:
    """Call it while torch.distributed is not initialized."""
    oldest, newest = (".".join(map(str, release)) for release in (OLDEST, NEWEST_TESTED))
    if installed() < OLDEST:
        raise UsageError(f"torch {torch.__version__} is too old: install {oldest} or later")
    if installed() <= NEWEST_TESTED:
        return
    try:
        with warnings.catch_warnings(), torch.device("cpu"), torch.enable_grad():
            warnings.simplefilter("ignore")
            _check_behaviour()
    except Exception as error:
        raise UsageError(
            f"torch {torch.__version__} has changed something that reknit.torch relies on "
            f"({error}): install a release from {oldest} to {newest}, or a newer Reknit"
        ) from error


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise RuntimeError(complaint)


class _Done(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


def _recorder(calls: list[str]) -> dist.ProcessGroup:
    """It has the methods that the real group has for collectives, under the same names."""

    def recording(name: str) -> Callable[..., dist.Work | None]:
        def method(*_: object, **__: object) -> dist.Work | None:
            calls.append(name)
            return None if name == "new_group" else _Done()

        return method

    methods: dict[str, Any] = {
        name: recording(method.__name__)
        for name, method in vars(ProcessGroup).items()
        if name == "new_group" or getattr(method, "__annotations__", {}).get("return") is Work
    }
    methods["getBackendName"] = lambda _: _RECORDER
    group: dist.ProcessGroup = type("Recorder", (dist.ProcessGroup,), methods)(0, 2)
    return group


def _check_behaviour() -> None:
    calls: list[str] = []
    hook = sys.excepthook  # which init_process_group wraps
    dist.Backend.register_backend(_RECORDER, lambda *_: _recorder(calls), devices=["cpu"])
    dist.init_process_group(_RECORDER, store=HashStore(), rank=0, world_size=2)
    try:
        _check_dispatch(calls)
        _check_ddp(calls)
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


def _check_dispatch(calls: list[str]) -> None:
    one, two = torch.zeros(1), torch.zeros(2)
    expected: list[tuple[str, Callable[[], object]]] = [
        ("allreduce", lambda: dist.all_reduce(one)),
        ("broadcast", lambda: dist.broadcast(one, 0)),
        ("allgather", lambda: dist.all_gather([one, one], one)),
        ("all_gather_single", lambda: dist.all_gather_single(two, one)),
        ("reduce_scatter_single", lambda: dist.reduce_scatter_single(one, two)),
        ("all_to_all_single", lambda: dist.all_to_all_single(two, two)),
        ("new_group", lambda: dist.new_group([1], backend="gloo")),
    ]
    for name, call in expected:
        calls.clear()
        call()
        _require(calls == [name], f"{name} does not reach a group that is written in Python")


def _check_ddp(calls: list[str]) -> None:
    """A restarted rank's first iteration must make the calls of the others' later ones."""

    def hook(_: object, bucket: GradBucket) -> Future[Tensor]:
        calls.append(f"bucket of {bucket.buffer().numel()}")
        return finished(bucket.buffer())

    with torch.random.fork_rng(devices=[]):
        network = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    model = DistributedDataParallel(network, init_sync=False, bucket_cap_mb=1e-5)
    for name in _DDP_NAMES:
        _require(hasattr(model, name), f"DistributedDataParallel has no {name}")
    arguments = inspect.signature(model._ddp_init_helper).parameters
    _require(len(arguments) == 4, "DistributedDataParallel is set up with other arguments")
    model.reducer._push_all_rebuilt_params()
    model._has_rebuilt_buckets = model.reducer._rebuild_buckets()
    _register_comm_hook(model.reducer, None, hook)
    iterations = []
    for _ in range(3):
        calls.clear()
        model(torch.ones(1, 2)).sum().backward()
        iterations.append(tuple(calls))
    _require(
        iterations[0] and len(set(iterations)) == 1, "DDP's first iteration is unlike the next"
    )
