"""The gap after a kill, and goodput under repeated kills, against torchrun and torchft."""

import contextlib
import itertools
import os
import signal
import statistics
import time
from dataclasses import dataclass

from launch import ENV, HERE, PYTHON, TOOLS, ports, reknit_job, scratch, watched
from plots import plot
from report import Section, Target, table
from support.harness import PATIENCE, EventLog, poll_until

RANKS, KILL_EVERY = 4, 15
TRAINER = [PYTHON, HERE / "recovery_trainer.py"]


def kill_trainer(event_log, rank):
    os.kill(event_log.events("joined", rank=rank)[-1]["pid"], signal.SIGKILL)


@contextlib.contextmanager
def under_reknit(spares):
    with reknit_job(RANKS, [*TRAINER, "reknit"], spares=spares) as job:

        def kill(rank):
            starts = len(job.events("worker_started"))
            job.kill_workers(int(job.status()["slots"][rank]["pod"].removeprefix("worker-")))
            job.wait_for("worker_started", starts + 1)

        job.wait_for("started", RANKS + spares)
        yield job, kill
        assert job.events("peer_lost") and not job.events("rolled_back")


@contextlib.contextmanager
def under_torchrun():
    """One agent, which restarts sooner than four. A spare agent would not help: every worker is
    started again anyway. It recovers only if the workers do not share the agent's store."""
    flags = [f"--nproc-per-node={RANKS}", "--max-restarts=99", "--monitor-interval=0.02"]
    flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{ports()}", "--no-python"]
    env = ENV | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with scratch("/dev/shm") as directory, watched(EventLog()) as event_log:
        command = [*TRAINER, "torchrun", directory / "checkpoint"]
        agent = event_log.spawn([PYTHON, "-m", "torch.distributed.run", *flags, *command], env)
        try:
            yield event_log, lambda rank: kill_trainer(event_log, rank)
        finally:
            agent.terminate()  # its workers are not in its process group
            agent.wait(PATIENCE)


@contextlib.contextmanager
def under_torchft():
    port = ports()
    env = ENV | {"PYTHONPATH": str(TOOLS / "torchft"), "RUST_LOG": "warn"}
    env["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{port}"
    with watched(EventLog()) as event_log:

        def start(replica):
            event_log.spawn([*TRAINER, "torchft", replica], env)

        def kill(replica):
            kill_trainer(event_log, replica)
            start(replica)

        event_log.spawn([*TRAINER, "lighthouse", port], env)
        for replica in range(RANKS + 1):
            start(replica)
        event_log.wait_for("joined", RANKS + 1)
        yield event_log, kill


@dataclass
class Run:
    steps: list  # (time, share of a whole batch), when each step was first made
    began: float
    kills: list
    ended: float

    def work(self, start, end):
        return sum(share for at, share in self.steps if start < at <= end)

    def rate(self):
        first, *_, last = (at for at, _ in self.steps if self.began < at <= self.kills[0])
        return self.work(first, last) / (last - first)

    def gaps(self):
        """The longest time between two steps, after each kill."""
        pairs = list(itertools.pairwise(at for at, _ in self.steps))
        return [
            max(later - earlier for earlier, later in pairs if start < later <= end)
            for start, end in itertools.pairwise([*self.kills, self.ended])
        ]

    def goodput(self):
        seconds = self.ended - self.kills[0]
        return 100 * self.work(self.kills[0], self.ended) / (self.rate() * seconds)

    def lost_in_gaps(self):
        return (
            100 * sum(gap - 1 / self.rate() for gap in self.gaps()) / (self.ended - self.kills[0])
        )

    def progress(self):
        """Seconds of undisturbed training that are done, by the time since the first kill."""
        rate, first = self.rate(), self.kills[0]
        times = [at for at, _ in self.steps if first - 2 < at <= self.ended]
        before = self.work(0, first)
        return {at - first: (self.work(0, at) - before) / rate for at in times}


def first_steps(event_log):
    firsts = {}
    for event in sorted(event_log.events("step"), key=lambda event: event["at"]):
        first = firsts.setdefault(event["step"], event)
        # torchrun may make a step again after a restart, with its sums in another order.
        comparable = event["restarts"] == first["restarts"]
        assert not comparable or event["model"] == first["model"], f"models differ at {event}"
    return [(event["at"], event["share"]) for event in firsts.values()]


def wait_for_steps(event_log, rank, life, count):
    """Seldom looks, so as to leave the cores to the trainers."""

    def has_stepped():
        time.sleep(0.1)
        lives = event_log.events("joined", rank=rank)
        return len(lives) > life and len(event_log.events("step", pid=lives[life]["pid"])) >= count

    poll_until(has_stepped, f"the steps of rank {rank}")


def measure(system, kills, period, calm_seconds):
    with system as (event_log, kill):
        event_log.wait_for("step")
        for joined in event_log.events("joined"):
            wait_for_steps(event_log, joined["rank"], 0, 15)
        began, times = time.monotonic(), []
        time.sleep(calm_seconds)
        for number in range(kills):
            rank = 1 + number % (RANKS - 1)
            lives = len(event_log.events("joined", rank=rank))
            times.append(time.monotonic())
            kill(rank)
            time.sleep(max(0, times[-1] + period - time.monotonic()))
            wait_for_steps(event_log, rank, lives, 5)
        run = Run(first_steps(event_log), began, times, time.monotonic())
    return run, event_log


def run(options):
    kills, period, calm = (1, 0, 2) if options.quick else (2, KILL_EVERY, 4)
    alone, _ = measure(under_reknit(0), kills, 0, 2)
    spared, job = measure(under_reknit(1), kills, period, calm)
    torchrun, _ = measure(under_torchrun(), kills, period, calm)
    torchft, _ = measure(under_torchft(), kills, period, calm)
    runs = {"Reknit, a spare": spared, "torchrun": torchrun, "torchft, a spare": torchft}

    def gap(run):
        return statistics.median(run.gaps())

    head = ["", "Gap, s", "Steps a second, undisturbed", "Goodput, %"]
    rows = [["Reknit, no spare", gap(alone), "", "", "", ""]]
    for name, run in runs.items():
        rest = 100 - run.goodput() - run.lost_in_gaps()
        rows.append([name, gap(run), run.rate(), run.goodput(), run.lost_in_gaps(), rest])
    start_up = statistics.median(event["cpu_seconds"] for event in job.events("started"))
    cores = len(os.sched_getaffinity(0))
    lines = {name: run.progress() for name, run in runs.items()}
    labels = "Seconds since the first kill", "Seconds' worth of steps"
    blocks = [
        table([*head, "Lost in gaps, %", "Lost between them, %"], rows),
        f"Each new spare of Reknit's takes {start_up:.1f} s of a core to start Python and PyTorch, "
        f"which is {100 * start_up / cores / KILL_EVERY:.0f}% of this machine between two kills.",
        plot(options.output, "goodput", "Progress under kills", {"": lines}, *labels),
    ]
    leads = {
        name.partition(",")[0]: spared.goodput() / run.goodput()
        for name, run in runs.items()
        if run is not spared
    }
    targets = [
        Target("Gap over torchrun's, no spare", "at most", 0.5, {"": gap(alone) / gap(torchrun)}),
        Target("Gap over torchrun's, a spare", "at most", 0.05, {"": gap(spared) / gap(torchrun)}),
        Target("Goodput over the peers'", "over", 1, leads),
        Target("Goodput, %", "at least", 90, {"": spared.goodput()}),
    ]
    return Section(blocks, targets)
