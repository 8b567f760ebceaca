"""Trains LightGBM on scikit-learn's handwritten digits, with each worker holding a shard.

    reknit run -n 3 -- python3 docs/examples/digits_lightgbm.py

Kill any worker while it runs. The model ends with the same hash.
"""

import hashlib

import lightgbm as lgb
import reknit.lightgbm
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

PARAMS = {
    "objective": "multiclass",
    "num_class": 10,
    "metric": ["multi_logloss", "multi_error"],
    "num_leaves": 6,
    "learning_rate": 0.2,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "feature_fraction": 0.5,
    "verbosity": -1,
}


def main() -> None:
    X, y = load_digits(return_X_y=True)
    with reknit.init() as world:  # changed
        X, y = X[world.rank :: world.size], y[world.rank :: world.size]  # changed
        X, X_valid, y, y_valid = train_test_split(X, y, random_state=0)
        booster = reknit.lightgbm.train(  # changed from lgb.train
            PARAMS,
            lgb.Dataset(X, y),
            num_boost_round=200,
            valid_sets=[lgb.Dataset(X_valid, y_valid)],
            callbacks=[
                lgb.early_stopping(5, first_metric_only=True, verbose=world.is_chief),
                lgb.log_evaluation(10 if world.is_chief else 0),
            ],
        )
        if world.is_chief:  # save the model here, inside the block
            print(f"accuracy {1 - booster.best_score['valid_0']['multi_error']:.3f}")
            print(f"model sha256 {hashlib.sha256(booster.model_to_string().encode()).hexdigest()}")


if __name__ == "__main__":
    main()
