"""Trainer and Lightning scripts that never name Reknit end as on Gloo, whatever is killed."""

import hashlib
import itertools
import os
import random
import shutil
import signal
import sys
import time

import pytest
from support import faults, preloaded
from support.harness import PATIENCE, REKNIT, TRAINERS_DIR, EventLog, free_port, poll_until

SCRIPTS = TRAINERS_DIR / "unchanged"
HF, LIGHTNING = "hf_trainer.py", "lightning_trainer.py"
ACCELERATE, REPORTING = "accelerate_loop.py", "reporting.py"
MODULES = ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "peft"]
MODULES += ["lightning.pytorch", "pytorch_lightning", "torch.utils.tensorboard"]
QUIET = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
LONG_NOTICE = {"REKNIT_NOTICE_MS": "300000"}  # for a spare's start on a busy machine
FIRST, _, LAST = os.environ.get("REKNIT_TEST_SEEDS", str(int(time.time()))).partition("-")
SEEDS = range(int(FIRST), int(LAST or FIRST) + 1)

thorough = pytest.mark.thorough


@pytest.fixture(scope="module")
def forked(tmp_path_factory):
    path = tmp_path_factory.mktemp("frameworks") / "socket"
    event_log = EventLog()
    try:
        event_log.spawn([sys.executable, "-m", preloaded.__name__, "serve", path, *MODULES], QUIET)
        event_log.wait_for("preloaded")
        yield [sys.executable, "-S", preloaded.__file__, "run", path]
    finally:
        event_log.close()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def gloo(forked, folder, tmp_path):
    def run(script, features):
        port = free_port()
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "FAULTS": str(tmp_path)}
        env |= {"WORLD_SIZE": "2", "NODES": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        features = features.replace("+spawn", "")  # which Reknit runs as plain DDP
        event_log = EventLog()
        try:
            ranks = [
                event_log.spawn(
                    [*forked, SCRIPTS / script, folder, features],
                    {**QUIET, **env, "RANK": rank, "NODE_RANK": rank},
                )
                for rank in "01"
            ]
            event_log.wait_for_silence()
            assert [rank.wait() for rank in ranks] == [0, 0], event_log.output
        finally:
            event_log.close()
        return event_log

    return run


@pytest.fixture
def train(start_job, forked, folder, tmp_path_factory):
    def start(script, features, planned=(), workers=2, env=None, launcher=(), **flags):
        directory = tmp_path_factory.mktemp("faults")
        paths = [faults.plan(directory, *fault) for fault in planned]
        command = [
            *(launcher or [*forked, SCRIPTS / "hooked.py"]),
            SCRIPTS / script,
            folder,
            features,
        ]
        env = {**QUIET, "FAULTS": str(directory), "NODES": str(workers), **(env or {})}
        job = start_job(workers, command, env=env, **flags)
        job.faults = paths
        return job

    return start


def points_of(folder):
    """As TensorBoard shows them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(folder)).Reload()
    tags = [tag for tag in board.Tags()["scalars"] if not tag.endswith(("time", "second"))]
    return {tag: [(each.step, each.value) for each in board.Scalars(tag)] for tag in tags}


def outcome(event_log, folder, *, has_checkpoints=True):
    """Each rank's result, on which all its lives must agree, and the files, which it removes."""
    if hasattr(event_log, "faults"):
        for count in range(len(event_log.faults)):  # each has its own time limit
            event_log.wait_for("fault", count + 1)
        event_log.finish()
        assert not [*folder.parent.glob(".reknit-*")]
        assert "Traceback" not in event_log.output
        assert ("has no checkpoints" not in event_log.output) == has_checkpoints
        assert "is not what it was" not in event_log.output
        assert [path.name for path in event_log.faults if path.exists()] == [], (
            "these did not strike"
        )
    found = {}
    for event in event_log.events("result"):
        assert found.setdefault(event["rank"], event["result"]) == event["result"]
    assert found
    files = [path for path in folder.rglob("*") if path.is_file()]
    boards = sorted({path.parent for path in files if "tfevents" in path.name})
    found["boards"] = [points_of(board) for board in boards]
    for path in files:
        if path.suffix == ".csv":
            found[str(path)] = path.read_text()
        elif "tfevents" not in path.name:
            is_model = path.suffix == ".safetensors"
            found[str(path)] = is_model and hashlib.sha256(path.read_bytes()).hexdigest()
    shutil.rmtree(folder)
    return found


def losses(text, ranks=2):
    """From words such as 3-log,3-save, each of one step. From word to word the ranks take turns."""
    turns = itertools.cycle([0, ranks - 1])
    kinds = itertools.cycle(["trainer", "worker", "worker"])
    return [
        (*fault.split("-"), rank, next(kinds))
        for word, rank in zip(text.split(), turns, strict=False)
        for fault in word.split(",")
    ]


def assert_only_the_lost_restarted(job, mode="live"):
    assert not job.events("rolled_back")
    assert len(job.events("trainer_started")) == job.workers + len(job.faults)
    assert job.events("state_kept", slot=0)[-1]["mode"] == mode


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
def test_a_later_training_that_cannot_have_checkpoints_is_repeated(train, gloo, folder):
    expected = outcome(gloo(LIGHTNING, "then_listed"), folder)
    job = train(LIGHTNING, "then_listed", losses("2-second_after_backward"))
    found = outcome(job, folder, has_checkpoints=False)
    assert [found[rank] for rank in (0, 1)] == [expected[rank] for rank in (0, 1)]


@thorough
@pytest.mark.parametrize(
    ("features", "kills", "cause"),
    [
        ("best+purged", "0-saved", "cannot load the best model"),
        ("hooked", "6-step_end", "would lack the hook"),
        ("counter", "6-step_end", "loading a sample changes something inside this Texts"),
        ("hidden", "6-step_end", "is not what it was before the restart"),
    ],
)
def test_what_a_restarted_rank_cannot_get_back_fails_the_job(train, features, kills, cause):
    assert cause in train(HF, features, losses(kills)).failure()


@thorough
def test_data_that_differs_each_time_does_not_fail_a_recovery(train):
    job = train(HF, "entropy", losses("6-step_end"))
    job.finish()
    assert "as it would differ in any other run" in job.output


@thorough
def test_a_loss_while_a_callback_has_exchanged_the_weights_rolls_back(train, gloo, folder):
    expected = outcome(gloo(HF, "averaged"), folder)
    job = train(HF, "averaged", losses("3-evaluate 6-prediction_step"))
    assert outcome(job, folder) == expected
    assert "the script had changed the weights" in job.output


@thorough
def test_a_restart_hides_no_point_of_an_earlier_training(train, folder):
    def points(job):
        return {tag: sorted(each) for tag, each in outcome(job, folder)["boards"][0].items()}

    planned = losses("3-second_step_end,7-second_step_end")
    assert points(train(HF, "twice", planned)) == points(train(HF, "twice"))


@thorough
@pytest.mark.parametrize(("features", "workers"), [("heavy", 1), ("heavy+average", 2)])
def test_earlier_trainings_do_not_make_a_checkpoint_too_large(train, folder, features, workers):
    """Each leaves a record of 12 MiB or more, so the last could not have full checkpoints."""
    job = train(LIGHTNING, features, workers=workers, memory="128Mi")
    outcome(job, folder, has_checkpoints=False)
    assert job.events("state_kept", slot=0)[0]["mode"] == "full"
    assert "would not fit in `memory`" in job.output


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
    ("script", "features", "env"),
    [(HF, "search", {}), (HF, "plain", {"REKNIT_RESTART_MODE": "1"}), (LIGHTNING, "reload", {})],
)
def test_what_is_known_in_time_is_left_to_its_own_backend(train, script, features, env):
    job = train(script, features, env=env)
    job.finish()
    assert {event["mode"] for event in job.events("protection")} == {"restart"}


@pytest.mark.parametrize(
    ("script", "features", "kills"),
    [
        (HF, "unprepared", "3-step_begin"),
        pytest.param(HF, "unprepared", "3-step_begin 3-optimizer_step", marks=thorough),
        pytest.param(LIGHTNING, "listed", "8-after_backward", marks=thorough),
        pytest.param(LIGHTNING, "fetching", "5-after_backward", marks=thorough),
    ],
)
def test_data_that_cannot_be_replayed_restarts_all_from_the_scripts_own_file(
    train, gloo, folder, script, features, kills
):
    gloo(script, f"{features}+resume+interrupted")
    expected = outcome(gloo(script, f"{features}+resume"), folder)
    job = train(script, f"{features}+resume", losses(kills))
    found = outcome(job, folder)
    assert [found[rank] for rank in (0, 1)] == [expected[rank] for rank in (0, 1)]
    assert job.events("protection")[-1]["mode"] == "restart"


@thorough
@pytest.mark.parametrize("features", ["swa", "pruning", "finder", "tuner"])
def test_a_callback_that_cannot_be_replayed_restarts_all(train, gloo, folder, features):
    expected = outcome(gloo(LIGHTNING, features), folder)
    job = train(LIGHTNING, features, losses("6-after_backward"))
    found = outcome(job, folder)
    assert [found[rank] for rank in (0, 1)] == [expected[rank] for rank in (0, 1)]
    assert job.events("protection")[-1]["mode"] == "restart"


@pytest.mark.parametrize(
    ("script", "features", "flags", "cause"),
    [
        (HF, "alone", {}, "use_cpu=True"),
        (HF, "plain", {"min_workers": 1}, "min-workers"),
        (LIGHTNING, "plain", {"min_workers": 1}, "under min-workers"),
        (LIGHTNING, "alone", {}, "this job has num_nodes=2 and devices=1"),
    ],
)
def test_what_cannot_be_recovered_is_refused_at_the_start(train, script, features, flags, cause):
    job = train(script, features, **flags)
    assert cause in job.failure()
    assert len(job.events("trainer_started")) <= 2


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
