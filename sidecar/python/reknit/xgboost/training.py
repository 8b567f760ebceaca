"""The training loop of XGBoost, with a checkpoint between rounds."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xgboost as xgb
from xgboost.callback import CallbackContainer, EarlyStopping, EvaluationMonitor, TrainingCallback

from .. import _boosting
from .._core.errors import UsageError
from . import checks
from .adapter import Adapter
from .checks import Params

_OLDEST, _NEWEST = (2, 1), (3, 4)
_SPARSE_LINKS = (3, 3)
_SAVES_GENERATOR = (3, 3)

_Matrix = xgb.DMatrix | Callable[..., xgb.DMatrix]
_Evals = Sequence[tuple[_Matrix, str]]
_History = dict[str, dict[str, Any]]


def train(
    params: Mapping[str, Any] | Iterable[tuple[str, Any]],
    dtrain: _Matrix,
    num_boost_round: int = 10,
    evals: _Evals | Callable[[xgb.DMatrix], _Evals] | None = None,
    *,
    obj: Callable[..., Any] | None = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    evals_result: _History | None = None,
    verbose_eval: bool | int | None = True,
    xgb_model: str | os.PathLike[str] | xgb.Booster | bytearray | None = None,
    callbacks: Sequence[TrainingCallback] | None = None,
    custom_metric: Callable[..., Any] | None = None,
    checkpoint_rounds: int | None = None,
) -> xgb.Booster:
    """As `xgboost.train`. Call it once on every rank.

    `dtrain` is a function that makes the matrix, because that takes all ranks. `evals`, or any
    matrix in it, may be a function too, which may take the training matrix.

    A callback that stops one rank stops all. It makes a checkpoint when one is due, and every
    `checkpoint_rounds` rounds. Neither changes the model.
    """
    version = _boosting.known_version("xgboost", xgb.__version__, _OLDEST, _NEWEST)
    training = _boosting.Training("xgboost", checkpoint_rounds)
    settings = checks.checked(params)
    _check_inputs(settings, dtrain, evals)
    # Older versions cannot save their generators, so each round starts them from its number.
    reseeds = version < _SAVES_GENERATOR and checks.draws_numbers(settings)
    if reseeds:
        settings.append(("seed_per_iteration", True))
    every = list(callbacks or ())
    if verbose_eval:
        every.append(EvaluationMonitor(period=int(verbose_eval)))
    if early_stopping_rounds:
        every.append(EarlyStopping(rounds=early_stopping_rounds, maximize=maximize))
    container = CallbackContainer(every)

    training.claim()
    facts = {"the version of xgboost": xgb.__version__, "num_boost_round": num_boost_round}
    facts |= {"obj": obj, "custom_metric": custom_metric}
    training.agree("settings", checks.common(settings) | facts)
    with Adapter(training.world, sparse=version >= _SPARSE_LINKS).installed():
        matrix, watched = _load(training, settings, dtrain, evals)
        caches = [matrix, *(each for each, _ in watched)]
        if checks.is_approx(settings):
            # With a constant Hessian it sketches once, in its first round, so make that set-up.
            xgb.Booster(list(settings), caches, xgb_model).update(matrix, 0, obj)
        run = _Run(training, xgb.Booster(list(settings), caches, xgb_model), container)
        evaluator = CallbackContainer([], metric=custom_metric, output_margin=callable(obj))
        evaluator.history = container.history

        def boost(booster: xgb.Booster, epoch: int) -> None:
            if reseeds:
                _renew(booster)  # only a new updater draws a seed for its columns
            booster.update(matrix, epoch, obj)
            evaluator.after_iteration(booster, epoch, matrix, watched)

        booster = run.finish(run.resume(), num_boost_round, boost)
    if evals_result is not None:
        evals_result.update(container.history)
    return booster.reset() if hasattr(booster, "reset") else booster.copy()


def _check_inputs(settings: Params, dtrain: _Matrix, evals: object) -> None:
    if xgb.collective.is_distributed():
        raise UsageError("train makes its own communicator: remove the CommunicatorContext")
    if not callable(dtrain):
        checks.refuse_ready_made(dtrain, "lambda: xgboost.QuantileDMatrix(X, y)")
        checks.check_matrix(settings, dtrain)
    for matrix, _ in evals if isinstance(evals, Sequence) else ():
        advice = "lambda dtrain: xgboost.QuantileDMatrix(X, y, ref=dtrain)"
        checks.refuse_ready_made(matrix, advice)


def _load(
    training: _boosting.Training,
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
    facts = {
        "the number of columns": matrix.num_col(),
        "the checksum of the bins": cuts,
        "the checksum of the feature names": _boosting.fingerprint(matrix.feature_names or []),
        "the names in evals": [name for _, name in watched],
    }
    advice = "Make the matrix inside the function, with the same columns and evals on all ranks"
    training.agree("data", facts, advice)
    training.keep_to_shard(matrix.num_row(), matrix.get_label())
    return matrix, watched


def _cuts(matrix: xgb.DMatrix) -> str:
    if not checks.is_quantized(matrix):
        return ""
    return _boosting.fingerprint(*matrix.get_quantile_cut())


def _renew(booster: xgb.Booster, config: str | None = None) -> None:
    """Makes its updaters anew, as loading does, and keeps its cached predictions.

    A new updater's first calls differ from an old one's, so when one rank might load, all renew.
    """
    booster.load_config(config or booster.save_config())
    booster.save_config()  # which configures it now, while the ranks are in step


class _Run:
    def __init__(
        self,
        training: _boosting.Training,
        booster: xgb.Booster,
        container: CallbackContainer,
    ) -> None:
        self._training = training
        self._world = training.world
        self._container = container
        booster.save_config()  # as in _renew
        self._booster: xgb.Booster = container.before_training(booster)
        self._first_round = self._booster.num_boosted_rounds()

    def resume(self) -> int:
        """Ends set-up. Returns the number of rounds that are done."""
        self._training.agree("model", {"the rounds in xgb_model": self._first_round})
        saved = self._training.load()
        if saved.step:
            config, history = saved.local
            self._booster.load_model(bytearray(saved.shared))
            _renew(self._booster, config)
            # Another thread has no communicator, so nothing that callbacks do can reach a peer.
            with ThreadPoolExecutor(1) as alone, _boosting.quietly():
                alone.submit(self._replay_callbacks, saved.step, history).result()
        return saved.step

    def _replay_callbacks(self, done: int, history: _History) -> None:
        """Brings the callbacks to their state at the checkpoint."""
        for epoch in range(done):
            rounds = self._first_round + epoch
            self._call_back("before_iteration", _Earlier(self._booster, rounds), epoch)
            for name, metrics in history.items():
                told = self._container.history.setdefault(name, type(metrics)())
                for metric, values in metrics.items():
                    told.setdefault(metric, []).extend(values[epoch : epoch + 1])
            self._call_back("after_iteration", _Earlier(self._booster, rounds + 1), epoch)

    def finish(
        self, done: int, rounds: int, boost: Callable[[xgb.Booster, int], None]
    ) -> xgb.Booster:
        for epoch in range(done, rounds):
            if self._any(self._call_back("before_iteration", self._booster, epoch)):
                break
            boost(self._booster, epoch)
            if self._any(self._call_back("after_iteration", self._booster, epoch)):
                break
            if epoch + 1 < rounds and self._training.wants_checkpoint(epoch + 1):
                self._save(epoch + 1)
        booster: xgb.Booster = self._container.after_training(self._booster)
        return booster

    def _call_back(self, method: str, booster: xgb.Booster, epoch: int) -> bool:
        """Returns whether to stop. All are called, as they are on a rank that does not stop."""
        history = self._container.history
        stops = [
            self._training.without_collectives(getattr(callback, method), booster, epoch, history)
            for callback in self._container.callbacks
        ]
        return any(stops)

    def _any(self, stop: bool) -> bool:
        return bool(self._world.allreduce(np.array([stop]), "or")[0])

    def _save(self, done: int) -> None:
        config = self._booster.save_config()
        model = np.frombuffer(self._booster.save_raw(), np.uint8)
        self._world.barrier()  # so that no byte of XGBoost's is under way
        self._training.checkpoint(done, model, (config, self._container.history))
        _renew(self._booster, config)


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
