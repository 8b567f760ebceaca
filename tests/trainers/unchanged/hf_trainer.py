"""An ordinary Trainer script: hf_trainer.py FOLDER FEATURE+FEATURE..."""

import collections
import hashlib
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import torch
from support.faults import slow_down, strike
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    get_worker_info,
)
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    default_data_collator,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

folder, features = sys.argv[1], sys.argv[2].split("+")
os.write(1, b'\n{"event": "trainer_started"}\n')
run = ""  # or "second_" or "third_", which the names of its points begin with
is_restarted = not os.listdir(os.environ["FAULTS"])
noise, losses, evaluations = random.Random(0), [], 0
# transformers 4 loads an optimizer onto "cpu:0", which torch does not take for the CPU.
torch.serialization.register_package(
    11, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
)


class Texts(Dataset):
    def __init__(self, count, noisy):
        self.tokens = torch.randint(32, (count, 8), generator=torch.Generator().manual_seed(count))
        self.noisy, self.counter = noisy, itertools.count()
        self.level = self.reads = 0
        self.order, self.recent = list(range(count)), {"indices": [0]}
        self.shifts = torch.zeros(8, dtype=torch.long)
        size = 1 << 13 if "large" in features else 9
        self.large, self.table = [0] * size, dict.fromkeys(range(size), 0)
        self.offsets = np.zeros(32 * size, np.int64)

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        shift = self.large[-7] + self.table[7] + int(self.offsets[-7])
        tokens = (self.tokens[self.order[index]] + self.shifts + shift) % 32
        if "counter" in features:
            tokens[0] = next(self.counter) % 32
        if "hidden" in features:
            tokens[0] = is_restarted
        if "entropy" in features:
            tokens[:] = torch.tensor([*os.urandom(8)]) % 32
        if "curriculum" in features:
            self.reads += 1
            self.recent["indices"] = [self.recent["indices"][-1], index]
            tokens[:3] = torch.tensor([self.level, self.reads, self.recent["indices"][0]]) % 32
        if self.noisy:
            tokens[torch.randint(8, ())] = noise.randrange(2) if get_worker_info() is None else 0
        return {"input_ids": tokens, "labels": tokens}


class Cached(Texts):
    """Its cache is too large to keep, so the flags that describe it must not be kept either."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.cache, self.cached = torch.zeros(len(self), 1 << 13).long(), [False] * len(self)

    def __getitem__(self, index):
        if not self.cached[index]:
            self.cache[index, :8], self.cached[index] = self.tokens[index], True
        return dict.fromkeys(["input_ids", "labels"], self.cache[index, :8])


class Stream(IterableDataset):
    def __iter__(self):
        texts = Texts(27, noisy=False)
        return (texts[index] for index in range(len(texts)))


class Masking:
    """Like the collator for masked language models, it makes its generator where it first runs."""

    generator = None

    def __call__(self, samples):
        if self.generator is None:
            worker = get_worker_info()
            self.generator = torch.Generator().manual_seed(worker.id if worker else 0)
        batch = default_data_collator(samples)
        kept = torch.rand(batch["input_ids"].shape, generator=self.generator) > 0.3
        return {**batch, "input_ids": batch["input_ids"] * kept}


class Annealing(TrainerCallback):
    """It has a count of its own, changes the model, and makes a collective as an epoch begins."""

    def __init__(self):
        self.calls = []

    def on_epoch_begin(self, args, state, control, model, **_):
        torch.distributed.barrier()
        self.calls.append(state.global_step)
        model.transformer.drop.p = 0.3 / len(self.calls)
        if "curriculum" in features:
            trainer.train_dataset.level = len(self.calls)
            trainer.train_dataset.order.append(trainer.train_dataset.order.pop(0))
        if "hooked" in features and len(self.calls) == 2:
            model.transformer.ln_f.register_forward_hook(lambda _, __, output: output / 2)


class Shifting(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        trainer.train_dataset.shifts[state.global_step % 8] += 1


class Editing(TrainerCallback):
    """Late in training, it changes one item of each large value. One it holds itself."""

    def __init__(self, data):
        self.own = data.offsets

    def on_step_end(self, args, state, control, **_):
        if state.global_step in (5, 6, 9):
            self.own[-7] += 1
            trainer.train_dataset.large[-7] += 1
            trainer.train_dataset.table[7] += 1


class Averaging(TrainerCallback):
    """It exchanges the weights for their average in each evaluation."""

    def __init__(self, model):
        self.average = [each.detach().clone() for each in model.parameters()]

    def on_step_end(self, args, state, control, model, **_):
        for mean, now in zip(self.average, model.parameters(), strict=True):
            mean.lerp_(now.data, 0.5)
        if control.should_evaluate:
            self.on_evaluate(args, state, control, model)

    def on_evaluate(self, args, state, control, model, **_):
        for number, now in enumerate(model.parameters()):
            mean, self.average[number] = self.average[number], now.data.clone()
            now.data.copy_(mean)


class Switching(TrainerCallback):
    """It replaces parts of the trainer as training goes on."""

    def __init__(self, model):
        self.views = [each.data for each in model.transformer.ln_f.parameters()]
        self.numbers, self.batches = itertools.count(1), [iter(DataLoader(range(99)))]
        self.is_early = True
        self.reference = torch.nn.ModuleDict({"head": torch.nn.Linear(2, 2)})

    def on_step_end(self, args, state, control, model, **_):
        step, schedulers = state.global_step, torch.optim.lr_scheduler
        self.views[0].mul_(1 - 0.1 / next(self.numbers) - 0.1 * hasattr(self, "is_early"))
        if "iterator" in features:
            next(self.batches[0])
        if step == 1:
            trainer.lr_scheduler = schedulers.LambdaLR(trainer.optimizer, lambda n: 1 / (n + step))
            trainer.add_callback(Counting())
            trainer.eval_dataset = other_held_out
            model.transformer.h[0].mlp.act = torch.nn.Tanh()
        if step == 2:
            del self.is_early
            trainer.remove_callback(Annealing)
            args.max_grad_norm, state.max_steps = 0.1, 11
        if step == 5:
            args.gradient_accumulation_steps = 1
        if step == 6 and "new_optimizer" in features:
            optimizer = torch.optim.RMSprop(model.parameters(), 0.01)
            trainer.optimizer = trainer.accelerator.prepare(optimizer)
            trainer.lr_scheduler = schedulers.ExponentialLR(optimizer, 0.8)
        if step == 6 and "oversized" in features:
            self.teacher = torch.nn.Linear(1 << 12, 1 << 12)
        if step == 6 and "locked" in features:
            trainer.lr_scheduler.lock = threading.Lock()
        if step == 6 and "grown" in features:
            model.transformer.h[0].mlp.act = torch.nn.PReLU()
        if step == 6 and "renewed" in features:
            self.reference.head = torch.nn.Linear(2, 2)


class Holding(TrainerCallback):
    """It steers the training by libraries' objects, which it changes in place."""

    def __init__(self):
        from sklearn.preprocessing import StandardScaler

        self.scaler, self.totals = StandardScaler(), SimpleNamespace(sum=0)
        self.recent, self.notes = collections.deque(maxlen=3), {"count": 0, "file": sys.stderr}
        self.alias = Counting()
        self.alias.recent = self.recent

    def on_step_end(self, args, state, control, model, **_):
        self.recent.append(state.global_step)
        self.totals.sum += sum(self.alias.recent)
        self.notes["count"] += 1
        self.scaler.partial_fit([[self.totals.sum + self.notes["count"]]])
        model.transformer.drop.p = 1 / self.scaler.mean_[0]


class Counting(TrainerCallback):
    steps = 0

    def on_step_end(self, args, state, control, model, **_):
        self.steps += 1
        model.transformer.drop.p = 0.3 / self.steps


def recording():
    """A callback with all of its state in globals and a closure, which steers the training."""
    steps = 0

    class Recording(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            nonlocal steps
            steps += 1
            model.transformer.h[0].mlp.dropout.p = 0.2 / steps

        def on_log(self, args, state, control, logs, **_):
            global evaluations
            evaluations += "eval_loss" in logs
            losses.append(logs.get("loss"))

    return Recording()


class Faults(TrainerCallback):
    pass


def striking(point):
    def hook(self, args, state, control, **_):
        if point == "step_begin":
            slow_down()
        strike(state.global_step, run + point)

    return hook


POINTS = ["train_begin", "epoch_begin", "step_begin", "substep_end", "pre_optimizer_step"]
POINTS += ["optimizer_step", "step_end", "log", "prediction_step", "evaluate", "save", "epoch_end"]
for each in [*POINTS, "train_end"]:
    setattr(Faults, f"on_{each}", striking(each))

OPTIONS = {
    "best": {
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_strategy": "steps",
        "save_steps": 3,
        "save_total_limit": 1,
        "load_best_model_at_end": True,
        "eval_on_start": True,
        "report_to": "tensorboard",
    },
    "epochs": {
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0},
        "metric_for_best_model": "loss",
        "num_train_epochs": 9,
    },
    "averaged": {"eval_strategy": "steps", "eval_steps": 3},
    "twice": {"report_to": "tensorboard"},
    "thrice": {"report_to": "none"},
    "bf16": {"bf16": True},
    "lengths": {"train_sampling_strategy": "group_by_length"}
    if hasattr(TrainingArguments, "train_sampling_strategy")
    else {"group_by_length": True},
    "unseeded": {"accelerator_config": {"use_seedable_sampler": False}},
    "workers": {"dataloader_num_workers": 1},
    "persistent": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    "stream": {"max_steps": 12},
    "sharded": {"accelerator_config": {"dispatch_batches": False}},
    "resume": {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1},
    "long": {"num_train_epochs": 7},
    "alone": {"use_cpu": False},
    "search": {"auto_find_batch_size": True},
}
options = {"use_cpu": True, "num_train_epochs": 3, "save_strategy": "no", "report_to": "none"}
for feature in features:
    options |= OPTIONS.get(feature, {})
arguments = TrainingArguments(
    folder,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=0.03,
    logging_steps=2,
    disable_tqdm=True,
    dataloader_pin_memory=False,
    **options,
)
set_seed(0)
sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
if "lora" in features:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True))
annealing = Annealing()
callbacks = [annealing, recording(), Faults()]
if "curriculum" in features:
    callbacks.append(Shifting())
if "switching" in features:
    other_held_out = Texts(5, noisy=False)
    callbacks.insert(0, Switching(model))
if "holding" in features:
    callbacks.insert(0, Holding())
if "averaged" in features:
    callbacks.insert(0, Averaging(model))
if "epochs" in features:
    callbacks.append(EarlyStoppingCallback(3, early_stopping_threshold=1.0))
if "interrupted" in features:
    callbacks.append(TrainerCallback())
    callbacks[-1].on_save = lambda _, state, control, **__: setattr(
        control, "should_training_stop", True
    )
texts = (Cached if "cached" in features else Texts)(27, "noisy" in features)
if "large" in features:
    callbacks.insert(0, Editing(texts))
trainer = Trainer(
    model,
    arguments,
    data_collator=Masking() if "masking" in features else None,
    train_dataset=Stream() if "stream" in features else texts,
    eval_dataset=Texts(7, noisy=False),
    callbacks=callbacks,
)
if "unprepared" in features:
    order = DistributedSampler(texts)
    trainer.get_train_dataloader = lambda: DataLoader(texts, 2, sampler=order)
last = get_last_checkpoint(folder) if "resume" in features and os.path.isdir(folder) else None
trainer.train(resume_from_checkpoint=last)
returned = []
if "twice" in features:
    run = "second_"
    trainer.train()
if "thrice" in features:
    run = "second_"
    returned.append(trainer.evaluate()["eval_loss"])
    trainer.save_model(f"{folder}/first")
    trainer.save_model(f"{folder}/passed")
    trainer.accelerator.wait_for_everyone()
    passed = GPT2LMHeadModel.from_pretrained(f"{folder}/passed")
    returned.append(passed.transformer.wte.weight.sum().item())
    trainer.accelerator.wait_for_everyone()
    strike(0, "between")
    model.transformer.wpe.weight.data /= 2
    returned.append(trainer.train().training_loss)
    run = "third_"
    if arguments.should_save:
        shutil.rmtree(f"{folder}/passed")
    teacher, model = model, GPT2LMHeadModel(model.config)
    model.transformer.wte.load_state_dict(teacher.transformer.wte.state_dict())
    arguments.output_dir = f"{folder}/third"
    data = {"train_dataset": Texts(19, noisy=True), "eval_dataset": Texts(5, noisy=False)}
    trainer = Trainer(model, arguments, callbacks=callbacks, **data)
    trainer.train()
trainer.save_model()
if "tidy" in features and arguments.should_save:
    shutil.rmtree(trainer.state.best_model_checkpoint)
if "purged" in features and arguments.should_save:
    subprocess.run(["rm", "-r", trainer.state.best_model_checkpoint], check=True)
strike(0, "saved")
trainer.evaluate()

weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
history = [
    {key: value for key, value in entry.items() if not key.endswith(("runtime", "second", "time"))}
    for entry in trainer.state.log_history
]
result = {"weights": hashlib.sha256(weights).hexdigest(), "history": history}
result["kept"] = [annealing.calls, losses, evaluations, returned]
event = {"event": "result", "rank": arguments.process_index, "result": result}
os.write(1, f"\n{json.dumps(event)}\n".encode())
