"""Jobs of mixed_trainer.c end with the undisturbed hash, whatever is lost.

REKNIT_TEST_SEEDS=100-199 runs the random faults with those seeds.
"""

import contextlib
import functools
import os
import random
import signal
import time

import procfs
import pytest
from harness import BUILD, Job
from steering import Controls, check_no_step_repeated, result_of, steps_of

TRAINER = BUILD / "tests" / "mixed_trainer"
FIRST_SEED, _, LAST_SEED = os.environ.get("REKNIT_TEST_SEEDS", "1-2").partition("-")
SEEDS = range(int(FIRST_SEED), int(LAST_SEED or FIRST_SEED) + 1)
ENDLESS = {"endless": 1, "every": 1_000_000, "large": 1001}


class Mixed:
    """A job whose workers may have several trainers each."""

    def __init__(self, directory, workers, processes, arguments):
        self.workers, self.processes, self.ranks = workers, processes, workers * processes
        self.arguments = arguments
        self.controls = Controls(directory / "controls")
        self.job = None
        self._directory = directory

    def start(self, **flags):
        command = [TRAINER, *self.controls.command(**self.arguments)[1:]]
        self.job = Job(
            self._directory / "run", self.workers, command, processes=self.processes, **flags
        )
        self.controls.story = self.job
        return self.job

    def start_held_at(self, point, **flags):
        gates = [self.controls.gate(worker, point) for worker in range(self.workers)]
        self.start(**flags).wait_for("trainer_held", self.ranks, point=point)
        for gate in gates:
            gate.disarm()
        return self.job

    def kill_trainer(self, rank):
        held = self.job.events("trainer_held", rank=rank)[-1]
        os.kill(held["pid"], signal.SIGKILL)

    def result(self):
        self.controls.stop(len(self.job.events("worker_started")))
        self.controls.open_all()
        self.job.finish()
        return result_of(self.job, self.ranks)

    def restarts(self):
        return len(self.job.events("trainer_started")) - self.ranks


@pytest.fixture
def mixed(tmp_path_factory):
    """mixed(workers, processes, **arguments) gives a Mixed that has yet to be started."""
    made = []

    def make(workers, processes, **arguments):
        made.append(Mixed(tmp_path_factory.mktemp("job"), workers, processes, arguments))
        return made[-1]

    yield make
    for run in made:
        run.controls.open_all()
        if run.job:
            run.job.close()
            print(run.job.output)


@pytest.fixture(scope="module")
def finish(tmp_path_factory):
    """finish(run) lets it end, and compares its hash with an undisturbed job's."""

    @functools.cache
    def undisturbed(workers, processes, **arguments):
        run = Mixed(tmp_path_factory.mktemp("undisturbed"), workers, processes, arguments)
        job = run.start()
        try:
            assert job.wait() == 0 and run.restarts() == 0, job.output
        finally:
            job.close()
        return result_of(job, run.ranks)

    def compare(run):
        result = run.result()
        plain = {"steps": steps_of(run.job), "large": run.arguments.get("large", 40_001)}
        assert result == undisturbed(run.workers, run.processes, **plain)

    return compare


both_layouts = pytest.mark.parametrize("processes", [1, 2])


@pytest.mark.parametrize(("workers", "processes"), [(1, 1), (5, 1), (1, 3)])
def test_every_call_gives_the_serial_result_live_and_on_replay(mixed, finish, workers, processes):
    run = mixed(workers, processes)
    run.start_held_at("groups-5")
    run.kill_trainer(run.ranks - 1)
    finish(run)
    assert run.restarts() == 1


@both_layouts
@pytest.mark.parametrize("point", ["in-setup", "groups-1", "groups-5"])
def test_two_trainers_die_and_the_rest_wait(mixed, finish, processes, point):
    run = mixed(3, processes)
    job = run.start_held_at(point)
    run.kill_trainer(1)
    run.kill_trainer(2)
    finish(run)
    assert run.restarts() == 2 and not job.events("rolled_back")


@both_layouts
@pytest.mark.parametrize(
    ("point", "victims"),
    [("in-setup", [1]), ("groups-1", [0]), ("groups-5", [2]), ("step-5", [0, 1])],
)
def test_workers_die_with_the_messages_that_they_kept(mixed, finish, processes, point, victims):
    run = mixed(3, processes)
    job = run.start_held_at(point)
    job.kill_workers(*victims)
    finish(run)
    assert run.restarts() == len(victims) * processes and not job.events("rolled_back")


@both_layouts
def test_a_hand_over_repeats_no_step(mixed, finish, processes):
    run = mixed(3, processes, **ENDLESS)
    late = run.controls.gate(3, "init")  # a spare that came first would take a slot
    job = run.start_held_at("step-2", spares=1, restart_delay="1h")
    late.open()
    job.wait_for_spares(3)
    job.give_notice(1)
    run.controls.open_all()
    job.wait_for("worker_ended", worker=1)
    finish(run)
    assert job.events("handed_over", to="worker-3")
    for heir in job.events("trainer_loaded", pod="worker-3"):
        check_no_step_repeated(job, heir["rank"])
    assert len(job.events("trainer_loaded", pod="worker-3")) == processes == run.restarts()


@both_layouts
@pytest.mark.parametrize("lost", ["trainer", "worker"])
def test_messages_that_overflow_the_journal_cost_a_rollback(mixed, finish, processes, lost):
    run = mixed(2, processes, large=200_001 // processes, steps=30, every=15)
    job = run.start_held_at("groups-29", memory="64Mi")
    assert job.events("unprotected")
    if lost == "trainer":
        run.kill_trainer(1)
    else:
        job.kill_workers(1)
    finish(run)
    assert job.events("rolled_back", step=15, **{"from": "memory"})
    assert len(job.events("trainer_loaded", step=15)) >= run.ranks


@both_layouts
def test_a_checkpoint_on_disk_serves_this_job_and_the_next(mixed, finish, tmp_path, processes):
    first = mixed(3, processes, every=5)
    job = first.start_held_at("groups-6", checkpoint_dir=tmp_path)
    job.wait_for("checkpoint_saved", step=5)
    gates = [first.controls.gate(worker, "step-7") for worker in range(3)]
    job.kill_workers(0, 1, 2)
    job.wait_for("rolled_back", step=5, **{"from": "disk"})
    for gate in gates:
        gate.reached()
    job.process.kill()
    job.wait()
    second = mixed(3, processes, every=5)
    second.start(checkpoint_dir=tmp_path)
    finish(second)
    assert len(second.job.events("trainer_loaded", step=5)) == second.ranks


def strike(job, worker, chance):
    """Kills the worker or one of its trainers, unless an earlier blow has just done so."""
    whole, pick = chance.random() < 0.5, chance.randrange(2)
    with contextlib.suppress(ProcessLookupError):
        if whole:
            job.kill_workers(worker)
            return
        started = job.events("trainer_started", pod=f"worker-{worker}")[-2:]
        alive = [event["pid"] for event in started if procfs.is_alive(event["pid"])]
        if alive:
            os.kill(alive[pick % len(alive)], signal.SIGKILL)


def wait_until_whole(run):
    """Until every rank has made a checkpoint that began after this call."""
    job = run.job
    beyond = (
        max((event["step"] for event in job.events("trainer_saved")), default=0)
        + 2 * run.arguments["every"]
    )
    for rank in range(run.ranks):
        job.wait_until(
            lambda r=rank: any(e["step"] >= beyond for e in job.events("trainer_saved", rank=r)),
            f"rank {rank} to pass step {beyond}",
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_kills_at_random_times(mixed, finish, seed):
    """Each burst strikes two workers at most, so a copy of every local part is left."""
    chance = random.Random(seed)
    workers, processes = chance.choice([3, 4]), 1 + seed % 2
    run = mixed(
        workers,
        processes,
        endless=1,
        every=chance.choice([1, 2, 3]),
        large=chance.choice([1001, 30_001]),
    )
    job = run.start()
    job.wait_for("trainer_started", run.ranks)
    for _ in range(4):
        victims = chance.sample(range(workers), 2)
        for _ in range(chance.randint(1, 3)):
            time.sleep(chance.choice([0.003, 0.03, 0.15]) * chance.random())
            strike(job, chance.choice(victims), chance)
        wait_until_whole(run)
    finish(run)
    assert run.restarts() >= 3 and not job.events("rolled_back")
