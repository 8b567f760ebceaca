"""`make bench-pauses`: how long a hand-over and a kill keep a surviving rank from its next step."""

import argparse
import itertools
import os
import signal
import statistics
import sys
import tempfile
from pathlib import Path

from report import Section, table
from support.harness import Job, poll_until

WORKERS, STATE_BYTES = 4, 16 << 20
TRAINER = Path(__file__).with_name("pause_trainer.py")


def gaps_ms(steps):
    return [1000 * (later["at"] - earlier["at"]) for earlier, later in itertools.pairwise(steps)]


def settle(job, spares):
    """Until every spare waits in init, and the ring has trained through a checkpoint since."""
    poll_until(lambda: job.roster().get("spares", 0) >= spares, "the spares")
    job.wait_for("step", len(job.events("step", checkpoints=True)) + 2, checkpoints=True)
    job.wait_for("step", len(job.events("step")) + 20)


def disturb(job, fault):
    """Returns the pause that rank 0's sidecar logged, and the longest gap between its steps."""
    pods = [slot["pod"] for slot in job.status()["slots"]]
    victim = next(pod for pod in pods[1:] if pod != job.status()["leader"])
    group = job.group(int(victim.removeprefix("worker-")))
    first_step = len(job.events("step")) - 1
    resumptions = len(job.events("ring_resumed", pod=pods[0]))
    hand_overs = len(job.events("handed_over"))
    if fault == "notice":
        os.kill(group, signal.SIGTERM)
    else:
        os.killpg(group, signal.SIGKILL)
    resumed = job.wait_for("ring_resumed", resumptions + 1, pod=pods[0])
    job.wait_for("step", len(job.events("step")) + 2)
    assert (len(job.events("handed_over")) > hand_overs) == (fault == "notice")
    return resumed["pause_ms"], max(gaps_ms(job.events("step")[first_step:]))


def measure(fault, spares, rounds):
    with tempfile.TemporaryDirectory() as directory:
        stop = Path(directory) / "stop"
        command = [sys.executable, TRAINER, STATE_BYTES, stop]
        # A worker that starts at once would take the cores from the pause that is being measured.
        delay = "1s" if spares else "0s"
        job = Job(Path(directory) / "run", WORKERS, command, spares=spares, restart_delay=delay)
        try:
            job.wait_for("step")
            samples = []
            for _ in range(rounds):
                settle(job, spares)
                samples.append(disturb(job, fault))
            stop.touch()
            job.finish()
        finally:
            job.close()
    steps = job.events("step")
    plain = [gap for step, gap in zip(steps, gaps_ms(steps), strict=False) if step["checkpoints"]]
    return samples, statistics.median(plain)


def spread(values):
    return f"{statistics.median(values):.0f} ({min(values):.0f} to {max(values):.0f})"


def section(rounds):
    cases = {
        "Kill, no spare": measure("kill", 0, rounds),
        "Kill, a spare waiting": measure("kill", 1, rounds),
        "Hand-over": measure("notice", 1, rounds),
    }
    slowest = statistics.median(gap for _, gap in cases["Kill, no spare"][0])
    head = ["Fault", "`pause_ms`", "Longest gap between rank 0's steps, ms", "Ratio to the first"]
    rows = []
    for name, (samples, _) in cases.items():
        pauses, gaps = zip(*samples, strict=True)
        rows.append([name, spread(pauses), spread(gaps), statistics.median(gaps) / slowest])
    plain = f"A step with a checkpoint and no fault takes {cases['Hand-over'][1]:.0f} ms."
    return Section([table(head, rows), f"Strikes of each fault: {rounds}. {plain}"])


def run(options):
    return section(1 if options.quick else 3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    print(section(parser.parse_args().rounds).text())
