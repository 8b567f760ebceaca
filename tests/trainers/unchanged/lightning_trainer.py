"""An ordinary Lightning script: lightning_trainer.py FOLDER FEATURE+FEATURE..."""

import hashlib
import importlib
import json
import os
import random
import shutil
import sys
from pathlib import Path

import torch
from support.faults import slow_down, strike
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchmetrics.classification import MulticlassAccuracy

folder, features = sys.argv[1], sys.argv[2].split("+")
os.write(1, b'\n{"event": "trainer_started"}\n')
L = importlib.import_module("pytorch_lightning" if "old_name" in features else "lightning.pytorch")
run = ""  # or "second_" or "third_", which the names of its points begin with
losses, epochs_log = [], None


class Points(Dataset):
    def __init__(self, count, noisy=False):
        self.values = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        self.noisy = noisy

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        point = self.values[index]
        return point + torch.randn(4) / 9 if self.noisy else point, point[:3].argmax()


class Stream(IterableDataset):
    def __init__(self, count=56):
        self.count = count

    def __iter__(self):
        points, rank = Points(self.count), torch.distributed.get_rank()
        return (points[index] for index in range(rank, len(points), 2))


class Listed:
    """Batches that are in no DataLoader."""

    def __init__(self, loader):
        self.batches = list(loader)

    def __iter__(self):
        return iter(self.batches)


class Mixing(L.LightningDataModule):
    """Its hook changes its own generator and tensor in place, and a frame of its data set."""

    def __init__(self):
        import pandas

        super().__init__()
        self.chance, self.strength = random.Random(0), torch.ones(())
        self.points = Points(56)
        self.points.frame = pandas.DataFrame({"shift": [0.0]})

    def train_dataloader(self):
        return DataLoader(self.points, 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Points(16), 4)

    def on_after_batch_transfer(self, batch, _):
        self.strength.mul_(0.99)
        self.points.frame["shift"] += 0.01
        shift = self.points.frame["shift"].sum() + self.chance.random()
        return batch[0] * self.strength + shift, batch[1]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3)
        )
        self.accuracy, self.held_out = MulticlassAccuracy(3), MulticlassAccuracy(3)
        self.seen, self.lr, self.penalty = 0, 0.05, lambda _: 0
        self.ballast = nn.Parameter(torch.zeros(1 << 20)) if "heavy" in features else None
        self.automatic_optimization = "manual" not in features

    def prepare_data(self):
        pass

    def training_step(self, batch, _):
        self.seen += 1
        if isinstance(batch, dict):
            batch = [torch.cat(parts) for parts in zip(*filter(None, batch.values()), strict=True)]
        scores = self.layers(batch[0])
        loss = nn.functional.cross_entropy(scores, batch[1]) * (1 + 1 / self.seen)
        losses.append(loss.item())
        loss = loss * (1 + max(losses) / len(losses)) + self.penalty(scores)
        if "heavy" in features:
            loss = loss + self.ballast[0]
        self.accuracy(scores, batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=len(scores))
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True, batch_size=len(scores))
        if "manual" in features:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch, _):
        scores = self.layers(batch[0])
        self.held_out(scores, batch[1])
        self.log("val_loss", nn.functional.cross_entropy(scores, batch[1]), sync_dist=True)
        self.log("val_accuracy", self.held_out)

    def test_step(self, batch, _):
        self.validation_step(batch, _)
        self.log("own_bias", self.layers[3].bias.sum())  # which no collective carries

    def on_train_epoch_end(self):
        if epochs_log:
            print(self.current_epoch, file=epochs_log, flush=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        if "manual" in features:
            return optimizer
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


class Fetching(Model):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


class Toggling(Model):
    """Each of two optimizers steps while the other's layers are frozen."""

    def training_step(self, batch, _):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        parts = self.layers[:2], self.layers[2:]
        return [torch.optim.AdamW(part.parameters(), 0.05) for part in parts]


class Switching(L.Callback):
    """It replaces parts of the trainer and the model as training goes on."""

    def on_train_start(self, trainer, model):
        self.own = torch.optim.SGD(model.layers[3].parameters(), 0.01, momentum=0.9)
        self.spare = torch.optim.lr_scheduler.StepLR(trainer.optimizers[0], 1, 0.9)

    def on_train_batch_start(self, trainer, model, batch, number):
        config, schedulers = trainer.lr_scheduler_configs[0], torch.optim.lr_scheduler
        at = trainer.current_epoch, number
        if at == (0, 2):
            config.scheduler, config.interval, config.reduce_on_plateau = self.spare, "step", False
            trainer.fit_loop.max_epochs, trainer.gradient_clip_val = 4, 0.2
            model.layers[2] = nn.AlphaDropout(0.1)
            model.penalty = lambda scores: scores.square().mean() / number
        if at == (1, 2):
            self.made = schedulers.LambdaLR(trainer.optimizers[0], lambda n: 1 / (n + number))
            trainer.strategy.lr_scheduler_configs = [type(config)(self.made, interval="step")]
            trainer.accumulate_grad_batches = 1
            trainer.callbacks.append(L.callbacks.GradientAccumulationScheduler({3: 2}))
        if at == (2, 2) and "new_optimizer" in features:
            trainer.optimizers = [torch.optim.RMSprop(model.parameters(), 0.01)]
            config.scheduler = self.made = schedulers.ExponentialLR(trainer.optimizers[0], 0.9)

    def on_before_optimizer_step(self, trainer, model, optimizer):
        if "own_optimizer" in features:
            self.own.step()

    def on_train_epoch_end(self, trainer, model):
        losses.append(getattr(self, "made", self.spare).get_last_lr()[0])


class Faults(L.Callback):
    pass


def striking(point):
    def hook(self, trainer, *_):
        if point == "train_batch_start":
            slow_down()
        strike(trainer.global_step, run + point)

    return hook


POINTS = ["train_start", "train_epoch_start", "train_batch_start", "after_backward"]
POINTS += ["before_optimizer_step", "train_batch_end", "validation_batch_end", "validation_end"]
for each in [*POINTS, "save_checkpoint", "train_epoch_end", "train_end", "test_batch_end"]:
    setattr(Faults, f"on_{each}", striking(each))

L.seed_everything(0)
model = (Fetching if "fetching" in features else Toggling if "toggling" in features else Model)()
OPTIONS = {
    "bf16": {"precision": "bf16-mixed"},
    "often": {"val_check_interval": 3, "num_sanity_val_steps": 0},
    "manual": {"accumulate_grad_batches": 1, "gradient_clip_val": None},
    "interrupted": {"max_epochs": 1},
    "heavy": {"max_epochs": 1},
    "reload": {"reload_dataloaders_every_n_epochs": 1},
    "early": {"max_epochs": 9},
    "spawn": {"strategy": "ddp_spawn"},
    "long": {"max_epochs": 7},
    "toggling": {"strategy": "ddp_find_unused_parameters_true"},
    "alone": {"num_nodes": 1},
}
options = {"max_epochs": 3, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
options["num_nodes"] = int(os.environ["NODES"])
for feature in features:
    options |= OPTIONS.get(feature, {})


def make_trainer(models):
    callbacks = [Faults(), L.callbacks.ModelCheckpoint(f"{folder}/{models}", None, "val_loss")]
    callbacks[-1].save_last = True
    if "average" in features:
        callbacks.append(L.callbacks.WeightAveraging())
    if "switching" in features:
        callbacks.insert(0, Switching())
    if "swa" in features:
        callbacks.append(L.callbacks.StochasticWeightAveraging(0.01, 2, device=None))
    if "pruning" in features:
        callbacks.append(L.callbacks.ModelPruning("l1_unstructured", amount=0.2))
    if "finder" in features:
        callbacks.append(L.callbacks.LearningRateFinder(1e-3, 0.1, 14, early_stop_threshold=None))
    if "early" in features:
        callbacks.append(L.callbacks.EarlyStopping("val_loss", min_delta=9.0, patience=2))
    return L.Trainer(
        accelerator="cpu",
        devices=1,
        logger=[
            L.loggers.CSVLogger(folder, "csv", flush_logs_every_n_steps=3),
            L.loggers.TensorBoardLogger(folder, "board", default_hp_metric=False),
        ],
        log_every_n_steps=1,
        callbacks=callbacks,
        enable_model_summary=False,
        enable_progress_bar="bar" in features,
        default_root_dir=folder if {"tuner", "finder"} & {*features} else None,
        **options,
    )


trainer = make_trainer("models")
workers = {"num_workers": 1, "persistent_workers": True} if "persistent" in features else {}
if "stream" in features:
    training = DataLoader(Stream(), 4)
else:
    training = DataLoader(Points(56, "noisy" in features), 4, shuffle=True, **workers)
if "several" in features:
    short = DataLoader(Stream(24) if "stream" in features else Points(24, "noisy" in features), 4)
    mode = "max_size" if "uncycled" in features else "max_size_cycle"
    training = L.utilities.CombinedLoader({"short": short, "long": training}, mode)
if "listed" in features:
    training = Listed(training)
held_out = DataLoader(Points(16), 4, **workers)


def pass_on(text):
    """From rank 0 to all, in a file."""
    if trainer.is_global_zero:
        with open(f"{folder}/passed.csv", "w") as file:
            strike(0, run + "writing")
            file.write(text)
        with open(f"{folder}/stages.csv", "a") as file:
            print(text, file=file)
    trainer.strategy.barrier()
    strike(0, run + "reading")
    tests.append(Path(folder, "passed.csv").read_text())
    strike(0, run + "read")
    trainer.strategy.barrier()


if "thrice" in features and trainer.is_global_zero:
    os.makedirs(folder, exist_ok=True)
    Path(folder, "stages.csv").write_text("stage\n")
if "tuner" in features:
    tuner = importlib.import_module(f"{L.__name__}.tuner").Tuner(trainer)
    tuner.lr_find(model, training, held_out, min_lr=1e-3, max_lr=0.1, num_training=14)
if "data_module" in features:
    trainer.fit(model, Mixing())
else:
    trainer.fit(model, training, held_out, ckpt_path="last" if "resume" in features else None)
tests = []
for number in range(5 if "heavy" in features else 0):
    run = f"fold{number}_"
    trainer = make_trainer("tuned")
    trainer.fit(model, training, held_out)
if "then_listed" in features:
    run = "second_"
    trainer = make_trainer("tuned")
    trainer.fit(model, Listed(training), held_out)
if "thrice" in features:
    run = "second_"
    trainer.save_checkpoint(f"{folder}/first.ckpt")
    tests += trainer.test(model, held_out, ckpt_path="best", verbose=False)
    best = trainer.checkpoint_callback.best_model_path
    if trainer.is_global_zero:
        os.makedirs(f"{folder}/tested", exist_ok=True)
        torch.save(model.state_dict(), f"{folder}/tested/weights.pt")
    pass_on("second")
    strike(0, "between")
    trainer.fit_loop.max_epochs = 5
    trainer.fit(model, training, held_out)
    run = "third_"
    pass_on("third")
    if trainer.is_global_zero:
        shutil.rmtree(f"{folder}/tuned", ignore_errors=True)
        Path(best).unlink(missing_ok=True)  # as the second fit does, if it finds a better one
        epochs_log = open(f"{folder}/epochs.csv", "w")  # noqa: SIM115
    model.layers[0].requires_grad_(False)
    model.layers[3].reset_parameters()
    trainer = make_trainer("tuned")
    trainer.fit(model, training, held_out)
    first = torch.load(f"{folder}/first.ckpt", weights_only=False)
    moments = first["optimizer_states"][0]["state"][0]
    tests += [first["state_dict"]["layers.0.bias"].tolist(), moments["exp_avg"].tolist()]
    tests += torch.load(f"{folder}/tested/weights.pt")["layers.0.bias"].tolist()
weights = b"".join(each.numpy().tobytes() for each in model.state_dict().values())
result = {"weights": hashlib.sha256(weights).hexdigest(), "seen": model.seen, "losses": losses}
result["tests"] = tests + trainer.test(model, held_out, ckpt_path="best", verbose=False)
event = {"event": "result", "rank": trainer.global_rank, "result": result}
os.write(1, f"\n{json.dumps(event)}\n".encode())
