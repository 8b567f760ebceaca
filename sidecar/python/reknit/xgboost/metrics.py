"""Makes each metric that of all ranks' rows.

XGBoost does so itself, except for `auc`, `aucpr` and custom metrics, which it averages over ranks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xgboost as xgb

from .._boosting import curves, metrics
from .._core.errors import UsageError
from .._core.world import World
from .checks import Params

Result = tuple[str, str, float]  # the matrix's name, the metric's name and its value

_AREAS = {"auc": curves.roc_auc, "aucpr": curves.pr_auc}


class Evaluator:
    def __init__(self, world: World, custom: Callable[..., Any] | None, on_margins: bool) -> None:
        if not (custom is None or callable(custom)):
            raise UsageError("custom_metric must be a function: name a metric in eval_metric")
        self._world = world
        self._custom = custom
        self._on_margins = on_margins

    def evaluate(
        self, booster: xgb.Booster, params: Params, evals: list[tuple[xgb.DMatrix, str]], epoch: int
    ) -> list[Result]:
        results = []
        for matrix, name in evals:
            for field in booster.eval_set([(matrix, "")], epoch).split()[1:]:
                metric, _, text = field.removeprefix("-").rpartition(":")
                value = float(text)
                if metric in _AREAS and self._world.size > 1:
                    value = self._area(metric, booster, params, matrix, value)
                results.append((name, metric, value))
        for matrix, name in evals if self._custom else ():
            results += [(name, *each) for each in self._evaluate_custom(booster, matrix)]
        return results

    def _area(
        self, metric: str, booster: xgb.Booster, params: Params, matrix: xgb.DMatrix, own: float
    ) -> float:
        is_ranking = len(matrix.get_uint_info("group_ptr")) > 0
        mine = [] if is_ranking else _curves(booster, params, matrix)
        by_rank = [theirs for theirs in self._world.allgather_object(mine) if theirs]
        if not by_rank:
            return own  # a mean over queries, which XGBoost has taken over all ranks
        columns = [curves.combined(each) for each in zip(*(c for c, _ in by_rank), strict=True)]
        areas = [_AREAS[metric](*column) for column in columns]
        by_class = metric == "auc" and by_rank[0][1] and not np.isnan(areas).any()
        weights = [positive.sum() for positive, _ in columns] if by_class else None
        return float(np.average(areas, weights=weights))

    def _evaluate_custom(
        self, booster: xgb.Booster, matrix: xgb.DMatrix
    ) -> list[tuple[str, float]]:
        assert self._custom
        scores = booster.predict(matrix, output_margin=self._on_margins)
        if self._world.size == 1 or metrics.wants_local_rows(self._custom):
            found = self._custom(scores, matrix)
        else:
            fields = _fields(matrix)
            found = metrics.call_on_all_rows(self._world, self._custom, scores, fields, _AllRows)
        names, values = zip(*(found if isinstance(found, list) else [found]), strict=True)
        weights = matrix.get_weight()
        weight = float(weights.sum()) if weights.size else matrix.num_row()
        own = [(float(value), weight) for value in values]
        parts = metrics.gather_parts(self._world, list(names), own)
        return list(zip(names, map(metrics.weighted_mean, parts), strict=True))


def _curves(booster: xgb.Booster, params: Params, matrix: xgb.DMatrix) -> Sequence[Any]:
    """One for each class or target, and whether they are classes. Empty if there is no row."""
    rows = matrix.num_row()
    if rows == 0:
        return []
    gives_classes = dict(params).get("objective") == "multi:softmax"
    scores = booster.predict(matrix, output_margin=gives_classes).reshape(rows, -1)
    if gives_classes:
        scores = np.exp(scores - scores.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
    labels = matrix.get_label().reshape(rows, -1)
    if are_classes := labels.shape != scores.shape:
        labels = labels == np.arange(scores.shape[1])
    weights = matrix.get_weight() if matrix.get_weight().size else np.ones(rows)
    columns = zip(scores.T, labels.T.astype(float), strict=True)
    return [curves.curve(s, weights * y, weights * (1 - y)) for s, y in columns], are_classes


def _fields(matrix: xgb.DMatrix) -> metrics.Fields:
    fields = {
        "label": matrix.get_label(),
        "weight": matrix.get_weight(),
        "group": np.diff(matrix.get_uint_info("group_ptr")),
        "label_lower_bound": matrix.get_float_info("label_lower_bound"),
        "label_upper_bound": matrix.get_float_info("label_upper_bound"),
    }
    return {name: values if values.size else None for name, values in fields.items()}


class _AllRows(xgb.DMatrix):
    """What a custom metric gets: all ranks' labels, weights and groups, and no features."""

    def __init__(self, fields: metrics.Fields) -> None:
        self._fields = fields

    def get_float_info(self, field: str) -> Any:
        if field not in self._fields:
            raise ValueError(f"their {field} is not gathered")
        values = self._fields[field]
        return np.empty(0, np.float32) if values is None else values

    def get_uint_info(self, field: str) -> Any:
        sizes = self.get_float_info("group" if field == "group_ptr" else field)
        return (np.append(0, np.cumsum(sizes)) if sizes.size else sizes).astype(np.uint32)

    def get_label(self) -> Any:
        return self.get_float_info("label")

    def get_weight(self) -> Any:
        return self.get_float_info("weight")

    def get_group(self) -> Any:
        return np.diff(self.get_uint_info("group_ptr"))

    def num_row(self) -> int:
        return max(len(self.get_label()), len(self.get_float_info("label_lower_bound")))
