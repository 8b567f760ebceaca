"""torch.distributed's calls, State's rules, and an elastic job. The trainers hold the checks."""

import sys

import pytest
from support.harness import TRAINERS_DIR


@pytest.mark.every_release
def test_every_collective_is_right_live_and_replayed(start_job, tmp_path):
    job = start_job(3, [sys.executable, TRAINERS_DIR / "torch/torch_collectives.py", tmp_path])
    job.finish()
    assert sorted(event["rank"] for event in job.events("trainer_started")) == [0, 1, 1, 2]
    assert len(job.events("trainer_result")) == 3
    assert job.events("job_finished")


def test_state_refuses_what_it_would_lose_and_restores_the_rest(start_job, tmp_path):
    job = start_job(1, [sys.executable, TRAINERS_DIR / "torch/torch_rules.py", tmp_path])
    job.finish()
    lives = [life["pid"] for life in job.events("trainer_started")]
    steps = [[event["step"] for event in job.events("trainer_step", pid=pid)] for pid in lives]
    assert steps == [list(range(6)), list(range(3, 15)), list(range(12, 20))]
    for step in range(20):
        assert len({event["state"] for event in job.events("trainer_step", step=step)}) == 1
    assert "a bug of the user's" in job.output
    # A tensor of 4 MB has been through a checkpoint, with no copy in a pickle or an array.
    assert job.events("trainer_memory")[0]["peak"] < 4_000_000


def test_a_job_shrinks_and_grows_with_the_right_gradients_and_samples(start_job, tmp_path):
    job = start_job(
        3, [sys.executable, TRAINERS_DIR / "torch/torch_elastic.py", tmp_path], min_workers=2
    )
    job.finish()
    assert "Traceback" not in job.output
    assert job.events("ring_shrunk") and job.events("ring_grew")
    assert job.events("trainer_step", step=4, ranks=[1, 2])
    results = job.events("trainer_result")
    assert len(results) == 3 and len({result["model"] for result in results}) == 1
    for epoch in range(results[0]["epochs"]):
        batches = [event["samples"] for event in job.events("trainer_step", epoch=epoch)]
        assert sorted(sample for batch in batches for sample in batch) == list(range(25))
        assert min(map(len, batches)) >= 2
    assert not job.events("replicas_diverged") and not job.events("rolled_back")
