"""Has all ranks run their set-up afresh, where a restarted rank would replay it."""

import contextlib
import os
from pathlib import Path

from ..._core.world import World
from ..._launch import reports


def run_again(world: World, why: str) -> None:
    """In a replayed set-up. The sidecars do that after a call that the first one lacked."""
    world.barrier(name=why)


def _note(world: World) -> Path:
    """In the pod's own folder, which outlasts a trainer."""
    return Path(os.environ["REKNIT_DIR"], f"first-step-{world.rank}")


def ask_for_first_step(world: World, step: int) -> None:
    """The job's checkpoint is of a training that began at that step, unlike this process's."""
    reason = f"the checkpoint is of a training that began at step {step}"
    try:
        _note(world).write_text(str(step))
    except OSError as error:
        reports.fail_job(f"{reason}, and that cannot be noted for a restart: {error}")
    world._lending.roll_back(reason)


def first_step_asked_for(world: World) -> int | None:
    """A collective, in set-up."""
    own = -1
    with contextlib.suppress(OSError, ValueError):
        own = int(_note(world).read_text())
    step = max(each or 0 for each in world.allgather_object(own))
    if own > step:
        run_again(world, "to begin where the checkpoint's training did")
    _note(world).unlink(missing_ok=True)
    return None if step < 0 else step
