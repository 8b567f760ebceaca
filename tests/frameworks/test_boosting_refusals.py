"""What would train wrongly in silence is refused, with what to do instead."""

import os
import signal
import sys

import numpy as np
import pytest
from support.boosting_jobs import command
from support.harness import TRAINERS_DIR

REFUSALS = TRAINERS_DIR / "boosting/boosting_refusals.py"
EXPECTED = {
    "before_any_call": {
        "serial": "tree_learner=serial does not train on the other ranks' rows: remove it",
        "feature": "tree_learner=feature",
        "num_machines": "num_machines must be the job's size, 2",
        "machines": "would bypass Reknit",
        "linear_tree": "trains each rank alone",
        "constructed": "do not call construct()",
        "file": "set pre_partition=True",
        "array": "needs a lightgbm.Dataset, not a list",
        "interval": "checkpoint_rounds must be a positive integer",
        "new lightgbm": "does not know lightgbm 5.0.0: pip install 'lightgbm>=",
        "ready DMatrix": "pass `lambda: xgboost.QuantileDMatrix(X, y)`",
        "ready QuantileDMatrix": "has bins from this rank's rows alone",
        "ready evals": "ref=dtrain",
        "gblinear": "use a tree booster",
        "exact": 'use "hist" or "approx"',
        "cuda": "NCCL",
        "new xgboost": "does not know xgboost 3.5.0: pip install 'xgboost>=",
        "plain DMatrix": "UsageError: with hist, a plain DMatrix",
        "auc_mu_weights": "cannot be computed over all ranks' rows",
        "random dart": "set uniform_drop=True or cat_smooth=0",
        "quantized cv": "cv splits a plain xgboost.DMatrix",
        "used matrix": "makes a new one each time",
        "nested": "was called inside another training",
        "local metric": "set its attribute `local_rows = True`",
        "asynchronous": "comes after an asynchronous call",
        "own checkpoint": "reknit.lightgbm.train has this job's checkpoints to itself",
    },
    "elastic": {"elastic lightgbm": "remove min-workers", "elastic xgboost": "remove min-workers"},
    "after_loading": {"own load": "remove load_checkpoint"},
    "other_parameters": {"parameters": "MismatchError: workers disagree on seed"},
    "other_versions": {"versions": "MismatchError: workers disagree on the version of xgboost"},
    "local_bins": {"local bins": "Make the matrix inside the function"},
    "talking_callback": {"callback": "talking_callback.<locals>.<lambda> made a collective call"},
}


@pytest.mark.parametrize("scene", EXPECTED)
def test_refusal(start_job, scene):
    workers = 1 if scene == "after_loading" else 2
    flags = {"min_workers": 1} if scene == "elastic" else {}
    job = start_job(workers, [sys.executable, REFUSALS, scene], **flags)
    job.finish()
    for case, text in EXPECTED[scene].items():
        refusals = job.events("refused", case=case)
        assert refusals and all(text in refusal["text"] for refusal in refusals), case
        assert scene == "elastic" or len(refusals) == workers


def test_a_restarted_rank_with_other_rows_is_refused(start_job, tmp_path):
    plan = {"params": {}, "rounds": 3, "gate": 1}
    job = start_job(2, command(tmp_path, "lightgbm", "diabetes", **plan))
    job.wait_for("waiting", 2)
    data = dict(np.load(tmp_path / "data.npz"))
    np.savez(tmp_path / "data.npz", X=data["X"], y=data["y"][::-1])
    os.kill(job.wait_for("joined", rank=1)["pid"], signal.SIGKILL)
    job.wait_for_text("load the same rows in the same order")
