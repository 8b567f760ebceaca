"""Usage: FOLDER WIDTH STEPS. An ordinary Trainer script, with distilgpt2's layers."""

import sys
import time

import network
import torch
from rank import emit
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class Timing(TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        self.ends.append(time.monotonic())


def main(folder, width, steps):
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=steps,
        per_device_train_batch_size=2,
        save_strategy="no",
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_embd=width, n_layer=6))
    texts = torch.randint(model.config.vocab_size, (4 * steps, 64))
    data = [{"input_ids": tokens, "labels": tokens} for tokens in texts]
    timing = Timing()
    Trainer(model, arguments, train_dataset=data, callbacks=[timing]).train()
    emit("trained", rank=arguments.process_index, model=network.digest(model), ends=timing.ends)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
