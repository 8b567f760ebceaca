"""Puts reknit-exec in the place of a launcher, such as torchrun, once that has its flags."""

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


def _check_processes(wanted: int, flag: str) -> None:
    if wanted != (processes := variables.shape()[1]):
        reports.fail_job(
            f"the launcher asks for {wanted} processes in each pod, but the job has {processes}: "
            f"make {flag} and reknit.dev/processes (or `reknit run --processes`) agree"
        )


def _check_shape(config: Any) -> None:
    workers = variables.shape()[0]
    if not _counts_devices():
        _check_processes(config.nproc_per_node, "--nproc-per-node")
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


def replace_deepspeed(runner: ModuleType) -> None:
    def main(words: Sequence[str] | None = None) -> None:
        flags = runner.parse_args(words)
        environment = {**os.environ, "LOCAL_SIZE": str(variables.shape()[1])}
        if len(runner.fetch_hostfile(flags.hostfile) or ()) > 1 and not flags.no_ssh:
            reports.fail_job(
                "deepspeed would start the other pods' ranks over ssh: run it in every pod, with "
                "--no_ssh or with no hostfile"
            )
        if chosen := re.fullmatch(r"localhost:([\d,]+)", flags.include):
            environment["CUDA_VISIBLE_DEVICES"] = chosen[1]
            _check_processes(len(chosen[1].split(",")), "--include")
        elif flags.include or flags.exclude or flags.autotuning:
            reports.fail_job(
                "deepspeed's --exclude and --autotuning are not served, nor is --include for "
                "other hosts than localhost: leave them out"
            )
        elif flags.num_gpus > 0:
            _check_processes(flags.num_gpus, "--num_gpus")
        python = [] if flags.no_python else [sys.executable, "-u", *["-m"] * flags.module]
        rank = [] if flags.no_local_rank else [f"--local_rank={_LOCAL_RANK}"]
        _become([*python, flags.user_script, *rank, *flags.user_args], environment)

    vars(runner)["main"] = main
