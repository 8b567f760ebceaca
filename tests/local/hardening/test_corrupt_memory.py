"""A trainer that damages what it shares with its sidecar."""

import contextlib
import functools
import os
import random
import re
import signal
import subprocess
from pathlib import Path

import pytest
from support import procfs
from support.controls import RESTART, result_of
from support.harness import BUILD, poll_until

QUEUE_BYTES = 192 * 1024
QUEUE_SLOTS = 256
FINISHED = 6  # REKNIT_FINISHED
CORRUPTING_TRAINER = BUILD / "tests" / "corrupting_trainer"


@functools.cache
def layout():
    lines = subprocess.check_output([CORRUPTING_TRAINER], text=True).splitlines()
    return {name: (int(offset), int(stride)) for name, offset, stride in map(str.split, lines)}


def input_file(sidecar):
    files = Path(f"/proc/{sidecar}/fd").iterdir()
    return next(file for file in files if "reknit-input" in os.path.realpath(file))


class Queue:
    """That of a worker's present trainer, which waits at a gate with no call in flight."""

    def __init__(self, run, worker):
        self.sidecar = run.job.group(worker)
        self.trainer = run.trainers(worker)[-1]["pid"]
        self._file = input_file(self.sidecar).open("r+b", buffering=0)
        self.call = self["published"]

    def _seek(self, field):
        offset, stride = layout()[field]
        self._file.seek(offset + (stride and stride * (self.call % QUEUE_SLOTS)))

    def __getitem__(self, field):
        self._seek(field)
        return int.from_bytes(self._file.read(4), "little")

    def __setitem__(self, field, value):
        self._seek(field)
        self._file.write(value.to_bytes(4, "little"))

    def wait_until(self, field, value):
        poll_until(lambda: self[field] == value, f"{field} to be {value}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()


@contextlib.contextmanager
def stopped(pid):
    procfs.stop(pid)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def unread_request(queue, gates):
    with stopped(queue.sidecar):
        for gate in gates:
            gate.open()
        queue.wait_until("published", queue.call + 1)
        yield


@contextlib.contextmanager
def unread_reply(queue, gates):
    gates[1].open()
    queue.wait_until("published", queue.call + 1)
    with stopped(queue.trainer):
        gates[0].open()
        queue.wait_until("completed", queue.call + 1)
        yield


def each_step(training, steps):
    """Yields the run, rank 1's queue and the gates at which both ranks wait, before each step's
    first call. Then the job must end with the undisturbed result, and rank 0 undisturbed."""
    run = training(2, steps=steps, every=1, large=16)
    gates = [[run.gate(worker, f"step-{step}") for worker in range(2)] for step in range(steps)]
    job = run.start(heartbeat_timeout="60s")
    for pair in gates:
        for gate in pair:
            gate.reached()
        with Queue(run, 1) as queue:
            yield run, queue, pair
    run.finish(restarted=[1])
    assert job.lives(1) == 1 and not job.events("ring_paused")


@pytest.mark.parametrize(("part", "moment"), [("request", unread_request), ("reply", unread_reply)])
def test_a_flipped_bit_in_any_field_restarts_only_that_trainer(training, part, moment):
    fields = [field for field in layout() if part in field]
    assert len(fields) > 6
    for step, (run, queue, gates) in enumerate(each_step(training, len(fields))):
        with moment(queue, gates):
            queue[fields[step]] ^= 1
        run.job.wait_for("trainer_error", pid=queue.trainer, status=RESTART)
        assert run.job.output.count("worker-1: the trainer has damaged its shared") == step + 1


def test_counters_and_flags_that_are_moved_cost_at_most_a_restart(training):
    def beyond_the_last_call(queue, gates):
        with unread_request(queue, gates):
            queue["published"] += 1

    def answered_too_soon(queue, gates):
        with stopped(queue.sidecar):
            queue["completed"] += 1
            for gate in gates:
                gate.open()
            poll_until(lambda: not procfs.is_alive(queue.trainer), "the trainer's end")

    def told_that_the_job_is_over(queue, gates):
        with stopped(queue.sidecar):
            queue["ended"] = FINISHED
            for gate in gates:
                gate.open()
            poll_until(lambda: not procfs.is_alive(queue.trainer), "the trainer's end")

    def call_hidden(queue, gates):
        with unread_request(queue, gates):
            queue["published"] -= 1

    def left_asleep(queue, gates):
        gates[1].open()
        queue.wait_until("trainer_asleep", 1)
        queue["trainer_asleep"] = 0
        gates[0].open()

    ways = [answered_too_soon, told_that_the_job_is_over, call_hidden, left_asleep]
    ways.append(beyond_the_last_call)
    for step, (run, queue, gates) in enumerate(each_step(training, len(ways))):
        assert len(run.trainers(1)) == 1 + min(step, 2)
        ways[step](queue, gates)


@pytest.mark.parametrize(
    ("way", "complaint"),
    [("counter", "calls"), ("files", "not where it should be"), ("bells", "not where it should")],
)
def test_only_the_corrupting_trainer_restarts(training, tmp_path, way, complaint):
    run = training(2)
    plain = run.controls.command
    wrapper = [CORRUPTING_TRAINER, tmp_path / "order", way]
    run.controls.command = lambda **arguments: wrapper + plain(**arguments)
    job = run.start_held_at("step-4")
    (tmp_path / "order.worker-1").write_text(job.roster().get("environment", ""))
    run.kill_trainer(1)
    run.release()
    reason = job.wait_for("sent_away")["reason"]
    assert "damaged its shared memory" in reason and complaint in reason
    run.finish(restarted=[1])
    assert job.lives(1) == 1 and not job.events("ring_paused")


def test_a_trainer_keeps_nothing_through_which_it_could_write_the_journal(training):
    run = training(1)
    run.start_held_at("step-4")
    trainer = Path(f"/proc/{run.trainers(0)[0]['pid']}")
    assert not [file for file in (trainer / "fd").iterdir() if "journal" in os.readlink(file)]
    smaps = (trainer / "smaps").read_text()
    (flags,) = re.findall(r"memfd:reknit-journal.*?VmFlags:(.*?)\n", smaps, re.S)
    assert "rd" in flags.split() and "mw" not in flags.split()  # not even after mprotect
    run.finish()


def test_noise_over_the_queue_and_the_inputs_of_a_call_in_flight(training):
    run = training(3)
    held = run.gate(0, "step-4")
    job = run.start()
    held.reached()
    calls = job.status(0)["calls"]

    def waits_for_rank_0():
        status = job.status(1)
        return status["calls"] == calls and status["running"]

    poll_until(waits_for_rank_0, "rank 1's call")
    with input_file(job.group(1)).open("r+b", buffering=0) as memory:
        memory.write(random.Random(1).randbytes(2 * QUEUE_BYTES))
    job.status(1)  # wakes the sidecar
    job.wait_for("trainer_lost", pod="worker-1")
    run.run_to_the_end()
    result_of(job, 3)  # the noise may be in the sum, but all ranks have the same
    assert [len(run.trainers(worker)) for worker in range(3)] == [1, 2, 1]
    assert job.lives(1) == 1 and not job.events("ring_paused")
