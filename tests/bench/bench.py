"""`make bench`: runs Reknit and its peers in turn, and rewrites docs/internals/benchmarks.md."""

import argparse
import importlib
import os
import re
import sys
import time
import traceback
from pathlib import Path

from allreduce import TRANSPORTS
from report import replace_section
from support.harness import BUILD, ROOT

PARTS = ["allreduce", "shaped", "encryption", "ddp", "live", "hf", "boosting", "goodput"]
PARTS += ["restart", "pauses", "idle", "growth", "cluster", "simulator"]
PAGE = "benchmarks.md"


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--quick", action="store_true", help="only show that the parts work")
    parser.add_argument("--ranks", type=int, action="append", help="only this many ranks")
    parser.add_argument("--size", dest="sizes", type=int, action="append", help="only these bytes")
    parser.add_argument("--transport", dest="transports", choices=TRANSPORTS, action="append")
    options = parser.parse_args()
    options.parts = " ".join(options.parts).replace(",", " ").split() or PARTS
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]}; choose from {', '.join(PARTS)}")
    if any(ranks < 2 for ranks in options.ranks or ()):
        parser.error("--ranks must be at least 2")
    if any(size < 4 or size % 4 for size in options.sizes or ()):
        parser.error("--size must be a multiple of 4, the bytes in a float32")
    options.narrowed = bool(options.ranks or options.sizes or options.transports)
    options.records = not (options.quick or options.narrowed)
    options.output = ROOT / "docs/internals" if options.records else BUILD / "bench"
    return options


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"Measured on {cores} cores ({model[1] if model else os.uname().machine})."


def run_part(part, options):
    began = time.monotonic()
    print(f"\n## {part}\n", flush=True)
    section = importlib.import_module(part).run(options)
    print(f"{section.text()}\n\nThat took {time.monotonic() - began:.0f} s.", flush=True)
    if options.records:
        page = options.output / PAGE
        page.write_text(replace_section(page.read_text(), part, f"{section.text()}\n\n{machine()}"))
    return section.targets


def main():
    """A missed target is no failure. A part that goes wrong is one, but stops no other part."""
    options, targets, failed = parse(), [], []
    for part in options.parts:
        try:
            targets += run_part(part, options)
        except Exception:
            traceback.print_exc()
            failed.append(part)
    missed = [target.what for target in targets if target.misses()]
    print(f"\n{len(targets) - len(missed)} of {len(targets)} targets met.")
    for what in missed:
        print(f"Missed: {what}")
    if options.quick:
        print("The figures of a quick run mean little, and were not recorded.")
    if failed:
        sys.exit(f"These parts failed, and their sections are unchanged: {', '.join(failed)}")


if __name__ == "__main__":
    main()
