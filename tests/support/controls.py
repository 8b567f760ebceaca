"""Drives trainer.c and the other controlled trainers, whose controls controls.h describes."""

import fcntl
import os
import signal

from support.harness import BUILD, Job

TRAINER = BUILD / "tests" / "trainer"
RESTART = 5  # REKNIT_RESTART
ENDLESS = {"endless": 1, "every": 1_000_000, "large": 1001}


class Gate:
    """Holds one worker's trainer at a point until it is opened."""

    def __init__(self, controls, worker, point):
        self._fields = {"pod": f"worker-{worker}", "point": point}
        self._controls = controls
        self._path = controls.path(worker, point)
        event_log = controls.event_log
        self._earlier = len(event_log.events("trainer_held", **self._fields)) if event_log else 0
        draft = self._path.with_name("draft")
        self._lock = os.open(draft, os.O_CREAT | os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        draft.rename(self._path)
        self._armed = True

    def reached(self):
        """Waits for a trainer to arrive, and returns its report."""
        return self._controls.event_log.wait_for("trainer_held", self._earlier + 1, **self._fields)

    def disarm(self):
        """Lets later trainers pass, while one that is here stays."""
        if self._armed:
            self._path.unlink()
            self._armed = False

    def open(self):
        if self._lock is not None:
            self.disarm()
            os.close(self._lock)
            self._lock = None


class Controls:
    def __init__(self, directory):
        directory.mkdir()
        self.trainer = TRAINER
        self.directory = directory
        self.event_log = None
        self.gates = []

    def command(self, **arguments):
        words = [f"{key}={value}" for key, value in arguments.items()]
        return [self.trainer, self.directory, *words]

    def path(self, worker, name):
        return self.directory / f"worker-{worker}.{name}"

    def gate(self, worker, point):
        self.gates.append(Gate(self, worker, point))
        return self.gates[-1]

    def tell(self, worker, way):
        """Has the worker's trainers misbehave until the returned file is removed."""
        path = self.path(worker, way)
        path.touch()
        return path

    def stop(self, workers):
        """Ends an endless job."""
        for worker in range(workers):
            self.tell(worker, "stop")

    def open_all(self, but=None):
        for gate in self.gates:
            if gate is not but:
                gate.open()


def wait_at(gates):
    for gate in gates:
        gate.reached()
        gate.disarm()


class Training:
    """A job of trainer.c. Set its gates, and then start it."""

    def __init__(self, directory, workers, arguments, undisturbed):
        self.workers = workers
        self.controls = Controls(directory / "controls")
        self.gate = self.controls.gate
        self.tell = self.controls.tell
        self.job = None
        self._directory = directory
        self._arguments = arguments
        self._undisturbed = undisturbed

    def start(self, shell=None, **flags):
        """`shell` is a script around the trainer, which it runs as "$@"."""
        command = self.controls.command(**self._arguments)
        if shell:
            command = ["bash", "-c", shell, "bash", *command]
        self.job = Job(self._directory / "run", self.workers, command, **flags)
        self.controls.event_log = self.job
        return self.job

    def start_held_at(self, point, **flags):
        """Returns the job once every trainer waits at `point`."""
        gates = [self.gate(worker, point) for worker in range(self.workers)]
        self.start(**flags)
        wait_at(gates)
        return self.job

    def start_training(self, spares=0, **flags):
        """Returns the job once it has made some steps, and its spares are ready."""
        # A spare that came first would take a slot in the first ring.
        late = {
            spare: self.gate(spare, "init") for spare in range(self.workers, self.workers + spares)
        }
        job = self.start_held_at("step-4", spares=spares, **flags)
        for spare, gate in late.items():
            gate.open()
            job.wait_for_spares(spare)
        self.release()
        return job

    def advance_to(self, point):
        """Opens every gate, and waits until every trainer is at `point`."""
        earlier = list(self.controls.gates)
        gates = [self.gate(worker, point) for worker in range(self.workers)]
        for gate in earlier:
            gate.open()
        wait_at(gates)

    def release(self, but=None):
        self.controls.open_all(but)

    def trainers(self, worker):
        return self.job.events("trainer_started", pod=f"worker-{worker}")

    def kill_trainer(self, worker):
        os.kill(self.trainers(worker)[-1]["pid"], signal.SIGKILL)

    def kill(self, worker, lost):
        """`lost` is "trainer" or "worker"."""
        if lost == "trainer":
            self.kill_trainer(worker)
        else:
            self.job.kill_workers(worker)

    def run_to_the_end(self):
        self.controls.stop(len(self.job.events("worker_started")))
        self.release()
        self.job.finish()

    def check_result(self):
        self.run_to_the_end()
        assert result_of(self.job, self.workers) == self._undisturbed(steps=steps_of(self.job))

    def finish(self, restarted=()):
        """The job must end as an undisturbed one does, with only `restarted` started again."""
        self.check_result()
        for worker in range(self.workers):
            if worker in restarted:
                assert len(self.trainers(worker)) > 1, f"worker-{worker} never restarted"
            else:
                assert len(self.trainers(worker)) == 1, f"the survivor worker-{worker} restarted"


def steps_of(event_log):
    (only,) = {result["steps"] for result in event_log.events("trainer_result")}
    return only


def check_no_step_repeated(event_log, slot):
    """The slot's last trainer went on from just where the one before it was sent away."""
    *_, old, new = event_log.events("trainer_loaded", rank=slot)
    (farewell,) = event_log.events("trainer_error", pid=old["pid"])
    assert (farewell["status"], farewell["reached"]) == (RESTART, new["step"])
    assert new["step"] > old["step"]


def result_of(event_log, workers):
    """The hash, which every life of every rank must agree on."""
    results = event_log.events("trainer_result")
    assert {result["rank"] for result in results} == set(range(workers))
    assert not event_log.events("trainer_corrupt")
    (only,) = {result["hash"] for result in results}
    return only
