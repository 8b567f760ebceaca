"""Serves a script that calls init_process_group by itself, as torchrun would.

Its collectives use its own backend, so a lost rank cannot be replayed, and all must restart. Reknit
carries only the ranks' meeting at each start: an allgather, a checkpoint, and the same allgather
again. A rank that restarts alone is given the recorded result of the second, which lacks its new
token, and asks for a rollback.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import ModuleType
from typing import Any

from .._core import errors
from .._core import world as core
from .._core.lazy_numpy import np
from . import ending, reports, variables

MOST_CRASHES = 5  # unless --max-restarts allows more. Lost pods do not count.
_RECORD_SIZE = 512


def replace_rendezvous(torch: ModuleType) -> None:
    if not torch.distributed.is_available():
        return
    c10d = torch.distributed.distributed_c10d
    stock = c10d.rendezvous
    meetings = itertools.count()

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Any:
        workers, processes = variables.shape()
        serves_itself = core._current and (core._joined_early is None or variables.has_spawned)
        is_private = world_size == 1 < workers * processes
        if serves_itself or is_private or not variables.may_join():
            return stock(url, rank, world_size, **options)
        return meet(rank, world_size, options.get("timeout") or c10d.default_pg_timeout)

    def meet(rank: int, size: int, timeout: timedelta) -> Iterator[tuple[Any, int, int]]:
        world = variables.join()
        if rank not in (-1, world.rank) or size not in (-1, world.size):
            reports.fail_job(
                f"init_process_group was given rank {rank} of {size}, but this process is rank "
                f"{world.rank} of {world.size}: take them from $RANK and $WORLD_SIZE"
            )
        store = _open_store(torch.distributed, world)
        store.set_timeout(timeout)
        yield torch.distributed.PrefixStore(str(next(meetings)), store), world.rank, world.size

    c10d.rendezvous = rendezvous


def caller() -> str:
    frame, libraries = sys._getframe(), ("reknit.", "torch.", "multiprocessing.")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(libraries):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@functools.cache
def _open_store(dist: ModuleType, world: core.World) -> Any:
    servers = []

    def listen(host: str) -> int:
        servers.append(dist.TCPStore(host, 0, is_master=True, wait_for_workers=False))
        return int(servers[0].port)

    reason = f"{caller()} calls init_process_group, which makes a backend of its own"
    host, port = meet_all_ranks(world, reason, listen)
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    return servers[0] if servers else dist.TCPStore(host, port)


def meet_all_ranks(
    world: core.World, reason: str, listen: Callable[[str], int] = lambda _: 0
) -> tuple[str, int]:
    """Returns rank 0's host, and the port that `listen` has opened there."""
    if world._elastic:
        reports.fail_job(f"min-workers needs Reknit's backend, but {reason}")
    ending.finalize_at_exit()
    before = world.load_checkpoint()
    host, pod = reports.send(reports.OWN_BACKEND, reason).split()
    own = {"host": host, "port": listen(host) if world.rank == 0 else 0, "pod": pod}
    ranks = _gather(world, own)

    pods = [each["pod"] for each in ranks]
    last = before.shared or {"pods": [], "crashes": 0}
    crashes = last["crashes"] + (pods == last["pods"])
    if crashes > max(MOST_CRASHES, int(os.environ["TORCHELASTIC_MAX_RESTARTS"])):
        reports.fail_job(f"the script has crashed {crashes} times: see the trainers' logs")
    world.checkpoint(before.step + 1, {"pods": pods, "crashes": crashes})
    _gather(world, {})
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(before.step)
    return ranks[0]["host"], ranks[0]["port"]


def _gather(world: core.World, record: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns only if all ranks are at this very call, in this very start."""
    record = {**record, "token": secrets.token_hex(8)}
    text = json.dumps(record).encode().ljust(_RECORD_SIZE)
    rows = world.allgather(np.frombuffer(text, np.uint8))
    ranks = [json.loads(row.tobytes()) for row in rows if row is not None]
    if ranks[world.rank] != record or any(each.keys() != record.keys() for each in ranks):
        reports.send(reports.RESTART_ALL, "a rank of a script on its own backend has restarted")
        world.barrier()  # which the rollback ends
        raise errors.restart("all ranks start again")
    return ranks
