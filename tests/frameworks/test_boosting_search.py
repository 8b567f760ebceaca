"""A job that trains many times recovers in any of them."""

import sys

import pytest
from support.harness import TRAINERS_DIR, Job

SEARCH = [sys.executable, TRAINERS_DIR / "boosting/boosting_search.py"]
WORKERS = 2


def results_of(job):
    job.finish()
    assert "Traceback" not in job.output
    results = {event["rank"]: event["results"] for event in job.events("results")}
    assert len(results) == WORKERS
    return results


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    job = Job(folder / "run", WORKERS, [*SEARCH, folder])
    try:
        results = results_of(job)
    finally:
        job.close()
        print(job.output)
    failed = {name: each[0] for name, each in results[0].items() if each[0] in ERRORS.values()}
    assert failed == ERRORS
    return results


ERRORS = {
    "lightgbm pruned": "Pruned",
    "lightgbm wrong": "LightGBMError",
    "xgboost wrong": "XGBoostError",
    "xgboost pruned": "Pruned",
}
IN_CI = ["lightgbm:9", "xgboost again:5", "lightgbm last:1"]
THOROUGH = [
    ["xgboost:after", "lightgbm again:9", "lightgbm wrong:after", "xgboost again:setup"],
    ["lightgbm pruned:5", "xgboost wrong:setup", "xgboost again:1", "xgboost pruned:after"],
    ["xgboost approx:5", "lightgbm cv:5", "xgboost cv:1", "xgboost cv:5"],
    ["lightgbm cv:1", "lightgbm fit:3", "xgboost fit:3", "lightgbm last:after"],
]


@pytest.mark.parametrize(
    "faults", [IN_CI, *(pytest.param(each, marks=pytest.mark.thorough) for each in THOROUGH)]
)
def test_losses_leave_every_training_undisturbed(start_job, undisturbed, tmp_path, faults):
    job = start_job(WORKERS, [*SEARCH, tmp_path, *faults])
    assert results_of(job) == undisturbed
    assert [event["fault"] for event in job.events("striking")] == faults
    assert len(job.events("joined")) == WORKERS + len(faults), "no survivor restarts"
    assert not job.events("rolled_back") and not job.events("replicas_diverged")
