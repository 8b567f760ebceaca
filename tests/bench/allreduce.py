"""Allreduce over loopback: Reknit against its peers, and against a bare ring."""

import collections
import statistics

from launch import HERE, PROGRAMS, PYTHON, run_mpi, run_peer, run_reknit
from plots import plot
from report import Section, Target, size_name, table

SMALL, MIDDLE, LARGE = (8, 64 << 10), 1 << 20, (16 << 20, 64 << 20)
ROUNDS = 3  # of all transports in turn, as the machine changes speed from minute to minute
TRAINER = [PYTHON, HERE / "allreduce_trainer.py"]
MPI_RING = {"coll_tuned_use_dynamic_rules": 1, "coll_tuned_allreduce_algorithm": 5}

# Each has its name in the tables, how it is run, and its command.
TRANSPORTS = {
    "reknit": ("Reknit, Python", run_reknit, [*TRAINER, "reknit"]),
    "shared": ("Reknit, Python, shared", run_reknit, [*TRAINER, "shared"]),
    "c": ("Reknit, C", run_reknit, [PROGRAMS / "over_reknit"]),
    "gloo": ("Gloo", run_peer, [*TRAINER, "gloo"]),
    "xgboost": ("XGBoost", run_peer, [*TRAINER, "xgboost"]),
    "mpi": ("Open MPI", run_mpi, [PROGRAMS / "over_mpi"]),
    "mpi-ring": ("Open MPI", lambda *job: run_mpi(*job, **MPI_RING), [PROGRAMS / "over_mpi"]),
    "tcp": ("Bare TCP ring", run_peer, [PROGRAMS / "over_tcp"]),
}


def microseconds(event_logs, size):
    timed = [event for event_log in event_logs for event in event_log.events("timed", bytes=size)]
    return 1e6 * statistics.median(event["seconds"] for event in timed)


def measure(ranks, sizes, options):
    """Microseconds by name and size. Where two ways share a name, the faster counts."""
    rounds, seconds, batches = (1, 0.005, 1) if options.quick else (ROUNDS, 0.03, 3)
    event_logs = collections.defaultdict(list)
    for _ in range(rounds):
        for key in options.transports or TRANSPORTS:
            _, run, command = TRANSPORTS[key]
            event_logs[key].append(run(ranks, [*command, seconds, batches, *sizes]))
    times = collections.defaultdict(dict)
    for key, runs in event_logs.items():
        best = times[TRANSPORTS[key][0]]
        for size in sizes:
            best[size] = min(microseconds(runs, size), best.get(size, float("inf")))
    return times


def judge(times):
    def ratios(over, under, sizes, counts=tuple(times)):
        """The time of the fastest of `over`, divided by that of `under`."""
        return {
            f"{n} ranks, {size_name(size)}": min(times[n][TRANSPORTS[key][0]][size] for key in over)
            / times[n][TRANSPORTS[under][0]][size]
            for n in counts
            for size in sizes
        }

    gloo, peers = ["gloo"], ["gloo", "xgboost", "mpi"]
    over_gloo, over_bare = (ratios([peer], "reknit", [MIDDLE]) for peer in ("gloo", "tcp"))
    middle = {case: max(over_gloo[case] / 4, over_bare[case]) for case in over_gloo}
    rows = [
        ("Small calls: speed over Gloo's", "at least", 4, ratios(gloo, "reknit", SMALL)),
        ("1 MiB: speed over 4 times Gloo's, or the bare ring's if less", "at least", 1, middle),
        ("From C: latency over Open MPI's", "at most", 3, ratios(["c"], "mpi", [8])),
        ("Large calls: speed over Gloo's", "at least", 1.5, ratios(gloo, "reknit", LARGE, [2])),
        ("The same on 4 ranks", "at least", 1.1, ratios(gloo, "reknit", LARGE, [4])),
        ("Shared: speed over the best peer's", "over", 1, ratios(peers, "shared", LARGE)),
        ("Shared: time over the bare ring's", "at most", 1.25, ratios(["shared"], "tcp", LARGE)),
    ]
    return [Target(*row) for row in rows]


def run(options):
    sizes = options.sizes or (*SMALL, MIDDLE, *LARGE)
    times = {ranks: measure(ranks, sizes, options) for ranks in options.ranks or (2, 4)}
    blocks = [
        table(
            [f"{ranks} ranks, µs a call", *map(size_name, sizes)],
            [[name, *row.values()] for name, row in rows.items()],
        )
        for ranks, rows in times.items()
    ]
    if options.narrowed:
        return Section(blocks)
    bare = TRANSPORTS["tcp"][0]
    panels = {
        f"{ranks} ranks": {
            name: {place: row[size] / rows[bare][size] for place, size in enumerate(sizes)}
            for name, row in rows.items()
        }
        for ranks, rows in times.items()
    }
    names = dict(enumerate(map(size_name, sizes)))
    label = "Time over the bare ring's"
    blocks.append(plot(options.output, "allreduce", label, panels, "", label, "y", names))
    return Section(blocks, judge(times))
