"""Seeds each round anew, where a replay would leave LightGBM's generators in another state.

`extra_trees` draws a threshold for a categorical feature only if its histogram has enough frequent
categories, and a restarted rank repeats earlier rounds with no histograms.
"""

import re
import zlib

import lightgbm as lgb
from lightgbm.basic import _LIB, _safe_call

from .._core.errors import UsageError

_SEEDS = ("extra_seed", "bagging_seed", "drop_seed")  # a reset restarts all of their generators


class RoundSeeds:
    def __init__(self, booster: lgb.Booster) -> None:
        self._booster = booster
        # The model's text has every parameter, with aliases, defaults and `seed` resolved.
        given = dict(re.findall(r"^\[(\w+): (.*)\]$", booster.model_to_string(1), re.MULTILINE))
        features = booster.dump_model(1)["feature_infos"].values()
        categories = max((len(feature["values"]) for feature in features), default=0)
        is_needed = categories > int(given["max_cat_to_onehot"]) and float(given["cat_smooth"]) > 0
        self._seeds = {name: given[name] for name in _SEEDS if is_needed}
        if is_needed and given["boosting"] == "dart" and given["uniform_drop"] == "0":
            raise UsageError(  # a reset would lose the sum of the trees' weights
                "with extra_trees and categorical features, a rank could not repeat DART's rounds "
                "after a loss: set uniform_drop=True or cat_smooth=0"
            )

    def begin(self, iteration: int) -> None:
        if self._seeds:
            seeds = (
                f"{name}={zlib.crc32(f'{seed} {iteration}'.encode()) >> 2}"
                for name, seed in self._seeds.items()
            )
            _safe_call(
                _LIB.LGBM_BoosterResetParameter(self._booster._handle, " ".join(seeds).encode())
            )
