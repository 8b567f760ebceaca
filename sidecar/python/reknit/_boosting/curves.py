"""Areas under the ROC and precision-recall curves of all ranks' rows, without sending the rows.

Each rank sends the weight of its positives, and of its negatives, at each score. A long table is
shortened by merging neighbours, so that the weight above any score changes by under 0.05% of
itself. That bounds the error of each area at about 0.0005, however rare a class is.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Table = tuple[Floats, Floats]  # distinct scores, highest first, and the weight at each
Curve = tuple[Table, Table]  # of the positives and of the negatives

_EXACT_UP_TO = 16384
_GROWTH = 0.001  # of the weight so far, within one merged entry


def curve(scores: NDArray[Any], positive: NDArray[Any], negative: NDArray[Any]) -> Curve:
    """Of this rank's rows, given the weight with which each counts as either class."""
    return _table(scores, positive), _table(scores, negative)


def _table(scores: NDArray[Any], weights: NDArray[Any]) -> Table:
    counted = weights > 0
    distinct, places = np.unique(-scores[counted].astype(float), return_inverse=True)
    sums = np.bincount(places, weights[counted]).astype(float)
    if len(distinct) <= _EXACT_UP_TO:
        return -distinct, sums
    so_far = np.cumsum(sums)
    steps = np.floor(np.log(so_far) / _GROWTH)
    ends = so_far[np.flatnonzero(np.diff(steps, append=np.inf))]
    merged = np.diff(ends, prepend=0)
    medians = np.searchsorted(so_far, ends - merged / 2)
    return -distinct[medians], merged


def combined(curves: Sequence[Curve]) -> tuple[Floats, Floats]:
    """The weights of positives and of negatives at each score of any rank, highest first."""
    tables = [each[0] for each in curves] + [each[1] for each in curves]
    scores, weights = (np.concatenate(column) for column in zip(*tables, strict=True))
    distinct, places = np.unique(-scores, return_inverse=True)
    split = sum(len(each[0][0]) for each in curves)
    positive = np.bincount(places[:split], weights[:split], len(distinct))
    negative = np.bincount(places[split:], weights[split:], len(distinct))
    return positive.astype(float), negative.astype(float)


def roc_auc(positive: Floats, negative: Floats) -> float:
    """This and the next two are NaN unless both classes occur."""
    if not (positive.any() and negative.any()):
        return math.nan
    outranking = np.cumsum(positive) - positive / 2
    return float((negative * outranking).sum() / (positive.sum() * negative.sum()))


def average_precision(positive: Floats, negative: Floats) -> float:
    if not (positive.any() and negative.any()):
        return math.nan
    precision = np.cumsum(positive) / np.cumsum(positive + negative)
    return float((positive * precision).sum() / positive.sum())


def pr_auc(positive: Floats, negative: Floats) -> float:
    """Integrates precision over recall, with the rows of one score mixed evenly."""
    if not (positive.any() and negative.any()):
        return math.nan
    rows = positive + negative
    rows_before, hits_before = (np.append(0, np.cumsum(each)[:-1]) for each in (rows, positive))
    share = positive / rows
    growth = np.log1p(np.divide(rows, rows_before, out=np.zeros_like(rows), where=rows_before > 0))
    areas = share * (positive + (hits_before - share * rows_before) * growth)
    return float(areas.sum() / positive.sum())
