"""Trains XGBoost on scikit-learn's handwritten digits, with each worker holding a shard.

    reknit run -n 3 -- python3 docs/examples/digits_xgboost.py

Kill any worker while it runs. The model ends with the same hash.
"""

import hashlib
from typing import Any

import reknit.xgboost
import xgboost as xgb
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

PARAMS = {
    "objective": "multi:softprob",
    "num_class": 10,
    "eval_metric": ["merror", "mlogloss"],
    "max_depth": 3,
    "learning_rate": 0.5,
    "subsample": 0.8,
    "colsample_bytree": 0.5,
}


def main() -> None:
    X, y = load_digits(return_X_y=True)
    history: dict[str, Any] = {}
    with reknit.init() as world:  # changed
        X, y = X[world.rank :: world.size], y[world.rank :: world.size]  # changed
        X, X_valid, y, y_valid = train_test_split(X, y, random_state=0)
        booster = reknit.xgboost.train(  # changed from xgb.train
            PARAMS,
            lambda: xgb.QuantileDMatrix(X, y),  # changed to a function
            num_boost_round=200,
            evals=[(xgb.DMatrix(X_valid, y_valid), "valid")],
            evals_result=history,
            early_stopping_rounds=5,
            verbose_eval=10,
        )
        if world.is_chief:  # save the model here, inside the block
            print(f"accuracy {1 - history['valid']['merror'][booster.best_iteration]:.3f}")
            print(f"model sha256 {hashlib.sha256(booster.save_raw()).hexdigest()}")


if __name__ == "__main__":
    main()
