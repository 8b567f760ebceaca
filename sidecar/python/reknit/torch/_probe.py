"""The trainer's side of `reknit check`: it records each step's tensors, and makes the fault.

sidecar/cli/check.c reads the files. RUN-N-RANK has the step's number, and then a line with the hash
and name of each tensor as it was before the run's step N. RUN.resumed shows a recovery,
and RUN.crashed a restart with no fault.
"""

import functools
import hashlib
import os
import pickle
import signal
import socket
import struct
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from .._core.world import World
from .data import generators
from .state.codec import bytes_of

_FAULTY_STEP = 3
_LONGEST_SET_UP = 500  # seconds, within the notice and the default stall-timeout
_PAUSE = 0.3  # seconds in each step after a notice, so that the swap comes before the last


@functools.cache
def current() -> "Probe | None":
    """None unless the script runs under `reknit check`."""
    plan = os.environ.get("REKNIT_CHECK")
    return Probe(*plan.split(" ", 2)) if plan else None


class Probe:
    def __init__(self, run: str, steps: str, directory: str) -> None:
        self._run, self._steps, self._directory = run, int(steps), Path(directory)
        self._is_successor = self._has_notice = False

    def share_generators(self, rank: int) -> None:
        """So that the runs of a script that sets no seed begin alike."""
        path = self._directory / f"generators-{rank}"
        if self._run == "undisturbed":
            if path.exists():
                self._mark("crashed").touch()
            path.write_bytes(pickle.dumps(generators.states()))
        else:
            generators.set_states(pickle.loads(path.read_bytes()))

    def before_load(self) -> None:
        self._is_successor = self._mark("struck").exists()
        if self._is_successor:
            self._mark("set-up").touch()

    def before_step(self, world: World, step: int, objects: Mapping[str, object]) -> None:
        first = self._mark(f"first-{world.rank}")
        if not first.exists():
            first.write_text(str(step))
        self._number = step - int(first.read_text())
        if not world.borrowing:  # or else it has some tensors from after this step
            lines = [f"{step}\n"]
            for name, model in objects.items():
                lines += _describe(name, model) if isinstance(model, nn.Module) else []
            path = self._directory / f"{self._run}-{self._number}-{world.rank}"
            path.write_text("".join(lines))
        if self._is_successor:
            self._mark("resumed").touch()
        if self._number >= self._steps:
            world.finalize()
            sys.stdout.flush()
            os._exit(0)  # the rest of the script would save a model that is hardly trained

    def after_step(self, world: World) -> None:
        time.sleep(_PAUSE * self._has_notice)
        is_due = (self._number, world.rank) == (_FAULTY_STEP, world.size - 1)
        if self._run == "undisturbed" or not is_due or self._mark("struck").exists():
            return
        self._mark("struck").touch()
        if self._run == "kill":
            if world.size > world.local_size:  # a lone worker's state would go with it
                os.killpg(_sidecar(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        os.kill(_sidecar(), signal.SIGTERM)
        self._has_notice = True
        deadline = time.monotonic() + _LONGEST_SET_UP
        while not self._mark("set-up").exists() and time.monotonic() < deadline:
            time.sleep(0.05)

    def _mark(self, name: str) -> Path:
        return self._directory / f"{self._run}.{name}"


def _describe(name: str, model: nn.Module) -> list[str]:
    lines = []
    for key, tensor in model.state_dict().items():
        if isinstance(tensor, Tensor):
            data = bytes_of(getattr(tensor, "_local_tensor", tensor).to_dense()).data
            lines.append(f"{hashlib.sha256(data).hexdigest()} {key!r} of State's {name}\n")
    return lines


def _sidecar() -> int:
    """The id of this worker's, which leads its process group."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel:
        channel.connect(os.path.join(os.environ["REKNIT_DIR"], "sidecar.sock"))
        peer = channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return int(struct.unpack("3i", peer)[0])
