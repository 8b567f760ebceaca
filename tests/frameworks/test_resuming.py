"""New jobs over stored checkpoints. Those must resume for ever, so the samples never change."""

import shutil
import signal
import sys
from pathlib import Path

import pytest
from support.harness import TRAINERS_DIR

SAMPLES = Path(__file__).parent / "format-1"
BOOSTING = [pytest.param(kind, marks=pytest.mark.thorough) for kind in ("lightgbm", "xgboost")]


def models(job):
    job.finish()
    assert not job.events("trainer_lost")
    return [job.events("result", rank=rank)[0]["model"] for rank in range(2)]


@pytest.mark.parametrize("kind", ["numpy", "torch", *BOOSTING])
def test_a_stored_checkpoint_resumes_to_the_same_model(start_job, tmp_path, kind):
    command = [sys.executable, TRAINERS_DIR / "python/resumed.py", kind]
    directory = shutil.copytree(SAMPLES / kind, tmp_path / "checkpoints")
    resumed = start_job(2, command, checkpoint_dir=directory, trace="true")
    undisturbed = start_job(2, command, trace="true")
    for got, expected in zip(models(resumed), models(undisturbed), strict=True):
        # The first steps were made on another processor, which may have rounded otherwise.
        assert got == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert resumed.events("resumed_from_disk", step=6)
    assert len(resumed.events("call")) < len(undisturbed.events("call"))
    assert not resumed.events("call", mode="replayed", position=0)


@pytest.mark.parametrize("kind", BOOSTING)
def test_a_new_job_may_add_rounds_but_not_change_the_rows(start_job, tmp_path, kind):
    command = [sys.executable, TRAINERS_DIR / "python/resumed.py", kind]

    def start(**env):
        return start_job(2, command, env=env, checkpoint_dir=tmp_path)

    start().finish()
    other = start(SEED="5")
    other.wait_for_text("the checkpoint was made with")
    other.process.send_signal(signal.SIGINT)
    other.wait()
    assert not other.events("result")
    longer = start(STEPS="11")
    assert models(longer) == models(start_job(2, command, env={"STEPS": "11"}))
    assert longer.events("resumed_from_disk", step=6)
