"""Jobs of mixed_trainer.c end with the undisturbed hash, whatever is lost.

REKNIT_TEST_SEEDS=100-199 runs the random kills with those seeds.
"""

import contextlib
import functools
import itertools
import os
import random
import time

import pytest
from support import procfs
from support.checkpoint_dir import expire_leases
from support.controls import ENDLESS, check_no_step_repeated, result_of, steps_of, wait_at
from support.harness import BUILD
from support.ranks import Ranks

FIRST_SEED, _, LAST_SEED = os.environ.get("REKNIT_TEST_SEEDS", "1").partition("-")
SEEDS = range(int(FIRST_SEED), int(LAST_SEED or FIRST_SEED) + 1)
LARGE = 30_001  # enough for a reduction among three ranks to take two rounds

both_layouts = pytest.mark.parametrize("processes", [1, 2])


class Mixed(Ranks):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.controls.trainer = BUILD / "tests" / "mixed_trainer"

    def places_in(self, *workers):
        return super().places_in(*workers) if self.processes > 1 else list(map(str, workers))

    def expected(self):
        return self._undisturbed(steps_of(self.job))

    def result(self):
        for place in self.places_in(*range(self.workers + 1)):  # a spare's too
            self.tell(place, "stop")
        self.release()
        self.job.finish()
        # The job would outlive a sidecar's crash too.
        assert {event["code"] for event in self.job.events("worker_ended")} <= {0, 75, 128 + 9}
        return result_of(self.job, len(self.places))


@pytest.fixture
def mixed(make_ranks):
    return functools.partial(make_ranks, Mixed, large=LARGE)


@pytest.mark.parametrize(("workers", "processes"), [(1, 1), (5, 1), (1, 3)])
def test_every_call_gives_the_serial_result_live_and_on_replay(mixed, workers, processes):
    run = mixed(workers, processes)
    run.start_held_at("groups-5")
    run.kill_trainer(run.places[-1])
    run.finish(restarted=run.places[-1:])


@both_layouts
def test_two_trainers_die_and_the_rest_wait(mixed, processes):
    """In set-up, before the first checkpoint, and after it."""
    run = mixed(3, processes)
    victims = run.places[1:3]
    gates = [run.gate(place, "in-setup") for place in run.places]
    job = run.start(verify_replay=True)
    for later in ("groups-1", "groups-5", "step-7"):
        wait_at(gates)
        for victim in victims:
            run.kill_trainer(victim)
        opened, gates = gates, [run.gate(place, later) for place in run.places]
        for gate in opened:
            gate.open()
    run.finish(restarted=victims)
    assert len(job.events("trainer_lost")) == 6 and not job.events("rolled_back")


@both_layouts
@pytest.mark.parametrize(
    ("point", "victims"), [("in-setup", [1]), ("groups-1", [0]), ("groups-5", [1, 2])]
)
def test_workers_die_with_the_messages_that_they_kept(mixed, processes, point, victims):
    run = mixed(3, processes)
    job = run.start_held_at(point)
    job.kill_workers(*victims)
    run.finish(restarted=run.places_in(*victims))
    assert not job.events("rolled_back")


@both_layouts
def test_a_hand_over_repeats_no_step(mixed, processes):
    run = mixed(3, processes, **ENDLESS)
    heirs = run.places_in(3)
    late = [run.gate(heir, "init") for heir in heirs]  # a spare that came first would take a slot
    job = run.start_held_at("step-2", spares=1, restart_delay="1h")
    for gate in late:
        gate.open()
    job.wait_for_spares(3)
    job.give_notice(1)
    run.release()
    job.wait_for("worker_ended", worker=1)
    run.finish()
    assert job.events("handed_over", to="worker-3")
    for heir in heirs:
        check_no_step_repeated(job, job.wait_for("trainer_loaded", pod=f"worker-{heir}")["rank"])


@pytest.mark.parametrize(("processes", "lost"), [(1, "worker"), (2, "trainer")])
def test_messages_that_overflow_the_journal_cost_a_rollback(mixed, processes, lost):
    run = mixed(2, processes, large=400_001 // processes**2, steps=10, first=1, every=100)
    job = run.start_held_at("groups-9", memory="64Mi")
    job.wait_for("unprotected")
    if lost == "trainer":
        run.kill_trainer(run.places[-1])
    else:
        job.kill_workers(1)
    run.finish(restarted=run.places)
    assert job.events("rolled_back", step=1, **{"from": "memory"})


@both_layouts
def test_the_loss_of_all_workers_goes_back_to_disk(mixed, tmp_path, processes):
    run = mixed(3, processes)
    job = run.start_held_at("groups-4", checkpoint_dir=tmp_path)
    job.wait_for("checkpoint_saved", step=3)
    job.kill_workers(0, 1, 2)
    run.finish(restarted=run.places)
    assert job.events("rolled_back", step=3, **{"from": "disk"})


@both_layouts
def test_a_new_job_resumes_from_disk(mixed, tmp_path, processes):
    job = mixed(3, processes).start_held_at("groups-4", checkpoint_dir=tmp_path)
    job.wait_for("checkpoint_saved", step=3)
    job.process.kill()
    job.wait()
    expire_leases(tmp_path)
    run = mixed(3, processes)
    job = run.start(checkpoint_dir=tmp_path)
    run.finish()
    assert len(job.events("trainer_loaded", step=3)) == len(run.places)


def strike(run, worker, blow, chance):
    """An earlier blow may just have ended its target."""
    place = chance.choice(run.places_in(worker))
    with contextlib.suppress(ProcessLookupError):
        if blow == "worker":
            run.job.kill_workers(worker)
        elif blow == "notice":
            run.job.give_notice(worker)
        elif procfs.is_alive(run.trainers(place)[-1]["pid"]):
            run.kill_trainer(place)


def wait_until_whole(run):
    """Until every rank has made a checkpoint that began after this call."""
    job, now = run.job, time.monotonic()

    def all_saved():
        saved = {event["rank"] for event in job.events("trainer_saved") if event["began"] > now}
        return len(saved) == len(run.places)

    job.wait_until(all_saved, "every rank to make a checkpoint")


def strike_in_bursts(run, chance, victims, blows):
    for _ in range(3):
        chosen = chance.choice(victims)
        for _ in range(chance.randint(1, 3)):
            time.sleep(chance.choice([0.003, 0.03, 0.15]) * chance.random())
            strike(run, chance.choice(chosen), chance.choice(blows), chance)
        wait_until_whole(run)


def start_at_random(mixed, seed, spares=0, **flags):
    chance = random.Random(seed)
    workers, every = chance.choice([3, 4]), chance.choice([1, 2, 3])
    large = chance.choice([1001, LARGE])
    run = mixed(workers, 1 + seed % 2, large=large, endless=1, every=every)
    run.start(spares=spares, **flags).wait_for(
        "trainer_started", (workers + spares) * run.processes
    )
    return run, chance


@pytest.mark.parametrize("seed", SEEDS)
def test_kills_at_random_times(mixed, seed):
    """Each burst strikes two workers at most, so a copy of every local part is left."""
    run, chance = start_at_random(mixed, seed)
    pairs = list(itertools.combinations(range(run.workers), 2))
    strike_in_bursts(run, chance, pairs, ["trainer", "worker"])
    assert run.result() == run.expected()
    assert len(run.job.events("trainer_started")) > len(run.places)
    assert not run.job.events("rolled_back")


@pytest.mark.parametrize("seed", SEEDS)
def test_kills_notices_and_rollbacks_at_random_times(mixed, tmp_path, seed):
    """With no replicas, each lost worker sends the job back to disk."""
    flags = {"replicas": 0, "checkpoint_dir": tmp_path, "checkpoint_every": "0s"}
    run, chance = start_at_random(mixed, seed + 1, spares=1, **flags)
    run.job.wait_for("checkpoint_saved")
    strike_in_bursts(run, chance, [range(run.workers + 1)], ["trainer", "worker", "notice"])
    for worker in range(3):
        strike(run, worker, "worker", chance)
    run.job.wait_for("rolled_back")
    assert run.result() == run.expected()
