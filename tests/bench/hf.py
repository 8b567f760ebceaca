"""A step of an unchanged Trainer script under Reknit, against the same command without it."""

import itertools
import statistics

from launch import (
    ENV,
    HERE,
    PYTHON,
    agreed_result,
    finish,
    ports,
    run_reknit,
    scratch,
    watched,
)
from report import Section, Target, table
from support.harness import EventLog

FULL, TENTH = 768, 132  # widths, which give 82 and 8.0 million parameters
WARM = 2
TORCHRUN = [PYTHON, "-m", "torch.distributed.run"]


def run_own(script):
    job = run_reknit(2, [*TORCHRUN, "--nnodes=2", *script])
    assert job.events("protection", mode="replay") and job.events("state_kept", mode="live")
    return job


def run_stock(script):
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={ports()}"]
    with watched(EventLog()) as event_log:
        finish(event_log, [event_log.spawn([*TORCHRUN, *flags, *script], ENV)])
    return event_log


def run(options):
    width, steps = (TENTH, 6) if options.quick else (FULL, 13)
    turns = [run_own, run_stock] + ([] if options.quick else [run_stock, run_own])
    times, models = {run_own: [], run_stock: []}, set()
    for turn in turns:
        with scratch() as folder:
            event_log = turn([HERE / "hf_trainer.py", folder, width, steps])
        models.add(agreed_result(event_log, 2)["model"])
        ends = event_log.events("trained", rank=0)[0]["ends"]
        times[turn] += [1000 * (b - a) for a, b in itertools.pairwise(ends)][WARM:]
    assert len(models) == 1, "two ranks must give Gloo's bits"
    own, stock = (statistics.median(each) for each in times.values())
    return Section(
        [table(["", "Reknit", "torchrun"], [["A step's median, in ms", own, stock]])],
        [Target("Trainer: a step over torchrun's", "at most", 1.05, {"": own / stock})],
    )
