"""Sidecars and trainers started by hand, each at an address of its own."""

import os
import signal
import uuid

from support.controls import Controls, result_of, steps_of, wait_at
from support.harness import (
    PATIENCE,
    REKNIT,
    REKNIT_EXEC,
    poll_until,
    reknit,
    status_of,
    wait_as_spare,
)


class Pod:
    def __init__(self, event_log, directory, flags, command, env, wrapper):
        directory.mkdir(parents=True)
        self._event_log = event_log
        self.directory = directory
        self._env = {**env, "REKNIT_DIR": str(directory)}
        self._exec = directory / REKNIT_EXEC.name
        self.sidecar = event_log.spawn(
            [*wrapper, REKNIT, "sidecar", "--install", *flags], self._env
        )
        poll_until(lambda: reknit("ready", "--dir", directory).returncode == 0, "the sidecar")
        self._command = command
        self.start_container()

    def start_container(self):
        self.launcher = self._event_log.spawn([self._exec, "--", *self._command], self._env)

    def stop_hook(self, milliseconds=30_000):
        return self._event_log.spawn([self._exec, "--notice", milliseconds], self._env)

    def status(self):
        return status_of(self.directory)

    def wait_as_spare(self):
        wait_as_spare(self.directory)

    def signal(self, number):
        for process in (self.sidecar, self.launcher):
            if process.poll() is None:
                os.killpg(process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.sidecar.wait()
        self.launcher.wait()


class Pods:
    def __init__(self, event_log, directory, credentials, workers, arguments, undisturbed):
        self.controls = Controls(directory / "controls")
        self.controls.event_log = self._event_log = event_log
        self._directory = directory
        self._workers = workers
        self.command = self.controls.command(**arguments)
        self._undisturbed = undisturbed
        self._started = []
        (directory / "roster").mkdir()
        self._flags = ["--workers", workers, "--log-format", "json", "--credentials", credentials]
        self._flags += ["--roster-dir", directory / "roster"]

    def start(self, index, address=None, flags=(), env=None, wrapper=()):
        """An index past the last slot makes a spare. `wrapper` goes before the sidecar."""
        address = address or f"127.0.0.{100 + len(self._started)}"
        identity = {
            "REKNIT_POD_NAME": f"worker-{index}",
            "REKNIT_POD_UID": str(uuid.uuid4()),
            "REKNIT_POD_IP": address,
            "REKNIT_POD_INDEX": str(index),
            "REKNIT_NODE_NAME": f"node-{address}",
        }
        shared = self._directory / address / f"worker-{index}"
        flags = [*self._flags, *flags]
        env = identity | (env or {})
        self._started.append(Pod(self._event_log, shared, flags, self.command, env, wrapper))
        return self._started[-1]

    def start_training(self, count, special=None, **options):
        """Returns the pods once the job has made some steps, and its spares are ready. `special`
        gives some indices options of their own."""
        gates = [self.controls.gate(index, "step-4") for index in range(self._workers)]
        chosen = [(special or {}).get(index, options) for index in range(count)]
        pods = [self.start(index, **chosen[index]) for index in range(self._workers)]
        wait_at(gates)
        for index in range(self._workers, count):
            pods.append(self.start(index, **chosen[index]))
            pods[-1].wait_as_spare()
        for gate in gates:
            gate.open()
        return pods

    def finish(self):
        """The pods that still run must end as those of an undisturbed job do."""
        running = [pod for pod in self._started if pod.launcher.poll() is None]
        self.controls.stop(len(self._started))
        self.controls.open_all()
        assert [pod.launcher.wait(PATIENCE) for pod in running] == [0] * len(running)
        self._event_log.wait_for("trainer_done", self._workers)
        steps = steps_of(self._event_log)
        assert result_of(self._event_log, self._workers) == self._undisturbed(steps=steps)
