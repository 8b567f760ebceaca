"""Sidecars and trainers that `reknit run` cannot start: in namespaces, or with an API server."""

import os
import shutil
import signal

from launch import ENV, reknit_job
from support.harness import BUILD, REKNIT, poll_until


def make_credentials(directory):
    with reknit_job(1, ["sleep", "infinity"]) as job:
        job.group(0)
        return shutil.copytree(job.directory / "credentials", directory / "credentials")


class Worker:
    def __init__(self, event_log, directory, uid, flags, command, address, wrapper=(), env=None):
        """The directory's name is the pod's."""
        directory.mkdir()
        self.name = directory.name
        env = (env or {}) | ENV | {"REKNIT_DIR": str(directory), "REKNIT_POD_IP": address}
        env |= {"REKNIT_POD_NAME": self.name, "REKNIT_POD_UID": uid, "REKNIT_NODE_NAME": self.name}
        env["REKNIT_LIBRARY"] = str(BUILD / "lib/libreknit.so")
        sidecar = [REKNIT, "sidecar", "--log-format", "json", *flags]
        self.sidecar = event_log.spawn([*wrapper, *sidecar], env)
        poll_until(lambda: any(path.is_socket() for path in directory.iterdir()), "the sidecar")
        self.trainer = event_log.spawn([*wrapper, *command], env)

    def kill(self):
        for process in (self.sidecar, self.trainer):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
