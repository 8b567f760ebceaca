"""The training loop of LightGBM, with a checkpoint between rounds."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import lightgbm as lgb
import numpy as np
from lightgbm.callback import CallbackEnv, EarlyStopException

from .. import _boosting
from .._core.errors import MismatchError, UsageError
from . import checks
from .checks import Params, setting
from .network import Network
from .restore import FastRestore

_OLDEST, _NEWEST = (4, 4), (4, 7)

_Callback = Callable[..., Any]
_Results = list[Any]  # each begins with the data set's name, the metric's name and its value


def train(
    params: dict[str, Any],
    train_set: lgb.Dataset,
    num_boost_round: int = 100,
    valid_sets: list[lgb.Dataset] | None = None,
    valid_names: list[str] | None = None,
    feval: _Callback | list[_Callback] | None = None,
    init_model: str | Path | lgb.Booster | None = None,
    keep_training_booster: bool = False,
    callbacks: list[_Callback] | None = None,
    *,
    checkpoint_rounds: int | None = None,
) -> lgb.Booster:
    """As `lightgbm.train`. Call it once on every rank, with Datasets that are not constructed yet.

    Metrics are averaged over the ranks, and a callback that stops one rank stops all. It makes a
    checkpoint when one is due, and every `checkpoint_rounds` rounds. Neither changes the model.
    """
    _boosting.known_version("lightgbm", lgb.__version__, _OLDEST, _NEWEST)
    training = _boosting.Training("lightgbm", checkpoint_rounds)
    params = checks.distributed(params, training.world.size)
    valid = [valid_sets] if isinstance(valid_sets, lgb.Dataset) else list(valid_sets or ())
    for dataset in (train_set, *valid):
        if not isinstance(dataset, lgb.Dataset):
            raise UsageError(f"train needs a lightgbm.Dataset, not a {type(dataset).__name__}")
    checks.check_datasets(params, train_set, valid)

    def begin(model: str | Path | lgb.Booster | None) -> CallbackEnv:
        """Upstream's train, up to its first round."""
        try:
            lgb.train(
                checks.without_function(params),
                train_set,
                num_boost_round,
                valid,
                valid_names,
                init_model=model,
                callbacks=[_interrupt],
            )
        except _Begun as begun:
            return begun.env
        raise AssertionError("lightgbm.train ran no round")

    training.claim()
    facts = {"the version of lightgbm": lgb.__version__, "num_boost_round": num_boost_round}
    training.agree("settings", checks.common(params) | facts)
    network = Network(training.world, checks.is_voting(params))
    training.frameworks_calls = network.calls
    with network.installed():
        run = _Run(training, network, params, [train_set, *valid], feval)
        booster = run.resume(begin, init_model, list(callbacks or ())).finish()
    if not keep_training_booster:
        booster.model_from_string(booster.model_to_string()).free_dataset()
    return booster


class _Begun(Exception):
    def __init__(self, env: CallbackEnv) -> None:
        self.env = env


def _interrupt(env: CallbackEnv) -> None:
    raise _Begun(env)


vars(_interrupt)["before_iteration"] = True


class _Run:
    _env: CallbackEnv
    _booster: lgb.Booster
    _callbacks: list[_Callback]

    def __init__(
        self,
        training: _boosting.Training,
        network: Network,
        params: Params,
        datasets: list[lgb.Dataset],
        feval: _Callback | list[_Callback] | None,
    ) -> None:
        self._training = training
        self._world = training.world
        self._network = network
        self._params = params
        self._datasets = datasets
        self._feval = feval
        self._split_logs: list[bytes] = []  # these two are by round
        self._results: list[_Results] = []
        self._weights: dict[str, tuple[float, float]] = {}  # by validation set
        self._fast_restore = FastRestore(network, params, datasets)

    def resume(
        self,
        begin: Callable[[Any], CallbackEnv],
        init_model: object,
        callbacks: list[_Callback],
    ) -> "_Run":
        """Sets up, and goes through the rounds before the checkpoint alone."""
        to_free = [dataset for dataset in self._datasets if dataset.free_raw_data]
        for dataset in to_free:
            dataset.free_raw_data = False  # until the fast restore has scored its rows
        self._env = begin(init_model)
        self._booster = cast(lgb.Booster, self._env.model)
        self._callbacks = _in_order(callbacks, self._env.params)
        self._check_data()
        self._fast_restore.start(self._booster)

        saved = self._training.load()
        if saved.step:
            self._split_logs, (self._results, point) = saved.shared, saved.local
            with _boosting.quietly():
                loaded = self._fast_restore.load(point, lambda model: begin(model).model)
                self._booster = loaded or self._booster
                self._catch_up(point.done if loaded else 0)
        for dataset in to_free:
            dataset.free_raw_data, dataset.data = True, None
        return self

    def _check_data(self) -> None:
        train_set = self._datasets[0]
        bins = [train_set.feature_num_bin(column) for column in range(train_set.num_feature())]
        facts = {
            "the checksum of the bins": _boosting.fingerprint(bins),
            "the checksum of the feature names": _boosting.fingerprint(
                train_set.get_feature_name()
            ),
            "the checksum of the pandas categories": _boosting.fingerprint(
                [str(train_set.pandas_categorical or "")]
            ),
            "the rounds in init_model": self._env.begin_iteration,
            "the validation sets": self._booster.name_valid_sets,
        }
        advice = "Give all ranks the same columns, categories, validation sets and init_model"
        self._training.agree("data", facts, advice)
        self._training.keep_to_shard(train_set.num_data(), train_set.get_label())

    def _catch_up(self, skipped: int) -> None:
        """The booster has the trees of the first `skipped` rounds."""
        for index, results in enumerate(self._results):
            self._call_back(index, None)
            if index < skipped:
                self._fast_restore.draw_samples(self._booster, index)
                # Callbacks that save the model, or predict with it, get this many rounds.
                self._booster.best_iteration = self._env.begin_iteration + index + 1
            else:
                self._booster.best_iteration = 0
                with self._network.playing(self._split_logs[index]):
                    self._update()
            self._call_back(index, results)
            if index >= skipped:
                self._fast_restore.follow(self._booster, index + 1, checkpointing=False)
        self._booster.best_iteration = 0

    def finish(self) -> lgb.Booster:
        rounds = self._env.end_iteration - self._env.begin_iteration
        for index in range(len(self._split_logs), rounds):
            stop = self._call_back(index, None)
            self._update()
            results = self._evaluate()
            stop = self._call_back(index, results) or stop
            if stop := _boosting.first(self._world.allgather_object(stop)):
                self._booster.best_iteration, results = stop[0] + 1, stop[1]
                break
            self._split_logs.append(self._network.take_split_log())
            self._results.append(results)
            if index + 1 < rounds:
                self._save(index + 1)
        self._booster.best_score = defaultdict(OrderedDict)
        for dataset, metric, value, *_ in results:
            self._booster.best_score[dataset][metric] = value
        return self._booster

    def _update(self) -> None:
        objective = setting(self._params, "objective")

        def guarded(*arguments: object) -> Any:
            return self._training.without_collectives(objective, *arguments)

        self._booster.update(fobj=guarded if callable(objective) else None)

    def _call_back(self, index: int, results: _Results | None) -> tuple[int, _Results] | None:
        """Before the round if `results` is None. Returns the best round and scores, to stop."""
        env = self._env
        iteration = env.begin_iteration + index
        env = CallbackEnv(
            self._booster, env.params, iteration, env.begin_iteration, env.end_iteration, results
        )
        stop = None
        for callback in self._callbacks:  # all of them, as on a rank that does not stop
            if bool(getattr(callback, "before_iteration", False)) == (results is None):
                try:
                    self._training.without_collectives(callback, env)
                except EarlyStopException as raised:
                    stop = stop or (raised.best_iteration, raised.best_score)
        return stop

    def _evaluate(self) -> _Results:
        booster = self._booster
        datasets = dict(zip(booster.name_valid_sets, booster.valid_sets, strict=True))
        results: _Results = []
        if self._datasets[0] in self._datasets[1:]:
            datasets[booster._train_data_name] = self._datasets[0]
            results += booster.eval_train(self._feval)
        results += booster.eval_valid(self._feval)
        if not datasets:
            return results
        self._weights = self._weights or {name: _weights(each) for name, each in datasets.items()}
        mine = [
            (name, metric, float(value), self._weights[name][metric.startswith(("ndcg@", "map@"))])
            for name, metric, value, *_ in results
        ]
        return _averaged(results, self._world.allgather_object(mine))

    def _save(self, done: int) -> None:
        wanted = self._training.wants_checkpoint(done)
        self._fast_restore.follow(self._booster, done, wanted)
        if wanted:
            local = self._results, self._fast_restore.restore_point(self._booster)
            self._training.checkpoint(done, self._split_logs, local)


def _in_order(callbacks: list[_Callback], params: Params) -> list[_Callback]:
    """As upstream: users' own come first, and the parameters may ask for early stopping."""
    orders = {each: getattr(each, "order", i - len(callbacks)) for i, each in enumerate(callbacks)}
    if params.get("early_stopping_round", 0) > 0:
        stopper: Any = lgb.early_stopping(
            params["early_stopping_round"],
            params.get("first_metric_only", False),
            verbose=int(setting(params, "verbosity", 1)) > 0,
            min_delta=params.get("early_stopping_min_delta", 0.0),
        )
        orders[stopper] = stopper.order
    return sorted(orders, key=orders.__getitem__)


def _weights(dataset: lgb.Dataset) -> tuple[float, float]:
    """Of this rank's part: by rows, and by queries."""
    weights, groups = dataset.get_weight(), dataset.get_group()
    rows = float(dataset.num_data() if weights is None else np.asarray(weights, float).sum())
    return rows, rows if groups is None else len(groups)


def _averaged(results: _Results, by_rank: list[Any]) -> _Results:
    """Each rank gives the names, value and weight of each of its results."""
    names = [[entry[:2] for entry in entries] for entries in by_rank]
    for rank, theirs in enumerate(names):
        if theirs != names[0]:
            raise MismatchError(f"rank 0 evaluates {names[0]}, but rank {rank} evaluates {theirs}")
    averaged = []
    for result, entries in zip(results, zip(*by_rank, strict=True), strict=True):
        dataset, metric, value, *rest = result
        _, _, values, weights = zip(*entries, strict=True)
        if len(set(values)) > 1:  # or else keep its bits, as when all ranks have the same rows
            power = 2 if metric == "rmse" else 1
            value = np.average(np.power(values, power), weights=weights) ** (1 / power)
        fields = dataset, metric, float(value), *rest
        averaged.append(fields if type(result) is tuple else type(result)(*fields))
    return averaged
