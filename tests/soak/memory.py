"""Measures processes that outlive the faults, and judges whether they stay flat."""

import contextlib
import itertools
import os
import statistics
from collections import defaultdict
from pathlib import Path

from support import procfs

# How far the median of the last third of the samples may lie above that of the first third.
ALLOWED_GROWTH = {
    "heap KiB": 1024,
    "shared KiB": 2048,
    "descriptors": 4,
    "mappings": 8,
    "threads": 0,
}
FEWEST_SAMPLES = 6  # so that no median is a single sample, taken at a busy moment


def shared_kib(descriptors):
    """The pages of the memory files that it holds, whether it has touched them or not."""
    files = {}
    for descriptor in descriptors:
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(descriptor).startswith("/memfd:"):
                status = descriptor.stat()
                files[status.st_ino] = status.st_blocks // 2
    return sum(files.values())


def measure(pid):
    process = Path(f"/proc/{pid}")
    descriptors = list((process / "fd").iterdir())
    return {
        "heap KiB": procfs.private_kib(pid),
        "shared KiB": shared_kib(descriptors),
        "descriptors": len(descriptors),
        "mappings": len((process / "maps").read_text().splitlines()),
        "threads": len(os.listdir(process / "task")),
    }


class Gauge:
    def __init__(self):
        self._samples = defaultdict(list)  # by name

    def sample(self, name, pid):
        self._samples[name].append(measure(pid))

    def _ends(self, name, figure):
        values = [sample[figure] for sample in self._samples[name]]
        third = max(len(values) // 3, 1)
        return statistics.median_low(values[:third]), statistics.median_low(values[-third:])

    def table(self):
        rows = [["process", "faults", *ALLOWED_GROWTH]]
        for name, samples in sorted(self._samples.items()):
            changes = ["{} -> {}".format(*self._ends(name, figure)) for figure in ALLOWED_GROWTH]
            rows.append([name, str(len(samples)), *changes])
        return "\n".join("".join(cell.ljust(16) for cell in row).rstrip() for row in rows)

    def assert_flat(self):
        for name, figure in itertools.product(self._samples, ALLOWED_GROWTH):
            early, late = self._ends(name, figure)
            if len(self._samples[name]) >= FEWEST_SAMPLES:
                assert late - early <= ALLOWED_GROWTH[figure], f"{name}: {figure} {early} -> {late}"
