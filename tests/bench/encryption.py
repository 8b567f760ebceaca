"""What the encryption of data links costs, on loopback and on shaped links."""

import collections

import shaped
from allreduce import ROUNDS, TRANSPORTS, microseconds
from launch import run_reknit
from namespaces import shaped_hosts
from report import Section, Target, size_name, table

RANKS, SIZES = 2, (8, 64 << 10, 1 << 20, 16 << 20)
SETTINGS = ("never", "always")


def run(options):
    rounds, seconds, batches = (1, 0.005, 1) if options.quick else (ROUNDS, 0.03, 3)
    command = TRANSPORTS["c"][2]
    loopback, links = collections.defaultdict(list), collections.defaultdict(list)
    with shaped_hosts(RANKS, shaped.BITS_A_SECOND) as hosts:
        for encrypt in SETTINGS * rounds:
            timed = [*command, seconds, batches, *SIZES]
            loopback[encrypt].append(run_reknit(RANKS, timed, encrypt=encrypt))
            timed = [*command, 0, batches, shaped.SIZE]
            links[encrypt].append(shaped.run_reknit(RANKS, timed, hosts, "--encrypt", encrypt))

    times = {how: [microseconds(loopback[how], size) for size in SIZES] for how in SETTINGS}
    shares = {how: shaped.share_of_limit(RANKS, links[how]) for how in SETTINGS}
    rows = [[f"`{how}`", *times[how], shares[how]] for how in SETTINGS]
    ratios = [encrypted / plain for plain, encrypted in list(zip(*rows, strict=True))[1:]]
    headings = [f"Loopback, {size_name(size)}, µs" for size in SIZES]
    return Section(
        [table(["`encrypt`", *headings, "1 Gbit/s, % of the limit"], [*rows, ["Ratio", *ratios]])],
        [Target("Encrypted links: % of the limit", "at least", 90, {"2 ranks": shares["always"]})],
    )
