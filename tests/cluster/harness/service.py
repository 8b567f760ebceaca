"""A background process that another run of the harness can find again and stop."""

import ctypes
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .commands import PATH, wait_for


def _start_time(pid):
    """Tells a process from a later one with the same id. None once it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    ended = fields[0] == "Z" and fields[17] == "1"
    return None if ended else fields[19]


class Service:
    def __init__(self, directory, name):
        self.name = name
        self.log = directory / f"{name}.log"
        self._record = directory / f"{name}.pid"
        self._child = None

    def start(self, *command):
        with self.log.open("a") as log:
            self._child = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.log.parent,
                env={"PATH": PATH},
                start_new_session=True,
            )
        self._record.write_text(f"{self._child.pid} {_start_time(self._child.pid)}")

    @property
    def pid(self):
        """None unless it is running."""
        if not self._record.exists():
            return None
        pid, started = self._record.read_text().split()
        return int(pid) if _start_time(pid) == started else None

    def await_own_network(self):
        def has_left_ours():
            if not self.pid:
                raise RuntimeError(f"{self.name} did not start:\n{self.log.read_text()}")
            return os.readlink(f"/proc/{self.pid}/ns/net") != os.readlink("/proc/self/ns/net")

        wait_for(f"{self.name}'s network namespace", has_left_ours, interval=0.05)

    def in_network(self):
        """The words that run a command in this process's network namespace."""
        if not self.pid:
            raise RuntimeError(f"{self.name} is not running; see {self.log}")
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def open_socket(self, *kind):
        """A socket stays in the network namespace of the thread that made it."""

        def enter_and_open():
            with open(f"/proc/{self.pid}/ns/net") as network:
                if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), 0) != 0:
                    raise OSError(ctypes.get_errno(), f"cannot enter the network of {self.name}")
            return socket.socket(*kind)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_open).result()

    def kill(self):
        if pid := self.pid:
            os.kill(pid, signal.SIGKILL)
            wait_for(f"{self.name} to end", lambda: not self.pid, interval=0.05)
        if self._child:
            self._child.wait()
