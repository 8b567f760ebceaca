"""Who may take an empty slot, and what happens meanwhile."""

import contextlib
import os
import signal
import socket
import threading
import uuid

import procfs
import pytest
from harness import PATIENCE, REKNIT, REKNIT_EXEC, poll_until, reknit
from steering import Controls, result_of, wait_at


def test_the_same_name_returns_ten_times(training):
    run = training(3, steps=12, large=1001)
    job = run.start_held_at("step-1")
    for step in range(2, 12):
        job.kill_workers(1)
        run.advance_to(f"step-{step}")
    assert job.status()["recoveries"] == 10
    run.finish(restarted=[1])
    assert job.lives(1) == 11
    assert len(job.events("peer_admitted", pod="worker-0", peer="worker-1")) == 10


def test_a_spare_takes_the_slot_and_the_other_exits_0(training):
    run = training(3)
    spares = [run.gate(worker, "init") for worker in (3, 4)]
    job = run.start_held_at("step-4", spares=2, restart_delay="1h")
    for gate in spares:
        gate.reached()
        gate.open()
    assert job.status(3)["slot"] == job.status(4)["slot"] == -1
    job.kill_workers(1)
    run.finish()
    (heir,) = {event["pod"] for event in job.events("trainer_result", rank=1)}
    (idle,) = {"worker-3", "worker-4"} - {heir}
    finished = 6  # REKNIT_FINISHED
    assert job.events("trainer_error", pod=idle, status=finished)
    assert len(job.events("worker_started")) == 5


def test_a_replacement_that_differs_is_refused_and_the_job_waits_on(training):
    run = training(3)
    job = run.start_held_at("step-4")
    different = run.tell(2, "change-dataset")
    job.kill_workers(2)
    run.release()
    job.wait_for("peer_refused")
    job.wait_for("trainer_error", 2, pod="worker-2")
    complaint = next(line for line in job.lines if line.startswith("worker-2: "))
    assert all(word in complaint for word in ("dataset", "v1", "v2"))
    assert job.status(0)["phase"] == "Paused"
    different.unlink()
    run.finish(restarted=[2])


def test_a_healthy_job_trains_on_without_the_roster_and_a_recovery_waits_for_it(training):
    run = training(3)
    job = run.start_held_at("step-1")
    roster, hidden = job.directory / "roster", job.directory / "hidden"
    roster.rename(hidden)
    run.advance_to("step-5")
    assert not job.events("ring_paused")

    job.kill_workers(1)
    run.release()
    job.wait_until(
        lambda: {event["pod"] for event in job.events("roster_unavailable")} - {"worker-1"},
        "a survivor to miss the roster",
    )
    job.wait_for("trainer_started", 2, pod="worker-1")
    job.wait_for("roster_unavailable", pod="worker-1")
    assert not job.events("peer_admitted")
    assert not job.events("trainer_result")
    hidden.rename(roster)
    run.finish(restarted=[1])


class Pods:
    """Sidecars and trainers started by hand, each at an address of its own."""

    def __init__(self, story, directory, workers):
        self.controls = Controls(directory / "controls")
        self.controls.story = self.story = story
        self.directory = directory
        self.workers = workers
        (directory / "roster").mkdir()

    def start(self, index, address, credentials):
        shared = self.directory / address / f"worker-{index}"
        shared.mkdir(parents=True)
        identity = {
            "REKNIT_DIR": str(shared),
            "REKNIT_POD_NAME": f"worker-{index}",
            "REKNIT_POD_UID": str(uuid.uuid4()),
            "REKNIT_POD_IP": address,
            "REKNIT_POD_INDEX": str(index),
            "REKNIT_NODE_NAME": f"node-{address}",
        }
        flags = ["--workers", self.workers, "--log-format", "json", "--install"]
        flags += ["--credentials", credentials, "--roster-dir", self.directory / "roster"]
        sidecar = self.story.spawn([REKNIT, "sidecar", *flags], identity)
        poll_until(lambda: reknit("ready", "--dir", shared).returncode == 0, "the sidecar")
        command = [shared / REKNIT_EXEC.name, "--", *self.controls.command()]
        return sidecar, self.story.spawn(command, {"REKNIT_DIR": str(shared)})


@pytest.fixture
def credentials(start_job):
    """Those of a job that does nothing else."""
    job = start_job(1, ["sleep", "600"])
    job.wait_for("worker_started")
    return job.directory / "credentials"


class Stranger:
    """Listens at a lost worker's addresses, and counts what each caller sends."""

    def __init__(self, addresses):
        self.received = []
        self._listeners = [socket.create_server(address) for address in addresses]
        for listener in self._listeners:
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                caller, _ = listener.accept()
                self.received.append(bytearray())
                arguments = [caller, self.received[-1]]
                threading.Thread(target=self._read, args=arguments, daemon=True).start()

    def _read(self, caller, received):
        with caller, contextlib.suppress(OSError):
            while block := caller.recv(65536):
                received += block

    def close(self):
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()


def test_a_rank_returns_at_a_new_address_and_a_stranger_at_the_old_gets_no_payload(
    story, tmp_path, credentials, undisturbed, request
):
    pods = Pods(story, tmp_path, workers=3)
    gates = [pods.controls.gate(index, "transfer-4") for index in range(3)]
    started = [pods.start(index, f"127.0.0.{10 + index}", credentials) for index in range(3)]
    wait_at(gates)
    old_addresses = procfs.listening(started[1][0].pid)
    assert [host for host, _ in old_addresses] == ["127.0.0.11"] * 2

    # The others sleep through the change of tenant, and wake with payload for the old address.
    survivors = [started[0][0].pid, started[2][0].pid]
    for sidecar in survivors:
        procfs.stop(sidecar)
    for process in started[1]:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    stranger = Stranger(old_addresses)
    request.addfinalizer(stranger.close)
    pods.controls.open_all()
    for sidecar in survivors:
        os.kill(sidecar, signal.SIGCONT)

    started[1] = pods.start(1, "127.0.0.21", credentials)
    assert [trainer.wait(PATIENCE) for _, trainer in started] == [0, 0, 0]
    story.wait_for("trainer_done", 3)
    assert result_of(story, 3) == undisturbed(3)
    assert len(story.events("trainer_started")) == 4
    assert story.events("peer_admitted", slot=1)
    greeting_size = 2048  # at most a TLS ClientHello
    assert all(len(received) < greeting_size for received in stranger.received)
    for sidecar, _ in started:
        sidecar.terminate()
        assert sidecar.wait(PATIENCE) == 0
