"""Trainer and Lightning go on from the script's own files, and from checkpoint-dir."""

import os
import shutil
import signal

import pytest
from support.harness import poll_until
from support.unchanged_jobs import (
    HF,
    LIGHTNING,
    assert_only_the_lost_restarted,
    losses,
    outcome,
    thorough,
)


@pytest.mark.parametrize(
    ("script", "kills"),
    [
        (HF, "2-train_begin,2-optimizer_step 4-save 7-step_begin 10-step_end"),
        pytest.param(
            LIGHTNING, "4-after_backward 6-after_backward 9-after_backward", marks=thorough
        ),
    ],
    ids=[HF, LIGHTNING],
)
def test_a_script_resumes_from_its_own_file_which_it_then_replaces(
    train, gloo, folder, tmp_path, script, kills
):
    gloo(script, "resume+noisy+interrupted")
    shutil.copytree(folder, tmp_path / "interrupted")
    expected = outcome(gloo(script, "resume+noisy"), folder)
    shutil.copytree(tmp_path / "interrupted", folder)
    job = train(script, "resume+noisy", losses(kills))
    assert outcome(job, folder) == expected
    assert_only_the_lost_restarted(job)


@thorough
@pytest.mark.parametrize(
    ("script", "features", "point"),
    [
        (HF, "resume+noisy", "step_begin"),
        (HF, "thrice", "third_step_begin"),
        (LIGHTNING, "noisy", "train_batch_start"),
    ],
)
def test_a_new_job_goes_on_from_checkpoint_dir(
    train, gloo, folder, tmp_path, script, features, point
):
    expected = outcome(gloo(script, features), folder)
    flags = {"checkpoint_dir": tmp_path / "kept", "checkpoint_every": "1ms"}
    first = train(script, features, [(7, point, 0, "wait")], **flags)
    first.wait_for("fault")
    first.wait_for("checkpoint_saved")
    first.close()
    found = outcome(train(script, features, **flags), folder)
    assert [found[rank] for rank in (0, 1)] == [expected[rank] for rank in (0, 1)]


@thorough
@pytest.mark.parametrize("has_resumed", [False, True])
@pytest.mark.parametrize(("script", "point"), [(HF, "step_begin"), (LIGHTNING, "after_backward")])
def test_checkpoint_dir_goes_before_a_newer_file_of_the_script(
    train, gloo, folder, tmp_path, script, point, has_resumed
):
    def begin():
        if has_resumed:
            gloo(script, "resume+noisy+interrupted")

    begin()
    expected = outcome(gloo(script, "resume+noisy"), folder)
    begin()
    flags = {"checkpoint_dir": tmp_path / "kept", "checkpoint_every": "1ms"}
    first = train(script, "resume+noisy", [(5, point, 0, "wait")], **flags)
    first.wait_for("fault")
    poll_until(lambda: [*(tmp_path / "kept").rglob("manifest.json")], "a whole checkpoint")
    first.close()
    # It gets further with no checkpoint-dir.
    undo_logs = {*folder.parent.glob(".reknit-*")}
    first = train(script, "resume+noisy", [(11, point, 0, "wait")])
    first.wait_for("fault")
    first.close()
    for its_own in {*folder.parent.glob(".reknit-*")} - undo_logs:  # which no later job knows of
        shutil.rmtree(its_own)
    found = outcome(train(script, "resume+noisy", **flags), folder)
    assert [found[rank] for rank in (0, 1)] == [expected[rank] for rank in (0, 1)]


@thorough
@pytest.mark.parametrize(("script", "point"), [(HF, "step_end"), (LIGHTNING, "train_batch_end")])
def test_a_new_job_repeats_the_step_that_a_paused_ring_saved(
    train, gloo, folder, tmp_path, script, point
):
    expected = outcome(gloo(script, "noisy"), folder)
    flags = {"checkpoint_dir": tmp_path / "kept", "restart_delay": "1h"}
    first = train(script, "noisy", [(7, point, rank, "wait") for rank in (0, 1)], **flags)
    survivor, lost = (first.wait_for("fault", rank=rank)["group"] for rank in (0, 1))
    os.killpg(lost, signal.SIGKILL)
    first.wait_for("ring_paused")
    first.faults[0].unlink()
    os.kill(survivor, signal.SIGTERM)
    first.wait_for("checkpoint_saved", step=6)
    first.close()
    second = train(script, "noisy", **flags)
    found = outcome(second, folder)
    assert [found[rank] for rank in (0, 1)] == [expected[rank] for rank in (0, 1)]
    assert second.events("resumed_from_disk", step=6)


def test_a_job_that_loses_every_pod_starts_over_as_under_torchrun(train, gloo, folder):
    """It resumes from its own save of step 2, which lacks its callbacks' state."""
    gloo(HF, "resume+interrupted")
    expected = outcome(gloo(HF, "resume"), folder)
    job = train(HF, "resume", [(3, "step_begin", rank, "wait") for rank in (0, 1)])
    job.wait_for("fault", 2)
    poll_until(lambda: job.roster().get("mayStartOver"), "the roster to allow it")
    job.kill_workers(0, 1)
    job.wait_for("rolled_back", **{"from": "script"})
    for fault in job.faults:
        fault.unlink()
    assert outcome(job, folder) == expected
