"""`train` and `cv`, which make the matrices together with the other ranks."""

import importlib.util
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import xgboost as xgb
from xgboost.callback import EarlyStopping, EvaluationMonitor, TrainingCallback
from xgboost.training import mknfold

from .._boosting.training import Training, fingerprint, known_version
from .._core.errors import UsageError
from . import checks
from .checks import Params
from .rounds import Fold, History, Rounds

_OLDEST, _NEWEST = (2, 1), (3, 4)

_Matrix = xgb.DMatrix | Callable[..., xgb.DMatrix]
_Evals = Sequence[tuple[_Matrix, str]]


def train(
    params: Mapping[str, Any] | Iterable[tuple[str, Any]],
    dtrain: _Matrix,
    num_boost_round: int = 10,
    evals: _Evals | Callable[[xgb.DMatrix], _Evals] | None = None,
    *,
    obj: Callable[..., Any] | None = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    evals_result: History | None = None,
    verbose_eval: bool | int | None = True,
    xgb_model: str | os.PathLike[str] | xgb.Booster | bytearray | None = None,
    callbacks: Sequence[TrainingCallback] | None = None,
    custom_metric: Callable[..., Any] | None = None,
    checkpoint_rounds: int | None = None,
) -> xgb.Booster:
    """As `xgboost.train`. Call it on every rank.

    `dtrain` is a function that makes the matrix, because that takes all ranks. `evals`, or any
    matrix in it, may be a function too, which may take the training matrix.

    Metrics are those of all ranks' rows, and a callback that stops one rank stops all. It makes a
    checkpoint when one is due, and every `checkpoint_rounds` rounds. Neither changes the model.
    """
    version = known_version("xgboost", xgb.__version__, _OLDEST, _NEWEST)
    training = Training("reknit.xgboost.train", checkpoint_rounds)
    settings = checks.checked(params, version)
    _check_inputs(settings, dtrain, evals)
    every = _callbacks(callbacks, verbose_eval, early_stopping_rounds, maximize)

    def set_up() -> list[Fold]:
        matrix, watched = _load(training, settings, dtrain, evals)
        return [Fold(settings, matrix, watched, xgb_model)]

    with training.running(_settings(settings, num_boost_round, obj, custom_metric)):
        rounds = Rounds(training, version, every, obj, custom_metric)
        booster: xgb.Booster = rounds.run(set_up, num_boost_round)
    if evals_result is not None:
        evals_result.update(rounds.history)
    return booster.reset() if hasattr(booster, "reset") else booster.copy()


def cv(
    params: Mapping[str, Any] | Iterable[tuple[str, Any]],
    dtrain: _Matrix,
    num_boost_round: int = 10,
    nfold: int = 3,
    stratified: bool = False,
    folds: Any = None,
    metrics: str | Sequence[str] = (),
    *,
    obj: Callable[..., Any] | None = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    fpreproc: Callable[..., Any] | None = None,
    as_pandas: bool = True,
    verbose_eval: bool | int | None = None,
    show_stdv: bool = True,
    seed: int = 0,
    callbacks: Sequence[TrainingCallback] | None = None,
    shuffle: bool = True,
    custom_metric: Callable[..., Any] | None = None,
    checkpoint_rounds: int | None = None,
) -> Any:
    """As `xgboost.cv`. Each rank splits its own rows, and a fold is made of all ranks' parts."""
    version = known_version("xgboost", xgb.__version__, _OLDEST, _NEWEST)
    training = Training("reknit.xgboost.cv", checkpoint_rounds)
    settings = checks.checked(params, version)
    matrix = dtrain() if callable(dtrain) else dtrain
    if not isinstance(matrix, xgb.DMatrix) or checks.is_quantized(matrix):
        raise UsageError(f"cv splits a plain xgboost.DMatrix, not a {type(matrix).__name__}")
    names = [metrics] if isinstance(metrics, str) else list(metrics)
    names = names or [value for name, value in settings if name == "eval_metric"]
    plain = {name: value for name, value in settings if name != "eval_metric"}
    evaluated = [("eval_metric", name) for name in names]
    every = _callbacks(callbacks, verbose_eval, early_stopping_rounds, maximize, show_stdv)
    made: list[Fold] = []

    def note_fold(rows: xgb.DMatrix, held_out: xgb.DMatrix, own: dict[str, Any]) -> Any:
        rows, held_out, own = fpreproc(rows, held_out, own) if fpreproc else (rows, held_out, own)
        watched = [(rows, "train"), (held_out, "test")]
        made.append(Fold(checks.checked([*own.items(), *evaluated], version), rows, watched))
        return rows, held_out, own

    how = {"nfold": nfold, "stratified": stratified, "folds": folds, "shuffle": shuffle}
    mknfold(dall=matrix, param=plain, seed=seed, fpreproc=note_fold, **how)

    def set_up() -> list[Fold]:
        training.agree("data", {"the number of columns": matrix.num_col()})
        training.keep_to_shard(matrix.num_row(), *(fold.dtrain.get_label() for fold in made))
        return made

    facts = _settings([*plain.items(), *evaluated], num_boost_round, obj, custom_metric)
    with training.running(facts | {"the number of folds": len(made)}):
        rounds = Rounds(training, version, every, obj, custom_metric, cv_folds=made)
        model = rounds.run(set_up, num_boost_round)
    best = model.attr("best_iteration") if rounds.stopped else None
    return _cv_table(rounds.history, None if best is None else int(best) + 1, as_pandas)


def _cv_table(history: History, rounds: int | None, as_pandas: bool) -> Any:
    metrics = dict.fromkeys(metric for scores in history.values() for metric in scores)
    table = {
        f"{name}-{metric}-{statistic}": [pair[place] for pair in history[name][metric][:rounds]]
        for name in history
        for metric in metrics
        for place, statistic in enumerate(("mean", "std"))
    }
    if as_pandas and importlib.util.find_spec("pandas"):
        return importlib.import_module("pandas").DataFrame.from_dict(table)
    return table


def _callbacks(
    given: Sequence[TrainingCallback] | None,
    period: bool | int | None,
    patience: int | None,
    maximize: bool | None,
    show_stdv: bool = False,
) -> list[TrainingCallback]:
    callbacks = list(given or ())
    if period:
        callbacks.append(EvaluationMonitor(period=int(period), show_stdv=show_stdv))
    if patience:
        callbacks.append(EarlyStopping(rounds=patience, maximize=maximize))
    return callbacks


def _settings(params: Params, rounds: int, obj: object, custom_metric: object) -> dict[str, Any]:
    facts = {"the version of xgboost": xgb.__version__, "num_boost_round": rounds}
    return checks.common(params) | facts | {"obj": obj, "custom_metric": custom_metric}


def _check_inputs(settings: Params, dtrain: _Matrix, evals: object) -> None:
    if not callable(dtrain):
        checks.refuse_ready_made(dtrain, "lambda: xgboost.QuantileDMatrix(X, y)")
        checks.check_matrix(settings, dtrain)
    for matrix, _ in evals if isinstance(evals, Sequence) else ():
        advice = "lambda dtrain: xgboost.QuantileDMatrix(X, y, ref=dtrain)"
        checks.refuse_ready_made(matrix, advice)


def _load(
    training: Training,
    settings: Params,
    dtrain: _Matrix,
    evals: _Evals | Callable[[xgb.DMatrix], _Evals] | None,
) -> tuple[xgb.DMatrix, list[tuple[xgb.DMatrix, str]]]:
    matrix = dtrain() if callable(dtrain) else dtrain
    checks.check_matrix(settings, matrix)

    def made(given: Any) -> Any:
        if given is dtrain or not callable(given):
            return matrix if given is dtrain else given
        parameters = inspect.signature(given).parameters.values()
        needs = any(each.default is each.empty for each in parameters)
        return given(matrix) if needs else given()

    watched = [(made(given), name) for given, name in made(evals) or ()]
    cuts = _cuts(matrix)
    for each, name in watched:
        if not isinstance(each, xgb.DMatrix):
            raise UsageError(f"{name!r} in evals is a {type(each).__name__}, not a DMatrix")
        if checks.is_quantized(each) and _cuts(each) != cuts:
            raise UsageError(
                f"{name!r} in evals has other bins than the training matrix: "
                "pass `lambda dtrain: xgboost.QuantileDMatrix(X, y, ref=dtrain)`"
            )
    checks.refuse_second_use(matrix, [each for each, _ in watched])
    facts = {
        "the number of columns": matrix.num_col(),
        "the checksum of the bins": cuts,
        "the checksum of the feature names": fingerprint(matrix.feature_names or []),
        "the names in evals": [name for _, name in watched],
    }
    advice = "Make the matrix inside the function, with the same columns and evals on all ranks"
    training.agree("data", facts, advice)
    training.keep_to_shard(matrix.num_row(), matrix.get_label())
    return matrix, watched


def _cuts(matrix: xgb.DMatrix) -> str:
    if not checks.is_quantized(matrix):
        return ""
    return fingerprint(*matrix.get_quantile_cut())
