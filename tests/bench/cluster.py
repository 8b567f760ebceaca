"""Recoveries of up to 64 real sidecars, with their roster in a real API server."""

import itertools
import statistics
import time

from api_server import api_server
from by_hand import Worker, make_credentials
from launch import PROGRAMS, scratch, watched
from report import Section, Target, against_n_log_n, table
from support.harness import EventLog, poll_until

SIZES = (4, 16, 64)


class Ring:
    def __init__(self, api, event_log, credentials, size):
        self.api, self.event_log, self.size, self.name = api, event_log, size, f"ring{size}"
        self.flags = ["--workers", size, "--credentials", credentials]
        self.flags += ["--ring", self.name, "--account", api.account, "--http-port=off"]
        self.numbers, self.workers = itertools.count(), {}
        api.create_ring(self.name, size)
        for _ in range(size):
            self.add_worker()
        event_log.wait_for("step", 6)

    def add_worker(self):
        name = f"{self.name}-{next(self.numbers)}"
        pod, uid = self.api.directory / name, self.api.create_pod(name, self.name)
        self.workers[name] = Worker(
            self.event_log,
            pod,
            uid,
            self.flags,
            [PROGRAMS / "stepper"],
            "127.0.0.1",
            env=self.api.env,
        )

    def status(self):
        return self.api.ring_status(self.name)

    def settle(self):
        """Until the ring has trained through a checkpoint, by when it has made its writes."""
        self.event_log.wait_for("step", len(self.event_log.events("step")) + 6)

    def recover(self, of_leader):
        """Kills a worker while a spare waits. Returns the writes, and the milliseconds until every
        survivor has completed a call."""
        self.add_worker()
        poll_until(lambda: self.status().get("spares") == 1, "a spare")
        self.settle()
        status = self.status()
        leader = status["leader"]["pod"]
        members = [slot["pod"] for slot in status["slots"]]
        victim = leader if of_leader else next(pod for pod in members[::-1] if pod != leader)
        resumed = len(self.event_log.events("ring_resumed"))
        writes, began = self.api.writes(), time.monotonic()
        self.workers.pop(victim).kill()
        self.api.delete_pod(victim)
        self.event_log.wait_for("ring_resumed", resumed + self.size - 1)
        milliseconds = 1000 * (time.monotonic() - began)
        self.settle()
        after = self.status()
        assert victim not in [slot["pod"] for slot in after["slots"]]
        assert after["recoveries"] > status.get("recoveries", 0)
        assert (after["leader"]["pod"] != leader) == of_leader
        return self.api.writes() - writes, milliseconds


def measure(api, credentials, size, rounds):
    """Median writes and milliseconds, by who was killed."""
    found = {}
    with watched(EventLog()) as event_log:
        ring = Ring(api, event_log, credentials, size)
        for victim in ("follower", "leader"):
            samples = [ring.recover(victim == "leader") for _ in range(rounds)]
            found[victim] = [statistics.median(column) for column in zip(*samples, strict=True)]
        assert not event_log.events("wrong_sum") and not event_log.events("rolled_back")
    return found


def run(options):
    with scratch() as directory, api_server(directory) as api:
        credentials, rounds = make_credentials(directory), 1 if options.quick else 3
        found = {size: measure(api, credentials, size, rounds) for size in SIZES}
    victims, first = ("follower", "leader"), SIZES[0]
    head = [f"A {victim} killed: {what}" for victim in victims for what in ("writes", "ms")]
    rows = [[size, *row["follower"], *row["leader"]] for size, row in found.items()]
    writes = {v: max(found[n][v][0] for n in SIZES[1:]) / found[first][v][0] for v in victims}
    times = {v: against_n_log_n({n: found[n][v][1] for n in SIZES}) for v in victims}
    return Section(
        [table(["Sidecars", *head], rows)],
        [
            Target(f"API writes in a recovery, over those of {first}", "at most", 1, writes),
            Target("Real sidecars: growth of time over n log n", "at most", 1, times),
        ],
    )
