"""The rounds of one training, of a booster or of all folds in step, with checkpoints between."""

import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import lightgbm as lgb
from lightgbm.basic import _LIB, _safe_call
from lightgbm.callback import CallbackEnv, EarlyStopException
from lightgbm.engine import _agg_cv_result

from .._boosting.training import Record, Training, fingerprint, first, quietly
from . import checks
from .checks import Params, setting
from .metrics import Evaluator, Feval, Results
from .network import Network
from .restore import FastRestore
from .seeds import RoundSeeds

Callback = Callable[..., Any]
_Begin = Callable[[Any], CallbackEnv]  # makes the boosters, given a model to continue or None
_Stop = tuple[int, Results]  # the best round, and its results


class Rounds:
    model: Any  # a Booster or a CVBooster
    _env: CallbackEnv
    _callbacks: list[Callback]
    _seeds: list[RoundSeeds]

    def __init__(
        self,
        training: Training,
        params: Params,
        datasets: list[lgb.Dataset],
        feval: Feval,
        *,
        is_cv: bool = False,
        keeps_boosters: bool = False,
    ) -> None:
        """With `keeps_boosters` they are used afterwards, so their models alone will not do."""
        self._training = training
        self._world = training.world
        self._params = params
        self._datasets = datasets
        self._is_cv = is_cv
        self._keeps_boosters = keeps_boosters
        self._network = Network(training.world, checks.is_voting(params))
        self._evaluator = Evaluator(training.world, params, feval)
        self._fast_restore = FastRestore(self._network, params, datasets)
        if is_cv:
            self._fast_restore.close()
        self._split_logs: list[bytes] = []  # these two are by round
        self.results: list[Results] = []
        self.stop: _Stop | None = None
        training.frameworks_calls = self._network.calls

    @property
    def boosters(self) -> list[lgb.Booster]:
        return self.model.boosters if self._is_cv else [self.model]

    def run(self, begin: _Begin, init_model: object, callbacks: list[Callback]) -> None:
        with self._network.installed():
            record = self._resume(begin, init_model, callbacks)
            if not record.finished:
                try:
                    self._train()
                except Exception:
                    self._keep_models()
                    raise
                if self._keeps_boosters:
                    self._keep_rounds()
                else:
                    self._keep_models()
        self._note_best()

    def _resume(self, begin: _Begin, init_model: object, callbacks: list[Callback]) -> Record:
        """Sets up, and goes through the rounds before the checkpoint alone."""
        needs_rows = self._fast_restore.is_open
        to_free = [each for each in self._datasets if each.free_raw_data and needs_rows]
        for dataset in to_free:
            dataset.free_raw_data = False  # until the fast restore has scored its rows
        try:
            self._set_up(begin, init_model)
            self._callbacks = _in_order(callbacks, self._env.params)
            record = self._training.end_setup()
            with quietly():
                if isinstance(record.local, dict):
                    self._take_models(record)
                elif record.shared is not None:
                    self._catch_up(record, begin)
            return record
        finally:
            for dataset in to_free:
                dataset.free_raw_data = True
                if dataset._handle is not None:
                    dataset.data = None

    def _set_up(self, begin: _Begin, init_model: object) -> None:
        training, train_set = self._training, self._datasets[0]
        handle = train_set._handle
        try:
            if training.is_restored:
                log = training.record.setup_traffic
                with self._network.playing(log):
                    self._env = begin(init_model)
            else:
                self._env = begin(init_model)
        finally:
            checks.note_constructed(self._datasets)
            if not training.is_restored:
                training.keep_setup_traffic(log := self._network.take_split_log())
        self.model = self._env.model
        self._check_data()
        draws_thresholds = checks.is_on(self._params, "extra_trees")
        self._seeds = [RoundSeeds(booster) for booster in self.boosters if draws_thresholds]
        if not self._is_cv:
            self._fast_restore.start(self.model, log, constructed=train_set._handle is not handle)
            if train_set in self._datasets[1:]:
                self._evaluator.include_training_set(self.model)

    def _check_data(self) -> None:
        train_set = self._datasets[0]
        bins = [train_set.feature_num_bin(column) for column in range(train_set.num_feature())]
        facts = {
            "the checksum of the bins": fingerprint(bins),
            "the checksum of the feature names": fingerprint(train_set.get_feature_name()),
            "the checksum of the pandas categories": fingerprint(
                [str(train_set.pandas_categorical or "")]
            ),
            "the rounds in init_model": self._env.begin_iteration,
            "the validation sets": self.model.name_valid_sets if not self._is_cv else None,
        }
        advice = "Give all ranks the same columns, categories, validation sets and init_model"
        self._training.agree("data", facts, advice)
        if self._is_cv:  # so that a splitter with no seed is found out
            folds = [booster.train_set.get_label() for booster in self.boosters]
            self._training.keep_to_shard(train_set.num_data(), *folds)
        else:
            self._training.keep_to_shard(train_set.num_data(), train_set.get_label())

    def _catch_up(self, record: Record, begin: _Begin) -> None:
        self._split_logs, (self.results, point, *stop) = record.shared, record.local
        self.stop = first(stop)
        loaded = self._fast_restore.load(point, lambda model: begin(model).model)
        self.model, skipped = (loaded, point.done) if loaded else (self.model, 0)
        for index, results in enumerate(self.results):
            self._call_back(index, None)
            if index < skipped:
                self._fast_restore.draw_samples(self.model, index)
                self._show_rounds(self._env.begin_iteration + index + 1)
            else:
                self._show_rounds(0)
                with self._network.playing(self._split_logs[index]):
                    self._update(index)
            self._call_back(index, results)
            if index >= skipped:
                self._fast_restore.follow(self.model, index + 1, checkpointing=False)
        self._show_rounds(0)

    def _take_models(self, record: Record) -> None:
        """Of a finished training. The callbacks see its rounds again, for their own state."""
        self.results, self.stop = record.local["results"], record.local["stop"]
        parts = zip(record.shared, record.local["tails"], strict=True)
        models = [
            (zlib.decompress(trees) + zlib.decompress(tail)).decode() for trees, tail in parts
        ]
        for booster, model in zip(self.boosters, models, strict=True):
            loaded = lgb.Booster(model_str=model)  # which could not take `reset_parameter`
            _safe_call(_LIB.LGBM_BoosterMerge(booster._handle, loaded._handle))
        for index, results in enumerate(self.results):
            self._call_back(index, None)
            self._show_rounds(self._env.begin_iteration + index + 1)
            self._call_back(index, results)
        self._show_rounds(0)
        for booster, model in zip(self.boosters, models, strict=True):
            booster.model_from_string(model)

    def _show_rounds(self, count: int) -> None:
        """Callbacks that save the model, or predict with it, get this many rounds. 0 is all."""
        for booster in self.boosters:
            booster.best_iteration = count

    def _train(self) -> None:
        rounds = self._env.end_iteration - self._env.begin_iteration
        for index in range(len(self.results), rounds):
            stop = self._call_back(index, None)
            self._update(index)
            self._split_logs.append(self._network.take_split_log())
            by_fold = [self._evaluator.evaluate(booster) for booster in self.boosters]
            self.results.append(_agg_cv_result(by_fold) if self._is_cv else by_fold[0])
            stop = self._call_back(index, self.results[-1]) or stop
            self.stop = first(self._world.allgather_object(stop))
            if self.stop or index + 1 == rounds:
                break
            wanted = self._training.wants_checkpoint(index + 1)
            self._fast_restore.follow(self.model, index + 1, wanted)
            if wanted:
                self._keep_rounds()
                self._training.checkpoint()

    def _update(self, index: int) -> None:
        for seeds in self._seeds:
            seeds.begin(self._env.begin_iteration + index)
        objective = setting(self._params, "objective")

        def guarded(*arguments: object) -> Any:
            return self._training.without_collectives(objective, *arguments)

        self.model.update(fobj=guarded if callable(objective) else None)

    def _call_back(self, index: int, results: Results | None) -> _Stop | None:
        """Before the round if `results` is None."""
        env = self._env
        iteration = env.begin_iteration + index
        env = CallbackEnv(
            self.model, env.params, iteration, env.begin_iteration, env.end_iteration, results
        )
        stop = None
        for callback in self._callbacks:  # all of them, as on a rank that does not stop
            if bool(getattr(callback, "before_iteration", False)) == (results is None):
                try:
                    self._training.without_collectives(callback, env)
                except EarlyStopException as raised:
                    stop = stop or (raised.best_iteration, raised.best_score)
        return stop

    def _keep_rounds(self) -> None:
        local = self.results, self._fast_restore.restore_point(self.model), self.stop
        self._training.keep(len(self.results), self._split_logs, local)

    def _keep_models(self) -> None:
        """The parameters after the trees are each rank's own, and with voting the trees are too."""
        trees, tails = [], []
        for booster in self.boosters:
            model = booster.model_to_string(-1).encode()
            split = 0 if checks.is_voting(self._params) else model.index(b"end of trees")
            trees.append(zlib.compress(model[:split], 1))
            tails.append(zlib.compress(model[split:], 1))
        local = {"results": self.results, "stop": self.stop, "tails": tails}
        self._training.keep(len(self.results), trees, local)

    def _note_best(self) -> None:
        if self.stop:
            for each in (self.model, *self.boosters):
                each.best_iteration = self.stop[0] + 1
        if not self._is_cv:
            self.model.best_score = defaultdict(OrderedDict)
            for results in [self.stop[1]] if self.stop else self.results[-1:]:
                for dataset, metric, value, *_ in results:
                    self.model.best_score[dataset][metric] = value


def _in_order(callbacks: list[Callback], params: Params) -> list[Callback]:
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
