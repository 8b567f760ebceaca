"""Starts jobs of real processes, follows what they print, and signals their workers."""

import contextlib
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("REKNIT_BUILD", ROOT / "build"))
REKNIT = BUILD / "bin" / "reknit"
REKNIT_EXEC = BUILD / "bin" / "reknit-exec"
TRAINERS_DIR = ROOT / "tests" / "trainers"
ENVIRONMENT = {"PYTHONPATH": f"{ROOT}/sidecar/python:{ROOT}/tests", "OPENBLAS_NUM_THREADS": "1"}
PATIENCE = float(os.environ.get("REKNIT_TEST_PATIENCE", 60))

# nohup or a shell's `&` may have had these ignored, which every child would inherit.
for inherited in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(inherited) == signal.SIG_IGN:
        signal.signal(inherited, lambda *_: None)


def reknit(*arguments, **options):
    """Runs a short command to its end."""
    command = [REKNIT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def free_port():
    """Below those that the kernel hands out, one of which a connection could take meanwhile."""
    for port in random.sample(range(20000, 32000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def poll_until(condition, what):
    """For conditions that no line of output announces. Returns the first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def assert_passed(job, ranks=None, crashes=0):
    """A trainer's failed assertion is a crash, which the job would otherwise survive."""
    job.finish()
    assert "Traceback" not in job.output
    assert len(job.events("passed")) == (job.workers if ranks is None else ranks)
    assert crashes is None or len(job.events("trainer_lost")) == crashes


def status_of(directory):
    """A change of the roster shows here a moment after its line in the log, so poll for it."""
    answer = reknit("status", "--json", "--dir", directory)
    assert answer.returncode == 0, answer.stderr
    return json.loads(answer.stdout)


def wait_as_spare(directory):
    """Until the worker's trainer waits in init."""

    def waits():
        ready = reknit("ready", "--dir", directory).returncode == 0
        return ready and {"role": "spare", "trainer": True}.items() <= status_of(directory).items()

    poll_until(waits, "a spare's init")


def parse_event(line):
    with contextlib.suppress(ValueError):
        parsed = json.loads(line)
        if isinstance(parsed, dict) and "event" in parsed:
            return parsed
    return None


class EventLog:
    """The merged output of some processes. A line of JSON with an "event" is an event."""

    def __init__(self):
        self.lines = []
        self._events = []
        self._changed = threading.Condition()
        self._open_pipes = 0
        self._processes = []
        self._log = None
        if directory := os.environ.get("REKNIT_TEST_LOGS"):  # which outlast a test that is killed
            test = os.environ.get("PYTEST_CURRENT_TEST", "job").rsplit("/")[-1].rsplit(" ", 1)[0]
            self._log = Path(directory, f"{test}.log")

    def spawn(self, command, env=None):
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(env or {})},
            start_new_session=True,
            text=True,
            errors="replace",
        )
        with self._changed:
            self._open_pipes += 1
        self._processes.append(process)
        threading.Thread(target=self._collect, args=[process.stdout], daemon=True).start()
        return process

    def _collect(self, pipe):
        with pipe:
            for line in pipe:
                with self._changed:
                    self.lines.append(line.rstrip("\n"))
                    if self._log:
                        with self._log.open("a") as log:
                            log.write(line)
                    if event := parse_event(line):
                        self._events.append(event)
                    self._changed.notify_all()
        with self._changed:
            self._open_pipes -= 1
            self._changed.notify_all()

    @property
    def output(self):
        return "\n".join(self.lines)

    def events(self, name=None, **fields):
        """The events so far that have this name and these fields."""
        wanted = {"event": name, **fields} if name else fields
        return [event for event in list(self._events) if wanted.items() <= event.items()]

    def wait_until(self, condition, what, patience=PATIENCE):
        """Tries `condition` after each line, and returns its first true value."""
        with self._changed:
            self._changed.wait_for(lambda: condition() or not self._open_pipes, patience)
            value = condition()
        assert value, f"gave up waiting for {what}"
        return value

    def wait_for(self, name, count=1, **fields):
        """Returns the `count`th such event."""
        self.wait_until(
            lambda: len(self.events(name, **fields)) >= count, f"{count} of {name} {fields}"
        )
        return self.events(name, **fields)[count - 1]

    def wait_for_text(self, text):
        self.wait_until(lambda: text in self.output, repr(text))

    def follow(self):
        """Yields each line as it comes, until no process is left that could print."""
        for number in itertools.count():
            self.wait_until(lambda n=number: len(self.lines) > n or not self._open_pipes, "a line")
            if number == len(self.lines):
                return
            yield self.lines[number]

    def wait_for_silence(self):
        """Until no process is left that could print. That may take a whole job, with restarts."""
        self.wait_until(lambda: not self._open_pipes, "every process to end", 3 * PATIENCE)

    def close(self):
        for process in self._processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        self.wait_for_silence()


class Job(EventLog):
    """A `reknit run`. A keyword such as rejoin_timeout="2s" becomes a flag. `wrapper` is a
    command that goes before it, and must end by executing it."""

    def __init__(self, directory, workers, command, env=None, wrapper=(), **flags):
        super().__init__()
        self.directory = Path(directory)
        self.workers = workers
        flags = {"dir": directory, "log_format": "json", **flags}
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        self.process = self.spawn(
            [*wrapper, REKNIT, "run", "-n", workers, *words, "--", *command], env
        )

    def wait(self):
        """Returns the exit code, once all output is in."""
        self.wait_for_silence()
        return self.process.wait(PATIENCE)

    def finish(self):
        assert self.wait() == 0, "the job did not finish"

    def failure(self):
        """Waits for the job to fail, and returns the reason."""
        assert self.wait() == 70, "the job did not fail"
        last = parse_event(self.lines[-1])
        assert last and last["event"] == "run_failed"
        return last["message"]

    def group(self, worker):
        """The process group of the worker's latest life, which is also its sidecar's PID."""
        self.wait_for("worker_started", worker=worker)
        return self.events("worker_started", worker=worker)[-1]["pid"]

    def lives(self, worker):
        return len(self.events("worker_started", worker=worker))

    def signal_worker(self, worker, number):
        os.killpg(self.group(worker), number)

    def give_notice(self, *workers):
        for worker in workers:
            os.kill(self.group(worker), signal.SIGTERM)

    def kill_workers(self, *workers):
        """At one moment, as far as they can tell: none lives to see another die."""
        groups = [self.group(worker) for worker in workers]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for group in groups:
                os.killpg(group, number)

    def status(self, worker=None):
        directory = self.directory if worker is None else self.directory / f"worker-{worker}"
        return status_of(directory)

    def leader(self):
        return int(self.status()["leader"].removeprefix("worker-"))

    def wait_for_spares(self, *workers):
        for worker in workers:
            wait_as_spare(self.directory / f"worker-{worker}")

    def roster(self):
        return json.loads((self.directory / "roster" / "roster.json").read_text())


def own_loop(name):
    """The script of trainers/own_loops that has this loop, and its argument."""
    scripts = TRAINERS_DIR.glob("own_loops/*.py")
    (script,) = (each for each in scripts if f"\ndef {name}(" in each.read_text())
    return [script, name]
