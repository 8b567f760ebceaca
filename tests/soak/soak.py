"""Strikes one job with random faults, and compares its end with an undisturbed run's."""

import argparse
import contextlib
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from faults import Faults
from memory import FEWEST_SAMPLES, Gauge
from ring import Ring
from support import procfs
from support.checkpoint_dir import may_hang
from support.harness import BUILD, TRAINERS_DIR, Job, reknit
from support.network import OWN_NETWORK

WORKERS = 4
SETTINGS = {
    "memory": "64Mi",
    "heartbeat_timeout": "1s",
    "stall_timeout": "3s",
    "restart_delay": "100ms",
    "checkpoint_every": "1s",
}

WEIGHTS = {
    "trainer_kill": 14,
    "worker_kill": 10,
    "leader_kill": 10,
    "spare_kill": 3,
    "several_kills": 8,
    "kill_in_recovery": 10,
    "crash_in_recovery": 6,
    "newcomer_kill": 6,
    "silence": 2,
    "silence_then_waking": 2,
    "trainer_hang": 2,
    "links_reset": 3,
    "blackout": 1,
    "slow_disk": 3,
    "hung_disk": 1,
    "notice_with_spare": 10,
    "notice_without_spare": 6,
    "notice_then_kill": 10,
    "full_journal": 4,
    "all_killed": 8,
    "all_noticed": 5,
}
HIT_EVERYONE = {"all_killed", "all_noticed"}
NEED_A_SPARE = {"spare_kill", "newcomer_kill", "notice_with_spare"}
MAY_ROLL_BACK = {"several_kills", "full_journal", *HIT_EVERYONE}
MOST_TRIES = 30


class Soak:
    def __init__(self, directory, seed, elastic, live, processes, kinds):
        self.directory = directory
        self.processes = processes
        self.spares = 0 if elastic else 1
        self.kinds = [kind for kind in kinds if self.spares or kind not in NEED_A_SPARE]
        self.trainer = [BUILD / "tests" / "soak_trainer"]
        if live:  # its journal never holds more than one step
            self.kinds = [kind for kind in self.kinds if kind != "full_journal"]
            self.trainer = ["env", "SOAK_LIVE=1", *self.trainer]
        if elastic:
            self.trainer = [sys.executable, TRAINERS_DIR / "python/soak_elastic_trainer.py"]
        flags = {**SETTINGS, "spares": self.spares, "min_workers": 2 if elastic else WORKERS}
        flags["processes"] = processes
        flags["wrapper"] = OWN_NETWORK
        flags["checkpoint_dir"] = directory / "checkpoints"
        flags["env"] = may_hang(flags["checkpoint_dir"], "fsync", file=".rk")
        self.job = Job(directory / "run", WORKERS, [*self.trainer, directory], **flags)
        self.ring = Ring(self.job, self.spares, processes)
        self.chance = random.Random(seed)
        self.faults = Faults(self.ring, directory, random.Random(f"victims {seed}"))
        self.counts, self.seconds, self.outcomes = Counter(), Counter(), Counter()
        self.diary = []

    def strike(self, kind):
        """Returns the kind that the fault proved to be."""
        ring, began = self.ring, time.monotonic()
        time.sleep(self.chance.random() * 0.02)
        ring.begin()
        self.diary.append(f"fault {len(self.diary) + 1}: {kind}, from line {len(self.job.lines)}")
        proved = getattr(self.faults, kind)() or kind
        ring.settle()
        # On a busy machine, a worker that no fault hit can be evicted as silent.
        if ring.seen("rolled_back") and not ring.seen("evicted"):
            assert kind in MAY_ROLL_BACK, "the job rolled back where a replay would have done"
        for name in ("handed_over", "ring_shrunk", "ring_grew", "rolled_back"):
            self.outcomes[name] += bool(ring.seen(name))
        self.counts[proved] += 1
        self.seconds[proved] += time.monotonic() - began
        if len(self.diary) % 100 == 0:
            print(f"  {len(self.diary)} faults, {len(ring.hashes)} rounds", flush=True)
        return proved

    def strike_at_random(self, kinds):
        self.strike(*self.chance.choices(kinds, [WEIGHTS[kind] for kind in kinds]))

    def strike_each_kind(self):
        for kind in self.chance.sample(self.kinds, len(self.kinds)):
            tries = (self.strike(kind) for _ in range(MOST_TRIES))
            assert kind in tries, f"{kind} never struck as intended"

    def spare_the_elders(self, count):
        """Two sidecars are not hit, though their trainers are. One soon leads, and stays leader."""
        self.faults.elders = elders = set(self.ring.members[-2:])
        sidecars = {worker: self.ring.groups[worker] for worker in elders}
        launcher, gauge = procfs.parent(self.ring.trainers[min(elders)][0]), Gauge()
        kinds = [kind for kind in self.kinds if kind not in HIT_EVERYONE] or ["trainer_kill"]
        if "full_journal" in kinds:
            self.strike("full_journal")  # which takes all the shared memory that there will be
        have_led = set()  # their heaps keep the room that a leader's links took
        for _ in range(count):
            self.strike_at_random(kinds)
            have_led.add(self.ring.leader)
            for worker, pid in sidecars.items():
                role = "leader" if worker in have_led else "follower"
                gauge.sample(f"{role} {worker}", pid)
            gauge.sample("reknit-exec", launcher)
            gauge.sample("reknit run", self.job.process.pid)
        self.faults.elders = set()
        return gauge

    def run(self, count):
        self.ring.settle()
        if MAY_ROLL_BACK & set(self.kinds):
            self.ring.expect("checkpoint_saved")
        self.strike_each_kind()
        gauge = self.spare_the_elders(max((count - len(self.diary)) * 2 // 3, FEWEST_SAMPLES))
        while len(self.diary) < count:
            self.strike_at_random(self.kinds)
        (self.directory / "stop").touch()
        self.job.finish()
        self.ring.catch_up()
        self.report()
        print(gauge.table(), flush=True)
        gauge.assert_flat()
        self.compare_with_undisturbed()

    def report(self):
        print(f"{'fault':22}{'count':>6}{'mean s':>8}")
        for kind in filter(self.counts.get, WEIGHTS):
            print(f"{kind:22}{self.counts[kind]:6}{self.seconds[kind] / self.counts[kind]:8.2f}")
        print("They led to " + ", ".join(f"{n} {name}" for name, n in self.outcomes.items() if n))

    def compare_with_undisturbed(self):
        rounds, found = result_of(self.job, self.processes)
        calm = self.directory / "undisturbed"
        calm.mkdir()
        command, size = [*self.trainer, calm, rounds], WORKERS * self.processes
        with contextlib.closing(
            Job(calm / "run", WORKERS, command, processes=self.processes)
        ) as job:
            for _ in job.follow():
                pass
            job.finish()
        assert len(job.events("trainer_started")) == size, "the undisturbed run was disturbed"
        _, wanted = result_of(job, self.processes)
        assert found == wanted, f"the hash is {found}, and an undisturbed run's is {wanted}"
        print(f"After {rounds} rounds the hash is {found}, as in an undisturbed run.")

    def keep_evidence(self):
        answers = [
            reknit("status", "--json", "--dir", self.job.directory / f"worker-{worker}").stdout
            for worker in self.ring.everyone
        ]
        (self.directory / "status.json").write_text("".join(answers))
        (self.directory / "job.log").write_text(self.job.output + "\n")
        (self.directory / "faults.log").write_text("\n".join(self.diary) + "\n")


def result_of(job, processes):
    results = job.events("trainer_result")
    assert {result["rank"] for result in results} == set(range(WORKERS * processes))
    (only,) = {(result["round"], result["hash"]) for result in results}
    return only


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    job = parser.add_mutually_exclusive_group()
    job.add_argument("--elastic", action="store_true", help="shrink and grow, with the sampler")
    job.add_argument("--live", action="store_true", help="lend the state, and make boundaries")
    parser.add_argument("--processes", type=int, default=1, help="in a worker, unless elastic")
    parser.add_argument("--only", nargs="+", choices=WEIGHTS, default=WEIGHTS, metavar="FAULT")
    arguments = parser.parse_args()
    if arguments.elastic and arguments.processes > 1:
        parser.error("the elastic job has one process in a worker")
    title = (
        f"{'elastic ' * arguments.elastic}{'live ' * arguments.live}soak with seed {arguments.seed}"
    )
    print(f"The {title} begins, on {os.cpu_count()} cores.", flush=True)
    directory, began = Path(tempfile.mkdtemp(prefix="reknit-soak-")), time.monotonic()
    soak = Soak(
        directory,
        arguments.seed,
        arguments.elastic,
        arguments.live,
        arguments.processes,
        arguments.only,
    )
    with contextlib.closing(soak.job):
        try:
            soak.run(arguments.faults)
        except BaseException:
            where = soak.diary[-1] if soak.diary else "the start"
            print(f"The {title} FAILED after {where}. Its logs are in {directory}.", flush=True)
            soak.keep_evidence()
            raise
    shutil.rmtree(directory)
    print(f"The {title} passed {len(soak.diary)} faults in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
