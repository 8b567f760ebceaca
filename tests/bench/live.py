"""Live state with a model of distilgpt2's size: a healthy step, a kill, and the least memory."""

import itertools
import statistics

from launch import HERE, PYTHON, agreed_result, reknit_job, run_peer, scratch
from report import Section, Target, table
from support import faults

FULL, TENTH = 768, 132  # widths, which give 82 and 8.0 million parameters
WARM = 2


def command(transport, width, steps):
    return [PYTHON, HERE / "live_trainer.py", transport, "cpu", width, steps]


def step_times(event_log):
    times = [event["at"] for event in event_log.events("step", rank=0)]
    return [1000 * (b - a) for a, b in itertools.pairwise(times)][WARM:]


def run_own(width, steps, kill_at=None, **flags):
    with scratch() as directory:
        if kill_at:
            faults.plan(directory, kill_at, "stepped", 1, "worker")
        trainer = ["env", f"FAULTS={directory}", *command("reknit", width, steps)]
        with reknit_job(2, trainer, **flags) as job:
            for _ in job.follow():
                pass
            job.finish()
    assert not job.events("rolled_back")
    assert len(job.events("state_borrowed")) == bool(kill_at)
    return job


def run_killed(width, **flags):
    """The lost worker stays away, or its start-up would compete with the recovery for cores."""
    job = run_own(width, WARM + 4, WARM + 1, spares=1, restart_delay="1h", **flags)
    return job, job.events("state_borrowed")[0]


def run(options):
    width, steps, rounds = (TENTH, 5, 1) if options.quick else (FULL, 12, 2)
    own, stock, encrypted = [], [], []
    for _ in range(rounds):
        job, peer = run_own(width, steps), run_peer(2, command("gloo", width, steps))
        assert agreed_result(job, 2)["model"] == agreed_result(peer, 2)["model"]
        own += step_times(job)
        stock += step_times(peer)
        encrypted += step_times(run_own(width, steps, encrypt="always"))
    usual = statistics.median(own)
    job, borrowed = run_killed(width)
    cost = max(step_times(job)) - usual
    bare = run_peer(2, [PYTHON, HERE / "bare_transfer.py", borrowed["bytes"]])
    bare_ms = bare.events("received")[0]["ms"]
    small, large = (run_killed(each, memory="64Mi") for each in (TENTH, width))
    scale = agreed_result(large[0], 2)["parameters"] / agreed_result(small[0], 2)["parameters"]
    transfers = [each[1]["transfer_ms"] for each in (small, large)]
    rows = [
        ["A step with Reknit, median and longest", usual, max(own)],
        ["The same, encrypted", statistics.median(encrypted), max(encrypted)],
        ["A step on Gloo, median and longest", statistics.median(stock), max(stock)],
        ["A kill, and the transfer within it", cost, borrowed["transfer_ms"]],
        ["That transfer, and its bytes over a bare socket", borrowed["transfer_ms"], bare_ms],
        ["The transfer with `memory` at 64Mi: a tenth of the model, and all", *transfers],
    ]
    figures = {
        "a step over Gloo's": (1, usual / statistics.median(stock)),
        "the same, encrypted": (1.1, statistics.median(encrypted) / statistics.median(stock)),
        "the transfer over a bare socket's": (1.25, borrowed["transfer_ms"] / bare_ms),
        "the longest step over the median": (1.5, max(own) / usual),
        "steps that a kill costs beyond the transfer": (
            1.5,
            (cost - borrowed["transfer_ms"]) / usual,
        ),
        "growth of the transfer's time over that of the model": (
            1,
            transfers[1] / transfers[0] / scale,
        ),
    }
    return Section(
        [table(["", "ms", "ms"], rows)],
        [
            Target(f"Live state: {what}", "at most", bound, {"": figure})
            for what, (bound, figure) in figures.items()
        ],
    )
