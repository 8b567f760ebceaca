"""Makes calls that must be refused, and reports what each one raised."""

import functools
import sys
from unittest import mock

import numpy as np
import reknit
from boosting_trainer import report

X = np.random.default_rng(0).normal(size=(200, 4))
y = X[:, 0]


def attempt(case, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except reknit.Error as error:
        report("refused", case=case, text=f"{type(error).__name__}: {error}")


def before_any_call(world):
    import lightgbm as lgb
    import xgboost as xgb

    def lightgbm(case, params, rows=None, **options):
        attempt(case, reknit.lightgbm.train, params, rows or lgb.Dataset(X, y), 2, **options)

    def xgboost(case, params, rows=lambda: xgb.QuantileDMatrix(X, y), **options):
        attempt(case, reknit.xgboost.train, params, rows, 2, **options)

    lightgbm("serial", {"tree_learner": "serial"})
    lightgbm("feature", {"tree_type": "feature"})
    lightgbm("num_machines", {"num_machine": 5})
    lightgbm("machines", {"workers": "127.0.0.1:1,127.0.0.1:2"})
    lightgbm("linear_tree", {}, lgb.Dataset(X, y, params={"linear_tree": True}))
    lightgbm("constructed", {}, lgb.Dataset(X, y).construct())
    lightgbm("file", {}, lgb.Dataset("rows.csv"))
    lightgbm("array", {}, [1])
    lightgbm("interval", {}, checkpoint_rounds=0)
    with mock.patch.object(lgb, "__version__", "5.0.0"):
        lightgbm("new lightgbm", {})
    xgboost("ready DMatrix", {}, xgb.DMatrix(X, y))
    xgboost("ready QuantileDMatrix", {}, xgb.QuantileDMatrix(X, y))
    xgboost("ready evals", {}, evals=[(xgb.QuantileDMatrix(X, y), "valid")])
    xgboost("gblinear", {"booster": "gblinear"})
    xgboost("exact", {"tree_method": "exact"})
    xgboost("cuda", {"device": "cuda"})
    with mock.patch.object(xgb, "__version__", "3.5.0"):
        xgboost("new xgboost", {})

    xgboost("plain DMatrix", {}, lambda: xgb.DMatrix(X, y))
    lightgbm("auc_mu_weights", {"auc_mu_weights": [0, 1, 2, 0]})
    categories = lgb.Dataset(np.arange(200.0)[:, None] % 8, y, categorical_feature=[0])
    lightgbm("random dart", {"boosting": "dart", "extra_trees": True}, categories)
    attempt("quantized cv", reknit.xgboost.cv, {}, xgb.QuantileDMatrix(X, y))
    cached = functools.cache(lambda: xgb.QuantileDMatrix(X, y))
    reknit.xgboost.train({}, cached, 1)
    xgboost("used matrix", {}, cached)
    lightgbm("nested", {}, callbacks=[lambda env: reknit.lightgbm.train({}, lgb.Dataset(X, y))])
    rows = lgb.Dataset(X, y)
    lightgbm("local metric", {}, rows, valid_sets=[rows], feval=lambda p, _: ("", sum(p - y), True))
    world.allreduce(np.ones(1), async_op=True).wait()
    lightgbm("asynchronous", {})
    attempt("own checkpoint", world.checkpoint, 1)


def elastic(world):
    for framework in ("lightgbm", "xgboost"):
        attempt(f"elastic {framework}", getattr(reknit, framework).train, {}, None)


def after_loading(world):
    world.load_checkpoint()
    attempt("own load", reknit.xgboost.train, {}, None)


def other_parameters(world):
    import lightgbm as lgb

    params = {"seed": world.rank, "num_threads": 1 + world.rank}
    attempt("parameters", reknit.lightgbm.train, params, lgb.Dataset(X, y))


def other_versions(world):
    import xgboost as xgb

    with mock.patch.object(xgb, "__version__", f"3.4.{world.rank}"):
        attempt("versions", reknit.xgboost.train, {}, lambda: None)


def local_bins(world):
    import xgboost as xgb

    matrix = xgb.QuantileDMatrix(X[world.rank :: 2], y[world.rank :: 2])
    attempt("local bins", reknit.xgboost.train, {}, lambda: matrix)


def talking_callback(world):
    import lightgbm as lgb

    callbacks = [lambda env: world.barrier()]
    attempt("callback", reknit.lightgbm.train, {}, lgb.Dataset(X, y), callbacks=callbacks)


if __name__ == "__main__":
    with reknit.init() as world:
        globals()[sys.argv[1]](world)
