"""What cannot be replayed under Trainer or Lightning is refused, restarted or named."""

import pytest
from support.unchanged_jobs import HF, LIGHTNING, losses, outcome, thorough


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
        ("switching+locked", "7-step_end", "would lack trainer.lr_scheduler"),
        ("switching+grown", "7-step_end", "transformer.h.0.mlp.act.weight"),
        ("switching+renewed", "7-step_end", "Switching.reference, which the script has changed"),
        ("switching+iterator", "7-step_end", "Switching.batches, which the script has changed"),
        ("counter", "6-step_end", "loading a sample changes something inside this Texts"),
        ("hidden", "6-step_end", "is not what it was before the restart"),
    ],
)
def test_what_a_restarted_rank_cannot_get_back_fails_the_job(train, features, kills, cause):
    assert cause in train(HF, features, losses(kills)).failure()


@thorough
def test_a_new_model_with_no_room_in_memory_fails_only_a_recovery(train):
    job = train(HF, "switching+oversized", losses("9-step_end"), memory="128Mi")
    assert "Switching.teacher, which the script has changed" in job.failure()
    assert job.events("fault", step=9)


@thorough
def test_data_that_differs_each_time_does_not_fail_a_recovery(train):
    job = train(HF, "entropy", losses("6-step_end"))
    job.finish()
    assert "as it would differ in any other run" in job.output


@thorough
@pytest.mark.parametrize(("features", "workers"), [("heavy", 1), ("heavy+average", 2)])
def test_earlier_trainings_do_not_make_a_checkpoint_too_large(train, folder, features, workers):
    """Each leaves a record of 12 MiB or more, so the last could not have full checkpoints."""
    job = train(LIGHTNING, features, workers=workers, memory="128Mi")
    outcome(job, folder, has_checkpoints=False)
    assert job.events("state_kept", slot=0)[0]["mode"] == "full"
    assert "would not fit in `memory`" in job.output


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
