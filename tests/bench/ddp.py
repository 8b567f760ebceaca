"""A DDP step of a small model, against stock DDP on Gloo with no checkpoints."""

import math
import statistics

from launch import HERE, PYTHON, agreed_result, run_peer, run_reknit
from report import Section, Target, table

WIDTH = 1024  # 16 MiB of gradients
ROUNDS = 2


def run_both(ranks, quick):
    plan = [WIDTH, *((3, 10) if quick else (20, 130))]
    trainer = [PYTHON, HERE / "ddp_trainer.py"]
    own = agreed_result(run_reknit(ranks, [*trainer, "reknit", *plan]), ranks)
    stock = agreed_result(run_peer(ranks, [*trainer, "gloo", *plan]), ranks)
    assert math.isclose(own["loss"], stock["loss"], rel_tol=1e-3), "the losses differ"
    assert ranks > 2 or own["model"] == stock["model"], "two ranks must give Gloo's bits"
    return 1000 * own["seconds"], 1000 * stock["seconds"]


def measure(ranks, quick):
    runs = [run_both(ranks, quick) for _ in range(1 if quick else ROUNDS)]
    own, stock = zip(*runs, strict=True)
    return statistics.mean(own), statistics.mean(stock)


def run(options):
    found = {f"{ranks} ranks": measure(ranks, options.quick) for ranks in options.ranks or (2, 4)}
    head = ["", "Reknit, ms a step", "Gloo, ms a step"]
    ratios = {case: own / stock for case, (own, stock) in found.items()}
    return Section(
        [table(head, [[case, *row] for case, row in found.items()])],
        [Target("DDP: time over Gloo's", "at most", 1, ratios)],
    )
