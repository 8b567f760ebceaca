"""LightGBM's scikit-learn classes, whose `fit` trains on the rows of all ranks."""

import functools
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import lightgbm as lgb
import numpy as np
from lightgbm import sklearn as upstream

from .._boosting.patching import replaced
from .._core.world import current_world
from .training import train


def _across_ranks(fit: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fit)
    def fit_across_ranks(*arguments: Any, **options: Any) -> Any:
        encoder = vars(upstream)["_LGBMLabelEncoder"]

        def fit_encoder(labels: Any) -> Any:
            """A rank may lack a class."""
            by_rank = current_world().allgather_object(np.unique(np.asarray(labels)))
            return encoder().fit(np.concatenate(by_rank))

        with replaced(
            upstream,
            train=train,
            _LGBMLabelEncoder=lambda: SimpleNamespace(fit=fit_encoder),
            _LGBMComputeSampleWeight=_weights_by_class,
        ):
            return fit(*arguments, **options)

    return fit_across_ranks


def _weights_by_class(class_weight: Any, labels: Any) -> Any:
    classes, places, counts = np.unique(np.ravel(labels), return_inverse=True, return_counts=True)
    if class_weight == "balanced":
        own = Counter(dict(zip(classes.tolist(), counts.tolist(), strict=True)))
        by_rank: list[Any] = current_world().allgather_object(own)
        totals: Counter[Any] = sum(by_rank, Counter())
        class_weight = {key: totals.total() / (len(totals) * n) for key, n in totals.items()}
    elif not isinstance(class_weight, dict):
        raise ValueError(f'class_weight must be a dict or "balanced", not {class_weight!r}')
    return np.array([class_weight.get(each, 1) for each in classes.tolist()], float)[places]


class LGBMClassifier(lgb.LGBMClassifier):
    """As upstream's. Call `fit` on every rank, with that rank's rows."""

    fit = _across_ranks(lgb.LGBMClassifier.fit)


class LGBMRegressor(lgb.LGBMRegressor):
    """As upstream's. Call `fit` on every rank, with that rank's rows."""

    fit = _across_ranks(lgb.LGBMRegressor.fit)


class LGBMRanker(lgb.LGBMRanker):
    """As upstream's. Call `fit` on every rank, with that rank's rows and whole queries."""

    fit = _across_ranks(lgb.LGBMRanker.fit)
