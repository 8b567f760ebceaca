"""Brings a restarted rank's booster to the state of the survivors', which never reload theirs.

A saved model lacks the random generators' state. Replaying each round's split log restores
everything, but builds every histogram again. The fast restore loads the model instead, and then
only draws the samples of the rounds that it skipped.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightgbm as lgb
from lightgbm.basic import _LIB, _ConfigAliases, _safe_call

from .._boosting.training import fingerprint
from .._core.arguments import describe
from .checks import Params, is_on, is_voting, setting, word
from .metrics import predictions
from .network import Network

_ALLGATHERS_OF_A_DATASET = 3  # its width, the sizes of its bins, and its bins
_OTHER_DRAWS = ("extra_trees", "use_quantized_grad", "bagging_by_query")
_SEEDED_OBJECTIVES = ("rank_xendcg", "xendcg", "xe_ndcg", "xe_ndcg_mart", "xendcg_mart")


@dataclass(frozen=True)
class RestorePoint:
    """The round up to which a restarted rank can load the model."""

    done: int
    model: str
    scores: str  # a fingerprint: the fast restore predicts from raw rows, where training used bins


class FastRestore:
    def __init__(self, network: Network, params: Params, datasets: list[lgb.Dataset]) -> None:
        self._network = network
        self._datasets = datasets
        self.is_open = network.size > 1 and _is_exact(params, datasets)
        self._period = max(int(setting(params, "bagging_freq", 0)), 0)
        self._mark: tuple[int, str] | None = None  # a RestorePoint's round and scores
        self._trees = 0  # in a round

    def close(self) -> None:
        self.is_open, self._mark = False, None

    def start(self, booster: lgb.Booster, setup_log: bytes, constructed: bool) -> None:
        """After set-up, which made the booster, and perhaps `constructed` its data sets."""
        self._original = booster
        self._creation = setup_log, _ALLGATHERS_OF_A_DATASET if constructed else 0
        self._params = _steady(booster.params)
        self._first_round = booster.current_iteration()

    def follow(self, booster: lgb.Booster, done: int, checkpointing: bool) -> None:
        """After each round."""
        if self.is_open and _steady(booster.params) != self._params:
            self.close()
        # A loaded booster counts from 0, so it can take over only where a new bag is drawn.
        suitable = done % self._period == 0 if self._period > 1 else checkpointing
        if self.is_open and suitable and booster.current_iteration() == self._first_round + done:
            self._mark = done, _scores(booster)

    def restore_point(self, booster: lgb.Booster) -> RestorePoint | None:
        if self._mark is None:
            return None
        done, scores = self._mark
        return RestorePoint(done, booster.model_to_string(self._first_round + done), scores)

    def load(
        self, point: RestorePoint | None, begin: Callable[[lgb.Booster], Any]
    ) -> lgb.Booster | None:
        """`begin` makes a booster that continues a model. None if every round must be replayed."""
        if point is None:
            return None
        starts = [(each._predictor, each.init_score) for each in self._datasets]
        with self._network.playing(*self._creation):
            booster: lgb.Booster = begin(lgb.Booster(model_str=point.model))
        # The booster has its own copy of the scores. A later training must not start from them.
        for dataset, (predictor, init_score) in zip(self._datasets, starts, strict=True):
            dataset._predictor, dataset.init_score = predictor, init_score
            dataset.set_field("init_score", init_score)
        for each in (booster, self._original):
            each.train_set_version = self._datasets[0].version
        if _scores(booster) != point.scores:
            return None
        del self._original
        self._mark = point.done, point.scores
        return booster

    def draw_samples(self, booster: lgb.Booster, index: int) -> None:
        """An idle round adds no tree, so LightGBM takes each for round 0, and draws a new bag."""
        if index == 0 or (self._period and index % self._period == 0):
            with self._network.idle() as trees:
                booster.update()
            self._trees = len(trees)
        else:
            for _ in range(self._trees):  # any reset draws features, as a new tree does
                _safe_call(_LIB.LGBM_BoosterResetParameter(booster._handle, b""))


def _steady(params: Params) -> str:
    """Callbacks may change the learning rate, which has no bearing on samples."""
    rates = _ConfigAliases.get("learning_rate")
    return describe({key: value for key, value in params.items() if key not in rates})


def _is_exact(params: Params, datasets: list[lgb.Dataset]) -> bool:
    """Whether the model and the number of rounds fix all state. Ask before construction."""
    objective = setting(params, "objective", "")
    return not (
        callable(objective)
        or str(objective).lower() in _SEEDED_OBJECTIVES
        or is_voting(params)
        or word(params, "boosting", "gbdt") not in ("gbdt", "gbrt")
        or word(params, "data_sample_strategy", "bagging") != "bagging"
        or float(setting(params, "feature_fraction_bynode", 1)) < 1
        or any(is_on(params, name) for name in _OTHER_DRAWS)
        or any(name.startswith("cegb_") for name in params)
        or not all(_can_be_scored_again(dataset) for dataset in datasets)
    )


def _can_be_scored_again(dataset: lgb.Dataset) -> bool:
    is_table = hasattr(dataset.data, "shape")  # not a file, a Sequence or a subset
    return is_table and dataset.init_score is None and getattr(dataset, "position", None) is None


def _scores(booster: lgb.Booster) -> str:
    """Of the training set and each validation set."""
    return fingerprint(*(predictions(booster, i) for i in range(1 + len(booster.valid_sets))))
