"""DDP with live state: a kill at any point of a step changes no bit, and no survivor restarts.

With DEVICE=cuda, the models are on a GPU.
"""

import itertools
import struct

import pytest
from support import faults
from support.checkpoint_dir import expire_leases
from support.harness import TRAINERS_DIR, poll_until

POINTS = ["start", "forward", "backward", "step", "stepped", "logged"]
LIVE_LOOPS = ["Loop", "Accumulate", "Clip", "Scaler", "Average", "TwoOptimizers", "ByHand"]
LIVE_LOOPS += ["Plateau", "Frozen", "Clamped", "Momentum"]
STEPS = 16


@pytest.fixture
def train(start_with_faults):
    def start(loop, workers=2, planned=(), steps=STEPS, env=None, **flags):
        script = [TRAINERS_DIR / "torch/live_loops.py", loop, steps]
        return start_with_faults(workers, script, planned, env, **flags)

    return start


def outcome(job, what="model"):
    """Each rank's model and losses, on which all its lives must agree."""
    job.finish()
    assert "Traceback" not in job.output
    assert not any(path.exists() for path in job.faults), "a fault did not strike"
    found = {}
    for event in job.events("trainer_result"):
        assert found.setdefault(event["rank"], event[what]) == event[what]
    for event in job.events("trainer_loss") if what == "model" else ():
        assert found.setdefault((event["rank"], event["step"]), event["loss"]) == event["loss"]
    assert found
    return found


def everywhere(loop, ranks):
    """Each point loses a trainer in one step and a worker in another. The ranks take turns."""
    points = POINTS + ["second"] * (loop == "TwoOptimizers")
    points = [point for point in points if (loop, point) != ("Frozen", "backward")] or points
    losses = [(point, what) for what in ("trainer", "worker") for point in points]
    turns = itertools.cycle([0, ranks - 1, ranks - 1])
    if loop == "Accumulate":
        # The turn passes only at a boundary. Between two, both ranks could die before a call.
        turns = (step // 3 % 2 * (ranks - 1) for step in itertools.count(1))
    return [(step, point, next(turns), what) for step, (point, what) in enumerate(losses, 1)]


def in_ci(cases, *chosen):
    """The other cases are for `make test-all`."""
    return [
        pytest.param(*case, marks=() if case in chosen else pytest.mark.thorough) for case in cases
    ]


def modes(job):
    return [event["mode"] for event in job.events("state_kept", slot=0)]


@pytest.mark.parametrize(
    ("loop", "processes"),
    in_ci(itertools.product(LIVE_LOOPS, [1, 2]), ("Loop", 1), ("ByHand", 2), ("TwoOptimizers", 1)),
)
def test_a_kill_at_any_point_changes_no_bit(train, loop, processes):
    expected = outcome(train(loop, processes=processes))
    planned = [*everywhere(loop, 2 * processes), (STEPS, "finished", 0, "trainer")]
    job = train(loop, planned=planned, processes=processes)
    assert outcome(job) == expected
    assert set(modes(job)) == {"live"}
    assert not job.events("rolled_back")
    lost = sum(processes if what == "worker" else 1 for *_, what in planned)
    assert len(job.events("trainer_started")) == 2 * processes + lost
    # With accumulation, a rank that was lost at a step's end is lost again before it has caught up.
    assert len(job.events("state_borrowed")) >= len(planned) - (loop == "Accumulate")


@pytest.mark.parametrize("point", ["start", "stepped"])
def test_a_kill_in_the_first_step_gets_the_optimizers_new_tensors(train, point):
    job = train("Loop", 3, [(0, point, 1, "worker")], steps=3)
    assert outcome(job) == outcome(train("Loop", 3, steps=3))
    assert not job.events("rolled_back")


@pytest.mark.parametrize(
    ("loop", "processes", "reason"),
    [
        ("Twice", 1, "steps more than once"),
        *in_ci(
            [
                ("Twice", 2, "steps more than once"),
                ("Closure", 1, "has a closure"),
                ("Reduce", 1, "addressed calls"),
            ]
        ),
    ],
)
def test_a_loop_that_live_state_cannot_serve_gets_full_checkpoints(train, loop, processes, reason):
    expected = outcome(train(loop, processes=processes))
    job = train(loop, planned=everywhere(loop, 2 * processes), processes=processes)
    assert outcome(job) == expected
    assert not job.events("rolled_back")
    undisturbed = train(loop, processes=processes, steps=3)
    undisturbed.finish()
    (event,) = undisturbed.events("state_kept", slot=0, mode="full")
    assert reason in event["message"]


@pytest.mark.parametrize("loop", in_ci([("Twice",), ("Closure",), ("Average",)], ("Average",)))
def test_a_loss_before_the_loop_has_shown_its_ways_rolls_back(train, loop):
    job = train(loop, planned=[(0, "logged", 1, "trainer")], steps=4)
    assert outcome(job) == outcome(train(loop, steps=4))
    assert job.events("rolled_back")


def test_a_loss_while_the_weights_are_exchanged_for_their_average_rolls_back(train):
    job = train("Exchange", planned=[(3, "evaluated", 1, "trainer")], steps=5)
    assert outcome(job) == outcome(train("Exchange", steps=5))
    assert "the script had changed the weights" in job.output


def test_so_does_one_after_a_rare_change_by_hand_that_the_script_computes_from(train):
    job = train("ClampedOnce", planned=[(5, "stepped", 1, "trainer")], steps=7)
    assert outcome(job) == outcome(train("ClampedOnce", steps=7))
    assert "the script had changed the weights by hand" in job.output


@pytest.mark.parametrize(
    ("loop", "step"),
    in_ci(
        [
            ("StillAverage", 2),
            ("StillAverage", 3),
            ("StillAverageToReturn", 3),
            ("StillElementToReturn", 3),
        ],
        ("StillElementToReturn", 3),
    ),
)
def test_so_does_one_while_that_average_has_not_moved(train, loop, step):
    job = train(loop, planned=[(step, "evaluated", 0, "trainer")], steps=4)
    assert outcome(job) == outcome(train(loop, steps=4))
    assert job.events("rolled_back")


def test_a_boundary_describes_the_state_only_after_a_change_and_misses_none(start_with_faults):
    job = start_with_faults(2, [TRAINERS_DIR / "torch/described.py"])
    job.finish()
    assert "Traceback" not in job.output and set(modes(job)) == {"live"}
    work = {event["step"]: event["work"] for event in job.events("trainer_boundary", rank=0)}
    changed = {event["what"]: event["step"] for event in job.events("trainer_changed", rank=0)}
    assert all(step + 1 in work for step in changed.values())
    assert [work[step] for step in range(3, changed["data"] + 1)] == [0] * 6
    assert work[changed["state's tensor"] + 1] > 0
    assert work[changed["rate"] + 1] == work[changed["no method"] + 3] == 0


def test_a_kill_after_tensors_were_replaced_changes_no_bit(train):
    planned = [(3, "start", 1, "trainer"), (5, "stepped", 0, "trainer"), (8, "logged", 1, "worker")]
    job = train("Replaced", planned=planned, steps=10)
    assert outcome(job) == outcome(train("Replaced", steps=10))
    assert not job.events("rolled_back")


def test_a_replayed_vote_or_comparison_has_the_same_input(train):
    planned = [(1, "voted", 0, "trainer"), (5, "voted", 1, "trainer")]
    job = train("Voted", planned=planned, steps=7, verify_replay="true")
    assert outcome(job) == outcome(train("Voted", steps=7))
    assert not job.events("rolled_back")


def test_a_job_of_one_rank_gets_full_checkpoints(train):
    job = train("Loop", 1, [(5, "stepped", 0, "trainer")])
    assert outcome(job) == outcome(train("Loop", 1))
    assert set(modes(job)) == {"full"}


def test_the_loss_of_every_trainer_rolls_back_to_an_image(train):
    job = train("Loop", planned=[(9, "logged", rank, "trainer") for rank in (0, 1)])
    assert outcome(job) == outcome(train("Loop"))
    assert "every trainer that had the job's state has ended" in job.output
    assert job.events("rolled_back")


@pytest.mark.parametrize("noticed", in_ci([([1],), ([0, 1],)], ([0, 1],)))
def test_a_hand_over_passes_the_state_on(train, noticed):
    planned = [(3, "start", rank, "notice") for rank in noticed]
    planned = [(2, "start", 0, "wait"), *planned, (4, "start", 0, "wait")]
    job = train("Average", planned=planned, steps=40, env={"STEP_DELAY": "0.1"}, spares=2)
    job.wait_for("fault")
    poll_until(lambda: job.status()["spares"] == 2, "the spares")
    job.faults[0].unlink()
    job.wait_for("trainer_set_up", 2 + len(noticed))
    job.faults[-1].unlink()
    assert outcome(job) == outcome(train("Average", steps=40))
    assert {event["slot"] for event in job.events("handed_over")} == set(noticed)
    assert len(job.events("state_borrowed")) == len(noticed)
    assert not job.events("rolled_back")


def worker_of(job, slot):
    return int(job.wait_for("ring_formed", slot=slot)["pod"].removeprefix("worker-"))


def give_notice_in_pause(train, directory, loop, point, **flags):
    """Slot 1 is lost at this point of step 5, and slot 0 gets a notice."""
    planned = [(5, point, rank, "wait") for rank in range(2 * flags.get("processes", 1))]
    job = train(loop, planned=planned, checkpoint_dir=directory, restart_delay="1h", **flags)
    job.wait_for("checkpoint_saved", step=0)
    job.wait_for("fault", len(planned))
    job.kill_workers(worker_of(job, 1))
    job.wait_for("ring_paused")
    for fault in job.faults:
        fault.unlink()
    job.give_notice(worker_of(job, 0))
    return job


def save_paused_ring(train, directory, loop, point, **flags):
    """Returns the saved step."""
    job = give_notice_in_pause(train, directory, loop, point, **flags)
    step = {"Voted": 4, "Accumulate": 3}.get(loop, 5)
    job.wait_for("checkpoint_saved", step=step)
    job.close()
    expire_leases(directory)
    return step


@pytest.mark.parametrize(
    ("loop", "processes", "point"),
    in_ci(
        [
            ("Loop", 1, "forward"),
            ("Frozen", 2, "forward"),
            ("ByHand", 2, "forward"),
            ("Momentum", 1, "forward"),
            ("TwoOptimizers", 1, "step"),
            *((loop, 1, "stepped") for loop in LIVE_LOOPS),
            ("ByHand", 2, "logged"),
            ("Overlap", 1, "stepped"),
            ("Epochs", 1, "stepped"),
            ("Average", 2, "logged"),
            ("StillAverageByData", 1, "evaluated"),
            ("StillAverageFirst", 1, "evaluated"),
            ("OneRanksElement", 2, "evaluated"),
            ("Voted", 1, "voted"),
            ("Message", 1, "message"),
            ("MessageFirst", 1, "message"),
            ("InGroup", 2, "message"),
        ],
        ("Message", 1, "message"),
        ("Loop", 1, "forward"),
        ("Momentum", 1, "forward"),
        ("Clamped", 1, "stepped"),
        ("Voted", 1, "voted"),
    ),
)
def test_a_paused_ring_saves_its_last_step_at_a_notice(train, tmp_path, loop, processes, point):
    """The survivor waits before its update, in a later call, for a message, or in the boundary."""
    flags = {"steps": 8, "processes": processes}
    step = save_paused_ring(train, tmp_path, loop, point, **flags)
    resumed = train(loop, checkpoint_dir=tmp_path, **flags)
    assert outcome(resumed) == {
        key: value
        for key, value in outcome(train(loop, **flags)).items()
        if not isinstance(key, tuple) or key[1] >= step
    }
    assert resumed.events("resumed_from_disk", step=step) and not resumed.events("rolled_back")


@pytest.mark.thorough
def test_the_last_step_is_saved_after_a_loop_with_no_final_checkpoint(train, tmp_path):
    save_paused_ring(train, tmp_path, "OrElse", "finished", steps=5)
    resumed = train("OrElse", checkpoint_dir=tmp_path, steps=5)
    assert outcome(resumed) == outcome(train("OrElse", steps=5))
    assert resumed.events("resumed_from_disk", step=5) and not resumed.events("rolled_back")


def exported(directory):
    """The step, and the tensors."""
    from reknit.export.__main__ import export
    from safetensors import safe_open

    export(directory, directory / "model", None)
    file = safe_open(directory / "model", "np")
    names = file.keys()
    return int(file.metadata()["step"]), {name: file.get_tensor(name).tobytes() for name in names}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("loop", "width", "point"), [("Frozen", "4600", "stepped"), ("Loop", "1500", "forward")]
)
def test_a_step_is_saved_where_no_image_fits(train, tmp_path, loop, width, point):
    """Nor do Loop's previous weights, which it does not need before its update."""
    flags = {"steps": 8, "env": {"WIDTH": width}, "memory": "64Mi"}
    save_paused_ring(train, tmp_path, loop, point, **flags)
    assert exported(tmp_path)[0] == 5
    resumed, calm = train(loop, checkpoint_dir=tmp_path, **flags), train(loop, **flags)
    assert outcome(resumed).items() <= outcome(calm).items()
    assert resumed.events("resumed_from_disk", step=5)
    event = calm.events("state_kept")[-1]
    assert not event["image_kept"] and event["previous_kept"] == (loop == "Frozen")


NO_PREVIOUS = {"env": {"WIDTH": "1500"}, "memory": "64Mi"}


@pytest.mark.parametrize(
    ("loop", "point", "flags"),
    in_ci(
        [
            ("StillAverage", "evaluated", {}),
            ("StillAverageByDict", "evaluated", {"processes": 2}),
            ("StillAverageFirst", "evaluated", NO_PREVIOUS),
            ("Exchange", "evaluated", {}),
            ("StillElement", "evaluated", {}),
            ("StillElementFirst", "evaluated", NO_PREVIOUS),
            ("FrozenElementFirst", "evaluated", {}),
            ("ByHand", "forward", NO_PREVIOUS),
            ("Plateau", "stepped", NO_PREVIOUS),
            ("MomentumByData", "forward", {}),
            ("TwiceLater", "stepped", {}),
            ("ClosureLater", "stepped", {}),
        ],
        ("StillElement", "evaluated", {}),
    ),
)
def test_a_step_that_would_not_resume_exactly_is_not_saved(train, tmp_path, loop, point, flags):
    flags = {"steps": 8, **flags}
    job = give_notice_in_pause(train, tmp_path, loop, point, **flags)
    job.wait_until(
        lambda: job.events("step_not_saved", step=5) or job.events("checkpoint_saved", step=5),
        "a refusal, or the save of a copy that was made at that boundary",
    )
    job.close()
    expire_leases(tmp_path)
    step, tensors = exported(tmp_path)
    assert not tensors["0.bias"].startswith(struct.pack("f", 0.25)), "that is the average"
    resumed = train(loop, checkpoint_dir=tmp_path, **flags)
    assert outcome(resumed).items() <= outcome(train(loop, **flags)).items()
    assert resumed.events("resumed_from_disk", step=step)


@pytest.mark.thorough
def test_a_saved_step_exports_as_its_boundary_and_other_workers_pass_it_over(
    train, tmp_path_factory
):
    inside, ended = tmp_path_factory.mktemp("inside"), tmp_path_factory.mktemp("ended")
    save_paused_ring(train, inside, "Loop", "stepped", steps=8)
    train("Loop", steps=5, checkpoint_dir=ended).finish()
    assert exported(inside) == exported(ended)
    larger = train("Loop", 3, steps=8, checkpoint_dir=inside)
    larger.finish()
    reason = larger.events("rolled_back")[0]["message"]
    assert "saved inside a step" in reason and "2 ranks made it, and this job has 3" in reason


def test_the_only_trainer_with_the_state_lends_it_to_a_spare_at_a_notice(train):
    """The other's successor is stuck, so the ring cannot reach a boundary to hand over at."""
    job = train("Loop", planned=[(5, "forward", 1, "wait")], steps=8, spares=1)
    job.wait_for("fault")
    stuck = faults.plan(job.faults[0].parent, 0, "set_up", 1, "wait")
    faults.plan(stuck.parent, 5, "backward", 1, "trainer")
    job.faults[0].unlink()
    job.wait_for("fault", point="set_up")
    job.give_notice(worker_of(job, 0))
    job.wait_for("peer_lost", slot=0, cause="pod_ending")
    job.wait_for("state_borrowed", rank=0)
    stuck.unlink()
    assert outcome(job) == outcome(train("Loop", steps=8))
    assert not job.events("rolled_back")


LARGE = {"WIDTH": "4600"}  # 81 MiB in one tensor


@pytest.mark.parametrize("loop", in_ci([("Loop",), ("Frozen",)], ("Frozen",)))
def test_a_model_larger_than_the_memory_setting_recovers(train, loop):
    expected = outcome(train(loop, steps=5, env=LARGE), "weights")
    planned = [(1, "backward", 1, "worker"), (3, "stepped", 0, "trainer")]
    job = train(loop, planned=planned, steps=5, env=LARGE, memory="80Mi")
    assert outcome(job, "weights") == expected
    assert not job.events("rolled_back")
    assert not job.events("unprotected")


@pytest.mark.thorough
def test_the_memory_that_the_event_names_is_enough(train):
    short = train("Loop", steps=2, env=LARGE, memory="80Mi")
    short.finish()
    event = short.events("state_kept", slot=0)[-1]
    assert not event["previous_kept"]
    planned = [
        (2, "stepped", 1, "worker"),
        (4, "logged", 0, "trainer"),
        (4, "logged", 1, "trainer"),
    ]
    job = train("Loop", planned=planned, steps=6, env=LARGE, memory=event["memory_for_all"])
    assert outcome(job) == outcome(train("Loop", steps=6, env=LARGE))


@pytest.mark.thorough
def test_checkpoint_dir_holds_a_model_larger_than_memory_and_frozen_tensors_once(train, tmp_path):
    flags = {"env": LARGE, "memory": "80Mi", "checkpoint_dir": tmp_path, "checkpoint_every": "1ms"}
    planned = [(6, "start", 0, "wait"), *((6, "logged", rank, "trainer") for rank in (0, 1))]
    job = train("Frozen", planned=planned, steps=8, **flags)
    job.wait_for("checkpoint_saved")
    job.faults[0].unlink()
    assert outcome(job) == outcome(train("Frozen", steps=8, env=LARGE))
    assert job.events("rolled_back", **{"from": "disk"})
    size = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert 80 << 20 < size < 90 << 20


def test_ranks_whose_weights_differ_fail_the_job(train):
    assert "the ranks' copies of 'argument 1" in train("Drift").failure()


@pytest.mark.parametrize(("loop", "steps", "last"), [("Average", 6, 6), ("Accumulate", 7, 6)])
def test_a_new_job_trains_on_from_the_last_boundary(train, tmp_path, loop, steps, last):
    """There is none after the last step while gradients wait for an optimizer's."""
    train(loop, steps=steps, checkpoint_dir=tmp_path).finish()
    job = train(loop, planned=[(last, "logged", 1, "trainer")], steps=9, checkpoint_dir=tmp_path)
    assert outcome(job, "weights") == outcome(train(loop, steps=9), "weights")
    passed_over = job.events("rolled_back")  # a checkpoint of the final models alone
    assert {each["step"] for each in passed_over or job.events("resumed_from_disk")} == {last}
    assert len(passed_over) == (0 if steps == last else 2)


def test_an_average_that_a_recovery_has_damaged_is_never_kept(train):
    job = train("Overlap", planned=[(4, "stepped", 1, "trainer")], steps=6)
    assert outcome(job) == outcome(train("Overlap", steps=6))
    assert job.events("rolled_back")


@pytest.mark.parametrize("loop", ["Best", "BestAtEnd", "BestOrElse", "BestInBar", "BestBatch"])
def test_weights_that_are_loaded_after_the_loop_are_not_taken_for_the_last_steps(train, loop):
    job = train(loop, planned=[(4, "finished", 0, "trainer")], steps=4)
    assert outcome(job) == outcome(train(loop, steps=4))
    assert bool(job.events("rolled_back")) == (loop == "BestOrElse")


@pytest.mark.parametrize(
    ("loop", "saved"),
    [
        ("Best", 5),
        ("BestEpoch", 4),
        ("BestInBar", 5),
        pytest.param("BestShortEpoch", 4, marks=pytest.mark.thorough),
    ],
)
def test_a_loop_that_breaks_leaves_its_final_state_for_a_new_job(train, tmp_path, loop, saved):
    train(loop, steps=4, checkpoint_dir=tmp_path).finish()
    job = train(loop, steps=8, checkpoint_dir=tmp_path)
    assert outcome(job) == outcome(train(loop, steps=8))
    assert job.events("resumed_from_disk", step=saved)


def test_a_job_that_was_lost_after_its_break_does_not_train_on(train, tmp_path):
    lost = train("Best", planned=[(4, "finished", 0, "wait")], steps=4, checkpoint_dir=tmp_path)
    lost.wait_for("checkpoint_saved", step=5)
    lost.close()
    job = train("Best", steps=4, checkpoint_dir=tmp_path)
    assert outcome(job) == outcome(train("Best", steps=4))
    assert job.events("resumed_from_disk", step=5)


def test_an_epochs_first_lines_see_trained_weights_and_are_undone(train, tmp_path):
    calm = train("Epochs", steps=8)
    planned = [(2, "stepped", 1, "trainer"), *((7, "stepped", rank, "trainer") for rank in (0, 1))]
    job = train("Epochs", planned=planned, steps=8, checkpoint_dir=tmp_path)
    assert outcome(job) == outcome(calm)
    _, again, *_ = job.events("trainer_epoch", rank=1)
    assert again["weights"] == calm.events("trainer_step", step=2)[0]["weights"]
    assert job.events("rolled_back", step=7)


UNSEEDED = {"env": {"WIDTH": "1500"}, "memory": "64Mi", "steps": 4}  # too large to keep rank 0's


def test_a_large_unseeded_model_returns_to_checkpoint_dir(train, tmp_path):
    planned = [(3, "start", 0, "wait"), (3, "logged", 0, "worker"), (3, "logged", 1, "worker")]
    job = train("Loop", planned=planned, checkpoint_dir=tmp_path, **UNSEEDED)
    job.wait_for("checkpoint_saved", step=3)
    job.faults[0].unlink()
    assert outcome(job, "weights") == outcome(train("Loop", **UNSEEDED), "weights")
    assert job.events("rolled_back", **{"from": "disk"})


def test_a_copy_of_it_that_state_lacks_is_refused(train):
    train("Anchor", **UNSEEDED).wait_for_text("would lose a copy of the model")
