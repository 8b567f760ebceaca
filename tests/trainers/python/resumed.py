"""Trainers whose checkpoints of step 6 are stored in tests/frameworks/format-1.

Each was written by the last release that had format 1, with two workers and `hold` as the second
argument. They use only that release's interface.
"""

import json
import os
import sys
import time

import numpy as np
import reknit

STEPS, STORED_STEP = int(os.environ.get("STEPS", 10)), 6
SEED = int(os.environ.get("SEED", 0))


def begin_step(step):
    if sys.argv[2:] == ["hold"]:
        time.sleep(3600 if step == STORED_STEP else 0.2)


def report(world, model):
    event = {"event": "result", "rank": world.rank}
    sys.stdout.write(json.dumps({**event, "model": np.ravel(model).tolist()}) + "\n")
    sys.stdout.flush()


def rows(rank):
    x = np.random.default_rng(SEED + rank).integers(0, 8, (64, 3)).astype(np.float32)
    return x, x @ np.float32([1, -2, 3])


def with_numpy():
    with reknit.init(must_match={"model": "sum"}) as world:
        scale = world.broadcast_object(3, name="scale")
        everyone = world.split(0)
        saved = world.load_checkpoint()
        model = saved.shared["model"] if saved.step else np.zeros(3)
        generator = saved.local or np.random.default_rng(world.rank)
        for step in range(saved.step, STEPS):
            begin_step(step)
            model = model + scale * everyone.allreduce(generator.integers(0, 100, 3))
            world.checkpoint(step + 1, {"model": model}, generator)
        report(world, model)


def with_torch():
    import reknit.torch
    import torch

    world = reknit.torch.init()
    torch.manual_seed(world.rank)
    layers = (
        torch.nn.Linear(3, 4),
        torch.nn.BatchNorm1d(4),
        torch.nn.Dropout(),
        torch.nn.Linear(4, 1),
    )
    layers[0].bias.requires_grad = False
    model = reknit.torch.DDP(torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    state = reknit.torch.State(model, optimizer, scheduler, total=0.0)
    x, y = map(torch.from_numpy, rows(world.rank))
    for step in state.steps(STEPS, checkpoint_every=STORED_STEP):
        begin_step(step)
        loss = (model(x)[:, 0] - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        state.total += loss.item()
    tensors = [tensor.flatten() for tensor in model.state_dict().values()]
    report(world, [state.total, *torch.cat(tensors).tolist()])
    torch.distributed.destroy_process_group()


def with_lightgbm():
    import lightgbm
    import reknit.lightgbm

    def before(env):
        begin_step(env.iteration)

    before.before_iteration = True
    with reknit.init() as world:
        params = {"objective": "l2", "num_leaves": 4, "min_data_in_leaf": 2, "verbose": -1}
        params |= {"bagging_fraction": 0.7, "bagging_freq": 1, "num_threads": 1}
        data = lightgbm.Dataset(*rows(world.rank))
        booster = reknit.lightgbm.train(
            params, data, STEPS, callbacks=[before], checkpoint_rounds=STORED_STEP
        )
        report(world, booster.predict(rows(9)[0]))


def with_xgboost():
    import reknit.xgboost
    import xgboost

    class Before(xgboost.callback.TrainingCallback):
        def before_iteration(self, model, epoch, evals_log):
            begin_step(epoch)

    with reknit.init() as world:
        booster = reknit.xgboost.train(
            {"max_depth": 2, "subsample": 0.7, "nthread": 1},
            lambda: xgboost.QuantileDMatrix(*rows(world.rank)),
            STEPS,
            callbacks=[Before()],
            checkpoint_rounds=STORED_STEP,
        )
        report(world, booster.inplace_predict(rows(9)[0]))


globals()[f"with_{sys.argv[1]}"]()
