"""A plugin that writes each result at once, as pytest tells of failures only at its end."""

import os
from pathlib import Path


def record(lines):
    with Path(os.environ["REKNIT_TEST_LOGS"], "results.txt").open("a") as results:
        results.write("\n".join(lines) + "\n")


def pytest_runtest_logreport(report):
    in_worker = "PYTEST_XDIST_WORKER" in os.environ
    if not in_worker and (report.when == "call" or not report.passed):
        lines = [f"{report.outcome} in {report.duration:.0f} s: {report.nodeid}"]
        lines += [f"    {name}: {value}" for name, value in report.user_properties]
        record(lines + (report.longreprtext.splitlines() if report.failed else []))
