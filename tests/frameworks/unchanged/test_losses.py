"""Trainer and Lightning scripts that never name Reknit end as on Gloo, whatever is killed."""

import os
import random
import signal
import sys
import time

import pytest
from support import faults
from support.harness import PATIENCE, REKNIT, poll_until
from support.unchanged_jobs import (
    ACCELERATE,
    HF,
    LIGHTNING,
    QUIET,
    SCRIPTS,
    assert_only_the_lost_restarted,
    losses,
    outcome,
    thorough,
)

LONG_NOTICE = {"REKNIT_NOTICE_MS": "300000"}  # for a spare's start on a busy machine
FIRST, _, LAST = os.environ.get("REKNIT_TEST_SEEDS", str(int(time.time()))).partition("-")
SEEDS = range(int(FIRST), int(LAST or FIRST) + 1)


# An epoch has four steps. A point that follows the optimizer's step has the next step's number.
HF_STEPS = "1-step_begin 2-substep_end 3-optimizer_step 4-step_begin 6-step_end 8-epoch_end"
HF_STEPS += " 9-pre_optimizer_step,10-log 11-step_begin 0-saved"
HF_FILES = "0-train_begin,0-evaluate,0-optimizer_step 3-prediction_step,3-save 4-epoch_begin"
HF_FILES += " 6-evaluate,6-save 6-substep_end 9-save 10-log 12-save 12-train_end,0-saved"
PL_STEPS = "1-train_batch_start 2-after_backward 4-train_batch_start 6-train_batch_end"
PL_STEPS += " 8-train_epoch_end 9-before_optimizer_step 11-train_batch_start 12-train_end"
PL_FILES = "0-train_start,0-before_optimizer_step 4-validation_batch_end,4-save_checkpoint"
PL_FILES += " 5-after_backward 8-train_epoch_start 10-after_backward 12-train_end,12-test_batch_end"
HF_RUNS = "0-between 0-second_train_begin,0-second_optimizer_step 5-second_step_end"
HF_RUNS += " 12-second_train_end 0-third_evaluate,3-third_save 7-third_substep_end 0-saved"
PL_RUNS = "0-between 12-second_train_start,12-second_after_backward 17-second_train_batch_end"
PL_RUNS += " 0-third_train_start 5-third_before_optimizer_step 12-third_test_batch_end"


@pytest.mark.parametrize(
    ("script", "features", "kills"),
    [
        (HF, "best+noisy+masking+curriculum", HF_FILES),
        (HF, "stream", "2-substep_end 4-step_begin 7-optimizer_step"),
        (LIGHTNING, "noisy+bar", PL_FILES),
        (HF, "best+noisy+thrice", "5-second_step_end 7-third_substep_end"),
        (LIGHTNING, "noisy+thrice", "17-second_train_batch_end 5-third_after_backward"),
        (LIGHTNING, "noisy+several", "2-train_batch_start 7-after_backward"),
        (LIGHTNING, "data_module", "4-train_batch_start 6-after_backward"),
        pytest.param(LIGHTNING, "several+stream", PL_STEPS, marks=thorough),
        pytest.param(LIGHTNING, "several+stream+uncycled", PL_STEPS, marks=thorough),
        pytest.param(HF, "best+thrice", HF_RUNS, marks=thorough),
        pytest.param(LIGHTNING, "thrice", PL_RUNS, marks=thorough),
        pytest.param(LIGHTNING, "early", "5-after_backward 10-after_backward", marks=thorough),
        (ACCELERATE, "unseeded", "2-stepped 7-stepped 12-stepped 15-stepped"),
        pytest.param(ACCELERATE, "seedable", "7-stepped 10-stepped", marks=thorough),
        pytest.param(HF, "lora+epochs", "2-step_end 4-save 8-evaluate 14-log", marks=thorough),
        pytest.param(HF, "bf16+lengths", HF_STEPS, marks=thorough),
        pytest.param(HF, "unseeded+noisy", HF_STEPS, marks=thorough),
        pytest.param(HF, "stream+sharded", HF_STEPS, marks=thorough),
        pytest.param(HF, "workers+masking", "2-substep_end 7-step_end", marks=thorough),
        pytest.param(HF, "workers+curriculum", "2-substep_end 7-step_end", marks=thorough),
        pytest.param(HF, "best+tidy", "0-saved", marks=thorough),
        pytest.param(HF, "large", "5-substep_end 6-substep_end 10-step_end", marks=thorough),
        pytest.param(HF, "large+workers", "5-substep_end 7-step_end", marks=thorough),
        pytest.param(HF, "cached", "2-substep_end 7-step_end", marks=thorough),
        pytest.param(HF, "best+persistent", "2-substep_end 8-step_end", marks=thorough),
        pytest.param(LIGHTNING, "stream+old_name+spawn", PL_STEPS, marks=thorough),
        pytest.param(LIGHTNING, "often+bf16", "1-validation_end 7-after_backward", marks=thorough),
        pytest.param(LIGHTNING, "persistent", "2-after_backward 6-after_backward", marks=thorough),
        pytest.param(LIGHTNING, "manual", "2-after_backward 9-train_batch_end", marks=thorough),
        pytest.param(
            LIGHTNING,
            "manual+toggling",
            "5-after_backward 8-after_backward 14-train_batch_end",
            marks=thorough,
        ),
    ],
    ids=lambda value: "" if " " in value else value,
)
def test_kills_change_no_weight_metric_or_file(train, gloo, folder, script, features, kills):
    expected = outcome(gloo(script, features), folder)
    job = train(script, features, losses(kills))
    assert outcome(job, folder) == expected
    assert_only_the_lost_restarted(job)


# The last point of set-up, and the first of a step.
POINTS = {HF: ("epoch_begin", "step_begin"), LIGHTNING: ("train_epoch_start", "train_batch_start")}


def hand_over(job, script, gate, rank):
    """`gate` holds that rank until its successor is all but ready, so that steps are left."""
    step, point, *_ = gate.name.split("-")
    doomed = job.wait_for("fault", step=int(step), point=point, rank=rank)
    set_up = faults.plan(gate.parent, 0, POINTS[script][0], rank, "wait")
    os.kill(doomed["group"], signal.SIGTERM)
    job.wait_for("fault", step=0, point=POINTS[script][0], rank=rank)
    (slow := gate.parent / "slow").touch()
    set_up.unlink()
    gate.unlink()
    job.wait_for("handed_over")
    slow.unlink()


@pytest.mark.parametrize("script", [HF, pytest.param(LIGHTNING, marks=thorough)])
def test_three_ranks_survive_a_hand_over_and_a_kill(train, folder, script):
    features, in_step = "best+noisy+long", POINTS[script][1]
    expected = outcome(train(script, features, workers=3), folder)
    planned = [(2, in_step, 0, "wait"), (1, in_step, 2, "worker")]
    job = train(script, features, planned, workers=3, env=LONG_NOTICE, spares=2)
    hand_over(job, script, job.faults[0], 0)
    assert outcome(job, folder) == expected
    assert not job.events("rolled_back")


@thorough
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("script", [HF, LIGHTNING])
def test_fresh_processes_survive_kills_at_random_times(train, gloo, folder, script, workers, seed):
    print(f"REKNIT_TEST_SEEDS={seed} repeats this")
    chance = random.Random(f"{script} {workers} {seed}")
    features, in_step = "best+noisy+long", POINTS[script][1]
    undisturbed = gloo(script, features) if workers == 2 else train(script, features, workers=3)
    expected = outcome(undisturbed, folder)
    # Each victim dies between two gates of its own, so after the others' recoveries.
    spans = [(first + chance.randrange(2), chance.randrange(workers)) for first in (1, 5, 9)]
    planned = [(step + more, in_step, rank, "wait") for step, rank in spans for more in (0, 2)]
    planned.append((13, in_step, doomed := chance.randrange(workers), "wait"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={workers}"]
    job = train(script, features, planned, workers, LONG_NOTICE, torchrun, spares=1)
    *gates, last = job.faults
    job.faults = []
    for (step, rank), start, limit in zip(spans, gates[::2], gates[1::2], strict=True):
        victim = job.wait_for("fault", step=step, point=in_step, rank=rank)
        start.unlink()
        time.sleep(chance.uniform(0, 0.1))
        if chance.random() < 0.5:
            os.kill(victim["pid"], signal.SIGKILL)
        else:
            os.killpg(victim["group"], signal.SIGKILL)
        limit.unlink()
    job.wait_for("fault", step=13)
    poll_until(lambda: job.status()["spares"] == 1, "a spare")
    hand_over(job, script, last, doomed)
    assert outcome(job, folder) == expected
    assert len(job.events("state_borrowed")) >= len(spans)
    assert not job.events("rolled_back")


@pytest.mark.parametrize(
    ("script", "features", "point"),
    [
        (HF, "best+noisy", "step_end"),
        (HF, "thrice", "second_step_end"),
        (LIGHTNING, "noisy", "train_batch_end"),
    ],
)
@thorough
def test_the_loss_of_every_trainer_rolls_back(train, gloo, folder, script, features, point):
    expected = outcome(gloo(script, features), folder)
    job = train(script, features, [(7, point, rank, "trainer") for rank in (0, 1)])
    assert outcome(job, folder) == expected
    assert job.events("rolled_back")


@thorough
def test_a_loss_while_a_callback_has_exchanged_the_weights_rolls_back(train, gloo, folder):
    expected = outcome(gloo(HF, "averaged"), folder)
    job = train(HF, "averaged", losses("3-evaluate 6-prediction_step"))
    assert outcome(job, folder) == expected
    assert "the script had changed the weights" in job.output


@thorough
@pytest.mark.parametrize("script", [HF, LIGHTNING])
def test_reknit_check_passes_them(event_log, forked, folder, tmp_path, script):
    command = [REKNIT, "check", "-n", 2, "--", *forked, SCRIPTS / "hooked.py", SCRIPTS / script]
    env = {**QUIET, "FAULTS": str(tmp_path), "NODES": "2"}
    check = event_log.spawn([*command, folder, "noisy"], env)
    assert check.wait(3 * PATIENCE) == 0


@thorough
def test_a_pod_of_two_processes_loses_one_and_then_both(train, folder):
    expected = outcome(train(HF, "thrice", processes=2), folder)
    planned = [(2, "log", 1, "trainer"), (6, "log", 3, "worker"), (4, "second_log", 0, "trainer")]
    job = train(HF, "thrice", planned, processes=2)
    assert outcome(job, folder) == expected
    assert not job.events("rolled_back")


@thorough
def test_a_callback_that_swaps_the_weights_gets_full_checkpoints(train, gloo, folder):
    expected = outcome(gloo(LIGHTNING, "average"), folder)
    job = train(LIGHTNING, "average", losses("4-validation_end 6-train_batch_end"))
    assert outcome(job, folder) == expected
    assert_only_the_lost_restarted(job, "full")


@thorough
def test_one_rank_goes_on_in_a_later_run(train, folder):
    expected = outcome(train(HF, "thrice", workers=1), folder)
    planned = [(0, "second_train_begin", 0, "trainer"), (5, "third_step_end", 0, "trainer")]
    job = train(HF, "thrice", planned, workers=1)
    assert outcome(job, folder) == expected
    assert_only_the_lost_restarted(job, "full")


@pytest.mark.parametrize(
    ("script", "features", "kills"),
    [
        (HF, "new_optimizer+holding", "3-step_end 7-step_end"),
        (LIGHTNING, "new_optimizer", "6-after_backward 15-after_backward"),
        pytest.param(HF, "best", "1-step_end 5-step_begin 7-step_end 10-log", marks=thorough),
        pytest.param(HF, "new_optimizer", "6-step_end 6-optimizer_step 9-step_end", marks=thorough),
        pytest.param(
            LIGHTNING, "own_optimizer", "2-after_backward 9-after_backward", marks=thorough
        ),
        pytest.param(
            LIGHTNING, "new_optimizer", "12-after_backward,13-train_batch_end", marks=thorough
        ),
    ],
    ids=lambda value: "" if " " in value else value,
)
def test_what_a_callback_has_replaced_comes_back(train, gloo, folder, script, features, kills):
    expected = outcome(gloo(script, f"switching+{features}"), folder)
    job = train(script, f"switching+{features}", losses(kills))
    assert outcome(job, folder) == expected
    assert_only_the_lost_restarted(job, "full" if "new_optimizer" in features else "live")
