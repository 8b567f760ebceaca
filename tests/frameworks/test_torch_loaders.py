"""`state.batches` goes on in the middle of any DataLoader."""

import sys

import pytest
from support.harness import TRAINERS_DIR, assert_passed


def test_each_kind_of_loader_resumes_at_every_step(start_job, tmp_path):
    command = [sys.executable, TRAINERS_DIR / "torch/torch_loaders.py", tmp_path]
    job = start_job(1, command, env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)})
    assert_passed(job)
    assert len(job.events("resumed")) == 20


@pytest.mark.thorough
def test_losses_change_no_bit_of_a_shuffled_loader_or_a_stream(start_job, tmp_path):
    def train(*kills):
        trainer = TRAINERS_DIR / "torch/torch_shuffled.py"
        job = start_job(2, [sys.executable, trainer, tmp_path, *kills])
        job.finish()
        assert "Traceback" not in job.output
        assert len(job.events("trainer_started")) == 2 + len(kills)
        (model,) = {event["model"] for event in job.events("trainer_result")}
        return model

    assert train() == train(4, 11, 15)
