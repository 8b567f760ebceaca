"""Runs boosting_trainer.py, and checks that its faults happened."""

import json
import random
import sys

import numpy as np
from sklearn import datasets

from support.harness import TRAINERS_DIR

TRAINER = TRAINERS_DIR / "boosting/boosting_trainer.py"


def command(folder, framework, data, **plan):
    folder.mkdir(parents=True, exist_ok=True)
    X, y = getattr(datasets, f"load_{data}")(return_X_y=True)
    np.savez(folder / "data.npz", X=X, y=y)
    plan |= {"framework": framework, "folder": str(folder), "data": str(folder / "data.npz")}
    return [sys.executable, TRAINER, json.dumps(plan)]


def result_of(job):
    """What all ranks agree on."""
    job.finish()
    results = {event["rank"]: event["result"] for event in job.events("result")}
    assert sorted(results) == list(range(len(results))) and len(results) >= job.workers
    for result in results.values():
        if "upstream" in result:
            result["upstream"] = result["upstream"]["model"]  # its LightGBM metrics are local
    assert all(result == results[0] for result in results.values())
    return results[0]


def random_faults(seed, workers, rounds, count, within=0.004):
    """One in set-up, `count` in rounds, and one after training. Both victims take turns."""
    rng = random.Random(seed)
    points = ["data", *sorted(rng.sample(range(0, rounds - 1, 2), count)), "trained"]
    return [
        {
            "at": point,
            "rank": rng.randrange(workers),
            "victim": ("trainer", "worker")[(seed + number) % 2],
            "delay": rng.uniform(0, within),
        }
        for number, point in enumerate(points)
    ]


def check_only_victims_restarted(job, faults):
    assert len(job.events("striking")) == len(faults)
    for rank in {event["rank"] for event in job.events("joined")}:
        deaths = sum(fault["rank"] == rank for fault in faults)
        assert len(job.events("joined", rank=rank)) == 1 + deaths
    lost = sum(fault["victim"] == "worker" for fault in faults)
    assert len(job.events("worker_started")) == job.workers + lost
    assert not job.events("rolled_back") and not job.events("replicas_diverged")
