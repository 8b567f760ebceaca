"""XGBoost's scikit-learn classes, whose `fit` trains on the rows of all ranks."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import xgboost as xgb
from xgboost import sklearn as upstream

from .._boosting.patching import replaced
from .._core.world import current_world
from .training import train


def _across_ranks(fit: Callable[..., Any], classifies: bool = False) -> Callable[..., Any]:
    @functools.wraps(fit)
    def fit_across_ranks(self: Any, X: Any, y: Any, **options: Any) -> Any:
        make_matrices = upstream._wrap_evaluation_matrices

        def put_off(**arguments: Any) -> Any:
            """The ranks must make the matrices together, inside `train`."""
            made = functools.cache(lambda: make_matrices(**{**arguments, "y": y}))
            return lambda: made()[0], lambda: made()[1]

        shown = y
        if classifies:  # upstream counts the classes in these labels, and a rank may lack one
            shown = np.concatenate(current_world().allgather_object(np.unique(np.asarray(y))))
        with replaced(upstream, train=train, _wrap_evaluation_matrices=put_off):
            return fit(self, X, shown, **options)

    return fit_across_ranks


class XGBClassifier(xgb.XGBClassifier):
    """As upstream's. Call `fit` on every rank, with that rank's rows."""

    fit = _across_ranks(xgb.XGBClassifier.fit, classifies=True)


class XGBRegressor(xgb.XGBRegressor):
    """As upstream's. Call `fit` on every rank, with that rank's rows."""

    fit = _across_ranks(xgb.XGBRegressor.fit)


class XGBRanker(xgb.XGBRanker):
    """As upstream's. Call `fit` on every rank, with that rank's rows and whole queries."""

    fit = _across_ranks(xgb.XGBRanker.fit)
