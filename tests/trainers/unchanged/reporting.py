"""A Trainer script that reads, appends to and replaces files after each of two trainings."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from support.faults import strike
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

folder, features = Path(sys.argv[1]), sys.argv[2].split("+")
os.write(1, b'\n{"event": "trainer_started"}\n')


class Line(torch.nn.Linear):
    def forward(self, point, labels):
        return {"loss": (super().forward(point)[:, 0] - labels).square().mean()}


def append(name, line):
    is_new = not (folder / name).exists()
    with open(folder / name, "a") as file:
        file.write("header\n" * is_new + f"{line}\n")


class Logging(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        if is_first:
            append("stages.csv", "began")
        strike(run, "began")

    def on_log(self, args, state, control, logs, **_):
        if is_first:
            append("losses.csv", logs.get("loss"))
            print(run, state.global_step, file=steps_log)
            writer.submit(append, "threads.csv", logs.get("loss")).result()
        strike(state.global_step, "logged")

    def on_train_end(self, args, state, control, **_):
        if is_first:
            append("stages.csv", "ended")


def report():
    loss = trainer.evaluate(samples)["eval_loss"]
    if is_first:
        append("results.csv", loss)
        print(loss, file=steps_log, flush=True)
        best = folder / "best.csv"
        np.savetxt(best, np.append(np.loadtxt(best) if best.exists() else [], loss))
        (folder / "scratch").mkdir()
        torch.save(torch.full([1 << 19], run), folder / "scratch" / "large.pt")
    append("ranks.log", f"rank {arguments.process_index}")
    strike(run, "appended")
    wait()
    # All read the count, and the large file. Rank 0 then replaces the one and removes the other.
    passed = folder / "passed.csv"
    count = int(passed.read_text()) if passed.exists() else 0
    seen.append([count, torch.load(folder / "scratch" / "large.pt").sum().item()])
    seen.append(sorted((folder / "ranks.log").read_text().replace("header\n", "").splitlines()))
    wait()
    if is_first:
        if "child" in features and run:
            subprocess.run(["sh", "-c", 'echo 99 > "$0"', passed], check=True)
        (folder / "passed.new").write_text(str(count + 1))
        (folder / "passed.new").replace(passed)
        passed.write_text(str(int(passed.read_text()) + 10))
        shutil.rmtree(folder / "scratch")
        append("files.csv", sorted(os.listdir(folder)))
    strike(run, "counted")
    wait()
    if "crashing" in features and is_first and run and not (folder.parent / "crashed").exists():
        (folder.parent / "crashed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    strike(run, "reported")
    model.weight.data /= count + 2


folder.mkdir(exist_ok=True)
with open(folder / "settings.csv", "a") as settings:
    print("settings", file=settings)
writer = ThreadPoolExecutor(1)
arguments = TrainingArguments(
    folder, use_cpu=True, max_steps=4, logging_steps=1, save_strategy="no", report_to="none"
)
is_first, wait = arguments.should_save, arguments.distributed_state.wait_for_everyone
steps_log = open(folder / "steps.csv", "a")  # noqa: SIM115
if is_first:
    print("run step", file=steps_log)
set_seed(0)
model, seen = Line(4, 1), []
samples = [{"point": each, "labels": each.sum()} for each in torch.randn(32, 4)]
trainer = Trainer(model, arguments, train_dataset=samples, callbacks=[Logging()])
for run in range(2):  # noqa: B007
    trainer.train()
    report()
steps_log.close()
result = {"weights": model.weight.tolist(), "seen": seen}
event = {"event": "result", "rank": arguments.process_index, "result": result}
os.write(1, f"\n{json.dumps(event)}\n".encode())
