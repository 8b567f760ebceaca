"""A DDP step of a small model, against stock DDP on Gloo with no checkpoints."""

import contextlib
import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor

from launch import HERE, PYTHON, agreed_result, run_peer, run_reknit, scratch
from report import Section, Target, spread, table

WIDTH = 1024  # 16 MiB of gradients
TURNS, STEPS = 9, 11  # the first turn warms up

# Each has how it is run, and the trainer's transport.
SYSTEMS = {
    "Gloo": (run_peer, "gloo"),
    "Reknit": (functools.partial(run_reknit, encrypt="never"), "reknit"),
    "Reknit, encrypted": (functools.partial(run_reknit, encrypt="always"), "reknit"),
}


def run_in_turns(ranks, plan):
    """All jobs at once, so that they alternate faster than the machine changes its speed."""
    with scratch() as directory, contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        pipes = [directory / str(place) for place in range(len(SYSTEMS))]
        for pipe in pipes:
            for rank in range(ranks):
                os.mkfifo(f"{pipe}.{rank}")
                # A pipe keeps its bytes only while it is open.
                stream = stack.enter_context(open(f"{pipe}.{rank}", "r+b", buffering=0))
                if pipe == pipes[0]:
                    stream.write(b".")
        trainer = [PYTHON, HERE / "ddp_trainer.py"]
        jobs = [
            pool.submit(run, ranks, [*trainer, transport, *plan, own, following])
            for (run, transport), own, following in zip(
                SYSTEMS.values(), pipes, [*pipes[1:], pipes[0]], strict=True
            )
        ]
        return dict(zip(SYSTEMS, (job.result() for job in jobs), strict=True))


def measure(ranks, quick):
    """Milliseconds a step in each turn, by system."""
    event_logs = run_in_turns(ranks, [WIDTH, *((2, 4) if quick else (TURNS, STEPS))])
    stock = agreed_result(event_logs["Gloo"], ranks)
    for event_log in event_logs.values():
        own = agreed_result(event_log, ranks)
        assert math.isclose(own["loss"], stock["loss"], rel_tol=1e-3), "the losses differ"
        assert ranks > 2 or own["model"] == stock["model"], "two ranks must give Gloo's bits"
    return {
        name: [1000 * turn["seconds"] for turn in event_log.events("turn", rank=0)[1:]]
        for name, event_log in event_logs.items()
    }


def run(options):
    found = {f"{ranks} ranks": measure(ranks, options.quick) for ranks in options.ranks or (2, 4)}

    def ratios(name):
        return {case: sum(times[name]) / sum(times["Gloo"]) for case, times in found.items()}

    rows = [[case, *map(spread, times.values())] for case, times in found.items()]
    return Section(
        [table(["ms a step", *SYSTEMS], rows)],
        [
            Target("DDP: time over Gloo's", "at most", 1, ratios("Reknit")),
            Target("The same, encrypted", "at most", 1.1, ratios("Reknit, encrypted")),
        ],
    )
