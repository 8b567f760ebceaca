"""After a fault, a script's own loop gives the undisturbed result, or it was refused by name."""

import pytest
from support.checkpoint_dir import saved_steps
from support.harness import own_loop

THOROUGH = pytest.mark.thorough
KILLS = [(2, "stepped", 1, "trainer"), (5, "start", 0, "worker"), (7, "stepped", 0, "trainer")]
KILLS += [(10, "start", 1, "trainer"), (12, "finished", 0, "trainer")]


@pytest.fixture
def train(start_with_faults):
    def start(loop, planned=(), env=None, workers=2, **flags):
        script = own_loop(loop)
        return start_with_faults(workers, script, planned, env, **flags)

    return start


def outcome(job):
    job.finish()
    assert "Traceback" not in job.output
    assert not any(path.exists() for path in job.faults), "a fault did not strike"
    found = {}
    for event in job.events("trainer_result"):
        result = event["model"], event["values"]
        assert found.setdefault(event["rank"], result) == result
    assert len(found) == 2
    return found


@pytest.mark.parametrize(
    ("loop", "mode"),
    [
        ("prefetch", "live"),
        ("meters", "live"),
        ("averages", "live"),
        ("toggled", "live"),
        ("module", "full"),
        ("wrapped", "live"),
        ("sparse", "live"),
        ("reads_files", "live"),
        ("out_of_sight", "live"),
        ("out_of_sight", "full"),
        ("opaque", "live"),
        ("changed_data", "live"),
        ("changed_under_workers", "live"),
        pytest.param("opaque", "full", marks=THOROUGH),
        pytest.param("changed_data", "full", marks=THOROUGH),
        pytest.param("module", "live", marks=THOROUGH),
        *(
            pytest.param(loop, "full", marks=THOROUGH)
            for loop in ("prefetch", "meters", "averages", "wrapped", "sparse", "reads_files")
        ),
    ],
)
def test_variables_that_carry_over_survive_kills(train, loop, mode):
    env = {"FULL": "1"} if mode == "full" else {}
    expected = outcome(train(loop, env=env))
    job = train(loop, KILLS, env)
    assert outcome(job) == expected
    assert not job.events("rolled_back")
    assert job.events("state_kept")[-1]["mode"] == mode


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"FROZEN": "1", "CLIP": "1"},
        pytest.param({"FULL": "1"}, marks=THOROUGH),
        pytest.param({"FULL": "1", "FROZEN": "1", "CLIP": "1"}, marks=THOROUGH),
    ],
    ids="+".join,
)
def test_parameter_groups_that_the_loop_adds_survive_kills(train, env):
    expected = outcome(train("added_groups", env=env))
    job = train("added_groups", KILLS, env)
    assert outcome(job) == expected
    # Only a loss in the very step that unfreezes a layer, which has no previous weights yet
    reasons = {each["message"] for each in job.events("rolled_back")}
    assert all("module.0." in each for each in reasons)
    assert not job.events("replicas_diverged")
    assert (expected[0][0] != expected[1][0]) == ("FROZEN" in env)


def test_one_ranks_late_average_and_a_changed_setting_survive_its_loss(train):
    job = train("late_average", [(5, "start", 0, "trainer")])
    assert outcome(job) == outcome(train("late_average"))
    assert not job.events("rolled_back")


def test_resized_buffers_and_a_new_optimizer_survive_kills(train):
    expected = outcome(train("remade"))
    job = train("remade", KILLS)
    assert outcome(job) == expected
    assert not job.events("rolled_back")
    assert job.events("state_kept")[-1]["mode"] == "full"


@THOROUGH
@pytest.mark.parametrize(("step", "point"), [(3, "stepped"), (4, "start"), (4, "stepped")])
def test_a_loss_just_as_the_ranks_weights_begin_to_differ(train, step, point):
    env = {"FROZEN": "1", "CLIP": "1"}
    expected = outcome(train("added_groups", env=env))
    assert outcome(train("added_groups", [(step, point, 1, "trainer")], env)) == expected


@THOROUGH
@pytest.mark.parametrize("loop", ["prefetch", "meters", "averages", "wrapped"])
def test_variables_survive_a_notice_and_the_loss_of_every_trainer(train, loop):
    expected = outcome(train(loop))
    planned = [(1, "start", 0, "notice"), (2, "start", 1, "wait")]
    job = train(loop, planned, {"STEP_DELAY": "0.3"}, spares=1)
    job.wait_for("trainer_set_up", 3)
    job.wait_for("fault", what="wait")
    job.faults[1].unlink()
    assert outcome(job) == expected
    assert job.events("handed_over")
    job = train(loop, [(9, "stepped", rank, "trainer") for rank in (0, 1)])
    assert outcome(job) == expected
    assert job.events("rolled_back")


@pytest.mark.parametrize("env", [{"FULL": "1"}, {}], ids=["full", "live"])
def test_a_restarted_rank_draws_its_set_up_again_and_logs_each_step_once(train, env):
    planned = [(6, "start", 0, "worker"), (9, "stepped", 1, "trainer")]
    job = train("unseeded", planned, env)
    outcome(job)
    splits = [[each["split"] for each in job.events("trainer_split", rank=r)] for r in (0, 1)]
    assert all(first == again for first, again in splits)
    assert splits[0] != splits[1]
    for rank in (0, 1):
        assert [each["step"] for each in job.events("trainer_logged", rank=rank)] == [*range(2, 12)]


def test_a_rank_that_joins_gets_fresh_random_streams(train):
    job = train("joiner", [(3, "start", 1, "worker")], min_workers=1, restart_delay="1s")
    outcome(job)
    events = job.events("trainer_drew")
    assert len({each["pid"] for each in events}) == 3
    draws = [draw for each in events for draw in each["draws"]]
    assert len(set(draws)) == len(draws)


def test_iterators_that_are_read_across_iterations_are_refused_by_name(train):
    job = train("iterators", workers=1)
    job.wait_for_text("UsageError: the loop reads the iterator")
    assert (
        "iterator `cycle`, `drawn`, `forgotten`, `pairs`, `rows`, `shuffled`, `stream`, `table` "
        in job.output
    )
    assert not job.events("trainer_result")


@pytest.mark.parametrize(
    ("loop", "env", "cause"),
    [
        ("files_with_no_position", {}, "the loop reads the file `lines`, `pipe` across"),
        ("unseeded_stream", {"ALIKE": "0"}, "this Unseeded gives another first batch each time"),
        ("stateful_workers", {"KIND": "random"}, "a StatefulDataLoader does not go on with"),
        ("simulated", {}, "the loop uses `simulator`, a xxh64 that may change"),
        ("unkept", {"KIND": "in C", "AT": "2"}, "the loop changes `count`, a c_int that cannot"),
    ],
)
def test_data_that_a_restart_would_lose_is_refused_with_no_fault(train, loop, env, cause):
    job = train(loop, env=env, workers=1)
    job.wait_for_text(f"UsageError: {cause}")
    assert not job.events("trainer_result")


def test_wrappers_that_would_lose_their_place_are_refused_by_name(train):
    job = train("badly_wrapped", workers=1)
    job.finish()
    assert job.events("trainer_result") and not job.events("trainer_lost")


def test_a_change_that_the_last_boundary_lacks_rolls_a_recovery_back(train):
    undisturbed = train("changed_unseen")
    expected = outcome(undisturbed)
    assert not undisturbed.events("rolled_back")
    job = train("changed_unseen", [(10, "stepped", 1, "trainer")])
    assert outcome(job) == expected
    assert job.events("rolled_back")
    assert "`data.dataset` has changed, which a restarted rank may have missed" in job.output


@THOROUGH
def test_a_job_with_much_data_to_watch_makes_full_checkpoints(train):
    env = {"ROWS": "100000"}
    job = train("sparse", KILLS[2:4], env)
    assert outcome(job) == outcome(train("sparse", env=env))
    assert "hold much data that could change" in job.events("state_kept")[-1]["message"]


@pytest.mark.parametrize(
    ("loop", "kind", "step", "cause"),
    [
        ("late", "from set-up", 13, "the loop reads the iterator `holder.rows` across"),
        ("late", "made once", 13, "the loop reads the iterator `holder.rows` across"),
        ("unseeded_stream", "", 3, "this Unseeded does not give the batch that it gave before"),
        ("unkept", "in C", 13, "the loop changes `count`, a c_int that cannot be restored"),
        ("unkept", "weights", 13, "this WeightedRandomSampler does not give the indices"),
    ],
)
def test_a_recovery_that_would_be_wrong_fails_by_name(train, tmp_path, loop, kind, step, cause):
    directory = tmp_path / "checkpoints"
    planned = [(step, "start", 1, "trainer")]
    env = {"KIND": kind, "ALIKE": "4", "AT": "11"}
    job = train(loop, planned, env, checkpoint_dir=directory, checkpoint_every="0s")
    assert cause in job.failure()
    assert job.events("fault") and not job.events("trainer_result")
    assert max(saved_steps(directory), default=0) <= (15 if kind == "made once" else step)


@THOROUGH
def test_a_data_sets_attribute_that_cannot_be_saved_fails_a_recovery_by_name(train):
    env = {"KIND": "lambda", "AT": "2"}
    outcome(train("unkept", env=env))
    assert (
        "has set `data.transform`" in train("unkept", [(5, "start", 1, "trainer")], env).failure()
    )


@pytest.mark.parametrize(
    ("loop", "env"),
    [
        ("made_in_each_epoch", {}),
        pytest.param("made_in_each_epoch", {"FULL": "1"}, marks=THOROUGH),
        pytest.param("loader_for_each_epoch", {}, marks=THOROUGH),
        ("cached", {}),
        ("hard_samples", {}),
        ("undone_by_the_pass", {}),
        pytest.param("undone_by_the_pass", {"FULL": "1"}, marks=THOROUGH),
        ("grown_in_place", {"KIND": "list"}),
        pytest.param("grown_in_place", {"KIND": "data"}, marks=THOROUGH),
        pytest.param("grown_in_place", {"KIND": "state", "FULL": "1"}, marks=THOROUGH),
        ("drawn_by_own_generators", {}),
        ("always_remade", {"KIND": "stock"}),
        pytest.param("always_remade", {"KIND": "from set-up"}, marks=THOROUGH),
        ("hooks", {}),
        pytest.param("hooks", {"FULL": "1"}, marks=THOROUGH),
        ("closures", {}),
        pytest.param("scored_in_the_pass", {}, marks=THOROUGH),
        pytest.param("part_of_itself", {}, marks=THOROUGH),
        pytest.param("hugging_face", {}, marks=THOROUGH),
        pytest.param("remade_from_the_last", {}, marks=THOROUGH),
        pytest.param("changed_data", {}, marks=THOROUGH),
        pytest.param("changed_under_workers", {"PERSISTENT": "1"}, marks=THOROUGH),
    ],
)
def test_data_survives_kills_as_the_second_epoch_begins_and_inside_others(train, loop, env):
    planned = [(2, "start", 0, "trainer"), (4, "start", 1, "trainer")]
    planned += [(10, "start", 0, "trainer"), (11, "start", 0, "trainer")]
    job = train(loop, planned, env)
    assert outcome(job) == outcome(train(loop, env=env))
    assert not job.events("rolled_back")


@pytest.mark.parametrize(
    ("kind", "flag"),
    [
        pytest.param(kind, flag, marks=() if (kind, flag) == ("subset", "PLAIN") else THOROUGH)
        for kind in ("subset", "weights", "distributed")
        for flag in ("PLAIN", "FULL", "WORKERS")
    ],
)
def test_a_loader_that_one_epoch_makes_for_the_next_survives_kills(train, kind, flag):
    env = {"KIND": kind, flag: "1"}
    planned = [(step, "start", step % 2, "trainer") for step in (4, 5, 6, 7, 8, 10, 11)]
    job = train("remade_for_the_next", planned, env)
    assert outcome(job) == outcome(train("remade_for_the_next", env=env))
    assert not job.events("rolled_back") and "an earlier epoch" not in job.output


@THOROUGH
@pytest.mark.parametrize(
    ("kind", "step", "cause"),
    [
        ("replaced", 4, "the loop has replaced `loader` with another DataLoader"),
        ("from the model", 6, "the loop has set `pass 1: loader.dataset.labels`"),
        ("in persistent workers", 6, "loading a sample changes `data.reads`"),
    ],
)
def test_data_that_a_restarted_rank_lacks_fails_the_job_by_name(train, kind, step, cause):
    assert cause in train("lost_data", [(step, "start", 1, "trainer")], {"KIND": kind}).failure()


@THOROUGH
def test_a_loader_that_cannot_be_saved_is_named_before_any_fault(train):
    job = train("lost_data", env={"KIND": "replaced"})
    job.finish()
    assert "an earlier epoch has made this DataLoader" in job.output


@pytest.mark.parametrize(
    ("loop", "steps"),
    [("late_state", (9,)), pytest.param("reset_out_of_sight", (4, 8), marks=THOROUGH)],
)
def test_state_that_no_variable_leads_to_comes_back(train, loop, steps):
    job = train(loop, [(step, "start", rank, "trainer") for rank, step in enumerate(steps)])
    assert outcome(job) == outcome(train(loop))


@THOROUGH
def test_a_break_that_only_a_restarted_rank_takes_rolls_back_before_the_script_goes_on(train):
    job = train("stopped_by_later_weights", [(6, "start", 1, "trainer")])
    assert outcome(job) == outcome(train("stopped_by_later_weights"))
    assert "left the loop at an epoch's start" in job.events("rolled_back")[0]["message"]
    assert {event["step"] for event in job.events("trainer_left")} == {12}


@THOROUGH
def test_workers_with_no_seed_fail_no_recovery(train):
    outcome(train("late_state", [(9, "start", 1, "trainer")], {"UNSEEDED": "1"}))


@THOROUGH
@pytest.mark.parametrize(
    ("loop", "env", "step", "cause"),
    [
        ("cached", {"NOISY": "1"}, 3, "loading a sample changes `loader.dataset.known`"),
        ("late_state", {"IN_ENVIRON": "1"}, 9, "batch 9 of this epoch is not what it was"),
        ("seeded_by_the_model", {}, 6, "this Tensor is not as it was before the restart"),
        ("derived_from_the_model", {"KIND": "teacher"}, 6, "this Taught is not as it was"),
        ("derived_from_the_model", {"KIND": "closure"}, 6, "this Tensor is not as it was"),
        ("always_remade", {"KIND": "own"}, 6, "the loop has replaced `loader"),
        ("part_of_itself", {"OWN": "1"}, 8, "has replaced `data` with another OwnSubset"),
    ],
)
def test_batches_that_would_differ_fail_the_job_by_name(train, loop, env, step, cause):
    assert cause in train(loop, [(step, "start", 1, "trainer")], env).failure()


@THOROUGH
@pytest.mark.parametrize(("kind", "step"), [("from set-up", 11), ("made each time", 13)])
def test_a_late_iterator_fails_no_recovery_that_is_right(train, kind, step):
    env = {"KIND": kind}
    job = train("late", [(step, "start", 1, "trainer")], env)
    assert outcome(job) == outcome(train("late", env=env))


@THOROUGH
def test_a_stateful_loaders_workers_restart_with_the_data_as_they_first_had_it(train):
    env = {"KIND": "plain"}
    planned = [(0, "stepped", 0, "trainer"), (6, "start", 1, "trainer"), (9, "start", 0, "trainer")]
    job = train("stateful_workers", planned, env)
    assert outcome(job) == outcome(train("stateful_workers", env=env))
