"""`train` and `cv`. Upstream's own functions set up the boosters, and `Rounds` trains them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightgbm as lgb
from lightgbm.callback import CallbackEnv

from .._boosting.training import Training, known_version
from .._core.errors import UsageError
from . import checks
from .checks import Params
from .metrics import Feval
from .rounds import Callback, Rounds

_OLDEST, _NEWEST = (4, 4), (4, 7)

_Model = str | Path | lgb.Booster | None


def train(
    params: dict[str, Any],
    train_set: lgb.Dataset,
    num_boost_round: int = 100,
    valid_sets: list[lgb.Dataset] | None = None,
    valid_names: list[str] | None = None,
    feval: Feval = None,
    init_model: _Model = None,
    keep_training_booster: bool = False,
    callbacks: list[Callback] | None = None,
    *,
    checkpoint_rounds: int | None = None,
) -> lgb.Booster:
    """As `lightgbm.train`. Call it on every rank, and do not construct the Datasets yourself.

    Metrics are those of all ranks' rows, and a callback that stops one rank stops all. It makes a
    checkpoint when one is due, and every `checkpoint_rounds` rounds. Neither changes the model.
    """
    valid = [valid_sets] if isinstance(valid_sets, lgb.Dataset) else list(valid_sets or ())
    datasets = [train_set, *valid]
    training, params = _checked("train", params, datasets, checkpoint_rounds)

    def begin(model: _Model) -> CallbackEnv:
        arguments = checks.without_function(params), train_set, num_boost_round, valid, valid_names
        return _up_to_first_round(lgb.train, *arguments, init_model=model)

    with training.running(_settings(params, num_boost_round)):
        rounds = Rounds(training, params, datasets, feval, keeps_boosters=keep_training_booster)
        rounds.run(begin, init_model, list(callbacks or ()))
    (booster,) = rounds.boosters
    if not keep_training_booster:
        booster.model_from_string(booster.model_to_string()).free_dataset()
    return booster


def cv(
    params: dict[str, Any],
    train_set: lgb.Dataset,
    num_boost_round: int = 100,
    folds: Any = None,
    nfold: int = 5,
    stratified: bool = True,
    shuffle: bool = True,
    metrics: str | list[str] | None = None,
    feval: Feval = None,
    init_model: _Model = None,
    fpreproc: Callable[..., Any] | None = None,
    seed: int = 0,
    callbacks: list[Callback] | None = None,
    eval_train_metric: bool = False,
    return_cvbooster: bool = False,
    *,
    checkpoint_rounds: int | None = None,
) -> dict[str, Any]:
    """As `lightgbm.cv`. Each rank splits its own rows, and a fold is made of all ranks' parts."""
    training, params = _checked("cv", params, [train_set], checkpoint_rounds)

    def begin(model: _Model) -> CallbackEnv:
        return _up_to_first_round(
            lgb.cv,
            checks.without_function(params),
            train_set,
            num_boost_round,
            folds=folds,
            nfold=nfold,
            stratified=stratified,
            shuffle=shuffle,
            metrics=metrics,
            init_model=model,
            fpreproc=fpreproc,
            seed=seed,
            eval_train_metric=eval_train_metric,
        )

    with training.running(_settings(params, num_boost_round) | {"nfold": nfold}):
        rounds = Rounds(training, params, [train_set], feval, is_cv=True)
        rounds.run(begin, init_model, list(callbacks or ()))
    table: dict[str, Any] = {}
    for results in rounds.results[: rounds.stop[0] + 1 if rounds.stop else None]:
        for dataset, metric, mean, _, deviation in results:
            name = metric if dataset == "cv_agg" else f"{dataset} {metric}"  # before LightGBM 4.6
            table.setdefault(f"{name}-mean", []).append(mean)
            table.setdefault(f"{name}-stdv", []).append(deviation)
    if return_cvbooster:
        for booster in rounds.boosters:
            booster.model_from_string(booster.model_to_string(-1))
        table["cvbooster"] = rounds.model
    return table


def _checked(
    name: str, params: Params, datasets: list[lgb.Dataset], checkpoint_rounds: int | None
) -> tuple[Training, Params]:
    known_version("lightgbm", lgb.__version__, _OLDEST, _NEWEST)
    training = Training(f"reknit.lightgbm.{name}", checkpoint_rounds)
    params = checks.distributed(params, training.world.size)
    for dataset in datasets:
        if not isinstance(dataset, lgb.Dataset):
            raise UsageError(f"{name} needs a lightgbm.Dataset, not a {type(dataset).__name__}")
    checks.check_datasets(params, datasets[0], datasets[1:])
    return training, params


def _settings(params: Params, rounds: int) -> dict[str, Any]:
    facts = {"the version of lightgbm": lgb.__version__, "num_boost_round": rounds}
    return checks.common(params) | facts


class _Begun(Exception):
    def __init__(self, env: CallbackEnv) -> None:
        self.env = env


def _interrupt(env: CallbackEnv) -> None:
    raise _Begun(env)


vars(_interrupt)["before_iteration"] = True


def _up_to_first_round(
    function: Callable[..., Any], *arguments: Any, **options: Any
) -> CallbackEnv:
    try:
        function(*arguments, **options, callbacks=[_interrupt])
    except _Begun as begun:
        return begun.env
    raise AssertionError("LightGBM ran no round")
