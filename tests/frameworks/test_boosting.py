"""What LightGBM and XGBoost must both do, on scikit-learn's bundled data sets."""

import functools
import os
import re
import signal
import socket
import struct
import sys

import pytest
from support import procfs
from support.boosting_jobs import check_only_victims_restarted, command, random_faults, result_of
from support.harness import PATIENCE, ROOT, Job, poll_until

WORKERS = 3
ROUNDS = 60
BAGGING = {"bagging_fraction": 0.7, "bagging_freq": 2, "feature_fraction": 0.7, "num_leaves": 6}
SAMPLING = {"subsample": 0.7, "colsample_bytree": 0.8, "colsample_bynode": 0.8, "max_depth": 3}
PLANS = {
    "lightgbm": {"data": "breast_cancer", "params": {**BAGGING, "objective": "binary"}},
    "xgboost": {"data": "breast_cancer", "params": {**SAMPLING, "objective": "binary:logistic"}},
}

each_framework = pytest.mark.parametrize("framework", PLANS)


@pytest.fixture
def train(start_job, tmp_path):
    def start(framework, workers=WORKERS, flags=None, **plan):
        plan = {"rounds": ROUNDS, "decay": True, **PLANS[framework], **plan}
        return start_job(workers, command(tmp_path, framework, **plan), **(flags or {}))

    return start


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """With no checkpoint. It is also compared with the framework's own transport."""

    @functools.cache
    def run(framework):
        folder = tmp_path_factory.mktemp("undisturbed")
        plan = {"rounds": ROUNDS, "decay": True, "upstream": True, **PLANS[framework]}
        job = Job(folder / "run", WORKERS, command(folder, framework, **plan))
        try:
            result = result_of(job)
        finally:
            job.close()
            print(job.output)
        assert result.pop("upstream") == result["model"]
        assert result["seen"] == list(range(ROUNDS)) and result["rows"] == 569
        assert result["rmse"] < 0.25
        return result

    return run


def resumed_steps(job):
    return [event["step"] for event in job.events("loaded") if event["step"]]


@each_framework
@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_kills_at_random_times_leave_the_undisturbed_model(train, undisturbed, framework, seed):
    faults = random_faults(seed, WORKERS, ROUNDS, count=3)
    spoiled = seed == 2  # LightGBM must then build the trees again
    job = train(framework, faults=faults, every=7, spoil_fast_restore=spoiled)
    assert result_of(job) == undisturbed(framework)
    check_only_victims_restarted(job, faults)
    assert len(resumed_steps(job)) >= 2
    if framework == "lightgbm":
        fast_restores = job.events("fast_restore", offered=True, taken=not spoiled)
        assert len(fast_restores) == len(resumed_steps(job))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("framework", "data", "params"),
    [
        ("lightgbm", "diabetes", {**BAGGING, "objective": "l1", "feature_fraction_bynode": 0.7}),
        ("lightgbm", "digits", {**BAGGING, "tree_learner": "voting", "boosting": "dart"}),
        ("xgboost", "diabetes", {**SAMPLING, "tree_method": "approx"}),
    ],
    ids=["by_node", "voting_dart", "approx"],
)
def test_settings_with_more_state_recover_too(train, framework, data, params):
    plan = {"data": data, "params": params, "rounds": 12, "workers": 2}
    expected = result_of(train(framework, **plan))
    faults = [{"at": 8, "rank": 1, "victim": "worker", "delay": 0.001}]
    job = train(framework, faults=faults, every=3, **plan)
    assert result_of(job) == expected
    check_only_victims_restarted(job, faults)
    assert resumed_steps(job)


@pytest.mark.parametrize(
    "params",
    [
        BAGGING,
        pytest.param(
            {"data_sample_strategy": "goss", "learning_rate": 0.3}, marks=pytest.mark.thorough
        ),
        pytest.param({"boosting": "dart", "uniform_drop": True}, marks=pytest.mark.thorough),
        pytest.param({"boosting": "dart", "cat_smooth": 0}, marks=pytest.mark.thorough),
    ],
    ids=["bagging", "goss", "uniform_dart", "unsmoothed_dart"],
)
def test_random_thresholds_of_categorical_features_recover(train, params):
    params = {**params, "extra_trees": True, "min_data_per_group": 10}
    plan = {"data": "digits", "params": params, "categorical": list(range(64)), "rounds": 12}
    plan["decay"] = False  # a new learning rate would restart the generators by itself
    expected = result_of(train("lightgbm", 2, **plan))
    faults = [{"at": 8, "rank": 1, "victim": "worker", "delay": 0}]
    job = train("lightgbm", 2, faults=faults, every=3, **plan)
    assert result_of(job) == expected
    assert resumed_steps(job)


@each_framework
@pytest.mark.thorough
def test_a_spare_takes_over(train, undisturbed, framework, tmp_path):
    (tmp_path / "dawdle").touch()
    job = train(framework, gate=4, flags={"spares": 1})
    job.wait_for("waiting", WORKERS)
    job.give_notice(int(job.status()["slots"][1]["pod"].removeprefix("worker-")))
    job.wait_for("loading", 2, rank=1)
    (tmp_path / "open").touch()
    step = job.wait_for("handed_over", slot=1)["step"]
    (tmp_path / "dawdle").unlink()
    assert result_of(job) == undisturbed(framework)
    assert resumed_steps(job) == [step]
    assert len(job.events("joined")) == WORKERS + 1


@each_framework
def test_two_workers_equal_the_frameworks_own_transport(train, framework):
    objective = {"lightgbm": "multiclass", "xgboost": "multi:softprob"}[framework]
    params = {**PLANS[framework]["params"], "objective": objective, "num_class": 10}
    job = train(framework, 2, data="digits", params=params, rounds=8, every=3, upstream=True)
    result = result_of(job)
    assert result["upstream"] == result["model"]
    assert result["rounds"] == 8


@each_framework
def test_early_stopping_survives_a_loss_while_patience_runs(train, framework):
    params = {key: value for key, value in PLANS[framework]["params"].items() if key != "objective"}
    params["metric" if framework == "lightgbm" else "eval_metric"] = "rmse"
    plan = {"data": "diabetes", "params": params, "rounds": 300, "patience": 8, "decay": False}
    expected = result_of(train(framework, 2, **plan))
    errors = expected["history"]["valid"]["rmse"]
    best = errors.index(min(errors))
    assert len(errors) == expected["rounds"] == best + 1 + 8 < 300
    if framework == "lightgbm":
        assert expected["best"][0] == best + 1
        assert expected["best"][1]["valid"] == {"rmse": errors[best]}
    else:
        assert expected["best"]["best_iteration"] == str(best)
    assert errors[-1] == pytest.approx(expected["rmse"], rel=1e-6), "not over all ranks' rows"

    faults = [{"at": best + 4, "rank": 0, "victim": "worker", "delay": 0}]
    job = train(framework, 2, faults=faults, every=2, **plan)
    assert result_of(job) == expected
    check_only_victims_restarted(job, faults)
    assert resumed_steps(job)[0] > best + 1


@each_framework
def test_a_callback_on_one_rank_stops_all(train, framework):
    result = result_of(train(framework, 2, stop=[1, 5]))
    assert result["rounds"] == 6
    assert all(len(values) == 6 for values in result["history"]["valid"].values())


def start_held(train, framework):
    """Returns the job and the PID of rank 0, which is waiting inside the framework for rank 1."""
    params = {"objective": "custom", "metric" if framework == "lightgbm" else "eval_metric": "rmse"}
    job = train(framework, 2, data="diabetes", params=params, rounds=3, gate="objective")
    job.wait_for("waiting", rank=1)
    job.wait_for("computed", rank=0)
    pid = job.wait_for("joined", rank=0)["pid"]
    poll_until(lambda: procfs.stat(pid)[0] == "S", "rank 0 to wait")
    return job, pid


@each_framework
def test_a_failed_job_ends_a_trainer_that_waits_inside_the_framework(train, framework):
    job, _ = start_held(train, framework)
    os.kill(job.wait_for("joined", rank=1)["pid"], signal.SIGUSR2)
    job.failure()
    assert "reknit._core.errors.JobFailedError" in job.output
    assert "XGBoostError" not in job.output and "Exception ignored" not in job.output
    if framework == "xgboost":  # after an end of file instead, it would now and then hang
        assert "Poll error" in job.wait_for("failed")["framework_saw"]


@pytest.mark.thorough
def test_a_signal_handler_that_exits_inside_lightgbm_ends_the_trainer(train, tmp_path):
    """Its exception strikes in a C callback, where Python would ignore it and train on."""
    job, pid = start_held(train, "lightgbm")
    os.kill(pid, signal.SIGUSR1)
    job.wait_for("joined", 2, rank=0)
    (tmp_path / "open").touch()
    assert result_of(job)["rounds"] == 3
    assert "a signal ended this trainer" in job.output and "Exception ignored" not in job.output


def test_outsiders_get_nothing_from_xgboosts_ports(train, tmp_path):
    job, pid = start_held(train, "xgboost")
    (_, error_port), (host, tracker_port) = sorted(procfs.listening(pid))
    assert host == "127.0.0.1"
    with socket.create_connection((host, tracker_port), PATIENCE) as outsider:
        assert outsider.recv(1) == b""
    with socket.create_connection((host, error_port), PATIENCE) as outsider:
        outsider.sendall(struct.pack("i", 1))  # which tells a stock worker to exit
        (tmp_path / "open").touch()
        assert result_of(job)["rounds"] == 3
    assert len(job.events("joined")) == 2


@each_framework
@pytest.mark.thorough
def test_the_example_learns(start_job, framework):
    job = start_job(2, [sys.executable, ROOT / "docs" / "examples" / f"digits_{framework}.py"])
    job.finish()
    assert float(re.search(r"^accuracy (\S+)", job.output, re.MULTILINE)[1]) > 0.9
