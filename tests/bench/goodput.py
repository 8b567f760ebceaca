"""Goodput on distilgpt2 at one fault a minute, against torchft and torchrun."""

import contextlib
import math
import random
import statistics
import time
from dataclasses import dataclass, field

from goodput_systems import RANKS, Reknit, Stock, Torchft, Torchrun
from launch import TOOLS
from plots import bars
from report import Section, Target, spread, table

PERIOD = 60  # seconds from one fault to the next
CALM_STEPS, FAULT_STEPS = 2, 3  # in a turn
NAMES = {
    (Reknit, "loop", "kill"): "Reknit",
    (Reknit, "loop", "notice"): "Reknit, notices",
    (Reknit, "Trainer", "kill"): "Reknit, Trainer",
    (Torchft, "loop", "kill"): "torchft",
    (Torchrun, "loop", "kill"): "torchrun",
}


@dataclass
class Samples:
    """One of each for every fault, in seconds."""

    stock_steps: list = field(default_factory=list)
    own_steps: list = field(default_factory=list)
    losses: list = field(default_factory=list)

    def speed(self):
        return sum(self.stock_steps) / sum(self.own_steps)

    def goodput(self):
        return 100 * self.speed() * (1 - statistics.mean(self.losses) / PERIOD)

    def margin(self):
        """Two standard errors."""
        each = zip(self.stock_steps, self.own_steps, self.losses, strict=True)
        goodputs = [100 * stock / own * (1 - loss / PERIOD) for stock, own, loss in each]
        return 2 * statistics.stdev(goodputs) / math.sqrt(len(goodputs))

    def cells(self):
        spreads = map(spread, (self.own_steps, self.stock_steps, self.losses))
        return [*spreads, f"{self.goodput():.1f} ± {self.margin():.1f}"]


def calm_turn(system, steps):
    """Returns the seconds for each step."""
    began = system.allow(steps, delay=0.06)
    ended = max(event["at"] for event in system.wait_for_steps())
    system.rest()
    return (ended - began) / steps


def fault_turn(system, fault, rank, after, steps):
    """Returns its seconds and its whole batches. It lasts until the replacement has made a step
    that is no part of its recovery, so that what a new process is slow at counts too."""
    first, victim = system.turn["until"], system.wait_for_steps()[rank]
    began = system.allow(steps, delay=0.06)
    time.sleep(began + after - time.monotonic())
    getattr(system, fault)(victim)
    while True:
        reached = system.wait_for_steps()
        pid = reached[rank]["pid"]
        if pid != victim["pid"] and len(system.log.events("reached", pid=pid)) > 2:
            break
        system.allow(steps if isinstance(system, Torchrun) else 1)
    system.rest()
    made = range(first + 1, system.turn["until"] + 1)
    batches = sum(system.log.events("reached", step=step)[0]["share"] for step in made)
    return max(event["at"] for event in reached) - began, batches


def best_interval(torchrun, stock):
    """In steps, by Young's formula, from what two checkpoints cost."""
    own, usual = (sum(calm_turn(each, 3) for _ in range(2)) / 2 for each in (torchrun, stock))
    cost = max(3 * (own - usual), 0)
    return max(FAULT_STEPS, round(math.sqrt(2 * cost * PERIOD) / usual))


def warm_up(system):
    """DDP lays its buckets out again in its second step."""
    system.wait_for_steps()
    system.rest()
    calm_turn(system, 3)


def check_models(system, stock):
    """torchft trains on other samples, so its replicas are only compared with one another."""
    models, jobs = {}, [system] if isinstance(system, Torchft) else [system, stock]
    for event in (event for job in jobs for event in job.log.events("reached")):
        assert models.setdefault(event["step"], event["model"]) == event["model"], event


def measure(system, stock, points, results, intervals):
    """A fault of each of the system's kinds at each point, a share of a step or of an interval."""
    faults = [key[2] for key in NAMES if key[:2] == (type(system), system.script)]
    warm_up(system)
    calm_steps, fault_steps, period = CALM_STEPS, FAULT_STEPS, 1
    if isinstance(system, Torchrun):
        intervals.append(best_interval(system, stock))
        calm_steps = fault_steps = period = intervals[-1]
    for count, point in enumerate(points):
        usual, own = calm_turn(stock, CALM_STEPS), calm_turn(system, calm_steps)
        for fault in faults:
            after = point * period * own
            seconds, batches = fault_turn(system, fault, count % RANKS, after, fault_steps)
            samples = results[NAMES[type(system), system.script, fault]]
            samples.stock_steps.append(usual)
            samples.own_steps.append(own)
            samples.losses.append(seconds - batches * own)
    system.check(faults * len(points))
    check_models(system, stock)


def run(options):
    (model,) = (TOOLS / "models/models--distilbert--distilgpt2/snapshots").iterdir()
    rounds, each = (1, 2) if options.quick else (2, 5)
    results, intervals, start_ups = {name: Samples() for name in NAMES.values()}, [], []
    # One point in each equal part of the step, so that all systems meet the same mix.
    points = [(part + random.random()) / (rounds * each) for part in range(rounds * each)]
    for script, kinds in (("loop", [Reknit, Torchft, Torchrun]), ("Trainer", [Reknit])):
        with contextlib.ExitStack() as outer:
            warm_up(stock := Stock(outer, model, script))
            for turn in range(rounds):
                for kind in reversed(kinds) if turn % 2 else kinds:
                    with contextlib.ExitStack() as stack:
                        system = kind(stack, model, script)
                        measure(system, stock, points[turn::rounds], results, intervals)
                    if kind is Reknit:
                        start_ups += [e["cpu_seconds"] for e in system.log.events("started")]

    head = ["", "A step, s", "Stock DDP's, s", "Lost to a fault, s", "Goodput, %"]
    rows = [[name, *samples.cells()] for name, samples in results.items()]
    goodputs = {name: samples.goodput() for name, samples in results.items()}
    losses = {name: samples.losses for name, samples in results.items()}
    panels = {
        "Goodput at one fault a minute, %": {name: [each] for name, each in goodputs.items()},
        "Seconds lost to a fault": losses,
    }
    blocks = [
        table(head, rows),
        f"Each row has {rounds * each} faults. torchrun's best interval came to "
        f"{' and '.join(map(str, intervals))} steps. A new spare of Reknit's took "
        f"{statistics.median(start_ups):.1f} s of a core to start, which is not counted.",
        bars(options.output, "goodput", "Goodput, and the time lost to a fault", panels),
    ]
    kills = {"own loop": goodputs["Reknit"], "Trainer": goodputs["Reknit, Trainer"]}
    notices = goodputs["Reknit, notices"]
    least = goodputs["Reknit"] - results["Reknit"].margin()  # a lead within the noise is none
    leads = {p: least / (goodputs[p] + results[p].margin()) for p in ("torchft", "torchrun")}
    targets = [
        Target("Goodput at one kill a minute, %", "at least", 97, kills),
        Target("Goodput over the peers', beyond both margins", "over", 1, leads),
        Target("Goodput at one notice a minute, %", "at least", 99, {"": notices}),
    ]
    return Section(blocks, targets)
