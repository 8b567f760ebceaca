"""The settings and matrices with which XGBoost would silently train wrongly, or not recover."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import xgboost as xgb

from .._core.errors import UsageError

Params = list[tuple[str, Any]]  # a name may come twice, as eval_metric does

_PER_WORKER = ("nthread", "n_jobs", "verbosity")
_SAVES_GENERATOR = (3, 3)
_FRACTIONS = ("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode")
_QUANTILE_MATRICES = tuple(
    getattr(xgb, name)
    for name in ("QuantileDMatrix", "ExtMemQuantileDMatrix")
    if hasattr(xgb, name)
)

_sketched: weakref.WeakSet[xgb.DMatrix] = weakref.WeakSet()


def checked(
    given: Mapping[str, Any] | Iterable[tuple[str, Any]] | None, version: tuple[int, int]
) -> Params:
    if xgb.collective.is_distributed():
        raise UsageError("Reknit makes its own communicator: remove the CommunicatorContext")
    pairs = given.items() if isinstance(given, Mapping) else given or ()
    params: Params = []
    for name, value in pairs:
        if name == "eval_metric" and isinstance(value, list | tuple):
            params += [(name, metric) for metric in value]
        elif value is not None:
            params.append((name, value))
    last = dict(params)
    if last.get("booster") == "gblinear":
        raise UsageError("booster=gblinear trains each rank alone: use a tree booster")
    if last.get("tree_method", "hist") not in ("auto", "hist", "approx"):
        raise UsageError(
            f"tree_method={last['tree_method']} does not train across ranks on the CPU: "
            'use "hist" or "approx"'
        )
    if last.get("device", "cpu") != "cpu":
        raise UsageError(
            f"with device={last['device']} XGBoost talks through NCCL, where Reknit cannot "
            'replay it: use "cpu"'
        )
    if "updater" in last or last.get("process_type", "default") != "default":
        raise UsageError("a rank could not resume with updater or process_type: use tree_method")
    if _is_on(last.get("lambdarank_unbiased")):
        raise UsageError(
            "with lambdarank_unbiased each rank has a state that XGBoost saves inexactly: remove it"
        )
    if reseeds(params, version):
        params.append(("seed_per_iteration", True))
    return params


def common(params: Params) -> dict[str, Any]:
    """Those that all ranks must share."""
    metrics = [value for name, value in params if name == "eval_metric"]
    shared = {name: value for name, value in params if name not in _PER_WORKER}
    return shared | {"eval_metric": metrics}


def is_approx(params: Params) -> bool:
    return dict(params).get("tree_method") == "approx"


def reseeds(params: Params, version: tuple[int, int]) -> bool:
    """Older versions cannot save their generators, so each round starts them from its number."""
    last = dict(params)
    return version < _SAVES_GENERATOR and (
        any(float(last.get(name, 1)) < 1 for name in _FRACTIONS)
        or last.get("booster") == "dart"
        or last.get("lambdarank_pair_method") == "mean"
    )


def is_quantized(matrix: object) -> bool:
    return isinstance(matrix, _QUANTILE_MATRICES)


def check_matrix(params: Params, matrix: object) -> None:
    if not isinstance(matrix, xgb.DMatrix):
        raise UsageError(f"dtrain must give an xgboost.DMatrix, not a {type(matrix).__name__}")
    if is_approx(params) and is_quantized(matrix):
        raise UsageError('tree_method="approx" needs `lambda: xgboost.DMatrix(X, y)`')
    if not is_approx(params) and not is_quantized(matrix):
        raise UsageError(
            "with hist, a plain DMatrix is sketched in the first round, which a restarted rank "
            "cannot repeat: pass `lambda: xgboost.QuantileDMatrix(X, y)`"
        )


def refuse_ready_made(matrix: object, advice: str) -> None:
    if is_quantized(matrix):
        raise UsageError(
            "a QuantileDMatrix that was made before train has bins from this rank's rows alone: "
            f"pass `{advice}`"
        )


def refuse_second_use(matrix: xgb.DMatrix, evals: list[xgb.DMatrix]) -> None:
    """A restarted rank skips finished trainings, so it would sketch where the others do not."""
    sketched = {matrix, *filter(is_quantized, evals)}
    if any(each in _sketched for each in sketched):
        raise UsageError(
            "an earlier training has used this matrix, and a restarted rank could not make it "
            "again: pass a function that makes a new one each time"
        )
    _sketched.update(sketched)


def _is_on(value: object) -> bool:
    return str(value).lower() in ("true", "1")
