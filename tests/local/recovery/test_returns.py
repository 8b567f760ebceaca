"""Who may take an empty slot, and what happens meanwhile."""

import contextlib
import signal
import socket
import threading

from support import procfs
from support.controls import ENDLESS, RESTART, check_no_step_repeated, result_of, wait_at
from support.harness import PATIENCE, poll_until

HELLO_BYTES = 72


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
    job.wait_for_spares(3, 4)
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
    job.wait_for("ring_paused", pod="worker-0")
    poll_until(lambda: job.status(0)["phase"] == "Paused", "the pause")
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


class Outsider:
    """Listens at a lost worker's addresses, keeps what each caller sends, and echoes it."""

    def __init__(self, addresses):
        self.received = []
        self.ended = []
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
                caller.sendall(block)
        self.ended.append(received)

    def close(self):
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()


def test_a_rank_returns_at_a_new_address_and_an_outsider_at_the_old_gets_no_payload(
    event_log, make_pods, undisturbed, request, tmp_path
):
    pods = make_pods(3)
    gates = [pods.controls.gate(index, "joined") for index in range(3)]
    started = [pods.start(index, f"127.0.0.{10 + index}") for index in range(3)]
    wait_at(gates)
    old_addresses = procfs.listening(started[1].sidecar.pid)
    assert [host for host, _ in old_addresses] == ["127.0.0.11"] * 2

    # With no roster the epoch cannot change, so the job's first call dials the old address.
    (tmp_path / "roster").rename(tmp_path / "hidden")
    started[1].kill()
    outsider = Outsider(old_addresses)
    request.addfinalizer(outsider.close)
    pods.controls.open_all()
    poll_until(lambda: any(said[:4] == b"RKNT" for said in outsider.ended), "a caller to hang up")
    (tmp_path / "hidden").rename(tmp_path / "roster")

    started[1] = pods.start(1, "127.0.0.21")
    assert [pod.launcher.wait(PATIENCE) for pod in started] == [0, 0, 0]
    event_log.wait_for("trainer_done", 3)
    assert result_of(event_log, 3) == undisturbed(3)
    assert len(event_log.events("trainer_started")) == 4
    assert event_log.events("peer_admitted", slot=1)
    for said in outsider.received:  # a data link's hello, or the start of TLS
        assert len(said) == HELLO_BYTES if said[:4] == b"RKNT" else len(said) < 2048


def test_the_pods_of_a_finished_job_end_without_waiting_out_their_notice(event_log, make_pods):
    """The kubelet stops a sidecar as it would in a preemption, with the hook and then SIGTERM."""
    pods = make_pods(2, **ENDLESS)
    started = pods.start_training(3)
    pods.finish()
    for pod in started:
        assert pod.stop_hook(3_600_000).wait(PATIENCE) == 0
        pod.sidecar.terminate()
        assert pod.sidecar.wait(15) == 0  # SIGTERM's notice is 30 s


def test_a_frozen_pod_loses_its_index_to_a_new_one_and_is_fenced_when_it_wakes(
    event_log, make_pods
):
    pods = make_pods(3, **ENDLESS)
    old = pods.start_training(3, flags=["--heartbeat-timeout=2s"])[1]
    old.signal(signal.SIGSTOP)
    new = pods.start(1, flags=["--heartbeat-timeout=2s"])
    event_log.wait_for("trainer_loaded", 2, rank=1)
    assert event_log.events("peer_lost", slot=1)

    old.signal(signal.SIGCONT)
    event_log.wait_for("evicted", slot=1)
    event_log.wait_for("trainer_error", rank=1, status=RESTART)
    old.wait_as_spare()
    assert new.status()["role"] == "active"
    pods.finish()
    assert len(event_log.events("trainer_loaded")) == 4
    assert len(event_log.events("trainer_result", rank=1)) == 1


def test_a_terminating_pod_hands_over_to_a_new_one_of_its_index(event_log, make_pods):
    pods = make_pods(3, **ENDLESS)
    old = pods.start_training(3)[1]
    new = pods.start(1)
    new.wait_as_spare()
    assert old.status()["role"] == "active"
    assert old.stop_hook().wait(PATIENCE) == 0
    assert old.launcher.wait(PATIENCE) == 75
    assert new.status()["slot"] == 1
    pods.finish()
    check_no_step_repeated(event_log, 1)
