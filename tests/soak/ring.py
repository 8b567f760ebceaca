"""Follows an endless job, and checks at each round that it has one history."""

import itertools
import os
import time
from collections import defaultdict

from support.harness import PATIENCE, parse_event


def pod_of(worker):
    return f"worker-{worker}"


def worker_of(pod):
    return int(pod.removeprefix("worker-"))


class Ring:
    """What the job's output has told so far. `recent` holds the events since `begin`."""

    def __init__(self, job, spares, processes):
        self.job = job
        self.processes = processes
        self.everyone = range(job.workers + spares)
        self.members = []  # workers by slot, when it last settled
        self.groups = {}  # by worker, its sidecar's PID
        self.trainers = {}  # by worker, its living trainers' PIDs by local rank
        self.hashes = {}  # by round
        self.recent = []
        self.disk_has_hung = False
        self._read = 0

    def begin(self):
        self.catch_up()
        self.recent = []

    def catch_up(self):
        while self._read < len(self.job.lines):
            self._read_line()

    def _read_line(self):
        line = self.job.lines[self._read]
        self._read += 1
        assert "Traceback" not in line, "a trainer ended with a traceback"
        if event := parse_event(line):
            self.recent.append(event)
            self._note(event)

    def _note(self, event):
        name = event["event"]
        assert name not in ("job_failed", "run_failed", "replicas_diverged"), event
        assert name != "checkpoint_damaged", event
        if name == "checkpoint_not_saved":
            # A worker may die before it has written its part.
            given_up = self.disk_has_hung and "has not answered" in event["error"]
            assert given_up or "yet to write" in event["error"], event
        elif name == "worker_started":
            self.groups[event["worker"]] = event["pid"]
        elif name == "worker_silent":
            self.trainers.pop(event["worker"], None)
        elif name == "worker_ended":
            assert event["code"] in (0, 75, 137), f"no fault explains this: {event}"
            self.trainers.pop(event["worker"], None)
            self.groups.pop(event["worker"], None)
        elif name == "trainer_started":
            living = self.trainers.setdefault(worker_of(event["pod"]), {})
            living[event.get("local_rank", 0)] = event["pid"]
        elif name == "round_done":
            known = self.hashes.setdefault(event["round"], event["hash"])
            assert known == event["hash"], f"a second history, after {known}: {event}"

    def until(self, condition, what):
        deadline = time.monotonic() + PATIENCE
        while not (value := condition()):
            assert time.monotonic() < deadline, f"gave up waiting for {what}"
            self.job.wait_until(lambda: self._read < len(self.job.lines), what)
            self.catch_up()
        return value

    def seen(self, *names, **fields):
        return [e for e in self.recent if e["event"] in names and fields.items() <= e.items()]

    def expect(self, *names, **fields):
        """The first such event since `begin`."""
        return self.until(lambda: self.seen(*names, **fields), f"{' or '.join(names)} {fields}")[0]

    def _trainers_of_a_round(self, since):
        rounds = defaultdict(dict)
        for event in itertools.islice(self.recent, since, None):
            worker = worker_of(event["pod"]) if event["event"] == "round_done" else None
            if worker in self.groups and event["pid"] in self.trainers.get(worker, {}).values():
                rounds[event["round"]][event["rank"]] = worker
        size = self.job.workers * self.processes
        whole = [ranks for ranks in rounds.values() if len(ranks) == size]
        return whole and [whole[-1][rank] for rank in range(0, size, self.processes)]

    def _runs(self, worker):
        return worker in self.groups and len(self.trainers.get(worker, {})) == self.processes

    def settle(self):
        """Until every worker runs, and every rank has completed one more round."""
        self.until(
            lambda: all(self._runs(w) for w in self.everyone),
            "every worker to start",
        )
        self.catch_up()
        since = len(self.recent)
        self.members = self.until(lambda: self._trainers_of_a_round(since), "a whole round")

    @property
    def spares(self):
        return [worker for worker in self.everyone if worker not in self.members]

    @property
    def leader(self):
        pod = self.job.roster()["leader"].get("pod")
        return worker_of(pod) if pod else None

    def signal_sidecar(self, worker, number):
        os.kill(self.groups[worker], number)

    def signal_group(self, worker, number):
        os.killpg(self.groups[worker], number)
