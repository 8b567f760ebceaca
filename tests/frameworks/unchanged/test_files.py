"""The files that a Trainer or Lightning script reads and writes are as in an undisturbed run."""

import os
import shutil
import signal

import pytest
from support import faults
from support.unchanged_jobs import (
    HF,
    LIGHTNING,
    REPORTING,
    assert_only_the_lost_restarted,
    losses,
    outcome,
    thorough,
)


def restart_at_the_rewritten_file(job, held):
    """Kills the held ranks. Rank 0's successor then waits to write, and rank 1's to read."""
    places = [("second_writing", 0), ("second_reading", 1), ("second_read", 1)]
    gates = [faults.plan(job.faults[0].parent, 0, *place, "wait") for place in places]
    for each in held:
        os.kill(each["pid"], signal.SIGKILL)
    for fault in job.faults:
        fault.unlink()
    for point, rank in places[:2]:
        job.wait_for("fault", point=point, rank=rank)
    return gates


def read_before_the_write(job, gates):
    gates[1].unlink()
    job.wait_for("fault", point="second_read")
    gates[0].unlink()
    gates[2].unlink()


def test_ranks_that_restart_together_read_what_they_first_read(train, gloo, folder):
    """Rank 1 reads a file of the first training while rank 0 is in the middle of writing it.

    With full checkpoints both go on in the third training, whereas an image may be of any age.
    """
    expected = outcome(gloo(LIGHTNING, "thrice+average"), folder)
    point = "third_train_batch_start"
    job = train(LIGHTNING, "thrice+average", [(6, point, rank, "wait") for rank in (0, 1)])
    held = [job.wait_for("fault", point=point, rank=rank) for rank in (0, 1)]
    gates = restart_at_the_rewritten_file(job, held)
    assert (folder / "passed.csv").read_text() == "third"
    read_before_the_write(job, gates)
    found, log = outcome(job, folder), str(folder / "epochs.csv")
    for each in (found, expected):  # the steps since the checkpoint have added their lines again
        each[log] = set(each[log].split())
    assert found == expected
    assert_only_the_lost_restarted(job, "full")


@thorough
def test_a_read_that_races_a_repeated_write_rolls_back(train, gloo, folder):
    """As above, but they are lost before the second training has recorded the file."""
    expected = outcome(gloo(LIGHTNING, "thrice+average"), folder)
    job = train(LIGHTNING, "thrice+average", [(0, "between", rank, "wait") for rank in (0, 1)])
    held = [job.wait_for("fault", point="between", rank=rank) for rank in (0, 1)]
    gates = restart_at_the_rewritten_file(job, held)
    read_before_the_write(job, gates)
    assert outcome(job, folder) == expected
    assert "passed.csv changed as a restarted rank read it again" in job.output


@pytest.mark.parametrize(
    "kills",
    [
        "3-logged,0-reported 1-reported",
        pytest.param(
            "0-appended,0-counted 0-reported 1-began,1-appended 1-counted", marks=thorough
        ),
        pytest.param("0-reported 1-began 1-counted,1-reported", marks=thorough),
    ],
)
def test_repeated_code_finds_its_files_as_they_first_were(train, gloo, folder, kills):
    expected = outcome(gloo(REPORTING, "plain"), folder)
    job = train(REPORTING, "plain", losses(kills))
    assert outcome(job, folder) == expected
    assert_only_the_lost_restarted(job)


@thorough
def test_a_script_that_marks_its_own_crash_crashes_once(train, gloo, folder):
    expected = outcome(gloo(REPORTING, "plain"), folder)
    job = train(REPORTING, "crashing")
    assert outcome(job, folder) == expected
    assert len(job.events("trainer_started")) == 3


@thorough
def test_a_file_that_another_program_has_changed_since_its_read_fails_the_job(train):
    job = train(REPORTING, "child", [(1, "reported", 0, "trainer")])
    assert "passed.csv as it was then, but it has changed since" in job.failure()


@thorough
def test_changed_files_fail_the_job_if_the_undo_log_was_lost(train, folder):
    job = train(REPORTING, "plain", [(0, "reported", 0, "wait")])
    held = job.wait_for("fault")
    (log,) = folder.parent.glob(".reknit-*")
    shutil.rmtree(log)
    os.killpg(held["group"], signal.SIGKILL)
    job.faults[0].unlink()
    assert "on a volume that outlives a pod" in job.failure()


@thorough
def test_a_file_that_was_lost_with_its_pod_is_saved_again(train, gloo, folder):
    expected = outcome(gloo(LIGHTNING, "thrice"), folder)
    job = train(LIGHTNING, "thrice", [(5, "third_train_batch_start", 0, "wait")])
    held = job.wait_for("fault")
    shutil.rmtree(folder / "tested")
    (folder / "passed.csv").unlink()
    os.killpg(held["group"], signal.SIGKILL)
    job.faults[0].unlink()
    assert outcome(job, folder) == expected


@thorough
def test_a_restart_hides_no_point_of_an_earlier_training(train, folder):
    def points(job):
        return {tag: sorted(each) for tag, each in outcome(job, folder)["boards"][0].items()}

    planned = losses("3-second_step_end,7-second_step_end")
    assert points(train(HF, "twice", planned)) == points(train(HF, "twice"))
