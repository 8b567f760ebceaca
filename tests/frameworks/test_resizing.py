"""A DDP job goes on from checkpoint-dir with another number of workers, or says why not."""

import itertools
import shutil
from pathlib import Path

import pytest
from support.checkpoint_dir import contents
from support.harness import TRAINERS_DIR

THOROUGH = pytest.mark.thorough
SAMPLES = 60


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "checkpoints"


@pytest.fixture
def train(start_with_faults, directory):
    def start(kind, workers, planned=(), processes=1, **env):
        script = [TRAINERS_DIR / "torch/resized.py", kind]
        env = {name: str(value) for name, value in env.items()}
        flags = {"checkpoint_dir": directory, "processes": processes}
        job = start_with_faults(workers, script, planned, env, **flags)
        if "STOP" in env:
            job.finish()
        return job

    return start


def check_continuity(jobs):
    steps = {}
    for number, job in enumerate(jobs):
        for event in job.events("trainer_step"):
            assert steps.setdefault((event["step"], event["rank"]), (number, event))[0] == number
    for epoch in range(2):
        events = [event for _, event in steps.values() if event["epoch"] == epoch]
        assert sorted(each for event in events for each in event["samples"]) == [*range(SAMPLES)]
        if jobs[0].workers != jobs[1].workers:
            assert max(events, key=lambda event: event["step"])["left"] == 0
    for before, after in itertools.pairwise(jobs):
        step = min(event["step"] for event in after.events("trainer_at"))
        ranks = [job.events("trainer_at", step=step) for job in (before, after)]
        assert len({(each["state"], each["made"]) for each in ranks[0] + ranks[1]}) == 1
    draws = {(e["step"], e["rank"]): e["draw"] for job in jobs for e in job.events("trainer_at")}
    assert len(set(draws.values())) == len(draws)
    (result,) = {(e["state"], e["rate"], e["made"]) for e in jobs[-1].events("trainer_result")}
    count = 1 + max(step for step, _ in steps)
    assert result[1:] == (pytest.approx(0.01 * 0.9**count), count)


@pytest.mark.parametrize("kind", ["distributed", pytest.param("elastic", marks=THOROUGH)])
def test_fewer_and_then_more_workers_use_each_sample_once(train, kind):
    """Both changes fall in one epoch, and the last job loses a worker that the others lacked."""
    jobs = [train(kind, 2, STOP=2), train(kind, 1, STOP=5)]
    jobs.append(train(kind, 3, [(6, "start", 2, "worker")]))
    jobs[-1].finish()
    assert jobs[-1].events("fault")
    assert jobs[-1].events("state_kept")[-1]["mode"] == "live"
    check_continuity(jobs)


@THOROUGH
@pytest.mark.parametrize(
    ("sizes", "stop", "processes"),
    [((3, 2), 2, 1), ((2, 3), 3, 1), ((3, 2), 5, 1), ((2, 2), 3, 1), ((1, 2), 1, 2)],
)
def test_the_batch_size_may_change_too(train, sizes, stop, processes):
    """The new job loses a trainer before it has a checkpoint of its own."""
    first = train("distributed", sizes[0], processes=processes, STOP=stop)
    planned = [(stop, "start", 1, "trainer")]
    second = train("distributed", sizes[1], planned, processes, BATCH=5)
    second.finish()
    assert second.events("fault")
    check_continuity([first, second])


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("sharded", "its own shard"),
        pytest.param("shuffled", "only a DistributedSampler", marks=THOROUGH),
    ],
)
def test_what_cannot_be_divided_anew_is_refused_with_nothing_lost(train, directory, kind, cause):
    train(kind, 2, STOP=2)
    before = contents(directory)
    reason = train(kind, 1).failure()
    assert "a job of 2 workers, and this job has 1" in reason and cause in reason
    assert contents(directory) == before
    job = train(kind, 2)
    job.finish()
    assert min(event["step"] for event in job.events("trainer_step")) == 2


@THOROUGH
def test_a_loader_that_the_loop_has_made_serves_only_as_many_workers(train):
    first = train("remade", 2, STOP=10)
    assert "the loop has replaced `loader`" in train("remade", 3).failure()
    second = train("remade", 2)
    second.finish()
    check_continuity([first, second])


def test_a_new_job_is_refused_settings_that_the_checkpoint_would_undo(train, directory):
    train("distributed", 1, STOP=2)
    before = contents(directory)
    for env, text in [
        ({"RATE": 0.5}, "lr of State's argument 2: it had 0.01, and this job has 0.5"),
        ({"SEED": 7}, "torch's seed: it had 0, and this job has 7"),
    ]:
        assert text in train("distributed", 1, **env).failure()
    assert contents(directory) == before


@THOROUGH
@pytest.mark.parametrize("workers", [1, 3])
def test_a_checkpoint_of_format_1_resumes_on_other_workers(start_with_faults, directory, workers):
    shutil.copytree(Path(__file__).parent / "format-1/torch", directory)
    command = [TRAINERS_DIR / "python/resumed.py", "torch"]
    job = start_with_faults(workers, command, checkpoint_dir=directory)
    job.finish()
    assert job.events("resumed_from_disk", step=6) and not job.events("trainer_lost")
    assert len(job.events("result")) == workers
