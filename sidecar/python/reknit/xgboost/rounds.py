"""The rounds of one training, of a booster or of all folds in step, with checkpoints between."""

import contextlib
import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import xgboost as xgb
from xgboost.callback import CallbackContainer, TrainingCallback
from xgboost.training import _PackedBooster

from .._boosting.training import Record, Training, quietly
from . import checks, metrics
from .adapter import Adapter
from .checks import Params

History = dict[str, dict[str, Any]]

_SPARSE_LINKS = (3, 3)


@dataclass
class Fold:
    """A booster and its matrices. `train` has one. The names are those that cv's callbacks use."""

    params: Params
    dtrain: xgb.DMatrix
    watchlist: list[tuple[xgb.DMatrix, str]]
    start: Any = None  # the model to continue
    bst: xgb.Booster = field(init=False)

    def new_booster(self) -> xgb.Booster:
        caches = [self.dtrain, *(matrix for matrix, _ in self.watchlist)]
        return xgb.Booster(list(self.params), caches, self.start)

    @property
    def dtest(self) -> xgb.DMatrix:
        return self.watchlist[-1][0]

    def num_boosted_rounds(self) -> int:
        return self.bst.num_boosted_rounds()


class Rounds:
    def __init__(
        self,
        training: Training,
        version: tuple[int, int],
        callbacks: list[TrainingCallback],
        objective: Callable[..., Any] | None,
        custom_metric: Callable[..., Any] | None,
        cv_folds: Sequence[Fold] = (),
    ) -> None:
        self._training = training
        self._world = training.world
        self._version = version
        self._container = CallbackContainer(callbacks, is_cv=bool(cv_folds))
        # XGBoost 2.1 keeps a set, whose order differs between ranks.
        self._container.callbacks = list(dict.fromkeys(callbacks))
        self._objective = objective
        self._evaluator = metrics.Evaluator(self._world, custom_metric, callable(objective))
        self._folds = list(cv_folds)
        self._first_round = self._done = 0
        self.history: History = self._container.history
        self.stopped = False

    def run(self, set_up: Callable[[], list[Fold]], count: int) -> Any:
        """Returns the model, as the callbacks leave it."""
        record = self._training.record
        if not record.finished:
            self._run_with_peers(set_up, count)
        elif record.shared is None:
            self._training.raise_recorded_error()
        else:  # no matrix is needed
            self._folds = self._folds or [Fold([], cast(xgb.DMatrix, None), [])]
            for fold, model in zip(self._folds, record.shared, strict=True):
                fold.bst = xgb.Booster(model_file=bytearray(model))
            self._first_round = record.local[3]
            with quietly():
                self._container.before_training(self._as_earlier(self._first_round))
            self._restore(record)
        self._training.raise_recorded_error()
        return self._container.after_training(self._model())

    def _run_with_peers(self, set_up: Callable[[], list[Fold]], count: int) -> None:
        training = self._training
        adapter = Adapter(self._world, sparse=self._version >= _SPARSE_LINKS)
        trains = False
        try:
            with adapter.installed():
                with adapter.setting_up(training):
                    self._set_up(set_up())
                record = training.end_setup()
                if record.shared is not None:
                    self._restore(record)
                if trains := not record.finished:
                    self._train(count)
        except Exception:
            if trains:
                with contextlib.suppress(xgb.core.XGBoostError):  # it may be why training ended
                    self._keep()
            raise
        if trains:
            self._keep()

    def _set_up(self, folds: list[Fold]) -> None:
        self._folds = folds
        for fold in folds:
            if not checks.is_quantized(fold.dtrain):
                # It is sketched once, in its first round, so make that set-up.
                fold.new_booster().update(fold.dtrain, 0, self._objective)
            fold.bst = fold.new_booster()
            fold.bst.save_config()  # as in _renew
        model = self._container.before_training(self._model())
        if not self._container.is_cv:
            folds[0].bst = model
        self._first_round = folds[0].num_boosted_rounds()
        self._training.agree("model", {"the rounds in xgb_model": self._first_round})

    def _model(self, folds: list[Fold] | None = None) -> Any:
        folds = folds or self._folds
        return _PackedBooster(folds) if self._container.is_cv else folds[0].bst  # type: ignore[arg-type]

    def _as_earlier(self, rounds: int) -> Any:
        folds = [Fold(fold.params, fold.dtrain, fold.watchlist) for fold in self._folds]
        for earlier, fold in zip(folds, self._folds, strict=True):
            earlier.bst = _Earlier(fold.bst, rounds)
        return self._model(folds)

    def _restore(self, record: Record) -> None:
        if isinstance(record.shared, list):
            models, (configs, history, self.stopped, _) = record.shared, record.local
        else:  # stored by a release that had no cv
            models, configs, history = [record.shared], record.local[:1], record.local[1]
        self._done = record.rounds

        def load() -> None:
            for fold, model, config in zip(self._folds, models, configs, strict=True):
                fold.bst.load_model(bytearray(model))
                _renew(fold.bst, config)

        if not record.finished:
            load()  # with the calls that the others made after this checkpoint
        # Another thread has no communicator, so nothing that callbacks do can reach a peer.
        with ThreadPoolExecutor(1) as alone, quietly():
            if record.finished:
                alone.submit(load).result()
            alone.submit(self._replay_callbacks, history).result()

    def _replay_callbacks(self, history: History) -> None:
        """Brings the callbacks to their state at the checkpoint."""
        for epoch in range(self._done):
            rounds = self._first_round + epoch
            self._call_back("before_iteration", self._as_earlier(rounds), epoch)
            for name, scores in history.items():
                for metric, values in scores.items():
                    self._scores(name, metric).extend(values[epoch : epoch + 1])
            self._call_back("after_iteration", self._as_earlier(rounds + 1), epoch)

    def _train(self, count: int) -> None:
        for epoch in range(self._done, count):
            self.stopped = self._any(self._call_back("before_iteration", self._model(), epoch))
            if self.stopped:
                break
            self._boost(epoch)
            self._done = epoch + 1
            self.stopped = self._any(self._call_back("after_iteration", self._model(), epoch))
            if self.stopped:
                break
            if self._done < count and self._training.wants_checkpoint(self._done):
                configs = self._keep()
                self._world.barrier()  # so that no byte of XGBoost's is under way
                self._training.checkpoint()
                for fold, config in zip(self._folds, configs, strict=True):
                    _renew(fold.bst, config)

    def _boost(self, epoch: int) -> None:
        for fold in self._folds:
            if checks.reseeds(fold.params, self._version):
                _renew(fold.bst)  # only a new updater draws a seed for its columns
            fold.bst.update(fold.dtrain, epoch, self._objective)
        by_fold = [
            self._evaluator.evaluate(fold.bst, fold.params, fold.watchlist, epoch)
            for fold in self._folds
        ]
        for results in zip(*by_fold, strict=True):
            name, metric, value = results[0]
            values = [each[2] for each in results]
            spread = float(np.mean(values)), float(np.std(values))
            self._scores(name, metric).append(spread if self._container.is_cv else value)

    def _scores(self, name: str, metric: str) -> list[Any]:
        scores: list[Any] = self.history.setdefault(name, OrderedDict()).setdefault(metric, [])
        return scores

    def _call_back(self, method: str, model: Any, epoch: int) -> bool:
        """Returns whether to stop. All are called, as they are on a rank that does not stop."""
        guarded = self._training.without_collectives
        callbacks = self._container.callbacks
        stops = [guarded(getattr(each, method), model, epoch, self.history) for each in callbacks]
        return any(stops)

    def _any(self, stop: bool) -> bool:
        return bool(self._world.allreduce(np.array([stop]), "or")[0])

    def _keep(self) -> list[str]:
        """Returns the boosters' configurations."""
        configs = [fold.bst.save_config() for fold in self._folds]
        models = [bytes(fold.bst.save_raw()) for fold in self._folds]
        history = copy.deepcopy(self.history)  # the script may change it afterwards
        self._training.keep(self._done, models, (configs, history, self.stopped, self._first_round))
        return configs


def _renew(booster: xgb.Booster, config: str | None = None) -> None:
    """Makes its updaters anew, as loading does, and keeps its cached predictions.

    A new updater's first calls differ from an old one's, so when one rank might load, all renew.
    """
    booster.load_config(config or booster.save_config())
    booster.save_config()  # which configures it now, while the ranks are in step


class _Earlier(xgb.Booster):
    """What a booster was after some rounds, cut out only if it is read.

    The checkpoint has the effect of all changes to it, and an earlier process has saved it.
    """

    def __init__(self, whole: xgb.Booster, rounds: int) -> None:
        self._whole = whole
        self._rounds = rounds

    @functools.cached_property
    def _cut(self) -> xgb.Booster:
        return self._whole[: max(self._rounds, 1)]

    @property
    def handle(self) -> Any:  # type: ignore[override]
        return self._cut.handle

    def __getstate__(self) -> dict[Any, Any]:
        return self._cut.__getstate__()

    def __reduce__(self) -> tuple[Any, ...]:
        return xgb.Booster, (), self.__getstate__()

    def num_boosted_rounds(self) -> int:
        return self._rounds

    def attr(self, key: str) -> str | None:
        return self._whole.attr(key)

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    set_param = set_attr = save_model = __del__ = _ignore
