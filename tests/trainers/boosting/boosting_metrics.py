"""Trains on skewed shards. Reports each metric beside upstream's own, of all rows in one place."""

import json
import os
import warnings

import lightgbm as lgb
import numpy as np
import reknit
import xgboost as xgb
from sklearn.datasets import make_classification
from sklearn.metrics import f1_score

ROWS, QUERY = 1800, 6
X, classes = make_classification(ROWS, 8, n_informative=5, n_classes=3, flip_y=0.2, random_state=0)
order = np.argsort(np.where(np.arange(ROWS) < 300, 0, classes + 1), kind="stable")
X, classes = X[order], classes[order]
binary, amounts = (classes == 2).astype(int), np.exp(X[:, 0] / 3) + classes
weights = np.random.default_rng(0).uniform(0.2, 1, ROWS) * np.linspace(1, 4, ROWS)
EVERYTHING = slice(None)


def report(event, **fields):
    os.write(1, json.dumps({"event": event, **fields}).encode() + b"\n")


def f1(scores, data):
    return "f1", f1_score(data.get_label(), scores > 0.4, sample_weight=data.get_weight())


def own_error(scores, data):
    return "own_error", np.average(abs(scores - binary[mine]), weights=weights[mine])


own_error.local_rows = True


def error(scores, data):
    return "own_error", np.average(abs(scores - binary), weights=weights)


def queries(scores, data):
    return [("queries", len(data.get_group())), ("end", data.get_uint_info("group_ptr")[-1])]


def groups(part, ranks):
    return np.full(len(X[part]) // QUERY, QUERY) if ranks else None


def for_lightgbm(function):
    def metric(scores, data):
        return (*function(scores, data), True)

    vars(metric).update(vars(function))
    return metric


def lightgbm(objective, labels, metrics, custom=(), reference=(), **params):
    def rows(part, **options):
        group = groups(part, objective == "lambdarank")
        return lgb.Dataset(X[part], labels[part], weight=weights[part], group=group, **options)

    params |= {"objective": objective, "metric": metrics, "verbosity": -1, "num_leaves": 5}
    training, feval = rows(mine), list(map(for_lightgbm, custom))
    booster = reknit.lightgbm.train(params, training, 6, [training, rows(mine)], feval=feval)
    whole = rows(EVERYTHING, init_score=booster.predict(X, raw_score=True))
    found = lgb.Booster(params, whole).eval_train(list(map(for_lightgbm, reference)))
    for name in ("training", "valid_1"):
        case = f"lightgbm {objective} {params.get('boosting', '')} {name}"
        report(
            "compared", case=case, got=booster.best_score[name], right={r[1]: r[2] for r in found}
        )


def xgboost(objective, labels, metrics, custom=None, reference=None, **params):
    def rows(kind, part):
        if (group := groups(part, objective.startswith("rank"))) is not None:
            return kind(X[part], labels[part], group=group)
        return kind(X[part], labels[part], weight=weights[part])

    history = {}
    booster = reknit.xgboost.train(
        params | {"objective": objective, "eval_metric": metrics, "max_depth": 2},
        lambda: rows(xgb.QuantileDMatrix, mine),
        6,
        evals=[(rows(xgb.DMatrix, mine), "valid")],
        evals_result=history,
        verbose_eval=False,
        custom_metric=custom,
    )
    line = booster.eval_set([(rows(xgb.DMatrix, EVERYTHING), "")], 0, reference, False)
    right = {name[1:]: float(value) for name, value in (f.split(":") for f in line.split()[1:])}
    got = {name: values[-1] for name, values in history["valid"].items()}
    report("compared", case=f"xgboost {objective}", got=got, right=right)


def cv():
    """The folds' results are compared with those of the same folds, trained one by one."""
    halves = [np.arange(len(X[mine])) % 2 == side for side in (0, 1)]
    folds = [(np.flatnonzero(half), np.flatnonzero(~half)) for half in halves]
    params = {"objective": "binary", "metric": "auc", "verbosity": -1, "num_leaves": 5}
    whole = lgb.Dataset(X[mine], binary[mine])
    table = reknit.lightgbm.cv(params, whole, 4, folds)
    boosters = [
        reknit.lightgbm.train(params, whole.subset(one), 4, [whole.subset(other)])
        for one, other in folds
    ]
    values = [booster.best_score["valid_0"]["auc"] for booster in boosters]
    right = {"valid auc-mean": np.mean(values), "valid auc-stdv": np.std(values)}
    report("compared", case="lightgbm cv", got={k: v[-1] for k, v in table.items()}, right=right)

    params = {"objective": "binary:logistic", "tree_method": "approx", "eval_metric": "auc"}
    whole, values = xgb.DMatrix(X[mine], binary[mine]), []
    table = reknit.xgboost.cv(params, whole, 4, folds=folds, as_pandas=False)
    for one, other in folds:
        history = {}
        options = {"evals": [(whole.slice(other), "test")], "evals_result": history}
        reknit.xgboost.train(params, whole.slice(one), 4, verbose_eval=False, **options)
        values.append(history["test"]["auc"][-1])
    right = {"test-auc-mean": np.mean(values), "test-auc-std": np.std(values)}
    report("compared", case="xgboost cv", got={k: table[k][-1] for k in right}, right=right)


def estimators():
    options = {"n_estimators": 4, "max_depth": 3}
    ranked = {"group": groups(mine, True)}
    for model, labels, more in [
        (reknit.lightgbm.LGBMRegressor(verbose=-1, **options), amounts, {}),
        (reknit.lightgbm.LGBMRanker(verbose=-1, **options), classes, ranked),
        (reknit.xgboost.XGBRegressor(**options), amounts, {}),
        (reknit.xgboost.XGBRanker(**options), classes, ranked),
    ]:
        scores = model.fit(X[mine], labels[mine], **more).predict(X)
        fit = np.corrcoef(scores, labels)[0, 1]
        report("fitted", kind=type(model).__name__, scores=scores[::100].tolist(), fit=fit)


with reknit.init() as world, warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    mine = [slice(0, 300), slice(300, 1200), slice(1200, None)][world.rank]
    curves = ["auc", "average_precision", "binary_logloss", "binary_error"]
    lightgbm("binary", binary, curves, [f1, own_error], [f1, error])
    lightgbm("binary", binary, curves, boosting="dart", drop_rate=0.5, skip_drop=0)
    lightgbm("cross_entropy", binary, ["cross_entropy", "cross_entropy_lambda", "kullback_leibler"])
    lightgbm("gamma", amounts, ["rmse", "l1", "r2", "mape", "gamma_deviance", "tweedie", "huber"])
    for objective in ("multiclass", "multiclassova"):
        lightgbm(objective, classes, ["auc_mu", "multi_logloss", "multi_error"], num_class=3)
    lightgbm("lambdarank", classes, ["ndcg", "map"], eval_at=[2])
    xgboost("binary:logistic", binary, ["auc", "aucpr", "logloss"], f1, f1)
    xgboost("reg:logistic", binary, ["rmse"], own_error, error)
    xgboost("binary:logitraw", np.stack([binary, classes == 1], 1), ["auc"])
    for objective in ("multi:softprob", "multi:softmax"):
        xgboost(objective, classes, ["auc", "aucpr", "merror"], num_class=3)
    xgboost("rank:ndcg", classes, ["auc", "ndcg@2"], queries, queries)
    cv()
    estimators()
    report("warned", when="before", count=sum("own train" in str(w.message) for w in caught))
    for _ in range(2):
        lgb.LGBMRegressor(n_estimators=2, verbose=-1).fit(X, amounts)
        xgb.train({}, xgb.DMatrix(X, amounts), 2)
    ours = [w for w in caught if "own train" in str(w.message)]
    report("warned", when="after", count=len(ours), files=[w.filename for w in ours])
