"""Puts reknit-exec in the place of torchrun or `accelerate launch`, once that has its flags."""

import os
import re
import signal
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

from . import reports, variables

_LOCAL_RANK = "${local_rank}"  # torch.distributed.launch leaves this for its agent to fill in


def was_launched() -> bool:
    """Whether this is the process that a launcher asked for. It answers once."""
    launcher = int(os.environ.pop("REKNIT_LAUNCHER_PID", 0))
    if launcher not in (os.getpid(), os.getppid()):
        return False
    sys.argv[:] = [word.replace(_LOCAL_RANK, os.environ["LOCAL_RANK"]) for word in sys.argv]
    return True


def _become(command: Sequence[str], environment: dict[str, str]) -> NoReturn:
    for name in variables.RANKS:
        environment.pop(name, None)
    environment["REKNIT_LAUNCHER_PID"] = str(os.getpid())
    # Or else reknit-exec did not see the launcher coming, and runs one for each process.
    if environment["REKNIT_EXEC_COPIES"] == "1":
        command = [environment["REKNIT_EXEC"], "--delegate", *command]
    sys.stdout.flush()
    sys.stderr.flush()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)


def _counts_devices() -> bool:
    """Kubeflow's default is `auto`, which counts the node's cores if there is no GPU."""
    flag = re.search(r"--nproc[-_]per[-_]node[= ](\S+)", " ".join(sys.argv))
    return not (flag[1] if flag else os.environ.get("PET_NPROC_PER_NODE", "1")).isdigit()


def _check_shape(config: Any) -> None:
    workers, processes = variables.shape()
    if config.nproc_per_node != processes and not _counts_devices():
        reports.fail_job(
            f"the launcher asks for {config.nproc_per_node} processes in each pod, but the job has "
            f"{processes}: make --nproc-per-node and reknit.dev/processes (or `reknit run "
            "--processes`) agree"
        )
    # No error, as a workload's controller counts the spares too.
    if not config.min_nodes <= workers <= config.max_nodes:
        print(f"reknit: ignoring --nnodes, as the job has {workers} workers", file=sys.stderr)


def replace_torchrun(api: ModuleType) -> None:
    stock = api.elastic_launch.__call__

    def launch(self: Any, *arguments: Any) -> Any:
        config, program = self._config, self._entrypoint
        if getattr(program, "__name__", "") == "run_script_path":  # --run-path
            program = sys.executable
        if not isinstance(program, str):
            return stock(self, *arguments)
        _check_shape(config)
        given = {
            "ROLE_NAME": config.role,
            "TORCHELASTIC_RUN_ID": config.run_id or "none",
            "TORCHELASTIC_MAX_RESTARTS": str(config.max_restarts),
            "REKNIT_STAND_INS": "1",
        }
        _become([program, *map(str, arguments)], {**os.environ, **given})

    api.elastic_launch.__call__ = launch


def replace_accelerate(launch: ModuleType) -> None:
    """For its one process on the CPU or one GPU. For several, it calls torchrun."""
    prepare = launch.prepare_simple_launcher_cmd_env
    vars(launch)["prepare_simple_launcher_cmd_env"] = lambda flags: _become(*prepare(flags))
