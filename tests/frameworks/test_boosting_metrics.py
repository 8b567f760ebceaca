"""Each metric is that of all ranks' rows, however they are spread."""

import sys

import numpy as np
import pytest
from reknit._boosting import curves
from sklearn.metrics import average_precision_score, roc_auc_score
from support.harness import TRAINERS_DIR, Job

TRAINER = TRAINERS_DIR / "boosting/boosting_metrics.py"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("job") / "run", 3, [sys.executable, TRAINER])
    try:
        job.finish()
    finally:
        job.close()
        print(job.output)
    return job


def test_every_metric_equals_upstreams_on_all_rows(job):
    compared = job.events("compared")
    assert len(compared) == 3 * (2 * 7 + 6 + 2)
    for event in compared:
        assert event["right"], event["case"]
        assert event["got"] == pytest.approx(event["right"], rel=1e-5), event["case"]


@pytest.mark.parametrize("kind", ["LGBMRegressor", "LGBMRanker", "XGBRegressor", "XGBRanker"])
def test_an_estimator_is_one_model_on_all_ranks(job, kind):
    first, *others = job.events("fitted", kind=kind)
    assert others == [first, first] and first["fit"] > 0.3


def test_upstreams_own_training_gives_one_warning_at_the_users_line(job):
    assert len(job.events("warned", when="before", count=0)) == 3
    assert len(job.events("warned", when="after", count=2, files=[str(TRAINER)] * 2)) == 3


@pytest.mark.parametrize("share_of_positives", [0.5, 0.0005])
@pytest.mark.parametrize("decimals", [4, 12])
def test_areas_of_many_rows_are_close_and_need_few_bytes(share_of_positives, decimals):
    generator = np.random.default_rng(0)
    labels = generator.random(400_000) < share_of_positives
    scores = (generator.normal(size=len(labels)) + 2 * labels).round(decimals)
    weights = generator.exponential(size=len(labels))
    parts = [
        curves.curve(scores[rows], (weights * labels)[rows], (weights * ~labels)[rows])
        for rows in np.split(np.argsort(scores + 3 * weights), [1000, 250_000])
    ]
    assert max(len(table[0]) for part in parts for table in part) <= 16384
    for ours, theirs in [
        (curves.roc_auc, roc_auc_score),
        (curves.average_precision, average_precision_score),
    ]:
        right = theirs(labels, scores, sample_weight=weights)
        assert ours(*curves.combined(parts)) == pytest.approx(right, abs=1e-4)
