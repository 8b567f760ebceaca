"""LightGBM evaluates each rank's rows alone. This makes each metric that of all ranks' rows."""

import ctypes
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import lightgbm as lgb
import numpy as np
from lightgbm.basic import _LIB, _safe_call

from .._boosting import curves, metrics
from .._boosting.curves import Floats
from .._core.world import World
from .checks import Params, setting, word

Feval = Callable[..., Any] | list[Callable[..., Any]] | None
Results = list[Any]  # each begins with the data set's name, the metric's name and its value

_ONE_VERSUS_ALL = ("multiclassova", "multiclass_ova", "ova", "ovr")
_TINY = np.finfo(float).tiny


def predictions(booster: lgb.Booster, index: int) -> Floats:
    """Class by class. Data set 0 is the training set, and the validation sets follow."""
    length = ctypes.c_int64()
    _safe_call(_LIB.LGBM_BoosterGetNumPredict(booster._handle, index, ctypes.byref(length)))
    values = np.empty(length.value)
    address = ctypes.c_void_p(values.ctypes.data)
    _safe_call(_LIB.LGBM_BoosterGetPredict(booster._handle, index, ctypes.byref(length), address))
    return values


@dataclass
class _Rows:
    """This rank's part of a data set."""

    booster: lgb.Booster
    index: int
    dataset: lgb.Dataset
    objective: object

    @property
    def scores(self) -> Floats:
        return predictions(self.booster, self.index)

    @property
    def labels(self) -> Floats:
        return np.asarray(self.dataset.get_label(), float)

    @property
    def weights(self) -> Floats:
        weights = self.dataset.get_weight()
        return np.ones(self.dataset.num_data()) if weights is None else np.asarray(weights, float)

    @property
    def total_weight(self) -> float:
        if self.dataset.get_weight() is None:
            return self.dataset.num_data()
        return float(self.weights.sum())


class _Custom(float):
    """Tells a custom metric's value from that of a built-in one with the same name."""


class Evaluator:
    def __init__(self, world: World, params: Params, feval: Feval) -> None:
        self._world = world
        self._params = params
        functions = [feval] if callable(feval) else list(feval or ())
        self._functions = [self._wrapped(each) for each in functions if each is not None]
        self._training_index: int | None = None

    def include_training_set(self, booster: lgb.Booster) -> None:
        self._training_index = 0
        if word(self._params, "boosting", "gbdt") == "dart":
            # Reading DART's training scores would drop the next round's trees from them.
            booster.add_valid(booster.train_set, booster._train_data_name)
            self._training_index = len(booster.valid_sets)

    def evaluate(self, booster: lgb.Booster) -> Results:
        datasets = [booster.train_set, *booster.valid_sets]
        order = [index for index in range(1, len(datasets)) if index != self._training_index]
        if self._training_index is not None:
            order.insert(0, self._training_index)
        names = [booster._train_data_name, *booster.name_valid_sets]
        evaluate = booster._Booster__inner_eval  # type: ignore[attr-defined]
        objective = setting(self._params, "objective")
        results: Results = []
        rules, parts = [], []
        for index in order:
            rows = _Rows(booster, index, datasets[index], objective)
            for result in evaluate(data_name=names[index], data_idx=index, feval=self._functions):
                _, metric, value, *_ = result
                kind = "" if isinstance(value, _Custom) else metric.partition("@")[0]
                part, combine = _RULES.get(kind, _MEAN) if self._world.size > 1 else _MEAN
                results.append(result)
                rules.append(combine)
                parts.append(part(rows, float(value)))
        if not results:
            return results
        by_result = metrics.gather_parts(self._world, [each[:2] for each in results], parts)
        return [
            _with_value(result, combine(theirs))
            for result, combine, theirs in zip(results, rules, by_result, strict=True)
        ]

    def _wrapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def custom(scores: Floats, dataset: lgb.Dataset) -> Any:
            if self._world.size == 1 or metrics.wants_local_rows(function):
                found = function(scores, dataset)
            else:
                given = dataset.get_label(), dataset.get_weight(), dataset.get_group()
                arrays = [None if each is None else np.asarray(each) for each in given]
                fields = dict(zip(("label", "weight", "group"), arrays, strict=True))
                found = metrics.call_on_all_rows(self._world, function, scores, fields, _AllRows)
            found = found if isinstance(found, list) else [found]
            return [(name, _Custom(value), maximize) for name, value, maximize in found]

        return custom


class _AllRows(lgb.Dataset):
    """What a custom metric gets: all ranks' labels, weights and groups, and no features."""

    def __init__(self, fields: metrics.Fields) -> None:
        super().__init__(None, **fields)  # type: ignore[arg-type]
        self._fields = fields

    def get_field(self, field_name: str) -> Any:
        if field_name == "group" and (sizes := self._fields["group"]) is not None:
            return np.append(0, np.cumsum(sizes))
        return self._fields.get(field_name)

    def num_data(self) -> int:
        return len(self.get_field("label"))


def _with_value(result: Any, value: float) -> Any:
    fields = *result[:2], value, *result[3:]
    return fields if type(result) is tuple else type(result)(*fields)


def _by_queries(rows: _Rows, value: float) -> tuple[float, float]:
    """A query weighs the mean of its rows' weights."""
    sizes = np.asarray(rows.dataset.get_group(), int)
    return value, float((rows.weights / np.repeat(sizes, sizes)).sum())


def _binary_curve(rows: _Rows, _: float) -> curves.Curve:
    positive, weights = rows.labels > 0, rows.weights
    return curves.curve(rows.scores, weights * positive, weights * ~positive)


def _area(measure: Callable[[Floats, Floats], float]) -> Callable[[Sequence[Any]], float]:
    """LightGBM gives 1 where there is one class."""
    return lambda parts: float(np.nan_to_num(measure(*curves.combined(parts)), nan=1))


def _curves_of_pairs(rows: _Rows, _: float) -> list[curves.Curve]:
    """For each pair of classes, of how far the raw score of one exceeds that of the other."""
    labels, weights = rows.labels, rows.weights
    raw = rows.scores.reshape(-1, len(labels))
    if not callable(rows.objective):  # this undoes the objective's output, but for a constant
        is_sigmoid = str(rows.objective).lower() in _ONE_VERSUS_ALL
        raw = np.log(raw + _TINY) - (np.log(1 - raw + _TINY) if is_sigmoid else 0)
    members = [np.flatnonzero(labels == label) for label in range(len(raw))]
    pairs = []
    for one, other in itertools.combinations(range(len(raw)), 2):
        both = np.append(members[one], members[other])
        positive, weight = labels[both] == one, weights[both]
        margins = (raw[one, both] - raw[other, both]).round(10)  # so that ties stay ties
        pairs.append(curves.curve(margins, weight * positive, weight * ~positive))
    return pairs


def _auc_mu(parts: Sequence[Any]) -> float:
    pairs = zip(*parts, strict=True)
    return float(np.mean([curves.roc_auc(*curves.combined(pair)) for pair in pairs]))


def _squares(rows: _Rows, _: float) -> tuple[float, ...]:
    labels, weights = rows.labels, rows.weights
    mean = np.average(labels, weights=weights) if weights.any() else 0.0
    spread, error = ((weights * (labels - each) ** 2).sum() for each in (mean, rows.scores))
    return weights.sum(), mean, spread, error


def _r2(parts: Sequence[Any]) -> float:
    weights, means, spreads, errors = np.transpose(parts)
    between = weights * (means - np.average(means, weights=weights)) ** 2
    spread = spreads.sum() + between.sum()
    return float(1 - errors.sum() / spread if spread else errors.sum() == 0)


def _root_of_mean(parts: Sequence[Any]) -> float:
    return math.sqrt(metrics.weighted_mean([(value**2, weight) for value, weight in parts]))


# A rule gives a rank's part, from its rows and its own value, and combines all ranks' parts.
_Rule = tuple[Callable[[_Rows, float], Any], Callable[[Sequence[Any]], float]]
_MEAN: _Rule = (lambda rows, value: (value, rows.total_weight), metrics.weighted_mean)
_RULES: dict[str, _Rule] = {
    "rmse": (_MEAN[0], _root_of_mean),
    "r2": (_squares, _r2),
    "gamma_deviance": (lambda _, value: value, sum),
    "cross_entropy_lambda": (lambda rows, value: (value, rows.dataset.num_data()), _MEAN[1]),
    "ndcg": (_by_queries, metrics.weighted_mean),
    "map": (_by_queries, metrics.weighted_mean),
    "auc": (_binary_curve, _area(curves.roc_auc)),
    "average_precision": (_binary_curve, _area(curves.average_precision)),
    "auc_mu": (_curves_of_pairs, _auc_mu),
}
