"""Recoveries of up to 10,000 members, on the simulator's clock."""

import json
import subprocess

from launch import PROGRAMS
from report import Section, Target, against_n_log_n, table

VICTIMS = ("follower", "leader")
MOST_WORKERS = 1024  # that the product allows
COLUMNS = {
    "writes": "Roster writes",
    "reads": "Roster reads",
    "messages": "Messages",
    "kibibytes": "KiB sent",
    "simulated_ms": "Simulated ms",
    "busiest_ms": "Busiest member's CPU, ms",
}


def measure(size, victim):
    program = "swarm" if size <= MOST_WORKERS else "wide_swarm"
    found = json.loads(subprocess.check_output([PROGRAMS / program, str(size), victim]))
    found["kibibytes"] = found["bytes"] // 1024
    # The simulated clock stands still while a member computes.
    found["time"] = found["simulated_ms"] + found["busiest_ms"]
    return found


def run(options):
    sizes = (16, 64, 256) if options.quick else (16, 64, 256, 1024, 10_000)
    found = {victim: {size: measure(size, victim) for size in sizes} for victim in VICTIMS}
    rows = [
        [victim, size, *(costs[key] for key in COLUMNS)]
        for victim, by_size in found.items()
        for size, costs in by_size.items()
    ]

    def growth(key):
        return {v: against_n_log_n({n: found[v][n][key] for n in sizes}) for v in VICTIMS}

    writes = {
        v: max(found[v][n]["writes"] for n in sizes[1:]) / found[v][sizes[0]]["writes"]
        for v in VICTIMS
    }
    return Section(
        [table(["Killed", "Members", *COLUMNS.values()], rows)],
        [
            Target(f"Roster writes in a recovery, over those of {sizes[0]}", "at most", 1, writes),
            Target("Simulator: growth of messages over n log n", "at most", 1, growth("messages")),
            Target("Simulator: growth of bytes over n log n", "at most", 1, growth("bytes")),
            Target("Simulator: growth of time over n log n", "at most", 1, growth("time")),
        ],
    )
