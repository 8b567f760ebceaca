"""Usage: boosting_search.py FOLDER [TRAINING:POINT...]

Trains many times, with both frameworks and in every way, and reports all that each gave. A worker
is killed once at each point, which is a round, "setup" or "after". The ranks take turns to be hit.
"""

import hashlib
import json
import os
import signal
import sys
from pathlib import Path

import lightgbm as lgb
import numpy as np
import reknit
import xgboost as xgb
from sklearn.base import clone
from sklearn.datasets import make_classification

FOLDER, FAULTS = Path(sys.argv[1]), sys.argv[2:]
ROUNDS = 12
EVERY = {"checkpoint_rounds": 4}
BAGGED = {"objective": "binary", "metric": "auc", "verbosity": -1, "num_leaves": 5}
BAGGED |= {"bagging_fraction": 0.7, "bagging_freq": 2, "feature_fraction": 0.7}
SAMPLED = {"objective": "binary:logistic", "eval_metric": "auc", "max_depth": 2}
SAMPLED |= {"subsample": 0.7, "colsample_bytree": 0.7}


class Pruned(Exception):
    """As a search raises from a callback, and catches."""


def report(event, **fields):
    os.write(1, json.dumps({"event": event, **fields}).encode() + b"\n")


def digest(data):
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def reach(point):
    fault = f"{current}:{point}"
    if fault in FAULTS[world.rank :: world.size] and not (FOLDER / fault).exists():
        (FOLDER / fault).touch()
        report("striking", fault=fault)
        os.killpg(0, signal.SIGKILL)


def after_round(index):
    seen.append(index)
    reach(index)
    if "pruned" in current and index == 6:
        raise Pruned(f"after {len(seen)} rounds")


def lightgbm_callbacks():
    decay = lgb.reset_parameter(learning_rate=lambda index: 0.5 * 0.95**index)
    return [lambda env: after_round(env.iteration), decay, lgb.early_stopping(3, verbose=False)]


class AfterRound(xgb.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        after_round(epoch)


def lightgbm_train(changes=None, **options):
    history = {}
    booster = reknit.lightgbm.train(
        BAGGED | (changes or {}),
        ROWS,
        ROUNDS,
        [HELD_OUT],
        callbacks=[*lightgbm_callbacks(), lgb.record_evaluation(history)],
        **EVERY,
        **options,
    )
    scores = booster.eval_train() if options.get("keep_training_booster") else None
    return digest(booster.model_to_string()), booster.best_iteration, history, scores


def lightgbm_cv():
    callbacks = lightgbm_callbacks()
    table = reknit.lightgbm.cv(
        BAGGED, ROWS, ROUNDS, nfold=2, callbacks=callbacks, return_cvbooster=True, **EVERY
    )
    return digest(table.pop("cvbooster").model_to_string()), table


def lightgbm_fit():
    model = reknit.lightgbm.LGBMClassifier(n_estimators=ROUNDS, class_weight="balanced", verbose=-1)
    names = np.array(["a", "b", "c"])
    model = clone(model).fit(X, names[classes], callbacks=lightgbm_callbacks()[:2])
    assert (
        model.classes_.tolist() == names.tolist() and model.score(X_all, names[all_classes]) > 0.8
    )
    return digest(model.booster_.model_to_string())


def matrix():
    made = xgb.QuantileDMatrix(X, y)
    reach("setup")
    assert world.allreduce(np.array([len(y)]))[0] == len(X_all)
    return made


def xgboost_train(changes=None, rows=matrix):
    history = {}
    booster = reknit.xgboost.train(
        SAMPLED | (changes or {}),
        rows,
        ROUNDS,
        evals=[(xgb.DMatrix(X_held, y_held), "valid")],
        evals_result=history,
        verbose_eval=False,
        callbacks=[AfterRound(), xgb.callback.EarlyStopping(rounds=6, save_best=True)],
        **EVERY,
    )
    return digest(booster.save_raw()), history


def xgboost_cv():
    options = {"callbacks": [AfterRound()], "early_stopping_rounds": 6, "as_pandas": False}
    return reknit.xgboost.cv(SAMPLED, xgb.DMatrix(X, y), ROUNDS, nfold=2, **options, **EVERY)


def xgboost_fit():
    model = reknit.xgboost.XGBClassifier(n_estimators=ROUNDS, max_depth=3, callbacks=[AfterRound()])
    model = clone(model).fit(X, classes, eval_set=[(X, classes)], verbose=False)
    assert model.n_classes_ == 3 and model.score(X_all, all_classes) > 0.8
    return digest(model.get_booster().save_raw()), model.evals_result()


TRAININGS = {
    "xgboost": xgboost_train,
    "lightgbm": lightgbm_train,
    "lightgbm again": lambda: lightgbm_train({"num_leaves": 4}, keep_training_booster=True),
    "lightgbm pruned": lightgbm_train,
    "lightgbm wrong": lambda: lightgbm_train({"objective": "none such"}),
    "xgboost wrong": lambda: xgboost_train({"objective": "none such"}),
    "xgboost again": lambda: xgboost_train({"max_depth": 3}),
    "xgboost pruned": xgboost_train,
    "xgboost approx": lambda: xgboost_train({"tree_method": "approx"}, lambda: xgb.DMatrix(X, y)),
    "lightgbm cv": lightgbm_cv,
    "xgboost cv": xgboost_cv,
    "lightgbm fit": lightgbm_fit,
    "xgboost fit": xgboost_fit,
    "lightgbm last": lightgbm_train,
}

X_all, all_classes = make_classification(900, 8, n_informative=5, n_classes=3, random_state=0)
with reknit.init() as world:
    report("joined", rank=world.rank)
    mine = np.array_split(np.argsort(all_classes, kind="stable"), world.size)[world.rank]
    X, classes = X_all[mine], all_classes[mine]  # so each rank lacks a class
    y, X_held = classes % 2, X + np.random.default_rng(world.rank).normal(0, 0.3, X.shape)
    y_held = y
    ROWS = lgb.Dataset(X, y, free_raw_data=False)
    HELD_OUT = lgb.Dataset(X_held, y_held, free_raw_data=False)
    results = {}
    for current, training in TRAININGS.items():
        seen = []
        try:
            result = training()
        except (Pruned, lgb.basic.LightGBMError, xgb.core.XGBoostError) as error:
            result = type(error).__name__
        total = np.array([len(seen) + world.rank])
        world.allreduce(total)
        reach("after")
        results[current] = [result, seen, int(total[0]), world.allgather_object(len(y))]
    report("results", rank=world.rank, results=results)
