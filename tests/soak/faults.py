"""The soak's faults. Each waits for the events that prove that it struck.

A fault that needs luck, such as to land inside a recovery, returns the fault that it turned out to
be if it had none.
"""

import contextlib
import os
import time
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

from ring import pod_of
from support.checkpoint_dir import hang, is_waited_for
from support.harness import poll_until
from support.network import outage


class Faults:
    def __init__(self, ring, controls, chance):
        self.ring, self.controls, self.chance = ring, controls, chance
        self.elders = set()  # workers whose sidecars are never hit

    @property
    def mortals(self):
        return [worker for worker in self.ring.members if worker not in self.elders]

    def _victim(self):
        return self.chance.choice(self.mortals)

    def _local_rank(self):
        return self.chance.randrange(self.ring.processes)

    def _linger(self, most_seconds):
        time.sleep(self.chance.random() * most_seconds)

    def _kill(self, *workers):
        """None lives to see another die."""
        for number in (SIGSTOP, SIGKILL):
            for worker in workers:
                self.ring.signal_group(worker, number)

    def _await_ends(self, *workers, **fields):
        for worker in workers:
            self.ring.expect("worker_ended", worker=worker, **fields)

    def _await_loss(self, worker, **fields):
        return self.ring.expect("peer_lost", peer=pod_of(worker), **fields)

    def _kill_trainer(self, worker):
        os.kill(self.ring.trainers[worker].pop(self._local_rank()), SIGKILL)

    def _give_notice(self, worker):
        self.ring.signal_sidecar(worker, SIGTERM)
        self.ring.expect("preemption_notice", pod=pod_of(worker))

    def trainer_kill(self):
        worker = self.chance.choice(self.ring.members)
        self._kill_trainer(worker)
        self.ring.expect("trainer_lost", pod=pod_of(worker))

    def worker_kill(self, worker=None):
        worker = self._victim() if worker is None else worker
        self._kill(worker)
        self._await_ends(worker, code=137)
        self._await_loss(worker)

    def leader_kill(self):
        leader = self.ring.leader
        if leader not in self.mortals:
            self.worker_kill()
            return "worker_kill"
        self.worker_kill(leader)
        self.ring.expect("leader_changed")

    def spare_kill(self):
        (spare,) = self.ring.spares
        self._kill(spare)
        self._await_ends(spare, code=137)

    def several_kills(self):
        count = self.chance.randint(2, min(len(self.mortals), len(self.ring.members) - 1))
        workers = self.chance.sample(self.mortals, count)
        self._kill(*workers)
        self._await_ends(*workers, code=137)
        for worker in workers:
            self._await_loss(worker)

    def kill_in_recovery(self):
        first, second = self.chance.sample(self.mortals, 2)
        moment = self.chance.choice(["worker_ended", "peer_lost", "ring_paused"])
        self._kill(first)
        self.ring.expect(moment)
        self._linger(0.003)
        self._kill(second)
        self._await_ends(first, second, code=137)
        self._await_loss(first)
        loss = self._await_loss(second)
        resumed = self.ring.seen("ring_resumed")
        if any(event["epoch"] < loss["epoch"] for event in resumed):
            return "several_kills"

    def crash_in_recovery(self):
        """A survivor's trainer dies while the ring waits for a replacement."""
        lost = self._victim()
        survivor = self.chance.choice([w for w in self.ring.members if w != lost])
        self._kill(lost)
        # A shrink takes a few milliseconds, and the wait for a new worker over a hundred.
        self._linger(self.chance.choice([0, 0.01, 0.1]))
        self._kill_trainer(survivor)
        self._await_ends(lost, code=137)
        self._await_loss(lost)
        self.ring.expect("trainer_lost", pod=pod_of(survivor))
        if self.ring.seen("trainer_lost", "ring_resumed", pod=pod_of(survivor))[0].get("epoch"):
            return "several_kills"

    def newcomer_kill(self):
        """The replacement dies as it joins."""
        lost, (spare,) = self._victim(), self.ring.spares
        self._kill(lost)
        admitted = self.ring.expect("peer_admitted")
        self._await_ends(lost, code=137)
        if admitted["peer"] != pod_of(spare):
            return "worker_kill"
        self.worker_kill(spare)
        if self.ring.seen("ring_resumed", epoch=admitted["epoch"]):
            return "several_kills"

    def silence(self):
        worker = self._victim()
        self.ring.signal_group(worker, SIGSTOP)
        self._await_loss(worker)
        self.ring.expect("worker_started", worker=worker)

    def silence_then_waking(self):
        worker = self._victim()
        group = self.ring.groups[worker]
        os.killpg(group, SIGSTOP)
        self._await_loss(worker)
        self.ring.trainers.pop(worker, None)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, SIGCONT)
        self.ring.expect("trainer_started", pod=pod_of(worker))
        if self.ring.seen("worker_started", worker=worker):
            return "silence"
        self.ring.expect("evicted", pod=pod_of(worker))

    def trainer_hang(self):
        worker = self.chance.choice(self.ring.members)
        trainer = self.ring.trainers[worker][self._local_rank()]
        # One that is stopped inside a call completes it, and hangs before its next.
        os.kill(trainer, SIGSTOP)
        self.ring.expect("trainer_hung", pod=pod_of(worker))
        self.ring.expect("trainer_started", pod=pod_of(worker))

    def _outage(self, kind, most_seconds):
        with outage(self.ring.job, kind):
            self._linger(most_seconds)

    def links_reset(self):
        self._outage(self.chance.choice(["reset, dials dropped", "reset, dials refused"]), 0.5)
        self.ring.expect("ring_paused")

    def blackout(self):
        self._outage("blackout", 4)

    @contextlib.contextmanager
    def _write_held_up(self):
        directory = self.controls / "checkpoints"
        self.ring.disk_has_hung = True
        with hang(directory):
            poll_until(lambda: is_waited_for(directory), "a write")
            self.ring.begin()
            yield

    def slow_disk(self):
        with self._write_held_up():
            self._linger(1)
            self.worker_kill()

    def hung_disk(self):
        with self._write_held_up():
            self.ring.expect("checkpoint_slow")
            self.ring.settle()

    def _await_departure(self, worker):
        """Either way, no step may be run twice."""
        self._await_ends(worker)
        pod = pod_of(worker)
        self.ring.until(
            lambda: (
                self.ring.seen("handed_over", **{"from": pod})
                or self.ring.seen("peer_lost", peer=pod)
            ),
            f"{pod} to leave",
        )
        swaps = self.ring.seen("handed_over", **{"from": pod})
        if not swaps:
            self._await_loss(worker, cause="preempted")
            return "notice_without_spare"
        loaded = self.ring.expect("trainer_loaded", pod=swaps[0]["to"])
        steps = [event["step"] for event in self.ring.seen("trainer_stopped", pod=pod)]
        assert set(steps) <= {loaded["step"]} == {swaps[0]["step"]}, "a step was repeated"
        return "notice_with_spare"

    def notice_with_spare(self):
        worker = self._victim()
        self._give_notice(worker)
        return self._await_departure(worker)

    def notice_without_spare(self):
        worker, spares = self._victim(), self.ring.spares
        self._kill(*spares)
        self._give_notice(worker)
        self._await_ends(*spares, code=137)
        return self._await_departure(worker)

    def notice_then_kill(self):
        worker = self._victim()
        group = self.ring.groups[worker]
        self._give_notice(worker)
        self._linger(0.03)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, SIGKILL)
        if self.ring.expect("worker_ended", worker=worker)["code"] != 137:
            return self._await_departure(worker)

    def full_journal(self):
        """A trainer or a worker dies when no member can replay it."""
        order = self.controls / "hoard"
        order.touch()
        for member in self.ring.members:
            self.ring.expect("unprotected", pod=pod_of(member))
        # An elastic job would shrink, and need no replay.
        self.chance.choice([self.trainer_kill, *[self.worker_kill] * len(self.ring.spares)])()
        order.unlink()
        self.ring.until(
            lambda: self.ring.seen("rolled_back", **{"from": "memory"}), "a rollback in memory"
        )

    def all_killed(self):
        self._kill(*self.ring.everyone)
        self._await_ends(*self.ring.everyone, code=137)
        self.ring.expect("rolled_back", **{"from": "disk"})

    def all_noticed(self):
        for worker in self.ring.everyone:
            self.ring.signal_sidecar(worker, SIGTERM)
        for worker in self.ring.members:
            self.ring.expect("preemption_notice", pod=pod_of(worker))
        self._await_ends(*self.ring.everyone)
        self.ring.settle()
        reached = max((event["step"] for event in self.ring.seen("trainer_stopped")), default=0)
        for rollback in self.ring.seen("rolled_back"):
            assert rollback["step"] >= reached, "a step was repeated"
