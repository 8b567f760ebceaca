"""Trains with LightGBM or XGBoost as a JSON plan says, and reports in lines of JSON."""

import dataclasses
import functools
import hashlib
import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np
import reknit

sys.modules["sklearn"] = None  # both frameworks would import it, which triples the start-up


def report(event, **fields):
    """Also while a restarted rank has muted sys.stdout."""
    os.write(1, json.dumps({"event": event, **fields}).encode() + b"\n")


def digest(data):
    return hashlib.sha256(data).hexdigest()


class Trainer:
    def __init__(self, world, plan):
        self.world = world
        self.plan = plan
        self.folder = Path(plan["folder"])
        self.rounds = plan["rounds"]
        self.bomb = None
        self.seen = []  # the state of a user's callback
        data = np.load(plan["data"])
        X, y = data["X"], data["y"]
        held_out = np.arange(len(y)) % 5 == 0
        mine = slice(world.rank, None, world.size)
        self.shard = X[~held_out][mine], y[~held_out][mine]
        self.held_out = X[held_out][mine], y[held_out][mine]
        self.all_held_out = X[held_out], y[held_out]

    def reach(self, point):
        """A fault strikes once, a random time after its point, and before the next point."""
        if self.bomb:
            self.bomb.join()
        for number, fault in enumerate(self.plan.get("faults", ())):
            marker = self.folder / f"fault-{number}"
            if (fault["rank"], fault["at"]) == (self.world.rank, point) and not marker.exists():
                marker.touch()
                self.bomb = threading.Timer(fault["delay"], self.strike, [fault])
                self.bomb.start()
                return

    def strike(self, fault):
        report("striking", **fault)
        os.kill(-os.getpgid(0) if fault["victim"] == "worker" else os.getpid(), signal.SIGKILL)

    def wait_at_gate(self):
        if not (self.folder / "open").exists():
            report("waiting", rank=self.world.rank)
        while not (self.folder / "open").exists():
            time.sleep(0.01)

    def squared_error(self, predictions, data):
        """While rank 1 is held here, the others go on to wait inside the framework."""
        gradients = predictions - data.get_label(), np.ones(len(predictions))
        if self.plan.get("gate") == "objective" and self.world.rank == 1:
            self.wait_at_gate()
        elif self.plan.get("gate") == "objective":
            report("computed", rank=self.world.rank)
        return gradients

    def after_round(self, index):
        """Returns whether to stop."""
        self.seen.append(index)
        self.reach(index)
        if index == self.plan.get("gate"):
            self.wait_at_gate()
        if (self.folder / "dawdle").exists() and index >= self.plan["gate"]:
            time.sleep(0.05)
        return [self.world.rank, index] == self.plan.get("stop")


class LightGBM(Trainer):
    def train(self, function, params, **options):
        import lightgbm as lgb

        trainer = self

        class Watched(lgb.Dataset):
            def construct(self):
                trainer.reach("data")
                super().construct()
                trainer.reach("data made")
                return self

        def after_round(env):
            if self.after_round(env.iteration):
                raise lgb.EarlyStopException(env.iteration - 1, env.evaluation_result_list)

        history = {}
        callbacks = [after_round, lgb.record_evaluation(history)]
        if self.plan.get("patience"):
            callbacks.append(lgb.early_stopping(self.plan["patience"], verbose=False))
        if self.plan.get("decay"):
            callbacks.append(lgb.reset_parameter(learning_rate=lambda index: 0.2 * 0.97**index))
        if params.get("objective") == "custom":
            params = {**params, "objective": lambda *arguments: self.squared_error(*arguments)}
        rows = Watched(*self.shard, categorical_feature=self.plan.get("categorical", "auto"))
        booster = function(
            {"verbosity": -1, **params},
            rows,
            self.rounds,
            [rows, lgb.Dataset(*self.held_out)],
            ["train", "valid"],
            callbacks=callbacks,
            keep_training_booster=True,
            **options,
        )
        self.predict = lambda X: booster.predict(X, num_iteration=-1)
        trees = booster.model_to_string(-1).partition("end of trees")[0]
        if params.get("tree_learner") == "voting":  # its ranks count rows differently
            trees = str(self.predict(self.all_held_out[0]).tolist())
        return {
            "model": digest(trees.encode()),
            "rounds": booster.current_iteration(),
            "best": [booster.best_iteration, booster.best_score],
            "history": history,
        }

    def train_upstream(self, params):
        import lightgbm as lgb

        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            ports = self.world.allgather_object(probe.getsockname()[1])
        network = {
            "machines": [f"127.0.0.1:{port}" for port in ports],
            "local_listen_port": ports[self.world.rank],
        }
        return self.train(lgb.train, {"tree_learner": "data", **params, **network})


class XGBoost(Trainer):
    def matrix(self, *arguments, **options):
        import xgboost as xgb

        if self.plan["params"].get("tree_method") == "approx":
            return xgb.DMatrix(*arguments)
        return xgb.QuantileDMatrix(*arguments, **options)

    def load(self):
        self.reach("data")
        matrix = self.matrix(*self.shard)
        self.reach("data made")
        return matrix

    def evals(self, matrix):
        return [(matrix, "train"), (self.matrix(*self.held_out, ref=matrix), "valid")]

    def train(self, function, params, **options):
        import xgboost as xgb

        trainer = self

        class AfterRound(xgb.callback.TrainingCallback):
            def after_iteration(self, model, epoch, evals_log):
                assert model.num_boosted_rounds() == epoch + 1
                return trainer.after_round(epoch)

        history = {}
        callbacks = [AfterRound()]
        if self.plan.get("decay"):
            callbacks.append(xgb.callback.LearningRateScheduler(lambda index: 0.3 * 0.97**index))
        if params.get("objective") == "custom":
            params, options["obj"] = {**params, "objective": "reg:squarederror"}, self.squared_error
        booster = function(
            params,
            self.load,
            self.rounds,
            evals=self.evals,
            evals_result=history,
            early_stopping_rounds=self.plan.get("patience"),
            verbose_eval=self.plan.get("verbose", False),
            callbacks=callbacks,
            **options,
        )
        self.predict = booster.inplace_predict
        return {
            "model": digest(booster.save_raw()),
            "rounds": booster.num_boosted_rounds(),
            "best": booster.attributes(),
            "history": history,
        }

    def train_upstream(self, params):
        import xgboost as xgb

        def upstream(params, load, rounds, evals, **options):
            matrix = load()
            return xgb.train(params, matrix, rounds, evals=evals(matrix), **options)

        address = None
        if self.world.rank == 0:
            tracker = xgb.RabitTracker(self.world.size, "127.0.0.1", sortby="task")
            tracker.start()
            address = tracker.worker_args()
        address = self.world.broadcast_object(address)
        with xgb.collective.CommunicatorContext(dmlc_task_id=f"{self.world.rank:04}", **address):
            result = self.train(upstream, params)
        if self.world.rank == 0:
            tracker.wait_for()
        return result


def announce_loads(world):
    load = world.load_checkpoint

    @functools.wraps(load)
    def announced():
        report("loading", rank=world.rank)
        saved = load()
        report("loaded", rank=world.rank, step=saved.step)
        return saved

    world.load_checkpoint = announced


def announce_fast_restores(plan):
    from reknit.lightgbm.restore import FastRestore

    take = FastRestore.load

    def announced(self, point, begin):
        if point and plan.get("spoil_fast_restore"):
            point = dataclasses.replace(point, scores="other")
        booster = take(self, point, begin)
        report("fast_restore", offered=point is not None, taken=booster is not None)
        return booster

    FastRestore.load = announced


def main(plan):
    module = getattr(reknit, plan["framework"])
    if plan["framework"] == "lightgbm":
        announce_fast_restores(plan)
    signal.signal(signal.SIGUSR1, lambda number, frame: sys.exit(0))
    signal.signal(signal.SIGUSR2, lambda number, frame: os._exit(0))  # which fails the job
    with reknit.init() as world:
        report("joined", rank=world.rank, pid=os.getpid())
        announce_loads(world)
        trainer = {"lightgbm": LightGBM, "xgboost": XGBoost}[plan["framework"]](world, plan)
        rows = world.allreduce(np.array([len(trainer.shard[1])]))
        result = trainer.train(module.train, plan["params"], checkpoint_rounds=plan.get("every"))
        result["seen"] = list(trainer.seen)
        trainer.reach("trained")
        result["rows"] = int(rows[0] + world.allreduce(np.array([len(trainer.held_out[1])]))[0])
        trainer.reach("end")
        X, y = trainer.all_held_out
        if (predictions := trainer.predict(X)).ndim == 1:
            result["rmse"] = float(np.sqrt(np.mean((predictions - y) ** 2)))
        if plan.get("upstream"):
            result["upstream"] = trainer.train_upstream(plan["params"])
        report("result", rank=world.rank, result=result)


if __name__ == "__main__":
    try:
        main(json.loads(sys.argv[1]))
    except reknit.JobFailedError as failure:
        report("failed", framework_saw=str(failure.__context__).partition("Stack trace")[0])
        raise
