"""Allreduce over links that are slower than the processors."""

import uuid

from allreduce import TRANSPORTS, microseconds
from by_hand import Worker, make_credentials
from launch import check_undisturbed, run_peer, scratch, watched
from namespaces import shaped_hosts
from report import Section, Target, table
from support.harness import PATIENCE, EventLog

BITS_A_SECOND, SIZE = 10**9, 16 << 20


def run_reknit(ranks, command, hosts, *more_flags):
    with scratch() as directory, watched(EventLog()) as event_log:
        (directory / "roster").mkdir()
        flags = ["--workers", ranks, "--roster-dir", directory / "roster", *more_flags]
        flags += ["--credentials", make_credentials(directory)]
        workers = []
        for number, host in enumerate(hosts):
            pod, uid = directory / f"worker-{number}", str(uuid.uuid4())
            workers.append(Worker(event_log, pod, uid, flags, command, host.address, host.wrapper))
        assert all(worker.trainer.wait(PATIENCE) == 0 for worker in workers), "a trainer failed"
        check_undisturbed(event_log)
    return event_log


def share_of_limit(ranks, event_logs):
    """A percentage of the limit, at which each rank sends 2 (n - 1) / n of the array."""
    least_microseconds = 1e6 * 2 * (ranks - 1) / ranks * 8 * SIZE / BITS_A_SECOND
    share = 100 * least_microseconds / microseconds(event_logs, SIZE)
    assert share < 102, "the links were not shaped"
    return share


def measure(ranks, batches):
    shares = {}
    with shaped_hosts(ranks, BITS_A_SECOND) as hosts:
        for key, runner in (("reknit", run_reknit), ("gloo", run_peer), ("tcp", run_peer)):
            name, _, command = TRANSPORTS[key]
            event_log = runner(ranks, [*command, 0, batches, SIZE], hosts)
            shares[name] = share_of_limit(ranks, [event_log])
    return shares


def run(options):
    batches = 1 if options.quick else 3
    shares = {f"{ranks} ranks": measure(ranks, batches) for ranks in options.ranks or (2, 4)}
    names = next(iter(shares.values()))
    rows = [[name, *(column[name] for column in shares.values())] for name in names]
    own = {case: column[TRANSPORTS["reknit"][0]] for case, column in shares.items()}
    return Section(
        [table(["% of the limit", *shares], rows)],
        [Target("Shaped links: % of the ring's limit", "at least", 90, own)],
    )
