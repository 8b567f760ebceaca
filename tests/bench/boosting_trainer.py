"""Usage: lightgbm|xgboost reknit|own ROWS ROUNDS.

Times the boosting rounds after the first, and apart those after Reknit's first checkpoint, from
which on the journal uses its pages again.
"""

import hashlib
import os
import sys
import time

import numpy as np
from rank import emit, join_xgboost, leave_xgboost, place

FEATURES, CHECKPOINT_ROUNDS = 50, 20


def shard(rows, rank):
    X = np.random.default_rng(rank).standard_normal((rows, FEATURES), np.float32)
    return X, (X[:, :10] * X[:, 10:20]).sum(1) + X[:, 20:30].sum(1) > 0


def train_lightgbm(world, X, y, rounds, marks):
    import lightgbm as lgb

    params = {"objective": "binary", "tree_learner": "data", "verbosity": -1, "num_threads": 1}
    params |= {"deterministic": True, "force_col_wise": True}
    callbacks = [lambda _: marks.append(time.perf_counter())]
    arguments = {"num_boost_round": rounds, "callbacks": callbacks}
    if world:
        import reknit.lightgbm

        arguments["checkpoint_rounds"] = CHECKPOINT_ROUNDS
        return reknit.lightgbm.train(params, lgb.Dataset(X, y), **arguments).predict
    (rank, size), port = place(), int(os.environ["MASTER_PORT"])
    params["machines"] = ",".join(f"127.0.0.1:{port + other}" for other in range(size))
    params |= {"num_machines": size, "local_listen_port": port + rank, "pre_partition": True}
    return lgb.train(params, lgb.Dataset(X, y), **arguments).predict


def train_xgboost(world, X, y, rounds, marks):
    import xgboost as xgb

    class Mark(xgb.callback.TrainingCallback):
        def after_iteration(self, *_):
            marks.append(time.perf_counter())
            return False

    params = {"objective": "binary:logistic", "nthread": 1}
    arguments = {"num_boost_round": rounds, "callbacks": [Mark()]}
    if world:
        import reknit.xgboost

        arguments["checkpoint_rounds"] = CHECKPOINT_ROUNDS
        booster = reknit.xgboost.train(params, lambda: xgb.QuantileDMatrix(X, y), **arguments)
    else:
        tracker = join_xgboost()
        booster = xgb.train(params, xgb.QuantileDMatrix(X, y), **arguments)
        leave_xgboost(tracker)
    return booster.inplace_predict


def train(library, world, rank, rows, rounds):
    marks = []
    trainer = train_lightgbm if library == "lightgbm" else train_xgboost
    predict = trainer(world, *shard(rows, rank), rounds, marks)
    assert len(marks) == rounds
    model = hashlib.sha256(predict(shard(1000, 1 << 20)[0]).tobytes()).hexdigest()
    whole, later = ((marks[-1] - marks[i]) / (rounds - 1 - i) for i in (0, CHECKPOINT_ROUNDS))
    emit("trained", rank=rank, model=model, seconds=[whole, later])


def main(library, transport, rows, rounds):
    if transport == "reknit":
        import reknit

        with reknit.init() as world:
            train(library, world, world.rank, int(rows), int(rounds))
    else:
        train(library, None, place()[0], int(rows), int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
